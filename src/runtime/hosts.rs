//! Opens the real runtimes of hosts.

use super::docker::Docker;
use super::systemd::{Downloads, Systemd};
use super::{Runtime, RuntimeKind};
use crate::ssh::{Hosts, Route};
use crate::support::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// Keeps one of each runtime for each route, so that connections to it are reused.
pub struct HostRuntimes {
    pub hosts: Hosts,
    /// The ID of this provider process.
    process: String,
    downloads: Arc<Downloads>,
    engines: Mutex<HashMap<(Route, RuntimeKind), Docker>>,
    systemds: Mutex<HashMap<Route, Systemd>>,
}

impl HostRuntimes {
    pub fn new(hosts: Hosts, process: &str, downloads: Arc<Downloads>) -> Self {
        Self { hosts, process: process.into(), downloads, engines: Mutex::default(), systemds: Mutex::default() }
    }

    /// For etcd's members.
    pub fn open(&self, route: &Route, kind: RuntimeKind) -> Arc<dyn Runtime> {
        match kind {
            RuntimeKind::Systemd => Arc::new(self.systemd(route)),
            _ => Arc::new(self.engine(route, kind).for_etcd()),
        }
    }

    /// For plain containers.
    pub fn docker(&self, route: &Route) -> Docker {
        self.engine(route, RuntimeKind::Docker)
    }

    /// `kind` is Docker or Podman.
    pub fn engine(&self, route: &Route, kind: RuntimeKind) -> Docker {
        let connect = || Docker::new(self.hosts.get(route), kind, &self.process);
        lock(&self.engines).entry((route.clone(), kind)).or_insert_with(connect).clone()
    }

    pub fn systemd(&self, route: &Route) -> Systemd {
        let connect = || Systemd::new(self.hosts.get(route), self.downloads.clone());
        lock(&self.systemds).entry(route.clone()).or_insert_with(connect).clone()
    }
}
