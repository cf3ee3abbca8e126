//! Checks an OpenSSH host certificate.

use crate::support::{Timestamp, rfc3339};
use anyhow::Result;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate};

/// The error completes "Its host certificate …".
pub(super) fn check(
    certificate: &Certificate,
    authorities: &[KeyData],
    host: &str,
    now: Timestamp,
) -> Result<(), String> {
    let time = |seconds: u64| Timestamp::try_from(seconds).unwrap_or(Timestamp::MAX);
    let (start, end) = (time(certificate.valid_after()), time(certificate.valid_before()));
    let principals = certificate.valid_principals();
    if !authorities.contains(certificate.signature_key()) {
        Err("is not signed by the key of a @cert-authority line for this host".into())
    } else if certificate.signature().algorithm() == (Algorithm::Rsa { hash: None }) {
        Err("is signed with ssh-rsa (SHA-1), which can be forged".into())
    } else if certificate.verify_signature().is_err() {
        Err("has an invalid signature".into())
    } else if !certificate.cert_type().is_host() {
        Err("is a user certificate".into())
    } else if now < start {
        Err(format!("is not valid before {}", rfc3339(start)))
    } else if now >= end {
        Err(format!("expired on {}", rfc3339(end)))
    } else if !principals.is_empty() && !principals.iter().any(|principal| principal.eq_ignore_ascii_case(host)) {
        Err(format!("does not list {host} among its principals, which are {principals:?}"))
    } else if !certificate.critical_options().is_empty() {
        Err("has critical options, and none are defined for hosts".into())
    } else {
        Ok(())
    }
}
