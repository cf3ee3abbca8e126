//! The real world: this machine's clock and disk, SSH, the runtimes and etcd.

use super::{Env, Network, ProviderProcess, SnapshotFile};
use crate::backup::{self, Backup, Database, Restorable, Summary};
use crate::etcd::{Etcd, GrpcClient, Url};
use crate::pki::{Certificate, Identity};
use crate::runtime::systemd::Downloads;
use crate::runtime::{ByteStream, HostRuntimes, Runtime, RuntimeKind};
use crate::ssh::{HostKeys, Hosts, Pool, Route};
use crate::support::pending_create::{PendingCreates, WorkingDirectory};
use anyhow::Result;
use async_trait::async_trait;
use futures::future::BoxFuture;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::task::JoinHandle;

pub struct SystemEnv {
    pub pool: Arc<Pool>,
    process: ProviderProcess,
    working_directory: WorkingDirectory,
    downloads: Arc<Downloads>,
}

impl Default for SystemEnv {
    fn default() -> Self {
        let process = ProviderProcess::default();
        Self {
            pool: Arc::default(),
            downloads: Arc::default(),
            working_directory: WorkingDirectory::new(&process.id),
            process,
        }
    }
}

impl SystemEnv {
    /// For work that needs more than the `Runtime` trait: plain containers, and imports.
    pub fn runtimes(&self, known_keys: HostKeys) -> HostRuntimes {
        HostRuntimes::new(Hosts::new(&self.pool, known_keys), &self.process.id, self.downloads.clone())
    }
}

#[async_trait]
impl Env for SystemEnv {
    fn system_time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> JoinHandle<()> {
        tokio::spawn(task)
    }

    fn process(&self) -> &ProviderProcess {
        &self.process
    }

    fn pending_creates(&self) -> &dyn PendingCreates {
        &self.working_directory
    }

    fn network(&self, known_keys: HostKeys) -> Arc<dyn Network> {
        Arc::new(self.runtimes(known_keys))
    }

    async fn open_backup(&self, backup: &Backup, incarnation: &str) -> Result<Restorable<Box<dyn SnapshotFile>>> {
        let Restorable { snapshot, highest_revision, warnings } = backup.open(incarnation).await?;
        Ok(Restorable { snapshot: Box::new(snapshot), highest_revision, warnings })
    }

    async fn take_snapshot(&self, etcd: &Etcd) -> Result<Box<dyn SnapshotFile>> {
        Ok(Box::new(backup::take_temporary(&etcd.client()?).await?))
    }
}

#[async_trait]
impl Network for HostRuntimes {
    fn runtime(&self, route: &Route, kind: RuntimeKind) -> Arc<dyn Runtime> {
        self.open(route, kind)
    }

    fn host_keys(&self) -> HostKeys {
        self.hosts.keys()
    }

    fn host_keys_for(&self, route: &Route) -> HostKeys {
        self.hosts.keys_for(route)
    }

    async fn connect(
        &self,
        from: &Route,
        url: &Url,
        anchors: &[Certificate],
        login: Option<&Identity>,
    ) -> Result<Etcd> {
        Ok(Arc::new(GrpcClient::connect(&self.hosts.get(from), url, anchors, login).await?))
    }

    async fn handshake(&self, from: &Route, url: &Url, login: &Identity) -> Result<Vec<u8>> {
        crate::etcd::handshake(&self.hosts.get(from), url, login).await
    }
}

impl SnapshotFile for Database {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self) -> ByteStream {
        Self::read(self)
    }
}
