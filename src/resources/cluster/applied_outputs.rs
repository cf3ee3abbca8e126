//! Computes the state that a successful apply returns.

use super::model::{ClusterModel, ClusterOutputs};
use super::outputs::config_yaml;
use crate::cluster::config::Spec;
use crate::cluster::planner::inventory::Inventory;

pub fn applied_state(
    mut planned: ClusterModel,
    prior: &ClusterOutputs,
    spec: &Spec,
    inventory: Option<&Inventory>,
) -> ClusterModel {
    let outputs = &mut planned.outputs;
    outputs.id = spec.incarnation.clone().into();
    outputs.set_from_spec(spec, inventory);
    outputs.set_from_inventory(spec, inventory, prior);
    outputs.containers.config_yaml = config_yaml(spec, planned.arguments.certificates.pki_yaml.as_str()).into();
    planned
}
