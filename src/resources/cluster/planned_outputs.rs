//! Decides which of a cluster's outputs a plan shows as known.

use super::model::ClusterOutputs;
use super::outputs::config_yaml;
use super::outputs::{desired_container, with_addresses};
use crate::cluster::config::{Member, Spec};
use crate::compat::hosted_containers::HostedContainer;
use crate::pki::Identity;
use crate::plugin::{List, Object, Value};
use crate::resources::common::certainty::Certainty;
use crate::resources::common::container_state::{self, ContainerState};
use crate::resources::common::member_status::MemberStatus;
use std::collections::BTreeSet;

/// What a plan knows of the apply that will follow it.
pub struct PlannedChange<'a> {
    /// As the state will have it.
    pub spec: &'a Spec,
    /// The cluster as it was last applied, or `None` for a create.
    pub old: Option<&'a Spec>,
    pub certainty: Certainty,
    /// The apply picks the ports of new members.
    pub picks_ports: bool,
    /// The apply neither bootstraps, restores nor empties the cluster.
    pub keeps_data: bool,
    /// As configured.
    pub pki_yaml: &'a Value<String>,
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
        if let Some(old) = self.old.filter(|_| self.certainty.knows_all()) {
            planned.containers.config_yaml = config_yaml(self.spec, self.pki_yaml.as_str()).into();
            // A create or a restore makes a new CA if no host has the key of the old one.
            if self.keeps_data || !old.has_keys_on_hosts() {
                self.keep_credentials(&mut planned, (prior, old), &new);
            }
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

    fn keep_credentials(
        &self,
        planned: &mut ClusterOutputs,
        (prior, old): (&ClusterOutputs, &Spec),
        new: &ClusterOutputs,
    ) {
        planned.client_credentials =
            keep_if(new.client_credentials == prior.client_credentials, &prior.client_credentials);
        planned.client_certificates =
            keep_if(new.client_certificates == prior.client_certificates, &prior.client_certificates);
        let identities = || self.spec.members.values().flat_map(Member::identities);
        let keeps_certificates = identities().eq(old.members.values().flat_map(Member::identities));
        // The apply puts into the state whatever keys it can read from the hosts.
        let keeps_keys = self.spec.has_keys_on_hosts() || identities().all(Identity::is_complete);
        planned.member_keys = keep_if(keeps_keys && new.member_keys == prior.member_keys, &prior.member_keys);
        planned.access = match self.spec.is_reached_like(old) && keeps_certificates && keeps_keys {
            true if self.spec == old => prior.access.clone(),
            true => new.access.clone(),
            false => Value::Unknown,
        };
    }

    fn member(&self, member: &Member, prior: &ClusterOutputs) -> MemberStatus {
        let prior = prior.members.get(&member.name).cloned().unwrap_or_default();
        let mut planned = with_addresses(MemberStatus::unknown(), member);
        let is_new = self.old.is_none_or(|old| !old.members.contains_key(&member.name));
        if is_new && self.picks_ports {
            (planned.client_url, planned.peer_url) = (Value::Unknown, Value::Unknown);
        }
        let old = self.old.and_then(|old| old.members.get(&member.name)).filter(|old| old.key() == member.key());
        let stays_healthy = self.keeps_data && old.is_some() && prior.status.as_str() == Some("healthy");
        (planned.id, planned.status) = (keep_if(stays_healthy, &prior.id), keep_if(stays_healthy, &prior.status));
        let keeps_program =
            self.unchanged_members.contains(&*member.name) || old.is_some_and(|old| old.image == member.image);
        planned.version = keep_if(stays_healthy && keeps_program, &prior.version);
        if member.as_imported.is_none() || prior.adopted == Value::Known(false) {
            planned.adopted = false.into();
        }
        planned
    }

    /// Terraform takes some 40 lines to show any change of an element, and prints the one beside a new element in full. So
    /// `state` waits for the next refresh if its members only get other flags or certificates, or further members.
    fn state(&self, prior: &ClusterOutputs) -> List<ContainerState> {
        let stored = prior.containers.stored_containers().unwrap_or_default();
        if self.keeps_data && stored.iter().all(|(name, found)| self.can_wait_for_refresh(name, found)) {
            return prior.containers.state.clone();
        }
        let container = |member: &Member| {
            let mut hosted = desired_container(self.spec, member);
            if let Some(old) = stored.get(&member.name).filter(|_| self.unchanged_members.contains(&*member.name)) {
                hosted.container = old.container.clone();
            }
            (member.name.clone(), hosted)
        };
        let containers = self.spec.members.values().map(container).collect();
        let mut state = container_state::plan_state(&containers, &prior.containers.state);
        for element in state.items_mut() {
            let name = element.name.as_str().unwrap_or_default();
            let Some((found, wanted)) = stored.get(name).zip(containers.get(name)) else { continue };
            // The apply issues certificates of its own, so the plan knows the paths of new files but not their content.
            let changes =
                |path: &String| !self.certainty.knows_all() || wanted.files.get(path) != found.files.get(path);
            for (_, content) in element.config_files.known_mut().into_iter().flatten().filter(|(path, _)| changes(path))
            {
                *content = Value::Unknown;
            }
        }
        state
    }

    /// The answer must not depend on new certificates, since only the second of Terraform's two plans may know them.
    fn can_wait_for_refresh(&self, name: &str, found: &HostedContainer) -> bool {
        let Some((old_spec, old)) = self.old.and_then(|spec| Some((spec, spec.members.get(name)?))) else {
            return false;
        };
        let applied = desired_container(old_spec, old);
        let outline = |member: &Member| {
            (member.key(), member.route.clone(), member.runtime, member.image.clone(), member.mounts.clone())
        };
        found.status.status == "running"
            && (&found.files, &found.container.image) == (&applied.files, &applied.container.image)
            && self.spec.members.get(name).map(outline) == Some(outline(old))
    }
}

/// Plans an output with its prior value if it has one and `is_unchanged`, and otherwise as unknown.
fn keep_if<T: Clone>(is_unchanged: bool, prior: &Value<T>) -> Value<T> {
    if is_unchanged { prior.known_or(Value::Unknown) } else { Value::Unknown }
}
