//! When a voter may stop or leave, and when its data may be deleted.

use super::certificates::has_broken_certificate;
use super::observation::{ObservedMember, Ownership};
use super::situation::{Situation, only};
use super::{Decision, Disposal, LeafCertificates, Refusal, Step, Wait};
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, quorum};

/// Only this file can make one, so no other rule can plan a stop, a restart, a removal or a purge past its checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permit(());

/// A learner does not vote, and has no data that the voters lack. None for a voter.
pub(super) fn remove_learner(peer: &Peer) -> Option<Step> {
    peer.learner.then(|| Step::Remove(peer.clone(), Permit(())))
}

pub fn disposal_at_destroy(purge_data: bool, member: &ObservedMember) -> Disposal {
    let is_doubtful = member.is_data_set_aside || member.has_damaged_data();
    match purge_data {
        false => Disposal::Keep,
        true if is_doubtful || member.missing_mount().is_some() => Disposal::SetAside,
        true => Disposal::Purge(Permit(())),
    }
}

impl Situation<'_> {
    /// A member whose certificate is broken serves only for as long as its connections last. This resource repairs the
    /// members that it wants before it relies on them, and no others. No new certificate helps a host whose clock is wrong.
    pub fn can_rely_on(&self, peer: &Peer) -> bool {
        let gets_new_certificate = |member: &ObservedMember| {
            let host_state = member.host_state.as_ref().ok().filter(|_| self.is_wanted(member));
            host_state
                .is_some_and(|host_state| self.leaf_certificates_for(member, host_state) != LeafCertificates::Keep)
        };
        let is_broken = |member: &ObservedMember| has_broken_certificate(member) && !gets_new_certificate(member);
        self.observation.serves(peer)
            && !self.observation.member_of(peer).is_some_and(|member| is_broken(member) || member.is_drained)
    }

    fn others_serving(&self, peer: &Peer) -> usize {
        self.observation.voters().filter(|other| other.id != peer.id && self.can_rely_on(other)).count()
    }

    pub fn voters_down(&self) -> Vec<String> {
        self.observation
            .voters()
            .filter(|peer| !self.can_rely_on(peer))
            .map(|peer| self.label_of_absent(peer))
            .collect()
    }

    pub fn label_of_absent(&self, peer: &Peer) -> String {
        let is_drained = self.observation.member_of(peer).is_some_and(|member| member.is_drained);
        peer.label() + if is_drained { " (drained)" } else { "" }
    }

    pub fn can_spare(&self, peer: &Peer) -> bool {
        self.others_serving(peer) >= quorum(self.observation.voters().count()) || !Rule::QuorumWithoutTheStopped.holds()
    }

    /// One or two voters cannot spare any, so for them a restart pauses writes, and the plan says so.
    pub fn restart_safely(
        &self,
        member: &ObservedMember,
        peer: &Peer,
        restart: impl FnOnce(Permit) -> Step,
    ) -> Decision {
        let pause_is_unavoidable = self.observation.voters().count() <= 2 && self.voters_down().is_empty();
        if !self.can_spare(peer) && !pause_is_unavoidable {
            return self.would_cost_quorum(member);
        }
        self.after_handover(peer, restart(Permit(())))
    }

    /// For a member that is to stay down. None if the quorum may need it.
    pub fn stop_safely(&self, member: &ObservedMember) -> Option<Decision> {
        let stop = Step::Stop(member.key.clone(), Permit(()));
        match self.observation.peer_at(member) {
            _ if !member.runs() => Some(Decision::Do(vec![stop])),
            Some(peer) => {
                let remains = |other: &&Peer| {
                    other.id != peer.id && self.can_rely_on(other) && !self.observation.has_diverged(other)
                };
                let keeps_quorum =
                    self.observation.voters().filter(remains).count() >= quorum(self.observation.voters().count());
                (keeps_quorum || !Rule::DrainKeepsTheQuorum.holds()).then(|| self.after_handover(peer, stop))
            }
            None => self.observation.member_list.is_some().then_some(Decision::Do(vec![stop])),
        }
    }

    pub fn remove_safely(&self, member: &ObservedMember, peer: &Peer) -> Decision {
        let remaining = self.observation.voters().count() - 1;
        let others = || {
            self.observation
                .voters()
                .filter(|other| other.id != peer.id && self.observation.serves(other))
                .map(|other| self.observation.member_of(other))
        };
        // A member goes on serving from memory after its directory is wiped, so only its disk proves that a copy exists.
        let copy_remains = others().any(|other| {
            other.is_none_or(|other| other.host_state.as_ref().is_ok_and(|host_state| host_state.has_data))
        });
        let unseen = others().flatten().find_map(|other| self.unreachable(other));
        let at_risk = !copy_remains && others().count() > 0 && !(member.lacks_data() && unseen.is_some());
        if remaining == 0 || at_risk && Rule::CopiesOutliveTheRemoved.holds() {
            return Decision::Refuse(unseen.unwrap_or(Refusal::LastCopy(member.key.clone())));
        }
        // The provider reaches etcd only through the hosts of members that the record has.
        if self.desired.is_cluster_resource
            && others().count() > 0
            && others().all(|other| other.is_none())
            && self.observation.serves(peer)
        {
            return Decision::Refuse(Refusal::LastManagedMember(member.key.clone()));
        }
        if self.others_serving(peer) < quorum(remaining) && Rule::QuorumWithoutTheRemoved.holds() {
            return self.would_cost_quorum(member);
        }
        if self.observation.majority_depends_on(peer) {
            let diverged = self.observation.diverged_members();
            return Decision::Refuse(Refusal::WouldCostMajority { member_key: member.key.clone(), diverged });
        }
        let set_aside =
            self.set_data_aside(member).filter(|_| member.has_damaged_data() && Rule::DamagedDataIsSetAside.holds());
        set_aside.unwrap_or_else(|| self.after_handover(peer, Step::Remove(peer.clone(), Permit(()))))
    }

    /// Neither a member's hash nor the log of its last crash outlasts its removal, so the record must first say that its
    /// data is not to be purged. None if no purge would take that data.
    pub fn set_data_aside(&self, member: &ObservedMember) -> Option<Decision> {
        let could_be_purged = self.desired.purge_data && !self.is_wanted(member) && !member.is_data_set_aside;
        only(Step::SetDataAside(member.key.clone())).filter(|_| could_be_purged)
    }

    /// A member that is still wanted leaves only to be repaired, and what was taken for lost may be intact.
    pub fn disposal_of(&self, member: &ObservedMember) -> Disposal {
        let is_failed_join =
            self.history.added.contains(&member.key) && self.history.removed_learners.contains(&member.key.peer_url);
        if self.is_wanted(member) && !is_failed_join && Rule::RepairNeverPurges.holds() {
            return Disposal::Keep;
        }
        match disposal_at_destroy(self.desired.purge_data, member) {
            Disposal::SetAside if !Rule::DamagedDataIsSetAside.holds() => Disposal::Purge(Permit(())),
            disposal => disposal,
        }
    }

    pub fn would_cost_quorum(&self, member: &ObservedMember) -> Decision {
        let refusal = Refusal::WouldCostQuorum { member_key: member.key.clone(), down: self.voters_down() };
        self.wait_or(Wait::Others(member.key.clone()), refusal)
    }

    /// An election costs a second or more of writes; a handover, a few milliseconds.
    pub fn after_handover(&self, peer: &Peer, step: Step) -> Decision {
        let Some(leader) = self.observation.leader() else { return self.wait_or(Wait::Leader, Refusal::NoLeader) };
        let handover = self.hand_over(leader).filter(|_| leader.id == peer.id && Rule::HandOverLeadership.holds());
        handover.unwrap_or(Decision::Do(vec![step]))
    }

    /// None if the leader has no successor, or cannot be asked because it rejects the provider's login.
    pub fn hand_over(&self, leader: &Peer) -> Option<Decision> {
        let observation = self.observation;
        if observation.member_of(leader).is_some_and(|member| member.connection_failure().is_some()) {
            return None;
        }
        // Without a majority, members leave only once the user has chosen those that stay.
        let is_leaving = |peer: &Peer| self.own_peers().any(|(member, own)| own == peer && !self.is_wanted(member));
        let is_chosen =
            |other: &Peer| observation.majority_hash().is_none() && is_leaving(leader) && !is_leaving(other);
        let may_lead = |other: &&Peer| {
            let is_drained = observation.member_of(other).is_some_and(|member| member.is_drained);
            other.id != leader.id
                && observation.serves(other)
                && !is_drained
                && (observation.may_be_copied(other) || is_chosen(other))
        };
        // The best successor is one that will not have to hand over again in this run.
        let drawbacks = |other: &&Peer| {
            let member = observation.member_of(other);
            let own = member.filter(|member| member.ownership == Ownership::Own);
            let will_leave = own.is_some_and(|member| !self.is_wanted(member) || member.lacks_data());
            let will_restart = own.is_some_and(|member| self.needs_restart(member));
            let is_uninspected = member.is_none_or(|member| member.host_state.is_err());
            (will_leave, will_restart, is_uninspected, other.label())
        };
        let successor = observation.voters().filter(may_lead).min_by_key(drawbacks)?;
        Some(Decision::Do(vec![Step::MoveLeader { from: leader.clone(), to: successor.clone() }]))
    }

    pub fn leads(&self, peer: &Peer) -> bool {
        self.observation.leader().is_some_and(|leader| leader.id == peer.id)
    }
}
