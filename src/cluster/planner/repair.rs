//! Gets members running: founders, and whatever has stopped.

use super::certificates::has_broken_certificate;
use super::observation::{Claim, Observation, Place, Site};
use super::safety::Rule;
use super::situation::{Situation, all};
use super::{Leaves, Refusal, Step, Verdict, Wait};
use crate::etcd::{ConnectionFailure, quorum};
use crate::runtime::Status;

impl Situation<'_> {
    pub fn sweep(&self) -> Option<Verdict> {
        let littered =
            |place: &&Place| place.claim != Claim::Theirs && place.site.as_ref().is_ok_and(|site| site.leftovers);
        all(self.seen.places.iter().filter(littered).map(|place| Step::Sweep(place.seat.clone())))
    }

    /// Founders start all at once, since none serves until most of them do.
    pub fn found(&self) -> Option<Verdict> {
        if !self.seen.founding {
            return None;
        }
        let unstarted = self.mine().filter(|place| place.site.is_ok() && !self.history.launched.contains(&place.seat));
        let launch = |place: &Place| Step::Launch {
            seat: place.seat.clone(),
            trust: self.trust_for(place),
            leaves: Leaves::Wanted,
        };
        all(unstarted.map(launch)).or_else(|| {
            let failed = self.mine().find(|place| place.process().is_none_or(|process| process.crashed));
            let late = self.mine().find(|place| !self.seen.peer_at(place).is_some_and(|peer| self.seen.serves(peer)));
            match (failed, late) {
                (Some(place), _) => {
                    Some(Verdict::Refuse(self.unreachable(place).unwrap_or(Refusal::WillNotServe(place.seat.clone()))))
                }
                (None, Some(place)) => {
                    Some(self.wait_or(Wait::Serving(place.seat.clone()), Refusal::WillNotServe(place.seat.clone())))
                }
                (None, None) => Some(Verdict::Done),
            }
        })
    }

    /// Without a quorum any member may be the one that is needed, a leaving one too.
    pub fn revive(&self) -> Option<Verdict> {
        let needed = |place: &&Place| {
            self.seen.roster.is_none()
                || self.seen.peer_at(place).is_some_and(|peer| !peer.learner && (self.is_wanted(place) || place.runs()))
        };
        // After a wait in vain it is running members that get new containers, and the first may already bring the quorum back.
        let at_once = if self.is_overdue(&Wait::Quorum { likely: true }) { 1 } else { usize::MAX };
        let own = self.mine().filter(needed).filter_map(|place| self.revival(place, place.site.as_ref().ok()?));
        let merely_stopped = |place: &&Place| {
            place.process().is_some_and(|process| matches!(process.status, Status::Stopped | Status::Paused))
                && !self.history.started.contains(&place.seat)
        };
        let others = self.others_down().filter(merely_stopped).map(|place| Step::Start(place.seat.clone()));
        all(own.take(at_once).chain(others))
    }

    /// While there is no quorum: the members of other resources that could be taking part, and are not.
    fn others_down(&self) -> impl Iterator<Item = &Place> {
        self.seen.places.iter().filter(|place| {
            let could_run = place.site.as_ref().is_ok_and(|site| site.has_data && !site.squatted);
            self.seen.roster.is_none() && place.claim == Claim::Theirs && could_run && !takes_part(place)
        })
    }

    /// Terraform skips what depends on a resource that fails, so one with nothing else to do must let these have their turn.
    pub fn left_to_others(&self) -> Vec<String> {
        let as_wanted = |place: &Place| {
            let target = self.wanted.get(&place.seat).filter(|_| takes_part(place));
            target.zip(place.process()).is_some_and(|(target, process)| target.hash == process.hash)
        };
        let idle = self.mine().count() == self.wanted.len() && self.mine().all(as_wanted);
        let running = self.seen.places.iter().filter(|place| place.claim != Claim::Vacant && takes_part(place)).count();
        let needed = quorum(self.claimed());
        let decisive = running < needed && running + self.others_down().count() >= needed;
        self.others_down().filter(|_| idle && decisive).map(|place| place.seat.name.clone()).collect()
    }

    fn revival(&self, place: &Place, site: &Site) -> Option<Step> {
        let seat = place.seat.clone();
        if site.squatted || !site.has_data && self.holds(Rule::NeverStartWithoutData) {
            return None;
        }
        let (trust, leaves) = (self.trust_for(place), self.leaves_for(place, site));
        let describable = site.process.is_some() || self.is_wanted(place) || self.former(&seat).is_some();
        let launch = (describable && !self.history.launched.contains(&seat)).then(|| Step::Launch {
            seat: seat.clone(),
            trust,
            leaves,
        });
        let Some(process) = &site.process else { return launch };
        if process.cannot_use_its_data() && self.seen.roster.is_some() {
            return None;
        }
        if has_broken_certificate(place) && leaves != Leaves::Keep {
            return match self.can_reload(place) {
                true => Some(Step::Write { seat, trust: process.trust.clone(), leaves }),
                // One that runs may still vote, so `recreate_for_certificates` takes it in its turn.
                false => launch.filter(|_| !place.runs()),
            };
        }
        let peer = self.seen.peer_at(place);
        let serves = peer.is_some_and(|peer| self.seen.serves(peer));
        match process.status {
            // Where all are deaf, only connections from before keep them together, and no roll could come back.
            _ if is_deaf(place) && (!serves || self.claimed() > 1 && self.mine().all(is_deaf)) => launch,
            Status::Stopped | Status::Paused if self.history.started.contains(&seat) => launch,
            Status::Stopped if site.ca_file != process.trust.cas => launch,
            Status::Stopped | Status::Paused => Some(Step::Start(seat)),
            Status::Restarting => launch,
            Status::Running if serves => None,
            // It may be voting where we cannot see it, so it is taken down only if the others are enough.
            Status::Running => match peer {
                Some(peer) => launch
                    .filter(|_| self.is_wanted(place) && self.is_overdue(&Wait::Serving(seat)) && self.can_spare(peer)),
                None => {
                    let outdated = self.wanted.get(&seat).is_some_and(|target| target.hash != process.hash);
                    let stuck = outdated && self.claimed() <= 2 && self.seen.pulse_at(place).is_none();
                    let rejects_a_peer = self.seen.badges_in_use().any(|badge| !process.trust.knows_signer_of(badge));
                    launch.filter(|_| (stuck || rejects_a_peer) && self.is_overdue(&Wait::Quorum { likely: true }))
                }
            },
        }
    }

    /// The member's data may be intact, so it must neither join again on another disk nor be given up in a restore.
    pub fn refuse_a_missing_disk(&self) -> Option<Verdict> {
        let concerns_us = |place: &&Place| self.is_wanted(place) && self.holds(Rule::MissingDiskIsNotLostData);
        self.mine().filter(concerns_us).find_map(Refusal::of_missing_disk).map(Verdict::Refuse)
    }

    fn claimed(&self) -> usize {
        self.seen.places.iter().filter(|place| place.claim != Claim::Vacant).count()
    }

    pub fn await_quorum(&self) -> Option<Verdict> {
        if self.seen.roster.is_some() {
            return None;
        } else if !self.left_to_others().is_empty() {
            return Some(Verdict::Done);
        }
        let members = || self.seen.members();
        if members().all(|place| place.site.is_err()) {
            return Some(self.wait_or(Wait::Quorum { likely: false }, Refusal::NoHost));
        }
        let likely = members().filter(|place| place.runs()).count() >= quorum(self.claimed().saturating_sub(1));
        let survivor = |place: &Place| {
            let site = place.site.as_ref().ok().filter(|site| site.has_data)?;
            Some((place.seat.name.clone(), self.seen.pulse_at(place).map(|pulse| pulse.applied).or(site.committed)))
        };
        let down = members()
            .map(|place| format!("{} on {} ({})", place.seat, place.spot.address, self.seen.status_at(place)))
            .collect();
        let no_quorum = Refusal::NoQuorum { down, survivors: members().filter_map(survivor).collect() };
        Some(match Refusal::of_lockout(self.seen) {
            Some(denied @ Refusal::LockedOut { failure: ConnectionFailure::PermissionDenied, .. }) => {
                Verdict::Refuse(denied)
            }
            lockout => self.wait_or(Wait::Quorum { likely }, lockout.unwrap_or(no_quorum)),
        })
    }

    /// Nothing else is disturbed while a member that should serve does not.
    pub fn await_members(&self) -> Option<Verdict> {
        let (place, _) =
            self.enrolled().find(|(place, peer)| place.site.is_ok() && !peer.learner && !self.seen.serves(peer))?;
        let refusal = Refusal::WillNotServe(place.seat.clone());
        let hopeless =
            self.history.launched.contains(&place.seat) && place.process().is_none_or(|process| process.crashed);
        Some(if hopeless { Verdict::Refuse(refusal) } else { self.wait_or(Wait::Serving(place.seat.clone()), refusal) })
    }

    pub fn unreachable(&self, place: &Place) -> Option<Refusal> {
        let cause = place.site.as_ref().err()?.clone();
        Some(Refusal::Unreachable { seat: place.seat.clone(), address: place.spot.address.clone(), cause })
    }

    pub fn settle(&self) -> Option<Verdict> {
        // Some room must be left, or the alarm would be back with the next write.
        let fits =
            |quota: i64| self.seen.pulses.values().all(|pulse| pulse.db_size + (quota / 2).min(2 << 20) <= quota);
        // Members of other resources may not have their new quota yet. The last to get it clears the alarm.
        let running = self.seen.places.iter().filter_map(|place| place.process()?.quota);
        let disarm = self.seen.alarms().contains(Observation::NO_SPACE)
            && self.goal.quota.into_iter().chain(running).min().is_some_and(fits);
        let auth = self.goal.auth_enabled.filter(|wanted| self.seen.auth_enabled != Some(*wanted));
        all(disarm.then_some(Step::Disarm).or(auth.map(Step::SetAuth)).into_iter())
    }
}

impl Refusal {
    pub fn of_missing_disk(place: &Place) -> Option<Self> {
        let mount_point = place.missing_mount()?.clone();
        Some(Self::DiskNotMounted { seat: place.seat.clone(), address: place.spot.address.clone(), mount_point })
    }

    /// Where no member list could be had although a quorum runs, and members turn the provider away.
    pub fn of_lockout(seen: &Observation) -> Option<Self> {
        let running = seen.members().filter(|place| place.runs()).count();
        if seen.roster.is_some() || running < quorum(seen.members().count()) {
            return None;
        }
        [ConnectionFailure::PermissionDenied, ConnectionFailure::CertificateRejected].into_iter().find_map(|failure| {
            let refusing = seen.members().filter(|place| place.connection_failure() == Some(failure));
            let members: Vec<_> = refusing.map(|place| place.seat.name.clone()).collect();
            (!members.is_empty()).then_some(Self::LockedOut { members, failure })
        })
    }
}

/// It runs, with a certificate that can make new connections.
fn takes_part(place: &Place) -> bool {
    place.runs() && !has_broken_certificate(place) && !is_deaf(place)
}

/// A member that rejects its own CA, say because that has expired, can make no new connection.
fn is_deaf(place: &Place) -> bool {
    place.badge().zip(place.process()).is_some_and(|(badge, process)| !process.trust.knows_signer_of(badge))
}
