//! One actor at a time: a lease in etcd to take turns, and a fence on the hosts for when etcd cannot grant one.

use super::lease::{Grant, Lease, Moment};
use super::{Engine, Mode, Pace};
use crate::cluster::config::Member;
use crate::cluster::observer::Survey;
use crate::cluster::record::{Entry, Fence, Record};
use crate::runtime::{Files, Item};
use crate::support::{Problem, boxed, lock, now};
use anyhow::{Result, bail};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

/// After so many failed requests for the lease, the fence alone decides.
const MOST_FAILED_GRANTS: u32 = 3;

/// Resources of one apply queue here, which is quicker than polling for the lease.
static QUEUES: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());

pub(super) async fn queue_for(name: &str) -> OwnedMutexGuard<()> {
    let queue = lock(&QUEUES).entry(name.into()).or_default().clone();
    queue.lock_owned().await
}

#[derive(Default)]
pub(super) struct Turn {
    place: Option<OwnedMutexGuard<()>>,
    lease: Option<Lease>,
    /// A lease of ours may have run out, and its next holder need not have raised the fence yet.
    lost_lease: bool,
    failed_grants: u32,
    /// When the fences were last checked.
    checked: Option<Moment>,
    claim: Option<(Fence, Record)>,
    /// The claim is not on the hosts yet.
    pub unannounced: bool,
}

impl Turn {
    pub fn record(&self) -> Option<&Record> {
        self.claim.as_ref().map(|(_, record)| record)
    }

    pub fn check(&mut self, survey: &Survey) -> Result<()> {
        self.checked = Some(Moment::now());
        // The lease may be the newcomer's by now, so it is left to run out.
        self.stop_if_superseded(survey).inspect_err(|_| self.lease = None)?;
        // A run that had the lease before us may have woken up, and written its claim over ours.
        if let Some((ours, _)) = &self.claim {
            self.unannounced |= survey.fences.iter().any(|fence| fence.generation == ours.generation && fence != ours);
        }
        Ok(())
    }

    fn stop_if_superseded(&self, survey: &Survey) -> Result<()> {
        if self.claim.as_ref().is_some_and(|(ours, _)| survey.fences.iter().any(|fence| fence.supersedes(ours))) {
            bail!(Problem::new(
                Engine::STANDING_DOWN,
                "The hosts show a newer generation than this run's, so it stands down. Plan again once the other has finished."
            ));
        }
        Ok(())
    }

    /// Whether another run may have begun unnoticed, because this one was suspended or cut off for a while.
    pub fn may_have_lapsed(&self) -> bool {
        match &self.lease {
            Some(lease) => !lease.is_ours(),
            None => self.checked.is_some_and(|checked| !checked.is_recent()),
        }
    }

    /// For when the cluster that granted it is no more.
    pub fn forget_lease(&mut self) {
        (self.lease, self.lost_lease) = (None, false);
    }

    pub async fn release(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.release().await;
        }
        self.place = None;
    }
}

impl Engine {
    /// False if the turn has only now become ours, so that `survey` may be out of date.
    #[boxed]
    pub(super) async fn take_turn(&mut self, survey: &Survey) -> Result<bool> {
        let mut current = true;
        if self.turn.place.is_none() {
            let place = self.stop.run_until_cancelled(queue_for(&survey.record.incarnation)).await;
            self.turn.place = Some(place.ok_or_else(|| super::interrupted("the wait for another resource"))?);
            current = false;
        }
        if self.turn.lease.take_if(|lease| !lease.is_ours()).is_some() {
            (self.turn.lost_lease, current) = (true, false);
        }
        let can_grant = !survey.seen.founding && survey.seen.alarms().is_empty() && survey.any_serving().is_some();
        if self.turn.lease.is_none() && can_grant {
            // Once we have claimed the hosts, whoever holds the lease has been fenced off and is not worth waiting for.
            let waits = self.turn.claim.is_none() || self.turn.lost_lease;
            current &= !self.take_lease(survey, waits).await? || !waits;
        }
        if !current {
            self.observer.doubt();
        }
        Ok(current)
    }

    /// Whether anything may have changed meanwhile.
    async fn take_lease(&mut self, survey: &Survey, waits: bool) -> Result<bool> {
        let (mut pace, stop) = (Pace::default(), self.stop_unless_restoring());
        let Some(etcd) = survey.any_serving() else { return Ok(false) };
        loop {
            match Lease::request(etcd.clone(), &self.observer.lines).await {
                Grant::Granted(lease) => {
                    (self.turn.lease, self.turn.lost_lease) = (Some(lease), false);
                    return Ok(true);
                }
                Grant::HeldByAnother if self.mode != Mode::Apply && !self.turn.lost_lease => {
                    bail!(Problem::new(Self::STANDING_DOWN, "another run holds the lease"));
                }
                Grant::HeldByAnother if !waits => return Ok(false),
                Grant::HeldByAnother => drop(pace.wait("another run to finish its turn", &stop).await?),
                // The holder may be restarting the very member that we ask.
                Grant::Failed if pace.waiting.is_some() => {
                    pace.wait("another run to finish its turn", &stop).await?;
                    return Ok(true);
                }
                Grant::Failed => {
                    self.turn.failed_grants += 1;
                    return Ok(self.turn.failed_grants < MOST_FAILED_GRANTS);
                }
            }
        }
    }

    /// Comes just before a change that is hard to undo, in case this run has been suspended since it last looked.
    #[boxed]
    pub(super) async fn confirm_turn(&self) -> Result<()> {
        if self.turn.may_have_lapsed() {
            self.observer.doubt();
            self.turn.stop_if_superseded(&self.observer.survey(self.turn.record()).await?)?;
        }
        Ok(())
    }

    /// Raises the generation on every host that answers. Nothing changes before this.
    pub(super) async fn claim(&mut self, survey: &Survey) -> Result<()> {
        self.prepare_claim(survey);
        if self.turn.unannounced {
            self.publish(survey, &self.held(survey).entries, &self.home_items()).await?;
            self.turn.unannounced = false;
        }
        Ok(())
    }

    /// For a first step that writes to every host anyway, and takes the claim along.
    pub(super) fn prepare_claim(&mut self, survey: &Survey) {
        self.prepare_fence(survey);
        let (actor, turn) = (&self.observer.actor, &mut self.turn);
        let Some((_, record)) = turn.claim.as_mut().filter(|_| self.mode == Mode::Apply) else { return };
        let before = record.clone();
        record.note_apply(actor, now());
        if *record != before {
            record.serial += u64::from(!turn.unannounced);
            turn.unannounced = true;
        }
    }

    fn prepare_fence(&mut self, survey: &Survey) {
        if self.turn.claim.is_none() {
            let record = Record { generation: survey.generation() + 1, ..survey.record.clone() };
            let applied_index = survey.seen.pulses.values().map(|pulse| pulse.applied).max();
            let lease_index = applied_index.filter(|_| self.turn.lease.is_some());
            let fence = Fence::new(&record.incarnation, record.generation, lease_index);
            (self.turn.claim, self.turn.unannounced) = (Some((fence, record)), true);
        }
    }

    /// Names the hosts of new members in the record before any container is made on them, so that the next run finds
    /// what a kill leaves there. The apply may still be refused, so this does not count as one yet.
    pub(super) async fn announce_candidates(&mut self, survey: &Survey) -> Result<()> {
        let record = self.held(survey);
        let is_listed =
            |entry: &Entry| record.entries.iter().chain(&record.candidates).any(|old| old.seat == entry.seat);
        let wanted = self.actor().wanted.iter().map(|member| self.new_entry(member));
        let candidates: Vec<_> = wanted.filter(|entry| !is_listed(entry)).collect();
        if !candidates.is_empty() {
            self.prepare_fence(survey);
            self.amend(survey, |record| record.candidates.extend(candidates)).await?;
        }
        Ok(())
    }

    pub(super) fn new_entry(&self, member: &Member) -> Entry {
        Entry { host_keys: self.observer.engines.hosts.keys_for(&member.route), ..self.actor().entry_for(member) }
    }

    /// Changes the record on every host that answers, those that the change takes out of it included.
    pub(super) async fn amend(&mut self, survey: &Survey, change: impl FnOnce(&mut Record)) -> Result<()> {
        let Some((fence, old)) = &self.turn.claim else { return Ok(()) };
        let mut record = old.clone();
        change(&mut record);
        if record != *old {
            record.serial += 1;
            let dropped = old.entries.iter().filter(|entry| record.entry(&entry.seat).is_none());
            // A joiner's host gets the record with its first files.
            let at_home = |entry: &&Entry| old.entry(&entry.seat).is_some() || record.restored != old.restored;
            let entries: Vec<_> = record.entries.iter().filter(at_home).chain(dropped).cloned().collect();
            let items: Vec<_> = self.turn.unannounced.then(|| fence.item()).into_iter().chain(record.items()).collect();
            self.publish(survey, &entries, &items).await?;
            self.turn.unannounced = false;
            self.turn.claim.iter_mut().for_each(|(_, held)| *held = record.clone());
        }
        Ok(())
    }

    pub(super) fn held(&self, survey: &Survey) -> Record {
        self.turn.record().unwrap_or(&survey.record).clone()
    }

    /// What a new home starts with.
    pub(super) fn home_items(&self) -> Vec<(String, Item)> {
        self.turn.claim.iter().flat_map(|(fence, record)| [vec![fence.item()], record.items()].concat()).collect()
    }

    /// A host with a full disk must not block its own replacement, so half of those that answer are enough.
    #[boxed]
    async fn publish(&self, survey: &Survey, entries: &[Entry], items: &[(String, Item)]) -> Result<()> {
        self.confirm_turn().await?;
        let reachable =
            entries.iter().filter(|entry| survey.seen.place(&entry.seat).is_none_or(|place| place.site.is_ok()));
        let is_anothers = |entry: &Entry| {
            let look = survey.looks.get(&entry.seat).map(|(_, look)| look);
            look.is_some_and(|look| look.squatted && look.foreign_record(&survey.record.incarnation).is_some())
        };
        let writes = reachable.filter(|entry| !is_anothers(entry)).map(async |entry| {
            let docker = self.observer.docker(entry);
            let through = survey.looks.get(&entry.seat).and_then(|(_, look)| look.found.as_ref());
            let (files, home) =
                (Files { docker: &docker, helper: self.actor().helper(&entry.seat), through }, entry.seat.home());
            // The record has a second copy in case one is cut off, and this way it can be written on a full disk.
            timeout(Duration::from_secs(20), files.overwrite(&home, items, (0, 0))).await??;
            self.observer.wrote(&entry.seat, items);
            anyhow::Ok(())
        });
        let outcomes = join_all(writes).await;
        let (total, mut failures) = (outcomes.len(), outcomes.into_iter().filter_map(Result::err).collect::<Vec<_>>());
        match failures.pop() {
            Some(error) if (failures.len() + 1) * 2 > total => {
                Err(error.context("Cannot keep the cluster's record on its hosts"))
            }
            _ => Ok(()),
        }
    }
}
