//! Spaces out the supervisor's attempts at something that keeps failing.

use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::Instant;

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

#[cfg(test)]
mod tests {
    use super::*;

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
