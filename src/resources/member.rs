//! `flexkube_etcd_member`: one member, managed apart from its cluster by the same loop.

use super::cluster::config::{self, Known};
use super::cluster::{diagnostics, layout, outputs};
use super::config_reader::{Reader, Tell};
use super::schema::{self, TEXT, block, computed};
use super::value::{self, Edit, UNKNOWN, carried_over, object};
use super::{Flexkube, access_attribute, read_access};
use crate::cluster::Actor;
use crate::cluster::config::{ConfigError, Member, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::destroy::leave;
use crate::cluster::record::Entry;
use crate::etcd::Url;
use crate::plugin::Upgrade;
use crate::support::{Timestamp, lock, now, random_id};
use async_trait::async_trait;
use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;
use tf_provider::schema::{Block, Schema};
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

const TIME_LIMIT: Duration = Duration::from_secs(3600);

static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let (arguments, blocks) = layout::member();
    let own = vec![
        access_attribute(),
        ("id", computed(TEXT, "etcd's ID of the member, in hex.")),
        ("client_url", computed(TEXT, "Where clients reach it.")),
        ("peer_url", computed(TEXT, "Where peers reach it.")),
        ("status", computed(TEXT, &format!("{}.", layout::STATUSES))),
    ];
    let description = "A member that is managed apart from its cluster, for `for_each` and modules. It inherits the cluster's \
                       image and settings, gets certificates from its CA, and is repaired like any other.";
    block(description, [arguments, own].concat(), blocks)
});

pub struct EtcdMember {
    provider: Flexkube,
    /// The cluster's incarnation and the name of each member that this run has planned.
    planned: Mutex<BTreeSet<(String, String)>>,
}

/// None while either is unknown.
fn cluster_and_name(config: &ValueAny) -> Option<(String, String)> {
    let spec = Spec::from_access(config.field("cluster").as_text()?).ok()?;
    Some((spec.incarnation, config.field("name").as_text()?.trim().to_owned()))
}

/// Some(None) while too much is unknown.
fn resolve(
    diags: &mut Diagnostics,
    config: &ValueAny,
    private_state: &PrivateState,
    now: Timestamp,
) -> Option<Option<(Spec, Member)>> {
    let known = Known::of(config);
    Reader::run(diags, config, |config| {
        let (spec, parsed) = read_access(&config).zip(config::member(&config)).filter(|_| known > Known::Little)?;
        let mut faults = vec![];
        let member = spec.member(&parsed, private_state.member.as_ref(), known < Known::All, now, &mut faults);
        if spec.members.contains_key(&member.name) {
            faults.push(ConfigError::new(
                "name",
                format!("The cluster has a member {} of its own. Choose another name.", member.name),
            ));
        }
        faults.extend(spec.members.values().find_map(|other| member.clash_with(other)));
        faults.extend(
            spec.members
                .values()
                .filter(|_| known == Known::All)
                .find_map(|other| member.rejected_by(other, now).or(other.rejected_by(&member, now))),
        );
        config::report(&config, faults);
        Some((spec, member))
    })
}

fn urls(member: &Member) -> ValueAny {
    object! { client_url: member.server.url(), peer_url: member.peer.url() }
}

fn seen(state: ValueAny, member: &Member, inventory: Option<&Inventory>) -> ValueAny {
    let report = inventory
        .map(Report::new)
        .and_then(|report| report.members.into_iter().find(|seen| seen.peer_url == member.peer.url()));
    let id = report.as_ref().and_then(|report| report.id.clone()).or(state.field("id").as_text().map(String::from));
    state.with(urls(member)).with(object! { id: id, status: report.map_or("missing", |report| report.status) })
}

impl EtcdMember {
    pub fn new(provider: Flexkube) -> Self {
        Self { provider, planned: Mutex::default() }
    }

    fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: &ValueAny,
        config: ValueAny,
        private_state: &PrivateState,
    ) -> Option<ValueAny> {
        if let Some((_, name)) = cluster_and_name(&config).filter(|member| !lock(&self.planned).insert(member.clone()))
        {
            let detail =
                format!("Another flexkube_etcd_member of this cluster is named {name:?}. Give each its own name.");
            Reader::run(diags, &config, |config| config.get("name").fault(detail))?;
        }
        let unknown = value::outputs(&BLOCK, |_| UNKNOWN);
        let Some((spec, member)) = resolve(diags, &config, private_state, private_state.now.unwrap_or_else(now))?
        else {
            return Some(config.with(unknown));
        };
        let forecast = private_state.forecast(&private_state.member_actor(&spec, Some(&member))?);
        if let Some(forecast) = &forecast {
            diagnostics::tell_forecast(
                diags,
                &format!("the member {}", member.name),
                forecast,
                Known::of(&config) == Known::All,
            );
        }
        let idle = !private_state.unfinished
            && forecast.is_none_or(|forecast| forecast.is_idle())
            && private_state.member.as_ref() == Some(&member);
        Some(if idle && carried_over(&config, prior, &BLOCK) == *prior {
            prior.clone()
        } else {
            config.with(unknown).with(urls(&member))
        })
    }

    async fn apply(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: &ValueAny,
        mut private_state: PrivateState,
    ) -> Option<(ValueAny, PrivateState)> {
        let (spec, member) = resolve(diags, config, &private_state, now())??;
        diags.warnings.clear();
        let actor = private_state.member_actor(&spec, Some(&member))?;
        private_state.resource_id = actor.resource_id.clone();
        let mut reconciler = Reconciler::new(self.provider.env.clone(), actor, &self.provider.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = reconciler.update(None, TIME_LIMIT).await;
        let mut keys = reconciler.observer.network.host_keys();
        if !diagnostics::tell_outcome(diags, &reconciler, outcome, &mut private_state) {
            return Some((seen(prior, private_state.member.as_ref()?, reconciler.last.as_ref()), private_state));
        }
        keys.retain(|name, _| member.route.may_need_key(name));
        Some((
            seen(planned, &member, reconciler.last.as_ref()),
            PrivateState { member: Some(member), host_keys: keys, ..private_state },
        ))
    }

    /// Terraform destroys a tainted resource without its private data. The arguments and the record have the same.
    async fn recover_private_state(
        &self,
        diags: &mut Diagnostics,
        spec: &Spec,
        state: &ValueAny,
    ) -> Option<PrivateState> {
        let parsed = Reader::quietly(diags, state, |state| config::member(&state))??;
        let mut member = spec.member(&parsed, None, true, now(), &mut vec![]);
        let observer = Observer::new(self.provider.env.clone(), Actor::as_applied(spec));
        let inventory = diags
            .check("The member cannot be read", self.provider.unless_stopped(observer.take_inventory(None)).await)?;
        let is_it = |entry: &&Entry| {
            entry.key.name == member.name && Some(&*entry.key.peer_url) == state.field("peer_url").as_text()
        };
        let Some(entry) = inventory.record.entries.iter().find(is_it) else {
            return Some(PrivateState { member: Some(member), ..PrivateState::default() });
        };
        // A member that was imported may have a port and a directory that its arguments leave out.
        member.peer.port = Url::parse(&entry.key.peer_url).map_or(member.peer.port, |url| url.port);
        member.data_dir = entry.key.data_dir.clone();
        member.route.recorded_keys = Some(entry.host_keys.clone());
        Some(PrivateState { member: Some(member), resource_id: entry.resource_id.clone(), ..PrivateState::default() })
    }
}

impl Upgrade for EtcdMember {
    fn begin_replacement(&self, config: &ValueAny) {
        cluster_and_name(config).map(|member| lock(&self.planned).remove(&member));
    }
}

#[async_trait]
impl Resource for EtcdMember {
    type State<'a> = ValueAny;
    type PrivateState<'a> = PrivateState;
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| drop((read_access(&config), config::member(&config))))
    }

    async fn read<'a>(
        &self,
        diags: &mut Diagnostics,
        state: ValueAny,
        mut private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let spec = Reader::run(diags, &state, |state| read_access(&state))??;
        let member = private_state.member.clone()?;
        if self.provider.postpones_refresh(diags, &format!("the member {}", member.name), [&member].into_iter()) {
            return Some((state, PrivateState { now: Some(now()), ..private_state }));
        }
        let observer = Observer::new(self.provider.env.clone(), private_state.member_actor(&spec, Some(&member))?);
        let inventory = diags
            .check("The member cannot be read", self.provider.unless_stopped(observer.take_steady_inventory()).await)?;
        diagnostics::tell_refresh(diags, &observer.actor, &inventory, &mut private_state);
        Some((seen(state, &member, Some(&inventory)), private_state))
    }

    async fn plan_create<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        Some((self.plan(diags, &ValueAny::Null, config, &PrivateState::default())?, PrivateState::default()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState, Vec<AttributePath>)> {
        Some((self.plan(diags, &prior, config, &private_state)?, private_state, vec![]))
    }

    async fn plan_destroy<'a>(
        &self,
        _: &mut Diagnostics,
        _: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<PrivateState> {
        Some(private_state)
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let private_state = PrivateState { resource_id: Some(random_id()), ..PrivateState::default() };
        self.apply(diags, ValueAny::Null, planned, &config, private_state).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        self.apply(diags, prior, planned, &config, private_state).await
    }

    async fn destroy<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<()> {
        let spec = Reader::run(diags, &prior, |state| read_access(&state))??;
        let private_state = if private_state.member.is_some() {
            private_state
        } else {
            self.recover_private_state(diags, &spec, &prior).await?
        };
        let actor = private_state.member_actor(&spec, None)?;
        let mut reconciler = Reconciler::new(self.provider.env.clone(), actor, &self.provider.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = leave(&mut reconciler, TIME_LIMIT).await;
        diagnostics::tell_outcome(diags, &reconciler, outcome, &mut PrivateState::default()).then_some(())
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, PrivateState)> {
        let (mut imported, name) =
            diags.check("The member cannot be taken over", self.provider.import_within(&id).await)?;
        let Some(member) = imported.apart.remove(&name).or_else(|| imported.spec.members.remove(&name)) else {
            diags.error_out(
                "The member cannot be taken over",
                format!("The cluster has no member {name:?}. Check the name after the #."),
            );
            return None;
        };
        let state = outputs::member_arguments(&member, &imported.spec.defaults.image)
            .with(object! { cluster: imported.spec.to_access() });
        let resource_id = imported.record.and_then(|record| record.entry(&member.key())?.resource_id.clone());
        Some((
            state,
            PrivateState {
                member: Some(member),
                resource_id,
                host_keys: imported.spec.host_keys,
                ..PrivateState::default()
            },
        ))
    }
}
