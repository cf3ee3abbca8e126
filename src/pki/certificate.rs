//! Parsed certificates, and what they prove.

use super::pem::{self, PemError};
use super::{PrivateKey, Profile, Usage};
use crate::support::{Timestamp, lock, stamp};
use anyhow::Result;
use der::Decode;
use der::asn1::AnyRef;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::parse_x509_certificate;
use x509_parser::x509::AttributeTypeAndValue;

/// How many seconds the issuer's clock may be ahead before a certificate counts as not yet valid.
const CLOCK_SLACK: i64 = 60;

/// Cheap to clone. Clones share the results of signature checks, because the same certificates are checked repeatedly.
#[derive(Clone, Debug)]
pub struct Certificate(Arc<Parsed>);

#[derive(Debug)]
pub struct Parsed {
    pub der: Vec<u8>,
    pub profile: Profile,
    /// In hex, without leading zeros.
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// True for a CA, and for an X.509 version 1 certificate, which has no extension to say whether it is one.
    pub may_sign: bool,
    /// Its issuer's key was withheld, so it has no signature. It counts as signed, for a plan, and is never written.
    pub is_draft: bool,
    pub(super) subject: Vec<u8>,
    pub(super) key_id: Option<Vec<u8>>,
    issuer: Vec<u8>,
    public_key: Vec<u8>,
    pub(super) constraints: Constraints,
    fingerprint: String,
    signer_id: String,
    /// The results of `signed_by` so far, by the issuer's `signer_id`.
    checked_signers: Mutex<BTreeMap<String, bool>>,
}

/// The extensions that limit how a certificate may be used. `constraints.rs` applies them.
#[derive(Debug)]
pub(super) struct Constraints {
    pub has_name_constraints: bool,
    pub path_length_limit: Option<u32>,
    /// Its OID.
    pub unknown_critical_extension: Option<String>,
}

impl Constraints {
    fn of(certificate: &X509Certificate) -> Self {
        let unknown = certificate.extensions().iter().find(|extension| {
            extension.critical && matches!(extension.parsed_extension(), ParsedExtension::UnsupportedExtension { .. })
        });
        let basic = certificate.basic_constraints().ok().flatten();
        Self {
            has_name_constraints: matches!(certificate.name_constraints(), Ok(Some(_))),
            path_length_limit: basic.and_then(|basic| basic.value.path_len_constraint),
            unknown_critical_extension: unknown.map(|extension| extension.oid.to_id_string()),
        }
    }
}

impl std::ops::Deref for Certificate {
    type Target = Parsed;

    fn deref(&self) -> &Parsed {
        &self.0
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.der == other.der
    }
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, PemError> {
        Self::new(der, false)
    }

    /// `issuer` is None if it is to be self-signed.
    pub(super) fn draft(der: &[u8], issuer: Option<&Self>) -> Result<Self, PemError> {
        let draft = Self::new(der, true)?;
        lock(&draft.checked_signers).insert(issuer.unwrap_or(&draft).signer_id(), true);
        Ok(draft)
    }

    fn new(der: &[u8], is_draft: bool) -> Result<Self, PemError> {
        let (_, parsed) = parse_x509_certificate(der).map_err(|_| PemError::BadCertificate)?;
        let text = |value: Option<&AttributeTypeAndValue>| value.and_then(|v| v.as_str().ok()).unwrap_or("").to_owned();
        let mut profile = Profile {
            common_name: text(parsed.subject().iter_common_name().next()),
            organization: text(parsed.subject().iter_organization().next()),
            ca: parsed.is_ca(),
            ..Profile::default()
        };
        let mut key_id = None;
        for extension in parsed.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => key_id = Some(id.0.to_vec()),
                ParsedExtension::KeyUsage(usage) => profile.usages.extend(Usage::from_bits(usage.flags)),
                ParsedExtension::ExtendedKeyUsage(_) => profile.usages.extend(extended_usages(extension.value)),
                ParsedExtension::SubjectAlternativeName(names) => {
                    names.general_names.iter().for_each(|name| add_name(&mut profile, name));
                }
                _ => {}
            }
        }
        let (subject, public_key) = (parsed.subject().as_raw(), &parsed.public_key().subject_public_key.data);
        Ok(Self(Arc::new(Parsed {
            der: der.to_vec(),
            serial: hex::encode(parsed.serial.to_bytes_be()),
            may_sign: profile.ca || parsed.version() == x509_parser::x509::X509Version::V1,
            profile,
            not_before: parsed.validity().not_before.timestamp(),
            not_after: parsed.validity().not_after.timestamp(),
            is_draft,
            subject: subject.to_vec(),
            key_id,
            issuer: parsed.issuer().as_raw().to_vec(),
            public_key: public_key.to_vec(),
            constraints: Constraints::of(&parsed),
            fingerprint: stamp(der),
            signer_id: stamp([subject, public_key].concat()),
            checked_signers: Mutex::default(),
        })))
    }

    pub fn pem(&self) -> String {
        pem::encode("CERTIFICATE", &self.der)
    }

    pub fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    /// A hash of the subject and public key. It stays the same when a CA is renewed, and so does what the CA verifies.
    pub fn signer_id(&self) -> String {
        self.signer_id.clone()
    }

    /// See `PrivateKey::digest`.
    pub fn key_digest(&self) -> String {
        stamp(&self.public_key)
    }

    pub fn belongs_to(&self, key: &PrivateKey) -> bool {
        self.public_key == key.public_bytes()
    }

    pub fn signed_by(&self, issuer: &Self) -> bool {
        let verify = || match (parse_x509_certificate(&self.der), parse_x509_certificate(&issuer.der)) {
            (Ok((_, child)), Ok((_, parent))) => {
                child.verify_signature(Some(parent.public_key())).is_ok() || ecdsa_verifies(&child, &issuer.public_key)
            }
            _ => false,
        };
        self.issuer == issuer.subject && *lock(&self.checked_signers).entry(issuer.signer_id()).or_insert_with(verify)
    }

    pub fn expired(&self, now: Timestamp) -> bool {
        self.not_after <= now
    }

    /// A `now` of zero stands for a time that is not known, as in a plan with no refresh before it.
    pub fn is_not_yet_valid(&self, now: Timestamp) -> bool {
        now != 0 && self.not_before > now + CLOCK_SLACK
    }

    /// Whether a client that dials `address` accepts this certificate.
    pub fn covers(&self, address: &str) -> bool {
        if let Ok(ip) = address.parse::<IpAddr>() {
            return self.profile.ip_addresses.contains(&ip);
        }
        let wildcard = address.split_once('.').map(|(_, domain)| format!("*.{domain}")).unwrap_or_default();
        self.profile
            .dns_names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(address) || name.eq_ignore_ascii_case(&wildcard))
    }

    /// A certificate that lists no extended usage allows them all.
    pub fn allows(&self, usage: Usage) -> bool {
        let usages = &self.profile.usages;
        usages.contains(&usage)
            || usages.contains(&Usage::ANY)
            || usages.iter().all(|listed| listed.extended().is_none())
    }
}

/// Verifies the combinations of curve and hash that x509-parser lacks. The key's length tells the curve.
fn ecdsa_verifies(certificate: &X509Certificate, key: &[u8]) -> bool {
    use aws_lc_rs::signature::{self, UnparsedPublicKey};
    let algorithm = match (certificate.signature_algorithm.algorithm.to_id_string().as_str(), key.len()) {
        ("1.2.840.10045.4.3.2", 133) => &signature::ECDSA_P521_SHA256_ASN1,
        ("1.2.840.10045.4.3.3", 133) => &signature::ECDSA_P521_SHA384_ASN1,
        ("1.2.840.10045.4.3.4", 133) => &signature::ECDSA_P521_SHA512_ASN1,
        ("1.2.840.10045.4.3.4", 97) => &signature::ECDSA_P384_SHA512_ASN1,
        ("1.2.840.10045.4.3.4", 65) => &signature::ECDSA_P256_SHA512_ASN1,
        _ => return false,
    };
    UnparsedPublicKey::new(algorithm, key)
        .verify(certificate.tbs_certificate.as_ref(), &certificate.signature_value.data)
        .is_ok()
}

/// Leaves out the usages that the provider has no name for.
fn extended_usages(extension: &[u8]) -> Vec<Usage> {
    // Each element is decoded by itself, so that one OID which `der` cannot represent does not hide the others.
    let elements = Vec::<AnyRef>::from_der(extension).unwrap_or_default();
    elements.into_iter().filter_map(|element| Usage::from_oid(element.decode_as().ok()?)).collect()
}

fn add_name(profile: &mut Profile, name: &GeneralName) {
    match name {
        GeneralName::DNSName(name) => {
            profile.dns_names.insert((*name).to_owned());
        }
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            profile.ip_addresses.extend(v4.or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from)));
        }
        _ => {}
    }
}

/// One certificate or more: a leaf with its intermediates, or a bundle of CAs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Chain(Vec<Certificate>);

impl Chain {
    pub fn parse(text: &str) -> Result<Self, PemError> {
        let blocks = pem::decode(text)?;
        let certificates = blocks.iter().filter(|block| block.label == "CERTIFICATE");
        let certificates =
            certificates.map(|block| Certificate::from_der(&block.der)).collect::<Result<Vec<_>, _>>()?;
        Self::of(certificates).ok_or_else(|| match blocks.iter().any(|block| block.label.ends_with("PRIVATE KEY")) {
            true => PemError::KeyForCertificate,
            false => PemError::Other { found: blocks[0].label.clone(), wanted: "certificate" },
        })
    }

    /// Drops duplicates. None if there are no certificates.
    pub fn of(certificates: impl IntoIterator<Item = Certificate>) -> Option<Self> {
        let mut seen = std::collections::HashSet::new();
        let unique: Vec<_> = certificates.into_iter().filter(|one| seen.insert(one.fingerprint())).collect();
        (!unique.is_empty()).then_some(Self(unique))
    }

    pub fn first(&self) -> &Certificate {
        &self.0[0]
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Certificate> {
        self.0.iter()
    }

    pub fn pem(&self) -> String {
        self.iter().map(Certificate::pem).collect()
    }

    /// The same chain with another first certificate.
    pub fn with_first(&self, first: Certificate) -> Self {
        Self([first].into_iter().chain(self.iter().skip(1).cloned()).collect())
    }

    /// Whether the leaf is `ca`, or was signed by it directly or through the chain's intermediates.
    pub fn leads_to(&self, ca: &Certificate) -> bool {
        self.path_to(ca).is_some()
    }

    /// The leaf, the intermediates that are needed, and `ca`.
    pub fn path_to<'a>(&'a self, ca: &'a Certificate) -> Option<Vec<&'a Certificate>> {
        let mut path = self.issuer_path();
        let last = path.iter().position(|certificate| *certificate == ca || certificate.signed_by(ca))?;
        path.truncate(last + 1);
        path.extend((path[last] != ca).then_some(ca));
        Some(path)
    }

    /// The first certificate, its issuer, that one's issuer and so on, as far as the chain has them.
    pub(super) fn issuer_path(&self) -> Vec<&Certificate> {
        let mut path = vec![self.first()];
        while let Some(issuer) =
            self.iter().find(|next| !path.contains(next) && next.profile.ca && path[path.len() - 1].signed_by(next))
        {
            path.push(issuer);
        }
        path
    }
}

impl From<Certificate> for Chain {
    fn from(certificate: Certificate) -> Self {
        Self(vec![certificate])
    }
}

impl TryFrom<String> for Chain {
    type Error = PemError;
    fn try_from(text: String) -> Result<Self, PemError> {
        Self::parse(&text)
    }
}

impl From<Chain> for String {
    fn from(chain: Chain) -> Self {
        chain.pem()
    }
}

/// A key with its certificate, which comes first in the chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub chain: Chain,
    pub key: PrivateKey,
}

impl Identity {
    /// None if no certificate in the chain is the key's.
    pub fn new(mut chain: Chain, key: PrivateKey) -> Option<Self> {
        let own = chain.iter().position(|certificate| certificate.belongs_to(&key))?;
        chain.0[..=own].rotate_right(1);
        Some(Self { chain, key })
    }

    pub fn parse(certificate: &str, key: &str) -> Option<Self> {
        Self::new(Chain::parse(certificate).ok()?, PrivateKey::parse(key).ok()?)
    }

    pub fn certificate(&self) -> &Certificate {
        self.chain.first()
    }

    /// Whether it can be used: its key is not withheld, and no certificate in its chain is a draft.
    pub fn is_complete(&self) -> bool {
        !self.key.is_withheld() && self.chain.iter().all(|certificate| !certificate.is_draft)
    }
}
