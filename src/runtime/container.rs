//! A container's configuration, in the Go provider's YAML shape, and its conversion to and from Docker's API.

use super::Limits;
use super::path::{trim_slashes, within};
use super::{FileOwner, RuntimeKind};
use bollard::models as api;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub entrypoint: Vec<String>,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub mounts: Vec<Mount>,
    pub ports: Vec<Port>,
    pub network_mode: Option<String>,
    pub pid_mode: Option<String>,
    pub ipc_mode: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub privileged: bool,
    #[serde(skip)]
    pub labels: BTreeMap<String, String>,
    #[serde(skip)]
    pub rotate_logs: bool,
    #[serde(skip)]
    pub runtime: RuntimeKind,
    /// Variables that its process must not inherit from its image or from the unit that it overrides.
    #[serde(skip)]
    pub unset_env: BTreeSet<String>,
    #[serde(skip)]
    pub host_options: HostOptions,
    /// They win over `host_options`.
    #[serde(skip)]
    pub limits: Limits,
}

/// Limits, logging and security options, as fields of the `HostConfig` in Docker's API.
pub type HostOptions = serde_json::Map<String, serde_json::Value>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    /// A path on the host, also for a volume.
    pub source: String,
    pub target: String,
    pub propagation: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    pub volume: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub ip: String,
    pub port: u16,
    pub protocol: String,
    /// The host's port, where it is not the container's.
    pub published: Option<u16>,
}

impl Mount {
    pub fn bind(source: &str, target: &str) -> Self {
        Self { source: source.into(), target: target.into(), ..Self::default() }
    }

    /// Equal for two spellings of one mount.
    pub fn normal(&self) -> Self {
        let propagation = self.propagation.clone().filter(|mode| mode != "rprivate");
        Self { source: trim_slashes(&self.source), target: trim_slashes(&self.target), propagation, ..self.clone() }
    }

    fn to_api(&self) -> api::Mount {
        let propagation = self.propagation.as_ref().and_then(|mode| mode.parse().ok());
        let mut mount =
            api::Mount { target: Some(self.target.clone()), read_only: Some(self.read_only), ..Default::default() };
        mount.source = Some(self.volume.clone().unwrap_or(self.source.clone()));
        mount.typ = if self.volume.is_some() { "volume" } else { "bind" }.parse().ok();
        mount.bind_options = self.volume.is_none().then(|| api::MountBindOptions { propagation, ..Default::default() });
        mount
    }
}

impl Container {
    /// Where a path inside the container lies on the host, and the mount that puts it there.
    pub fn host_path(&self, inside: &str) -> Option<(String, &Mount)> {
        let covering = self.mounts.iter().filter_map(|mount| Some((within(inside, &mount.target)?, mount)));
        let (rest, mount) = covering.min_by_key(|(rest, _)| rest.len())?;
        Some((format!("{}{rest}", mount.source.trim_end_matches('/')), mount))
    }

    /// The owner of its files. The names in an image cannot be resolved from outside, and count as root.
    pub fn owner(&self) -> FileOwner {
        let account = self.account().unwrap_or_default();
        if self.runtime.is_systemd() && account == FileOwner::SERVICE_USER {
            return FileOwner::ServiceUser;
        }
        let (user, group) = account.split_once(':').unwrap_or((&account, ""));
        FileOwner::Ids(user.parse().unwrap_or(0), group.parse().unwrap_or(0))
    }

    /// `user[:group]`, as Docker takes it. The `user` field may already have both parts.
    fn account(&self) -> Option<String> {
        match (&self.user, &self.group) {
            (user, Some(group)) => Some(format!("{}:{group}", user.as_deref().unwrap_or("0"))),
            (user, None) => user.clone(),
        }
    }

    pub(super) fn to_api(&self, restarts: bool) -> api::ContainerCreateBody {
        let mut bindings = HashMap::<String, Option<Vec<api::PortBinding>>>::new();
        for port in &self.ports {
            let host_port = Some(port.published.unwrap_or(port.port).to_string());
            let bound = bindings.entry(format!("{}/{}", port.port, port.protocol)).or_default().get_or_insert_default();
            bound.push(api::PortBinding { host_ip: Some(port.ip.clone()), host_port });
        }
        let limits = [("max-size", "50m"), ("max-file", "5")].map(|(name, value)| (name.to_owned(), value.to_owned()));
        let rotation = api::HostConfigLogConfig { typ: Some("json-file".into()), config: Some(limits.into()) };
        let policy =
            api::RestartPolicy { name: Some(api::RestartPolicyNameEnum::UNLESS_STOPPED), ..Default::default() };
        let listed = |items: &Vec<String>| Some(items.clone()).filter(|items| !items.is_empty());
        api::ContainerCreateBody {
            image: Some(self.image.clone()),
            entrypoint: listed(&self.entrypoint),
            cmd: listed(&self.args),
            env: Some(self.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: self.account(),
            labels: Some(self.labels.clone().into_iter().collect()),
            exposed_ports: Some(bindings.keys().cloned().collect()),
            host_config: Some(api::HostConfig {
                mounts: Some(self.mounts.iter().map(Mount::to_api).collect()),
                port_bindings: Some(bindings),
                network_mode: self.network_mode.clone(),
                pid_mode: self.pid_mode.clone(),
                ipc_mode: self.ipc_mode.clone(),
                privileged: Some(self.privileged),
                restart_policy: restarts.then_some(policy),
                log_config: self.rotate_logs.then_some(rotation),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    pub(super) fn from_api(found: &api::ContainerInspectResponse) -> Self {
        let (config, host) = (found.config.clone().unwrap_or_default(), found.host_config.clone().unwrap_or_default());
        let unless_default = |text: Option<String>, defaults: &[&str]| {
            text.filter(|text| !text.is_empty() && !defaults.contains(&&**text))
        };
        let account = config.user.unwrap_or_default();
        let (user, group) = account.split_once(':').unwrap_or((&account, ""));
        let variable = |pair: &String| pair.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        let mut mounts: Vec<_> = found.mounts.iter().flatten().filter_map(mount_from_api).collect();
        mounts.sort();
        let mut ports: Vec<_> = host.port_bindings.iter().flatten().flat_map(ports_from_api).collect();
        ports.sort();
        Self {
            name: found.name.as_deref().unwrap_or_default().trim_start_matches('/').to_owned(),
            image: config.image.unwrap_or_default(),
            entrypoint: config.entrypoint.unwrap_or_default(),
            args: config.cmd.unwrap_or_default(),
            env: config.env.iter().flatten().filter_map(variable).collect(),
            user: unless_default(Some(user.into()), &[]),
            group: unless_default(Some(group.into()), &[]),
            mounts,
            ports,
            network_mode: unless_default(host.network_mode, &["default"]),
            pid_mode: unless_default(host.pid_mode, &["private"]),
            ipc_mode: unless_default(host.ipc_mode, &["private", "shareable"]),
            privileged: host.privileged.unwrap_or(false),
            labels: config.labels.into_iter().flatten().collect(),
            rotate_logs: host
                .log_config
                .and_then(|logs| logs.config)
                .is_some_and(|options| options.contains_key("max-size")),
            unset_env: config.env.iter().flatten().filter(|entry| !entry.contains('=')).cloned().collect(),
            ..Self::default()
        }
    }

    /// Whether `found` is this container, given that Docker fills unset fields from the image and its own defaults.
    pub fn is_realised_by(&self, found: &Self) -> bool {
        let unset_or_equal = |wanted: &Option<String>, found: &Option<String>, defaults: &[&str]| {
            // Docker puts the other container's ID in place of its name.
            let shares = |mode: &str| mode.starts_with("container:");
            wanted.as_deref().is_none_or(|wanted| match found.as_deref() {
                Some(found) => found == wanted || shares(found) && shares(wanted),
                None => defaults.contains(&wanted),
            })
        };
        let mounted = |mount: &Mount| {
            // Docker picks the propagation where none is asked for.
            let without_default_propagation =
                |other: Mount| Mount { propagation: mount.normal().propagation.and(other.propagation), ..other };
            found.mounts.iter().any(|other| without_default_propagation(other.normal()) == mount.normal())
        };
        (&self.name, &self.image, self.privileged) == (&found.name, &found.image, found.privileged)
            && (self.entrypoint.is_empty() || self.entrypoint == found.entrypoint)
            && (self.args.is_empty() || self.args == found.args)
            && self.env.iter().all(|(name, value)| found.env.get(name) == Some(value))
            && unset_or_equal(&self.account(), &found.account(), &[])
            && unset_or_equal(&self.network_mode, &found.network_mode, &["default"])
            && unset_or_equal(&self.pid_mode, &found.pid_mode, &[])
            && unset_or_equal(&self.ipc_mode, &found.ipc_mode, &["private", "shareable"])
            && self.mounts.iter().all(mounted)
            && found.mounts.iter().filter(|mount| mount.volume.is_none()).count() <= self.mounts.len()
            && self.ports.len() == found.ports.len()
            && self.ports.iter().all(|port| found.ports.contains(port))
    }
}

fn mount_from_api(point: &api::MountPoint) -> Option<Mount> {
    let mount = Mount {
        source: point.source.clone().filter(|source| source.starts_with('/'))?,
        target: point.destination.clone()?,
        propagation: point.propagation.clone().filter(|mode| !mode.is_empty()),
        read_only: point.rw == Some(false),
        volume: point.name.clone().filter(|name| !name.is_empty()),
    };
    Some(mount.normal())
}

fn ports_from_api((exposed, bindings): (&String, &Option<Vec<api::PortBinding>>)) -> Vec<Port> {
    let (port, protocol) = exposed.split_once('/').unwrap_or((exposed, "tcp"));
    let port = port.parse().unwrap_or_default();
    let to_port = |binding: &api::PortBinding| Port {
        ip: binding.host_ip.clone().unwrap_or_default(),
        port,
        protocol: protocol.into(),
        published: binding.host_port.as_ref().and_then(|text| text.parse().ok()).filter(|published| *published != port),
    };
    bindings.iter().flatten().map(to_port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_own_spelling_is_no_drift() {
        let some = |text: &str| Some(text.to_owned());
        let wanted = Container { user: some("7:8"), pid_mode: some("container:app"), ..Container::default() };
        let found = Container { user: some("7"), group: some("8"), pid_mode: some("container:1f"), ..wanted.clone() };
        assert!(wanted.is_realised_by(&found) && wanted.owner() == FileOwner::Ids(7, 8));
        assert!(!wanted.is_realised_by(&Container { group: some("9"), ..found }));
    }
}
