//! What the processes of one simulation share: the world, its checker and the transcript.

use super::checker::{Checker, RunId};
use super::fakes::Effect;
use super::faults::Fault;
use super::process::{Disturbance, Process};
use super::step_log;
use super::world::{Environment, HostNumber, World};
use crate::support::lock;
use anyhow::Result;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::time::Instant;

/// Of one process.
const MOST_CALLS: usize = 30_000;

#[derive(Clone)]
pub struct Simulation(Arc<Mutex<Shared>>);

pub struct Shared {
    pub world: World,
    pub checker: Checker,
    pub transcript: String,
    /// The notes in Terraform's working directory: by cluster, when each was written, and etcd's revision.
    pub pending_creates: BTreeMap<String, (Instant, i64)>,
    /// Every side effect goes into the transcript.
    pub is_traced: bool,
    latencies: fastrand::Rng,
    began: Instant,
    /// Time that passed while no process ran.
    skipped: Duration,
}

impl Simulation {
    pub fn new(environment: Environment, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            world: World::new(environment),
            checker: Checker::default(),
            transcript: String::new(),
            pending_creates: BTreeMap::new(),
            is_traced: std::env::var_os("TRACE").is_some(),
            latencies: fastrand::Rng::with_seed(seed),
            began: Instant::now(),
            skipped: Duration::ZERO,
        })))
    }

    /// Brings the world up to the present first.
    pub fn lock(&self) -> MutexGuard<'_, Shared> {
        let mut shared = lock(&self.0);
        let now = shared.began.elapsed() + shared.skipped;
        shared.world.advance_to(now);
        shared
    }
}

impl Shared {
    pub fn say(&mut self, line: impl Display) {
        if self.is_traced {
            write!(self.transcript, "{:9.3} ", self.world.now.as_secs_f64()).ok();
        }
        writeln!(self.transcript, "{line}").ok();
    }

    /// Gives the call's latency.
    pub fn begin_call(&mut self, process: &Process) -> Duration {
        self.collect_steps(process);
        if lock(&process.progress).calls > MOST_CALLS {
            self.checker.fail("a command does not end");
            process.end();
        }
        Duration::from_millis(self.latencies.u64(1..8) * 20)
    }

    /// Takes what the process has logged since its last call. A step that is tried again counts once.
    pub fn collect_steps(&mut self, process: &Process) {
        for step in step_log::take() {
            let steps = &mut lock(&process.progress).steps;
            if steps.last() != Some(&step) {
                self.say(format_args!("  {step}"));
                steps.push(step);
            }
        }
    }

    pub fn carry_out<T>(
        &mut self,
        run: RunId,
        host: HostNumber,
        (effect, name): (Effect, &'static str),
        action: impl FnOnce(&mut World) -> Result<T>,
    ) -> Result<T> {
        if effect == Effect::ListContainers {
            self.checker.note_inventory(run, host, &self.world);
        }
        if !matches!(effect, Effect::Files | Effect::Members) {
            return action(&mut self.world);
        }
        self.checker.run_clients(&mut self.world);
        let before = self.checker.before_effect(&self.world);
        let outcome = action(&mut self.world);
        self.world.settle();
        if self.is_traced {
            let error = outcome.as_ref().err().map(|error| format!(": {error:#}")).unwrap_or_default();
            self.say(format_args!("      run {run} on host {host}: {name}{error}"));
        }
        self.checker.after_effect(run, effect, &before, &mut self.world);
        outcome
    }

    pub fn suffer(&mut self, fault: Fault) {
        self.say(format_args!("! host {}: {:?}", fault.1, fault.0));
        self.checker.run_clients(&mut self.world);
        fault.strike(&mut self.world);
        self.checker.note_fault(fault, &self.world);
        self.checker.run_clients(&mut self.world);
    }

    pub fn note_disturbance(&mut self, process: &Process, disturbance: &Disturbance) {
        self.collect_steps(process);
        if !matches!(disturbance, Disturbance::Fault(_)) {
            self.say(format_args!("! {disturbance:?}"));
        }
    }

    pub fn skip(&mut self, time: Duration) {
        self.checker.run_clients(&mut self.world);
        self.skipped += time;
        self.world.now += time;
        self.world.settle();
    }
}
