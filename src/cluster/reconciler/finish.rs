//! Notes in the record that a run's work is done, with what other actors need to know of its members.

use super::{Engine, Mode};
use crate::cluster::config::Seat;
use crate::cluster::observer::Survey;
use crate::cluster::record::{Entry, Owner, Phase};
use crate::support::boxed;
use anyhow::{Context, Result};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::time::Duration;

impl Engine {
    #[boxed]
    pub(super) async fn finish(&mut self) -> Result<()> {
        let mut survey = self.last.clone().context("nothing was observed")?;
        if self.mode == Mode::Apply && self.must_write_record(&survey) {
            while !self.take_turn(&survey).await? {
                survey = self.look().await?;
            }
            self.claim(&survey).await?;
        }
        let Some(mut finished) = self.turn.record().cloned() else { return Ok(()) };
        self.discard_staged(&survey).await;
        let mut mount_points = self.mount_points(&survey).await;
        (finished.phase, finished.staging, finished.cluster_id) = (Phase::Live, None, survey.record.cluster_id);
        finished.candidates.clear();
        // Only the one that this apply added is still needed, in case its state is never saved.
        if self.mode == Mode::Apply && self.actor().owner == Owner::Cluster {
            let earlier = finished.fallback_certificates.len().saturating_sub(usize::from(self.actor().changes_ca()));
            finished.fallback_certificates.drain(..earlier);
        }
        for entry in finished.entries.iter_mut().filter(|entry| self.actor().owns(entry)) {
            *entry = self.with_current_route(entry);
            entry.joining = false;
            entry.mount_point = mount_points.remove(&entry.seat).or(entry.mount_point.take());
            if let Some(Ok(site)) = survey.seen.place(&entry.seat).map(|place| &place.site) {
                (entry.trust, entry.badge) =
                    (site.process.as_ref().map(|process| process.trust.clone()), site.badge.clone());
            }
        }
        self.amend(&survey, |record| *record = finished).await?;
        if let Some((last, record)) = self.last.as_mut().zip(self.turn.record()) {
            (last.record, last.seen.founding) = (record.clone(), false);
        }
        Ok(())
    }

    /// Whether the record must change even if the apply had no step to take.
    fn must_write_record(&self, survey: &Survey) -> bool {
        let (actor, record) = (self.actor(), &survey.record);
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
        let Some(member) = self.actor().wanted_member(&entry.seat) else { return entry.clone() };
        let Entry { route, client_url, host_keys, .. } = self.new_entry(&member);
        Entry { route, client_url, host_keys, ..entry.clone() }
    }

    /// Of the members that have data, where Docker lets that be found out. Rootless Docker does not.
    async fn mount_points(&self, survey: &Survey) -> BTreeMap<Seat, String> {
        let own = survey.looks.values().filter(|(entry, look)| self.actor().owns(entry) && look.has_data());
        let found = own.map(async |(entry, _)| {
            let docker = self.observer.docker(entry);
            let files = self.files(&docker, &entry.seat);
            let found = tokio::time::timeout(Duration::from_secs(5), files.mount_point_of(&entry.seat.data_dir)).await;
            let found = found.ok()?.inspect_err(|error| tracing::warn!("no mount point for {}: {error:#}", entry.seat));
            Some((entry.seat.clone(), found.ok()??))
        });
        join_all(found).await.into_iter().flatten().collect()
    }

    /// After a failure, takes this run's candidates off the record. Its helper containers have been removed by then,
    /// unless it was interrupted.
    pub(super) async fn withdraw_candidates(&mut self, survey: &Survey) -> Result<()> {
        let (observer, is_interrupted) = (self.observer.clone(), self.stop.is_cancelled());
        let is_clean = |entry: &Entry| !is_interrupted && observer.actor.wanted_member(&entry.seat).is_some();
        self.amend(survey, |record| record.candidates.retain(|entry| !is_clean(entry))).await
    }
}
