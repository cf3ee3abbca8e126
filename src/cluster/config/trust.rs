//! Which peers a member accepts, and which certificate it presents to them. These types hold only digests and names, so
//! they can be stored in container labels and in the record.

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

/// Whom a member admits. etcd reads all of this only when it starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TrustBundle {
    pub cas: BTreeSet<Ca>,
    /// None allows any common name.
    pub common_names: Option<BTreeSet<String>>,
    /// The member has the flags that name the revocation list. It reads the list itself at every handshake.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub checks_revocations: bool,
}

/// What other members check about a member's peer certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerCertificate {
    /// The CAs under which the certificate is valid. Empty if it has expired or is damaged.
    pub signers: BTreeSet<Ca>,
    pub common_name: String,
}

impl TrustBundle {
    /// Leaves out expired CAs, because etcd accepts no certificate from them.
    pub fn new<'a>(
        cas: impl Iterator<Item = &'a Certificate>,
        common_names: Option<BTreeSet<String>>,
        now: Timestamp,
    ) -> Self {
        Self { cas: cas.map(Ca::of).collect(), common_names, checks_revocations: false }.at(now)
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

    /// Adds the fewest CAs and common names with which all of `certificates` are accepted too.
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
        let is_valid_under = |ca: &&Certificate| {
            chain.path_to(ca).is_some_and(|path| path.iter().all(|certificate| !certificate.expired(now)))
                && chain.violation_under(ca, &[Usage::CLIENT, Usage::SERVER]).is_none()
        };
        Self {
            signers: cas.filter(is_valid_under).map(Ca::of).collect(),
            common_name: chain.first().profile.common_name.clone(),
        }
    }

    pub fn is_valid(&self) -> bool {
        !self.signers.is_empty()
    }
}
