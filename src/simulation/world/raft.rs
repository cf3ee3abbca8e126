//! Elections, replication and membership. Messages take no time, and a member's log is reduced to the state that it
//! leads to.

use super::tls::Certificates;
use super::{HostNumber, Incident, StoreId, World};
use crate::etcd::{Peer, Version};
use crate::pki::Certificate;
use anyhow::{Context, Result, ensure};
use std::sync::Arc;
use std::time::Duration;

/// etcd adds a member only after its peers have been connected for a while.
const STEADY_CONNECTION: Duration = Duration::from_millis(500);

/// etcd checks every four seconds whether its files must be converted.
const DOWNGRADE_DELAY: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct ClusterState {
    /// Zero for a new member that has not caught up.
    pub index: u64,
    pub members: Arc<Vec<Peer>>,
    /// Each write has a number of its own, which stands for it and all writes before it. Zero is an empty database.
    pub last_write: u64,
    pub revision: i64,
    pub lease: Option<Lease>,
    pub auth_enabled: bool,
    pub has_space_alarm: bool,
    pub has_corruption_alarm: bool,
    pub minor_version: u32,
    pub downgrade: Option<Downgrade>,
    pub has_v2_data: bool,
    /// An index into `World::snapshots`.
    pub restored_from: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Lease {
    pub time_to_live: Duration,
    pub renewed: Duration,
}

#[derive(Clone, Copy)]
pub struct Downgrade {
    pub minor_version: u32,
    /// When the members will have converted their files.
    ready_at: Duration,
}

impl ClusterState {
    /// High enough that a member with no data is plainly behind.
    pub const FIRST_INDEX: u64 = 10_000;

    pub fn empty(version: Version) -> Self {
        Self {
            index: Self::FIRST_INDEX,
            members: Arc::default(),
            last_write: 0,
            revision: 1,
            lease: None,
            auth_enabled: false,
            has_space_alarm: false,
            has_corruption_alarm: false,
            minor_version: version.1,
            downgrade: None,
            has_v2_data: false,
            restored_from: None,
        }
    }

    pub fn has_alarm(&self) -> bool {
        self.has_space_alarm || self.has_corruption_alarm
    }

    pub fn member(&self, id: u64) -> Option<&Peer> {
        self.members.iter().find(|peer| peer.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.members.iter().filter(|peer| !peer.learner)
    }

    pub fn is_voter(&self, id: u64) -> bool {
        self.member(id).is_some_and(|peer| !peer.learner)
    }
}

/// One copy of a member's data. A process goes on using it after it has been deleted from the disk.
#[derive(Clone)]
pub struct Store {
    pub cluster: u64,
    pub member: u64,
    pub state: ClusterState,
    pub is_damaged: bool,
    /// A value was changed on this host's disk, and etcd does not notice.
    pub changed_on: Option<HostNumber>,
    /// It was made to run by itself, with `--force-new-cluster`.
    pub is_private_copy: bool,
    /// No other user can open it.
    pub has_files_of_root: bool,
}

pub struct EtcdProcess {
    pub id: u64,
    pub host: HostNumber,
    pub container: String,
    pub store: StoreId,
    pub name: String,
    pub client_url: String,
    pub client_port: u16,
    pub peer_port: u16,
    pub version: Version,
    pub cas: Vec<Certificate>,
    pub certificates: Certificates,
    /// The path of its revocation list.
    pub revocation_list: Option<String>,
    /// It listens on loopback only.
    pub is_private: bool,
    pub is_paused: bool,
    /// etcd answers no client until it has once been part of a quorum.
    pub is_ready: bool,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Candidate,
    CatchingUp { leader: u64, until: Duration },
    Follower { leader: u64 },
    Leader,
}

impl World {
    pub fn process(&self, id: u64) -> Option<&EtcdProcess> {
        self.processes.iter().find(|process| process.id == id)
    }

    pub fn store_of(&self, process: &EtcdProcess) -> &Store {
        &self.stores[process.store]
    }

    pub fn leader_of(&self, process: &EtcdProcess) -> Option<&EtcdProcess> {
        match process.role {
            Role::Candidate => None,
            Role::CatchingUp { leader, .. } | Role::Follower { leader } => self.process(leader),
            Role::Leader => self.process(process.id),
        }
    }

    /// Whether most of the voters that `process` knows of run and meet the condition.
    pub fn has_majority(&self, process: &EtcdProcess, condition: impl Fn(&EtcdProcess) -> bool) -> bool {
        let own = self.store_of(process);
        let is_voter = |other: &&EtcdProcess| {
            self.store_of(other).cluster == own.cluster && own.state.is_voter(self.store_of(other).member)
        };
        self.processes.iter().filter(is_voter).filter(|other| condition(other)).count() * 2 > own.state.voters().count()
    }

    /// Whether the process is a leader that can commit.
    pub fn commits(&self, process: &EtcdProcess) -> bool {
        let is_level =
            |other: &EtcdProcess| other.id == process.id || other.role == Role::Follower { leader: process.id };
        process.role == Role::Leader && self.has_majority(process, is_level)
    }

    /// The leader that can commit what `process` passes on to it.
    pub fn quorum_behind(&self, process: &EtcdProcess) -> Option<&EtcdProcess> {
        let is_level = !matches!(process.role, Role::CatchingUp { .. });
        self.leader_of(process).filter(|leader| is_level && self.commits(leader))
    }

    /// Whether the process answers a linearizable read.
    pub fn serves(&self, process: &EtcdProcess) -> bool {
        let store = self.store_of(process);
        store.state.is_voter(store.member) && self.quorum_behind(process).is_some()
    }

    /// The leaders of the clusters that clients can use.
    pub fn serving_leaders(&self) -> impl Iterator<Item = &EtcdProcess> {
        self.processes.iter().filter(|process| !process.is_private && self.commits(process))
    }

    /// Changes the state of the leader with this process ID, and of the members that are level with it.
    pub fn commit(&mut self, leader: u64, change: impl FnOnce(&mut ClusterState)) {
        let Some(store) = self.process(leader).map(|leader| leader.store) else { return };
        let mut state = self.stores[store].state.clone();
        change(&mut state);
        state.index += 1;
        if let Some(downgrade) = state.downgrade.filter(|downgrade| downgrade.ready_at > self.now) {
            self.settle_again_at(downgrade.ready_at);
        }
        if let Some(lease) = state.lease {
            self.settle_again_at(lease.renewed + lease.time_to_live);
        }
        for follower in self.processes.iter().filter(|other| other.role == Role::Follower { leader }) {
            self.stores[follower.store].state = state.clone();
        }
        self.stores[store].state = state;
    }

    fn could_lead(&self, candidate: &EtcdProcess) -> bool {
        let own = self.store_of(candidate);
        let grants_vote = |voter: &EtcdProcess| {
            let follows_another = self.leader_of(voter).is_some_and(|leader| leader.id != candidate.id);
            self.connected_for(candidate, voter).is_some()
                && self.store_of(voter).state.index <= own.state.index
                && !follows_another
        };
        own.state.index > 0 && own.state.is_voter(own.member) && self.has_majority(candidate, grants_vote)
    }

    pub(super) fn run_raft(&mut self) {
        for index in 0..self.processes.len() {
            let process = &self.processes[index];
            if process.role == Role::Leader && !self.could_lead(process) {
                self.processes[index].role = Role::Candidate;
            }
        }
        for index in 0..self.processes.len() {
            let process = &self.processes[index];
            let hears =
                |leader: &EtcdProcess| leader.role == Role::Leader && self.connected_for(process, leader).is_some();
            if !self.leader_of(process).is_some_and(hears) {
                self.processes[index].role = Role::Candidate;
            }
        }
        for id in self.processes.iter().map(|process| process.id).collect::<Vec<_>>() {
            let Some(process) = self.process(id) else { continue };
            if process.role == Role::Leader {
                self.replicate(id);
            } else if process.role == Role::Candidate && !self.hears_a_leader(process) && self.could_lead(process) {
                self.make_leader(id);
            }
        }
    }

    fn hears_a_leader(&self, process: &EtcdProcess) -> bool {
        self.processes.iter().any(|other| other.role == Role::Leader && self.connected_for(process, other).is_some())
    }

    /// A new leader gives every lease its whole time again.
    fn make_leader(&mut self, id: u64) {
        let now = self.now;
        self.processes.iter_mut().filter(|process| process.id == id).for_each(|process| process.role = Role::Leader);
        self.commit(id, |state| state.lease.iter_mut().for_each(|lease| lease.renewed = now));
        self.replicate(id);
    }

    fn replicate(&mut self, leader_id: u64) {
        let Some(leader) = self.process(leader_id) else { return };
        let (state, changed_on) = (self.store_of(leader).state.clone(), self.store_of(leader).changed_on);
        let connected =
            self.processes.iter().filter(|other| other.id != leader_id && self.connected_for(leader, other).is_some());
        for id in connected.map(|process| process.id).collect::<Vec<_>>() {
            let Some(process) = self.processes.iter_mut().find(|process| process.id == id) else { continue };
            let store = &mut self.stores[process.store];
            let until = match process.role {
                Role::CatchingUp { until, .. } => until,
                _ => self.now + self.environment.catch_up,
            };
            if state.member(store.member).is_none() {
                let (host, container) = (process.host, process.container.clone());
                self.exit_as_removed(host, &container);
            } else if store.state.index == 0 && until > self.now {
                (process.role, process.is_ready) = (Role::CatchingUp { leader: leader_id, until }, true);
                self.settle_again_at(until);
            } else {
                if store.state.index == 0 && changed_on.is_some() {
                    store.changed_on = changed_on;
                    self.incidents.push(Incident::ChangedDataCopied);
                }
                (process.role, store.state) = (Role::Follower { leader: leader_id }, state.clone());
            }
        }
        if self.process(leader_id).is_some_and(|leader| self.commits(leader)) {
            self.do_leaders_work(leader_id, &state);
        }
    }

    /// Publishes the names of members that have just started, raises the cluster's version, and expires the lease.
    fn do_leaders_work(&mut self, leader: u64, state: &ClusterState) {
        let (mut members, mut minor_versions) = (Vec::clone(&state.members), vec![]);
        for process in &mut self.processes {
            if process.id == leader || process.role == (Role::Follower { leader }) {
                let member = self.stores[process.store].member;
                let own = members.iter_mut().filter(|peer| peer.id == member);
                own.for_each(|peer| {
                    (peer.name, peer.client_url) = (process.name.clone(), Some(process.client_url.clone()))
                });
                process.is_ready = true;
                minor_versions.push(process.version.1);
            }
        }
        let common_version = minor_versions.iter().min().copied().filter(|_| minor_versions.len() == members.len());
        let now = self.now;
        self.commit(leader, |state| {
            state.members = Arc::new(members);
            state.minor_version = match state.downgrade {
                Some(downgrade) if downgrade.ready_at <= now && common_version.is_some() => downgrade.minor_version,
                Some(_) => state.minor_version,
                None => state.minor_version.max(common_version.unwrap_or(0)),
            };
            let newest_version = minor_versions.iter().max().filter(|_| common_version.is_some());
            state.downgrade.take_if(|downgrade| newest_version == Some(&downgrade.minor_version));
            state.lease.take_if(|lease| lease.renewed + lease.time_to_live <= now);
        });
    }

    pub fn grant_lease(&mut self, leader: u64, time_to_live: Duration) {
        let renewed = self.now;
        self.commit(leader, |state| state.lease = Some(Lease { time_to_live, renewed }));
    }

    pub fn enable_downgrade(&mut self, leader: u64, minor_version: u32) {
        let ready_at = self.now + DOWNGRADE_DELAY;
        self.commit(leader, |state| state.downgrade = Some(Downgrade { minor_version, ready_at }));
    }

    pub fn move_leader(&mut self, leader: u64, to_member: u64) -> Result<()> {
        let is_it = |process: &&EtcdProcess| self.store_of(process).member == to_member && self.serves(process);
        let successor = self.processes.iter().find(is_it).context("etcdserver: bad leader transferee")?;
        let (successor, has_changed_data) = (successor.id, self.store_of(successor).changed_on.is_some());
        self.incidents.extend(has_changed_data.then_some(Incident::ChangedDataLeads));
        for process in &mut self.processes {
            if process.id == leader || process.role == (Role::Follower { leader }) {
                process.role = Role::Candidate;
            }
        }
        self.make_leader(successor);
        Ok(())
    }

    pub fn add_learner(&mut self, leader_id: u64, peer_url: &str) -> Result<()> {
        let id = self.new_id();
        let leader = self.process(leader_id).context("etcdserver: no leader")?;
        let state = &self.store_of(leader).state;
        let is_steady = |other: &&EtcdProcess| {
            state.is_voter(self.store_of(other).member) && self.connected_for(leader, other) >= Some(STEADY_CONNECTION)
        };
        let (steady, voters) = (self.processes.iter().filter(is_steady).count(), state.voters().count());
        let tolerates_failures = leader.version >= Version(3, 5, 30) && steady * 2 > voters + 1;
        ensure!(steady == voters || tolerates_failures, "etcdserver: unhealthy cluster");
        ensure!(state.members.iter().all(|peer| peer.peer_url != peer_url), "etcdserver: Peer URLs already exists");
        ensure!(voters == state.members.len(), "etcdserver: too many learner members in cluster");
        let learner = Peer { id, peer_url: peer_url.into(), learner: true, ..Peer::default() };
        self.commit(leader_id, |state| Arc::make_mut(&mut state.members).push(learner));
        Ok(())
    }

    /// etcd also refuses a learner that is far behind, and a removal that would cost the quorum. This model does not, so
    /// that the planner's own rules are tested alone.
    pub fn change_member(&mut self, leader: u64, id: u64, change: impl FnOnce(&mut Vec<Peer>, usize)) -> Result<()> {
        let members = &self.store_of(self.process(leader).context("etcdserver: no leader")?).state.members;
        let index = members.iter().position(|peer| peer.id == id).context("etcdserver: member not found")?;
        self.commit(leader, |state| change(Arc::make_mut(&mut state.members), index));
        Ok(())
    }
}
