//! `flexkube_pki`.

mod config;
mod import;
mod model;
mod outputs;

use super::model::{read_config, reread_config, without_go_zero_values};
use crate::pki::renewal::Renewal;
use crate::pki::tree::{Slot, Tree};
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, Diagnostics, Object, Refreshed, Resource, Value};
use crate::support::{Timestamp, now, random_id, rfc3339};
use anyhow::Context;
use async_trait::async_trait;
use config::read_tree;
use model::{PkiArguments, PkiModel, PkiOutputs};
use serde::{Deserialize, Serialize};

pub struct Pki;

/// The private state. The plan of an update must not read the clock, so it uses the time of the last refresh.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastRefresh {
    now: Timestamp,
}

#[async_trait]
impl Resource for Pki {
    type Model = PkiModel;
    type Private = LastRefresh;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &PkiModel) {
        read_config(diags, config, |config| {
            config.outputs().state_yaml().refuse_if_set();
            read_tree(&config.arguments());
        });
    }

    fn upgrade_state(&self, diags: &mut Diagnostics, stored: PkiModel) -> PkiModel {
        let is_from_go_provider = stored.outputs.expires_at.is_null();
        if !is_from_go_provider {
            return stored;
        }
        let tree = stored_tree(diags, &stored).unwrap_or_default();
        // The YAML stays as the Go provider wrote it, so that the clusters which use it see no change.
        let state_yaml = stored.outputs.state_yaml.clone();
        let outputs = PkiOutputs { state_yaml, ..outputs::of_tree(&tree, &stored.outputs.state) };
        PkiModel { outputs, ..without_go_zero_values(stored, &model::schema()) }
    }

    async fn read(
        &self,
        _: &mut Diagnostics,
        mut state: PkiModel,
        _: LastRefresh,
    ) -> Option<Refreshed<PkiModel, LastRefresh>> {
        if outputs::lacks_members(&state.outputs)
            && let Some(tree) = stored_tree(&mut Diagnostics::default(), &state)
        {
            state.outputs.state = outputs::of_tree(&tree, &state.outputs.state_sensitive).state;
        }
        Some(Refreshed::Exists(state, LastRefresh { now: now() }))
    }

    fn plan_create(&self, diags: &mut Diagnostics, config: PkiModel) -> Option<PkiModel> {
        let outputs = plan_outputs(diags, None, &config.arguments, now())?;
        Some(PkiModel { id: Value::Unknown, outputs, ..config })
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: PkiModel,
        config: PkiModel,
        last_refresh: &LastRefresh,
    ) -> Option<PkiModel> {
        let outputs = plan_outputs(diags, Some(&prior), &config.arguments, last_refresh.now)?;
        Some(PkiModel { id: prior.id, outputs, ..config })
    }

    async fn create(&self, diags: &mut Diagnostics, planned: PkiModel) -> Option<(PkiModel, LastRefresh)> {
        let planned = PkiModel { id: random_id().into(), ..planned };
        self.update(diags, PkiModel::default(), planned, LastRefresh { now: now() }).await
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: PkiModel,
        mut planned: PkiModel,
        last_refresh: LastRefresh,
    ) -> Option<(PkiModel, LastRefresh)> {
        // The plan knows every output when there is nothing to issue. `state_yaml` may then still be the Go provider's.
        if !planned.outputs.has_unknown() {
            return Some((planned, LastRefresh { now: now() }));
        }
        let old = stored_tree(diags, &prior)?;
        let (desired, renewal) = plan_renewal(diags, &planned.arguments, &old, last_refresh.now)?;
        let issued = tokio::task::spawn_blocking(move || renewal.carry_out(&desired, now())).await;
        let issued = issued.context("the task that issues certificates failed").and_then(|issued| issued);
        let tree = diags.check("A certificate cannot be issued", issued)?;
        let issued = outputs::of_tree(&tree, &prior.outputs.state_sensitive);
        let state = if planned.outputs.state.has_unknown() { issued.state } else { planned.outputs.state };
        planned.outputs = PkiOutputs { state, ..issued };
        Some((planned, LastRefresh { now: now() }))
    }

    async fn destroy(&self, _: &mut Diagnostics, _: PkiModel, _: LastRefresh) -> Option<()> {
        Some(())
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(PkiModel, LastRefresh)> {
        let path = id.trim().strip_prefix("file:").unwrap_or(id.trim());
        let tree = import::read_file(path).with_context(|| format!("Cannot import {path}"));
        let tree = diags.check("The PKI cannot be imported", tree)?;
        let state = PkiModel {
            arguments: import::arguments(&tree),
            id: random_id().into(),
            outputs: outputs::of_tree(&tree, &Value::Null),
        };
        Some((state, LastRefresh::default()))
    }
}

fn stored_tree(diags: &mut Diagnostics, state: &PkiModel) -> Option<Tree> {
    let Some(yaml) = state.outputs.state_yaml.as_str() else { return Some(Tree::default()) };
    let report = |cause| diags.error("The PKI's state cannot be read", format!("state_yaml is damaged: {cause}."));
    let mut tree = Tree::from_yaml(yaml).map_err(report).ok()?;
    tree.slots.entry(Slot::Top).or_default();
    Some(tree)
}

/// Returns the tree that the arguments describe, and what must be issued to get there from `old`.
fn plan_renewal(
    diags: &mut Diagnostics,
    arguments: &PkiArguments,
    old: &Tree,
    now: Timestamp,
) -> Option<(Tree, Renewal)> {
    let desired = reread_config(diags, arguments, read_tree)?;
    let report = |(slot, cause)| diags.error(format!("{slot} cannot be issued"), cause);
    let renewal = Renewal::plan(&desired, old, now).map_err(report).ok()?;
    Some((desired, renewal))
}

fn plan_outputs(
    diags: &mut Diagnostics,
    prior: Option<&PkiModel>,
    arguments: &PkiArguments,
    now: Timestamp,
) -> Option<PkiOutputs> {
    if arguments.has_unknown() {
        return Some(PkiOutputs::unknown());
    }
    let old = prior.map_or(Some(Tree::default()), |prior| stored_tree(diags, prior))?;
    let (_, renewal) = plan_renewal(diags, arguments, &old, now)?;
    for (slot, expiry) in &renewal.expiring {
        diags.warn(
            format!("{slot} expires soon"),
            format!("It expires on {}, and comes from the configuration. Supply a renewed one.", rfc3339(*expiry)),
        );
    }
    if !renewal.reasons.is_empty() {
        diags.warn("Certificates will be issued again", renewal.reasons.join("\n"));
    }
    Some(match (prior, renewal.work.is_empty()) {
        (Some(prior), true) if renewal.tree == old => prior.outputs.clone(),
        (Some(prior), true) => outputs::of_tree(&renewal.tree, &prior.outputs.state_sensitive),
        // `state` would take fifty lines to show what the `etcd` block shows, so it waits for the next refresh.
        (Some(prior), false) if renewal.only_adds_members_to(&old) => {
            PkiOutputs { state: prior.outputs.state.clone(), ..PkiOutputs::unknown() }
        }
        (Some(prior), false) => {
            PkiOutputs { state: outputs::plan_state(&renewal, &prior.outputs.state_sensitive), ..PkiOutputs::unknown() }
        }
        (None, true) => outputs::of_tree(&renewal.tree, &Value::Null),
        // A new resource's `state` would fill the screen with unknown values.
        (None, false) => PkiOutputs::unknown(),
    })
}
