//! The `cluster` argument, through which other resources reach a cluster.

use crate::cluster::config::Spec;
use crate::plugin::Value;
use crate::resources::model::{ConfigReader, Declaration, required};

pub fn cluster_argument() -> Declaration<Value<String>> {
    required(
        "The output `access` of the `flexkube_etcd_cluster`. A change never replaces this resource, and the plan \
         shows only a change that affects it.",
    )
    .sensitive()
}

pub fn read_access(cluster: &ConfigReader<String>) -> Option<Spec> {
    cluster.required(Spec::from_access)
}

/// The `cluster` to plan for a resource that only logs in to the cluster. Terraform lets a plan keep the prior value of
/// an argument, so such a resource shows no change when only the members' settings change.
pub fn planned_access(prior: &Value<String>, configured: &Value<String>) -> Value<String> {
    let spec = |access: &Value<String>| Spec::from_access(access.as_str()?).ok();
    let is_equivalent = spec(prior).zip(spec(configured)).is_some_and(|(prior, new)| prior.is_reached_like(&new));
    if is_equivalent { prior } else { configured }.clone()
}
