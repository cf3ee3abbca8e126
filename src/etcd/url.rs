//! The URLs on which members listen.

use crate::support::{is_unspecified, split_authority};

#[derive(Clone, Debug, PartialEq)]
pub struct Url {
    pub plain: bool,
    pub host: String,
    pub port: u16,
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").filter(|(scheme, _)| matches!(*scheme, "http" | "https"))?;
        let (host, port) = split_authority(rest.trim_end_matches('/'))?;
        Some(Self { plain: scheme == "http", host: host.into(), port: port? })
    }

    /// Where to connect to a listener at this URL, from its own host.
    pub fn dialable(mut self) -> Self {
        if is_unspecified(&self.host) {
            self.host = "127.0.0.1".into();
        }
        self
    }
}
