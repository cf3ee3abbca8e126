//! Proves who we are: with a key, a password or the agent, in that order.

use super::link::Guard;
use super::{HostError, Ssh};
use crate::support::{Secret, tidy_lines};
use russh::MethodKind;
use russh::client::{AuthResult, Handle, KeyboardInteractiveAuthResponse};
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{Certificate, HashAlg, PrivateKey, PrivateKeyWithHashAlg};
use std::sync::Arc;

pub fn parse_private_key(text: &str, passphrase: Option<&Secret>) -> Result<PrivateKey, String> {
    let text = tidy_lines(text);
    let decode = |passphrase| russh::keys::decode_secret_key(&text, passphrase);
    let locked =
        |error: &russh::keys::Error| matches!(error, russh::keys::Error::KeyIsEncrypted) || text.contains("ENCRYPTED");
    match (decode(None), passphrase) {
        (Ok(key), _) => Ok(key),
        (Err(error), Some(passphrase)) if locked(&error) => decode(Some(&passphrase.0))
            .map_err(|_| "private_key_passphrase does not unlock private_key. Check the passphrase".into()),
        (Err(error), None) if locked(&error) => Err(LOCKED.into()),
        _ if text.starts_with("ssh-") || text.starts_with("ecdsa-") => {
            Err("private_key is a public key. Give the file without .pub".into())
        }
        _ if !text.contains('\n') && text.len() < 256 => {
            Err("private_key looks like a path. Give the file's content instead, as in file(\"…\")".into())
        }
        _ => Err("private_key is cut off, or not an Ed25519, ECDSA or RSA key in OpenSSH or PEM form".into()),
    }
}

pub const LOCKED: &str = "private_key is locked. Set private_key_passphrase, or load the key into an SSH agent";

pub fn parse_certificate(text: &str) -> Result<Certificate, String> {
    Certificate::from_openssh(&tidy_lines(text))
        .map_err(|_| "certificate is not an OpenSSH user certificate. Give the content of the -cert.pub file".into())
}

pub(super) async fn log_in(handle: &mut Handle<Guard>, ssh: &Ssh, may_send_password: bool) -> Result<(), HostError> {
    let (user, endpoint) = (ssh.login_name(), ssh.endpoint());
    let denied = |cause| HostError::Denied(format!("cannot log in to {endpoint}: {cause}"));
    let lost =
        |error: russh::Error| HostError::Silent(format!("{endpoint} closed the connection during the login: {error}"));
    let certificate = ssh.certificate.as_deref().map(parse_certificate).transpose().map_err(denied)?;
    let mut tried = vec![];
    if let Some(text) = ssh.private_key.clone() {
        let passphrase = ssh.private_key_passphrase.clone();
        // Unlocking is slow by design.
        let parsed = tokio::task::spawn_blocking(move || parse_private_key(&text.0, passphrase.as_ref())).await;
        match parsed.unwrap_or_else(|_| Err("private_key cannot be read".into())) {
            Ok(key) => match with_key(handle, user, key, certificate.clone()).await.map_err(lost)? {
                true => return Ok(()),
                false => tried.push("the private key".to_owned()),
            },
            Err(cause) if cause == LOCKED => tried.push(format!("no key ({cause})")),
            Err(cause) => return Err(denied(cause)),
        }
    }
    if let Some(password) = ssh.password.as_ref().filter(|_| may_send_password) {
        if with_password(handle, user, &password.0).await.map_err(lost)? {
            return Ok(());
        }
        tried.push("the password".into());
    }
    match with_agent(handle, user, certificate).await {
        Some(true) => return Ok(()),
        Some(false) => tried.push("the agent's keys".into()),
        None => {}
    }
    if ssh.password.is_some() && !may_send_password {
        return Err(HostError::Denied(format!(
            "SSH authentication failed for {user}@{endpoint}: the password was withheld because the host's key is not \
             known. Set host_key or known_hosts_file in the ssh block"
        )));
    }
    Err(denied(match tried.is_empty() {
        true => {
            "there is nothing to log in with. Set private_key or password in an ssh block, or start an SSH agent".into()
        }
        false => format!(
            "it refused the user {user} with {}. Check user and the credentials in the ssh block",
            tried.join(", ")
        ),
    }))
}

async fn hash_for(handle: &Handle<Guard>, is_rsa: bool) -> Option<HashAlg> {
    match is_rsa {
        true => handle.best_supported_rsa_hash().await.ok().flatten().unwrap_or(Some(HashAlg::Sha256)),
        false => None,
    }
}

async fn with_key(
    handle: &mut Handle<Guard>,
    user: &str,
    key: PrivateKey,
    certificate: Option<Certificate>,
) -> Result<bool, russh::Error> {
    let hash = hash_for(handle, key.algorithm().is_rsa()).await;
    let key = PrivateKeyWithHashAlg::new(Arc::new(key), hash);
    if let Some(certificate) = certificate
        && handle.authenticate_openssh_cert(user, key.clone(), certificate).await?.success()
    {
        return Ok(true);
    }
    // Signing at once saves the round trip of asking whether the key would do.
    Ok(handle.authenticate_publickey_direct(user, key).await?.success())
}

/// Sends the password once, by whichever of the two methods the host offers.
async fn with_password(handle: &mut Handle<Guard>, user: &str, password: &str) -> Result<bool, russh::Error> {
    let AuthResult::Failure { remaining_methods, .. } = handle.authenticate_none(user).await? else { return Ok(true) };
    if remaining_methods.contains(&MethodKind::Password) {
        return Ok(handle.authenticate_password(user, password).await?.success());
    }
    if !remaining_methods.contains(&MethodKind::KeyboardInteractive) {
        return Ok(false);
    }
    let mut unsent = Some(password.to_owned());
    let mut reply = handle.authenticate_keyboard_interactive_start(user, None).await?;
    while let KeyboardInteractiveAuthResponse::InfoRequest { prompts, .. } = &reply {
        let Some(answers) = prompts.iter().map(|_| unsent.take()).collect() else { return Ok(false) };
        reply = handle.authenticate_keyboard_interactive_respond(answers).await?;
    }
    Ok(matches!(reply, KeyboardInteractiveAuthResponse::Success))
}

/// None without an agent that holds keys.
async fn with_agent(handle: &mut Handle<Guard>, user: &str, certificate: Option<Certificate>) -> Option<bool> {
    let mut agent = AgentClient::connect_env().await.ok()?;
    let held = agent.request_identities().await.ok().filter(|held| !held.is_empty())?;
    let configured = certificate.map(|certificate| AgentIdentity::Certificate { certificate, comment: String::new() });
    for identity in configured.into_iter().chain(held) {
        let outcome = match identity {
            AgentIdentity::PublicKey { key, .. } => {
                let hash = hash_for(handle, key.algorithm().is_rsa()).await;
                handle.authenticate_publickey_with(user, key, hash, &mut agent).await
            }
            AgentIdentity::Certificate { certificate, .. } => {
                let hash = hash_for(handle, certificate.algorithm().is_rsa()).await;
                handle.authenticate_certificate_with(user, certificate, hash, &mut agent).await
            }
        };
        match outcome {
            Ok(result) if result.success() => return Some(true),
            Ok(_) => {}
            // The connection now waits for a signature that will not come.
            Err(_) => break,
        }
    }
    Some(false)
}
