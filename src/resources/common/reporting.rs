//! Turns the forecast, the refresh and the apply of a cluster or a member into diagnostics.

use super::certainty::Certainty;
use super::context::Context;
use crate::cluster::Actor;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::{self, DesiredState, Forecast, Note};
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::plugin::Diagnostics;
use crate::support::now;

/// The resource that a forecast is about.
pub struct Subject<'a> {
    /// As in "the cluster etcd".
    pub name: String,
    /// Tells it from others of that name. It is empty for a resource that does not exist yet.
    pub id: &'a str,
}

/// `forecast` is None if too much of the configuration is unknown. A refusal is only a warning in a plan, because the
/// refresh used the old SSH settings and the apply checks again.
pub fn report_forecast(
    context: &Context,
    diags: &mut Diagnostics,
    Subject { name, id }: Subject,
    forecast: Option<&Forecast>,
    certainty: Certainty,
) {
    if forecast.is_some_and(Forecast::is_idle) && certainty.knows_all()
        || !context.phase.is_reviewed(&format!("{name} {id}"))
    {
        return;
    }
    let Some(forecast) = forecast else {
        let risk = if id.is_empty() {
            ""
        } else {
            " The apply may add, restart and remove members, one at a time. To review that first, \
             apply the resources that those values come from with -target."
        };
        let detail = format!("Its hosts or other arguments are not known until the apply.{risk}");
        return diags.warn(format!("The plan cannot list the steps for {name}"), detail);
    };
    if forecast.steps.is_empty() && !certainty.knows_all() {
        let detail = "Its certificates are not known until the apply. Members take new ones with no restart, and restart one at a time for a new CA.";
        diags.warn(format!("The plan cannot list the steps for {name}"), detail);
    } else if !forecast.steps.is_empty() {
        let caveat = if certainty.knows_all() { "" } else { "\nCertificates are not known yet, and may add restarts." };
        diags.warn(format!("Steps for {name}"), format!("{}{caveat}", forecast.to_string().trim_end()));
    }
    if let Some(refusal) = &forecast.refusal {
        diags.warn(format!("The apply is likely to be refused. {}", refusal.summary()), refusal);
    }
    for note in forecast.notes.iter().filter(|note| matches!(note, Note::Deferred { .. })) {
        diags.warn(note.summary(), note);
    }
}

/// Fails the plan of a change that the apply is sure to refuse.
pub fn refuse_impossible_change(diags: &mut Diagnostics, actor: &Actor, private_state: &PrivateState) -> Option<()> {
    let checked = private_state
        .observation
        .iter()
        .try_for_each(|observation| planner::version::check_stated_changes(actor, observation));
    checked.map_err(|error| diags.error(error.summary, error.detail)).ok()
}

/// Warns of the problems that a refresh found, and saves its observation in the private state. Returns what
/// `PrivateState::note_refresh` does.
pub fn report_refresh(
    diags: &mut Diagnostics,
    actor: &Actor,
    inventory: &Inventory,
    private_state: &mut PrivateState,
) -> Actor {
    let actor = private_state.note_refresh(inventory, actor, now());
    let notes = planner::notes(&DesiredState::of(&actor, now()), &inventory.observation);
    for note in notes.iter().filter(|note| !matches!(note, Note::Deferred { .. })) {
        diags.warn(note.summary(), note);
    }
    actor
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
