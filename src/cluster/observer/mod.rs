//! Looks at every host and member at once, following the record to hosts that the state does not know.

mod collect;
mod connections;
mod inspect;
mod inventory;
pub mod log;
pub mod report;
mod search;

pub use connections::{Answer, Door, Lines, PATIENCE};
pub use inspect::{Look, PREVIOUS};
pub use inventory::Survey;

use super::Actor;
use super::config::{Seat, Spec};
use super::record::{Entry, Owner, Phase, Record};
use crate::etcd::{Etcd, Url, quorum};
use crate::runtime::{Docker, Engines, File, Item, Status};
use crate::ssh::{Hosts, Pool};
use crate::support::{Problem, boxed, lock, now};
use anyhow::{Result, anyhow};
use collect::{SUSPECT_PATIENCE, Visit};
use futures::future::{join_all, select_ok};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tokio::time::timeout;

pub struct Observer {
    pub actor: Actor,
    pub engines: Engines,
    pub lines: Lines,
    /// Hosts that did not answer, and why. They are tried again in the background.
    silent: Mutex<BTreeMap<String, String>>,
    suspects: Mutex<BTreeSet<String>>,
    looks: Mutex<BTreeMap<Seat, Look>>,
    /// Further seats at which the record may be found.
    leads: Vec<Entry>,
}

impl Observer {
    pub fn new(pool: &Arc<Pool>, actor: Actor) -> Self {
        let engines = Engines::new(Hosts::new(pool, actor.host_keys.clone()));
        Self {
            actor,
            engines,
            lines: Lines::default(),
            silent: Mutex::default(),
            suspects: Mutex::default(),
            looks: Mutex::default(),
            leads: vec![],
        }
    }

    pub fn following(self, leads: Vec<Entry>) -> Self {
        Self { leads, ..self }
    }

    pub fn suspect(&self, host_ids: impl Iterator<Item = String>) {
        lock(&self.suspects).extend(host_ids);
    }

    pub fn docker(&self, entry: &Entry) -> Docker {
        self.engines.get(&self.actor.route_to(entry))
    }

    /// The next look reads this seat's files again, and those of a successor that shares its home.
    pub fn forget(&self, seat: &Seat) {
        lock(&self.looks).retain(|other, _| other.name != seat.name);
    }

    pub fn forget_all(&self) {
        lock(&self.looks).clear();
    }

    /// The next look checks that nobody has written the record since.
    pub fn doubt(&self) {
        lock(&self.looks).values_mut().for_each(|look| look.doubted = true);
    }

    pub fn forget_data(&self) {
        lock(&self.looks).values_mut().for_each(|look| look.data = None);
    }

    /// Spares reading back what we have just written to a seat's home.
    pub fn wrote(&self, seat: &Seat, items: &[(String, Item)]) {
        if let Some(look) = lock(&self.looks).get_mut(seat) {
            for (name, item) in items {
                if let Item::File(file) = item {
                    look.home.insert(name.clone(), file.clone());
                }
            }
        }
    }

    /// Spares reading back the files of a container that we have just started.
    pub async fn started(&self, entry: &Entry, id: &str, before: &Look, written: BTreeMap<String, File>) {
        let found = self.docker(entry).inspect(id).await.ok().flatten();
        if found.as_ref().is_some_and(|found| found.status == Status::Running)
            && !before.blind
            && !before.containers_only
        {
            let mut look = Look { found, files: before.files.clone(), home: before.home.clone(), ..Look::default() };
            let home = format!("{}/", entry.seat.home());
            look.home.extend(
                written.iter().filter_map(|(path, file)| Some((path.strip_prefix(&home)?.into(), file.clone()))),
            );
            look.files.extend(written);
            lock(&self.looks).insert(entry.seat.clone(), look);
        }
    }

    /// `held` is the record of an actor whose turn it is, which no host can have a newer version of.
    #[boxed]
    pub async fn survey(&self, held: Option<&Record>) -> Result<Survey> {
        let actor = &self.actor;
        let (newest, mut visits) = self.search(held).await?;
        let recorded = newest.is_some();
        let mut record = newest.or_else(|| actor.remembered.clone()).unwrap_or_else(|| actor.assumed_record());
        // What only the state knows of, and is away, must not hold up a restore for good.
        let answers = |entry: &Entry| visits.get(&entry.seat).is_some_and(|visit| visit.look.is_ok());
        record.entries.retain(|entry| recorded || entry.owner == Owner::Cluster || actor.owns(entry) || answers(entry));
        for entry in record.entries.iter_mut().filter(|_| !recorded) {
            if let Some(visit) = visits.get_mut(&entry.seat)
                && let Ok(look) = &visit.look
                && let Err(error) = self.recover_data_path(entry, look).await
            {
                visit.look = Err(error);
            }
        }
        let just_restored = record.is_just_restored();
        inventory::enter_unrecorded(actor, &mut record, &mut visits);
        // What cannot be reached and is neither wanted nor in the record is of no more concern.
        visits.retain(|seat, visit| {
            visit.look.is_ok() || record.entry(seat).is_some() || actor.wanted_member(seat).is_some()
        });
        join_all(visits.values_mut().filter_map(|visit| Some(self.align(record.entry(&visit.entry.seat)?, visit))))
            .await;
        self.compare_survivors(&record, &mut visits).await;
        let mut survey = Survey::new(actor, record, recorded, visits, now());
        self.ask_the_rest(&mut survey).await;
        // Without a member list, only a restore is sure that what its record lacks does not vote.
        if just_restored || survey.serving_looks().next().is_some() {
            survey.find_strays(actor);
        }
        Ok(survey)
    }

    /// For those who look only once, and must not take an election for a lost quorum.
    pub async fn steady_survey(&self) -> Result<Survey> {
        let survey = self.survey(None).await?;
        let seen = &survey.seen;
        let could_elect = seen.pulses.len() >= quorum(survey.record.entries.len());
        let led = seen.leader().is_some_and(|leader| seen.serves(leader));
        if could_elect && !led { self.survey(None).await } else { Ok(survey) }
    }

    /// A follower that is level with the leader, or else any member that serves.
    pub async fn snapshot_source(&self) -> Result<Etcd> {
        let survey = self.steady_survey().await?;
        survey.snapshot_source().ok_or_else(|| no_member_serves(&survey))
    }

    /// A member that was restarted answers nothing without a quorum, so its log must say how far it has got.
    async fn compare_survivors(&self, record: &Record, visits: &mut BTreeMap<Seat, Visit>) {
        let holders = visits.values().filter(|visit| visit.look.as_ref().is_ok_and(Look::has_data)).count();
        if record.phase != Phase::Live || !(2..quorum(record.entries.len())).contains(&holders) {
            return;
        }
        let mute = visits.values_mut().filter(|visit| !matches!(visit.answer, Some(Ok(_))));
        let reads = mute.map(async |Visit { entry, look, .. }| {
            let (look, docker) = (look.as_mut().ok()?, self.docker(entry));
            let read = docker.find_in_log(look.found.as_ref()?, log::committed_at_start);
            look.committed = timeout(SUSPECT_PATIENCE, read).await.ok()?;
            Some(())
        });
        join_all(reads).await;
    }

    /// Members that are not ours, or whose hosts we cannot enter, still vote. They are asked through another host.
    async fn ask_the_rest(&self, survey: &mut Survey) {
        let Some((entry, look)) = survey.serving_looks().next() else { return };
        let door = Door::new(&self.docker(entry).host, &self.actor, entry, look);
        let unseen =
            survey.seen.peers().filter(|peer| survey.seen.place_of(peer).is_none_or(|place| place.site.is_err()));
        let asked = unseen.map(async |peer| {
            let urls = vec![Url::parse(peer.client_url.as_ref()?)?];
            Some((peer.peer_url.clone(), self.lines.relay(&peer.peer_url, Door { urls, ..door.clone() }).await?))
        });
        for (peer_url, answer) in join_all(asked).await.into_iter().flatten() {
            survey.seen.pulses.insert(peer_url.clone(), answer.pulse);
            survey.connections.insert(peer_url, answer.etcd);
        }
        if let Some(etcd) = survey
            .any_serving()
            .filter(|_| self.actor.spec.auth_enabled.is_some() && self.actor.owner == Owner::Cluster)
        {
            survey.seen.auth_enabled = timeout(PATIENCE, etcd.auth_is_on()).await.ok().and_then(Result::ok);
        }
    }
}

/// A connection to any member that serves, by the quickest way.
pub async fn connect(pool: &Arc<Pool>, spec: &Spec) -> Result<Etcd> {
    let observer = Observer::new(pool, Actor::as_applied(spec));
    let direct = spec.members.values().map(|member| {
        let entry = Entry::new(member, &observer.actor.owner);
        let mut door = Door::new(&observer.docker(&entry).host, &observer.actor, &entry, &Look::default());
        door.logins.extend(member.identities().cloned());
        Box::pin(async move {
            let etcd = door.open().await?;
            etcd.pulse(PATIENCE).await?.1.map(|_| etcd).ok_or(anyhow!("it does not serve"))
        })
    });
    if !spec.members.is_empty()
        && let Ok(Ok((etcd, _))) = timeout(PATIENCE, select_ok(direct)).await
    {
        return Ok(etcd);
    }
    let survey = observer.steady_survey().await?;
    survey.any_serving().ok_or_else(|| no_member_serves(&survey))
}

fn no_member_serves(survey: &Survey) -> anyhow::Error {
    Problem::new(
        "The cluster cannot be reached",
        format!("No member serves. Bring the cluster back with an apply first.{}", survey.silences()),
    )
    .into()
}
