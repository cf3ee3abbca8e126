//! The limits that a CA puts on what it signs, as Go's crypto/x509 applies them for etcd.

use super::{Certificate, Chain, Usage};
use std::net::IpAddr;
use x509_parser::extensions::{GeneralName, GeneralSubtree};
use x509_parser::parse_x509_certificate;

impl Certificate {
    /// Whether this CA's name constraints allow it to sign for an IP address or a DNS name.
    pub fn permits_name(&self, name: &str) -> bool {
        if !self.constraints.has_name_constraints {
            return true;
        }
        let Ok((_, parsed)) = parse_x509_certificate(&self.der) else { return true };
        let Ok(Some(constraints)) = parsed.name_constraints() else { return true };
        let matches = |subtrees: &Option<Vec<GeneralSubtree>>| -> Vec<bool> {
            subtrees.iter().flatten().filter_map(|subtree| is_in_subtree(name, &subtree.base)).collect()
        };
        let permitted = matches(&constraints.value.permitted_subtrees);
        (permitted.is_empty() || permitted.contains(&true))
            && !matches(&constraints.value.excluded_subtrees).contains(&true)
    }

    /// Its subject alternative names, as text.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.profile.dns_names.iter().cloned().chain(self.profile.ip_addresses.iter().map(IpAddr::to_string))
    }

    /// A certificate that lists no basic usage allows them all.
    fn may_sign_certificates(&self) -> bool {
        let usages = &self.profile.usages;
        usages.contains(&Usage::CERT_SIGNING) || usages.iter().all(|usage| usage.key_usage_flag().is_none())
    }
}

impl Chain {
    /// Whether the first certificate, and each of its issuers in the chain, may sign for the name.
    pub fn permits_name(&self, name: &str) -> bool {
        self.issuer_path().iter().all(|ca| ca.permits_name(name))
    }

    /// Why etcd would reject this chain for `usages` although it leads to `ca`, dates aside. It completes "because …".
    pub fn violation_under(&self, ca: &Certificate, usages: &[Usage]) -> Option<String> {
        let path = self.path_to(ca)?;
        let unknown_extension = path.iter().find_map(|certificate| {
            let (name, oid) =
                (&certificate.profile.common_name, certificate.constraints.unknown_critical_extension.as_ref()?);
            Some(format!("{name:?} has the critical extension {oid}, which etcd does not know"))
        });
        let violation_of_issuer = |(intermediates_below, issuer): (usize, &&Certificate)| {
            let violation = if let Some(name) = self.first().names().find(|name| !issuer.permits_name(name)) {
                format!("has name constraints that exclude {name}")
            } else if !issuer.may_sign_certificates() {
                "lacks the key usage keyCertSign".into()
            } else if issuer.constraints.path_length_limit.is_some_and(|limit| intermediates_below > limit as usize) {
                "has a path length constraint that allows fewer intermediates".into()
            } else {
                let usage = usages.iter().find(|usage| !issuer.allows(**usage))?;
                format!("has an extended key usage that leaves out {}", usage.name())
            };
            Some(format!("the CA {:?} {violation}", issuer.profile.common_name))
        };
        unknown_extension.or_else(|| path.iter().skip(1).enumerate().find_map(violation_of_issuer))
    }
}

/// None where the subtree is about another kind of name.
fn is_in_subtree(name: &str, base: &GeneralName) -> Option<bool> {
    match (name.parse::<IpAddr>(), base) {
        (Ok(IpAddr::V4(ip)), GeneralName::IPAddress(range)) => Some(is_in_range(&ip.octets(), range)),
        (Ok(IpAddr::V6(ip)), GeneralName::IPAddress(range)) => Some(is_in_range(&ip.octets(), range)),
        (Err(_), GeneralName::DNSName(domain)) => {
            let (name, domain) = (name.to_ascii_lowercase(), domain.to_ascii_lowercase());
            // With a leading dot, a constraint stands for the subdomains only.
            let is_subdomain = name.ends_with(&format!(".{}", domain.trim_start_matches('.')));
            Some(domain.is_empty() || name == domain || is_subdomain)
        }
        _ => None,
    }
}

/// `range` is an address followed by its mask.
fn is_in_range(address: &[u8], range: &[u8]) -> bool {
    let (network, mask) = range.split_at(range.len() / 2);
    address.len() == network.len()
        && address.iter().zip(network).zip(mask).all(|((own, network), mask)| own & mask == network & mask)
}
