//! Runs the planner against a cluster in which every step succeeds, which gives the steps that `terraform plan` shows.

use super::observation::{Claim, Observation, Place, Process, Reload, Site};
use super::{Goal, History, Leaves, Note, Refusal, Step, Verdict, Wait, notes, plan};
use crate::cluster::config::Seat;
use crate::cluster::config::trust::{Badge, Trust};
use crate::etcd::{Peer, Pulse, quorum};
use crate::runtime::Status;
use std::fmt;

/// Far more than the largest cluster needs to replace every member under a new CA.
const MOST_ROUNDS: usize = 2000;

pub struct Forecast {
    pub steps: Vec<Step>,
    pub refusal: Option<Refusal>,
    /// About the cluster as it will then be.
    pub notes: Vec<Note>,
    /// The fewest further failures that the cluster tolerates on the way. Negative if writes must pause.
    pub margin: Option<i64>,
}

impl Forecast {
    pub fn new(goal: &Goal, seen: &Observation) -> Self {
        let mut model = Model { goal, seen: seen.clone(), last_id: 0 };
        model.add_vacancies();
        let mut forecast = Self { steps: vec![], refusal: None, notes: vec![], margin: None };
        let mut history = History::default();
        for _ in 0..MOST_ROUNDS {
            match plan(goal, &model.seen, &history) {
                Verdict::Do(steps) => {
                    for step in steps {
                        forecast.note_margin(&model.seen, matches!(step, Step::Restart { .. }));
                        model.apply(&step);
                        forecast.note_margin(&model.seen, false);
                        history.did(&step);
                        forecast.steps.push(step);
                    }
                }
                Verdict::Wait(wait) if model.fulfil(&wait, &history) => {}
                Verdict::Wait(wait) => history.gave_up(wait),
                Verdict::Refuse(refusal) => {
                    forecast.refusal = Some(refusal);
                    break;
                }
                Verdict::Done => break,
            }
        }
        forecast.notes = notes(goal, &model.seen);
        forecast
    }

    fn note_margin(&mut self, seen: &Observation, one_down: bool) {
        if seen.roster.is_some() {
            let margin = seen.failures_tolerated() - i64::from(one_down);
            self.margin = Some(self.margin.map_or(margin, |least| least.min(margin)));
        }
    }

    /// Whether an apply has anything to do, or to say why it cannot.
    pub fn is_idle(&self) -> bool {
        self.steps.is_empty()
            && self.refusal.is_none()
            && !self.notes.iter().any(|note| matches!(note, Note::Deferred { .. }))
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, step) in self.steps.iter().filter(|step| !matches!(step, Step::Enlist { .. })).enumerate() {
            writeln!(f, "{:3}. {step}", index + 1)?;
        }
        match self.margin {
            Some(..0) => {
                f.write_str("Writes pause during each restart, as a cluster of one or two members cannot spare any.")
            }
            Some(margin) => write!(f, "Fewest failures tolerated on the way: {margin}."),
            None => Ok(()),
        }
    }
}

struct Model<'a> {
    goal: &'a Goal,
    seen: Observation,
    last_id: u64,
}

impl Model<'_> {
    /// Refresh never sees the configuration, so new seats are taken to be reachable and empty.
    fn add_vacancies(&mut self) {
        for (seat, target) in
            self.goal.targets.iter().chain(self.goal.stand_in.iter().map(|(seat, target)| (seat, target)))
        {
            if self.seen.place(seat).is_none() {
                let (seat, spot) = (seat.clone(), target.spot.clone());
                self.seen.places.push(Place {
                    seat,
                    spot,
                    claim: Claim::Vacant,
                    site: Ok(Site::default()),
                    last_trust: None,
                    last_badge: None,
                });
            }
        }
    }

    fn site(&mut self, seat: &Seat) -> Option<&mut Site> {
        self.seen.places.iter_mut().find(|place| place.seat == *seat)?.site.as_mut().ok()
    }

    fn claim(&mut self, seat: &Seat, claim: Claim) {
        self.seen.places.iter_mut().filter(|place| place.seat == *seat).for_each(|place| place.claim = claim);
        if let Some(site) = self.site(seat) {
            *site = Site::default();
        }
    }

    fn apply(&mut self, step: &Step) {
        match step {
            Step::Sweep(seat) => self.site(seat).into_iter().for_each(|site| site.leftovers = false),
            Step::Write { seat, trust, leaves } => self.write(seat, trust, *leaves),
            Step::Start(seat) => {
                self.site(seat)
                    .and_then(|site| site.process.as_mut())
                    .into_iter()
                    .for_each(|process| process.status = Status::Running);
                self.serve(seat);
            }
            Step::Launch { seat, trust, leaves } | Step::Restart { seat, trust, leaves } => {
                self.write(seat, trust, *leaves);
                let hash = self.target(seat).map(|target| target.hash.clone()).unwrap_or_default();
                let process = Process {
                    status: Status::Running,
                    hash,
                    trust: trust.clone(),
                    crashed: false,
                    damaged: false,
                    was_removed: false,
                    connection_failure: None,
                    reload: Reload::Any,
                    adopted: false,
                    quota: None,
                };
                self.site(seat)
                    .into_iter()
                    .for_each(|site| (site.process, site.has_data) = (Some(process.clone()), true));
                self.serve(seat);
            }
            Step::Enlist { seat, .. } => self.claim(seat, Claim::Mine),
            Step::AddLearner(seat) => self.enrol(seat, true),
            Step::Promote(learner) => {
                self.seen
                    .roster
                    .iter_mut()
                    .flatten()
                    .filter(|peer| peer.id == learner.id)
                    .for_each(|peer| *peer = Peer { learner: false, ..learner.clone() });
            }
            Step::MoveLeader { to, .. } => self.seen.pulses.values_mut().for_each(|pulse| pulse.leader = to.id),
            Step::Remove(gone) => {
                self.seen.roster.iter_mut().for_each(|roster| roster.retain(|peer| peer.id != gone.id));
                self.seen.pulses.remove(&gone.peer_url);
            }
            Step::Retire(seat, _) => {
                self.claim(seat, Claim::Vacant);
                let successors = self.seen.places.iter_mut().filter(|place| place.seat.name == seat.name);
                successors.filter_map(|place| place.site.as_mut().ok()).for_each(|site| site.squatted = false);
            }
            Step::Disarm => self
                .seen
                .pulses
                .values_mut()
                .for_each(|pulse| pulse.alarms.retain(|alarm| alarm != Observation::NO_SPACE)),
            Step::SetAuth(on) => self.seen.auth_enabled = Some(*on),
        }
    }

    fn target(&self, seat: &Seat) -> Option<&super::Target> {
        let stand_in = self.goal.stand_in.as_ref().filter(|(stand_in, _)| stand_in == seat).map(|(_, target)| target);
        self.goal.targets.get(seat).or(stand_in)
    }

    fn write(&mut self, seat: &Seat, trust: &Trust, leaves: Leaves) {
        let source = match leaves {
            Leaves::Keep => None,
            Leaves::Wanted => self.target(seat),
            Leaves::Former => self.goal.former.get(seat).or(self.target(seat)),
        };
        let written: Option<(String, Option<Badge>)> =
            source.map(|target| (target.leaves.clone(), target.badge.clone()));
        if let Some(site) = self.site(seat) {
            site.ca_file = trust.cas.clone();
            (site.leaves, site.badge) = written.unwrap_or((site.leaves.clone(), site.badge.clone()));
        }
    }

    fn enrol(&mut self, seat: &Seat, learner: bool) {
        self.last_id += 1;
        let name = if learner { String::new() } else { seat.name.clone() };
        let peer = Peer { id: self.last_id, name, peer_url: seat.peer_url.clone(), client_url: None, learner };
        self.seen.roster.get_or_insert_default().push(peer);
    }

    fn serve(&mut self, seat: &Seat) {
        let Some(id) = self.seen.peers().find(|peer| peer.peer_url == seat.peer_url).map(|peer| peer.id) else {
            return;
        };
        let like = self.seen.pulses.values().filter(|pulse| pulse.serving).max_by_key(|pulse| pulse.applied).cloned();
        let like = like.unwrap_or(Pulse { leader: id, applied: 1, serving: true, ..Pulse::default() });
        self.seen.pulses.insert(seat.peer_url.clone(), Pulse { id, ..like });
    }

    /// Whether the wait can be expected to end well.
    fn fulfil(&mut self, wait: &Wait, history: &History) -> bool {
        let members: Vec<_> = self
            .seen
            .places
            .iter()
            .filter(|place| place.claim != Claim::Vacant)
            .map(|place| (place.seat.clone(), place.runs()))
            .collect();
        let running = members.iter().filter(|(_, runs)| *runs);
        match wait {
            Wait::Quorum { .. } if running.clone().count() >= quorum(members.len()) && history.has_repaired() => {
                self.seen.pulses.clear();
                members.iter().for_each(|(seat, _)| self.enrol(seat, false));
                running.for_each(|(seat, _)| self.serve(seat));
            }
            Wait::Leader => {
                let first = self.seen.voters().find(|peer| self.seen.serves(peer)).map_or(0, |peer| peer.id);
                self.seen.pulses.values_mut().for_each(|pulse| pulse.leader = first);
                return first != 0;
            }
            Wait::CatchingUp(seat) => self.serve(seat),
            _ => return false,
        }
        true
    }
}
