//! Offers one key, certificate or password to a host.

use super::handshake::Handler;
use crate::support::{Secret, boxed, tidy_lines};
use anyhow::Result;
use russh::client::{AuthResult, Handle, KeyboardInteractiveAuthResponse};
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{Certificate, HashAlg, PrivateKey, PrivateKeyWithHashAlg};
use russh::{AgentAuthError, MethodKind, MethodSet};
use std::sync::Arc;

pub(super) type Agent = AgentClient<tokio::net::UnixStream>;

pub fn parse_certificate(text: &str) -> Result<Certificate, String> {
    Certificate::from_openssh(&tidy_lines(text))
        .map_err(|_| "certificate is not an OpenSSH user certificate. Give the content of the -cert.pub file".into())
}

pub(super) enum Credential {
    /// The method `none`, to which a host answers with the methods that it allows.
    None,
    Certificate(Arc<PrivateKey>, Box<Certificate>),
    Key(Arc<PrivateKey>),
    Password(Secret),
    AgentKey(Box<AgentIdentity>),
}

pub(super) enum Answer {
    Accepted,
    /// Accepted, but the host wants one of these methods too.
    Partial(MethodSet),
    /// With the methods that the host allows.
    Refused(MethodSet),
    /// The agent would not sign.
    Unsigned,
    /// The host asks a question that the provider cannot answer, so this connection is of no more use.
    Unanswerable,
    Closed,
}

impl From<Result<AuthResult, russh::Error>> for Answer {
    fn from(result: Result<AuthResult, russh::Error>) -> Self {
        match result {
            Ok(AuthResult::Success) => Self::Accepted,
            // That is how russh reports a connection that closed before the answer.
            Ok(AuthResult::Failure { remaining_methods, .. }) if remaining_methods.is_empty() => Self::Closed,
            Ok(AuthResult::Failure { remaining_methods, partial_success: true }) => Self::Partial(remaining_methods),
            Ok(AuthResult::Failure { remaining_methods, .. }) => Self::Refused(remaining_methods),
            Err(_) => Self::Closed,
        }
    }
}

impl Credential {
    pub fn is_among(&self, methods: &MethodSet) -> bool {
        match self {
            Self::Password(_) => {
                methods.contains(&MethodKind::Password) || methods.contains(&MethodKind::KeyboardInteractive)
            }
            _ => methods.contains(&MethodKind::PublicKey),
        }
    }

    /// `methods` are those that the host allows, once it has said so.
    #[boxed]
    pub async fn offer(
        &self,
        handle: &mut Handle<Handler>,
        user: &str,
        methods: Option<&MethodSet>,
        agent: Option<&mut Agent>,
    ) -> Answer {
        match self {
            Self::None => handle.authenticate_none(user).await.into(),
            Self::Certificate(key, certificate) => {
                let key = PrivateKeyWithHashAlg::new(key.clone(), hash_for(handle, key.algorithm().is_rsa()).await);
                handle.authenticate_openssh_cert(user, key, (**certificate).clone()).await.into()
            }
            Self::Key(key) => {
                let key = PrivateKeyWithHashAlg::new(key.clone(), hash_for(handle, key.algorithm().is_rsa()).await);
                // Signing at once saves the round trip of asking whether the host accepts the key.
                handle.authenticate_publickey_direct(user, key).await.into()
            }
            Self::Password(password) if methods.is_none_or(|methods| methods.contains(&MethodKind::Password)) => {
                handle.authenticate_password(user, &password.0).await.into()
            }
            Self::Password(password) => keyboard_interactive(handle, user, password).await.unwrap_or(Answer::Closed),
            Self::AgentKey(identity) => match agent {
                Some(agent) => with_agent(handle, user, identity, agent).await,
                None => Answer::Unsigned,
            },
        }
    }
}

async fn hash_for(handle: &Handle<Handler>, is_rsa: bool) -> Option<HashAlg> {
    match is_rsa {
        true => handle.best_supported_rsa_hash().await.ok().flatten().unwrap_or(Some(HashAlg::Sha256)),
        false => None,
    }
}

/// Answers one prompt only, since a second asks for something else.
async fn keyboard_interactive(
    handle: &mut Handle<Handler>,
    user: &str,
    password: &Secret,
) -> Result<Answer, russh::Error> {
    let mut unsent = Some(password.0.clone());
    let mut reply = handle.authenticate_keyboard_interactive_start(user, None).await?;
    loop {
        match reply {
            KeyboardInteractiveAuthResponse::Success => return Ok(Answer::Accepted),
            KeyboardInteractiveAuthResponse::Failure { remaining_methods, partial_success } => {
                return Ok(Ok(AuthResult::Failure { remaining_methods, partial_success }).into());
            }
            KeyboardInteractiveAuthResponse::InfoRequest { prompts, .. } => {
                let Some(answers) = prompts.iter().map(|_| unsent.take()).collect() else {
                    return Ok(Answer::Unanswerable);
                };
                reply = handle.authenticate_keyboard_interactive_respond(answers).await?;
            }
        }
    }
}

async fn with_agent(handle: &mut Handle<Handler>, user: &str, identity: &AgentIdentity, agent: &mut Agent) -> Answer {
    let result = match identity {
        AgentIdentity::PublicKey { key, .. } => {
            let hash = hash_for(handle, key.algorithm().is_rsa()).await;
            handle.authenticate_publickey_with(user, key.clone(), hash, agent).await
        }
        AgentIdentity::Certificate { certificate, .. } => {
            let hash = hash_for(handle, certificate.algorithm().is_rsa()).await;
            handle.authenticate_certificate_with(user, certificate.clone(), hash, agent).await
        }
    };
    match result {
        Ok(result) => Ok(result).into(),
        Err(AgentAuthError::Key(_)) => Answer::Unsigned,
        Err(AgentAuthError::Send(_)) => Answer::Closed,
    }
}
