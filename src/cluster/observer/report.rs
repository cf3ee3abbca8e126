//! How a cluster is, for people: the same facts in outputs, the data source, the `status` command and metrics.

use super::Survey;
use crate::cluster::planner::observation::{Claim, Place};
use crate::etcd::{Peer, Url};
use crate::support::Timestamp;
use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Report {
    pub healthy: bool,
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
    pub adopted: bool,
    pub db_size_bytes: Option<i64>,
    pub db_in_use_bytes: Option<i64>,
    /// The earliest end among its certificates and the newest of its CAs.
    pub certificates_end: Option<Timestamp>,
}

impl Report {
    pub fn new(survey: &Survey) -> Self {
        let seen = &survey.seen;
        let recorded = seen.places.iter().filter(|place| place.claim != Claim::Vacant);
        let foreign = seen.peers().filter(|peer| seen.place_of(peer).is_none());
        let mut members: Vec<_> =
            recorded.map(|place| of_place(survey, place)).chain(foreign.map(|peer| of_peer(survey, peer))).collect();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Self {
            healthy: seen.is_healthy()
                && members.iter().all(|member| matches!(member.status, "healthy" | "learner" | "unreachable")),
            cluster_id: survey.record.cluster_id.map(|id| format!("{id:x}")),
            leader: seen.leader().map(Peer::label),
            failures_tolerated: seen.failures_tolerated().max(0),
            alarms: seen.alarms().into_iter().collect(),
            members,
        }
    }
}

fn of_peer(survey: &Survey, peer: &Peer) -> MemberReport {
    let status = if peer.learner {
        "learner"
    } else if survey.seen.serves(peer) {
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
        ..of_pulse(survey, &peer.peer_url)
    }
}

fn of_pulse(survey: &Survey, peer_url: &str) -> MemberReport {
    let pulse = survey.seen.pulses.get(peer_url);
    MemberReport {
        id: pulse.map(|pulse| format!("{:x}", pulse.id)),
        peer_url: peer_url.into(),
        version: pulse.map(|pulse| pulse.version.to_string()),
        db_size_bytes: pulse.map(|pulse| pulse.db_size),
        db_in_use_bytes: pulse.map(|pulse| pulse.db_in_use),
        ..MemberReport::default()
    }
}

fn of_place(survey: &Survey, place: &Place) -> MemberReport {
    let known =
        survey.seen.peer_at(place).map_or_else(|| of_pulse(survey, &place.seat.peer_url), |peer| of_peer(survey, peer));
    let ends = survey.looks.get(&place.seat).and_then(|(entry, look)| {
        let leaves = look.identities(entry).into_iter().flatten().map(|identity| identity.certificate().not_after);
        leaves.chain(look.ca_file(entry).iter().map(|ca| ca.not_after).max()).min()
    });
    MemberReport {
        name: place.seat.name.clone(),
        host: place.spot.address.clone(),
        client_url: known.client_url.clone().or(survey.record.entry(&place.seat).map(|entry| entry.client_url.clone())),
        status: survey.seen.status_at(place),
        adopted: place.process().is_some_and(|process| process.adopted),
        certificates_end: ends,
        ..known
    }
}
