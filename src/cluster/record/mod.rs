//! The record that each member's host keeps, since Terraform saves nothing during an apply. It holds no secrets.
//! Later releases must read it: add fields with defaults, and raise `format` only for what older ones must refuse.

pub mod data_dir;
mod fence;
mod key_file;
mod phase;
#[cfg(test)]
mod tests;

use crate::support::Timestamp;
pub use fence::Fence;
pub use key_file::KeyFile;
pub use phase::Phase;

use super::config::trust::{PeerCertificate, TrustBundle};
use super::config::{Member, MemberKey, Paths};
use crate::etcd::Version;
use crate::pki::Chain;
use crate::runtime::Runtimes;
use crate::runtime::{File, Item};
use crate::ssh::{HostKeys, Route};
use crate::support::{UserError, join, json, random_bytes};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Format 2 has members that are outside of Docker, have a `wal_dir` or are drained. A release that knows only format 1
/// would take those, or their data, for missing.
const NEWEST_FORMAT: u32 = 2;
/// Written one after the other, so that a write which is cut off leaves one of them whole.
const COPIES: [&str; 2] = [Record::FILE, "record.copy.json"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    pub incarnation: String,
    pub name: String,
    /// Rises with each actor that changes anything.
    pub generation: u64,
    /// Rises with each write.
    pub serial: u64,
    /// The generation of the cluster's last apply. A supervisor's repairs leave it alone.
    pub applied: u64,
    /// The same for each member resource, by name. It outlives the member, so that a stale state cannot bring that
    /// back.
    #[serde(rename = "applied_apart")]
    pub applied_by_members: BTreeMap<String, u64>,
    pub phase: Phase,
    pub cluster_id: Option<u64>,
    pub entries: Vec<Entry>,
    pub next_index: u32,
    /// The data path that a restore is filling. No member uses it until `restoring` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staging: Option<String>,
    pub restoring: Option<Restoring>,
    /// The IDs of the restores that have been done.
    pub restored: BTreeSet<String>,
    /// The revision at which the data of the last restore starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored_revision: Option<i64>,
    /// It was created from a snapshot, so until that create has finished, its data is only a copy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub seeded: bool,
    /// Members that an apply is about to add. A killed apply may have left helper containers on their hosts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Entry>,
    /// See `Authority::fallback_certificate`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallback_certificates: Vec<Chain>,
    /// The client certificates that members must reject: by serial number, when each expires.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub revoked: BTreeMap<String, Timestamp>,
    /// During a downgrade, once the data of every member is ready for this older version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_for: Option<Version>,
    /// Some host may have a key file that is not sealed, even if no state says so.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_key_files: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    #[default]
    Cluster,
    /// The `flexkube_etcd_member` of this name.
    Member(String),
}

/// A member that the provider manages. The entry exists from before the member is added until after it is cleaned up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "seat")]
    pub key: MemberKey,
    pub route: Route,
    pub client_url: String,
    pub paths: Paths,
    pub owner: Owner,
    /// The directory in use, below the member's `data_dir`: empty, or `/flexkube/<n>`.
    pub data_path: String,
    /// Other data was in its `data_dir` when it joined, so only its own directory may be purged.
    #[serde(rename = "lodger", default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_data_dir: bool,
    /// A member resource has not finished adding it, and may never be applied again, so any actor may clean it up.
    pub joining: bool,
    /// This and `peer_certificate` are as last seen, for actors that cannot reach the member's host.
    pub trust: Option<TrustBundle>,
    #[serde(rename = "badge")]
    pub peer_certificate: Option<PeerCertificate>,
    /// Where the file system with its data was last seen mounted. It tells a disk that is missing from an empty one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_point: Option<String>,
    /// The same for its WAL, if that lies elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal_mount_point: Option<String>,
    /// The SSH keys of its host and bastion, for resources whose own state does not have them.
    #[serde(default, skip_serializing_if = "HostKeys::is_empty")]
    pub host_keys: HostKeys,
    /// Which `flexkube_etcd_member` manages it. Two resources can have one name, as while one replaces the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<String>,
    #[serde(default, skip_serializing_if = "Runtimes::is_docker_only")]
    pub runtimes: Runtimes,
    /// The socket of the Docker daemon that has the member's container. A host may run several daemons.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub docker_socket: Option<String>,
    /// When it was about to leave, its data was damaged or differed from that of other members. So no purge deletes it.
    #[serde(rename = "has_diverged", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_data_set_aside: bool,
    /// The command `drain` has stopped it, and nothing starts it until `resume`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drained: bool,
}

impl Entry {
    pub fn new(member: &Member, owner: &Owner) -> Self {
        Self {
            key: member.key(),
            route: member.route.without_secrets(),
            client_url: member.server.url(),
            paths: member.paths(),
            owner: owner.clone(),
            data_path: String::new(),
            shares_data_dir: false,
            joining: false,
            trust: None,
            peer_certificate: None,
            mount_point: None,
            wal_mount_point: None,
            host_keys: HostKeys::new(),
            resource_id: None,
            runtimes: Runtimes::only(member.runtime),
            docker_socket: None,
            is_data_set_aside: false,
            is_drained: false,
        }
    }

    /// Where the member's WAL is, if that is not in its data directory.
    pub fn separate_wal(&self) -> Option<String> {
        self.separate_wal_of(&self.data_path)
    }

    pub fn separate_wal_of(&self, data_path: &str) -> Option<String> {
        let configured = self.key.wal_dir.as_ref().map(|wal_dir| format!("{wal_dir}{data_path}/member/wal"));
        configured.or_else(|| self.paths.wal_dir.clone().filter(|_| data_path.is_empty()))
    }

    /// Those that must still be mount points before the member's data counts as lost.
    pub fn mount_points(&self) -> impl Iterator<Item = &String> {
        let of_wal = self.wal_mount_point.iter().filter(|_| self.separate_wal().is_some());
        self.mount_point.iter().chain(of_wal).filter(|path| *path != "/")
    }

    pub fn data(&self) -> String {
        format!("{}{}", self.key.data_dir, self.data_path)
    }
}

/// A restore whose data is staged on every host. From here on it can only be finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restoring {
    pub id: String,
    pub entries: Vec<Entry>,
}

/// Below a `data_dir`: fresh data directories, staged restores and the snapshot before an upgrade.
pub const PROVIDER_DIR: &str = "flexkube";

impl Record {
    pub const FILE: &str = "record.json";

    pub fn new(incarnation: &str, name: &str) -> Self {
        Self { format: 1, incarnation: incarnation.into(), name: name.into(), ..Self::default() }
    }

    pub fn read(config_dir: &BTreeMap<String, File>) -> Result<Option<Self>, UserError> {
        for file in COPIES.iter().filter_map(|name| config_dir.get(*name)) {
            let record = serde_json::from_slice::<Self>(&file.content).ok();
            // A newer format may not parse as a record at all.
            let stated_format = || serde_json::from_slice::<serde_json::Value>(&file.content).ok()?["format"].as_u64();
            if record.as_ref().map_or_else(stated_format, |record| Some(record.format.into()))
                > Some(NEWEST_FORMAT.into())
            {
                return Err(UserError::new(
                    "The cluster is newer than this provider",
                    "A newer release wrote the record on this host. Upgrade the provider.",
                ));
            }
            if let Some(record) = record.filter(|record| !record.incarnation.is_empty()) {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Each write has a modification time of its own, which can be checked far faster than the content.
    pub fn items(&self) -> Vec<(String, Item)> {
        let staged = self.restoring.iter().flat_map(|restoring| &restoring.entries);
        let mut entries = self.entries.iter().chain(&self.candidates).chain(staged);
        let fits_format_1 =
            |entry: &Entry| entry.runtimes.is_docker_only() && entry.key.wal_dir.is_none() && !entry.is_drained;
        let format = if entries.all(fits_format_1) { 1 } else { NEWEST_FORMAT };
        let file = File { modified: nonce().into(), ..File::private(json(&Self { format, ..self.clone() })) };
        COPIES.iter().map(|name| (name.to_string(), Item::File(file.clone()))).collect()
    }

    pub fn describe_members(&self) -> String {
        join(self.entries.iter().map(|entry| format!("{} at {}", entry.key, entry.key.peer_url)), ", ")
    }

    pub fn describe_directories(&self) -> String {
        join(self.entries.iter().map(|entry| format!("{} on {}", entry.data(), entry.route)), ", ")
    }

    /// Of two copies, the one with the higher value is the newer.
    pub fn age(&self) -> (u64, u64) {
        (self.generation, self.serial)
    }

    /// The old members have stopped, and no apply has confirmed yet that the restored ones are healthy.
    pub fn is_just_restored(&self) -> bool {
        self.cluster_id.is_none() && !self.restored.is_empty()
    }

    pub fn entry(&self, member_key: &MemberKey) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == *member_key)
    }

    pub fn change_entry(&mut self, member_key: &MemberKey, change: impl FnOnce(&mut Entry)) {
        self.entries.iter_mut().find(|entry| entry.key == *member_key).map(change);
    }

    /// The generation of the last apply of this owner's resource.
    pub fn applied_by(&self, owner: &Owner) -> u64 {
        match owner {
            Owner::Cluster => self.applied,
            Owner::Member(name) => self.applied_by_members.get(name).copied().unwrap_or(0),
        }
    }

    /// The generation in which `fresh_path` gave that path. None, which is the lowest, for `data_dir` itself.
    pub fn generation_of_path(data_path: &str) -> Option<u64> {
        data_path.rsplit_once('/')?.1.split_once('-')?.0.parse().ok()
    }

    /// A data path that no member of this cluster or of an earlier one has used.
    pub fn fresh_path(&self) -> String {
        format!("/{PROVIDER_DIR}/{}-{}", self.generation, hex::encode(random_bytes::<3>()))
    }
}

/// A random number that is also used as a file's modification time, so it is nonzero and small enough to be in the
/// past.
fn nonce() -> u32 {
    u32::from_le_bytes(random_bytes()) >> 2 | 1
}
