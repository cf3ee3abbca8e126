//! Finds the newest record, by visiting the hosts that the state names and then those that their records name.

use super::collect::{Listing, MemberFacts};
use super::{ETCD_TIMEOUT, Inspection, Observer};
use crate::cluster::config::{CONFIG_ROOT, MemberKey, labels};
use crate::cluster::record::{Entry, Owner, Record};
use crate::runtime::{Files, ListedContainer};
use crate::support::boxed;
use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use std::collections::{BTreeMap, BTreeSet};
use tokio::time::timeout;

type FactsByMember = BTreeMap<MemberKey, MemberFacts>;

impl Observer {
    /// The record is None if no host that answers has one.
    #[boxed]
    pub(super) async fn search(&self, held: Option<&Record>) -> Result<(Option<Record>, FactsByMember)> {
        let actor = &self.actor;
        let (mut newest, mut collected) = (held.cloned(), FactsByMember::new());
        let (mut queue, mut started, mut pending) =
            (self.first_entries(held), BTreeSet::new(), FuturesUnordered::new());
        let mut followed_last_lead = false;
        loop {
            for (entry, listing) in queue.drain(..).filter(|(entry, _)| started.insert(entry.key.clone())) {
                pending.push(self.collect(entry, listing));
            }
            if let Some(facts) = pending.next().await {
                let record = facts.inspection.as_ref().ok().map(Inspection::record).transpose()?.flatten();
                if let Some(record) =
                    record.filter(|record| held.is_none() && record.incarnation == actor.spec.incarnation)
                    && newest.as_ref().is_none_or(|newest| newest.age() < record.age())
                {
                    queue.extend(self.entries_of(&record));
                    newest = Some(record);
                }
                collected.insert(facts.entry.key.clone(), facts);
                continue;
            }
            let outranks = |remembered: &&Record| newest.as_ref().is_some_and(|newest| remembered.outranks(newest));
            let incomplete = self.entries_with_unread_files(newest.as_ref(), &collected);
            if let Some(remembered) = actor.remembered.as_ref().filter(|_| held.is_none()).filter(outranks) {
                queue.extend(self.entries_of(remembered));
                newest = Some(remembered.clone());
            } else if !incomplete.is_empty() {
                started.retain(|member_key| incomplete.iter().all(|(entry, _)| entry.key != *member_key));
                queue.extend(incomplete);
            } else if newest.is_none() && !std::mem::replace(&mut followed_last_lead, true) {
                // Members of other resources may still have the record.
                let lead = self.record_of_a_neighbour(&collected).await.or_else(|| actor.remembered.clone());
                queue.extend(lead.iter().flat_map(|record| self.entries_of(record)));
            } else {
                return Ok((newest, collected));
            }
        }
    }

    fn first_entries(&self, held: Option<&Record>) -> Vec<(Entry, Listing)> {
        let actor = &self.actor;
        let mut queue = self.entries_of(&held.cloned().unwrap_or_else(|| actor.assumed_record()));
        queue.extend(self.leads.iter().map(|entry| (entry.clone(), Listing::Recorded)));
        let is_new_cluster = actor.owner == Owner::Cluster && actor.settled.is_empty();
        let listing = if is_new_cluster { Listing::Unrecorded } else { Listing::Candidate };
        let attempted = actor.attempted.iter().filter(|_| held.is_none());
        queue.extend(actor.wanted.iter().chain(attempted).map(|member| (actor.entry_for(member), listing)));
        queue
    }

    /// The record's members, and the candidates that other applies left in it.
    fn entries_of(&self, record: &Record) -> Vec<(Entry, Listing)> {
        let abandoned = record.candidates.iter().filter(|entry| self.actor.wanted_member(&entry.key).is_none());
        // Their hosts may have been given up since, and nothing much depends on them.
        let is_elsewhere = |host_id: &String| record.entries.iter().all(|entry| entry.route.host_id() != *host_id);
        self.suspect(abandoned.clone().map(|entry| entry.route.host_id()).filter(is_elsewhere));
        let members = record.entries.iter().map(|entry| (entry.clone(), Listing::Recorded));
        members.chain(abandoned.map(|entry| (entry.clone(), Listing::Candidate))).collect()
    }

    /// The visits that left files unread which turn out to be needed: those of a recorded member, or all of them if
    /// there is no other trace of the cluster.
    fn entries_with_unread_files(&self, newest: Option<&Record>, collected: &FactsByMember) -> Vec<(Entry, Listing)> {
        let inspections =
            || collected.values().filter_map(|facts| Some((&facts.entry, facts.inspection.as_ref().ok()?)));
        let no_trace = newest.is_none() && inspections().all(|(_, inspection)| inspection.found.is_none());
        let record = newest.or(self.actor.remembered.as_ref());
        let again = |entry: &Entry| match record.and_then(|record| record.entry(&entry.key)) {
            Some(recorded) => Some((recorded.clone(), Listing::Recorded)),
            None => no_trace.then(|| (entry.clone(), Listing::Unrecorded)),
        };
        inspections()
            .filter(|(_, inspection)| inspection.containers_only)
            .filter_map(|(entry, _)| again(entry))
            .collect()
    }

    /// From the home of any member that shares a host with one of the seats.
    async fn record_of_a_neighbour(&self, collected: &FactsByMember) -> Option<Record> {
        let is_ours =
            |listed: &&ListedContainer| listed.labels.get(labels::INCARNATION) == Some(&self.actor.spec.incarnation);
        let (entry, name) = collected.values().find_map(|facts| {
            let neighbour = facts.inspection.as_ref().ok()?.listed.iter().find(is_ours)?;
            Some((&facts.entry, neighbour.labels.get(labels::MEMBER)?))
        })?;
        let (docker, config_dir) = (self.docker(entry), format!("{CONFIG_ROOT}/{name}"));
        let files = Files { docker: &docker, helper: self.actor.helper(&entry.key), through: None };
        Record::read(&timeout(ETCD_TIMEOUT, files.read_directory(&config_dir)).await.ok()?.ok()?).ok()?
    }
}
