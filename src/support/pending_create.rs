//! A note in Terraform's working directory that a resource was created, but may not be in the state yet.
//! The hosts alone cannot tell a run that was killed at that moment from a second workspace, which must be refused.

use super::{json, random_id, stamp};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::LazyLock;

static PROCESS: LazyLock<String> = LazyLock::new(random_id);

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

fn here(revision: i64) -> PendingCreate {
    let selected = || std::fs::read_to_string(data_dir().join("environment")).ok();
    let workspace = std::env::var("TF_WORKSPACE").ok().or_else(selected).unwrap_or("default".into());
    PendingCreate {
        directory: std::env::current_dir().unwrap_or_default(),
        workspace,
        process: PROCESS.clone(),
        revision,
    }
}

/// Without a receipt the next apply asks for an import, so a directory that cannot be written loses nothing.
pub fn write(id: &str, revision: i64) {
    std::fs::create_dir_all(data_dir()).and_then(|()| std::fs::write(path(id), json(&here(revision)))).ok();
}

pub fn exists(id: &str) -> bool {
    path(id).exists()
}

/// Whether an earlier run in this workspace created it, and nobody has written to it since. `revision` counts writes.
pub fn vouches_for(id: &str, revision: i64) -> bool {
    let (stored, now) = (
        std::fs::read(path(id)).ok().and_then(|bytes| serde_json::from_slice::<PendingCreate>(&bytes).ok()),
        here(revision),
    );
    stored.is_some_and(|old| {
        (old.directory, old.workspace) == (now.directory, now.workspace)
            && old.process != now.process
            && old.revision >= revision
    })
}

/// The resource has been seen in a state.
pub fn forget(id: &str) {
    std::fs::remove_file(path(id)).ok();
}
