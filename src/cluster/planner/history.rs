//! What a run has tried so far.

use super::{Step, Wait};
use crate::cluster::config::MemberKey;
use std::collections::BTreeSet;

/// What this run has tried, so that it tries nothing forever.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) started: BTreeSet<MemberKey>,
    pub(super) recreated: BTreeSet<MemberKey>,
    /// The members that got an empty directory in this run, and are not added yet.
    pub(super) allocated: BTreeSet<MemberKey>,
    pub(super) added: BTreeSet<MemberKey>,
    pub(super) written: BTreeSet<MemberKey>,
    /// By peer URL.
    pub(super) removed_learners: BTreeSet<String>,
    /// By member ID.
    pub(super) defragmented: BTreeSet<u64>,
    pub(super) overdue: BTreeSet<Wait>,
}

impl History {
    pub fn did(&mut self, step: &Step) {
        let (done, member_key) = match step {
            Step::Start(member_key) => (&mut self.started, member_key),
            Step::AllocateDataDir { member_key, .. } => (&mut self.allocated, member_key),
            Step::Recreate { member_key, .. } => {
                // The member is still in `allocated` if etcd's reply to adding it was lost.
                self.added.extend(self.allocated.take(member_key));
                (&mut self.recreated, member_key)
            }
            Step::AddLearner(member_key) => {
                self.recreated.remove(member_key);
                self.overdue.remove(&Wait::CatchingUp(member_key.clone()));
                self.allocated.remove(member_key);
                (&mut self.added, member_key)
            }
            Step::Write { member_key, .. } | Step::WriteRevocationList(member_key) => (&mut self.written, member_key),
            Step::Remove(peer, _) => return self.removed_learners.extend(peer.learner.then(|| peer.peer_url.clone())),
            Step::Defragment(peer) => return self.defragmented.extend([peer.id]),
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

    pub fn defragmented_count(&self) -> usize {
        self.defragmented.len()
    }

    /// Notes that the wait has timed out.
    pub fn gave_up(&mut self, wait: Wait) {
        self.overdue.insert(wait);
    }
}
