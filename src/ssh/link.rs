//! One SSH connection to a host, reopened on demand.

use super::handshake::{self, Handler};
use super::host_key::{Accepted, Policy};
use super::login::Login;
use super::prompt::Prompt;
use super::session::{LoggedIn, Session};
use super::{BASTION, HostError, HostKeys, Ssh, Stream};
use crate::support::{boxed, duration, lock};
use anyhow::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use russh::client::Handle;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::{Semaphore, SemaphorePermit};

/// How long to wait after failed authentication, because hosts lock out a client that keeps sending a wrong password.
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(60);
/// Fewer than the ten logins at once after which a stock sshd starts to drop them.
const LOGINS_AT_ONCE: usize = 8;

/// Whether the caller knows the key of the host and of the bastion, or may trust it on first use. If not, a password
/// is sent only when `host_key` or `known_hosts_file` lists the key.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Trusted {
    pub host: bool,
    pub bastion: bool,
}

#[derive(Clone)]
pub(super) struct Failure {
    pub error: HostError,
    /// Set if a password was withheld, because a caller that trusts other keys may still authenticate.
    only_for: Option<Trusted>,
}

impl Failure {
    fn applies_to(&self, trusted: Trusted) -> bool {
        self.only_for.is_none_or(|own| own == trusted)
    }
}

impl From<HostError> for Failure {
    fn from(error: HostError) -> Self {
        Self { error, only_for: None }
    }
}

type Outcome = Result<Arc<dyn Session>, Failure>;
type Attempt = Shared<BoxFuture<'static, Outcome>>;

pub(super) struct Link {
    pub ssh: Ssh,
    /// The host key that the state or the record has from an earlier connection.
    pub first_seen: Option<String>,
    /// The host's key at the first login. Whoever shares the connection relies on it from then on.
    pub presented: OnceLock<String>,
    pub bastion: Option<Arc<Link>>,
    /// For a bastion, limits the concurrent logins to the hosts behind it.
    logins_behind: Semaphore,
    password_refused: AtomicBool,
    attempt: Mutex<Option<(Attempt, Instant)>>,
    /// When the first of the current series of failed attempts began.
    pub trying_since: Mutex<Option<Instant>>,
    /// The host has neither accepted nor refused the TCP connection yet.
    pub is_dialing: AtomicBool,
}

impl Link {
    pub fn new(ssh: Ssh, first_seen: Option<String>, bastion: Option<Arc<Link>>) -> Self {
        Self {
            ssh,
            first_seen,
            presented: OnceLock::new(),
            bastion,
            logins_behind: Semaphore::new(LOGINS_AT_ONCE),
            password_refused: AtomicBool::new(false),
            attempt: Mutex::default(),
            trying_since: Mutex::default(),
            is_dialing: AtomicBool::new(false),
        }
    }

    pub async fn session(self: &Arc<Self>, trusted: Trusted) -> Outcome {
        loop {
            match self.attempt(trusted).await {
                Err(failure) if !failure.applies_to(trusted) => {}
                outcome => return outcome,
            }
        }
    }

    /// The open connection, or an attempt to connect, which goes on in the background even if nobody awaits it.
    pub fn attempt(self: &Arc<Self>, trusted: Trusted) -> Attempt {
        let mut current = lock(&self.attempt);
        if let Some((attempt, started)) = &*current {
            let is_reusable = match attempt.peek() {
                None => true,
                Some(Ok(session)) => !session.is_closed(),
                Some(Err(failure @ Failure { error: HostError::Denied(_), .. })) => {
                    let pausing = started.elapsed() < PAUSE_AFTER_DENIAL;
                    // After the pause the password is tried again, because it may have been set on the host since.
                    self.password_refused.fetch_and(pausing, Ordering::Relaxed);
                    pausing && failure.applies_to(trusted)
                }
                Some(Err(_)) => false,
            };
            if is_reusable {
                return attempt.clone();
            }
        }
        lock(&self.trying_since).get_or_insert_with(Instant::now);
        let attempt = self.clone().connect(trusted).boxed().shared();
        tokio::spawn(attempt.clone());
        *current = Some((attempt.clone(), Instant::now()));
        attempt
    }

    pub fn disconnect(&self) {
        lock(&self.attempt).take_if(|(attempt, _)| attempt.peek().is_some_and(Result::is_ok));
    }

    /// For how long to try, and how often.
    pub fn retries(&self) -> (Duration, Duration) {
        (
            parse_duration(&self.ssh.retry_timeout),
            parse_duration(&self.ssh.retry_interval).max(Duration::from_millis(50)),
        )
    }

    async fn connect(self: Arc<Self>, trusted: Trusted) -> Outcome {
        let limit = Some(parse_duration(&self.ssh.connection_timeout))
            .filter(|limit| !limit.is_zero())
            .unwrap_or(Duration::from_secs(30));
        let timed_out =
            || HostError::Unreachable(format!("{} does not answer SSH within {limit:?}", self.ssh.endpoint()));
        tokio::time::timeout(limit, self.log_in(trusted)).await.map_err(|_| timed_out())?
    }

    #[boxed]
    async fn log_in(&self, trusted: Trusted) -> Outcome {
        let policy = Policy::new(&self.ssh, self.presented.get().or(self.first_seen.as_ref()))?;
        let bastion = match &self.bastion {
            Some(bastion) => {
                let session = bastion.session(Trusted { host: trusted.bastion, bastion: false }).await;
                Some(session.map_err(|failure| Failure { only_for: failure.only_for.map(|_| trusted), ..failure })?)
            }
            None => None,
        };
        let mut opened = self.open(bastion.as_deref(), &policy).await?;
        let may_send_password = trusted.host || self.first_seen.is_some() || opened.accepted.by_settings;
        let mut login = Login::new(&self.ssh, may_send_password, &self.password_refused).await?;
        let only_for = login.password_withheld.then_some(trusted);
        let (handle, key) = loop {
            let Opened { handle, accepted, permit } = opened;
            if let Some(handle) = login.continue_on(handle).await.map_err(|error| Failure { error, only_for })? {
                break (handle, accepted.key);
            }
            drop(permit);
            // The next connection must present the key that this one did.
            opened = self.open(bastion.as_deref(), &Policy::new(&self.ssh, accepted.key.as_ref())?).await?;
        };
        *lock(&self.trying_since) = None;
        tracing::debug!("opened an SSH connection to {}", self.ssh.endpoint());
        let of_bastion = bastion.iter().flat_map(|session| session.keys());
        let mut keys: HostKeys = of_bastion.map(|(name, key)| (format!("{BASTION}{name}"), key)).collect();
        if let Some(key) = key {
            self.presented.set(key.clone()).ok();
            keys.insert(self.ssh.endpoint(), key);
        }
        Ok(Arc::new(LoggedIn { handle, keys, ssh: self.ssh.without_secrets(), shells: Default::default() })
            as Arc<dyn Session>)
    }

    /// Asks for a host certificate if a CA is known, and otherwise for a plain key. If that fails, it may connect again
    /// and ask for the other: a host may have only certificates, or an invalid certificate and a known plain key.
    async fn open(&self, bastion: Option<&dyn Session>, policy: &Policy) -> Result<Opened<'_>, HostError> {
        let (endpoint, mut certificates, mut earlier) = (self.ssh.endpoint(), policy.has_authorities(), None);
        loop {
            self.is_dialing.store(true, Ordering::Relaxed);
            let dialed = self.dial(bastion).await;
            self.is_dialing.store(false, Ordering::Relaxed);
            let stream = dialed?;
            let permit = match &self.bastion {
                Some(bastion) => bastion.logins_behind.acquire().await.ok(),
                None => None,
            };
            match (handshake::run(stream, &endpoint, policy, certificates).await, earlier) {
                (Ok((handle, accepted)), _) => return Ok(Opened { handle, accepted, permit }),
                (Err(failed), None) if failed.worth_retrying => earlier = Some(failed.error),
                // The earlier error, about the certificate, is the more useful one.
                (Err(handshake::Failed { error: HostError::Denied(_), .. }), Some(error)) if !certificates => {
                    return Err(error);
                }
                (Err(failed), _) => return Err(failed.error),
            }
            certificates = !certificates;
        }
    }

    async fn dial(&self, bastion: Option<&dyn Session>) -> Result<Box<dyn Stream>, HostError> {
        let (host, port) = (self.ssh.host_name(), self.ssh.port.unwrap_or(22));
        let unreachable =
            |cause: String| HostError::Unreachable(format!("{} does not answer SSH: {cause}", self.ssh.endpoint()));
        match bastion.zip(self.bastion.as_ref()) {
            Some((session, link)) => session.tcp(host, port).await.map_err(|error| match error {
                HostError::Closed(_) => {
                    unreachable(format!("the bastion {} cannot connect to it", link.ssh.endpoint()))
                }
                other => other,
            }),
            None => match tokio::net::TcpStream::connect((host, port)).await {
                Ok(stream) => Ok(Box::new(Prompt::new(stream))),
                Err(error) => Err(unreachable(error.to_string())),
            },
        }
    }
}

/// A connection whose host key is accepted, before the login.
struct Opened<'a> {
    handle: Handle<Handler>,
    accepted: Accepted,
    /// One of the bastion's `LOGINS_AT_ONCE`.
    permit: Option<SemaphorePermit<'a>>,
}

fn parse_duration(setting: &Option<String>) -> Duration {
    setting.as_deref().and_then(|text| duration::parse(text).ok()).unwrap_or_default()
}
