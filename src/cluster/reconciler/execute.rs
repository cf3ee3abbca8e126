//! Carries out one step.

use super::Engine;
use super::destroy::Departure;
use crate::cluster::config::{Member, Seat};
use crate::cluster::observer::Survey;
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
const CALL_PATIENCE: Duration = Duration::from_secs(10);

impl Engine {
    /// A call to etcd that fails may or may not have taken effect. Its error comes back as `Some`: look, and try again.
    #[boxed]
    pub(super) async fn execute(&mut self, survey: &Survey, steps: &[Step]) -> Result<Option<anyhow::Error>> {
        match &steps[0] {
            Step::Enlist { seat, .. } => self.enlist(survey, seat).await?,
            Step::Retire(seat, disposal) => {
                match self.clean_up(survey, seat, *disposal, Departure::ClusterGoesOn).await {
                    // A failing disk must not hold up its member's replacement.
                    Err(error) if self.actor().wanted_member(seat).is_none() && !error.is::<HostError>() => {
                        self.warn_of_leftovers(survey, seat, &format!("{error:#}"));
                    }
                    outcome => outcome?,
                }
                self.amend(survey, |record| record.entries.retain(|entry| entry.seat != *seat)).await?;
            }
            Step::Sweep(_) | Step::Write { .. } | Step::Start(_) | Step::Launch { .. } | Step::Restart { .. } => {
                all_ok(steps.iter().map(|step| self.on_host(survey, step))).await?;
            }
            step => {
                let outcome = tokio::time::timeout(CALL_PATIENCE, self.in_etcd(survey, step)).await;
                return Ok(outcome.unwrap_or_else(|_| Err(anyhow!("etcd does not answer"))).err());
            }
        }
        Ok(None)
    }

    #[boxed]
    async fn on_host(&self, survey: &Survey, step: &Step) -> Result<()> {
        let seat = step.seat().context("the step has no member")?;
        let (entry, look) = survey.looks.get(seat).context("the member's host was not seen")?;
        let docker = self.observer.docker(entry);
        self.observer.forget(seat);
        let is_learner = || survey.seen.peers().any(|peer| peer.learner && peer.peer_url == seat.peer_url);
        match step {
            Step::Sweep(_) => all_ok(look.leftovers.iter().map(|id| docker.remove(id))).await.map(drop),
            Step::Write { trust, leaves, .. } => self.reload_certificates(survey, (entry, look), trust, *leaves).await,
            Step::Start(_) => {
                // One that will not start gets a new container next.
                let started = docker.resume(look.found.as_ref().context("the container has gone")?).await;
                started.unwrap_or_else(|error| tracing::warn!("cannot start {seat}: {error:#}"));
                Ok(())
            }
            Step::Launch { trust, leaves, .. } => match self.launch(survey, entry, trust, *leaves).await {
                // The planner takes a learner that does not run out again, and then reports this.
                Err(error) if is_learner() && !error.is::<HostError>() => {
                    crate::support::lock(&self.last_words).insert(seat.clone(), format!("\n\n{error:#}"));
                    Ok(())
                }
                outcome => outcome,
            },
            Step::Restart { trust, leaves, .. } => self.restart(survey, entry, trust, *leaves).await,
            _ => Ok(()),
        }
        .with_context(|| format!("Cannot {step} on {}", docker.host.route))
    }

    async fn in_etcd(&self, survey: &Survey, step: &Step) -> Result<()> {
        let leader = || survey.seen.leader().and_then(|leader| survey.connection(leader)).context("there is no leader");
        match step {
            Step::AddLearner(seat) => {
                let learner = Some(MemberAddOptions::new().with_is_learner());
                leader()?.client.member_add([seat.peer_url.clone()], learner).await.map(drop).map_err(explain)
            }
            // Forwarding a promotion fails with auth on.
            Step::Promote(peer) => leader()?.client.member_promote(peer.id).await.map(drop).map_err(explain),
            Step::MoveLeader { to, .. } => leader()?.client.move_leader(to.id).await.map(drop).map_err(explain),
            Step::Remove(peer) => self.remove(survey, peer).await,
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

    async fn remove(&self, survey: &Survey, peer: &Peer) -> Result<()> {
        if let Some(place) = survey.seen.place_of(peer).filter(|_| peer.learner) {
            let words = self.last_words(survey, &place.seat).await;
            crate::support::lock(&self.last_words).insert(place.seat.clone(), words);
        }
        let others = survey.seen.leader().into_iter().chain(survey.seen.voters()).filter(|other| other.id != peer.id);
        let mut etcd =
            others.into_iter().find_map(|other| survey.connection(other)).context("no other member serves")?;
        etcd.client.member_remove(peer.id).await.map_err(explain)?;
        self.observer.lines.close(&peer.peer_url);
        // It is about to exit, and asking it anything would only wait for that.
        if let Some((entry, found)) = survey
            .seen
            .place_of(peer)
            .and_then(|place| survey.looks.get(&place.seat))
            .and_then(|(entry, look)| Some((entry, look.found.as_ref()?)))
        {
            self.observer.docker(entry).stop_within(&found.id, 0).await.ok();
        }
        Ok(())
    }

    /// Old data is never deleted to make room: the joiner gets a directory beside it.
    async fn enlist(&mut self, survey: &Survey, seat: &Seat) -> Result<()> {
        let member = self.actor().wanted_member(seat).context("the member is not wanted")?;
        let mut entry = Entry {
            joining: self.actor().owner != Owner::Cluster,
            trust: Some(member.trust(now())),
            badge: member.badge(now()),
            ..self.new_entry(&member)
        };
        let existing = self.existing_data(&member).await?;
        if existing.is_occupied {
            (entry.data_path, entry.lodger) = (self.held(survey).fresh_path(), !existing.locations.is_empty());
        }
        if entry.lodger {
            let detail = format!(
                "{seat} starts empty in {}. The data in {} on {} is not used, and no purge touches it. Delete it once \
                 you no longer need it.",
                entry.data(),
                join(existing.locations, " and "),
                member.route
            );
            self.warn("Old data was left in place", detail);
        }
        self.amend(survey, |record| record.entries.push(entry)).await
    }

    pub(super) async fn existing_data(&self, member: &Member) -> Result<ExistingData> {
        let docker = self.observer.engines.get(&member.route);
        ExistingData::find(&self.files(&docker, &member.seat()), &member.data_dir).await
    }

    /// The end of a member's log, set off for a message.
    pub(super) async fn last_words(&self, survey: &Survey, seat: &Seat) -> String {
        let live =
            survey.looks.get(seat).and_then(|(entry, look)| Some((self.observer.docker(entry), look.found.as_ref()?)));
        let log = match live {
            Some((docker, found)) => super::recreate::log_excerpt(&docker, &found.id, seat).await,
            None => String::new(),
        };
        let kept = crate::support::lock(&self.last_words).get(seat).cloned();
        kept.filter(|_| log.is_empty()).unwrap_or(log)
    }
}
