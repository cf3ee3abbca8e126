//! Decides which of a cluster's outputs a plan shows as known.

use super::model::ClusterOutputs;
use super::outputs::{desired_container, with_addresses};
use crate::cluster::config::{Member, Spec};
use crate::plugin::{List, Object, Value};
use crate::resources::common::certainty::Certainty;
use crate::resources::common::container_state::{self, ContainerState};
use crate::resources::common::member_status::MemberStatus;
use std::collections::BTreeSet;

/// What a plan knows of the apply that will follow it.
pub struct PlannedChange<'a> {
    pub spec: &'a Spec,
    /// The cluster as it was last applied, or `None` for a create.
    pub old: Option<&'a Spec>,
    pub certainty: Certainty,
    /// The apply picks the ports of new members.
    pub picks_ports: bool,
    /// The apply neither bootstraps, restores nor empties the cluster.
    pub keeps_data: bool,
    /// The names of the members whose containers stay, according to the last refresh.
    pub unchanged_members: BTreeSet<&'a str>,
}

impl PlannedChange<'_> {
    pub fn outputs(&self, prior: &ClusterOutputs) -> ClusterOutputs {
        let mut planned = ClusterOutputs { id: prior.id.known_or(Value::Unknown), ..ClusterOutputs::unknown() };
        planned.cluster_id = keep_if(self.keeps_data, &prior.cluster_id);
        if !self.certainty.knows_members() {
            return planned;
        }
        let mut new = ClusterOutputs::default();
        new.set_from_spec(self.spec, None);
        // New keys are random, and the apply makes its own. So only credentials that do not change can be known.
        if self.certainty.knows_all() && self.old.is_some() {
            planned.client_credentials =
                keep_if(new.client_credentials == prior.client_credentials, &prior.client_credentials);
            planned.client_certificates =
                keep_if(new.client_certificates == prior.client_certificates, &prior.client_certificates);
            planned.access = keep_if(new.access == prior.access, &prior.access);
        }
        if !self.picks_ports {
            (planned.endpoints, planned.metrics_endpoints) = (new.endpoints, new.metrics_endpoints);
        }
        planned.members = self.spec.members.iter().map(|(name, member)| (name, self.member(member, prior))).collect();
        if self.old.is_some() {
            planned.containers.state = self.state(prior);
        }
        planned
    }

    fn member(&self, member: &Member, prior: &ClusterOutputs) -> MemberStatus {
        let prior = prior.members.get(&member.name).cloned().unwrap_or_default();
        let mut planned = with_addresses(MemberStatus::unknown(), member);
        let is_new = self.old.is_none_or(|old| !old.members.contains_key(&member.name));
        if is_new && self.picks_ports {
            (planned.client_url, planned.peer_url) = (Value::Unknown, Value::Unknown);
        }
        let keeps_running = self.unchanged_members.contains(&*member.name) && prior.status.as_str() == Some("healthy");
        planned.version = keep_if(keeps_running, &prior.version);
        if member.takeover.is_none() || prior.adopted == Value::Known(false) {
            planned.adopted = false.into();
        }
        planned
    }

    fn state(&self, prior: &ClusterOutputs) -> List<ContainerState> {
        let stored = prior.containers.stored_containers().unwrap_or_default();
        let container = |member: &Member| {
            let mut hosted = desired_container(self.spec, member);
            if let Some(old) = stored.get(&member.name).filter(|_| self.unchanged_members.contains(&*member.name)) {
                hosted.container = old.container.clone();
            }
            (member.name.clone(), hosted)
        };
        let containers = self.spec.members.values().map(container).collect();
        let mut state = container_state::plan_state(&containers, &prior.containers.state);
        // The apply may issue new certificates, so the plan knows the files' paths but not their content.
        for files in state.items_mut().filter_map(|element| element.config_files.known_mut()) {
            files.values_mut().for_each(|content| *content = Value::Unknown);
        }
        state
    }
}

/// Plans an output with its prior value if it has one and `is_unchanged`, and otherwise as unknown.
fn keep_if<T: Clone>(is_unchanged: bool, prior: &Value<T>) -> Value<T> {
    if is_unchanged { prior.known_or(Value::Unknown) } else { Value::Unknown }
}
