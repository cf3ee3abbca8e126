//! Collects the facts about every host and member at once, following the record to hosts that the state does not know.
//! What the facts mean is for the planner to say.

mod cache;
mod collect;
mod compare;
mod connections;
pub mod data_dir;
mod dead_hosts;
mod inspect;
mod logins;
mod peer_links;
pub mod report;
mod search;

pub use connections::{ConnectOptions, Connections, ETCD_TIMEOUT};
pub use logins::authority_with_keys;

use super::Actor;
use super::config::trust::TrustBundle;
use super::config::{Member, MemberKey, Spec};
use super::planner::divergence::Compare;
use super::planner::inspection::Inspection;
use super::planner::inventory::{FactsByMember, Inventory, MemberFacts};
use super::planner::observation::Observation;
use super::planner::ownership;
use super::record::{Entry, Owner, Phase, Record};
use crate::env::{Env, Network};
use crate::etcd::{Etcd, Peer, Url, log, quorum};
use crate::runtime::{Container, Helper, HostFiles, InspectedContainer, Runtime};
use crate::runtime::{RuntimeKind, mixed};
use crate::support::{UserError, boxed, join, lock};
use anyhow::{Result, ensure};
use cache::InspectionCache;
use collect::SUSPECT_TIMEOUT;
use futures::future::{join_all, select_ok};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use tokio::time::timeout;

pub struct Observer {
    pub actor: Actor,
    pub env: Arc<dyn Env>,
    pub network: Arc<dyn Network>,
    pub connections: Connections,
    pub cache: InspectionCache,
    /// A request for the lease, or for its end, got no answer. So a lease that exists may be an earlier run's of this observer.
    pub may_have_left_a_lease: Arc<AtomicBool>,
    /// The hosts that did not answer, and why. They are tried again in the background.
    unreachable: Mutex<BTreeMap<String, String>>,
    /// The hosts that are likely to be down, and get a shorter time limit.
    suspects: Mutex<BTreeSet<String>>,
    /// Further members on whose hosts the record may be found.
    extra_entries: Vec<Entry>,
    comparison: Mutex<compare::Comparison>,
}

impl Observer {
    pub fn new(env: Arc<dyn Env>, actor: Actor) -> Self {
        let network = env.network(actor.host_keys.clone());
        Self {
            actor,
            connections: Connections::new(env.clone(), network.clone()),
            env,
            network,
            cache: InspectionCache::default(),
            may_have_left_a_lease: Arc::default(),
            unreachable: Mutex::default(),
            suspects: Mutex::default(),
            extra_entries: vec![],
            comparison: Mutex::default(),
        }
    }

    /// For the same resource once it has its keys. It keeps what is known of the hosts, and logs in to etcd anew.
    pub fn with_actor(&self, actor: Actor) -> Self {
        Self {
            actor,
            connections: Connections::new(self.env.clone(), self.network.clone()),
            env: self.env.clone(),
            network: self.network.clone(),
            cache: self.cache.copy(),
            may_have_left_a_lease: self.may_have_left_a_lease.clone(),
            unreachable: lock(&self.unreachable).clone().into(),
            suspects: lock(&self.suspects).clone().into(),
            extra_entries: self.extra_entries.clone(),
            comparison: Mutex::default(),
        }
    }

    pub fn also_inspecting(self, extra_entries: Vec<Entry>) -> Self {
        Self { extra_entries, ..self }
    }

    pub fn suspect(&self, host_ids: impl Iterator<Item = String>) {
        lock(&self.suspects).extend(host_ids);
    }

    /// Every runtime that may hold a container of the member.
    pub fn runtime(&self, entry: &Entry) -> Arc<dyn Runtime> {
        let route = self.actor.route_to(entry);
        mixed::combine(&entry.runtimes, |kind| self.network.runtime(&route, kind))
    }

    /// The runtime in which the member is to run.
    pub fn runtime_of(&self, member: &Member) -> Arc<dyn Runtime> {
        self.network.runtime(&member.route, member.runtime)
    }

    /// For reaching files through Docker.
    pub fn helper(&self, key: &MemberKey) -> Helper {
        let mut described = self.actor.member(key).into_iter().chain(self.actor.former_member(key));
        let image = described
            .find(|member| !member.runtime.is_systemd())
            .map_or(&self.actor.spec.defaults.image, |member| &member.image);
        Helper {
            owner: format!("etcd-{}", key.name),
            image: image.clone(),
            runtime: RuntimeKind::Docker,
            process: self.env.process().id.clone(),
        }
    }

    /// For running a program of the member's own image.
    pub fn helper_of(&self, member: &Member) -> Helper {
        Helper { image: member.image.clone(), runtime: member.runtime, ..self.helper(&member.key()) }
    }

    /// A container for the program of that name that lies beside the member's etcd. It runs as the member's user.
    pub fn tool_of(&self, member: &Member, name: &str) -> Container {
        let Container { entrypoint, user, group, .. } =
            member.outline(&self.actor.spec.defaults.pinned, &TrustBundle::default());
        let program =
            entrypoint.concat().rsplit_once('/').map_or(name.into(), |(directory, _)| format!("{directory}/{name}"));
        Container { entrypoint: vec![program], user, group, ..self.helper_of(member).container() }
    }

    /// The files of the member's host. Its container, where there is one, is the faster way to them.
    pub fn files(&self, entry: &Entry, container: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        self.runtime(entry).files(self.helper(&entry.key), container)
    }

    pub fn files_of(&self, member: &Member) -> Box<dyn HostFiles> {
        self.runtime_of(member).files(self.helper_of(member), None)
    }

    /// The entry that a member of the actor would get in the record now.
    pub fn new_entry(&self, member: &Member) -> Entry {
        Entry { host_keys: self.network.host_keys_for(&member.route), ..self.actor.entry_for(member) }
    }

    pub fn connect_options(&self, inspection: &Inspection) -> ConnectOptions {
        ConnectOptions::new(&self.actor, inspection, &self.identities_from_hosts(), self.env.now())
    }

    /// The leader where it is known.
    pub fn any_serving(&self, observation: &Observation) -> Option<Etcd> {
        observation.serving_voters().find_map(|peer| self.connections.get(&peer.peer_url))
    }

    /// Like `any_serving`, with an error that says why no member does.
    pub fn serving_member(&self, inventory: &Inventory) -> Result<Etcd> {
        self.any_serving(&inventory.observation).ok_or_else(|| no_member_serves(inventory))
    }

    /// `held` is the record of a run that has raised the fence, so that no host can have a newer version of it.
    #[boxed]
    pub async fn take_inventory(&self, held: Option<&Record>) -> Result<Inventory> {
        let (newest, mut collected) = search::newest_record(self, held).await?;
        self.ask_again_with_keys(&mut collected).await;
        let recorded = newest.is_some();
        let mut record = match newest {
            Some(record) => record,
            None => collect::record_from_state(self, &mut collected).await,
        };
        let is_just_restored = record.is_just_restored();
        ownership::enter_unrecorded_members(&self.actor, &mut record, &mut collected);
        collected.retain(|key, facts| {
            facts.inspection.is_ok() || record.entry(key).is_some() || self.actor.wanted_member(key).is_some()
        });
        let recorded_members =
            collected.values_mut().filter_map(|facts| Some((record.entry(&facts.entry.key)?, facts)));
        join_all(recorded_members.map(|(entry, facts)| collect::complete(self, entry, facts))).await;
        self.read_commit_indexes(&record, &mut collected).await;
        let mut inventory = Inventory::new(&self.actor, record, recorded, collected, self.env.now());
        self.ask_remaining_members(&mut inventory).await;
        self.recall_hashes(&mut inventory.observation);
        ownership::mark_containers_of_former_members(&mut inventory, is_just_restored);
        Ok(inventory)
    }

    /// For callers that take only one inventory, and must not mistake an election for a lost quorum.
    pub async fn take_steady_inventory(&self) -> Result<Inventory> {
        let inventory = self.take_inventory(None).await?;
        let observation = &inventory.observation;
        let could_elect = observation.statuses.len() >= quorum(inventory.record.entries.len());
        let has_leader = observation.leader().is_some_and(|leader| observation.serves(leader));
        if could_elect && !has_leader { self.take_inventory(None).await } else { Ok(inventory) }
    }

    /// A steady inventory, with the hashes of the members' data as they are now.
    pub async fn take_compared_inventory(&self, when: Compare) -> Result<Inventory> {
        self.forget_hashes();
        let mut inventory = self.take_steady_inventory().await?;
        self.compare_data(&mut inventory, when).await;
        Ok(inventory)
    }

    pub async fn snapshot_source(&self) -> Result<Etcd> {
        let inventory = self.take_compared_inventory(Compare::Always).await?;
        inventory.observation.refusal_without_majority().map_or(Ok(()), |refusal| Err(UserError::from(refusal)))?;
        let source = inventory.observation.snapshot_source().and_then(|peer| self.connections.get(&peer.peer_url));
        source.ok_or_else(|| no_member_serves(&inventory))
    }

    /// A member that was restarted answers nothing without a quorum, so only its log says how far it has got. That
    /// matters where a user must choose among several survivors.
    async fn read_commit_indexes(&self, record: &Record, collected: &mut FactsByMember) {
        let with_data =
            collected.values().filter(|facts| facts.inspection.as_ref().is_ok_and(Inspection::has_data)).count();
        if record.phase != Phase::Live || !(2..quorum(record.entries.len())).contains(&with_data) {
            return;
        }
        let unanswered = collected.values_mut().filter(|facts| facts.answer().is_none());
        let reads = unanswered.map(async |MemberFacts { entry, inspection, .. }| {
            let (inspection, runtime) = (inspection.as_mut().ok()?, self.runtime(entry));
            let read = runtime.find_in_log(inspection.container.as_ref()?, log::committed_at_start);
            inspection.committed = timeout(SUSPECT_TIMEOUT, read).await.ok()?;
            Some(())
        });
        join_all(reads).await;
    }

    /// Members that are unmanaged, or whose hosts cannot be inspected, still vote. They are asked through another host.
    async fn ask_remaining_members(&self, inventory: &mut Inventory) {
        let Some(relay) = inventory.serving_inspections().next().cloned() else { return };
        let observation = &mut inventory.observation;
        let is_uninspected = |peer: &&Peer| observation.member_of(peer).is_none_or(|member| member.host_state.is_err());
        let asked = observation.peers().filter(is_uninspected).map(async |peer| {
            let options =
                ConnectOptions { urls: vec![Url::parse(peer.client_url.as_ref()?)?], ..self.connect_options(&relay) };
            Some((peer.peer_url.clone(), self.connections.ask_through_relay(&peer.peer_url, options).await?.status))
        });
        let statuses = join_all(asked).await;
        observation.statuses.extend(statuses.into_iter().flatten());
        let manages_auth = self.actor.spec.auth_enabled.is_some() && self.actor.owner == Owner::Cluster;
        if let Some(etcd) = self.any_serving(observation).filter(|_| manages_auth) {
            observation.auth_enabled = timeout(ETCD_TIMEOUT, etcd.auth_is_on()).await.ok().and_then(Result::ok);
        }
    }
}

/// A connection to any member that serves, by the quickest way.
pub async fn connect(env: Arc<dyn Env>, spec: &Spec) -> Result<Etcd> {
    let observer = Observer::new(env, Actor::as_applied(spec));
    let direct = spec.members.values().map(|member| {
        let mut options = observer.connect_options(&Inspection::empty(&observer.actor.entry_for(member)));
        options.logins.extend(member.identities().filter(|own| own.is_complete()).cloned());
        let network = observer.network.clone();
        Box::pin(async move {
            let etcd = options.open(&*network).await?;
            let (status, _) = etcd.status(ETCD_TIMEOUT).await?;
            ensure!(status.serving, "it does not serve");
            Ok(etcd)
        })
    });
    if !spec.members.is_empty()
        && let Ok(Ok((etcd, _))) = timeout(ETCD_TIMEOUT, select_ok(direct)).await
    {
        return Ok(etcd);
    }
    observer.serving_member(&observer.take_steady_inventory().await?)
}

fn no_member_serves(inventory: &Inventory) -> anyhow::Error {
    let observation = &inventory.observation;
    let running: Vec<_> =
        observation.current_members().filter(|member| member.runs()).map(|member| &member.key).collect();
    let cause = if running.len() >= quorum(observation.current_members().count()) {
        format!(
            "None of {} answered a read within {ETCD_TIMEOUT:?}, although they run. They may be slow or cut off from each \
             other, and `doctor` says which.",
            join(running, ", ")
        )
    } else {
        "No member serves. Bring the cluster back with an apply first.".into()
    };
    UserError::new("The cluster cannot be reached", cause + &inventory.connection_errors()).into()
}
