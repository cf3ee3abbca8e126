//! Terraform's state.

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
    pub saved: Duration,
}

#[derive(Clone)]
pub struct Instance {
    /// The cluster's `access`, which a member resource has as its `cluster`.
    pub spec: Spec,
    pub private: PrivateState,
}

impl State {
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
