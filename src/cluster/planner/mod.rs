//! Chooses the next step. A pure function: no I/O, no clock, no async. What could not be observed counts as unsafe.

pub mod bootstrap;
mod certificates;
mod decision;
mod desired;
mod forecast;
mod membership;
pub mod observation;
mod repair;
mod rolling_restart;
mod safety;
#[cfg(test)]
mod simulation;
mod situation;

pub use decision::{Disposal, History, Leaves, Note, Refusal, Step, Verdict, Wait};
pub use desired::{Goal, Target};
pub use forecast::Forecast;
pub use safety::disposal_at_destroy;

use observation::Observation;
use situation::Situation;

/// The first rule that has something to say decides.
pub fn plan(goal: &Goal, seen: &Observation, history: &History) -> Verdict {
    let situation = Situation::new(goal, seen, history);
    let rules = [
        Situation::sweep,
        Situation::found,
        Situation::revive,
        Situation::refuse_a_missing_disk,
        Situation::recreate_for_certificates,
        Situation::write_certificates_without_quorum,
        Situation::await_quorum,
        Situation::refuse_the_readdressed,
        Situation::drop_learners,
        Situation::refuse_the_impossible,
        Situation::drop_the_dead,
        Situation::write_files,
        Situation::await_members,
        Situation::restart_for_certificates,
        Situation::widen_trust,
        Situation::join,
        Situation::roll,
        Situation::shrink,
        Situation::settle,
    ];
    rules.iter().find_map(|rule| rule(&situation)).unwrap_or(Verdict::Done)
}

/// What a user should hear about a cluster, whatever happens next.
pub fn notes(goal: &Goal, seen: &Observation) -> Vec<Note> {
    Situation::new(goal, seen, &History::default()).notes()
}
