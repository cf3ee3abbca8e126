//! Turns the forecast, the refresh and the apply of a cluster or a member into diagnostics.

use super::certainty::Certainty;
use crate::cluster::Actor;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::{self, DesiredState, Forecast, Note};
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::plugin::Diagnostics;
use crate::support::now;

/// A refusal is only a warning in a plan, because the refresh used the old SSH settings and the apply checks again.
pub fn report_forecast(diags: &mut Diagnostics, subject: &str, forecast: &Forecast, certainty: Certainty) {
    if !forecast.steps.is_empty() {
        let caveat = if certainty.knows_all() { "" } else { " Certificates are not known yet, and may add restarts." };
        let detail = format!("This is a forecast.{caveat}\n{}", forecast.to_string().trim_end());
        diags.warn(format!("Steps for {subject}"), detail);
    }
    if let Some(refusal) = &forecast.refusal {
        diags.warn(format!("The apply is likely to be refused. {}", refusal.summary()), refusal);
    }
    for note in forecast.notes.iter().filter(|note| matches!(note, Note::Deferred { .. })) {
        diags.warn(note.summary(), note);
    }
}

/// Warns of the problems that a refresh found, and saves its observation in the private state.
pub fn report_refresh(diags: &mut Diagnostics, actor: &Actor, inventory: &Inventory, private_state: &mut PrivateState) {
    private_state.note_refresh(inventory, actor, now());
    let notes = planner::notes(&DesiredState::of(actor, now()), &inventory.observation);
    for note in notes.iter().filter(|note| !matches!(note, Note::Deferred { .. })) {
        diags.warn(note.summary(), note);
    }
}

/// Reports an apply's warnings and error, and saves its last observation in the private state. Returns whether the
/// apply succeeded.
pub fn report_apply(
    diags: &mut Diagnostics,
    reconciler: &Reconciler,
    outcome: anyhow::Result<()>,
    private_state: &mut PrivateState,
) -> bool {
    reconciler.take_warnings().into_iter().for_each(|warning| diags.warn(warning.summary, warning.detail));
    let succeeded = diags.check("The change failed", outcome).is_some();
    if succeeded && let Some(inventory) = &reconciler.last {
        for note in &planner::notes(&DesiredState::of(&reconciler.observer.actor, now()), &inventory.observation) {
            diags.warn(note.summary(), note);
        }
    }
    private_state.note_apply(reconciler, succeeded);
    succeeded
}
