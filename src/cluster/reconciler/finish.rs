//! Notes in the record that a run's work is done, with what other actors need to know of its members.

use super::{Mode, Reconciler};
use crate::cluster::config::MemberKey;
use crate::cluster::observer::Inventory;
use crate::cluster::record::{Entry, Owner, Phase};
use crate::support::boxed;
use anyhow::{Context, Result};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::time::Duration;

impl Reconciler {
    #[boxed]
    pub(super) async fn finish(&mut self) -> Result<()> {
        let mut inventory = self.last.clone().context("nothing was observed")?;
        if self.mode == Mode::Apply && self.must_write_record(&inventory) {
            while !self.acquire_lock(&inventory).await? {
                inventory = self.take_inventory().await?;
            }
            self.raise_fence(&inventory).await?;
        }
        let Some(mut finished) = self.lock.record().cloned() else { return Ok(()) };
        self.discard_staged(&inventory).await;
        let mut mount_points = self.mount_points(&inventory).await;
        (finished.phase, finished.staging, finished.cluster_id) = (Phase::Live, None, inventory.record.cluster_id);
        finished.candidates.clear();
        // Only the one that this apply added is still needed, in case its state is never saved.
        if self.mode == Mode::Apply && self.actor().owner == Owner::Cluster {
            let earlier = finished.fallback_certificates.len().saturating_sub(usize::from(self.actor().changes_ca()));
            finished.fallback_certificates.drain(..earlier);
        }
        for entry in finished.entries.iter_mut().filter(|entry| self.actor().owns(entry)) {
            *entry = self.with_current_route(entry);
            entry.joining = false;
            entry.mount_point = mount_points.remove(&entry.key).or(entry.mount_point.take());
            if let Some(Ok(host_state)) = inventory.observation.member(&entry.key).map(|observed| &observed.host_state)
            {
                (entry.trust, entry.peer_certificate) = (
                    host_state.process.as_ref().map(|process| process.trust.clone()),
                    host_state.peer_certificate.clone(),
                );
            }
        }
        self.update_record(&inventory, |record| *record = finished).await?;
        if let Some((last, record)) = self.last.as_mut().zip(self.lock.record()) {
            (last.record, last.observation.bootstrapping) = (record.clone(), false);
        }
        Ok(())
    }

    /// Whether the record must change even if the apply had no step to take.
    fn must_write_record(&self, inventory: &Inventory) -> bool {
        let (actor, record) = (self.actor(), &inventory.record);
        let is_outdated = |entry: &Entry| {
            let is_unannounced = record.applied_by(&entry.owner) == 0 || entry.resource_id != actor.resource_id;
            let current = self.with_current_route(entry);
            entry.owner != Owner::Cluster
                && (is_unannounced || current.host_keys != entry.host_keys || current.route != entry.route)
        };
        let mut own = record.entries.iter().filter(|entry| actor.owns(entry));
        actor.changes_repairs() || own.any(|entry| entry.joining || is_outdated(entry))
    }

    fn with_current_route(&self, entry: &Entry) -> Entry {
        let Some(member) = self.actor().wanted_member(&entry.key) else { return entry.clone() };
        let Entry { route, client_url, host_keys, .. } = self.new_entry(&member);
        Entry { route, client_url, host_keys, ..entry.clone() }
    }

    /// Of the members that have data, where Docker lets that be found out. Rootless Docker does not.
    async fn mount_points(&self, inventory: &Inventory) -> BTreeMap<MemberKey, String> {
        let own = inventory
            .inspections
            .values()
            .filter(|(entry, inspection)| self.actor().owns(entry) && inspection.has_data());
        let found = own.map(async |(entry, _)| {
            let docker = self.observer.docker(entry);
            let files = self.files(&docker, &entry.key);
            let found = tokio::time::timeout(Duration::from_secs(5), files.mount_point_of(&entry.key.data_dir)).await;
            let found = found.ok()?.inspect_err(|error| tracing::warn!("no mount point for {}: {error:#}", entry.key));
            Some((entry.key.clone(), found.ok()??))
        });
        join_all(found).await.into_iter().flatten().collect()
    }

    /// After a failure, takes this run's candidates off the record. Its helper containers have been removed by then,
    /// unless it was interrupted.
    pub(super) async fn withdraw_candidates(&mut self, inventory: &Inventory) -> Result<()> {
        let (observer, is_interrupted) = (self.observer.clone(), self.stop.is_cancelled());
        let is_clean = |entry: &Entry| !is_interrupted && observer.actor.wanted_member(&entry.key).is_some();
        self.update_record(inventory, |record| record.candidates.retain(|entry| !is_clean(entry))).await
    }
}
