//! Finds the newest record, on the hosts that the state names and then on those that their records name.

use super::collect::{self, Listing};
use super::{ETCD_TIMEOUT, Observer, dead_hosts};
use crate::cluster::Actor;
use crate::cluster::config::MemberKey;
use crate::cluster::config::{CONFIG_ROOT, labels};
use crate::cluster::planner::inspection::FileAccess;
use crate::cluster::planner::inventory::FactsByMember;
use crate::cluster::planner::record_choice;
use crate::cluster::planner::runtimes;
use crate::cluster::record::{Entry, Owner, Record};
use crate::runtime::ListedContainer;
use crate::runtime::Runtimes;
use crate::support::{UserError, boxed};
use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use std::collections::BTreeMap;
use std::collections::btree_map;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// The record is None if no host that answers has one.
#[boxed]
pub(super) async fn newest_record(
    observer: &Observer,
    held: Option<&Record>,
) -> Result<(Option<Record>, FactsByMember)> {
    let actor = &observer.actor;
    let (mut newest, mut collected) = (held.cloned(), FactsByMember::new());
    let (mut queue, mut started, mut pending) =
        (first_entries(observer, held), BTreeMap::new(), FuturesUnordered::new());
    let (mut has_tried_neighbours, mut waits) = (false, BTreeMap::<_, CancellationToken>::new());
    loop {
        for (entry, listing) in queue.drain(..) {
            if let btree_map::Entry::Vacant(unstarted) = started.entry(entry.key.clone()) {
                unstarted.insert(entry.runtimes.clone());
                let given_up = waits.entry(entry.key.clone()).or_default().clone();
                pending.push(collect::member_facts(observer, entry, listing, given_up));
            }
        }
        let give_up_on_dead_hosts = async {
            if let Some(record) = &newest {
                dead_hosts::give_up(observer, record, &collected, &waits).await;
            }
            std::future::pending().await
        };
        let next = tokio::select! {
            biased;
            next = pending.next() => next,
            next = give_up_on_dead_hosts => next,
        };
        if let Some(facts) = next {
            if let Ok(inspection) = &facts.inspection
                && let Some(copy) = inspection.files.record.as_ref().map_err(UserError::clone)?
                && held.is_none()
                && record_choice::is_newer(actor, copy, newest.as_ref())
            {
                queue.extend(follow(observer, copy, &mut started));
                newest = Some(copy.clone());
            }
            if started.get(&facts.entry.key) == Some(&facts.entry.runtimes) {
                collected.insert(facts.entry.key.clone(), facts);
            }
            continue;
        }
        let in_state =
            newest.as_ref().filter(|_| held.is_none()).and_then(|newest| record_choice::newer_in_state(actor, newest));
        let unread = entries_with_unread_files(actor, newest.as_ref(), &collected);
        if let Some(in_state) = in_state {
            queue.extend(follow(observer, in_state, &mut started));
            newest = Some(in_state.clone());
        } else if !unread.is_empty() {
            started.retain(|key, _| unread.iter().all(|(entry, _)| entry.key != *key));
            queue.extend(unread);
        } else if newest.is_none() && !std::mem::replace(&mut has_tried_neighbours, true) {
            // Members of other resources may still have the record.
            let mut in_state = actor.remembered.clone().unwrap_or_else(|| actor.assumed_record());
            runtimes::add_those_in_state(&mut in_state, actor);
            let of_neighbour = record_of_a_neighbour(observer, &collected).await;
            queue.extend(follow(observer, &in_state, &mut started));
            queue.extend(of_neighbour.iter().flat_map(|record| entries_of(observer, record)));
        } else {
            return Ok((newest, collected));
        }
    }
}

fn first_entries(observer: &Observer, held: Option<&Record>) -> Vec<(Entry, Listing)> {
    let actor = &observer.actor;
    let mut queue = match held {
        Some(held) => entries_of(observer, held),
        None => entries_of(observer, &actor.assumed_record()),
    };
    queue.extend(observer.extra_entries.iter().map(|entry| (entry.clone(), Listing::Recorded)));
    let is_new_cluster = actor.owner == Owner::Cluster && actor.settled.is_empty();
    let listing = if is_new_cluster { Listing::Unrecorded } else { Listing::Candidate };
    let attempted = actor.attempted.iter().filter(|_| held.is_none());
    queue.extend(actor.wanted.iter().chain(attempted).map(|member| (actor.entry_for(member), listing)));
    queue
}

/// Like `entries_of`. A member that was looked for in other runtimes than the record names is looked for again.
fn follow(observer: &Observer, record: &Record, started: &mut BTreeMap<MemberKey, Runtimes>) -> Vec<(Entry, Listing)> {
    started.retain(|key, runtimes| record.entry(key).is_none_or(|entry| entry.runtimes == *runtimes));
    entries_of(observer, record)
}

/// The record's members, and the candidates that other applies left in it.
fn entries_of(observer: &Observer, record: &Record) -> Vec<(Entry, Listing)> {
    let abandoned = record.candidates.iter().filter(|entry| observer.actor.wanted_member(&entry.key).is_none());
    // Their hosts may have been given up since, and nothing much depends on them.
    let has_no_member = |host_id: &String| record.entries.iter().all(|entry| entry.route.host_id() != *host_id);
    observer.suspect(abandoned.clone().map(|entry| entry.route.host_id()).filter(has_no_member));
    let members = record.entries.iter().map(|entry| (entry.clone(), Listing::Recorded));
    members.chain(abandoned.map(|entry| (entry.clone(), Listing::Candidate))).collect()
}

/// The members whose files were skipped and turn out to be needed: those in the record, or all of them if there is no
/// other trace of the cluster.
fn entries_with_unread_files(
    actor: &Actor,
    newest: Option<&Record>,
    collected: &FactsByMember,
) -> Vec<(Entry, Listing)> {
    let inspections = || collected.values().filter_map(|facts| facts.inspection.as_ref().ok());
    let has_no_trace = newest.is_none() && inspections().all(|inspection| inspection.container.is_none());
    let record = newest.or(actor.remembered.as_ref());
    let again = |entry: &Entry| match record.and_then(|record| record.entry(&entry.key)) {
        Some(recorded) => Some((recorded.clone(), Listing::Recorded)),
        None => has_no_trace.then(|| (entry.clone(), Listing::Unrecorded)),
    };
    let skipped = inspections().filter(|inspection| inspection.file_access == FileAccess::Skipped);
    skipped.filter_map(|inspection| again(&inspection.entry)).collect()
}

/// From the configuration directory of any member of the cluster that runs on one of the inspected hosts.
async fn record_of_a_neighbour(observer: &Observer, collected: &FactsByMember) -> Option<Record> {
    let is_ours =
        |listed: &&ListedContainer| listed.labels.get(labels::INCARNATION) == Some(&observer.actor.spec.incarnation);
    let (entry, name) = collected.values().find_map(|facts| {
        let neighbour = facts.inspection.as_ref().ok()?.listed.iter().find(is_ours)?;
        Some((&facts.entry, neighbour.labels.get(labels::MEMBER)?))
    })?;
    let (files, config_dir) = (observer.files(entry, None), format!("{CONFIG_ROOT}/{name}"));
    Record::read(&timeout(ETCD_TIMEOUT, files.read_directory(&config_dir)).await.ok()?.ok()?).ok()?
}
