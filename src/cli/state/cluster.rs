//! A cluster as the state has it, and the runs that commands make from that.

use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::record::Record;
use crate::env::Env;
use crate::support::Timestamp;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

/// A cluster's resource, with the member resources that belong to it.
#[derive(Clone)]
pub struct Cluster {
    pub address: String,
    pub spec: Spec,
    pub applied: u64,
    pub(super) record: Option<Record>,
    pub members: Vec<(Spec, PrivateState)>,
    /// By the address of a host.
    pub zones: BTreeMap<String, String>,
    /// When each expires, by its name in `client_cns` or by the address of its resource.
    pub client_certificates: BTreeMap<String, Timestamp>,
}

impl Cluster {
    /// For the cluster's resource and then its member resources: what it takes to repair them as they were last applied.
    pub fn repairers(&self, env: &Arc<dyn Env>) -> Vec<(Arc<Observer>, Mode)> {
        let member = |(spec, private_state): &(Spec, PrivateState)| {
            Some((private_state.member_actor(spec, private_state.member.as_ref())?, private_state.applied))
        };
        let repairer = |(actor, applied)| {
            (Arc::new(Observer::new(env.clone(), actor)), Mode::Repair { applied, cluster_applied: self.applied })
        };
        [(self.actor(), self.applied)].into_iter().chain(self.members.iter().filter_map(member)).map(repairer).collect()
    }

    /// Those of its member resources included.
    pub fn member_names(&self) -> impl Iterator<Item = &String> {
        let of_resources = self.members.iter().filter_map(|(_, private_state)| private_state.member.as_ref());
        self.spec.members.values().chain(of_resources).map(|member| &member.name)
    }

    pub fn maintenance_actor(&self) -> Actor {
        Actor { wanted: vec![], temporary_member: None, ..self.actor() }
    }

    /// A run that works on the members of every resource, as they are.
    pub fn maintenance(&self, env: &Arc<dyn Env>, stop: &CancellationToken) -> Reconciler {
        let observer = Observer::new(env.clone(), self.maintenance_actor());
        Reconciler::with_observer(Arc::new(observer), Mode::Maintenance, stop)
    }

    pub fn actor(&self) -> Actor {
        let mut actor = Actor::as_applied(&self.spec).remembering(self.record.as_ref());
        actor.host_keys.extend(self.members.iter().flat_map(|(_, private_state)| private_state.host_keys.clone()));
        actor
    }

    /// A hash that changes with each apply, but not with a refresh.
    pub fn digest(&self) -> String {
        let members: Vec<_> = self
            .members
            .iter()
            .map(|(spec, private_state)| (spec, &private_state.member, private_state.applied))
            .collect();
        crate::support::stamp(crate::support::json(&(&self.spec, self.applied, members, &self.client_certificates)))
    }
}
