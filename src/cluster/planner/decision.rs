//! The planner's answers, and their words.

use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::TrustBundle;
use crate::etcd::{ConnectionFailure, Peer};
use crate::support::join;
use std::collections::BTreeSet;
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
    Start(MemberKey),
    /// Makes a new container for a member that is not serving, and does not wait for it.
    Recreate {
        member_key: MemberKey,
        trust: TrustBundle,
        leaf_certificates: LeafCertificates,
    },
    /// Replaces a serving member's container, and puts the old one back unless the new one serves.
    Restart {
        member_key: MemberKey,
        trust: TrustBundle,
        leaf_certificates: LeafCertificates,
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
    Remove(Peer),
    /// Cleans up after a member that is out of the cluster, and takes it off the record.
    CleanUp(MemberKey, Disposal),
    Disarm,
    SetAuth(bool),
}

/// What happens to a member's data when its container is removed for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Keep,
    Purge,
    /// `purge_data` is set, but the data is damaged or its disk is not mounted. A warning says where it is.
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
    Serving(MemberKey),
    CatchingUp(MemberKey),
    /// For the voters that must carry the cluster while this one changes.
    Others(MemberKey),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// `survivors` has those that hold data, with how far each has got where that is known.
    NoQuorum {
        down: Vec<String>,
        survivors: Vec<(String, Option<u64>)>,
    },
    /// The members run, and may well have a quorum, but do not let the provider in.
    LockedOut {
        members: Vec<String>,
        failure: ConnectionFailure,
    },
    DiskNotMounted {
        member_key: MemberKey,
        address: String,
        mount_point: String,
    },
    NoLeader,
    NoHost,
    WouldCostQuorum {
        member_key: MemberKey,
        down: Vec<String>,
    },
    LastCopy(MemberKey),
    Unreachable {
        member_key: MemberKey,
        address: String,
        cause: String,
    },
    WillNotServe(MemberKey),
    JoinFailed(MemberKey),
    JoinBlocked {
        member_key: MemberKey,
        down: Vec<String>,
    },
    NameTaken(MemberKey),
    Readdressed {
        member_key: MemberKey,
        peer: Peer,
    },
    Conflict {
        member_key: MemberKey,
        by: String,
    },
    OtherLearner {
        member_key: MemberKey,
        learner: String,
    },
    NotAdmitted {
        member_key: MemberKey,
        by: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Unreachable {
        member_key: MemberKey,
        address: String,
        cause: String,
    },
    Foreign(String),
    DataMissing {
        member_key: MemberKey,
        address: String,
    },
    /// Another `flexkube_etcd_member` has a member of the same name.
    SameName {
        name: String,
        address: String,
    },
    /// A new CA's next pass must wait for members that this resource does not manage or cannot reach.
    Deferred {
        by: Vec<String>,
    },
    Alarm(String),
    /// The quorum needs members that other resources must start.
    OthersDown(Vec<String>),
}

/// What this run has tried, so that it tries nothing forever.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) started: BTreeSet<MemberKey>,
    pub(super) recreated: BTreeSet<MemberKey>,
    /// Given an empty directory in this run, and not yet added.
    pub(super) allocated: BTreeSet<MemberKey>,
    pub(super) added: BTreeSet<MemberKey>,
    pub(super) written: BTreeSet<MemberKey>,
    /// By peer URL.
    pub(super) removed_learners: BTreeSet<String>,
    pub(super) overdue: BTreeSet<Wait>,
    /// Safety rules that the simulation takes out, to show that it notices.
    #[cfg(test)]
    pub(super) waived: Option<super::safety::Rule>,
}

impl History {
    pub fn did(&mut self, step: &Step) {
        let (done, member_key) = match step {
            Step::Start(member_key) => (&mut self.started, member_key),
            Step::AllocateDataDir { member_key, .. } => (&mut self.allocated, member_key),
            Step::Recreate { member_key, .. } => {
                // Still seated, if the reply to its adding was lost.
                self.added.extend(self.allocated.take(member_key));
                (&mut self.recreated, member_key)
            }
            Step::AddLearner(member_key) => {
                self.recreated.remove(member_key);
                self.overdue.remove(&Wait::CatchingUp(member_key.clone()));
                self.allocated.remove(member_key);
                (&mut self.added, member_key)
            }
            Step::Write { member_key, .. } => (&mut self.written, member_key),
            Step::Remove(peer) => return self.removed_learners.extend(peer.learner.then(|| peer.peer_url.clone())),
            _ => return,
        };
        done.insert(member_key.clone());
        // Whatever was started deserves a fresh wait.
        self.overdue.retain(|wait| !matches!(wait, Wait::Quorum { .. }) && *wait != Wait::Serving(member_key.clone()));
    }

    /// Whether this run has done anything that may bring a quorum back.
    pub(super) fn has_repaired(&self) -> bool {
        [&self.started, &self.recreated, &self.written].iter().any(|members| !members.is_empty())
    }

    /// The wait's deadline has passed.
    pub fn gave_up(&mut self, wait: Wait) {
        self.overdue.insert(wait);
    }
}

impl Step {
    pub fn key(&self) -> Option<&MemberKey> {
        match self {
            Self::RemoveLeftovers(member_key)
            | Self::Start(member_key)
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
            Self::Start(member_key) => write!(f, "start {member_key}"),
            Self::Recreate { member_key, trust, .. } => {
                write!(f, "start {member_key} in a new container{}", trusting(trust))
            }
            Self::Restart { member_key, trust, .. } => write!(f, "restart {member_key}{}", trusting(trust)),
            Self::AllocateDataDir { member_key, address } => {
                write!(f, "give {member_key} an empty data directory on {address}")
            }
            Self::AddLearner(member_key) => write!(f, "add {member_key} at {} as a learner", member_key.peer_url),
            Self::Promote(peer) => write!(f, "promote {}", peer.label()),
            Self::MoveLeader { from, to } => write!(f, "move leadership off {} to {}", from.label(), to.label()),
            Self::Remove(peer) => write!(f, "remove {} from the cluster", peer.label()),
            Self::CleanUp(member_key, Disposal::Purge) => {
                write!(f, "remove the container and keys of {member_key}, and delete its data")
            }
            Self::CleanUp(member_key, _) => write!(f, "remove the container and keys of {member_key}"),
            Self::Disarm => f.write_str("clear the space alarm"),
            Self::SetAuth(on) => write!(f, "turn auth {}", if *on { "on" } else { "off" }),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quorum { .. } => f.write_str("a quorum"),
            Self::Leader => f.write_str("a leader"),
            Self::Serving(member_key) => write!(f, "{member_key} to serve"),
            Self::CatchingUp(member_key) => write!(f, "{member_key} to catch up"),
            Self::Others(member_key) => write!(f, "the members besides {member_key} to serve"),
        }
    }
}

impl Refusal {
    pub fn summary(&self) -> &'static str {
        match self {
            Self::NoQuorum { .. } | Self::NoLeader => "The cluster has no quorum",
            Self::WouldCostQuorum { .. } => "The change would cost the quorum",
            Self::LockedOut { .. } => "Authentication to etcd failed",
            Self::DiskNotMounted { .. } => "A data disk is not mounted",
            Self::NoHost => "No host of the cluster can be reached",
            Self::LastCopy(_) => "The data is only in memory",
            Self::Unreachable { .. } => "A host that is needed cannot be reached",
            Self::WillNotServe(_) => "A member does not serve",
            Self::JoinFailed(_) => "A new member could not join",
            Self::JoinBlocked { .. } | Self::OtherLearner { .. } => "No member can be added now",
            Self::NameTaken(_) | Self::Conflict { .. } => "A member's place is taken",
            Self::Readdressed { .. } => "A member's peer URL was changed by hand",
            Self::NotAdmitted { .. } => "Peers would reject a member's certificate",
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoQuorum { down, survivors } => {
                write!(
                    f,
                    "Too few members serve, so membership and data are left as they are. Not serving: {}. ",
                    join(down, ", ")
                )?;
                f.write_str("Bring their hosts back and apply again. If they are gone for good, take them out of the configuration and ")?;
                match survivors.iter().rev().max_by_key(|(_, progress)| progress) {
                    Some(_) if survivors.len() > 1 && survivors.iter().any(|(_, progress)| progress.is_none()) => write!(
                        f,
                        "rebuild from a survivor: restore {{ id = \"<new>\", from_member = \"<name>\" }}. Which of {} is furthest ahead could not be seen.",
                        join(survivors.iter().map(|(name, _)| name), ", ")
                    ),
                    Some((name, _)) => write!(
                        f,
                        "rebuild from {name}, the survivor that is furthest ahead: restore {{ id = \"<new>\", from_member = \"{name}\" }}."
                    ),
                    None => f.write_str("restore a snapshot: restore { id = \"<new>\", from = \"<file>\" }."),
                }
            }
            Self::LockedOut { members, failure } => {
                write!(f, "The provider cannot log in to {}: {failure}. ", join(members, ", "))?;
                f.write_str("The cluster may be serving its clients, so do not restore it. ")?;
                f.write_str(match failure {
                    ConnectionFailure::PermissionDenied => {
                        "Auth is on, so the provider needs a client certificate with the CN root from a CA that the \
                         members trust. Supply that CA and its key, and check that the user root has the role root."
                    }
                    _ => "Check the clocks, and apply with the CA that the members trust.",
                })
            }
            Self::DiskNotMounted { member_key, address, mount_point } => write!(
                f,
                "The data of {member_key} was on a file system at {mount_point} on {address}, and nothing is mounted there now. \
                 Mount it, or an empty disk in its place, and apply again. To do without that disk, give {member_key} another data_dir."
            ),
            Self::NoHost => f.write_str(
                "Nothing is known of the cluster, so nothing was changed. Check the network and the SSH settings. If every host is gone for good, restore a snapshot onto new ones.",
            ),
            Self::NoLeader => {
                f.write_str("The members do not agree on a leader. Check the network between them, then apply again.")
            }
            Self::WouldCostQuorum { member_key, down } => write!(
                f,
                "Taking {member_key} down would cost the quorum, as these do not serve: {}. Bring them back, or first replace or remove them in an apply of its own.",
                join(down, ", ")
            ),
            Self::LastCopy(member_key) => write!(
                f,
                "{member_key} cannot leave or join anew, as no other member that serves still has its data on disk. Stop nothing: take a snapshot now, then restore that."
            ),
            Self::Unreachable { member_key, address, cause } => {
                write!(
                    f,
                    "{member_key} on {address} must change, but {cause}. Bring the host back, or take {member_key} out of the configuration."
                )
            }
            Self::WillNotServe(member_key) => write!(
                f,
                "{member_key} does not serve, even in a new container. Mend the cause in its log and apply again, or replace it in the configuration."
            ),
            Self::JoinFailed(member_key) => write!(
                f,
                "{member_key} did not catch up, and was removed again. Mend the cause in its log, check that it and its peers reach each other at {}, and apply again. \
                 If a host connects from another address than its member's, add that address to extra_sans.",
                member_key.peer_url
            ),
            Self::JoinBlocked { member_key, down } => write!(
                f,
                "etcd will not add {member_key} while these do not serve: {}. Bring them back, or take them out of the configuration.",
                join(down, ", ")
            ),
            Self::NameTaken(member_key) => write!(
                f,
                "A container that is not this cluster's has the name that {member_key} needs. Remove it, import its cluster, or give the member or the cluster another name."
            ),
            Self::Readdressed { member_key, peer } => write!(
                f,
                "etcd lists {member_key} at {}. Put that back with `etcdctl member update {:x} --peer-urls={}`, then change peer_address in the configuration if it is to move.",
                peer.peer_url, peer.id, member_key.peer_url
            ),
            Self::Conflict { member_key, by } => write!(
                f,
                "{member_key} needs the name, ports or directory of {by}, which this resource does not manage. Import or remove that member, or move {member_key}."
            ),
            Self::OtherLearner { member_key, learner } => write!(
                f,
                "{member_key} cannot join while {learner}, which we do not manage, is a learner. Promote or remove that one with etcdctl."
            ),
            Self::NotAdmitted { member_key, by } => write!(
                f,
                "The peer certificate of {member_key} would be rejected by {}. Have them trust its CA and its CN first, then add {member_key}.",
                join(by, ", ")
            ),
        }
    }
}

impl Note {
    pub fn summary(&self) -> String {
        match self {
            Self::Unreachable { address, .. } => format!("The host {address} cannot be reached"),
            Self::Foreign(name) => format!("The member {name} is not managed here"),
            Self::DataMissing { member_key, .. } => format!("The data of {member_key} is missing"),
            Self::SameName { name, .. } => format!("Two members are named {name}"),
            Self::Deferred { .. } => "The change of CA is not finished".into(),
            Self::OthersDown(_) => "The cluster has no quorum".into(),
            Self::Alarm(alarm) => format!("etcd has raised the alarm {alarm}"),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable { member_key, cause, .. } => {
                write!(f, "{member_key} was not checked: {cause}. If the host is gone for good, replace or remove {member_key} in the configuration.")
            }
            Self::Foreign(name) => write!(f, "{name} is in etcd's member list but in no resource. It counts towards the quorum, and is left alone."),
            Self::DataMissing { member_key, address } => write!(
                f,
                "{} on {address} holds none, so an apply has {member_key} join again with an empty directory there. If the data is on a disk that is not mounted, mount it first.",
                member_key.data_dir
            ),
            Self::SameName { name, address } => write!(
                f,
                "Another flexkube_etcd_member has a member {name} on {address}, which is left alone. Unless that resource is being replaced, rename or remove one of the two."
            ),
            Self::Deferred { by } => write!(f, "The next pass waits for {}. All that is safe is done; the next plan shows the rest.", join(by, ", ")),
            Self::OthersDown(names) => write!(f, "It comes back with {}, which their own resources start.", join(names, ", ")),
            Self::Alarm(alarm) if alarm == "NOSPACE" => f.write_str(
                "The cluster takes no writes. Raise quota-backend-bytes in extra_args, or compact and defragment; an apply then clears the alarm.",
            ),
            Self::Alarm(_) => f.write_str("The cluster takes no writes. Replace the member that `etcdctl alarm list` names, then disarm the alarm."),
        }
    }
}
