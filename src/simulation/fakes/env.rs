//! The clock, the network and the snapshot store, as one run of one resource sees them.

use super::Effect;
use super::etcd_api::FakeEtcd;
use super::runtime::FakeRuntime;
use crate::backup::{Backup, Point, Restorable, StorageLocation, Summary};
use crate::env::{Env, Network, ProviderProcess, SnapshotFile};
use crate::etcd::{Etcd, Url, Version};
use crate::pki::{Certificate, Identity};
use crate::runtime::RuntimeKind;
use crate::runtime::{ByteStream, Runtime};
use crate::simulation::checker::RunId;
use crate::simulation::process::Process;
use crate::simulation::shared::Simulation;
use crate::simulation::world::{EPOCH, HostNumber, Incident, host_at};
use crate::ssh::{HostKeys, Route};
use crate::support::pending_create::PendingCreates;
use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::task::JoinHandle;
use tokio::time::Instant;

#[derive(Clone)]
pub struct FakeEnv {
    pub simulation: Simulation,
    pub process: Arc<Process>,
    pub run: RunId,
}

fn host_of(route: &Route) -> HostNumber {
    host_at(route.address()).expect("the route leads to a host of the simulation")
}

#[async_trait]
impl Env for FakeEnv {
    fn system_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(EPOCH.unsigned_abs()) + self.simulation.lock().world.now
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> JoinHandle<()> {
        let process = self.process.clone();
        tokio::spawn(async move { process.run(task).map(drop).await })
    }

    fn process(&self) -> &ProviderProcess {
        &self.process.provider
    }

    fn pending_creates(&self) -> &dyn PendingCreates {
        self
    }

    fn network(&self, _: HostKeys) -> Arc<dyn Network> {
        Arc::new(self.clone())
    }

    /// The file's name is its index in `World::snapshots`.
    async fn open_backup(&self, backup: &Backup, _: &str) -> Result<Restorable<Box<dyn SnapshotFile>>> {
        let index = backup.location.to_string().rsplit('/').next().and_then(|name| name.parse().ok());
        let index = index.filter(|index| *index < self.simulation.lock().world.snapshots.len());
        Ok(Restorable {
            snapshot: self.snapshot_file(index.context("no such snapshot")?),
            highest_revision: 0,
            warnings: vec![],
        })
    }

    /// The member's ID leads back to its process.
    async fn take_snapshot(&self, etcd: &Etcd) -> Result<Box<dyn SnapshotFile>> {
        let (status, _) = etcd.status(Duration::from_secs(1)).await?;
        let index = {
            let world = &mut self.simulation.lock().world;
            let copies = world.processes.iter().filter(|process| world.store_of(process).member == status.id);
            let source = copies.max_by_key(|process| process.is_private).context("etcd broke off")?;
            let store = world.store_of(source).clone();
            world.incidents.extend(store.changed_on.map(|_| Incident::ChangedDataCopied));
            world.snapshots.push(store.state);
            world.snapshots.len() - 1
        };
        Ok(self.snapshot_file(index))
    }
}

impl FakeEnv {
    pub fn backup(index: usize) -> Backup {
        let location = StorageLocation::File(format!("/snapshots/{index}").into());
        Backup { location, point: Point::Latest, identity_file: None }
    }

    fn snapshot_file(&self, index: usize) -> Box<dyn SnapshotFile> {
        let (shared, content) = (self.simulation.lock(), index.to_string());
        let state = &shared.world.snapshots[index];
        let version = Some(Version(3, state.minor_version, 0));
        let summary = Summary {
            size: content.len() as u64,
            revision: state.revision,
            last_change: state.revision,
            version,
            ..Summary::default()
        };
        Box::new(FakeSnapshot { summary, content })
    }
}

struct FakeSnapshot {
    summary: Summary,
    content: String,
}

impl SnapshotFile for FakeSnapshot {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self) -> ByteStream {
        Box::pin(futures::stream::iter([Ok(self.content.clone().into())]))
    }
}

#[async_trait]
impl Network for FakeEnv {
    fn runtime(&self, route: &Route, kind: RuntimeKind) -> Arc<dyn Runtime> {
        Arc::new(FakeRuntime { env: self.clone(), route: route.clone(), host: host_of(route), kind })
    }

    fn host_keys(&self) -> HostKeys {
        HostKeys::new()
    }

    fn host_keys_for(&self, _: &Route) -> HostKeys {
        HostKeys::new()
    }

    async fn connect(
        &self,
        from: &Route,
        url: &Url,
        anchors: &[Certificate],
        login: Option<&Identity>,
    ) -> Result<Etcd> {
        let etcd = FakeEtcd::new(self.clone(), host_of(from), url, anchors, login);
        etcd.request((Effect::None, "connect"), |_, _| Ok(Some(()))).await?;
        Ok(Arc::new(etcd))
    }

    async fn handshake(&self, from: &Route, url: &Url, login: &Identity) -> Result<Vec<u8>> {
        FakeEtcd::new(self.clone(), host_of(from), url, &[], Some(login)).handshake().await
    }
}

impl PendingCreates for FakeEnv {
    fn write(&self, id: &str, revision: i64) {
        self.simulation.lock().pending_creates.insert(id.into(), (Instant::now(), revision));
    }

    fn left_by_earlier_run(&self, id: &str) -> Option<i64> {
        let (written, revision) = *self.simulation.lock().pending_creates.get(id)?;
        (written <= self.process.began).then_some(revision)
    }

    fn exists(&self, id: &str) -> bool {
        self.simulation.lock().pending_creates.contains_key(id)
    }

    fn forget(&self, id: &str) {
        self.simulation.lock().pending_creates.remove(id);
    }
}
