//! What was found, reduced to what the planner needs. It holds no secrets, and is kept between refresh and plan.

use super::divergence::Hashes;
use super::key_files::KeyFileState;
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::{Ca, PeerCertificate, TrustBundle};
use crate::etcd::{Alarm, ConnectionFailure, EndpointStatus, Peer, Version, quorum};
use crate::pki::revocation::Serials;
use crate::runtime::{RunState, RuntimeKind};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observation {
    /// Every member that is wanted or in the record.
    #[serde(rename = "places")]
    pub observed_members: Vec<ObservedMember>,
    /// The member list, only ever from a member that has just proved a quorum.
    #[serde(rename = "roster")]
    pub member_list: Option<Vec<Peer>>,
    /// By peer URL.
    #[serde(rename = "pulses")]
    pub statuses: BTreeMap<String, EndpointStatus>,
    pub auth_enabled: Option<bool>,
    /// The members are to bootstrap a new cluster.
    #[serde(rename = "founding")]
    pub bootstrapping: bool,
    /// The certificates that the record has as revoked.
    #[serde(skip_serializing_if = "Serials::is_empty")]
    pub revoked: Serials,
    /// Of the voters that serve. Empty if their data was not compared.
    #[serde(skip_serializing_if = "Hashes::is_empty")]
    pub hashes: Hashes,
    /// See `Record::ready_for`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_for: Option<Version>,
    /// False in the private state of earlier releases, whose `HostState::leaf_certificates` cannot be compared.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_key_digests: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObservedMember {
    #[serde(rename = "seat")]
    pub key: MemberKey,
    #[serde(rename = "spot")]
    pub location: Location,
    #[serde(rename = "claim")]
    pub ownership: Ownership,
    /// The error says why the host could not be inspected, so that its state is unknown.
    #[serde(rename = "site")]
    pub host_state: Result<HostState, String>,
    /// This and the next come from the record, for when the host cannot be inspected.
    pub last_trust: Option<TrustBundle>,
    #[serde(rename = "last_badge")]
    pub last_peer_certificate: Option<PeerCertificate>,
    /// See `Entry::is_data_set_aside`.
    #[serde(rename = "has_diverged", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_data_set_aside: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drained: bool,
    /// Only messages use this. While the member moves between two runtimes, it may be either of them.
    #[serde(default, skip_serializing_if = "RuntimeKind::is_docker")]
    pub runtime: RuntimeKind,
}

/// The host and the ports that a member uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub host_id: String,
    pub address: String,
    /// Each as `address:port`.
    pub sockets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ownership {
    /// Not in the record.
    #[serde(rename = "Vacant")]
    Unrecorded,
    #[serde(rename = "Mine")]
    Own,
    /// Another resource of this cluster manages it.
    #[serde(rename = "Theirs")]
    OtherResource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostState {
    pub process: Option<Process>,
    pub has_data: bool,
    /// Its data was on a file system at this mount point, and nothing is mounted there now.
    pub missing_mount: Option<String>,
    /// How far its log was committed when it started, for one that answers nothing.
    pub committed: Option<u64>,
    /// A digest of the certificate and key files.
    #[serde(rename = "leaves")]
    pub leaf_certificates: String,
    /// None where peers talk without TLS.
    #[serde(rename = "badge")]
    pub peer_certificate: Option<PeerCertificate>,
    pub ca_file: BTreeSet<Ca>,
    /// Those in its revocation list. None if it has none, or a damaged one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Serials>,
    /// None if it has none, or one that is damaged or another cluster's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_file: Option<KeyFileState>,
    pub leftovers: bool,
    /// A container that is not this member's has its name.
    #[serde(rename = "squatted")]
    pub name_taken: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub status: RunState,
    /// Empty if somebody altered the container.
    pub hash: String,
    pub trust: TrustBundle,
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
    /// It is still the container that was imported, without the provider's labels and guard mount.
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

impl ObservedMember {
    /// One that the record lacks, on a host that holds nothing of it.
    pub fn unrecorded(key: MemberKey, location: Location, runtime: RuntimeKind) -> Self {
        let host_state = Ok(HostState::default());
        Self {
            key,
            location,
            ownership: Ownership::Unrecorded,
            host_state,
            last_trust: None,
            last_peer_certificate: None,
            is_data_set_aside: false,
            is_drained: false,
            runtime,
        }
    }

    /// Its peer certificate, as last seen, if that is valid.
    pub fn peer_certificate(&self) -> Option<&PeerCertificate> {
        let peer_certificate = self
            .host_state
            .as_ref()
            .map_or(self.last_peer_certificate.as_ref(), |host_state| host_state.peer_certificate.as_ref());
        peer_certificate.filter(|peer_certificate| peer_certificate.is_valid())
    }

    pub fn process(&self) -> Option<&Process> {
        self.host_state.as_ref().ok()?.process.as_ref()
    }

    pub fn missing_mount(&self) -> Option<&String> {
        self.host_state.as_ref().ok()?.missing_mount.as_ref()
    }

    pub fn connection_failure(&self) -> Option<ConnectionFailure> {
        self.process()?.connection_failure
    }

    /// False also if the host could not be inspected.
    pub fn lacks_data(&self) -> bool {
        self.host_state.as_ref().is_ok_and(|host_state| !host_state.has_data)
    }

    pub fn has_damaged_data(&self) -> bool {
        self.process().is_some_and(|process| process.damaged)
    }

    pub fn runs(&self) -> bool {
        self.process().is_some_and(|process| process.status == RunState::Running)
    }
}

impl Observation {
    /// The recorded members that etcd lists, or all recorded members if there is no member list.
    pub fn current_members(&self) -> impl Iterator<Item = &ObservedMember> {
        let is_member = move |member: &&ObservedMember| self.member_list.is_none() || self.peer_at(member).is_some();
        self.observed_members.iter().filter(|member| member.ownership != Ownership::Unrecorded).filter(is_member)
    }

    pub fn peer_certificates_in_use(&self) -> impl Iterator<Item = &PeerCertificate> {
        self.current_members().filter_map(ObservedMember::peer_certificate)
    }

    pub fn member(&self, member_key: &MemberKey) -> Option<&ObservedMember> {
        self.observed_members.iter().find(|member| member.key == *member_key)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.member_list.iter().flatten()
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers().filter(|peer| !peer.learner)
    }

    /// The member's entry in etcd's list. A wanted member may have the URL of the recorded one that it replaces.
    pub fn peer_at(&self, member: &ObservedMember) -> Option<&Peer> {
        self.peers().find(|peer| member.ownership != Ownership::Unrecorded && peer.peer_url == member.key.peer_url)
    }

    pub fn member_of(&self, peer: &Peer) -> Option<&ObservedMember> {
        self.observed_members
            .iter()
            .find(|member| member.ownership != Ownership::Unrecorded && member.key.peer_url == peer.peer_url)
    }

    pub fn status_of(&self, peer: &Peer) -> Option<&EndpointStatus> {
        self.statuses.get(&peer.peer_url).filter(|status| status.id == peer.id)
    }

    pub fn status_at(&self, member: &ObservedMember) -> Option<&EndpointStatus> {
        self.statuses.get(&member.key.peer_url).filter(|_| member.ownership != Ownership::Unrecorded)
    }

    pub fn serves(&self, peer: &Peer) -> bool {
        self.status_of(peer).is_some_and(|status| status.serving)
    }

    /// None unless all voters that serve name the same leader.
    pub fn leader(&self) -> Option<&Peer> {
        let named: BTreeSet<_> = self
            .voters()
            .filter(|peer| self.serves(peer))
            .filter_map(|peer| self.status_of(peer))
            .map(|status| status.leader)
            .collect();
        self.voters().find(|peer| named.len() == 1 && named.contains(&peer.id))
    }

    /// The members in etcd's list that the record lacks.
    pub fn unmanaged_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers().filter(|peer| self.member_of(peer).is_none())
    }

    /// The voters that serve, the leader first.
    pub fn serving_voters(&self) -> impl Iterator<Item = &Peer> {
        self.leader().into_iter().chain(self.voters()).filter(|peer| self.serves(peer))
    }

    /// Best is the follower that is furthest ahead, so that the leader is spared.
    pub fn snapshot_source(&self) -> Option<&Peer> {
        let rank = |peer: &&Peer| (self.leader() != Some(peer), self.status_of(peer).map(|status| status.applied));
        self.voters().filter(|peer| self.serves(peer) && self.may_be_copied(peer)).max_by_key(rank)
    }

    /// The highest that any member reports.
    pub fn revision(&self) -> Option<i64> {
        self.statuses.values().map(|status| status.revision).max()
    }

    /// In bytes, of the largest database.
    pub fn db_size(&self) -> i64 {
        self.statuses.values().map(|status| status.db_size).max().unwrap_or(0)
    }

    pub fn alarms(&self) -> BTreeSet<String> {
        self.statuses.values().flat_map(|status| status.alarms.clone()).collect()
    }

    pub fn has_alarm(&self, alarm: Alarm) -> bool {
        self.statuses.values().any(|status| status.alarms.contains(alarm.name()))
    }

    /// How many more voters may fail. Negative without a quorum.
    pub fn failures_tolerated(&self) -> i64 {
        self.voters().filter(|peer| self.serves(peer)).count() as i64 - quorum(self.voters().count()) as i64
    }

    pub fn is_healthy(&self) -> bool {
        self.member_list.is_some()
            && self.voters().all(|peer| self.serves(peer))
            && self.alarms().is_empty()
            && !self.has_divergence()
    }

    /// The member's `status` in outputs and reports.
    pub fn health_of(&self, member: &ObservedMember) -> &'static str {
        let peer = self.peer_at(member);
        match (&member.host_state, member.process()) {
            _ if member.is_drained && !member.runs() => "drained",
            (Err(_), _) => "unreachable",
            (Ok(_), None) => "missing",
            (Ok(host_state), _) if !host_state.has_data => "no-data",
            _ if peer.is_none() && self.member_list.is_some() => "removed",
            (_, Some(process)) if process.status == RunState::Restarting => "crashing",
            _ if !member.runs() => "stopped",
            _ if peer.is_some_and(|peer| peer.learner) => "learner",
            _ if peer.is_some_and(|peer| self.has_diverged(peer)) => "diverged",
            _ if peer.is_some_and(|peer| self.serves(peer)) => "healthy",
            _ => "unhealthy",
        }
    }
}
