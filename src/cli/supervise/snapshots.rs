//! Takes one cluster's snapshots at intervals.

use super::backoff::Backoff;
use super::reconcile::ClusterSupervisor;
use crate::backup::{SnapshotSet, Time, Verified};
use crate::support::{Timestamp, now};
use std::time::Duration;
use tokio::time::Instant;

impl ClusterSupervisor {
    /// The age counts from the newest snapshot that is there, so that restarting the supervisor does not cause an extra
    /// snapshot.
    pub(super) async fn back_up(&self) {
        let (Some(location), (observer, _)) = (self.settings.snapshots.clone(), &self.observers[0]) else { return };
        let (incarnation, recipients) = (observer.actor.spec.incarnation.clone(), self.settings.recipients.clone());
        let snapshots = SnapshotSet { location, incarnation, recipients };
        let mut newest: Option<Timestamp> =
            self.stop.run_until_cancelled(snapshots.newest()).await.and_then(Result::ok).flatten().map(Time::seconds);
        let (mut backoff, verified) = (Backoff::default(), Verified::default());
        loop {
            self.metrics.set_snapshot_time(&self.address, newest);
            let age =
                newest.map_or(Duration::MAX, |newest| Duration::from_secs((now() - newest).max(0).unsigned_abs()));
            let due = (Instant::now() + self.settings.snapshot_interval.saturating_sub(age))
                .max(backoff.until.unwrap_or(Instant::now()));
            if self.stop.run_until_cancelled(tokio::time::sleep_until(due)).await.is_none() {
                return;
            }
            let take = async {
                let source = self
                    .stop
                    .run_until_cancelled(observer.snapshot_source())
                    .await
                    .ok_or(anyhow::anyhow!("interrupted"))??;
                let taken = snapshots.add(&source.client()?, &self.stop, |_, _| {}).await?;
                tracing::info!("{}: saved {}", self.address, taken.location);
                newest = Some(taken.taken_at.seconds());
                let Some(keep) = self.settings.keep else { return Ok(()) };
                self.stop.run_until_cancelled(snapshots.prune(&taken, keep, &verified)).await.unwrap_or(Ok(()))
            };
            let outcome = take.await;
            self.metrics.snapshotted(&self.address, outcome.is_ok());
            match outcome {
                Ok(()) => backoff = Backoff::pause(self.settings.snapshot_interval.min(Duration::from_secs(1))),
                Err(error) => tracing::error!(
                    "{}: snapshot failed, next try in {:?}: {error:#}",
                    self.address,
                    backoff.fail(self.settings.interval)
                ),
            }
        }
    }
}
