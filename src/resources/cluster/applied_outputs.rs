//! Computes the state that a successful apply returns.
//!
//! Terraform rejects a result that differs from a known value in the plan. Endpoints, members' names and addresses and
//! SSH settings follow from the configuration, so the apply computes them again and Terraform checks them.
//!
//! A few known values also depend on the hosts or on the clock, which may move on between the plan and the apply. The
//! plan shows those as known so that it stays short and leaves dependent resources alone. The apply does not update
//! them, and the next refresh records any drift. This file lists all of them.

use super::model::{ClusterModel, ClusterOutputs};
use super::outputs::config_yaml;
use crate::cluster::config::Spec;
use crate::cluster::planner::inventory::Inventory;
use crate::plugin::AnyValue;
use crate::plugin::Value;
use crate::resources::common::container_state::ContainerState;

pub fn applied_state(
    planned: ClusterModel,
    prior: &ClusterOutputs,
    spec: &Spec,
    inventory: Option<&Inventory>,
) -> ClusterModel {
    let ClusterModel { arguments, outputs: planned } = planned;
    let mut applied = planned.clone();
    // An emptied cluster gets a new incarnation when it gets members again, but the resource keeps its ID.
    applied.id = planned.id.known_or(spec.incarnation.clone().into());
    applied.set_from_spec(spec, inventory);
    applied.set_from_inventory(spec, inventory, prior);
    applied.containers.config_yaml = config_yaml(spec, arguments.certificates.pki_yaml.as_str()).into();
    leave_drift_to_refresh(&mut applied, &planned);
    ClusterModel { arguments, outputs: applied }
}

fn leave_drift_to_refresh(applied: &mut ClusterOutputs, planned: &ClusterOutputs) {
    // Another run may have restored the cluster.
    keep_planned(&mut applied.cluster_id, &planned.cluster_id);
    // The apply may have learnt the key of a host that the refresh could not reach.
    keep_planned(&mut applied.access, &planned.access);
    // A certificate may have become due for renewal, or a member resource may have moved to another CA.
    keep_planned(&mut applied.client_credentials, &planned.client_credentials);
    keep_planned(&mut applied.client_certificates, &planned.client_certificates);
    keep_planned(&mut applied.member_keys, &planned.member_keys);
    // Someone may have stopped, wiped or replaced a container, or a member on an unreachable host may not have been restarted yet.
    for (name, member) in applied.members.known_mut().into_iter().flatten() {
        if let Some((member, planned)) = member.known_mut().zip(planned.members.get(name)) {
            keep_planned(&mut member.id, &planned.id);
            keep_planned(&mut member.status, &planned.status);
            keep_planned(&mut member.version, &planned.version);
            keep_planned(&mut member.adopted, &planned.adopted);
        }
    }
    if !planned.containers.state.has_unknown() {
        return applied.containers.state.clone_from(&planned.containers.state);
    }
    for (element, planned) in applied.containers.state.items_mut().zip(planned.containers.state.items()) {
        keep_planned_container(element, planned);
    }
}

/// Keeps whatever the plan knew of the element. A planned file that the host lacks is null.
fn keep_planned_container(applied: &mut ContainerState, planned: &ContainerState) {
    for (applied, planned) in applied.container.items_mut().zip(planned.container.items()) {
        keep_planned(&mut applied.config, &planned.config);
    }
    if let Some(files) = planned.config_files.known() {
        let content =
            |path: &String, planned: &Value<String>| planned.known().or(applied.config_files.get(path)).cloned();
        applied.config_files = files.iter().map(|(path, planned)| (path, content(path, planned))).collect();
    }
}

fn keep_planned<T: Clone>(applied: &mut Value<T>, planned: &Value<T>) {
    if !planned.is_unknown() {
        applied.clone_from(planned);
    }
}
