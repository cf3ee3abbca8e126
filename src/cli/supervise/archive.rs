//! Keeps one cluster's archive: records its changes through any failure, and adds snapshots at intervals.

use super::backoff::Backoff;
use super::reconcile::ClusterSupervisor;
use crate::backup::archive::{Archive, Ending, Progress, Recorder};
use crate::backup::{Time, Verified};
use crate::cluster::observer::{Observer, connect};
use crate::etcd::Etcd;
use anyhow::{Context, Result};
use std::time::Duration;
use tokio::sync::watch;

/// Short, because every moment without a watch adds to the lag.
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

/// What the task that records changes shares with the one that adds snapshots.
struct Shared {
    archive: Archive,
    newest_snapshot: watch::Sender<Option<Time>>,
    /// While it is false, the archive may be unmounted or hold another history, so it gets no further snapshot.
    is_recording: watch::Sender<bool>,
    verified: Verified,
}

impl ClusterSupervisor {
    pub(super) async fn archive(&self) {
        let Some(parent) = &self.settings.archive else { return };
        let archive = Archive::of_cluster(parent, &self.observer().actor.spec.incarnation);
        self.metrics.archive_started(&self.address);
        let shared = Shared {
            archive,
            newest_snapshot: watch::Sender::new(None),
            is_recording: watch::Sender::new(false),
            verified: Verified::default(),
        };
        tokio::join!(self.record_changes(&shared), self.add_snapshots(&shared));
    }

    fn observer(&self) -> &Observer {
        &self.observers[0].0
    }

    async fn record_changes(&self, shared: &Shared) {
        let Shared { archive, newest_snapshot, is_recording, .. } = shared;
        let mut recorder = Recorder::new(archive.clone(), self.settings.recipients.clone());
        let (mut complaint, mut failed_snapshots) = (String::new(), Backoff::default());
        let mut comparisons = Backoff::default();
        while !self.stop.is_cancelled() {
            let mut pause = RECONNECT_PAUSE;
            let ending = self.follow(&mut recorder, is_recording, &mut comparisons).await;
            is_recording.send_replace(false);
            let outcome = match ending {
                Ok(Ending::Stopped) => return,
                Ok(ending) => match self.start_anew(&mut recorder, ending).await {
                    Ok(time) => {
                        (pause, failed_snapshots) = (Duration::ZERO, Backoff::default());
                        newest_snapshot.send_replace(Some(time));
                        // After a restore nothing is pruned, so that the history before it stays for a while.
                        if ending == Ending::NoSnapshot { Ok(()) } else { self.prune(shared).await }
                    }
                    Err(error) => {
                        pause = failed_snapshots.fail(RECONNECT_PAUSE);
                        Err(error)
                    }
                },
                Err(error) => Err(error),
            };
            if let Err(error) = outcome.map_err(|error| format!("{error:#}"))
                && error != complaint
                && !self.stop.is_cancelled()
            {
                tracing::warn!("{}: archiving is interrupted, and is tried again: {error}", self.address);
                complaint = error;
            }
            self.stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// A watch reads past changes from its member's database, so that member's data must not have diverged. If the
    /// supervisor's last check found no diverged member, any member will do. Otherwise this function compares the
    /// members itself, with a backoff, because a comparison puts load on them.
    async fn member_to_watch(&self, comparisons: &mut Backoff) -> Result<Etcd> {
        let observer = self.observer();
        while !self.metrics.has_no_divergence(&self.address) {
            if comparisons.is_over() {
                let source = observer.snapshot_source().await;
                comparisons.fail(RECONNECT_PAUSE);
                return source;
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
        *comparisons = Backoff::default();
        connect(observer.env.clone(), &observer.actor.spec).await
    }

    async fn follow(
        &self,
        recorder: &mut Recorder,
        is_recording: &watch::Sender<bool>,
        comparisons: &mut Backoff,
    ) -> Result<Ending> {
        let Some(etcd) = self.stop.run_until_cancelled(self.member_to_watch(comparisons)).await else {
            return Ok(Ending::Stopped);
        };
        let on_progress = |progress| match progress {
            Progress::Found(time) => self.metrics.archived(&self.address, time),
            Progress::Stored(time) => {
                self.metrics.archived(&self.address, time);
                is_recording.send_replace(true);
            }
        };
        recorder.follow(&etcd?.client()?, &self.stop, on_progress).await
    }

    /// Gives the time of the snapshot.
    async fn start_anew(&self, recorder: &mut Recorder, ending: Ending) -> Result<Time> {
        let source =
            self.stop.run_until_cancelled(self.observer().snapshot_source()).await.context("interrupted")??;
        let saved = recorder.start_anew(&source.client()?, &self.stop).await;
        self.metrics.snapshotted(&self.address, saved.is_ok());
        let saved = saved?;
        if let Ending::Compacted { after } = ending {
            tracing::error!(
                "{}: the archive has a gap between the revisions {after} and {}, as etcd compacted those changes before they \
                 were archived",
                self.address,
                saved.revision
            );
            self.metrics.archive_has_gap(&self.address);
        }
        tracing::info!("{}: archiving from {}", self.address, saved.location);
        Ok(saved.taken_at)
    }

    /// The age counts from the newest snapshot that is there. The first one is the recorder's.
    async fn add_snapshots(&self, shared: &Shared) {
        let Shared { archive, newest_snapshot: newest, is_recording, .. } = shared;
        let (mut backoff, mut changes) = (Backoff::default(), newest.subscribe());
        while !self.stop.is_cancelled() {
            let known = *changes.borrow_and_update();
            if self.settings.snapshots.is_none() {
                self.metrics.set_snapshot_time(&self.address, known.map(Time::seconds));
            }
            let age = known.map(|known| Duration::from_millis((Time::now().0 - known.0).max(0).unsigned_abs()));
            let wait = age.map_or(Duration::ZERO, |age| self.settings.snapshot_interval.saturating_sub(age));
            let due = backoff.until.into_iter().fold(tokio::time::Instant::now() + wait, Ord::max);
            let is_due = async {
                tokio::time::sleep_until(due).await;
                if known.is_some() {
                    is_recording.subscribe().wait_for(|is_recording| *is_recording).await.ok();
                }
            };
            tokio::select! {
                () = is_due => {}
                _ = changes.changed() => continue,
                () = self.stop.cancelled() => return,
            }
            let outcome = match known {
                Some(_) => self.add_snapshot(shared).await,
                None => match self.stop.run_until_cancelled(archive.newest_snapshot()).await {
                    Some(Ok(Some(found))) => {
                        newest.send_modify(|known| *known = (*known).max(Some(found)));
                        Ok(())
                    }
                    // The recorder reports a store that is away.
                    _ => Ok(()),
                },
            };
            match outcome {
                Ok(()) => backoff = Backoff::pause(self.settings.snapshot_interval.min(self.settings.interval)),
                Err(error) => {
                    let pause = backoff.fail(self.settings.interval);
                    tracing::error!(
                        "{}: the archive's snapshot failed, next try in {pause:?}: {error:#}",
                        self.address
                    );
                }
            }
        }
    }

    async fn add_snapshot(&self, shared: &Shared) -> Result<()> {
        let Shared { archive, newest_snapshot: newest, .. } = shared;
        let add = async {
            let source =
                self.stop.run_until_cancelled(self.observer().snapshot_source()).await.context("interrupted")??;
            archive.add_snapshot(&source.client()?, &self.settings.recipients, &self.stop).await
        };
        let (_, saved) = add.await.inspect_err(|_| self.metrics.snapshotted(&self.address, false))?;
        self.metrics.snapshotted(&self.address, true);
        tracing::info!("{}: saved {}", self.address, saved.location);
        newest.send_replace(Some(saved.taken_at));
        self.prune(shared).await
    }

    async fn prune(&self, Shared { archive, verified, .. }: &Shared) -> Result<()> {
        let Some(keep) = self.settings.keep else { return Ok(()) };
        self.stop.run_until_cancelled(archive.prune(keep, verified)).await.unwrap_or(Ok(()))
    }
}
