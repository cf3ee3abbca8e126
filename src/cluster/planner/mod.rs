//! Every decision about a cluster. Pure functions: no I/O, no clock, no async. What could not be observed counts as unsafe.
//!
//! `plan` chooses the next step for the members. The public modules decide what lies around that loop.

mod alarms;
pub mod bootstrap;
mod certificates;
pub mod clocks;
pub mod completion;
mod decision;
pub mod defragment;
mod desired;
pub mod divergence;
mod downgrade;
pub mod drain;
pub mod earlier_clusters;
pub mod fencing;
pub mod findings;
mod forecast;
pub mod health;
mod history;
pub mod inspection;
pub mod inventory;
pub mod key_files;
pub mod key_loading;
pub mod member_setup;
mod membership;
mod model;
mod note;
pub mod observation;
pub mod ownership;
pub mod preconditions;
mod reason;
pub mod record_choice;
mod refusal;
mod repair;
pub mod restore;
pub mod revocation;
mod rolling_restart;
pub mod runtimes;
mod safety;
mod situation;
pub mod teardown;
pub mod version;

pub use decision::{Decision, Disposal, LeafCertificates, Step, Wait};
pub use desired::{DesiredMember, DesiredState, Goal};
pub use forecast::Forecast;
pub use history::History;
pub use note::Note;
pub use reason::explained;
pub use refusal::Refusal;
pub use safety::disposal_at_destroy;

use observation::Observation;
use situation::Situation;

/// The first rule that has something to say decides.
pub fn plan(desired: &DesiredState, observation: &Observation, history: &History) -> Decision {
    let situation = Situation::new(desired, observation, history);
    let decision = match desired.goal {
        Goal::Members => return plan_members(&situation),
        Goal::Revocation => situation.write_revocation_lists().or_else(|| situation.restart_to_check_revocations()),
        Goal::Drain => situation.stop_drained_members(),
        Goal::Defragment(which) => {
            situation.await_quorum().or_else(|| situation.defragment(which)).or_else(|| situation.clear_alarms())
        }
    };
    decision.unwrap_or(Decision::Done)
}

fn plan_members(situation: &Situation) -> Decision {
    let rules = [
        Situation::remove_leftovers,
        Situation::refuse_without_the_ca_key,
        Situation::write_key_files,
        Situation::bootstrap,
        Situation::write_revocation_lists,
        Situation::prepare_downgrade,
        Situation::start_stopped_members,
        Situation::refuse_a_missing_disk,
        Situation::recreate_for_certificates,
        Situation::write_certificates_without_quorum,
        Situation::await_quorum,
        Situation::stop_drained_members,
        Situation::cancel_downgrade,
        Situation::refuse_a_changed_peer_url,
        Situation::remove_learners_and_clean_up,
        Situation::clean_up_removed_members_in_the_way,
        Situation::refuse_what_cannot_work,
        Situation::remove_diverged_members,
        Situation::remove_dead_voters,
        Situation::write_files,
        Situation::await_members,
        Situation::restart_for_certificates,
        Situation::widen_trust,
        Situation::join,
        Situation::roll,
        Situation::shrink,
        Situation::clear_alarms,
        Situation::set_auth,
        Situation::update_key_files,
    ];
    let done = || situation.refuse_to_end_without_a_key_file().unwrap_or(Decision::Done);
    match rules.iter().find_map(|rule| rule(situation)) {
        Some(Decision::Refuse(refusal)) if situation.is_left_to_others(&refusal) => done(),
        Some(Decision::Do(steps)) => match &steps[0] {
            Step::CleanUp(key, _) => situation.hand_over_last_key_file(key).unwrap_or(Decision::Do(steps)),
            _ => Decision::Do(steps),
        },
        Some(Decision::Done) | None => done(),
        Some(decision) => decision,
    }
}

/// What a user should hear about a cluster, whatever happens next.
pub fn notes(desired: &DesiredState, observation: &Observation) -> Vec<Note> {
    Situation::new(desired, observation, &History::default()).notes()
}
