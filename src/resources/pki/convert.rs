//! Between Terraform's values and the tree of certificates.

use super::layout::{NAMED, PLACES};
use crate::pki::renewal::Work;
use crate::pki::tree::{Settings, Slot, Tree};
use crate::pki::{Algorithm, Chain, Identity, PrivateKey, Usage};
use crate::resources::cluster::config::san;
use crate::resources::config_reader::{ConfigReader, address, word};
use crate::resources::value::{Edit, IntoValue, UNKNOWN, in_prior_order, list, map, object};
use crate::support::{duration, rfc3339};
use anyhow::Result;
use std::collections::BTreeMap;
use tf_provider::value::ValueAny;

const MOST_CERTIFICATES: usize = 3000;

pub fn read(config: ConfigReader) -> Tree {
    let descend = |path: &[&'static str]| path.iter().try_fold(config.clone(), |node, name| node.get(name).first());
    let mut tree = Tree::default();
    for (slot, path) in PLACES {
        let in_section = slot.is_section() && descend(&path[..path.len() - 1]).is_some();
        tree.slots.extend(
            descend(path)
                .map(|block| settings(&block))
                .or(in_section.then(Settings::default))
                .map(|settings| (slot, settings)),
        );
    }
    if tree.slots.contains_key(&Slot::Kubernetes) {
        tree.slots.entry(Slot::ApiServer).or_default();
    }
    if let Some(etcd) = descend(&["etcd"]) {
        let addresses = |name| {
            etcd.get(name)
                .entries()
                .into_iter()
                .filter_map(|(name, entry)| Some((name.clone(), entry.required(address)?)))
                .collect()
        };
        (tree.peers, tree.servers, tree.client_cns) =
            (addresses("peers"), addresses("servers"), etcd.get("client_cns").words());
        for (block, slot) in NAMED
            .into_iter()
            .flat_map(|(name, slot)| etcd.get(name).items().into_iter().map(move |block| (block, slot)))
        {
            let own = block.get("certificate").first().map(|block| settings(&block)).unwrap_or_default();
            if block.get("common_name").required(word).is_some_and(|name| tree.slots.insert(slot(name), own).is_some())
            {
                block.get("common_name").fault("Another block has the same common_name. Keep one.");
            }
        }
        if tree.certificates().len() > MOST_CERTIFICATES {
            etcd.fault(format!(
                "One flexkube_pki holds up to {MOST_CERTIFICATES} certificates. Split them over several."
            ));
        }
    }
    if let Some(server) = descend(&["kubernetes", "kube_api_server"]) {
        tree.external_names =
            server.get("external_names").items().iter().filter_map(|item| item.required(san)).collect();
        tree.server_ips = server.get("server_ips").items().iter().filter_map(|item| item.required(ip)).collect();
    }
    tree
}

fn ip(text: &str) -> Result<String, String> {
    text.parse::<std::net::IpAddr>()
        .map(|_| text.into())
        .map_err(|_| format!("{text:?} is not an IP address. Names go among the DNS names."))
}

fn settings(block: &ConfigReader) -> Settings {
    let each = |name, check: fn(&str) -> Result<String, String>| {
        block.get(name).items().iter().filter_map(|item| item.required(check)).collect()
    };
    let (chain, key) =
        (block.get("x509_certificate").pem(Chain::parse), block.get("private_key").pem(PrivateKey::parse));
    let identity = chain.clone().zip(key.clone()).map(|(chain, key)| Identity::new(chain, key));
    if identity == Some(None) {
        block.get("private_key").fault("This is not the key of x509_certificate. Give the two as a pair.");
    }
    let rsa_bits = block.get("rsa_bits").number::<u32>(0..=16_384).filter(|bits| *bits != 0);
    if rsa_bits.is_some_and(|bits| !Algorithm::RSA_SIZES.contains(&bits)) {
        block.get("rsa_bits").fault("Use 2048, 3072 or 4096. For another size, supply the key in private_key.");
    }
    Settings {
        organization: block.get("organization").word(),
        algorithm: block.get("algorithm").one_of(&["RSA", "ECDSA"]).map(String::from),
        rsa_bits,
        validity_duration: block
            .get("validity_duration")
            .parse(|text| duration::parse_positive(text).map(|_| text.into())),
        renew_threshold: block.get("renew_threshold").parse(|text| duration::parse(text).map(|_| text.into())),
        common_name: block.get("common_name").word(),
        ca: block.get("ca").flag().filter(|ca| *ca),
        key_usage: each("key_usage", |name| Usage::parse(name).map(|_| name.into())),
        ip_addresses: each("ip_addresses", ip),
        dns_names: each("dns_names", san),
        // In one spelling, so that a file saved another way changes nothing.
        x509_certificate: identity.flatten().map(|identity| identity.chain).or(chain).map(|chain| chain.pem()),
        public_key: block.get("public_key").public(|_| Ok(())).and(block.get("public_key").text()),
        private_key: key.map(|key| crate::support::Secret(key.pem())),
    }
}

pub struct Shown<'a> {
    pub tree: &'a Tree,
    /// What is still to be made shows as unknown.
    pub work: &'a BTreeMap<Slot, Work>,
    /// An earlier `state`, whose lists keep their order.
    pub order: &'a ValueAny,
}

impl Shown<'_> {
    pub fn state(&self, hide: fn(&str) -> String) -> ValueAny {
        let (tree, none) = (self.tree, || list(None::<ValueAny>));
        let has = |slot| tree.slots.contains_key(&slot);
        let mut etcd =
            object! { peers: map(&tree.peers), servers: map(&tree.servers), client_cns: list(&tree.client_cns) };
        for (name, naming) in NAMED {
            let own_name = |slot: &Slot| {
                slot.yaml_path().last().map(|last| last.to_string()).filter(|last| naming(last.clone()) == *slot)
            };
            let mut slots: Vec<_> = tree.slots.keys().filter_map(|slot| Some((own_name(slot)?, slot))).collect();
            // Clients come as `client_cns` lists them, since configurations index into them.
            let listed = |own: &String| tree.client_cns.iter().position(|listed| listed == own).unwrap_or(usize::MAX);
            let clients = name == "client_certificates";
            slots.sort_by_cached_key(|(own, _)| if clients { listed(own) } else { 0 });
            // Terraform prints an unchanged neighbour of a new element in full, in fifty lines, and a changed one in four.
            let grows = slots.len() <= 12 && slots.iter().any(|(_, slot)| self.work.get(slot) == Some(&Work::NewKey));
            let item = |(own, slot): (String, &Slot)| {
                let brand_new = self.work.get(slot) == Some(&Work::NewKey);
                let end = tree.slots[slot].expiry().map(rfc3339).into_value();
                object! {
                    common_name: own,
                    certificate: if brand_new { UNKNOWN } else { list([self.node(slot, hide)]) },
                    expires_at: if grows || self.work.contains_key(slot) { UNKNOWN } else { end },
                }
            };
            let items = slots.into_iter().map(item).collect();
            etcd.set(
                name,
                if clients {
                    ValueAny::List(items)
                } else {
                    in_prior_order(items, self.order.only().field("etcd").only().field(name), "common_name")
                },
            );
        }
        let api_server = object! { external_names: list(&tree.external_names), server_ips: list(&tree.server_ips) };
        let mut state = object! {
            etcd: if has(Slot::Etcd) { list([etcd]) } else { none() },
            kubernetes: if has(Slot::Kubernetes) { list([object! { kube_api_server: list([api_server]) }]) } else { none() },
        };
        for (slot, path) in PLACES {
            let Some((name, parents)) = path.split_last() else { continue };
            let parent = match state.at_mut(parents) {
                Some(ValueAny::List(blocks)) => blocks.first_mut(),
                root => root,
            };
            parent.into_iter().for_each(|parent| parent.set(name, list([self.node(&slot, hide)])));
        }
        list([state])
    }

    fn node(&self, slot: &Slot, hide: fn(&str) -> String) -> ValueAny {
        let own = self.tree.slots.get(slot).cloned().unwrap_or_default();
        let lacks_public_key = own.public_key.is_none();
        let mut node = object! {
            organization: own.organization.unwrap_or_default(),
            algorithm: own.algorithm.unwrap_or_default(),
            rsa_bits: i64::from(own.rsa_bits.unwrap_or(0)),
            validity_duration: own.validity_duration.unwrap_or_default(),
            renew_threshold: own.renew_threshold.unwrap_or_default(),
            common_name: own.common_name.unwrap_or_default(),
            ca: own.ca.unwrap_or(false),
            key_usage: list(own.key_usage),
            ip_addresses: list(own.ip_addresses),
            dns_names: list(own.dns_names),
            x509_certificate: own.x509_certificate.unwrap_or_default(),
            public_key: own.public_key.unwrap_or_default(),
            private_key: own.private_key.map(|key| hide(&key.0)).unwrap_or_default(),
        };
        let work = self.work.get(slot);
        let pending = [
            ("x509_certificate", work.is_some()),
            ("public_key", work.is_some() && lacks_public_key),
            ("private_key", work == Some(&Work::NewKey)),
        ];
        pending.into_iter().filter(|(_, pending)| *pending).for_each(|(name, _)| node.set(name, UNKNOWN));
        node
    }
}
