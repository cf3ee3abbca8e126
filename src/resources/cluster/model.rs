//! The attributes of `flexkube_etcd_cluster`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::common::certainty::HasCertificates;
use crate::resources::common::container_state::ContainerOutputs;
use crate::resources::common::member_model::{Level, MemberArguments, SharedArguments};
use crate::resources::common::member_status::{MemberStatus, STATUSES};
use crate::resources::common::s3::S3Block;
use crate::resources::common::ssh::SshBlock;
use crate::resources::model::{computed, model, object, optional, required, write_only};

pub fn schema() -> Block {
    ClusterModel::schema()
        .top_level("An etcd cluster under Docker, Podman or systemd. No edit replaces it: members join, leave and restart one at a time.")
}

model! {
    pub struct ClusterModel {
        arguments: ClusterArguments = ClusterArguments::schema(),
        outputs: ClusterOutputs = ClusterOutputs::schema(),
    }
}

model! {
    pub struct ClusterArguments {
        name: Value<String> = optional(
            "Labels the containers, and starts generated member names. Default `etcd`. Clusters that share hosts need \
             different names."
        ),
        version: Value<String> = optional(
            "The version of etcd: the release that systemd runs, and the tag `v<version>` of an image that has none. Default `3.5.33`, at creation only: a new provider \
             release never moves a cluster."
        ),
        member: List<MemberArguments> =
            MemberArguments::schema().any_number("One member. Use these or `size`. Order does not matter."),
        size: Value<Number> =
            optional("Instead of `member` blocks: so many members, up to 31, named `<name>-0000` and so on."),
        hosts: List<String> = optional(
            "The addresses to place `size` members on. `127.0.0.1` and `localhost` mean this machine; others are \
             reached over SSH."
        ),
        zones: Map<String> = optional("The zone of each address in `hosts`. Members are spread evenly over zones."),
        ssh_addresses: Map<String> = optional(
            "For each address in `hosts` that SSH does not use, the one that it does, as `host` or `host:port`."
        ),
        data_dir: Value<String> = optional(
            "The directory on the hosts in which each member has its data, in `<member>.etcd`. Default `/var/lib/etcd`. \
             After a change, members leave and join anew, one at a time."
        ),
        wal_dir: Value<String> = optional(
            "The same as `data_dir`, for the write-ahead log, which gains most from a fast disk of its own. Default: the \
             log lies with the data."
        ),
        listen_address: Value<String> = optional(
            "The IP address on which members listen. Use `0.0.0.0` behind a cloud's NAT, where a host does not have its \
             address itself. Default: each member's addresses, or all interfaces where those are names."
        ),
        anti_affinity: Value<bool> =
            optional("`false` lets members share a host, each on ports 2 above the last. Default `true`."),
        ssh: List<SshBlock> = SshBlock::schema()
            .at_most_one("Defaults for members, which it makes remote unless they have `host { direct {} }`."),
        shared: SharedArguments = SharedArguments::schema(Level::Cluster),
        certificates: CertificateArguments = CertificateArguments::schema(),
        registry_auth: List<RegistryAuthBlock> = RegistryAuthBlock::schema().any_number("A login for pulling images."),
        auth_enabled: Value<bool> =
            optional("Turns etcd's own users and roles on or off. Left out, they are left alone."),
        allow_downgrade: Value<bool> = optional(
            "Lets `version` go back one minor version, from 3.6 or later, through etcd's own downgrade protocol. Default `false`."
        ),
        purge_data: Value<bool> =
            optional("Deletes a member's data when it leaves, or the cluster is destroyed. Default `false`."),
        deletion_protection: Value<bool> =
            optional("Refuses to destroy, replace or empty the cluster, or to restore over its data. Default `false`."),
        restore: List<RestoreBlock> = RestoreBlock::schema().at_most_one(
            "Replaces the cluster's data. At creation it runs only on hosts that hold no data for these members. \
             Removing the block does nothing."
        ),
        timeouts: List<TimeoutsBlock> = TimeoutsBlock::schema().at_most_one("Limits for whole operations."),
    }
}

model! {
    pub struct CertificateArguments {
        pki_yaml: Value<String> = optional(
            "The `state_yaml` of a `flexkube_pki`, up to 16 MiB. With no CA from here or `ca_certificate`, a new \
             cluster makes its own."
        ).sensitive(),
        ca_private_key: Value<String> = optional(
            "The key of `ca_certificate`, with which the cluster issues the certificates that members lack."
        ).sensitive(),
        ca_private_key_wo: Value<String> = write_only(
            "The same as `ca_private_key`, but stored nowhere: in no plan or state, and on no host. It needs Terraform or \
             OpenTofu 1.11. Other resources and the supervisor cannot issue certificates then."
        ),
        ca_private_key_wo_version: Value<Number> =
            optional("A change of this number plans an update, in which `ca_private_key_wo` is used."),
        ca_generation: Value<Number> = optional(
            "A change of this number replaces the built-in CA and the members' keys, with two rolling restarts. A cluster \
             starts at `0`. Left out, the CA stays."
        ),
        key_storage: Value<String> = optional(
            "Where the private keys are kept: `state`, or `hosts`, which leaves none in the state. A change restarts no \
             member. Default `state`."
        ),
        extra_ca_certificates: List<String> =
            optional("Further CAs to trust, so that clients can move to a new CA in their own time."),
        extra_sans: List<String> =
            optional("Further addresses and names for the certificates that the cluster issues."),
        client_cns: List<String> = optional("Clients to issue certificates for, in `client_certificates`. These cannot be revoked, unlike a \
             `flexkube_etcd_certificate`."),
        validity_duration: Value<String> =
            optional("How long the certificates that the cluster issues last. Default `365d`."),
        ca_validity_duration: Value<String> = optional("How long the cluster's own CA lasts. Default `3650d`."),
        renew_threshold: Value<String> =
            optional("How long before their end those are renewed. Default `30d`, or a third of a shorter validity."),
    }
}

model! {
    pub struct RegistryAuthBlock {
        address: Value<String> = required("The registry's host, as in the image's name."),
        username: Value<String> = required("The user."),
        password: Value<String> = required("The password or token.").sensitive(),
    }
}

model! {
    pub struct RestoreBlock {
        id: Value<String> =
            required("Any text. The restore runs when this appears or changes, and never twice for one value."),
        from: Value<String> = optional(
            "A snapshot, or the directory of an archive: a path on this machine, or `s3://bucket/key`. A snapshot may be \
             in gzip or zip, encrypted with age, or a copy of a member's `db`."
        ),
        revision: Value<Number> = optional("Restores the keys as they were at this revision. Default: the latest."),
        time: Value<String> = optional("Restores the keys of an archive as they were at this time, in RFC 3339."),
        identity_file: Value<String> =
            optional("The path of the age identity with which to decrypt the backup. Only the path is stored."),
        from_member: Value<String> = optional("The survivor to rebuild from, after the quorum is lost for good."),
        s3: List<S3Block> = S3Block::schema().at_most_one("How to reach the bucket that `from` names."),
    }
}

model! {
    pub struct TimeoutsBlock {
        create: Value<String> = optional("Default `30m`."),
        update: Value<String> = optional("Default `60m`."),
        delete: Value<String> = optional("Default `10m`."),
    }
}

model! {
    pub struct ClusterOutputs {
        id: Value<String> = computed("Random, and made at creation."),
        cluster_id: Value<String> = computed("etcd's ID of the cluster, in hex. A restore changes it."),
        endpoints: List<String> = computed("The client URLs of this resource's members, sorted. With `flexkube_etcd_member` resources, give clients the \
             `endpoints` of `flexkube_etcd_status`, which has them all."),
        metrics_endpoints: List<String> = computed("Each member's `host:port` for `metrics_port`, sorted."),
        members: Map<MemberStatus> = computed(&format!(
            "By name: `id`, `host`, `client_url`, `peer_url`, `version`, `status` and `adopted`. `status` is \
             {STATUSES}. `adopted` is true while an imported member still runs in its old container, without \
             our labels and guards."
        )),
        client_credentials: Value<ClientCredentials> = computed(
            "`ca_certificate`, and the `certificate` and `key` of the user `root`, which are null where none can be \
             issued, and with `key_storage = \"hosts\"`."
        ).sensitive(),
        client_certificates: Map<KeyPair> =
            computed("The `certificate` and `key` of each of `client_cns`.").sensitive(),
        member_keys: Map<String> = computed(
            "The members' private keys, by `<member>/peer` and `<member>/server`. Empty with `key_storage = \"hosts\"`."
        ).sensitive(),
        access: Value<String> = computed(
            "What the other resources need to reach the cluster. It is opaque. With `key_storage = \"state\"` it holds the CA's \
             key and the cluster's SSH secrets."
        ).sensitive(),
        containers: ContainerOutputs = ContainerOutputs::schema(),
    }
}

object! {
    pub struct ClientCredentials {
        ca_certificate: Value<String>,
        root: KeyPair,
    }
}

object! {
    pub struct KeyPair {
        certificate: Value<String>,
        key: Value<String>,
    }
}

impl ClusterArguments {
    /// Whether the state's arguments are these. No state has a write-only value, and one that is unknown may mean a change.
    pub fn equals_stored(&self, stored: &Self) -> bool {
        let mut own = self.clone();
        own.certificates.ca_private_key_wo = Value::Null;
        own == *stored && !self.certificates.ca_private_key_wo.is_unknown()
    }
}

impl HasCertificates for ClusterArguments {
    fn clear_certificates(&mut self) {
        self.shared.ca_certificate = Value::Null;
        self.member.items_mut().for_each(MemberArguments::clear_certificates);
        let certificates = &mut self.certificates;
        (certificates.pki_yaml, certificates.ca_private_key) = (Value::Null, Value::Null);
        (certificates.extra_ca_certificates, certificates.ca_private_key_wo) = (Value::Null, Value::Null);
        (certificates.extra_sans, certificates.client_cns) = (Value::Null, Value::Null);
    }
}
