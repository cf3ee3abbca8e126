//! Keeps an apply from destroying a cluster that is protected, or whose plan did not show that it would be destroyed.

use super::model::ClusterArguments;
use crate::cluster::config::Spec;
use crate::cluster::private_state::PrivateState;
use crate::plugin::{Diagnostics, Number, Value};
use crate::resources::common::certainty::Certainty;
use crate::support::pending_create::data_dir;
use crate::support::stamp;

/// Callers pass both the state and the configuration, so that one edit cannot both lift the protection and destroy.
pub fn refuse_if_protected(diags: &mut Diagnostics, arguments: &[&ClusterArguments], action: &str) -> Option<()> {
    if arguments.iter().any(|arguments| arguments.deletion_protection.is_true()) {
        let detail = format!(
            "deletion_protection refuses to {action}. Set it to false, and apply that with no other change first. \
             That works even while the cluster is down."
        );
        diags.error("The cluster is protected", detail);
        return None;
    }
    Some(())
}

/// Whether the configuration leaves the cluster without members. `None` if that is not known until the apply.
pub fn has_no_members(arguments: &ClusterArguments, spec: &Spec) -> Option<bool> {
    if Certainty::of(arguments).knows_members() {
        return Some(spec.members.is_empty());
    }
    match (&arguments.size, arguments.member.known()) {
        (Value::Known(Number::Integer(size)), _) => Some(*size == 0),
        (Value::Null, Some(blocks)) => Some(blocks.is_empty()),
        (_, Some(blocks)) if !blocks.is_empty() => Some(false),
        _ => None,
    }
}

/// Terraform plans again during the apply, and does not tell the provider what the approved plan said. So a plan that
/// does not know whether any members are left writes the ID of its refresh to a file in `.terraform/`.
///
/// A saved plan may be applied in a directory that lacks the file. Terraform itself refuses then, because the first
/// plan had `cluster_id` as known, and a plan that empties the cluster has it as unknown.
pub fn refuse_unplanned_emptying(
    diags: &mut Diagnostics,
    spec: &Spec,
    private_state: &PrivateState,
    has_no_members: Option<bool>,
) -> Option<()> {
    let path = data_dir().join(format!("flexkube-unknown-size-{}", stamp(&spec.incarnation)));
    let Some(has_no_members) = has_no_members else {
        std::fs::create_dir_all(data_dir()).and_then(|()| std::fs::write(&path, &private_state.refresh_id)).ok();
        return Some(());
    };
    let was_unknown = std::fs::read_to_string(&path).is_ok_and(|refresh_id| refresh_id == private_state.refresh_id);
    std::fs::remove_file(&path).ok();
    if was_unknown && has_no_members {
        let detail = format!(
            "The members of {} were not known at the time of the plan, and turn out to be none, which would stop the \
             cluster. Nothing was changed. If that is meant, apply again: the next plan shows it.",
            spec.name
        );
        diags.error("The plan did not show that the cluster would stop", detail);
        return None;
    }
    Some(())
}
