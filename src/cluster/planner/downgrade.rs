//! Takes a cluster back one minor version, by etcd's protocol: enable the downgrade, wait until every member has converted
//! its files, and only then restart them. etcd ends the downgrade by itself once all members run the older version.

use super::observation::{Observation, ObservedMember};
use super::situation::{Situation, all, only};
use super::{Decision, Refusal, Step, Wait};
use crate::cluster::Actor;
use crate::cluster::config::Member;
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, Version};
use crate::runtime::RunState;

/// Whether a member may go back from the version `from` to `to`, and if not, why.
pub fn check(
    actor: &Actor,
    observation: &Observation,
    member: &Member,
    (from, to): (Version, Version),
) -> Result<(), String> {
    let spec = &actor.spec;
    let is_stated = |member: &Member| spec.version_of(member).is_some_and(|stated| stated.minor() == to.minor());
    let ways_out = format!("Stay on {}, or restore a snapshot from before the upgrade.", from.minor_text());
    if observation.is_ready_for(to) {
        Ok(())
    } else if !from.can_be_downgraded() {
        Err(format!("etcd cannot go back from {from} to {to}, because downgrades work only from 3.6 on. {ways_out}"))
    } else if !spec.allow_downgrade {
        Err(format!(
            "etcd cannot go back from {from} to {to} unless allow_downgrade is set. Set it to go back one minor version."
        ))
    } else if (to.0, to.1 + 1) != from.minor() {
        Err(format!("etcd cannot go back more than one minor version at a time, as from {from} to {to}."))
    } else if !is_stated(member) || !spec.members.values().all(is_stated) {
        Err(format!("a downgrade to {to} needs that version for every member, in version or in the image's tag."))
    } else if observation.statuses.is_empty() {
        Err(format!(
            "etcd cannot go back from {from} to {to} while no member serves. Repair the cluster on {from} first."
        ))
    } else {
        Ok(())
    }
}

impl Observation {
    pub fn downgrade_target(&self) -> Option<Version> {
        self.statuses.values().find_map(|status| status.downgrade_target)
    }

    /// The record counts only while no member says that the downgrade has been cancelled.
    fn is_ready_for(&self, version: Version) -> bool {
        let is_it = |other: Option<Version>| other.is_some_and(|other| other.minor() == version.minor());
        let mut newer = self.statuses.values().filter(|status| status.version.minor() > version.minor());
        is_it(self.ready_for) && newer.all(|status| is_it(status.downgrade_target))
    }
}

impl Situation<'_> {
    /// It comes before every rule that makes a container, since the older etcd would not start on the data yet.
    pub fn prepare_downgrade(&self) -> Option<Decision> {
        let (observation, to) = (self.observation, self.desired.version?);
        let is_enabled = observation.downgrade_target().is_some_and(|target| target.minor() == to.minor());
        let oldest = observation.statuses.values().map(|status| status.version).min()?;
        let gets_new_container = |member: &ObservedMember| member.process().is_none() || self.needs_restart(member);
        let is_asked_for = self.desired.allow_downgrade
            && self.desired.is_cluster_resource
            && oldest.can_be_downgraded()
            && to.minor() < oldest.minor()
            && self.own_members().any(gets_new_container);
        if !is_asked_for || is_enabled && observation.is_ready_for(to) {
            return None;
        }
        let down: Vec<_> =
            observation.current_members().filter(|member| observation.health_of(member) != "healthy").collect();
        if !down.is_empty() {
            return self.start_on_the_newer_version(down);
        } else if !is_enabled {
            return only(Step::EnableDowngrade(to));
        }
        let is_converted = |peer: &&Peer| {
            let storage = observation.status_of(peer).and_then(|status| status.storage_version);
            storage.is_some_and(|storage| storage.minor() == to.minor())
        };
        let pending: Vec<_> = observation.peers().filter(|peer| !is_converted(peer)).map(Peer::label).collect();
        match pending.is_empty() || !Rule::DowngradeWaitsForStorage.holds() {
            true => only(Step::ConfirmDowngrade(to)),
            false => Some(self.wait_or(Wait::Downgrade, Refusal::StorageNotDowngraded(pending))),
        }
    }

    /// etcd begins a downgrade only while every member answers.
    fn start_on_the_newer_version(&self, down: Vec<&ObservedMember>) -> Option<Decision> {
        let can_be_started = |member: &&ObservedMember| {
            member.process().is_some_and(|process| matches!(process.status, RunState::Stopped | RunState::Paused))
                && !member.lacks_data()
                && !self.history.started.contains(&member.key)
        };
        let starts = self.own_members().filter(can_be_started).map(|member| Step::Start(member.key.clone()));
        let down =
            down.iter().map(|member| format!("{} ({})", member.key, self.observation.health_of(member))).collect();
        all(starts).or(Some(self.wait_or(Wait::EveryVoter, Refusal::NotAllServe { task: "A downgrade", down })))
    }

    /// While a downgrade is enabled, etcd keeps its files and its features at the older version.
    pub fn cancel_downgrade(&self) -> Option<Decision> {
        let target = self.observation.downgrade_target().filter(|_| self.desired.is_cluster_resource)?;
        let is_wanted = self.desired.version.is_some_and(|wanted| wanted.minor() <= target.minor());
        only(Step::CancelDowngrade).filter(|_| !is_wanted && Rule::RevertCancelsTheDowngrade.holds())
    }
}
