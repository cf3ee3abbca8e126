//! Validates the arguments of `flexkube_pki`, and converts them to a `Tree`.

use super::model::{ApiServer, Certificate, Etcd, Kubernetes, NamedCertificate, PkiArguments};
use crate::pki::tree::{Settings, Slot, Tree};
use crate::pki::{Algorithm, Identity, Usage};
use crate::plugin::Value;
use crate::resources::model::{ConfigReader, parse};
use crate::support::{Secret, duration};
use std::collections::BTreeMap;

const MOST_CERTIFICATES: usize = 3000;

pub fn read_tree(pki: &ConfigReader<PkiArguments>) -> Tree {
    let mut tree = Tree::default();
    read_slot(&mut tree, Slot::Top, &pki.certificate());
    read_slot(&mut tree, Slot::RootCa, &pki.root_ca());
    if let Some(kubernetes) = pki.kubernetes().first() {
        read_kubernetes(&mut tree, &kubernetes);
    }
    // etcd comes last, because its limit counts the certificates of the whole tree.
    if let Some(etcd) = pki.etcd().first() {
        read_etcd(&mut tree, &etcd);
    }
    tree
}

/// A section's slot gets an entry even without a `certificate` block, because that entry says that the section exists.
fn read_slot(tree: &mut Tree, slot: Slot, blocks: &ConfigReader<Vec<Value<Certificate>>>) {
    let settings = blocks.first().map(|block| read_settings(&block));
    if settings.is_some() || slot.is_section() {
        tree.slots.insert(slot, settings.unwrap_or_default());
    }
}

fn read_etcd(tree: &mut Tree, etcd: &ConfigReader<Etcd>) {
    let settings = etcd.settings();
    read_slot(tree, Slot::Etcd, &settings.certificate());
    read_slot(tree, Slot::EtcdCa, &settings.ca());
    tree.peers = read_addresses(&settings.peers());
    tree.servers = read_addresses(&settings.servers());
    tree.client_cns = settings.client_cns().parse_each(parse::single_line);
    read_named_slots(tree, Slot::Peer, &etcd.peer_certificates());
    read_named_slots(tree, Slot::Server, &etcd.server_certificates());
    read_named_slots(tree, Slot::Client, &etcd.client_certificates());
    if tree.certificates().len() > MOST_CERTIFICATES {
        etcd.error(format!("One flexkube_pki holds up to {MOST_CERTIFICATES} certificates. Split them over several."));
    }
}

fn read_addresses(addresses: &ConfigReader<BTreeMap<String, Value<String>>>) -> BTreeMap<String, String> {
    let entries = addresses.entries().into_iter();
    entries.filter_map(|(name, address)| Some((name.clone(), address.required(parse::address)?))).collect()
}

fn read_named_slots(tree: &mut Tree, slot: fn(String) -> Slot, blocks: &ConfigReader<Vec<Value<NamedCertificate>>>) {
    for block in blocks.items() {
        let settings = block.certificate().first().map(|block| read_settings(&block)).unwrap_or_default();
        if let Some(name) = block.common_name().required(parse::single_line)
            && tree.slots.insert(slot(name), settings).is_some()
        {
            block.common_name().error("Another block has the same common_name. Keep one.");
        }
    }
}

fn read_kubernetes(tree: &mut Tree, kubernetes: &ConfigReader<Kubernetes>) {
    read_slot(tree, Slot::Kubernetes, &kubernetes.certificate());
    read_slot(tree, Slot::KubernetesCa, &kubernetes.ca());
    read_slot(tree, Slot::FrontProxyCa, &kubernetes.front_proxy_ca());
    read_slot(tree, Slot::Admin, &kubernetes.admin_certificate());
    read_slot(tree, Slot::ControllerManager, &kubernetes.kube_controller_manager_certificate());
    read_slot(tree, Slot::Scheduler, &kubernetes.kube_scheduler_certificate());
    read_slot(tree, Slot::ServiceAccount, &kubernetes.service_account_certificate());
    // The API server gets its certificates even without a block.
    tree.slots.entry(Slot::ApiServer).or_default();
    if let Some(api_server) = kubernetes.kube_api_server().first() {
        read_api_server(tree, &api_server);
    }
}

fn read_api_server(tree: &mut Tree, api_server: &ConfigReader<ApiServer>) {
    read_slot(tree, Slot::ApiServer, &api_server.certificate());
    read_slot(tree, Slot::ApiServerServing, &api_server.server_certificate());
    read_slot(tree, Slot::KubeletClient, &api_server.kubelet_certificate());
    read_slot(tree, Slot::FrontProxyClient, &api_server.front_proxy_client_certificate());
    tree.external_names = api_server.external_names().parse_each(parse::subject_alt_name);
    tree.server_ips = api_server.server_ips().parse_each(parse_ip);
}

fn read_settings(block: &ConfigReader<Certificate>) -> Settings {
    let (chain, key) = (block.x509_certificate().certificate_chain(), block.private_key().private_key());
    let identity = chain.clone().zip(key.clone()).map(|(chain, key)| Identity::new(chain, key));
    if identity == Some(None) {
        block.private_key().error("This is not the key of x509_certificate. Give the two as a pair.");
    }
    let rsa_bits = block.rsa_bits().integer::<u32>(0..=16_384).filter(|bits| *bits != 0);
    if rsa_bits.is_some_and(|bits| !Algorithm::RSA_SIZES.contains(&bits)) {
        block.rsa_bits().error("Use 2048, 3072 or 4096. For another size, supply the key in private_key.");
    }
    Settings {
        organization: block.organization().single_line(),
        algorithm: block.algorithm().one_of(&["RSA", "ECDSA"]).map(String::from),
        rsa_bits,
        validity_duration: block.validity_duration().parse(|text| duration::parse_positive(text).map(|_| text.into())),
        renew_threshold: block.renew_threshold().parse(|text| duration::parse(text).map(|_| text.into())),
        common_name: block.common_name().single_line(),
        ca: block.ca().get().filter(|ca| *ca),
        key_usage: block.key_usage().parse_each(|name| Usage::parse(name).map(|_| name.to_owned())),
        ip_addresses: block.ip_addresses().parse_each(parse_ip),
        dns_names: block.dns_names().parse_each(parse::subject_alt_name),
        // The PEM is encoded again, so that a file with other line ends or whitespace is not a change.
        x509_certificate: identity.flatten().map(|identity| identity.chain).or(chain).map(|chain| chain.pem()),
        public_key: block.public_key().parse_public(|_| Ok(())).and(block.public_key().non_empty()),
        private_key: key.map(|key| Secret(key.pem())),
    }
}

fn parse_ip(text: &str) -> Result<String, String> {
    match text.parse::<std::net::IpAddr>() {
        Ok(_) => Ok(text.into()),
        Err(_) => Err(format!("{text:?} is not an IP address. Names go among the DNS names.")),
    }
}
