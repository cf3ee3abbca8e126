//! Looks at every host and member at once, following the record to hosts that the state does not know.

mod collect;
mod connections;
mod inspect;
mod inventory;
pub mod log;
pub mod report;
mod search;

pub use connections::{Answer, ConnectOptions, Connections, ETCD_TIMEOUT};
pub use inspect::{Inspection, PREVIOUS};
pub use inventory::Inventory;

use super::Actor;
use super::config::{MemberKey, Spec};
use super::record::{Entry, Owner, Phase, Record};
use crate::etcd::{Etcd, Url, quorum};
use crate::runtime::{Docker, File, Item, RunState, Runtimes};
use crate::ssh::{Hosts, Pool};
use crate::support::{UserError, boxed, lock, now};
use anyhow::{Result, anyhow};
use collect::{MemberFacts, SUSPECT_TIMEOUT};
use futures::future::{join_all, select_ok};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tokio::time::timeout;

pub struct Observer {
    pub actor: Actor,
    pub runtimes: Runtimes,
    pub connections: Connections,
    /// Hosts that did not answer, and why. They are tried again in the background.
    silent: Mutex<BTreeMap<String, String>>,
    suspects: Mutex<BTreeSet<String>>,
    inspections: Mutex<BTreeMap<MemberKey, Inspection>>,
    /// Further seats at which the record may be found.
    leads: Vec<Entry>,
}

impl Observer {
    pub fn new(pool: &Arc<Pool>, actor: Actor) -> Self {
        let runtimes = Runtimes::new(Hosts::new(pool, actor.host_keys.clone()));
        Self {
            actor,
            runtimes,
            connections: Connections::default(),
            silent: Mutex::default(),
            suspects: Mutex::default(),
            inspections: Mutex::default(),
            leads: vec![],
        }
    }

    pub fn following(self, leads: Vec<Entry>) -> Self {
        Self { leads, ..self }
    }

    pub fn suspect(&self, host_ids: impl Iterator<Item = String>) {
        lock(&self.suspects).extend(host_ids);
    }

    pub fn docker(&self, entry: &Entry) -> Docker {
        self.runtimes.get(&self.actor.route_to(entry))
    }

    /// The next look reads this seat's files again, and those of a successor that shares its home.
    pub fn forget(&self, member_key: &MemberKey) {
        lock(&self.inspections).retain(|other, _| other.name != member_key.name);
    }

    pub fn forget_all(&self) {
        lock(&self.inspections).clear();
    }

    /// The next look checks that nobody has written the record since.
    pub fn doubt(&self) {
        lock(&self.inspections).values_mut().for_each(|inspection| inspection.doubted = true);
    }

    pub fn forget_data(&self) {
        lock(&self.inspections).values_mut().for_each(|inspection| inspection.data = None);
    }

    /// Spares reading back what we have just written to a seat's home.
    pub fn wrote(&self, member_key: &MemberKey, items: &[(String, Item)]) {
        if let Some(inspection) = lock(&self.inspections).get_mut(member_key) {
            for (name, item) in items {
                if let Item::File(file) = item {
                    inspection.config_dir.insert(name.clone(), file.clone());
                }
            }
        }
    }

    /// Spares reading back the files of a container that we have just started.
    pub async fn started(&self, entry: &Entry, id: &str, before: &Inspection, written: BTreeMap<String, File>) {
        let found = self.docker(entry).inspect(id).await.ok().flatten();
        if found.as_ref().is_some_and(|found| found.status == RunState::Running)
            && !before.has_no_image
            && !before.containers_only
        {
            let mut inspection = Inspection {
                found,
                files: before.files.clone(),
                config_dir: before.config_dir.clone(),
                ..Inspection::default()
            };
            let config_dir = format!("{}/", entry.key.config_dir());
            inspection.config_dir.extend(
                written.iter().filter_map(|(path, file)| Some((path.strip_prefix(&config_dir)?.into(), file.clone()))),
            );
            inspection.files.extend(written);
            lock(&self.inspections).insert(entry.key.clone(), inspection);
        }
    }

    /// `held` is the record of an actor whose turn it is, which no host can have a newer version of.
    #[boxed]
    pub async fn take_inventory(&self, held: Option<&Record>) -> Result<Inventory> {
        let actor = &self.actor;
        let (newest, mut collected) = self.search(held).await?;
        let recorded = newest.is_some();
        let mut record = newest.or_else(|| actor.remembered.clone()).unwrap_or_else(|| actor.assumed_record());
        // What only the state knows of, and is away, must not hold up a restore for good.
        let answers = |entry: &Entry| collected.get(&entry.key).is_some_and(|facts| facts.inspection.is_ok());
        record.entries.retain(|entry| recorded || entry.owner == Owner::Cluster || actor.owns(entry) || answers(entry));
        for entry in record.entries.iter_mut().filter(|_| !recorded) {
            if let Some(facts) = collected.get_mut(&entry.key)
                && let Ok(inspection) = &facts.inspection
                && let Err(error) = self.recover_data_path(entry, inspection).await
            {
                facts.inspection = Err(error);
            }
        }
        let just_restored = record.is_just_restored();
        inventory::enter_unrecorded(actor, &mut record, &mut collected);
        // What cannot be reached and is neither wanted nor in the record is of no more concern.
        collected.retain(|member_key, facts| {
            facts.inspection.is_ok() || record.entry(member_key).is_some() || actor.wanted_member(member_key).is_some()
        });
        join_all(collected.values_mut().filter_map(|facts| Some(self.align(record.entry(&facts.entry.key)?, facts))))
            .await;
        self.compare_survivors(&record, &mut collected).await;
        let mut inventory = Inventory::new(actor, record, recorded, collected, now());
        self.ask_the_rest(&mut inventory).await;
        // Without a member list, only a restore is sure that what its record lacks does not vote.
        if just_restored || inventory.serving_inspections().next().is_some() {
            inventory.find_strays(actor);
        }
        Ok(inventory)
    }

    /// For those who look only once, and must not take an election for a lost quorum.
    pub async fn take_steady_inventory(&self) -> Result<Inventory> {
        let inventory = self.take_inventory(None).await?;
        let observation = &inventory.observation;
        let could_elect = observation.statuses.len() >= quorum(inventory.record.entries.len());
        let led = observation.leader().is_some_and(|leader| observation.serves(leader));
        if could_elect && !led { self.take_inventory(None).await } else { Ok(inventory) }
    }

    /// A follower that is level with the leader, or else any member that serves.
    pub async fn snapshot_source(&self) -> Result<Etcd> {
        let inventory = self.take_steady_inventory().await?;
        inventory.snapshot_source().ok_or_else(|| no_member_serves(&inventory))
    }

    /// A member that was restarted answers nothing without a quorum, so its log must say how far it has got.
    async fn compare_survivors(&self, record: &Record, collected: &mut BTreeMap<MemberKey, MemberFacts>) {
        let holders =
            collected.values().filter(|facts| facts.inspection.as_ref().is_ok_and(Inspection::has_data)).count();
        if record.phase != Phase::Live || !(2..quorum(record.entries.len())).contains(&holders) {
            return;
        }
        let mute = collected.values_mut().filter(|facts| !matches!(facts.answer, Some(Ok(_))));
        let reads = mute.map(async |MemberFacts { entry, inspection, .. }| {
            let (inspection, docker) = (inspection.as_mut().ok()?, self.docker(entry));
            let read = docker.find_in_log(inspection.found.as_ref()?, log::committed_at_start);
            inspection.committed = timeout(SUSPECT_TIMEOUT, read).await.ok()?;
            Some(())
        });
        join_all(reads).await;
    }

    /// Members that are not ours, or whose hosts we cannot enter, still vote. They are asked through another host.
    async fn ask_the_rest(&self, inventory: &mut Inventory) {
        let Some((entry, inspection)) = inventory.serving_inspections().next() else { return };
        let connect_options = ConnectOptions::new(&self.docker(entry).host, &self.actor, entry, inspection);
        let unseen = inventory
            .observation
            .peers()
            .filter(|peer| inventory.observation.member_of(peer).is_none_or(|observed| observed.host_state.is_err()));
        let asked = unseen.map(async |peer| {
            let urls = vec![Url::parse(peer.client_url.as_ref()?)?];
            Some((
                peer.peer_url.clone(),
                self.connections.relay(&peer.peer_url, ConnectOptions { urls, ..connect_options.clone() }).await?,
            ))
        });
        for (peer_url, answer) in join_all(asked).await.into_iter().flatten() {
            inventory.observation.statuses.insert(peer_url.clone(), answer.status);
            inventory.connections.insert(peer_url, answer.etcd);
        }
        if let Some(etcd) = inventory
            .any_serving()
            .filter(|_| self.actor.spec.auth_enabled.is_some() && self.actor.owner == Owner::Cluster)
        {
            inventory.observation.auth_enabled =
                timeout(ETCD_TIMEOUT, etcd.auth_is_on()).await.ok().and_then(Result::ok);
        }
    }
}

/// A connection to any member that serves, by the quickest way.
pub async fn connect(pool: &Arc<Pool>, spec: &Spec) -> Result<Etcd> {
    let observer = Observer::new(pool, Actor::as_applied(spec));
    let direct = spec.members.values().map(|member| {
        let entry = Entry::new(member, &observer.actor.owner);
        let mut connect_options =
            ConnectOptions::new(&observer.docker(&entry).host, &observer.actor, &entry, &Inspection::default());
        connect_options.logins.extend(member.identities().cloned());
        Box::pin(async move {
            let etcd = connect_options.open().await?;
            etcd.endpoint_status(ETCD_TIMEOUT).await?.1.map(|_| etcd).ok_or(anyhow!("it does not serve"))
        })
    });
    if !spec.members.is_empty()
        && let Ok(Ok((etcd, _))) = timeout(ETCD_TIMEOUT, select_ok(direct)).await
    {
        return Ok(etcd);
    }
    let inventory = observer.take_steady_inventory().await?;
    inventory.any_serving().ok_or_else(|| no_member_serves(&inventory))
}

fn no_member_serves(inventory: &Inventory) -> anyhow::Error {
    UserError::new(
        "The cluster cannot be reached",
        format!("No member serves. Bring the cluster back with an apply first.{}", inventory.connection_errors()),
    )
    .into()
}
