//! Key usages, under the Go provider's names.

use anyhow::Result;
use der::oid::ObjectIdentifier;
use x509_cert::ext::pkix::KeyUsages;

const BASIC: [(&str, KeyUsages); 9] = [
    ("digital_signature", KeyUsages::DigitalSignature),
    ("content_commitment", KeyUsages::NonRepudiation),
    ("key_encipherment", KeyUsages::KeyEncipherment),
    ("data_encipherment", KeyUsages::DataEncipherment),
    ("key_agreement", KeyUsages::KeyAgreement),
    ("cert_signing", KeyUsages::KeyCertSign),
    ("crl_signing", KeyUsages::CRLSign),
    ("encipher_only", KeyUsages::EncipherOnly),
    ("decipher_only", KeyUsages::DecipherOnly),
];

const EXTENDED: [(&str, ObjectIdentifier); 12] = [
    ("any_extended", ObjectIdentifier::new_unwrap("2.5.29.37.0")),
    ("server_auth", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1")),
    ("client_auth", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.2")),
    ("code_signing", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.3")),
    ("email_protection", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.4")),
    ("ipsec_end_system", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.5")),
    ("ipsec_tunnel", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.6")),
    ("ipsec_user", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.7")),
    ("timestamping", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.8")),
    ("ocsp_signing", ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.9")),
    ("microsoft_server_gated_crypto", ObjectIdentifier::new_unwrap("1.3.6.1.4.1.311.10.3.3")),
    ("netscape_server_gated_crypto", ObjectIdentifier::new_unwrap("2.16.840.1.113730.4.1")),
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
        let listed = der::flagset::FlagSet::<KeyUsages>::new_truncated(bits);
        BASIC.iter().filter(move |(_, flag)| listed.contains(*flag)).map(|(name, _)| Self(name))
    }

    pub(super) fn from_oid(wanted: ObjectIdentifier) -> Option<Self> {
        EXTENDED.iter().find(|(_, oid)| *oid == wanted).map(|(name, _)| Self(name))
    }

    pub(super) fn key_usage_flag(self) -> Option<KeyUsages> {
        BASIC.iter().find(|(name, _)| *name == self.0).map(|(_, purpose)| *purpose)
    }

    pub(super) fn extended(self) -> Option<ObjectIdentifier> {
        EXTENDED.iter().find(|(name, _)| *name == self.0).map(|(_, oid)| *oid)
    }
}
