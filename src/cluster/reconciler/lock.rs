//! Lets one run at a time change a cluster: by a lease in etcd, and by a fence on the hosts for when etcd cannot grant
//! one. The run that has raised the fence is the only one to write the record.

use super::interrupt::interrupted;
use super::lease::{Grant, Lease, Moment};
use super::poller::Poller;
use crate::cluster::config::Member;
use crate::cluster::observer::Observer;
use crate::cluster::planner::fencing;
use crate::cluster::planner::inspection::FileAccess;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::preconditions::{self, Mode};
use crate::cluster::planner::runtimes;
use crate::cluster::record::{Entry, Fence, Record};
use crate::cluster::rule::Rule;
use crate::etcd::Etcd;
use crate::runtime::FileOwner;
use crate::runtime::{File, Item};
use crate::support::{UserError, boxed};
use anyhow::{Result, bail, ensure};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// After so many failed requests for the lease, the fence alone decides.
const MOST_FAILED_GRANTS: u32 = 3;
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Lock {
    observer: Arc<Observer>,
    mode: Mode,
    /// Keeps the other resources of this process waiting.
    queue_position: Option<OwnedMutexGuard<()>>,
    lease: LeaseState,
    failed_grants: u32,
    fences_checked: Option<Moment>,
    claim: Option<Claim>,
}

enum LeaseState {
    None,
    Held(Lease),
    /// It may have expired, and its next holder need not have raised the fence yet.
    Lost,
}

/// This run's fence and record.
struct Claim {
    fence: Fence,
    record: Record,
    is_on_hosts: bool,
}

impl Lock {
    pub fn new(observer: Arc<Observer>, mode: Mode) -> Self {
        Self {
            observer,
            mode,
            queue_position: None,
            lease: LeaseState::None,
            failed_grants: 0,
            fences_checked: None,
            claim: None,
        }
    }

    pub fn use_observer(&mut self, observer: Arc<Observer>) {
        self.observer = observer;
    }

    /// None until this run has prepared its fence.
    pub fn record(&self) -> Option<&Record> {
        self.claim.as_ref().map(|claim| &claim.record)
    }

    pub fn newest_record<'a>(&'a self, inventory: &'a Inventory) -> &'a Record {
        self.record().unwrap_or(&inventory.record)
    }

    /// The fence and the record, as a member's configuration directory holds them.
    pub fn items(&self) -> Vec<(String, Item)> {
        self.claim.iter().flat_map(|claim| [claim.fence.item()].into_iter().chain(claim.record.items())).collect()
    }

    /// False if the run has only now got the lock, so that `inventory` may be out of date.
    #[boxed]
    pub async fn acquire(&mut self, inventory: &Inventory, stop: &CancellationToken) -> Result<bool> {
        let mut is_current = true;
        if self.queue_position.is_none() {
            let position =
                stop.run_until_cancelled(self.observer.env.process().queue_for(&inventory.record.incarnation)).await;
            self.queue_position = Some(position.ok_or_else(|| interrupted("the wait for another resource"))?);
            is_current = false;
        }
        if matches!(&self.lease, LeaseState::Held(lease) if !lease.is_held()) {
            (self.lease, is_current) = (LeaseState::Lost, false);
        }
        let observation = &inventory.observation;
        let can_grant = !observation.bootstrapping && observation.alarms().is_empty();
        if let Some(etcd) = self.observer.any_serving(observation).filter(|_| can_grant)
            && !self.has_lease()
        {
            // Once this run has raised the fence, whoever holds the lease must stop, and is not worth waiting for.
            let waits = self.claim.is_none() || matches!(self.lease, LeaseState::Lost);
            is_current &= !self.request_lease(&etcd, waits, stop).await? || !waits;
        }
        if !is_current {
            self.observer.cache.check_records_again();
        }
        Ok(is_current)
    }

    /// Whether anything may have changed meanwhile.
    async fn request_lease(&mut self, etcd: &Etcd, waits: bool, stop: &CancellationToken) -> Result<bool> {
        const REASON: &str = "another run to release the lock";
        let mut poller = Poller::default();
        loop {
            match Lease::request(etcd, &self.observer).await {
                Grant::Granted(lease) => {
                    self.lease = LeaseState::Held(lease);
                    return Ok(true);
                }
                Grant::HeldByAnother
                    if matches!(self.mode, Mode::Repair { .. }) && !matches!(self.lease, LeaseState::Lost) =>
                {
                    ensure!(
                        self.observer.may_have_left_a_lease.load(Ordering::Relaxed),
                        preconditions::superseded("another run holds the lease")
                    );
                    let detail =
                        "etcd answered a request for the lease too late, and that lease may not have expired yet";
                    bail!(UserError {
                        summary: "An earlier lease has not expired",
                        ..preconditions::superseded(detail)
                    });
                }
                Grant::HeldByAnother if !waits => return Ok(false),
                Grant::HeldByAnother => drop(poller.wait(REASON, stop).await?),
                // The holder may be restarting the very member that was asked.
                Grant::Failed if poller.has_waited() => return poller.wait(REASON, stop).await.map(|_| true),
                Grant::Failed => {
                    self.failed_grants += 1;
                    return Ok(self.failed_grants < MOST_FAILED_GRANTS);
                }
            }
        }
    }

    pub fn has_lease(&self) -> bool {
        matches!(self.lease, LeaseState::Held(_))
    }

    /// For when the cluster that granted the lease has been replaced.
    pub fn forget_lease(&mut self) {
        self.lease = LeaseState::None;
    }

    pub async fn release(&mut self) {
        if let LeaseState::Held(lease) = std::mem::replace(&mut self.lease, LeaseState::None) {
            lease.release().await;
        }
        self.queue_position = None;
    }

    /// Fails if the inventory shows a newer run.
    pub fn check_fences(&mut self, inventory: &Inventory) -> Result<()> {
        self.fences_checked = Some(Moment::now(&*self.observer.env));
        // The lease may be the newer run's by now, so it is left to expire.
        self.fail_if_superseded(inventory).inspect_err(|_| self.lease = LeaseState::None)?;
        if let Some(claim) = &mut self.claim {
            claim.is_on_hosts &= !fencing::is_overwritten(&claim.fence, inventory);
        }
        Ok(())
    }

    fn fail_if_superseded(&self, inventory: &Inventory) -> Result<()> {
        if self.claim.as_ref().is_some_and(|claim| fencing::is_superseded(&claim.fence, inventory)) {
            let detail = "The hosts show a newer run than this one, which therefore stops. Plan again once the other has finished.";
            bail!(preconditions::superseded(detail));
        }
        Ok(())
    }

    /// Whether another run may have begun unnoticed, because this one was suspended or cut off for a while.
    pub fn may_have_lapsed(&self) -> bool {
        match &self.lease {
            LeaseState::Held(lease) => !lease.is_held(),
            _ => self.fences_checked.is_some_and(|checked| !checked.is_recent(&*self.observer.env)),
        }
    }

    /// Comes just before a change that is hard to undo, in case this run has been suspended since its last inventory.
    #[boxed]
    pub async fn confirm(&self) -> Result<()> {
        if self.may_have_lapsed() {
            self.observer.cache.check_records_again();
            self.fail_if_superseded(&self.observer.take_inventory(self.record()).await?)?;
        }
        Ok(())
    }

    /// Raises the generation on every host that answers. Nothing changes before this.
    pub async fn raise_fence(&mut self, inventory: &Inventory) -> Result<()> {
        self.prepare_fence(inventory);
        if let Some(claim) = self.claim.as_ref().filter(|claim| !claim.is_on_hosts) {
            self.write_to_hosts(inventory, claim.record.entries.iter().collect(), &self.items()).await?;
            self.claim.iter_mut().for_each(|claim| claim.is_on_hosts = true);
        }
        Ok(())
    }

    /// Like `raise_fence`, but the next write of the record takes the fence to the hosts.
    pub fn prepare_fence(&mut self, inventory: &Inventory) {
        let (observer, is_apply) = (self.observer.clone(), self.mode == Mode::Apply);
        let claim = self.claim(inventory);
        let before = claim.record.clone();
        if is_apply {
            observer.actor.note_apply(&mut claim.record, observer.env.now());
        }
        if claim.record != before {
            claim.record.serial += u64::from(claim.is_on_hosts);
            claim.is_on_hosts = false;
        }
    }

    /// The hosts of a new cluster get the fence with each member's files, before its container is made.
    pub fn leave_fence_to_first_files(&mut self) {
        self.claim.iter_mut().for_each(|claim| claim.is_on_hosts = true);
    }

    fn claim(&mut self, inventory: &Inventory) -> &mut Claim {
        let has_lease = self.has_lease();
        self.claim.get_or_insert_with(|| {
            let record = Record { generation: inventory.generation() + 1, ..inventory.record.clone() };
            let applied_index = inventory.observation.statuses.values().map(|status| status.applied).max();
            let fence = Fence::new(&record.incarnation, record.generation, applied_index.filter(|_| has_lease));
            Claim { fence, record, is_on_hosts: false }
        })
    }

    /// Names the hosts of new members in the record before any container is made on them, so that the next run finds
    /// what a kill leaves there. The apply may still be refused, so this does not count as one yet.
    pub async fn announce_candidates(&mut self, inventory: &Inventory) -> Result<()> {
        let record = self.newest_record(inventory);
        let is_listed =
            |member: &&Member| record.entries.iter().chain(&record.candidates).any(|old| member.has_key(&old.key));
        let new = self.observer.actor.wanted.iter().filter(|member| !is_listed(member));
        let candidates: Vec<_> = new.map(|member| self.observer.new_entry(member)).collect();
        if !candidates.is_empty() && Rule::NewHostsAreAnnounced.holds() {
            self.claim(inventory);
            self.update_record(inventory, |record| record.candidates.extend(candidates)).await?;
        }
        Ok(())
    }

    /// The same for the runtimes that these members are about to move to.
    pub async fn announce_runtimes(&mut self, inventory: &Inventory, members: &[&Member]) -> Result<()> {
        self.claim(inventory);
        self.update_record(inventory, |record| runtimes::announce(record, members)).await
    }

    /// Changes the record on every host that answers, those that the change takes out of it included.
    pub async fn update_record(&mut self, inventory: &Inventory, change: impl FnOnce(&mut Record)) -> Result<()> {
        let Some(Claim { fence, record: old, is_on_hosts }) = &self.claim else { return Ok(()) };
        let mut record = old.clone();
        change(&mut record);
        if record == *old {
            return Ok(());
        }
        record.serial += 1;
        let dropped = old.entries.iter().filter(|entry| record.entry(&entry.key).is_none());
        // The host of a joining member gets the record with its first files.
        let has_config_dir = |entry: &&Entry| old.entry(&entry.key).is_some() || record.restored != old.restored;
        let entries = record.entries.iter().filter(has_config_dir).chain(dropped).collect();
        let items: Vec<_> = (!is_on_hosts).then(|| fence.item()).into_iter().chain(record.items()).collect();
        self.write_to_hosts(inventory, entries, &items).await?;
        self.claim = Some(Claim { fence: fence.clone(), record, is_on_hosts: true });
        Ok(())
    }

    /// A host with a full disk must not block its own replacement, so half of those that answer are enough.
    #[boxed]
    async fn write_to_hosts(
        &self,
        inventory: &Inventory,
        entries: Vec<&Entry>,
        items: &[(String, Item)],
    ) -> Result<()> {
        self.confirm().await?;
        let is_writable = |entry: &&Entry| match inventory.inspections.get(&entry.key) {
            // A host with no image at all has been reinstalled, and offers no way to write.
            Some(inspection) if inspection.file_access == FileAccess::NoImage => false,
            Some(inspection) => {
                !inspection.name_taken || inspection.foreign_record(&inventory.record.incarnation).is_none()
            }
            None => inventory.observation.member(&entry.key).is_none_or(|member| member.host_state.is_ok()),
        };
        let writes = entries.into_iter().filter(is_writable).map(async |entry| {
            let container = inventory.inspections.get(&entry.key).and_then(|inspection| inspection.container.as_ref());
            let (files, config_dir) = (self.observer.files(entry, container), entry.key.config_dir());
            // The record has a second copy in case one is cut off, and this way it can be written on a full disk.
            timeout(WRITE_TIMEOUT, files.overwrite(&config_dir, items, FileOwner::ROOT)).await??;
            self.observer.cache.note_written(&entry.key, files_among(&config_dir, items));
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

/// The files among the items of a directory, by their path on the host.
pub(super) fn files_among(directory: &str, items: &[(String, Item)]) -> BTreeMap<String, File> {
    let file = |(name, item): &(String, Item)| match item {
        Item::File(file) => Some((format!("{directory}/{name}"), file.clone())),
        Item::Directory => None,
    };
    items.iter().filter_map(file).collect()
}
