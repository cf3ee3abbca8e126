//! Decides whether a create starts a new cluster or resumes the data on its hosts, and which copy of that data.

use super::inventory::Inventory;
use super::observation::ObservedMember;
use crate::cluster::Actor;
use crate::cluster::config::Member;
use crate::cluster::record::data_dir::{Contents, Marker};
use crate::cluster::record::{Entry, Owner, PROVIDER_DIR, Phase, Record};
use crate::cluster::rule::Rule;
use crate::etcd::log::CauseOfDeath;
use crate::etcd::{Peer, quorum};
use crate::support::{UserError, join, random_id};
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
            (_, Some(_)) if !Rule::MarkerNamesCurrentData.holds() => Self::choose(wanted, old, None),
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

    /// Whether nothing says that `data_dir` itself is current, should there be further copies below it.
    pub fn leaves_copies_in_doubt(self) -> bool {
        matches!(self, Self::Nothing) && Rule::MarkerNamesCurrentData.holds()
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
    /// Its `data_dir` has a WAL too, although it is to have a `wal_dir`.
    pub has_wal_in_data_dir: bool,
    /// Its `wal_dir` has a WAL, whosever that is.
    pub has_old_wal: bool,
    /// Its host has a record under its name, of whatever cluster.
    pub has_record: bool,
}

const DOES_NOT_FIT: &str = "The hosts hold data of other members";
const WAY_OUT: &str = "To resume it, create exactly the members that it had, with member blocks. To start empty, use \
                       other names or another data_dir, or delete the old data.";

/// `directories` says where the data lies, and `old` is its cluster's record.
pub fn data_does_not_fit(directories: &str, old: Option<&Record>) -> UserError {
    let had = old.map(|old| format!(" It had {}.", old.describe_members())).unwrap_or_default();
    let detail =
        format!("An earlier cluster left data in {directories}, which does not fit these members.{had} {WAY_OUT}");
    UserError::new(DOES_NOT_FIT, detail)
}

impl InitialMember<'_> {
    /// A member that looked for its WAL in another place than before would pass over its data.
    fn check_wal(&self) -> Result<(), UserError> {
        let in_data_dir = format!("{}/member/wal", self.entry.data());
        let wanted = self.entry.separate_wal().unwrap_or(in_data_dir.clone());
        let old = match self.source {
            _ if self.has_wal_in_data_dir => Some(in_data_dir),
            _ if self.contents != Contents::DatabaseOnly => None,
            Source::Record(_, old) => old.separate_wal(),
            Source::Marker(marker) => marker.separate_wal.clone(),
            Source::Nothing => None,
        };
        let Some(old) = old.filter(|old| *old != wanted && Rule::MovedWalIsNotLostData.holds()) else { return Ok(()) };
        let detail = format!(
            "{} on {} kept its WAL in {old}. To resume its data, set wal_dir as it was, or move that directory to {wanted}. \
             To start empty, use other names or another data_dir, or delete the old data.",
            self.entry.key, self.entry.route
        );
        Err(UserError::new("A member's WAL is in another directory", detail))
    }

    /// One of two disks may only not be mounted, so a cluster does not start empty beside what is on the other.
    fn check_has_both_or_neither(&self) -> Result<(), UserError> {
        let has_database = self.contents == Contents::DatabaseOnly;
        let Some(wal) = self
            .entry
            .separate_wal()
            .filter(|_| has_database != self.has_old_wal && Rule::HalfOfTheDataIsNotPassedOver.holds())
        else {
            return Ok(());
        };
        let (present, missing) = if has_database { (self.entry.data(), wal) } else { (wal, self.entry.data()) };
        let detail = format!(
            "{} on {} has data of an earlier cluster in {present}, and the rest is missing from {missing}. Mount that disk \
             to resume the data. To start empty, move {present} elsewhere.",
            self.entry.key, self.entry.route
        );
        Err(UserError::new("A host holds only a part of a member's data", detail))
    }

    /// The mount points that must still be ones before the member's data counts as lost.
    pub fn mount_points_to_check(&self) -> Vec<&String> {
        let Source::Record(_, entry) = self.source else { return vec![] };
        entry
            .mount_points()
            .filter(|_| self.contents < Contents::Data && Rule::MissingDiskIsNotLostData.holds())
            .collect()
    }
}

/// For a member whose `data_dir` holds further copies, and neither a record nor a marker.
pub fn several_copies(member: &Member) -> UserError {
    let detail = format!(
        "{0}/{PROVIDER_DIR} on {1} may hold newer data of {2}, from a restore or a repair, and no record is left to say \
         which copy is current. Put the `member` directory that you want at {0}/member, move {0}/{PROVIDER_DIR} \
         elsewhere, and apply again.",
        member.data_dir, member.route, member.name
    );
    UserError::new("A host holds several copies of a member's data", detail)
}

/// Data that no record describes shows whose it is only once it runs. `failure` is why the members did not converge.
pub fn check_resumed_data(actor: &Actor, inventory: &Inventory, failure: Option<String>) -> Result<(), UserError> {
    let observation = &inventory.observation;
    let is_too_old = |member: &&Member| {
        inventory
            .inspections
            .get(&member.key())
            .is_some_and(|found| found.cause_of_death == Some(CauseOfDeath::DataOfNewerVersion))
    };
    if let Some(member) = actor.wanted.iter().find(is_too_old) {
        let detail = format!(
            "{} on {} has data that a later minor version wrote, and {} cannot open it. To resume that data, use the version \
             that the cluster last ran. To start empty, use other names or another data_dir, or delete the old data.",
            member.name,
            member.route,
            member.program()
        );
        return Err(UserError::new("The data on the hosts is from a newer etcd", detail));
    }
    let has_exited =
        |member: &ObservedMember| member.process().is_some_and(|process| process.crashed && !process.was_removed);
    let others = join(observation.unmanaged_peers().map(Peer::label), ", ");
    let detail = match failure {
        Some(failure) if observation.member_list.is_none() && observation.current_members().any(has_exited) => {
            let detail = format!(
                "The hosts hold data of these members, and etcd exits when it is started on it. Correct the cause in its log, and apply again.\n\n{failure}"
            );
            return Err(UserError::new("etcd does not start on the data that the hosts hold", detail));
        }
        Some(failure) if observation.member_list.is_none() => {
            format!("The data on the hosts forms no quorum with these members. {WAY_OUT}\n\n{failure}")
        }
        _ if !others.is_empty() => format!("The data on the hosts also has the members {others}. {WAY_OUT}"),
        _ => return Ok(()),
    };
    Err(UserError::new(DOES_NOT_FIT, detail))
}

/// The record with which the members first start. `blank` has no members, and `old` is the newest conflicting record.
pub fn first_record(
    blank: Record,
    initial_members: &[InitialMember],
    old: Option<&Record>,
) -> Result<Record, UserError> {
    initial_members.iter().try_for_each(InitialMember::check_wal)?;
    let fresh_path = blank.fresh_path();
    let mut record = Record { entries: initial_members.iter().map(|member| member.entry.clone()).collect(), ..blank };
    let holders: Vec<_> = initial_members.iter().filter(|member| member.contents == Contents::Data).collect();
    let same_members = old.is_some_and(|old| {
        let own = old.entries.iter().filter(|entry| entry.owner == Owner::Cluster);
        own.map(|entry| &entry.key).collect::<BTreeSet<_>>() == record.entries.iter().map(|entry| &entry.key).collect()
    });
    let unfinished_token = match old.map(|old| &old.phase) {
        Some(Phase::Bootstrapping { token }) => Some(token.clone()),
        _ => None,
    };
    let is_unfinished_restore = old.is_some_and(|old| old.seeded && old.phase.is_creating());
    // Members that missed a restore, or left the cluster, could outvote those that have its newest data.
    let histories: BTreeSet<_> = holders.iter().map(|holder| holder.source.restored()).collect();
    let has_left = |holder: &&InitialMember| matches!(holder.source, Source::Marker(marker) if marker.left_cluster);
    let is_current = histories.len() == 1 && !holders.iter().any(has_left);
    let fits_the_record = same_members && holders.len() >= quorum(initial_members.len()) && is_current;
    // The record of a resume that failed only says which members were tried.
    let is_tentative = old.is_some_and(|old| old.phase == Phase::StartingOnData);
    let fits_without_record = holders.len() == initial_members.len()
        && is_current
        && (is_tentative || holders.iter().all(|holder| !holder.has_record));
    // No client has ever had the data of a create that did not finish.
    let is_disposable = (unfinished_token.is_some() || is_unfinished_restore && !fits_the_record)
        && holders.iter().all(|holder| matches!(holder.source, Source::Record(..)));

    let phase = if let Some(token) = unfinished_token.filter(|_| is_disposable && same_members && !holders.is_empty()) {
        Phase::Bootstrapping { token }
    } else if is_disposable || holders.is_empty() {
        initial_members.iter().filter(|_| !is_disposable).try_for_each(InitialMember::check_has_both_or_neither)?;
        // A new member that started on a database with no WAL would serve that database's keys.
        for (entry, member) in record.entries.iter_mut().zip(initial_members) {
            if member.contents >= Contents::DatabaseOnly || member.has_old_wal {
                entry.data_path = fresh_path.clone();
                entry.shares_data_dir |= !is_disposable;
            }
        }
        Phase::Bootstrapping { token: random_id() }
    } else if fits_the_record || fits_without_record {
        record.seeded = is_unfinished_restore;
        // Members of other resources are in the data too, and their own applies start them.
        let of_other_resources =
            old.into_iter().flat_map(|old| &old.entries).filter(|entry| entry.owner != Owner::Cluster);
        record.entries.extend(of_other_resources.filter(|_| same_members).map(|old| Entry {
            trust: None,
            peer_certificate: None,
            is_drained: false,
            ..old.clone()
        }));
        record.restored = histories.into_iter().flatten().collect();
        record.restored_revision = old.and_then(|old| old.restored_revision);
        Phase::StartingOnData
    } else {
        let directories = holders.iter().map(|holder| format!("{} on {}", holder.entry.data(), holder.entry.route));
        return Err(data_does_not_fit(&join(directories, ", "), old));
    };
    Ok(Record { phase, ..record })
}
