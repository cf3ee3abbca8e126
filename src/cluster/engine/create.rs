//! Creates a cluster: on empty hosts, on data that was kept, or over what a killed create left.

use super::turn::queue_for;
use super::{Engine, Mode, Pace, RETRY_PATIENCE, receipt};
use crate::cluster::Actor;
use crate::cluster::observation::{Claim, quorum};
use crate::cluster::observe::{Observer, Survey};
use crate::cluster::plan::Refusal;
use crate::cluster::record::{Entry, Owner, Phase, Record};
use crate::cluster::spec::wish::Restore;
use crate::cluster::spec::{Member, Seat, Spec, labels};
use crate::container::Files;
use crate::host::Pool;
use crate::support::all_ok;
use crate::support::{Problem, boxed, join, lock, random_id};
use anyhow::{Context, Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const DOES_NOT_FIT: &str = "The hosts hold data of other members";
const WAY_OUT: &str = "To resume it, create exactly the members that it had. To start empty, give the members other names or another data_dir, or delete the old data.";

impl Engine {
    /// Leaves no container behind when it fails, since Terraform keeps no state then.
    pub async fn create(&mut self, pool: &Arc<Pool>, restore: Option<&Restore>, limit: Duration) -> Result<()> {
        let homes: BTreeSet<_> =
            self.actor().wanted.iter().map(|member| format!("{} {}", member.route.host_id(), member.name)).collect();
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
        let mut predecessors: Vec<Record> = survey
            .looks
            .values()
            .filter_map(|(entry, look)| {
                look.record().ok()?.filter(|record| record.entries.iter().any(|old| old.seat.name == entry.seat.name))
            })
            .collect();
        predecessors.sort_by_key(|record| std::cmp::Reverse(record.age()));
        let mut met = BTreeSet::new();
        predecessors.retain(|record| met.insert(record.incarnation.clone()));
        for predecessor in predecessors.iter_mut().filter(|record| record.phase != Phase::Destroyed) {
            self.clear_away(pool, predecessor).await?;
            self.observer.forget_all();
            survey = self.look_at_every_host().await?;
        }
        if let Some(place) = survey.seen.places.iter().find(|place| place.site.as_ref().is_ok_and(|site| site.squatted))
        {
            return Err(self.explain(&survey, Refusal::NameTaken(place.seat.clone())).await);
        }
        all_ok(self.actor().wanted.iter().map(|member| self.vet_host(&survey, member))).await?;
        self.vetted = true;

        survey.record = self.first_record(&survey, predecessors.first()).await?;
        let resumes = survey.record.phase == Phase::Founding { token: None };
        if let Some(restore) = restore.filter(|_| resumes) {
            survey.record.restored.insert(restore.id.clone());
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
            .unwrap_or(0);
        // A new cluster's founders only start. Whatever else is wanted follows once it is live.
        if survey.record.phase != Phase::Live && self.actor().spec.auth_enabled == Some(true) {
            let last = self.last.clone().context("nothing was observed")?;
            self.amend(&last, |record| record.phase = Phase::Founding { token: None }).await?;
            self.converge().await?;
        }
        receipt::write(&self.actor().spec.incarnation, revision);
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

    /// Removes the containers of a create that never finished. A cluster that did finish is somebody's, and is refused.
    async fn clear_away(&self, pool: &Arc<Pool>, old: &mut Record) -> Result<()> {
        let spec = Spec { incarnation: old.incarnation.clone(), ..self.actor().spec.clone() };
        let actor = Actor { host_keys: self.observer.engines.hosts.keys(), ..Actor::for_cluster(&spec, None, None) };
        let mut engine = Self::on(Arc::new(Observer::new(pool, actor)), Mode::Apply, &self.stop);
        let survey = engine.look().await?;
        *old = survey.record.clone();
        let exists = survey
            .seen
            .places
            .iter()
            .find(|place| place.claim != Claim::Vacant && (place.site.is_err() || place.process().is_some()));
        let revision = survey.seen.pulses.values().map(|pulse| pulse.revision).max().unwrap_or(i64::MAX);
        if let Some(place) =
            exists.filter(|_| old.phase == Phase::Live && !receipt::vouches_for(&old.incarnation, revision))
        {
            let detail = format!(
                "{} on {} belongs to the cluster {:?}, which this state does not know. To manage that cluster here, use \
                 `terraform import` with the ID {}. For a second cluster, use other member names and ports. \
                 create_before_destroy needs those too, or other hosts.",
                place.seat, place.spot.address, old.name, place.spot.address
            );
            bail!(Problem::new("Another cluster runs on these hosts", detail));
        }
        if old.phase == Phase::Live && exists.is_some() {
            let seats =
                |record: &Record| record.entries.iter().map(|entry| entry.seat.clone()).collect::<BTreeSet<_>>();
            let untouched = revision <= 1 && seats(old) != self.wanted_seats();
            old.phase = Phase::Founding { token: untouched.then(random_id) };
        }
        // The claim fences off a create that is still running.
        engine.claim(&Survey { record: old.clone(), ..survey.clone() }).await?;
        engine.clean_up_all(&survey, false).await?;
        old.generation += 1;
        receipt::forget_receipt(&old.incarnation);
        engine.take_warnings().into_iter().for_each(|warning| self.warn(warning.summary, warning.detail));
        Ok(())
    }

    fn wanted_seats(&self) -> BTreeSet<Seat> {
        self.actor().wanted.iter().map(Member::seat).collect()
    }

    /// Decides, from the data on the hosts, whether to found a cluster or to resume one.
    async fn first_record(&self, survey: &Survey, old: Option<&Record>) -> Result<Record> {
        let actor = self.actor();
        let mut record = Record {
            generation: old.map_or(0, |old| old.generation),
            ..Record::new(&actor.spec.incarnation, &actor.spec.name)
        };
        let mut holding = BTreeMap::new();
        for member in &actor.wanted {
            let mut entry = Entry::new(member, &Owner::Cluster);
            let before = old
                .into_iter()
                .flat_map(|old| &old.entries)
                .find(|old| old.seat.name == member.name && old.seat.data_dir == member.data_dir);
            entry.data_path = before.map(|old| old.data_path.clone()).unwrap_or_default();
            let (_, look) = survey.looks.get(&entry.seat).context("a host was not seen")?;
            let docker = self.observer.docker(&entry);
            let files = Files { docker: &docker, helper: actor.helper(&entry.seat), through: None };
            if if entry.data_path.is_empty() {
                look.has_data()
            } else {
                files.exists(&format!("{}/member/wal", entry.data())).await?
            } {
                holding.insert(
                    entry.seat.clone(),
                    (before.is_some(), look.record()?.is_some(), format!("{} on {}", entry.data(), member.route)),
                );
            }
            record.entries.push(entry);
        }
        let same_members = old.is_some_and(|old| {
            old.entries.iter().map(|entry| entry.seat.clone()).collect::<BTreeSet<_>>() == self.wanted_seats()
        });
        let unfinished = old.and_then(|old| {
            if let Phase::Founding { token: Some(token) } = &old.phase { Some(token.clone()) } else { None }
        });
        let scratch = unfinished.is_some() && holding.values().all(|(recorded, ..)| *recorded);
        let unrecorded =
            holding.len() == record.entries.len() && holding.values().all(|(_, has_record, _)| !has_record);
        let token = if holding.is_empty() {
            Some(random_id())
        } else if scratch && same_members {
            unfinished
        } else if scratch {
            let fresh = record.fresh_path();
            record
                .entries
                .iter_mut()
                .filter(|entry| holding.contains_key(&entry.seat))
                .for_each(|entry| entry.data_path = fresh.clone());
            Some(random_id())
        } else if same_members && holding.len() >= quorum(record.entries.len()) || unrecorded {
            record.restored = old.map(|old| old.restored.clone()).unwrap_or_default();
            None
        } else {
            let had = old.map(|old| {
                format!(
                    " It had {}.",
                    join(old.entries.iter().map(|entry| format!("{} at {}", entry.seat, entry.seat.peer_url)), ", ")
                )
            });
            let places = join(holding.values().map(|(.., place)| place), ", ");
            bail!(Problem::new(
                DOES_NOT_FIT,
                format!(
                    "An earlier cluster left data in {places}, which does not fit these members.{} {WAY_OUT}",
                    had.unwrap_or_default()
                )
            ));
        };
        Ok(Record { phase: Phase::Founding { token }, ..record })
    }

    /// Data that no record describes shows whose it is only once it runs.
    fn check_the_fit(&self, founded: Result<()>) -> Result<()> {
        let seen = &self.last.as_ref().context("nothing was observed")?.seen;
        let others: Vec<_> =
            seen.peers().filter(|peer| seen.place_of(peer).is_none()).map(|peer| peer.label()).collect();
        match founded {
            Err(error) if seen.roster.is_none() && !self.stop.is_cancelled() => {
                bail!(Problem::new(
                    DOES_NOT_FIT,
                    format!("The data on the hosts forms no quorum with these members. {WAY_OUT}\n\n{error:#}")
                ))
            }
            _ if !others.is_empty() => bail!(Problem::new(
                DOES_NOT_FIT,
                format!("The data on the hosts also has the members {}. {WAY_OUT}", join(others, ", "))
            )),
            founded => founded,
        }
    }

    async fn await_writes(&self) -> Result<()> {
        let survey = self.last.as_ref().context("nothing was observed")?;
        let writable = survey.connections.iter().filter(|_| survey.seen.alarms().is_empty());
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

/// Ports that clusters of this apply have chosen and may not listen on yet, by host.
static CHOSEN: Mutex<BTreeSet<(String, u16)>> = Mutex::new(BTreeSet::new());

/// The first of 2379, 2479, 2579… from which a new cluster's ports are free on all of its hosts. One whose members
/// left a record there gets the ports that it had, since its data fits no others. With `fixed`, only notes the choice.
pub async fn free_base_port(pool: &Arc<Pool>, spec: &Spec, fixed: bool) -> Result<u16> {
    let wanted = |shift: u16| -> Vec<_> {
        let ports = |member: &'_ Member| {
            [member.server.port, member.peer.port]
                .map(|port| (member.route.host_id(), member.peer.address.clone(), port.saturating_add(shift)))
        };
        spec.members.values().flat_map(ports).collect()
    };
    let choose = |shift: u16| {
        let (mut chosen, ports) =
            (lock(&CHOSEN), wanted(shift).into_iter().map(|(host, _, port)| (host, port)).collect::<BTreeSet<_>>());
        let free = chosen.is_disjoint(&ports);
        chosen.extend(ports.into_iter().filter(|_| free));
        free
    };
    if fixed {
        choose(0);
        return Ok(Spec::CLIENT_PORT);
    }
    let observer = Observer::new(pool, Actor::for_cluster(spec, None, None));
    for member in spec.members.values() {
        let docker = observer.engines.get(&member.route);
        docker.reach().await.with_context(|| member.name.clone())?;
    }
    let survey = observer.survey(None).await?;
    let recorded = survey.looks.values().filter_map(|(_, look)| look.record().ok()?).flat_map(|record| record.entries);
    if let Some(base) = recorded
        .filter(|entry| spec.members.contains_key(&entry.seat.name))
        .filter_map(|entry| crate::cluster::etcd::Url::parse(&entry.client_url))
        .map(|url| url.port)
        .min()
    {
        choose(base.saturating_sub(Spec::CLIENT_PORT));
        return Ok(base);
    }
    // A member that is stopped still has a right to its ports.
    let labelled =
        survey.looks.values().flat_map(|(_, look)| &look.listed).filter_map(|listed| listed.labels.get(labels::PORTS));
    let labelled: BTreeSet<u16> =
        labelled.flat_map(|ports| ports.split(',')).filter_map(|port| port.parse().ok()).collect();
    for shift in
        (0..250).map(|step| step * 100).filter(|shift| wanted(*shift).iter().all(|(.., port)| !labelled.contains(port)))
    {
        let asked =
            spec.members.values().flat_map(|member| [&member.server, &member.peer].map(|endpoint| (member, endpoint)));
        let open = all_ok(asked.map(async |(member, endpoint)| {
            observer.engines.hosts.get(&member.route).port_is_open(&endpoint.address, endpoint.port + shift).await
        }));
        if !open.await?.contains(&true) && choose(shift) {
            return Ok(Spec::CLIENT_PORT + shift);
        }
    }
    bail!(Problem::new("A port is in use", "No free ports were found on the hosts. Set client_port and peer_port."))
}
