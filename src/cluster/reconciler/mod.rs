//! The loop that every change runs: observe, plan, execute, and again.

mod certificates;
mod create;
mod defragment;
mod destroy;
mod execute;
mod existing_data;
mod finish;
mod force_new_cluster;
mod interrupt;
mod lease;
mod lock;
mod ports;
mod preflight;
mod recreate;
mod restore;
mod versions;

pub use ports::{first_ports, ports_of_others, reserve_ports};

use super::Actor;
use super::config::MemberKey;
use super::config::input::Restore;
use super::observer::{Inventory, Observer};
use super::planner::{self, Decision, History, Refusal, Step, Wait};
use super::record::Phase;
use crate::ssh::{HostError, Pool};
use crate::support::{UserError, boxed, now};
use anyhow::{Result, bail};
use interrupt::{Downtime, Downtimes, interrupted};
use lock::Lock;
use preflight::Preflight;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// For etcd's "not yet": it wants five seconds of steady connections before it changes its membership.
const RETRY_TIMEOUT: Duration = Duration::from_secs(40);
/// A slow link, for the time that a database may take to reach a learner or to be opened.
const SLOWEST_BYTES_A_SECOND: i64 = 5 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Apply,
    /// Mends what the applies of these generations left, and yields to anything newer.
    Repair {
        applied: u64,
        cluster_applied: u64,
    },
}

impl Mode {
    pub fn reason_to_yield(self, inventory: &Inventory, actor: &Actor) -> Option<&'static str> {
        let Self::Repair { applied, cluster_applied } = self else { return None };
        let (record, owner) = (&inventory.record, &actor.owner);
        match record.phase {
            _ if inventory.is_replaced(actor) => Some("another cluster has taken its place"),
            Phase::Destroyed => Some("the cluster was destroyed"),
            Phase::Bootstrapping { .. } => Some("the cluster is being created"),
            _ if record.restoring.is_some() => Some("a restore is under way"),
            _ if record.applied_by(owner) > applied || record.applied > cluster_applied => {
                Some("the hosts show a newer apply than this state does")
            }
            _ => None,
        }
    }
}

enum Attempt {
    Done,
    /// Time has passed since the look, so nothing was done.
    Outdated,
    Refused(anyhow::Error),
}

pub struct Reconciler {
    pub observer: Arc<Observer>,
    mode: Mode,
    stop: CancellationToken,
    lock: Lock,
    preflight_done: Preflight,
    clocks_checked: bool,
    downtimes: Downtimes,
    /// From when a restore begins to stop the members until they have a quorum again.
    restore_downtime: Option<Downtime>,
    /// The newest look at the cluster.
    pub last: Option<Inventory>,
    warnings: Mutex<Vec<UserError>>,
    /// Log lines, from before a failed member's container was removed.
    log_excerpts: Mutex<BTreeMap<MemberKey, String>>,
    pub steps_done: usize,
}

impl Reconciler {
    pub fn new(pool: &Arc<Pool>, actor: Actor, stop: &CancellationToken) -> Self {
        Self::on(Arc::new(Observer::new(pool, actor)), Mode::Apply, stop)
    }

    pub fn on(observer: Arc<Observer>, mode: Mode, stop: &CancellationToken) -> Self {
        let (warnings, log_excerpts) = Default::default();
        Self {
            observer,
            mode,
            stop: stop.child_token(),
            lock: Lock::default(),
            preflight_done: Preflight::Not,
            clocks_checked: false,
            downtimes: Downtimes::new(),
            restore_downtime: None,
            last: None,
            warnings,
            log_excerpts,
            steps_done: 0,
        }
    }

    fn actor(&self) -> &Actor {
        &self.observer.actor
    }

    fn warn(&self, summary: &'static str, detail: String) {
        crate::support::lock(&self.warnings).push(UserError::new(summary, detail));
    }

    pub fn take_warnings(&self) -> Vec<UserError> {
        std::mem::take(&mut crate::support::lock(&self.warnings))
    }

    /// Makes a cluster that exists, or one member of it, what is wanted.
    pub async fn update(&mut self, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let work = async |reconciler: &mut Self| {
            if let Some(restore) = restore {
                reconciler.restore(restore).await?;
            }
            reconciler.converge().await?;
            reconciler.finish().await
        };
        let outcome = self.within(limit, work).await;
        if outcome.is_err() && self.lock.record().is_some() {
            // The state must say what is true now.
            let wind_up = async {
                let inventory = self.take_inventory().await?;
                self.withdraw_candidates(&inventory).await
            };
            tokio::time::timeout(Duration::from_secs(2), wind_up).await.ok();
        }
        self.lock.release().await;
        outcome
    }

    /// Fails where a newer actor has been at the hosts.
    async fn take_inventory(&mut self) -> Result<Inventory> {
        let inventory = self.observer.take_inventory(self.lock.record()).await?;
        self.last = Some(inventory.clone());
        self.lock.check(&inventory)?;
        Ok(inventory)
    }

    #[boxed]
    async fn converge(&mut self) -> Result<()> {
        let desired = self.actor().desired(now());
        let mut history = History::default();
        let (mut poller, mut log) = (Poller::default(), Vec::<Vec<Step>>::new());
        loop {
            let inventory = self.take_inventory().await?;
            if !self.may_proceed(&inventory).await? {
                continue;
            }
            self.restore_downtime.take_if(|_| inventory.observation.member_list.is_some());
            let stop = self.stop_unless_restoring();
            let decision = planner::plan(&desired, &inventory.observation, &history);
            tracing::debug!("{}: {decision:?}", self.actor().spec.name);
            // What looks like a fault may be another run's step, so not even a wait counts before it is our turn.
            if decision != Decision::Done && !self.acquire_lock(&inventory).await? {
                poller = Poller::default();
                continue;
            }
            match decision {
                Decision::Done => return Ok(()),
                Decision::Refuse(refusal) if self.host_came_up(&inventory, &refusal, &mut poller).await => {}
                Decision::Refuse(refusal) => return Err(self.explain(&inventory, refusal).await),
                Decision::Wait(wait) => {
                    if poller.wait(&wait.to_string(), &stop).await? > time_limit(&wait, &inventory) {
                        history.gave_up(wait);
                        poller = Poller::default();
                    }
                }
                Decision::Do(steps) => {
                    if stop.is_cancelled() {
                        return Err(interrupted(&format!("this step: {}", steps[0])));
                    }
                    let setback = match self.attempt(&inventory, &steps).await {
                        Ok(Attempt::Done) => None,
                        Ok(Attempt::Outdated) => continue,
                        Ok(Attempt::Refused(error)) => Some(error),
                        // The connection is reopened, and the next look shows how far the step got.
                        Err(error) if matches!(error.downcast_ref(), Some(HostError::Unreachable(_))) => Some(error),
                        Err(error) => return Err(error),
                    };
                    if let Some(error) = setback {
                        let waited = poller.wait(&format!("a chance to {}", steps[0]), &stop).await?;
                        anyhow::ensure!(
                            waited < RETRY_TIMEOUT,
                            "Cannot {}: {error:#}. Check that all members reach each other, then apply again.",
                            steps[0]
                        );
                        continue;
                    }
                    steps.iter().for_each(|step| history.did(step));
                    self.steps_done += steps.len();
                    poller = Poller::default();
                    let repeats = log.iter().filter(|earlier| **earlier == steps).count();
                    anyhow::ensure!(
                        repeats < 8,
                        "Something keeps undoing this step: {}. Find what else changes that host, then apply again.",
                        steps[0]
                    );
                    log.push(steps);
                }
            }
        }
    }

    async fn attempt(&mut self, inventory: &Inventory, steps: &[Step]) -> Result<Attempt> {
        if !self.preflight(inventory, steps).await? || self.lock.may_have_lapsed() {
            self.observer.doubt();
            return Ok(Attempt::Outdated);
        }
        match &steps[0] {
            Step::AllocateDataDir { .. } => self.prepare_fence_and_apply(inventory),
            // Every founder's host gets the claim with its files, before its container is made.
            Step::Recreate { .. } if inventory.observation.bootstrapping => self.lock.unannounced = false,
            _ => self.raise_fence(inventory).await?,
        }
        steps.iter().for_each(|step| tracing::info!("{}: {step}", self.actor().spec.name));
        if self.lock.may_have_lapsed() {
            self.observer.doubt();
            return Ok(Attempt::Outdated);
        }
        Ok(self.execute(inventory, steps).await?.map_or(Attempt::Done, Attempt::Refused))
    }

    /// What must be settled before the planner is asked. False means: look again.
    async fn may_proceed(&mut self, inventory: &Inventory) -> Result<bool> {
        let (record, actor) = (&inventory.record, self.actor());
        if let Some(reason) = self.mode.reason_to_yield(inventory, actor) {
            bail!(UserError::new(Self::SUPERSEDED, reason));
        }
        if record.phase == Phase::Destroyed {
            let detail = "Its hosts say so, and nothing revives a destroyed cluster. Finish with terraform destroy or -replace; creating the same members again resumes their data.";
            bail!(UserError::new("The cluster was destroyed", detail));
        }
        if inventory.is_replaced(actor) {
            let detail = "Its members' homes have the record of a later cluster, so this state is out of date. Use the current state, or `terraform state rm` and import.";
            bail!(UserError::new("Another cluster runs on these hosts", detail));
        }
        if let Some((member_key, cause)) = inventory
            .causes
            .iter()
            .find(|(member_key, _)| inventory.denied.contains(member_key) && actor.wanted_member(member_key).is_some())
        {
            bail!(UserError::new("A host does not let us in", format!("{member_key}: {cause}.")));
        }
        let has_no_image = inventory
            .inspections
            .values()
            .filter(|(_, inspection)| inspection.has_no_image)
            .filter_map(|(entry, _)| actor.member(&entry.key));
        let has_no_image: Vec<_> = has_no_image
            .filter(|member| {
                actor.wanted_member(&member.key()).is_some() || inventory.observation.member_list.is_none()
            })
            .collect();
        for member in &has_no_image {
            self.pull(member).await?;
        }
        if record.restoring.is_some() {
            self.raise_fence(inventory).await?;
            self.switch_over(inventory).await?;
            return Ok(false);
        }
        Ok(has_no_image.is_empty())
    }

    pub const SUPERSEDED: &str = "Another run has taken over";

    /// A host that is needed gets the patience of the retry settings, once.
    async fn host_came_up(&self, inventory: &Inventory, refusal: &Refusal, poller: &mut Poller) -> bool {
        let member_key = match refusal {
            Refusal::Unreachable { member_key, .. } if self.mode == Mode::Apply && !poller.retried => member_key,
            _ => return false,
        };
        poller.retried = true;
        let member = self.actor().member(member_key).filter(|_| !inventory.denied.contains(member_key));
        let Some(docker) = member.map(|member| self.observer.runtimes.get(&member.route)) else { return false };
        self.stop.run_until_cancelled(docker.reach()).await.is_some_and(|reached| reached.is_ok())
    }

    async fn explain(&self, inventory: &Inventory, refusal: Refusal) -> anyhow::Error {
        let mut detail = refusal.to_string();
        let failed: Vec<&MemberKey> = match &refusal {
            Refusal::WillNotServe(member_key) | Refusal::JoinFailed(member_key) => vec![member_key],
            Refusal::NoQuorum { .. } => inventory
                .observation
                .observed_members
                .iter()
                .filter(|observed| observed.process().is_some())
                .map(|observed| &observed.key)
                .take(3)
                .collect(),
            _ => vec![],
        };
        if !failed.is_empty()
            || matches!(refusal, Refusal::NoQuorum { .. } | Refusal::NoHost | Refusal::LockedOut { .. })
        {
            detail += &inventory.connection_errors();
            detail += &certificates::clock_differences(inventory);
        }
        for member_key in failed {
            detail += &self.log_excerpts(inventory, member_key).await;
        }
        UserError::new(refusal.summary(), detail).into()
    }

    /// The generation that a state made from this run stands for.
    pub fn applied(&self) -> u64 {
        self.lock
            .record()
            .or(self.last.as_ref().map(|inventory| &inventory.record))
            .map_or(0, |record| record.applied_by(&self.actor().owner))
    }
}

fn time_limit(wait: &Wait, inventory: &Inventory) -> Duration {
    let transfer = inventory
        .observation
        .statuses
        .values()
        .map(|status| status.db_size / SLOWEST_BYTES_A_SECOND)
        .max()
        .unwrap_or(0)
        .unsigned_abs();
    Duration::from_secs(match wait {
        Wait::Quorum { likely: false } => 2,
        Wait::Others(_) => 8,
        Wait::Leader => 15,
        Wait::Quorum { likely: true } | Wait::Serving(_) | Wait::CatchingUp(_) => 30 + transfer,
    })
}

/// Spaces out the looks while one thing is waited for: quickly at first, since most waits are short.
#[derive(Default)]
struct Poller {
    waiting: Option<(String, Instant)>,
    retried: bool,
}

impl Poller {
    /// For how long `reason` has now been waited for.
    async fn wait(&mut self, reason: &str, stop: &CancellationToken) -> Result<Duration> {
        self.waiting.take_if(|(earlier, _)| earlier != reason);
        let since = self.waiting.get_or_insert_with(|| (reason.into(), Instant::now())).1;
        let pause = (since.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500));
        stop.run_until_cancelled(tokio::time::sleep(pause))
            .await
            .ok_or_else(|| interrupted(&format!("the wait for {reason}")))?;
        Ok(since.elapsed())
    }
}
