//! Reads host keys in the format of OpenSSH's `known_hosts`.

use crate::support::tidy_lines;
use anyhow::Result;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, PublicKey};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Marker {
    CertAuthority,
    Revoked,
}

pub struct Line {
    pub(super) marker: Option<Marker>,
    /// None for any host, which only `host_key` allows.
    patterns: Option<String>,
    pub(super) key: KeyData,
}

impl Line {
    fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.split_whitespace().collect();
        let (marker, fields) = match fields.split_first()? {
            (&"@cert-authority", rest) => (Some(Marker::CertAuthority), rest),
            (&"@revoked", rest) => (Some(Marker::Revoked), rest),
            (first, _) if first.starts_with('@') => return None,
            _ => (None, &fields[..]),
        };
        fields.windows(2).enumerate().find_map(|(index, pair)| {
            let text = pair.join(" ");
            let key = match Certificate::from_openssh(&text) {
                Ok(certificate) => certificate.public_key().clone(),
                Err(_) => PublicKey::from_openssh(&text).ok()?.key_data().clone(),
            };
            Some(Self { marker, patterns: fields[..index].last().map(|patterns| patterns.to_string()), key })
        })
    }

    /// `host` is in lower case. A CA or a revocation for a host holds on all of its ports.
    pub(super) fn applies_to(&self, host: &str, port: u16) -> bool {
        self.patterns.as_ref().is_none_or(|patterns| {
            matches(patterns, &name(host, port)) || self.marker.is_some() && matches(patterns, host)
        })
    }
}

/// How `known_hosts` writes a host.
pub(super) fn name(host: &str, port: u16) -> String {
    if port == 22 { host.into() } else { format!("[{host}]:{port}") }
}

fn lines(text: &str) -> Vec<Option<Line>> {
    tidy_lines(text).lines().filter(|line| !line.starts_with('#')).map(Line::parse).collect()
}

/// Skips the lines that it cannot read, as OpenSSH does.
pub(super) fn parse_file(text: &str) -> Vec<Line> {
    lines(text).into_iter().flatten().filter(|line| line.patterns.is_some()).collect()
}

/// The value of `host_key`: one key a line, as in `known_hosts` or a `.pub` file.
pub fn parse_host_keys(text: &str) -> Result<Vec<Line>, String> {
    let lines: Option<Vec<_>> = lines(text).into_iter().collect();
    lines.filter(|lines| !lines.is_empty()).ok_or_else(|| {
        "host_key is not an SSH public key. Give lines such as \"ssh-ed25519 AAAA…\", as ssh-keyscan prints them. A \
         line may start with @cert-authority or @revoked"
            .into()
    })
}

/// Whether the host patterns of a line stand for `name`.
fn matches(patterns: &str, name: &str) -> bool {
    if let Some((salt, hash)) = patterns.strip_prefix("|1|").and_then(|rest| rest.split_once('|')) {
        let (Ok(salt), Ok(hash)) = (BASE64_STANDARD.decode(salt), BASE64_STANDARD.decode(hash)) else { return false };
        return hmac::verify(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt), name.as_bytes(), &hash)
            .is_ok();
    }
    let matches = |pattern: &str| wildmatch::WildMatch::new(&pattern.to_lowercase()).matches(name);
    let (negated, plain): (Vec<_>, Vec<_>) = patterns.split(',').partition(|pattern| pattern.starts_with('!'));
    plain.into_iter().any(matches) && !negated.iter().any(|pattern| matches(&pattern[1..]))
}
