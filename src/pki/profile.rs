//! The names and usages that a certificate is issued for.

use super::Usage;
use std::collections::BTreeSet;
use std::net::IpAddr;

/// What a certificate says, apart from its key, issuer and dates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub common_name: String,
    pub organization: String,
    pub ca: bool,
    pub dns_names: BTreeSet<String>,
    pub ip_addresses: BTreeSet<IpAddr>,
    pub usages: BTreeSet<Usage>,
}

impl Profile {
    pub fn new(common_name: &str, purposes: &[Usage]) -> Self {
        Self {
            common_name: common_name.to_owned(),
            ca: purposes.contains(&Usage::CERT_SIGNING),
            usages: [Usage::SIGNATURE, Usage::ENCIPHERMENT].iter().chain(purposes).copied().collect(),
            ..Self::default()
        }
    }

    pub(super) fn has_same_subject(&self, other: &Self) -> bool {
        self.common_name == other.common_name && self.organization == other.organization
    }

    pub fn has_name(&self, name: &str) -> bool {
        name.parse().map_or_else(|_| self.dns_names.contains(name), |ip| self.ip_addresses.contains(&ip))
    }

    /// Adds IP addresses and DNS names alike.
    pub fn named<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        for name in names {
            match name.parse() {
                Ok(ip) => self.ip_addresses.insert(ip),
                Err(_) => self.dns_names.insert(name.to_owned()),
            };
        }
        self
    }
}
