//! Imports a PKI from libflexkube's YAML.

use super::model::{Certificate, Etcd, EtcdState, NamedCertificate, NamedCertificateState, PkiArguments, PkiState};
use super::{model, outputs};
use crate::pki::pem;
use crate::pki::tree::{Settings, Tree};
use crate::plugin::{List, Value};
use crate::resources::model::without_go_zero_values;
use std::io::Read;

pub fn read_file(path: &str) -> anyhow::Result<Tree> {
    let mut bytes = vec![];
    std::fs::File::open(path)?.take(crate::support::yaml::LARGEST as u64 + 1).read_to_end(&mut bytes)?;
    let mut tree = Tree::from_yaml(&crate::support::decode_text(&bytes)).map_err(anyhow::Error::msg)?;
    anyhow::ensure!(
        tree.slots.values().any(|settings| settings.x509_certificate.is_some()),
        "it holds no certificates. Give a state_yaml, or libflexkube's state.yaml"
    );
    for (slot, settings) in tree.slots.iter().filter(|(_, settings)| settings.x509_certificate.is_some()) {
        anyhow::ensure!(settings.identity().is_some(), "the certificate and key of {slot} are damaged, or not a pair");
    }
    // `state` is not sensitive and shows certificates and public keys, so a private key in one of those is removed.
    for settings in tree.slots.values_mut() {
        if settings.x509_certificate.as_deref().is_some_and(pem::holds_private_key) {
            settings.x509_certificate = settings.identity().map(|identity| identity.chain.pem());
        }
        settings.public_key.take_if(|text| pem::holds_private_key(text));
    }
    Ok(tree)
}

/// The arguments that describe `tree`. They leave out keys and certificates, which are never renewed if configured.
pub fn arguments(tree: &Tree) -> PkiArguments {
    let mut settings_only = tree.clone();
    for settings in settings_only.slots.values_mut() {
        *settings = Settings { x509_certificate: None, public_key: None, private_key: None, ..settings.clone() };
    }
    let state = outputs::of_tree(&settings_only, &Value::Null).state_sensitive;
    let PkiState { certificate, root_ca, etcd, kubernetes } = state.first().cloned().unwrap_or_default();
    let arguments = PkiArguments { certificate, root_ca, etcd: etcd.items().map(etcd_block).collect(), kubernetes };
    let mut arguments = without_go_zero_values(arguments, &model::schema());
    remove_empty_certificates(&mut arguments);
    arguments
}

fn etcd_block(state: &EtcdState) -> Etcd {
    let blocks = |list: &List<NamedCertificateState>| {
        let items = list.items().cloned();
        items.map(|item| NamedCertificate { common_name: item.common_name, certificate: item.certificate }).collect()
    };
    Etcd {
        settings: state.settings.clone(),
        peer_certificates: blocks(&state.peer_certificates),
        server_certificates: blocks(&state.server_certificates),
        client_certificates: blocks(&state.client_certificates),
    }
}

/// Removes the certificate blocks that set nothing, so that a generated configuration is short.
fn remove_empty_certificates(pki: &mut PkiArguments) {
    let is_empty = |blocks: &List<Certificate>| blocks.items().all(|block| *block == Certificate::default());
    let mut all = vec![&mut pki.certificate, &mut pki.root_ca];
    for etcd in pki.etcd.items_mut() {
        all.extend([&mut etcd.settings.certificate, &mut etcd.settings.ca]);
        for named in [&mut etcd.peer_certificates, &mut etcd.server_certificates, &mut etcd.client_certificates] {
            *named = named.items().filter(|block| !is_empty(&block.certificate)).cloned().collect();
        }
    }
    for kubernetes in pki.kubernetes.items_mut() {
        all.extend([
            &mut kubernetes.certificate,
            &mut kubernetes.ca,
            &mut kubernetes.front_proxy_ca,
            &mut kubernetes.admin_certificate,
            &mut kubernetes.kube_controller_manager_certificate,
            &mut kubernetes.kube_scheduler_certificate,
            &mut kubernetes.service_account_certificate,
        ]);
        for api_server in kubernetes.kube_api_server.items_mut() {
            all.extend([
                &mut api_server.certificate,
                &mut api_server.server_certificate,
                &mut api_server.kubelet_certificate,
                &mut api_server.front_proxy_client_certificate,
            ]);
        }
    }
    all.into_iter().filter(|blocks| is_empty(blocks)).for_each(|blocks| *blocks = List::empty());
}
