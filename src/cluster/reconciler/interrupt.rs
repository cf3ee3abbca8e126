//! Ends a run after Ctrl-C or its time limit, but not while members that it has stopped are still down.

use super::Reconciler;
use crate::cluster::rule::Rule;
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

pub(super) struct Interruption {
    /// Cancelled by Ctrl-C and by the time limit.
    pub stop: CancellationToken,
    /// It has a receiver for each `Downtime`.
    downtimes: watch::Sender<()>,
    /// From when a restore begins to stop the members until they have a quorum again.
    restore: Option<Downtime>,
}

/// For as long as this value lives, a step has stopped a member and not yet started it again.
pub(super) struct Downtime {
    _counted: watch::Receiver<()>,
}

impl Interruption {
    pub fn new(stop: &CancellationToken) -> Self {
        Self { stop: stop.child_token(), downtimes: watch::Sender::new(()), restore: None }
    }

    pub fn begin_downtime(&self) -> Downtime {
        Downtime { _counted: self.downtimes.subscribe() }
    }

    pub fn begin_restore(&mut self) {
        self.restore = Some(self.begin_downtime());
    }

    pub fn end_restore_if(&mut self, has_quorum: bool) {
        self.restore.take_if(|_| has_quorum);
    }

    pub fn must_finish_restore(&self) -> bool {
        self.restore.is_some()
    }

    /// A restore that has stopped the members goes on until they serve again.
    pub fn stop_unless_restoring(&self) -> CancellationToken {
        if self.must_finish_restore() { CancellationToken::new() } else { self.stop.clone() }
    }
}

/// Ends `work` at its next step after Ctrl-C or the time limit, and soon after that wherever it is.
pub(super) async fn within<T>(
    run: &mut Reconciler,
    limit: Duration,
    work: impl AsyncFnOnce(&mut Reconciler) -> Result<T>,
) -> Result<T> {
    let (stop, downtimes) = (run.interruption.stop.clone(), run.interruption.downtimes.clone());
    let deadline = Instant::now() + limit;
    let cut_off = async {
        timeout_at(deadline, stop.cancelled()).await.ok();
        stop.cancel();
        await_end_of_grace(&downtimes).await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work(run) => outcome,
        error = cut_off => Err(error),
    };
    match outcome {
        Err(error) if run.interruption.restore.take().is_some() => {
            let detail = format!(
                "The restore has begun to stop the members, and the cluster may be down until an apply finishes it.\n\n{error:#}"
            );
            bail!(UserError::new("The restore is not finished", detail))
        }
        Err(error) if Instant::now() >= deadline => {
            bail!(UserError::new("The time limit has passed", format!("The limit in timeouts is {limit:?}. {error:#}")))
        }
        outcome => outcome,
    }
}

/// A member that is started late in the grace period gets a whole one more in which to serve.
async fn await_end_of_grace(downtimes: &watch::Sender<()>) -> anyhow::Error {
    let has_stopped_member = || !downtimes.is_closed() && Rule::StoppedMembersOutlastCtrlC.holds();
    loop {
        if has_stopped_member() && timeout(GRACE_FOR_STOPPED_MEMBERS, downtimes.closed()).await.is_err() {
            let detail = "A member was stopped and could not be started in time. Apply again now.";
            return UserError::new("Interrupted", detail).into();
        }
        sleep(GRACE).await;
        if !has_stopped_member() {
            return interrupted("a step");
        }
    }
}

pub(super) fn interrupted(before: &str) -> anyhow::Error {
    let detail = format!("Stopped before the end of {before}. Nothing is lost: apply again to go on.");
    UserError::new("Interrupted", detail).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_grace_period_counts_from_the_start_of_a_stopped_member() {
        let (interruption, began) = (Interruption::new(&CancellationToken::new()), Instant::now());
        let (downtime, time_to_start) = (interruption.begin_downtime(), GRACE - Duration::from_secs(1));
        let start = async move {
            sleep(time_to_start).await;
            drop(downtime);
        };
        tokio::join!(start, await_end_of_grace(&interruption.downtimes));
        assert_eq!(began.elapsed(), time_to_start + GRACE);
    }
}
