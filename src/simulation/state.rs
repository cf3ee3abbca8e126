//! Terraform's state.

use super::config::{Config, Placement};
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::private_state::PrivateState;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct State {
    pub cluster: Option<Instance>,
    /// By address.
    pub members: BTreeMap<u8, Instance>,
    /// Member resources that `create_before_destroy` has replaced, and not yet destroyed.
    pub deposed: Vec<Instance>,
    /// The configuration under which the plan would be empty, but for repairs.
    pub applied: Option<Config>,
    pub saved: Duration,
}

#[derive(Clone)]
pub struct Instance {
    /// The cluster's `access`, which a member resource has as its `cluster`.
    pub spec: Spec,
    pub private: PrivateState,
}

impl State {
    pub fn note_cluster_applied(&mut self, config: &Config) {
        let member_resources = self.applied.take().map(|applied| applied.member_resources).unwrap_or_default();
        self.applied = Some(Config { member_resources, restore: None, ..config.clone() });
    }

    pub fn note_member_applied(&mut self, placement: Placement) {
        self.applied.iter_mut().for_each(|applied| {
            applied.member_resources.retain(|other| other.name != placement.name);
            applied.member_resources.push(placement);
        });
    }

    /// Without the member resources that have left the state since.
    pub fn applied_config(&self) -> Option<Config> {
        let mut config = self.applied.clone().filter(|_| self.cluster.is_some())?;
        config.member_resources.retain(|member| self.members.contains_key(&member.name));
        Some(config)
    }

    pub fn incarnation(&self) -> Option<&String> {
        Some(&self.cluster.as_ref()?.spec.incarnation)
    }
}

impl Instance {
    /// Of a member resource that is to stay as it is.
    pub fn member_actor(&self) -> Actor {
        self.private.member_actor(&self.spec, self.private.member.as_ref()).expect("the resource has a member")
    }
}
