//! The steps that `terraform plan` shows. They come from the planner's own rules, run against a model.

use super::explained;
use super::model::Model;
use super::observation::Observation;
use super::{Decision, DesiredState, History, Note, Refusal, Step, notes, plan, restore};
use crate::cluster::Actor;
use crate::cluster::config::input::{Restore, Source};
use crate::support::Timestamp;
use std::fmt;

/// Far more than the largest cluster needs to replace every member under a new CA.
const MOST_ROUNDS: usize = 2000;

#[derive(Default)]
pub struct Forecast {
    /// Each with its line in the plan.
    pub steps: Vec<(Step, String)>,
    pub refusal: Option<Refusal>,
    /// About the cluster as it will then be.
    pub notes: Vec<Note>,
    /// The fewest further failures that the cluster tolerates on the way. Negative if writes must pause.
    pub margin: Option<i64>,
}

impl Forecast {
    pub fn of_update(actor: &Actor, observation: &Observation, now: Timestamp) -> Self {
        let desired = DesiredState::of(actor, now);
        Self::default().continued(actor, Model::new(&desired, observation))
    }

    /// A plan does not reach the hosts of a cluster that does not exist yet, so this takes them to be empty.
    pub fn of_create(actor: &Actor, restore: Option<&Restore>, now: Timestamp) -> Self {
        match restore {
            Some(restore) => Self::of_restore(actor, &Observation::default(), Some(&restore.source), now),
            None => Self::default().continued(actor, Model::bootstrapping(&Self::starting_anew(actor, now))),
        }
    }

    /// `source` is None for a restore that an earlier apply has staged, and that can only be finished.
    pub fn of_restore(actor: &Actor, observation: &Observation, source: Option<&Source>, now: Timestamp) -> Self {
        let desired = Self::starting_anew(actor, now);
        let model = Model::new(&desired, observation);
        match source.map(|source| restore::check_members_can_stop(actor, observation, source)) {
            None => Self::after(actor, &[Step::SwitchToRestoredData], model),
            Some(Ok(())) => Self::after(actor, &[Step::StageSnapshot, Step::SwitchToRestoredData], model),
            Some(Err(refusal)) => Self { refusal: Some(refusal), ..Self::default() },
        }
    }

    fn starting_anew(actor: &Actor, now: Timestamp) -> DesiredState {
        let mut desired = DesiredState::of(actor, now);
        desired.key_file.assume_all_at_hand();
        desired
    }

    fn after(actor: &Actor, steps: &[Step], mut model: Model) -> Self {
        let listed = steps.iter().map(|step| (step.clone(), explained(step, actor, &model.observation))).collect();
        steps.iter().for_each(|step| model.apply(step));
        Self { steps: listed, ..Self::default() }.continued(actor, model)
    }

    /// The reconciler's loop, with the model in place of the hosts.
    fn continued(mut self, actor: &Actor, mut model: Model) -> Self {
        let mut history = History::default();
        for _ in 0..MOST_ROUNDS {
            match plan(model.desired, &model.observation, &history) {
                Decision::Do(steps) => {
                    let lines: Vec<_> = steps.iter().map(|step| explained(step, actor, &model.observation)).collect();
                    for (step, line) in steps.into_iter().zip(lines) {
                        self.note_margin(&model.observation, matches!(step, Step::Restart { .. }));
                        model.apply(&step);
                        self.note_margin(&model.observation, false);
                        history.did(&step);
                        self.steps.push((step, line));
                    }
                }
                Decision::Wait(wait) if model.ends_well(&wait, &history) => {}
                Decision::Wait(wait) => history.gave_up(wait),
                Decision::Refuse(refusal) => {
                    self.refusal = Some(refusal);
                    break;
                }
                Decision::Done => break,
            }
        }
        Self { notes: notes(model.desired, &model.observation), ..self }
    }

    fn note_margin(&mut self, observation: &Observation, one_down: bool) {
        if observation.member_list.is_some() {
            let margin = observation.failures_tolerated() - i64::from(one_down);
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
        for (index, (_, line)) in
            self.steps.iter().filter(|(step, _)| !matches!(step, Step::AllocateDataDir { .. })).enumerate()
        {
            writeln!(f, "{:3}. {line}", index + 1)?;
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
