//! The arguments of a member, whether it is a `member` block in a cluster or a `flexkube_etcd_member`.

use super::certainty::HasCertificates;
use super::mount::ExtraMountBlock;
use super::ssh::HostBlock;
use crate::cluster::config::Defaults;
use crate::cluster::config::{Member, Spec, default_data_dir};
use crate::plugin::{List, Map, Number, Value};
use crate::resources::model::{model, optional, optional_computed, required};
use crate::runtime::Limits;

model! {
    pub struct MemberArguments {
        name: Value<String> =
            required(
                "The member's name, made of letters, digits, `_`, `.` and `-`. A change replaces the member."
            ),
        peer_address: Value<String> = optional(
            "The IP address or DNS name at which other members reach this one. A change replaces the member. Default \
             `server_address`."
        ),
        server_address: Value<String> =
            optional(
                "The IP address or DNS name at which clients reach the member. Default `peer_address`."
            ),
        listen_address: Value<String> =
            optional(
                "The IP address on which the member listens. Default: the cluster's `listen_address`."
            ),
        data_dir: Value<String> =
            optional(
                "The directory on the host in which the member stores its data. A change replaces the member. \
                 Default: `<name>.etcd` in the cluster's `data_dir`."
            ),
        wal_dir: Value<String> = optional(
            "The directory on the host in which the member stores its write-ahead log. A change replaces the member. \
             Default: `<name>.etcd` in the cluster's `wal_dir` if it has one, and otherwise the data directory."
        ),
        initial_cluster: Value<String> =
            optional(
                "Overrides etcd's flag `--initial-cluster` when the cluster is first started. This is rarely needed."
            ),
        peer_certificate: Value<String> =
            optional(
                "The member's certificate for connections with other members, in PEM, followed by any intermediates. \
                 By default it comes from `pki_yaml`, or the provider issues it."
            ),
        server_certificate: Value<String> =
            optional(
                "The certificate that the member presents to clients, in PEM, followed by any intermediates. By \
                 default it comes from `pki_yaml`, or the provider issues it."
            ),
        // The Go provider declares both keys as computed too.
        peer_key: Value<String> = optional_computed("The private key of `peer_certificate`, in PEM.").sensitive(),
        server_key: Value<String> = optional_computed("The private key of `server_certificate`, in PEM.").sensitive(),
        host: List<HostBlock> = HostBlock::schema().at_most_one("How the provider reaches the host."),
        shared: SharedArguments = SharedArguments::schema(Level::Member),
    }
}

model! {
    /// What a cluster sets for all of its members, and a member may set for itself.
    pub struct SharedArguments(level: Level) {
        runtime: Value<String> = optional(&format!(
            "What runs {}: `docker`, `podman` or `systemd`. A change is a rolling restart on the same data. Default \
             `docker`, or for an imported member the runtime that it had.",
            level.subject()
        )),
        binary: List<BinaryBlock> = BinaryBlock::schema().at_most_one(
            "Where the etcd program comes from under the runtime `systemd`. By default the provider downloads etcd's \
             release of `version` for the host's architecture, and checks it against the release's `SHA256SUMS`."
        ),
        image: Value<String> = optional(&format!(
            "The container image of {}, under Docker or Podman. Default `gcr.io/etcd-development/etcd`, with the tag \
             of `version`.", level.subject())),
        client_port: Value<Number> = optional(match level {
            Level::Cluster => {
                "The port on which the members serve clients. Default `2379`. A new cluster with `size` and a `name` \
                 takes the first of 2379, 2479, 2579 and so on that is free on its hosts."
            }
            Level::Member => "The port on which the member serves clients. Default `2379`.",
        }),
        peer_port: Value<Number> = optional(match level {
            Level::Cluster => {
                "The port for connections between members. A change replaces the members, one at a time. Default \
                 `2380`. A new cluster with `size` and a `name` takes the first of 2380, 2480, 2580 and so on that is \
                 free on its hosts."
            }
            Level::Member => "The port for connections between members. A change replaces the member. Default `2380`.",
        }),
        metrics_port: Value<Number> = optional(match level {
            Level::Cluster => {
                "A port on which the members serve `/metrics` and `/health`, over plain HTTP and with no \
                 authentication. If several of the `size` members share a host, they take the next free ports."
            }
            Level::Member => "A port on which this member serves `/metrics` and `/health` over plain HTTP.",
        }),
        limits: List<LimitsBlock> = LimitsBlock::schema().at_most_one(match level {
            Level::Cluster => "Resource limits for each member's process. A change is a rolling restart.",
            Level::Member =>
                "Resource limits for this member's process. Each one overrides the cluster's.",
        }),
        extra_args: Map<String> = optional(
            "Additional etcd flags, by their names without the leading dashes. A member's flag overrides the \
             cluster's flag of the same name, and `null` removes a flag. Flags that end in `-bytes` also accept sizes \
             such as `8GiB`, and `auto-compaction-retention` accepts days."
        ),
        peer_cert_allowed_cn: Value<String> =
            optional(
                "The common names that other members' certificates may have, separated by commas. More than one name \
                 needs etcd 3.5.15."
            ),
        ca_certificate: Value<String> = optional(&format!(
            "The CA, or a bundle of CAs, for {} to trust, in PEM. It overrides the CA in `pki_yaml`.",
            level.subject()
        )),
        extra_mount: List<ExtraMountBlock> = ExtraMountBlock::schema().any_number(match level {
            Level::Cluster =>
                "An additional bind mount for the container of every member that has no `extra_mount` of its own.",
            Level::Member =>
                "An additional bind mount for the member's container. If a member has any, it gets none of the \
                 cluster's.",
        }),
    }
}

model! {
    pub struct BinaryBlock {
        archive: Value<String> = optional(
            "A release archive (`.tar.gz`) of up to 512 MiB: a URL, or a path on the machine that Terraform runs on. The \
             hosts need no access to it."
        ),
        sha256: Value<String> = optional(
            "The archive's SHA-256, in hex. Without it, a URL is checked against the `SHA256SUMS` beside it, and a file \
             that changes under the same path is not noticed."
        ),
        path: Value<String> = optional(
            "The path of an etcd program that is already on the host. Use either this or `archive`. A restore needs \
             `etcdutl` in the same directory."
        ),
    }
}

model! {
    pub struct LimitsBlock {
        memory: Value<String> = optional(
            "The most memory that the member may use, such as `2GiB` or `512 MB`, and at least 64 MiB. `2G` means 2 \
             GiB. The kernel kills a member that needs more."
        ),
        cpus: Value<Number> = optional("How many CPUs the member may keep busy, such as `2` or `0.5`."),
        open_files: Value<Number> = optional("How many files and connections the member may have open. At least 256."),
    }
}

/// Where the shared arguments stand. Only their descriptions depend on it.
#[derive(Clone, Copy)]
pub enum Level {
    Cluster,
    Member,
}

impl Level {
    fn subject(self) -> &'static str {
        match self {
            Self::Cluster => "members",
            Self::Member => "this member",
        }
    }
}

impl LimitsBlock {
    fn imported(limits: Limits) -> Self {
        Self {
            memory: limits.memory_bytes.map(|bytes| bytes.to_string()).into(),
            cpus: limits.cpu_percent.map(|percent| Number::Other((percent as f64 / 100.0).to_string())).into(),
            open_files: limits.open_files.map(Number::Integer).into(),
        }
    }
}

impl MemberArguments {
    /// The arguments of an imported member. Those that equal their defaults are null.
    pub fn imported(member: &Member, cluster: &Defaults) -> Self {
        Self {
            name: member.name.clone().into(),
            peer_address: member.peer.address.clone().into(),
            server_address: member.server.address.clone().into(),
            data_dir: Some(member.data_dir.clone()).filter(|path| *path != default_data_dir(&member.name)).into(),
            wal_dir: member.wal_dir.clone().into(),
            host: HostBlock::imported(&member.route),
            shared: SharedArguments {
                client_port: Some(member.server.port).filter(|port| *port != Spec::CLIENT_PORT).into(),
                peer_port: Some(member.peer.port).filter(|port| *port != Spec::PEER_PORT).into(),
                image: Some(member.image.clone())
                    .filter(|image| *image != cluster.image && !member.runtime.is_systemd())
                    .into(),
                runtime: (member.runtime != cluster.pinned.runtime).then(|| member.runtime.name().to_owned()).into(),
                limits: (!member.limits.is_empty()).then(|| LimitsBlock::imported(member.limits)).into_iter().collect(),
                ..SharedArguments::default()
            },
            ..Self::default()
        }
    }
}

impl HasCertificates for MemberArguments {
    fn clear_certificates(&mut self) {
        self.shared.ca_certificate = Value::Null;
        (self.peer_certificate, self.peer_key) = (Value::Null, Value::Null);
        (self.server_certificate, self.server_key) = (Value::Null, Value::Null);
    }
}
