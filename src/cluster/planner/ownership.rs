//! Decides which containers and members belong to the cluster, and to which of its resources.

use super::inspection::Inspection;
use super::inventory::{FactsByMember, Inventory, MemberFacts};
use super::observation::{ObservedMember, Ownership};
use crate::cluster::Actor;
use crate::cluster::config::{Member, MemberKey, labels};
use crate::cluster::record::{Entry, Phase, Record};
use crate::runtime::{Helper, InspectedContainer, ListedContainer, within};
use std::collections::{BTreeMap, BTreeSet};

/// A member's container gets this suffix while its replacement is tried.
pub const PREVIOUS_SUFFIX: &str = "--previous";

/// Sorts a host's containers for one member.
pub struct ContainerOwnership<'a> {
    pub actor: &'a Actor,
    pub entry: &'a Entry,
    /// Whether the record has the member.
    pub is_recorded: bool,
}

impl ContainerOwnership<'_> {
    fn is_labelled_or_imported(&self, listed: &ListedContainer) -> bool {
        self.owns(&listed.id, |name| listed.labels.get(name))
    }

    fn owns<'l>(&self, id: &str, label: impl Fn(&str) -> Option<&'l String>) -> bool {
        let is_labelled = label(labels::INCARNATION) == Some(&self.actor.spec.incarnation)
            && label(labels::MEMBER_KEY) == Some(&self.entry.key.stamp());
        let imported_it = |member: &Member| {
            member.as_imported.as_ref().is_some_and(|old| old.container_id == id) && member.has_key(&self.entry.key)
        };
        is_labelled || self.actor.known().any(imported_it)
    }

    /// Whether the container that has the member's name is the member's. One that somebody made again by hand has no
    /// labels, and counts if it mounts the data of a recorded member.
    pub fn owns_named(&self, named: &InspectedContainer) -> bool {
        let mounts_data =
            named.config.mounts.iter().any(|mount| within(&self.entry.key.data_dir, &mount.source).is_some());
        let is_made_by_hand = self.is_recorded && mounts_data && !named.config.labels.contains_key(labels::INCARNATION);
        is_made_by_hand || self.owns(&named.id, |name| named.config.labels.get(name))
    }

    /// The member's container, if somebody has given it another name.
    pub fn renamed<'l>(&self, listed: &'l [ListedContainer]) -> Option<&'l ListedContainer> {
        listed.iter().find(|listed| !listed.name.ends_with(PREVIOUS_SUFFIX) && self.is_labelled_or_imported(listed))
    }

    /// The IDs of the containers that were made for this member, besides `current`.
    pub fn leftovers(
        &self,
        listed: &[ListedContainer],
        current: Option<&InspectedContainer>,
        helper: &Helper,
    ) -> Vec<String> {
        let previous_name = format!("{}{PREVIOUS_SUFFIX}", self.entry.paths.container);
        let is_leftover = |listed: &&ListedContainer| {
            let is_previous = self.is_recorded && listed.name == previous_name;
            current.is_none_or(|current| current.id != listed.id)
                && (is_previous || helper.is_leftover(listed) || self.is_labelled_or_imported(listed))
        };
        listed.iter().filter(is_leftover).map(|listed| listed.id.clone()).collect()
    }
}

pub(super) fn of_member(actor: &Actor, inventory: &Inventory, key: &MemberKey) -> Ownership {
    // Only the holder of the lock acts on this, so a join that is unfinished then has been abandoned.
    let is_abandoned = |entry: &Entry| entry.joining && inventory.observation.member_list.is_some();
    match inventory.record.entry(key) {
        None => Ownership::Unrecorded,
        Some(entry) if actor.owns(entry) || is_abandoned(entry) => Ownership::Own,
        Some(_) => Ownership::OtherResource,
    }
}

/// Enters in the record the members whose containers are plainly this cluster's, but which the record lacks.
///
/// After a restore such a container is a leftover instead: its host was unreachable then, and it still runs the cluster
/// that was replaced.
pub fn enter_unrecorded_members(actor: &Actor, record: &mut Record, collected: &mut FactsByMember) {
    // An old copy of the record may name a member that has left since. Whether that copy is read at all depends on which
    // host answers first. Such a member is left out, so that the plan and the apply see the same members.
    let is_candidate = |key: &MemberKey| record.candidates.iter().any(|entry| entry.key == *key);
    let has_left = |facts: &MemberFacts| {
        let has_container = facts.inspection.as_ref().is_ok_and(|found| found.container.is_some());
        let is_kept = actor.owns(&facts.entry)
            && (is_candidate(&facts.entry.key)
                || !has_container
                || record.phase != Phase::Live
                || !record.restored.is_empty());
        record.entry(&facts.entry.key).is_none() && !is_kept && facts.answer().is_none()
    };
    collected.retain(|key, facts| !has_left(facts) || actor.member(key).is_some());
    for facts in collected.values_mut() {
        let is_in_cluster = facts.answer().is_some_and(|answer| Some(answer.status.cluster_id) == record.cluster_id);
        let (entry, Ok(inspection)) = (&facts.entry, &mut facts.inspection) else { continue };
        let Some(container) = &inspection.container else { continue };
        let mut all_imported = actor.known().filter_map(|member| member.as_imported.as_ref());
        let is_ours = container.config.labels.contains_key(labels::MEMBER_KEY)
            || all_imported.any(|old| old.container_id == container.id);
        // A supervisor may have started a member on its old data just as the restore switched over.
        let has_replaced_data = |recorded: &Entry| {
            let mounted = inspection.mounted_data_path().filter(|_| record.is_just_restored());
            mounted
                .is_some_and(|path| Record::generation_of_path(&path) < Record::generation_of_path(&recorded.data_path))
        };
        if !is_ours || record.entry(&entry.key).is_some_and(|recorded| !has_replaced_data(recorded)) {
            continue;
        }
        if !record.restored.is_empty() && !is_in_cluster {
            inspection.leftovers.extend(inspection.container.take().map(|container| container.id));
            facts.answer = None;
        } else if record.phase == Phase::Live
            && record.entries.iter().all(|other| other.key.peer_url != entry.key.peer_url)
        {
            // Whatever made it need a directory of its own may still be there.
            let data_path = inspection.mounted_data_path().unwrap_or_default();
            record.entries.push(Entry { shares_data_dir: !data_path.is_empty(), data_path, ..entry.clone() });
        }
    }
}

/// Gives two addresses one host ID where they list the same container, or one member's name is held by the other's.
pub(super) fn merge_host_aliases(actor: &Actor, inventory: &mut Inventory) {
    let Inventory { observation, inspections, record, .. } = inventory;
    let container_of = |key: &MemberKey| inspections.get(key)?.container.as_ref();
    let wanted: BTreeMap<_, _> = actor.wanted.iter().map(|member| (member.route.host_id(), member.key())).collect();
    for member in
        observation.observed_members.iter_mut().filter(|member| !wanted.contains_key(&member.location.host_id))
    {
        let Some(container) = container_of(&member.key) else { continue };
        let lists_it = |key: &MemberKey| inspections.get(key).is_some_and(|inspection| inspection.lists(container));
        if let Some((host_id, _)) = wanted.iter().find(|(_, key)| lists_it(key)) {
            member.location.host_id = host_id.clone();
        }
    }
    for (key, inspection) in inspections.iter().filter(|(_, inspection)| inspection.name_taken) {
        let Some(holder) = inspection.listed.iter().find(|listed| listed.name == inspection.entry.paths.container)
        else {
            continue;
        };
        let is_ours = holder.labels.get(labels::INCARNATION) == Some(&record.incarnation);
        let host_id = observation.member(key).map(|member| member.location.host_id.clone()).unwrap_or_default();
        let is_holder = |member: &&mut ObservedMember| {
            is_ours && holder.labels.get(labels::MEMBER_KEY) == Some(&member.key.stamp())
                || container_of(&member.key).is_some_and(|container| container.id == holder.id)
        };
        let holders = observation.observed_members.iter_mut().filter(is_holder);
        holders.for_each(|member| member.location.host_id = host_id.clone());
    }
}

/// Counts as leftovers the containers of members that left the cluster while their host was unreachable.
///
/// Without a member list nothing proves that such a container does not vote, except just after a restore.
pub fn mark_containers_of_former_members(inventory: &mut Inventory, is_just_restored: bool) {
    if !is_just_restored && inventory.serving_inspections().next().is_none() {
        return;
    }
    let Inventory { observation, inspections, record, .. } = inventory;
    let known: BTreeSet<_> = observation.observed_members.iter().map(|member| member.key.stamp()).collect();
    let peer_urls: BTreeSet<_> = observation.peers().map(|peer| peer.peer_url.clone()).collect();
    let is_of_former_member = |listed: &&ListedContainer| {
        let mut advertised =
            listed.command.split(' ').filter_map(|arg| arg.strip_prefix("--initial-advertise-peer-urls="));
        listed.labels.get(labels::INCARNATION) == Some(&record.incarnation)
            && listed.labels.get(labels::MEMBER_KEY).is_some_and(|stamp| !known.contains(stamp))
            && !(listed.running && advertised.any(|url| peer_urls.contains(url)))
    };
    for member in observation.observed_members.iter_mut().filter(|member| member.ownership != Ownership::OtherResource)
    {
        let (Some(inspection), Ok(host_state)) = (inspections.get_mut(&member.key), &mut member.host_state) else {
            continue;
        };
        for listed in inspection.listed.iter().filter(is_of_former_member) {
            inspection.leftovers.push(listed.id.clone());
            host_state.leftovers = true;
            host_state.name_taken &= listed.name != inspection.entry.paths.container;
        }
    }
}

/// Whether the directories that had this cluster's record hold another cluster's now.
pub fn is_replaced(actor: &Actor, inventory: &Inventory) -> bool {
    let record = &inventory.record;
    let is_taken = |inspection: &Inspection| {
        record.entry(&inspection.entry.key).is_some()
            && inspection.container.is_none()
            && inspection.foreign_record(&record.incarnation).is_some()
    };
    !inventory.recorded && actor.remembered.is_some() && inventory.inspections.values().any(is_taken)
}

/// Whether a later cluster has the name of a member that is still being created, as after that create was suspended.
/// The fence does not show this, because it is compared only with those of the same cluster.
pub fn has_lost_hosts_to_another_create(inventory: &Inventory) -> bool {
    let own = &inventory.record;
    let is_taken = |inspection: &Inspection| {
        inspection.foreign_record(&own.incarnation).is_some_and(|other| {
            let has_the_name = other.entries.iter().any(|entry| entry.key.name == inspection.entry.key.name);
            has_the_name && other.phase != Phase::Destroyed && other.generation >= own.generation
        })
    };
    own.phase.is_creating()
        && inventory.inspections.values().filter(|found| own.entry(&found.entry.key).is_some()).any(is_taken)
}

/// Whether a container of the actor's own members has that port on that host.
pub fn holds_port(inventory: &Inventory, host_id: &str, port: u16) -> bool {
    let suffix = format!(":{port}");
    let own = inventory.observation.observed_members.iter().filter(|member| member.ownership == Ownership::Own);
    own.filter(|member| member.process().is_some() && member.location.host_id == host_id).any(|member| {
        let container = inventory.inspections.get(&member.key).and_then(|inspection| inspection.container.as_ref());
        let listeners =
            container.iter().flat_map(|container| &container.config.args).filter(|arg| arg.starts_with("--listen-"));
        member.location.sockets.iter().chain(listeners).any(|text| text.ends_with(&suffix))
    })
}
