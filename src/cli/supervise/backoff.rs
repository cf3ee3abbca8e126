//! Spaces out the supervisor's attempts at something that keeps failing.

use futures::FutureExt;
use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::time::Duration;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// Doubles the pause after each failure in a row.
#[derive(Default)]
pub struct Backoff {
    pub failures: u32,
    pub until: Option<Instant>,
    /// The members that have been unhealthy since the failures began.
    unhealthy: BTreeSet<String>,
}

impl Backoff {
    /// A pause that follows no failure.
    pub fn pause(length: Duration) -> Self {
        Self { until: Some(Instant::now() + length), ..Self::default() }
    }

    pub fn is_over(&self) -> bool {
        self.until.is_none_or(|until| until <= Instant::now())
    }

    /// Ends the pause if another member has become unhealthy, so that its repair is not delayed by earlier failures.
    pub fn notice_unhealthy(&mut self, member: &str) {
        if self.unhealthy.insert(member.into()) {
            self.until = None;
        }
    }

    pub fn fail(&mut self, first: Duration) -> Duration {
        let pause = first.saturating_mul(2 << self.failures.min(10)).min(LONGEST_BACKOFF);
        (self.failures, self.until) = (self.failures + 1, Some(Instant::now() + pause));
        pause
    }
}

/// Runs `work`, and starts it again if it panics. Otherwise the supervisor would look alive, but no longer repair or back
/// up the cluster at `address`.
pub async fn again_after_panics<F: Future<Output = ()>>(
    address: &str,
    first_pause: Duration,
    stop: &CancellationToken,
    work: impl Fn() -> F,
) {
    let mut backoff = Backoff::default();
    while !stop.is_cancelled() && AssertUnwindSafe(work()).catch_unwind().await.is_err() {
        let pause = backoff.fail(first_pause);
        tracing::error!(
            "{address}: the supervisor has met a bug. Please report it. That work starts again in {pause:?}"
        );
        stop.run_until_cancelled(tokio::time::sleep(pause)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_that_panics_is_started_again_until_it_ends() {
        let tries = std::cell::Cell::new(0);
        let work = || async { assert!(tries.replace(tries.get() + 1) == 2) };
        again_after_panics("main", Duration::from_secs(1), &CancellationToken::new(), work).await;
        assert_eq!(tries.get(), 3);
    }

    #[test]
    fn only_a_newly_unhealthy_member_ends_the_pause() {
        let mut backoff = Backoff::default();
        backoff.notice_unhealthy("m3");
        backoff.fail(LONGEST_BACKOFF);
        backoff.notice_unhealthy("m3");
        assert!(!backoff.is_over());
        backoff.notice_unhealthy("m2");
        assert!(backoff.is_over());
    }
}
