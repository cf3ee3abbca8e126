//! Decides whether a host's key is the right one.

use super::known_hosts::{self, Line, Marker};
use super::{HostError, HostKeyCheck, Ssh, host_certificate};
use crate::support::{decode_text, expand_home, now};
use anyhow::Result;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey};

#[derive(Clone, Default)]
pub(super) struct Policy {
    endpoint: String,
    /// In lower case.
    host: String,
    port: u16,
    off: bool,
    listed: Vec<KeyData>,
    authorities: Vec<KeyData>,
    revoked: Vec<KeyData>,
    /// The key from an earlier connection. Set only if the settings allow trust on first use.
    first_seen: Option<String>,
    accepts_new: bool,
    /// Where the expected keys come from, in words.
    source: String,
}

#[derive(Clone)]
pub(super) struct Accepted {
    /// The key to remember. None where keys are not checked.
    pub key: Option<String>,
    /// False if the key is accepted only by trust on first use.
    pub by_settings: bool,
}

#[derive(Clone)]
pub(super) struct Rejected {
    pub error: HostError,
    pub revoked: bool,
}

impl Policy {
    /// Keys from the configuration win over the one first seen: that is how a rebuilt host is accepted.
    pub fn new(ssh: &Ssh, first_seen: Option<&String>) -> Result<Self, HostError> {
        let (host, port) = (ssh.host_name().to_lowercase(), ssh.port.unwrap_or(22));
        let mut policy = Self { endpoint: ssh.endpoint(), host: host.clone(), port, ..Self::default() };
        let check = ssh.host_key_check;
        if check == Some(HostKeyCheck::Off) {
            return Ok(Self { off: true, ..policy });
        }
        let mut sources = vec![];
        if let Some(text) = &ssh.host_key {
            let lines = known_hosts::parse_host_keys(text).map_err(HostError::Denied)?;
            // The lines may know this host by another name, so a revocation holds whichever host it names.
            let applies = |line: &Line| line.marker == Some(Marker::Revoked) || line.applies_to(&host, port);
            let (own, others): (Vec<_>, Vec<_>) = lines.into_iter().partition(applies);
            policy.add(own);
            if policy.listed.is_empty() && policy.authorities.is_empty() && check != Some(HostKeyCheck::AcceptNew) {
                policy.add(others.into_iter().filter(|line| line.marker.is_none()));
                policy.first_seen = first_seen.filter(|_| check.is_none()).cloned();
            }
            sources.push("host_key");
        }
        if let Some(path) = &ssh.known_hosts_file {
            let unreadable = |error| HostError::Denied(format!("cannot read known_hosts_file {path}: {error}"));
            let bytes = std::fs::read(expand_home(path)).map_err(unreadable)?;
            let lines = known_hosts::parse_file(&decode_text(&bytes));
            policy.add(lines.into_iter().filter(|line| line.applies_to(&host, port)));
            sources.push(path);
        }
        let accept_new = check.map_or(sources.is_empty(), |check| check == HostKeyCheck::AcceptNew);
        if accept_new && policy.listed.is_empty() {
            policy.first_seen = first_seen.cloned();
            policy.accepts_new = first_seen.is_none();
        }
        policy.source = match (sources.is_empty(), accept_new) {
            (true, true) => "the state".into(),
            (true, false) => "host_key or known_hosts_file".into(),
            (false, _) => sources.join(" or "),
        };
        Ok(policy)
    }

    fn add(&mut self, lines: impl IntoIterator<Item = Line>) {
        for line in lines {
            match line.marker {
                None => self.listed.push(line.key),
                Some(Marker::CertAuthority) => self.authorities.push(line.key),
                Some(Marker::Revoked) => self.revoked.push(line.key),
            }
        }
    }

    pub fn has_authorities(&self) -> bool {
        !self.authorities.is_empty()
    }

    pub fn accepts_plain_keys(&self) -> bool {
        self.accepts_new || self.first_seen.is_some() || !self.listed.is_empty()
    }

    /// Whether a key of this type is expected.
    pub fn expects(&self, algorithm: &Algorithm) -> bool {
        let first_seen = self.first_seen.as_ref().and_then(|text| PublicKey::from_openssh(text).ok());
        let mut expected = self.listed.iter().chain(first_seen.as_ref().map(PublicKey::key_data));
        expected.any(|key| key.algorithm() == *algorithm || key.is_rsa() && algorithm.clone().is_rsa())
    }

    /// As in OpenSSH, a key whose certificate is invalid may still be accepted as a plain key.
    pub fn check(&self, key: &KeyData, certificate: Option<&Certificate>) -> Result<Accepted, Rejected> {
        if self.off {
            return Ok(Accepted { key: None, by_settings: true });
        }
        let (endpoint, source, fingerprint) = (&self.endpoint, &self.source, key.fingerprint(HashAlg::Sha256));
        let rejected = |revoked, cause: String| Rejected {
            error: HostError::Denied(format!(
                "SSH host key verification failed: the host key of {endpoint} ({fingerprint}) {cause}"
            )),
            revoked,
        };
        if self.revoked.contains(key) {
            return Err(rejected(true, format!("is revoked in {source}, so no secret was sent")));
        }
        if certificate.is_some_and(|certificate| self.revoked.contains(certificate.signature_key())) {
            return Err(rejected(
                true,
                format!("is certified by a CA that is revoked in {source}, so no secret was sent"),
            ));
        }
        let certified =
            certificate.map(|certificate| host_certificate::check(certificate, &self.authorities, &self.host, now()));
        let text = PublicKey::from(key.clone()).to_openssh().unwrap_or_default();
        let by_settings = certified == Some(Ok(())) || self.listed.contains(key);
        if by_settings || self.accepts_new || self.first_seen.as_ref() == Some(&text) {
            return Ok(Accepted { key: Some(text), by_settings });
        }
        let about_certificate = match certified {
            _ if !self.has_authorities() => String::new(),
            Some(Err(problem)) => format!(" Its host certificate {problem}."),
            _ => " The host presented no certificate.".into(),
        };
        Err(rejected(
            false,
            format!(
                "is not one in {source}, so no secret was sent.{about_certificate} If the host is new or was rebuilt, \
                 check that fingerprint on its console, then list the key in known_hosts_file or set host_key = \"{} {text}\"",
                known_hosts::name(&self.host, self.port)
            ),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use russh::keys::ssh_key::public::Ed25519PublicKey;

    fn key(byte: u8) -> KeyData {
        KeyData::Ed25519(Ed25519PublicKey([byte; 32]))
    }

    fn text(byte: u8) -> String {
        PublicKey::from(key(byte)).to_openssh().unwrap()
    }

    fn accepts(ssh: &Ssh, first_seen: Option<u8>, byte: u8) -> bool {
        Policy::new(ssh, first_seen.map(text).as_ref()).unwrap().check(&key(byte), None).is_ok()
    }

    fn with_host_key(lines: String) -> Ssh {
        Ssh { address: Some("a".into()), host_key: Some(lines), ..Ssh::default() }
    }

    #[test]
    fn known_hosts_has_patterns_ports_and_markers() {
        let line = |hosts: &str, byte| format!("{hosts}\t{} a comment\r\n", text(byte));
        let lines = [
            "\u{feff}# hosts\n".into(),
            line("a,*.Example,!bad.example", 1),
            line("[a]:2222", 2),
            line("@revoked *", 3),
            line("a", 3),
            line("@cert-authority a", 4),
            line("@misspelt a", 5),
            line("", 6),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines.concat()).unwrap();
        let accepts = |host: &str, port, byte| {
            let known_hosts_file = Some(file.path().display().to_string());
            accepts(
                &Ssh { address: Some(host.into()), port: Some(port), known_hosts_file, ..Ssh::default() },
                None,
                byte,
            )
        };
        assert!(accepts("a", 22, 1) && accepts("X.example", 22, 1) && accepts("a", 2222, 2));
        assert!(!accepts("bad.example", 22, 1) && !accepts("b", 22, 1));
        assert!((2..=6).all(|byte| !accepts("a", 22, byte)));
    }

    #[test]
    fn a_pinned_key_wins_over_the_first_seen() {
        assert!(!accepts(&Ssh { address: Some("a".into()), ..Ssh::default() }, Some(1), 2));
        let mut ssh = with_host_key(format!("a {}", text(2)));
        assert!(accepts(&ssh, Some(1), 2) && !accepts(&ssh, Some(1), 1));
        ssh.address = Some("b".into());
        assert!(accepts(&ssh, Some(1), 1), "a's line must not lock b out");
        assert!(!accepts(&ssh, None, 1));
    }

    #[test]
    fn host_key_revokes_whichever_host_the_line_names() {
        for hosts in ["", "*", "a", "another-name"] {
            let mut ssh = with_host_key(format!("@revoked {hosts} {}", text(1)));
            for check in [None, Some(HostKeyCheck::AcceptNew), Some(HostKeyCheck::Strict)] {
                ssh.host_key_check = check;
                assert!(!accepts(&ssh, None, 1) && !accepts(&ssh, Some(1), 1), "{hosts} {check:?}");
                assert_eq!(accepts(&ssh, Some(2), 2), check != Some(HostKeyCheck::Strict), "{hosts} {check:?}");
            }
        }
    }

    #[test]
    fn a_misspelt_marker_in_host_key_is_an_error() {
        assert!(Policy::new(&with_host_key(format!("@revoke * {}", text(1))), None).is_err());
    }

    #[test]
    fn a_damaged_first_seen_key_matches_nothing() {
        let policy = Policy::new(&Ssh::default(), Some(&"ssh-ed25519 AAAA".into())).unwrap();
        assert!(policy.check(&key(1), None).is_err());
    }
}
