//! Supervises one cluster: observes it, repairs what an apply would, and optionally defragments it.

use super::backoff::{Backoff, again_after_panics};
use super::metrics::Metrics;
use crate::backup::{Recipients, StorageLocation};
use crate::cli::state::Cluster;
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::cluster::planner::defragment::Defragment;
use crate::cluster::planner::divergence::{self, Compare};
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::key_loading::{self, IfLost};
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::planner::{Decision, DesiredState, Goal, History, Note, plan};
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::defragment::defragment;
use crate::cluster::record::Owner;
use crate::env::Env;
use crate::etcd::Alarm;
use crate::support::{ErrorKind, UserError, now};
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

/// Certificate files are reread less often than the rest, because reading them is most of the load on the hosts.
const REREAD_FILES_INTERVAL: Duration = Duration::from_secs(30);
const REPAIR_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct SupervisorSettings {
    pub interval: Duration,
    pub compare_interval: Duration,
    pub snapshots: Option<StorageLocation>,
    pub archive: Option<StorageLocation>,
    pub recipients: Recipients,
    pub snapshot_interval: Duration,
    pub keep: Option<usize>,
    /// In bytes.
    pub defragment_above_bytes: Option<i64>,
}

/// What is kept of one resource from one check to the next.
struct ResourceStatus {
    repairs: Backoff,
    defragmentations: Backoff,
    compared: Instant,
    /// These two are what was last logged, so that it is not logged at every check.
    reason_not_to_repair: Option<&'static str>,
    diverged: Vec<String>,
    /// Each member's file size and bytes in use, before a space alarm was last dealt with. Until they change, nothing new can be done.
    sizes_under_alarm: Option<Vec<(i64, i64)>>,
}

impl ResourceStatus {
    fn new() -> Self {
        Self {
            repairs: Backoff::default(),
            defragmentations: Backoff::default(),
            compared: Instant::now(),
            reason_not_to_repair: None,
            diverged: vec![],
            sizes_under_alarm: None,
        }
    }
}

pub struct ClusterSupervisor {
    pub(super) address: String,
    /// One for the cluster's resource, then one for each of its member resources.
    pub(super) observers: Vec<(Arc<Observer>, Mode)>,
    pub(super) settings: SupervisorSettings,
    pub(super) metrics: Arc<Metrics>,
    pub(super) stop: CancellationToken,
}

impl ClusterSupervisor {
    pub fn new(
        env: &Arc<dyn Env>,
        cluster: Cluster,
        settings: SupervisorSettings,
        metrics: Arc<Metrics>,
        stop: CancellationToken,
    ) -> Self {
        let observers = cluster.repairers(env);
        Self { address: cluster.address, observers, settings, metrics, stop }
    }

    /// Repairs and backups run concurrently, so that a long snapshot does not delay a repair.
    pub async fn run(self) {
        let (address, pause, stop) = (&self.address, self.settings.interval, &self.stop);
        tokio::join!(
            again_after_panics(address, pause, stop, || self.watch()),
            again_after_panics(address, pause, stop, || self.back_up()),
            again_after_panics(address, pause, stop, || self.archive()),
        );
    }

    async fn watch(&self) {
        let mut ticks = tokio::time::interval(self.settings.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut statuses: Vec<_> = self.observers.iter().map(|_| ResourceStatus::new()).collect();
        let mut files_read = Instant::now();
        while self.stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let reread = files_read.elapsed() >= REREAD_FILES_INTERVAL;
            if reread {
                files_read = Instant::now();
            }
            for ((observer, mode), status) in self.observers.iter().zip(&mut statuses) {
                if reread {
                    observer.cache.forget_all()
                } else {
                    observer.cache.forget_data()
                }
                match self.check_and_repair(observer, *mode, status).await {
                    Err(_) if self.stop.is_cancelled() => return,
                    Err(error) if UserError::kind_of(&error) == ErrorKind::Superseded => {
                        tracing::info!("{}: not repairing: {error:#}", self.address);
                    }
                    Err(error) => {
                        let pause = status.repairs.fail(self.settings.interval);
                        tracing::error!("{}: repair failed, next try in {pause:?}: {error:#}", self.address);
                        self.metrics.repaired(&self.address, false, status.repairs.failures == 1);
                    }
                    Ok(()) => {}
                }
            }
            self.metrics.set_failing(&self.address, statuses.iter().any(|status| status.repairs.failures > 0));
        }
    }

    /// A large database is hashed for the cluster's own resource only, which leaves a note for the others.
    async fn observe(&self, observer: &Observer, status: &mut ResourceStatus) -> Result<Inventory> {
        let mut inventory = observer.take_inventory(None).await?;
        let is_quick = divergence::is_quick_to_hash(&inventory.observation);
        if status.compared.elapsed() >= if is_quick { REREAD_FILES_INTERVAL } else { self.settings.compare_interval } {
            observer.forget_hashes();
            inventory.observation.hashes.clear();
        }
        let is_cluster = observer.actor.owner == Owner::Cluster;
        if observer.compare_data(&mut inventory, if is_cluster { Compare::Always } else { Compare::IfCheap }).await {
            status.compared = Instant::now();
        }
        let diverged = inventory.observation.diverged_members();
        for name in diverged.iter().filter(|name| is_cluster && !status.diverged.contains(name)) {
            tracing::error!("{}: the data of {name} differs from that of other members", self.address);
            self.metrics.found_divergence(&self.address);
        }
        status.diverged = diverged;
        Ok(inventory)
    }

    /// Observes and repairs the members of one resource. The cluster's own resource also reports the metrics, and defragments.
    async fn check_and_repair(&self, observer: &Arc<Observer>, mode: Mode, status: &mut ResourceStatus) -> Result<()> {
        let Some(inventory) = self.stop.run_until_cancelled(self.observe(observer, status)).await.transpose()? else {
            return Ok(());
        };
        let (is_cluster, backoff) = (observer.actor.owner == Owner::Cluster, &mut status.repairs);
        let reason_not_to_repair = mode.reason_to_yield(&inventory, &observer.actor);
        if is_cluster {
            self.metrics.observed(
                &self.address,
                &Report::in_detail(&observer.actor, &inventory, &[]),
                reason_not_to_repair.is_some(),
            );
        }
        let was_reported =
            std::mem::replace(&mut status.reason_not_to_repair, reason_not_to_repair) == reason_not_to_repair;
        if let Some(reason) = reason_not_to_repair {
            if !was_reported {
                tracing::warn!("{}: not repairing: {reason}", self.address);
            }
            return Ok(());
        }
        let unhealthy = inventory
            .observation
            .observed_members
            .iter()
            .filter(|member| !member.runs() || inventory.observation.status_at(member).is_none());
        unhealthy.for_each(|observed| backoff.notice_unhealthy(&observed.key.name));
        let mut reconciler = Reconciler::with_observer(observer.clone(), mode, &self.stop);
        let actor = match key_loading::is_needed(&observer.actor) {
            true => &key_loading::load(&observer.actor, Some(&inventory), IfLost::Refuse, now())
                .unwrap_or(observer.actor.clone()),
            false => &observer.actor,
        };
        match plan(&DesiredState::of(actor, now()), &inventory.observation, &History::default()) {
            Decision::Done => {
                *backoff = Backoff::default();
                if is_cluster && status.defragmentations.is_over() {
                    self.defragment(&mut reconciler, &inventory, status).await;
                }
            }
            _ if backoff.is_over() => {
                observer.forget_hashes();
                let outcome = reconciler.update(None, REPAIR_LIMIT).await;
                // A run that has loaded keys has worked with a cache of its own.
                observer.cache.forget_all();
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
    async fn defragment(&self, reconciler: &mut Reconciler, inventory: &Inventory, status: &mut ResourceStatus) {
        let sizes = inventory.observation.statuses.values().map(|member| (member.db_size, member.db_in_use));
        let sizes = inventory.observation.has_alarm(Alarm::NoSpace).then(|| sizes.collect::<Vec<_>>());
        if sizes.is_some() && sizes == status.sizes_under_alarm {
            return;
        }
        let is_due = |which: &Defragment| {
            let desired =
                DesiredState { goal: Goal::Defragment(*which), ..DesiredState::of(&reconciler.observer.actor, now()) };
            matches!(plan(&desired, &inventory.observation, &History::default()), Decision::Do(_))
        };
        let cause = match self.settings.defragment_above_bytes.map(Defragment::IfFree) {
            None => "Without --defragment, no member is defragmented.",
            Some(which) if !is_due(&which) => "No member is defragmented while a voter is down.",
            Some(which) => match defragment(reconciler, which).await {
                Ok(members) => {
                    self.metrics.defragmented(&self.address, members);
                    "Defragmenting has made no room, because keys and their history fill the quota."
                }
                Err(error) => {
                    let pause = status.defragmentations.fail(self.settings.interval);
                    return tracing::error!("{}: defragmenting failed, next try in {pause:?}: {error:#}", self.address);
                }
            },
        };
        // These are the sizes from before the round, so that a compaction during the round leads to another.
        let has_alarm = reconciler.last.as_ref().unwrap_or(inventory).observation.has_alarm(Alarm::NoSpace);
        status.sizes_under_alarm = sizes.filter(|_| has_alarm);
        if !has_alarm {
            return status.defragmentations = Backoff::default();
        }
        status.defragmentations.fail(self.settings.interval);
        let note = Note::Alarm(Alarm::NoSpace.name().into());
        tracing::error!("{}: {}. {cause} {note}", self.address, note.summary());
    }
}
