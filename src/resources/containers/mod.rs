//! `flexkube_containers`: plain containers with their files.

mod config;
mod layout;

pub use config::{distinct_mounts, image, mount};

use super::config_reader::{Reader, Tell};
use super::value::{self, Edit, UNKNOWN, carried_over, list, map, object, without_go_blanks};
use super::{Flexkube, container_state, schema, ssh};
use crate::compat::fleet::{self, Fleet, HostedContainer};
use crate::compat::libflexkube;
use crate::env::{Env, Network};
use crate::import::Origin;
use crate::plugin::Upgrade;
use crate::runtime::docker::DockerHosts;
use crate::support::random_id;
use async_trait::async_trait;
use config::read_fleet;
use layout::{BLOCK, BLOCKS};
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

/// Terraform leaves secrets out of a configuration that it generates, so an `env` that was never set stays as imported.
fn wanted_after(diags: &mut Diagnostics, config: &ValueAny, prior: &ValueAny, fleet: &Fleet) -> Option<Fleet> {
    let mut wanted = Reader::quietly(diags, config, |config| read_fleet(&config))?;
    let lacks_env = |arguments: &ValueAny, key: &str| {
        arguments.field(BLOCKS).elements().iter().any(|block| {
            block.field("name").as_text() == Some(key)
                && *block.field("container").only().field("config").only().field("env") == ValueAny::Null
        })
    };
    for (key, placed) in wanted.iter_mut().filter(|(key, _)| lacks_env(config, key) && lacks_env(prior, key)) {
        placed.container.env = fleet.get(key).map(|old| old.container.env.clone()).unwrap_or_default();
    }
    Some(wanted)
}

fn id_of(state: &ValueAny) -> &str {
    state.field("id").as_text().unwrap_or_default()
}

fn stored_fleet(diags: &mut Diagnostics, state: &ValueAny) -> Option<Fleet> {
    let fleet = libflexkube::read_state(state.field("state_yaml").as_text().unwrap_or("{}"));
    fleet
        .map_err(|cause| {
            diags.error_out("The containers' state cannot be read", format!("state_yaml is damaged: {cause}."))
        })
        .ok()
}

fn outputs(fleet: &Fleet, hosts: &DockerHosts, order: &ValueAny) -> ValueAny {
    let in_use = |name: &String| fleet.values().any(|placed| placed.route.may_need_key(name));
    container_state::outputs(fleet, order)
        .with(object! { host_keys: map(hosts.host_keys().into_iter().filter(|(name, _)| in_use(name))) })
}

pub struct Containers(pub Flexkube);

impl Containers {
    fn hosts(&self, state: &ValueAny) -> DockerHosts {
        let keys = Reader::run(&mut Diagnostics::default(), state, |state| state.get("host_keys").text_map());
        self.0.env.docker_hosts(keys.unwrap_or_default())
    }

    async fn reconcile(
        &self,
        diags: &mut Diagnostics,
        (hosts, id): (&DockerHosts, &str),
        fleet: &mut Fleet,
        wanted: &Fleet,
    ) -> Option<()> {
        let notes = diags.check(
            "The containers cannot be changed",
            self.0.unless_stopped(fleet::reconcile(hosts, id, fleet, wanted)).await,
        )?;
        notes.into_iter().for_each(|note| diags.warn("A container was left on its host", note));
        Some(())
    }
}

#[async_trait]
impl Resource for Containers {
    type State<'a> = ValueAny;
    type PrivateState<'a> = ();
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| {
            schema::refuse_outputs(&config);
            read_fleet(&config);
        })
    }

    async fn read<'a>(&self, diags: &mut Diagnostics, state: ValueAny, _: (), _: ()) -> Option<(ValueAny, ())> {
        let (mut fleet, hosts) = (stored_fleet(diags, &state)?, self.hosts(&state));
        for note in fleet::refresh(&hosts, &mut fleet).await {
            diags.warn("A container could not be checked", note);
        }
        let seen = outputs(&fleet, &hosts, state.field("state"));
        Some((state.with(seen), ()))
    }

    async fn plan_create<'a>(
        &self,
        _: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, ())> {
        Some((config.with(value::outputs(&BLOCK, |_| UNKNOWN)), ()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, (), Vec<AttributePath>)> {
        let fleet = stored_fleet(diags, &prior)?;
        let wanted = wanted_after(diags, &config, &prior, &fleet)?;
        let settled = fleet.len() == wanted.len()
            && wanted.iter().all(|(key, wanted)| fleet.get(key).is_some_and(|placed| placed.is_settled_as(wanted)));
        if settled && carried_over(&config, &prior, &BLOCK) == prior {
            return Some((prior, (), vec![]));
        }
        let mut state =
            if config.has_unknown() { UNKNOWN } else { container_state::planned(&wanted, prior.field("state"), true) };
        container_state::show_changed_secrets(&mut state, &wanted, &fleet);
        Some((
            config.with(value::outputs(&BLOCK, |_| UNKNOWN)).with(object! { id: prior.field("id"), state: state }),
            (),
            vec![],
        ))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, _: (), _: ()) -> Option<()> {
        Some(())
    }

    /// A failed create takes back what it made. The next one in this workspace takes up what a killed one made.
    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        let (wanted, hosts, mut fleet) =
            (Reader::quietly(diags, &config, |config| read_fleet(&config))?, self.hosts(&ValueAny::Null), Fleet::new());
        let holders = self.0.stop.run_until_cancelled(fleet::holders(&hosts, &wanted)).await;
        let id = holders
            .into_iter()
            .flatten()
            .find(|id| self.0.env.pending_creates().left_by_earlier_run(id).is_some())
            .unwrap_or_else(random_id);
        self.0.env.pending_creates().write(&id, 0);
        if self.reconcile(diags, (&hosts, &id), &mut fleet, &wanted).await.is_none() {
            let time_limit = std::time::Duration::from_secs(if self.0.stop.is_cancelled() { 6 } else { 600 });
            tokio::time::timeout(time_limit, fleet::reconcile(&hosts, &id, &mut fleet, &Fleet::new())).await.ok();
            return None;
        }
        Some((
            planned
                .with(outputs(&fleet, &hosts, &ValueAny::Null))
                .with(object! { id: id, config_yaml: libflexkube::print_config(&wanted) }),
            (),
        ))
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        let (mut fleet, hosts) = (stored_fleet(diags, &prior)?, self.hosts(&prior));
        let wanted = wanted_after(diags, &config, &prior, &fleet)?;
        let state = match self.reconcile(diags, (&hosts, id_of(&prior)), &mut fleet, &wanted).await {
            Some(()) => planned.with(object! { config_yaml: libflexkube::print_config(&wanted) }),
            None => prior,
        };
        let seen = outputs(&fleet, &hosts, state.field("state"));
        Some((state.with(seen), ()))
    }

    async fn destroy<'a>(&self, diags: &mut Diagnostics, prior: ValueAny, _: (), _: ()) -> Option<()> {
        let mut fleet = stored_fleet(diags, &prior)?;
        self.reconcile(diags, (&self.hosts(&prior), id_of(&prior)), &mut fleet, &Fleet::new()).await
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, ())> {
        let (hosts, mut fleet) = (self.hosts(&ValueAny::Null), Fleet::new());
        for part in id.split(',') {
            let (key, origin) = part.split_once('=').map_or((None, part), |(key, origin)| (Some(key.trim()), origin));
            let found = async {
                let Origin { route, container } = Origin::parse(origin)?;
                fleet::import(
                    &hosts,
                    route,
                    &container.ok_or(anyhow::anyhow!(
                        "{part:?} names no container. Write [name=][user@]host[:port]/container"
                    ))?,
                )
                .await
            };
            let placed = diags.check("The container cannot be taken over", self.0.unless_stopped(found).await)?;
            fleet.insert(key.unwrap_or(&placed.container.name).to_owned(), placed);
        }
        let state = object! { id: random_id(), host_configured_container: list(fleet.iter().map(arguments)), config_yaml: libflexkube::print_config(&fleet) };
        Some((state.with(outputs(&fleet, &hosts, &ValueAny::Null)), ()))
    }
}

fn arguments((key, placed): (&String, &HostedContainer)) -> ValueAny {
    let mut bare = placed.clone();
    bare.container.env.clear();
    let mut seen = container_state::outputs(&[(key.clone(), bare)].into(), &ValueAny::Null);
    let config = seen.at_mut(&["state_sensitive", "container", "config"]).cloned();
    let block =
        object! { name: key, container: list([object! { config: config }]), host: ssh::imported_host(&placed.route) };
    without_go_blanks(block, crate::plugin::nested(&BLOCK.blocks[BLOCKS]))
}

impl Upgrade for Containers {
    fn upgrade_state(&self, _: &mut Diagnostics, stored: ValueAny) -> ValueAny {
        self.0.env.pending_creates().forget(id_of(&stored));
        if *stored.field("host_keys") == ValueAny::Null { without_go_blanks(stored, &BLOCK) } else { stored }
    }
}
