//! Talks to etcd's members, reads their logs, and knows etcd's versions.

pub mod auth;
mod client;
mod error;
mod handshake;
pub mod log;
mod metrics;
mod status;
mod url;
mod version;

pub use client::{GrpcClient, compact};
pub use error::explain;
pub use handshake::handshake;
pub use metrics::Metrics;
pub use status::{Alarm, ConnectionFailure, EndpointStatus, KeyHash, Peer, quorum};
pub use url::Url;
pub use version::Version;

use anyhow::Result;
use async_trait::async_trait;
use std::sync::Arc;
use std::time::Duration;

pub type Etcd = Arc<dyn EtcdApi>;

/// A connection to one member. A call that fails may or may not have taken effect.
#[async_trait]
pub trait EtcdApi: Send + Sync {
    /// The member list comes only after a linearizable read, so it is as new as anything that a quorum has agreed on.
    /// It is None if that read does not succeed within `time_limit`.
    async fn status(&self, time_limit: Duration) -> Result<(EndpointStatus, Option<Vec<Peer>>)>;

    /// Succeeds once the cluster has committed a write that changes no key.
    async fn commit_empty_write(&self) -> Result<()>;

    async fn add_learner(&self, peer_url: &str) -> Result<()>;

    /// Ask the leader: with auth on, another member cannot forward this.
    async fn promote(&self, member_id: u64) -> Result<()>;

    /// Only the leader can be asked.
    async fn move_leader(&self, member_id: u64) -> Result<()>;

    async fn remove_member(&self, member_id: u64) -> Result<()>;

    async fn disarm(&self, alarm: Alarm) -> Result<()>;

    /// Hashes the member's own copy of the keys, up to `revision` or else to its newest. That reads the whole database,
    /// and the member applies no write meanwhile.
    async fn hash_keys(&self, revision: Option<i64>) -> Result<KeyHash>;

    async fn auth_is_on(&self) -> Result<bool>;

    async fn set_auth(&self, on: bool) -> Result<()>;

    /// Has every member convert its files for the minor version of `to`. It fails if a downgrade is enabled already.
    async fn enable_downgrade(&self, to: Version) -> Result<()>;

    async fn cancel_downgrade(&self) -> Result<()>;

    async fn defragment(&self) -> Result<()>;

    async fn grant_lease(&self, id: i64, time_to_live: Duration) -> Result<LeaseGrant>;

    /// Fails if the lease has expired.
    async fn renew_lease(&self, id: i64) -> Result<()>;

    async fn revoke_lease(&self, id: i64) -> Result<()>;

    /// The gRPC client, for what lies outside the reconciler: users, roles, watches and snapshot streams.
    fn client(&self) -> Result<etcd_client::Client>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaseGrant {
    Granted,
    AlreadyExists,
}
