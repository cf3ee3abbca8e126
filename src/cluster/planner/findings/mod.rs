//! What `doctor` reports: the rules that turn an inventory and measurements into findings.

mod members;
mod setup;
mod space;
mod speed;

use super::health::PeerLink;
use super::inventory::Inventory;
use crate::cluster::config::MemberKey;
use crate::etcd::Metrics;
use crate::support::Timestamp;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug, Serialize)]
pub struct Finding {
    /// A fixed name, for scripts.
    pub check: &'static str,
    /// None if it concerns the whole cluster.
    pub member: Option<String>,
    /// What was found, with its figure.
    pub figure: String,
    pub cause: String,
    pub way_out: String,
}

pub struct Evidence<'a> {
    pub inventory: &'a Inventory,
    pub links: Vec<PeerLink>,
    /// Of the members whose hosts could be inspected.
    pub measurements: BTreeMap<MemberKey, Measurements>,
    /// By the address of a host.
    pub zones: &'a BTreeMap<String, String>,
    /// By a description of the client, when its certificate expires.
    pub client_certificates: &'a BTreeMap<String, Timestamp>,
    pub now: Timestamp,
}

/// What could not be measured is None or empty.
#[derive(Default)]
pub struct Measurements {
    pub sample: Option<Sample>,
    pub clock: Option<ClockReading>,
    /// By directory.
    pub free_bytes: Vec<(String, i64)>,
    /// The size in bytes of every copy of this cluster's data in or beside the member's directory, by path.
    pub copies: Vec<(String, i64)>,
}

/// A member's metrics before and after a few seconds in which it was given writes and requests.
pub struct Sample {
    pub before: Metrics,
    pub after: Metrics,
    pub duration: Duration,
    /// Of the quickest request for the metrics, less the time on the way to the host.
    pub response_time: Duration,
}

#[derive(Clone, Copy)]
pub struct ClockReading {
    /// Compared with this machine's clock.
    pub seconds_ahead: f64,
    /// The reading may be wrong by so many seconds.
    pub error: f64,
}

/// The gravest come first.
pub fn of(evidence: &Evidence) -> Vec<Finding> {
    let rules = [
        members::quorum,
        members::alarms,
        members::unhealthy,
        members::blocked_peers,
        speed::starved_processes,
        speed::slow_disks,
        speed::round_trips,
        speed::elections,
        space::quotas,
        space::free_disk,
        space::fragmentation,
        setup::certificates,
        setup::clocks,
        setup::versions,
        setup::even_size,
        setup::majority_in_one_place,
        space::leftover_data,
    ];
    rules.iter().flat_map(|rule| rule(evidence)).collect()
}

impl Finding {
    fn new(
        check: &'static str,
        figure: impl Into<String>,
        cause: impl Into<String>,
        way_out: impl Into<String>,
    ) -> Self {
        Self { check, member: None, figure: figure.into(), cause: cause.into(), way_out: way_out.into() }
    }

    fn of(self, member: impl ToString) -> Self {
        Self { member: Some(member.to_string()), ..self }
    }
}

impl Evidence<'_> {
    fn samples(&self) -> impl Iterator<Item = (&MemberKey, &Sample)> {
        self.measurements.iter().filter_map(|(key, measured)| Some((key, measured.sample.as_ref()?)))
    }
}
