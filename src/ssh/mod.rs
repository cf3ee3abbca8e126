//! Byte streams to a host's sockets, ports and shells: direct, or through one SSH connection for each host.

mod algorithms;
mod config_file;
mod credential;
mod handshake;
mod host_certificate;
mod host_key;
mod known_hosts;
mod link;
mod local;
mod login;
mod pool;
mod private_key;
mod prompt;
mod route;
mod session;
mod shell;
#[cfg(test)]
mod tests;

pub use credential::parse_certificate;
pub use known_hosts::parse_host_keys;
pub use pool::Pool;
pub use private_key::{KeyError, parse_private_key};
pub use route::{HostKeyCheck, Route, Ssh};
pub use shell::{Output, OutputTooLarge};

use crate::support::lock;
use anyhow::Result;
use link::{Link, Trusted};
use session::Session;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};

use tokio::time::Instant;

/// The key that each `address:port` presented when it was first seen.
pub type HostKeys = BTreeMap<String, String>;
/// The prefix of a bastion's entry in `HostKeys`.
const BASTION: &str = "bastion ";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Debug, thiserror::Error)]
pub enum HostError {
    /// The host or the network is down, so a later attempt may succeed.
    #[error("{0}")]
    Unreachable(String),
    /// Authentication, host key verification or a permission failed. Retrying is useless until a setting changes.
    #[error("{0}")]
    Denied(String),
    /// The host is there, but nothing listens on the port.
    #[error("nothing answers on {0}")]
    Closed(String),
}

/// One resource's view of the pool, with the host keys that it knows.
#[derive(Clone)]
pub struct Hosts {
    pool: Arc<Pool>,
    keys: Arc<Mutex<HostKeys>>,
}

impl Hosts {
    pub fn new(pool: &Arc<Pool>, keys: HostKeys) -> Self {
        Self { pool: pool.clone(), keys: Arc::new(keys.into()) }
    }

    pub fn get(&self, route: &Route) -> Host {
        Host { route: route.clone(), hosts: self.clone() }
    }

    /// The keys that were known at the start, and those that were seen since.
    pub fn keys(&self) -> HostKeys {
        lock(&self.keys).clone()
    }

    /// The known keys that this route may need. The resource's own win over those from the cluster's record.
    pub fn keys_for(&self, route: &Route) -> HostKeys {
        let own = lock(&self.keys);
        let known = route.recorded_keys.iter().flatten().chain(own.iter());
        known.filter(|(name, _)| route.may_need_key(name)).map(|(name, key)| (name.clone(), key.clone())).collect()
    }
}

#[derive(Clone)]
pub struct Host {
    pub route: Route,
    hosts: Hosts,
}

impl Host {
    /// Logs in, trying as long as the retry settings say.
    pub async fn reach(&self) -> Result<(), HostError> {
        let Some((link, _)) = self.link() else { return Ok(()) };
        let (time_limit, interval) = link.retries();
        let deadline = Instant::now() + time_limit;
        loop {
            match self.session().await {
                Err(HostError::Unreachable(_)) if Instant::now() + interval < deadline => {
                    tokio::time::sleep(interval).await
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// For how long this process has been failing to connect.
    pub fn unreachable_for(&self) -> Duration {
        self.link().and_then(|(link, _)| *lock(&link.trying_since)).map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn is_silent(&self) -> bool {
        self.link().is_some_and(|(link, _)| link.is_dialing.load(Ordering::Relaxed))
    }

    pub fn time_limit(&self) -> Duration {
        self.link().map_or(Duration::ZERO, |(link, _)| link.retries().0)
    }

    /// Whether a connection is open now. If not, one is tried in the background.
    pub fn is_connected(&self) -> bool {
        self.check_settings().is_ok()
            && self.link().is_none_or(|(link, trusted)| link.attempt(trusted).peek().is_some_and(Result::is_ok))
    }

    fn check_settings(&self) -> Result<(), HostError> {
        self.route
            .ssh
            .iter()
            .try_for_each(|ssh| self.hosts.pool.check_known(ssh).and_then(|()| self.hosts.pool.complete(ssh).map(drop)))
    }

    /// Drops a connection that has stopped answering.
    pub fn disconnect(&self) {
        self.link().iter().for_each(|(link, _)| link.disconnect());
    }

    /// Looked up at each use, because the resource may have learned the host's key through another login since.
    fn link(&self) -> Option<(Arc<Link>, Trusted)> {
        let ssh = self.route.ssh.as_ref()?;
        let (pool, known) = (&self.hosts.pool, self.hosts.keys_for(&self.route));
        // Settings that cannot be completed fail in `check_settings`, before the link is used.
        Some(pool.link(pool.complete(ssh).unwrap_or_else(|_| ssh.clone()), &known, self.route.recorded_keys.is_none()))
    }

    /// None if the host is the machine that the provider runs on.
    async fn session(&self) -> Result<Option<Arc<dyn Session>>, HostError> {
        self.check_settings()?;
        while let Some((link, trusted)) = self.link() {
            let session = link.session(trusted).await.map_err(|failure| failure.error)?;
            // Another login may have shown a different key while this one was under way.
            if self.link().is_some_and(|(current, _)| Arc::ptr_eq(&current, &link)) {
                if self.route.recorded_keys.is_none() {
                    lock(&self.hosts.keys).extend(session.keys());
                }
                return Ok(Some(session));
            }
        }
        Ok(None)
    }

    async fn any_session(&self) -> Result<Arc<dyn Session>, HostError> {
        Ok(self.session().await?.unwrap_or_else(|| self.hosts.pool.local.clone()))
    }

    /// Connects from the host, so that only hosts need reach etcd's ports.
    pub async fn tcp(&self, address: &str, port: u16) -> Result<Box<dyn Stream>, HostError> {
        self.any_session().await?.tcp(address, port).await
    }

    /// None if the socket cannot be opened. OpenSSH gives the same answer for a forward that it forbids.
    pub async fn unix(&self, path: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        self.any_session().await?.unix(path).await
    }

    pub fn uses_sudo(&self) -> bool {
        self.link().is_some_and(|(link, _)| link.ssh.sudo == Some(true))
    }

    /// None if the host is the machine that the provider runs on.
    pub fn login_name(&self) -> Option<String> {
        self.link().map(|(link, _)| link.ssh.login_name().into())
    }

    pub async fn port_is_open(&self, address: &str, port: u16) -> Result<bool, HostError> {
        match tokio::time::timeout(Duration::from_secs(2), self.tcp(address, port)).await {
            Ok(Ok(_)) => Ok(true),
            Ok(Err(HostError::Closed(_))) | Err(_) => Ok(false),
            Ok(Err(error)) => Err(error),
        }
    }
}
