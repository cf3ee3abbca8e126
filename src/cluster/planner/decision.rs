//! The planner's answers: steps to take, or something to wait for.

use super::Refusal;
use super::key_files::KeyFileForm;
use super::safety::Permit;
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::TrustBundle;
use crate::etcd::{Alarm, Peer, Version};
use crate::runtime::RuntimeKind;
use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Steps that can run at once. Only those that take no member down come several at a time.
    Do(Vec<Step>),
    Wait(Wait),
    Refuse(Refusal),
    Done,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Removes the containers that a killed run left behind.
    RemoveLeftovers(MemberKey),
    Write {
        member_key: MemberKey,
        trust: TrustBundle,
        leaf_certificates: LeafCertificates,
    },
    WriteRevocationList(MemberKey),
    WriteKeyFile(MemberKey, KeyFileForm),
    Start(MemberKey),
    /// Stops a drained member, and removes its container.
    Stop(MemberKey, Permit),
    /// Makes a new container for a member that is not serving, and does not wait for it.
    Recreate {
        member_key: MemberKey,
        runtime: RuntimeKind,
        trust: TrustBundle,
        leaf_certificates: LeafCertificates,
    },
    /// Replaces a serving member's container, and puts the old one back unless the new one serves.
    Restart {
        member_key: MemberKey,
        trust: TrustBundle,
        leaf_certificates: LeafCertificates,
        permit: Permit,
    },
    /// Enters a joiner in the record, with an empty data directory.
    AllocateDataDir {
        member_key: MemberKey,
        address: String,
    },
    AddLearner(MemberKey),
    Promote(Peer),
    MoveLeader {
        from: Peer,
        to: Peer,
    },
    /// Notes in the record that the data of a member which is about to leave must not be purged.
    SetDataAside(MemberKey),
    Remove(Peer, Permit),
    /// Cleans up after a member that is out of the cluster, and takes it off the record.
    CleanUp(MemberKey, Disposal),
    Defragment(Peer),
    Disarm(Alarm),
    SetAuth(bool),
    EnableDowngrade(Version),
    /// Notes in the record that members may now start on that older version.
    ConfirmDowngrade(Version),
    CancelDowngrade,
    /// The two steps of a restore, which come before the loop.
    StageSnapshot,
    SwitchToRestoredData,
}

/// What happens to a member's data when its container is removed for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Keep,
    Purge(Permit),
    /// `purge_data` is set, but the data is damaged, has diverged, or its disk is not mounted. A warning says where it is.
    SetAside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeafCertificates {
    Keep,
    Wanted,
    /// Those of the last apply, while peers do not yet admit the wanted ones.
    Former,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// `likely` says that enough members run.
    Quorum {
        likely: bool,
    },
    Leader,
    EveryVoter,
    Downgrade,
    Serving(MemberKey),
    CatchingUp(MemberKey),
    /// For the voters that must carry the cluster while this one changes.
    Others(MemberKey),
}

impl Step {
    /// False for the steps that only undo or tidy up, which must work even where the configuration cannot.
    pub fn needs_preflight(&self) -> bool {
        match self {
            Self::RemoveLeftovers(_)
            | Self::Start(_)
            | Self::Stop(..)
            | Self::Defragment(_)
            | Self::CancelDowngrade
            | Self::Write { .. }
            | Self::WriteRevocationList(_)
            | Self::WriteKeyFile(..)
            | Self::CleanUp(..) => false,
            Self::Remove(peer, _) => !peer.learner,
            _ => true,
        }
    }

    pub fn key(&self) -> Option<&MemberKey> {
        match self {
            Self::RemoveLeftovers(member_key)
            | Self::WriteRevocationList(member_key)
            | Self::WriteKeyFile(member_key, _)
            | Self::Start(member_key)
            | Self::Stop(member_key, _)
            | Self::AddLearner(member_key)
            | Self::CleanUp(member_key, _) => Some(member_key),
            Self::Write { member_key, .. }
            | Self::Recreate { member_key, .. }
            | Self::Restart { member_key, .. }
            | Self::AllocateDataDir { member_key, .. } => Some(member_key),
            _ => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trusting = |trust: &TrustBundle| {
            if trust.cas.len() > 1 { format!(", trusting {} CAs", trust.cas.len()) } else { String::new() }
        };
        match self {
            Self::RemoveLeftovers(member_key) => write!(f, "remove what an interrupted run left beside {member_key}"),
            Self::Write { member_key, .. } => write!(f, "write the certificates of {member_key}, with no restart"),
            Self::WriteRevocationList(member_key) => {
                write!(f, "write the revocation list of {member_key}, with no restart")
            }
            Self::WriteKeyFile(member_key, form) => {
                let verb = match form {
                    KeyFileForm::Absent => "delete",
                    KeyFileForm::Plain => "store",
                    KeyFileForm::Sealed => "seal",
                };
                write!(f, "{verb} the cluster's keys on the host of {member_key}")
            }
            Self::Start(member_key) => write!(f, "start {member_key}"),
            Self::Stop(member_key, _) => write!(f, "stop {member_key}"),
            Self::Recreate { member_key, runtime, trust, .. } => {
                write!(f, "start {member_key} in a new {}{}", runtime.noun(), trusting(trust))
            }
            Self::Restart { member_key, trust, .. } => write!(f, "restart {member_key}{}", trusting(trust)),
            Self::AllocateDataDir { member_key, address } => {
                write!(f, "give {member_key} an empty data directory on {address}")
            }
            Self::AddLearner(member_key) => write!(f, "add {member_key} at {} as a learner", member_key.peer_url),
            Self::Promote(peer) => write!(f, "promote {}", peer.label()),
            Self::MoveLeader { from, to } => write!(f, "move leadership off {} to {}", from.label(), to.label()),
            Self::Remove(peer, _) => write!(f, "remove {} from the cluster", peer.label()),
            Self::CleanUp(member_key, Disposal::Purge(_)) => {
                write!(f, "remove {member_key} and its keys from its host, and delete its data")
            }
            Self::CleanUp(member_key, _) => write!(f, "remove {member_key} and its keys from its host"),
            Self::StageSnapshot => f.write_str("stage the snapshot on every host"),
            Self::SwitchToRestoredData => f.write_str("stop every member, and switch to the restored data"),
            Self::SetDataAside(member_key) => write!(f, "set the data of {member_key} aside"),
            Self::Defragment(peer) => write!(f, "defragment {}", peer.label()),
            Self::Disarm(Alarm::NoSpace) => f.write_str("clear the space alarm"),
            Self::Disarm(Alarm::Corrupt) => f.write_str("clear the corruption alarm"),
            Self::EnableDowngrade(to) => write!(f, "enable etcd's downgrade to {}", to.minor_text()),
            Self::ConfirmDowngrade(to) => write!(f, "note that all data is ready for etcd {}", to.minor_text()),
            Self::CancelDowngrade => f.write_str("cancel etcd's downgrade"),
            Self::SetAuth(on) => write!(f, "turn auth {}", if *on { "on" } else { "off" }),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quorum { .. } => f.write_str("a quorum"),
            Self::Leader => f.write_str("a leader"),
            Self::Downgrade => f.write_str("every member to convert its files"),
            Self::EveryVoter => f.write_str("every voter to serve"),
            Self::Serving(member_key) => write!(f, "{member_key} to serve"),
            Self::CatchingUp(member_key) => write!(f, "{member_key} to catch up"),
            Self::Others(member_key) => write!(f, "the members besides {member_key} to serve"),
        }
    }
}
