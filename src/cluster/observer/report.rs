//! How a cluster is, for people: the same facts in outputs, the data source, the `status` command and metrics.

use crate::cluster::Actor;
use crate::cluster::planner::health::{self, PeerLink};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::observation::{ObservedMember, Ownership};
use crate::etcd::{Peer, Url};
use crate::support::Timestamp;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Clone, Serialize)]
pub struct Report {
    pub healthy: bool,
    /// False also if that could not be found out.
    pub has_quorum: bool,
    pub cluster_id: Option<String>,
    pub leader: Option<String>,
    pub failures_tolerated: i64,
    pub alarms: Vec<String>,
    pub members: Vec<MemberReport>,
}

#[derive(Clone, Default, Serialize)]
pub struct MemberReport {
    pub name: String,
    pub id: Option<String>,
    pub host: String,
    pub client_url: Option<String>,
    pub peer_url: String,
    pub version: Option<String>,
    pub status: &'static str,
    /// Why it is not healthy.
    pub reason: Option<String>,
    pub adopted: bool,
    pub db_size_bytes: Option<i64>,
    pub db_in_use_bytes: Option<i64>,
    pub quota_bytes: Option<i64>,
    /// How many entries of the log it has applied fewer than the member that is furthest ahead.
    pub lag: Option<u64>,
    /// The earliest end among its certificates and the newest of its CAs.
    pub certificates_end: Option<Timestamp>,
}

impl Report {
    pub fn new(inventory: &Inventory) -> Self {
        let observation = &inventory.observation;
        let recorded =
            observation.observed_members.iter().filter(|observed| observed.ownership != Ownership::Unrecorded);
        let foreign = observation.peers().filter(|peer| observation.member_of(peer).is_none());
        let mut members: Vec<_> = recorded
            .map(|observed| of_observed(inventory, observed))
            .chain(foreign.map(|peer| of_peer(inventory, peer)))
            .collect();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Self {
            healthy: observation.is_healthy()
                && members.iter().all(|member| matches!(member.status, "healthy" | "learner" | "unreachable")),
            has_quorum: observation.member_list.is_some(),
            cluster_id: inventory.record.cluster_id.map(|id| format!("{id:x}")),
            leader: observation.leader().map(Peer::label),
            failures_tolerated: observation.failures_tolerated().max(0),
            alarms: observation.alarms().into_iter().collect(),
            members,
        }
    }

    /// Adds what only the state and further probes can tell.
    pub fn in_detail(actor: &Actor, inventory: &Inventory, links: &[PeerLink]) -> Self {
        let mut report = Self::new(inventory);
        let observed_members = inventory.observation.observed_members.iter();
        for observed in observed_members.filter(|observed| observed.ownership != Ownership::Unrecorded) {
            let is_it = |member: &&mut MemberReport| member.peer_url == observed.key.peer_url;
            let Some(member) = report.members.iter_mut().find(is_it) else { continue };
            let configured = || Some(actor.member(&observed.key)?.quota(&actor.spec.defaults.pinned));
            member.quota_bytes = observed.process().and_then(|process| process.quota).or_else(configured);
            member.reason = health::reason(inventory, observed, links);
        }
        report
    }

    /// The client URLs of the members of every resource and of none, sorted. Learners serve no client.
    pub fn endpoints(&self) -> BTreeSet<String> {
        let voters = self.members.iter().filter(|member| !matches!(member.status, "learner" | "removed"));
        voters.filter_map(|member| member.client_url.clone()).collect()
    }
}

fn of_peer(inventory: &Inventory, peer: &Peer) -> MemberReport {
    let status = if peer.learner {
        "learner"
    } else if inventory.observation.has_diverged(peer) {
        "diverged"
    } else if inventory.observation.serves(peer) {
        "healthy"
    } else {
        "unhealthy"
    };
    MemberReport {
        name: peer.label(),
        id: Some(format!("{:x}", peer.id)),
        host: Url::parse(&peer.peer_url).map(|url| url.host).unwrap_or_default(),
        client_url: peer.client_url.clone(),
        status,
        reason: (status != "healthy").then(|| "no resource manages it".into()),
        ..of_status(inventory, &peer.peer_url)
    }
}

fn of_status(inventory: &Inventory, peer_url: &str) -> MemberReport {
    let status = inventory.observation.statuses.get(peer_url);
    let furthest = inventory.observation.statuses.values().map(|status| status.applied).max().unwrap_or(0);
    MemberReport {
        lag: status.map(|status| furthest - status.applied),
        id: status.map(|status| format!("{:x}", status.id)),
        peer_url: peer_url.into(),
        version: status.map(|status| status.version.to_string()),
        db_size_bytes: status.map(|status| status.db_size),
        db_in_use_bytes: status.map(|status| status.db_in_use),
        ..MemberReport::default()
    }
}

fn of_observed(inventory: &Inventory, observed: &ObservedMember) -> MemberReport {
    let known = inventory
        .observation
        .peer_at(observed)
        .map_or_else(|| of_status(inventory, &observed.key.peer_url), |peer| of_peer(inventory, peer));
    MemberReport {
        name: observed.key.name.clone(),
        host: observed.location.address.clone(),
        client_url: known
            .client_url
            .clone()
            .or(inventory.record.entry(&observed.key).map(|entry| entry.client_url.clone())),
        status: inventory.observation.health_of(observed),
        adopted: observed.process().is_some_and(|process| process.adopted),
        certificates_end: inventory.inspections.get(&observed.key).and_then(Inspection::certificates_end),
        ..known
    }
}
