//! One actor at a time: a lease in etcd to take turns, and a fence on the hosts for when etcd cannot grant one.

use super::{Engine, Mode, Pace};
use crate::cluster::etcd::{Etcd, explain, says};
use crate::cluster::observe::{Lines, PATIENCE, Survey};
use crate::cluster::record::{Entry, Fence, Owner, Record};
use crate::container::{Files, Item};
use crate::support::{Problem, boxed, lock};
use anyhow::{Result, bail};
use etcd_client::LeaseGrantOptions;
use futures::future::{join_all, select_ok};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

/// "flexkube" in ASCII. etcd grants an ID to one holder at a time, so the lease needs no key.
const LEASE_ID: i64 = 0x666c_6578_6b75_6265;
const LEASE_SECONDS: i64 = 8;
const LEASE_CALL_PATIENCE: Duration = Duration::from_secs(1);

/// Resources of one apply queue here, which is quicker than polling for the lease.
static QUEUES: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());

pub(super) async fn queue_for(name: &str) -> OwnedMutexGuard<()> {
    let queue = lock(&QUEUES).entry(name.into()).or_default().clone();
    queue.lock_owned().await
}

#[derive(Default)]
pub(super) struct Turn {
    place: Option<OwnedMutexGuard<()>>,
    lease: Option<(Lines, AbortOnDropHandle<()>)>,
    claim: Option<(Fence, Record)>,
    /// The claim is not on the hosts yet.
    pub unannounced: bool,
}

impl Turn {
    pub fn record(&self) -> Option<&Record> {
        self.claim.as_ref().map(|(_, record)| record)
    }

    pub fn check(&mut self, survey: &Survey) -> Result<()> {
        let Some((ours, _)) = &self.claim else { return Ok(()) };
        if survey.fences.iter().any(|fence| fence.generation >= ours.generation && fence != ours) {
            // The lease may be the newcomer's by now, so it is left to run out.
            self.lease = None;
            bail!(Problem::new(
                Engine::STANDING_DOWN,
                "The hosts show a newer generation than this run's, so it stands down. Plan again once the other has finished."
            ));
        }
        Ok(())
    }

    /// For when the cluster that granted it is no more.
    pub fn forget_lease(&mut self) {
        self.lease = None;
    }

    pub async fn release(&mut self) {
        if let Some((lines, renewal)) = self.lease.take() {
            drop(renewal);
            let revoke = |mut etcd: Etcd| Box::pin(async move { etcd.client.lease_revoke(LEASE_ID).await });
            let calls: Vec<_> = lines.open().into_iter().map(revoke).collect();
            if !calls.is_empty() {
                timeout(LEASE_CALL_PATIENCE, select_ok(calls)).await.ok();
            }
        }
        self.place = None;
    }
}

/// Through every member, since any may be the one that is down.
async fn keep_lease(lines: Lines) {
    loop {
        tokio::time::sleep(Duration::from_secs(LEASE_SECONDS.unsigned_abs()) / 5).await;
        let calls = lines
            .open()
            .into_iter()
            .map(|mut etcd| async move { etcd.client.lease_keep_alive(LEASE_ID).await.is_ok() });
        // All are awaited: a follower whose call is dropped may leave a silent connection to the leader, and
        // etcd waits five seconds for such a connection when it stops.
        timeout(LEASE_CALL_PATIENCE, join_all(calls)).await.ok();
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
        // Once we have claimed the hosts, whoever holds the lease has been fenced off and is not worth waiting for.
        let can_grant = !survey.seen.founding && survey.seen.alarms().is_empty() && survey.any_serving().is_some();
        if self.turn.lease.is_none() && can_grant {
            let claimed = self.turn.claim.is_some();
            current &= !self.take_lease(survey, !claimed).await? || claimed;
        }
        if !current {
            self.observer.doubt();
        }
        Ok(current)
    }

    /// Whether anything may have changed meanwhile.
    async fn take_lease(&mut self, survey: &Survey, waits: bool) -> Result<bool> {
        let mut pace = Pace::default();
        let mut source = survey.any_serving();
        while let Some(mut etcd) = source {
            let granted = timeout(
                PATIENCE,
                etcd.client.lease_grant(LEASE_SECONDS, Some(LeaseGrantOptions::new().with_id(LEASE_ID))),
            )
            .await;
            match granted.map(|granted| granted.map_err(explain)) {
                Ok(Ok(_)) => break,
                Ok(Err(error)) if says(&error, "already exists") => {
                    if self.mode != Mode::Apply {
                        bail!(Problem::new(Self::STANDING_DOWN, "another run holds the lease"));
                    } else if !waits {
                        return Ok(false);
                    }
                    pace.wait("another run to finish its turn", &self.stop).await?;
                    source = Some(etcd);
                }
                // The holder may be restarting the very member that we ask.
                _ if pace.waiting.is_some() => {
                    pace.wait("another run to finish its turn", &self.stop).await?;
                    return Ok(true);
                }
                _ => return Ok(false),
            }
        }
        let lines = self.observer.lines.clone();
        let renewal = tokio::spawn(keep_lease(lines.clone()));
        self.turn.lease = Some((lines, AbortOnDropHandle::new(renewal)));
        Ok(true)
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
        if self.turn.claim.is_some() {
            return;
        }
        let mut record = Record { generation: survey.generation() + 1, ..survey.record.clone() };
        if self.mode == Mode::Apply {
            let (actor, generation) = (self.actor(), record.generation);
            if actor.owner == Owner::Cluster {
                (record.applied, record.name) = (generation, actor.spec.name.clone());
                record.next_index = record.next_index.max(actor.spec.next_index);
            } else {
                record
                    .applied_apart
                    .extend(actor.wanted.iter().chain(&actor.settled).map(|member| (member.name.clone(), generation)));
            }
        }
        let fence = Fence::new(&record.incarnation, record.generation);
        (self.turn.claim, self.turn.unannounced) = (Some((fence, record)), true);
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
            timeout(Duration::from_secs(20), files.write(&home, items, (0, 0))).await??;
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
