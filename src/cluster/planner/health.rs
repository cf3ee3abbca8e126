//! Says why a member is not healthy, for `status` and `doctor`.

use super::Refusal;
use super::inventory::Inventory;
use super::observation::{Observation, ObservedMember};
use super::reason::fault_of;
use crate::support::join;
use std::time::Duration;

/// An attempt to connect from one member's host to another member's peer port.
#[derive(Clone)]
pub struct PeerLink {
    pub from: String,
    pub to: String,
    /// None if no connection was made.
    pub round_trip: Option<Duration>,
}

/// `links` lead to one of so many `members`, from the hosts of those that serve.
pub fn others_agree_it_is_down(links: &[PeerLink], members: usize) -> bool {
    links.len() >= crate::etcd::quorum(members) && links.iter().all(|link| link.round_trip.is_none())
}

/// None if the cluster has a quorum. Otherwise it completes a sentence whose subject is the cluster.
pub fn lack_of_quorum(observation: &Observation) -> Option<&'static str> {
    if observation.member_list.is_some() {
        None
    } else if observation.current_members().all(|member| member.host_state.is_err()) {
        Some("cannot be checked: none of its hosts answers")
    } else if Refusal::of_lockout(observation).is_some() {
        Some("cannot be checked: authentication to etcd failed")
    } else {
        Some("has no quorum, and takes no writes")
    }
}

/// None for a member that is healthy. `links` may be empty.
pub fn reason(inventory: &Inventory, member: &ObservedMember, links: &[PeerLink]) -> Option<String> {
    let observation = &inventory.observation;
    let (peer, cause) = (observation.peer_at(member), inventory.causes.get(&member.key));
    let serves = peer.is_some_and(|peer| observation.serves(peer));
    let reason = match (&member.host_state, member.missing_mount()) {
        _ if member.is_drained => format!("it is drained, until `resume {}`", member.location.address),
        (Err(cause), _) if serves => format!("it serves, but {cause}"),
        (Err(cause), _) => cause.clone(),
        (_, Some(mount_point)) => format!("nothing is mounted at {mount_point}"),
        _ if peer.is_some_and(|peer| observation.has_diverged(peer)) => {
            "its data differs from that of other members".into()
        }
        _ if peer.is_none() && observation.member_list.is_some() => "it is not in etcd's member list".into(),
        _ => match (fault_of(member), cause, observation.status_at(member)) {
            (Some(fault), ..) => fault,
            _ if serves => return None,
            _ if peer.is_some_and(|peer| peer.learner) => "it is a learner, and does not vote yet".into(),
            (_, Some(cause), _) => format!("it runs, but {cause}"),
            (_, _, Some(status)) if status.leader == 0 => "it has no leader".into(),
            _ => "it knows a leader, but serves no read in time".into(),
        },
    };
    let blocked = blocked_links(&member.key.name, links).filter(|_| !serves && member.runs());
    Some(join([reason].into_iter().chain(blocked), "; "))
}

fn blocked_links(name: &str, links: &[PeerLink]) -> impl Iterator<Item = String> + use<> {
    let failed = || links.iter().filter(|link| link.round_trip.is_none());
    let sources = join(failed().filter(|link| link.to == name).map(|link| &link.from), ", ");
    let targets = join(failed().filter(|link| link.from == name).map(|link| &link.to), ", ");
    let inbound = (!sources.is_empty()).then(|| format!("{sources} cannot connect to its peer port"));
    inbound.into_iter().chain((!targets.is_empty()).then(|| format!("it cannot connect to the peer port of {targets}")))
}
