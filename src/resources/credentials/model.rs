//! The attributes of `flexkube_etcd_credentials`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Value};
use crate::resources::model::{computed, model, optional, required};

pub fn schema() -> Block {
    CredentialsModel::schema().top_level(
        "A new client certificate and key for each Terraform command, stored in no plan or state. Use them to configure \
         other providers, or in write-only arguments. They cannot be revoked. This needs Terraform 1.10 or OpenTofu 1.11.",
    )
}

model! {
    pub struct CredentialsModel {
        cluster: Value<String> = required("The output `access` of the `flexkube_etcd_cluster`.").sensitive(),
        common_name: Value<String> = optional("The user that the certificate logs in as when auth is on. Default `root`."),
        validity_duration: Value<String> = optional("How long the certificate is valid. Default `1h`."),
        certificate: Value<String> = computed("The certificate, in PEM."),
        ca_certificate: Value<String> = computed("The CAs that the client must trust, in PEM."),
        key: Value<String> = computed("The private key, in PEM.").sensitive(),
        endpoints: List<String> = computed("The client URLs of the cluster resource's members."),
    }
}
