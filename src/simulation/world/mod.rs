//! A model of hosts, their runtimes and etcd. It knows nothing of the provider.

mod containers;
pub mod disk;
mod raft;
mod start;
mod tls;

pub use containers::FakeContainer;
pub use raft::{ClusterState, EtcdProcess, Store};
pub use start::{CRASHING_FLAG, UNKNOWN_FLAG};

use crate::runtime::RuntimeKind;
use crate::runtime::within;
use crate::support::Timestamp;
use disk::{DATA_MOUNT, DataDisk, Disk, Node};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub const HOSTS: u8 = 7;
/// The time at which every simulation begins.
pub const EPOCH: Timestamp = 1_700_000_000;

/// From 1 to `HOSTS`.
pub type HostNumber = u8;
/// An index into `World::stores`.
pub type StoreId = usize;

pub fn address(host: HostNumber) -> String {
    format!("10.0.0.{host}")
}

/// The address that the peers see of a host that is behind NAT.
pub fn nat_address(host: HostNumber) -> String {
    format!("10.0.1.{host}")
}

pub fn host_at(address: &str) -> Option<HostNumber> {
    address.strip_prefix("10.0.0.")?.parse().ok()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Up,
    /// Its members go on serving.
    SshDown,
    /// Its members run, and reach nobody.
    Unplugged,
    Off,
}

#[derive(Default)]
pub struct Host {
    pub condition: Condition,
    pub disk: Disk,
    pub containers: Vec<FakeContainer>,
    pub images: BTreeSet<(RuntimeKind, String)>,
    /// In seconds.
    pub clock_offset: i64,
}

/// What differs between real installations, and stays the same for one simulation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Environment {
    pub has_data_disks: bool,
    pub is_behind_nat: bool,
    /// Peers keep their connections, and so need no valid certificate until one of them restarts.
    pub connections_last: bool,
    /// Otherwise something in front of a dead host, such as a proxy, accepts the connection to its sshd.
    pub dead_hosts_are_silent: bool,
    /// How long a new member takes to get the leader's data.
    pub catch_up: Duration,
}

/// What has happened that the state of the world does not show afterwards.
pub enum Incident {
    DataDeleted { host: HostNumber, path: String, store: StoreId },
    DataCreated { host: HostNumber, data_dir: String, store: StoreId },
    VoterStartedWithoutData,
    VersionDoesNotFitData,
    CertificateCutOff,
    ChangedDataCopied,
    ChangedDataLeads,
    QuorumWaitsForDefragmentation,
}

pub struct World {
    pub environment: Environment,
    pub hosts: BTreeMap<HostNumber, Host>,
    pub processes: Vec<EtcdProcess>,
    pub stores: Vec<Store>,
    pub snapshots: Vec<ClusterState>,
    pub incidents: Vec<Incident>,
    pub is_root_denied: bool,
    /// Since `EPOCH`.
    pub now: Duration,
    links: tls::Links,
    /// When `advance_to` next has anything to do.
    next_change: Duration,
    ids: BTreeMap<String, u64>,
    last_id: u64,
}

impl World {
    pub fn new(environment: Environment) -> Self {
        let host = |number| {
            let mut host = Host::default();
            if environment.has_data_disks {
                host.disk.data_disk = DataDisk::Mounted;
                host.disk.insert(DATA_MOUNT, Node::Directory);
            }
            (number, host)
        };
        Self {
            environment,
            hosts: (1..=HOSTS).map(host).collect(),
            processes: vec![],
            stores: vec![],
            snapshots: vec![],
            incidents: vec![],
            is_root_denied: false,
            now: Duration::ZERO,
            links: tls::Links::default(),
            next_change: Duration::MAX,
            ids: BTreeMap::new(),
            last_id: 0,
        }
    }

    pub fn host(&mut self, number: HostNumber) -> &mut Host {
        self.hosts.get_mut(&number).expect("the host exists")
    }

    pub fn clock_of(&self, host: HostNumber) -> Timestamp {
        EPOCH + self.now.as_secs() as i64 + self.hosts[&host].clock_offset
    }

    pub fn is_cut_off(&self, host: HostNumber) -> bool {
        self.hosts.get(&host).is_some_and(|host| matches!(host.condition, Condition::Unplugged | Condition::Off))
    }

    pub fn has_ssh(&self, host: HostNumber) -> bool {
        self.hosts[&host].condition == Condition::Up
    }

    pub fn is_on_network(&self, host: HostNumber) -> bool {
        matches!(self.hosts[&host].condition, Condition::Up | Condition::SshDown)
    }

    pub fn advance_to(&mut self, now: Duration) {
        self.now = now;
        if now >= self.next_change {
            self.settle();
        }
    }

    /// Lets Docker and etcd react to whatever has changed.
    pub fn settle(&mut self) {
        self.next_change = Duration::MAX;
        self.restart_crashed_containers();
        self.connect_peers();
        self.run_raft();
    }

    fn settle_again_at(&mut self, time: Duration) {
        self.next_change = self.next_change.min(time);
    }

    /// A container that has a directory below `path` mounted goes on seeing it empty, even if it is made again.
    pub fn delete(&mut self, host: HostNumber, path: &str) {
        for (path, node) in self.host(host).disk.remove(path) {
            if let Node::Data(store) = node {
                self.incidents.push(Incident::DataDeleted { host, path, store });
            }
        }
        for process in self.processes.iter_mut().filter(|process| process.host == host) {
            if process.certificates.mounted_directory().is_some_and(|mounted| within(mounted, path).is_some()) {
                process.certificates = tls::Certificates::Fixed { peer: None, server: None };
            }
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// In place of the hashes from which etcd makes its first IDs.
    fn id_for(&mut self, text: String) -> u64 {
        let unused = self.new_id();
        *self.ids.entry(text).or_insert(unused)
    }
}
