//! The real hosts, and the members on them.

use super::Network;
use crate::etcd::{Etcd, GrpcClient, Url};
use crate::pki::{Certificate, Identity};
use crate::runtime::{HostRuntimes, Runtime, RuntimeKind};
use crate::ssh::{HostKeys, Route};
use crate::support::lock;
use anyhow::Result;
use async_trait::async_trait;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio_util::task::AbortOnDropHandle;

/// An older connection would not show that the member accepts the login now.
const EXPECTED_FOR: Duration = Duration::from_secs(3);

pub(super) struct SystemNetwork {
    runtimes: HostRuntimes,
    expected: Mutex<Vec<Expected>>,
}

/// A connection that is made while the host is inspected, which saves three round trips.
struct Expected {
    from: Route,
    url: Url,
    anchors: Vec<Certificate>,
    login: Identity,
    began: Instant,
    connecting: AbortOnDropHandle<Result<GrpcClient>>,
}

impl SystemNetwork {
    pub fn new(runtimes: HostRuntimes) -> Self {
        Self { runtimes, expected: Mutex::default() }
    }

    fn take_expected(&self, from: &Route, url: &Url, anchors: &[Certificate], login: &Identity) -> Option<Expected> {
        let mut all = lock(&self.expected);
        all.retain(|expected| expected.began.elapsed() < EXPECTED_FOR);
        let fits = |expected: &Expected| {
            (&expected.from, &expected.url, &expected.login) == (from, url, login)
                && expected.anchors.iter().all(|anchor| anchors.contains(anchor))
        };
        all.iter().position(fits).map(|index| all.swap_remove(index))
    }
}

#[async_trait]
impl Network for SystemNetwork {
    fn runtime(&self, route: &Route, kind: RuntimeKind) -> Arc<dyn Runtime> {
        self.runtimes.open(route, kind)
    }

    fn host_keys(&self) -> HostKeys {
        self.runtimes.hosts.keys()
    }

    fn host_keys_for(&self, route: &Route) -> HostKeys {
        self.runtimes.hosts.keys_for(route)
    }

    async fn connect(
        &self,
        from: &Route,
        url: &Url,
        anchors: &[Certificate],
        login: Option<&Identity>,
    ) -> Result<Etcd> {
        if let Some(expected) = login.and_then(|login| self.take_expected(from, url, anchors, login))
            && let Ok(Ok(client)) = expected.connecting.await
        {
            return Ok(Arc::new(client));
        }
        Ok(Arc::new(GrpcClient::connect(&self.runtimes.hosts.get(from), url, anchors, login).await?))
    }

    fn expect_connection(&self, from: &Route, url: Url, anchors: Vec<Certificate>, login: Identity) {
        let (host, target) = (self.runtimes.hosts.get(from), (url.clone(), anchors.clone(), login.clone()));
        let connect = async move {
            let (url, anchors, login) = target;
            GrpcClient::connect(&host, &url, &anchors, Some(&login)).await
        };
        let connecting = AbortOnDropHandle::new(tokio::spawn(connect));
        let mut all = lock(&self.expected);
        all.retain(|other| (&other.from, &other.url) != (from, &url));
        all.push(Expected { from: from.clone(), url, anchors, login, began: Instant::now(), connecting });
    }

    async fn handshake(&self, from: &Route, url: &Url, login: &Identity) -> Result<Vec<u8>> {
        crate::etcd::handshake(&self.runtimes.hosts.get(from), url, login).await
    }
}
