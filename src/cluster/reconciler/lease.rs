//! The etcd lease through which actors take turns.

use crate::cluster::observer::{Connections, ETCD_TIMEOUT};
use crate::etcd::{Etcd, explain, says};
use crate::support::lock;
use etcd_client::LeaseGrantOptions;
use futures::future::{join_all, select_ok};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

/// "flexkube" in ASCII. etcd grants an ID to one holder at a time, so the lease needs no key.
const LEASE_ID: i64 = 0x666c_6578_6b75_6265;
const TIME_TO_LIVE: Duration = Duration::from_secs(8);
/// A second less than etcd's, for the call that follows the check.
const SURELY_ALIVE: Duration = Duration::from_secs(7);
const CALL_TIME_LIMIT: Duration = Duration::from_secs(1);

/// Goes by two clocks: the monotonic one stops while the machine sleeps, and the other can be set back.
#[derive(Clone, Copy)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    /// Whether a lease that was renewed at this moment is sure to be alive still.
    pub fn is_recent(self) -> bool {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default()) < SURELY_ALIVE
    }
}

pub(super) struct Lease {
    connections: Connections,
    /// When the last grant or renewal that succeeded was sent.
    renewed: Arc<Mutex<Moment>>,
    renewal: AbortOnDropHandle<()>,
}

pub(super) enum Grant {
    Granted(Lease),
    HeldByAnother,
    /// The member did not answer, or could not grant it now.
    Failed,
}

impl Lease {
    pub async fn request(mut etcd: Etcd, connections: &Connections) -> Grant {
        let (sent, options) = (Moment::now(), LeaseGrantOptions::new().with_id(LEASE_ID));
        let answer = timeout(ETCD_TIMEOUT, etcd.client.lease_grant(TIME_TO_LIVE.as_secs() as i64, Some(options))).await;
        match answer.map(|answer| answer.map_err(explain)) {
            Ok(Ok(_)) => {
                let renewed = Arc::new(Mutex::new(sent));
                let renewal = AbortOnDropHandle::new(tokio::spawn(keep_alive(connections.clone(), renewed.clone())));
                Grant::Granted(Self { connections: connections.clone(), renewed, renewal })
            }
            Ok(Err(error)) if says(&error, "already exists") => Grant::HeldByAnother,
            _ => Grant::Failed,
        }
    }

    /// Every holder uses the same ID, so etcd cannot say whose the lease is. One that may have run out is never ours again.
    pub fn is_ours(&self) -> bool {
        lock(&self.renewed).is_recent()
    }

    pub async fn release(self) {
        let is_ours = self.is_ours();
        drop(self.renewal);
        let revoke = |mut etcd: Etcd| Box::pin(async move { etcd.client.lease_revoke(LEASE_ID).await });
        let calls: Vec<_> = self.connections.open().into_iter().map(revoke).collect();
        if is_ours && !calls.is_empty() {
            timeout(CALL_TIME_LIMIT, select_ok(calls)).await.ok();
        }
    }
}

/// Through every member, since any may be the one that is down.
async fn keep_alive(connections: Connections, renewed: Arc<Mutex<Moment>>) {
    loop {
        tokio::time::sleep(TIME_TO_LIVE / 5).await;
        let sent = Moment::now();
        if !lock(&renewed).is_recent() {
            return;
        }
        let renew = async |mut etcd: Etcd| {
            if etcd.client.lease_keep_alive(LEASE_ID).await.is_ok() {
                let mut renewed = lock(&renewed);
                *renewed = if renewed.is_recent() { sent } else { *renewed };
            }
        };
        // All are awaited: a follower whose call is dropped may leave a silent connection to the leader, and
        // etcd waits five seconds for such a connection when it stops.
        timeout(CALL_TIME_LIMIT, join_all(connections.open().into_iter().map(renew))).await.ok();
    }
}
