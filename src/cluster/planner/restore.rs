//! Decides whether a restore may replace the data, and how the record changes at its two turning points.

use super::Refusal;
use super::inspection::Inspection;
use super::inventory::Inventory;
use super::observation::{Observation, ObservedMember, Ownership};
use crate::cluster::Actor;
use crate::cluster::config::MemberKey;
use crate::cluster::config::input::Source;
use crate::cluster::record::{Entry, Owner, Phase, Record, Restoring};
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, Version};
use crate::support::{Timestamp, UserError};
use anyhow::Result;

/// More revisions than a cluster makes between a snapshot and its restore, so that watchers see none twice.
const REVISION_BUMP: i64 = 1_000_000_000;

/// Whether the member's host is unreachable, and etcd no longer lists the member.
fn has_left(observation: &Observation, key: &MemberKey) -> bool {
    observation.member_list.is_some()
        && observation
            .member(key)
            .is_some_and(|member| member.host_state.is_err() && observation.peer_at(member).is_none())
}

/// An old member that went on running could take writes that nobody would ever see again.
pub fn check_members_can_stop(actor: &Actor, observation: &Observation, source: &Source) -> Result<(), Refusal> {
    if let Source::Member(name) = source {
        if observation.member_list.is_some() && Rule::RebuildNeedsLostQuorum.holds() {
            return Err(Refusal::RebuildWithQuorum(name.clone()));
        }
        Refusal::of_lockout(observation).map_or(Ok(()), Err)?;
    }
    let is_wanted = |member: &&ObservedMember| actor.wanted_member(&member.key).is_some();
    let members = || observation.observed_members.iter();
    members().filter(is_wanted).find_map(Refusal::of_missing_disk).map_or(Ok(()), Err)?;
    if members().filter(is_wanted).any(|member| member.is_drained) {
        return Err(Refusal::MustResume {
            drained: observation.drained_members(),
            because: "A restore starts every member",
        });
    }
    if !Rule::RestoreStopsEveryMember.holds() {
        return Ok(());
    }
    let must_stop = |member: &&ObservedMember| {
        is_wanted(member) || member.ownership == Ownership::OtherResource && !has_left(observation, &member.key)
    };
    if let Some((member, cause)) =
        members().filter(must_stop).find_map(|member| Some((member, member.host_state.as_ref().err()?)))
    {
        let (member_key, address) = (member.key.clone(), member.location.address.clone());
        return Err(Refusal::CannotStop { member_key, address, cause: cause.clone() });
    }
    let is_out_of_reach = |peer: &&Peer| {
        observation.member_of(peer).is_none_or(|member| member.host_state.is_err() && observation.serves(peer))
    };
    let names: Vec<_> = observation.peers().filter(is_out_of_reach).map(Peer::label).collect();
    if names.is_empty() { Ok(()) } else { Err(Refusal::CannotStopOthers(names)) }
}

/// Hosts that are unreachable may hold any generation, and their record must never pass for the newer. The clock is
/// ahead of every count.
pub fn generation(record: &Record, now: Timestamp) -> u64 {
    record.generation.max(now.unsigned_abs())
}

/// What etcd is to add to the revision of the snapshot's `last_change`, to be one bump above any revision that a client has
/// seen. With no member to ask, the record says where the last restore started, or at least how many there were.
pub fn revision_bump(observation: &Observation, record: &Record, highest_in_backup: i64, last_change: i64) -> i64 {
    let of_cluster = observation.revision().unwrap_or(REVISION_BUMP * record.restored.len() as i64);
    let highest = of_cluster.max(record.restored_revision.unwrap_or(0)).max(highest_in_backup).max(last_change);
    REVISION_BUMP.saturating_add(highest.saturating_sub(last_change))
}

/// etcd may fail to start on the data of a newer minor version, or misread it. A snapshot from the middle of a downgrade
/// names the older version once etcd has converted the data.
pub fn check_version_of_snapshot(of_data: Option<Version>, of_members: &[Version]) -> Result<(), UserError> {
    match of_data.zip(of_members.iter().min()) {
        Some((of_data, oldest)) if of_data.minor() > oldest.minor() && Rule::SnapshotFitsTheVersion.holds() => {
            let detail = format!(
                "The backup is of etcd {0}, and etcd {oldest} cannot safely run on that data. Nothing was changed. Restore it \
                 with {0}, or take a backup from before the upgrade.",
                of_data.minor_text()
            );
            Err(UserError::new("The backup is of a newer etcd", detail))
        }
        _ => Ok(()),
    }
}

/// The member named in `from_member`, if it has data.
pub fn survivor<'a>(inventory: &'a Inventory, name: &str) -> Option<&'a Inspection> {
    let is_it = |(key, inspection): &(&MemberKey, &Inspection)| {
        key.name == name && inspection.has_data() && inventory.record.entry(key).is_some()
    };
    inventory.inspections.iter().find(is_it).map(|(_, inspection)| inspection)
}

/// The same for a survivor whose host has another address now: its old entry, and the inspection of the new address.
pub fn readdressed_survivor<'a>(
    inventory: &'a Inventory,
    name: &str,
) -> Result<(&'a Entry, &'a Inspection), UserError> {
    let old = inventory.record.entries.iter().find(|old| old.key.name == name);
    let at_new_address = |old: &'a Entry| {
        let is_it = |new: &&Inspection| {
            let key = &new.entry.key;
            (&key.name, &key.data_dir) == (&old.key.name, &old.key.data_dir)
                && *key != old.key
                && new.lists_container_of(&old.key)
        };
        Some((old, inventory.inspections.values().find(is_it)?))
    };
    old.and_then(at_new_address).ok_or_else(|| Refusal::NoSurvivor(name.into()).into())
}

/// The entry of a member that the record already has. A later purge deletes the member's own data from before the
/// restore, but not damaged data or anybody else's.
pub fn restored_entry(new: Entry, old: &Entry, observation: &Observation) -> Entry {
    let is_damaged =
        observation.member(&old.key).and_then(ObservedMember::process).is_some_and(|process| process.damaged);
    let shares_data_dir = (old.shares_data_dir || is_damaged) && Rule::OtherDataIsNeverPurged.holds();
    Entry { shares_data_dir, mount_point: old.mount_point.clone(), wal_mount_point: old.wal_mount_point.clone(), ..new }
}

/// The data is staged on every host. From this change of the record on, any apply finishes the restore.
pub fn commit(record: &mut Record, observation: &Observation, restoring: Restoring, revision: i64) {
    record.entries.retain(|entry| entry.owner == Owner::Cluster || !has_left(observation, &entry.key));
    (record.staging, record.restoring, record.restored_revision) = (None, Some(restoring), Some(revision));
}

/// How one of the old members is stopped.
pub enum Shutdown<'a> {
    /// The member goes on in the restored cluster, and keeps its files.
    RemoveContainer(&'a Inspection),
    /// The member leaves.
    CleanUp,
    /// Its host has a new address. The container is removed from there as a leftover, and the paths are its successor's.
    Nothing,
}

pub fn shutdown_of<'a>(
    actor: &Actor,
    inventory: &'a Inventory,
    restoring: &Restoring,
    old: &Entry,
) -> Result<Shutdown<'a>, UserError> {
    let is_of_other_resource = old.owner != Owner::Cluster;
    match inventory.inspections.get(&old.key) {
        Some(inspection) if is_of_other_resource || restoring.entries.iter().any(|new| new.key == old.key) => {
            Ok(Shutdown::RemoveContainer(inspection))
        }
        None if (is_of_other_resource || actor.wanted_member(&old.key).is_some())
            && Rule::RestoreStopsEveryMember.holds() =>
        {
            let detail = format!(
                "{} on {} must stop, and cannot be reached. Bring it back, or take the member out of the configuration, \
                 and apply again.",
                old.key, old.route
            );
            Err(UserError::new("The restore cannot finish", detail))
        }
        None if inventory.inspections.values().any(|other| other.lists_container_of(&old.key)) => Ok(Shutdown::Nothing),
        _ => Ok(Shutdown::CleanUp),
    }
}

/// Every old member has stopped. This points the record at the staged data.
pub fn switch(record: &mut Record) {
    let Some(Restoring { id, entries }) = record.restoring.take() else { return };
    // The members of other resources join again, empty, with their own applies.
    let fresh_path = record.fresh_path();
    record.entries.retain(|entry| entry.owner != Owner::Cluster);
    for entry in &mut record.entries {
        (entry.data_path, entry.shares_data_dir) = (fresh_path.clone(), true);
    }
    record.entries.extend(entries);
    record.cluster_id = None;
    record.restored.insert(id);
    if record.phase != Phase::Live {
        (record.phase, record.seeded) = (Phase::StartingOnData, true);
    }
}
