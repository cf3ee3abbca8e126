//! `flexkube_etcd_member`: one member, managed apart from its cluster by the same loop.

use super::cluster::config::{self, Known};
use super::cluster::{diagnostics, layout, outputs};
use super::config_reader::{Reader, Tell};
use super::schema::{self, TEXT, block, computed};
use super::value::{self, Edit, UNKNOWN, carried_over, object};
use super::{Flexkube, access_attribute, read_access};
use crate::cluster::Actor;
use crate::cluster::config::{Fault, Member, Spec};
use crate::cluster::observer::report::Report;
use crate::cluster::observer::{Observer, Survey};
use crate::cluster::private_state::Memory;
use crate::cluster::reconciler::Engine;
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
    memory: &Memory,
    now: Timestamp,
) -> Option<Option<(Spec, Member)>> {
    let known = Known::of(config);
    Reader::run(diags, config, |config| {
        let (spec, wish) = read_access(&config).zip(config::member(&config)).filter(|_| known > Known::Little)?;
        let mut faults = vec![];
        let member = spec.member(&wish, memory.member.as_ref(), known < Known::All, now, &mut faults);
        if spec.members.contains_key(&member.name) {
            faults.push(Fault::new(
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

fn seen(state: ValueAny, member: &Member, survey: Option<&Survey>) -> ValueAny {
    let report = survey
        .map(Report::new)
        .and_then(|report| report.members.into_iter().find(|seen| seen.peer_url == member.peer.url()));
    let id = report.as_ref().and_then(|report| report.id.clone()).or(state.field("id").as_text().map(String::from));
    state.with(urls(member)).with(object! { id: id, status: report.map_or("missing", |report| report.status) })
}

impl EtcdMember {
    pub fn new(provider: Flexkube) -> Self {
        Self { provider, planned: Mutex::default() }
    }

    fn plan(&self, diags: &mut Diagnostics, prior: &ValueAny, config: ValueAny, memory: &Memory) -> Option<ValueAny> {
        if let Some((_, name)) = cluster_and_name(&config).filter(|member| !lock(&self.planned).insert(member.clone()))
        {
            let detail =
                format!("Another flexkube_etcd_member of this cluster is named {name:?}. Give each its own name.");
            Reader::run(diags, &config, |config| config.get("name").fault(detail))?;
        }
        let unknown = value::outputs(&BLOCK, |_| UNKNOWN);
        let Some((spec, member)) = resolve(diags, &config, memory, memory.now.unwrap_or_else(now))? else {
            return Some(config.with(unknown));
        };
        let forecast = diagnostics::forecast(&Actor::for_member(&spec, Some(&member), memory)?, memory);
        if let Some(forecast) = &forecast {
            diagnostics::tell_forecast(
                diags,
                &format!("the member {}", member.name),
                forecast,
                Known::of(&config) == Known::All,
            );
        }
        let idle = !memory.unfinished
            && forecast.is_none_or(|forecast| forecast.is_idle())
            && memory.member.as_ref() == Some(&member);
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
        mut memory: Memory,
    ) -> Option<(ValueAny, Memory)> {
        let (spec, member) = resolve(diags, config, &memory, now())??;
        diags.warnings.clear();
        let actor = Actor::for_member(&spec, Some(&member), &memory)?;
        memory.resource_id = actor.resource_id.clone();
        let mut engine = Engine::new(&self.provider.pool, actor, &self.provider.stop);
        engine.observer.suspect(memory.silent_hosts());
        let outcome = engine.update(None, TIME_LIMIT).await;
        let mut keys = engine.observer.engines.hosts.keys();
        if !diagnostics::tell_outcome(diags, &engine, outcome, &mut memory) {
            return Some((seen(prior, memory.member.as_ref()?, engine.last.as_ref()), memory));
        }
        keys.retain(|name, _| member.route.may_need_key(name));
        Some((seen(planned, &member, engine.last.as_ref()), Memory { member: Some(member), host_keys: keys, ..memory }))
    }

    /// Terraform destroys a tainted resource without its private data. The arguments and the record have the same.
    async fn recover_memory(&self, diags: &mut Diagnostics, spec: &Spec, state: &ValueAny) -> Option<Memory> {
        let wish = Reader::quietly(diags, state, |state| config::member(&state))??;
        let mut member = spec.member(&wish, None, true, now(), &mut vec![]);
        let observer = Observer::new(&self.provider.pool, Actor::as_applied(spec));
        let survey =
            diags.check("The member cannot be read", self.provider.unless_stopped(observer.survey(None)).await)?;
        let is_it = |entry: &&Entry| {
            entry.seat.name == member.name && Some(&*entry.seat.peer_url) == state.field("peer_url").as_text()
        };
        let Some(entry) = survey.record.entries.iter().find(is_it) else {
            return Some(Memory { member: Some(member), ..Memory::default() });
        };
        // A member that was imported may have a port and a directory that its arguments leave out.
        member.peer.port = Url::parse(&entry.seat.peer_url).map_or(member.peer.port, |url| url.port);
        member.data_dir = entry.seat.data_dir.clone();
        member.route.recorded_keys = Some(entry.host_keys.clone());
        Some(Memory { member: Some(member), resource_id: entry.resource_id.clone(), ..Memory::default() })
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
    type PrivateState<'a> = Memory;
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
        mut memory: Memory,
        _: (),
    ) -> Option<(ValueAny, Memory)> {
        let spec = Reader::run(diags, &state, |state| read_access(&state))??;
        let member = memory.member.clone()?;
        if self.provider.postpones_refresh(diags, &format!("the member {}", member.name), [&member].into_iter()) {
            return Some((state, Memory { now: Some(now()), ..memory }));
        }
        let observer = Observer::new(&self.provider.pool, Actor::for_member(&spec, Some(&member), &memory)?);
        let survey =
            diags.check("The member cannot be read", self.provider.unless_stopped(observer.steady_survey()).await)?;
        diagnostics::absorb(diags, &observer.actor, &survey, &mut memory);
        Some((seen(state, &member, Some(&survey)), memory))
    }

    async fn plan_create<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, Memory)> {
        Some((self.plan(diags, &ValueAny::Null, config, &Memory::default())?, Memory::default()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        memory: Memory,
        _: (),
    ) -> Option<(ValueAny, Memory, Vec<AttributePath>)> {
        Some((self.plan(diags, &prior, config, &memory)?, memory, vec![]))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, memory: Memory, _: ()) -> Option<Memory> {
        Some(memory)
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: Memory,
        _: (),
    ) -> Option<(ValueAny, Memory)> {
        let memory = Memory { resource_id: Some(random_id()), ..Memory::default() };
        self.apply(diags, ValueAny::Null, planned, &config, memory).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        memory: Memory,
        _: (),
    ) -> Option<(ValueAny, Memory)> {
        self.apply(diags, prior, planned, &config, memory).await
    }

    async fn destroy<'a>(&self, diags: &mut Diagnostics, prior: ValueAny, memory: Memory, _: ()) -> Option<()> {
        let spec = Reader::run(diags, &prior, |state| read_access(&state))??;
        let memory = if memory.member.is_some() { memory } else { self.recover_memory(diags, &spec, &prior).await? };
        let actor = Actor::for_member(&spec, None, &memory)?;
        let mut engine = Engine::new(&self.provider.pool, actor, &self.provider.stop);
        engine.observer.suspect(memory.silent_hosts());
        let outcome = engine.leave(TIME_LIMIT).await;
        diagnostics::tell_outcome(diags, &engine, outcome, &mut Memory::default()).then_some(())
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, Memory)> {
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
        let resource_id = imported.record.and_then(|record| record.entry(&member.seat())?.resource_id.clone());
        Some((
            state,
            Memory { member: Some(member), resource_id, host_keys: imported.spec.host_keys, ..Memory::default() },
        ))
    }
}
