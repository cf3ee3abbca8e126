//! Carries out one step.

use super::Reconciler;
use super::destroy::Departure;
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::observer::Inventory;
use crate::cluster::planner::Step;
use crate::cluster::record::data_dir::ExistingData;
use crate::cluster::record::{Entry, Owner};
use crate::etcd::{Peer, explain};
use crate::ssh::HostError;
use crate::support::{all_ok, boxed, join, now};
use anyhow::{Context, Result, anyhow};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType, MemberAddOptions};
use std::time::Duration;

/// Longer than etcd's own limit on a request.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

impl Reconciler {
    /// A call to etcd that fails may or may not have taken effect. Its error comes back as `Some`: look, and try again.
    #[boxed]
    pub(super) async fn execute(&mut self, inventory: &Inventory, steps: &[Step]) -> Result<Option<anyhow::Error>> {
        match &steps[0] {
            Step::AllocateDataDir { member_key, .. } => self.allocate_data_dir(inventory, member_key).await?,
            Step::CleanUp(member_key, disposal) => {
                match self.clean_up(inventory, member_key, *disposal, Departure::ClusterGoesOn).await {
                    // A failing disk must not hold up its member's replacement.
                    Err(error) if self.actor().wanted_member(member_key).is_none() && !error.is::<HostError>() => {
                        self.warn_of_leftovers(inventory, member_key, &format!("{error:#}"));
                    }
                    outcome => outcome?,
                }
                self.update_record(inventory, |record| record.entries.retain(|entry| entry.key != *member_key)).await?;
            }
            Step::RemoveLeftovers(_)
            | Step::Write { .. }
            | Step::Start(_)
            | Step::Recreate { .. }
            | Step::Restart { .. } => {
                all_ok(steps.iter().map(|step| self.on_host(inventory, step))).await?;
            }
            step => {
                let outcome = tokio::time::timeout(CALL_TIMEOUT, self.in_etcd(inventory, step)).await;
                return Ok(outcome.unwrap_or_else(|_| Err(anyhow!("etcd does not answer"))).err());
            }
        }
        Ok(None)
    }

    #[boxed]
    async fn on_host(&self, inventory: &Inventory, step: &Step) -> Result<()> {
        let member_key = step.key().context("the step has no member")?;
        let (entry, inspection) = inventory.inspections.get(member_key).context("the member's host was not seen")?;
        let docker = self.observer.docker(entry);
        self.observer.forget(member_key);
        let is_learner =
            || inventory.observation.peers().any(|peer| peer.learner && peer.peer_url == member_key.peer_url);
        match step {
            Step::RemoveLeftovers(_) => all_ok(inspection.leftovers.iter().map(|id| docker.remove(id))).await.map(drop),
            Step::Write { trust, leaf_certificates, .. } => {
                self.reload_certificates(inventory, (entry, inspection), trust, *leaf_certificates).await
            }
            Step::Start(_) => {
                // One that will not start gets a new container next.
                let started = docker.resume(inspection.found.as_ref().context("the container has gone")?).await;
                started.unwrap_or_else(|error| tracing::warn!("cannot start {member_key}: {error:#}"));
                Ok(())
            }
            Step::Recreate { trust, leaf_certificates, .. } => {
                match self.recreate(inventory, entry, trust, *leaf_certificates).await {
                    // The planner takes a learner that does not run out again, and then reports this.
                    Err(error) if is_learner() && !error.is::<HostError>() => {
                        crate::support::lock(&self.log_excerpts).insert(member_key.clone(), format!("\n\n{error:#}"));
                        Ok(())
                    }
                    outcome => outcome,
                }
            }
            Step::Restart { trust, leaf_certificates, .. } => {
                self.restart(inventory, entry, trust, *leaf_certificates).await
            }
            _ => Ok(()),
        }
        .with_context(|| format!("Cannot {step} on {}", docker.host.route))
    }

    async fn in_etcd(&self, inventory: &Inventory, step: &Step) -> Result<()> {
        let leader = || {
            inventory.observation.leader().and_then(|leader| inventory.connection(leader)).context("there is no leader")
        };
        match step {
            Step::AddLearner(member_key) => {
                let learner = Some(MemberAddOptions::new().with_is_learner());
                leader()?.client.member_add([member_key.peer_url.clone()], learner).await.map(drop).map_err(explain)
            }
            // Forwarding a promotion fails with auth on.
            Step::Promote(peer) => leader()?.client.member_promote(peer.id).await.map(drop).map_err(explain),
            Step::MoveLeader { to, .. } => leader()?.client.move_leader(to.id).await.map(drop).map_err(explain),
            Step::Remove(peer) => self.remove(inventory, peer).await,
            Step::Disarm => {
                let mut client = leader()?.client;
                let raised = client.alarm(AlarmAction::Get, AlarmType::None, None).await.map_err(explain)?;
                for alarm in raised.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
                    let mut options = AlarmOptions::new();
                    options.with_member(alarm.member_id());
                    client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options)).await.map_err(explain)?;
                }
                Ok(())
            }
            Step::SetAuth(on) => crate::etcd::auth::switch(&leader()?, *on).await,
            _ => Ok(()),
        }
    }

    async fn remove(&self, inventory: &Inventory, peer: &Peer) -> Result<()> {
        if let Some(observed) = inventory.observation.member_of(peer).filter(|_| peer.learner) {
            let words = self.log_excerpts(inventory, &observed.key).await;
            crate::support::lock(&self.log_excerpts).insert(observed.key.clone(), words);
        }
        let others = inventory
            .observation
            .leader()
            .into_iter()
            .chain(inventory.observation.voters())
            .filter(|other| other.id != peer.id);
        let mut etcd =
            others.into_iter().find_map(|other| inventory.connection(other)).context("no other member serves")?;
        etcd.client.member_remove(peer.id).await.map_err(explain)?;
        self.observer.connections.close(&peer.peer_url);
        // It is about to exit, and asking it anything would only wait for that.
        if let Some((entry, found)) = inventory
            .observation
            .member_of(peer)
            .and_then(|observed| inventory.inspections.get(&observed.key))
            .and_then(|(entry, inspection)| Some((entry, inspection.found.as_ref()?)))
        {
            self.observer.docker(entry).stop_within(&found.id, 0).await.ok();
        }
        Ok(())
    }

    /// Old data is never deleted to make room: the joiner gets a directory beside it.
    async fn allocate_data_dir(&mut self, inventory: &Inventory, member_key: &MemberKey) -> Result<()> {
        let member = self.actor().wanted_member(member_key).context("the member is not wanted")?;
        let mut entry = Entry {
            joining: self.actor().owner != Owner::Cluster,
            trust: Some(member.trust(now())),
            peer_certificate: member.peer_certificate(now()),
            ..self.new_entry(&member)
        };
        let existing = self.existing_data(&member).await?;
        if existing.is_occupied {
            (entry.data_path, entry.shares_data_dir) =
                (self.held(inventory).fresh_path(), !existing.locations.is_empty());
        }
        if entry.shares_data_dir {
            let detail = format!(
                "{member_key} starts empty in {}. The data in {} on {} is not used, and no purge touches it. Delete it once \
                 you no longer need it.",
                entry.data(),
                join(existing.locations, " and "),
                member.route
            );
            self.warn("Old data was left in place", detail);
        }
        self.update_record(inventory, |record| record.entries.push(entry)).await
    }

    pub(super) async fn existing_data(&self, member: &Member) -> Result<ExistingData> {
        let docker = self.observer.runtimes.get(&member.route);
        ExistingData::find(&self.files(&docker, &member.key()), &member.data_dir).await
    }

    /// The end of a member's log, set off for a message.
    pub(super) async fn log_excerpts(&self, inventory: &Inventory, member_key: &MemberKey) -> String {
        let live = inventory
            .inspections
            .get(member_key)
            .and_then(|(entry, inspection)| Some((self.observer.docker(entry), inspection.found.as_ref()?)));
        let log = match live {
            Some((docker, found)) => super::recreate::log_excerpt(&docker, &found.id, member_key).await,
            None => String::new(),
        };
        let kept = crate::support::lock(&self.log_excerpts).get(member_key).cloned();
        kept.filter(|_| log.is_empty()).unwrap_or(log)
    }
}
