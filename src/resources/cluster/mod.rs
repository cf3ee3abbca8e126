//! `flexkube_etcd_cluster`.

mod applied_outputs;
mod certificates;
mod clients;
mod config;
mod model;
mod outputs;
mod plan;
mod planned_outputs;
mod ports;
mod protection;
mod restore_block;
mod stored;
mod warnings;

use super::common::container_state::refuse_yaml_outputs;
use super::common::context::Context;
use super::common::reporting::{report_apply, report_refresh};
use super::model::read_config;
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::config::input::ClusterConfig;
use crate::cluster::config::placement::Hints;
use crate::cluster::observer::Observer;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::teardown;
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::create::create;
use crate::cluster::reconciler::destroy::destroy;
use crate::cluster::reconciler::ports::first_ports;
use crate::env::Env;
use crate::import;
use crate::plugin::schema::Block;
use crate::plugin::{Diagnostics, Refreshed, Resource};
use crate::support::{now, random_id};
use applied_outputs::applied_state;
use async_trait::async_trait;
use config::{Timeouts, pending_restore, resolve};
use model::{ClusterArguments, ClusterModel, ClusterOutputs};
use ports::{pick_free_ports, picks_its_ports};
use protection::refuse_if_protected;
use stored::stored_spec;

pub struct Cluster {
    pub context: Context,
}

#[async_trait]
impl Resource for Cluster {
    type Model = ClusterModel;
    type Private = PrivateState;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &ClusterModel) {
        read_config(diags, config, |config| {
            refuse_yaml_outputs(&config.outputs().containers());
            config::validate(&config.arguments());
        });
    }

    fn upgrade_state(&self, diags: &mut Diagnostics, stored: ClusterModel) -> ClusterModel {
        let Some(access) = stored.outputs.access.as_str() else { return stored::upgrade_go_state(diags, stored) };
        // The cluster is in a state, so its create is no longer pending.
        if let Ok(spec) = Spec::from_access(access) {
            self.context.env.pending_creates().forget(&spec.incarnation);
        }
        stored
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        mut state: ClusterModel,
        mut private_state: PrivateState,
    ) -> Option<Refreshed<ClusterModel, PrivateState>> {
        let spec = stored_spec(diags, &state)?;
        if spec.members.is_empty() {
            let private_state =
                PrivateState { now: Some(now()), hints: private_state.hints, ..PrivateState::default() };
            return Some(Refreshed::Exists(state, private_state));
        }
        if self.context.must_skip_refresh(diags, &format!("the cluster {}", spec.name), spec.members.values()) {
            let private_state = PrivateState { now: Some(now()), refresh_id: random_id(), ..private_state };
            return Some(Refreshed::Exists(state, private_state));
        }
        let observer = Observer::new(self.context.env.clone(), private_state.cluster_actor(&spec, &spec));
        let inventory = self.context.unless_stopped(observer.take_compared_inventory(Compare::IfCheap)).await;
        let inventory = diags.check("The cluster cannot be read", inventory)?;
        if teardown::is_gone(&inventory) {
            diags.warn(
                format!("The cluster {} was destroyed", spec.name),
                "The record on its hosts says so, and none of its containers is left. It is removed from the state.",
            );
            return Some(Refreshed::Gone);
        }
        let mut spec = report_refresh(diags, &observer.actor, &inventory, &mut private_state).spec;
        private_state.users = clients::read_users(&observer, &inventory.observation).await;
        spec.remember_hosts(observer.network.host_keys());
        let prior = state.outputs.clone();
        state.outputs.set_from_spec(&spec, Some(&inventory));
        state.outputs.set_from_inventory(&spec, Some(&inventory), &prior);
        Some(Refreshed::Exists(state, private_state))
    }

    fn plan_create(&self, diags: &mut Diagnostics, config: ClusterModel) -> Option<ClusterModel> {
        plan::plan_create(&self.context, diags, config.arguments)
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: ClusterModel,
        config: ClusterModel,
        private_state: &PrivateState,
    ) -> Option<ClusterModel> {
        plan::plan_update(&self.context, diags, prior, config.arguments, private_state)
    }

    fn plan_destroy(&self, diags: &mut Diagnostics, prior: &ClusterModel) -> Option<()> {
        plan::plan_destroy(diags, prior)
    }

    async fn create(&self, diags: &mut Diagnostics, planned: ClusterModel) -> Option<(ClusterModel, PrivateState)> {
        let (config, mut spec) = resolve(diags, &planned.arguments, None, &Hints::default(), now())?;
        let pick_ports = first_ports(self.context.env.clone(), &spec, !picks_its_ports(&config));
        let hints = diags.check("The cluster cannot be created", self.context.unless_stopped(pick_ports).await)?;
        if hints != Hints::default() {
            (_, spec) = resolve(diags, &planned.arguments, None, &hints, now())?;
        }
        // The plan has already shown the warnings of `resolve`.
        diags.warnings.clear();
        self.bootstrap(diags, planned, &config, spec).await
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        mut prior: ClusterModel,
        planned: ClusterModel,
        mut private_state: PrivateState,
    ) -> Option<(ClusterModel, PrivateState)> {
        let (old, arguments) = (stored_spec(diags, &prior)?, &planned.arguments);
        // If the plan knew `access`, no certificate may be renewed. So the apply uses the plan's time.
        let time = if planned.outputs.access.is_unknown() { now() } else { private_state.now.unwrap_or(0) };
        let (config, spec) = resolve(diags, arguments, Some(&old), &private_state.hints, time)?;
        let resolve_again = |hints: &Hints| Some(resolve(diags, arguments, Some(&old), hints, time)?.1);
        let spec = pick_free_ports(&self.context, &config, &old, spec, &private_state.hints, resolve_again).await?;
        // The plan has already shown the warnings of `resolve`.
        diags.warnings.clear();

        if spec.members.is_empty() {
            let old = Spec { purge_data: spec.purge_data, ..old };
            let reconciler = self.tear_down(diags, arguments, &old, &private_state).await?;
            let hints = if old.members.is_empty() { private_state.hints } else { Hints::to_resume(&old) };
            let state = applied_state(planned, &prior.outputs, &spec, reconciler.last.as_ref());
            return Some((state, PrivateState { now: Some(now()), hints, ..PrivateState::default() }));
        }
        if old.members.is_empty() {
            return self.bootstrap(diags, planned, &config, Spec { incarnation: random_id(), ..spec }).await;
        }

        let actor = private_state.cluster_actor(&spec, &old);
        let mut reconciler = Reconciler::new(self.context.env.clone(), actor, &self.context.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = reconciler.update(pending_restore(&config, &old), Timeouts::of(arguments).update).await;
        let keeps_spec = spec.for_state() == old;
        let spec = applied_spec(&reconciler);
        if report_apply(diags, &reconciler, outcome, &mut private_state) {
            return Some((applied_state(planned, &prior.outputs, &spec, reconciler.last.as_ref()), private_state));
        }

        // A change to the protection takes effect even though the apply failed. A restore needs it lifted first, and
        // may be the only way to make the cluster serve again.
        let lifts_protection =
            prior.arguments.deletion_protection.is_true() && !arguments.deletion_protection.is_true();
        prior.arguments.deletion_protection = arguments.deletion_protection;
        if lifts_protection && keeps_spec && arguments.equals_stored(&prior.arguments) {
            diags.warnings.append(&mut diags.errors);
            return Some((applied_state(planned, &prior.outputs, &spec, reconciler.last.as_ref()), private_state));
        }
        // The other arguments stay as they were, so the next plan shows the change again, and a revert is a change too.
        private_state.note_failed_update(&reconciler, &spec, &old);
        let mut state = prior.clone();
        state.outputs.set_from_inventory(&old, reconciler.last.as_ref(), &prior.outputs);
        Some((state, private_state))
    }

    async fn destroy(&self, diags: &mut Diagnostics, prior: ClusterModel, private_state: PrivateState) -> Option<()> {
        refuse_if_protected(diags, &[&prior.arguments], "destroy or replace it")?;
        let spec = stored_spec(diags, &prior)?;
        self.tear_down(diags, &prior.arguments, &spec, &private_state).await.map(drop)
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(ClusterModel, PrivateState)> {
        let imported = self.context.unless_stopped(import::import(&self.context.env, id)).await;
        let spec = diags.check("The cluster cannot be imported", imported)?.spec;
        warnings::warn_of_plain_text(diags, &spec);
        Some((stored::imported_state(&spec), PrivateState::default()))
    }
}

/// With the keys that the run has read or made, and those of the hosts that it has reached.
fn applied_spec(reconciler: &Reconciler) -> Spec {
    let mut spec = reconciler.observer.actor.spec.clone();
    spec.remember_hosts(reconciler.observer.network.host_keys());
    spec
}

impl Cluster {
    /// Starts a new cluster, or one that was emptied.
    async fn bootstrap(
        &self,
        diags: &mut Diagnostics,
        planned: ClusterModel,
        config: &ClusterConfig,
        spec: Spec,
    ) -> Option<(ClusterModel, PrivateState)> {
        let actor = Actor::for_cluster(&spec, None, None);
        let mut reconciler = Reconciler::new(self.context.env.clone(), actor, &self.context.stop);
        let outcome = create(&mut reconciler, config.restore.as_ref(), Timeouts::of(&planned.arguments).create).await;
        let mut private_state = PrivateState::default();
        if !report_apply(diags, &reconciler, outcome, &mut private_state) {
            return None;
        }
        let spec = applied_spec(&reconciler);
        Some((applied_state(planned, &ClusterOutputs::default(), &spec, reconciler.last.as_ref()), private_state))
    }

    /// Removes every member, for a destroy or for an update that empties the cluster.
    async fn tear_down(
        &self,
        diags: &mut Diagnostics,
        arguments: &ClusterArguments,
        spec: &Spec,
        private_state: &PrivateState,
    ) -> Option<Reconciler> {
        let actor = private_state.cluster_actor(spec, spec);
        let mut reconciler = Reconciler::new(self.context.env.clone(), actor, &self.context.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = destroy(&mut reconciler, Timeouts::of(arguments).delete).await;
        reconciler.take_warnings().into_iter().for_each(|warning| diags.warn(warning.summary, warning.detail));
        diags.check("The cluster cannot be destroyed", outcome).map(|()| reconciler)
    }
}
