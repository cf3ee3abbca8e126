//! The Go provider's tree of certificates: its YAML shape, its roles and how settings are inherited.

use super::{Algorithm, Chain, Identity, Lifetime, Profile, Usage};
use crate::support::{Secret, Timestamp, duration, yaml};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// A certificate's own settings and material, or the defaults of a section.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub organization: Option<String>,
    pub algorithm: Option<String>,
    pub rsa_bits: Option<u32>,
    pub validity_duration: Option<String>,
    pub renew_threshold: Option<String>,
    pub common_name: Option<String>,
    pub ca: Option<bool>,
    pub key_usage: Vec<String>,
    pub ip_addresses: Vec<String>,
    pub dns_names: Vec<String>,
    pub x509_certificate: Option<String>,
    pub public_key: Option<String>,
    pub private_key: Option<Secret>,
}

impl Settings {
    pub fn chain(&self) -> Option<Chain> {
        Chain::parse(self.x509_certificate.as_ref()?).ok()
    }

    pub fn expiry(&self) -> Option<Timestamp> {
        Some(self.chain()?.first().not_after)
    }

    pub fn identity(&self) -> Option<Identity> {
        Identity::parse(self.x509_certificate.as_ref()?, &self.private_key.as_ref()?.0)
    }
}

/// A position in the tree: a certificate, or a section with defaults for the certificates in it. Sections sort first,
/// and issuers sort before the certificates that they sign.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    Top,
    Etcd,
    Kubernetes,
    ApiServer,
    RootCa,
    EtcdCa,
    KubernetesCa,
    FrontProxyCa,
    Peer(String),
    Server(String),
    Client(String),
    ApiServerServing,
    KubeletClient,
    FrontProxyClient,
    Admin,
    ControllerManager,
    Scheduler,
    ServiceAccount,
}

impl Slot {
    pub const KUBERNETES: [Self; 9] = [
        Self::KubernetesCa,
        Self::FrontProxyCa,
        Self::ApiServerServing,
        Self::KubeletClient,
        Self::FrontProxyClient,
        Self::Admin,
        Self::ControllerManager,
        Self::Scheduler,
        Self::ServiceAccount,
    ];

    /// Sections keep their defaults inline, so theirs is the section's own path.
    pub fn yaml_path(&self) -> Vec<&str> {
        match self {
            Self::Top => vec![],
            Self::Etcd => vec!["etcd"],
            Self::Kubernetes => vec!["kubernetes"],
            Self::ApiServer => vec!["kubernetes", "kubeAPIServer"],
            Self::RootCa => vec!["rootCA"],
            Self::EtcdCa => vec!["etcd", "ca"],
            Self::KubernetesCa => vec!["kubernetes", "ca"],
            Self::FrontProxyCa => vec!["kubernetes", "frontProxyCA"],
            Self::Peer(name) => vec!["etcd", "peerCertificates", name],
            Self::Server(name) => vec!["etcd", "serverCertificates", name],
            Self::Client(name) => vec!["etcd", "clientCertificates", name],
            Self::ApiServerServing => vec!["kubernetes", "kubeAPIServer", "serverCertificate"],
            Self::KubeletClient => vec!["kubernetes", "kubeAPIServer", "kubeletCertificate"],
            Self::FrontProxyClient => vec!["kubernetes", "kubeAPIServer", "frontProxyClientCertificate"],
            Self::Admin => vec!["kubernetes", "adminCertificate"],
            Self::ControllerManager => vec!["kubernetes", "kubeControllerManagerCertificate"],
            Self::Scheduler => vec!["kubernetes", "kubeSchedulerCertificate"],
            Self::ServiceAccount => vec!["kubernetes", "serviceAccountCertificate"],
        }
    }

    pub fn issuer(&self) -> Option<Self> {
        match self {
            Self::Top | Self::Etcd | Self::Kubernetes | Self::ApiServer | Self::RootCa => None,
            Self::EtcdCa | Self::KubernetesCa | Self::FrontProxyCa => Some(Self::RootCa),
            Self::Peer(_) | Self::Server(_) | Self::Client(_) => Some(Self::EtcdCa),
            Self::FrontProxyClient => Some(Self::FrontProxyCa),
            _ => Some(Self::KubernetesCa),
        }
    }

    /// The sections whose defaults apply, weakest first.
    fn sections(&self) -> &'static [Self] {
        match self {
            Self::RootCa => &[Self::Top],
            Self::EtcdCa | Self::Peer(_) | Self::Server(_) | Self::Client(_) => &[Self::Top, Self::Etcd],
            Self::ApiServerServing | Self::KubeletClient | Self::FrontProxyClient => {
                &[Self::Top, Self::Kubernetes, Self::ApiServer]
            }
            _ => &[Self::Top, Self::Kubernetes],
        }
    }

    pub fn is_section(&self) -> bool {
        *self < Self::RootCa
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.yaml_path().join("."))
    }
}

/// A section exists when its slot has an entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    pub slots: BTreeMap<Slot, Settings>,
    pub peers: BTreeMap<String, String>,
    pub servers: BTreeMap<String, String>,
    pub client_cns: Vec<String>,
    pub external_names: Vec<String>,
    pub server_ips: Vec<String>,
}

/// Everything that decides what a certificate is issued as.
#[derive(Debug, PartialEq)]
pub struct CertificateSpec {
    pub profile: Profile,
    pub algorithm: Algorithm,
    pub lifetime: Lifetime,
}

impl Tree {
    /// The certificates that this tree calls for, issuers first.
    pub fn certificates(&self) -> Vec<Slot> {
        let mut slots = vec![Slot::RootCa];
        if self.slots.contains_key(&Slot::Etcd) {
            slots.push(Slot::EtcdCa);
            slots.extend(self.peers.keys().cloned().map(Slot::Peer));
            slots.extend(self.server_addresses().keys().cloned().map(Slot::Server));
            slots.extend(self.client_cns.iter().cloned().map(Slot::Client));
        }
        if self.slots.contains_key(&Slot::Kubernetes) {
            slots.extend(Slot::KUBERNETES);
        }
        slots.extend(self.slots.keys().filter(|slot| !slot.is_section()).cloned());
        slots.sort();
        slots.dedup();
        slots
    }

    fn server_addresses(&self) -> &BTreeMap<String, String> {
        if self.servers.is_empty() { &self.peers } else { &self.servers }
    }

    /// Merges a certificate's settings. From weakest to strongest they come from the built-in defaults, its sections,
    /// its role and its own block.
    pub fn order(&self, slot: &Slot) -> Result<CertificateSpec, String> {
        let sections: Vec<_> = slot.sections().iter().filter_map(|section| self.slots.get(section)).collect();
        let own = self.slots.get(slot);
        let mut profile = Profile { organization: "organization".into(), ..Profile::default() };
        for section in &sections {
            override_with(&mut profile, configured_profile(section)?);
        }
        override_with(&mut profile, self.role(slot));
        if let Some(own) = own {
            override_with(&mut profile, configured_profile(own)?);
        }
        let strongest_first = || own.into_iter().chain(sections.iter().rev().copied());
        let seconds = |pick: fn(&Settings) -> &Option<String>| {
            let text = strongest_first().find_map(|settings| pick(settings).as_ref());
            text.map(|text| duration::parse(text).map(|span| span.as_secs() as i64)).transpose()
        };
        let algorithm = match strongest_first().find_map(|settings| settings.algorithm.as_deref()) {
            Some(name) if name.trim().eq_ignore_ascii_case("ECDSA") => Algorithm::EcdsaP256,
            _ => Algorithm::Rsa { bits: strongest_first().find_map(|settings| settings.rsa_bits).unwrap_or(2048) },
        };
        let lifetime = Lifetime::new(seconds(|s| &s.validity_duration)?, seconds(|s| &s.renew_threshold)?);
        Ok(CertificateSpec { profile, algorithm, lifetime })
    }

    /// Whether the name constraints of the CAs above a certificate allow a name. Only supplied CAs have any.
    pub(super) fn issuer_permits(&self, slot: &Slot, name: &str) -> bool {
        let issuers = std::iter::successors(slot.issuer(), Slot::issuer);
        let mut chains = issuers.filter_map(|ca| self.slots.get(&ca)?.chain());
        chains.all(|chain| chain.permits_name(name))
    }

    fn role(&self, slot: &Slot) -> Profile {
        let ca = |name| Profile::new(name, &[Usage::CERT_SIGNING]);
        let client = |name: &str| Profile::new(name, &[Usage::CLIENT]);
        let master = |name| Profile { organization: "system:masters".into(), ..client(name) };
        let member = |name: &String, addresses: &BTreeMap<String, String>| {
            let mut profile = Profile::new(name, &[Usage::CLIENT, Usage::SERVER]);
            profile.dns_names.extend((name.is_ascii() && self.issuer_permits(slot, name)).then(|| name.clone()));
            let loopback = ["localhost", "127.0.0.1"].into_iter().filter(|name| self.issuer_permits(slot, name));
            profile.named(loopback).named(addresses.get(name).map(|address| address.trim()))
        };
        match slot {
            Slot::RootCa => ca("root-ca"),
            Slot::EtcdCa => ca("etcd-ca"),
            Slot::KubernetesCa => ca("kubernetes-ca"),
            Slot::FrontProxyCa => ca("kubernetes-front-proxy-ca"),
            Slot::Peer(name) => member(name, &self.peers),
            Slot::Server(name) => member(name, self.server_addresses()),
            Slot::Client(name) => client(name),
            Slot::ApiServerServing => Profile::new("kube-apiserver", &[Usage::SERVER])
                .named(["localhost", "127.0.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc"])
                .named(["kubernetes.default.svc.cluster", "kubernetes.default.svc.cluster.local"])
                .named(self.external_names.iter().chain(&self.server_ips).map(|name| name.trim())),
            Slot::KubeletClient => master("kube-apiserver-kubelet-client"),
            Slot::FrontProxyClient => client("front-proxy-client"),
            Slot::Admin => master("kubernetes-admin"),
            Slot::ControllerManager => client("system:kube-controller-manager"),
            Slot::Scheduler => client("system:kube-scheduler"),
            Slot::ServiceAccount | Slot::Top | Slot::Etcd | Slot::Kubernetes | Slot::ApiServer => Profile::default(),
        }
    }

    /// Also takes libflexkube's `state.yaml` and `config.yaml`, where the tree is under `pki`.
    pub fn from_yaml(text: &str) -> Result<Self, String> {
        let document: serde_json::Value = yaml::parse(text)?;
        let root = ["/state/pki", "/pki"].iter().find_map(|at| document.pointer(at)).unwrap_or(&document);
        if !root.is_object() {
            return Err("it is not a YAML mapping".into());
        }
        let mut tree = Self {
            peers: read(root, &["etcd", "peers"])?.unwrap_or_default(),
            servers: read(root, &["etcd", "servers"])?.unwrap_or_default(),
            client_cns: read(root, &["etcd", "clientCNs"])?.unwrap_or_default(),
            external_names: read(root, &["kubernetes", "kubeAPIServer", "externalNames"])?.unwrap_or_default(),
            server_ips: read(root, &["kubernetes", "kubeAPIServer", "serverIPs"])?.unwrap_or_default(),
            slots: BTreeMap::new(),
        };
        let mut slots = vec![Slot::Top, Slot::Etcd, Slot::Kubernetes, Slot::ApiServer, Slot::RootCa, Slot::EtcdCa];
        slots.extend(Slot::KUBERNETES);
        for kind in [Slot::Peer, Slot::Server, Slot::Client] {
            let named: Option<BTreeMap<String, serde::de::IgnoredAny>> =
                read(root, &kind(String::new()).yaml_path()[..2])?;
            slots.extend(named.unwrap_or_default().into_keys().map(kind));
        }
        for slot in slots {
            let Some(mut node) = read::<serde_json::Map<_, _>>(root, &slot.yaml_path())? else { continue };
            // In a section, `ca` is its CA and not the flag of that name.
            node.retain(|_, value| {
                !value.is_object() && !value.is_null() && value != "" && value != 0 && value != false
            });
            let settings =
                serde_json::from_value(node.into()).map_err(|_| format!("a setting of {slot} has the wrong type"))?;
            tree.slots.insert(slot, settings);
        }
        Ok(tree)
    }

    pub fn to_yaml(&self) -> String {
        use serde_json::json;
        let mut root = json!({});
        for (slot, settings) in &self.slots {
            *slot.yaml_path().into_iter().fold(&mut root, |node, key| &mut node[key]) = match slot.is_section() {
                true => json!(Settings { ca: None, ..settings.clone() }),
                false => json!(settings),
            };
        }
        for (key, addresses) in [("peers", &self.peers), ("servers", &self.servers)] {
            if !addresses.is_empty() {
                root["etcd"][key] = json!(addresses);
            }
        }
        if self.slots.contains_key(&Slot::Etcd) {
            root["etcd"]["clientCNs"] = json!(self.client_cns);
        }
        if self.slots.contains_key(&Slot::Kubernetes) {
            root["kubernetes"]["kubeAPIServer"]["externalNames"] = json!(self.external_names);
            root["kubernetes"]["kubeAPIServer"]["serverIPs"] = json!(self.server_ips);
        }
        yaml::print(&root)
    }
}

fn read<T: serde::de::DeserializeOwned>(root: &serde_json::Value, path: &[&str]) -> Result<Option<T>, String> {
    let node = path.iter().try_fold(root, |node, key| node.get(key)).filter(|node| !node.is_null());
    node.map(|node| T::deserialize(node).map_err(|_| format!("{} has the wrong type", path.join(".")))).transpose()
}

fn configured_profile(settings: &Settings) -> Result<Profile, String> {
    let ip = |text: &String| text.trim().parse().map_err(|_| format!("{text:?} is not an IP address."));
    Ok(Profile {
        common_name: settings.common_name.clone().unwrap_or_default(),
        organization: settings.organization.clone().unwrap_or_default(),
        ca: settings.ca.unwrap_or(false),
        dns_names: settings.dns_names.iter().map(|name| name.trim().to_owned()).collect(),
        ip_addresses: settings.ip_addresses.iter().map(ip).collect::<Result<_, _>>()?,
        usages: settings.key_usage.iter().map(|name| Usage::parse(name)).collect::<Result<_, _>>()?,
    })
}

/// Each field that is set in `over` replaces that field in `base`.
fn override_with(base: &mut Profile, over: Profile) {
    fn replace<T: Default + PartialEq>(below: &mut T, above: T) {
        if above != T::default() {
            *below = above;
        }
    }
    replace(&mut base.common_name, over.common_name);
    replace(&mut base.organization, over.organization);
    replace(&mut base.ca, over.ca);
    replace(&mut base.dns_names, over.dns_names);
    replace(&mut base.ip_addresses, over.ip_addresses);
    replace(&mut base.usages, over.usages);
}
