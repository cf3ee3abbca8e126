//! Finds and opens the socket of a host's Docker or Podman.

use crate::runtime::RuntimeKind;
use crate::ssh::{Host, HostError, Stream};
use crate::support::{expand_home, sha256, split_authority};
use anyhow::Result;
use serde_json::Value;
use std::path::PathBuf;

const DOCKER_PATH: &str = "/var/run/docker.sock";
const PODMAN_PATH: &str = "/run/podman/podman.sock";

/// Prints where else the user's Docker may listen: by its current context, and as a rootless daemon.
const OTHER_SOCKETS: &str = r#"docker context inspect --format '{{.Endpoints.docker.Host}}' 2>/dev/null
echo "unix://${XDG_RUNTIME_DIR:-/run/user/$uid}/docker.sock""#;

pub enum Socket {
    Unix(String),
    Tcp(String, u16),
}

impl Socket {
    pub const DEFAULT: &str = "unix:///var/run/docker.sock";

    pub fn parse(url: &str) -> Result<Self, String> {
        match url.trim().split_once("://") {
            Some(("unix", path)) => Some(Self::Unix(path.into())),
            Some(("tcp" | "http", rest)) => split_authority(rest.trim_end_matches('/'))
                .map(|(host, port)| Self::Tcp(host.into(), port.unwrap_or(2375))),
            _ => None,
        }
        .ok_or_else(|| {
            format!("the Docker address {url:?} is neither unix:// nor tcp://. For a remote host, use an ssh block")
        })
    }
}

pub(super) struct Dialer {
    pub host: Host,
    pub engine: RuntimeKind,
    /// The socket that has answered. No other is tried after that, since another daemon has other containers.
    found: std::sync::OnceLock<String>,
}

impl Dialer {
    pub fn new(host: Host, engine: RuntimeKind) -> Self {
        Self { host, engine, found: Default::default() }
    }

    /// Where the daemon listens, if the provider has found that out by itself and so might find another next time.
    pub fn chosen_socket(&self) -> Option<String> {
        let route = &self.host.route;
        let is_named = route.docker.is_some() || route.ssh.is_none() && variable("DOCKER_HOST").is_some();
        if !self.engine.is_docker() || is_named {
            return None;
        }
        let of_context = || current_context().filter(|_| route.ssh.is_none() && route.follows_docker_context);
        let found = self.found.get().map(String::as_str).or(self.is_relayed().then_some(DOCKER_PATH));
        found.map(|path| format!("unix://{path}")).or_else(of_context)
    }

    /// sshd opens a socket as the user who logged in, so with sudo the engine's own CLI relays the connection.
    pub fn is_relayed(&self) -> bool {
        self.host.uses_sudo() && self.host.route.docker.is_none()
    }

    pub async fn dial(&self) -> Result<Box<dyn Stream>, HostError> {
        if self.is_relayed() {
            return self.host.pipe(&format!("{} system dial-stdio", self.engine.name())).await;
        }
        let configured =
            if self.engine.is_docker() { self.configured_socket()? } else { Some(Socket::Unix(PODMAN_PATH.into())) };
        let path = match configured {
            Some(Socket::Tcp(address, port)) => return self.host.tcp(&address, port).await,
            Some(Socket::Unix(path)) => path,
            None => match self.found.get() {
                Some(path) => path.clone(),
                None => return self.search().await,
            },
        };
        self.host.unix(&path).await?.ok_or_else(|| self.cannot_open(&path))
    }

    fn configured_socket(&self) -> Result<Option<Socket>, HostError> {
        let route = &self.host.route;
        let of_environment =
            || variable("DOCKER_HOST").or_else(|| current_context().filter(|_| route.follows_docker_context));
        let url = route.docker.clone().or_else(|| route.ssh.is_none().then(of_environment).flatten());
        url.map(|url| Socket::parse(&url).map_err(HostError::Denied)).transpose()
    }

    /// Asking for the user's context takes a shell, so the usual socket is tried first.
    async fn search(&self) -> Result<Box<dyn Stream>, HostError> {
        if let Some(stream) = self.open_and_keep(DOCKER_PATH).await? {
            return Ok(stream);
        }
        if self.host.route.ssh.is_some()
            && let Ok(output) = self.host.run(OTHER_SOCKETS).await
        {
            for path in String::from_utf8_lossy(&output.stdout).lines().filter_map(|url| url.strip_prefix("unix://")) {
                if let Some(stream) = self.open_and_keep(path).await? {
                    return Ok(stream);
                }
            }
        }
        Err(self.cannot_open(DOCKER_PATH))
    }

    async fn open_and_keep(&self, path: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        Ok(self.host.unix(path).await?.inspect(|_| drop(self.found.set(path.into()))))
    }

    fn cannot_open(&self, path: &str) -> HostError {
        let host = &self.host.route;
        let forwarding =
            "that sshd_config leaves AllowStreamLocalForwarding and AllowTcpForwarding on, and PermitOpen at any";
        HostError::Unreachable(match (self.host.login_name(), self.engine.is_docker()) {
            (None, true) => format!("cannot open {path}. Start Docker, or set DOCKER_HOST"),
            (None, false) => format!("cannot open {path}. Run `systemctl enable --now podman.socket`"),
            (Some(user), true) => format!(
                "sshd on {host} cannot open {path}. Check that Docker runs there, that the user {user} is in the docker \
                 group, and {forwarding}"
            ),
            (Some(_), false) => format!(
                "sshd on {host} cannot open {path}. Run `systemctl enable --now podman.socket` there, log in as root or set \
                 sudo = true (for a command, --ssh-sudo), and check {forwarding}"
            ),
        })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The address in the Docker CLI's current context on this machine. None for the context `default`.
fn current_context() -> Option<String> {
    let directory = variable("DOCKER_CONFIG").map_or_else(|| expand_home("~/.docker"), PathBuf::from);
    let read = |path: &str| serde_json::from_slice::<Value>(&std::fs::read(directory.join(path)).ok()?).ok();
    let name = variable("DOCKER_CONTEXT").or_else(|| Some(read("config.json")?["currentContext"].as_str()?.into()))?;
    Some(read(&format!("contexts/meta/{}/meta.json", sha256(name)))?["Endpoints"]["docker"]["Host"].as_str()?.into())
}
