//! Stops a container, and does not wait for an etcd that has nothing left to do.
//!
//! etcd closes its client connections, its WAL and its database, and only then its peer port. That last part waits one to
//! five seconds for idle connections of other members, and the cluster tolerates one failure fewer for all that time.

use super::{Docker, start_time};
use crate::etcd::log;
use crate::runtime::RuntimeKind;
use crate::support::boxed;
use anyhow::Result;
use bollard::query_parameters as query;
use futures::StreamExt;
use std::time::Duration;

/// etcd may log the awaited line before its log is followed, and a few lines after it.
const EARLIER_LINES: &str = "100";

impl Docker {
    #[boxed]
    pub(super) async fn stop_container(&self, id: &str, grace: Duration) -> Result<()> {
        let options = query::StopContainerOptions { t: Some(grace.as_secs() as i32), ..Default::default() };
        let mut stop = Box::pin(self.api.stop_container(id, Some(options)));
        let can_end_early = self.runs_etcd && self.engine == RuntimeKind::Docker && !grace.is_zero();
        let stopped = tokio::select! {
            biased;
            stopped = &mut stop => stopped,
            _ = self.kill_once_data_is_closed(id), if can_end_early => stop.await,
        };
        self.optional(stopped).map(drop)
    }

    /// Does nothing if the log cannot be read or lacks the line, as with `log-level = "warn"`.
    async fn kill_once_data_is_closed(&self, id: &str) -> Option<()> {
        // An earlier run may have logged the line in the very second in which this one began.
        let since = start_time(&self.inspect_once(id).await.ok()??).saturating_add(1);
        let tail = EARLIER_LINES.into();
        let options = query::LogsOptions { stderr: true, follow: true, since, tail, ..Default::default() };
        let mut lines = self.api.logs(id, Some(options)).boxed();
        while !log::has_closed_its_data(&lines.next().await?.ok()?.to_string()) {}
        self.api.kill_container(id, None).await.ok()
    }
}
