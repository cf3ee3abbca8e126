//! The `cluster` argument, through which other resources reach a cluster.

use crate::cluster::config::Spec;
use crate::plugin::Value;
use crate::resources::model::{ConfigReader, Declaration, required};

pub fn cluster_argument() -> Declaration<Value<String>> {
    required("The cluster's `access`. A change never replaces this resource.").sensitive()
}

pub fn read_access(cluster: &ConfigReader<String>) -> Option<Spec> {
    cluster.required(Spec::from_access)
}
