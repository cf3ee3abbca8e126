//! The programs that can supervise a member.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuntimeKind {
    #[default]
    Docker,
    Podman,
    Systemd,
}

impl RuntimeKind {
    pub const ALL: [Self; 3] = [Self::Docker, Self::Podman, Self::Systemd];

    /// As the attribute `runtime` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Systemd => "systemd",
        }
    }

    /// What it calls the thing that runs a member.
    pub fn noun(self) -> &'static str {
        if self.is_systemd() { "unit" } else { "container" }
    }

    pub fn is_docker(&self) -> bool {
        *self == Self::Docker
    }

    pub fn is_systemd(self) -> bool {
        self == Self::Systemd
    }
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Docker => "Docker",
            Self::Podman => "Podman",
            Self::Systemd => "systemd",
        })
    }
}

/// The runtimes of one host that may hold a container of one member. There are several while its `runtime` changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtimes(BTreeSet<RuntimeKind>);

impl Default for Runtimes {
    fn default() -> Self {
        Self::only(RuntimeKind::Docker)
    }
}

impl Runtimes {
    pub fn only(kind: RuntimeKind) -> Self {
        Self([kind].into())
    }

    /// None if there are no `kinds`.
    pub fn of(kinds: impl IntoIterator<Item = RuntimeKind>) -> Option<Self> {
        Some(Self(kinds.into_iter().collect())).filter(|runtimes| !runtimes.0.is_empty())
    }

    pub fn add(&mut self, kind: RuntimeKind) {
        self.0.insert(kind);
    }

    pub fn contains(&self, kind: RuntimeKind) -> bool {
        self.0.contains(&kind)
    }

    pub fn is_docker_only(&self) -> bool {
        self.0.iter().all(RuntimeKind::is_docker)
    }

    pub fn are_several(&self) -> bool {
        self.0.len() > 1
    }

    /// The one through which to reach the host's files. Docker comes first in the order, and is the only one that
    /// needs an image for that.
    pub fn for_files(&self) -> RuntimeKind {
        self.0.last().copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = RuntimeKind> {
        self.0.iter().copied()
    }
}
