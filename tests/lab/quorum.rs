//! Judges how many voters were down at once, from etcd's member lists and the hosts' events.

use super::events::{Action, Event, Hosts};
use super::ip;
use etcd_client::MemberListResponse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::SystemTime;

struct Voter {
    name: String,
    peer_url: String,
    /// From the first sample that lists it as a voter to the last. A member ID is never used again after its removal,
    /// so it was certainly a voter in between.
    voting: Range<SystemTime>,
}

impl Voter {
    /// `booted` has all of the lab's hosts. A second address that a test gave to one of them may be on any.
    fn is_up(&self, hosts: &Hosts, booted: &BTreeSet<usize>) -> bool {
        let is_own = |&host: &usize| {
            let addresses = [ip(host), format!("h{host}.lab"), format!("[fd77::{}]", 10 + host)];
            addresses.iter().any(|address| self.peer_url.contains(&format!("//{address}:")))
        };
        let own = booted.iter().copied().find(is_own);
        hosts.up().any(|(host, container)| {
            own.is_none_or(|own| own == host) && container.member.as_ref().is_none_or(|member| *member == self.name)
        })
    }
}

#[derive(Default)]
pub struct Quorum {
    /// By cluster ID, then member ID.
    clusters: BTreeMap<u64, BTreeMap<u64, Voter>>,
    /// The stretches in which more than one voter may be down, and how many.
    allowances: Vec<(Range<SystemTime>, usize)>,
}

impl Quorum {
    /// The list must have been true at some moment of `during`.
    pub fn sample(&mut self, list: &MemberListResponse, during: Range<SystemTime>) {
        let voters = self.clusters.entry(list.header().unwrap().cluster_id()).or_default();
        for member in list.members().iter().filter(|member| !member.is_learner()) {
            let voter = voters.entry(member.id()).or_insert_with(|| Voter {
                name: String::new(),
                peer_url: member.peer_urls()[0].clone(),
                voting: during.end..during.start,
            });
            voter.voting.end = voter.voting.end.max(during.start);
            // A member has no name until it has started.
            if !member.name().is_empty() {
                voter.name = member.name().into();
            }
        }
    }

    /// Gives the index of the allowance, for `end_allowance`.
    pub fn allow(&mut self, voters: usize, from: SystemTime) -> usize {
        self.allowances.push((from..from + std::time::Duration::from_secs(86_400), voters));
        self.allowances.len() - 1
    }

    pub fn end_allowance(&mut self, index: usize, end: SystemTime) {
        self.allowances[index].0.end = end;
    }

    fn allowed(&self, time: SystemTime) -> usize {
        let current = self.allowances.iter().filter(|(stretch, _)| stretch.contains(&time));
        current.map(|(_, voters)| *voters).next_back().unwrap_or(1)
    }

    /// Describes the first moment before `end` at which a voter went down, and too many were down with it.
    pub fn violation(&self, events: &[Event], end: SystemTime) -> Option<String> {
        let booted = events.iter().filter(|event| event.action == Action::Boot).map(|event| event.host).collect();
        self.clusters.values().find_map(|voters| {
            let joins = voters.values().map(|voter| voter.voting.start);
            let moments: BTreeSet<_> = events.iter().map(|event| event.time).chain(joins).collect();
            let (mut hosts, mut applied, mut before) = (Hosts::default(), 0, vec![]);
            for &time in moments.range(..end) {
                while let Some(event) = events.get(applied).filter(|event| event.time <= time) {
                    hosts.apply(event);
                    applied += 1;
                }
                let is_down = |voter: &&Voter| voter.voting.contains(&time) && !voter.is_up(&hosts, &booted);
                let down: Vec<_> = voters.values().filter(is_down).map(|voter| &voter.name).collect();
                if down.len() > self.allowed(time) && down.iter().any(|name| !before.contains(name)) {
                    return Some(describe(down, self.allowed(time), time, &events[..applied]));
                }
                before = down;
            }
            None
        })
    }
}

fn describe(mut down: Vec<&String>, allowed: usize, time: SystemTime, events: &[Event]) -> String {
    down.sort();
    let line = |event: &Event| {
        format!("\n{:>8.3?} before, host {}: {}", time.duration_since(event.time).unwrap(), event.host, event.action)
    };
    let last: String = events[events.len().saturating_sub(12)..].iter().map(line).collect();
    format!("the voters {down:?} were down at once, and only {allowed} may be. The last events were:{last}")
}
