//! The desired cluster: its configuration, with every default and certificate filled in.

mod access;
mod built_in_ca;
mod conflicts;
mod container;
mod credentials;
mod error;
pub mod flags;
pub mod input;
mod key_storage;
mod member_certificates;
pub mod placement;
mod program;
mod resolve;
#[cfg(test)]
mod tests;
pub mod trust;
mod validate_certificates;

use crate::runtime::Limits;
pub use built_in_ca::cross_signed;
pub use container::{Bootstrap, StartOptions, labels};
pub use credentials::{Authority, LOGIN_VALIDITY};
pub use error::ConfigError;
pub use key_storage::{ClusterKeys, FoundCa, KeyStorage};
pub use program::{Binary, official_image};

use crate::pki::{Chain, Identity, PrivateKey};
use crate::runtime::systemd::Archive;
use crate::runtime::{Container, Mount, RegistryAuth};
use crate::runtime::{HostOptions, RuntimeKind};
use crate::ssh::{HostKeys, Route, Ssh};
use crate::support::{Timestamp, authority, json, stamp};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use trust::{PeerCertificate, TrustBundle};

/// Flag names without their dashes. None drops a flag that a member would otherwise get.
pub type Args = BTreeMap<String, Option<String>>;

/// Stored in `access`, so a field may be added, with a default, but never changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    /// A random ID that tells this cluster from earlier ones with the same name and hosts.
    pub incarnation: String,
    pub name: String,
    pub defaults: Defaults,
    pub members: BTreeMap<String, Member>,
    pub authority: Authority,
    pub host_keys: HostKeys,
    pub registry_auth: Vec<RegistryAuth>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_downgrade: bool,
    pub purge_data: bool,
    pub auth_enabled: Option<bool>,
    pub restore_id: Option<String>,
    /// The number in the next generated name.
    pub next_index: u32,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    /// As configured. None leaves it to `pinned`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<RuntimeKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binary: Option<Binary>,
    /// For Docker and Podman.
    pub image: String,
    pub version: Option<String>,
    pub ssh: Option<Ssh>,
    pub args: Args,
    pub mounts: Vec<Mount>,
    pub allowed_cns: Option<BTreeSet<String>>,
    pub client_port: Option<u16>,
    pub peer_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen_address: Option<String>,
    /// Each member has a directory of its own below each of these two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_dir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wal_dir: Option<String>,
    #[serde(skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    #[serde(rename = "heritage")]
    pub pinned: PinnedSettings,
}

/// Fixed when a cluster is created or imported, so that the defaults of a later provider release never change it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PinnedSettings {
    pub flags: BTreeMap<String, String>,
    pub token_key: Option<PrivateKey>,
    /// The Go provider created the cluster. Each member signs auth tokens with its own key until its first restart,
    /// and with `token_key` after that.
    pub from_libflexkube: bool,
    pub plain_peers: bool,
    pub plain_clients: bool,
    pub anonymous_clients: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub peer_auto_tls: bool,
    /// The CAs of the clients, if the cluster was imported with other CAs for clients than for peers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_cas: Option<Chain>,
    /// The runtime of members for which the configuration names none.
    #[serde(skip_serializing_if = "RuntimeKind::is_docker")]
    pub runtime: RuntimeKind,
    /// See `Route::follows_docker_context`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub follows_docker_context: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub name: String,
    pub route: Route,
    pub peer: Endpoint,
    pub server: Endpoint,
    pub listen_address: Option<String>,
    pub data_dir: String,
    /// See `MemberKey::wal_dir`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wal_dir: Option<String>,
    #[serde(skip_serializing_if = "RuntimeKind::is_docker")]
    pub runtime: RuntimeKind,
    /// Under systemd, the path of etcd on the host.
    pub image: String,
    /// Under systemd, where that program comes from. None if it must be on the host already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    pub args: Args,
    pub mounts: Vec<Mount>,
    /// etcd serves `/metrics` and `/health` there, without TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics_port: Option<u16>,
    #[serde(skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// The CAs that the member trusts, for peers and clients alike.
    pub trusted: Option<Chain>,
    pub allowed_cns: Option<BTreeSet<String>>,
    pub initial_cluster: Option<String>,
    /// Set for an imported member.
    #[serde(rename = "takeover")]
    pub as_imported: Option<AsImported>,
    /// The member comes from `size`. The provider chose its ports, and keeps them until the configuration sets others.
    #[serde(rename = "placed", skip_serializing_if = "std::ops::Not::not")]
    pub is_from_size: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    pub address: String,
    pub port: u16,
    /// HTTP without TLS, which only an imported cluster can have.
    pub plain: bool,
    /// etcd makes its own certificate and verifies none. Only the peers of an imported cluster can have that.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto_tls: bool,
    pub identity: Option<Identity>,
}

impl Endpoint {
    pub fn url(&self) -> String {
        self.url_at(&self.address)
    }

    pub fn has_certificate_files(&self) -> bool {
        !self.plain && !self.auto_tls
    }

    /// The same endpoint on a port from 20000 to 29999, which no member is likely to have.
    pub fn on_spare_port(&self) -> Self {
        Self { port: 20_000 + (self.port % 10_000 + 1000) % 10_000, ..self.clone() }
    }

    fn url_at(&self, address: &str) -> String {
        format!("{}://{}", if self.plain { "http" } else { "https" }, authority(address, self.port))
    }
}

/// The settings that an imported member had at its import. It keeps them when its container is recreated.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AsImported {
    /// The imported container has none of the provider's labels. It is recognised by this ID, and `hash` and `trust`
    /// hold what those labels would say.
    pub container_id: String,
    pub hash: String,
    pub trust: TrustBundle,
    /// Without arguments or `ETCD_*` variables: those are in `flags`.
    pub container: Container,
    pub flags: BTreeMap<String, String>,
    /// The addresses for which the URLs among `flags` hold.
    pub addresses: String,
    pub paths: Paths,
    #[serde(skip_serializing_if = "RuntimeKind::is_docker")]
    pub runtime: RuntimeKind,
    /// The etcd version of an imported unit. None for a container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The container's limits, log driver and security options.
    #[serde(skip_serializing_if = "HostOptions::is_empty")]
    pub host_options: HostOptions,
    /// The `ETCD_*` variables that are in `flags` now, or that a configuration file made etcd ignore.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unset_env: BTreeSet<String>,
}

/// The name of a member's container or unit, and the paths of its files on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Paths {
    pub container: String,
    /// By the flag that names the file.
    pub files: BTreeMap<String, String>,
    /// The clients of this imported member have a CA of their own, so the provider reads their files and never writes them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_foreign_client_tls: bool,
    /// The `--wal-dir` of an imported member. It counts for the data that the member was imported with, and for no other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wal_dir: Option<String>,
}

impl Paths {
    /// The path of the file that `flag` names, if the provider may write it.
    pub fn managed_file(&self, flag: &str) -> Option<&String> {
        self.files.get(flag).filter(|_| !self.has_foreign_client_tls || flag.starts_with("peer-"))
    }
}

/// A member's identity. When any part of it changes, the member leaves and joins anew.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberKey {
    pub name: String,
    pub peer_url: String,
    pub data_dir: String,
    /// A second directory with the layout of `data_dir`, which has `member/wal` in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal_dir: Option<String>,
}

impl MemberKey {
    /// The directory with the record, and with the certificates of a member that was not imported.
    pub fn config_dir(&self) -> String {
        format!("{CONFIG_ROOT}/{}", self.name)
    }

    /// `data_dir`, and `wal_dir` if there is one.
    pub fn directories(&self) -> impl Iterator<Item = &String> {
        [&self.data_dir].into_iter().chain(&self.wal_dir)
    }

    /// The name of the directory with the key file. It lies beside `config_dir`, which etcd can read, and no member has such a name.
    pub fn key_dir_name(&self) -> String {
        format!("keys@{}", self.name)
    }

    pub fn key_dir(&self) -> String {
        format!("{CONFIG_ROOT}/{}", self.key_dir_name())
    }

    pub fn token_path(&self) -> String {
        format!("{}/token.key", self.config_dir())
    }

    pub fn revocation_list(&self) -> String {
        format!("{}/revoked.crl", self.config_dir())
    }

    /// While this file is not empty, every plan compares the members' data, however large that is.
    pub fn divergence_note(&self) -> String {
        format!("{}/diverged.txt", self.config_dir())
    }

    pub fn stamp(&self) -> String {
        stamp(json(self))
    }
}

impl fmt::Display for MemberKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub const CONFIG_ROOT: &str = "/etc/flexkube/etcd";

/// Whether a name is valid for a container, a directory and etcd's member lists alike.
pub fn is_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(plain) && name.len() <= 128
}

pub fn default_data_dir(name: &str) -> String {
    directory_below("/var/lib/etcd", name)
}

fn directory_below(parent: &str, member_name: &str) -> String {
    format!("{parent}/{member_name}.etcd")
}

impl Member {
    pub fn key(&self) -> MemberKey {
        MemberKey {
            name: self.name.clone(),
            peer_url: self.peer.url(),
            data_dir: self.data_dir.clone(),
            wal_dir: self.wal_dir.clone(),
        }
    }

    pub fn has_key(&self, key: &MemberKey) -> bool {
        self.name == key.name
            && self.data_dir == key.data_dir
            && self.wal_dir == key.wal_dir
            && self.peer.url() == key.peer_url
    }

    pub fn trust(&self, now: Timestamp) -> TrustBundle {
        TrustBundle::new(self.trusted.iter().flat_map(Chain::iter), self.allowed_cns.clone(), now)
    }

    pub fn peer_certificate(&self, now: Timestamp) -> Option<PeerCertificate> {
        Some(PeerCertificate::new(&self.peer.identity.as_ref()?.chain, self.trusted.iter().flat_map(Chain::iter), now))
    }

    pub fn metrics_endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint {
            address: self.server.address.clone(),
            port: self.metrics_port?,
            plain: true,
            ..Endpoint::default()
        })
    }

    /// Every address and port on which the member listens.
    pub fn endpoints(&self) -> impl Iterator<Item = (&String, u16)> {
        let metrics = self.metrics_port.map(|port| (&self.server.address, port));
        [(&self.peer.address, self.peer.port), (&self.server.address, self.server.port)].into_iter().chain(metrics)
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.server.identity.iter().chain(&self.peer.identity)
    }

    /// A member that holds the data while the cluster's only member is replaced by one with the same ports or paths.
    pub fn temporary_member(&self) -> Self {
        Self {
            name: format!("{}-stand-in", self.name),
            data_dir: format!("{}-stand-in", self.data_dir),
            wal_dir: None,
            peer: self.peer.on_spare_port(),
            server: self.server.on_spare_port(),
            args: self.args.clone().into_iter().filter(|(flag, _)| !flag.contains("listen-")).collect(),
            as_imported: None,
            metrics_port: None,
            ..self.clone()
        }
    }
}

impl Spec {
    pub fn endpoints(&self) -> Vec<String> {
        self.members.values().map(|member| member.server.url()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The CAs that a client must trust.
    pub fn cas_for_clients(&self) -> Option<Chain> {
        let of_members = self.members.values().filter_map(|member| member.trusted.clone());
        let bundles: Vec<_> =
            of_members.chain(self.authority.bundle(None)).chain(self.defaults.pinned.client_cas.clone()).collect();
        Chain::of(bundles.iter().flat_map(Chain::iter).cloned())
    }

    /// Each as `host:port`, sorted.
    pub fn metrics_endpoints(&self) -> BTreeSet<String> {
        let endpoints = self.members.values().filter_map(Member::metrics_endpoint);
        endpoints.map(|endpoint| authority(&endpoint.address, endpoint.port)).collect()
    }

    /// Keeps the keys of the hosts that members are on, and forgets the rest.
    pub fn remember_hosts(&mut self, mut keys: HostKeys) {
        keys.retain(|name, _| self.members.values().any(|member| member.route.may_need_key(name)));
        self.host_keys = keys;
    }
}
