//! What the resources of one provider process share.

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
}

impl Default for ProviderProcess {
    fn default() -> Self {
        Self { id: random_id(), queues: Mutex::default(), chosen_ports: Mutex::default() }
    }
}

impl ProviderProcess {
    /// Waits until no other resource of this process holds `name`, which is quicker than polling etcd for a lease.
    pub async fn queue_for(&self, name: &str) -> OwnedMutexGuard<()> {
        let queue = lock(&self.queues).entry(name.into()).or_default().clone();
        queue.lock_owned().await
    }
}
