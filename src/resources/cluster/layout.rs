//! The schema of `flexkube_etcd_cluster`, and the part that `flexkube_etcd_member` shares.

use crate::resources::schema::{
    Attributes, FLAG, NUMBER, TEXT, any_number, at_most_one, block, computed, list_of, map_of, object_of, optional,
    required, secret,
};
use crate::resources::{container_state, snapshot, ssh};
use std::sync::LazyLock;
use tf_provider::schema::{Attribute, AttributeConstraint, AttributeType, Block, NestedBlock};

pub static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let registry_auth = [
        ("address", required(TEXT, "The registry's host, as in the image's name.")),
        ("username", required(TEXT, "The user.")),
        ("password", secret(required(TEXT, "The password or token."))),
    ];
    let restore = [
        (
            "id",
            required(TEXT, "Any text. The restore runs when this appears or changes, and never twice for one value."),
        ),
        ("from", optional(TEXT, "A snapshot: a path on this machine, or `s3://bucket/key`.")),
        ("from_member", optional(TEXT, "The survivor to rebuild from, after the quorum is lost for good.")),
    ];
    let limit = |name, default| (name, optional(TEXT, &format!("Default `{default}`.")));
    let timeouts = [limit("create", "30m"), limit("update", "60m"), limit("delete", "10m")];
    let (member_attributes, member_blocks) = member();
    let blocks = [
        (
            "member",
            any_number(block(
                "One member. Use these or `size`. Order does not matter.",
                member_attributes,
                member_blocks,
            )),
        ),
        ("ssh", ssh::block("Defaults for members, which it makes remote unless they have `host { direct {} }`.")),
        extra_mount("A mount for members that have none of their own."),
        ("registry_auth", any_number(block("A login for pulling images.", registry_auth, []))),
        (
            "restore",
            at_most_one(block(
                "Replaces the cluster's data. At creation it runs only on hosts that hold no data for these members. Removing the block does nothing.",
                restore,
                [("s3", snapshot::s3_block("How to reach the bucket that `from` names."))],
            )),
        ),
        ("timeouts", at_most_one(block("Limits for whole operations.", timeouts, []))),
    ];
    let description = "An etcd cluster in Docker. No edit replaces it: members join, leave and restart one at a time.";
    block(
        description,
        [placement(), shared("members"), certificates(), safety(), outputs(), container_state::attributes()].concat(),
        blocks,
    )
});

fn placement() -> Attributes {
    vec![
        (
            "name",
            optional(
                TEXT,
                "Labels the containers, and starts generated member names. Default `etcd`. Clusters that share hosts need different names.",
            ),
        ),
        (
            "size",
            optional(NUMBER, "Instead of `member` blocks: so many members, up to 31, named `<name>-0000` and so on."),
        ),
        (
            "hosts",
            optional(
                list_of(TEXT),
                "The addresses to place `size` members on. `127.0.0.1` and `localhost` mean the local Docker; others are reached over SSH.",
            ),
        ),
        ("zones", optional(map_of(TEXT), "The zone of each address in `hosts`. Members are spread evenly over zones.")),
        (
            "anti_affinity",
            optional(FLAG, "`false` lets members share a host, each on ports 2 above the last. Default `true`."),
        ),
        (
            "version",
            optional(
                TEXT,
                "Adds the tag `v<version>` to an image that has none. Default `3.5.33`, at creation only: a new provider release never moves a cluster.",
            ),
        ),
    ]
}

fn shared(whom: &str) -> Attributes {
    let ports = if whom == "members" {
        " A cluster by `size` with a `name` of its own takes the first free pair of 2379, 2479, 2579… at creation."
    } else {
        ""
    };
    vec![
        ("image", optional(TEXT, &format!("The image of {whom}. Default: etcd's official image."))),
        ("client_port", optional(NUMBER, &format!("Default `2379`.{ports}"))),
        ("peer_port", optional(NUMBER, "Default `2380`. A member whose peer port changes leaves and joins anew.")),
        (
            "extra_args",
            optional(
                map_of(TEXT),
                "Further etcd flags, without dashes. A member's merge with the cluster's by key, and `null` drops a flag.",
            ),
        ),
        (
            "peer_cert_allowed_cn",
            optional(TEXT, "The common names that peers may have, separated by commas. Several need etcd 3.5.15."),
        ),
        (
            "ca_certificate",
            optional(
                TEXT,
                &format!(
                    "The CA, or a bundle of CAs, for {whom} to trust, in PEM. It wins over the one in `pki_yaml`."
                ),
            ),
        ),
    ]
}

fn certificates() -> Attributes {
    vec![
        (
            "pki_yaml",
            secret(optional(
                TEXT,
                "The `state_yaml` of a `flexkube_pki`, up to 16 MiB. With no CA from here or `ca_certificate`, a new cluster makes its own.",
            )),
        ),
        (
            "ca_private_key",
            secret(optional(
                TEXT,
                "The key of `ca_certificate`, with which the cluster issues the certificates that members lack.",
            )),
        ),
        (
            "extra_ca_certificates",
            optional(list_of(TEXT), "Further CAs to trust, so that clients can move to a new CA in their own time."),
        ),
        (
            "extra_sans",
            optional(list_of(TEXT), "Further addresses and names for the certificates that the cluster issues."),
        ),
        ("client_cns", optional(list_of(TEXT), "Clients to issue certificates for, in `client_certificates`.")),
        (
            "validity_duration",
            optional(TEXT, "How long the certificates that the cluster issues last. Default `8760h`."),
        ),
        ("ca_validity_duration", optional(TEXT, "How long the cluster's own CA lasts. Default `87600h`.")),
        (
            "renew_threshold",
            optional(
                TEXT,
                "How long before their end those are renewed. Default `720h`, or a third of a shorter validity.",
            ),
        ),
    ]
}

fn safety() -> Attributes {
    vec![
        ("auth_enabled", optional(FLAG, "Turns etcd's own users and roles on or off. Left out, they are left alone.")),
        (
            "purge_data",
            optional(FLAG, "Deletes a member's data when it leaves, or the cluster is destroyed. Default `false`."),
        ),
        (
            "deletion_protection",
            optional(
                FLAG,
                "Refuses to destroy, replace or empty the cluster, or to restore over its data. Default `false`.",
            ),
        ),
    ]
}

pub fn members_type() -> AttributeType {
    let texts = ["id", "host", "client_url", "peer_url", "version", "status"].map(|name| (name, TEXT));
    map_of(object_of(texts.into_iter().chain([("adopted", FLAG)])))
}

pub const STATUSES: &str =
    "`healthy`, `unhealthy`, `learner`, `stopped`, `crashing`, `missing`, `no-data`, `removed` or `unreachable`";

fn outputs() -> Attributes {
    let pair = || [("certificate", TEXT), ("key", TEXT)];
    let members = format!(
        "By name: `id`, `host`, `client_url`, `peer_url`, `version`, `status` and `adopted`. `status` is {STATUSES}. `adopted` \
         is true while a member that was taken over still runs in its old container, without our labels and guards."
    );
    vec![
        ("id", computed(TEXT, "Random, and made at creation.")),
        ("cluster_id", computed(TEXT, "etcd's ID of the cluster, in hex. A restore changes it.")),
        ("endpoints", computed(list_of(TEXT), "The members' client URLs, sorted.")),
        ("members", computed(members_type(), &members)),
        (
            "client_credentials",
            secret(computed(
                object_of(pair().into_iter().chain([("ca_certificate", TEXT)])),
                "`ca_certificate`, and the `certificate` and `key` of the user `root`, which are null where none can be issued.",
            )),
        ),
        (
            "client_certificates",
            secret(computed(map_of(object_of(pair())), "The `certificate` and `key` of each of `client_cns`.")),
        ),
        (
            "access",
            secret(computed(
                TEXT,
                "What the other resources need to reach the cluster. Opaque, and as secret as the state.",
            )),
        ),
    ]
}

fn extra_mount(description: &str) -> (&'static str, NestedBlock) {
    let attributes = [
        ("source", required(TEXT, "A path on the host. With a final slash, the directory is made if it is missing.")),
        ("target", required(TEXT, "The path in the container.")),
        ("propagation", optional(TEXT, "Docker's bind propagation, such as `rshared`.")),
        ("read_only", optional(FLAG, "Default `false`.")),
    ];
    ("extra_mount", any_number(block(description, attributes, [])))
}

pub fn member() -> (Attributes, [(&'static str, NestedBlock); 2]) {
    // The Go provider declares its keys as computed too.
    let key = |description| Attribute {
        constraint: AttributeConstraint::OptionalComputed,
        ..secret(optional(TEXT, description))
    };
    let own = vec![
        (
            "name",
            required(TEXT, "Letters, digits, `_`, `.` and `-`. A member whose name changes leaves and joins anew."),
        ),
        (
            "peer_address",
            optional(
                TEXT,
                "The IP address or name at which peers reach it. Default `server_address`. A member whose peer address changes leaves and joins anew.",
            ),
        ),
        ("server_address", optional(TEXT, "The IP address or name at which clients reach it. Default `peer_address`.")),
        (
            "listen_address",
            optional(
                TEXT,
                "The IP address to listen on. Default: its addresses, or all interfaces where those are names.",
            ),
        ),
        (
            "data_dir",
            optional(
                TEXT,
                "Default `/var/lib/etcd/<name>.etcd`. A member whose directory changes leaves and joins anew.",
            ),
        ),
        (
            "initial_cluster",
            optional(TEXT, "Overrides `--initial-cluster` when the cluster is founded. Rarely needed."),
        ),
        (
            "peer_certificate",
            optional(TEXT, "In PEM, with any intermediates. Default: from `pki_yaml`, or issued by the CA."),
        ),
        ("peer_key", key("The key of `peer_certificate`.")),
        (
            "server_certificate",
            optional(TEXT, "In PEM, with any intermediates. Default: from `pki_yaml`, or issued by the CA."),
        ),
        ("server_key", key("The key of `server_certificate`.")),
    ];
    (
        [own, shared("this member")].concat(),
        [ssh::host_block(), extra_mount("A further mount. A member's own mounts replace the cluster's.")],
    )
}
