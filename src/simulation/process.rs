//! One provider process, and what may disturb it at any call.

use super::faults::Fault;
use super::world::HostNumber;
use crate::env::ProviderProcess;
use crate::support::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disturbance {
    Kill,
    /// A kill in the middle of the next write of files.
    TearWrite,
    CtrlC,
    /// The side effect happens, and the caller gets an error.
    LoseReply,
    /// The call takes seven seconds.
    Stall,
    /// As by SIGSTOP, or a laptop that goes to sleep.
    Freeze,
    /// Lets the process that was frozen before this one began go on.
    ThawTheOther,
    Fault(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    /// Before the call with this number, counting from 0.
    Call(usize),
    /// Just after the side effect with this number.
    Effect(usize),
    /// Just after the first side effect with this name.
    After(&'static str),
    /// At the first call after the log has a step that begins with these words.
    Step(&'static str),
}

/// Of a call. Only a side effect has a moment after it, which goes by the call's name.
#[derive(Clone, Copy)]
pub enum Moment {
    Before,
    After(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Running,
    Frozen,
    Ended,
}

pub struct Process {
    pub provider: ProviderProcess,
    pub began: Instant,
    /// Cancelled by Ctrl-C.
    pub stop: CancellationToken,
    pub unreachable_since: Mutex<BTreeMap<HostNumber, Instant>>,
    pub progress: Mutex<Progress>,
    status: watch::Sender<Status>,
    frozen_other: Option<Arc<Process>>,
}

#[derive(Default)]
pub struct Progress {
    pub calls: usize,
    pub effects: usize,
    /// The steps that the process has logged.
    pub steps: Vec<String>,
    pub pending: Vec<(When, Disturbance)>,
    pub has_lost_a_reply: bool,
    tears_next_write: bool,
}

impl Process {
    pub fn new(disturbances: &[(When, Disturbance)], frozen_other: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            provider: ProviderProcess::default(),
            began: Instant::now(),
            stop: CancellationToken::new(),
            unreachable_since: Mutex::default(),
            progress: Mutex::new(Progress { pending: disturbances.to_vec(), ..Progress::default() }),
            status: watch::Sender::new(Status::Running),
            frozen_other,
        })
    }

    /// Polls `work` only while the process runs. None if the process ends first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut status) = (std::pin::pin!(work), self.status.subscribe());
        loop {
            let current = *status.borrow_and_update();
            if current == Status::Ended {
                return None;
            }
            tokio::select! {
                biased;
                _ = status.changed() => {}
                outcome = &mut work, if current == Status::Running => return Some(outcome),
            }
        }
    }

    async fn until(&self, wanted: Status) {
        if *self.status.borrow() != wanted {
            self.status.subscribe().wait_for(|status| *status == wanted).await.ok();
        }
    }

    pub async fn until_running(&self) {
        self.until(Status::Running).await;
    }

    pub async fn until_frozen(&self) {
        self.until(Status::Frozen).await;
    }

    pub fn is_frozen(&self) -> bool {
        *self.status.borrow() == Status::Frozen
    }

    pub fn has_ended(&self) -> bool {
        *self.status.borrow() == Status::Ended
    }

    pub fn end(&self) {
        self.status.send_replace(Status::Ended);
    }

    pub fn thaw(&self) {
        if self.is_frozen() {
            self.status.send_replace(Status::Running);
        }
    }

    /// For the disturbances that concern the process, and not the call in hand.
    pub fn signal(&self, disturbance: &Disturbance) {
        match disturbance {
            Disturbance::Kill => self.end(),
            Disturbance::TearWrite => lock(&self.progress).tears_next_write = true,
            Disturbance::CtrlC => self.stop.cancel(),
            Disturbance::Freeze if !self.has_ended() => drop(self.status.send_replace(Status::Frozen)),
            Disturbance::ThawTheOther => self.frozen_other.iter().for_each(|other| other.thaw()),
            _ => {}
        }
    }

    /// Two creates that are both at work are outside the promise, so a create lets no other process go on meanwhile.
    pub async fn run_alone(&self) {
        lock(&self.progress).pending.retain(|(_, disturbance)| *disturbance != Disturbance::ThawTheOther);
        if let Some(other) = self.frozen_other.as_ref().filter(|other| !other.is_frozen()) {
            other.until(Status::Ended).await;
        }
    }

    pub fn take_torn_write(&self) -> bool {
        std::mem::take(&mut lock(&self.progress).tears_next_write)
    }

    /// Counts the moment, and gives the disturbances that are due at it.
    pub fn take_due(&self, moment: Moment) -> Vec<Disturbance> {
        let Progress { calls, effects, steps, pending, .. } = &mut *lock(&self.progress);
        let is_due = |(when, _): &mut (When, Disturbance)| match (*when, moment) {
            (When::Call(number), Moment::Before) => number == *calls,
            (When::Step(words), Moment::Before) => steps.iter().any(|step| step.starts_with(words)),
            (When::Effect(number), Moment::After(_)) => number == *effects,
            (When::After(wanted), Moment::After(name)) => wanted == name,
            _ => false,
        };
        let due = pending.extract_if(.., is_due).map(|(_, disturbance)| disturbance).collect();
        *if matches!(moment, Moment::Before) { calls } else { effects } += 1;
        due
    }
}
