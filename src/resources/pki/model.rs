//! The attributes of `flexkube_pki`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::model::{Declaration, computed, model, object, optional, yaml_output};

pub fn schema() -> Block {
    PkiModel::schema().top_level(
        "CAs and certificates for etcd and Kubernetes. An apply issues a certificate again, for the same key, when it \
         is about to expire or when its names, settings or CA change. A certificate's own settings override those of \
         its section's `certificate` block, and those override the top-level `certificate` block.",
    )
}

fn certificate(description: &str) -> Declaration<List<Certificate>> {
    Certificate::schema().at_most_one(description)
}

model! {
    pub struct PkiModel {
        arguments: PkiArguments = PkiArguments::schema(),
        id: Value<String> = computed("A random ID that the resource gets when it is created."),
        outputs: PkiOutputs = PkiOutputs::schema(),
    }
}

model! {
    pub struct PkiArguments {
        certificate: List<Certificate> = certificate("Default settings for every certificate."),
        root_ca: List<Certificate> = certificate("Settings for the root CA, which signs the other CAs."),
        etcd: List<Etcd> = Etcd::schema().at_most_one("The CA and certificates to create for etcd."),
        kubernetes: List<Kubernetes> = Kubernetes::schema().at_most_one(
            "The CAs and certificates to create for Kubernetes."
        ),
    }
}

model! {
    pub struct PkiOutputs {
        expires_at: Value<String> = computed("When the first of the certificates expires, in RFC 3339."),
        state: List<PkiState> = computed(
            "Every certificate, in the same structure as the arguments, with a SHA-256 in place of each private key. \
             Peer, server and client certificates also have `expires_at`. To keep plans short, new peers and servers \
             appear here only after the next refresh."
        ),
        state_sensitive: List<PkiState> = computed(
            "Every certificate with its private key, in the same structure as the arguments. Unlike `state`, it is \
             always current."
        ).sensitive(),
        state_yaml: Value<String> = yaml_output("`state_sensitive` in libflexkube's YAML, for a cluster's `pki_yaml`."),
    }
}

model! {
    /// One certificate, or the defaults of a section.
    pub struct Certificate {
        organization: Value<String> = optional(
            "The organization in the certificate's subject. Default `organization`."
        ),
        algorithm: Value<String> = optional(
            "The algorithm of a generated key: `RSA`, or `ECDSA` with the curve P-256. Default `RSA`."
        ),
        rsa_bits: Value<Number> = optional(
            "The size of a generated RSA key: `2048`, `3072` or `4096`. Default `2048`."
        ),
        validity_duration: Value<String> = optional("How long the certificate is valid. Default `8760h`."),
        renew_threshold: Value<String> = optional(
            "How long before the certificate expires the provider renews it. Default `720h`, or a third of the \
             validity if that is less."
        ),
        common_name: Value<String> = optional(
            "The common name in the certificate's subject. The default depends on what the certificate is for."
        ),
        ca: Value<bool> = optional("Whether the certificate is a CA, which may sign other certificates."),
        key_usage: List<String> = optional(
            "The certificate's key usages, such as `digital_signature`, `cert_signing`, `server_auth` and \
             `client_auth`. The default depends on what the certificate is for."
        ),
        ip_addresses: List<String> = optional(
            "The IP addresses in the certificate. They replace those that it has by default."
        ),
        dns_names: List<String> = optional(
            "The DNS names in the certificate. They replace those that it has by default."
        ),
        x509_certificate: Value<String> =
            optional(
                "A certificate of your own, in PEM. The provider uses it as it is, and never renews it."
            ),
        public_key: Value<String> = optional(
            "A public key to show in the outputs. Default: the public key of the private key."
        ),
        private_key: Value<String> = optional(
            "A private key of your own, in PEM. By default the provider generates one."
        ).sensitive(),
    }
}

model! {
    pub struct Etcd {
        settings: EtcdSettings = EtcdSettings::schema(),
        peer_certificates: List<NamedCertificate> =
            NamedCertificate::schema().any_number("Settings for one peer certificate."),
        server_certificates: List<NamedCertificate> =
            NamedCertificate::schema().any_number("Settings for one server certificate."),
        client_certificates: List<NamedCertificate> =
            NamedCertificate::schema().any_number("Settings for one client certificate."),
    }
}

model! {
    /// The part of the `etcd` block that has the same shape in `state`.
    pub struct EtcdSettings {
        peers: Map<String> = optional(
            "The address of each etcd member, by the member's name. Each gets a peer certificate."
        ),
        servers: Map<String> = optional(
            "The client-facing address of each etcd member, by the member's name. Each gets a server certificate. \
             Default `peers`."
        ),
        client_cns: List<String> = optional("The common names for which to issue client certificates."),
        certificate: List<Certificate> = certificate(
            "Default settings for the certificates of the enclosing block."
        ),
        ca: List<Certificate> = certificate("Settings for etcd's CA."),
    }
}

model! {
    pub struct NamedCertificate {
        common_name: Value<String> = optional(
            "Required. The name of the peer, server or client that these settings are for."
        ),
        certificate: List<Certificate> = certificate("The settings of that certificate."),
    }
}

model! {
    pub struct Kubernetes {
        certificate: List<Certificate> = certificate(
            "Default settings for the certificates of the enclosing block."
        ),
        ca: List<Certificate> = certificate("Settings for the Kubernetes CA."),
        front_proxy_ca: List<Certificate> = certificate("Settings for the front proxy's CA."),
        admin_certificate: List<Certificate> = certificate(
            "Settings for the administrator's client certificate."
        ),
        kube_controller_manager_certificate: List<Certificate> = certificate(
            "Settings for kube-controller-manager's client certificate."
        ),
        kube_scheduler_certificate: List<Certificate> = certificate(
            "Settings for kube-scheduler's client certificate."
        ),
        service_account_certificate: List<Certificate> = certificate(
            "Settings for the certificate whose key signs service account tokens."
        ),
        kube_api_server: List<ApiServer> = ApiServer::schema().at_most_one(
            "Settings for kube-apiserver's certificates."
        ),
    }
}

model! {
    pub struct ApiServer {
        external_names: List<String> = optional("Additional DNS names for the API server's certificate."),
        server_ips: List<String> = optional("Additional IP addresses for the API server's certificate."),
        certificate: List<Certificate> = certificate(
            "Default settings for the certificates of the enclosing block."
        ),
        server_certificate: List<Certificate> = certificate(
            "Settings for the certificate that the API server presents to its clients."
        ),
        kubelet_certificate: List<Certificate> = certificate(
            "Settings for the client certificate that the API server presents to kubelets."
        ),
        front_proxy_client_certificate: List<Certificate> = certificate(
            "Settings for the client certificate that the API server presents to extension API servers."
        ),
    }
}

object! {
    /// The shape of the arguments, with `expires_at` added to etcd's peers, servers and clients.
    pub struct PkiState {
        certificate: List<Certificate>,
        root_ca: List<Certificate>,
        etcd: List<EtcdState>,
        kubernetes: List<Kubernetes>,
    }
}

object! {
    pub struct EtcdState {
        settings: EtcdSettings,
        peer_certificates: List<NamedCertificateState>,
        server_certificates: List<NamedCertificateState>,
        client_certificates: List<NamedCertificateState>,
    }
}

object! {
    pub struct NamedCertificateState {
        common_name: Value<String>,
        certificate: List<Certificate>,
        expires_at: Value<String>,
    }
}
