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

pub use decision::{Decision, Disposal, History, LeafCertificates, Note, Refusal, Step, Wait};
pub use desired::{DesiredMember, DesiredState};
pub use forecast::Forecast;
pub use safety::disposal_at_destroy;

use observation::Observation;
use situation::Situation;

/// The first rule that has something to say decides.
pub fn plan(desired: &DesiredState, observation: &Observation, history: &History) -> Decision {
    let situation = Situation::new(desired, observation, history);
    let rules = [
        Situation::remove_leftovers,
        Situation::bootstrap,
        Situation::start_stopped_members,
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
    rules.iter().find_map(|rule| rule(&situation)).unwrap_or(Decision::Done)
}

/// What a user should hear about a cluster, whatever happens next.
pub fn notes(desired: &DesiredState, observation: &Observation) -> Vec<Note> {
    Situation::new(desired, observation, &History::default()).notes()
}
