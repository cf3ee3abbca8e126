//! Decides whether a host's members may be drained, and keeps drained members stopped.

use super::observation::{Observation, ObservedMember, Ownership};
use super::situation::Situation;
use super::{Decision, DesiredState, Goal, History, Refusal};
use crate::cluster::config::MemberKey;
use crate::cluster::record::{Entry, Record};
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, Url, quorum};
use crate::support::join;
use std::collections::BTreeSet;

/// The IDs of the hosts that `text` means. It is any address by which a member knows its host, or else a member's name.
pub fn hosts_named<'a>(
    entries: impl Iterator<Item = &'a Entry> + Clone,
    text: &str,
) -> Result<BTreeSet<String>, String> {
    let name = text.trim().trim_matches(['[', ']']);
    let has_address = |entry: &&Entry| {
        let urls = [&entry.key.peer_url, &entry.client_url].into_iter().filter_map(|url| Url::parse(url));
        urls.map(|url| url.host).chain([entry.route.address().into()]).any(|address| address.eq_ignore_ascii_case(name))
    };
    let by_address: BTreeSet<_> = entries.clone().filter(has_address).map(|entry| entry.route.host_id()).collect();
    let by_name: BTreeSet<_> =
        entries.clone().filter(|entry| entry.key.name == name).map(|entry| entry.route.host_id()).collect();
    let hosts = || join(entries.map(|entry| entry.route.address()).collect::<BTreeSet<_>>(), ", ");
    match (by_address.len(), by_name.len()) {
        (0, 0) => Err(format!("no member is on {text:?}. The hosts are {}", hosts())),
        (0, 1) => Ok(by_name),
        (0, _) => Err(format!("several hosts have a member {name}. Give one of the addresses {}", hosts())),
        _ => Ok(by_address),
    }
}

pub fn members_on(record: &Record, host_ids: &BTreeSet<String>) -> BTreeSet<MemberKey> {
    record
        .entries
        .iter()
        .filter(|entry| host_ids.contains(&entry.route.host_id()))
        .map(|entry| entry.key.clone())
        .collect()
}

/// Only its host can show that a member has stopped and will stay so.
pub fn check_hosts_answer(observation: &Observation, members: &BTreeSet<MemberKey>) -> Result<(), Refusal> {
    let cause_of = |key: &MemberKey| Some((key.clone(), observation.member(key)?.host_state.clone().err()?));
    members
        .iter()
        .find_map(cause_of)
        .map_or(Ok(()), |(member_key, cause)| Err(Refusal::CannotDrain { member_key, cause }))
}

/// A member that another drain has put in the record counts as down, even if it still runs.
pub fn check(observation: &Observation, members: &BTreeSet<MemberKey>) -> Result<(), Refusal> {
    check_hosts_answer(observation, members)?;
    let (desired, history) = (DesiredState::default(), History::default());
    let situation = Situation::new(&desired, observation, &history);
    let names: Vec<_> = members.iter().map(|key| key.name.clone()).collect();
    // A member that no resource manages is not stopped, but it goes down with its host all the same.
    let host_of = |url: &str| Url::parse(url).map(|url| url.host);
    let is_elsewhere = |peer: &&Peer| match observation.member_of(peer) {
        Some(member) => !members.contains(&member.key),
        None => members.iter().all(|key| host_of(&key.peer_url) != host_of(&peer.peer_url)),
    };
    let (remaining, down): (Vec<_>, Vec<_>) = (observation.voters().filter(is_elsewhere))
        .partition(|peer| situation.can_rely_on(peer) && !observation.has_diverged(peer));
    let voters = observation.voters().count();
    if remaining.len() < quorum(voters) && Rule::DrainKeepsTheQuorum.holds() {
        let down = down.into_iter().map(|peer| situation.label_of_absent(peer)).collect();
        return Err(Refusal::DrainWouldCostQuorum { names, remaining: remaining.len(), voters, down });
    }
    match observation.alarms().pop_first() {
        Some(alarm) => Err(Refusal::DrainUnderAlarm(alarm)),
        None => Ok(()),
    }
}

pub fn all_serve(observation: &Observation, members: &BTreeSet<MemberKey>) -> bool {
    let peer_of = |key| observation.peer_at(observation.member(key)?);
    members.iter().all(|key| peer_of(key).is_some_and(|peer| observation.serves(peer)))
}

impl Observation {
    pub fn drained_members(&self) -> Vec<String> {
        self.observed_members.iter().filter(|member| member.is_drained).map(|member| member.key.name.clone()).collect()
    }
}

impl Situation<'_> {
    /// Such a member is neither repaired nor changed. It gets the settings that are wanted by then when it is resumed.
    pub fn stays_drained(&self, member: &ObservedMember) -> bool {
        let is_leaving = member.ownership == Ownership::Own && !self.is_wanted(member);
        member.is_drained && !is_leaving && Rule::DrainedMembersStayStopped.holds()
    }

    /// The container is removed, because Podman and systemd would start a stopped one at the next boot. An apply or the
    /// supervisor finishes a drain that was killed, but only while that is safe.
    pub fn stop_drained_members(&self) -> Option<Decision> {
        let is_drain = self.desired.goal == Goal::Drain;
        let pending = self.observation.observed_members.iter().filter(|member| {
            member.is_drained && member.process().is_some() && (is_drain || member.ownership == Ownership::Own)
        });
        let leads = |member: &&ObservedMember| self.observation.peer_at(member).is_some_and(|peer| self.leads(peer));
        let member = pending.min_by_key(leads)?;
        self.stop_safely(member).or_else(|| is_drain.then(|| self.would_cost_quorum(member)))
    }
}
