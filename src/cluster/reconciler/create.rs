//! Creates a cluster: on empty hosts, on data that was kept, or over what a killed create left.

use super::lock::queue_for;
use super::preflight::Vetted;
use super::{Engine, Pace, RETRY_PATIENCE};
use crate::cluster::config::input::Restore;
use crate::cluster::observer::Survey;
use crate::cluster::planner::Refusal;
use crate::cluster::record::Phase;
use crate::ssh::Pool;
use crate::support::{Problem, all_ok, boxed, join, pending_create};
use anyhow::{Context, Result, bail};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

impl Engine {
    /// Leaves no container behind when it fails, since Terraform keeps no state then.
    pub async fn create(&mut self, pool: &Arc<Pool>, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let homes: BTreeSet<_> = self
            .actor()
            .wanted
            .iter()
            .flat_map(|member| {
                [member.name.clone(), member.peer.url()].map(|what| format!("{} {what}", member.route.host_id()))
            })
            .collect();
        let mut places = vec![];
        for home in &homes {
            places.push(queue_for(home).await);
        }
        let outcome = self.within(limit, async |engine| engine.found(pool, restore).await).await;
        if outcome.is_err() && self.turn.record().is_some() {
            let patience = Duration::from_secs(if self.stop.is_cancelled() { 3 } else { 30 });
            let undo = async {
                let survey = self.look().await?;
                self.clean_up_all(&survey, false).await
            };
            tokio::time::timeout(patience, undo).await.ok();
        }
        self.turn.release().await;
        outcome
    }

    #[boxed]
    async fn found(&mut self, pool: &Arc<Pool>, restore: Option<&Restore>) -> Result<()> {
        all_ok(self.actor().wanted.iter().map(async |member| {
            let reached = self.stop.run_until_cancelled(self.observer.engines.get(&member.route).reach()).await;
            let cause = |error| {
                Problem::new(
                    "A host that is needed cannot be reached",
                    format!("{} on {}: {error:#}.", member.name, member.route),
                )
            };
            reached.ok_or_else(|| super::interrupted("the wait for a host"))?.map_err(cause)?;
            self.pull(member).await
        }))
        .await?;
        let mut survey = self.look_at_every_host().await?;
        let mut past = self.read_the_past().await?;
        for predecessor in past.predecessors.iter_mut().filter(|record| record.phase != Phase::Destroyed) {
            self.clear_away(pool, predecessor).await?;
            self.observer.forget_all();
            survey = self.look_at_every_host().await?;
        }
        if let Some(place) = survey.seen.places.iter().find(|place| place.site.as_ref().is_ok_and(|site| site.squatted))
        {
            return Err(self.explain(&survey, Refusal::NameTaken(place.seat.clone())).await);
        }
        self.vet_clocks(&survey)?;
        self.vet_founders(&survey).await?;
        self.vetted = Vetted::Fully;

        survey.record = self.first_record(&survey, past.predecessors.first()).await?;
        let resumes = survey.record.phase == Phase::Founding { token: None };
        match restore {
            Some(restore) if resumes && survey.record.restored.insert(restore.id.clone()) => {
                let detail = "The hosts hold data of these members, which is resumed instead. To replace it, change the restore's id and apply again.";
                self.warn("Nothing was restored", detail.into());
            }
            Some(restore) if !resumes => self.refuse_to_repeat_restore(&past, &restore.id).await?,
            None if !resumes => self.refuse_to_start_empty(&past).await?,
            _ => {}
        }
        self.prepare_claim(&survey);
        if let Some(restore) = restore {
            self.restore(restore).await?;
        }
        let founded = self.converge().await;
        if resumes {
            self.check_the_fit(founded)?;
            let directories =
                join(survey.record.entries.iter().map(|entry| format!("{} on {}", entry.data(), entry.route)), ", ");
            self.warn(
                "The cluster resumed earlier data",
                format!("It holds what an earlier cluster of these members left in {directories}."),
            );
        } else {
            founded?;
        }
        self.await_writes().await?;
        let revision = self
            .last
            .iter()
            .flat_map(|survey| survey.seen.pulses.values())
            .map(|pulse| pulse.revision)
            .max()
            .unwrap_or(i64::MAX);
        // A new cluster's founders only start. Whatever else is wanted follows once it is live.
        if survey.record.phase != Phase::Live && self.actor().spec.auth_enabled == Some(true) {
            let last = self.last.clone().context("nothing was observed")?;
            self.amend(&last, |record| record.phase = Phase::Founding { token: None }).await?;
            self.converge().await?;
        }
        pending_create::write(&self.actor().spec.incarnation, revision);
        self.finish().await
    }

    async fn look_at_every_host(&mut self) -> Result<Survey> {
        let survey = self.look().await?;
        match survey.seen.places.iter().find_map(|place| Some((place, place.site.as_ref().err()?))) {
            Some((place, cause)) => bail!(Problem::new(
                "A host that is needed cannot be reached",
                format!("{} on {}: {cause}.", place.seat, place.spot.address)
            )),
            None => Ok(survey),
        }
    }

    async fn await_writes(&self) -> Result<()> {
        let survey = self.last.as_ref().context("nothing was observed")?;
        let writable =
            survey.connections.iter().filter(|_| survey.seen.roster.is_some() && survey.seen.alarms().is_empty());
        let writes = writable.map(async |(peer_url, etcd)| {
            let mut pace = Pace::default();
            while let Err(error) = etcd.take_a_write().await {
                let waited = pace.wait("the first write", &self.stop).await?;
                anyhow::ensure!(waited < RETRY_PATIENCE, "The member at {peer_url} takes no write: {error:#}");
            }
            Ok(())
        });
        all_ok(writes).await.map(drop)
    }
}
