//! The `ssh` and `host` blocks.

use crate::cluster::config::input::HostConfig;
use crate::plugin::{List, Number, Value};
use crate::resources::model::{ConfigReader, model, optional, parse};
use crate::ssh::{HostKeyCheck, KeyError, Route, Ssh, parse_certificate, parse_host_keys, parse_private_key};
use crate::support::duration;

model! {
    pub struct HostBlock {
        direct: List<DirectBlock> =
            DirectBlock::schema().at_most_one(
                "Selects the machine that runs Terraform as the host, with no SSH. The provider uses the Docker \
                 daemon at `DOCKER_HOST`, or else that of the current Docker context."
            ),
        ssh: List<SshBlock> = SshBlock::schema().at_most_one(
            "Settings for reaching the host over SSH. Each one overrides the same setting in the cluster's `ssh` \
             block and in the provider's."
        ),
    }
}

model! {
    pub struct DirectBlock {}
}

model! {
    pub struct SshBlock {
        login: Login = Login::schema(
            "The IP address or DNS name to connect to. For a member, the default is its peer address."
        ),
        bastion: List<Login> = Login::schema("The IP address or DNS name of the bastion.").at_most_one(
            "A jump host through which to connect. The provider logs in to it with the same credentials as to the \
             host, unless this block has its own key or password."
        ),
        sudo: Value<bool> = optional(
            "Whether to run commands on the host with passwordless sudo. The runtimes `systemd` and `podman` need \
             either this or the user `root`. Default `false`."
        ),
        config_file: Value<String> = optional(
            "The path of an OpenSSH client configuration, such as `~/.ssh/config`. It supplies the settings that no \
             `ssh` block has."
        ),
    }
}

model! {
    /// How to log in to a host or to its bastion.
    pub struct Login(address_description: &str) {
        address: Value<String> = optional(address_description),
        port: Value<Number> = optional("The SSH port. Default `22`."),
        user: Value<String> = optional(
            "The user to log in as. Under Docker, any user in the group `docker` works. Default `root`."
        ),
        password: Value<String> = optional(
            "The user's password. The provider also uses it to answer a keyboard-interactive prompt."
        ).sensitive(),
        private_key: Value<String> = optional(
            "The content of an Ed25519, ECDSA or RSA private key, in OpenSSH or PEM format. The provider also tries \
             the keys of the SSH agent at `SSH_AUTH_SOCK`."
        ).sensitive(),
        private_key_passphrase: Value<String> = optional(
            "The passphrase of `private_key`, if that is encrypted."
        ).sensitive(),
        certificate: Value<String> = optional(
            "An OpenSSH user certificate for `private_key` or for a key in the agent."
        ),
        host_key: Value<String> = optional(
            "The public key that the host must present, as `ssh-keyscan` prints it. You may give several lines, \
             including ones that start with `@cert-authority` or `@revoked`. If no line has a host's name, that host \
             may present any of the listed keys, or the key that the state has for it."
        ),
        known_hosts_file: Value<String> =
            optional(
                "The path of a `known_hosts` file. It must list the host's key, or the CA of the host's certificate."
            ),
        host_key_check: Value<String> = optional(
            "How the provider checks the host's key. `accept-new` stores the first key that it sees in the state, and \
             then refuses any other. `strict` accepts only the keys in `host_key` and `known_hosts_file`. `off` \
             accepts any key. The default is `strict` if one of those two arguments is set, and otherwise \
             `accept-new`."
        ),
        connection_timeout: Value<String> = optional(
            "The time limit for one attempt to connect and log in. Default `30s`."
        ),
        retry_timeout: Value<String> = optional(
            "How long an apply keeps trying to connect to a host that it needs. A refresh waits at most 10 s, \
             whatever this says. Default `60s`."
        ),
        retry_interval: Value<String> = optional(
            "The pause between two attempts to connect. Default `1s`."
        ),
    }
}

impl HostBlock {
    /// The `host` blocks of an imported member or container. Secrets are left for the configuration to give.
    pub fn imported(route: &Route) -> List<Self> {
        let Some(ssh) = &route.ssh else { return List::empty() };
        let login = Login {
            address: ssh.address.clone().into(),
            port: ssh.port.filter(|port| *port != 22).into(),
            user: ssh.user.clone().into(),
            ..Login::default()
        };
        List::single(Self {
            direct: List::empty(),
            ssh: List::single(SshBlock { login, bastion: List::empty(), sudo: ssh.sudo.into(), ..SshBlock::default() }),
        })
    }
}

pub fn read_host(blocks: &ConfigReader<Vec<Value<HostBlock>>>) -> HostConfig {
    let Some(host) = blocks.first() else { return HostConfig::Inherited };
    match (host.direct().first(), read_ssh(&host.ssh())) {
        (Some(direct), Some(_)) => {
            direct.error("A host is either direct or reached over ssh. Keep one of the two blocks.");
            HostConfig::Local
        }
        (Some(_), None) => HostConfig::Local,
        (None, Some(ssh)) => HostConfig::Ssh(ssh.into()),
        (None, None) => HostConfig::Inherited,
    }
}

pub fn read_ssh(blocks: &ConfigReader<Vec<Value<SshBlock>>>) -> Option<Ssh> {
    let block = blocks.first()?;
    let mut ssh = read_login(&block.login());
    ssh.bastion = block.bastion().first().map(|bastion| read_login(&bastion).into());
    (ssh.sudo, ssh.config_file) = (block.sudo().get(), block.config_file().single_line());
    Some(ssh)
}

fn read_login(login: &ConfigReader<Login>) -> Ssh {
    let sentence = |cause: String| format!("{cause}.");
    let valid_duration = |text: &str| duration::parse(text).map(|_| text.to_owned());
    // An encrypted key is only decrypted at the login: that is slow, and another block may have the passphrase.
    login.private_key().parse(|text| match parse_private_key(text, None) {
        Err(error) if error != KeyError::Locked => Err(sentence(error.to_string())),
        _ => Ok(()),
    });
    // The Go provider takes port 0 to mean the default.
    let has_port_zero = login.port().value.known() == Some(&&Number::Integer(0));
    Ssh {
        address: login.address().parse(parse::address),
        port: if has_port_zero { None } else { login.port().port_number() },
        user: login.user().single_line(),
        password: login.password().secret(),
        private_key: login.private_key().secret(),
        private_key_passphrase: login.private_key_passphrase().secret(),
        certificate: login
            .certificate()
            .parse_public(|text| parse_certificate(text).map(|_| text.to_owned()).map_err(sentence)),
        host_key: login
            .host_key()
            .parse_public(|text| parse_host_keys(text).map(|_| text.to_owned()).map_err(sentence)),
        known_hosts_file: login.known_hosts_file().single_line(),
        host_key_check: login.host_key_check().one_of(&["accept-new", "strict", "off"]).map(|check| match check {
            "strict" => HostKeyCheck::Strict,
            "off" => HostKeyCheck::Off,
            _ => HostKeyCheck::AcceptNew,
        }),
        connection_timeout: login.connection_timeout().parse(valid_duration),
        retry_timeout: login.retry_timeout().parse(valid_duration),
        retry_interval: login.retry_interval().parse(valid_duration),
        ..Ssh::default()
    }
}
