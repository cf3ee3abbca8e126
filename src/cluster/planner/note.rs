//! What a user should hear about a cluster, whatever happens next.

use crate::cluster::config::MemberKey;
use crate::support::join;
use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Unreachable {
        member_key: MemberKey,
        address: String,
        cause: String,
    },
    Foreign {
        name: String,
        is_learner: bool,
    },
    DataMissing {
        member_key: MemberKey,
        address: String,
    },
    Drained {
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
    /// The data of this member differs from that of a majority.
    Diverged(String),
    /// The quorum needs members that other resources must start.
    OthersDown(Vec<String>),
    /// There is a quorum, but a member can be repaired only after other resources have started or restarted theirs.
    RepairWaits(Vec<String>),
}

impl Note {
    pub fn summary(&self) -> String {
        match self {
            Self::Unreachable { address, .. } => format!("The host {address} cannot be reached"),
            Self::Foreign { name, .. } => format!("The member {name} is not managed here"),
            Self::DataMissing { member_key, .. } => format!("The data of {member_key} is missing"),
            Self::Drained { member_key, .. } => format!("The member {member_key} is drained"),
            Self::SameName { name, .. } => format!("Two members are named {name}"),
            Self::Deferred { .. } => "The change of CA is not finished".into(),
            Self::OthersDown(_) => "The cluster has no quorum".into(),
            Self::RepairWaits(_) => "A repair may need a second apply".into(),
            Self::Diverged(name) => format!("The data of {name} differs from that of the other members"),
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
            Self::Foreign { name, is_learner: true } => write!(f, "{name} is a learner in etcd's member list, and in no resource. It does not vote, and is left alone. No member can join until it is promoted or removed."),
            Self::Foreign { name, .. } => write!(f, "{name} is in etcd's member list but in no resource. It counts towards the quorum, and is left alone."),
            Self::DataMissing { member_key, address } => write!(
                f,
                "It is not, or only partly, in {} on {address}, so an apply has {member_key} join again with an empty directory there. If the data is on a disk that is not mounted, mount it first.",
                join(member_key.directories(), " and ")
            ),
            Self::Drained { member_key, address } => write!(
                f,
                "No apply starts {member_key}, so the cluster tolerates one failure fewer. `terraform-provider-flexkube resume {address}` starts it, with the settings of the last apply."
            ),
            Self::SameName { name, address } => write!(
                f,
                "Another flexkube_etcd_member has a member {name} on {address}, which is left alone. Unless that resource is being replaced, rename or remove one of the two."
            ),
            Self::Deferred { by } => write!(f, "The next pass waits for {}. All that is safe is done; the next plan shows the rest.", join(by, ", ")),
            Self::OthersDown(names) => write!(f, "It comes back with {}, which their own resources start.", join(names, ", ")),
            Self::RepairWaits(names) => write!(f, "The repair may first need a change to {}, which their own resources make. The next plan shows what is left.", join(names, ", ")),
            Self::Alarm(alarm) if alarm == "NOSPACE" => f.write_str(
                "The cluster takes no writes. Run `terraform-provider-flexkube compact` and then `terraform-provider-flexkube defragment`, or raise quota-backend-bytes in extra_args. Either clears the alarm once there is room.",
            ),
            Self::Alarm(_) => f.write_str("The cluster takes no writes. An apply replaces any member whose data differs, and clears the alarm once all members serve and agree."),
            Self::Diverged(name) => write!(f, "Its clients may read wrong values. An apply of the resource that manages {name} has it rejoin, and leaves its old data on its host."),
        }
    }
}
