//! Decides which member to defragment: one at a time, the leader last, and only while all voters serve.

use super::situation::Situation;
use super::{Decision, Refusal, Step, Wait};
use crate::cluster::rule::Rule;
use crate::etcd::{Alarm, EndpointStatus};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defragment {
    EveryMember,
    /// Those whose file is mostly free, by at least so many bytes, and those that hold up the end of a space alarm.
    IfFree(i64),
}

impl Situation<'_> {
    pub fn defragment(&self, which: Defragment) -> Option<Decision> {
        let observation = self.observation;
        let due = observation.voters().filter(|peer| {
            !self.history.defragmented.contains(&peer.id)
                && observation
                    .status_of(peer)
                    .map_or(which == Defragment::EveryMember, |status| self.is_due(status, which))
        });
        let peer = due.min_by_key(|peer| self.leads(peer))?;
        // A member answers nobody meanwhile, so the others must make a quorum, unless there are too few for that ever.
        let down = self.voters_down();
        if !down.is_empty() && Rule::DefragmentNeedsEveryVoter.holds() {
            return Some(self.wait_or(Wait::EveryVoter, Refusal::NotAllServe { task: "Defragmenting", down }));
        }
        Some(self.after_handover(peer, Step::Defragment(peer.clone())))
    }

    fn is_due(&self, status: &EndpointStatus, which: Defragment) -> bool {
        let Defragment::IfFree(least_bytes) = which else { return true };
        // etcd counts freed pages only at its next commit, and under the alarm there may be none.
        let holds_up_the_alarm = self.observation.has_alarm(Alarm::NoSpace) && !self.fits_quota(status.db_size);
        holds_up_the_alarm || status.db_size - status.db_in_use >= least_bytes.max(status.db_in_use)
    }
}
