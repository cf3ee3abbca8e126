//! Decides whether a host's key is the right one.

use super::{HostError, HostKeyCheck, Ssh};
use crate::support::tidy_lines;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use russh::keys::{Algorithm, HashAlg, PublicKey};

pub(super) struct Policy {
    endpoint: String,
    /// As `known_hosts` has it.
    name: String,
    check: HostKeyCheck,
    expected: Vec<PublicKey>,
    revoked: Vec<PublicKey>,
    /// Where `expected` comes from, in words.
    source: String,
    configured: bool,
}

impl Policy {
    /// Keys from the configuration win over the one first seen: that is how a rebuilt host is accepted.
    pub fn new(ssh: &Ssh, first_seen: Option<&String>) -> Result<Self, HostError> {
        let check = ssh.host_key_check.unwrap_or(HostKeyCheck::AcceptNew);
        let name = match (ssh.host().to_lowercase(), ssh.port.unwrap_or(22)) {
            (host, 22) => host,
            (host, port) => format!("[{host}]:{port}"),
        };
        let mut policy = Self {
            endpoint: ssh.endpoint(),
            name,
            check,
            expected: vec![],
            revoked: vec![],
            source: String::new(),
            configured: true,
        };
        if check == HostKeyCheck::Off {
            return Ok(policy);
        }
        let mut sources = vec![];
        let first_seen = first_seen.and_then(|key| PublicKey::from_openssh(key).ok());
        if let Some(pinned) = &ssh.host_key {
            let pins = parse_host_keys(pinned).map_err(HostError::Denied)?;
            let applies = |pin: &&Pin| pin.hosts.as_ref().is_none_or(|hosts| names(hosts, &policy.name));
            policy.expected = pins.iter().filter(applies).map(|pin| pin.key.clone()).collect();
            // The lines may be for other hosts, or know this one by another name.
            if policy.expected.is_empty() && ssh.host_key_check != Some(HostKeyCheck::AcceptNew) {
                let trusted_so_far = first_seen.clone().filter(|_| check == HostKeyCheck::AcceptNew);
                policy.expected.extend(pins.into_iter().map(|pin| pin.key).chain(trusted_so_far));
            }
            sources.push("host_key");
        }
        if let Some(path) = &ssh.known_hosts_file {
            let in_home = path.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
            let unreadable = |error| HostError::Denied(format!("cannot read known_hosts_file {path}: {error}"));
            let bytes = std::fs::read(in_home.unwrap_or(path.into())).map_err(unreadable)?;
            policy.read_known_hosts(&crate::support::decode_text(&bytes));
            sources.push(path);
        }
        policy.configured = !policy.expected.is_empty();
        if sources.is_empty() && check == HostKeyCheck::AcceptNew {
            policy.expected.extend(first_seen);
            sources.push("the state");
        } else if ssh.host_key_check == Some(HostKeyCheck::AcceptNew) && policy.expected.is_empty() {
            policy.expected.extend(first_seen);
        } else {
            policy.check = HostKeyCheck::Strict;
        }
        policy.source = if sources.is_empty() { "host_key or known_hosts_file".into() } else { sources.join(" or ") };
        Ok(policy)
    }

    fn read_known_hosts(&mut self, text: &str) {
        for line in tidy_lines(text).lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            let (list, fields) = match fields.split_first() {
                Some((&"@revoked", rest)) => (&mut self.revoked, rest),
                Some((first, _)) if !first.starts_with(['@', '#']) => (&mut self.expected, &fields[..]),
                _ => continue,
            };
            if let [patterns, kind, key, ..] = fields
                && names(patterns, &self.name)
            {
                list.extend(PublicKey::from_openssh(&format!("{kind} {key}")));
            }
        }
    }

    /// Whether the SSH settings decide which key is right, or say that any is.
    pub fn has_configured_keys(&self) -> bool {
        self.configured
    }

    /// A host shows only one of its keys, so ask first for a kind that we can check.
    pub fn prefer(&self, algorithms: &[Algorithm]) -> Vec<Algorithm> {
        let checkable = |algorithm: &Algorithm| {
            self.expected
                .iter()
                .any(|key| key.algorithm() == *algorithm || key.algorithm().is_rsa() && algorithm.clone().is_rsa())
        };
        let mut ordered = algorithms.to_vec();
        ordered.sort_by_key(|algorithm| !checkable(algorithm));
        ordered
    }

    /// The key to remember, if it is accepted.
    pub fn judge(&self, key: &PublicKey) -> Result<Option<String>, HostError> {
        let among = |keys: &[PublicKey]| keys.iter().any(|listed| listed.key_data() == key.key_data());
        let text = PublicKey::from(key.key_data().clone()).to_openssh().unwrap_or_default();
        let (endpoint, source, fingerprint) = (&self.endpoint, &self.source, key.fingerprint(HashAlg::Sha256));
        match self.check {
            HostKeyCheck::Off => Ok(None),
            _ if among(&self.revoked) => {
                Err(HostError::Denied(format!("the host key of {endpoint} ({fingerprint}) is revoked in {source}")))
            }
            _ if among(&self.expected) => Ok(Some(text)),
            HostKeyCheck::AcceptNew if self.expected.is_empty() => Ok(Some(text)),
            _ => Err(HostError::Denied(format!(
                "the host key of {endpoint} ({fingerprint}) is not one in {source}, so no secret was sent. If the host is \
                 new or was rebuilt, check that fingerprint on its console, then list the key in known_hosts_file or set \
                 host_key = \"{} {text}\"",
                self.name
            ))),
        }
    }
}

pub struct Pin {
    /// None for any host.
    hosts: Option<String>,
    key: PublicKey,
}

/// One key a line, as in a `.pub` file or the output of `ssh-keyscan`.
pub fn parse_host_keys(text: &str) -> Result<Vec<Pin>, String> {
    let key_in = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields.windows(2).enumerate().find_map(|(index, pair)| {
            let key = PublicKey::from_openssh(&pair.join(" ")).ok()?;
            Some(Pin { hosts: (index > 0).then(|| fields[index - 1].to_owned()), key })
        })
    };
    let keys: Option<Vec<_>> = tidy_lines(text).lines().filter(|line| !line.starts_with('#')).map(key_in).collect();
    keys.filter(|keys| !keys.is_empty()).ok_or_else(|| {
        "host_key is not an SSH public key. Give a line such as \"ssh-ed25519 AAAA…\", as ssh-keyscan prints it".into()
    })
}

/// Whether the first field of a `known_hosts` line stands for `name`.
fn names(patterns: &str, name: &str) -> bool {
    if let Some((salt, hash)) = patterns.strip_prefix("|1|").and_then(|rest| rest.split_once('|')) {
        let (Ok(salt), Ok(hash)) = (BASE64_STANDARD.decode(salt), BASE64_STANDARD.decode(hash)) else { return false };
        return hmac::verify(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt), name.as_bytes(), &hash)
            .is_ok();
    }
    let matches = |pattern: &str| wildmatch::WildMatch::new(&pattern.to_lowercase()).matches(name);
    let (negated, plain): (Vec<_>, Vec<_>) = patterns.split(',').partition(|pattern| pattern.starts_with('!'));
    plain.into_iter().any(matches) && !negated.iter().any(|pattern| matches(&pattern[1..]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use russh::keys::ssh_key::public::{Ed25519PublicKey, KeyData};

    fn key(byte: u8) -> PublicKey {
        KeyData::Ed25519(Ed25519PublicKey([byte; 32])).into()
    }

    #[test]
    fn known_hosts_has_patterns_ports_and_markers() {
        let line = |hosts: &str, byte| format!("{hosts}\t{} a comment\r\n", key(byte).to_openssh().unwrap());
        let text = [
            "\u{feff}# hosts\n".into(),
            line("a,*.Example,!bad.example", 1),
            line("[a]:2222", 2),
            line("@revoked *", 3),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text.concat() + &line("a", 3)).unwrap();
        let accepts = |host: &str, port, byte| {
            let known_hosts_file = Some(file.path().display().to_string());
            let ssh = Ssh { address: Some(host.into()), port: Some(port), known_hosts_file, ..Ssh::default() };
            Policy::new(&ssh, None).unwrap().judge(&key(byte)).is_ok()
        };
        assert!(accepts("a", 22, 1) && accepts("X.example", 22, 1) && accepts("a", 2222, 2));
        assert!(!accepts("bad.example", 22, 1) && !accepts("a", 22, 2) && !accepts("a", 22, 3) && !accepts("b", 22, 1));
    }

    #[test]
    fn a_pinned_key_wins_over_the_first_seen() {
        let seen = key(1).to_openssh().unwrap();
        let mut ssh = Ssh { address: Some("a".into()), ..Ssh::default() };
        assert!(Policy::new(&ssh, Some(&seen)).unwrap().judge(&key(2)).is_err());
        ssh.host_key = Some(format!("a {}", key(2).to_openssh().unwrap()));
        assert!(Policy::new(&ssh, Some(&seen)).unwrap().judge(&key(2)).is_ok());
        assert!(Policy::new(&ssh, Some(&seen)).unwrap().judge(&key(1)).is_err());
        ssh.address = Some("b".into());
        assert!(Policy::new(&ssh, Some(&seen)).unwrap().judge(&key(1)).is_ok(), "a's line must not lock b out");
        assert!(Policy::new(&ssh, None).unwrap().judge(&key(1)).is_err());
    }
}
