//! Keeps an apply from destroying what is protected, or what its plan did not show.

use super::config::Known;
use crate::cluster::config::Spec;
use crate::cluster::private_state::PrivateState;
use crate::resources::config_reader::Tell;
use crate::resources::value::{Edit, UNKNOWN};
use crate::support::pending_create::data_dir;
use crate::support::stamp;
use tf_provider::Diagnostics;
use tf_provider::value::ValueAny;

pub const PROTECTION: &str = "deletion_protection";

/// Both the state and the configuration count, so that no single edit lifts the protection and makes use of that.
pub fn refuse_if_protected(diags: &mut Diagnostics, values: &[&ValueAny], deed: &str) -> Option<()> {
    if values.iter().any(|value| *value.field(PROTECTION) == ValueAny::Bool(true)) {
        let detail = format!(
            "deletion_protection refuses to {deed}. Set it to false, and apply that with no other change first. \
             That works even while the cluster is down."
        );
        diags.error_out("The cluster is protected", detail);
        return None;
    }
    Some(())
}

/// Whether the configuration leaves the cluster without members. None if that is not known until the apply.
pub fn has_no_members(config: &ValueAny, spec: &Spec) -> Option<bool> {
    match (config.field("size"), config.field("member")) {
        _ if Known::of(config) > Known::Little => Some(spec.members.is_empty()),
        (ValueAny::Number(size), _) => Some(*size == 0),
        (ValueAny::Null, ValueAny::List(members)) => Some(members.is_empty()),
        (_, ValueAny::List(members)) if !members.is_empty() => Some(false),
        _ => None,
    }
}

pub fn warn_of_emptying(diags: &mut Diagnostics, name: &str, config: &ValueAny) {
    let data = match config.field("purge_data") {
        ValueAny::Bool(true) => "purge_data is set, so all of its data is deleted.",
        purge if *purge == UNKNOWN => "All of its data is deleted if purge_data turns out to be true.",
        _ => "Its data stays on the hosts.",
    };
    let detail = format!("It has no members left, so all of its containers are removed. {data}");
    diags.warn(format!("The cluster {name} will stop"), detail);
}

/// Terraform plans again during the apply, and tells the provider nothing of the plan that was approved. So a plan that
/// cannot tell whether members are left says so in a file in `.terraform/`, with the ID of its refresh.
///
/// A saved plan may be applied where that file is missing. Then Terraform itself refuses: the first plan has promised
/// that `cluster_id` stays, and a plan that empties the cluster does not.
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
        diags.error_out("The plan did not show that the cluster would stop", detail);
        return None;
    }
    Some(())
}
