//! Small things that every layer uses.

pub mod duration;
pub mod image;
pub mod pending_create;
pub mod size;
pub mod tls;
pub mod yaml;

/// Boxes an `async fn`'s future. The compiler's proof that a future is `Send` doubles with each level of unboxed
/// calls below it, so every few levels one function is boxed. Without them this crate takes minutes to compile.
pub use async_recursion::async_recursion as boxed;

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// A failure that a user can act on: a short fixed summary, and a detail that says what failed, why, and what to do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct UserError {
    pub summary: &'static str,
    pub detail: String,
    pub kind: ErrorKind,
}

/// Lets callers treat some errors specially without matching on their text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// Another run is changing the cluster, or has changed it since this run's state was written.
    Superseded,
    /// The cluster has no quorum, or the change would cost it.
    Quorum,
    /// etcd has auth on, and denies permission to every certificate that the provider has.
    PermissionDenied,
    Other,
}

impl UserError {
    pub fn new(summary: &'static str, detail: impl Into<String>) -> Self {
        Self { summary, detail: detail.into(), kind: ErrorKind::Other }
    }

    pub fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn kind_of(error: &anyhow::Error) -> ErrorKind {
        error.downcast_ref::<Self>().map_or(ErrorKind::Other, |error| error.kind)
    }
}

/// Text that stays out of `Debug` output.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Seconds since 1970.
pub type Timestamp = i64;

pub fn now() -> Timestamp {
    OffsetDateTime::now_utc().unix_timestamp()
}

pub fn rfc3339(at: Timestamp) -> String {
    let formatted = OffsetDateTime::from_unix_timestamp(at).ok().and_then(|at| at.format(&Rfc3339).ok());
    formatted.unwrap_or_else(|| at.to_string())
}

pub fn parse_rfc3339(text: &str) -> Option<Timestamp> {
    OffsetDateTime::parse(text, &Rfc3339).ok().map(OffsetDateTime::unix_timestamp)
}

pub fn sha256(data: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, data.as_ref()))
}

/// A short digest, for labels and comparisons.
pub fn stamp(data: impl AsRef<[u8]>) -> String {
    sha256(data)[..20].to_owned()
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system supplies random numbers");
    bytes
}

pub fn random_id() -> String {
    hex::encode(random_bytes::<8>())
}

/// Only for the provider's own types, whose map keys are all strings, so that serialising cannot fail.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the provider's types serialise to JSON")
}

/// Ignores poisoning, because the panic that caused it has already been reported as a diagnostic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs futures concurrently. Unlike `try_join_all`, it waits for all of them before it returns the first error, so
/// that none is dropped before it has cleaned up.
pub async fn all_ok<T, E>(work: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>) -> Result<Vec<T>, E> {
    futures::future::join_all(work).await.into_iter().collect()
}

pub fn join(items: impl IntoIterator<Item = impl fmt::Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// `host:port`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// `0.0.0.0` or `::`.
pub fn is_unspecified(address: &str) -> bool {
    address.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_unspecified())
}

/// Splits `host`, `host:port`, `[v6]:port` or a bare IPv6 address.
pub fn split_authority(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']')? {
            (host, "") => (host, None),
            (host, port) => (host, Some(port.strip_prefix(':')?)),
        },
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    let port = port.map(str::parse).transpose().ok()?;
    (!host.is_empty()).then_some((host, port))
}

/// A file's text, also where PowerShell's `>` has made it UTF-16.
pub fn decode_text(bytes: &[u8]) -> String {
    let units = |rest: &[u8], read: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(read).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => units(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => units(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// A path on this machine, which may start with `~/`.
pub fn expand_home(path: &str) -> std::path::PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or(path.into(), |(rest, home)| home.join(rest))
}

/// Removes a byte-order mark, blank lines, carriage returns and the whitespace around each line.
pub fn tidy_lines(text: &str) -> String {
    join(text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()), "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn authorities_split() {
        assert_eq!(split_authority("a"), Some(("a", None)));
        assert_eq!(split_authority("a:22"), Some(("a", Some(22))));
        assert_eq!(split_authority("fd00::1"), Some(("fd00::1", None)));
        assert_eq!(split_authority("[fd00::1]:22"), Some(("fd00::1", Some(22))));
        for bad in ["", ":22", "a:b", "a:70000", "[fd00::1", "[fd00::1]22"] {
            assert_eq!(split_authority(bad), None, "{bad}");
        }
    }
}
