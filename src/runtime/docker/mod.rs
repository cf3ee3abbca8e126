//! The calls that we make to one host's Docker.

mod archive;
mod files;
mod helper_container;
mod mount_point;
mod run;
mod transport;

pub use archive::{File, Item};
pub use files::{Files, Helper, TooLarge};
pub use transport::Socket;

use super::Container;
use crate::ssh::{Host, HostError, Hosts, Route};
use crate::support::{Secret, Timestamp, UserError, boxed, lock};
use anyhow::{Result, anyhow};
use bollard::container::PathStatResponse;
use bollard::errors::Error;
use bollard::{models as api, query_parameters as query};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::sync::OnceCell;
use transport::Transport;

/// Callers set their own deadlines; this one only bounds an upload of many gigabytes.
const LONGEST_REQUEST_SECONDS: u64 = 6 * 3600;
/// etcd drains its clients before it hands leadership over.
const STOP_SECONDS: i32 = 30;
const DOCKER_START: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistryAuth {
    pub address: String,
    pub username: String,
    pub password: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunState {
    Running,
    Paused,
    /// It died, and Docker is about to start it again.
    Restarting,
    Stopped,
}

#[derive(Clone)]
pub struct ListedContainer {
    pub id: String,
    pub name: String,
    pub running: bool,
    pub command: String,
    pub labels: HashMap<String, String>,
}

#[derive(Clone)]
pub struct InspectedContainer {
    pub id: String,
    pub container: Container,
    pub image_id: String,
    pub status: RunState,
    /// In Docker's words.
    pub status_text: String,
    pub started_at: String,
    pub restart_count: i64,
    pub exit_code: i64,
    pub comes_back: bool,
    pub removes_itself: bool,
}

/// One `Docker` for each route, so that connections to it are reused.
pub struct Runtimes {
    pub hosts: Hosts,
    runtimes: Mutex<HashMap<Route, Docker>>,
}

impl Runtimes {
    pub fn new(hosts: Hosts) -> Self {
        Self { hosts, runtimes: Mutex::default() }
    }

    pub fn get(&self, route: &Route) -> Docker {
        lock(&self.runtimes).entry(route.clone()).or_insert_with(|| Docker::new(self.hosts.get(route))).clone()
    }
}

#[derive(Clone)]
pub struct Docker {
    pub host: Host,
    api: bollard::Docker,
    transport: Arc<Transport>,
    selinux: Arc<OnceCell<bool>>,
}

impl Docker {
    fn new(host: Host) -> Self {
        let transport = Arc::new(Transport::new(host.clone()));
        let shared = transport.clone();
        let send = move |request| {
            let transport = shared.clone();
            async move {
                transport.send(request).await.map_err(|error| Error::IOError { err: std::io::Error::other(error) })
            }
        };
        let version = bollard::API_DEFAULT_VERSION;
        let api = bollard::Docker::connect_with_custom_transport(
            send,
            Some("http://docker"),
            LONGEST_REQUEST_SECONDS,
            version,
        );
        Self { host, api: api.expect("a custom transport needs no setup"), transport, selinux: Arc::default() }
    }

    /// Keeps a `HostError` recognisable, and gives Docker's own words otherwise.
    fn explain(&self, error: Error) -> anyhow::Error {
        match error {
            Error::IOError { err } => err.downcast::<HostError>().map_or_else(Into::into, Into::into),
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                anyhow!("Docker on {} says: {}", self.host.route, message.trim())
            }
            Error::HyperResponseError { err } => {
                HostError::Unreachable(format!("Docker on {} broke off: {err}", self.host.route)).into()
            }
            other => anyhow!("Docker on {} failed: {other}", self.host.route),
        }
    }

    fn optional<T>(&self, outcome: Result<T, Error>) -> Result<Option<T>> {
        match outcome {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.explain(error)),
        }
    }

    pub fn hang_up(&self) {
        self.transport.forget_connections();
        self.host.hang_up();
    }

    /// Waits for a host that is still booting: for SSH as the retry settings say, then briefly for Docker.
    #[boxed]
    pub async fn reach(&self) -> Result<()> {
        self.host.reach().await?;
        let deadline = tokio::time::Instant::now() + self.host.time_limit().min(DOCKER_START);
        loop {
            let pinged = tokio::time::timeout(DOCKER_START, self.transport.version()).await;
            match pinged.unwrap_or_else(|_| {
                Err(HostError::Unreachable(format!("Docker on {} does not answer", self.host.route)))
            }) {
                Err(HostError::Unreachable(_)) if tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(DOCKER_START / 20).await
                }
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    #[boxed]
    pub async fn list(&self) -> Result<Vec<ListedContainer>> {
        let options = query::ListContainersOptions { all: true, ..Default::default() };
        let listed = |summary: api::ContainerSummary| ListedContainer {
            id: summary.id.unwrap_or_default(),
            name: summary.names.iter().flatten().next().map_or("", |name| name.trim_start_matches('/')).to_owned(),
            running: summary.state == Some(api::ContainerSummaryStateEnum::RUNNING),
            command: summary.command.unwrap_or_default(),
            labels: summary.labels.unwrap_or_default(),
        };
        Ok(self
            .api
            .list_containers(Some(options))
            .await
            .map_err(|error| self.explain(error))?
            .into_iter()
            .map(listed)
            .collect())
    }

    /// By ID or by name.
    #[boxed]
    pub async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>> {
        let Some(found) = self.optional(self.api.inspect_container(container, None).await)? else { return Ok(None) };
        let (state, host) = (found.state.clone().unwrap_or_default(), found.host_config.clone().unwrap_or_default());
        let status_text = state.status.map(|status| status.to_string()).unwrap_or_default();
        let policy = host.restart_policy.and_then(|policy| policy.name);
        let found = InspectedContainer {
            container: Container::from_api(&found),
            id: found.id.unwrap_or_default(),
            image_id: found.image.unwrap_or_default(),
            status: match status_text.as_str() {
                "running" => RunState::Running,
                "paused" => RunState::Paused,
                "restarting" => RunState::Restarting,
                _ => RunState::Stopped,
            },
            status_text,
            started_at: state.started_at.unwrap_or_default(),
            restart_count: found.restart_count.unwrap_or(0),
            exit_code: state.exit_code.unwrap_or(0),
            comes_back: matches!(
                policy,
                Some(api::RestartPolicyNameEnum::UNLESS_STOPPED | api::RestartPolicyNameEnum::ALWAYS)
            ),
            removes_itself: host.auto_remove.unwrap_or(false),
        };
        // Docker also answers to a prefix of an ID, which a short name can happen to be.
        Ok(Some(found).filter(|found| found.container.name == container || container.len() >= 12))
    }

    pub async fn create(&self, container: &Container) -> Result<String> {
        self.create_from(&container.name, container.to_api(true)).await
    }

    /// One that Docker never starts again by itself.
    pub async fn create_once(&self, container: &Container) -> Result<String> {
        self.create_from(&container.name, container.to_api(false)).await
    }

    #[boxed]
    async fn create_from(&self, name: &str, body: api::ContainerCreateBody) -> Result<String> {
        let options = query::CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        Ok(self.api.create_container(Some(options), body).await.map_err(|error| self.explain(error))?.id)
    }

    #[boxed]
    pub async fn start(&self, id: &str) -> Result<()> {
        self.api.start_container(id, None).await.map_err(|error| self.explain(error))
    }

    /// Gets a container that is stopped or paused going again.
    pub async fn resume(&self, found: &InspectedContainer) -> Result<()> {
        match found.status {
            RunState::Paused => self.api.unpause_container(&found.id).await.map_err(|error| self.explain(error)),
            _ => self.start(&found.id).await,
        }
    }

    pub async fn stop(&self, id: &str) -> Result<()> {
        self.stop_within(id, STOP_SECONDS).await
    }

    #[boxed]
    pub async fn stop_within(&self, id: &str, seconds: i32) -> Result<()> {
        let options = query::StopContainerOptions { t: Some(seconds), ..Default::default() };
        self.optional(self.api.stop_container(id, Some(options)).await).map(drop)
    }

    /// Kills it if need be, and leaves its volumes.
    #[boxed]
    pub async fn remove(&self, id: &str) -> Result<()> {
        let options = query::RemoveContainerOptions { force: true, ..Default::default() };
        match self.api.remove_container(id, Some(options)).await {
            // A removal that a killed run began is still going on.
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => {
                let removed = query::WaitContainerOptions { condition: "removed".into() };
                self.api.wait_container(id, Some(removed)).next().await;
                Ok(())
            }
            outcome => self.optional(outcome).map(drop),
        }
    }

    #[boxed]
    pub async fn rename(&self, id: &str, name: &str) -> Result<()> {
        let options = query::RenameContainerOptions { name: name.into() };
        self.api.rename_container(id, options).await.map_err(|error| self.explain(error))
    }

    pub async fn logs(&self, id: &str, lines: usize) -> Result<String> {
        self.logs_since(id, 0, lines).await
    }

    /// The end of what the container has printed since it was last started.
    pub async fn logs_of_last_run(&self, found: &InspectedContainer, lines: usize) -> Result<String> {
        let since = crate::support::parse_rfc3339(&found.started_at).and_then(|since| since.try_into().ok());
        self.logs_since(&found.id, since.unwrap_or(0).max(0), lines).await
    }

    #[boxed]
    async fn logs_since(&self, id: &str, since: i32, lines: usize) -> Result<String> {
        let tail = lines.to_string();
        let options = query::LogsOptions { stdout: true, stderr: true, since, tail, ..Default::default() };
        let lines = self.api.logs(id, Some(options)).map_ok(|output| output.to_string());
        lines.try_collect().await.map_err(|error| self.explain(error))
    }

    /// The first thing that `read` makes of a line of the container's current run.
    pub async fn find_in_log<T>(&self, found: &InspectedContainer, read: fn(&str) -> Option<T>) -> Option<T> {
        let since = crate::support::parse_rfc3339(&found.started_at)?.try_into().ok()?;
        let options = query::LogsOptions { stdout: true, stderr: true, since, ..Default::default() };
        let mut lines = self.api.logs(&found.id, Some(options)).boxed();
        loop {
            if let Some(value) = read(&lines.next().await?.ok()?.to_string()) {
                return Some(value);
            }
        }
    }

    /// Has Docker start it again whenever it dies.
    pub async fn keep_running(&self, id: &str) -> Result<()> {
        let policy =
            api::RestartPolicy { name: Some(api::RestartPolicyNameEnum::UNLESS_STOPPED), ..Default::default() };
        let update = api::ContainerUpdateBody { restart_policy: Some(policy), ..Default::default() };
        self.api.update_container(id, update).await.map_err(|error| self.explain(error))
    }

    /// None if Docker cannot find the path in the container.
    async fn stat(&self, id: &str, path: &str) -> Result<Option<PathStatResponse>> {
        let options = query::ContainerArchiveInfoOptions { path: path.into() };
        self.optional(self.api.get_container_archive_info(id, Some(options)).await)
    }

    /// The time on the host, going by its last answer.
    pub fn clock(&self) -> Timestamp {
        self.transport.clock()
    }

    pub async fn has_image(&self, image: &str) -> Result<bool> {
        Ok(self.optional(self.api.inspect_image(image).await)?.is_some())
    }

    /// The container without what its image put there.
    pub async fn as_configured(&self, found: &InspectedContainer) -> Result<Container> {
        let image = self
            .optional(self.api.inspect_image(&found.image_id).await)?
            .and_then(|image| image.config)
            .unwrap_or_default();
        let mut container = Container { labels: Default::default(), rotate_logs: false, ..found.container.clone() };
        container.env.retain(|name, value| !image.env.iter().flatten().any(|pair| *pair == format!("{name}={value}")));
        if image.entrypoint.unwrap_or_default() == container.entrypoint {
            container.entrypoint.clear();
            if image.cmd.unwrap_or_default() == container.args {
                container.args.clear();
            }
        }
        Ok(container)
    }

    async fn any_image(&self) -> Result<Option<String>> {
        let images =
            self.api.list_images(None::<query::ListImagesOptions>).await.map_err(|error| self.explain(error))?;
        Ok(images.into_iter().min_by_key(|image| image.size).map(|image| image.id))
    }

    /// Pulls the image if the host lacks it, and gives its ID.
    #[boxed]
    pub async fn ensure_image(&self, image: &str, logins: &[RegistryAuth]) -> Result<String> {
        let id = async || anyhow::Ok(self.optional(self.api.inspect_image(image).await)?.and_then(|image| image.id));
        if let Some(id) = id().await? {
            return Ok(id);
        }
        let login = logins.iter().find(|login| registry_name(&login.address) == registry_of(image));
        let credentials = login.map(|login| bollard::auth::DockerCredentials {
            username: Some(login.username.clone()),
            password: Some(login.password.0.clone()),
            serveraddress: Some(login.address.clone()),
            ..Default::default()
        });
        // With no tag, Docker would pull them all.
        let tagged = image.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let from_image = Some(if tagged { image.to_owned() } else { format!("{image}:latest") });
        let options = query::CreateImageOptions { from_image, ..Default::default() };
        let pulled = self.api.create_image(Some(options), None, credentials).try_for_each(async |_| Ok(())).await;
        pulled.map_err(|error| {
            let cause = self.explain(error);
            let detail =
                format!("Cannot pull {image}. {cause}\nCheck image and version, and registry_auth if it is private.");
            UserError::new("The image cannot be pulled", detail)
        })?;
        id().await?.ok_or_else(|| anyhow!("{image} was pulled, and is gone again"))
    }

    async fn has_selinux(&self) -> Result<bool> {
        let ask = async || {
            let info = self.api.info().await.map_err(|error| self.explain(error))?;
            anyhow::Ok(info.security_options.iter().flatten().any(|option| option.contains("name=selinux")))
        };
        self.selinux.get_or_try_init(ask).await.copied()
    }
}

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => registry_name(first),
        _ => "docker.io",
    }
}

fn registry_name(address: &str) -> &str {
    let host = address.trim().rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
    if host.ends_with(".docker.io") { "docker.io" } else { host }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_to_its_own_registry_only() {
        assert_eq!(registry_of("team/etcd:v3"), registry_name("https://index.docker.io/v1/"));
        assert_eq!(registry_of("images.example:5000/etcd"), registry_name("https://images.example:5000"));
        assert_ne!(registry_of("images.example.org/etcd"), registry_name("images.example"));
    }
}
