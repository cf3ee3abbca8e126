//! Finds the newest record, by visiting the hosts that the state names and then those that their records name.

use super::collect::{Listing, Visit};
use super::{Look, Observer, PATIENCE};
use crate::cluster::config::{HOMES, Seat, labels};
use crate::cluster::record::{Entry, Owner, Record};
use crate::runtime::{Files, Listed};
use crate::support::boxed;
use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use std::collections::{BTreeMap, BTreeSet};
use tokio::time::timeout;

type Visits = BTreeMap<Seat, Visit>;

impl Observer {
    /// The record is None if no host that answers has one.
    #[boxed]
    pub(super) async fn search(&self, held: Option<&Record>) -> Result<(Option<Record>, Visits)> {
        let actor = &self.actor;
        let (mut newest, mut visits) = (held.cloned(), Visits::new());
        let (mut queue, mut started, mut pending) = (self.first_visits(held), BTreeSet::new(), FuturesUnordered::new());
        let mut followed_last_lead = false;
        loop {
            for (entry, listing) in queue.drain(..).filter(|(entry, _)| started.insert(entry.seat.clone())) {
                pending.push(self.visit(entry, listing));
            }
            if let Some(visit) = pending.next().await {
                let record = visit.look.as_ref().ok().map(Look::record).transpose()?.flatten();
                if let Some(record) =
                    record.filter(|record| held.is_none() && record.incarnation == actor.spec.incarnation)
                    && newest.as_ref().is_none_or(|newest| newest.age() < record.age())
                {
                    queue.extend(self.visits_for(&record));
                    newest = Some(record);
                }
                visits.insert(visit.entry.seat.clone(), visit);
                continue;
            }
            let outranks = |remembered: &&Record| newest.as_ref().is_some_and(|newest| remembered.outranks(newest));
            let incomplete = self.incomplete_visits(newest.as_ref(), &visits);
            if let Some(remembered) = actor.remembered.as_ref().filter(|_| held.is_none()).filter(outranks) {
                queue.extend(self.visits_for(remembered));
                newest = Some(remembered.clone());
            } else if !incomplete.is_empty() {
                started.retain(|seat| incomplete.iter().all(|(entry, _)| entry.seat != *seat));
                queue.extend(incomplete);
            } else if newest.is_none() && !std::mem::replace(&mut followed_last_lead, true) {
                // Members of other resources may still have the record.
                let lead = self.record_of_a_neighbour(&visits).await.or_else(|| actor.remembered.clone());
                queue.extend(lead.iter().flat_map(|record| self.visits_for(record)));
            } else {
                return Ok((newest, visits));
            }
        }
    }

    fn first_visits(&self, held: Option<&Record>) -> Vec<(Entry, Listing)> {
        let actor = &self.actor;
        let mut queue = self.visits_for(&held.cloned().unwrap_or_else(|| actor.assumed_record()));
        queue.extend(self.leads.iter().map(|entry| (entry.clone(), Listing::Recorded)));
        let is_new_cluster = actor.owner == Owner::Cluster && actor.settled.is_empty();
        let listing = if is_new_cluster { Listing::Unrecorded } else { Listing::Candidate };
        let attempted = actor.attempted.iter().filter(|_| held.is_none());
        queue.extend(actor.wanted.iter().chain(attempted).map(|member| (actor.entry_for(member), listing)));
        queue
    }

    /// The record's members, and the candidates that other applies left in it.
    fn visits_for(&self, record: &Record) -> Vec<(Entry, Listing)> {
        let abandoned = record.candidates.iter().filter(|entry| self.actor.wanted_member(&entry.seat).is_none());
        // Their hosts may have been given up since, and nothing much depends on them.
        let is_elsewhere = |host_id: &String| record.entries.iter().all(|entry| entry.route.host_id() != *host_id);
        self.suspect(abandoned.clone().map(|entry| entry.route.host_id()).filter(is_elsewhere));
        let members = record.entries.iter().map(|entry| (entry.clone(), Listing::Recorded));
        members.chain(abandoned.map(|entry| (entry.clone(), Listing::Candidate))).collect()
    }

    /// The visits that left files unread which turn out to be needed: those of a recorded member, or all of them if
    /// there is no other trace of the cluster.
    fn incomplete_visits(&self, newest: Option<&Record>, visits: &Visits) -> Vec<(Entry, Listing)> {
        let looks = || visits.values().filter_map(|visit| Some((&visit.entry, visit.look.as_ref().ok()?)));
        let no_trace = newest.is_none() && looks().all(|(_, look)| look.found.is_none());
        let record = newest.or(self.actor.remembered.as_ref());
        let again = |entry: &Entry| match record.and_then(|record| record.entry(&entry.seat)) {
            Some(recorded) => Some((recorded.clone(), Listing::Recorded)),
            None => no_trace.then(|| (entry.clone(), Listing::Unrecorded)),
        };
        looks().filter(|(_, look)| look.containers_only).filter_map(|(entry, _)| again(entry)).collect()
    }

    /// From the home of any member that shares a host with one of the seats.
    async fn record_of_a_neighbour(&self, visits: &Visits) -> Option<Record> {
        let is_ours = |listed: &&Listed| listed.labels.get(labels::INCARNATION) == Some(&self.actor.spec.incarnation);
        let (entry, name) = visits.values().find_map(|visit| {
            let neighbour = visit.look.as_ref().ok()?.listed.iter().find(is_ours)?;
            Some((&visit.entry, neighbour.labels.get(labels::MEMBER)?))
        })?;
        let (docker, home) = (self.docker(entry), format!("{HOMES}/{name}"));
        let files = Files { docker: &docker, helper: self.actor.helper(&entry.seat), through: None };
        Record::read(&timeout(PATIENCE, files.read_directory(&home)).await.ok()?.ok()?).ok()?
    }
}
