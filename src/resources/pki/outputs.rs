//! Converts a `Tree` to the outputs of `flexkube_pki`.

use super::model::{
    ApiServer, Certificate, EtcdSettings, EtcdState, Kubernetes, NamedCertificateState, PkiOutputs, PkiState,
};
use crate::pki::renewal::{Renewal, Work};
use crate::pki::tree::{Settings, Slot, Tree};
use crate::plugin::{List, Value};
use crate::resources::common::ordering::in_prior_order;
use crate::support::{rfc3339, sha256};
use std::collections::BTreeMap;

/// `named_certificates` shortens the plan of a list that grows. Above this length, its method would lengthen the plan.
const LONGEST_SHORT_LIST: usize = 12;

/// The outputs for a tree whose certificates are all issued. Lists keep the order that they have in `prior_state`.
pub fn of_tree(tree: &Tree, prior_state: &List<PkiState>) -> PkiOutputs {
    let state = |show_key| StateBuilder { tree, work: &BTreeMap::new(), show_key }.build(prior_state);
    PkiOutputs {
        expires_at: tree.slots.values().filter_map(Settings::expiry).min().map(rfc3339).into(),
        state: state(|key| sha256(key)),
        state_sensitive: state(str::to_owned),
        state_yaml: tree.to_yaml().into(),
    }
}

/// Whether `state` has waited for a refresh to get the peers and servers that an apply added.
pub fn lacks_members(outputs: &PkiOutputs) -> bool {
    let count = |state: &List<PkiState>| {
        let etcd = state.first()?.etcd.first()?;
        Some(etcd.peer_certificates.items().count() + etcd.server_certificates.items().count())
    };
    count(&outputs.state) < count(&outputs.state_sensitive)
}

/// Plans `state`, with only the keys and certificates that are still to be made as unknown.
pub fn plan_state(renewal: &Renewal, prior_state: &List<PkiState>) -> List<PkiState> {
    StateBuilder { tree: &renewal.tree, work: &renewal.work, show_key: |key| sha256(key) }.build(prior_state)
}

/// Builds `state` or `state_sensitive`. As in the Go provider, what is not set is "", 0, false or an empty list.
struct StateBuilder<'a> {
    tree: &'a Tree,
    work: &'a BTreeMap<Slot, Work>,
    /// Returns what the output shows of a private key.
    show_key: fn(&str) -> String,
}

impl StateBuilder<'_> {
    fn build(&self, prior: &List<PkiState>) -> List<PkiState> {
        let has_section = |slot| self.tree.slots.contains_key(&slot);
        let prior_etcd = prior.first().and_then(|state| state.etcd.first());
        List::single(PkiState {
            certificate: self.certificate(&Slot::Top),
            root_ca: self.certificate(&Slot::RootCa),
            etcd: has_section(Slot::Etcd).then(|| self.etcd(prior_etcd)).into_iter().collect(),
            kubernetes: has_section(Slot::Kubernetes).then(|| self.kubernetes()).into_iter().collect(),
        })
    }

    fn etcd(&self, prior: Option<&EtcdState>) -> EtcdState {
        let no_prior = EtcdState::default();
        let prior = prior.unwrap_or(&no_prior);
        let (mut peers, mut servers, mut clients) = (vec![], vec![], vec![]);
        for slot in self.tree.slots.keys() {
            match slot {
                Slot::Peer(name) => peers.push((name, slot)),
                Slot::Server(name) => servers.push((name, slot)),
                Slot::Client(name) => clients.push((name, slot)),
                _ => {}
            }
        }
        // Clients are in the order of `client_cns`, because configurations refer to them by index.
        let position = |name: &String| self.tree.client_cns.iter().position(|listed| listed == name);
        clients.sort_by_cached_key(|(name, _)| position(name).unwrap_or(usize::MAX));
        let ordered = |slots, prior| in_prior_order(self.named_certificates(slots), prior, |item| &item.common_name);
        EtcdState {
            settings: EtcdSettings {
                peers: self.tree.peers.iter().collect(),
                servers: self.tree.servers.iter().collect(),
                client_cns: self.tree.client_cns.iter().collect(),
                certificate: self.certificate(&Slot::Etcd),
                ca: self.certificate(&Slot::EtcdCa),
            },
            peer_certificates: ordered(peers, &prior.peer_certificates),
            server_certificates: ordered(servers, &prior.server_certificates),
            client_certificates: self.named_certificates(clients).into_iter().collect(),
        }
    }

    fn named_certificates(&self, slots: Vec<(&String, &Slot)>) -> Vec<NamedCertificateState> {
        let gets_new_key = |slot: &Slot| self.work.get(slot) == Some(&Work::NewKey);
        // Terraform prints an unchanged element beside a new one in full, in fifty lines, but a changed one in four.
        // So when a short list grows, every `expires_at` is planned as unknown.
        let is_short_and_grows = slots.len() <= LONGEST_SHORT_LIST && slots.iter().any(|(_, slot)| gets_new_key(slot));
        let element = |(name, slot): (&String, &Slot)| NamedCertificateState {
            common_name: name.into(),
            certificate: if gets_new_key(slot) { Value::Unknown } else { self.certificate(slot) },
            expires_at: match is_short_and_grows || self.work.contains_key(slot) {
                true => Value::Unknown,
                false => self.tree.slots[slot].expiry().map(rfc3339).into(),
            },
        };
        slots.into_iter().map(element).collect()
    }

    fn kubernetes(&self) -> Kubernetes {
        Kubernetes {
            certificate: self.certificate(&Slot::Kubernetes),
            ca: self.certificate(&Slot::KubernetesCa),
            front_proxy_ca: self.certificate(&Slot::FrontProxyCa),
            admin_certificate: self.certificate(&Slot::Admin),
            kube_controller_manager_certificate: self.certificate(&Slot::ControllerManager),
            kube_scheduler_certificate: self.certificate(&Slot::Scheduler),
            service_account_certificate: self.certificate(&Slot::ServiceAccount),
            kube_api_server: List::single(ApiServer {
                external_names: self.tree.external_names.iter().collect(),
                server_ips: self.tree.server_ips.iter().collect(),
                certificate: self.certificate(&Slot::ApiServer),
                server_certificate: self.certificate(&Slot::ApiServerServing),
                kubelet_certificate: self.certificate(&Slot::KubeletClient),
                front_proxy_client_certificate: self.certificate(&Slot::FrontProxyClient),
            }),
        }
    }

    fn certificate(&self, slot: &Slot) -> List<Certificate> {
        let (settings, work) = (self.tree.slots.get(slot).cloned().unwrap_or_default(), self.work.get(slot));
        let or_empty = |text: Option<String>| Value::Known(text.unwrap_or_default());
        let unknown_if = |is_pending: bool, text| if is_pending { Value::Unknown } else { or_empty(text) };
        let shown_key = settings.private_key.map(|key| (self.show_key)(&key.0));
        List::single(Certificate {
            organization: or_empty(settings.organization),
            algorithm: or_empty(settings.algorithm),
            rsa_bits: i64::from(settings.rsa_bits.unwrap_or(0)).into(),
            validity_duration: or_empty(settings.validity_duration),
            renew_threshold: or_empty(settings.renew_threshold),
            common_name: or_empty(settings.common_name),
            ca: settings.ca.unwrap_or(false).into(),
            key_usage: settings.key_usage.into_iter().collect(),
            ip_addresses: settings.ip_addresses.into_iter().collect(),
            dns_names: settings.dns_names.into_iter().collect(),
            x509_certificate: unknown_if(work.is_some(), settings.x509_certificate),
            public_key: unknown_if(work.is_some() && settings.public_key.is_none(), settings.public_key),
            private_key: unknown_if(work == Some(&Work::NewKey), shown_key),
        })
    }
}
