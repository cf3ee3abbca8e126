//! Why the planner refuses to go on, in words that name the member, the cause and the way out.

use crate::cluster::config::MemberKey;
use crate::etcd::{ConnectionFailure, Peer, quorum};
use crate::support::{ErrorKind, UserError, join};
use std::fmt;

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
    /// No recorded host answers, and the hosts of the wanted members have the containers of these recorded ones.
    HostsReaddressed(Vec<String>),
    WouldCostQuorum {
        member_key: MemberKey,
        down: Vec<String>,
    },
    /// `voters` is zero if there is no quorum.
    DrainWouldCostQuorum {
        names: Vec<String>,
        remaining: usize,
        voters: usize,
        down: Vec<String>,
    },
    DrainUnderAlarm(String),
    CannotDrain {
        member_key: MemberKey,
        cause: String,
    },
    StorageNotDowngraded(Vec<String>),
    NotAllServe {
        task: &'static str,
        down: Vec<String>,
    },
    MustResume {
        drained: Vec<String>,
        because: &'static str,
    },
    /// The data of these members differs, and no quorum has the same.
    NoMajority(Vec<String>),
    /// Without this member, no quorum would have the same data.
    WouldCostMajority {
        member_key: MemberKey,
        diverged: Vec<String>,
    },
    LastCopy(MemberKey),
    LastManagedMember(MemberKey),
    KeyNotFound,
    KeysNotStored,
    LastKeyFile(MemberKey),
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
        peer: Box<Peer>,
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
    /// With the name in `from_member`.
    RebuildWithQuorum(String),
    /// The name in `from_member` is of no member that can be reached and has data.
    NoSurvivor(String),
    /// A restore must stop a member whose host is unreachable.
    CannotStop {
        member_key: MemberKey,
        address: String,
        cause: String,
    },
    /// A restore must stop members that serve, and that no resource manages or can reach.
    CannotStopOthers(Vec<String>),
}

impl Refusal {
    /// Whether the refusal may go away once other resources have repaired or restarted their members.
    pub(super) fn may_depend_on_others(&self) -> bool {
        matches!(
            self,
            Self::NoQuorum { .. }
                | Self::WouldCostQuorum { .. }
                | Self::NoMajority(_)
                | Self::WouldCostMajority { .. }
                | Self::JoinBlocked { .. }
                | Self::NotAdmitted { .. }
                | Self::LockedOut { failure: ConnectionFailure::CertificateRejected, .. }
        )
    }

    pub fn summary(&self) -> &'static str {
        match self {
            Self::NoQuorum { .. } | Self::NoLeader => "The cluster has no quorum",
            Self::WouldCostQuorum { .. } => "The change would cost the quorum",
            Self::LockedOut { .. } => "Authentication to etcd failed",
            Self::DiskNotMounted { .. } => "A data disk is not mounted",
            Self::NoHost => "No host of the cluster can be reached",
            Self::HostsReaddressed(_) => "The hosts have new addresses",
            Self::DrainWouldCostQuorum { .. } | Self::DrainUnderAlarm(_) | Self::CannotDrain { .. } => {
                "The host cannot be drained"
            }
            Self::NotAllServe { .. } => "Every member must serve first",
            Self::StorageNotDowngraded(_) => "The downgrade cannot go on",
            Self::MustResume { .. } => "A drained member is needed",
            Self::NoMajority(_) | Self::WouldCostMajority { .. } => "The members have different data",
            Self::LastCopy(_) => "The data is only in memory",
            Self::KeyNotFound => "The cluster's keys were found on no host",
            Self::KeysNotStored | Self::LastKeyFile(_) => "The cluster's keys would be lost",
            Self::LastManagedMember(_) => "The last managed member cannot leave",
            Self::Unreachable { .. } => "A host that is needed cannot be reached",
            Self::WillNotServe(_) => "A member does not serve",
            Self::JoinFailed(_) => "A new member could not join",
            Self::JoinBlocked { .. } | Self::OtherLearner { .. } => "No member can be added now",
            Self::NameTaken(_) | Self::Conflict { .. } => "A member's name or address is in use",
            Self::Readdressed { .. } => "A member's peer URL was changed by hand",
            Self::NotAdmitted { .. } => "Peers would reject a member's certificate",
            Self::RebuildWithQuorum(_) | Self::NoSurvivor(_) | Self::CannotStop { .. } | Self::CannotStopOthers(_) => {
                "The restore cannot start"
            }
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
            Self::HostsReaddressed(names) => write!(
                f,
                "No member answers at its old address, and the new hosts have the containers of {}. Members that cannot reach \
                 each other have no quorum with which to change their addresses. Rebuild the cluster from the data of one, which \
                 keeps every write that this member has: restore {{ id = \"<new>\", from_member = \"{}\" }}.",
                join(names, ", "),
                names.first().map_or("<name>", String::as_str)
            ),
            Self::NoLeader => {
                f.write_str("The members do not agree on a leader. Check the network between them, then apply again.")
            }
            Self::WouldCostQuorum { member_key, down } => write!(
                f,
                "Taking {member_key} down would cost the quorum, as these do not serve: {}. Bring them back, or first replace or remove them in an apply of its own.",
                join(down, ", ")
            ),
            Self::DrainWouldCostQuorum { names, voters: 0, .. } => {
                write!(f, "The cluster has no quorum, so it cannot spare {}. Run `status` to see why.", join(names, ", "))
            }
            Self::DrainWouldCostQuorum { names, remaining, voters, down } => {
                write!(
                    f,
                    "Stopping {} would cost the quorum: {remaining} of {voters} voters would serve, and {} must. ",
                    join(names, ", "),
                    quorum(*voters)
                )?;
                match &down[..] {
                    [] => f.write_str("Add members on other hosts first."),
                    down => write!(f, "First resume or repair {}.", join(down, ", ")),
                }
            }
            Self::CannotDrain { member_key, cause } => {
                write!(f, "{member_key} cannot be stopped: {cause}. Try again once its host answers.")
            }
            Self::DrainUnderAlarm(alarm) => write!(
                f,
                "etcd has raised the alarm {alarm}, and grants no lease that would keep two drains apart. Run `doctor` to see how to clear it."
            ),
            Self::NotAllServe { task, down } => write!(
                f,
                "{task} needs every voter, and these do not serve: {}. Resume them, or repair them with an apply of the last configuration that worked.",
                join(down, ", ")
            ),
            Self::StorageNotDowngraded(names) => write!(
                f,
                "These have not converted their files for the older etcd, so no member was restarted: {}. Their logs say why. Apply again to go on, or revert the version to cancel the downgrade.",
                join(names, ", ")
            ),
            Self::MustResume { drained, because } => write!(
                f,
                "{because}, and these are drained: {}. Run `terraform-provider-flexkube resume` for their hosts first.",
                join(drained, ", ")
            ),
            Self::NoMajority(names) => write!(
                f,
                "The data of {} differs, and no majority of the members agrees, so the provider cannot tell which is right. \
                 Bring back any member that is down. Or choose: take the members that you distrust out of the configuration, \
                 add none, and apply. Their data stays on their hosts. Or restore a snapshot.",
                join(names, " and ")
            ),
            Self::WouldCostMajority { member_key, diverged } => write!(
                f,
                "{member_key} cannot leave or rejoin yet. The data of {} differs, and without {member_key} no majority would show \
                 which data is right. Keep every member in the configuration and apply, or let the supervisor act. That \
                 replaces the wrong data. Then make this change.",
                join(diverged, " and ")
            ),
            Self::LastCopy(member_key) => write!(
                f,
                "{member_key} cannot leave or rejoin, as no other member that serves still has its data on disk. Stop nothing: take a snapshot now, then restore that."
            ),
            Self::Unreachable { member_key, address, cause } => {
                write!(
                    f,
                    "{member_key} on {address} must change, but {cause}. Bring the host back, or take {member_key} out of the configuration."
                )
            }
            Self::LastManagedMember(member_key) => write!(
                f,
                "Without {member_key}, the cluster would have only members that the provider does not know. Apply the last configuration \
                 that worked if they are flexkube_etcd_member resources. Otherwise add a member on another host first."
            ),
            Self::KeyNotFound => f.write_str(
                "key_storage is \"hosts\", and no host that can be reached has the keys. Bring back any host of a member, and apply again. \
                 If the keys are gone for good, raise ca_generation to make a new CA. With auth on, restore a snapshot instead, which makes one too.",
            ),
            Self::KeysNotStored => f.write_str(
                "No member's host can be given the keys, so they cannot be left out of the state. Bring a host back, and apply again.",
            ),
            Self::LastKeyFile(member_key) => write!(
                f,
                "The host of {member_key} is the only one that can be reached and has the cluster's keys, so it is not cleaned up yet. \
                 Bring another member's host back, and apply again."
            ),
            Self::WillNotServe(member_key) => write!(
                f,
                "{member_key} does not serve, even after a restart. Correct the cause in its log and apply again, or replace it in the configuration."
            ),
            Self::JoinFailed(member_key) => write!(
                f,
                "{member_key} did not catch up, and was removed again. Correct the cause in its log, check that it and its peers reach each other at {}, and apply again. \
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
                "A container or unit that is not this cluster's has the name that {member_key} needs. Remove it, import its cluster, or give the member or the cluster another name."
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
                "{member_key} cannot join while {learner}, which no resource manages, is a learner. Promote or remove that one with etcdctl."
            ),
            Self::NotAdmitted { member_key, by } => write!(
                f,
                "The peer certificate of {member_key} would be rejected by {}. Have them trust its CA and its CN first, then add {member_key}.",
                join(by, ", ")
            ),
            Self::RebuildWithQuorum(name) => write!(
                f,
                "The cluster has a quorum, so rebuilding it from {name} could only lose writes. Remove the restore block: a plain apply repairs or replaces members."
            ),
            Self::NoSurvivor(name) => write!(
                f,
                "from_member is {name:?}, but no member of that name can be reached and has data. Name a survivor, or restore from a snapshot."
            ),
            Self::CannotStop { member_key, address, cause } => write!(
                f,
                "Every member must stop, but {member_key} cannot: {cause}. Bring {address} back, or take the member out of the configuration."
            ),
            Self::CannotStopOthers(names) => write!(
                f,
                "Every member must stop, but the provider cannot stop {}. Remove them from the cluster first.",
                join(names, ", ")
            ),
        }
    }
}

impl From<Refusal> for UserError {
    fn from(refusal: Refusal) -> Self {
        let is_about_quorum =
            matches!(refusal, Refusal::NoQuorum { .. } | Refusal::NoLeader | Refusal::WouldCostQuorum { .. });
        Self::new(refusal.summary(), refusal.to_string()).of_kind(if is_about_quorum {
            ErrorKind::Quorum
        } else {
            ErrorKind::Other
        })
    }
}
