//! Removes the helper containers that this process left on a host when it lost the connection.
//!
//! The planner has only those of other processes removed, since it cannot tell which of this one's are in use. A
//! supervisor's would therefore stay for as long as it runs, and every plan would show a step.

use super::Docker;
use crate::runtime::{Helper, ListedContainer, Runtime};
use crate::support::lock;
use anyhow::Result;
use std::collections::HashSet;
use std::sync::Mutex;

/// The IDs of containers whose removal failed, and the names of those whose creation got no answer.
#[derive(Default)]
pub(super) struct Unremoved(Mutex<HashSet<String>>);

impl Unremoved {
    pub fn note(&self, id_or_name: &str) {
        lock(&self.0).insert(id_or_name.into());
    }
}

impl Docker {
    /// Removes those helpers. A removal that fails again is noted again.
    pub(super) async fn list_without_abandoned_helpers(&self) -> Result<Vec<ListedContainer>> {
        let noted = lock(&self.unremoved.0).clone();
        let listed = self.list_all().await?;
        lock(&self.unremoved.0).retain(|id_or_name| !noted.contains(id_or_name));
        let (abandoned, others): (Vec<_>, _) = listed.into_iter().partition(|container| {
            Helper::is_of_process(&container.labels, &self.process)
                && (noted.contains(&container.id) || noted.contains(&container.name))
        });
        // An inspection that times out drops this future, so every removal gets a task of its own.
        let removals = abandoned.into_iter().map(|helper| {
            let docker = self.clone();
            tokio::spawn(async move { docker.remove(&helper.id).await })
        });
        futures::future::join_all(removals).await;
        Ok(others)
    }
}
