//! A Terraform configuration, reduced to what the simulation varies.

use super::checker::Restore;
use super::fakes::FakeEnv;
use super::world::disk::WAL_MOUNT;
use super::world::{CRASHING_FLAG, EPOCH, HOSTS, HostNumber, UNKNOWN_FLAG, address, nat_address};
use crate::cluster::config::input::{self, ClusterConfig, MemberConfig, Source};
use crate::cluster::config::{KeyStorage, default_data_dir};
use crate::pki::{Algorithm, Identity, Lifetime, PrivateKey, Profile, Usage, issue};
use crate::runtime::RuntimeKind;
use crate::ssh::Ssh;
use crate::support::join;
use std::fmt;
use std::sync::LazyLock;

/// From 3.5.30 on, etcd adds a member while another is down. Only written stories use the last two.
pub const VERSIONS: [&str; 5] = ["3.4.23", "3.5.16", "3.5.30", "3.5.32", "3.6.13"];

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub members: Vec<Placement>,
    /// The `flexkube_etcd_member` resources. Each has its name as its address.
    pub member_resources: Vec<Placement>,
    pub runtime: RuntimeKind,
    /// A host whose member has this runtime instead.
    pub exception: Option<(HostNumber, RuntimeKind)>,
    pub flags: Flags,
    /// An index into `VERSIONS`.
    pub version: usize,
    /// An index into `SUPPLIED_CAS`. None is the built-in CA, or the last that was supplied.
    pub ca: Option<usize>,
    /// It counts only without `ca`.
    pub ca_generation: u32,
    /// The key of `ca` is write-only then.
    pub has_keys_on_hosts: bool,
    /// Whether `extra_sans` has the addresses that peers see of hosts behind NAT.
    pub names_nat_addresses: bool,
    pub has_wal_dir: bool,
    pub allow_downgrade: bool,
    pub purge_data: bool,
    pub auth_enabled: Option<bool>,
    pub restore: Option<Restore>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placement {
    pub name: u8,
    pub host: HostNumber,
    pub has_other_data_dir: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flags {
    Working(u8),
    /// etcd accepts them with `--version`, and exits when it is to serve.
    Crashing,
    Unknown,
}

static SUPPLIED_CAS: LazyLock<[Identity; 2]> = LazyLock::new(|| {
    ["first", "second"].map(|name| {
        let key = PrivateKey::generate(Algorithm::EcdsaP256).unwrap();
        let certificate = issue(
            &Profile::new(name, &[Usage::CERT_SIGNING]),
            &key,
            None,
            None,
            (EPOCH - 86_400, 100 * Lifetime::YEAR),
        );
        Identity { chain: certificate.unwrap().into(), key }
    })
});

impl Placement {
    /// The member has its host's number as its name.
    pub fn on(host: HostNumber) -> Self {
        Self { name: host, host, has_other_data_dir: false }
    }

    /// `prefix` is `m` for the cluster's own members, and `r` for those of member resources.
    pub fn member_config(self, prefix: char) -> MemberConfig {
        let name = format!("{prefix}{}", self.name);
        MemberConfig {
            data_dir: self.has_other_data_dir.then(|| default_data_dir(&name) + "-other"),
            name,
            peer_address: address(self.host),
            server_address: address(self.host),
            ..MemberConfig::default()
        }
    }
}

impl Config {
    pub fn on(hosts: &[HostNumber]) -> Self {
        Self {
            members: hosts.iter().copied().map(Placement::on).collect(),
            member_resources: vec![],
            runtime: RuntimeKind::Docker,
            exception: None,
            flags: Flags::Working(0),
            version: 1,
            ca: None,
            ca_generation: 0,
            has_keys_on_hosts: false,
            names_nat_addresses: true,
            has_wal_dir: false,
            allow_downgrade: false,
            purge_data: false,
            auth_enabled: None,
            restore: None,
        }
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.members.iter().chain(&self.member_resources)
    }

    pub fn cluster_config(&self) -> ClusterConfig {
        let mut config = ClusterConfig {
            ssh: Some(Ssh::default()),
            version: Some(VERSIONS[self.version].into()),
            members: self.members.iter().map(|member| self.member_config(*member, 'm')).collect(),
            wal_dir: self.has_wal_dir.then(|| WAL_MOUNT.into()),
            allow_downgrade: self.allow_downgrade,
            purge_data: self.purge_data,
            auth_enabled: self.auth_enabled,
            restore: self.restore.map(|restore| input::Restore {
                id: restore.id().to_string(),
                source: match restore {
                    Restore::Snapshot { snapshot, .. } => Source::Backup(FakeEnv::backup(snapshot)),
                    Restore::FromMember { name, .. } => Source::Member(format!("m{name}")),
                },
            }),
            ..ClusterConfig::default()
        };
        let (flag, value) = self.flags.as_flag();
        config.shared.args.insert(flag.into(), Some(value));
        (config.shared.runtime, config.shared.image) = (Some(self.runtime), Some("etcd".into()));
        config.shared.ca = self.ca.map(|ca| SUPPLIED_CAS[ca].chain.clone());
        config.certificates.ca_key = self.ca.map(|ca| SUPPLIED_CAS[ca].key.clone());
        config.certificates.is_ca_key_write_only = self.ca.is_some() && self.has_keys_on_hosts;
        config.certificates.ca_generation = self.ca.is_none().then_some(self.ca_generation);
        config.certificates.key_storage = if self.has_keys_on_hosts { KeyStorage::Hosts } else { KeyStorage::State };
        config.certificates.extra_sans = (1..=HOSTS).filter(|_| self.names_nat_addresses).map(nat_address).collect();
        config
    }

    pub fn member_config(&self, placement: Placement, prefix: char) -> MemberConfig {
        let mut config = placement.member_config(prefix);
        config.shared.runtime = Some(self.runtime_on(placement.host)).filter(|own| *own != self.runtime);
        config
    }

    pub fn runtime_on(&self, host: HostNumber) -> RuntimeKind {
        self.exception.filter(|(other, _)| *other == host).map_or(self.runtime, |(_, runtime)| runtime)
    }
}

impl Flags {
    pub fn as_flag(self) -> (&'static str, String) {
        match self {
            Self::Working(number) => ("snapshot-count", format!("{number}000")),
            Self::Crashing => (CRASHING_FLAG, "in-use".into()),
            Self::Unknown => (UNKNOWN_FLAG, "true".into()),
        }
    }
}

/// Only what differs from `Config::on`.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |prefix: char, member: &Placement| {
            let host = if member.host == member.name { String::new() } else { format!(" on host {}", member.host) };
            format!(
                "{prefix}{}{host}{}",
                member.name,
                if member.has_other_data_dir { " in another data_dir" } else { "" }
            )
        };
        let own = self.members.iter().map(|member| describe('m', member));
        let members = join(own.chain(self.member_resources.iter().map(|member| describe('r', member))), ", ");
        let settings = [
            (!self.runtime.is_docker()).then(|| self.runtime.name().to_owned()),
            self.exception.map(|(host, runtime)| format!("{} on host {host}", runtime.name())),
            (self.flags != Flags::Working(0)).then(|| format!("flags {:?}", self.flags)),
            (self.version != 1).then(|| VERSIONS[self.version].to_owned()),
            self.ca.map(|ca| format!("CA {ca}")),
            (self.ca_generation > 0).then(|| format!("ca_generation {}", self.ca_generation)),
            self.has_keys_on_hosts.then(|| "keys on hosts".into()),
            (!self.names_nat_addresses).then(|| "no extra_sans".into()),
            self.has_wal_dir.then(|| "wal_dir".into()),
            self.allow_downgrade.then(|| "allow_downgrade".into()),
            self.purge_data.then(|| "purge_data".into()),
            self.auth_enabled.map(|on| format!("auth_enabled {on}")),
            self.restore.map(|restore| format!("restore {restore:?}")),
        ];
        f.write_str(&join([members].into_iter().chain(settings.into_iter().flatten()), "; "))
    }
}
