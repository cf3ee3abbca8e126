//! The schema of `flexkube_pki`, and where each slot of the tree stands in it.

use crate::pki::tree::Slot;
use crate::resources::schema::{
    FLAG, NUMBER, TEXT, any_number, at_most_one, block, computed, list_of, map_of, optional, secret, shape_of,
    yaml_output,
};
use std::sync::LazyLock;
use tf_provider::schema::{Block, NestedBlock};

pub static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let arguments = |shown: bool| {
        [
            ("certificate", certificate("Defaults for every certificate.")),
            ("root_ca", certificate("The root CA, which signs the other CAs.")),
            ("etcd", etcd(shown)),
            ("kubernetes", kubernetes()),
        ]
    };
    let state = list_of(shape_of(&block("", [], arguments(true))));
    let outputs = [
        ("id", computed(TEXT, "Random, and made at creation.")),
        ("expires_at", computed(TEXT, "When the first of the certificates ends, in RFC 3339.")),
        (
            "state",
            computed(
                state.clone(),
                "Every certificate, shaped like the arguments, with a SHA-256 in place of each private key. Peers, servers and clients also have `expires_at`.",
            ),
        ),
        ("state_sensitive", secret(computed(state, "The same, with the private keys."))),
        ("state_yaml", yaml_output("`state_sensitive` in libflexkube's YAML, for a cluster's `pki_yaml`.")),
    ];
    let description = "CAs and certificates for etcd and Kubernetes. A certificate is issued again, on the key that it has, when it \
                       nears its end or its names, settings or CA change. Settings are inherited from the top `certificate` block, \
                       then the section's, then the certificate's own.";
    block(description, outputs, arguments(false))
});

fn certificate(description: &str) -> NestedBlock {
    let attributes = [
        ("organization", optional(TEXT, "Default `organization`.")),
        ("algorithm", optional(TEXT, "`RSA` or `ECDSA` (P-256). Default `RSA`.")),
        ("rsa_bits", optional(NUMBER, "`2048`, `3072` or `4096`. Default `2048`.")),
        ("validity_duration", optional(TEXT, "Default `8760h`.")),
        (
            "renew_threshold",
            optional(
                TEXT,
                "How long before its end a certificate is renewed. Default `720h`, or a third of a shorter validity.",
            ),
        ),
        ("common_name", optional(TEXT, "Default: by the certificate's role.")),
        ("ca", optional(FLAG, "Whether it may sign certificates.")),
        (
            "key_usage",
            optional(
                list_of(TEXT),
                "Such as `digital_signature`, `cert_signing`, `server_auth` and `client_auth`. Default: by its role.",
            ),
        ),
        ("ip_addresses", optional(list_of(TEXT), "Replaces the addresses that its role gives it.")),
        ("dns_names", optional(list_of(TEXT), "Replaces the names that its role gives it.")),
        (
            "x509_certificate",
            optional(TEXT, "A certificate of your own, in PEM. It is used as it is, and never renewed."),
        ),
        ("public_key", optional(TEXT, "Kept in the outputs. Default: that of the private key.")),
        ("private_key", secret(optional(TEXT, "A key of your own, in PEM."))),
    ];
    at_most_one(block(description, attributes, []))
}

/// `shown` is for the shape of the outputs.
fn etcd(shown: bool) -> NestedBlock {
    let named = |description| {
        let name = [("common_name", optional(TEXT, "Required. The peer, server or client that this is for."))];
        any_number(block(
            description,
            name.into_iter().chain(shown.then(|| ("expires_at", computed(TEXT, "")))),
            [("certificate", certificate("Its settings."))],
        ))
    };
    let attributes = [
        ("peers", optional(map_of(TEXT), "The address of each member, by name, for its peer certificate.")),
        ("servers", optional(map_of(TEXT), "The same, for server certificates. Default `peers`.")),
        ("client_cns", optional(list_of(TEXT), "Clients to issue certificates for.")),
    ];
    let blocks = [
        ("certificate", certificate("Defaults for this section.")),
        ("ca", certificate("etcd's CA.")),
        ("peer_certificates", named("Settings for one peer certificate.")),
        ("server_certificates", named("Settings for one server certificate.")),
        ("client_certificates", named("Settings for one client certificate.")),
    ];
    at_most_one(block("Certificates for etcd.", attributes, blocks))
}

fn kubernetes() -> NestedBlock {
    let names = [
        ("external_names", optional(list_of(TEXT), "Further DNS names of the API server.")),
        ("server_ips", optional(list_of(TEXT), "Further addresses of the API server.")),
    ];
    let api_server = [
        ("certificate", certificate("Defaults for this section.")),
        ("server_certificate", certificate("What it serves with.")),
        ("kubelet_certificate", certificate("What it shows to kubelets.")),
        ("front_proxy_client_certificate", certificate("What it shows to extension servers.")),
    ];
    let blocks = [
        ("certificate", certificate("Defaults for this section.")),
        ("ca", certificate("Kubernetes' CA.")),
        ("front_proxy_ca", certificate("The front proxy's CA.")),
        ("admin_certificate", certificate("The administrator's.")),
        ("kube_controller_manager_certificate", certificate("The controller manager's.")),
        ("kube_scheduler_certificate", certificate("The scheduler's.")),
        ("service_account_certificate", certificate("For signing service account tokens.")),
        ("kube_api_server", at_most_one(block("The API server's certificates.", names, api_server))),
    ];
    at_most_one(block("Certificates for Kubernetes.", [], blocks))
}

/// The blocks that lead to each slot that has no name. A section's slot is its `certificate` block.
pub const PLACES: [(Slot, &[&str]); 15] = [
    (Slot::Top, &["certificate"]),
    (Slot::RootCa, &["root_ca"]),
    (Slot::Etcd, &["etcd", "certificate"]),
    (Slot::EtcdCa, &["etcd", "ca"]),
    (Slot::Kubernetes, &["kubernetes", "certificate"]),
    (Slot::KubernetesCa, &["kubernetes", "ca"]),
    (Slot::FrontProxyCa, &["kubernetes", "front_proxy_ca"]),
    (Slot::Admin, &["kubernetes", "admin_certificate"]),
    (Slot::ControllerManager, &["kubernetes", "kube_controller_manager_certificate"]),
    (Slot::Scheduler, &["kubernetes", "kube_scheduler_certificate"]),
    (Slot::ServiceAccount, &["kubernetes", "service_account_certificate"]),
    (Slot::ApiServer, &["kubernetes", "kube_api_server", "certificate"]),
    (Slot::ApiServerServing, &["kubernetes", "kube_api_server", "server_certificate"]),
    (Slot::KubeletClient, &["kubernetes", "kube_api_server", "kubelet_certificate"]),
    (Slot::FrontProxyClient, &["kubernetes", "kube_api_server", "front_proxy_client_certificate"]),
];

pub type Naming = fn(String) -> Slot;

/// The lists in the `etcd` block, with the slots of their elements.
pub const NAMED: [(&str, Naming); 3] =
    [("peer_certificates", Slot::Peer), ("server_certificates", Slot::Server), ("client_certificates", Slot::Client)];
