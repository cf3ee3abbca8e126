//! Tries the private key, the password and the agent's keys, in that order.
//!
//! sshd closes a connection after `MaxAuthTries` refusals, so one login may take several connections.

use super::credential::{Agent, Answer, Credential, parse_certificate};
use super::handshake::Handler;
use super::private_key::{KeyError, parse_private_key};
use super::{HostError, Ssh};
use crate::support::{boxed, join};
use anyhow::Result;
use russh::MethodSet;
use russh::client::Handle;
use russh::keys::Certificate;
use russh::keys::agent::AgentIdentity;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(super) struct Login<'a> {
    ssh: &'a Ssh,
    certificate: Option<Certificate>,
    untried: Vec<Credential>,
    refused: Vec<Credential>,
    /// Asked only once the configured credentials have failed.
    agent: Option<Agent>,
    agent_asked: bool,
    key_needs_passphrase: bool,
    pub password_withheld: bool,
    /// Outlives this login, because hosts lock out a client that keeps sending a wrong password.
    password_refused: &'a AtomicBool,
}

impl<'a> Login<'a> {
    pub async fn new(
        ssh: &'a Ssh,
        may_send_password: bool,
        password_refused: &'a AtomicBool,
    ) -> Result<Self, HostError> {
        let mut login = Self {
            ssh,
            certificate: ssh
                .certificate
                .as_deref()
                .map(parse_certificate)
                .transpose()
                .map_err(|cause| failed(ssh, cause))?,
            untried: vec![],
            refused: vec![],
            agent: None,
            agent_asked: false,
            key_needs_passphrase: false,
            password_withheld: ssh.password.is_some() && !may_send_password,
            password_refused,
        };
        if let Some(text) = ssh.private_key.clone() {
            let passphrase = ssh.private_key_passphrase.clone();
            // Decrypting a key is slow by design.
            let parsed = tokio::task::spawn_blocking(move || parse_private_key(&text.0, passphrase.as_ref())).await;
            match parsed.unwrap_or(Err(KeyError::Damaged)).map(Arc::new) {
                Ok(key) => {
                    let certified =
                        login.certificate.clone().map(|own| Credential::Certificate(key.clone(), own.into()));
                    login.untried.extend(certified.into_iter().chain([Credential::Key(key)]));
                }
                Err(KeyError::Locked) => login.key_needs_passphrase = true,
                Err(error) => return Err(failed(ssh, error)),
            }
        }
        // As in OpenSSH, a file that holds no usable key is skipped. It may be the public half of a key in the agent.
        for text in ssh.identity_files.clone() {
            let passphrase = ssh.private_key_passphrase.clone();
            match tokio::task::spawn_blocking(move || parse_private_key(&text.0, passphrase.as_ref())).await {
                Ok(Ok(key)) => login.untried.push(Credential::Key(key.into())),
                Ok(Err(KeyError::Locked)) => login.key_needs_passphrase = true,
                _ => {}
            }
        }
        if let Some(password) = ssh.password.clone().filter(|_| may_send_password) {
            let list = if password_refused.load(Ordering::Relaxed) { &mut login.refused } else { &mut login.untried };
            list.push(Credential::Password(password));
        }
        Ok(login)
    }

    /// Returns the connection once it is authenticated, or None if the caller must open a new one and call again.
    /// Each None uses up at least one credential, so the caller's loop ends.
    #[boxed]
    pub async fn continue_on(&mut self, mut handle: Handle<Handler>) -> Result<Option<Handle<Handler>>, HostError> {
        let (mut methods, mut partly_accepted, refused_before) = (None, vec![], self.refused.len());
        loop {
            let Some(credential) = self.next(methods.as_ref()).await else {
                return Err(self.failure(methods.as_ref(), !partly_accepted.is_empty()));
            };
            match credential.offer(&mut handle, self.ssh.login_name(), methods.as_ref(), self.agent.as_mut()).await {
                Answer::Accepted => return Ok(Some(handle)),
                Answer::Partial(allowed) => {
                    methods = Some(allowed);
                    partly_accepted.push(credential);
                }
                Answer::Refused(allowed) => {
                    methods = Some(allowed);
                    self.note_refusal(credential);
                }
                Answer::Unsigned => self.note_refusal(credential),
                Answer::Unanswerable => break self.note_refusal(credential),
                // The last refusal that sshd allows comes as a closed connection, so a password that was sent counts
                // as refused. A key can safely be offered again, unless it was the first on this connection.
                Answer::Closed => match credential {
                    Credential::Password(_) => break self.note_refusal(credential),
                    Credential::None if self.refused.len() > refused_before => break,
                    _ if self.refused.len() > refused_before => break self.untried.insert(0, credential),
                    _ => match (&mut handle).await {
                        Ok(()) | Err(russh::Error::NoAuthMethod) if !matches!(credential, Credential::None) => {
                            break self.note_refusal(credential);
                        }
                        _ => {
                            let endpoint = self.ssh.endpoint();
                            return Err(HostError::Unreachable(format!(
                                "{endpoint} closed the SSH connection during authentication"
                            )));
                        }
                    },
                },
            }
        }
        self.ask_agent().await;
        if self.untried.is_empty() {
            return Err(self.failure(None, !partly_accepted.is_empty()));
        }
        self.untried.splice(..0, partly_accepted);
        Ok(None)
    }

    /// The first untried credential of a method that the host allows.
    async fn next(&mut self, methods: Option<&MethodSet>) -> Option<Credential> {
        let allowed = |credential: &Credential| methods.is_none_or(|methods| credential.is_among(methods));
        if !self.untried.iter().any(allowed) {
            self.ask_agent().await;
        }
        let index = self.untried.iter().position(allowed)?;
        // A password is sent by `password` or by `keyboard-interactive`, so first ask which the host allows.
        let must_ask = methods.is_none() && matches!(self.untried[index], Credential::Password(_));
        Some(if must_ask { Credential::None } else { self.untried.remove(index) })
    }

    async fn ask_agent(&mut self) {
        if std::mem::replace(&mut self.agent_asked, true) {
            return;
        }
        let Ok(mut agent) = Agent::connect_env().await else { return };
        let held = agent.request_identities().await.unwrap_or_default();
        let certificate = self.certificate.clone().filter(|_| !held.is_empty());
        let configured =
            certificate.map(|certificate| AgentIdentity::Certificate { certificate, comment: String::new() });
        self.untried.extend(configured.into_iter().chain(held).map(|identity| Credential::AgentKey(identity.into())));
        self.agent = Some(agent);
    }

    fn note_refusal(&mut self, credential: Credential) {
        match credential {
            Credential::None => return,
            Credential::Password(_) => self.password_refused.store(true, Ordering::Relaxed),
            _ => {}
        }
        self.refused.push(credential);
    }

    fn failure(&self, methods: Option<&MethodSet>, partly_accepted: bool) -> HostError {
        let name = |credential: &Credential| match credential {
            Credential::None => None,
            Credential::Certificate(..) => Some("the certificate"),
            Credential::Key(_) => Some("the private key"),
            Credential::Password(_) => Some("the password"),
            Credential::AgentKey(_) => Some("the SSH agent's keys"),
        };
        let mut refused: Vec<_> = self.refused.iter().filter_map(name).collect();
        refused.dedup();
        let mut causes = vec![];
        if self.password_withheld {
            causes.push(
                "The password was withheld because the host's key is not known. Set host_key or known_hosts_file in the ssh block"
                    .into(),
            );
        }
        if self.key_needs_passphrase {
            causes.push(KeyError::Locked.to_string());
        }
        if partly_accepted {
            causes.push("The host accepted one credential, but its AuthenticationMethods demand another".into());
        }
        if let Some(methods) = methods.filter(|_| partly_accepted || !self.untried.is_empty()) {
            causes
                .push(format!("The host allows only these methods: {}", join(methods.iter().map(<&str>::from), ", ")));
        }
        if !refused.is_empty() {
            causes.push(format!(
                "The host refused {}. Check user and the credentials in the ssh block",
                refused.join(" and ")
            ));
        }
        if causes.is_empty() {
            causes.push(
                "No credentials were found. Set private_key or password in an ssh block, or start an SSH agent".into(),
            );
        }
        failed(self.ssh, causes.join(". "))
    }
}

fn failed(ssh: &Ssh, cause: impl std::fmt::Display) -> HostError {
    HostError::Denied(format!("SSH authentication failed for {}@{}. {cause}", ssh.login_name(), ssh.endpoint()))
}
