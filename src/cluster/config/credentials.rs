//! Where each certificate comes from, and when the cluster issues one itself.

use super::input::{ClusterConfig, MemberConfig};
use super::validate_certificates::violation;
use super::{ConfigError, Member, Spec, flags};
use crate::etcd::auth::ROOT;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Algorithm, Certificate, Chain, Identity, Lifetime, PrivateKey, Profile, Usage, issue};
use crate::support::{Timestamp, is_unspecified};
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
    /// The cluster made this CA, and renews it.
    pub own: bool,
    pub extra_cas: Vec<Chain>,
    pub extra_sans: BTreeSet<String>,
    pub lifetime: Option<Lifetime>,
    /// Entries of `pki_yaml` for members that are managed apart.
    pub spare: BTreeMap<String, Pair>,
    pub root: Option<Identity>,
    pub clients: BTreeMap<String, Identity>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    peer: Option<Identity>,
    server: Option<Identity>,
}

impl Authority {
    pub(super) fn resolve(
        config: &ClusterConfig,
        prior: Option<&Spec>,
        now: Timestamp,
        faults: &mut Vec<ConfigError>,
    ) -> Self {
        let (given, old) = (&config.certificates, prior.map(|prior| &prior.authority));
        let listed = |slot: Slot| given.tree.as_ref()?.slots.get(&slot)?.identity();
        let mut authority = Self {
            extra_cas: given.extra_cas.clone(),
            extra_sans: given.extra_sans.clone(),
            lifetime: Some(Lifetime::new(given.validity, given.renew_threshold)),
            spare: given.tree.as_ref().map(entries).unwrap_or_default(),
            ..Self::default()
        };
        let listed_ca = given
            .tree
            .as_ref()
            .and_then(|tree| Chain::parse(tree.slots.get(&Slot::EtcdCa)?.x509_certificate.as_ref()?).ok());
        let members_bring_cas =
            !config.members.is_empty() && config.members.iter().all(|member| member.shared.ca.is_some());
        match (config.shared.ca.clone().or(listed_ca), old) {
            (Some(ca), _) => {
                let key = given.ca_key.clone().or(listed(Slot::EtcdCa).map(|identity| identity.key));
                authority.signer = key.and_then(|key| Identity::new(ca.clone(), key));
                authority.ca = Some(ca);
            }
            (None, Some(old)) if !members_bring_cas => {
                (authority.ca, authority.own) = (old.ca.clone(), old.own);
                let supplied = given.ca_key.clone().zip(old.ca.clone()).and_then(|(key, ca)| Identity::new(ca, key));
                authority.signer = supplied.or(old.signer.clone());
            }
            (None, None) if !members_bring_cas => authority.own = true,
            (None, _) => {}
        }
        if authority.own {
            let lifetime = Lifetime::new(given.ca_validity.or(Some(OWN_CA_VALIDITY)), given.renew_threshold);
            let name = authority.signer.as_ref().map(|ca| ca.certificate().profile.common_name.clone());
            let profile = Profile::new(
                &name.unwrap_or_else(|| format!("etcd-ca-{}", crate::support::random_id())),
                &[Usage::CERT_SIGNING],
            );
            authority.signer = keep_or_issue(&profile, None, authority.signer.as_ref(), lifetime, now)
                .map_err(|fault| faults.push(fault))
                .ok();
            authority.ca = authority.signer.as_ref().map(|ca| ca.chain.clone());
        }
        if given.ca_key.is_some()
            && authority.signer.as_ref().map(|ca| &ca.key) != given.ca_key.as_ref()
            && !given.pending
        {
            // With no ca_certificate, it is meant for the CA that an imported cluster has.
            let fault = ConfigError::new(
                "ca_private_key",
                "This key does not belong to the cluster's CA. Give ca_certificate and its key as a pair.",
            );
            faults.push(if config.shared.ca.is_none() { fault.for_the_plan() } else { fault });
        }
        if authority.signer.as_ref().is_some_and(|ca| !ca.certificate().profile.ca) {
            faults.push(ConfigError::new(
                "ca_certificate",
                "This certificate is not a CA, so it cannot sign. Give one with CA:TRUE.",
            ));
        }
        let supplied = authority.ca.iter().filter(|_| !authority.own).map(|ca| ("ca_certificate", ca));
        let of_members =
            config.members.iter().filter_map(|member| Some(("ca_certificate", member.shared.ca.as_ref()?)));
        let extra = authority.extra_cas.iter().map(|ca| ("extra_ca_certificates", ca));
        for (attribute, ca) in
            supplied.chain(of_members).chain(extra).flat_map(|(at, cas)| cas.iter().map(move |ca| (at, ca)))
        {
            let ending = authority.ending(&format!("The CA {:?}", ca.profile.common_name), ca, now);
            faults.extend(ending.map(|message| ConfigError::new(attribute, message).warning()));
        }

        let client = |name: &str, old: Option<&Identity>| {
            let trusted =
                |identity: &Identity| authority.ca.iter().flat_map(Chain::iter).any(|ca| identity.chain.leads_to(ca));
            let listed = listed(Slot::Client(name.into())).filter(trusted);
            let issued = |ca| {
                keep_or_issue(&Profile::new(name, &[Usage::CLIENT]), Some(ca), old, authority.lifetime(), now).ok()
            };
            listed.or_else(|| authority.signer.as_ref().and_then(issued)).or(old.cloned().filter(trusted))
        };
        let root = client(ROOT, old.and_then(|old| old.root.as_ref()));
        let mut clients = BTreeMap::new();
        for name in &given.client_cns {
            match if name == ROOT { root.clone() } else { client(name, old.and_then(|old| old.clients.get(name))) } {
                Some(identity) => drop(clients.insert(name.clone(), identity)),
                None if given.pending => {}
                None => faults.push(
                    ConfigError::new(
                        "client_cns",
                        format!("No certificate can be issued for {name:?}. Supply the CA's key in ca_private_key."),
                    )
                    .for_the_plan(),
                ),
            }
        }
        for client in root.iter().chain(clients.values()).map(Identity::certificate) {
            let ending =
                authority.ending(&format!("The client certificate {:?}", client.profile.common_name), client, now);
            let ending = ending.filter(|_| authority.signer.is_none() && !given.pending);
            faults.extend(ending.map(|message| ConfigError::new("client_cns", message).warning()));
        }
        let member_is_root = config.members.iter().filter_map(|member| member.server.as_ref()).any(is_root);
        if config.auth_enabled == Some(true) && root.is_none() && !member_is_root && !given.pending {
            let message = "With auth on, the provider must log in by a certificate with the CN root, or it would be locked out. \
                           Supply the CA's key in ca_private_key, or a client named root in pki_yaml.";
            faults.push(ConfigError::new("auth_enabled", message).for_the_plan());
        }
        Self { root, clients, ..authority }
    }

    /// Takes the CA's key and the root client from a tree, if it is the one that the members' certificates came from.
    pub fn learn_from(&mut self, tree: Option<&Tree>) {
        let listed = |slot: Slot| tree?.slots.get(&slot)?.identity();
        self.signer = self.ca.clone().zip(listed(Slot::EtcdCa)).and_then(|(ca, listed)| Identity::new(ca, listed.key));
        self.root = listed(Slot::Client(ROOT.into()));
    }

    pub(super) fn lifetime(&self) -> Lifetime {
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

    /// A certificate from this CA for the root key of `prior`, if the CA is a new one. A state that still has `prior`
    /// logs in with it once the members have dropped the old CA. It is of no use without that key.
    pub fn fallback_certificate(&self, prior: &Self, now: Timestamp) -> Option<Chain> {
        let (ca, old) = self.signer.as_ref().zip(prior.root.as_ref()).filter(|_| self.rejects_root_of(prior))?;
        let profile = Profile::new(ROOT, &[Usage::CLIENT]);
        issue(&profile, &old.key, Some(ca), None, (now, FALLBACK_VALIDITY)).ok().map(Chain::from)
    }

    pub fn rejects_root_of(&self, prior: &Self) -> bool {
        self.signer.as_ref().zip(prior.root.as_ref()).is_some_and(|(ca, old)| !old.chain.leads_to(ca.certificate()))
    }

    /// What a client should trust.
    pub fn bundle(&self, own: Option<&Chain>) -> Option<Chain> {
        Chain::of(own.or(self.ca.as_ref()).into_iter().chain(&self.extra_cas).flat_map(Chain::iter).cloned())
    }

    /// Gives a member its CAs and certificates: its own, else those of `pki_yaml`, else the CA's, else what it has.
    pub(super) fn equip(
        &self,
        member: &mut Member,
        config: &MemberConfig,
        old: Option<&Member>,
        (now, pending): (Timestamp, bool),
        faults: &mut Vec<ConfigError>,
    ) {
        if member.peer.plain && member.server.plain {
            return;
        }
        member.trusted = self.bundle(config.shared.ca.as_ref());
        if pending {
            member.trusted = old.map_or(member.trusted.take(), |old| old.trusted.clone());
            member.peer.identity = old.and_then(|old| old.peer.identity.clone());
            member.server.identity = old.and_then(|old| old.server.identity.clone());
            return;
        }
        let (name, listed) = (member.name.clone(), self.spare.get(&member.name).cloned().unwrap_or_default());
        let server_is_given = config.server.is_some() || listed.server.is_some();
        // Peers and clients may see the member by either address, and a tunnel comes in over loopback.
        let convenient = [&member.peer.address, &member.server.address, "localhost", "127.0.0.1"].map(String::from);
        let sides = [
            ("peer_certificate", &mut member.peer, config.peer.clone().or(listed.peer), old.map(|old| &old.peer)),
            (
                "server_certificate",
                &mut member.server,
                config.server.clone().or(listed.server),
                old.map(|old| &old.server),
            ),
        ];
        for (attribute, endpoint, given, old_endpoint) in sides.into_iter().filter(|side| !side.1.plain) {
            let held = old_endpoint.and_then(|endpoint| endpoint.identity.as_ref());
            let inherited = old.is_some_and(|old| old.takeover.is_some());
            let fault = |message: String| ConfigError::new(attribute, message).of(&name);
            endpoint.identity = match (given, &self.signer) {
                (None, Some(ca)) => {
                    let needed = self.extra_sans.iter().chain([&endpoint.address]);
                    let names = needed.chain(convenient.iter().filter(|name| ca.chain.permits_name(name)));
                    let profile = Profile::new(&name, &[Usage::CLIENT, Usage::SERVER]).named(names.map(String::as_str));
                    let serves = |held: &&Identity| {
                        let certificate = held.certificate();
                        let covers =
                            self.extra_sans.iter().chain([&endpoint.address]).all(|name| certificate.covers(name));
                        inherited
                            && covers
                            && held.chain.leads_to(ca.certificate())
                            && certificate.names().all(|name| ca.chain.permits_name(&name))
                            && !self.lifetime().needs_reissuing(certificate, now)
                    };
                    // Peers may check the CN, so a certificate that was taken over keeps its own, and its names.
                    let profile = match held.filter(|_| inherited).map(Identity::certificate) {
                        Some(old) => {
                            let names: Vec<_> = old.names().filter(|name| ca.chain.permits_name(name)).collect();
                            Profile {
                                common_name: old.profile.common_name.clone(),
                                organization: old.profile.organization.clone(),
                                ..profile.named(names.iter().map(String::as_str))
                            }
                        }
                        None => profile,
                    };
                    let issue = || {
                        keep_or_issue(&profile, Some(ca), held, self.lifetime(), now)
                            .map_err(|error| faults.push(error.of(&name)))
                            .ok()
                    };
                    let identity = held.filter(serves).cloned().or_else(issue);
                    let forbidden = identity.as_ref().and_then(|own| violation(&name, attribute, own, Some(&ca.chain)));
                    faults
                        .extend(forbidden.map(|fault| if identity.as_ref() == held { fault.warning() } else { fault }));
                    identity
                }
                (given, _) => {
                    let Some(identity) = given.or(held.cloned()) else {
                        faults.push(fault(format!(
                            "{name} has no {attribute}, and none can be issued without the CA's key. Supply ca_certificate and \
                             ca_private_key, or an entry for {name} in pki_yaml, or the member's own certificates and keys."
                        )).for_the_plan());
                        continue;
                    };
                    // What a member already runs with cannot be a reason to refuse its configuration.
                    let in_service = held == Some(&identity)
                        && old_endpoint.is_some_and(|old| old.address == endpoint.address)
                        && old.is_some_and(|old| old.trusted == member.trusted);
                    let found =
                        self.check(&name, attribute, &identity, &endpoint.address, member.trusted.as_ref(), now);
                    let ca_is_inherited = self.own && config.shared.ca.is_none();
                    // Only the state tells whether a cluster already runs with such a certificate.
                    let may_be_in_service = attribute == "server_certificate"
                        && (config.server.is_none() || is_unspecified(&endpoint.address));
                    let found = (found.into_iter())
                        .map(|found| if ca_is_inherited || may_be_in_service { found.for_the_plan() } else { found });
                    faults.extend(found.map(|found| if in_service { found.warning() } else { found }));
                    Some(identity)
                }
            };
            let rejected = |identity: &Identity| {
                !member.trusted.iter().flat_map(Chain::iter).any(|ca| identity.chain.leads_to(ca))
            };
            if self.signer.is_some() && config.shared.ca.is_some() && endpoint.identity.as_ref().is_some_and(rejected) {
                faults.push(fault(format!("{name} has a ca_certificate of its own, which did not sign its {attribute}. Give it one from that CA.")));
            }
        }
        let files = member.paths().files;
        let one_file = files.get(flags::SERVER_CERTIFICATE) == files.get(flags::PEER_CERTIFICATE);
        if one_file && server_is_given && member.server.identity != member.peer.identity {
            let message = format!(
                "{name} was taken over with one certificate file for peers and clients. Give it the same certificate for both, or replace the member."
            );
            faults.push(ConfigError::new("server_certificate", message).of(&name));
        }
    }
}

fn is_root(identity: &Identity) -> bool {
    identity.certificate().profile.common_name == ROOT
}

fn entries(tree: &Tree) -> BTreeMap<String, Pair> {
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

/// Issues on the old key where there is one, since a key file and a certificate file cannot change at once.
fn keep_or_issue(
    profile: &Profile,
    ca: Option<&Identity>,
    old: Option<&Identity>,
    lifetime: Lifetime,
    now: Timestamp,
) -> Result<Identity, ConfigError> {
    let serves = |old: &&Identity| {
        let certificate = old.certificate();
        let signed = ca.is_none_or(|ca| certificate.signed_by(ca.certificate()));
        signed
            && certificate.profile == *profile
            && lifetime.fits(certificate)
            && !lifetime.needs_reissuing(certificate, now)
    };
    if let Some(old) = old.filter(serves) {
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
