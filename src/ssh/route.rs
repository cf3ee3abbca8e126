//! How a host is reached.

use super::HostKeys;
use crate::support::{Secret, authority, split_authority};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostKeyCheck {
    AcceptNew,
    Strict,
    Off,
}

/// An `ssh` block. Unset fields are inherited from the enclosing blocks, and then get defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ssh {
    pub address: Option<String>,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub private_key: Option<Secret>,
    pub private_key_passphrase: Option<Secret>,
    pub certificate: Option<String>,
    pub host_key: Option<String>,
    pub known_hosts_file: Option<String>,
    pub host_key_check: Option<HostKeyCheck>,
    pub connection_timeout: Option<String>,
    pub retry_timeout: Option<String>,
    pub retry_interval: Option<String>,
    pub bastion: Option<Box<Ssh>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo: Option<bool>,
    /// The path of an OpenSSH client configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_file: Option<String>,
    /// Its `HostName` for `address`. This and the next are read from the file in each run, and never stored.
    #[serde(skip)]
    pub host_name: Option<String>,
    /// The keys in its `IdentityFile`s.
    #[serde(skip)]
    pub identity_files: Vec<Secret>,
}

impl Ssh {
    /// Field by field, this block wins over `weaker`.
    pub fn or(self, weaker: &Self) -> Self {
        let weaker = weaker.clone();
        Self {
            address: self.address.or(weaker.address),
            port: self.port.or(weaker.port),
            user: self.user.or(weaker.user),
            password: self.password.or(weaker.password),
            private_key: self.private_key.or(weaker.private_key),
            private_key_passphrase: self.private_key_passphrase.or(weaker.private_key_passphrase),
            certificate: self.certificate.or(weaker.certificate),
            host_key: self.host_key.or(weaker.host_key),
            known_hosts_file: self.known_hosts_file.or(weaker.known_hosts_file),
            host_key_check: self.host_key_check.or(weaker.host_key_check),
            connection_timeout: self.connection_timeout.or(weaker.connection_timeout),
            retry_timeout: self.retry_timeout.or(weaker.retry_timeout),
            retry_interval: self.retry_interval.or(weaker.retry_interval),
            sudo: self.sudo.or(weaker.sudo),
            config_file: self.config_file.or(weaker.config_file),
            host_name: self.host_name.or(weaker.host_name),
            identity_files: [self.identity_files, weaker.identity_files].concat(),
            bastion: match (self.bastion, weaker.bastion) {
                (Some(own), Some(weaker)) => Some(Box::new(own.or(&weaker))),
                (own, weaker) => own.or(weaker),
            },
        }
    }

    pub fn with_defaults(self) -> Self {
        self.or(&Self {
            port: Some(22),
            user: Some("root".into()),
            connection_timeout: Some("30s".into()),
            retry_timeout: Some("60s".into()),
            retry_interval: Some("1s".into()),
            ..Self::default()
        })
    }

    pub fn without_secrets(&self) -> Self {
        let bastion = self.bastion.as_ref().map(|bastion| Box::new(bastion.without_secrets()));
        Self {
            password: None,
            private_key: None,
            private_key_passphrase: None,
            certificate: None,
            identity_files: vec![],
            bastion,
            ..self.clone()
        }
    }

    /// The settings for the bastion. It inherits the host's, including the credentials unless it has its own.
    pub(super) fn jump(&self) -> Option<Self> {
        let own = self.bastion.as_deref()?.clone();
        let inherited = Self {
            address: None,
            host_name: None,
            port: None,
            host_key: None,
            bastion: None,
            sudo: None,
            ..self.clone()
        };
        Some(match own.password.is_some() || own.private_key.is_some() {
            true => own.or(&inherited.without_secrets()),
            false => own.or(&inherited),
        })
    }

    /// Reads `[user@]host[:port]`.
    pub fn parse_target(target: &str) -> Option<Self> {
        let (user, address) = target.rsplit_once('@').map_or((None, target), |(user, rest)| (Some(user.into()), rest));
        let (host, port) = split_authority(address)?;
        Some(Self { address: Some(host.into()), user, port, ..Self::default() })
    }

    pub(super) fn host(&self) -> &str {
        self.address.as_deref().unwrap_or_default()
    }

    /// The name to connect to, and to look up in `known_hosts`.
    pub(super) fn host_name(&self) -> &str {
        self.host_name.as_deref().unwrap_or(self.host())
    }

    pub(super) fn login_name(&self) -> &str {
        self.user.as_deref().unwrap_or("root")
    }

    pub(super) fn endpoint(&self) -> String {
        authority(self.host(), self.port.unwrap_or(22))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    /// None if the host is the machine that the provider runs on.
    pub ssh: Option<Ssh>,
    /// Where Docker listens, as the host sees it.
    pub docker: Option<String>,
    /// Whether a local Docker is the one of the Docker CLI's current context. Clusters from release 1.0.0 ignore it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub follows_docker_context: bool,
    /// None where a configuration names this host. Otherwise the route was only read from the cluster's record, and
    /// these keys count as first seen where the resource knows none. Such a route sends no password to a host or
    /// bastion whose key cannot be checked, and adds nothing to the keys that the resource knows.
    #[serde(skip)]
    pub recorded_keys: Option<HostKeys>,
}

impl Route {
    pub fn over(ssh: Ssh) -> Self {
        Self { ssh: Some(ssh), ..Self::default() }
    }

    pub fn address(&self) -> &str {
        self.ssh.as_ref().map_or("localhost", Ssh::host)
    }

    /// Equal for two routes to one host, whoever logs in.
    pub fn host_id(&self) -> String {
        self.ssh.as_ref().map_or("local".into(), Ssh::endpoint)
    }

    /// Equal for two routes to one Docker.
    pub fn engine_id(&self) -> (String, Option<&str>) {
        (self.host_id(), self.docker.as_deref())
    }

    /// Whether it may need the host key of this name. The provider's own block may add a port or a bastion to it.
    pub fn may_need_key(&self, name: &str) -> bool {
        let its_own = |ssh: &Ssh| split_authority(name).is_some_and(|(host, _)| host == ssh.host());
        self.ssh.as_ref().is_some_and(|ssh| name.starts_with(super::BASTION) || its_own(ssh))
    }

    pub fn without_secrets(&self) -> Self {
        Self { ssh: self.ssh.as_ref().map(Ssh::without_secrets), ..self.clone() }
    }

    /// Fills what this route lacks, unless it is local.
    pub fn inheriting(&self, weaker: Option<&Ssh>) -> Self {
        let ssh = self.ssh.clone().map(|own| own.or(weaker.unwrap_or(&Ssh::default())));
        Self { ssh, ..self.clone() }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.address())
    }
}
