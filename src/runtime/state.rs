//! What a runtime reports about its containers.

use super::systemd::Archive;
use super::{Container, RuntimeKind};
use crate::support::Secret;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistryAuth {
    pub address: String,
    pub username: String,
    pub password: Secret,
}

/// An image, and what it takes to get it onto a host.
#[derive(Default)]
pub struct ImageSource {
    pub runtime: RuntimeKind,
    pub name: String,
    pub logins: Vec<RegistryAuth>,
    /// For systemd. None if the program must be on the host already.
    pub archive: Option<Archive>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunState {
    Running,
    Paused,
    /// It has exited, and the runtime is about to start it again.
    Restarting,
    Stopped,
}

#[derive(Clone)]
pub struct ListedContainer {
    pub id: String,
    pub runtime: RuntimeKind,
    pub name: String,
    pub running: bool,
    pub command: String,
    pub labels: HashMap<String, String>,
}

#[derive(Clone)]
pub struct InspectedContainer {
    pub id: String,
    pub config: Container,
    pub image_id: String,
    pub status: RunState,
    /// The state as the runtime names it.
    pub status_text: String,
    /// Differs from one run to the next. Under systemd it is the invocation ID.
    pub started_at: String,
    pub restart_count: i64,
    pub exit_code: i64,
    /// It has a restart policy that brings it back after a crash or a reboot.
    pub restarts_itself: bool,
    /// It can be kept under another name once it is stopped, and no reboot starts it then.
    pub can_be_renamed: bool,
    /// It was started with `--rm`.
    pub removes_itself: bool,
}

/// The result of a program that ran to its end.
pub struct Finished {
    pub succeeded: bool,
    pub output: String,
}

impl InspectedContainer {
    pub fn is_running(&self) -> bool {
        self.status == RunState::Running
    }
}
