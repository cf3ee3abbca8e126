//! A configuration as it was written: checked, but with no defaults and nothing generated.

use super::{Args, Binary, KeyStorage};
use crate::backup::Backup;
use crate::pki::tree::Tree;
use crate::pki::{Chain, Identity, PrivateKey};
use crate::runtime::Limits;
use crate::runtime::RuntimeKind;
use crate::runtime::{Mount, RegistryAuth};
use crate::ssh::Ssh;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default)]
pub struct ClusterConfig {
    pub name: Option<String>,
    pub version: Option<String>,
    pub ssh: Option<Ssh>,
    pub shared: Shared,
    /// Each member has a directory of its own below each of these two.
    pub data_dir: Option<String>,
    pub wal_dir: Option<String>,
    pub listen_address: Option<String>,
    pub members: Vec<MemberConfig>,
    pub sizing: Option<Sizing>,
    pub certificates: Certificates,
    pub registry_auth: Vec<RegistryAuth>,
    pub allow_downgrade: bool,
    pub purge_data: bool,
    pub auth_enabled: Option<bool>,
    pub restore: Option<Restore>,
}

/// What the cluster and a member can both set.
#[derive(Clone, Default)]
pub struct Shared {
    pub runtime: Option<RuntimeKind>,
    pub binary: Option<Binary>,
    pub image: Option<String>,
    pub args: Args,
    pub mounts: Vec<Mount>,
    pub allowed_cns: Option<BTreeSet<String>>,
    pub ca: Option<Chain>,
    pub client_port: Option<u16>,
    pub peer_port: Option<u16>,
    pub metrics_port: Option<u16>,
    pub limits: Limits,
}

#[derive(Clone, Default)]
pub struct Certificates {
    pub tree: Option<Tree>,
    pub ca_key: Option<PrivateKey>,
    /// `ca_key` comes from `ca_private_key_wo`.
    pub is_ca_key_write_only: bool,
    pub ca_generation: Option<u32>,
    pub key_storage: KeyStorage,
    pub extra_cas: Vec<Chain>,
    pub extra_sans: BTreeSet<String>,
    pub client_cns: BTreeSet<String>,
    pub validity: Option<i64>,
    pub ca_validity: Option<i64>,
    pub renew_threshold: Option<i64>,
    /// Some certificates are unknown until the apply, so the resolved cluster is only good for showing a plan.
    pub pending: bool,
}

#[derive(Clone, Default)]
pub struct MemberConfig {
    pub name: String,
    pub peer_address: String,
    pub server_address: String,
    pub listen_address: Option<String>,
    pub data_dir: Option<String>,
    pub wal_dir: Option<String>,
    pub host: HostConfig,
    pub shared: Shared,
    pub peer: Option<Identity>,
    pub server: Option<Identity>,
    pub initial_cluster: Option<String>,
    /// The member comes from `size`, and not from a `member` block.
    pub is_from_size: bool,
}

#[derive(Clone, Default)]
pub enum HostConfig {
    /// Over SSH if the cluster has an `ssh` block.
    #[default]
    Inherited,
    Local,
    Ssh(Box<Ssh>),
}

#[derive(Clone, Default)]
pub struct Sizing {
    pub size: usize,
    pub hosts: BTreeSet<String>,
    pub zones: BTreeMap<String, String>,
    pub anti_affinity: bool,
    /// The address, and perhaps the port, at which SSH reaches a host.
    pub ssh_addresses: BTreeMap<String, (String, Option<u16>)>,
}

#[derive(Clone)]
pub struct Restore {
    pub id: String,
    pub source: Source,
}

#[derive(Clone)]
pub enum Source {
    Backup(Backup),
    /// The name of the member whose data the cluster is rebuilt from, with `--force-new-cluster`.
    Member(String),
}
