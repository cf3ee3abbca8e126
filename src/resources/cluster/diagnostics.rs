//! Puts forecasts, notes and warnings before the user.

use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::config::input::{Restore, Source};
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::{self, DesiredState, Forecast, Note};
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::resources::config_reader::Tell;
use crate::resources::value::Edit;
use crate::support::now;
use tf_provider::Diagnostics;
use tf_provider::value::ValueAny;

/// A refusal is only a warning here: the refresh had the old SSH settings, and the apply looks again.
pub fn tell_forecast(diags: &mut Diagnostics, subject: &str, forecast: &Forecast, certificates_known: bool) {
    if !forecast.steps.is_empty() {
        let caveat = if certificates_known { "" } else { " Certificates are not known yet, and may add restarts." };
        let detail = format!("This is a forecast.{caveat}\n{}", forecast.to_string().trim_end());
        diags.warn(format!("Steps for {subject}"), detail);
    }
    if let Some(refusal) = &forecast.refusal {
        diags.warn(format!("The apply is likely to be refused. {}", refusal.summary()), refusal);
    }
    forecast
        .notes
        .iter()
        .filter(|note| matches!(note, Note::Deferred { .. }))
        .for_each(|note| diags.warn(note.summary(), note));
}

pub fn warn_of_restore(diags: &mut Diagnostics, name: &str, restore: &Restore) {
    let detail = match &restore.source {
        Source::Snapshot(location) => format!(
            "Every member stops, and starts again from {location}. All writes since that snapshot are lost. The old data stays on disk."
        ),
        Source::Survivor(survivor) => format!(
            "The cluster is rebuilt from {survivor}, under a new cluster ID. Writes that {survivor} missed are lost. Members that \
             cannot be reached cannot be stopped, so their hosts must stay off until their containers are removed."
        ),
    };
    diags.warn(format!("The data of the cluster {name} will be replaced"), detail);
}

pub fn warn_of_unfinished_restore(diags: &mut Diagnostics, name: &str, id: &str) {
    let detail = format!(
        "The restore {id:?} was cut off after it began to stop members, so any apply finishes it. Later writes are lost. The old data stays on disk."
    );
    diags.warn(format!("The data of the cluster {name} will be replaced"), detail);
}

pub fn warn_of_unknown_restore(diags: &mut Diagnostics, name: &str) {
    let detail = "The restore block is not known until the apply. If its id is new, every member stops and starts again from it, and later writes are lost.";
    diags.warn(format!("The data of the cluster {name} may be replaced"), detail);
}

/// For a destroy, whose plan does not show `purge_data` any more than the other arguments.
pub fn warn_of_purge(diags: &mut Diagnostics, state: &ValueAny) {
    let spec = state.field("access").as_text().and_then(|access| Spec::from_access(access).ok());
    if let Some(spec) = spec.filter(|spec| spec.purge_data && !spec.members.is_empty()) {
        let detail = "purge_data is set, so nothing is left on the hosts to resume. To keep the data, apply purge_data = false first.";
        diags.warn(format!("The data of the cluster {} will be deleted", spec.name), detail);
    }
}

pub fn warn_of_plain_text(diags: &mut Diagnostics, spec: &Spec) {
    if spec.defaults.pinned.plain_clients || spec.defaults.pinned.plain_peers {
        let detail = "It was taken over that way, and stays so: anyone who reaches its ports can read and write its data. To get TLS, restore a snapshot into a new cluster.";
        diags.warn(format!("The cluster {} talks plain HTTP", spec.name), detail);
    }
}

/// Notes what a refresh has seen, and warns of what is wrong.
pub fn tell_refresh(diags: &mut Diagnostics, actor: &Actor, inventory: &Inventory, private_state: &mut PrivateState) {
    private_state.note_refresh(inventory, actor, now());
    let notes = planner::notes(&DesiredState::of(actor, now()), &inventory.observation);
    notes
        .iter()
        .filter(|note| !matches!(note, Note::Deferred { .. }))
        .for_each(|note| diags.warn(note.summary(), note));
}

/// Reports an apply, and gives whether it succeeded.
pub fn tell_outcome(
    diags: &mut Diagnostics,
    reconciler: &Reconciler,
    outcome: anyhow::Result<()>,
    private_state: &mut PrivateState,
) -> bool {
    let actor = &reconciler.observer.actor;
    reconciler.take_warnings().into_iter().for_each(|warning| diags.warn(warning.summary, warning.detail));
    let succeeded = diags.check("The change failed", outcome).is_some();
    if let Some(inventory) = &reconciler.last {
        let notes = planner::notes(&DesiredState::of(actor, now()), &inventory.observation);
        notes.iter().filter(|_| succeeded).for_each(|note| diags.warn(note.summary(), note));
    }
    private_state.note_apply(reconciler, succeeded);
    succeeded
}
