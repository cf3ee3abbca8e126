//! Decides what a create makes of the clusters that have been on its hosts before.

use super::inventory::Inventory;
use super::observation::{ObservedMember, Ownership};
use crate::cluster::Actor;
use crate::cluster::config::placement::index_in;
use crate::cluster::config::{Member, default_data_dir};
use crate::cluster::record::data_dir::Contents;
use crate::cluster::record::{Entry, Phase, Record};
use crate::cluster::rule::Rule;
use crate::runtime::parent_and_name;
use crate::support::Timestamp;
use crate::support::{UserError, random_id};
use anyhow::Result;
use std::collections::BTreeMap;
use std::collections::BTreeSet;

/// A record in one member's configuration directory on one host.
pub struct FoundRecord {
    pub host_id: String,
    pub member_name: String,
    pub record: Record,
    /// The working directory has a note that this cluster was created, and may be in no state.
    pub is_pending_create: bool,
}

/// The newest record of each earlier cluster, the newest first.
pub struct EarlierClusters {
    /// Those that had a wanted member's name on its host, or whose unfinished create had its peer URL.
    pub conflicting: Vec<Record>,
    others: Vec<Record>,
}

impl EarlierClusters {
    pub fn new(actor: &Actor, found: Vec<FoundRecord>) -> Self {
        let conflicts = |found: &FoundRecord| {
            let is_unfinished = found.record.phase.is_creating() || found.is_pending_create;
            let here = || actor.wanted.iter().filter(|member| member.route.host_id() == found.host_id);
            found.record.entries.iter().filter(|old| old.key.name == found.member_name).any(|old| {
                here()
                    .any(|member| member.name == old.key.name || is_unfinished && member.peer.url() == old.key.peer_url)
            })
        };
        let mut records: Vec<_> = found.into_iter().map(|found| (conflicts(&found), found.record)).collect();
        records.sort_by_key(|(conflicts, record)| std::cmp::Reverse((*conflicts, record.age())));
        let mut incarnations = BTreeSet::new();
        records.retain(|(_, record)| incarnations.insert(record.incarnation.clone()));
        let others = records.extract_if(.., |(conflicts, _)| !*conflicts).map(|(_, record)| record).collect();
        Self { conflicting: records.into_iter().map(|(_, record)| record).collect(), others }
    }

    fn all(&self) -> impl Iterator<Item = &Record> {
        self.conflicting.iter().chain(&self.others)
    }

    /// The members of destroyed clusters whose data the wanted members would pass over, each with its cluster's record
    /// and the wanted member on its host. A cluster that is created again gets other names if it goes by size, and loses
    /// a `data_dir` that it had only inherited. It must not then start empty beside its data.
    pub fn members_passed_over<'a>(&'a self, actor: &'a Actor) -> Vec<(&'a Record, &'a Entry, &'a Member)> {
        let goes_by_size = actor.wanted.iter().all(|member| member.is_from_size);
        let successor = |old: &Record, entry: &Entry| {
            let is_renamed = goes_by_size && old.name == actor.spec.name && index_in(&entry.key.name).is_some();
            actor.wanted.iter().find(|member| {
                let has_default_dir = member.data_dir == default_data_dir(&member.name);
                let is_beside =
                    has_default_dir || parent_and_name(&member.data_dir).0 == parent_and_name(&entry.key.data_dir).0;
                let is_moved = member.name == entry.key.name && has_default_dir;
                member.route.host_id() == entry.route.host_id() && (is_renamed && is_beside || is_moved)
            })
        };
        let destroyed = self.all().filter(|old| old.phase == Phase::Destroyed);
        let entries = destroyed.flat_map(|old| old.entries.iter().map(move |entry| (old, entry)));
        entries.filter_map(|(old, entry)| Some((old, entry, successor(old, entry)?))).collect()
    }

    /// What earlier clusters of this name have revoked. The new one may have the same CA.
    pub fn revoked(&self, actor: &Actor) -> BTreeMap<String, Timestamp> {
        self.all().filter(|old| old.name == actor.spec.name).flat_map(|old| old.revoked.clone()).collect()
    }

    /// The clusters of this name that have finished the restore `id`.
    pub fn that_ran_restore(&self, actor: &Actor, id: &str) -> Vec<&Record> {
        let ran_it =
            |old: &&Record| old.name == actor.spec.name && old.restored.contains(id) && !old.phase.is_creating();
        self.all().filter(ran_it).filter(|_| Rule::RestoreRunsOnce.holds()).collect()
    }
}

/// A `restore` block may stay in the configuration after it has run, and must not then pass over newer data.
/// `contents` is None where the host of `entry` could not be read.
pub fn check_repeated_restore(
    id: &str,
    old: &Record,
    entry: &Entry,
    contents: Option<Contents>,
) -> Result<(), UserError> {
    if contents.is_some_and(|contents| contents < Contents::DatabaseOnly) {
        return Ok(());
    }
    let detail = format!(
        "An earlier cluster ran the restore {id:?}, and its later writes may still be in {} on {}. To resume them, create \
         exactly the members that it had, with member blocks: {}. To start from the snapshot again, give the restore a new id.",
        entry.data(),
        entry.route,
        old.describe_members()
    );
    Err(UserError::new("The restore has run before", detail))
}

/// The record with which a conflicting cluster's containers may be removed. A cluster whose create has finished is
/// somebody's, and is refused, unless the state of that create was never saved and no client has written since.
///
/// `inventory` is of that cluster, and `created_at_revision` comes from the note that its create left.
pub fn record_for_removal(
    actor: &Actor,
    inventory: &Inventory,
    created_at_revision: Option<i64>,
) -> Result<Record, UserError> {
    let (mut record, observation) = (inventory.record.clone(), &inventory.observation);
    let may_exist = |member: &&ObservedMember| {
        member.ownership != Ownership::Unrecorded && (member.host_state.is_err() || member.process().is_some())
    };
    let Some(member) = observation.observed_members.iter().find(may_exist).filter(|_| record.phase == Phase::Live)
    else {
        return Ok(record);
    };
    let revision = observation.revision().unwrap_or(i64::MAX);
    if created_at_revision.is_none_or(|created_at| created_at < revision) && Rule::LiveClusterIsNotTakenOver.holds() {
        let detail = format!(
            "{} on {1} belongs to the cluster {2:?}, which this state does not know. To manage that cluster here, use \
             `terraform import` with the ID {1}. For a second cluster, use other member names and ports. \
             create_before_destroy needs those too, or other hosts.",
            member.key, member.location.address, record.name
        );
        return Err(UserError::new("Another cluster runs on these hosts", detail));
    }
    let keys: BTreeSet<_> = record.entries.iter().map(|entry| entry.key.clone()).collect();
    let is_disposable = revision <= 1 && keys != actor.wanted.iter().map(Member::key).collect();
    record.phase = if is_disposable { Phase::Bootstrapping { token: random_id() } } else { Phase::StartingOnData };
    Ok(record)
}
