//! Creates a cluster: on empty hosts, on data that was kept, or over what a killed create left.

use super::lock::queue_for;
use super::preflight::Preflight;
use super::{Poller, RETRY_TIMEOUT, Reconciler};
use crate::cluster::config::input::Restore;
use crate::cluster::observer::Inventory;
use crate::cluster::planner::Refusal;
use crate::cluster::record::Phase;
use crate::ssh::Pool;
use crate::support::{UserError, all_ok, boxed, join, pending_create};
use anyhow::{Context, Result, bail};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

impl Reconciler {
    /// Leaves no container behind when it fails, since Terraform keeps no state then.
    pub async fn create(&mut self, pool: &Arc<Pool>, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let config_dirs: BTreeSet<_> = self
            .actor()
            .wanted
            .iter()
            .flat_map(|member| {
                [member.name.clone(), member.peer.url()].map(|what| format!("{} {what}", member.route.host_id()))
            })
            .collect();
        let mut positions = vec![];
        for config_dir in &config_dirs {
            positions.push(queue_for(config_dir).await);
        }
        let outcome = self.within(limit, async |reconciler| reconciler.bootstrap(pool, restore).await).await;
        if outcome.is_err() && self.lock.record().is_some() {
            let time_limit = Duration::from_secs(if self.stop.is_cancelled() { 3 } else { 30 });
            let undo = async {
                let inventory = self.take_inventory().await?;
                self.clean_up_all(&inventory, false).await
            };
            tokio::time::timeout(time_limit, undo).await.ok();
        }
        self.lock.release().await;
        outcome
    }

    #[boxed]
    async fn bootstrap(&mut self, pool: &Arc<Pool>, restore: Option<&Restore>) -> Result<()> {
        all_ok(self.actor().wanted.iter().map(async |member| {
            let reached = self.stop.run_until_cancelled(self.observer.runtimes.get(&member.route).reach()).await;
            let cause = |error| {
                UserError::new(
                    "A host that is needed cannot be reached",
                    format!("{} on {}: {error:#}.", member.name, member.route),
                )
            };
            reached.ok_or_else(|| super::interrupted("the wait for a host"))?.map_err(cause)?;
            self.pull(member).await
        }))
        .await?;
        let mut inventory = self.inspect_every_host().await?;
        let mut past = self.read_the_past().await?;
        for predecessor in past.predecessors.iter_mut().filter(|record| record.phase != Phase::Destroyed) {
            self.clear_away(pool, predecessor).await?;
            self.observer.forget_all();
            inventory = self.inspect_every_host().await?;
        }
        if let Some(observed) = inventory
            .observation
            .observed_members
            .iter()
            .find(|observed| observed.host_state.as_ref().is_ok_and(|host_state| host_state.name_taken))
        {
            return Err(self.explain(&inventory, Refusal::NameTaken(observed.key.clone())).await);
        }
        self.check_clocks(&inventory)?;
        self.check_initial_members(&inventory).await?;
        self.preflight_done = Preflight::Fully;

        inventory.record = self.first_record(&inventory, past.predecessors.first()).await?;
        let resumes = inventory.record.phase == Phase::Bootstrapping { token: None };
        match restore {
            Some(restore) if resumes && inventory.record.restored.insert(restore.id.clone()) => {
                let detail = "The hosts hold data of these members, which is resumed instead. To replace it, change the restore's id and apply again.";
                self.warn("Nothing was restored", detail.into());
            }
            Some(restore) if !resumes => self.refuse_to_repeat_restore(&past, &restore.id).await?,
            None if !resumes => self.refuse_to_start_empty(&past).await?,
            _ => {}
        }
        self.prepare_fence_and_apply(&inventory);
        if let Some(restore) = restore {
            self.restore(restore).await?;
        }
        let bootstrapped = self.converge().await;
        if resumes {
            self.check_the_fit(bootstrapped)?;
            let directories =
                join(inventory.record.entries.iter().map(|entry| format!("{} on {}", entry.data(), entry.route)), ", ");
            self.warn(
                "The cluster resumed earlier data",
                format!("It holds what an earlier cluster of these members left in {directories}."),
            );
        } else {
            bootstrapped?;
        }
        self.await_writes().await?;
        let revision = self
            .last
            .iter()
            .flat_map(|inventory| inventory.observation.statuses.values())
            .map(|status| status.revision)
            .max()
            .unwrap_or(i64::MAX);
        // A new cluster's founders only start. Whatever else is wanted follows once it is live.
        if inventory.record.phase != Phase::Live && self.actor().spec.auth_enabled == Some(true) {
            let last = self.last.clone().context("nothing was observed")?;
            self.update_record(&last, |record| record.phase = Phase::Bootstrapping { token: None }).await?;
            self.converge().await?;
        }
        pending_create::write(&self.actor().spec.incarnation, revision);
        self.finish().await
    }

    async fn inspect_every_host(&mut self) -> Result<Inventory> {
        let inventory = self.take_inventory().await?;
        match inventory
            .observation
            .observed_members
            .iter()
            .find_map(|observed| Some((observed, observed.host_state.as_ref().err()?)))
        {
            Some((observed, cause)) => bail!(UserError::new(
                "A host that is needed cannot be reached",
                format!("{} on {}: {cause}.", observed.key, observed.location.address)
            )),
            None => Ok(inventory),
        }
    }

    async fn await_writes(&self) -> Result<()> {
        let inventory = self.last.as_ref().context("nothing was observed")?;
        let writable = inventory
            .connections
            .iter()
            .filter(|_| inventory.observation.member_list.is_some() && inventory.observation.alarms().is_empty());
        let writes = writable.map(async |(peer_url, etcd)| {
            let mut poller = Poller::default();
            while let Err(error) = etcd.take_a_write().await {
                let waited = poller.wait("the first write", &self.stop).await?;
                anyhow::ensure!(waited < RETRY_TIMEOUT, "The member at {peer_url} takes no write: {error:#}");
            }
            Ok(())
        });
        all_ok(writes).await.map(drop)
    }
}
