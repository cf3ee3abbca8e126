//! Picks between the copies of the record, and makes up for a record that no host has.

use super::inspection::{FileAccess, Inspection};
use super::inventory::FactsByMember;
use crate::cluster::Actor;
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, Owner, Phase, Record};
use crate::cluster::rule::Rule;
use crate::etcd::quorum;

/// Whether a host's copy is this cluster's, and newer than the newest so far.
pub fn is_newer(actor: &Actor, copy: &Record, newest: Option<&Record>) -> bool {
    copy.incarnation == actor.spec.incarnation && newest.is_none_or(|newest| newest.age() < copy.age())
}

/// The state's copy, if it is newer than the newest on the hosts that answer. Those hosts may have been unreachable while
/// the cluster was rebuilt, and still run the cluster that was replaced.
pub fn newer_in_state<'a>(actor: &'a Actor, on_hosts: &Record) -> Option<&'a Record> {
    let is_newer = |copy: &&Record| copy.age() > on_hosts.age() && on_hosts.phase != Phase::Destroyed;
    actor.remembered.as_ref().filter(is_newer).filter(|_| Rule::NewestRecordWins.holds())
}

/// For when no host that answers has a record.
pub fn from_state(actor: &Actor, collected: &FactsByMember) -> Record {
    let mut record = actor.remembered.clone().unwrap_or_else(|| actor.assumed_record());
    // Another resource's member that is unreachable, and that only the state knows of, must not block a restore for good.
    let is_reachable = |entry: &Entry| collected.get(&entry.key).is_some_and(|facts| facts.inspection.is_ok());
    record.entries.retain(|entry| entry.owner == Owner::Cluster || actor.owns(entry) || is_reachable(entry));
    super::runtimes::add_those_in_state(&mut record, actor);
    record
}

/// Whether the marker or the container may know better than the state which of the member's directories is current.
pub fn needs_marker(inspection: &Inspection) -> bool {
    let is_imported = inspection.container.is_some() && inspection.mounted_data_path().is_none();
    !is_imported && inspection.file_access != FileAccess::NoImage
}

/// Points an entry from the state at the member's current directory.
pub fn recover_data_path(actor: &Actor, entry: &mut Entry, inspection: &Inspection, marker: Option<Marker>) {
    let known_generation = actor.remembered.as_ref().map_or(0, |record| record.generation);
    match marker.filter(|marker| marker.incarnation == actor.spec.incarnation) {
        Some(marker) if marker.generation >= known_generation => {
            (entry.data_path, entry.shares_data_dir) = (marker.data_path, marker.shares_data_dir);
        }
        Some(_) => {}
        None => {
            if let Some(path) = inspection.mounted_data_path().filter(|path| *path != entry.data_path) {
                (entry.shares_data_dir, entry.data_path) = (!path.is_empty(), path);
            }
        }
    }
}

/// The recorded ID stands unless a quorum of the members answers with another.
pub(super) fn cluster_id(record: &Record, answered: Vec<u64>) -> Option<u64> {
    let count = |id: &u64| answered.iter().filter(|other| *other == id).count();
    let commonest = answered.iter().copied().max_by_key(count);
    commonest.filter(|id| count(id) >= quorum(record.entries.len())).or(record.cluster_id).or(commonest)
}
