//! `state`, `state_sensitive` and `state_yaml`: containers in the Go provider's shapes.

use super::schema::{Attributes, FLAG, NUMBER, TEXT, computed, list_of, map_of, object_of, secret, yaml_output};
use super::value::{Edit, UNKNOWN, in_prior_order, list, map, object};
use crate::compat::fleet::{Fleet, HostedContainer};
use crate::compat::libflexkube;
use crate::pki::{Chain, pem};
use crate::runtime::docker::Socket;
use crate::ssh::Ssh;
use crate::support::{Secret, sha256};
use tf_provider::value::ValueAny;

pub fn attributes() -> Attributes {
    let texts = |names: &[&'static str]| names.iter().map(|name| (*name, TEXT)).collect::<Vec<_>>();
    let block = |names: &[&'static str], others: Vec<_>| list_of(object_of([texts(names), others].concat()));
    let config = block(
        &["name", "image", "user", "group", "network_mode", "pid_mode", "ipc_mode"],
        vec![
            ("args", list_of(TEXT)),
            ("entrypoint", list_of(TEXT)),
            ("env", map_of(TEXT)),
            ("privileged", FLAG),
            ("mount", block(&["source", "target", "propagation"], vec![])),
            ("port", block(&["ip", "protocol"], vec![("port", NUMBER)])),
        ],
    );
    let runtime = block(&[], vec![("docker", block(&["host"], vec![]))]);
    let container =
        block(&[], vec![("config", config), ("runtime", runtime), ("status", block(&["id", "status"], vec![]))]);
    let ssh = block(
        &["address", "user", "password", "private_key", "connection_timeout", "retry_timeout", "retry_interval"],
        vec![("port", NUMBER)],
    );
    let host = block(&[], vec![("direct", block(&[], vec![])), ("ssh", ssh)]);
    let state = block(&["name"], vec![("config_files", map_of(TEXT)), ("container", container), ("host", host)]);
    vec![
        (
            "state",
            computed(
                state.clone(),
                "The containers as last seen. A SHA-256 stands in place of each private key and certificate, and `(sensitive value)` in place of other files, passwords and environment variables.",
            ),
        ),
        ("state_sensitive", secret(computed(state, "The same, with the secrets."))),
        ("state_yaml", yaml_output("`state_sensitive` in libflexkube's YAML.")),
        ("config_yaml", yaml_output("The configuration in libflexkube's YAML.")),
    ]
}

/// What `state`, which is not sensitive, shows of a secret. A digest would let anyone test guesses at a password, so
/// only what cannot be guessed or is public gets one.
fn redact(text: &str) -> String {
    let only_certificates = || Chain::parse(text).is_ok_and(|chain| chain.pem().trim() == text.trim());
    if pem::holds_private_key(text) || only_certificates() { sha256(text) } else { "(sensitive value)".into() }
}

/// `order` is the list whose order to keep.
pub fn outputs(fleet: &Fleet, order: &ValueAny) -> ValueAny {
    let state = |hide: fn(&str) -> String| {
        in_prior_order(fleet.iter().map(|(key, placed)| element(key, placed, hide)).collect(), order, "name")
    };
    object! { state: state(redact), state_sensitive: state(str::to_owned), state_yaml: libflexkube::print_state(fleet) }
}

/// Plans only the leaves that may differ as unknown, since Terraform prints all of an unknown value's old content.
/// Where `files_known` is false, only the files' paths are.
pub fn planned(wanted: &Fleet, prior: &ValueAny, files_known: bool) -> ValueAny {
    let plan = |(key, placed): (&String, &HostedContainer)| {
        if !prior.elements().iter().any(|old| old.field("name").as_text() == Some(key)) {
            return object! { name: key, config_files: UNKNOWN, container: UNKNOWN, host: UNKNOWN };
        }
        let mut planned = element(key, placed, redact);
        planned
            .at_mut(&["container", "status"])
            .into_iter()
            .for_each(|status| *status = list([object! { id: UNKNOWN, status: UNKNOWN }]));
        if !files_known {
            planned.set("config_files", map(placed.files.keys().map(|path| (path, UNKNOWN))));
        }
        planned
    };
    in_prior_order(wanted.iter().map(plan).collect(), prior, "name")
}

/// Makes the files and environment variables that will change unknown, since redacted ones look the same before and after.
pub fn show_changed_secrets(planned: &mut ValueAny, wanted: &Fleet, seen: &Fleet) {
    let ValueAny::List(elements) = planned else { return };
    for element in elements {
        let key = element.field("name").as_text().unwrap_or_default();
        let Some((wanted, seen)) = wanted.get(key).zip(seen.get(key)) else { continue };
        let files = (&["config_files"][..], &wanted.files, &seen.files);
        let env = (&["container", "config", "env"][..], &wanted.container.env, &seen.container.env);
        for (path, wanted, seen) in [files, env] {
            let Some(shown) = element.at_mut(path) else { continue };
            let changed = wanted.iter().filter(|(name, value)| seen.get(*name) != Some(value));
            changed.for_each(|(name, _)| shown.set(name, UNKNOWN));
        }
    }
}

fn element(key: &str, placed: &HostedContainer, hide: fn(&str) -> String) -> ValueAny {
    let (container, blank) = (&placed.container, |text: &Option<String>| text.clone().unwrap_or_default());
    let config = object! {
        name: &container.name,
        image: &container.image,
        user: blank(&container.user),
        group: blank(&container.group),
        network_mode: blank(&container.network_mode),
        pid_mode: blank(&container.pid_mode),
        ipc_mode: blank(&container.ipc_mode),
        args: list(&container.args),
        entrypoint: list(&container.entrypoint),
        env: map(container.env.iter().map(|(name, value)| (name, hide(value)))),
        privileged: container.privileged,
        mount: list(container.mounts.iter().map(|mount| object! { source: &mount.source, target: &mount.target, propagation: blank(&mount.propagation) })),
        port: list(container.ports.iter().map(|port| object! { ip: &port.ip, port: port.port, protocol: &port.protocol })),
    };
    let hidden = |secret: &Option<Secret>| secret.as_ref().map(|secret| hide(&secret.0)).unwrap_or_default();
    let ssh = |ssh: Ssh| {
        object! {
            address: blank(&ssh.address),
            port: ssh.port,
            user: blank(&ssh.user),
            password: hidden(&ssh.password),
            private_key: hidden(&ssh.private_key),
            connection_timeout: ssh.connection_timeout,
            retry_timeout: ssh.retry_timeout,
            retry_interval: ssh.retry_interval,
        }
    };
    let route = &placed.route;
    let runtime = object! { docker: list([object! { host: route.docker.as_deref().unwrap_or(Socket::DEFAULT) }]) };
    let status = object! { id: &placed.status.id, status: &placed.status.status };
    object! {
        name: key,
        config_files: map(placed.files.iter().map(|(path, content)| (path, hide(content)))),
        container: list([object! { config: list([config]), runtime: list([runtime]), status: list([status]) }]),
        host: list([object! {
            direct: list(route.ssh.is_none().then(|| ValueAny::Map(Default::default()))),
            ssh: list(route.ssh.clone().map(Ssh::with_defaults).map(ssh)),
        }]),
    }
}
