//! The cluster's CA and client certificates: where they come from, and when the provider issues them itself.

use super::input::{Certificates, ClusterConfig};
use super::validate_certificates::expiry_message;
use super::{ConfigError, Spec};
use crate::etcd::auth::ROOT;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Algorithm, Certificate, Chain, Identity, Lifetime, PrivateKey, Profile, Usage, issue};
use crate::support::{Timestamp, random_id};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

const OWN_CA_VALIDITY: i64 = 10 * Lifetime::YEAR;
const FALLBACK_VALIDITY: i64 = 30 * 24 * 3600;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Authority {
    pub ca: Option<Chain>,
    /// The CA with its key, where that is known.
    pub signer: Option<Identity>,
    /// The provider generated this CA, and renews it.
    pub own: bool,
    pub extra_cas: Vec<Chain>,
    pub extra_sans: BTreeSet<String>,
    pub lifetime: Option<Lifetime>,
    /// Member certificates from `pki_yaml`, by name. Only those for `flexkube_etcd_member` resources are stored.
    #[serde(rename = "spare")]
    pub supplied_members: BTreeMap<String, Pair>,
    /// The client certificate with which the provider authenticates to etcd.
    pub root: Option<Identity>,
    pub clients: BTreeMap<String, Identity>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub(super) peer: Option<Identity>,
    pub(super) server: Option<Identity>,
}

impl Authority {
    pub(super) fn resolve(
        config: &ClusterConfig,
        prior: Option<&Spec>,
        now: Timestamp,
        errors: &mut Vec<ConfigError>,
    ) -> Self {
        let (given, prior) = (&config.certificates, prior.map(|prior| &prior.authority));
        let mut authority = Self {
            extra_cas: given.extra_cas.clone(),
            extra_sans: given.extra_sans.clone(),
            lifetime: Some(Lifetime::new(given.validity, given.renew_threshold)),
            supplied_members: given.tree.as_ref().map(member_certificates_in).unwrap_or_default(),
            ..Self::default()
        };
        authority.choose_ca(config, prior);
        if authority.own {
            errors.extend(authority.issue_or_renew_own_ca(given, now).err());
        }
        errors.extend(authority.signer_errors(config));
        errors.extend(authority.ca_expiry_warnings(config, now));
        errors.extend(authority.choose_clients(given, prior, now));
        if !given.pending {
            errors.extend(authority.client_expiry_warnings(now));
            errors.extend(authority.missing_root_error(config));
        }
        authority
    }

    /// Takes the configured CA, else the one that the cluster has, else marks that the provider is to generate one.
    /// There is no cluster-wide CA if every member has a `ca_certificate` of its own.
    fn choose_ca(&mut self, config: &ClusterConfig, prior: Option<&Self>) {
        let (given, tree) = (&config.certificates, config.certificates.tree.as_ref());
        let ca_in_tree = || tree?.slots.get(&Slot::EtcdCa)?.chain();
        if let Some(ca) = config.shared.ca.clone().or_else(ca_in_tree) {
            let key = given.ca_key.clone().or_else(|| Some(identity_in(tree, Slot::EtcdCa)?.key));
            self.signer = key.and_then(|key| Identity::new(ca.clone(), key));
            self.ca = Some(ca);
            return;
        }
        if !config.members.is_empty() && config.members.iter().all(|member| member.shared.ca.is_some()) {
            return;
        }
        match prior {
            Some(prior) => {
                (self.ca, self.own) = (prior.ca.clone(), prior.own);
                let with_given_key = || Identity::new(prior.ca.clone()?, given.ca_key.clone()?);
                self.signer = with_given_key().or(prior.signer.clone());
            }
            None => self.own = true,
        }
    }

    fn issue_or_renew_own_ca(&mut self, given: &Certificates, now: Timestamp) -> Result<(), ConfigError> {
        let lifetime = Lifetime::new(given.ca_validity.or(Some(OWN_CA_VALIDITY)), given.renew_threshold);
        let name = match &self.signer {
            Some(ca) => ca.certificate().profile.common_name.clone(),
            None => format!("etcd-ca-{}", random_id()),
        };
        let profile = Profile::new(&name, &[Usage::CERT_SIGNING]);
        let issued = keep_or_issue(&profile, None, self.signer.as_ref(), lifetime, now);
        self.signer = issued.as_ref().ok().cloned();
        self.ca = self.signer.as_ref().map(|ca| ca.chain.clone());
        issued.map(drop)
    }

    fn signer_errors(&self, config: &ClusterConfig) -> Vec<ConfigError> {
        let given = &config.certificates;
        let mut errors = vec![];
        let is_wrong_key = |key: &PrivateKey| self.signer.as_ref().is_none_or(|ca| ca.key != *key);
        if given.ca_key.as_ref().is_some_and(is_wrong_key) && !given.pending {
            let message = "This key does not belong to the cluster's CA. Give ca_certificate and its key as a pair.";
            let error = ConfigError::new("ca_private_key", message);
            // Without ca_certificate, the key may be for the CA of an imported cluster, which only the state has.
            errors.push(if config.shared.ca.is_none() { error.at_plan_time() } else { error });
        }
        if self.signer.as_ref().is_some_and(|ca| !ca.certificate().profile.ca) {
            let message = "This certificate is not a CA, so it cannot sign. Give one with CA:TRUE.";
            errors.push(ConfigError::new("ca_certificate", message));
        }
        errors
    }

    fn ca_expiry_warnings(&self, config: &ClusterConfig, now: Timestamp) -> Vec<ConfigError> {
        let of_cluster = self.ca.iter().filter(|_| !self.own);
        let of_members = config.members.iter().filter_map(|member| member.shared.ca.as_ref());
        let main = of_cluster.chain(of_members).map(|bundle| ("ca_certificate", bundle));
        let extra = self.extra_cas.iter().map(|bundle| ("extra_ca_certificates", bundle));
        let mut warnings = vec![];
        for (attribute, bundle) in main.chain(extra) {
            for ca in bundle.iter() {
                let message = expiry_message(&format!("The CA {:?}", ca.profile.common_name), ca, self.lifetime(), now);
                warnings.extend(message.map(|message| ConfigError::new(attribute, message).warning()));
            }
        }
        warnings
    }

    /// Fills `root` and `clients`. Returns an error for each of `client_cns` that gets no certificate.
    fn choose_clients(&mut self, given: &Certificates, prior: Option<&Self>, now: Timestamp) -> Vec<ConfigError> {
        let tree = given.tree.as_ref();
        self.root = self.choose_client(ROOT, tree, prior.and_then(|prior| prior.root.as_ref()), now);
        let mut errors = vec![];
        for name in &given.client_cns {
            let identity = match name.as_str() {
                ROOT => self.root.clone(),
                _ => self.choose_client(name, tree, prior.and_then(|prior| prior.clients.get(name)), now),
            };
            if let Some(identity) = identity {
                self.clients.insert(name.clone(), identity);
            } else if !given.pending {
                let message =
                    format!("No certificate can be issued for {name:?}. Supply the CA's key in ca_private_key.");
                errors.push(ConfigError::new("client_cns", message).at_plan_time());
            }
        }
        errors
    }

    /// Takes the certificate in `pki_yaml`, else one that the provider issues, else the current one.
    fn choose_client(
        &self,
        name: &str,
        tree: Option<&Tree>,
        current: Option<&Identity>,
        now: Timestamp,
    ) -> Option<Identity> {
        let is_trusted = |client: &Identity| self.ca.iter().flat_map(Chain::iter).any(|ca| client.chain.leads_to(ca));
        let issued = || {
            let profile = Profile::new(name, &[Usage::CLIENT]);
            keep_or_issue(&profile, Some(self.signer.as_ref()?), current, self.lifetime(), now).ok()
        };
        let from_tree = identity_in(tree, Slot::Client(name.into())).filter(is_trusted);
        from_tree.or_else(issued).or_else(|| current.cloned().filter(is_trusted))
    }

    fn client_expiry_warnings(&self, now: Timestamp) -> Vec<ConfigError> {
        if self.signer.is_some() {
            return vec![];
        }
        let warning = |client: &Certificate| {
            let subject = format!("The client certificate {:?}", client.profile.common_name);
            Some(ConfigError::new("client_cns", expiry_message(&subject, client, self.lifetime(), now)?).warning())
        };
        self.root.iter().chain(self.clients.values()).map(Identity::certificate).filter_map(warning).collect()
    }

    fn missing_root_error(&self, config: &ClusterConfig) -> Option<ConfigError> {
        // The provider can also authenticate with a member's server certificate.
        let member_is_root = config.members.iter().filter_map(|member| member.server.as_ref()).any(is_root);
        if config.auth_enabled != Some(true) || self.root.is_some() || member_is_root {
            return None;
        }
        let message = "With auth on, the provider must authenticate with a certificate that has the CN root, or it would be \
                       locked out. Supply the CA's key in ca_private_key, or a client named root in pki_yaml.";
        Some(ConfigError::new("auth_enabled", message).at_plan_time())
    }

    /// Takes the CA's key and the root client from a tree, if it is the one that the members' certificates came from.
    pub fn learn_from(&mut self, tree: Option<&Tree>) {
        let key = identity_in(tree, Slot::EtcdCa).map(|ca| ca.key);
        self.signer = self.ca.clone().zip(key).and_then(|(ca, key)| Identity::new(ca, key));
        self.root = identity_in(tree, Slot::Client(ROOT.into()));
    }

    pub fn lifetime(&self) -> Lifetime {
        self.lifetime.unwrap_or(Lifetime::new(None, None))
    }

    /// A certificate for the provider itself that is valid now, even where the stored one has expired.
    pub fn root_now(&self, now: Timestamp) -> Option<Identity> {
        let is_valid = |root: &Certificate| !root.expired(now + 60) && !root.is_not_yet_valid(now);
        let stored = self.root.clone().filter(|root| is_valid(root.certificate()));
        let fresh = |ca| {
            keep_or_issue(&Profile::new(ROOT, &[Usage::CLIENT]), Some(ca), None, Lifetime::new(None, None), now).ok()
        };
        stored.or_else(|| self.signer.as_ref().and_then(fresh)).or(self.root.clone())
    }

    /// If the CA has changed, a certificate from the new CA for the root key in `prior`. It is stored in the record, so
    /// that a run whose state still has `prior` can authenticate after the members have dropped the old CA. It is no
    /// secret, because it is useless without that key.
    pub fn fallback_certificate(&self, prior: &Self, now: Timestamp) -> Option<Chain> {
        let (ca, old) = self.signer.as_ref().zip(prior.root.as_ref()).filter(|_| self.rejects_root_of(prior))?;
        let profile = Profile::new(ROOT, &[Usage::CLIENT]);
        issue(&profile, &old.key, Some(ca), None, (now, FALLBACK_VALIDITY)).ok().map(Chain::from)
    }

    pub fn rejects_root_of(&self, prior: &Self) -> bool {
        self.signer.as_ref().zip(prior.root.as_ref()).is_some_and(|(ca, old)| !old.chain.leads_to(ca.certificate()))
    }

    /// The CAs to trust: a member's `own` or else the cluster's, and the extra ones.
    pub fn bundle(&self, own: Option<&Chain>) -> Option<Chain> {
        Chain::of(own.or(self.ca.as_ref()).into_iter().chain(&self.extra_cas).flat_map(Chain::iter).cloned())
    }
}

fn is_root(identity: &Identity) -> bool {
    identity.certificate().profile.common_name == ROOT
}

fn identity_in(tree: Option<&Tree>, slot: Slot) -> Option<Identity> {
    tree?.slots.get(&slot)?.identity()
}

fn member_certificates_in(tree: &Tree) -> BTreeMap<String, Pair> {
    let mut entries = BTreeMap::<String, Pair>::new();
    for (slot, settings) in &tree.slots {
        match slot {
            Slot::Peer(name) => entries.entry(name.clone()).or_default().peer = settings.identity(),
            Slot::Server(name) => entries.entry(name.clone()).or_default().server = settings.identity(),
            _ => {}
        }
    }
    entries
}

/// Keeps `old` if it still matches and is not due for renewal. A new certificate reuses the old key, because a key file
/// and a certificate file cannot be replaced in one atomic step.
pub(super) fn keep_or_issue(
    profile: &Profile,
    ca: Option<&Identity>,
    old: Option<&Identity>,
    lifetime: Lifetime,
    now: Timestamp,
) -> Result<Identity, ConfigError> {
    let is_up_to_date = |old: &&Identity| {
        let certificate = old.certificate();
        let signed = ca.is_none_or(|ca| certificate.signed_by(ca.certificate()));
        signed
            && certificate.profile == *profile
            && lifetime.fits(certificate)
            && !lifetime.needs_reissuing(certificate, now)
    };
    if let Some(old) = old.filter(is_up_to_date) {
        return Ok(old.clone());
    }
    let issued = || {
        let key = old.map_or_else(|| PrivateKey::generate(Algorithm::EcdsaP256), |old| Ok(old.key.clone()))?;
        let certificate = issue(profile, &key, ca, old.map(Identity::certificate), (now, lifetime.validity))?;
        anyhow::Ok(Identity { chain: certificate.into(), key })
    };
    issued().map_err(|error| {
        ConfigError::new(
            "ca_certificate",
            format!("Cannot issue a certificate for {:?}: {error:#}.", profile.common_name),
        )
    })
}
