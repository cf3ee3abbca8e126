//! SSH connections: one for each host and login, shared by everything in the process and reopened on demand.

use super::host_key::Policy;
use super::prompt::Prompt;
use super::session::{LoggedIn, Session};
use super::{BASTION, HostError, HostKeys, Ssh, Stream, login};
use crate::support::{duration, lock};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use russh::client;
use russh::keys::{PublicKey, PublicKeyOrCertificate};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

/// Hosts lock out a client that keeps sending a wrong password.
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(60);
/// Fewer than the ten logins at once after which a stock sshd starts to drop them.
const LOGINS_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Pool {
    /// The provider's own `ssh` block. It is merged only here, so its secrets never reach a state.
    defaults: OnceLock<Ssh>,
    links: Mutex<HashMap<Ssh, Vec<Arc<Link>>>>,
}

impl Pool {
    pub fn set_defaults(&self, defaults: Ssh) {
        self.defaults.set(Ssh { address: None, ..defaults }).ok();
    }

    pub(super) fn link(&self, ssh: &Ssh, known: &HostKeys) -> Arc<Link> {
        let ssh = ssh.clone().or(self.defaults.get().unwrap_or(&Ssh::default()));
        let bastion =
            ssh.jump().map(|jump| self.find_or_add(&jump, known.get(&format!("{BASTION}{}", jump.endpoint())), None));
        self.find_or_add(&ssh, known.get(&ssh.endpoint()), bastion)
    }

    fn find_or_add(&self, ssh: &Ssh, first_seen: Option<&String>, bastion: Option<Arc<Link>>) -> Arc<Link> {
        let ssh = ssh.clone().with_defaults();
        let mut links = lock(&self.links);
        let links = links.entry(ssh.clone()).or_default();
        let fits = |link: &&Arc<Link>| {
            link.bastion.as_ref().map(Arc::as_ptr) == bastion.as_ref().map(Arc::as_ptr)
                && match (first_seen, link.presented.get()) {
                    (Some(expected), Some(presented)) if expected == presented => true,
                    (None, Some(_)) => true,
                    _ => link.first_seen.as_ref() == first_seen,
                }
        };
        if let Some(link) = links.iter().find(fits) {
            return link.clone();
        }
        let link = Arc::new(Link {
            ssh,
            first_seen: first_seen.cloned(),
            presented: OnceLock::new(),
            bastion,
            logins_behind: Semaphore::new(LOGINS_AT_ONCE),
            attempt: Mutex::default(),
            trying_since: Mutex::default(),
        });
        links.push(link.clone());
        link
    }
}

type Attempt = Shared<BoxFuture<'static, Result<Arc<dyn Session>, HostError>>>;

pub(super) struct Link {
    ssh: Ssh,
    first_seen: Option<String>,
    presented: OnceLock<String>,
    bastion: Option<Arc<Link>>,
    logins_behind: Semaphore,
    attempt: Mutex<Option<(Attempt, Instant)>>,
    /// When we began trying, if no login has succeeded since.
    pub trying_since: Mutex<Option<Instant>>,
}

impl Link {
    /// The standing connection, or an attempt at one that runs whether or not anybody waits for it.
    pub fn attempt(self: &Arc<Self>) -> Attempt {
        let mut current = lock(&self.attempt);
        if let Some((attempt, started)) = &*current {
            let stands = match attempt.peek() {
                None => true,
                Some(Ok(session)) => !session.is_closed(),
                Some(Err(HostError::Denied(_))) => started.elapsed() < PAUSE_AFTER_DENIAL,
                Some(Err(_)) => false,
            };
            if stands {
                return attempt.clone();
            }
        }
        lock(&self.trying_since).get_or_insert_with(Instant::now);
        let attempt = self.clone().connect().boxed().shared();
        tokio::spawn(attempt.clone());
        *current = Some((attempt.clone(), Instant::now()));
        attempt
    }

    pub fn hang_up(&self) {
        lock(&self.attempt).take_if(|(attempt, _)| attempt.peek().is_some_and(Result::is_ok));
    }

    /// For how long to try, and how often.
    pub fn retries(&self) -> (Duration, Duration) {
        (span(&self.ssh.retry_timeout), span(&self.ssh.retry_interval).max(Duration::from_millis(50)))
    }

    async fn connect(self: Arc<Self>) -> Result<Arc<dyn Session>, HostError> {
        let limit = Some(span(&self.ssh.connection_timeout))
            .filter(|limit| !limit.is_zero())
            .unwrap_or(Duration::from_secs(30));
        let late = || HostError::Silent(format!("{} does not answer SSH within {limit:?}", self.ssh.endpoint()));
        tokio::time::timeout(limit, self.log_in()).await.map_err(|_| late())?
    }

    async fn log_in(&self) -> Result<Arc<dyn Session>, HostError> {
        let endpoint = self.ssh.endpoint();
        let silent =
            |error: &dyn std::fmt::Display| HostError::Silent(format!("{endpoint} does not answer SSH: {error}"));
        let policy = Policy::new(&self.ssh, self.first_seen.as_ref().or(self.presented.get()))?;
        let (host, port) = (self.ssh.host(), self.ssh.port.unwrap_or(22));
        let mut keys = HostKeys::new();
        let (stream, _turn): (Box<dyn Stream>, _) = match &self.bastion {
            Some(bastion) => {
                let session = bastion.attempt().await?;
                keys.extend(session.keys().into_iter().map(|(name, key)| (format!("{BASTION}{name}"), key)));
                let stream = session.tcp(host, port).await.map_err(|error| match error {
                    HostError::Closed(_) => {
                        silent(&format!("the bastion {} cannot connect to it", bastion.ssh.endpoint()))
                    }
                    other => other,
                })?;
                (stream, bastion.logins_behind.acquire().await.ok())
            }
            None => {
                let stream = tokio::net::TcpStream::connect((host, port)).await.map_err(|error| silent(&error))?;
                (Box::new(Prompt::new(stream)), None)
            }
        };
        let mut config = client::Config {
            keepalive_interval: Some(Duration::from_secs(3)),
            keepalive_max: 4,
            window_size: 4 << 20,
            ..client::Config::default()
        };
        config.preferred.key = policy.prefer(&config.preferred.key).into();
        let verdict = Arc::new(OnceLock::new());
        let connected =
            client::connect_stream(Arc::new(config), stream, Guard { policy, verdict: verdict.clone() }).await;
        let presented = verdict.get().cloned().transpose()?;
        let mut handle = connected.map_err(|error| silent(&error))?;
        login::log_in(&mut handle, &self.ssh).await?;
        *lock(&self.trying_since) = None;
        tracing::debug!("opened an SSH connection to {endpoint}");
        if let Some(key) = presented.flatten() {
            self.presented.set(key.clone()).ok();
            keys.insert(endpoint, key);
        }
        Ok(Arc::new(LoggedIn { handle, keys, ssh: self.ssh.without_secrets() }))
    }
}

fn span(setting: &Option<String>) -> Duration {
    setting.as_deref().and_then(|text| duration::parse(text).ok()).unwrap_or_default()
}

/// Judges the host's key during the key exchange, before any secret is sent.
pub(super) struct Guard {
    policy: Policy,
    verdict: Arc<OnceLock<Result<Option<String>, HostError>>>,
}

impl client::Handler for Guard {
    type Error = russh::Error;

    async fn check_server_key(&mut self, presented: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        let key = match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => key.clone(),
            PublicKeyOrCertificate::Certificate(certificate) => PublicKey::from(certificate.public_key().clone()),
        };
        let verdict = self.policy.judge(&key);
        let accepted = verdict.is_ok();
        self.verdict.set(verdict).ok();
        Ok(accepted)
    }
}
