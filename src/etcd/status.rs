//! What a member says of itself and of its cluster.

use super::Version;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Why a running member rejected the provider's connection. The member may still be a healthy voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ConnectionFailure {
    #[error("etcd answers \"permission denied\"")]
    PermissionDenied,
    #[error("etcd rejects the provider's client certificate")]
    CertificateRejected,
    #[error("etcd cannot load its own certificate")]
    CannotLoadCertificate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub id: u64,
    /// Empty until it first starts.
    pub name: String,
    /// Several are joined by commas.
    pub peer_url: String,
    pub client_url: Option<String>,
    pub learner: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointStatus {
    pub id: u64,
    pub cluster_id: u64,
    /// Zero if it knows none.
    pub leader: u64,
    /// It answered a linearizable read, which takes a quorum.
    pub serving: bool,
    pub applied: u64,
    pub revision: i64,
    pub version: Version,
    pub db_size: i64,
    pub db_in_use: i64,
    pub alarms: BTreeSet<String>,
    /// The version of its files. Only etcd 3.6 and later report this and the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_version: Option<Version>,
    /// Set while a downgrade is enabled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub downgrade_target: Option<Version>,
}

/// While either is raised, the cluster takes no writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alarm {
    NoSpace,
    Corrupt,
}

impl Alarm {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSpace => "NOSPACE",
            Self::Corrupt => "CORRUPT",
        }
    }
}

/// A member's answer to HashKV.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KeyHash {
    /// Two hashes can be compared only if both of their revisions are equal.
    Hash { revision: i64, compact_revision: i64, hash: u32 },
    /// The member has not reached the revision.
    FutureRevision,
    /// The member has compacted the revision away.
    Compacted,
}

pub fn quorum(voters: usize) -> usize {
    voters / 2 + 1
}

impl Peer {
    pub fn label(&self) -> String {
        if self.name.is_empty() { self.peer_url.clone() } else { self.name.clone() }
    }
}
