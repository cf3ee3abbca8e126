//! Looks after one cluster: observes it, repairs what an apply would, and does the optional chores.

use super::metrics::Metrics;
use crate::backup::{SnapshotSet, StorageLocation};
use crate::cli::state::Cluster;
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::planner::{Decision, DesiredState, History, plan};
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::defragment::defragment;
use crate::env::Env;
use crate::support::{ErrorKind, Timestamp, UserError, now};
use anyhow::Result;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

/// Reading every certificate file costs the hosts far more than the rest of a look.
const FILES_EVERY: Duration = Duration::from_secs(30);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
const REPAIR_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct SupervisorSettings {
    pub interval: Duration,
    pub snapshots: Option<StorageLocation>,
    pub snapshot_interval: Duration,
    pub keep: Option<usize>,
    /// In bytes.
    pub defragment_above: Option<i64>,
}

/// Doubles the pause after each failure in a row.
#[derive(Default)]
struct Backoff {
    failures: u32,
    until: Option<Instant>,
    /// The members that have been unwell since the failures began.
    unwell: BTreeSet<String>,
}

impl Backoff {
    fn is_over(&self) -> bool {
        self.until.is_none_or(|until| until <= Instant::now())
    }

    /// A new fault does not wait out the pause that an old one has earned.
    fn notice_unwell(&mut self, member: &str) {
        if self.unwell.insert(member.into()) {
            self.until = None;
        }
    }

    fn fail(&mut self, first: Duration) -> Duration {
        let pause = first.saturating_mul(2 << self.failures.min(10)).min(LONGEST_BACKOFF);
        (self.failures, self.until) = (self.failures + 1, Some(Instant::now() + pause));
        pause
    }
}

pub struct ClusterSupervisor {
    address: String,
    /// The cluster's own first, then those of its member resources.
    observers: Vec<(Arc<Observer>, Mode)>,
    duties: SupervisorSettings,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
}

impl ClusterSupervisor {
    pub fn new(
        env: &Arc<dyn Env>,
        cluster: Cluster,
        duties: SupervisorSettings,
        metrics: Arc<Metrics>,
        stop: CancellationToken,
    ) -> Self {
        let observers = cluster
            .actors()
            .into_iter()
            .map(|(actor, applied)| {
                (
                    Arc::new(Observer::new(env.clone(), actor)),
                    Mode::Repair { applied, cluster_applied: cluster.applied },
                )
            })
            .collect();
        Self { address: cluster.address, observers, duties, metrics, stop }
    }

    /// A long snapshot does not hold up a repair.
    pub async fn run(self) {
        tokio::join!(self.watch(), self.back_up());
    }

    async fn watch(&self) {
        let mut ticks = tokio::time::interval(self.duties.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut backoffs: Vec<_> = self.observers.iter().map(|_| (Backoff::default(), None)).collect();
        let (mut defragmenting, mut files_read) = (Backoff::default(), Instant::now());
        while self.stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let reread = files_read.elapsed() >= FILES_EVERY;
            if reread {
                files_read = Instant::now();
            }
            for (index, ((observer, mode), (backoff, reported))) in self.observers.iter().zip(&mut backoffs).enumerate()
            {
                if reread {
                    observer.cache.forget_all()
                } else {
                    observer.cache.forget_data()
                }
                match self.round(observer, *mode, (index == 0).then_some(&mut defragmenting), backoff, reported).await {
                    Err(_) if self.stop.is_cancelled() => return,
                    Err(error) if UserError::kind_of(&error) == ErrorKind::Superseded => {
                        tracing::info!("{}: standing down: {error:#}", self.address);
                    }
                    Err(error) => {
                        let pause = backoff.fail(self.duties.interval);
                        tracing::error!("{}: repair failed, next try in {pause:?}: {error:#}", self.address);
                        self.metrics.repaired(&self.address, false, backoff.failures == 1);
                    }
                    Ok(()) => {}
                }
            }
            self.metrics.set_failing(&self.address, backoffs.iter().any(|(backoff, _)| backoff.failures > 0));
        }
    }

    /// Only the cluster's own round has chores.
    async fn round(
        &self,
        observer: &Arc<Observer>,
        mode: Mode,
        chores: Option<&mut Backoff>,
        backoff: &mut Backoff,
        reported: &mut Option<&'static str>,
    ) -> Result<()> {
        let Some(inventory) = self.stop.run_until_cancelled(observer.take_inventory(None)).await.transpose()? else {
            return Ok(());
        };
        let yields = mode.reason_to_yield(&inventory, &observer.actor);
        if chores.is_some() {
            self.metrics.observed(&self.address, &Report::new(&inventory), yields.is_some());
        }
        if let Some(reason) = yields.filter(|_| std::mem::replace(reported, yields) != yields) {
            tracing::warn!("{}: standing down: {reason}", self.address);
        }
        if yields.is_some() {
            return Ok(());
        }
        *reported = None;
        let unwell = inventory
            .observation
            .observed_members
            .iter()
            .filter(|member| !member.runs() || inventory.observation.status_at(member).is_none());
        unwell.for_each(|observed| backoff.notice_unwell(&observed.key.name));
        let mut reconciler = Reconciler::with_observer(observer.clone(), mode, &self.stop);
        match plan(&DesiredState::of(&observer.actor, now()), &inventory.observation, &History::default()) {
            Decision::Done => {
                *backoff = Backoff::default();
                if let Some(chores) = chores.filter(|chores| chores.is_over()) {
                    self.defragment(&mut reconciler, &inventory, chores).await;
                }
            }
            _ if backoff.is_over() => {
                let outcome = reconciler.update(None, REPAIR_LIMIT).await;
                reconciler.take_warnings().iter().for_each(|warning| tracing::warn!("{}: {warning}", self.address));
                outcome?;
                *backoff = Backoff::default();
                if reconciler.steps_done > 0 {
                    self.metrics.repaired(&self.address, true, false);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// It has a backoff of its own, so that its failures hold up no repair.
    async fn defragment(&self, reconciler: &mut Reconciler, inventory: &Inventory, backoff: &mut Backoff) {
        let due =
            |least: &i64| crate::cluster::planner::defragment::next_member(&inventory.observation, *least).is_some();
        let Some(least) = self.duties.defragment_above.filter(due) else { return };
        match defragment(reconciler, least).await {
            Ok(()) => {
                *backoff = Backoff::default();
                self.metrics.defragmented(&self.address);
            }
            Err(error) => {
                let pause = backoff.fail(self.duties.interval);
                tracing::error!("{}: defragmenting failed, next try in {pause:?}: {error:#}", self.address);
            }
        }
    }

    /// The age counts from the newest snapshot that is there, so a restart does not take one too many.
    async fn back_up(&self) {
        let (Some(location), (observer, _)) = (self.duties.snapshots.clone(), &self.observers[0]) else { return };
        let snapshots = SnapshotSet { location, incarnation: observer.actor.spec.incarnation.clone() };
        let mut newest: Option<Timestamp> =
            self.stop.run_until_cancelled(snapshots.newest()).await.and_then(Result::ok).flatten();
        let mut backoff = Backoff::default();
        loop {
            self.metrics.set_snapshot_time(&self.address, newest);
            let age =
                newest.map_or(Duration::MAX, |newest| Duration::from_secs((now() - newest).max(0).unsigned_abs()));
            let due = (Instant::now() + self.duties.snapshot_interval.saturating_sub(age))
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
                newest = Some(taken.taken_at);
                let Some(keep) = self.duties.keep else { return Ok(()) };
                self.stop.run_until_cancelled(snapshots.prune(&taken, keep)).await.unwrap_or(Ok(()))
            };
            let outcome = take.await;
            self.metrics.snapshotted(&self.address, outcome.is_ok());
            match outcome {
                Ok(()) => {
                    backoff = Backoff {
                        until: Some(Instant::now() + self.duties.snapshot_interval.min(Duration::from_secs(1))),
                        ..Backoff::default()
                    }
                }
                Err(error) => tracing::error!(
                    "{}: snapshot failed, next try in {:?}: {error:#}",
                    self.address,
                    backoff.fail(self.duties.interval)
                ),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_fault_ends_the_pause() {
        let mut backoff = Backoff::default();
        backoff.notice_unwell("m3");
        backoff.fail(LONGEST_BACKOFF);
        backoff.notice_unwell("m3");
        assert!(!backoff.is_over());
        backoff.notice_unwell("m2");
        assert!(backoff.is_over());
    }
}
