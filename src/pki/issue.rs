//! Signs certificates.

use super::{Certificate, Identity, PrivateKey, Usage, der};
use crate::support::{Timestamp, random_bytes};
use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyIdMethod, SanType, SigningKey,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::IpAddr;
use time::OffsetDateTime;

/// Certificates start this long before they are made, for hosts whose clocks are behind.
pub const BACKDATE: i64 = 3600;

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

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lifetime {
    pub validity: i64,
    pub renew_threshold: i64,
}

impl Lifetime {
    pub const YEAR: i64 = 8760 * 3600;
    const THRESHOLD: i64 = 720 * 3600;

    /// The default threshold shrinks for short-lived certificates, which would otherwise be due from birth.
    pub fn new(validity: Option<i64>, renew_threshold: Option<i64>) -> Self {
        let validity = validity.unwrap_or(Self::YEAR);
        let default = if validity > Self::THRESHOLD { Self::THRESHOLD } else { validity / 3 };
        Self { validity, renew_threshold: renew_threshold.unwrap_or(default) }
    }

    pub fn due(&self, certificate: &Certificate, now: Timestamp) -> bool {
        certificate.not_after - self.renew_threshold <= now
    }

    /// One that is not valid yet was issued by a machine whose clock was ahead.
    pub fn needs_reissuing(&self, certificate: &Certificate, now: Timestamp) -> bool {
        self.due(certificate, now) || certificate.is_not_yet_valid(now)
    }

    /// Whether the certificate was issued for this long, by us or by the Go provider.
    pub fn fits(&self, certificate: &Certificate) -> bool {
        let span = certificate.not_after - certificate.not_before;
        [span, span - BACKDATE].iter().any(|span| (span - self.validity).abs() <= 1)
    }
}

/// Signs for `key`, with itself if there is no issuer. What `previous` signed stays valid under its successor.
pub fn issue(
    profile: &Profile,
    key: &PrivateKey,
    issuer: Option<&Identity>,
    previous: Option<&Certificate>,
    (now, validity): (Timestamp, i64),
) -> Result<Certificate> {
    let previous = previous.filter(|old| {
        let same_name =
            (&old.profile.common_name, &old.profile.organization) == (&profile.common_name, &profile.organization);
        same_name && old.belongs_to(key)
    });
    let mut params = parameters(profile, now, validity)?;
    if let Some(id) = previous.and_then(|old| old.key_id.clone()) {
        params.key_identifier_method = KeyIdMethod::PreSpecified(id);
    }
    let signer = issuer.map_or(key, |issuer| &issuer.key);
    let draft = match issuer {
        None => params.self_signed(key.pair())?,
        Some(issuer) => {
            let mut issuer_params = CertificateParams::default();
            if let Some(id) = &issuer.certificate().key_id {
                issuer_params.key_identifier_method = KeyIdMethod::PreSpecified(id.clone());
                params.use_authority_key_identifier_extension = true;
            }
            params.signed_by(key.pair(), &Issuer::new(issuer_params, signer.pair()))?
        }
    };
    let subject = previous.map(|old| &old.subject[..]);
    let issuer_name = issuer.map(|issuer| &issuer.certificate().subject[..]).or(subject);
    Ok(Certificate::from_der(&with_names(draft.der(), issuer_name, subject, signer)?)?)
}

fn parameters(profile: &Profile, now: Timestamp, validity: i64) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    for (kind, value) in [(DnType::OrganizationName, &profile.organization), (DnType::CommonName, &profile.common_name)]
    {
        if !value.is_empty() {
            params.distinguished_name.push(kind, value.as_str());
        }
    }
    let mut serial = random_bytes::<16>();
    serial[0] = serial[0] & 0x7f | 0x40;
    params.serial_number = Some(serial.to_vec().into());
    params.not_before = OffsetDateTime::from_unix_timestamp(now - BACKDATE)?;
    params.not_after = OffsetDateTime::from_unix_timestamp(now + validity)?;
    params.is_ca = if profile.ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
    params.key_usages = profile.usages.iter().filter_map(|usage| usage.basic()).collect();
    params.extended_key_usages = profile.usages.iter().filter_map(|usage| usage.extended()).collect();
    for name in &profile.dns_names {
        let ascii =
            name.as_str().try_into().with_context(|| format!("the DNS name {name:?} is not ASCII: use punycode"))?;
        params.subject_alt_names.push(SanType::DnsName(ascii));
    }
    params.subject_alt_names.extend(profile.ip_addresses.iter().copied().map(SanType::IpAddress));
    Ok(params)
}

/// Go matches names byte for byte, and rcgen would encode them anew. So the originals are put back and signed again.
fn with_names(draft: &[u8], issuer: Option<&[u8]>, subject: Option<&[u8]>, signer: &PrivateKey) -> Result<Vec<u8>> {
    const ISSUER: usize = 3;
    const SUBJECT: usize = 5;
    let parts = der::children(draft).filter(|parts| parts.len() == 3).context("malformed certificate")?;
    let mut fields =
        der::children(parts[0]).filter(|fields| fields.len() > SUBJECT).context("malformed certificate")?;
    fields[ISSUER] = issuer.unwrap_or(fields[ISSUER]);
    fields[SUBJECT] = subject.unwrap_or(fields[SUBJECT]);
    let body = der::sequence(&fields);
    let signature = der::element(der::BIT_STRING, &[&[0], &signer.pair().sign(&body)?[..]].concat());
    Ok(der::sequence(&[&body, parts[1], &signature]))
}
