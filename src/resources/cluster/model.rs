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
    ClusterModel::schema().top_level(
        "An etcd cluster under systemd, Docker or Podman. Terraform never has to replace it for an edit: members \
             join, leave and restart one at a time.",
    )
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
            "The cluster's name, with which generated member names begin. Clusters that share hosts need different \
             names. Default `etcd`."
        ),
        version: Value<String> = optional(
            "The version of etcd. Under systemd it selects the release to download. Under Docker and Podman it is the \
             tag `v<version>` of an `image` that has no tag. A new cluster defaults to `3.5.33`, and keeps its \
             version when the provider is upgraded."
        ),
        member: List<MemberArguments> =
            MemberArguments::schema().any_number(
                "One member of the cluster. Use either `member` blocks or `size`. The order of the blocks does not \
                 matter."
            ),
        size: Value<Number> =
            optional(
                "The number of members, up to 31, which the provider places on `hosts` and names `<name>-0000`, \
                 `<name>-0001` and so on. Use either `size` or `member` blocks."
            ),
        hosts: List<String> = optional(
            "The addresses of the hosts on which the provider places the `size` members. `127.0.0.1` and `localhost` \
             mean the machine that runs Terraform. The provider reaches all others over SSH."
        ),
        zones: Map<String> = optional(
            "The availability zone of each address in `hosts`. The provider spreads the members evenly over the \
             zones."
        ),
        ssh_addresses: Map<String> = optional(
            "Maps an address in `hosts` to the `host` or `host:port` at which its SSH server is reached, if that is \
             different."
        ),
        data_dir: Value<String> = optional(
            "The directory on the hosts below which each member stores its data, in `<member>.etcd`. A change \
             replaces the members one at a time. Default `/var/lib/etcd`."
        ),
        wal_dir: Value<String> = optional(
            "The directory on the hosts below which each member stores its write-ahead log, in `<member>.etcd`. Use \
             it to give the log a fast disk of its own. A change replaces the members one at a time. By default the \
             log is stored with the data."
        ),
        listen_address: Value<String> = optional(
            "The IP address on which the members listen. Use `0.0.0.0` behind a cloud's NAT, where a host does not \
             have its public address itself. By default a member listens on its own addresses, or on all interfaces \
             if those are DNS names."
        ),
        anti_affinity: Value<bool> =
            optional(
                "Whether each of the `size` members needs a host of its own. With `false`, members may share a host, \
                 and each uses ports that are 2 higher than those of the one before. Default `true`."
            ),
        ssh: List<SshBlock> = SshBlock::schema()
            .at_most_one(
                "SSH settings for all members. With this block, the provider reaches every member over SSH, except \
                 those that have `host { direct {} }`."
            ),
        shared: SharedArguments = SharedArguments::schema(Level::Cluster),
        certificates: CertificateArguments = CertificateArguments::schema(),
        registry_auth: List<RegistryAuthBlock> = RegistryAuthBlock::schema().any_number(
            "Credentials for a registry from which the hosts pull etcd's image."
        ),
        auth_enabled: Value<bool> =
            optional(
                "Turns etcd's authentication, with its users and roles, on or off. If this is not set, the provider \
                 leaves that setting as it is."
            ),
        allow_downgrade: Value<bool> = optional(
            "Allows `version` to go back by one minor version, from 3.6 or later, through etcd's downgrade protocol. \
             Default `false`."
        ),
        purge_data: Value<bool> =
            optional(
                "Whether to delete a member's data when the member is removed or the cluster is destroyed. Default \
                 `false`."
            ),
        deletion_protection: Value<bool> =
            optional(
                "Whether the provider refuses to destroy or replace the cluster, to remove all of its members, and to \
                 restore over its data. Default `false`."
            ),
        restore: List<RestoreBlock> = RestoreBlock::schema().at_most_one(
            "Replaces the cluster's data with that of a backup or of a surviving member. A new cluster restores only \
             if its hosts have no data for its members. Removing the block changes nothing."
        ),
        timeouts: List<TimeoutsBlock> = TimeoutsBlock::schema().at_most_one(
            "Time limits for creating, updating and destroying the cluster."
        ),
    }
}

model! {
    pub struct CertificateArguments {
        pki_yaml: Value<String> = optional(
            "The output `state_yaml` of a `flexkube_pki`, up to 16 MiB, from which the cluster takes its CA and \
             certificates. A new cluster with neither this nor `ca_certificate` creates its own CA."
        ).sensitive(),
        ca_private_key: Value<String> = optional(
            "The private key of `ca_certificate`, in PEM. The provider uses it to issue every certificate that you do \
             not supply."
        ).sensitive(),
        ca_private_key_wo: Value<String> = write_only(
            "The private key of `ca_certificate`, as a write-only argument that is stored in no plan or state and on \
             no host. Other resources and the supervisor then cannot issue certificates. It needs Terraform or \
             OpenTofu 1.11."
        ),
        ca_private_key_wo_version: Value<Number> =
            optional("Change this number to make Terraform plan an update that uses `ca_private_key_wo`."),
        ca_generation: Value<Number> = optional(
            "Change this number to replace the CA that the cluster created for itself, and the members' keys. That \
             takes two rolling restarts. A new cluster is at `0`. If this is not set, the cluster keeps its CA."
        ),
        key_storage: Value<String> = optional(
            "Where the cluster's private keys are stored: `state` for the Terraform state, or `hosts` for the \
             members' hosts only. A change restarts no member. Default `state`."
        ),
        extra_ca_certificates: List<String> =
            optional(
                "Additional CAs for the members to trust, in PEM. List the old CA here to give clients time to move \
                 to a new one."
            ),
        extra_sans: List<String> =
            optional(
                "Additional IP addresses and DNS names for the members' certificates, if the provider issues those."
            ),
        client_cns: List<String> = optional(
            "Common names for which the provider issues client certificates, in the output `client_certificates`. \
             Unlike a `flexkube_etcd_certificate`, these cannot be revoked."
        ),
        validity_duration: Value<String> =
            optional(
                "How long the member and client certificates that the provider issues are valid. Default `365d`."
            ),
        ca_validity_duration: Value<String> = optional(
            "How long the CA that the cluster creates for itself is valid. Default `3650d`."
        ),
        renew_threshold: Value<String> =
            optional(
                "How long before a certificate expires the provider renews it. Default `30d`, or a third of the \
                 validity if that is less."
            ),
    }
}

model! {
    pub struct RegistryAuthBlock {
        address: Value<String> = required("The registry's host name, as it appears in the image's name."),
        username: Value<String> = required("The user name for the registry."),
        password: Value<String> = required("The password or access token for the registry.").sensitive(),
    }
}

model! {
    pub struct RestoreBlock {
        id: Value<String> =
            required(
                "A name of your choice for this restore. The provider restores when the `id` is new or changes, and \
                 only once for each value."
            ),
        from: Value<String> = optional(
            "The snapshot file or the archive directory to restore: a path on the machine that runs Terraform, or \
             `s3://bucket/key`. A snapshot may be compressed with gzip or zip, or encrypted with age, or be a copy of \
             a member's `member/snap/db`."
        ),
        revision: Value<Number> = optional(
            "The revision to which to restore the keys. Default: the latest revision in the backup."
        ),
        time: Value<String> = optional(
            "The time to which to restore the keys, in RFC 3339. `from` must be an archive."
        ),
        identity_file: Value<String> =
            optional(
                "The path of the age identity file with which to decrypt the backup. The state stores only the path."
            ),
        from_member: Value<String> = optional(
            "The name of a surviving member from whose data to rebuild the cluster, after the quorum is lost for \
             good. Use either this or `from`."
        ),
        s3: List<S3Block> = S3Block::schema().at_most_one("Settings for the S3 bucket that `from` names."),
    }
}

model! {
    pub struct TimeoutsBlock {
        create: Value<String> = optional("The time limit for creating the cluster. Default `30m`."),
        update: Value<String> = optional("The time limit for updating the cluster. Default `60m`."),
        delete: Value<String> = optional("The time limit for destroying the cluster. Default `10m`."),
    }
}

model! {
    pub struct ClusterOutputs {
        id: Value<String> = computed("A random ID that the resource gets when it is created. The names of backups contain it. etcd's own ID is `cluster_id`."),
        cluster_id: Value<String> = computed("etcd's ID of the cluster, in hex. A restore changes it."),
        endpoints: List<String> = computed("The client URLs of this resource's members, sorted. With `flexkube_etcd_member` resources, give clients the \
             `endpoints` of `flexkube_etcd_status`, which has them all."),
        metrics_endpoints: List<String> = computed(
            "The `host:port` at which each member serves its metrics, sorted. It is empty without `metrics_port`."
        ),
        members: Map<MemberStatus> = computed(&format!(
            "The members by name, each with its `id`, `host`, `client_url`, `peer_url`, `version`, `status` and \
             `adopted`. `status` is {STATUSES}. `adopted` is true for an imported member until the provider first \
             restarts it."
        )),
        client_credentials: Value<ClientCredentials> = computed(
            "The cluster's `ca_certificate`, and a client `certificate` and `key` for the etcd user `root`. The last \
             two are null if the provider cannot issue them, and with `key_storage = \"hosts\"`."
        ).sensitive(),
        client_certificates: Map<KeyPair> =
            computed("The `certificate` and `key` for each name in `client_cns`.").sensitive(),
        member_keys: Map<String> = computed(
            "The members' private keys, by `<member>/peer` and `<member>/server`. Empty with `key_storage = \"hosts\"`."
        ).sensitive(),
        access: Value<String> = computed(
            "An opaque string to pass as `cluster` to the provider's other resources. With `key_storage = \"state\"` \
             it contains the CA's key and the secrets of the cluster's `ssh` block."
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
