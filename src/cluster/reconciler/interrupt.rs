//! Ends a run after Ctrl-C or its time limit, but not while members that it has stopped are still down.

use super::Reconciler;
use crate::support::UserError;
use anyhow::{Result, bail};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

/// How long the step in hand may go on.
const GRACE: Duration = Duration::from_secs(6);
/// How much longer it may take to start members that this run has stopped. A second Ctrl-C ends the run at once.
const GRACE_FOR_STOPPED_MEMBERS: Duration = Duration::from_secs(120);

/// Counts the steps that have stopped a member and not yet started it again.
#[derive(Clone)]
pub(super) struct Downtimes(watch::Sender<()>);

/// One such step, for as long as this value lives.
pub(super) struct Downtime {
    _counted: watch::Receiver<()>,
}

impl Downtimes {
    pub fn new() -> Self {
        Self(watch::Sender::new(()))
    }

    pub fn begin(&self) -> Downtime {
        Downtime { _counted: self.0.subscribe() }
    }
}

impl Reconciler {
    /// Ends `work` at its next step after Ctrl-C or the time limit, and soon after that wherever it is.
    pub(super) async fn within(
        &mut self,
        limit: Duration,
        work: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (stop, downtimes, deadline) = (self.stop.clone(), self.downtimes.0.clone(), Instant::now() + limit);
        let cut_off = async {
            timeout_at(deadline, stop.cancelled()).await.ok();
            stop.cancel();
            sleep(GRACE).await;
            if downtimes.is_closed() {
                interrupted("a step")
            } else if timeout(GRACE_FOR_STOPPED_MEMBERS, downtimes.closed()).await.is_ok() {
                sleep(GRACE).await;
                interrupted("a step")
            } else {
                UserError::new("Interrupted", "A member was stopped and could not be started in time. Apply again now.")
                    .into()
            }
        };
        let outcome = tokio::select! {
            outcome = work(self) => outcome,
            error = cut_off => Err(error),
        };
        match outcome {
            Err(error) if self.restore_downtime.take().is_some() => {
                let detail = format!(
                    "The restore has begun to stop the members, and the cluster may be down until an apply finishes \
                     it.\n\n{error:#}"
                );
                bail!(UserError::new("The restore is not finished", detail))
            }
            Err(error) if Instant::now() >= deadline => {
                bail!(UserError::new(
                    "The time limit has passed",
                    format!("The limit in timeouts is {limit:?}. {error:#}")
                ))
            }
            outcome => outcome,
        }
    }

    /// A restore that has stopped the members goes on until they serve again.
    pub(super) fn stop_unless_restoring(&self) -> CancellationToken {
        if self.restore_downtime.is_some() { CancellationToken::new() } else { self.stop.clone() }
    }
}

pub(super) fn interrupted(before: &str) -> anyhow::Error {
    UserError::new("Interrupted", format!("Stopped before the end of {before}. Nothing is lost: apply again to go on."))
        .into()
}
