//! `flexkube_containers`: plain containers with their files.

mod config;
mod model;

use super::common::container_model::ConfigBlock;
use super::common::container_state::{self, ContainerOutputs};
use super::common::context::Context;
use super::common::ssh::HostBlock;
use super::model::{read_config, reread_config, without_go_zero_values};
use crate::compat::hosted_containers::{self, HostedContainer, HostedContainers};
use crate::compat::libflexkube;
use crate::env::Env;
use crate::import::Origin;
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, Diagnostics, List, Object, Refreshed, Resource, Value};
use crate::runtime::HostRuntimes;
use crate::support::random_id;
use async_trait::async_trait;
use config::read_containers;
use model::{ContainerBlock, ContainersModel, HostedContainerBlock};
use std::time::Duration;

/// How long a failed create may take to remove the containers that it made.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(600);
const ROLLBACK_TIMEOUT_AFTER_CTRL_C: Duration = Duration::from_secs(6);

pub struct Containers {
    pub context: Context,
}

#[async_trait]
impl Resource for Containers {
    type Model = ContainersModel;
    type Private = ();

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &ContainersModel) {
        read_config(diags, config, |config| {
            container_state::refuse_yaml_outputs(&config.containers());
            read_containers(config);
        });
    }

    fn upgrade_state(&self, _: &mut Diagnostics, stored: ContainersModel) -> ContainersModel {
        // The resource is in a state, so its create is no longer pending.
        self.context.env.pending_creates().forget(id_of(&stored));
        let is_from_go_provider = stored.host_keys.is_null();
        if is_from_go_provider { without_go_zero_values(stored, &model::schema()) } else { stored }
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        state: ContainersModel,
        _: (),
    ) -> Option<Refreshed<ContainersModel, ()>> {
        let (mut current, hosts) = (stored_containers(diags, &state)?, self.hosts(&state));
        for problem in hosted_containers::refresh(&hosts, &mut current).await {
            diags.warn("A container could not be checked", problem);
        }
        Some(Refreshed::Exists(with_outputs(state, &current, &hosts), ()))
    }

    fn plan_create(&self, _: &mut Diagnostics, config: ContainersModel) -> Option<ContainersModel> {
        Some(ContainersModel { host_configured_container: config.host_configured_container, ..Object::unknown() })
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: ContainersModel,
        config: ContainersModel,
        _: &(),
    ) -> Option<ContainersModel> {
        let current = stored_containers(diags, &prior)?;
        let desired = desired_containers(diags, &config, &prior, &current)?;
        let is_up_to_date = current.len() == desired.len()
            && desired
                .iter()
                .all(|(key, desired)| current.get(key).is_some_and(|hosted| hosted.is_settled_as(desired)));
        if is_up_to_date && config.host_configured_container == prior.host_configured_container {
            return Some(prior);
        }
        let mut containers = ContainerOutputs::unknown();
        if !config.has_unknown() {
            containers.state = container_state::plan_state(&desired, &prior.containers.state);
            container_state::mark_changed_secrets(&mut containers.state, &desired, &current);
        }
        Some(ContainersModel { id: prior.id, host_keys: Value::Unknown, containers, ..config })
    }

    /// A create that fails removes the containers that it made. If it is killed instead, the next create in this
    /// workspace finds their ID among the pending creates, and keeps them.
    async fn create(&self, diags: &mut Diagnostics, mut planned: ContainersModel) -> Option<(ContainersModel, ())> {
        let desired = reread_config(diags, &planned, read_containers)?;
        let (hosts, mut current) = (self.hosts(&ContainersModel::default()), HostedContainers::new());
        let owner_ids = self.context.stop.run_until_cancelled(hosted_containers::holders(&hosts, &desired)).await;
        let is_pending = |id: &String| self.context.env.pending_creates().left_by_earlier_run(id).is_some();
        let id = owner_ids.into_iter().flatten().find(is_pending).unwrap_or_else(random_id);
        self.context.env.pending_creates().write(&id, 0);
        if self.reconcile(diags, &hosts, &id, &mut current, &desired).await.is_none() {
            let timeout =
                if self.context.stop.is_cancelled() { ROLLBACK_TIMEOUT_AFTER_CTRL_C } else { ROLLBACK_TIMEOUT };
            tokio::time::timeout(
                timeout,
                hosted_containers::reconcile(&hosts, &id, &mut current, &HostedContainers::new()),
            )
            .await
            .ok();
            return None;
        }
        planned.id = id.into();
        planned.containers.config_yaml = libflexkube::print_config(&desired).into();
        Some((with_outputs(planned, &current, &hosts), ()))
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: ContainersModel,
        mut planned: ContainersModel,
        _: (),
    ) -> Option<(ContainersModel, ())> {
        let (mut current, hosts) = (stored_containers(diags, &prior)?, self.hosts(&prior));
        let desired = desired_containers(diags, &planned, &prior, &current)?;
        if self.reconcile(diags, &hosts, id_of(&prior), &mut current, &desired).await.is_none() {
            // The arguments stay as they were, so that the next plan shows the change again.
            return Some((with_outputs(prior, &current, &hosts), ()));
        }
        // A container is not recreated when its mounts or ports are only reordered or respelt. The plan shows them as
        // they are configured, so the result must too.
        for (key, hosted) in &mut current {
            if let Some(desired) = desired.get(key) {
                hosted.container = desired.container.clone();
            }
        }
        planned.containers.config_yaml = libflexkube::print_config(&desired).into();
        Some((with_outputs(planned, &current, &hosts), ()))
    }

    async fn destroy(&self, diags: &mut Diagnostics, prior: ContainersModel, _: ()) -> Option<()> {
        let mut current = stored_containers(diags, &prior)?;
        self.reconcile(diags, &self.hosts(&prior), id_of(&prior), &mut current, &HostedContainers::new()).await
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(ContainersModel, ())> {
        let (hosts, mut imported) = (self.hosts(&ContainersModel::default()), HostedContainers::new());
        for part in id.split(',') {
            let (key, origin) = part.split_once('=').map_or((None, part), |(key, origin)| (Some(key.trim()), origin));
            let inspect = async {
                let Origin { route, container } = Origin::parse(origin)?;
                let Some(container) = container else {
                    anyhow::bail!("{part:?} names no container. Write [name=][user@]host[:port]/container");
                };
                hosted_containers::import(&hosts, route, &container).await
            };
            let hosted = diags.check("The container cannot be imported", self.context.unless_stopped(inspect).await)?;
            imported.insert(key.unwrap_or(&hosted.container.name).to_owned(), hosted);
        }
        let mut state = ContainersModel {
            id: random_id().into(),
            host_configured_container: imported.iter().map(|(key, hosted)| imported_block(key, hosted)).collect(),
            ..ContainersModel::default()
        };
        state.containers.config_yaml = libflexkube::print_config(&imported).into();
        Some((with_outputs(without_go_zero_values(state, &model::schema()), &imported, &hosts), ()))
    }
}

impl Containers {
    fn hosts(&self, state: &ContainersModel) -> HostRuntimes {
        self.context.env.runtimes(state.host_keys.entries().map(|(host, key)| (host.clone(), key.clone())).collect())
    }

    /// Changes the hosts to match `desired`. Afterwards `current` describes them, even if this fails.
    async fn reconcile(
        &self,
        diags: &mut Diagnostics,
        hosts: &HostRuntimes,
        id: &str,
        current: &mut HostedContainers,
        desired: &HostedContainers,
    ) -> Option<()> {
        let outcome = self.context.unless_stopped(hosted_containers::reconcile(hosts, id, current, desired)).await;
        for warning in diags.check("The containers cannot be changed", outcome)? {
            diags.warn("A container was left on its host", warning);
        }
        Some(())
    }
}

fn id_of(state: &ContainersModel) -> &str {
    state.id.as_str().unwrap_or_default()
}

fn stored_containers(diags: &mut Diagnostics, state: &ContainersModel) -> Option<HostedContainers> {
    let report =
        |cause| diags.error("The containers' state cannot be read", format!("state_yaml is damaged: {cause}."));
    state.containers.stored_containers().map_err(report).ok()
}

/// Terraform leaves secrets out of the configuration that it generates for an import. So a container whose `env` is
/// null, and was null before, keeps the variables that it has.
fn desired_containers(
    diags: &mut Diagnostics,
    config: &ContainersModel,
    prior: &ContainersModel,
    current: &HostedContainers,
) -> Option<HostedContainers> {
    let lacks_env = |model: &ContainersModel, key: &str| {
        model.host_configured_container.items().filter(|block| block.name.as_str() == Some(key)).any(|block| {
            let config = block.container.first().and_then(|container| container.config.first());
            config.is_none_or(|config| config.env.is_null())
        })
    };
    let mut desired = reread_config(diags, config, read_containers)?;
    for (key, hosted) in desired.iter_mut().filter(|(key, _)| lacks_env(config, key) && lacks_env(prior, key)) {
        hosted.container.env = current.get(key).map(|old| old.container.env.clone()).unwrap_or_default();
    }
    Some(desired)
}

/// Sets the outputs that describe the hosts.
fn with_outputs(mut state: ContainersModel, current: &HostedContainers, hosts: &HostRuntimes) -> ContainersModel {
    let is_in_use = |host: &String| current.values().any(|hosted| hosted.route.may_need_key(host));
    state.host_keys = hosts.hosts.keys().into_iter().filter(|(host, _)| is_in_use(host)).collect();
    state.containers.set_containers(current);
    state
}

/// The block for an imported container. It leaves out `env`, which may hold secrets.
fn imported_block(key: &str, hosted: &HostedContainer) -> HostedContainerBlock {
    let config = ConfigBlock { env: Value::Null, ..ConfigBlock::new(&hosted.container, str::to_owned) };
    HostedContainerBlock {
        name: key.into(),
        config_files: Value::Null,
        container: List::single(ContainerBlock { config: List::single(config), runtime: List::empty() }),
        host: HostBlock::imported(&hosted.route),
    }
}
