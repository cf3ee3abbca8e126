//! Has members reject the certificates that the record has as revoked.

use super::inspection::Inspection;
use super::inventory::Inventory;
use super::observation::{Observation, ObservedMember, Ownership};
use super::situation::{Situation, all};
use super::{Decision, Goal, LeafCertificates, Step};
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{MemberKey, flags};
use crate::cluster::record::Record;
use crate::support::Timestamp;
use std::collections::BTreeMap;

/// For hosts whose clocks are behind.
const KEPT_AFTER_EXPIRY: i64 = 7 * 86_400;

/// `certificates` says, by serial number, when each expires.
pub fn add_to(record: &mut Record, certificates: &BTreeMap<String, Timestamp>, now: Timestamp) {
    record.revoked.extend(certificates.clone());
    record.revoked.retain(|_, expiry| *expiry + KEPT_AFTER_EXPIRY > now);
}

fn has_current_list(observation: &Observation, member: &ObservedMember) -> bool {
    let listed = member.host_state.as_ref().ok().and_then(|host_state| host_state.revoked.as_ref());
    listed.is_some_and(|listed| listed.is_superset(&observation.revoked))
}

/// The members that may still admit a revoked certificate.
pub fn members_behind(observation: &Observation) -> Vec<String> {
    let rejects = |member: &&ObservedMember| {
        member.process().is_some_and(|process| process.trust.checks_revocations)
            && has_current_list(observation, member)
    };
    let recorded = observation
        .current_members()
        .filter(|member| !rejects(member) && !member.is_drained)
        .map(|member| member.key.name.clone());
    recorded.chain(observation.unmanaged_peers().map(|peer| peer.label())).collect()
}

/// The members that read a list which the user has named, and which the provider does not write.
pub fn members_with_other_lists(inventory: &Inventory) -> Vec<&MemberKey> {
    let has_other_list = |(key, inspection): &(&MemberKey, &Inspection)| {
        let settings =
            inspection.container.as_ref().map(|container| flags::parse(&container.config.args)).unwrap_or_default();
        settings.get(flags::REVOCATION_LISTS[0]).is_some_and(|path| *path != key.revocation_list())
    };
    inventory.inspections.iter().filter(has_other_list).map(|(key, _)| key).collect()
}

impl Situation<'_> {
    /// A member whose list is missing admits nobody, so this needs no quorum.
    pub fn write_revocation_lists(&self) -> Option<Decision> {
        let needs_list = |member: &&ObservedMember| {
            (member.ownership == Ownership::Own || self.desired.goal == Goal::Revocation)
                && member.process().is_some_and(|process| process.trust.checks_revocations)
                && !has_current_list(self.observation, member)
        };
        all(self
            .observation
            .current_members()
            .filter(needs_list)
            .map(|member| Step::WriteRevocationList(member.key.clone())))
    }

    /// The run that revokes a certificate restarts the members of every resource, each with the settings that it has.
    pub fn restart_to_check_revocations(&self) -> Option<Decision> {
        let pending = self.observation.serving_voters().filter_map(|peer| {
            let member = self.observation.member_of(peer)?;
            let is_sound =
                member.host_state.as_ref().is_ok_and(|host| host.has_data && !host.leftovers) && self.can_rely_on(peer);
            let process = member.process().filter(|process| is_sound && !process.trust.checks_revocations)?;
            // Only its own resource knows the settings of a member that is still as it was imported.
            (!process.adopted || member.ownership == Ownership::Own).then_some((member, peer, process))
        });
        let (member, peer, process) = pending.min_by_key(|(_, peer, _)| self.leads(peer))?;
        Some(self.restart_safely(member, peer, |permit| Step::Restart {
            member_key: member.key.clone(),
            trust: TrustBundle { checks_revocations: true, ..process.trust.clone() },
            leaf_certificates: LeafCertificates::Keep,
            permit,
        }))
    }
}
