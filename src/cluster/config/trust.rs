//! Whom a member admits as a peer, and what it shows to others. Digests only, so labels and the record can hold them.

use crate::pki::{Certificate, Chain, Usage};
use crate::support::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ca {
    /// Shared by all renewals of one CA.
    pub signer: String,
    pub fingerprint: String,
    pub not_after: Timestamp,
}

impl Ca {
    pub fn of(certificate: &Certificate) -> Self {
        Self {
            signer: certificate.signer_id(),
            fingerprint: certificate.fingerprint(),
            not_after: certificate.not_after,
        }
    }
}

/// etcd reads this at its start only.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TrustBundle {
    pub cas: BTreeSet<Ca>,
    /// None admits any.
    pub common_names: Option<BTreeSet<String>>,
}

/// A peer certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerCertificate {
    /// The CAs that vouch for it. Empty if it has expired, or is broken.
    pub signers: BTreeSet<Ca>,
    pub common_name: String,
}

impl TrustBundle {
    /// An expired CA admits nobody, so it does not count.
    pub fn new<'a>(
        cas: impl Iterator<Item = &'a Certificate>,
        common_names: Option<BTreeSet<String>>,
        now: Timestamp,
    ) -> Self {
        Self { cas: cas.map(Ca::of).collect(), common_names }.at(now)
    }

    pub fn at(mut self, now: Timestamp) -> Self {
        self.cas.retain(|ca| ca.not_after > now);
        self
    }

    pub fn knows_signer_of(&self, peer_certificate: &PeerCertificate) -> bool {
        self.cas.iter().any(|ca| peer_certificate.signers.iter().any(|signer| signer.signer == ca.signer))
    }

    pub fn admits(&self, peer_certificate: &PeerCertificate) -> bool {
        self.knows_signer_of(peer_certificate)
            && self.common_names.as_ref().is_none_or(|names| names.contains(&peer_certificate.common_name))
    }

    /// The least that admits all of `certificates` too.
    pub fn widened<'a>(mut self, certificates: impl Iterator<Item = &'a PeerCertificate>) -> Self {
        for peer_certificate in certificates.filter(|peer_certificate| peer_certificate.is_valid()) {
            if !self.knows_signer_of(peer_certificate) {
                self.cas.extend(peer_certificate.signers.iter().max_by_key(|ca| ca.not_after).cloned());
            }
            if let Some(names) = &mut self.common_names {
                names.insert(peer_certificate.common_name.clone());
            }
        }
        self
    }
}

impl PeerCertificate {
    pub fn new<'a>(chain: &Chain, cas: impl Iterator<Item = &'a Certificate>, now: Timestamp) -> Self {
        let vouches = |ca: &&Certificate| {
            chain.path_to(ca).is_some_and(|path| path.iter().all(|certificate| !certificate.expired(now)))
                && chain.violation_under(ca, &[Usage::CLIENT, Usage::SERVER]).is_none()
        };
        Self {
            signers: cas.filter(vouches).map(Ca::of).collect(),
            common_name: chain.first().profile.common_name.clone(),
        }
    }

    pub fn is_valid(&self) -> bool {
        !self.signers.is_empty()
    }
}
