//! A note in Terraform's working directory that a resource was created, but may not be in the state yet.
//! If Terraform is killed before it saves the state, the next apply finds a cluster that no state has. The note tells
//! that case from a cluster that belongs to another workspace, which must be refused.

use super::{json, stamp};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::PathBuf;

/// Notes by resource ID.
pub trait PendingCreates: Send + Sync {
    /// `revision` is etcd's, and counts the writes so far.
    fn write(&self, id: &str, revision: i64);

    /// The revision in the note, if an earlier process in this workspace wrote it.
    fn left_by_earlier_run(&self, id: &str) -> Option<i64>;

    /// Whether any process in any workspace of this directory wrote a note.
    fn exists(&self, id: &str) -> bool;

    /// Deletes the note. Call this once the resource has been seen in a state.
    fn forget(&self, id: &str);
}

/// Keeps the notes in `.terraform/`.
pub struct WorkingDirectory {
    /// The ID of this provider process.
    process: String,
    /// The files that were there when this process began. A later note is of a create that ran at the same time.
    files_at_start: BTreeSet<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct PendingCreate {
    directory: PathBuf,
    workspace: String,
    process: String,
    revision: i64,
}

pub fn data_dir() -> PathBuf {
    std::env::var_os("TF_DATA_DIR").map_or(".terraform".into(), PathBuf::from)
}

fn path(id: &str) -> PathBuf {
    data_dir().join(format!("flexkube-created-{}", stamp(id)))
}

impl WorkingDirectory {
    pub fn new(process: &str) -> Self {
        let files = std::fs::read_dir(data_dir()).into_iter().flatten().flatten();
        Self { process: process.into(), files_at_start: files.map(|file| file.path()).collect() }
    }

    fn note(&self, revision: i64) -> PendingCreate {
        let selected = || std::fs::read_to_string(data_dir().join("environment")).ok();
        let workspace = std::env::var("TF_WORKSPACE").ok().or_else(selected).unwrap_or("default".into());
        let directory = std::env::current_dir().unwrap_or_default();
        PendingCreate { directory, workspace, process: self.process.clone(), revision }
    }
}

impl PendingCreates for WorkingDirectory {
    /// Failures are ignored. Without the note, the worst case is that the next apply asks for an import.
    fn write(&self, id: &str, revision: i64) {
        std::fs::create_dir_all(data_dir()).and_then(|()| std::fs::write(path(id), json(&self.note(revision)))).ok();
    }

    fn left_by_earlier_run(&self, id: &str) -> Option<i64> {
        let (stored, own): (PendingCreate, _) =
            (serde_json::from_slice(&std::fs::read(path(id)).ok()?).ok()?, self.note(0));
        let is_from_here = (stored.directory, stored.workspace) == (own.directory, own.workspace);
        (is_from_here && self.files_at_start.contains(&path(id))).then_some(stored.revision)
    }

    fn exists(&self, id: &str) -> bool {
        path(id).exists()
    }

    fn forget(&self, id: &str) {
        std::fs::remove_file(path(id)).ok();
    }
}
