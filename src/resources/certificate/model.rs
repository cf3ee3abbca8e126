//! The attributes of `flexkube_etcd_certificate`.

use crate::plugin::schema::Block;
use crate::plugin::{Map, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{computed, model, optional};

pub fn schema() -> Block {
    CertificateModel::schema().top_level(
        "A client certificate from the cluster's CA. An apply renews it before it expires. Destroying or replacing it \
         revokes it, and a cluster's first revocation is a rolling restart.",
    )
}

model! {
    pub struct CertificateModel {
        cluster: Value<String> = cluster_argument(),
        common_name: Value<String> = optional(
            "The user that the certificate logs in as when auth is on. Leave it out for a client that logs in with a \
             password through etcd's JSON gateway, as Patroni does. A change replaces the certificate."
        ),
        certificate_request: Value<String> = optional(
            "A certificate signing request in PEM, for a key that is to stay with its owner. Only its public key is \
             used. A change replaces the certificate."
        ),
        validity_duration: Value<String> = optional(
            "How long the certificate is valid, such as `90d`. It is renewed 30 days before it expires, or in its last \
             third if it is valid for less. Default: as for the cluster's own certificates."
        ),
        outputs: CertificateOutputs = CertificateOutputs::schema(),
    }
}

model! {
    pub struct CertificateOutputs {
        certificate: Value<String> = computed("The certificate, in PEM."),
        ca_certificate: Value<String> = computed("The CAs that the client must trust, in PEM."),
        key: Value<String> = computed("The private key, in PEM. A renewal keeps it, unless the CA has changed. Null with `certificate_request`.").sensitive(),
        not_after: Value<String> = computed("When the certificate expires, in RFC 3339."),
        // This is an attribute, because Terraform passes no private state when it destroys a tainted resource.
        earlier_certificates: Map<String> = computed(
            "The certificates that renewals have replaced, and that are revoked together with this one. Each key is a \
             serial number, and its value is when that certificate expires."
        ),
    }
}
