//! The files of one host.

use super::StoreId;
use crate::pki::Chain;
use crate::runtime::{File, parent_and_name};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// Where a host that has a data disk mounts it.
pub const DATA_MOUNT: &str = "/var/lib/etcd";
/// The cluster's `wal_dir`, if it has one. It is on the root file system.
pub const WAL_MOUNT: &str = "/var/lib/wal";
/// Both are below a member's data directory.
const WAL_FILE: &str = "/member/wal/0.wal";
const DATABASE_FILE: &str = "/member/snap/db";

#[derive(Clone)]
pub enum Node {
    Directory,
    File(Arc<StoredFile>),
    /// It stands for all of a member's data. It is the WAL, or the database of a member whose WAL lies elsewhere.
    Data(StoreId),
    /// The data is of no use without it.
    SeparateWal(StoreId),
}

pub struct StoredFile {
    pub file: File,
    certificates: OnceLock<Option<Chain>>,
}

#[derive(Clone, Default)]
pub struct Disk {
    nodes: BTreeMap<String, Node>,
    pub data_disk: DataDisk,
    /// A file that is written is cut off.
    pub is_full: bool,
    /// Nothing new can be read below `DATA_MOUNT`.
    pub has_read_errors: bool,
}

#[derive(Clone, Default)]
pub enum DataDisk {
    #[default]
    None,
    Mounted,
    /// With what it holds.
    Unmounted(BTreeMap<String, Node>),
}

impl Disk {
    pub fn get(&self, path: &str) -> Option<&Node> {
        if path == "/" { Some(&Node::Directory) } else { self.nodes.get(path.trim_end_matches('/')) }
    }

    /// Everything below `directory`, by its whole path.
    pub fn below<'a>(&'a self, directory: &str) -> impl Iterator<Item = (&'a String, &'a Node)> + use<'a> {
        // The digit 0 is the character that follows the slash.
        self.nodes.range(format!("{directory}/")..format!("{directory}0"))
    }

    pub fn insert(&mut self, path: &str, node: Node) {
        let parent = parent_and_name(path).0;
        if parent != "/" && !self.nodes.contains_key(parent) {
            self.insert(parent, Node::Directory);
        }
        self.nodes.insert(path.trim_end_matches('/').into(), node);
    }

    pub fn write(&mut self, path: &str, file: File) {
        self.insert(path, Node::File(Arc::new(StoredFile { file, certificates: OnceLock::new() })));
    }

    /// Removes `path` with all that lies below it, and gives what was removed.
    pub fn remove(&mut self, path: &str) -> BTreeMap<String, Node> {
        let paths: Vec<_> = self.below(path).map(|(path, _)| path.clone()).chain([path.to_owned()]).collect();
        paths.iter().filter_map(|path| self.nodes.remove_entry(path)).collect()
    }

    /// None if the file is missing or cut off.
    pub fn certificates(&self, path: &str) -> Option<&Chain> {
        let Node::File(stored) = self.get(path)? else { return None };
        stored.certificates.get_or_init(|| Chain::parse(&stored.file.text()).ok()).as_ref()
    }

    pub fn has_whole_key(&self, path: &str) -> bool {
        matches!(self.get(path), Some(Node::File(stored)) if stored.file.content.ends_with(b"KEY-----\n"))
    }

    /// What etcd finds with these two directories.
    pub fn store_in(&self, data_dir: &str, wal_dir: Option<&str>) -> Option<StoreId> {
        let Some(wal_dir) = wal_dir else {
            return if let Node::Data(store) = self.get(&format!("{data_dir}{WAL_FILE}"))? {
                Some(*store)
            } else {
                None
            };
        };
        match (self.get(&format!("{data_dir}{DATABASE_FILE}"))?, self.get(&format!("{wal_dir}/0.wal"))?) {
            (Node::Data(store), Node::SeparateWal(of_wal)) if store == of_wal => Some(*store),
            _ => None,
        }
    }

    pub fn put_store(&mut self, data_dir: &str, wal_dir: Option<&str>, store: StoreId) {
        let database = format!("{data_dir}{DATABASE_FILE}");
        if let Some(wal_dir) = wal_dir {
            self.insert(&database, Node::Data(store));
            self.insert(&format!("{wal_dir}/0.wal"), Node::SeparateWal(store));
        } else {
            self.write(&database, File::private("db"));
            self.insert(&format!("{data_dir}{WAL_FILE}"), Node::Data(store));
        }
    }

    /// The whole data at or below `directory`, each with its data directory.
    pub fn stores_below<'a>(&'a self, directory: &str) -> impl Iterator<Item = (&'a str, StoreId)> + use<'a> {
        let has_wal = |store: StoreId| {
            self.below("/var").any(|(_, node)| matches!(node, Node::SeparateWal(own) if *own == store))
        };
        self.below(directory).filter_map(move |(path, node)| match node {
            Node::Data(store) => Some((
                path.strip_suffix(WAL_FILE).or_else(|| path.strip_suffix(DATABASE_FILE).filter(|_| has_wal(*store)))?,
                *store,
            )),
            _ => None,
        })
    }

    pub fn has_database_without_wal(&self, data_dir: &str) -> bool {
        matches!(self.get(&format!("{data_dir}{DATABASE_FILE}")), Some(Node::Data(store)) if self.stores_below(data_dir).all(|(_, whole)| whole != *store))
    }

    pub fn works(&self) -> bool {
        !self.is_full && !self.has_read_errors && !matches!(self.data_disk, DataDisk::Unmounted(_))
    }

    pub fn unmount(&mut self) {
        if matches!(self.data_disk, DataDisk::Mounted) {
            self.data_disk = DataDisk::Unmounted(self.remove(DATA_MOUNT));
            self.insert(DATA_MOUNT, Node::Directory);
        }
    }

    pub fn mount(&mut self) {
        if let DataDisk::Unmounted(nodes) = self.data_disk.clone() {
            self.remove(DATA_MOUNT);
            self.nodes.extend(nodes);
            self.data_disk = DataDisk::Mounted;
        }
    }
}
