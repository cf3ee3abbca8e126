//! Issues certificates, and says when they are due for renewal.

use super::x509::{self, Template};
use super::{Algorithm, Certificate, Identity, PrivateKey, Profile, Usage};
use crate::support::Timestamp;
use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// Certificates start this long before they are made, for hosts whose clocks are behind.
pub const BACKDATE: i64 = 3600;

/// For how long a certificate is valid, and how long before its expiry it is renewed. Both are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lifetime {
    pub validity: i64,
    pub renew_threshold: i64,
}

impl Lifetime {
    pub const YEAR: i64 = 8760 * 3600;
    const THRESHOLD: i64 = 720 * 3600;

    /// The default threshold shrinks for short-lived certificates, which would otherwise be due for renewal at once.
    pub fn new(validity: Option<i64>, renew_threshold: Option<i64>) -> Self {
        let validity = validity.unwrap_or(Self::YEAR);
        let default = if validity > Self::THRESHOLD { Self::THRESHOLD } else { validity / 3 };
        Self { validity, renew_threshold: renew_threshold.unwrap_or(default) }
    }

    /// That of a certificate which this provider has issued.
    pub fn of(certificate: &Certificate) -> Self {
        Self::new(Some(certificate.not_after - certificate.not_before - BACKDATE), None)
    }

    pub fn due(&self, certificate: &Certificate, now: Timestamp) -> bool {
        certificate.not_after - self.renew_threshold <= now
    }

    /// A certificate that is not valid yet was issued by a machine whose clock was ahead.
    pub fn needs_reissuing(&self, certificate: &Certificate, now: Timestamp) -> bool {
        self.due(certificate, now) || certificate.is_not_yet_valid(now)
    }

    /// Whether the certificate was issued for this long, by this provider or by the Go provider.
    pub fn fits(&self, certificate: &Certificate) -> bool {
        let span = certificate.not_after - certificate.not_before;
        [span, span - BACKDATE].iter().any(|span| (span - self.validity).abs() <= 1)
    }
}

/// Issues a certificate for `key`, self-signed if there is no issuer. It is a draft if the signing key is withheld.
///
/// A renewal of `previous` keeps its subject and key ID, so that the certificates which it signed remain valid.
pub fn issue(
    profile: &Profile,
    key: &PrivateKey,
    issuer: Option<&Identity>,
    previous: Option<&Certificate>,
    (now, validity): (Timestamp, i64),
) -> Result<Certificate> {
    let renewed = previous.filter(|previous| previous.profile.has_same_subject(profile) && previous.belongs_to(key));
    let subject = match renewed {
        Some(renewed) => renewed.subject.clone(),
        None => x509::distinguished_name(profile)?,
    };
    let key_id =
        renewed.and_then(|renewed| renewed.key_id.clone()).unwrap_or_else(|| new_key_id(key.public_key_info()));
    let issuer_certificate = issuer.map(Identity::certificate);
    let template = Template {
        profile,
        public_key_info: key.public_key_info(),
        key_id: &key_id,
        subject: &subject,
        issuer: issuer_certificate.map_or(&subject, |issuer| &issuer.subject),
        issuer_key_id: issuer_certificate.and_then(|issuer| issuer.key_id.as_deref()),
        not_before: now - BACKDATE,
        not_after: now + validity,
    };
    let signing_key = issuer.map_or(key, |issuer| &issuer.key);
    let der = template.sign(signing_key)?;
    Ok(if signing_key.is_withheld() {
        Certificate::draft(&der, issuer_certificate)?
    } else {
        Certificate::from_der(&der)?
    })
}

impl Identity {
    /// A client certificate, with a new key.
    pub fn new_client(common_name: &str, ca: &Self, dates: (Timestamp, i64)) -> Result<Self> {
        let (profile, key) = (Profile::new(common_name, &[Usage::CLIENT]), PrivateKey::generate(Algorithm::EcdsaP256)?);
        Ok(Self { chain: issue_for_public_key(&profile, key.public_key_info(), ca, dates)?.into(), key })
    }
}

/// Issues a certificate for a key that only its owner may have.
pub fn issue_for_public_key(
    profile: &Profile,
    public_key_info: &[u8],
    issuer: &Identity,
    (now, validity): (Timestamp, i64),
) -> Result<Certificate> {
    ensure!(!issuer.key.is_withheld(), "the CA's key has not been read from the hosts");
    let template = Template {
        profile,
        public_key_info,
        key_id: &new_key_id(public_key_info),
        subject: &x509::distinguished_name(profile)?,
        issuer: &issuer.certificate().subject,
        issuer_key_id: issuer.certificate().key_id.as_deref(),
        not_before: now - BACKDATE,
        not_after: now + validity,
    };
    Ok(Certificate::from_der(&template.sign(&issuer.key)?)?)
}

/// A subject key identifier: the first 160 bits of a SHA-256 of the public key.
fn new_key_id(public_key_info: &[u8]) -> Vec<u8> {
    digest(&SHA256, public_key_info).as_ref()[..20].to_vec()
}
