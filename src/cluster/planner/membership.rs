//! Adds and removes members: one voter at a time, as a learner first, and adding before removing.

use super::observation::{Claim, Place, Process};
use super::safety::Rule;
use super::situation::{Situation, all, collide, only};
use super::{Leaves, Refusal, Step, Verdict, Wait};
use crate::cluster::config::Seat;
use crate::etcd::{Peer, quorum};

/// Under load the members are asked at slightly different moments, so a learner never looks exactly level.
const CAUGHT_UP_WITHIN: u64 = 500;

impl Situation<'_> {
    /// After `etcdctl member update` a member looks removed, but it still votes.
    pub fn refuse_the_readdressed(&self) -> Option<Verdict> {
        self.mine().filter(|place| self.seen.peer_at(place).is_none()).find_map(|place| {
            let is_it = |peer: &&Peer| {
                self.seen.pulse_at(place).map_or(peer.name == place.seat.name, |pulse| pulse.id == peer.id)
            };
            let peer = self.seen.peers().filter(|peer| self.seen.place_of(peer).is_none()).find(is_it)?;
            Some(Verdict::Refuse(Refusal::Readdressed { seat: place.seat.clone(), peer: peer.clone() }))
        })
    }

    /// Undoes joins that failed or are no longer wanted, and cleans up after whatever has left the member list.
    pub fn drop_learners(&self) -> Option<Verdict> {
        let spent = |(place, peer): &(&Place, &Peer)| {
            let lost_data = place.site.as_ref().is_ok_and(|site| !site.has_data) && !peer.name.is_empty();
            let damaged = place.process().is_some_and(Process::cannot_use_its_data);
            !self.is_wanted(place) || place.site.is_err() || lost_data || damaged || self.join_failed(place)
        };
        if let Some((_, peer)) = self.enrolled().filter(|(_, peer)| peer.learner).find(spent) {
            return only(Step::Remove(peer.clone()));
        }
        // Only a directory that this run has picked is known to be empty.
        let about_to_join =
            |place: &Place| self.history.seated.contains(&place.seat) && self.is_wanted(place) && place.site.is_ok();
        let out = self.mine().filter(|place| self.seen.peer_at(place).is_none() && !about_to_join(place));
        all(out.map(|place| Step::Retire(place.seat.clone(), self.disposal_of(place))).take(1))
    }

    fn join_failed(&self, place: &Place) -> bool {
        let crashed =
            self.history.launched.contains(&place.seat) && place.process().is_none_or(|process| process.crashed);
        crashed || self.is_overdue(&Wait::CatchingUp(place.seat.clone()))
    }

    /// The wanted seats that are not yet voters, a learner first.
    fn joiners(&self) -> Vec<&Place> {
        let mut joiners: Vec<_> = self.seen.places.iter().filter(|place| self.is_wanted(place)).collect();
        joiners
            .retain(|place| place.claim == Claim::Theirs || self.seen.peer_at(place).is_none_or(|peer| peer.learner));
        joiners.sort_by_key(|place| (self.seen.peer_at(place).is_none(), place.claim == Claim::Vacant));
        joiners
    }

    /// What can be seen to fail is refused before a running member changes.
    pub fn refuse_the_impossible(&self) -> Option<Verdict> {
        let joiners = self.joiners();
        let refusal = joiners.iter().find_map(|place| self.obstacle_to(place)).or_else(|| {
            let edited = |place: &Place| {
                self.goal.former.get(&place.seat).is_none_or(|former| !former.runs_like(self.wanted[&place.seat]))
            };
            let (place, _) =
                self.enrolled().find(|(place, _)| self.is_wanted(place) && place.site.is_err() && edited(place))?;
            let restarted = self.enrolled().find(|(other, peer)| self.needs_restart(other) && !self.can_spare(peer));
            let costly = restarted
                .map(|(other, _)| Refusal::WouldCostQuorum { seat: other.seat.clone(), down: self.voters_down() });
            costly.filter(|_| !self.voters_down().is_empty()).or(self.unreachable(place))
        });
        let squatted =
            || self.mine().find(|place| self.is_wanted(place) && place.site.as_ref().is_ok_and(|site| site.squatted));
        refusal.or_else(|| Some(Refusal::NameTaken(squatted()?.seat.clone()))).map(Verdict::Refuse)
    }

    fn obstacle_to(&self, place: &Place) -> Option<Refusal> {
        let seat = place.seat.clone();
        if self.history.added.contains(&seat) && place.claim == Claim::Vacant {
            return Some(Refusal::JoinFailed(seat));
        }
        let strangers = || self.seen.peers().filter(|peer| self.seen.place_of(peer).is_none());
        let theirs = self.seen.places.iter().filter(|other| other.claim == Claim::Theirs);
        // A member resource may share its name with the one that it replaces.
        let in_the_way = |other: &&Place| {
            other.seat == seat
                || self.goal.tends_cluster && other.seat.name == seat.name
                || collide((&seat, &place.spot), (&other.seat, &other.spot))
        };
        let holder = theirs.into_iter().find(in_the_way).map(|other| other.seat.name.clone());
        if let Some(by) = holder.or(strangers().find(|peer| peer.peer_url == seat.peer_url).map(Peer::label)) {
            return Some(Refusal::SeatTaken { seat, by });
        }
        if let Some(learner) = strangers().find(|peer| peer.learner) {
            return Some(Refusal::OtherLearner { seat, learner: learner.label() });
        }
        let squatted = place.site.as_ref().is_ok_and(|site| site.squatted) && self.blocker_of(&seat).is_none();
        self.unreachable(place).or(squatted.then_some(Refusal::NameTaken(seat)))
    }

    /// etcd adds nobody while a voter is down, so those go first. A wanted one then joins anew, with an empty directory.
    pub fn drop_the_dead(&self) -> Option<Verdict> {
        let dead = |(place, peer): &(&Place, &Peer)| {
            let lost = place.site.as_ref().is_ok_and(|site| !site.has_data)
                || place.process().is_some_and(Process::cannot_use_its_data);
            let down =
                !self.seen.serves(peer) && (!place.runs() || self.is_overdue(&Wait::Serving(place.seat.clone())));
            // It lost its certificate, and the only one to be had is from a CA that its peers do not trust yet.
            let badge = place.site.as_ref().ok().and_then(|site| site.badge.as_ref()).filter(|badge| badge.is_valid());
            lost || down && (!self.is_wanted(place) || place.runs() && !self.rejecters(&place.seat, badge).is_empty())
        };
        let (place, peer) = self
            .enrolled()
            .filter(|(_, peer)| !peer.learner)
            .filter(dead)
            .min_by_key(|(_, peer)| self.seen.serves(peer))?;
        // One that still votes is kept until it is clear whether the others do.
        let undecided =
            self.await_members().filter(|verdict| self.seen.serves(peer) && matches!(verdict, Verdict::Wait(_)));
        if undecided.is_some() {
            return undecided;
        }
        Some(self.remove_safely(place, peer))
    }

    pub fn join(&self) -> Option<Verdict> {
        let place = self.joiners().into_iter().find(|place| self.blocker_of(&place.seat).is_none())?;
        let seat = place.seat.clone();
        let Some(learner) = self.seen.peer_at(place) else {
            return self.hindrance_to(&seat).or_else(|| match place.claim {
                Claim::Vacant => only(Step::Enlist { address: place.spot.address.clone(), seat }),
                _ => only(Step::AddLearner(seat)),
            });
        };
        let target = self.wanted[&seat];
        let current = place.runs()
            && !self.needs_restart(place)
            && place.site.as_ref().is_ok_and(|site| site.leaves == target.leaves);
        if !current && !self.history.launched.contains(&seat) {
            return only(Step::Launch { trust: self.trust_for(place), leaves: Leaves::Wanted, seat });
        }
        let leader = self.seen.leader().and_then(|leader| self.seen.pulse_of(leader));
        let level = self.seen.pulse_of(learner).zip(leader).is_some_and(|(own, leader)| {
            own.leader != 0 && own.applied > 0 && own.applied + CAUGHT_UP_WITHIN >= leader.applied
        });
        Some(match level || !self.holds(Rule::CatchUpBeforePromotion) {
            true => Verdict::Do(vec![Step::Promote(Peer { name: seat.name, ..learner.clone() })]),
            false => Verdict::Wait(Wait::CatchingUp(seat)),
        })
    }

    fn hindrance_to(&self, seat: &Seat) -> Option<Verdict> {
        let by = self.rejecters(seat, self.wanted[seat].badge.as_ref());
        if !by.is_empty() {
            return Some(Verdict::Refuse(Refusal::NotAdmitted { seat: seat.clone(), by }));
        }
        let (down, voters) = (self.voters_down(), self.seen.voters().count());
        let lenient = self.seen.pulses.values().all(|pulse| pulse.version.adds_despite_failures())
            && voters - down.len() >= quorum(voters + 1);
        (!down.is_empty() && !lenient)
            .then(|| self.wait_or(Wait::Others(seat.clone()), Refusal::JoinBlocked { seat: seat.clone(), down }))
    }

    /// Those in a joiner's way go first, and the leader last.
    pub fn shrink(&self) -> Option<Verdict> {
        let blocks = |place: &Place| {
            self.wanted.keys().any(|seat| self.blocker_of(seat).is_some_and(|blocker| blocker.seat == place.seat))
        };
        let leaving = self.enrolled().filter(|(place, _)| !self.is_wanted(place));
        let (place, peer) = leaving.min_by_key(|(place, peer)| (!blocks(place), self.leads(peer)))?;
        Some(self.remove_safely(place, peer))
    }
}
