//! The cluster's CA and client certificates: where they come from, and when the provider issues them itself.

use super::input::{Certificates, ClusterConfig};
use super::validate_certificates::expiry_message;
use super::{ConfigError, FoundCa, KeyStorage, Spec};
use crate::etcd::auth::ROOT;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Algorithm, Certificate, Chain, Identity, Lifetime, PrivateKey, Profile, Usage, issue};
use crate::support::{Secret, Timestamp, random_bytes};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Of the certificate that the provider issues itself for one connection, where it has no stored one.
pub const LOGIN_VALIDITY: i64 = 3600;
const FALLBACK_VALIDITY: i64 = 30 * 24 * 3600;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Authority {
    pub ca: Option<Chain>,
    /// The CA with its key, where that is known.
    pub signer: Option<Identity>,
    /// The provider generated this CA, and renews it.
    pub own: bool,
    /// `signer` comes from `ca_private_key_wo`, and only a plan or an apply of the cluster has it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_signer_write_only: bool,
    /// The last `ca_generation`.
    #[serde(skip_serializing_if = "is_zero")]
    pub generation: u32,
    /// The `signer_id` of the CA whose place the built-in one has taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// The built-in CA as that earlier one has signed it. Members show it, for clients that trust only the earlier one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cross_signed: Option<Chain>,
    #[serde(skip_serializing_if = "KeyStorage::is_state")]
    pub key_storage: KeyStorage,
    /// Set once keys have been on the hosts. It opens a sealed `KeyFile`, and is of no use without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sealing_key: Option<Secret>,
    pub extra_cas: Vec<Chain>,
    pub extra_sans: BTreeSet<String>,
    pub lifetime: Option<Lifetime>,
    /// Member certificates from `pki_yaml`, by name. Only those for `flexkube_etcd_member` resources are stored.
    #[serde(rename = "spare")]
    pub supplied_members: BTreeMap<String, Pair>,
    /// The client certificate with which the provider authenticates to etcd. None if the CA's key is on the hosts.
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
        cas_on_hosts: &[FoundCa],
        now: Timestamp,
        errors: &mut Vec<ConfigError>,
    ) -> Self {
        let (given, prior) = (&config.certificates, prior.map(|prior| &prior.authority));
        let mut authority = Self {
            extra_cas: given.extra_cas.clone(),
            extra_sans: given.extra_sans.clone(),
            lifetime: Some(Lifetime::new(given.validity, given.renew_threshold)),
            supplied_members: given.tree.as_ref().map(member_certificates_in).unwrap_or_default(),
            generation: given.ca_generation.or(prior.map(|prior| prior.generation)).unwrap_or(0),
            sealing_key: prior.and_then(|prior| prior.sealing_key.clone()),
            ..Self::default()
        };
        authority.store_keys_in(given.key_storage);
        authority.choose_ca(config, prior, cas_on_hosts);
        if authority.own {
            errors.extend(authority.issue_or_renew_own_ca(given, now).err());
            prior.into_iter().for_each(|prior| authority.cross_sign(prior, now));
        } else {
            let had_write_only_key = prior.is_some_and(|prior| prior.is_signer_write_only && prior.ca == authority.ca);
            authority.is_signer_write_only =
                given.is_ca_key_write_only || had_write_only_key && authority.signer.is_none();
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

    pub fn store_keys_in(&mut self, key_storage: KeyStorage) {
        self.key_storage = key_storage;
        if key_storage == KeyStorage::Hosts {
            self.sealing_key.get_or_insert_with(|| Secret(hex::encode(random_bytes::<32>())));
        }
    }

    /// Takes the configured CA, else the one that the cluster has, else marks that the provider is to generate one.
    /// There is no cluster-wide CA if every member has a `ca_certificate` of its own.
    fn choose_ca(&mut self, config: &ClusterConfig, prior: Option<&Self>, cas_on_hosts: &[FoundCa]) {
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
                (self.replaces, self.cross_signed) = (prior.replaces.clone(), prior.cross_signed.clone());
                self.replace_ca_if_due(prior, cas_on_hosts);
            }
            None => self.own = true,
        }
    }

    fn signer_errors(&self, config: &ClusterConfig) -> Vec<ConfigError> {
        let given = &config.certificates;
        let mut errors = vec![];
        let is_wrong_key = |key: &PrivateKey| self.signer.as_ref().is_none_or(|ca| ca.key != *key);
        if given.ca_key.as_ref().is_some_and(is_wrong_key) && !given.pending {
            let message = "This key does not belong to the cluster's CA. Give ca_certificate and its key as a pair.";
            let attribute = if given.is_ca_key_write_only { "ca_private_key_wo" } else { "ca_private_key" };
            let error = ConfigError::new(attribute, message);
            // Without ca_certificate, the key may be for the CA of an imported cluster, which only the state has.
            errors.push(if config.shared.ca.is_none() { error.at_plan_time() } else { error });
        }
        if self.own && given.is_ca_key_write_only && errors.is_empty() && !given.pending {
            let message = "This is the key of the built-in CA, which the provider stores. Give ca_certificate too, so that \
                           the CA counts as your own.";
            errors.push(ConfigError::new("ca_private_key_wo", message).at_plan_time());
        }
        let mut own_cas = config.members.iter().map(|member| &member.shared.ca).chain([&config.shared.ca]);
        if given.ca_generation.is_some() && (given.tree.is_some() || own_cas.any(Option::is_some)) {
            let message = "This replaces the built-in CA, and the configuration supplies a CA. Change that one instead, \
                           or take it out to move to a built-in CA.";
            errors.push(ConfigError::new("ca_generation", message));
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
        if self.key_storage == KeyStorage::Hosts && self.stored_signer().is_some() {
            self.root = None;
        }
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
            let current = current.filter(|current| self.may_keep_key_of(current));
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
        if config.auth_enabled != Some(true) || self.root.is_some() || self.signer.is_some() || member_is_root {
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
    /// `validity` is for one that must be issued.
    pub fn root_now(&self, now: Timestamp, validity: i64) -> Option<Identity> {
        let is_valid = |root: &Certificate| !root.expired(now + 60) && !root.is_not_yet_valid(now);
        let stored = self.root.clone().filter(Identity::is_complete);
        let fresh = || Identity::new_client(ROOT, self.signer.as_ref()?, (now, validity)).ok();
        stored.clone().filter(|root| is_valid(root.certificate())).or_else(fresh).or(stored)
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

fn is_zero(number: &u32) -> bool {
    *number == 0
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
