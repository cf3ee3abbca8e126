//! The fencing token: a file on each host by which one run tells all earlier ones to stop.

use super::nonce;
use crate::runtime::{File, Item};
use crate::support::json;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Names the run that may change the cluster. It is not part of the record, so that an earlier run's slow write of the
/// record cannot overwrite it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fence {
    pub generation: u64,
    /// Random, and also the file's modification time.
    pub actor: u32,
    pub incarnation: String,
    /// etcd's applied index once the actor had the lease, which orders two actors that chose one generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_index: Option<u64>,
}

impl Fence {
    pub const FILE: &str = "fence.json";

    pub fn new(incarnation: &str, generation: u64, lease_index: Option<u64>) -> Self {
        Self { generation, actor: nonce(), incarnation: incarnation.into(), lease_index }
    }

    /// Whether the actor that wrote `own` must stop on seeing this fence. Where two cannot be ordered, both stop.
    pub fn supersedes(&self, own: &Self) -> bool {
        let had_the_lease_earlier = self.lease_index.zip(own.lease_index).is_some_and(|(other, own)| other < own);
        self.generation > own.generation || self.generation == own.generation && self != own && !had_the_lease_earlier
    }

    pub fn read(config_dir: &BTreeMap<String, File>) -> Option<Self> {
        serde_json::from_slice(&config_dir.get(Self::FILE)?.content).ok()
    }

    pub fn item(&self) -> (String, Item) {
        (Self::FILE.into(), Item::File(File { modified: self.actor.into(), ..File::private(json(self)) }))
    }
}
