//! What is wanted, reduced to what the planner needs.

use super::defragment::Defragment;
use super::key_files::DesiredKeyFile;
use super::observation::Location;
use crate::cluster::Actor;
use crate::cluster::config::trust::{PeerCertificate, TrustBundle};
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::record::Owner;
use crate::etcd::Version;
use crate::runtime::RuntimeKind;
use crate::support::{Timestamp, authority, json, stamp};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct DesiredState {
    pub goal: Goal,
    pub targets: BTreeMap<MemberKey, DesiredMember>,
    /// The members as earlier applies described them, which is enough to start one that is leaving.
    pub former: BTreeMap<MemberKey, DesiredMember>,
    /// See `Member::temporary_member`. It is that of the first wanted member.
    pub temporary_member: Option<(MemberKey, DesiredMember)>,
    pub auth_enabled: Option<bool>,
    /// The smallest database quota, in bytes, among the wanted members and the cluster's own.
    pub quota: Option<i64>,
    /// False for a member resource.
    pub is_cluster_resource: bool,
    pub purge_data: bool,
    /// The oldest that the configuration states for a wanted member.
    pub version: Option<Version>,
    pub allow_downgrade: bool,
    pub key_file: DesiredKeyFile,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Goal {
    /// The resource's members are to be as `targets` says.
    #[default]
    Members,
    /// Every member is to reject the revoked certificates, and nothing else is to change.
    Revocation,
    /// The members that the record has as drained are to stop, and nothing else is to change.
    Drain,
    /// Members are to give their free pages back, and a space alarm is to be cleared if that makes room.
    Defragment(Defragment),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredMember {
    pub location: Location,
    pub runtime: RuntimeKind,
    pub hash: String,
    pub trust: TrustBundle,
    pub peer_certificate: Option<PeerCertificate>,
    pub leaf_certificates: String,
    pub rsa: bool,
}

impl DesiredMember {
    pub fn location(member: &Member) -> Location {
        let sockets = member.endpoints().map(|(address, port)| authority(address, port)).collect();
        Location { host_id: member.route.host_id(), address: member.route.address().into(), sockets }
    }

    pub fn of(member: &Member, now: Timestamp) -> Self {
        Self {
            location: Self::location(member),
            runtime: member.runtime,
            hash: member.hash(),
            trust: member.trust(now),
            peer_certificate: member.peer_certificate(now),
            leaf_certificates: Self::digest_of(member),
            rsa: member.peer.identity.as_ref().is_some_and(|identity| identity.key.is_rsa()),
        }
    }

    /// Of its certificates and keys.
    pub fn digest_of(member: &Member) -> String {
        Self::leaf_certificates(&member.leaf_files_with_key_digests())
    }

    pub fn leaf_certificates(files: &BTreeMap<String, String>) -> String {
        stamp(json(files))
    }

    pub(super) fn runs_like(&self, other: &Self) -> bool {
        (&self.hash, &self.trust) == (&other.hash, &other.trust)
    }
}

impl DesiredState {
    pub fn of(actor: &Actor, now: Timestamp) -> Self {
        let entry = |member: &Member| (member.key(), DesiredMember::of(member, now));
        let (spec, is_cluster_resource) = (&actor.spec, actor.owner == Owner::Cluster);
        Self {
            goal: Goal::Members,
            targets: actor.wanted.iter().map(entry).collect(),
            former: actor.attempted.iter().chain(&actor.settled).map(entry).collect(),
            temporary_member: actor.temporary_member.as_ref().map(entry),
            auth_enabled: spec.auth_enabled.filter(|_| is_cluster_resource),
            quota: actor
                .wanted
                .iter()
                .chain(spec.members.values())
                .map(|member| member.quota(&spec.defaults.pinned))
                .min(),
            is_cluster_resource,
            purge_data: spec.purge_data,
            version: actor.wanted.iter().filter_map(|member| spec.version_of(member)).min(),
            allow_downgrade: spec.allow_downgrade,
            key_file: DesiredKeyFile::of(actor),
        }
    }
}
