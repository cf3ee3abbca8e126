//! What a member's `data_dir` holds. It may hold several copies of etcd's data, so a marker beside them says which is
//! current. The record says the same, but lies on another disk, and is lost when a host gets a new system.

use super::{Entry, PROVIDER_DIR, Record};
use crate::runtime::{File, Files, Item, TooLarge};
use crate::support::json;
use anyhow::Result;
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
}

impl Marker {
    /// Below `data_dir`.
    const PATH: &str = "flexkube/current.json";

    pub fn new(record: &Record, entry: &Entry) -> Self {
        Self {
            incarnation: record.incarnation.clone(),
            generation: record.generation,
            data_path: entry.data_path.clone(),
            shares_data_dir: entry.shares_data_dir,
            restored: record.restored.clone(),
            left_cluster: false,
        }
    }

    /// What to write below `data_dir`.
    pub fn items(&self) -> Vec<(String, Item)> {
        vec![(PROVIDER_DIR.into(), Item::Directory), (Self::PATH.into(), Item::File(File::private(json(self))))]
    }

    pub async fn read(files: &Files<'_>, data_dir: &str) -> Result<Option<Self>> {
        let file = files.read_file(&format!("{data_dir}/{}", Self::PATH)).await?;
        let marker = file.and_then(|file| serde_json::from_slice::<Self>(&file.content).ok());
        Ok(marker.filter(Self::is_well_formed))
    }

    /// The path ends up in mounts and purges, so it must be one that `Record::fresh_path` could have given.
    fn is_well_formed(&self) -> bool {
        let name = self.data_path.strip_prefix(&format!("/{PROVIDER_DIR}/"));
        !self.incarnation.is_empty() && (self.data_path.is_empty() || name.is_some_and(crate::cluster::config::is_name))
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

impl Contents {
    pub async fn of(files: &Files<'_>, directory: &str) -> Result<Self> {
        let exists = async |path: &str| files.exists(&format!("{directory}/{path}")).await;
        Ok(if !exists("member").await? {
            Self::Nothing
        } else if exists("member/wal").await? {
            Self::Data
        } else if exists("member/snap/db").await? {
            Self::DatabaseOnly
        } else if exists("member/snap").await? {
            Self::EmptyDirectories
        } else {
            Self::Nothing
        })
    }
}

/// Whether `<data_dir>/flexkube` may hold a member's data. This reads all of it, so ask only where no marker tells.
pub async fn may_hold_unmarked_data(files: &Files<'_>, data_dir: &str) -> Result<bool> {
    match files.read_directory(&format!("{data_dir}/{PROVIDER_DIR}")).await {
        Err(error) if error.is::<TooLarge>() => Ok(true),
        listing => Ok(listing?.keys().any(|path| path.contains("/member/"))),
    }
}

/// What a member that is to start empty finds in its `data_dir`.
#[derive(Default)]
pub struct ExistingData {
    /// The member needs a directory of its own, below `<data_dir>/flexkube`.
    pub is_occupied: bool,
    /// Where data lies that the member must leave alone.
    pub locations: Vec<String>,
}

impl ExistingData {
    pub async fn find(files: &Files<'_>, data_dir: &str) -> Result<Self> {
        if !files.exists(data_dir).await? {
            return Ok(Self::default());
        }
        let (top, marker) = tokio::join!(Contents::of(files, data_dir), Marker::read(files, data_dir));
        let (top, mut locations) = (top?, vec![]);
        locations.extend((top >= Contents::DatabaseOnly).then(|| format!("{data_dir}/member")));
        let provider_dir = format!("{data_dir}/{PROVIDER_DIR}");
        match marker? {
            Some(marker) => {
                let marked = format!("{data_dir}{}", marker.data_path);
                if marked != data_dir && Contents::of(files, &marked).await? >= Contents::DatabaseOnly {
                    locations.push(format!("{marked}/member"));
                } else if marker.shares_data_dir && locations.is_empty() {
                    locations.extend(may_hold_unmarked_data(files, data_dir).await?.then_some(provider_dir));
                }
            }
            None => locations.extend(may_hold_unmarked_data(files, data_dir).await?.then_some(provider_dir)),
        }
        Ok(Self { is_occupied: top > Contents::Nothing || !locations.is_empty(), locations })
    }
}
