//! What a member's `data_dir` holds. It may hold several copies of etcd's data, so a marker beside them says which is
//! current. The record says the same, but lies on another disk, and is lost when a host's operating system is
//! reinstalled.

use super::{Entry, PROVIDER_DIR, Record};
use crate::cluster::config::is_name;
use crate::runtime::{File, Item};
use crate::support::json;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Later releases must read it: add fields with defaults, and never change one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marker {
    pub incarnation: String,
    /// The record's generation when the marker was written.
    pub generation: u64,
    /// The current directory, below `data_dir`.
    pub data_path: String,
    /// `data_dir` also holds data that no purge may touch.
    pub shares_data_dir: bool,
    /// The restores that the cluster had gone through.
    pub restored: BTreeSet<String>,
    /// The member left a cluster that went on without it, so its data is out of date.
    pub left_cluster: bool,
    /// Where the WAL of the current directory is, if it lies elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separate_wal: Option<String>,
}

impl Marker {
    /// Below `data_dir`.
    pub const PATH: &str = "flexkube/current.json";

    pub fn new(record: &Record, entry: &Entry) -> Self {
        Self {
            incarnation: record.incarnation.clone(),
            generation: record.generation,
            data_path: entry.data_path.clone(),
            shares_data_dir: entry.shares_data_dir,
            restored: record.restored.clone(),
            left_cluster: false,
            separate_wal: entry.separate_wal(),
        }
    }

    /// What to write below `data_dir`.
    pub fn items(&self) -> Vec<(String, Item)> {
        vec![(PROVIDER_DIR.into(), Item::Directory), (Self::PATH.into(), Item::File(File::private(json(self))))]
    }

    /// None if the file is damaged.
    pub fn parse(file: &File) -> Option<Self> {
        serde_json::from_slice::<Self>(&file.content).ok().filter(Self::is_well_formed)
    }

    /// The path ends up in mounts and purges, so it must be one that `Record::fresh_path` could have given.
    fn is_well_formed(&self) -> bool {
        let name = self.data_path.strip_prefix(&format!("/{PROVIDER_DIR}/"));
        !self.incarnation.is_empty() && (self.data_path.is_empty() || name.is_some_and(is_name))
    }
}

/// How much of a member one directory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contents {
    #[default]
    Nothing,
    /// The directories that are made before a member's first start.
    EmptyDirectories,
    /// A database with no WAL. etcd cannot run on it, but its keys can be restored.
    DatabaseOnly,
    Data,
}

/// What a member that is to start empty finds in its `data_dir`.
#[derive(Default)]
pub struct ExistingData {
    /// What `data_dir` itself holds.
    pub top: Contents,
    /// Every directory that holds data, or may.
    pub directories: Vec<String>,
}
