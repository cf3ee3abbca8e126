//! Writes and reads certificate revocation lists (RFC 5280), in DER.

use super::x509::time;
use super::{Algorithm, Identity, PrivateKey, Profile};
use crate::support::Timestamp;
use anyhow::Result;
use der::asn1::BitString;
use der::{Any, Decode, Encode, Sequence};
use std::collections::BTreeSet;
use x509_cert::serial_number::SerialNumber;
use x509_cert::time::Time;
use x509_cert::{AlgorithmIdentifier, Version};

/// In hex, as `Certificate::serial` has them.
pub type Serials = BTreeSet<String>;

#[derive(Sequence)]
struct Revoked {
    serial_number: SerialNumber,
    date: Time,
}

/// It has no date of expiry, since it is written anew only when it changes.
#[derive(Sequence)]
struct TbsCertList {
    version: Version,
    signature_algorithm: AlgorithmIdentifier,
    issuer: Any,
    this_update: Time,
    revoked: Option<Vec<Revoked>>,
}

#[derive(Sequence)]
struct CertificateList {
    tbs_cert_list: TbsCertList,
    signature_algorithm: AlgorithmIdentifier,
    signature: BitString,
}

/// etcd reads only the serial numbers, and checks no signature. So without the CA's key, any key signs.
pub fn write(serials: &Serials, ca: Option<&Identity>, now: Timestamp) -> Result<Vec<u8>> {
    let (issuer, key) = match ca.filter(|ca| !ca.key.is_withheld()) {
        Some(ca) => (ca.certificate().subject.clone(), ca.key.clone()),
        None => (
            super::x509::distinguished_name(&Profile::new("flexkube", &[]))?,
            PrivateKey::generate(Algorithm::EcdsaP256)?,
        ),
    };
    let entry =
        |serial: &String| Ok(Revoked { serial_number: SerialNumber::new(&hex::decode(serial)?)?, date: time(now)? });
    let revoked = serials.iter().map(entry).collect::<Result<Vec<_>>>()?;
    let tbs_cert_list = TbsCertList {
        version: Version::V2,
        signature_algorithm: key.signature_algorithm(),
        issuer: Any::from_der(&issuer)?,
        this_update: time(now)?,
        revoked: Some(revoked).filter(|revoked| !revoked.is_empty()),
    };
    let signature = BitString::from_bytes(&key.sign(&tbs_cert_list.to_der()?)?)?;
    Ok(CertificateList { tbs_cert_list, signature_algorithm: key.signature_algorithm(), signature }.to_der()?)
}

/// None if the list is damaged.
pub fn read(der: &[u8]) -> Option<Serials> {
    let (_, list) = x509_parser::parse_x509_crl(der).ok()?;
    Some(list.iter_revoked_certificates().map(|revoked| hex::encode(revoked.serial().to_bytes_be())).collect())
}
