//! Decides how a cluster is destroyed, how a member resource leaves, and what is deleted on a member's host.

use super::Disposal;
use super::inspection::{FileAccess, Inspection};
use super::inventory::Inventory;
use super::observation::ObservedMember;
use crate::cluster::Actor;
use crate::cluster::config::{Member, MemberKey, default_data_dir, flags};
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, PROVIDER_DIR, Phase, Record};
use crate::cluster::rule::Rule;
use crate::runtime::{parent_and_name, within};
use crate::support::UserError;
use anyhow::Result;

pub enum Destroy {
    RemoveEveryMember,
    /// The hosts hold another cluster's record now, and nothing of this one.
    Nothing,
}

pub fn destroy(inventory: &Inventory) -> Result<Destroy, UserError> {
    let entries = &inventory.record.entries;
    let unreachable = entries.iter().filter(|entry| !inventory.inspections.contains_key(&entry.key)).count();
    if unreachable * 2 > entries.len() {
        let detail = format!(
            "Most hosts cannot be reached, so nothing was removed and the state keeps the cluster. Restore the \
             connection and destroy again. If the hosts are gone for good, use terraform state rm.{}",
            inventory.connection_errors()
        );
        return Err(UserError::new("The cluster cannot be destroyed", detail));
    }
    let is_anothers = |inspection: &Inspection| inspection.container.is_none() && inspection.record().is_some();
    let is_replaced = !inventory.recorded && inventory.inspections.values().all(is_anothers);
    Ok(if is_replaced { Destroy::Nothing } else { Destroy::RemoveEveryMember })
}

/// Whether a destroy has done all its work, so that the cluster can be taken out of the state.
pub fn is_gone(inventory: &Inventory) -> bool {
    let is_cleaned_up = |member: &ObservedMember| {
        member.host_state.is_ok() && member.process().is_none() && member.peer_certificate().is_none()
    };
    inventory.record.phase == Phase::Destroyed && inventory.observation.observed_members.iter().all(is_cleaned_up)
}

/// Whether the hosts show that the cluster was destroyed, or that another has taken its place.
pub fn has_ended(actor: &Actor, inventory: &Inventory) -> bool {
    let has_no_trace = |found: &Inspection| {
        found.container.is_none() && !found.has_data() || found.foreign_record(&actor.spec.incarnation).is_some()
    };
    inventory.record.phase == Phase::Destroyed
        || !inventory.recorded && inventory.causes.is_empty() && inventory.inspections.values().all(has_no_trace)
}

/// How a `flexkube_etcd_member` is destroyed.
pub enum Leave<'a> {
    /// etcd removes the member.
    RemoveFromCluster,
    /// The cluster is gone, so these members are only cleaned up.
    CleanUp(Vec<MemberKey>),
    /// There is no quorum, and the hosts of these members are unreachable.
    DropFromRecord(Vec<MemberKey>),
    /// The resource owns no member. These were its members, and another resource has them now.
    Nothing { taken_over: Vec<&'a Member> },
}

pub fn leave<'a>(actor: &'a Actor, inventory: &Inventory) -> Result<Leave<'a>, UserError> {
    let (record, inspections) = (&inventory.record, &inventory.inspections);
    let mut successors = inspections.values().filter_map(|inspection| inspection.foreign_record(&record.incarnation));
    if successors.any(|new| new.phase == Phase::Live && new.entries.iter().any(|entry| actor.owns(entry))) {
        let detail = "Its cluster was replaced and has kept it, but this resource still has the old access. Put it back, \
                      apply, and then remove it. If the whole cluster is to go, use `terraform state rm`.";
        return Err(UserError::new("The member cannot leave yet", detail));
    }
    let own: Vec<_> = record.entries.iter().filter(|entry| actor.owns(entry)).map(|entry| entry.key.clone()).collect();
    let has_no_trace = !inventory.recorded
        && inventory.causes.is_empty()
        && inspections.values().all(|inspection| inspection.container.is_none());
    let is_unreachable = !inspections.is_empty() && own.iter().all(|key| !inspections.contains_key(key));
    Ok(if record.phase == Phase::Destroyed || has_no_trace {
        Leave::CleanUp(own)
    } else if own.is_empty() {
        Leave::Nothing { taken_over: actor.settled.iter().filter(|old| record.entry(&old.key()).is_some()).collect() }
    } else if inventory.observation.member_list.is_none() && is_unreachable {
        Leave::DropFromRecord(own)
    } else {
        Leave::RemoveFromCluster
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// The member's data is out of date from here on.
    ClusterGoesOn,
    /// Creating the same members again resumes the data.
    ClusterStops,
}

/// What to do with a member's files once its containers are removed. Its configuration directory is emptied last.
pub struct FileCleanUp {
    /// An imported member's private keys, which lie outside of that directory.
    pub keys_to_empty: Vec<String>,
    pub data: DataCleanUp,
    pub empties_key_dir: bool,
    /// For data that stays.
    pub marker: Option<Marker>,
}

pub enum DataCleanUp {
    Keep,
    /// `purge_data` is set, and this is why the data stays all the same.
    KeepAndWarn(String),
    /// Deletes what the named directories below each parent hold.
    Purge(Vec<(String, Vec<String>)>),
}

/// `record` is the run's own, which may be newer than the inventory's. None if the files are not this member's to touch.
pub fn file_clean_up(
    actor: &Actor,
    (inventory, record): (&Inventory, &Record),
    inspection: &Inspection,
    disposal: Disposal,
    departure: Departure,
) -> Option<FileCleanUp> {
    let entry = &inspection.entry;
    let is_anothers = inspection.container.is_none()
        && inspection.foreign_record(&record.incarnation).is_some_and(|other| other.phase != Phase::Destroyed);
    if inspection.file_access == FileAccess::NoImage || inspection.name_taken || is_anothers {
        return None;
    }
    let remaining = || inventory.inspections.values().filter(|_| record.phase != Phase::Destroyed);
    let is_shared = |path: &String| {
        remaining().map(|other| &other.entry).any(|other| {
            actor.wanted_member(&other.key).is_some()
                && other.route.host_id() == entry.route.host_id()
                && other.paths.files.values().any(|theirs| theirs == path)
        })
    };
    let keys = [flags::SERVER_KEY, flags::PEER_KEY].iter().filter_map(|flag| entry.paths.managed_file(flag));
    let is_imported_key = |path: &&String| {
        within(path, &entry.key.config_dir()).is_none() && inspection.files.by_path.contains_key(*path)
    };
    let own_directories: Vec<_> = entry.key.directories().cloned().chain(entry.separate_wal()).collect();
    // The same machine may have another member under another address.
    let other_user_of_data_dir = remaining().find(|other| {
        other.entry.key != entry.key
            && [other.entry.data()]
                .into_iter()
                .chain(other.entry.separate_wal())
                .any(|theirs| own_directories.iter().any(|own| within(&theirs, own).is_some()))
            && other.container.as_ref().is_some_and(|container| inspection.lists(container))
    });
    let data = match (disposal, other_user_of_data_dir, &inspection.missing_mount) {
        (Disposal::Keep, ..) => DataCleanUp::Keep,
        (_, Some(other), _) => DataCleanUp::KeepAndWarn(format!(
            "{} keeps its data in {} too",
            other.entry.key,
            own_directories.join(" or ")
        )),
        (_, _, Some(mount_point)) => DataCleanUp::KeepAndWarn(format!("Nothing is mounted at {mount_point}")),
        (Disposal::SetAside, ..) => DataCleanUp::KeepAndWarn(format!(
            "The data of {} is damaged, differs from that of other members, or is another cluster's",
            entry.key
        )),
        (Disposal::Purge(_), ..) => purge(entry),
    };
    let has_data_left = entry.shares_data_dir || !matches!(disposal, Disposal::Purge(_)) && inspection.has_data();
    let needs_marker = has_data_left && other_user_of_data_dir.is_none() && inspection.missing_mount.is_none();
    let keeps_key_dir =
        record.restoring.as_ref().filter(|_| record.phase != Phase::Destroyed).is_some_and(|restoring| {
            let has_no_copy = !restoring.entries.iter().any(|new| inventory.inspections.contains_key(&new.key));
            has_no_copy && Rule::RestoreWaitsForAHostWithKeys.holds()
                || restoring.entries.iter().any(|new| shares_key_dir(new, entry))
        });
    Some(FileCleanUp {
        keys_to_empty: keys.filter(is_imported_key).filter(|path| !is_shared(path)).cloned().collect(),
        data,
        empties_key_dir: may_have_key_file(actor, record) && !keeps_key_dir,
        marker: needs_marker
            .then(|| Marker { left_cluster: departure == Departure::ClusterGoesOn, ..Marker::new(record, entry) }),
    })
}

/// One that is sealed counts too.
pub fn may_have_key_file(actor: &Actor, record: &Record) -> bool {
    record.has_key_files || actor.spec.authority.sealing_key.is_some()
}

fn shares_key_dir(one: &Entry, other: &Entry) -> bool {
    one.key.name == other.key.name && one.route.host_id() == other.route.host_id()
}

fn purge(entry: &Entry) -> DataCleanUp {
    let below = |parent: &str, names: &[&str]| (parent.to_owned(), names.iter().map(|name| name.to_string()).collect());
    let whole = |directory: &str| below(parent_and_name(directory).0, &[parent_and_name(directory).1]);
    let own_part = |directory: &String| {
        if entry.shares_data_dir && Rule::OtherDataIsNeverPurged.holds() {
            below(&format!("{directory}{}", entry.data_path), &["member"])
        } else if *directory == default_data_dir(&entry.key.name) {
            whole(directory)
        } else {
            below(directory, &["member", PROVIDER_DIR])
        }
    };
    let imported_wal = entry.separate_wal().filter(|_| entry.key.wal_dir.is_none());
    DataCleanUp::Purge(entry.key.directories().map(own_part).chain(imported_wal.as_deref().map(whole)).collect())
}
