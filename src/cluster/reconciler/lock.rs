//! One actor at a time: a lease in etcd to take turns, and a fence on the hosts for when etcd cannot grant one.

use super::lease::{Grant, Lease, Moment};
use super::{Mode, Poller, Reconciler};
use crate::cluster::config::Member;
use crate::cluster::observer::Inventory;
use crate::cluster::record::{Entry, Fence, Record};
use crate::runtime::{Files, Item};
use crate::support::{UserError, boxed, lock, now};
use anyhow::{Result, bail};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

/// After so many failed requests for the lease, the fence alone decides.
const MOST_FAILED_GRANTS: u32 = 3;

/// Resources of one apply queue here, which is quicker than polling for the lease.
static QUEUES: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());

pub(super) async fn queue_for(name: &str) -> OwnedMutexGuard<()> {
    let queue = lock(&QUEUES).entry(name.into()).or_default().clone();
    queue.lock_owned().await
}

#[derive(Default)]
pub(super) struct Lock {
    queue_position: Option<OwnedMutexGuard<()>>,
    lease: Option<Lease>,
    /// A lease of ours may have run out, and its next holder need not have raised the fence yet.
    lost_lease: bool,
    failed_grants: u32,
    /// When the fences were last checked.
    checked: Option<Moment>,
    claim: Option<(Fence, Record)>,
    /// The claim is not on the hosts yet.
    pub unannounced: bool,
}

impl Lock {
    pub fn record(&self) -> Option<&Record> {
        self.claim.as_ref().map(|(_, record)| record)
    }

    pub fn check(&mut self, inventory: &Inventory) -> Result<()> {
        self.checked = Some(Moment::now());
        // The lease may be the newcomer's by now, so it is left to run out.
        self.stop_if_superseded(inventory).inspect_err(|_| self.lease = None)?;
        // A run that had the lease before us may have woken up, and written its claim over ours.
        if let Some((ours, _)) = &self.claim {
            self.unannounced |=
                inventory.fences.iter().any(|fence| fence.generation == ours.generation && fence != ours);
        }
        Ok(())
    }

    fn stop_if_superseded(&self, inventory: &Inventory) -> Result<()> {
        if self.claim.as_ref().is_some_and(|(ours, _)| inventory.fences.iter().any(|fence| fence.supersedes(ours))) {
            bail!(UserError::new(
                Reconciler::SUPERSEDED,
                "The hosts show a newer generation than this run's, so it stands down. Plan again once the other has finished."
            ));
        }
        Ok(())
    }

    /// Whether another run may have begun unnoticed, because this one was suspended or cut off for a while.
    pub fn may_have_lapsed(&self) -> bool {
        match &self.lease {
            Some(lease) => !lease.is_ours(),
            None => self.checked.is_some_and(|checked| !checked.is_recent()),
        }
    }

    /// For when the cluster that granted it is no more.
    pub fn forget_lease(&mut self) {
        (self.lease, self.lost_lease) = (None, false);
    }

    pub async fn release(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.release().await;
        }
        self.queue_position = None;
    }
}

impl Reconciler {
    /// False if the turn has only now become ours, so that `inventory` may be out of date.
    #[boxed]
    pub(super) async fn acquire_lock(&mut self, inventory: &Inventory) -> Result<bool> {
        let mut current = true;
        if self.lock.queue_position.is_none() {
            let position = self.stop.run_until_cancelled(queue_for(&inventory.record.incarnation)).await;
            self.lock.queue_position =
                Some(position.ok_or_else(|| super::interrupted("the wait for another resource"))?);
            current = false;
        }
        if self.lock.lease.take_if(|lease| !lease.is_ours()).is_some() {
            (self.lock.lost_lease, current) = (true, false);
        }
        let can_grant = !inventory.observation.bootstrapping
            && inventory.observation.alarms().is_empty()
            && inventory.any_serving().is_some();
        if self.lock.lease.is_none() && can_grant {
            // Once we have claimed the hosts, whoever holds the lease has been fenced off and is not worth waiting for.
            let waits = self.lock.claim.is_none() || self.lock.lost_lease;
            current &= !self.take_lease(inventory, waits).await? || !waits;
        }
        if !current {
            self.observer.doubt();
        }
        Ok(current)
    }

    /// Whether anything may have changed meanwhile.
    async fn take_lease(&mut self, inventory: &Inventory, waits: bool) -> Result<bool> {
        let (mut poller, stop) = (Poller::default(), self.stop_unless_restoring());
        let Some(etcd) = inventory.any_serving() else { return Ok(false) };
        loop {
            match Lease::request(etcd.clone(), &self.observer.connections).await {
                Grant::Granted(lease) => {
                    (self.lock.lease, self.lock.lost_lease) = (Some(lease), false);
                    return Ok(true);
                }
                Grant::HeldByAnother if self.mode != Mode::Apply && !self.lock.lost_lease => {
                    bail!(UserError::new(Self::SUPERSEDED, "another run holds the lease"));
                }
                Grant::HeldByAnother if !waits => return Ok(false),
                Grant::HeldByAnother => drop(poller.wait("another run to finish its turn", &stop).await?),
                // The holder may be restarting the very member that we ask.
                Grant::Failed if poller.waiting.is_some() => {
                    poller.wait("another run to finish its turn", &stop).await?;
                    return Ok(true);
                }
                Grant::Failed => {
                    self.lock.failed_grants += 1;
                    return Ok(self.lock.failed_grants < MOST_FAILED_GRANTS);
                }
            }
        }
    }

    /// Comes just before a change that is hard to undo, in case this run has been suspended since it last looked.
    #[boxed]
    pub(super) async fn confirm_lock(&self) -> Result<()> {
        if self.lock.may_have_lapsed() {
            self.observer.doubt();
            self.lock.stop_if_superseded(&self.observer.take_inventory(self.lock.record()).await?)?;
        }
        Ok(())
    }

    /// Raises the generation on every host that answers. Nothing changes before this.
    pub(super) async fn raise_fence(&mut self, inventory: &Inventory) -> Result<()> {
        self.prepare_fence_and_apply(inventory);
        if self.lock.unannounced {
            self.publish(inventory, &self.held(inventory).entries, &self.config_dir_items()).await?;
            self.lock.unannounced = false;
        }
        Ok(())
    }

    /// For a first step that writes to every host anyway, and takes the claim along.
    pub(super) fn prepare_fence_and_apply(&mut self, inventory: &Inventory) {
        self.prepare_fence(inventory);
        let (actor, lock) = (&self.observer.actor, &mut self.lock);
        let Some((_, record)) = lock.claim.as_mut().filter(|_| self.mode == Mode::Apply) else { return };
        let before = record.clone();
        record.note_apply(actor, now());
        if *record != before {
            record.serial += u64::from(!lock.unannounced);
            lock.unannounced = true;
        }
    }

    fn prepare_fence(&mut self, inventory: &Inventory) {
        if self.lock.claim.is_none() {
            let record = Record { generation: inventory.generation() + 1, ..inventory.record.clone() };
            let applied_index = inventory.observation.statuses.values().map(|status| status.applied).max();
            let lease_index = applied_index.filter(|_| self.lock.lease.is_some());
            let fence = Fence::new(&record.incarnation, record.generation, lease_index);
            (self.lock.claim, self.lock.unannounced) = (Some((fence, record)), true);
        }
    }

    /// Names the hosts of new members in the record before any container is made on them, so that the next run finds
    /// what a kill leaves there. The apply may still be refused, so this does not count as one yet.
    pub(super) async fn announce_candidates(&mut self, inventory: &Inventory) -> Result<()> {
        let record = self.held(inventory);
        let is_listed = |entry: &Entry| record.entries.iter().chain(&record.candidates).any(|old| old.key == entry.key);
        let wanted = self.actor().wanted.iter().map(|member| self.new_entry(member));
        let candidates: Vec<_> = wanted.filter(|entry| !is_listed(entry)).collect();
        if !candidates.is_empty() {
            self.prepare_fence(inventory);
            self.update_record(inventory, |record| record.candidates.extend(candidates)).await?;
        }
        Ok(())
    }

    pub(super) fn new_entry(&self, member: &Member) -> Entry {
        Entry { host_keys: self.observer.runtimes.hosts.keys_for(&member.route), ..self.actor().entry_for(member) }
    }

    /// Changes the record on every host that answers, those that the change takes out of it included.
    pub(super) async fn update_record(
        &mut self,
        inventory: &Inventory,
        change: impl FnOnce(&mut Record),
    ) -> Result<()> {
        let Some((fence, old)) = &self.lock.claim else { return Ok(()) };
        let mut record = old.clone();
        change(&mut record);
        if record != *old {
            record.serial += 1;
            let dropped = old.entries.iter().filter(|entry| record.entry(&entry.key).is_none());
            // A joiner's host gets the record with its first files.
            let has_config_dir = |entry: &&Entry| old.entry(&entry.key).is_some() || record.restored != old.restored;
            let entries: Vec<_> = record.entries.iter().filter(has_config_dir).chain(dropped).cloned().collect();
            let items: Vec<_> = self.lock.unannounced.then(|| fence.item()).into_iter().chain(record.items()).collect();
            self.publish(inventory, &entries, &items).await?;
            self.lock.unannounced = false;
            self.lock.claim.iter_mut().for_each(|(_, held)| *held = record.clone());
        }
        Ok(())
    }

    pub(super) fn held(&self, inventory: &Inventory) -> Record {
        self.lock.record().unwrap_or(&inventory.record).clone()
    }

    /// What a new home starts with.
    pub(super) fn config_dir_items(&self) -> Vec<(String, Item)> {
        self.lock.claim.iter().flat_map(|(fence, record)| [vec![fence.item()], record.items()].concat()).collect()
    }

    /// A host with a full disk must not block its own replacement, so half of those that answer are enough.
    #[boxed]
    async fn publish(&self, inventory: &Inventory, entries: &[Entry], items: &[(String, Item)]) -> Result<()> {
        self.confirm_lock().await?;
        let reachable = entries.iter().filter(|entry| {
            inventory.observation.member(&entry.key).is_none_or(|observed| observed.host_state.is_ok())
        });
        let is_anothers = |entry: &Entry| {
            let inspection = inventory.inspections.get(&entry.key).map(|(_, inspection)| inspection);
            inspection.is_some_and(|inspection| {
                inspection.name_taken && inspection.foreign_record(&inventory.record.incarnation).is_some()
            })
        };
        let writes = reachable.filter(|entry| !is_anothers(entry)).map(async |entry| {
            let docker = self.observer.docker(entry);
            let through = inventory.inspections.get(&entry.key).and_then(|(_, inspection)| inspection.found.as_ref());
            let (files, config_dir) =
                (Files { docker: &docker, helper: self.actor().helper(&entry.key), through }, entry.key.config_dir());
            // The record has a second copy in case one is cut off, and this way it can be written on a full disk.
            timeout(Duration::from_secs(20), files.overwrite(&config_dir, items, (0, 0))).await??;
            self.observer.wrote(&entry.key, items);
            anyhow::Ok(())
        });
        let outcomes = join_all(writes).await;
        let (total, mut failures) = (outcomes.len(), outcomes.into_iter().filter_map(Result::err).collect::<Vec<_>>());
        match failures.pop() {
            Some(error) if (failures.len() + 1) * 2 > total => {
                Err(error.context("Cannot keep the cluster's record on its hosts"))
            }
            _ => Ok(()),
        }
    }
}
