//! etcd's flags: which ones the provider manages, and how to read them from a command line.

use super::MemberKey;
use super::trust::TrustBundle;
use crate::support::join;
use std::collections::BTreeMap;

pub const CA: &str = "trusted-ca-file";
pub const PEER_CA: &str = "peer-trusted-ca-file";
pub const SERVER_CERTIFICATE: &str = "cert-file";
pub const SERVER_KEY: &str = "key-file";
pub const PEER_CERTIFICATE: &str = "peer-cert-file";
pub const PEER_KEY: &str = "peer-key-file";
pub const ALLOWED_CN: &str = "peer-cert-allowed-cn";
pub const QUOTA: &str = "quota-backend-bytes";
pub const TOKEN: &str = "auth-token";
pub const METRICS_URLS: &str = "listen-metrics-urls";
pub const WAL_DIR: &str = "wal-dir";

/// Clients and peers have the same CAs, so a certificate must be revoked for both ports.
pub const REVOCATION_LISTS: [&str; 2] = ["client-crl-file", "peer-crl-file"];

/// The files that flags name, with their file names in a member's configuration directory.
pub const FILES: [(&str, &str); 6] = [
    (CA, "ca.crt"),
    (PEER_CA, "ca.crt"),
    (SERVER_CERTIFICATE, "server.crt"),
    (SERVER_KEY, "server.key"),
    (PEER_CERTIFICATE, "peer.crt"),
    (PEER_KEY, "peer.key"),
];

pub const URLS: [&str; 3] = ["listen-client-urls", "listen-peer-urls", "advertise-client-urls"];

/// Flags that only count on a first start, or must never be repeated.
pub const BOOTSTRAP: [&str; 4] =
    ["initial-cluster", "initial-cluster-state", "initial-cluster-token", "force-new-cluster"];

/// An image or an imported unit may set these by a variable, which would have etcd use other settings or data.
pub const NEVER_INHERITED: [&str; 4] = ["config-file", WAL_DIR, "discovery", "discovery-srv"];

/// Sets the flags that say whom a member admits. A revocation list that the user has named stays.
pub fn set_trust(flags: &mut BTreeMap<String, String>, trust: &TrustBundle, key: &MemberKey) {
    flags.remove(ALLOWED_CN);
    flags.extend(trust.common_names.as_ref().map(|names| (ALLOWED_CN.into(), join(names, ","))));
    for flag in REVOCATION_LISTS.into_iter().filter(|_| trust.checks_revocations) {
        flags.entry(flag.into()).or_insert(key.revocation_list());
    }
}

/// Whether the flag takes a duration with a unit, and not a count of milliseconds.
pub fn is_duration(flag: &str) -> bool {
    !["heartbeat-interval", "election-timeout"].contains(&flag)
        && ["-interval", "-timeout", "-time", "-duration"].iter().any(|suffix| flag.ends_with(suffix))
}

/// If `extra_args` may not set this flag, what to use instead.
pub fn reserved(flag: &str) -> Option<&'static str> {
    Some(match flag {
        "name" => "Use the member's name.",
        "data-dir" => "Use data_dir.",
        WAL_DIR => "Use wal_dir.",
        "listen-client-urls" | "listen-peer-urls" => "Use the member's listen_address and ports.",
        "advertise-client-urls" => "Use the member's server_address and client_port.",
        "initial-advertise-peer-urls" => "Use the member's peer_address and peer_port.",
        "force-new-cluster" => "Use restore { from_member }.",
        "config-file" => "A configuration file makes etcd ignore all flags: put its settings in extra_args.",
        ALLOWED_CN => "Use peer_cert_allowed_cn.",
        "client-cert-auth" | "peer-client-cert-auth" | "auto-tls" | "peer-auto-tls" => {
            "Certificates are always required."
        }
        "strict-reconfig-check" => "It protects the quorum, and stays on.",
        "version" | "help" => "It keeps etcd from starting.",
        _ if FILES.iter().any(|(file, _)| *file == flag) => "Use the certificate attributes.",
        _ if BOOTSTRAP.contains(&flag) || flag.starts_with("discovery") => "Membership follows from the members.",
        _ => return None,
    })
}

/// Reads `--a=b`, `--a b`, `-a b` and a bare `--a`, which gives "true".
pub fn parse(args: &[String]) -> BTreeMap<String, String> {
    let mut flags = BTreeMap::new();
    let mut args = args.iter().peekable();
    while let Some(arg) = args.next() {
        let Some(flag) = arg.strip_prefix('-').map(|rest| rest.trim_start_matches('-')) else { continue };
        let is_value = |next: &&String| !next.starts_with('-') || next.parse::<f64>().is_ok();
        let (name, value) =
            flag.split_once('=').unwrap_or_else(|| (flag, args.next_if(is_value).map_or("true", String::as_str)));
        flags.insert(name.to_owned(), value.to_owned());
    }
    flags
}

/// The backend quota in bytes. For etcd, zero means the default and a negative value means no quota.
pub fn quota(flags: &BTreeMap<String, String>) -> i64 {
    match flags.get(QUOTA).and_then(|bytes| bytes.parse().ok()).unwrap_or(0) {
        0 => 2 << 30,
        ..0 => i64::MAX,
        bytes => bytes,
    }
}

/// The flag that an `ETCD_*` variable stands for.
pub fn of_variable(name: &str) -> Option<String> {
    Some(name.strip_prefix("ETCD_")?.to_lowercase().replace('_', "-"))
}

pub fn variable_of(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

pub fn print(flags: &BTreeMap<String, String>) -> Vec<String> {
    flags.iter().map(|(name, value)| format!("--{name}={value}")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_every_spelling() {
        let args = ["etcd", "--a=b=c", "--d", "e", "-f", "--g", "-1", "--h="].map(String::from);
        assert_eq!(super::print(&super::parse(&args)), ["--a=b=c", "--d=e", "--f=true", "--g=-1", "--h="]);
    }
}
