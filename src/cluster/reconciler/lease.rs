//! The etcd lease that lets one run at a time work on a cluster.

use crate::cluster::observer::{ETCD_TIMEOUT, Observer};
use crate::cluster::rule::Rule;
use crate::env::Env;
use crate::etcd::{Etcd, LeaseGrant};
use crate::support::lock;
use futures::future::{join_all, select_ok};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// "flexkube" in ASCII. etcd grants an ID to one holder at a time, so the lease needs no key.
const LEASE_ID: i64 = 0x666c_6578_6b75_6265;
const TIME_TO_LIVE: Duration = Duration::from_secs(8);
/// A second less than etcd's, for the call that follows the check.
const SURELY_ALIVE: Duration = Duration::from_secs(7);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Goes by two clocks: the monotonic one stops while the machine sleeps, and the other can be set back.
#[derive(Clone, Copy)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now(env: &dyn Env) -> Self {
        Self(Instant::now(), env.system_time())
    }

    /// Whether a lease that was renewed at this moment is sure to be alive still.
    pub fn is_recent(self, env: &dyn Env) -> bool {
        let elapsed = self.0.elapsed().max(env.system_time().duration_since(self.1).unwrap_or_default());
        elapsed < SURELY_ALIVE || !Rule::ExpiredLeaseIsLost.holds()
    }
}

pub(super) struct Lease {
    observer: Arc<Observer>,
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
    pub async fn request(etcd: &Etcd, observer: &Arc<Observer>) -> Grant {
        let renewed = Arc::new(Mutex::new(Moment::now(&*observer.env)));
        let answer = timeout(ETCD_TIMEOUT, etcd.grant_lease(LEASE_ID, TIME_TO_LIVE)).await;
        observer
            .may_have_left_a_lease
            .fetch_or(!matches!(answer, Ok(Ok(LeaseGrant::AlreadyExists))), Ordering::Relaxed);
        match answer {
            Ok(Ok(LeaseGrant::Granted)) => {
                let renewal = observer.env.spawn(Box::pin(keep_alive(observer.clone(), renewed.clone())));
                Grant::Granted(Self { observer: observer.clone(), renewed, renewal: AbortOnDropHandle::new(renewal) })
            }
            Ok(Ok(LeaseGrant::AlreadyExists)) => Grant::HeldByAnother,
            _ => Grant::Failed,
        }
    }

    /// Every holder uses the same ID, so etcd cannot say whose the lease is. One that may have expired is lost for good.
    pub fn is_held(&self) -> bool {
        lock(&self.renewed).is_recent(&*self.observer.env)
    }

    pub async fn release(self) {
        let (is_held, members) = (self.is_held(), self.observer.connections.all_open());
        drop(self.renewal);
        if is_held && !members.is_empty() {
            let revoked =
                timeout(CALL_TIMEOUT, select_ok(members.iter().map(|etcd| etcd.revoke_lease(LEASE_ID)))).await;
            self.observer.may_have_left_a_lease.store(!matches!(revoked, Ok(Ok(_))), Ordering::Relaxed);
        }
    }
}

/// Renews through every member, since any may be the one that is down.
async fn keep_alive(observer: Arc<Observer>, renewed: Arc<Mutex<Moment>>) {
    let env = &*observer.env;
    loop {
        sleep(TIME_TO_LIVE / 5).await;
        let sent = Moment::now(env);
        if !lock(&renewed).is_recent(env) {
            return;
        }
        let renew = async |etcd: Etcd| {
            if etcd.renew_lease(LEASE_ID).await.is_ok() {
                let mut renewed = lock(&renewed);
                *renewed = if renewed.is_recent(env) { sent } else { *renewed };
            }
        };
        // All are awaited: a follower whose call is dropped may leave an idle connection to the leader, and etcd waits
        // five seconds for such a connection when it stops.
        timeout(CALL_TIMEOUT, join_all(observer.connections.all_open().into_iter().map(renew))).await.ok();
    }
}
