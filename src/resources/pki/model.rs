//! The attributes of `flexkube_pki`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::model::{Declaration, computed, model, object, optional, yaml_output};

pub fn schema() -> Block {
    PkiModel::schema().top_level(
        "CAs and certificates for etcd and Kubernetes. A certificate is issued again, on the key that it has, when it \
         nears its end or its names, settings or CA change. Settings are inherited from the top `certificate` block, \
         then the section's, then the certificate's own.",
    )
}

fn certificate(description: &str) -> Declaration<List<Certificate>> {
    Certificate::schema().at_most_one(description)
}

model! {
    pub struct PkiModel {
        arguments: PkiArguments = PkiArguments::schema(),
        id: Value<String> = computed("Random, and made at creation."),
        outputs: PkiOutputs = PkiOutputs::schema(),
    }
}

model! {
    pub struct PkiArguments {
        certificate: List<Certificate> = certificate("Defaults for every certificate."),
        root_ca: List<Certificate> = certificate("The root CA, which signs the other CAs."),
        etcd: List<Etcd> = Etcd::schema().at_most_one("Certificates for etcd."),
        kubernetes: List<Kubernetes> = Kubernetes::schema().at_most_one("Certificates for Kubernetes."),
    }
}

model! {
    pub struct PkiOutputs {
        expires_at: Value<String> = computed("When the first of the certificates ends, in RFC 3339."),
        state: List<PkiState> = computed(
            "Every certificate, shaped like the arguments, with a SHA-256 in place of each private key. Peers, servers \
             and clients also have `expires_at`. To keep plans short, new peers and servers show here only after the next \
             refresh."
        ),
        state_sensitive: List<PkiState> = computed("The same, with the private keys, and always current.").sensitive(),
        state_yaml: Value<String> = yaml_output("`state_sensitive` in libflexkube's YAML, for a cluster's `pki_yaml`."),
    }
}

model! {
    /// One certificate, or the defaults of a section.
    pub struct Certificate {
        organization: Value<String> = optional("Default `organization`."),
        algorithm: Value<String> = optional("`RSA` or `ECDSA` (P-256). Default `RSA`."),
        rsa_bits: Value<Number> = optional("`2048`, `3072` or `4096`. Default `2048`."),
        validity_duration: Value<String> = optional("Default `8760h`."),
        renew_threshold: Value<String> = optional(
            "How long before its end a certificate is renewed. Default `720h`, or a third of a shorter validity."
        ),
        common_name: Value<String> = optional("Default: by the certificate's role."),
        ca: Value<bool> = optional("Whether it may sign certificates."),
        key_usage: List<String> = optional(
            "Such as `digital_signature`, `cert_signing`, `server_auth` and `client_auth`. Default: by its role."
        ),
        ip_addresses: List<String> = optional("Replaces the addresses that its role gives it."),
        dns_names: List<String> = optional("Replaces the names that its role gives it."),
        x509_certificate: Value<String> =
            optional("A certificate of your own, in PEM. It is used as it is, and never renewed."),
        public_key: Value<String> = optional("Kept in the outputs. Default: that of the private key."),
        private_key: Value<String> = optional("A key of your own, in PEM.").sensitive(),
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
        peers: Map<String> = optional("The address of each member, by name, for its peer certificate."),
        servers: Map<String> = optional("The same, for server certificates. Default `peers`."),
        client_cns: List<String> = optional("Clients to issue certificates for."),
        certificate: List<Certificate> = certificate("Defaults for this section."),
        ca: List<Certificate> = certificate("etcd's CA."),
    }
}

model! {
    pub struct NamedCertificate {
        common_name: Value<String> = optional("Required. The peer, server or client that this is for."),
        certificate: List<Certificate> = certificate("Its settings."),
    }
}

model! {
    pub struct Kubernetes {
        certificate: List<Certificate> = certificate("Defaults for this section."),
        ca: List<Certificate> = certificate("Kubernetes' CA."),
        front_proxy_ca: List<Certificate> = certificate("The front proxy's CA."),
        admin_certificate: List<Certificate> = certificate("The administrator's."),
        kube_controller_manager_certificate: List<Certificate> = certificate("The controller manager's."),
        kube_scheduler_certificate: List<Certificate> = certificate("The scheduler's."),
        service_account_certificate: List<Certificate> = certificate("For signing service account tokens."),
        kube_api_server: List<ApiServer> = ApiServer::schema().at_most_one("The API server's certificates."),
    }
}

model! {
    pub struct ApiServer {
        external_names: List<String> = optional("Further DNS names of the API server."),
        server_ips: List<String> = optional("Further addresses of the API server."),
        certificate: List<Certificate> = certificate("Defaults for this section."),
        server_certificate: List<Certificate> = certificate("What it serves with."),
        kubelet_certificate: List<Certificate> = certificate("What it shows to kubelets."),
        front_proxy_client_certificate: List<Certificate> = certificate("What it shows to extension servers."),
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
