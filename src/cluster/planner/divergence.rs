//! Finds members whose data differs from that of the others, and replaces them. Such a member serves as if nothing were
//! wrong, so only a comparison of hashes shows it.

use super::inventory::Inventory;
use super::observation::{Observation, ObservedMember};
use super::situation::Situation;
use super::{Decision, Refusal};
use crate::cluster::rule::Rule;
use crate::etcd::{Alarm, KeyHash, Peer, quorum};
use std::collections::BTreeMap;

/// A database up to this size is hashed in a few tens of milliseconds, so every plan can afford it.
const QUICK_TO_HASH_BYTES: i64 = 64 << 20;

/// By member ID. None for a member that was asked and gave no answer.
pub type Hashes = BTreeMap<u64, Option<KeyHash>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Compare {
    /// Only if that is quick, or there is a sign of a difference.
    IfCheap,
    Always,
}

pub fn is_quick_to_hash(observation: &Observation) -> bool {
    observation.statuses.values().all(|status| status.db_in_use <= QUICK_TO_HASH_BYTES)
}

/// Whether the members must be asked for their hashes now.
pub fn is_comparison_due(inventory: &Inventory, when: Compare) -> bool {
    let observation = &inventory.observation;
    let has_sign = observation.has_alarm(Alarm::Corrupt)
        || inventory.inspections.values().any(|inspection| inspection.has_divergence_note());
    (when == Compare::Always || has_sign || is_quick_to_hash(observation))
        && observation.voters().count() > 1
        && !observation.bootstrapping
        && observation.serving_voters().any(|peer| !observation.hashes.contains_key(&peer.id))
}

/// The revision to hash, given those of the members: one that most have reached. None means each member's newest.
///
/// For a revision that has just been compacted, etcd may refuse its number, or answer from a cache that not all members have.
/// So where `earlier` answers could not be compared and no write is going on, the newest is asked for.
pub fn revision_to_compare(mut revisions: Vec<i64>, earlier: &Hashes) -> Option<i64> {
    revisions.sort_unstable();
    let median = revisions.get(revisions.len().saturating_sub(1) / 2).copied();
    median.filter(|_| revisions.first() != revisions.last() || is_unanimous(earlier) || has_contradiction(earlier))
}

pub fn has_contradiction(hashes: &Hashes) -> bool {
    let answers = || hashes.values().flatten();
    answers().any(|one| answers().any(|other| contradict(*one, *other)))
}

/// The answers that were the same twice. While a member compacts a database that has no keys left, its hash keeps changing.
pub fn repeated(first: &Hashes, second: Hashes) -> Hashes {
    second.into_iter().map(|(id, hash)| (id, hash.filter(|_| first.get(&id) == Some(&hash)))).collect()
}

/// Forgets the hashes that are no longer valid. The remaining ones may then be too few for a majority, so the members
/// that gave no hash are forgotten too, and the next comparison asks them again.
pub fn forget_outdated_hashes(hashes: &mut Hashes, is_valid: impl Fn(u64) -> bool) {
    let loses_an_answer = hashes.iter().any(|(id, hash)| hash.is_some() && !is_valid(*id));
    hashes.retain(|id, hash| is_valid(*id) && (hash.is_some() || !loses_an_answer));
}

/// Whether the answers differ, or one is missing that could make a majority of so many `voters`.
pub fn must_ask_again(hashes: &Hashes, voters: usize) -> bool {
    let answers = hashes.values().flatten().count();
    !is_unanimous(hashes) || answers < hashes.len() && (1..quorum(voters)).contains(&answers)
}

/// Whether all answers are the same hash.
fn is_unanimous(hashes: &Hashes) -> bool {
    let mut answers = hashes.values().flatten();
    answers.next().is_none_or(|first| matches!(first, KeyHash::Hash { .. }) && answers.all(|other| other == first))
}

/// Whether the two answers prove that the data differs.
fn contradict(one: KeyHash, other: KeyHash) -> bool {
    match (one, other) {
        (
            KeyHash::Hash { revision, compact_revision, hash },
            KeyHash::Hash { revision: other_revision, compact_revision: other_compact_revision, hash: other_hash },
        ) => (revision, compact_revision) == (other_revision, other_compact_revision) && hash != other_hash,
        (KeyHash::Hash { .. }, KeyHash::FutureRevision) | (KeyHash::FutureRevision, KeyHash::Hash { .. }) => true,
        _ => false,
    }
}

impl Observation {
    fn hash_of(&self, peer: &Peer) -> Option<KeyHash> {
        self.hashes.get(&peer.id).copied().flatten()
    }

    fn is_contradicted(&self, peer: &Peer) -> bool {
        let own = self.hash_of(peer);
        self.voters().any(|other| own.zip(self.hash_of(other)).is_some_and(|(own, other)| contradict(own, other)))
    }

    pub fn has_divergence(&self) -> bool {
        self.voters().any(|peer| self.is_contradicted(peer))
    }

    /// The hash that a quorum of the voters has.
    pub fn majority_hash(&self) -> Option<KeyHash> {
        self.hash_of_a_quorum(self.voters().collect())
    }

    /// What `majority_hash` would be once this voter has left.
    fn majority_hash_without(&self, peer: &Peer) -> Option<KeyHash> {
        self.hash_of_a_quorum(self.voters().filter(|other| other.id != peer.id).collect())
    }

    /// Whether nothing would show any more which data is right, once this voter has left.
    pub fn majority_depends_on(&self, peer: &Peer) -> bool {
        self.has_divergence()
            && self.majority_hash().is_some()
            && self.majority_hash_without(peer).is_none()
            && Rule::RemovalKeepsTheMajority.holds()
    }

    fn hash_of_a_quorum(&self, voters: Vec<&Peer>) -> Option<KeyHash> {
        let hashes = || voters.iter().filter_map(|peer| self.hash_of(peer));
        let needed = if Rule::OnlyAMajorityOutvotesData.holds() { quorum(voters.len()) } else { 1 };
        let is_common = |hash: &KeyHash| hashes().filter(|other| other == hash).count() >= needed;
        hashes().filter(|hash| matches!(hash, KeyHash::Hash { .. })).rfind(is_common)
    }

    /// Whether the member's data differs from the majority's or, if there is no majority, from any other member's.
    pub fn has_diverged(&self, peer: &Peer) -> bool {
        match self.majority_hash() {
            Some(majority) => self.hash_of(peer).is_some_and(|own| contradict(own, majority)),
            None => self.is_contradicted(peer),
        }
    }

    /// Whether the member may be the source of a snapshot, or be made the leader, from which new members get their data.
    /// Where too few answer for a comparison, a backup that is unchecked is better than none.
    pub fn may_be_copied(&self, peer: &Peer) -> bool {
        let only_others_answered =
            self.hashes.get(&peer.id) == Some(&None) && self.hashes.values().any(Option::is_some);
        let is_trusted = match self.majority_hash() {
            Some(majority) => self.hash_of(peer) == Some(majority),
            None => !self.has_divergence() && !only_others_answered,
        };
        is_trusted || !Rule::DivergedDataIsNotCopied.holds()
    }

    pub fn diverged_leader(&self) -> Option<&Peer> {
        self.leader().filter(|leader| self.has_diverged(leader) && Rule::DivergedDataIsNotCopied.holds())
    }

    pub fn diverged_members(&self) -> Vec<String> {
        self.voters().filter(|peer| self.has_diverged(peer)).map(Peer::label).collect()
    }

    /// Whether every voter was compared, and all have the same data.
    pub fn all_voters_agree(&self) -> bool {
        self.voters().count() == 1
            || self.voters().all(|peer| self.hash_of(peer).is_some() && self.hash_of(peer) == self.majority_hash())
    }

    /// None unless members differ and no majority agrees.
    pub fn refusal_without_majority(&self) -> Option<Refusal> {
        (self.has_divergence() && self.majority_hash().is_none()).then(|| Refusal::NoMajority(self.diverged_members()))
    }
}

impl Situation<'_> {
    /// A member that is still wanted then joins anew, beside its old data.
    pub fn remove_diverged_members(&self) -> Option<Decision> {
        let observation = self.observation;
        if let Some(refusal) = observation.refusal_without_majority() {
            // The destroy of a member resource must succeed once its member is out, or Terraform skips the other edits.
            if self.wanted.is_empty() && self.own_peers().next().is_none() {
                return None;
            }
            let pending = || self.await_members().filter(|decision| matches!(decision, Decision::Wait(_)));
            return self.remove_distrusted_member().or_else(pending).or(Some(Decision::Refuse(refusal)));
        }
        let can_be_replaced = |member: &ObservedMember| member.host_state.is_ok() || !self.is_wanted(member);
        match self.own_peers().find(|(member, peer)| observation.has_diverged(peer) && can_be_replaced(member)) {
            Some((member, peer)) => Some(self.remove_with_doubtful_data(member, peer)),
            None => self.hand_over(observation.diverged_leader()?),
        }
    }

    /// Without a majority only the user can choose, by taking members out of the configuration and adding none. A member
    /// that is down may leave before the choice is plain, since each resource sees only its own edit.
    fn remove_distrusted_member(&self) -> Option<Decision> {
        let observation = self.observation;
        if !self.wanted.keys().all(|key| self.own_peers().any(|(member, _)| member.key == **key)) {
            return None;
        }
        let leaving: Vec<_> = self.own_peers().filter(|(member, _)| !self.is_wanted(member)).collect();
        let mut staying = observation.voters().filter(|peer| leaving.iter().all(|(_, other)| other.id != peer.id));
        let first = observation.hash_of(staying.next()?);
        let chosen = first.filter(|_| staying.all(|peer| observation.hash_of(peer) == first));
        let may_leave_now = |peer: &Peer| {
            // A smaller cluster has a smaller quorum, with which the next round would replace the members that stay.
            let outvotes_the_user =
                observation.majority_hash_without(peer).is_some_and(|majority| Some(majority) != chosen);
            (chosen.is_some() || !observation.serves(peer))
                && !(outvotes_the_user && Rule::DistrustedDataGetsNoMajority.holds())
        };
        let candidates = leaving.iter().filter(|(_, peer)| may_leave_now(peer));
        let (member, peer) = candidates.min_by_key(|(_, peer)| observation.serves(peer))?;
        Some(self.remove_with_doubtful_data(member, peer))
    }

    fn remove_with_doubtful_data(&self, member: &ObservedMember, peer: &Peer) -> Decision {
        let set_aside = self.set_data_aside(member).filter(|_| Rule::DivergedDataIsSetAside.holds());
        set_aside.unwrap_or_else(|| self.remove_safely(member, peer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(compact_revision: i64, hash: u32) -> Option<KeyHash> {
        Some(KeyHash::Hash { revision: 9, compact_revision, hash })
    }

    /// The members are named 0, 1 and so on.
    fn observed(hashes: &[Option<KeyHash>]) -> Observation {
        let peer = |id: u64| Peer { id, name: id.to_string(), ..Peer::default() };
        Observation {
            member_list: Some((0..hashes.len() as u64).map(peer).collect()),
            hashes: (0..).zip(hashes.iter().copied()).collect(),
            ..Observation::default()
        }
    }

    #[test]
    fn a_compaction_between_two_answers_is_no_difference() {
        assert!(!observed(&[hash(1, 7), hash(5, 8), Some(KeyHash::Compacted)]).has_divergence());
    }

    #[test]
    fn a_member_that_lacks_the_revision_has_diverged() {
        assert_eq!(observed(&[hash(1, 7), Some(KeyHash::FutureRevision), hash(1, 7)]).diverged_members(), ["1"]);
    }

    #[test]
    fn a_member_that_gave_no_answer_is_not_copied() {
        let observation = observed(&[hash(1, 7), hash(1, 7), None]);
        assert_eq!(
            observation.voters().map(|peer| observation.may_be_copied(peer)).collect::<Vec<_>>(),
            [true, true, false]
        );
    }

    #[test]
    fn without_a_majority_a_member_that_answered_is_copied_rather_than_one_that_did_not() {
        let copied = |hashes: &[_]| {
            let observation = observed(hashes);
            observation.voters().map(|peer| observation.may_be_copied(peer)).collect::<Vec<_>>()
        };
        assert_eq!(copied(&[hash(1, 7), None]), [true, false]);
        assert_eq!(copied(&[None, None]), [true, true]);
    }

    #[test]
    fn members_are_asked_again_if_a_missing_answer_leaves_no_majority() {
        let is_due = |hashes: &[_]| must_ask_again(&observed(hashes).hashes, 3);
        assert!(is_due(&[hash(1, 7), None]));
        assert!(!is_due(&[hash(1, 7), hash(1, 7), None]));
    }

    #[test]
    fn level_members_are_asked_by_number_unless_that_has_failed() {
        assert_eq!(revision_to_compare(vec![9, 9, 9], &Hashes::new()), Some(9));
        assert_eq!(revision_to_compare(vec![9, 9, 9], &observed(&[Some(KeyHash::Compacted); 3]).hashes), None);
    }

    #[test]
    fn a_hash_that_is_still_changing_proves_nothing() {
        let answers = |last| observed(&[hash(1, 7), hash(1, 7), hash(1, last)]).hashes;
        assert!(!has_contradiction(&repeated(&answers(8), answers(9))));
        assert!(has_contradiction(&repeated(&answers(8), answers(8))));
    }

    #[test]
    fn a_member_that_gave_no_answer_counts_for_no_side() {
        let observation = observed(&[hash(1, 7), hash(1, 7), hash(1, 8), None, None]);
        assert!(observation.refusal_without_majority().is_some());
        assert!(!observed(&[hash(1, 7), hash(1, 7), None]).all_voters_agree());
    }
}
