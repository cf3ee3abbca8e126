//! The goal and the observation side by side, with the questions that every rule asks.

use super::observation::{Claim, Observation, Place, Site, Spot};
use super::safety::Rule;
use super::{Goal, History, Leaves, Note, Refusal, Step, Target, Verdict, Wait};
use crate::cluster::config::Seat;
use crate::cluster::config::trust::{Badge, Trust};
use crate::etcd::Peer;
use std::collections::BTreeMap;

pub struct Situation<'a> {
    pub goal: &'a Goal,
    pub seen: &'a Observation,
    pub history: &'a History,
    /// The goal's seats, and the stand-in while it is needed.
    pub wanted: BTreeMap<&'a Seat, &'a Target>,
}

pub fn only(step: Step) -> Option<Verdict> {
    Some(Verdict::Do(vec![step]))
}

pub fn all(steps: impl Iterator<Item = Step>) -> Option<Verdict> {
    Some(steps.collect::<Vec<_>>()).filter(|steps| !steps.is_empty()).map(Verdict::Do)
}

/// Whether two members cannot exist at once.
pub fn collide((one, one_spot): (&Seat, &Spot), (other, other_spot): (&Seat, &Spot)) -> bool {
    let same_host = one_spot.host_id == other_spot.host_id;
    let same_socket = one_spot.sockets.iter().any(|socket| other_spot.sockets.contains(socket));
    one != other
        && (one.peer_url == other.peer_url
            || same_host && (same_socket || one.name == other.name || one.data_dir == other.data_dir))
}

impl<'a> Situation<'a> {
    pub fn new(goal: &'a Goal, seen: &'a Observation, history: &'a History) -> Self {
        let mut situation = Self { goal, seen, history, wanted: goal.targets.iter().collect() };
        if let Some((seat, target)) = &goal.stand_in {
            let others: Vec<_> = seen.voters().filter(|peer| peer.peer_url != seat.peer_url).collect();
            if others.len() == 1
                && goal.targets.keys().all(|wanted| {
                    situation.blocker_of(wanted).is_some_and(|blocker| seen.peer_at(blocker) == Some(others[0]))
                })
            {
                situation.wanted.insert(seat, target);
            }
        }
        situation
    }

    pub fn mine(&self) -> impl Iterator<Item = &'a Place> + use<'a> {
        self.seen.places.iter().filter(|place| place.claim == Claim::Mine)
    }

    /// Our members that are in the member list.
    pub fn enrolled(&self) -> impl Iterator<Item = (&'a Place, &'a Peer)> + use<'a> {
        let seen = self.seen;
        self.mine().filter_map(move |place| Some((place, seen.peer_at(place)?)))
    }

    pub fn is_wanted(&self, place: &Place) -> bool {
        self.wanted.contains_key(&place.seat)
    }

    /// The leaving member that must go before this seat can be filled.
    pub fn blocker_of(&self, seat: &Seat) -> Option<&'a Place> {
        let spot = &self.wanted.get(seat)?.spot;
        self.mine().find(|place| !self.is_wanted(place) && collide((seat, spot), (&place.seat, &place.spot)))
    }

    pub fn former(&self, seat: &Seat) -> Option<&'a Target> {
        let stand_in = self.goal.stand_in.as_ref().filter(|(stand_in, _)| stand_in == seat).map(|(_, target)| target);
        self.goal.former.get(seat).or(stand_in)
    }

    pub fn is_overdue(&self, wait: &Wait) -> bool {
        self.history.overdue.contains(wait)
    }

    pub fn wait_or(&self, wait: Wait, refusal: Refusal) -> Verdict {
        if self.is_overdue(&wait) { Verdict::Refuse(refusal) } else { Verdict::Wait(wait) }
    }

    pub fn wanted_badges(&self) -> impl Iterator<Item = &Badge> {
        self.wanted.values().filter_map(|target| target.badge.as_ref()).filter(|badge| badge.is_valid())
    }

    /// What a member is to trust now: what is wanted, and whatever certificates in use still need.
    /// As leaves change this narrows by itself, which gives a new CA its three passes with no state of their own.
    pub fn trust_for(&self, place: &Place) -> Trust {
        let loaded = || place.process().map(|process| process.trust.clone());
        let former = || self.former(&place.seat).map(|former| former.trust.clone());
        let mut own = self
            .wanted
            .get(&place.seat)
            .map(|target| target.trust.clone())
            .or_else(loaded)
            .or_else(former)
            .unwrap_or_default();
        // A member whose certificate we have never seen may need any CA that is trusted now.
        if self.seen.members().any(|other| other.site.is_err() && other.last_badge.is_none()) {
            own.cas.extend(loaded().into_iter().flat_map(|loaded| loaded.cas));
        }
        let in_use = self.seen.badges_in_use().filter(|_| self.holds(Rule::TrustWhatIsInUse));
        own.widened(in_use.chain(self.wanted_badges()))
    }

    /// The members that would reject this certificate on `seat`.
    pub fn rejecters(&self, seat: &Seat, badge: Option<&Badge>) -> Vec<String> {
        let Some(badge) = badge.filter(|_| self.holds(Rule::AdmitBeforeShowing)) else { return vec![] };
        // Of a member that we know nothing about, we assume that it trusts the CAs in use and no others.
        let votes =
            |place: &&Place| self.seen.peer_at(place).is_none_or(|peer| !peer.learner && self.seen.serves(peer));
        let in_use = Trust::default().widened(self.seen.members().filter(votes).filter_map(Place::badge));
        let stranger_admits = self.seen.badges_in_use().next().is_none() || in_use.admits(badge);
        let rejects = |place: &&Place| match (&place.site, place.process(), &place.last_trust) {
            (_, Some(process), _) if place.seat == *seat => !process.trust.knows_signer_of(badge),
            (_, Some(process), _) => !process.trust.admits(badge),
            (Ok(_), None, _) => false,
            (Err(_), _, Some(last)) => !last.admits(badge),
            (Err(_), _, None) => !stranger_admits,
        };
        let strangers = self.seen.peers().filter(|peer| self.seen.place_of(peer).is_none() && !stranger_admits);
        self.seen
            .members()
            .filter(rejects)
            .map(|place| place.seat.name.clone())
            .chain(strangers.map(Peer::label))
            .collect()
    }

    /// The newest certificates that the member's peers would admit.
    pub fn leaves_for(&self, place: &Place, site: &Site) -> Leaves {
        let admitted = |target: &&Target| self.rejecters(&place.seat, target.badge.as_ref()).is_empty();
        let wanted = self.wanted.get(&place.seat).copied();
        let former = self.former(&place.seat).filter(|former| former.badge.as_ref().is_none_or(Badge::is_valid));
        let usable = site.badge.as_ref().is_none_or(Badge::is_valid);
        let (choice, target) = match (wanted, former) {
            (Some(wanted), _) if admitted(&wanted) => (Leaves::Wanted, wanted),
            _ if usable => return Leaves::Keep,
            (_, Some(former)) if wanted.is_none() || admitted(&former) => (Leaves::Former, former),
            (Some(wanted), _) => (Leaves::Wanted, wanted),
            (None, _) => return Leaves::Keep,
        };
        if site.leaves == target.leaves { Leaves::Keep } else { choice }
    }

    pub fn notes(&self) -> Vec<Note> {
        let mut notes = vec![];
        for place in self.mine() {
            if let Err(cause) = &place.site {
                notes.push(Note::Unreachable {
                    seat: place.seat.clone(),
                    address: place.spot.address.clone(),
                    cause: cause.clone(),
                });
            }
        }
        for (place, _) in self.enrolled().filter(|(place, peer)| self.is_wanted(place) && !peer.learner) {
            if place.site.as_ref().is_ok_and(|site| !site.has_data && site.missing_mount.is_none()) {
                notes.push(Note::DataMissing { seat: place.seat.clone(), address: place.spot.address.clone() });
            }
            let namesakes =
                self.seen.members().filter(|other| other.claim == Claim::Theirs && other.seat.name == place.seat.name);
            notes.extend(
                namesakes
                    .map(|other| Note::SameName { name: other.seat.name.clone(), address: other.spot.address.clone() }),
            );
        }
        if self.goal.tends_cluster {
            let foreign = self.seen.peers().filter(|peer| self.seen.place_of(peer).is_none());
            notes.extend(foreign.map(|peer| Note::Foreign(peer.label())));
            notes.extend(self.seen.alarms().into_iter().map(Note::Alarm));
        }
        notes.extend(Some(self.left_to_others()).filter(|names| !names.is_empty()).map(Note::OthersDown));
        let by = self.awaited();
        notes.extend((!by.is_empty()).then_some(Note::Deferred { by }));
        notes
    }

    /// Members out of our reach that hold up a new CA: by not trusting it, or by still using the old.
    fn awaited(&self) -> Vec<String> {
        let out_of_reach = |name: &String| !self.mine().any(|place| place.seat.name == *name && place.site.is_ok());
        let mut awaited = vec![];
        for (place, _) in self.enrolled() {
            let (Some(target), Ok(site)) = (self.wanted.get(&place.seat), &place.site) else { continue };
            if site.leaves != target.leaves {
                awaited.extend(self.rejecters(&place.seat, target.badge.as_ref()));
            }
            let behind = self
                .seen
                .members()
                .filter(|other| other.badge().is_some_and(|badge| !target.trust.knows_signer_of(badge)));
            awaited.extend(behind.map(|other| other.seat.name.clone()));
        }
        awaited.retain(out_of_reach);
        awaited.sort();
        awaited.dedup();
        awaited
    }
}
