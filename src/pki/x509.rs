//! Encodes and signs an X.509 certificate (RFC 5280).

use super::{PrivateKey, Profile};
use crate::support::{Timestamp, random_bytes};
use anyhow::{Context, Result};
use der::asn1::{Any, BitString, Ia5String, OctetString, Utf8StringRef};
use der::oid::AssociatedOid;
use der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use der::{DateTime, Decode, Encode, Sequence};
use std::time::Duration;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::name::{RdnSequence, RelativeDistinguishedName};
use x509_cert::serial_number::SerialNumber;
use x509_cert::time::{Time, Validity};
use x509_cert::{AlgorithmIdentifier, SubjectPublicKeyInfo, Version};

/// Everything that goes into a new certificate, apart from its random serial number.
pub(super) struct Template<'a> {
    pub profile: &'a Profile,
    /// The subject's `SubjectPublicKeyInfo` in DER.
    pub public_key_info: &'a [u8],
    pub key_id: &'a [u8],
    /// A distinguished name in DER.
    pub subject: &'a [u8],
    /// A distinguished name in DER.
    pub issuer: &'a [u8],
    pub issuer_key_id: Option<&'a [u8]>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

/// The signed part of a certificate. etcd compares issuer and subject byte for byte, so they keep their encoding.
/// x509-cert's own type would decode them and sort their attributes.
#[derive(Sequence)]
struct TbsCertificate {
    #[asn1(context_specific = "0")]
    version: Version,
    serial_number: SerialNumber,
    signature_algorithm: AlgorithmIdentifier,
    issuer: Any,
    validity: Validity,
    subject: Any,
    public_key: SubjectPublicKeyInfo,
    #[asn1(context_specific = "3")]
    extensions: Vec<Extension>,
}

#[derive(Sequence)]
struct SignedCertificate {
    tbs_certificate: TbsCertificate,
    signature_algorithm: AlgorithmIdentifier,
    signature: BitString,
}

impl Template<'_> {
    /// Returns the certificate in DER. A withheld key leaves the signature empty.
    pub fn sign(&self, signing_key: &PrivateKey) -> Result<Vec<u8>> {
        let signature_algorithm = signing_key.signature_algorithm();
        let tbs_certificate = TbsCertificate {
            version: Version::V3,
            serial_number: random_serial_number()?,
            signature_algorithm: signature_algorithm.clone(),
            issuer: Any::from_der(self.issuer)?,
            validity: Validity::new(time(self.not_before)?, time(self.not_after)?),
            subject: Any::from_der(self.subject)?,
            public_key: SubjectPublicKeyInfo::from_der(self.public_key_info)?,
            extensions: self.extensions()?,
        };
        let signature =
            if signing_key.is_withheld() { vec![] } else { signing_key.sign(&tbs_certificate.to_der()?)? };
        let signature = BitString::from_bytes(&signature)?;
        Ok(SignedCertificate { tbs_certificate, signature_algorithm, signature }.to_der()?)
    }

    fn extensions(&self) -> Result<Vec<Extension>> {
        let profile = self.profile;
        let mut extensions = vec![];
        if let Some(id) = self.issuer_key_id {
            let key_identifier = Some(OctetString::new(id)?);
            extensions.push(extension(&AuthorityKeyIdentifier { key_identifier, ..Default::default() })?);
        }
        let names = subject_alternative_names(profile)?;
        if !names.is_empty() {
            // RFC 5280 makes this extension critical when the subject, which is made of these two, is empty.
            let critical = profile.common_name.is_empty() && profile.organization.is_empty();
            extensions.push(Extension { critical, ..extension(&SubjectAltName(names))? });
        }
        let mut key_usage = KeyUsage(Default::default());
        for flag in profile.usages.iter().filter_map(|usage| usage.key_usage_flag()) {
            key_usage.0 |= flag;
        }
        if !key_usage.0.is_empty() {
            extensions.push(critical_extension(&key_usage)?);
        }
        let extended_usages: Vec<_> = profile.usages.iter().filter_map(|usage| usage.extended()).collect();
        if !extended_usages.is_empty() {
            extensions.push(extension(&ExtendedKeyUsage(extended_usages))?);
        }
        extensions.push(extension(&SubjectKeyIdentifier(OctetString::new(self.key_id)?))?);
        extensions.push(critical_extension(&BasicConstraints { ca: profile.ca, path_len_constraint: None })?);
        Ok(extensions)
    }
}

/// The profile's organization and common name as a distinguished name in DER.
pub(super) fn distinguished_name(profile: &Profile) -> Result<Vec<u8>> {
    let mut name = RdnSequence::default();
    for (oid, text) in [(ORGANIZATION_NAME, &profile.organization), (COMMON_NAME, &profile.common_name)] {
        if !text.is_empty() {
            let attribute = AttributeTypeAndValue { oid, value: Utf8StringRef::new(text)?.into() };
            name.push(RelativeDistinguishedName::try_from(vec![attribute])?);
        }
    }
    Ok(name.to_der()?)
}

fn subject_alternative_names(profile: &Profile) -> Result<Vec<GeneralName>> {
    let mut names = vec![];
    for name in &profile.dns_names {
        let ascii =
            Ia5String::new(name).with_context(|| format!("the DNS name {name:?} is not ASCII: use punycode"))?;
        names.push(GeneralName::DnsName(ascii));
    }
    names.extend(profile.ip_addresses.iter().copied().map(GeneralName::from));
    Ok(names)
}

fn extension<T: AssociatedOid + Encode>(value: &T) -> Result<Extension> {
    Ok(Extension { extn_id: T::OID, critical: false, extn_value: OctetString::new(value.to_der()?)? })
}

fn critical_extension<T: AssociatedOid + Encode>(value: &T) -> Result<Extension> {
    Ok(Extension { critical: true, ..extension(value)? })
}

/// Always positive and 16 bytes long.
fn random_serial_number() -> Result<SerialNumber> {
    let mut bytes = random_bytes::<16>();
    bytes[0] = bytes[0] & 0x7f | 0x40;
    Ok(SerialNumber::new(&bytes)?)
}

/// The `der` crate cannot encode a date before 1970, so an earlier time becomes the start of that year.
pub(super) fn time(at: Timestamp) -> Result<Time> {
    let since_1970 = Duration::from_secs(at.try_into().unwrap_or(0));
    Ok(DateTime::from_unix_duration(since_1970)?.into())
}
