//! Decides whether a host's members may be drained, and keeps drained members stopped.

use super::inventory::Inventory;
use super::observation::{Observation, ObservedMember, Ownership};
use super::situation::Situation;
use super::{Decision, DesiredState, Goal, History, Refusal};
use crate::cluster::config::MemberKey;
use crate::cluster::record::Entry;
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, Url, quorum};
use std::collections::BTreeSet;

/// `host` is any address by which a member knows its host, or the name of a member on it.
pub fn members_on(inventory: &Inventory, host: &str) -> BTreeSet<MemberKey> {
    let host = host.trim().trim_matches(['[', ']']);
    let entries = || inventory.record.entries.iter();
    let is_named = |entry: &&Entry| {
        let urls = [&entry.key.peer_url, &entry.client_url].into_iter().filter_map(|url| Url::parse(url));
        let mut names = urls.map(|url| url.host).chain([entry.route.address().into(), entry.key.name.clone()]);
        names.any(|name| name.eq_ignore_ascii_case(host))
    };
    let host_ids: BTreeSet<_> = entries().filter(is_named).map(|entry| entry.route.host_id()).collect();
    entries().filter(|entry| host_ids.contains(&entry.route.host_id())).map(|entry| entry.key.clone()).collect()
}

/// A member that another drain has put in the record counts as down, even if it still runs.
pub fn check(observation: &Observation, members: &BTreeSet<MemberKey>) -> Result<(), Refusal> {
    let (desired, history) = (DesiredState::default(), History::default());
    let situation = Situation::new(&desired, observation, &history);
    let mut not_yet_drained =
        members.iter().filter_map(|key| observation.member(key)).filter(|member| !member.is_drained || member.runs());
    if let Some(member) = not_yet_drained.find(|member| member.host_state.is_err()) {
        return situation.unreachable(member).map_or(Ok(()), Err);
    }
    let names: Vec<_> = members.iter().map(|key| key.name.clone()).collect();
    let is_elsewhere = |peer: &&Peer| observation.member_of(peer).is_none_or(|member| !members.contains(&member.key));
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
