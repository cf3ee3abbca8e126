//! Key usages, under the Go provider's names.

use anyhow::Result;
use rcgen::{ExtendedKeyUsagePurpose, KeyUsagePurpose};

/// In the order of their bits.
const BASIC: [(&str, KeyUsagePurpose); 9] = [
    ("digital_signature", KeyUsagePurpose::DigitalSignature),
    ("content_commitment", KeyUsagePurpose::ContentCommitment),
    ("key_encipherment", KeyUsagePurpose::KeyEncipherment),
    ("data_encipherment", KeyUsagePurpose::DataEncipherment),
    ("key_agreement", KeyUsagePurpose::KeyAgreement),
    ("cert_signing", KeyUsagePurpose::KeyCertSign),
    ("crl_signing", KeyUsagePurpose::CrlSign),
    ("encipher_only", KeyUsagePurpose::EncipherOnly),
    ("decipher_only", KeyUsagePurpose::DecipherOnly),
];

const EXTENDED: [(&str, &[u64]); 12] = [
    ("any_extended", &[2, 5, 29, 37, 0]),
    ("server_auth", &[1, 3, 6, 1, 5, 5, 7, 3, 1]),
    ("client_auth", &[1, 3, 6, 1, 5, 5, 7, 3, 2]),
    ("code_signing", &[1, 3, 6, 1, 5, 5, 7, 3, 3]),
    ("email_protection", &[1, 3, 6, 1, 5, 5, 7, 3, 4]),
    ("ipsec_end_system", &[1, 3, 6, 1, 5, 5, 7, 3, 5]),
    ("ipsec_tunnel", &[1, 3, 6, 1, 5, 5, 7, 3, 6]),
    ("ipsec_user", &[1, 3, 6, 1, 5, 5, 7, 3, 7]),
    ("timestamping", &[1, 3, 6, 1, 5, 5, 7, 3, 8]),
    ("ocsp_signing", &[1, 3, 6, 1, 5, 5, 7, 3, 9]),
    ("microsoft_server_gated_crypto", &[1, 3, 6, 1, 4, 1, 311, 10, 3, 3]),
    ("netscape_server_gated_crypto", &[2, 16, 840, 1, 113730, 4, 1]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usage(&'static str);

impl Usage {
    pub const SIGNATURE: Self = Self("digital_signature");
    pub const ENCIPHERMENT: Self = Self("key_encipherment");
    pub const CERT_SIGNING: Self = Self("cert_signing");
    pub const SERVER: Self = Self("server_auth");
    pub const CLIENT: Self = Self("client_auth");
    pub const ANY: Self = Self("any_extended");

    pub fn parse(name: &str) -> Result<Self, String> {
        let names = || BASIC.iter().map(|(name, _)| *name).chain(EXTENDED.iter().map(|(name, _)| *name));
        let known = names().find(|known| *known == name.trim()).map(Self);
        known
            .ok_or_else(|| format!("{name:?} is not a key usage. Use any of: {}.", crate::support::join(names(), ", ")))
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    pub(super) fn from_bits(bits: u16) -> impl Iterator<Item = Self> {
        BASIC.iter().enumerate().filter(move |(bit, _)| bits >> bit & 1 == 1).map(|(_, (name, _))| Self(name))
    }

    pub(super) fn from_oid(arcs: &[u64]) -> Option<Self> {
        EXTENDED.iter().find(|(_, oid)| *oid == arcs).map(|(name, _)| Self(name))
    }

    pub(super) fn basic(self) -> Option<KeyUsagePurpose> {
        BASIC.iter().find(|(name, _)| *name == self.0).map(|(_, purpose)| *purpose)
    }

    pub(super) fn extended(self) -> Option<ExtendedKeyUsagePurpose> {
        EXTENDED.iter().find(|(name, _)| *name == self.0).map(|(_, oid)| ExtendedKeyUsagePurpose::Other(oid.to_vec()))
    }
}
