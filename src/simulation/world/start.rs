//! What etcd and etcdutl do with their flags and their data directory when they start.

use super::disk::Node;
use super::raft::Role;
use super::tls::Certificates;
use super::{ClusterState, EtcdProcess, HostNumber, Incident, Store, StoreId, World};
use crate::cluster::config::flags;
use crate::etcd::{Peer, Url, Version};
use crate::runtime::FileOwner;
use crate::runtime::{Container, Finished, parent_and_name};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// etcd parses this flag, and then exits because of it.
pub const CRASHING_FLAG: &str = "listen-metrics-urls";
pub const UNKNOWN_FLAG: &str = "no-such-flag";

/// The error is what the program prints as it exits.
type Exit<T> = Result<T, String>;

struct Invocation<'a> {
    host: HostNumber,
    container: &'a Container,
    flags: BTreeMap<String, String>,
    version: Version,
}

impl<'a> Invocation<'a> {
    fn new(host: HostNumber, container: &'a Container) -> Self {
        let of_directory = || Version::parse(parent_and_name(parent_and_name(&container.image).0).1);
        let version =
            Version::of_tag(&container.image).or_else(of_directory).expect("the simulation's images have versions");
        Self { host, container, flags: flags::parse(&container.args), version }
    }

    fn flag(&self, name: &str) -> Exit<&str> {
        self.flags.get(name).map(String::as_str).ok_or_else(|| format!("--{name} is missing"))
    }

    /// Where the path in a flag lies on the host.
    fn path(&self, name: &str) -> Exit<String> {
        Ok(self.container.host_path(self.flag(name)?).ok_or_else(|| format!("--{name} is not mounted"))?.0)
    }

    fn wal_dir(&self) -> Exit<Option<String>> {
        self.flags.contains_key(flags::WAL_DIR).then(|| self.path(flags::WAL_DIR)).transpose()
    }

    fn port(&self, name: &str) -> Exit<u16> {
        Ok(Url::parse(self.flag(name)?).ok_or("malformed URL")?.port)
    }

    fn initial_peer_urls(&self) -> Exit<BTreeSet<&str>> {
        Ok(self.flag("initial-cluster")?.split(',').filter_map(|pair| Some(pair.split_once('=')?.1)).collect())
    }

    fn is_root(&self) -> bool {
        self.container.owner() == FileOwner::ROOT
    }

    fn check_flags(&self) -> Exit<()> {
        match self.flags.contains_key(UNKNOWN_FLAG) {
            true => Err(format!("flag provided but not defined: -{UNKNOWN_FLAG}")),
            false => Ok(()),
        }
    }
}

impl World {
    pub(super) fn start_etcd(&mut self, host: HostNumber, container_id: &str, container: &Container) -> Exit<()> {
        let etcd = Invocation::new(host, container);
        etcd.check_flags()?;
        let ports = [etcd.port("listen-client-urls")?, etcd.port("listen-peer-urls")?];
        if etcd.flags.contains_key(CRASHING_FLAG) || ports.iter().any(|port| self.listener(host, *port).is_some()) {
            return Err("bind: address already in use".into());
        }
        let cas = self.hosts[&host].disk.certificates(&etcd.path(flags::PEER_CA)?).ok_or("tls: cannot read the CAs")?;
        let mut process = EtcdProcess {
            cas: cas.iter().cloned().collect(),
            certificates: self.load_certificates(&etcd)?,
            revocation_list: etcd.path(flags::REVOCATION_LISTS[0]).ok(),
            id: self.new_id(),
            host,
            container: container_id.into(),
            name: etcd.flag("name")?.into(),
            client_url: etcd.flag("advertise-client-urls")?.into(),
            client_port: ports[0],
            peer_port: ports[1],
            version: etcd.version,
            is_private: etcd.flags.contains_key("force-new-cluster"),
            is_paused: false,
            is_ready: false,
            role: Role::Candidate,
            store: 0,
        };
        let (data_dir, wal_dir) = (etcd.path("data-dir")?, etcd.wal_dir()?);
        process.store = match self.hosts[&host].disk.store_in(&data_dir, wal_dir.as_deref()) {
            Some(store) => self.open(&etcd, store)?,
            None if etcd.flag("initial-cluster-state")? == "new" => {
                let store = self.first_store(&etcd, ClusterState::empty(etcd.version))?;
                self.refuse_second_start(&process, &store)?;
                self.create_store(host, &data_dir, wal_dir.as_deref(), store)
            }
            None => {
                let store = self.join(&etcd, &process)?;
                self.create_store(host, &data_dir, wal_dir.as_deref(), store)
            }
        };
        self.processes.push(process);
        Ok(())
    }

    pub fn listener(&self, host: HostNumber, port: u16) -> Option<&EtcdProcess> {
        self.processes
            .iter()
            .find(|process| process.host == host && [process.client_port, process.peer_port].contains(&port))
    }

    fn load_certificates(&self, etcd: &Invocation) -> Exit<Certificates> {
        let (peer, server) = (etcd.path(flags::PEER_CERTIFICATE)?, etcd.path(flags::SERVER_CERTIFICATE)?);
        let load = |path: &str| self.identity_at(etcd.host, path).cloned().ok_or("tls: cannot read the key pair");
        let loaded = Certificates::Fixed { peer: Some(load(&peer)?), server: Some(load(&server)?) };
        let has_single_files = etcd.container.mounts.iter().any(|mount| mount.source == peer);
        let directory = parent_and_name(&peer).0.to_owned();
        Ok(if has_single_files { loaded } else { Certificates::Files { directory, peer, server } })
    }

    fn open(&mut self, etcd: &Invocation, id: StoreId) -> Exit<StoreId> {
        if self.processes.iter().any(|process| process.store == id) {
            return Err("another etcd process is using the database".into());
        }
        let store = &mut self.stores[id];
        if store.has_files_of_root && !etcd.is_root() {
            return Err("permission denied".into());
        }
        store.has_files_of_root |= etcd.is_root();
        if store.is_damaged {
            return Err("invalid database".into());
        }
        let fits_v2_data = !store.state.has_v2_data || etcd.version.1 < 6;
        if !(store.state.minor_version..=store.state.minor_version + 1).contains(&etcd.version.1) || !fits_v2_data {
            self.incidents.push(Incident::VersionDoesNotFitData);
            return Err("the cluster version does not fit this etcd".into());
        }
        if etcd.flags.contains_key("force-new-cluster") {
            store.is_private_copy = true;
            let itself = store.state.members.iter().filter(|peer| peer.id == store.member).cloned();
            store.state.members = Arc::new(itself.map(|peer| Peer { learner: false, ..peer }).collect());
        }
        Ok(id)
    }

    /// Of a member of a new cluster.
    fn first_store(&mut self, etcd: &Invocation, state: ClusterState) -> Exit<Store> {
        let (token, urls) = (etcd.flag("initial-cluster-token")?, etcd.initial_peer_urls()?);
        let peer =
            |url: &&str| Peer { id: self.id_for(format!("{token} {url}")), peer_url: (*url).into(), ..Peer::default() };
        let members = Arc::new(urls.iter().map(peer).collect());
        Ok(Store {
            cluster: self.id_for(format!("{token} {urls:?}")),
            member: self.id_for(format!("{token} {}", etcd.flag("initial-advertise-peer-urls")?)),
            state: ClusterState { members, index: ClusterState::FIRST_INDEX, ..state },
            is_damaged: false,
            changed_on: None,
            is_private_copy: false,
            has_files_of_root: etcd.is_root(),
        })
    }

    fn refuse_second_start(&self, process: &EtcdProcess, new: &Store) -> Exit<()> {
        let knows_it = |other: &EtcdProcess| {
            let store = &self.stores[other.store];
            store.cluster == new.cluster && store.state.member(new.member).is_some_and(|peer| !peer.name.is_empty())
        };
        match self.processes.iter().any(|other| knows_it(other) && self.can_handshake(process, other)) {
            true => Err("member has already been bootstrapped".into()),
            false => Ok(()),
        }
    }

    /// A new member asks a peer for the member list, which must be the one in its flags.
    fn join(&mut self, etcd: &Invocation, process: &EtcdProcess) -> Exit<Store> {
        let (urls, own_url) = (etcd.initial_peer_urls()?, etcd.flag("initial-advertise-peer-urls")?);
        let is_listed = |other: &&EtcdProcess| {
            let store = &self.stores[other.store];
            store.state.member(store.member).is_some_and(|peer| urls.contains(&*peer.peer_url))
        };
        let asked = self.processes.iter().filter(is_listed).find(|other| self.can_handshake(process, other));
        let theirs = &self.stores[asked.ok_or("cannot fetch cluster info from peer urls")?.store];
        if theirs.state.members.iter().map(|peer| &*peer.peer_url).collect::<BTreeSet<_>>() != urls {
            return Err("member count is unequal".into());
        }
        let own = theirs.state.members.iter().find(|peer| peer.peer_url == own_url).ok_or("unmatched member")?;
        if !own.learner && !own.name.is_empty() {
            self.incidents.push(Incident::VoterStartedWithoutData);
        }
        let state =
            ClusterState { members: theirs.state.members.clone(), index: 0, ..ClusterState::empty(etcd.version) };
        Ok(Store {
            cluster: theirs.cluster,
            member: own.id,
            state,
            is_damaged: false,
            changed_on: None,
            is_private_copy: false,
            has_files_of_root: etcd.is_root(),
        })
    }

    pub fn copy_store(&mut self, original: StoreId) -> StoreId {
        self.stores.push(self.stores[original].clone());
        self.stores.len() - 1
    }

    fn create_store(&mut self, host: HostNumber, data_dir: &str, wal_dir: Option<&str>, store: Store) -> StoreId {
        let id = self.stores.len();
        self.stores.push(store);
        self.host(host).disk.put_store(data_dir, wal_dir, id);
        self.incidents.push(Incident::DataCreated { host, data_dir: data_dir.into(), store: id });
        id
    }

    /// Runs `etcd --version`, `check v2store` or `snapshot restore`.
    pub fn run_tool(&mut self, host: HostNumber, container: &Container) -> Finished {
        let tool = Invocation::new(host, container);
        let outcome = match tool.flags.contains_key("version") {
            true => tool.check_flags().map(|()| format!("etcd Version: {}\n", tool.version)),
            false if container.args[0] == "check" => self.check_v2_store(&tool).map(|()| String::new()),
            false => self.restore_snapshot(&tool).map(|()| String::new()),
        };
        Finished { succeeded: outcome.is_ok(), output: outcome.unwrap_or_else(|last_words| last_words) }
    }

    fn check_v2_store(&self, tool: &Invocation) -> Exit<()> {
        let store = self.hosts[&tool.host].disk.store_in(&tool.path("data-dir")?, tool.wal_dir()?.as_deref());
        match store.is_some_and(|store| self.stores[store].state.has_v2_data) {
            true => Err("Error: detected custom content in v2store".into()),
            false => Ok(()),
        }
    }

    /// A snapshot file holds its index in `World::snapshots`.
    fn restore_snapshot(&mut self, tool: &Invocation) -> Exit<()> {
        let (disk, data_dir) = (&self.hosts[&tool.host].disk, tool.path("data-dir")?);
        let path = tool.container.host_path(&tool.container.args[2]).ok_or("the snapshot is not mounted")?.0;
        let Some(Node::File(stored)) = disk.get(&path) else { return Err("no such file".into()) };
        let index: usize = stored.file.text().parse().map_err(|_| "snapshot file integrity check failed")?;
        if disk.below(&data_dir).next().is_some() {
            return Err("data-dir is not empty".into());
        }
        let mut state = self.snapshots[index].clone();
        state.minor_version = state.minor_version.max(tool.version.1);
        state.revision += tool.flags.get("bump-revision").and_then(|bump| bump.parse().ok()).unwrap_or(0);
        state.restored_from = Some(index);
        let store = self.first_store(tool, state)?;
        self.create_store(tool.host, &data_dir, tool.wal_dir()?.as_deref(), store);
        Ok(())
    }
}
