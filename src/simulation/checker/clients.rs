//! Clients write all the time, so that a write which is lost or comes back is noticed.

use super::{Checker, leader_of};
use crate::simulation::world::disk::DATA_MOUNT;
use crate::simulation::world::{Incident, Store, World};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Clients {
    /// The cluster that the clients use, from when a state has it until it is destroyed.
    pub cluster: Option<u64>,
    /// The last write that each cluster has acknowledged.
    pub(super) acknowledged: BTreeMap<u64, u64>,
    writes: u64,
    /// By the cluster whose data a restore replaced, the cluster that it made.
    pub(super) replaced_by: BTreeMap<u64, u64>,
    /// The restores that a user has asked for, and that may therefore stop the cluster.
    pub(super) permitted_restores: Vec<Restore>,
    /// Each cluster with the restores that it has gone through.
    pub(super) restored: BTreeSet<(u64, u8)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restore {
    /// `snapshot` is an index into `World::snapshots`.
    Snapshot {
        id: u8,
        snapshot: usize,
    },
    FromMember {
        id: u8,
        name: u8,
    },
}

impl Restore {
    pub fn id(self) -> u8 {
        let (Self::Snapshot { id, .. } | Self::FromMember { id, .. }) = self;
        id
    }
}

impl Checker {
    /// Checks the clusters that serve, and has the clients write to theirs.
    pub fn run_clients(&mut self, world: &mut World) {
        self.take_incidents(None, world);
        self.follow_restores(world);
        self.check_drained_members(world);
        let Some(leader) = leader_of(world, self.clients.cluster) else { return };
        let (leader, store) = (leader.id, world.store_of(leader));
        self.has_voted.extend(store.state.voters().map(|peer| peer.id));
        let may_be_covered = self.has_had_unmounted_disk && self.has_created_twice();
        let acknowledged = self.clients.acknowledged.entry(store.cluster).or_insert(store.state.last_write);
        // A create that is finished while a disk is missing gives way to what its first attempt left on that disk.
        let is_covered = |other: &Store| other.member == store.member && other.state.last_write == *acknowledged;
        if *acknowledged != store.state.last_write
            && !(may_be_covered && store.state.last_write == 0 && world.stores.iter().any(is_covered))
        {
            return self.fail("an acknowledged write was lost");
        }
        if !store.state.has_alarm() {
            self.clients.writes += 1;
            *acknowledged = self.clients.writes;
            world
                .commit(leader, |state| (state.last_write, state.revision) = (self.clients.writes, state.revision + 1));
        }
    }

    /// The clients move to a restored cluster as soon as it serves.
    pub(super) fn follow_restores(&mut self, world: &World) {
        let Some(old) = self.clients.cluster else { return };
        let mut serving = world.serving_leaders().map(|leader| world.store_of(leader));
        let Some(new) =
            serving.find(|store| store.cluster > old && !self.clients.acknowledged.contains_key(&store.cluster))
        else {
            return;
        };
        let Some(snapshot) = new.state.restored_from else {
            // With its state lost, the old cluster may be found only by the data in the new one's directories.
            let create = self.runs.iter().rfind(|run| run.intent.operation == super::Operation::Create);
            let directories = create.into_iter().flat_map(|run| &run.intent.data_dirs);
            let mut stores =
                directories.flat_map(|(host, path)| world.hosts[host].disk.stores_below(path)).map(|(_, store)| store);
            let is_lost = self.has_had_create_without_state() && stores.all(|store| world.stores[store].cluster != old);
            // A destroy that was killed at its very end has done its work.
            let is_destroyed = self.has_unfinished_destroy && leader_of(world, Some(old)).is_none();
            if !is_lost && !is_destroyed {
                self.fail("a second cluster was bootstrapped");
            }
            return self.clients.cluster = None;
        };
        let is_it = |restore: &&Restore| match restore {
            Restore::Snapshot { snapshot: wanted, .. } => *wanted == snapshot,
            Restore::FromMember { .. } => true,
        };
        let Some(id) = self.clients.permitted_restores.iter().rfind(is_it).map(|restore| restore.id()) else {
            return self.fail("the data was replaced by a restore that nobody asked for");
        };
        let clients = &mut self.clients;
        let earlier: Vec<_> =
            clients.restored.iter().filter(|(cluster, _)| *cluster == old).map(|(_, id)| *id).collect();
        clients.restored.extend(earlier.into_iter().chain([id]).map(|id| (new.cluster, id)));
        clients.acknowledged.insert(new.cluster, new.state.last_write);
        clients.replaced_by.insert(old, new.cluster);
        clients.cluster = Some(new.cluster);
    }

    /// `run` is the one whose side effect has caused them, if any.
    pub(super) fn take_incidents(&mut self, run: Option<super::RunId>, world: &mut World) {
        for incident in std::mem::take(&mut world.incidents) {
            match (incident, run) {
                (Incident::DataCreated { host, data_dir, store }, _) if world.stores[store].state.index == 0 => {
                    let top = data_dir.split("/flexkube/").next().unwrap_or(DATA_MOUNT);
                    let found = world.hosts[&host].disk.stores_below(top).map(|(_, found)| found);
                    self.set_aside.extend(found.filter(|found| world.stores[*found].state.last_write > 0));
                }
                (Incident::DataDeleted { host, path, store }, Some(run)) => {
                    self.check_deletion(run, (host, &path, store), world)
                }
                (Incident::VoterStartedWithoutData, _) => self.fail("a voter was started without its data"),
                (Incident::VersionDoesNotFitData, Some(_)) if !self.has_had_stale_effect() => {
                    self.fail("etcd was started on data of a version that it cannot use")
                }
                (Incident::ChangedDataCopied, _) => self.fail("changed data was copied"),
                (Incident::ChangedDataLeads, _) => self.fail("a member with changed data was made the leader"),
                (Incident::QuorumWaitsForDefragmentation, _) => {
                    self.fail("a member that the quorum needs was defragmented")
                }
                (Incident::CertificateCutOff, _) => self.fail("a certificate or key file was cut off"),
                _ => {}
            }
        }
    }
}
