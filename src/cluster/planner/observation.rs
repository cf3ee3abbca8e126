//! What was found, reduced to what the planner needs. It holds no secrets, and is kept between refresh and plan.

use crate::cluster::config::Seat;
use crate::cluster::config::trust::{Badge, Ca, Trust};
use crate::etcd::{ConnectionFailure, Peer, Pulse, quorum};
use crate::runtime::Status;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observation {
    /// Every seat that is wanted or in the record.
    pub places: Vec<Place>,
    /// The member list, only ever from a member that has just proved a quorum.
    pub roster: Option<Vec<Peer>>,
    /// By peer URL.
    pub pulses: BTreeMap<String, Pulse>,
    pub auth_enabled: Option<bool>,
    /// The members are to found a new cluster.
    pub founding: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub seat: Seat,
    pub spot: Spot,
    pub claim: Claim,
    /// Or why its host could not be seen.
    pub site: Result<Site, String>,
    /// From the record, for when the site cannot be seen.
    pub last_trust: Option<Trust>,
    pub last_badge: Option<Badge>,
}

/// Where a member sits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spot {
    pub host_id: String,
    pub address: String,
    /// Each as `address:port`.
    pub sockets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Claim {
    /// Not in the record.
    Vacant,
    Mine,
    /// Another resource of this cluster manages it.
    Theirs,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    pub process: Option<Process>,
    pub has_data: bool,
    /// Its data was on a file system at this mount point, and nothing is mounted there now.
    pub missing_mount: Option<String>,
    /// How far its log was committed when it started, for one that answers nothing.
    pub committed: Option<u64>,
    /// A digest of the certificate and key files.
    pub leaves: String,
    /// None where peers talk without TLS.
    pub badge: Option<Badge>,
    pub ca_file: BTreeSet<Ca>,
    pub leftovers: bool,
    /// A container that is not ours has this member's name.
    pub squatted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub status: Status,
    /// Empty if somebody altered the container.
    pub hash: String,
    pub trust: Trust,
    /// It has died since it was last started by hand.
    pub crashed: bool,
    /// Its log shows that its data is corrupt, or it answers as a member of another cluster.
    pub damaged: bool,
    /// Its log shows that its data is that of a member which etcd has removed.
    #[serde(default)]
    pub was_removed: bool,
    #[serde(default)]
    pub connection_failure: Option<ConnectionFailure>,
    pub reload: Reload,
    /// Still the container that was taken over, without our labels and guards.
    pub adopted: bool,
    /// In bytes, where its flags tell.
    pub quota: Option<i64>,
}

impl Process {
    pub fn cannot_use_its_data(&self) -> bool {
        self.damaged || self.was_removed
    }
}

/// Which new certificates a running member can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reload {
    Any,
    /// It signs tokens with its peer key, and would not start again on another kind.
    RsaOnly,
    /// It has single files mounted, and would not see new ones.
    Never,
}

impl Place {
    /// Its peer certificate, as last seen, if that is valid.
    pub fn badge(&self) -> Option<&Badge> {
        let badge = self.site.as_ref().map_or(self.last_badge.as_ref(), |site| site.badge.as_ref());
        badge.filter(|badge| badge.is_valid())
    }

    pub fn process(&self) -> Option<&Process> {
        self.site.as_ref().ok()?.process.as_ref()
    }

    pub fn missing_mount(&self) -> Option<&String> {
        self.site.as_ref().ok()?.missing_mount.as_ref()
    }

    pub fn connection_failure(&self) -> Option<ConnectionFailure> {
        self.process()?.connection_failure
    }

    pub fn runs(&self) -> bool {
        self.process().is_some_and(|process| process.status == Status::Running)
    }
}

impl Observation {
    /// Everything in the record that is, or for all we know is, a member.
    pub fn members(&self) -> impl Iterator<Item = &Place> {
        let is_member = move |place: &&Place| self.roster.is_none() || self.peer_at(place).is_some();
        self.places.iter().filter(|place| place.claim != Claim::Vacant).filter(is_member)
    }

    pub fn badges_in_use(&self) -> impl Iterator<Item = &Badge> {
        self.members().filter_map(Place::badge)
    }

    pub const NO_SPACE: &str = "NOSPACE";

    pub fn place(&self, seat: &Seat) -> Option<&Place> {
        self.places.iter().find(|place| place.seat == *seat)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.roster.iter().flatten()
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers().filter(|peer| !peer.learner)
    }

    /// Two seats can have one URL, but the record has only one of them at a time.
    pub fn peer_at(&self, place: &Place) -> Option<&Peer> {
        self.peers().find(|peer| place.claim != Claim::Vacant && peer.peer_url == place.seat.peer_url)
    }

    pub fn place_of(&self, peer: &Peer) -> Option<&Place> {
        self.places.iter().find(|place| place.claim != Claim::Vacant && place.seat.peer_url == peer.peer_url)
    }

    pub fn pulse_of(&self, peer: &Peer) -> Option<&Pulse> {
        self.pulses.get(&peer.peer_url).filter(|pulse| pulse.id == peer.id)
    }

    pub fn pulse_at(&self, place: &Place) -> Option<&Pulse> {
        self.pulses.get(&place.seat.peer_url).filter(|_| place.claim != Claim::Vacant)
    }

    pub fn serves(&self, peer: &Peer) -> bool {
        self.pulse_of(peer).is_some_and(|pulse| pulse.serving)
    }

    /// Only where those that serve agree on one.
    pub fn leader(&self) -> Option<&Peer> {
        let named: BTreeSet<_> = self
            .voters()
            .filter(|peer| self.serves(peer))
            .filter_map(|peer| self.pulse_of(peer))
            .map(|pulse| pulse.leader)
            .collect();
        self.voters().find(|peer| named.len() == 1 && named.contains(&peer.id))
    }

    pub fn alarms(&self) -> BTreeSet<String> {
        self.pulses.values().flat_map(|pulse| pulse.alarms.clone()).collect()
    }

    /// How many more voters may fail. Negative without a quorum.
    pub fn failures_tolerated(&self) -> i64 {
        self.voters().filter(|peer| self.serves(peer)).count() as i64 - quorum(self.voters().count()) as i64
    }

    pub fn is_healthy(&self) -> bool {
        self.roster.is_some() && self.voters().all(|peer| self.serves(peer)) && self.alarms().is_empty()
    }

    /// One word for people.
    pub fn status_at(&self, place: &Place) -> &'static str {
        let peer = self.peer_at(place);
        match (&place.site, place.process()) {
            (Err(_), _) => "unreachable",
            (Ok(_), None) => "missing",
            (Ok(site), _) if !site.has_data => "no-data",
            _ if peer.is_none() && self.roster.is_some() => "removed",
            (_, Some(process)) if process.status == Status::Restarting => "crashing",
            _ if !place.runs() => "stopped",
            _ if peer.is_some_and(|peer| peer.learner) => "learner",
            _ if peer.is_some_and(|peer| self.serves(peer)) => "healthy",
            _ => "unhealthy",
        }
    }
}
