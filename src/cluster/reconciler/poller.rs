//! Spaces out the checks while one thing is waited for: quickly at first, since most waits are short.

use super::interrupt::interrupted;
use anyhow::Result;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(super) struct Poller {
    /// What is waited for, and since when.
    waiting: Option<(String, Instant)>,
}

impl Poller {
    /// Pauses, and gives for how long `reason` has now been waited for.
    pub async fn wait(&mut self, reason: &str, stop: &CancellationToken) -> Result<Duration> {
        self.waiting.take_if(|(earlier, _)| earlier != reason);
        let since = self.waiting.get_or_insert_with(|| (reason.into(), Instant::now())).1;
        let pause = (since.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500));
        stop.run_until_cancelled(sleep(pause)).await.ok_or_else(|| interrupted(&format!("the wait for {reason}")))?;
        Ok(since.elapsed())
    }

    pub fn has_waited(&self) -> bool {
        self.waiting.is_some()
    }
}
