//! The CA that the provider makes for a cluster that is given none: when it is made, renewed and replaced.

use super::credentials::keep_or_issue;
use super::input::Certificates;
use super::{Authority, ConfigError, FoundCa};
use crate::pki::{Chain, Identity, Lifetime, Profile, Usage, issue};
use crate::support::{Timestamp, random_id};

const DEFAULT_VALIDITY: i64 = 10 * Lifetime::YEAR;

impl Authority {
    /// Stands for the CA that a new one replaces.
    pub fn ca_id(&self) -> Option<String> {
        Some(self.signer.as_ref().map(|signer| &signer.chain).or(self.ca.as_ref())?.first().signer_id())
    }

    /// Makes the built-in CA take the place of the one in `prior`, if `generation` has changed. An apply that was killed
    /// may have done so already, and then its CA is taken.
    pub(super) fn replace_ca_if_due(&mut self, prior: &Self, on_hosts: &[FoundCa]) {
        let is_on_no_host = |signer: &Identity| {
            signer.key.is_withheld() && on_hosts.iter().all(|found| found.ca.identity.key != signer.key)
        };
        let (is_new_generation, is_lost) =
            (self.generation != prior.generation, prior.signer.as_ref().is_some_and(is_on_no_host));
        // One that no member trusts any more may be the very CA that is to be got rid of.
        let successor = on_hosts.iter().find(|FoundCa { ca, is_trusted }| {
            ca.generation == self.generation
                && ca.replaces.is_some()
                && ca.replaces == prior.ca_id()
                && (is_lost || is_new_generation && *is_trusted)
        });
        if is_new_generation || successor.is_some() {
            (self.own, self.replaces, self.cross_signed) = (true, prior.ca_id(), None);
            self.signer = successor.map(|found| found.ca.identity.clone());
        }
    }

    pub(super) fn issue_or_renew_own_ca(&mut self, given: &Certificates, now: Timestamp) -> Result<(), ConfigError> {
        let lifetime = Lifetime::new(given.ca_validity.or(Some(DEFAULT_VALIDITY)), given.renew_threshold);
        let issued = Self::built_in_ca(self.signer.as_ref(), lifetime, now);
        self.signer = issued.as_ref().ok().cloned();
        self.ca = self.signer.as_ref().map(|ca| ca.chain.clone());
        issued.map(drop)
    }

    /// Keeps or renews `current`, or makes a new CA.
    pub fn built_in_ca(
        current: Option<&Identity>,
        lifetime: Lifetime,
        now: Timestamp,
    ) -> Result<Identity, ConfigError> {
        let name = match current {
            Some(ca) => ca.certificate().profile.common_name.clone(),
            None => format!("etcd-ca-{}", random_id()),
        };
        keep_or_issue(&Profile::new(&name, &[Usage::CERT_SIGNING]), None, current, lifetime, now)
    }

    /// Has the old CA sign the new one, for as long as the old one is among `extra_cas`.
    pub(super) fn cross_sign(&mut self, prior: &Self, now: Timestamp) {
        let is_replaced = |old: &&Identity| self.replaces == Some(old.certificate().signer_id());
        if let Some((new, old)) = self.signer.as_ref().zip(prior.signer.as_ref().filter(is_replaced)) {
            self.cross_signed = cross_signed(new, old, now);
        }
        let mut trusted = self.extra_cas.iter().flat_map(Chain::iter);
        self.cross_signed.take_if(|chain| !trusted.any(|ca| chain.first().signed_by(ca)));
    }

    /// A server certificate of the built-in CA, with the chain that a member is to show.
    pub fn as_served(&self, identity: Identity) -> Identity {
        let cross_signed = self.cross_signed.iter().flat_map(Chain::iter);
        let chain = Chain::of([identity.certificate()].into_iter().chain(cross_signed).cloned());
        Identity { chain: chain.filter(|_| self.own && self.replaces.is_some()).unwrap_or(identity.chain), ..identity }
    }

    /// A new `ca_generation` is how a user gets rid of keys that may have leaked, so their owners get new ones with it.
    pub fn may_keep_key_of(&self, old: &Identity) -> bool {
        self.replaces.is_none() || self.signer.as_ref().is_none_or(|ca| old.certificate().signed_by(ca.certificate()))
    }
}

pub fn cross_signed(new: &Identity, old: &Identity, now: Timestamp) -> Option<Chain> {
    let ca = new.certificate();
    issue(&ca.profile, &new.key, Some(old), Some(ca), (now, ca.not_after - now)).ok().map(Chain::from)
}
