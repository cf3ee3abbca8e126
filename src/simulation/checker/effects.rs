//! What must hold after each side effect of the provider.

use super::runs::{Operation, Overtaken};
use super::{Checker, RunId, leader_of, members_on};
use crate::runtime::within;
use crate::simulation::fakes::Effect;
use crate::simulation::world::disk::{DataDisk, Node};
use crate::simulation::world::{ClusterState, EtcdProcess, HostNumber, StoreId, World, host_at};
use std::collections::BTreeSet;
use std::time::Duration;

/// For how long a step may be based on what was true before a fault: an inventory, and the step itself.
const UNSEEN_FOR: Duration = Duration::from_secs(30);

/// The clients' cluster at one moment.
pub struct Summary {
    cluster: Option<u64>,
    /// None unless it serves.
    leader: Option<(u64, ClusterState)>,
    /// By member ID.
    serving: BTreeSet<u64>,
    /// Those of `serving` that the provider can ask, and that every other could connect to again.
    sound: BTreeSet<u64>,
    running: BTreeSet<u64>,
    /// It would have a quorum even if every connection had to be made anew.
    has_lasting_quorum: bool,
}

impl Summary {
    pub fn all_voters_serve(&self) -> bool {
        self.leader.as_ref().is_some_and(|(_, state)| state.voters().count() == self.serving.len())
    }

    pub fn can_grant_lease(&self) -> bool {
        self.leader.as_ref().is_some_and(|(_, state)| !state.has_alarm()) && !self.sound.is_empty()
    }

    pub fn is_healthy(&self) -> bool {
        self.leader.as_ref().is_some_and(|(_, state)| state.members.len() == self.sound.len() && !state.has_alarm())
    }
}

impl Checker {
    pub fn before_effect(&self, world: &World) -> Summary {
        let cluster = self.clients.cluster;
        let members = || {
            world
                .processes
                .iter()
                .filter(|process| Some(world.store_of(process).cluster) == cluster && !process.is_private)
        };
        let id = |process: &EtcdProcess| world.store_of(process).member;
        let serving = || members().filter(|process| world.serves(process));
        let is_sound = |process: &&EtcdProcess| {
            world.has_ssh(process.host)
                && world.server_certificate(process).is_some_and(|own| world.accepts(process, own))
                && serving().all(|other| world.could_reconnect(process, other))
        };
        let could_lead = |process: &EtcdProcess| {
            // The provider cannot see the certificates on a host that it cannot inspect.
            let is_hidden =
                |other: &EtcdProcess| !world.has_ssh(other.host) || world.hosts[&other.host].disk.has_read_errors;
            let may_have_certificate = is_hidden(process) || world.peer_certificate(process).is_some();
            world.has_majority(process, |other| {
                world.serves(other)
                    && (world.could_reconnect(process, other) || is_hidden(other) && may_have_certificate)
            })
        };
        Summary {
            cluster,
            leader: leader_of(world, cluster).map(|leader| (id(leader), world.store_of(leader).state.clone())),
            serving: serving().map(id).collect(),
            sound: serving().filter(is_sound).map(id).collect(),
            running: members().map(id).collect(),
            has_lasting_quorum: serving().any(could_lead),
        }
    }

    pub fn after_effect(&mut self, run: RunId, effect: Effect, before: &Summary, world: &mut World) {
        self.take_incidents(Some(run), world);
        self.follow_restores(world);
        self.note_staleness(run, world);
        self.check_ca_key_is_kept(run, world);
        if effect == Effect::Members {
            self.check_right_to_act(run, world);
        }
        if self.may_have_missed_a_fault(run, world) {
            return;
        }
        if self.clients.cluster != before.cluster {
            let is_old_known_to_serve = self.runs[run].has_seen_serving == before.cluster;
            if is_old_known_to_serve && leader_of(world, before.cluster).is_some() {
                self.fail("two clusters serve");
            }
            return;
        }
        let may_stop_the_cluster = match self.runs[run].intent.operation {
            Operation::Destroy => true,
            Operation::OnMember if self.has_unfinished_destroy => true,
            _ => !self.clients.permitted_restores.is_empty(),
        };
        if !may_stop_the_cluster {
            let after = self.before_effect(world);
            self.check_quorum(run, before, &after, world);
            self.check_removal(run, before, &after, world);
        }
    }

    fn may_have_missed_a_fault(&self, run: RunId, world: &World) -> bool {
        let run = &self.runs[run];
        let since = run.began.max(world.now.saturating_sub(UNSEEN_FOR));
        self.has_had_fault_since(since) || self.last_stale_effect > Some(since) || run.overtaken != Overtaken::No
    }

    fn check_quorum(&mut self, run: RunId, before: &Summary, after: &Summary, world: &World) {
        let drained: Vec<_> = self.may_be_drained.iter().flat_map(|host| members_on(world, *host)).collect();
        let stopped = &mut self.runs[run].stopped;
        stopped.extend(before.serving.difference(&after.running));
        stopped.retain(|member| !after.running.contains(member) && !drained.contains(member));
        let state = super::newest_state(world, before.cluster);
        stopped.retain(|member| state.is_some_and(|state| state.is_voter(*member)));
        let has_expired_ca =
            world.processes.iter().any(|process| process.cas.iter().all(|ca| ca.expired(world.clock_of(process.host))));
        // Expired certificates cannot be renewed under a CA that the configuration no longer has.
        let has_unknown_ca = |process: &EtcdProcess| {
            world.peer_certificate(process).is_some_and(|own| !process.cas.iter().any(|ca| own.first().signed_by(ca)))
        };
        let skips_renewal = self.runs.iter().any(|run| run.began_with_expired_certificates)
            && world.processes.iter().any(has_unknown_ca);
        self.runs[run].has_met_expired_ca |= has_expired_ca || skips_renewal;
        if self.runs[run].stopped.len() > 1 && before.leader.is_some() && !self.runs[run].has_met_expired_ca {
            self.fail("two voters were stopped at once");
        }
        let Some((leader, state)) = &before.leader else { return };
        let is_stop = after.running.len() < before.running.len();
        // A crashing container may have come up in the moment since the inventory.
        let has_seen = |member: &u64| self.runs[run].has_seen_running.values().any(|members| members.contains(member));
        if is_stop
            && !before.running.difference(&after.running).any(has_seen)
            && !self.runs[run].has_seen_running.is_empty()
        {
            return;
        }
        // One or two members cannot spare any.
        let is_unavoidable = is_stop && state.voters().count() <= 2 && state.voters().count() == before.serving.len();
        if before.has_lasting_quorum
            && !after.has_lasting_quorum
            && !is_unavoidable
            && !self.runs[run].has_met_expired_ca
        {
            self.fail("a side effect cost the quorum");
        }
        if !after.running.contains(leader) && before.sound.contains(leader) && before.sound.len() > 1 {
            self.fail("the leader was taken down without a handover");
        }
    }

    fn check_removal(&mut self, run: RunId, before: &Summary, after: &Summary, world: &World) {
        let (Some((_, old)), Some((_, new))) = (&before.leader, &after.leader) else { return };
        if matches!(self.runs[run].intent.operation, Operation::OnMember | Operation::Repair(_)) {
            self.runs[run].unfinished_joins.extend(new.voters().map(|peer| peer.id).filter(|id| !old.is_voter(*id)));
        }
        let Some(removed) = old.voters().find(|peer| new.member(peer.id).is_none()) else { return };
        let host = removed.peer_url.split(['/', ':']).find_map(host_at).expect("a peer URL has a host");
        let has_copy = |state: &ClusterState| state.voters().any(|peer| has_data_on_disk(world, peer.id));
        if has_copy(old) && !has_copy(new) {
            self.fail("the member with the last copy of the data was removed");
        }
        if self.runs.iter().any(|run| run.unfinished_joins.contains(&removed.id)) {
            return;
        }
        let Some(data_dir) = self.runs[run].intent.unchanged_members.get(&removed.peer_url) else { return };
        let is_own = |(path, node): (&String, &Node)| {
            within(path, data_dir).is_some()
                && matches!(node, Node::Data(store) if world.stores[*store].member == removed.id)
        };
        let disk = &world.hosts[&host].disk;
        if matches!(&disk.data_disk, DataDisk::Unmounted(hidden) if hidden.iter().any(is_own))
            && !self.unmounted_during_create.contains(&host)
        {
            self.fail("a wanted member was given up because its disk is not mounted");
        } else if disk.below(data_dir).any(is_own)
            && has_data_on_disk(world, removed.id)
            && (before.sound.contains(&removed.id) || !world.has_ssh(host))
            && !world.stores.iter().any(|store| store.member == removed.id && store.changed_on.is_some())
        {
            self.fail("a wanted member with intact data was removed");
        }
    }

    pub(super) fn check_deletion(
        &mut self,
        run: RunId,
        (host, path, store): (HostNumber, &str, StoreId),
        world: &World,
    ) {
        let (run, data) = (&self.runs[run], &world.stores[store]);
        let has_served_clients = self.clients.acknowledged.contains_key(&data.cluster) && data.state.last_write > 0;
        let is_wanted = run
            .intent
            .data_dirs
            .iter()
            .any(|(wanted, directory)| *wanted == host && path.starts_with(&format!("{directory}/")));
        let violation = match () {
            _ if !has_served_clients || path.contains("/flexkube/staging/") => return,
            _ if !run.intent.purge_data => "data was deleted without purge_data",
            _ if self.set_aside.contains(&store) => "data that had been set aside was purged",
            _ if run.plainly_damaged.contains(&store) && !self.has_had_fault_since(run.began) => {
                "damaged data was purged"
            }
            _ if data.changed_on.is_some() && run.intent.operation != Operation::Destroy => "changed data was purged",
            _ if is_wanted && self.has_voted.contains(&data.member) => "the data of a wanted member was purged",
            _ => return,
        };
        self.fail(violation);
    }
}

pub fn has_data_on_disk(world: &World, member: u64) -> bool {
    let mut stores = world.hosts.values().flat_map(|host| host.disk.stores_below("/var"));
    stores.any(|(_, store)| world.stores[store].member == member && !world.stores[store].is_damaged)
}
