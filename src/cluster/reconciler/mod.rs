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
use super::config::Seat;
use super::config::input::Restore;
use super::observer::{Observer, Survey};
use super::planner::{self, History, Refusal, Step, Verdict, Wait};
use super::record::Phase;
use crate::ssh::{HostError, Pool};
use crate::support::{Problem, boxed, now};
use anyhow::{Result, bail};
use interrupt::{Downtime, Downtimes, interrupted};
use lock::Turn;
use preflight::Vetted;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// For etcd's "not yet": it wants five seconds of steady connections before it changes its membership.
const RETRY_PATIENCE: Duration = Duration::from_secs(40);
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
    pub fn reason_to_yield(self, survey: &Survey, actor: &Actor) -> Option<&'static str> {
        let Self::Repair { applied, cluster_applied } = self else { return None };
        let (record, owner) = (&survey.record, &actor.owner);
        match record.phase {
            _ if survey.is_usurped(actor) => Some("another cluster has taken its place"),
            Phase::Destroyed => Some("the cluster was destroyed"),
            Phase::Founding { .. } => Some("the cluster is being created"),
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

pub struct Engine {
    pub observer: Arc<Observer>,
    mode: Mode,
    stop: CancellationToken,
    turn: Turn,
    vetted: Vetted,
    clocks_checked: bool,
    downtimes: Downtimes,
    /// From when a restore begins to stop the members until they have a quorum again.
    restore_downtime: Option<Downtime>,
    /// The newest look at the cluster.
    pub last: Option<Survey>,
    warnings: Mutex<Vec<Problem>>,
    /// Log lines, from before a failed member's container was removed.
    last_words: Mutex<BTreeMap<Seat, String>>,
    pub steps_done: usize,
}

impl Engine {
    pub fn new(pool: &Arc<Pool>, actor: Actor, stop: &CancellationToken) -> Self {
        Self::on(Arc::new(Observer::new(pool, actor)), Mode::Apply, stop)
    }

    pub fn on(observer: Arc<Observer>, mode: Mode, stop: &CancellationToken) -> Self {
        let (warnings, last_words) = Default::default();
        Self {
            observer,
            mode,
            stop: stop.child_token(),
            turn: Turn::default(),
            vetted: Vetted::Not,
            clocks_checked: false,
            downtimes: Downtimes::new(),
            restore_downtime: None,
            last: None,
            warnings,
            last_words,
            steps_done: 0,
        }
    }

    fn actor(&self) -> &Actor {
        &self.observer.actor
    }

    fn warn(&self, summary: &'static str, detail: String) {
        crate::support::lock(&self.warnings).push(Problem::new(summary, detail));
    }

    pub fn take_warnings(&self) -> Vec<Problem> {
        std::mem::take(&mut crate::support::lock(&self.warnings))
    }

    /// Makes a cluster that exists, or one member of it, what is wanted.
    pub async fn update(&mut self, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let work = async |engine: &mut Self| {
            if let Some(restore) = restore {
                engine.restore(restore).await?;
            }
            engine.converge().await?;
            engine.finish().await
        };
        let outcome = self.within(limit, work).await;
        if outcome.is_err() && self.turn.record().is_some() {
            // The state must say what is true now.
            let wind_up = async {
                let survey = self.look().await?;
                self.withdraw_candidates(&survey).await
            };
            tokio::time::timeout(Duration::from_secs(2), wind_up).await.ok();
        }
        self.turn.release().await;
        outcome
    }

    /// Fails where a newer actor has been at the hosts.
    async fn look(&mut self) -> Result<Survey> {
        let survey = self.observer.survey(self.turn.record()).await?;
        self.last = Some(survey.clone());
        self.turn.check(&survey)?;
        Ok(survey)
    }

    #[boxed]
    async fn converge(&mut self) -> Result<()> {
        let goal = self.actor().goal(now());
        let mut history = History::default();
        let (mut pace, mut log) = (Pace::default(), Vec::<Vec<Step>>::new());
        loop {
            let survey = self.look().await?;
            if !self.may_proceed(&survey).await? {
                continue;
            }
            self.restore_downtime.take_if(|_| survey.seen.roster.is_some());
            let stop = self.stop_unless_restoring();
            let verdict = planner::plan(&goal, &survey.seen, &history);
            tracing::debug!("{}: {verdict:?}", self.actor().spec.name);
            // What looks like a fault may be another run's step, so not even a wait counts before it is our turn.
            if verdict != Verdict::Done && !self.take_turn(&survey).await? {
                pace = Pace::default();
                continue;
            }
            match verdict {
                Verdict::Done => return Ok(()),
                Verdict::Refuse(refusal) if self.host_came_up(&survey, &refusal, &mut pace).await => {}
                Verdict::Refuse(refusal) => return Err(self.explain(&survey, refusal).await),
                Verdict::Wait(wait) => {
                    if pace.wait(&wait.to_string(), &stop).await? > patience(&wait, &survey) {
                        history.gave_up(wait);
                        pace = Pace::default();
                    }
                }
                Verdict::Do(steps) => {
                    if stop.is_cancelled() {
                        return Err(interrupted(&format!("this step: {}", steps[0])));
                    }
                    let setback = match self.attempt(&survey, &steps).await {
                        Ok(Attempt::Done) => None,
                        Ok(Attempt::Outdated) => continue,
                        Ok(Attempt::Refused(error)) => Some(error),
                        // The connection is reopened, and the next look shows how far the step got.
                        Err(error) if matches!(error.downcast_ref(), Some(HostError::Silent(_))) => Some(error),
                        Err(error) => return Err(error),
                    };
                    if let Some(error) = setback {
                        let waited = pace.wait(&format!("a chance to {}", steps[0]), &stop).await?;
                        anyhow::ensure!(
                            waited < RETRY_PATIENCE,
                            "Cannot {}: {error:#}. Check that all members reach each other, then apply again.",
                            steps[0]
                        );
                        continue;
                    }
                    steps.iter().for_each(|step| history.did(step));
                    self.steps_done += steps.len();
                    pace = Pace::default();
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

    async fn attempt(&mut self, survey: &Survey, steps: &[Step]) -> Result<Attempt> {
        if !self.vet(survey, steps).await? || self.turn.may_have_lapsed() {
            self.observer.doubt();
            return Ok(Attempt::Outdated);
        }
        match &steps[0] {
            Step::Enlist { .. } => self.prepare_claim(survey),
            // Every founder's host gets the claim with its files, before its container is made.
            Step::Launch { .. } if survey.seen.founding => self.turn.unannounced = false,
            _ => self.claim(survey).await?,
        }
        steps.iter().for_each(|step| tracing::info!("{}: {step}", self.actor().spec.name));
        if self.turn.may_have_lapsed() {
            self.observer.doubt();
            return Ok(Attempt::Outdated);
        }
        Ok(self.execute(survey, steps).await?.map_or(Attempt::Done, Attempt::Refused))
    }

    /// What must be settled before the planner is asked. False means: look again.
    async fn may_proceed(&mut self, survey: &Survey) -> Result<bool> {
        let (record, actor) = (&survey.record, self.actor());
        if let Some(reason) = self.mode.reason_to_yield(survey, actor) {
            bail!(Problem::new(Self::STANDING_DOWN, reason));
        }
        if record.phase == Phase::Destroyed {
            let detail = "Its hosts say so, and nothing revives a destroyed cluster. Finish with terraform destroy or -replace; creating the same members again resumes their data.";
            bail!(Problem::new("The cluster was destroyed", detail));
        }
        if survey.is_usurped(actor) {
            let detail = "Its members' homes have the record of a later cluster, so this state is out of date. Use the current state, or `terraform state rm` and import.";
            bail!(Problem::new("Another cluster runs on these hosts", detail));
        }
        if let Some((seat, cause)) =
            survey.causes.iter().find(|(seat, _)| survey.denied.contains(seat) && actor.wanted_member(seat).is_some())
        {
            bail!(Problem::new("A host does not let us in", format!("{seat}: {cause}.")));
        }
        let blind =
            survey.looks.values().filter(|(_, look)| look.blind).filter_map(|(entry, _)| actor.member(&entry.seat));
        let blind: Vec<_> = blind
            .filter(|member| actor.wanted_member(&member.seat()).is_some() || survey.seen.roster.is_none())
            .collect();
        for member in &blind {
            self.pull(member).await?;
        }
        if record.restoring.is_some() {
            self.claim(survey).await?;
            self.switch_over(survey).await?;
            return Ok(false);
        }
        Ok(blind.is_empty())
    }

    pub const STANDING_DOWN: &str = "Another run has taken over";

    /// A host that is needed gets the patience of the retry settings, once.
    async fn host_came_up(&self, survey: &Survey, refusal: &Refusal, pace: &mut Pace) -> bool {
        let seat = match refusal {
            Refusal::Unreachable { seat, .. } if self.mode == Mode::Apply && !pace.retried => seat,
            _ => return false,
        };
        pace.retried = true;
        let member = self.actor().member(seat).filter(|_| !survey.denied.contains(seat));
        let Some(docker) = member.map(|member| self.observer.engines.get(&member.route)) else { return false };
        self.stop.run_until_cancelled(docker.reach()).await.is_some_and(|reached| reached.is_ok())
    }

    async fn explain(&self, survey: &Survey, refusal: Refusal) -> anyhow::Error {
        let mut detail = refusal.to_string();
        let failed: Vec<&Seat> = match &refusal {
            Refusal::WillNotServe(seat) | Refusal::JoinFailed(seat) => vec![seat],
            Refusal::NoQuorum { .. } => survey
                .seen
                .places
                .iter()
                .filter(|place| place.process().is_some())
                .map(|place| &place.seat)
                .take(3)
                .collect(),
            _ => vec![],
        };
        if !failed.is_empty()
            || matches!(refusal, Refusal::NoQuorum { .. } | Refusal::NoHost | Refusal::LockedOut { .. })
        {
            detail += &survey.silences();
            detail += &certificates::clock_differences(survey);
        }
        for seat in failed {
            detail += &self.last_words(survey, seat).await;
        }
        Problem::new(refusal.summary(), detail).into()
    }

    /// The generation that a state made from this run stands for.
    pub fn applied(&self) -> u64 {
        self.turn
            .record()
            .or(self.last.as_ref().map(|survey| &survey.record))
            .map_or(0, |record| record.applied_by(&self.actor().owner))
    }
}

fn patience(wait: &Wait, survey: &Survey) -> Duration {
    let transfer = survey
        .seen
        .pulses
        .values()
        .map(|pulse| pulse.db_size / SLOWEST_BYTES_A_SECOND)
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
struct Pace {
    waiting: Option<(String, Instant)>,
    retried: bool,
}

impl Pace {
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
