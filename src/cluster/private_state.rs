//! What a cluster or member resource keeps in Terraform's private state. A plan may not use the clock or the network,
//! so refresh leaves here all that the plan needs of them. Later releases must read it: only add fields.

use super::Actor;
use super::config::input::Restore;
use super::config::placement::Hints;
use super::config::{Member, Spec};
use super::planner::Forecast;
use super::planner::inventory::Inventory;
use super::planner::observation::{Observation, Ownership};
use super::planner::{key_files, key_loading, runtimes};
use super::reconciler::Reconciler;
use super::record::{Entry, Owner, Phase, Record};
use crate::etcd::Url;
use crate::ssh::HostKeys;
use crate::support::{Timestamp, random_id};
use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PrivateState {
    pub now: Option<Timestamp>,
    /// The generation on the hosts that this state stands for.
    pub applied: u64,
    /// The next refresh makes it anew, so one that a later release cannot read is simply dropped.
    #[serde(rename = "seen", deserialize_with = "if_readable")]
    pub observation: Option<Observation>,
    /// As last read, for when no host that the spec names has it any more.
    #[serde(deserialize_with = "if_readable")]
    pub record: Option<Record>,
    pub hints: Hints,
    /// The hosts show a restore, a destroy or a join that was cut off.
    pub unfinished: bool,
    /// The `access` of an apply that failed, whose members and credentials may be in use.
    pub attempt: Option<String>,
    /// A member resource's member, and its host's key.
    pub member: Option<Member>,
    pub host_keys: HostKeys,
    /// A member resource's ID in the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<String>,
    /// Random, and new with each refresh. An apply has the same one as the plan that it carries out.
    pub refresh_id: String,
    /// etcd's users. They are read only for a cluster that has `client_cns` and does not turn auth on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<BTreeSet<String>>,
}

fn if_readable<'de, T: DeserializeOwned, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(deserializer)?).ok())
}

impl PrivateState {
    /// For a cluster resource that wants `spec` and last applied `old`.
    pub fn cluster_actor(&self, spec: &Spec, old: &Spec) -> Actor {
        let attempt = self.attempt.as_deref().and_then(|access| Spec::from_access(access).ok());
        Actor::for_cluster(spec, Some(old), attempt.as_ref()).remembering(self.record.as_ref())
    }

    /// For a member resource. None if it neither wants nor has a member.
    pub fn member_actor(&self, spec: &Spec, wanted: Option<&Member>) -> Option<Actor> {
        let mut actor = Actor::for_member(spec, wanted, self.member.as_ref(), self.resource_id.clone())?;
        actor.host_keys = self.host_keys.clone().into_iter().chain(actor.host_keys).collect();
        Some(actor.remembering(self.record.as_ref()))
    }

    /// None before the first refresh.
    pub fn forecast(&self, actor: &Actor) -> Option<Forecast> {
        let (observation, now) = (self.observation.as_ref().filter(|seen| seen.has_key_digests)?, self.now?);
        Some(match self.restoring().filter(|_| actor.owner == Owner::Cluster) {
            Some(_) => Forecast::of_restore(actor, observation, None, now),
            None => Forecast::of_update(actor, observation, now),
        })
    }

    /// None before the first refresh.
    pub fn forecast_of_restore(&self, actor: &Actor, restore: &Restore) -> Option<Forecast> {
        let has_run = self.record.as_ref().is_some_and(|record| record.restored.contains(&restore.id));
        if has_run || self.restoring() == Some(&restore.id) {
            return self.forecast(actor);
        }
        Some(Forecast::of_restore(actor, self.observation.as_ref()?, Some(&restore.source), self.now?))
    }

    /// A state that the hosts match stands for their generation, whoever raised it. Returns the actor with the
    /// certificates that were renewed on the hosts, which the state is to take over.
    pub fn note_refresh(&mut self, inventory: &Inventory, actor: &Actor, now: Timestamp) -> Actor {
        let actor = key_loading::with_renewals(actor, inventory, now);
        self.note(inventory, &actor, now);
        if !self.unfinished && self.forecast(&actor).is_some_and(|forecast| forecast.is_idle()) {
            (self.applied, self.attempt) = (inventory.record.applied_by(&actor.owner), None);
        }
        self.member = self.member.as_ref().and(actor.settled.first()).cloned();
        actor
    }

    pub fn note_apply(&mut self, reconciler: &Reconciler, succeeded: bool) {
        if let Some(inventory) = &reconciler.last {
            self.note(inventory, &reconciler.observer.actor, reconciler.observer.env.now());
        }
        if succeeded {
            (self.applied, self.attempt) = (reconciler.applied(), None);
        }
    }

    /// Follows `note_apply` for a cluster whose state keeps `old`, because its update failed.
    pub fn note_failed_update(&mut self, reconciler: &Reconciler, spec: &Spec, old: &Spec) {
        if let Some(inventory) = &reconciler.last {
            self.note(inventory, &self.cluster_actor(old, old), reconciler.observer.env.now());
        }
        if reconciler.steps_done > 0 {
            // The state keeps its `key_storage` too, and so must not get the keys that were to move into it.
            let mut attempt = spec.clone();
            if old.has_keys_on_hosts() {
                attempt.authority.key_storage = old.authority.key_storage;
            }
            self.attempt = Some(attempt.for_state().encode());
        }
    }

    fn note(&mut self, inventory: &Inventory, actor: &Actor, now: Timestamp) {
        let (observation, record) = (&inventory.observation, &inventory.record);
        // One that a killed apply has already taken out is not healthy either.
        let own_members =
            || observation.observed_members.iter().filter(|observed| observed.ownership != Ownership::OtherResource);
        let own_entries = || record.entries.iter().filter(|entry| actor.owns(entry));
        let staged = record.restoring.iter().flat_map(|restoring| &restoring.entries);
        let unsettled = own_entries().chain(staged).filter(|entry| actor.wanted_member(&entry.key).is_none());
        let address = |url: &str| Url::parse(url).map(|url| url.host).unwrap_or_default();
        self.hints = Hints {
            unhealthy: own_members()
                .filter(|observed| observation.health_of(observed) != "healthy")
                .map(|observed| observed.key.name.clone())
                .collect(),
            next_index: record.next_index,
            cas_on_hosts: key_files::cas_on_hosts(actor, inventory),
            unrecorded: unsettled.map(|entry| (entry.key.name.clone(), address(&entry.key.peer_url))).collect(),
            ..Hints::default()
        };
        if inventory.recorded {
            self.record = Some(record.clone());
        }
        let is_anothers = |entry: &Entry| entry.resource_id.is_some() && entry.resource_id != actor.resource_id;
        self.unfinished = record.restoring.is_some()
            || record.phase != Phase::Live
            || own_entries().any(|entry| {
                entry.joining
                    || is_anothers(entry)
                    || runtimes::has_unused(inventory, entry)
                    || inventory.is_unknown_to_the_cluster(entry)
            });
        self.refresh_id = random_id();
        (self.now, self.observation) = (Some(now), Some(observation.clone()));
    }

    /// The `id` of a restore that was cut off after its point of no return.
    pub fn restoring(&self) -> Option<&String> {
        Some(&self.record.as_ref()?.restoring.as_ref()?.id)
    }

    /// The hosts that the last refresh could not reach.
    pub fn unreachable_hosts(&self) -> impl Iterator<Item = String> {
        self.observation
            .iter()
            .flat_map(|observation| &observation.observed_members)
            .filter(|observed| observed.host_state.is_err())
            .map(|observed| observed.location.host_id.clone())
    }
}
