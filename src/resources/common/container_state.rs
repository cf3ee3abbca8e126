//! The outputs `state`, `state_sensitive`, `state_yaml` and `config_yaml`, which describe containers as the Go
//! provider does. Each nested object is a list of one element, and an unset string is empty.

use super::container_model::{ConfigBlock, DockerBlock, PortBlock, RuntimeBlock};
use super::mount::MountBlock;
use super::ordering::in_prior_order;
use super::ssh::DirectBlock;
use crate::compat::hosted_containers::{HostedContainer, HostedContainers};
use crate::compat::libflexkube;
use crate::pki::{Chain, pem};
use crate::plugin::{List, Map, Number, Object, Value};
use crate::resources::model::{ConfigReader, computed, model, object, yaml_output};
use crate::runtime::docker::Socket;
use crate::runtime::{Container, Mount, Port};
use crate::ssh::{Route, Ssh};
use crate::support::{Secret, sha256};
use std::collections::BTreeMap;

model! {
    pub struct ContainerOutputs {
        state: List<ContainerState> = computed(
            "The containers, as the provider last saw them. A SHA-256 replaces each private key and certificate, and \
             `(sensitive value)` replaces other files, passwords and environment variables. To keep plans short, a \
             cluster shows new members, flags and certificates here only after the next refresh."
        ),
        state_sensitive: List<ContainerState> = computed(
            "The containers as the last apply or refresh found them, including all secrets."
        ).sensitive(),
        state_yaml: Value<String> = yaml_output("`state_sensitive` in the YAML of libflexkube, the Go provider's library."),
        config_yaml: Value<String> = yaml_output("The configuration in the YAML of libflexkube, the Go provider's library."),
    }
}

object! {
    /// One container with its files and its host.
    pub struct ContainerState {
        name: Value<String>,
        config_files: Map<String>,
        container: List<ContainerDetails>,
        host: List<HostState>,
    }
}

object! {
    pub struct ContainerDetails {
        config: List<ConfigBlock>,
        runtime: List<RuntimeBlock>,
        status: List<StatusState>,
    }
}

object! {
    pub struct StatusState {
        id: Value<String>,
        status: Value<String>,
    }
}

object! {
    pub struct HostState {
        direct: List<DirectBlock>,
        ssh: List<SshState>,
    }
}

object! {
    pub struct SshState {
        address: Value<String>,
        port: Value<Number>,
        user: Value<String>,
        password: Value<String>,
        private_key: Value<String>,
        connection_timeout: Value<String>,
        retry_timeout: Value<String>,
        retry_interval: Value<String>,
    }
}

/// Returns what an output shows of a secret.
type ShowSecret = fn(&str) -> String;

impl ContainerOutputs {
    /// Sets every output but `config_yaml`. The containers that `state` already lists keep their order.
    pub fn set_containers(&mut self, containers: &HostedContainers) {
        let list = |show_secret: ShowSecret| {
            let elements = containers.iter().map(|(key, hosted)| ContainerState::new(key, hosted, show_secret));
            in_prior_order(elements.collect(), &self.state, |element| &element.name)
        };
        (self.state, self.state_sensitive) = (list(redact), list(str::to_owned));
        self.state_yaml = libflexkube::print_state(containers).into();
    }

    /// Parses `state_yaml`.
    pub fn stored_containers(&self) -> Result<HostedContainers, String> {
        libflexkube::read_state(self.state_yaml.as_str().unwrap_or("{}"))
    }
}

pub fn refuse_yaml_outputs(outputs: &ConfigReader<ContainerOutputs>) {
    outputs.config_yaml().refuse_if_set();
    outputs.state_yaml().refuse_if_set();
}

/// Plans `state`. For a container that `prior` has, only the status is unknown, because Terraform prints the whole old
/// content of a value that becomes unknown.
pub fn plan_state(desired: &HostedContainers, prior: &List<ContainerState>) -> List<ContainerState> {
    let plan = |(key, hosted): (&String, &HostedContainer)| {
        if !prior.items().any(|old| old.name.known() == Some(key)) {
            return ContainerState { name: key.into(), ..ContainerState::unknown() };
        }
        let mut planned = ContainerState::new(key, hosted, redact);
        planned.container.items_mut().for_each(|details| details.status = List::single(StatusState::unknown()));
        planned
    };
    in_prior_order(desired.iter().map(plan).collect(), prior, |element| &element.name)
}

/// Makes the files and environment variables that will change unknown. Otherwise the plan would not show the change,
/// because a redacted value is the same before and after.
pub fn mark_changed_secrets(
    planned: &mut List<ContainerState>,
    desired: &HostedContainers,
    current: &HostedContainers,
) {
    fn mark(shown: &mut Map<String>, desired: &BTreeMap<String, String>, current: &BTreeMap<String, String>) {
        let changed = desired.iter().filter(|(name, value)| current.get(*name) != Some(value));
        if let Some(shown) = shown.known_mut() {
            shown.extend(changed.map(|(name, _)| (name.clone(), Value::Unknown)));
        }
    }
    for element in planned.items_mut() {
        let key = element.name.as_str().unwrap_or_default();
        let Some((desired, current)) = desired.get(key).zip(current.get(key)) else { continue };
        mark(&mut element.config_files, &desired.files, &current.files);
        for config in element.container.items_mut().flat_map(|details| details.config.items_mut()) {
            mark(&mut config.env, &desired.container.env, &current.container.env);
        }
    }
}

/// Hides a secret in `state`, which is not sensitive. A digest would let anyone test guesses at a password, so only
/// private keys, which cannot be guessed, and certificates, which are public, get one.
fn redact(text: &str) -> String {
    let only_certificates = || Chain::parse(text).is_ok_and(|chain| chain.pem().trim() == text.trim());
    if pem::holds_private_key(text) || only_certificates() { sha256(text) } else { "(sensitive value)".into() }
}

fn or_empty(text: &Option<String>) -> Value<String> {
    text.clone().unwrap_or_default().into()
}

impl ContainerState {
    fn new(key: &str, hosted: &HostedContainer, show_secret: ShowSecret) -> Self {
        let docker = DockerBlock { host: hosted.route.docker.as_deref().unwrap_or(Socket::DEFAULT).into() };
        let status = StatusState { id: hosted.status.id.clone().into(), status: hosted.status.status.clone().into() };
        Self {
            name: key.into(),
            config_files: hosted.files.iter().map(|(path, content)| (path, show_secret(content))).collect(),
            container: List::single(ContainerDetails {
                config: List::single(ConfigBlock::new(&hosted.container, show_secret)),
                runtime: List::single(RuntimeBlock { docker: List::single(docker) }),
                status: List::single(status),
            }),
            host: List::single(HostState::new(&hosted.route, show_secret)),
        }
    }
}

impl ConfigBlock {
    pub fn new(container: &Container, show_secret: ShowSecret) -> Self {
        let mount = |mount: &Mount| MountBlock {
            source: mount.source.clone().into(),
            target: mount.target.clone().into(),
            propagation: or_empty(&mount.propagation),
        };
        let port = |port: &Port| PortBlock {
            ip: port.ip.clone().into(),
            port: i64::from(port.port).into(),
            protocol: port.protocol.clone().into(),
        };
        Self {
            name: container.name.clone().into(),
            image: container.image.clone().into(),
            user: or_empty(&container.user),
            group: or_empty(&container.group),
            network_mode: or_empty(&container.network_mode),
            pid_mode: or_empty(&container.pid_mode),
            ipc_mode: or_empty(&container.ipc_mode),
            args: container.args.iter().collect(),
            entrypoint: container.entrypoint.iter().collect(),
            env: container.env.iter().map(|(name, value)| (name, show_secret(value))).collect(),
            privileged: container.privileged.into(),
            mount: container.mounts.iter().map(mount).collect(),
            port: container.ports.iter().map(port).collect(),
        }
    }
}

impl HostState {
    fn new(route: &Route, show_secret: ShowSecret) -> Self {
        let Some(ssh) = route.ssh.clone().map(Ssh::with_defaults) else {
            return Self { direct: List::single(DirectBlock {}), ssh: List::empty() };
        };
        let secret = |secret: &Option<Secret>| or_empty(&secret.as_ref().map(|secret| show_secret(&secret.0)));
        let ssh = SshState {
            address: or_empty(&ssh.address),
            port: ssh.port.into(),
            user: or_empty(&ssh.user),
            password: secret(&ssh.password),
            private_key: secret(&ssh.private_key),
            connection_timeout: ssh.connection_timeout.into(),
            retry_timeout: ssh.retry_timeout.into(),
            retry_interval: ssh.retry_interval.into(),
        };
        Self { direct: List::empty(), ssh: List::single(ssh) }
    }
}
