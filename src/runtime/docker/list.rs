//! Lists a host's containers, without the helper containers that other processes are using.

use super::Docker;
use crate::runtime::{Helper, ListedContainer, Runtime};
use crate::support::Timestamp;
use anyhow::{Context, Result};
use http::Method;
use serde::Deserialize;
use std::collections::{HashMap, HashSet};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// A helper container that is older than this is listed without a wait.
const YOUNG_SECONDS: Timestamp = 5;
/// Most helper containers serve one call, and are gone long before this.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    id: String,
    #[serde(default)]
    created: Timestamp,
    names: Option<Vec<String>>,
    state: Option<String>,
    command: Option<String>,
    labels: Option<HashMap<String, String>>,
}

impl Docker {
    /// A plan and the supervisor read a host at the same time, and neither may take the other's helper container for
    /// what a killed run has left. So another process's new helper is listed only if it is still there after a wait.
    pub(super) async fn list_all(&self) -> Result<Vec<ListedContainer>> {
        let is_foreign_helper = |summary: &Summary| {
            summary.labels.as_ref().is_some_and(|labels| Helper::is_of_another_process(labels, &self.process))
        };
        let mut summaries = self.summaries().await?;
        let (now, deadline) = (self.clock(), Instant::now() + LONGEST_WAIT);
        let seen_first: HashSet<_> = summaries.iter().map(|summary| summary.id.clone()).collect();
        let may_be_in_use = |summary: &Summary| is_foreign_helper(summary) && now - summary.created <= YOUNG_SECONDS;
        let mut has_waited_enough = false;
        while !has_waited_enough && summaries.iter().any(may_be_in_use) {
            sleep(POLL_INTERVAL).await;
            has_waited_enough = Instant::now() >= deadline;
            summaries = self.summaries().await?;
            // A helper container that was made during the wait belongs to a process that is alive.
            summaries.retain(|summary| seen_first.contains(&summary.id) || !is_foreign_helper(summary));
        }
        let listed = |summary: Summary| ListedContainer {
            id: summary.id,
            runtime: self.engine,
            name: summary.names.iter().flatten().next().map_or("", |name| name.trim_start_matches('/')).to_owned(),
            running: summary.state.as_deref() == Some("running"),
            command: summary.command.unwrap_or_default(),
            labels: summary.labels.unwrap_or_default(),
        };
        Ok(summaries.into_iter().map(listed).collect())
    }

    async fn summaries(&self) -> Result<Vec<Summary>> {
        let answer = self.request(Method::GET, "/containers/json?all=true", None).await?;
        Ok(serde_json::from_value(answer.context("the engine lists no containers")?)?)
    }
}
