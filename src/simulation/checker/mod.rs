//! Judges the provider by what happens in the world. It shares no code with the planner.

mod clients;
mod effects;
pub mod keys;
mod runs;

pub use clients::Restore;
pub use effects::has_data_on_disk;
pub use runs::{Intent, Operation};

use super::faults::{Fault, FaultKind};
use super::world::{ClusterState, EtcdProcess, HostNumber, StoreId, World};
use crate::cluster::config::Spec;
use clients::Clients;
use runs::Run;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// An index into `Checker::runs`.
pub type RunId = usize;

#[derive(Default)]
pub struct Checker {
    /// The first one.
    pub violation: Option<String>,
    pub clients: Clients,
    pub has_unfinished_destroy: bool,
    pub has_had_unmounted_disk: bool,
    pub has_unfinished_restore: bool,
    /// The serial numbers of the certificates whose destroy has succeeded.
    pub revoked: BTreeSet<String>,
    /// By host whose drain has succeeded, the members that had data there.
    pub drained: BTreeMap<HostNumber, BTreeSet<u64>>,
    /// Those, and the hosts whose drain or resume has failed or was killed.
    pub may_be_drained: BTreeSet<HostNumber>,
    pub has_had_drain: bool,
    /// The cluster in the state that was saved last.
    saved_spec: Option<Spec>,
    runs: Vec<Run>,
    last_fault: Option<Duration>,
    /// The hosts that came up without their disk during a create, which notes the mount points only at its end.
    unmounted_during_create: BTreeSet<HostNumber>,
    /// When a run last acted while another was at work unnoticed, because it had been frozen or there was no lease.
    last_stale_effect: Option<Duration>,
    /// Data that a new member found in its directory, which no purge may touch.
    set_aside: BTreeSet<StoreId>,
    /// The members that are or have been voters.
    has_voted: BTreeSet<u64>,
    /// When the last apply ended that changed members and of which every host has the record.
    last_recorded_apply: Option<Duration>,
}

impl Checker {
    pub fn fail(&mut self, violation: impl Into<String>) {
        self.violation.get_or_insert_with(|| violation.into());
    }

    pub fn note_fault(&mut self, Fault(kind, host): Fault, world: &World) {
        self.last_fault = Some(world.now);
        self.has_had_unmounted_disk |= kind == FaultKind::RebootedWithoutDataDisk;
        if kind == FaultKind::RebootedWithoutDataDisk && self.runs.iter().any(Run::is_creating) {
            self.unmounted_during_create.insert(host);
        }
        if matches!(kind, FaultKind::Reinstalled | FaultKind::ConfigDirectoryDeleted) {
            self.last_recorded_apply = None;
        }
    }

    pub fn note_drained(&mut self, host: HostNumber, world: &World) {
        self.drained.insert(host, members_on(world, host));
        self.check_drained_members(world);
        let has_true_data = |process: &EtcdProcess| world.store_of(process).changed_on.is_none();
        if leader_of(world, self.clients.cluster).is_some_and(|leader| !world.has_majority(leader, has_true_data)) {
            self.fail("a drain left changed data in the quorum");
        }
    }

    fn check_drained_members(&mut self, world: &World) {
        let is_drained = |process: &EtcdProcess| {
            self.drained.get(&process.host).is_some_and(|members| members.contains(&world.store_of(process).member))
        };
        if world.processes.iter().any(is_drained) {
            self.fail("a drained member runs");
        }
    }

    pub fn has_had_stale_effect(&self) -> bool {
        self.last_stale_effect.is_some()
    }

    pub fn has_had_fault_since(&self, time: Duration) -> bool {
        self.last_fault.is_some_and(|fault| fault > time)
    }
}

/// The IDs of the members that have data on the host.
fn members_on(world: &World, host: HostNumber) -> BTreeSet<u64> {
    world.hosts[&host].disk.stores_below("/var").map(|(_, store)| world.stores[store].member).collect()
}

pub fn leader_of(world: &World, cluster: Option<u64>) -> Option<&EtcdProcess> {
    world.serving_leaders().find(|leader| Some(world.store_of(leader).cluster) == cluster)
}

/// The state of the member that is furthest ahead, whether or not it still runs or has its data.
pub fn newest_state(world: &World, cluster: Option<u64>) -> Option<&ClusterState> {
    let stores = world.stores.iter().filter(|store| Some(store.cluster) == cluster && !store.is_private_copy);
    stores.map(|store| &store.state).max_by_key(|state| state.index)
}
