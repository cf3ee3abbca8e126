//! The `ssh` and `host` blocks.

use crate::cluster::config::input::HostConfig;
use crate::plugin::{List, Number, Value};
use crate::resources::model::{ConfigReader, model, optional, parse};
use crate::ssh::{HostKeyCheck, KeyError, Route, Ssh, parse_certificate, parse_host_keys, parse_private_key};
use crate::support::duration;

model! {
    pub struct HostBlock {
        direct: List<DirectBlock> =
            DirectBlock::schema().at_most_one("Use this machine, with no SSH. Docker is the one at `DOCKER_HOST`, or else that of the current context."),
        ssh: List<SshBlock> = SshBlock::schema().at_most_one(
            "Reach the host over SSH. Field by field, this wins over the cluster's block, and that over the provider's."
        ),
    }
}

model! {
    pub struct DirectBlock {}
}

model! {
    pub struct SshBlock {
        login: Login = Login::schema("The host's address. For a member, the default is its peer address."),
        bastion: List<Login> = Login::schema("The bastion's address.").at_most_one(
            "A jump host. It logs in as the hosts behind it do, unless it has a key or password of its own."
        ),
        sudo: Value<bool> = optional(
            "Runs commands on the host through passwordless sudo. The runtimes `systemd` and `podman` need this or the user \
             `root`. Default `false`."
        ),
        config_file: Value<String> = optional(
            "The path of an OpenSSH client configuration, such as `~/.ssh/config`, for what the `ssh` blocks leave out."
        ),
    }
}

model! {
    /// How to log in to a host or to its bastion.
    pub struct Login(address_description: &str) {
        address: Value<String> = optional(address_description),
        port: Value<Number> = optional("Default `22`."),
        user: Value<String> = optional("Default `root`. For Docker, any user in the `docker` group will do."),
        password: Value<String> = optional("Also answers a keyboard-interactive prompt.").sensitive(),
        private_key: Value<String> = optional(
            "An Ed25519, ECDSA or RSA key, in OpenSSH or PEM form. The agent at `SSH_AUTH_SOCK` is tried too."
        ).sensitive(),
        private_key_passphrase: Value<String> = optional("Unlocks `private_key`.").sensitive(),
        certificate: Value<String> = optional("An OpenSSH user certificate for the key."),
        host_key: Value<String> = optional(
            "The key that the host must present, as `ssh-keyscan` prints it. Several may be given, one a line, and \
             lines may start with `@cert-authority` or `@revoked`. A host that no line names may also keep the key \
             first seen."
        ),
        known_hosts_file: Value<String> =
            optional("The path of a file that must list the host's key, or the CA of its certificate."),
        host_key_check: Value<String> = optional(
            "`accept-new` keeps the first key seen in the state and refuses any other. `strict` takes only `host_key` \
             and `known_hosts_file`. `off` takes any key. Default `accept-new`, or `strict` where either of those two \
             is set."
        ),
        connection_timeout: Value<String> = optional("The limit for one attempt to log in. Default `30s`."),
        retry_timeout: Value<String> = optional(
            "How long an apply keeps trying a host that it needs. Default `60s`. A refresh gives a host 10 s."
        ),
        retry_interval: Value<String> = optional("The pause between attempts. Default `1s`."),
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
