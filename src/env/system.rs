//! The real world: this machine's clock and disk, SSH, the runtimes and etcd.

use super::network::SystemNetwork;
use super::{Env, Network, ProviderProcess, SnapshotFile};
use crate::backup::{self, Backup, Database, Restorable, Summary};
use crate::etcd::Etcd;
use crate::runtime::systemd::Downloads;
use crate::runtime::{ByteStream, HostRuntimes};
use crate::ssh::{HostKeys, Hosts, Pool};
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
        Arc::new(SystemNetwork::new(self.runtimes(known_keys)))
    }

    async fn open_backup(&self, backup: &Backup, incarnation: &str) -> Result<Restorable<Box<dyn SnapshotFile>>> {
        let Restorable { snapshot, highest_revision, warnings } = backup.open(incarnation).await?;
        Ok(Restorable { snapshot: Box::new(snapshot), highest_revision, warnings })
    }

    async fn take_snapshot(&self, etcd: &Etcd) -> Result<Box<dyn SnapshotFile>> {
        Ok(Box::new(backup::take_temporary(&etcd.client()?).await?))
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
