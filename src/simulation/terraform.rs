//! One Terraform command: it refreshes, plans and applies, and saves the state as each resource ends. The resources' part
//! follows `src/resources`, without the conversion from and to Terraform's values.

use super::checker::{self, Intent, Operation};
use super::commands::Chore;
use super::config::{Config, Placement};
use super::fakes::FakeEnv;
use super::process::Process;
use super::shared::Simulation;
use super::state::{Instance, State};
use super::world::host_at;
use crate::cluster::Actor;
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{ConfigError, Member, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::{Forecast, Step, teardown};
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::revoke;
use crate::cluster::reconciler::{Reconciler, create, destroy};
use crate::support::{UserError, all_ok, lock, random_id};
use anyhow::{Result, bail};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub const TIME_LIMIT: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Apply,
    /// It fails unless the plan is empty.
    ExpectNoChanges,
    Destroy,
    /// An apply that first destroys a `flexkube_etcd_certificate` with this serial number.
    RevokeAndApply(u8),
    /// This one is no Terraform command, and changes no state.
    Operate(Chore),
    ReplaceCluster,
    ReplaceMember {
        address: u8,
        create_before_destroy: bool,
    },
}

pub struct Terraform<'a> {
    pub simulation: &'a Simulation,
    pub process: &'a Arc<Process>,
    pub config: &'a Config,
    pub action: Action,
    pub state: &'a RefCell<State>,
    pub has_newest_state: bool,
    /// Nothing disturbs this command, so each resource must take the steps that its plan forecast.
    pub checks_forecast: bool,
}

fn refuse_if_invalid(errors: Vec<ConfigError>) -> Result<()> {
    match errors.into_iter().find(|error| error.fatal) {
        Some(error) => bail!(UserError::new("Invalid configuration", error.message)),
        None => Ok(()),
    }
}

impl Terraform<'_> {
    pub async fn run(&self) -> Result<()> {
        if let Action::Operate(chore) = self.action {
            return self.operate(chore).await;
        }
        self.refresh().await?;
        let leaving =
            self.state.borrow().members.clone().into_iter().filter(|(address, _)| self.destroys_first(*address));
        all_ok(leaving.map(async |(address, instance)| {
            self.destroy_member(&instance).await?;
            self.save(|state| drop(state.members.remove(&address)));
            anyhow::Ok(())
        }))
        .await?;
        if self.action == Action::Destroy {
            self.destroy_deposed().await?;
        }
        let old = self.state.borrow().cluster.clone();
        if let (Action::RevokeAndApply(serial), Some(cluster)) = (self.action, &old) {
            self.revoke(serial, &cluster.spec.for_other_resources()).await?;
        }
        match (old, self.action) {
            (None, Action::Destroy) => return Ok(()),
            (Some(old), Action::Destroy) => return self.destroy_cluster(&old).await,
            (Some(old), Action::ReplaceCluster) => {
                self.destroy_cluster(&old).await?;
                self.create_cluster().await?;
            }
            (Some(old), _) => self.update_cluster(old).await?,
            (None, _) => self.create_cluster().await?,
        }
        all_ok(self.config.member_resources.iter().map(|placement| self.apply_member(*placement))).await?;
        self.destroy_deposed().await
    }

    fn destroys_first(&self, address: u8) -> bool {
        self.action == Action::Destroy
            || self.action == Action::ReplaceMember { address, create_before_destroy: false }
            || self.config.member_resources.iter().all(|member| member.name != address)
    }

    fn save(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.borrow_mut();
        change(&mut state);
        let shared = &mut *self.simulation.lock();
        state.saved = shared.world.now;
        shared.checker.check_saved_state(&state);
    }

    fn now(&self) -> i64 {
        super::world::EPOCH + self.simulation.lock().world.now.as_secs() as i64
    }

    pub fn begin(&self, operation: Operation, actor: &Actor) -> FakeEnv {
        let is_restore = |restore: &super::checker::Restore| match operation {
            Operation::Create => true,
            Operation::Update => actor.earlier[0].restore_id != Some(restore.id().to_string()),
            _ => false,
        };
        let wanted = actor.wanted.iter().filter(|_| operation != Operation::Destroy);
        let intent = Intent {
            operation,
            purge_data: actor.spec.purge_data,
            data_dirs: wanted
                .filter_map(|member| Some((host_at(&member.peer.address)?, member.data_dir.clone())))
                .collect(),
            unchanged_members: self.unchanged_members(),
            restore: self.config.restore.filter(is_restore),
            has_newest_state: self.has_newest_state,
            spec_in_state: (self.state.borrow().cluster.as_ref()).and_then(|cluster| {
                (cluster.spec.has_keys_on_hosts() && self.has_newest_state).then(|| cluster.spec.clone())
            }),
        };
        let shared = &mut *self.simulation.lock();
        let run = shared.checker.begin_run(intent, self.process, &shared.world);
        FakeEnv { simulation: self.simulation.clone(), process: self.process.clone(), run }
    }

    fn unchanged_members(&self) -> BTreeMap<String, String> {
        let state = self.state.borrow();
        let own = state.cluster.iter().flat_map(|cluster| cluster.spec.members.values());
        let kept = state.members.iter().filter(|(address, _)| !self.destroys_first(**address));
        let is_configured = |member: &&Member| {
            let own = self.config.members.iter().map(|placement| placement.member_config('m'));
            own.chain(self.config.member_resources.iter().map(|placement| placement.member_config('r'))).any(|config| {
                (&config.name, &config.peer_address) == (&member.name, &member.peer.address)
                    && config.data_dir.is_some() == member.data_dir.ends_with("-other")
                    && self.config.has_wal_dir == member.wal_dir.is_some()
            })
        };
        own.chain(kept.filter_map(|(_, instance)| instance.private.member.as_ref()))
            .filter(is_configured)
            .map(|member| (member.peer.url(), member.data_dir.clone()))
            .collect()
    }

    async fn refresh(&self) -> Result<()> {
        let State { cluster, members, .. } = self.state.borrow().clone();
        if let Some(Instance { spec, mut private }) = cluster {
            self.simulation.lock().pending_creates.remove(&spec.incarnation);
            let refreshed = self.refresh_resource(private.cluster_actor(&spec, &spec), &mut private).await?;
            self.state.borrow_mut().cluster = refreshed.map(|spec| Instance { spec, private });
        }
        all_ok(members.into_iter().map(async |(address, mut instance)| {
            self.refresh_resource(instance.member_actor(), &mut instance.private).await?;
            self.state.borrow_mut().members.insert(address, instance);
            anyhow::Ok(())
        }))
        .await?;
        Ok(())
    }

    /// None if the cluster has been destroyed.
    async fn refresh_resource(&self, actor: Actor, private: &mut PrivateState) -> Result<Option<Spec>> {
        let observer = Observer::new(Arc::new(self.begin(Operation::Refresh, &actor)), actor);
        let inventory = observer.take_compared_inventory(Compare::IfCheap).await?;
        let refreshed = private.note_refresh(&inventory, &observer.actor, self.now());
        Ok((!teardown::is_gone(&inventory)).then_some(refreshed.spec))
    }

    /// Runs one operation of one resource, unless this command is only to show that there is none.
    async fn reconcile(
        &self,
        (operation, actor): (Operation, Actor),
        private: &mut PrivateState,
        forecast: Option<Forecast>,
        work: impl AsyncFnOnce(&mut Reconciler) -> Result<()>,
    ) -> Result<(Reconciler, Result<()>)> {
        if self.action == Action::ExpectNoChanges {
            let steps = forecast.map(|forecast| format!("{forecast} {:?} {:?}", forecast.refusal, forecast.notes));
            bail!(UserError::new("The plan is not empty", steps.unwrap_or_default()));
        } else if self.process.stop.is_cancelled() {
            bail!(UserError::new("Interrupted", "Terraform starts no further resource."));
        }
        let env = self.begin(operation, &actor);
        let mut reconciler = Reconciler::new(Arc::new(env.clone()), actor, &self.process.stop);
        reconciler.observer.suspect(private.unreachable_hosts());
        let earlier_steps = lock(&self.process.progress).steps.len();
        let outcome = work(&mut reconciler).await;
        private.note_apply(&reconciler, outcome.is_ok());

        let shared = &mut *self.simulation.lock();
        shared.collect_steps(self.process);
        let warnings: BTreeSet<_> = reconciler.take_warnings().iter().map(|warning| warning.summary).collect();
        warnings.iter().for_each(|summary| shared.say(format_args!("  warning: {summary}")));
        shared.checker.end_run(env.run, outcome.as_ref().err(), &mut shared.world);
        if outcome.is_ok() && matches!(operation, Operation::Create | Operation::Update) {
            shared.checker.check_ca_key_is_stored(env.run, &reconciler.observer.actor.spec, &shared.world);
        }
        if let Some(forecast) = forecast.filter(|_| self.checks_forecast && outcome.is_ok()) {
            let without_reason = |line: &String| line.split(": ").next().unwrap_or_default().to_owned();
            let taken = lock(&self.process.progress).steps[earlier_steps..].iter().map(without_reason).collect();
            let expected = forecast.steps.iter().map(|(step, _)| step.to_string()).collect();
            // Nobody can know whether a snapshot has auth on, or who wins the election after its restore.
            let has_election = forecast.steps.iter().any(|(step, _)| *step == Step::SwitchToRestoredData);
            let comparable = |mut steps: Vec<String>| {
                if has_election {
                    steps.retain(|step| !step.starts_with("move leadership") && !step.starts_with("turn auth"));
                    steps.sort();
                }
                steps
            };
            if forecast.refusal.is_some() || comparable(taken) != comparable(expected) {
                shared.checker.fail(format!("the steps differ from the forecast:\n{forecast}\n{:?}", forecast.refusal));
            }
        }
        Ok((reconciler, outcome))
    }

    fn resolve(&self, old: Option<&Spec>, private: &PrivateState) -> Result<Spec> {
        let (mut errors, hints) =
            (vec![], Hints { cas_on_hosts: private.hints.cas_on_hosts.clone(), ..Hints::default() });
        let spec = Spec::resolve(&self.config.cluster_config(), old, &hints, self.now(), &mut errors);
        refuse_if_invalid(errors).map(|()| spec)
    }

    async fn create_cluster(&self) -> Result<()> {
        self.process.run_alone().await;
        let (spec, restore) = (self.resolve(None, &PrivateState::default())?, self.config.cluster_config().restore);
        let (actor, mut private) = (Actor::for_cluster(&spec, None, None), PrivateState::default());
        // The forecast of a create takes the hosts to be empty.
        let is_first = self.simulation.lock().world.hosts.values().all(|host| host.images.is_empty());
        let forecast = is_first.then(|| Forecast::of_create(&actor, restore.as_ref(), self.now()));
        let work = async |run: &mut Reconciler| create::create(run, restore.as_ref(), TIME_LIMIT).await;
        self.reconcile((Operation::Create, actor), &mut private, forecast, work).await?.1?;
        self.save(|state| {
            state.cluster = Some(Instance { spec: spec.for_state(), private });
            state.note_cluster_applied(self.config);
        });
        Ok(())
    }

    async fn update_cluster(&self, Instance { spec: old, mut private }: Instance) -> Result<()> {
        let spec = self.resolve(Some(&old), &private)?;
        let restore =
            self.config.cluster_config().restore.filter(|restore| old.restore_id.as_ref() != Some(&restore.id));
        let actor = private.cluster_actor(&spec, &old);
        let forecast = match &restore {
            Some(restore) => private.forecast_of_restore(&actor, restore),
            None => private.forecast(&actor),
        };
        if !private.unfinished && forecast.as_ref().is_none_or(Forecast::is_idle) && spec.for_state() == old {
            return Ok(());
        }
        // A refresh asks whether auth is on only if the state manages it, and the forecast leaves other resources out.
        let has_all_facts = (old.auth_enabled.is_some() || spec.auth_enabled.is_none())
            && private.record.iter().flat_map(|record| &record.entries).all(|entry| actor.owns(entry));
        // Once a restore has removed the containers, nothing shows a CA that only an unsaved state had.
        let in_use = private.observation.iter().flat_map(|observation| observation.peer_certificates_in_use());
        let knows_every_ca = in_use.flat_map(|peer| &peer.signers).all(|ca| actor.cas().contains_key(&ca.fingerprint));
        // Nor can a plan know the CA that a restore makes in place of one whose key is lost.
        let keeps_ca = !checker::keys::is_ca_key_lost(&self.simulation.lock().world, &old);
        let has_all_facts = has_all_facts && (knows_every_ca && keeps_ca || restore.is_none());
        let mut staged =
            private.record.iter().flat_map(|record| &record.restoring).flat_map(|restoring| &restoring.entries);
        let has_all_facts = has_all_facts && staged.all(|entry| actor.wanted_member(&entry.key).is_some());
        let forecast = forecast.filter(|_| has_all_facts || self.action == Action::ExpectNoChanges);
        let work = async |run: &mut Reconciler| run.update(restore.as_ref(), TIME_LIMIT).await;
        let (reconciler, outcome) = self.reconcile((Operation::Update, actor), &mut private, forecast, work).await?;
        let spec = reconciler.observer.actor.spec.for_state();
        if outcome.is_err() {
            private.note_failed_update(&reconciler, &spec, &old);
        }
        self.save(|state| {
            state.cluster = Some(Instance { spec: if outcome.is_ok() { spec } else { old }, private });
            if outcome.is_ok() {
                state.note_cluster_applied(self.config);
            }
        });
        outcome
    }

    async fn destroy_cluster(&self, Instance { spec, private }: &Instance) -> Result<()> {
        let work = async |run: &mut Reconciler| destroy::destroy(run, TIME_LIMIT).await;
        self.reconcile((Operation::Destroy, private.cluster_actor(spec, spec)), &mut private.clone(), None, work)
            .await?
            .1?;
        self.save(|state| state.cluster = None);
        Ok(())
    }

    async fn apply_member(&self, placement: Placement) -> Result<()> {
        let State { cluster: Some(Instance { spec, .. }), mut members, .. } = self.state.borrow().clone() else {
            bail!("the cluster is in no state")
        };
        let (spec, mut old) = (spec.for_other_resources(), members.remove(&placement.name));
        let deposed = old
            .take_if(|_| self.action == Action::ReplaceMember { address: placement.name, create_before_destroy: true });
        let new_resource = || PrivateState { resource_id: Some(random_id()), ..PrivateState::default() };
        let (mut private, mut errors) = (old.as_ref().map_or_else(new_resource, |old| old.private.clone()), vec![]);
        let member = spec.member(
            &self.config.member_config(placement, 'r'),
            private.member.as_ref(),
            false,
            self.now(),
            &mut errors,
        );
        refuse_if_invalid(errors)?;
        let actor = private.member_actor(&spec, Some(&member)).expect("the resource wants a member");
        let actor = actor.with_earlier_access(old.as_ref().map(|old| old.spec.clone()));
        let is_idle = !private.unfinished && private.forecast(&actor).is_none_or(|forecast| forecast.is_idle());
        // The cluster's own certificates change without an apply if their keys are on the hosts.
        let keeps_cluster = |old: &Instance| match spec.has_keys_on_hosts() {
            true => old.spec.is_reached_like(&spec) && old.spec.purge_data == spec.purge_data,
            false => old.spec == spec,
        };
        if is_idle && private.member.as_ref() == Some(&member) && old.as_ref().is_some_and(keeps_cluster) {
            return Ok(());
        }
        // The resource's plan was made before the cluster and the other member resources changed.
        let work = async |run: &mut Reconciler| run.update(None, TIME_LIMIT).await;
        let (reconciler, outcome) = self.reconcile((Operation::OnMember, actor), &mut private, None, work).await?;
        let member = spec.member_for_state(&reconciler.observer.actor.wanted[0]);
        self.save(|state| match (&outcome, old) {
            (Ok(()), _) => {
                state.members.insert(
                    placement.name,
                    Instance { spec, private: PrivateState { member: Some(member), ..private } },
                );
                state.deposed.extend(deposed);
                state.note_member_applied(placement);
            }
            (Err(_), Some(old)) => drop(state.members.insert(placement.name, Instance { private, ..old })),
            (Err(_), None) => {}
        });
        outcome
    }

    async fn destroy_member(&self, Instance { spec, private }: &Instance) -> Result<()> {
        let actor = private.member_actor(spec, None).expect("the resource has a member");
        let work = async |run: &mut Reconciler| destroy::leave(run, TIME_LIMIT).await;
        self.reconcile((Operation::OnMember, actor), &mut private.clone(), None, work).await?.1
    }

    async fn revoke(&self, serial: u8, spec: &Spec) -> Result<()> {
        let certificates = [(hex::encode([serial]), i64::MAX / 2)].into();
        self.maintain(spec, async |run| revoke::revoke(run, &certificates, TIME_LIMIT).await).await?;
        self.simulation.lock().checker.revoked.insert(hex::encode([serial]));
        Ok(())
    }

    async fn destroy_deposed(&self) -> Result<()> {
        let deposed = self.state.borrow().deposed.clone();
        for instance in deposed.iter().rev() {
            self.destroy_member(instance).await?;
            self.save(|state| drop(state.deposed.pop()));
        }
        Ok(())
    }
}
