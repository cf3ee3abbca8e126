//! The SSH key exchange, in which the host's key is checked before any secret is sent.

use super::host_key::{Accepted, Policy, Rejected};
use super::{HostError, Stream, algorithms};
use crate::support::boxed;
use anyhow::Result;
use russh::AlgorithmKind;
use russh::client::{self, GexParams, Handle};
use russh::keys::PublicKeyOrCertificate;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(super) struct Failed {
    pub error: HostError,
    /// Whether the opposite choice of `certificates` might succeed.
    pub worth_retrying: bool,
}

/// `certificates` asks for a host certificate before a plain key.
#[boxed]
pub(super) async fn run(
    stream: Box<dyn Stream>,
    endpoint: &str,
    policy: &Policy,
    certificates: bool,
) -> Result<(Handle<Handler>, Accepted), Failed> {
    let config = client::Config {
        keepalive_interval: Some(Duration::from_secs(3)),
        keepalive_max: 4,
        window_size: 4 << 20,
        preferred: algorithms::preferred(policy, certificates),
        // OpenSSH's limits.
        gex: GexParams::new(2048, 4096, 8192).unwrap_or_default(),
        ..client::Config::default()
    };
    let key_check = Arc::new(OnceLock::new());
    let handler = Handler { policy: policy.clone(), key_check: key_check.clone() };
    let connected = client::connect_stream(Arc::new(config), stream, handler).await;
    let plain_key_may_work = certificates && policy.accepts_plain_keys();
    let (error, worth_retrying) = match (connected, key_check.get().cloned()) {
        (Ok(handle), Some(Ok(accepted))) => return Ok((handle, accepted)),
        (_, Some(Err(Rejected { error, revoked }))) => (error, plain_key_may_work && !revoked),
        (Ok(_), None) => (HostError::Denied(format!("{endpoint} presented no SSH host key")), false),
        (Err(russh::Error::NoCommonAlgo { kind, ours, theirs }), _) => (
            HostError::Denied(algorithms::mismatch(endpoint, &kind, &ours, &theirs)),
            !certificates && matches!(kind, AlgorithmKind::Key),
        ),
        // russh rejects these certificates without calling `check_server_key`.
        (Err(russh::Error::UnknownKey | russh::Error::SshKey(_)), None) if certificates => (
            HostError::Denied(format!(
                "SSH host key verification failed: the certificate of {endpoint} is not a valid host certificate, so no \
                 secret was sent. Sign the host's key with `ssh-keygen -h`"
            )),
            plain_key_may_work,
        ),
        (Err(error), _) => (HostError::Unreachable(format!("{endpoint} does not answer SSH: {error}")), false),
    };
    Err(Failed { error, worth_retrying })
}

pub(super) struct Handler {
    policy: Policy,
    key_check: Arc<OnceLock<Result<Accepted, Rejected>>>,
}

impl client::Handler for Handler {
    type Error = russh::Error;

    async fn check_server_key(&mut self, presented: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        let key_check = match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => self.policy.check(key.key_data(), None),
            PublicKeyOrCertificate::Certificate(certificate) => {
                self.policy.check(certificate.public_key(), Some(certificate))
            }
        };
        let accepted = key_check.is_ok();
        self.key_check.set(key_check).ok();
        Ok(accepted)
    }
}
