//! Byte streams to a host's sockets and ports: direct, or through one SSH connection a host.

mod host_key;
mod link;
pub mod login;
mod prompt;
mod route;
mod session;

pub use host_key::parse_host_keys;
pub use link::Pool;
pub use route::{HostKeyCheck, Route, Ssh};

use crate::support::{authority, lock};
use link::Link;
use session::Session;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::Instant;

/// The key that each `address:port` presented when it was first seen.
pub type HostKeys = BTreeMap<String, String>;
/// Comes before the name of a bastion's key.
const BASTION: &str = "bastion ";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Debug, thiserror::Error)]
pub enum HostError {
    /// May pass: the host is down, or the network is.
    #[error("{0}")]
    Silent(String),
    /// Lasts until somebody changes a setting: a wrong key, login or permission.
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
        let link = route.ssh.as_ref().map(|ssh| self.pool.link(ssh, &lock(&self.keys)));
        Host { route: route.clone(), link, keys: self.keys.clone() }
    }

    /// Those that were known, and those met since.
    pub fn keys(&self) -> HostKeys {
        lock(&self.keys).clone()
    }
}

#[derive(Clone)]
pub struct Host {
    pub route: Route,
    link: Option<Arc<Link>>,
    keys: Arc<Mutex<HostKeys>>,
}

impl Host {
    /// Logs in, trying as long as the retry settings say.
    pub async fn reach(&self) -> Result<(), HostError> {
        let Some(link) = &self.link else { return Ok(()) };
        let (patience, interval) = link.retries();
        let deadline = Instant::now() + patience;
        loop {
            match self.session(link).await {
                Err(HostError::Silent(_)) if Instant::now() + interval < deadline => tokio::time::sleep(interval).await,
                outcome => return outcome.map(drop),
            }
        }
    }

    /// For how long this process has been trying in vain to log in.
    pub fn silent_for(&self) -> Duration {
        self.link.as_ref().and_then(|link| *lock(&link.trying_since)).map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn patience(&self) -> Duration {
        self.link.as_ref().map_or(Duration::ZERO, |link| link.retries().0)
    }

    /// Whether a connection stands right now. If not, one is tried in the background.
    pub fn is_connected(&self) -> bool {
        self.link.as_ref().is_none_or(|link| link.attempt().peek().is_some_and(Result::is_ok))
    }

    /// Drops a connection that has stopped answering.
    pub fn hang_up(&self) {
        self.link.iter().for_each(|link| link.hang_up());
    }

    async fn session(&self, link: &Arc<Link>) -> Result<Arc<dyn Session>, HostError> {
        let session = link.attempt().await?;
        lock(&self.keys).extend(session.keys());
        Ok(session)
    }

    /// Connects from the host, so that only hosts need reach etcd's ports.
    pub async fn tcp(&self, address: &str, port: u16) -> Result<Box<dyn Stream>, HostError> {
        match &self.link {
            Some(link) => self.session(link).await?.tcp(address, port).await,
            None => match TcpStream::connect((address, port)).await {
                Ok(stream) => {
                    stream.set_nodelay(true).ok();
                    Ok(Box::new(stream))
                }
                Err(_) => Err(HostError::Closed(authority(address, port))),
            },
        }
    }

    pub async fn unix(&self, path: &str) -> Result<Box<dyn Stream>, HostError> {
        match &self.link {
            Some(link) => self.session(link).await?.unix(path).await,
            None => match UnixStream::connect(path).await {
                Ok(stream) => Ok(Box::new(stream)),
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(HostError::Denied(format!(
                    "this user may not open {path}. Add the user to the docker group, and log in again"
                ))),
                Err(error) => {
                    Err(HostError::Silent(format!("cannot open {path}: {error}. Start Docker, or set DOCKER_HOST")))
                }
            },
        }
    }

    pub async fn port_is_open(&self, address: &str, port: u16) -> Result<bool, HostError> {
        match tokio::time::timeout(Duration::from_secs(2), self.tcp(address, port)).await {
            Ok(Ok(_)) => Ok(true),
            Ok(Err(HostError::Closed(_))) | Err(_) => Ok(false),
            Ok(Err(error)) => Err(error),
        }
    }
}
