//! Checks certificates against the hosts' clocks, which need not agree with that of the machine that issued them.

use super::DesiredMember;
use super::inspection::Inspection;
use super::inventory::Inventory;
use super::observation::Observation;
use crate::cluster::Actor;
use crate::cluster::config::trust::Ca;
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::rule::Rule;
use crate::pki::{Certificate, Chain, Identity};
use crate::support::{Timestamp, UserError, rfc3339};
use anyhow::Result;

/// In seconds. A smaller difference does not explain a rejected certificate.
const NOTABLE_DIFFERENCE: i64 = 60;

pub fn check_certificate_dates(actor: &Actor, inventory: &Inventory, now: Timestamp) -> Result<(), UserError> {
    let stays = |key: &MemberKey| {
        actor.wanted_member(key).is_some() || inventory.record.entry(key).is_some_and(|entry| !actor.owns(entry))
    };
    let hosts =
        || inventory.inspections.values().filter(|host| stays(&host.entry.key) && Rule::HostClocksAreChecked.holds());
    for member in &actor.wanted {
        for certificate in certificates_to_write(&inventory.observation, member, now) {
            let rejects =
                |host: &&Inspection| certificate.is_not_yet_valid(host.clock) || certificate.expired(host.clock);
            let Some(host) = hosts().find(rejects) else { continue };
            let detail = format!(
                "The certificate {:?} for {} is valid from {} to {}. The clock of {} shows {}, and this machine's shows {}. \
                 No certificate was written. Correct the clock that is wrong, and apply again.",
                certificate.profile.common_name,
                member.name,
                rfc3339(certificate.not_before),
                rfc3339(certificate.not_after),
                host.entry.route,
                rfc3339(host.clock),
                rfc3339(now)
            );
            return Err(UserError::new("A certificate is expired or not yet valid on a host", detail));
        }
    }
    Ok(())
}

/// Those of a member's certificates, and of the CAs behind them, that its host does not have yet.
fn certificates_to_write<'a>(observation: &Observation, member: &'a Member, now: Timestamp) -> Vec<&'a Certificate> {
    let host_state = observation.member(&member.key()).and_then(|observed| observed.host_state.as_ref().ok());
    let wanted_digest = DesiredMember::digest_of(member);
    let has_leaf_certificates = host_state.is_some_and(|host_state| host_state.leaf_certificates == wanted_digest);
    let is_new_ca =
        |ca: &&Certificate| !ca.expired(now) && host_state.is_none_or(|host| !host.ca_file.contains(&Ca::of(ca)));
    let newest_path = |identity: &'a Identity| {
        let cas = member.trusted.iter().flat_map(Chain::iter);
        cas.filter_map(|ca| identity.chain.path_to(ca)).max_by_key(|path| path.last().map(|ca| ca.not_after))
    };
    let is_new = |path: &Vec<&Certificate>| !has_leaf_certificates || path.last().is_some_and(is_new_ca);
    member.identities().filter_map(newest_path).filter(is_new).flatten().collect()
}

/// A line for each host whose clock is far from this machine's.
pub fn differences(inventory: &Inventory, now: Timestamp) -> String {
    let far = inventory.inspections.values().filter(|host| (host.clock - now).abs() > NOTABLE_DIFFERENCE);
    let line = |host: &Inspection| {
        format!(
            "\nThe clock of {} shows {}, and this machine's {}.",
            host.entry.route,
            rfc3339(host.clock),
            rfc3339(now)
        )
    };
    far.map(line).collect()
}
