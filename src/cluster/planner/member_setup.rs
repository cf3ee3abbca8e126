//! Works out the files and the container that a step gives a member.

use super::LeafCertificates;
use super::inspection::Inspection;
use super::inventory::Inventory;
use crate::cluster::Actor;
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{Bootstrap, Member, StartOptions, flags, is_name, labels};
use crate::cluster::record::data_dir::{Contents, ExistingData, Marker};
use crate::cluster::record::{Entry, Owner, Phase, Record};
use crate::etcd::Peer;
use crate::pki::revocation::{self, Serials};
use crate::pki::{Certificate, Identity};
use crate::runtime::FileOwner;
use crate::runtime::{Container, File, Item, within};
use crate::support::{Timestamp, UserError, join};
use std::collections::BTreeMap;

pub struct MemberSetup<'a> {
    pub actor: &'a Actor,
    pub inventory: &'a Inventory,
    /// The run's own, which may be newer than the inventory's.
    pub record: &'a Record,
    pub inspection: &'a Inspection,
}

impl<'a> MemberSetup<'a> {
    /// The description of the member that has the chosen certificates.
    pub fn source_of(&self, certificates: LeafCertificates) -> Option<&'a Member> {
        let key = &self.inspection.entry.key;
        match certificates {
            LeafCertificates::Keep => None,
            LeafCertificates::Wanted => self.actor.wanted_member(key),
            LeafCertificates::Former => self.actor.former_member(key).or_else(|| self.actor.member(key)),
        }
    }

    /// Fails if the chosen certificates cannot be written, because their keys were found nowhere.
    pub fn check_keys(&self, certificates: LeafCertificates) -> Result<(), UserError> {
        let mut identities = self.source_of(certificates).into_iter().flat_map(Member::identities);
        let detail = format!(
            "The keys of {} were not on its host when this run began, and none can be made without the CA's key. Apply \
             again, with ca_private_key_wo if the CA is yours.",
            self.inspection.entry.key
        );
        identities.all(Identity::is_complete).then_some(()).ok_or(UserError::new("A member's keys are missing", detail))
    }

    /// By path on the host, and only those that differ from what is there.
    pub fn files(&self, trust: &TrustBundle, certificates: LeafCertificates) -> BTreeMap<String, File> {
        let entry = &self.inspection.entry;
        let mut texts = self.source_of(certificates).map(Member::leaf_files).unwrap_or_default();
        let bundle: String =
            trust.cas.iter().filter_map(|ca| self.inventory.cas.get(&ca.fingerprint)).map(Certificate::pem).collect();
        if !bundle.is_empty() {
            let paths = [flags::CA, flags::PEER_CA].into_iter().filter_map(|flag| entry.paths.managed_file(flag));
            texts.extend(paths.map(|path| (path.clone(), bundle.clone())));
        }
        let token_key = self.actor.spec.defaults.pinned.token_key.as_ref().filter(|key| !key.is_withheld());
        if let Some((member, key)) = self.actor.member(&entry.key).zip(token_key) {
            texts.insert(member.token_path(), key.pem());
        }
        let change = |(path, text): (String, String)| {
            let old = self.inspection.files.by_path.get(&path);
            // Others on the host may need to read the files that a member was imported with.
            let imported = old.filter(|_| within(&path, &entry.key.config_dir()).is_none());
            let mode = imported.map_or(File::PRIVATE, |old| old.mode);
            old.is_none_or(|old| old.text() != text || old.mode != mode)
                .then(|| (path, File { mode, ..File::private(text) }))
        };
        texts
            .into_iter()
            .filter_map(change)
            .chain(self.revocation_list().filter(|_| trust.checks_revocations))
            .collect()
    }

    /// With its path. None if the host has a list with all of the record's certificates.
    pub fn revocation_list(&self) -> Option<(String, File)> {
        let (mut revoked, listed): (Serials, _) =
            (self.record.revoked.keys().cloned().collect(), self.inspection.revoked());
        if listed.as_ref().is_some_and(|listed| listed.is_superset(&revoked)) {
            return None;
        }
        // The record may have been put together from a state that lacks some.
        revoked.extend(listed.into_iter().flatten());
        let list =
            revocation::write(&revoked, self.actor.spec.authority.signer.as_ref(), self.inspection.clock).ok()?;
        Some((self.inspection.entry.key.revocation_list(), File::private(list)))
    }

    /// What must exist below `data_dir` and `wal_dir` before the container is made: the sources of the guard mounts, and
    /// the marker.
    pub fn items_by_directory(&self) -> Vec<(&'a str, Vec<(String, Item)>)> {
        let entry = &self.inspection.entry;
        let way_to = |name: &str| {
            let guarded = format!("{}/{name}", entry.data_path);
            let ends = guarded.match_indices('/').map(|(end, _)| end).chain([guarded.len()]).filter(|end| *end > 0);
            // If the data has been wiped since it was seen, the guard mount must keep the member from starting.
            ends.filter(|_| !self.inspection.has_data())
                .map(|end| (guarded[1..end].to_owned(), Item::Directory))
                .collect()
        };
        let for_data =
            (entry.key.data_dir.as_str(), [way_to("member/snap"), Marker::new(self.record, entry).items()].concat());
        [for_data].into_iter().chain(entry.key.wal_dir.as_deref().map(|wal_dir| (wal_dir, way_to("member")))).collect()
    }

    /// None if nothing says how to start the member. One that is leaving keeps its container, with only its trust changed.
    pub fn container(&self, trust: &TrustBundle) -> Option<Container> {
        let (entry, spec) = (&self.inspection.entry, &self.actor.spec);
        let current = self.inspection.container.as_ref().map(|container| &container.config);
        // A container that does not run may have the settings of an edit that failed, so the last applied ones are used.
        let keeps_container = self.actor.wanted_member(&entry.key).is_none()
            && (self.inspection.runs() || self.actor.former_member(&entry.key).is_none());
        if let Some(current) =
            current.filter(|current| keeps_container && current.labels.contains_key(labels::MEMBER_KEY))
        {
            let mut settings = flags::parse(&current.args);
            flags::set_trust(&mut settings, trust, &entry.key);
            return Some(StartOptions::seal(Container { args: flags::print(&settings), ..current.clone() }, trust));
        }
        let member = self.actor.member(&entry.key)?;
        let bootstrap = match &self.record.phase {
            Phase::Bootstrapping { token } => Bootstrap {
                members: member.initial_cluster.clone().unwrap_or_else(|| self.initial_cluster()),
                token: Some(token.clone()),
            },
            _ => Bootstrap { members: self.initial_cluster(), token: None },
        };
        let mut container = member.container(&StartOptions {
            cluster: &spec.name,
            incarnation: &spec.incarnation,
            pinned: &spec.defaults.pinned,
            trust,
            data_path: &entry.data_path,
            has_data: self.inspection.has_data(),
            bootstrap,
        });
        // The container's limits may have been changed since the import, or the import may not have read them.
        if let Some(current) =
            current.filter(|current| member.as_imported.is_some() && current.runtime == member.runtime)
        {
            container.host_options = current.host_options.clone();
        }
        Some(container)
    }

    /// Root reads any file, so for as long as the member runs as the service user, its files stay that user's.
    pub fn owner(&self) -> FileOwner {
        let current = self.inspection.container.as_ref().map(|container| container.config.owner());
        let described = self.actor.member(&self.inspection.entry.key).map(Member::owner);
        current.filter(|owner| *owner == FileOwner::ServiceUser).or(described).or(current).unwrap_or(FileOwner::ROOT)
    }

    /// etcd matches a new member's list to the live one by URL. Names only have to differ, and two members may share one.
    fn initial_cluster(&self) -> String {
        let (own, observation) = (&self.inspection.entry.key, &self.inventory.observation);
        let Some(peers) = observation.member_list.as_ref().filter(|_| !observation.bootstrapping) else {
            let keys =
                self.record.entries.iter().map(|entry| &entry.key).filter(|key| *key == own || key.name != own.name);
            return join(keys.map(|key| format!("{key}={}", key.peer_url)), ",");
        };
        let name_of = |peer: &Peer| {
            let is_unique = peer.name != own.name && peers.iter().filter(|other| other.name == peer.name).count() == 1;
            if peer.peer_url == own.peer_url {
                own.name.clone()
            } else if is_name(&peer.name) && is_unique {
                peer.name.clone()
            } else {
                format!("{:x}", peer.id)
            }
        };
        join(peers.iter().flat_map(|peer| peer.peer_url.split(',').map(|url| format!("{}={url}", name_of(peer)))), ",")
    }
}

/// The entry of a member that is about to join. Old data is never deleted to make room: the member gets a directory
/// beside it.
pub fn joining_entry(new: Entry, member: &Member, record: &Record, existing: &ExistingData, now: Timestamp) -> Entry {
    // A separate WAL directory may still hold the log of the member that has left.
    let is_occupied =
        existing.top > Contents::Nothing || !existing.directories.is_empty() || new.paths.wal_dir.is_some();
    Entry {
        joining: new.owner != Owner::Cluster,
        trust: Some(member.trust(now)),
        peer_certificate: member.peer_certificate(now),
        data_path: if is_occupied { record.fresh_path() } else { String::new() },
        shares_data_dir: !existing.directories.is_empty(),
        ..new
    }
}
