//! When a voter may stop or leave, and when its data may be deleted.

use super::observation::Place;
use super::situation::Situation;
use super::{Disposal, Refusal, Step, Verdict, Wait};
use crate::etcd::{Peer, quorum};

/// Each can be taken out in the simulation, which must then fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    QuorumWithoutTheStopped,
    QuorumWithoutTheRemoved,
    CopiesOutliveTheRemoved,
    HandOverLeadership,
    CatchUpBeforePromotion,
    NeverStartWithoutData,
    AdmitBeforeShowing,
    TrustWhatIsInUse,
    RepairNeverPurges,
    DamagedDataIsSetAside,
    MissingDiskIsNotLostData,
}

pub fn disposal_at_destroy(purge_data: bool, place: &Place) -> Disposal {
    let is_damaged = place.process().is_some_and(|process| process.damaged);
    match purge_data {
        false => Disposal::Keep,
        true if is_damaged || place.missing_mount().is_some() => Disposal::SetAside,
        true => Disposal::Purge,
    }
}

impl Situation<'_> {
    #[cfg(test)]
    pub fn holds(&self, rule: Rule) -> bool {
        self.history.waived != Some(rule)
    }

    #[cfg(not(test))]
    pub fn holds(&self, _: Rule) -> bool {
        true
    }

    fn others_serving(&self, peer: &Peer) -> usize {
        self.seen.voters().filter(|other| other.id != peer.id && self.seen.serves(other)).count()
    }

    pub fn voters_down(&self) -> Vec<String> {
        self.seen.voters().filter(|peer| !self.seen.serves(peer)).map(Peer::label).collect()
    }

    pub fn can_spare(&self, peer: &Peer) -> bool {
        self.others_serving(peer) >= quorum(self.seen.voters().count()) || !self.holds(Rule::QuorumWithoutTheStopped)
    }

    /// One or two voters cannot spare any, so for them a restart pauses writes, and the plan says so.
    pub fn restart_safely(&self, place: &Place, peer: &Peer, restart: Step) -> Verdict {
        let pause_is_unavoidable = self.seen.voters().count() <= 2 && self.voters_down().is_empty();
        if !self.can_spare(peer) && !pause_is_unavoidable {
            return self.would_cost_quorum(place);
        }
        self.after_handover(peer, restart)
    }

    pub fn remove_safely(&self, place: &Place, peer: &Peer) -> Verdict {
        let remaining = self.seen.voters().count() - 1;
        let lacks_data = |place: &Place| place.site.as_ref().is_ok_and(|site| !site.has_data);
        let others = || {
            self.seen
                .voters()
                .filter(|other| other.id != peer.id && self.seen.serves(other))
                .map(|other| self.seen.place_of(other))
        };
        // A member serves on from memory when its directory is wiped, so only a look at its disk proves a copy.
        let copy_remains =
            others().any(|other| other.is_none_or(|other| other.site.as_ref().is_ok_and(|site| site.has_data)));
        let unseen = others().flatten().find_map(|other| self.unreachable(other));
        let at_risk = !copy_remains && others().count() > 0 && !(lacks_data(place) && unseen.is_some());
        if remaining == 0 || at_risk && self.holds(Rule::CopiesOutliveTheRemoved) {
            return Verdict::Refuse(unseen.unwrap_or(Refusal::LastCopy(place.seat.clone())));
        }
        if self.others_serving(peer) < quorum(remaining) && self.holds(Rule::QuorumWithoutTheRemoved) {
            return self.would_cost_quorum(place);
        }
        self.after_handover(peer, Step::Remove(peer.clone()))
    }

    /// A member that is still wanted leaves only to be repaired, and what was taken for lost may be intact.
    pub fn disposal_of(&self, place: &Place) -> Disposal {
        let is_failed_join =
            self.history.added.contains(&place.seat) && self.history.removed_learners.contains(&place.seat.peer_url);
        if self.is_wanted(place) && !is_failed_join && self.holds(Rule::RepairNeverPurges) {
            return Disposal::Keep;
        }
        match disposal_at_destroy(self.goal.purge_data, place) {
            Disposal::SetAside if !self.holds(Rule::DamagedDataIsSetAside) => Disposal::Purge,
            disposal => disposal,
        }
    }

    pub fn would_cost_quorum(&self, place: &Place) -> Verdict {
        let refusal = Refusal::WouldCostQuorum { seat: place.seat.clone(), down: self.voters_down() };
        self.wait_or(Wait::Others(place.seat.clone()), refusal)
    }

    /// An election costs a second or more of writes; a handover, a few milliseconds.
    fn after_handover(&self, peer: &Peer, step: Step) -> Verdict {
        let Some(leader) = self.seen.leader() else { return self.wait_or(Wait::Leader, Refusal::NoLeader) };
        let candidates = self.seen.voters().filter(|other| other.id != peer.id && self.seen.serves(other));
        // Best is a member that will not have to hand over again.
        let unsettled = |other: &&Peer| {
            let place = self.seen.place_of(other);
            let mine = place.filter(|place| self.mine().any(|mine| mine.seat == place.seat));
            let leaves = mine
                .is_some_and(|place| !self.is_wanted(place) || place.site.as_ref().is_ok_and(|site| !site.has_data));
            (
                leaves,
                mine.is_some_and(|place| self.needs_restart(place)),
                place.is_none_or(|place| place.site.is_err()),
                other.label(),
            )
        };
        // Only the leader can be asked to hand over, so one that turns the provider away costs an election.
        let can_be_asked = self.seen.place_of(peer).is_none_or(|place| place.connection_failure().is_none());
        match candidates.min_by_key(unsettled) {
            Some(heir) if leader.id == peer.id && can_be_asked && self.holds(Rule::HandOverLeadership) => {
                Verdict::Do(vec![Step::MoveLeader { from: peer.clone(), to: heir.clone() }])
            }
            _ => Verdict::Do(vec![step]),
        }
    }

    pub fn leads(&self, peer: &Peer) -> bool {
        self.seen.leader().is_some_and(|leader| leader.id == peer.id)
    }
}
