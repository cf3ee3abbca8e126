//! The SSH algorithms that the provider offers: russh's defaults, and those of a stock OpenSSH client that russh also
//! has.

use super::host_key::Policy;
use crate::support::join;
use russh::{AlgorithmKind, Preferred, cipher, kex, mac};

/// `certificates` asks for a host certificate before a plain key.
pub(super) fn preferred(policy: &Policy, certificates: bool) -> Preferred {
    let defaults = Preferred::DEFAULT;
    let elliptic = [kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521];
    let mut kex = [&defaults.kex[..], &elliptic].concat();
    // The Diffie-Hellman groups are far slower than the curves.
    kex.sort_by_key(|name| name.as_ref().starts_with("diffie-hellman"));
    // A host shows only one of its keys, so ask first for a type of which a key is known.
    let mut key = defaults.key.to_vec();
    key.sort_by_key(|algorithm| !policy.expects(algorithm));
    Preferred {
        kex: kex.into(),
        host_key_certificates: if certificates { key.clone() } else { vec![] }.into(),
        key: key.into(),
        cipher: [&defaults.cipher[..], &[cipher::AES_128_GCM]].concat().into(),
        mac: [&defaults.mac[..], &[mac::HMAC_SHA1_ETM, mac::HMAC_SHA1]].concat().into(),
        compression: defaults.compression,
    }
}

/// Starts with OpenSSH's words for the same failure.
pub(super) fn mismatch(endpoint: &str, kind: &AlgorithmKind, ours: &[String], theirs: &[String]) -> String {
    let (what, setting) = match kind {
        AlgorithmKind::Kex => ("key exchange method", "KexAlgorithms"),
        AlgorithmKind::Key => ("host key type", "HostKeyAlgorithms"),
        AlgorithmKind::Cipher => ("cipher", "Ciphers"),
        AlgorithmKind::Mac => ("MAC", "MACs"),
        AlgorithmKind::Compression => ("compression method", "Compression"),
    };
    format!(
        "unable to negotiate SSH with {endpoint}: no matching {what} found. The host offers {}. Allow one of these \
         under {setting} in its sshd_config: {}",
        join(theirs.iter().map(|name| name.escape_debug()), ", "),
        ours.join(", ")
    )
}
