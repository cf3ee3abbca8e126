//! The loop that every change runs: observe, plan, execute, and again. It decides nothing itself.

mod certificates;
mod clean_up;
pub mod create;
pub mod defragment;
pub mod destroy;
pub mod drain;
mod execute;
mod finish;
mod force_new_cluster;
mod interrupt;
mod keys;
mod lease;
mod lock;
mod member_host;
mod poller;
pub mod ports;
mod preflight;
mod restore;
pub mod revoke;

use self::lock::Lock;
use super::Actor;
use super::config::MemberKey;
use super::config::input::Restore;
use super::observer::Observer;
use super::planner::divergence::Compare;
use super::planner::inventory::Inventory;
use super::planner::key_loading::IfLost;
use super::planner::observation::Observation;
use super::planner::preconditions::{self, Mode, Precondition};
use super::planner::{self, Decision, DesiredState, History, Refusal, Step, Wait, clocks};
use crate::cluster::planner::Goal;
use crate::env::Env;
use crate::ssh::HostError;
use crate::support::{UserError, all_ok, boxed};
use anyhow::{Result, ensure};
use interrupt::{Interruption, interrupted};
use poller::Poller;
use preflight::Preflight;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

/// For etcd's "not yet": it wants five seconds of steady connections before it changes its membership.
const RETRY_TIMEOUT: Duration = Duration::from_secs(40);
/// A slow link, for the time that a database may take to reach a learner or to be opened.
const SLOWEST_BYTES_A_SECOND: i64 = 5 << 20;
const MOST_REPEATS_OF_A_STEP: usize = 8;

/// One run of one resource: an apply, a destroy or a repair.
pub struct Reconciler {
    pub observer: Arc<Observer>,
    /// The newest inventory of the cluster.
    pub last: Option<Inventory>,
    pub steps_done: usize,
    mode: Mode,
    lock: Lock,
    interruption: Interruption,
    preflight: Preflight,
    warnings: Mutex<Vec<UserError>>,
    /// Of failed members, from before their containers were removed.
    log_excerpts: Mutex<BTreeMap<MemberKey, String>>,
}

enum Attempt {
    Done,
    /// Time has passed since the inventory, so nothing was done.
    Outdated,
    /// The step may or may not have taken effect. The next inventory shows how far it got.
    Failed(anyhow::Error),
}

impl Reconciler {
    pub fn new(env: Arc<dyn Env>, actor: Actor, stop: &CancellationToken) -> Self {
        Self::with_observer(Arc::new(Observer::new(env, actor)), Mode::Apply, stop)
    }

    pub fn with_observer(observer: Arc<Observer>, mode: Mode, stop: &CancellationToken) -> Self {
        Self {
            lock: Lock::new(observer.clone(), mode),
            observer,
            last: None,
            steps_done: 0,
            mode,
            interruption: Interruption::new(stop),
            preflight: Preflight::default(),
            warnings: Mutex::default(),
            log_excerpts: Mutex::default(),
        }
    }

    fn warn(&self, summary: &'static str, detail: impl Into<String>) {
        crate::support::lock(&self.warnings).push(UserError::new(summary, detail));
    }

    pub fn take_warnings(&self) -> Vec<UserError> {
        std::mem::take(&mut crate::support::lock(&self.warnings))
    }

    /// The generation that a state made from this run stands for.
    pub fn applied(&self) -> u64 {
        let record = self.lock.record().or(self.last.as_ref().map(|inventory| &inventory.record));
        record.map_or(0, |record| record.applied_by(&self.observer.actor.owner))
    }

    /// Makes a cluster that exists, or one member of it, what is wanted.
    pub async fn update(&mut self, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let work = async |run: &mut Self| {
            keys::load(run, if restore.is_some() { IfLost::MakeNewCa } else { IfLost::Refuse }).await?;
            if let Some(restore) = restore {
                restore::restore(run, restore).await?;
            }
            run.converge(Goal::Members).await?;
            finish::finish(run).await
        };
        let outcome = interrupt::within(self, limit, work).await;
        if outcome.is_err() && self.lock.record().is_some() {
            timeout(Duration::from_secs(2), finish::after_failure(self)).await.ok();
        }
        self.lock.release().await;
        outcome
    }

    /// Fails where a newer run has been at the hosts.
    async fn take_inventory(&mut self) -> Result<Inventory> {
        let inventory = self.observer.take_inventory(self.lock.record()).await?;
        self.last = Some(inventory.clone());
        self.lock.check_fences(&inventory)?;
        Ok(inventory)
    }

    /// An inventory that meets the preconditions, and that was taken while this run had the lock.
    async fn take_locked_inventory(&mut self) -> Result<Inventory> {
        loop {
            let inventory = self.take_inventory().await?;
            if self.meet_preconditions(&inventory).await? && self.acquire_lock(&inventory).await? {
                return Ok(inventory);
            }
        }
    }

    /// False if the run has only now got the lock, so that `inventory` may be out of date.
    async fn acquire_lock(&mut self, inventory: &Inventory) -> Result<bool> {
        self.lock.acquire(inventory, &self.interruption.stop_unless_restoring()).await
    }

    /// False if something had to be done, so that `inventory` is out of date.
    async fn meet_preconditions(&mut self, inventory: &Inventory) -> Result<bool> {
        let observer = self.observer.clone();
        match preconditions::check(self.mode, &observer.actor, inventory)? {
            None => return Ok(true),
            Some(Precondition::PullImages(entries)) => {
                all_ok(entries.into_iter().map(|entry| preflight::pull_helper_image(&observer, entry))).await?;
            }
            Some(Precondition::FinishRestore) => {
                self.lock.raise_fence(inventory).await?;
                restore::switch_over(self, inventory).await?;
            }
        }
        Ok(false)
    }

    #[boxed]
    async fn converge(&mut self, goal: Goal) -> Result<History> {
        let desired = DesiredState { goal, ..DesiredState::of(&self.observer.actor, self.observer.env.now()) };
        let (mut history, mut poller, mut done) = (History::default(), Poller::default(), Vec::new());
        let mut has_waited_for_a_host = false;
        loop {
            let mut inventory = self.take_inventory().await?;
            if !self.meet_preconditions(&inventory).await? {
                continue;
            }
            self.interruption.end_restore_if(inventory.observation.member_list.is_some());
            let stop = self.interruption.stop_unless_restoring();
            let Some(decision) = self.decide(&desired, &mut inventory, &history).await else { continue };
            tracing::debug!("{}: {decision:?}", self.observer.actor.spec.name);
            // A member may be down because of another run's step, so even a wait begins only once this run has the lock.
            if decision != Decision::Done && !self.acquire_lock(&inventory).await? {
                poller = Poller::default();
                continue;
            }
            match decision {
                Decision::Done => return Ok(history),
                Decision::Refuse(refusal) => {
                    if std::mem::replace(&mut has_waited_for_a_host, true)
                        || !self.host_came_up(&inventory, &refusal).await
                    {
                        return Err(self.explain(&inventory, refusal).await.into());
                    }
                }
                Decision::Wait(wait) => {
                    if poller.wait(&wait.to_string(), &stop).await? > time_limit(&wait, &inventory.observation) {
                        history.gave_up(wait);
                        poller = Poller::default();
                    }
                }
                Decision::Do(steps) if stop.is_cancelled() => {
                    return Err(interrupted(&format!("this step: {}", steps[0])));
                }
                Decision::Do(steps) => match self.attempt(&inventory, &steps).await? {
                    Attempt::Outdated => self.observer.cache.check_records_again(),
                    Attempt::Failed(error) => ensure!(
                        poller.wait(&format!("a chance to {}", steps[0]), &stop).await? < RETRY_TIMEOUT,
                        "Cannot {}: {error:#}. Check that all members reach each other, then apply again.",
                        steps[0]
                    ),
                    Attempt::Done => {
                        steps.iter().for_each(|step| history.did(step));
                        self.steps_done += steps.len();
                        (poller, has_waited_for_a_host) = (Poller::default(), false);
                        ensure!(
                            done.iter().filter(|earlier| **earlier == steps).count() < MOST_REPEATS_OF_A_STEP,
                            "Something keeps undoing this step: {}. Find what else changes that host, then apply again.",
                            steps[0]
                        );
                        done.push(steps);
                    }
                },
            }
        }
    }

    /// No step is taken before the members' data has been compared. None if that took so long that `inventory` is out of date.
    async fn decide(
        &mut self,
        desired: &DesiredState,
        inventory: &mut Inventory,
        history: &History,
    ) -> Option<Decision> {
        let (decision, began) = (planner::plan(desired, &inventory.observation, history), Instant::now());
        let when = if matches!(decision, Decision::Do(_)) { Compare::Always } else { Compare::IfCheap };
        if !self.observer.compare_data(inventory, when).await {
            return Some(decision);
        }
        self.last = Some(inventory.clone());
        (began.elapsed() < preflight::NEGLIGIBLE).then(|| planner::plan(desired, &inventory.observation, history))
    }

    async fn attempt(&mut self, inventory: &Inventory, steps: &[Step]) -> Result<Attempt> {
        let outcome = async {
            if !preflight::before_steps(self, inventory, steps).await? || self.lock.may_have_lapsed() {
                return Ok(Attempt::Outdated);
            }
            match &steps[0] {
                // This step writes the record to every host, and takes the fence along.
                Step::AllocateDataDir { .. } => self.lock.prepare_fence(inventory),
                Step::Recreate { .. } if inventory.observation.bootstrapping => self.lock.leave_fence_to_first_files(),
                _ => self.lock.raise_fence(inventory).await?,
            }
            let actor = &self.observer.actor;
            for step in steps {
                tracing::info!("{}: {}", actor.spec.name, planner::explained(step, actor, &inventory.observation));
            }
            if self.lock.may_have_lapsed() {
                return Ok(Attempt::Outdated);
            }
            execute::execute(self, inventory, steps).await
        };
        match outcome.await {
            Err(error) if matches!(error.downcast_ref(), Some(HostError::Unreachable(_))) => Ok(Attempt::Failed(error)),
            outcome => outcome,
        }
    }

    /// A host that is needed is waited for as long as its retry settings say.
    async fn host_came_up(&self, inventory: &Inventory, refusal: &Refusal) -> bool {
        let Refusal::Unreachable { member_key, .. } = refusal else { return false };
        let may_come_up = self.mode == Mode::Apply && !inventory.denied.contains(member_key);
        let Some(member) = self.observer.actor.member(member_key).filter(|_| may_come_up) else { return false };
        let runtime = self.observer.runtime_of(member);
        self.interruption.stop.run_until_cancelled(runtime.reach()).await.is_some_and(|reached| reached.is_ok())
    }

    /// Adds what the hosts say: connection errors, clocks and logs.
    async fn explain(&self, inventory: &Inventory, refusal: Refusal) -> UserError {
        let with_process = inventory.observation.observed_members.iter().filter(|member| member.process().is_some());
        let failed: Vec<&MemberKey> = match &refusal {
            Refusal::WillNotServe(key) | Refusal::JoinFailed(key) => vec![key],
            Refusal::NoQuorum { .. } => with_process.map(|member| &member.key).take(3).collect(),
            Refusal::NoHost | Refusal::LockedOut { .. } => vec![],
            _ => return refusal.into(),
        };
        let mut evidence = inventory.connection_errors() + &clocks::differences(inventory, self.observer.env.now());
        for key in failed {
            evidence += &member_host::log_excerpt_of(self, inventory, key).await;
        }
        let error = UserError::from(refusal);
        UserError { detail: error.detail + &evidence, ..error }
    }
}

fn time_limit(wait: &Wait, observation: &Observation) -> Duration {
    let transfer = (observation.db_size() / SLOWEST_BYTES_A_SECOND).unsigned_abs();
    Duration::from_secs(match wait {
        Wait::Quorum { likely: false } => 2,
        Wait::Others(_) => 8,
        Wait::Leader | Wait::EveryVoter => 15,
        Wait::Downgrade => 60 + transfer,
        Wait::Quorum { likely: true } | Wait::Serving(_) | Wait::CatchingUp(_) => 30 + transfer,
    })
}
