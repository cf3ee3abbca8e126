//! What must hold between runs, and at the end of each. A run is one operation of one resource.

use super::keys::is_ca_key_lost;
use super::{Checker, Restore, RunId, leader_of, newest_state};
use crate::cluster::config::Spec;
use crate::simulation::process::Process;
use crate::simulation::world::{Condition, EtcdProcess, HostNumber, Store, StoreId, World};
use crate::support::{ErrorKind, UserError, lock};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Refresh,
    Create,
    Update,
    Destroy,
    /// Any operation of a member resource.
    OnMember,
    /// It belongs to no resource that has members.
    Maintenance,
    /// The supervisor's, with a state that was saved at this time.
    Repair(Duration),
}

/// What the user has asked of a run.
pub struct Intent {
    pub operation: Operation,
    pub purge_data: bool,
    /// Of the members that the resource wants.
    pub data_dirs: Vec<(HostNumber, String)>,
    /// The members that neither this resource nor another is to move or remove: by peer URL, their data directories.
    pub unchanged_members: BTreeMap<String, String>,
    pub restore: Option<Restore>,
    /// False if a later state has been saved.
    pub has_newest_state: bool,
    /// Set if that state has a cluster whose keys are on its hosts.
    pub spec_in_state: Option<Spec>,
}

pub struct Run {
    pub intent: Intent,
    pub began: Duration,
    pub overtaken: Overtaken,
    /// The voters that served when this run stopped them, and that do not run again yet.
    pub stopped: BTreeSet<u64>,
    /// Data of which a container's log said so when the run began.
    pub plainly_damaged: Vec<StoreId>,
    /// The cluster that served on a reachable host at the run's last inventory that found one.
    pub has_seen_serving: Option<u64>,
    /// No member could make a new connection whatever the run did, so it may restart them all at once.
    pub has_met_expired_ca: bool,
    pub began_with_expired_certificates: bool,
    pub began_without_ca_key: bool,
    /// For an update with an old state: the cluster in the newest state, unless its CA's key was lost before.
    pub newer_spec: Option<Spec>,
    /// Another run has had a side effect while this one was frozen, and this one has taken no inventory since.
    pub is_stale: bool,
    /// The members that it has promoted. Unless it succeeds, the cluster takes them for abandoned.
    pub unfinished_joins: Vec<u64>,
    /// By host, the members that ran there when the run last listed its containers.
    pub has_seen_running: BTreeMap<HostNumber, Vec<u64>>,
    /// It restores, or etcd could grant no lease when it began, so only the fence keeps it apart from other runs.
    began_without_lease: bool,
    /// When it last changed files or members.
    last_effect: Option<Duration>,
    process: Arc<Process>,
    has_changed_members: bool,
    began_healthy: bool,
    has_ended: bool,
}

impl Run {
    pub fn is_creating(&self) -> bool {
        self.intent.operation == Operation::Create && !self.has_ended && !self.process.has_ended()
    }
}

/// Whether another run has changed members while this one was frozen.
#[derive(Clone, Copy, PartialEq)]
pub enum Overtaken {
    No,
    /// The step in hand goes on, since hosts cannot reject the calls of an earlier run.
    Unaware,
    /// It has begun another inventory, which must stop it.
    Informed,
}

fn all_hosts_work(world: &World) -> bool {
    world.hosts.values().all(|host| host.condition == Condition::Up && host.disk.works())
}

impl Checker {
    pub fn begin_run(&mut self, intent: Intent, process: &Arc<Process>, world: &World) -> RunId {
        self.clients
            .permitted_restores
            .extend(intent.restore.filter(|restore| matches!(restore, Restore::Snapshot { .. })));
        self.has_unfinished_restore |= intent.operation == Operation::Update && intent.restore.is_some();
        self.has_unfinished_destroy |= intent.operation == Operation::Destroy;
        let hosts = world.hosts.values();
        let crashing =
            hosts.filter(|host| host.containers.iter().any(|container| container.log.contains("invalid database")));
        let stores = crashing.flat_map(|host| host.disk.stores_below("/var")).map(|(_, store)| store);
        let began_without_lease = intent.restore.is_some() || !self.before_effect(world).can_grant_lease();
        self.runs.push(Run {
            began_without_ca_key: intent.spec_in_state.as_ref().is_some_and(|spec| is_ca_key_lost(world, spec)),
            newer_spec: self.saved_spec.clone().filter(|spec| {
                !intent.has_newest_state && intent.operation == Operation::Update && !is_ca_key_lost(world, spec)
            }),
            intent,
            began: world.now,
            overtaken: Overtaken::No,
            stopped: BTreeSet::new(),
            plainly_damaged: stores.filter(|store| world.stores[*store].is_damaged).collect(),
            has_seen_serving: None,
            has_met_expired_ca: false,
            began_with_expired_certificates: world.processes.iter().any(|process| {
                world.peer_certificate(process).is_some_and(|own| own.first().expired(world.clock_of(process.host)))
            }),
            is_stale: false,
            unfinished_joins: vec![],
            has_seen_running: BTreeMap::new(),
            began_without_lease,
            last_effect: None,
            process: process.clone(),
            has_changed_members: false,
            began_healthy: all_hosts_work(world) && self.before_effect(world).is_healthy(),
            has_ended: false,
        });
        self.runs.len() - 1
    }

    pub fn note_inventory(&mut self, run: RunId, host: HostNumber, world: &World) {
        let (run, cluster) = (&mut self.runs[run], self.clients.cluster);
        run.is_stale = false;
        let running = world.processes.iter().filter(|process| process.host == host);
        run.has_seen_running.insert(host, running.map(|process| world.store_of(process).member).collect());
        if run.overtaken == Overtaken::Unaware {
            run.overtaken = if run.has_changed_members { Overtaken::Informed } else { Overtaken::No };
        }
        let Some(restore) = run.intent.restore else { return };
        let members = || {
            world
                .processes
                .iter()
                .filter(|process| Some(world.store_of(process).cluster) == cluster && !process.is_private)
        };
        let reachable = || {
            members().filter(|process| {
                world.has_ssh(process.host) && !world.hosts[&process.host].disk.has_read_errors && world.serves(process)
            })
        };
        if reachable().any(|process| world.server_certificate(process).is_some_and(|own| world.accepts(process, own))) {
            run.has_seen_serving = cluster;
        } else if !self.clients.permitted_restores.contains(&restore) {
            self.clients.permitted_restores.push(restore);
        }
    }

    /// For any side effect on files or members.
    pub(super) fn note_staleness(&mut self, id: RunId, world: &World) {
        self.runs[id].last_effect = Some(world.now);
        let run = &self.runs[id];
        // The fence stops the earlier of two runs only at its next inventory, so the steps in hand may overlap.
        let overlaps = |other: &Run| {
            let is_at_work = !other.has_ended && !other.process.has_ended() && other.last_effect.is_some();
            is_at_work
                && !Arc::ptr_eq(&other.process, &run.process)
                && !other.process.is_frozen()
                && (other.began_without_lease || run.began_without_lease)
        };
        if run.is_stale || self.runs.iter().any(overlaps) {
            self.last_stale_effect = Some(world.now);
        }
        let frozen = self.runs.iter_mut().filter(|other| other.process.is_frozen() && !other.has_ended);
        frozen.for_each(|other| other.is_stale = true);
    }

    /// For a side effect on members.
    pub(super) fn check_right_to_act(&mut self, id: RunId, world: &World) {
        for other in self.runs.iter_mut().filter(|other| other.process.is_frozen() && !other.has_ended) {
            other.overtaken = Overtaken::Unaware;
        }
        self.runs[id].has_changed_members = true;
        let run = &self.runs[id];
        if run.overtaken == Overtaken::Informed && run.began_healthy && !self.has_had_fault_since(run.began) {
            self.fail("a run went on after a newer one had taken over");
        } else if let (Operation::Repair(state_saved), Some(apply)) = (run.intent.operation, self.last_recorded_apply)
            && (state_saved..run.began).contains(&apply)
            && state_saved != apply
            && all_hosts_work(world)
        {
            self.fail("a supervisor changed members although its state is out of date");
        }
    }

    pub fn end_run(&mut self, id: RunId, error: Option<&anyhow::Error>, world: &mut World) {
        self.run_clients(world);
        self.runs[id].has_ended = true;
        if error.is_none() {
            self.runs[id].unfinished_joins.clear();
        }
        let run = &self.runs[id];
        let is_undisturbed =
            run.began_healthy && !self.has_had_fault_since(run.began) && run.overtaken == Overtaken::No;
        match (error, run.intent.operation) {
            (None, Operation::Create) => {
                self.check_create(id, world);
                self.run_clients(world);
            }
            (None, Operation::Update) => self.check_update(id, world),
            (None, Operation::Destroy) => self.clients.cluster = None,
            (Some(error), Operation::Update) if is_undisturbed => {
                let is_newest = self.runs[id + 1..].is_empty();
                // A run puts a member back only while it knows how far the restart has got.
                let has_lost_a_reply = lock(&run.process.progress).has_lost_a_reply;
                // A restore, and a restart of one of two members, leave no quorum that could hold the lease.
                let has_had_lease = run.intent.restore.is_none() && run.intent.data_dirs.len() > 2;
                if run.process.stop.is_cancelled()
                    && !has_lost_a_reply
                    && leader_of(world, self.clients.cluster).is_none()
                {
                    self.fail("Ctrl-C left the cluster down");
                } else if UserError::kind_of(error) == ErrorKind::Superseded && is_newest && has_had_lease {
                    self.fail("a run that had the lock was evicted by an earlier one");
                } else if UserError::kind_of(error) == ErrorKind::Quorum
                    && !self.has_had_create_without_state()
                    && !self.has_only_abandoned_voters(run, world)
                    && self.may_be_drained.is_empty()
                    && self.before_effect(world).is_healthy()
                {
                    self.fail("a cluster that serves was said to have no quorum");
                } else if is_newest
                    && run.intent.restore.is_none()
                    && !has_lost_a_reply
                    && self.may_be_drained.is_empty()
                    && self.last_stale_effect < Some(run.began)
                    && !self.before_effect(world).all_voters_serve()
                {
                    self.fail("an apply that failed left a voter down");
                }
            }
            _ => {}
        }
    }

    /// The destroy of a member resource that cannot be reached may leave the last voter, of which no run then knows.
    fn has_only_abandoned_voters(&self, run: &Run, world: &World) -> bool {
        newest_state(world, self.clients.cluster).is_some_and(|state| {
            state
                .voters()
                .all(|peer| peer.name.starts_with('r') && !run.intent.unchanged_members.contains_key(&peer.peer_url))
        })
    }

    /// Whether a cluster may have been created that the newest state lacks.
    pub fn has_had_create_without_state(&self) -> bool {
        self.runs.iter().any(|run| run.intent.operation == Operation::Create && !run.intent.has_newest_state)
    }

    pub fn has_created_twice(&self) -> bool {
        self.runs.iter().filter(|run| run.intent.operation == Operation::Create).count() > 1
    }

    pub fn has_lost_a_reply(&self) -> bool {
        self.runs.iter().any(|run| lock(&run.process.progress).has_lost_a_reply)
    }

    /// A helper container is lost sight of on a host that was unreachable, or after a create that never ended.
    pub fn can_find_all_helpers(&self) -> bool {
        let is_plain_update = |run: &Run| {
            matches!(run.intent.operation, Operation::Refresh | Operation::Update) && run.intent.has_newest_state
        };
        self.last_fault.is_none() && self.runs.iter().skip(1).all(is_plain_update)
    }

    /// The data that the wanted members on reachable hosts serve.
    fn data_in_use<'a>(&self, id: RunId, world: &'a World) -> impl Iterator<Item = &'a Store> + use<'a> {
        let found = self.data_found(id, world).into_iter();
        found
            .filter(|store| {
                world
                    .processes
                    .iter()
                    .any(|process| process.store == *store && world.has_ssh(process.host) && world.serves(process))
            })
            .map(|store| &world.stores[store])
    }

    fn data_found(&self, id: RunId, world: &World) -> Vec<StoreId> {
        let directories = self.runs[id].intent.data_dirs.iter();
        directories
            .flat_map(|(host, directory)| world.hosts[host].disk.stores_below(directory))
            .map(|(_, store)| store)
            .collect()
    }

    fn check_update(&mut self, id: RunId, world: &World) {
        self.has_unfinished_restore = false;
        let is_under_way = |restore: &Restore| {
            self.runs
                .iter()
                .any(|run| !run.has_ended && !run.process.has_ended() && run.intent.restore == Some(*restore))
        };
        self.clients.permitted_restores.retain(is_under_way);
        // A state from before a destroy can restore the cluster.
        self.clients.cluster = self.clients.cluster.or(self.data_in_use(id, world).next().map(|store| store.cluster));
        let run = &self.runs[id];
        if run.has_changed_members
            && all_hosts_work(world)
            && !self.has_had_fault_since(run.began)
            && run.intent.has_newest_state
        {
            self.last_recorded_apply = Some(world.now);
        }
        let is_replaced = |store: &Store| Some(store.cluster) != self.clients.cluster;
        if run.intent.has_newest_state
            && !self.has_had_fault_since(run.began)
            && self.data_in_use(id, world).any(is_replaced)
        {
            self.fail("an apply succeeded on a cluster that has been replaced");
        }
    }

    fn check_create(&mut self, id: RunId, world: &World) {
        self.has_unfinished_destroy = false;
        self.clients.permitted_restores.clear();
        let is_of_a_member =
            |process: &&EtcdProcess| self.runs[id].intent.data_dirs.iter().any(|(host, _)| *host == process.host);
        let started_last = world.processes.iter().rfind(is_of_a_member).map(|process| process.store);
        let made = started_last.or(self.data_found(id, world).pop()).map(|store| &world.stores[store]);
        let Some(new) = self.data_in_use(id, world).next().or(made) else { return };
        let finishes_a_restore = std::mem::take(&mut self.has_unfinished_restore) && new.state.restored_from.is_some();
        let (clients, intent) = (&self.clients, &self.runs[id].intent);
        let found: Vec<_> = self.data_found(id, world).into_iter().map(|store| &world.stores[store]).collect();
        let is_resumed = clients.acknowledged.contains_key(&new.cluster) || finishes_a_restore;
        let is_whole = |cluster: &u64| {
            let voters: Vec<_> =
                newest_state(world, Some(*cluster)).into_iter().flat_map(|state| state.voters()).collect();
            voters.len() == intent.data_dirs.len()
                && voters.iter().all(|peer| found.iter().any(|store| store.member == peer.id))
        };
        let mut earlier = clients.acknowledged.keys().filter(|cluster| !clients.replaced_by.contains_key(cluster));
        let has_run_before = |restore: Restore| {
            let mut on_disk = world
                .hosts
                .values()
                .flat_map(|host| host.disk.stores_below("/var"))
                .map(|(_, store)| &world.stores[store]);
            on_disk.any(|store| {
                let is_current =
                    newest_state(world, Some(store.cluster)).is_some_and(|state| state.is_voter(store.member));
                is_current
                    && !clients.replaced_by.contains_key(&store.cluster)
                    && clients.restored.contains(&(store.cluster, restore.id()))
            })
        };
        let violation = if found.iter().any(|store| clients.replaced_by.get(&new.cluster) == Some(&store.cluster)) {
            Some("a create brought back the data from before a restore")
        } else if !is_resumed && earlier.any(is_whole) && !(self.has_had_unmounted_disk && intent.restore.is_some()) {
            Some("a create passed over the data of its members")
        } else if !is_resumed
            && intent.data_dirs.iter().all(|(host, path)| world.hosts[host].disk.has_database_without_wal(path))
        {
            Some("a create started empty beside a database whose WAL may be on a disk that is not mounted")
        } else if !is_resumed && intent.restore.is_some_and(has_run_before) && self.last_fault.is_none() {
            Some("a restore ran a second time, and passed over later writes")
        } else {
            None
        };
        self.clients.restored.extend(intent.restore.map(|restore| (new.cluster, restore.id())));
        self.clients.acknowledged.entry(new.cluster).or_insert(new.state.last_write);
        self.clients.cluster = Some(new.cluster);
        violation.into_iter().for_each(|violation| self.fail(violation));
    }
}
