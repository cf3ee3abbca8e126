//! Decides which member to defragment: one at a time, the leader last, and only while all voters serve.

use super::Step;
use super::observation::Observation;
use crate::etcd::Peer;

/// A member answers nobody meanwhile, so the others must make a quorum, unless there are too few for that ever.
pub fn next_member(observation: &Observation, least_free_bytes: i64) -> Option<&Peer> {
    let is_mostly_free = |peer: &&Peer| {
        let status = observation.status_of(peer);
        status.is_some_and(|status| status.db_size - status.db_in_use >= least_free_bytes.max(status.db_in_use))
    };
    let all_serve = observation.voters().all(|peer| observation.serves(peer));
    observation
        .voters()
        .filter(|_| all_serve)
        .filter(is_mostly_free)
        .min_by_key(|peer| observation.leader() == Some(peer))
}

/// The step that comes first if that member is the leader.
pub fn handover(observation: &Observation, peer: &Peer) -> Option<Step> {
    let successor = observation.voters().find(|other| other.id != peer.id)?;
    (observation.leader() == Some(peer)).then(|| Step::MoveLeader { from: peer.clone(), to: successor.clone() })
}
