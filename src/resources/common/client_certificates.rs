//! What the resources that issue client certificates have in common.

use crate::cluster::config::Spec;
use crate::pki::Identity;
use crate::resources::model::parse;

/// X.509's limit.
const LONGEST_COMMON_NAME: usize = 64;

pub fn parse_common_name(text: &str) -> Result<String, String> {
    match text.chars().count() {
        ..=LONGEST_COMMON_NAME => parse::single_line(text),
        _ => Err(format!("A common name may have up to {LONGEST_COMMON_NAME} characters.")),
    }
}

pub fn signer_for_clients(spec: &Spec) -> Result<Identity, &'static str> {
    match &spec.authority.signer {
        _ if spec.defaults.pinned.plain_clients => {
            Err("The cluster talks plain HTTP, so its clients need no certificate.")
        }
        _ if spec.defaults.pinned.client_cas.is_some() => {
            Err("The cluster was imported with a separate CA for its clients. Issue the certificate with that CA.")
        }
        Some(ca) => Ok(ca.clone()),
        None if spec.authority.is_signer_write_only => Err(
            "The CA's key is write-only, so no other resource has it. Issue the certificate where that key is kept.",
        ),
        None => Err("The cluster does not have its CA's key. Give it ca_certificate and ca_private_key."),
    }
}
