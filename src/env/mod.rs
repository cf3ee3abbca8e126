//! The one way in which the reconciler and the observer reach the world. The simulation puts fakes in its place.
//!
//! They sleep and time out through tokio, whose clock the simulation pauses. Their random numbers only make names
//! unique, and steer nothing.

mod network;
mod process;
mod system;

pub use process::ProviderProcess;
pub use system::SystemEnv;

use crate::backup::{Backup, Restorable, Summary};
use crate::etcd::{Etcd, Url};
use crate::pki::{Certificate, Identity};
use crate::runtime::{ByteStream, Runtime, RuntimeKind};
use crate::ssh::{HostKeys, Route};
use crate::support::Timestamp;
use crate::support::pending_create::PendingCreates;
use anyhow::Result;
use async_trait::async_trait;
use futures::future::BoxFuture;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::task::JoinHandle;

#[async_trait]
pub trait Env: Send + Sync {
    fn system_time(&self) -> SystemTime;

    fn now(&self) -> Timestamp {
        time::OffsetDateTime::from(self.system_time()).unix_timestamp()
    }

    /// Runs a task for no longer than this process lives.
    fn spawn(&self, task: BoxFuture<'static, ()>) -> JoinHandle<()>;

    fn process(&self) -> &ProviderProcess;

    fn pending_creates(&self) -> &dyn PendingCreates;

    /// The hosts, for a resource that knows these SSH host keys.
    fn network(&self, known_keys: HostKeys) -> Arc<dyn Network>;

    /// Checks a backup, and makes a snapshot of its point. `incarnation` is that of the cluster to restore.
    async fn open_backup(&self, backup: &Backup, incarnation: &str) -> Result<Restorable<Box<dyn SnapshotFile>>>;

    /// Saves a snapshot for as long as the result lives.
    async fn take_snapshot(&self, etcd: &Etcd) -> Result<Box<dyn SnapshotFile>>;
}

#[async_trait]
pub trait Network: Send + Sync {
    fn runtime(&self, route: &Route, kind: RuntimeKind) -> Arc<dyn Runtime>;

    /// The host keys that were known, and those met since.
    fn host_keys(&self) -> HostKeys;

    /// The known host keys that this route may need.
    fn host_keys_for(&self, route: &Route) -> HostKeys;

    /// Connects to a member from the host at `from`. The member's certificate must lead to one of `anchors`.
    /// A rejected login can be downcast to a `ConnectionFailure`.
    async fn connect(&self, from: &Route, url: &Url, anchors: &[Certificate], login: Option<&Identity>)
    -> Result<Etcd>;

    /// Says that `connect` is likely to be called with these in a moment. That may make it quicker, and changes no outcome.
    fn expect_connection(&self, _from: &Route, _url: Url, _anchors: Vec<Certificate>, _login: Identity) {}

    /// Makes a new TLS connection from the host at `from`, and gives the certificate that the member showed, in DER.
    async fn handshake(&self, from: &Route, url: &Url, login: &Identity) -> Result<Vec<u8>>;
}

/// A whole snapshot, whose embedded hash is right.
pub trait SnapshotFile: Send + Sync {
    fn summary(&self) -> &Summary;

    fn read(&self) -> ByteStream;
}
