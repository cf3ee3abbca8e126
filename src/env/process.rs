//! What the resources of one provider process share.

use crate::pki::Identity;
use crate::support::{lock, random_id};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tokio::sync::OwnedMutexGuard;

pub struct ProviderProcess {
    /// Random. It tells this process's helper containers and notes from those that a killed one left.
    pub id: String,
    queues: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>,
    /// The ports, by host ID, that clusters of this apply have chosen and may not listen on yet.
    pub chosen_ports: Mutex<BTreeSet<(String, u16)>>,
    /// The CAs and client certificates that have been read from key files, by the cluster's incarnation. With them, a
    /// resource logs in to etcd without reading those files again.
    pub identities_from_hosts: Mutex<BTreeMap<String, Vec<Identity>>>,
}

impl Default for ProviderProcess {
    fn default() -> Self {
        Self {
            id: random_id(),
            queues: Mutex::default(),
            chosen_ports: Mutex::default(),
            identities_from_hosts: Mutex::default(),
        }
    }
}

impl ProviderProcess {
    /// Waits until no other resource of this process holds `name`, which is quicker than polling etcd for a lease.
    pub async fn queue_for(&self, name: &str) -> OwnedMutexGuard<()> {
        let queue = lock(&self.queues).entry(name.into()).or_default().clone();
        queue.lock_owned().await
    }
}
