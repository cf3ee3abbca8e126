//! The `ssh` and `host` blocks.

use super::config_reader::{ConfigReader, address};
use super::schema::{self, Attributes, NUMBER, TEXT, at_most_one, optional, secret};
use super::value::{list, object};
use crate::cluster::config::input::HostConfig;
use crate::ssh::{HostKeyCheck, KeyError, Route, Ssh, parse_certificate, parse_host_keys, parse_private_key};
use crate::support::duration;
use tf_provider::schema::NestedBlock;
use tf_provider::value::ValueAny;

fn hop(address: &str) -> Attributes {
    vec![
        ("address", optional(TEXT, address)),
        ("port", optional(NUMBER, "Default `22`.")),
        ("user", optional(TEXT, "Default `root`. Any user in the `docker` group will do.")),
        ("password", secret(optional(TEXT, "Also answers a keyboard-interactive prompt."))),
        (
            "private_key",
            secret(optional(
                TEXT,
                "An Ed25519, ECDSA or RSA key, in OpenSSH or PEM form. The agent at `SSH_AUTH_SOCK` is tried too.",
            )),
        ),
        ("private_key_passphrase", secret(optional(TEXT, "Unlocks `private_key`."))),
        ("certificate", optional(TEXT, "An OpenSSH user certificate for the key.")),
        (
            "host_key",
            optional(
                TEXT,
                "The key that the host must present, as `ssh-keyscan` prints it. Several may be given, one a line, and lines may start with `@cert-authority` or `@revoked`. A host that no line names may also keep the key first seen.",
            ),
        ),
        (
            "known_hosts_file",
            optional(TEXT, "The path of a file that must list the host's key, or the CA of its certificate."),
        ),
        (
            "host_key_check",
            optional(
                TEXT,
                "`accept-new` keeps the first key seen in the state and refuses any other. `strict` takes only `host_key` and \
                 `known_hosts_file`. `off` takes any key. Default `accept-new`, or `strict` where either of those two is set.",
            ),
        ),
        ("connection_timeout", optional(TEXT, "The limit for one attempt to log in. Default `30s`.")),
        (
            "retry_timeout",
            optional(
                TEXT,
                "How long an apply keeps trying a host that it needs. Default `60s`. A refresh gives a host 10 s.",
            ),
        ),
        ("retry_interval", optional(TEXT, "The pause between attempts. Default `1s`.")),
    ]
}

pub fn block(description: &str) -> NestedBlock {
    let bastion = schema::block(
        "A jump host. It logs in as the hosts behind it do, unless it has a key or password of its own.",
        hop("The bastion's address."),
        [],
    );
    at_most_one(schema::block(
        description,
        hop("The host's address. For a member, the default is its peer address."),
        [("bastion", at_most_one(bastion))],
    ))
}

pub fn host_block() -> (&'static str, NestedBlock) {
    let direct = at_most_one(schema::block("Use the local Docker, at `DOCKER_HOST` if that is set.", [], []));
    let ssh = block(
        "Reach the host over SSH. Field by field, this wins over the cluster's block, and that over the provider's.",
    );
    ("host", at_most_one(schema::block("Where it runs.", [], [("direct", direct), ("ssh", ssh)])))
}

pub fn read(blocks: &ConfigReader) -> Option<Ssh> {
    let reader = blocks.first()?;
    let mut ssh = read_hop(&reader);
    ssh.bastion = reader.get("bastion").first().map(|bastion| read_hop(&bastion).into());
    Some(ssh)
}

fn read_hop(reader: &ConfigReader) -> Ssh {
    let sentence = |cause: String| format!("{cause}.");
    let span = |name| reader.get(name).parse(|text| duration::parse(text).map(|_| text.to_owned()));
    // The passphrase may come from another block, and unlocking is slow, so that waits for the login.
    reader.get("private_key").parse(|text| match parse_private_key(text, None) {
        Err(error) if error != KeyError::Locked => Err(sentence(error.to_string())),
        _ => Ok(()),
    });
    Ssh {
        address: reader.get("address").parse(address),
        port: Some(reader.get("port")).filter(|port| *port.value != ValueAny::Number(0)).and_then(|port| port.port()),
        user: reader.get("user").word(),
        password: reader.get("password").secret(),
        private_key: reader.get("private_key").secret(),
        private_key_passphrase: reader.get("private_key_passphrase").secret(),
        certificate: reader
            .get("certificate")
            .public(|text| parse_certificate(text).map(|_| text.to_owned()).map_err(sentence)),
        host_key: reader
            .get("host_key")
            .public(|text| parse_host_keys(text).map(|_| text.to_owned()).map_err(sentence)),
        known_hosts_file: reader.get("known_hosts_file").word(),
        host_key_check: reader.get("host_key_check").one_of(&["accept-new", "strict", "off"]).map(
            |check| match check {
                "strict" => HostKeyCheck::Strict,
                "off" => HostKeyCheck::Off,
                _ => HostKeyCheck::AcceptNew,
            },
        ),
        connection_timeout: span("connection_timeout"),
        retry_timeout: span("retry_timeout"),
        retry_interval: span("retry_interval"),
        bastion: None,
    }
}

pub fn read_host(blocks: &ConfigReader) -> HostConfig {
    let Some(host) = blocks.first() else { return HostConfig::Inherited };
    match (host.get("direct").first(), read(&host.get("ssh"))) {
        (Some(direct), Some(_)) => {
            direct.fault("A host is either direct or reached over ssh. Keep one of the two blocks.");
            HostConfig::Local
        }
        (Some(_), None) => HostConfig::Local,
        (None, Some(ssh)) => HostConfig::Ssh(ssh.into()),
        (None, None) => HostConfig::Inherited,
    }
}

/// The `host` blocks of something imported. Secrets are for the configuration or the provider's block to give.
pub fn imported_host(route: &Route) -> ValueAny {
    let ssh = |ssh: &Ssh| object! { address: ssh.address.clone(), port: ssh.port.filter(|port| *port != 22), user: ssh.user.clone() };
    list(route.ssh.as_ref().map(|login| object! { ssh: list([ssh(login)]) }))
}
