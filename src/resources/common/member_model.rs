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
            required("Letters, digits, `_`, `.` and `-`. A member whose name changes leaves and joins anew."),
        peer_address: Value<String> = optional(
            "The IP address or name at which peers reach it. Default `server_address`. A member whose peer address \
             changes leaves and joins anew."
        ),
        server_address: Value<String> =
            optional("The IP address or name at which clients reach it. Default `peer_address`."),
        listen_address: Value<String> =
            optional("The IP address to listen on. Default: the cluster's `listen_address`."),
        data_dir: Value<String> =
            optional("Default: `<name>.etcd` in the cluster's `data_dir`. A member whose directory changes leaves and joins anew."),
        wal_dir: Value<String> = optional(
            "A directory for the member's write-ahead log. Default: `<name>.etcd` in the cluster's `wal_dir`, or else \
             with its data. A member whose directory changes leaves and joins anew."
        ),
        initial_cluster: Value<String> =
            optional("Overrides `--initial-cluster` when the cluster is founded. Rarely needed."),
        peer_certificate: Value<String> =
            optional("In PEM, with any intermediates. Default: from `pki_yaml`, or issued by the CA."),
        server_certificate: Value<String> =
            optional("In PEM, with any intermediates. Default: from `pki_yaml`, or issued by the CA."),
        // The Go provider declares both keys as computed too.
        peer_key: Value<String> = optional_computed("The key of `peer_certificate`.").sensitive(),
        server_key: Value<String> = optional_computed("The key of `server_certificate`.").sensitive(),
        host: List<HostBlock> = HostBlock::schema().at_most_one("Where it runs."),
        shared: SharedArguments = SharedArguments::schema(Level::Member),
    }
}

model! {
    /// What a cluster sets for all of its members, and a member may set for itself.
    pub struct SharedArguments(level: Level) {
        runtime: Value<String> = optional(&format!(
            "What runs {}: `docker`, `podman` or `systemd`. Default `docker`, or whatever an imported member ran under. A \
             change is a rolling restart on the same data.",
            level.subject()
        )),
        binary: List<BinaryBlock> = BinaryBlock::schema().at_most_one(
            "Where systemd's etcd comes from. Default: etcd's own release of `version` for the host's architecture, \
             checked against its `SHA256SUMS`."
        ),
        image: Value<String> = optional(&format!("The image of {}. Not for systemd. Default: etcd's official image.", level.subject())),
        client_port: Value<Number> = optional(match level {
            Level::Cluster => {
                "Default `2379`. A cluster by `size` with a `name` of its own takes the first free pair of 2379, 2479, \
                 2579… at creation."
            }
            Level::Member => "Default `2379`.",
        }),
        peer_port: Value<Number> = optional("Default `2380`. A member whose peer port changes leaves and joins anew."),
        metrics_port: Value<Number> = optional(match level {
            Level::Cluster => {
                "A port on which members serve `/metrics` and `/health` over plain HTTP, to anybody who reaches it. \
                 Members by `size` that share a host take the next free ports."
            }
            Level::Member => "A port on which this member serves `/metrics` and `/health` over plain HTTP.",
        }),
        limits: List<LimitsBlock> = LimitsBlock::schema().at_most_one(match level {
            Level::Cluster => "Limits for each member's process. A change is a rolling restart.",
            Level::Member => "Limits for this member's process. Each wins over the cluster's.",
        }),
        extra_args: Map<String> = optional(
            "Further etcd flags, without dashes. A member's merge with the cluster's by key, and `null` drops a flag. \
             Flags that end in `-bytes` also take sizes such as `8GiB`, and `auto-compaction-retention` takes days."
        ),
        peer_cert_allowed_cn: Value<String> =
            optional("The common names that peers may have, separated by commas. Several need etcd 3.5.15."),
        ca_certificate: Value<String> = optional(&format!(
            "The CA, or a bundle of CAs, for {} to trust, in PEM. It wins over the one in `pki_yaml`.",
            level.subject()
        )),
        extra_mount: List<ExtraMountBlock> = ExtraMountBlock::schema().any_number(match level {
            Level::Cluster => "A mount for members that have none of their own.",
            Level::Member => "A further mount. A member's own mounts replace the cluster's.",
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
            "Instead of `archive`: the path of an etcd that is already on the host. A restore needs `etcdutl` beside it."
        ),
    }
}

model! {
    pub struct LimitsBlock {
        memory: Value<String> = optional(
            "A size of at least 64 MiB, such as `2GiB` or `512 MB`. `2G` is 2 GiB. The kernel kills a member that needs more."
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
