//! Repairs running members whose certificates do not work. Connections that stand outlive their certificates, so such
//! a member may still vote, even if it answers nobody new.

use super::observation::Place;
use super::situation::{Situation, all, only};
use super::{Leaves, Refusal, Step, Verdict, Wait};
use crate::etcd::ConnectionFailure;

impl Situation<'_> {
    /// Gives new containers to running members that would not see new files, one member at a time.
    pub fn recreate_for_certificates(&self) -> Option<Verdict> {
        let serves = |place: &Place| self.seen.peer_at(place).is_some_and(|peer| self.seen.serves(peer));
        let leads = |place: &Place| self.seen.peer_at(place).is_some_and(|peer| self.leads(peer));
        let place = self
            .mine()
            .filter(|place| self.needs_new_container(place))
            .min_by_key(|place| (serves(place), leads(place)))?;
        // The one before it may be unable to serve until this one has a working certificate too, so the wait may run out.
        for earlier in self.mine().filter(|other| self.history.launched.contains(&other.seat) && !serves(other)) {
            let wait = Wait::Serving(earlier.seat.clone());
            // One that is leaving may have been removed already, which would explain why it exits.
            if !earlier.runs() && self.is_wanted(earlier) {
                return Some(Verdict::Refuse(Refusal::WillNotServe(earlier.seat.clone())));
            } else if earlier.runs() && !self.is_overdue(&wait) {
                return Some(Verdict::Wait(wait));
            }
        }
        // One missed answer does not show that the member is down.
        let answer = Wait::Serving(place.seat.clone());
        let may_serve = self.seen.roster.is_some() && !serves(place) && place.connection_failure().is_none();
        if may_serve && !self.is_overdue(&answer) {
            return Some(Verdict::Wait(answer));
        }
        let leaves = self.leaves_for(place, place.site.as_ref().ok()?);
        let launch = Step::Launch { seat: place.seat.clone(), trust: self.trust_for(place), leaves };
        let is_part_of_this_repair =
            |other: &Place| self.history.launched.contains(&other.seat) || self.needs_new_container(other);
        let mut down = self.seen.voters().filter(|peer| !self.seen.serves(peer));
        match self.seen.peer_at(place) {
            Some(peer) if self.can_spare(peer) => Some(self.restart_safely(place, peer, launch)),
            _ if down.all(|peer| self.seen.place_of(peer).is_some_and(is_part_of_this_repair)) => only(launch),
            _ => Some(self.would_cost_quorum(place)),
        }
    }

    fn needs_new_container(&self, place: &Place) -> bool {
        let Some(site) = place.site.as_ref().ok().filter(|site| site.has_data && !site.squatted) else { return false };
        let is_voter =
            |place: &Place| self.seen.roster.is_none() || self.seen.peer_at(place).is_some_and(|peer| !peer.learner);
        let is_broken = has_broken_certificate(place);
        // Its container holds on to a file or directory that has since been deleted from the host.
        let misses_good_files =
            !is_broken && place.connection_failure() == Some(ConnectionFailure::CannotLoadCertificate);
        let misses_new_files = (is_broken || self.has_waited_for_quorum_in_vain())
            && !self.can_reload(place)
            && self.leaves_for(place, site) != Leaves::Keep;
        // An ordinary restart can be undone, and does the job where the member will be able to reach its peers afterwards.
        let peers_are_sound = self
            .seen
            .members()
            .all(|other| other.seat == place.seat || !is_voter(other) || !has_broken_certificate(other));
        let can_roll = peers_are_sound && self.seen.peer_at(place).is_some_and(|peer| self.seen.serves(peer));
        place.runs()
            && !(can_roll && self.is_wanted(place))
            && is_voter(place)
            && !self.history.launched.contains(&place.seat)
            && (misses_good_files || misses_new_files)
    }

    /// Enough members run and still form no quorum. Their certificates look right to us, but etcd may know better.
    pub fn write_certificates_without_quorum(&self) -> Option<Verdict> {
        let write = |place: &Place| {
            let (leaves, process) = (self.leaves_for(place, place.site.as_ref().ok()?), place.process()?);
            let step = Step::Write { seat: place.seat.clone(), trust: process.trust.clone(), leaves };
            (leaves != Leaves::Keep && self.can_reload(place)).then_some(step)
        };
        all(self.mine().filter(|_| self.has_waited_for_quorum_in_vain()).filter_map(write))
    }

    fn has_waited_for_quorum_in_vain(&self) -> bool {
        self.seen.roster.is_none() && self.is_overdue(&Wait::Quorum { likely: true })
    }
}

pub(super) fn has_broken_certificate(place: &Place) -> bool {
    place.site.as_ref().is_ok_and(|site| site.badge.as_ref().is_some_and(|badge| !badge.is_valid()))
}
