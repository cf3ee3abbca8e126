//! Findings about what will hurt later: certificates, clocks, versions and the placement of members.

use super::{ClockReading, Evidence, Finding};
use crate::etcd::{Url, quorum};
use crate::support::{Timestamp, rfc3339};
use std::collections::BTreeMap;

/// An apply renews a certificate 30 days before it expires, so by now one is overdue.
const WARNING_DAYS: i64 = 21;
/// In seconds, as etcd advises.
const LARGEST_SKEW: f64 = 1.0;

pub fn certificates(evidence: &Evidence) -> Vec<Finding> {
    let finding = |subject: &str, expiry: Timestamp| {
        let days = (expiry - evidence.now).div_euclid(86_400);
        let when = if days < 0 { "has expired".into() } else { format!("expires in {days} days") };
        let figure = format!("{subject} {when}, at {}.", rfc3339(expiry));
        let way_out =
            "Run terraform apply, and give clients their new certificates. Renew first any that you supply yourself.";
        (days < WARNING_DAYS).then(|| Finding::new("certificate", figure, "No apply has renewed it.", way_out))
    };
    let of_members = evidence.inventory.inspections.iter().filter_map(|(key, inspection)| {
        Some(finding("One of its certificates or its CA", inspection.certificates_end()?)?.of(key))
    });
    let of_clients = evidence.client_certificates.iter();
    of_members
        .chain(of_clients.filter_map(|(client, expiry)| finding(&format!("The certificate of {client}"), *expiry)))
        .collect()
}

/// A host is compared with the median of the hosts and this machine, so that the finding names the clock that is wrong.
pub fn clocks(evidence: &Evidence) -> Vec<Finding> {
    let readings = || evidence.measurements.iter().filter_map(|(key, measured)| Some((key, measured.clock?)));
    let this_machine = ClockReading { seconds_ahead: 0.0, error: 0.0 };
    let mut sorted: Vec<_> = readings().map(|(_, reading)| reading).collect();
    sorted.extend((sorted.len() % 2 == 0).then_some(this_machine));
    sorted.sort_by(|one, other| one.seconds_ahead.total_cmp(&other.seconds_ahead));
    let median = sorted[sorted.len() / 2];
    let findings = readings().filter_map(|(key, reading)| {
        let skew = reading.seconds_ahead - median.seconds_ahead;
        let direction = if skew > 0.0 { "ahead of" } else { "behind" };
        let figure = format!("Its host's clock is {:.1} s {direction} the others.", skew.abs());
        let cause = "The host does not synchronise its clock. etcd then warns of drift, and may reject new certificates and tokens.";
        let is_skewed = skew.abs() - reading.error - median.error > LARGEST_SKEW;
        is_skewed.then(|| Finding::new("clock-skew", figure, cause, "Run an NTP client, such as chrony, on every host.").of(key))
    });
    findings.collect()
}

pub fn versions(Evidence { inventory, .. }: &Evidence) -> Vec<Finding> {
    let observation = &inventory.observation;
    let findings = observation.peers().filter_map(|peer| {
        let version = observation.status_of(peer)?.version;
        let (bug, fixed) = version.known_data_bug()?;
        let figure = format!("It runs etcd {version}, which has a known data bug.");
        Some(
            Finding::new("version", figure, format!("{bug}."), format!("Set version to {fixed} or later."))
                .of(peer.label()),
        )
    });
    findings.collect()
}

pub fn even_size(Evidence { inventory, .. }: &Evidence) -> Vec<Finding> {
    let voters = inventory.observation.voters().count();
    let finding = (voters > 0 && voters % 2 == 0).then(|| {
        let cause =
            format!("{voters} voters tolerate no more failures than {}, and have one more that can fail.", voters - 1);
        Finding::new(
            "even-size",
            format!("The cluster has an even number of voters, {voters}."),
            cause,
            "Add or remove one member.",
        )
    });
    finding.into_iter().collect()
}

pub fn majority_in_one_place(Evidence { inventory, zones, .. }: &Evidence) -> Vec<Finding> {
    let observation = &inventory.observation;
    let mut counts = BTreeMap::<String, usize>::new();
    for peer in observation.voters() {
        let Some(host) = Url::parse(&peer.peer_url).map(|url| url.host) else { continue };
        let place = zones.get(&host).map_or(format!("host {host}"), |zone| format!("zone {zone}"));
        *counts.entry(place).or_default() += 1;
    }
    let voters = observation.voters().count();
    let findings =
        counts.into_iter().filter(|(_, count)| voters > 1 && *count >= quorum(voters)).map(|(place, count)| {
            let figure = format!("The {place} holds a majority, {count} of {voters} voters.");
            let way_out = "Spread the members over three or more zones, and give each a host of its own.";
            Finding::new("placement", figure, "The cluster loses its quorum when that one fails.", way_out)
        });
    findings.collect()
}
