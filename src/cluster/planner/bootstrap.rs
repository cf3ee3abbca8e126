//! Decides whether a create starts a new cluster or resumes the data on its hosts, and which copy of that data.

use crate::cluster::record::data_dir::{Contents, Marker};
use crate::cluster::record::{Entry, Owner, Phase, Record};
use crate::etcd::quorum;
use anyhow::Result;
use std::collections::BTreeSet;

/// What says which directory below a member's `data_dir` is current.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// The member's entry in the earlier cluster's record.
    Record(&'a Record, &'a Entry),
    Marker(&'a Marker),
    Nothing,
}

impl<'a> Source<'a> {
    /// The marker wins if it is the newer, as on a host whose `/etc` came back from a backup.
    pub fn choose(wanted: &Entry, old: Option<&'a Record>, marker: Option<&'a Marker>) -> Self {
        let is_it = |old: &&Entry| (&old.key.name, &old.key.data_dir) == (&wanted.key.name, &wanted.key.data_dir);
        match (old.and_then(|old| Some((old, old.entries.iter().find(is_it)?))), marker) {
            (Some((record, _)), Some(marker)) if marker.generation > record.generation => Self::Marker(marker),
            (Some((record, entry)), _) => Self::Record(record, entry),
            (None, Some(marker)) => Self::Marker(marker),
            (None, None) => Self::Nothing,
        }
    }

    /// `wanted`, with the directory that this source names.
    pub fn locate(self, wanted: Entry) -> Entry {
        let (data_path, shares_data_dir) = match self {
            Self::Record(_, entry) => (entry.data_path.clone(), entry.shares_data_dir),
            Self::Marker(marker) => (marker.data_path.clone(), marker.shares_data_dir),
            Self::Nothing => (String::new(), false),
        };
        Entry { data_path, shares_data_dir, ..wanted }
    }

    fn restored(self) -> BTreeSet<String> {
        match self {
            Self::Record(record, _) => record.restored.clone(),
            Self::Marker(marker) => marker.restored.clone(),
            Self::Nothing => BTreeSet::new(),
        }
    }
}

/// A wanted member, and what its host holds.
pub struct InitialMember<'a> {
    /// As `source` has located it.
    pub entry: Entry,
    pub source: Source<'a>,
    pub contents: Contents,
    /// Its host has a record under its name, of whatever cluster.
    pub has_record: bool,
}

/// The data on the hosts is not that of exactly the wanted members.
pub struct DoesNotFit;

/// `blank` is a record with no members. `token` and `fresh_path` are random, and used only if they are needed.
pub fn first_record(
    blank: Record,
    initial_members: &[InitialMember],
    old: Option<&Record>,
    (token, fresh_path): (String, String),
) -> Result<Record, DoesNotFit> {
    let mut record = Record {
        entries: initial_members.iter().map(|initial_member| initial_member.entry.clone()).collect(),
        ..blank
    };
    let holders: Vec<_> =
        initial_members.iter().filter(|initial_member| initial_member.contents == Contents::Data).collect();
    let same_members = old.is_some_and(|old| {
        let own = old.entries.iter().filter(|entry| entry.owner == Owner::Cluster);
        own.map(|entry| &entry.key).collect::<BTreeSet<_>>() == record.entries.iter().map(|entry| &entry.key).collect()
    });
    let unfinished_token = match old.map(|old| &old.phase) {
        Some(Phase::Bootstrapping { token }) => token.clone(),
        _ => None,
    };
    let is_unfinished_restore = old.is_some_and(|old| old.seeded && matches!(old.phase, Phase::Bootstrapping { .. }));
    // Members that missed a restore, or left the cluster, could outvote those that have its newest data.
    let histories: BTreeSet<_> = holders.iter().map(|holder| holder.source.restored()).collect();
    let has_left = |holder: &&InitialMember| matches!(holder.source, Source::Marker(marker) if marker.left_cluster);
    let is_current = histories.len() == 1 && !holders.iter().any(has_left);
    let fits_the_record = same_members && holders.len() >= quorum(initial_members.len()) && is_current;
    // The record of a resume that failed only says which members were tried.
    let is_tentative = old.is_some_and(|old| old.phase == Phase::Bootstrapping { token: None });
    let fits_without_record = holders.len() == initial_members.len()
        && is_current
        && (is_tentative || holders.iter().all(|holder| !holder.has_record));
    // No client has ever had the data of a create that did not finish.
    let is_disposable = (unfinished_token.is_some() || is_unfinished_restore && !fits_the_record)
        && holders.iter().all(|holder| matches!(holder.source, Source::Record(..)));

    let token = if is_disposable && same_members && unfinished_token.is_some() && !holders.is_empty() {
        unfinished_token
    } else if is_disposable || holders.is_empty() {
        // A new member that started on a database with no WAL would serve that database's keys.
        for (entry, initial_member) in record.entries.iter_mut().zip(initial_members) {
            if initial_member.contents >= Contents::DatabaseOnly {
                entry.data_path = fresh_path.clone();
                entry.shares_data_dir |= !is_disposable;
            }
        }
        Some(token)
    } else if fits_the_record || fits_without_record {
        record.seeded = is_unfinished_restore;
        // Members of other resources are in the data too, and their own applies start them.
        let apart = old.into_iter().flat_map(|old| &old.entries).filter(|entry| entry.owner != Owner::Cluster);
        record.entries.extend(apart.filter(|_| same_members).map(|old| Entry {
            trust: None,
            peer_certificate: None,
            ..old.clone()
        }));
        record.restored = histories.into_iter().flatten().collect();
        None
    } else {
        return Err(DoesNotFit);
    };
    Ok(Record { phase: Phase::Bootstrapping { token }, ..record })
}
