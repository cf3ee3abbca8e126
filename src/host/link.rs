//! One SSH connection to a host, reopened on demand.

use super::host_key::Policy;
use super::prompt::Prompt;
use super::session::{LoggedIn, Session};
use super::{BASTION, HostError, HostKeys, Ssh, Stream, login};
use crate::support::{boxed, duration, lock};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use russh::client;
use russh::keys::{PublicKey, PublicKeyOrCertificate};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

/// Hosts lock out a client that keeps sending a wrong password.
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(60);
/// Fewer than the ten logins at once after which a stock sshd starts to drop them.
const LOGINS_AT_ONCE: usize = 8;

/// Whether the caller knows each key, or may trust it on first use. Otherwise only the SSH settings can vouch for the
/// key, and unless they do, no password is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Trusted {
    pub host: bool,
    pub bastion: bool,
}

#[derive(Clone)]
pub(super) struct Failure {
    pub error: HostError,
    /// Set if a password was withheld, since a caller who trusts other keys may still get in.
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
    ssh: Ssh,
    pub first_seen: Option<String>,
    /// The host's key at the first login. Whoever shares the connection relies on it from then on.
    pub presented: OnceLock<String>,
    pub bastion: Option<Arc<Link>>,
    logins_behind: Semaphore,
    attempt: Mutex<Option<(Attempt, Instant)>>,
    /// When we began trying, if no login has succeeded since.
    pub trying_since: Mutex<Option<Instant>>,
}

impl Link {
    pub fn new(ssh: Ssh, first_seen: Option<String>, bastion: Option<Arc<Link>>) -> Self {
        Self {
            ssh,
            first_seen,
            presented: OnceLock::new(),
            bastion,
            logins_behind: Semaphore::new(LOGINS_AT_ONCE),
            attempt: Mutex::default(),
            trying_since: Mutex::default(),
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

    /// The standing connection, or an attempt at one that runs whether or not anybody waits for it.
    pub fn attempt(self: &Arc<Self>, trusted: Trusted) -> Attempt {
        let mut current = lock(&self.attempt);
        if let Some((attempt, started)) = &*current {
            let stands = match attempt.peek() {
                None => true,
                Some(Ok(session)) => !session.is_closed(),
                Some(Err(failure @ Failure { error: HostError::Denied(_), .. })) => {
                    failure.applies_to(trusted) && started.elapsed() < PAUSE_AFTER_DENIAL
                }
                Some(Err(_)) => false,
            };
            if stands {
                return attempt.clone();
            }
        }
        lock(&self.trying_since).get_or_insert_with(Instant::now);
        let attempt = self.clone().connect(trusted).boxed().shared();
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

    async fn connect(self: Arc<Self>, trusted: Trusted) -> Outcome {
        let limit = Some(span(&self.ssh.connection_timeout))
            .filter(|limit| !limit.is_zero())
            .unwrap_or(Duration::from_secs(30));
        let late = || HostError::Silent(format!("{} does not answer SSH within {limit:?}", self.ssh.endpoint()));
        tokio::time::timeout(limit, self.log_in(trusted)).await.map_err(|_| late())?
    }

    #[boxed]
    async fn log_in(&self, trusted: Trusted) -> Outcome {
        let endpoint = self.ssh.endpoint();
        let silent =
            |error: &dyn std::fmt::Display| HostError::Silent(format!("{endpoint} does not answer SSH: {error}"));
        let policy = Policy::new(&self.ssh, self.presented.get().or(self.first_seen.as_ref()))?;
        let may_send_password = trusted.host || self.first_seen.is_some() || policy.has_configured_keys();
        let (host, port) = (self.ssh.host(), self.ssh.port.unwrap_or(22));
        let mut keys = HostKeys::new();
        let (stream, _turn): (Box<dyn Stream>, _) = match &self.bastion {
            Some(bastion) => {
                let session = bastion.session(Trusted { host: trusted.bastion, bastion: false }).await;
                let session =
                    session.map_err(|failure| Failure { only_for: failure.only_for.map(|_| trusted), ..failure })?;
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
        let withheld = self.ssh.password.is_some() && !may_send_password;
        login::log_in(&mut handle, &self.ssh, may_send_password)
            .await
            .map_err(|error| Failure { error, only_for: withheld.then_some(trusted) })?;
        *lock(&self.trying_since) = None;
        tracing::debug!("opened an SSH connection to {endpoint}");
        if let Some(key) = presented.flatten() {
            self.presented.set(key.clone()).ok();
            keys.insert(endpoint, key);
        }
        Ok(Arc::new(LoggedIn { handle, keys, ssh: self.ssh.without_secrets() }) as Arc<dyn Session>)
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
