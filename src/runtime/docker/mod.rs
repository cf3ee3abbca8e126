//! The `Runtime` for Docker and Podman: API calls to one host's daemon.

mod archive;
mod error;
mod files;
mod helper_container;
mod mount_point;
mod run;
mod transport;

pub use transport::Socket;

use super::{
    Container, Finished, Helper, HostFiles, InspectedContainer, LineReader, ListedContainer, RegistryAuth, RunState,
    Runtime,
};
use crate::ssh::{Host, HostError, Hosts, Route};
use crate::support::image::ImageReference;
use crate::support::{Timestamp, UserError, boxed, lock};
use anyhow::{Result, anyhow};
use async_trait::async_trait;
use bollard::container::PathStatResponse;
use bollard::errors::Error;
use bollard::{models as api, query_parameters as query};
use error::DaemonError;
use files::DockerFiles;
use futures::{StreamExt, TryStreamExt};
use helper_container::HelperContainer;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::OnceCell;
use transport::Transport;

/// Callers set their own deadlines; this one only bounds an upload of many gigabytes.
const LONGEST_REQUEST_SECONDS: u64 = 6 * 3600;
const DAEMON_START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// One `Docker` for each route, so that connections to it are reused.
pub struct DockerHosts {
    pub hosts: Hosts,
    process: String,
    daemons: Mutex<HashMap<Route, Docker>>,
}

impl DockerHosts {
    /// `process` is the ID of this provider process.
    pub fn new(hosts: Hosts, process: &str) -> Self {
        Self { hosts, process: process.into(), daemons: Mutex::default() }
    }

    pub fn get(&self, route: &Route) -> Docker {
        let connect = || Docker::new(self.hosts.get(route), &self.process);
        lock(&self.daemons).entry(route.clone()).or_insert_with(connect).clone()
    }
}

#[derive(Clone)]
pub struct Docker {
    host: Host,
    process: String,
    api: bollard::Docker,
    transport: Arc<Transport>,
    selinux: Arc<OnceCell<bool>>,
}

impl Docker {
    fn new(host: Host, process: &str) -> Self {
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
        Self {
            host,
            process: process.into(),
            api: api.expect("a custom transport needs no setup"),
            transport,
            selinux: Arc::default(),
        }
    }

    pub fn helper(&self, owner: &str, image: &str) -> Helper {
        Helper { owner: owner.into(), image: image.into(), process: self.process.clone() }
    }

    /// Keeps a `HostError` recognisable, and gives Docker's own words otherwise.
    fn explain(&self, error: Error) -> anyhow::Error {
        match error {
            Error::IOError { err } => err.downcast::<HostError>().map_or_else(Into::into, Into::into),
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                DaemonError { host: self.host.route.to_string(), message: message.trim().into() }.into()
            }
            Error::HyperResponseError { err } => {
                HostError::Unreachable(format!("the connection to Docker on {} was lost: {err}", self.host.route))
                    .into()
            }
            other => anyhow!("Docker on {} failed: {other}", self.host.route),
        }
    }

    /// Turns a 404 into None.
    fn optional<T>(&self, outcome: Result<T, Error>) -> Result<Option<T>> {
        match outcome {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.explain(error)),
        }
    }

    #[boxed]
    async fn create_from(&self, name: &str, body: api::ContainerCreateBody) -> Result<String> {
        let options = query::CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        Ok(self.api.create_container(Some(options), body).await.map_err(|error| self.explain(error))?.id)
    }

    #[boxed]
    async fn logs_since(&self, id: &str, since: i32, lines: usize) -> Result<String> {
        let tail = lines.to_string();
        let options = query::LogsOptions { stdout: true, stderr: true, since, tail, ..Default::default() };
        let lines = self.api.logs(id, Some(options)).map_ok(|output| output.to_string());
        lines.try_collect().await.map_err(|error| self.explain(error))
    }

    /// Sets the restart policy `unless-stopped`.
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

    /// The container without the variables, entrypoint and command that come from its image.
    pub async fn as_configured(&self, found: &InspectedContainer) -> Result<Container> {
        let image = self
            .optional(self.api.inspect_image(&found.image_id).await)?
            .and_then(|image| image.config)
            .unwrap_or_default();
        let mut container = Container { labels: Default::default(), rotate_logs: false, ..found.config.clone() };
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

    async fn has_selinux(&self) -> Result<bool> {
        let ask = async || {
            let info = self.api.info().await.map_err(|error| self.explain(error))?;
            anyhow::Ok(info.security_options.iter().flatten().any(|option| option.contains("name=selinux")))
        };
        self.selinux.get_or_try_init(ask).await.copied()
    }
}

#[async_trait]
impl Runtime for Docker {
    fn route(&self) -> &Route {
        &self.host.route
    }

    fn is_connected(&self) -> bool {
        self.host.is_connected()
    }

    fn unreachable_for(&self) -> Duration {
        self.host.unreachable_for()
    }

    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool> {
        Ok(self.host.port_is_open(address, port).await?)
    }

    fn files(&self, helper: Helper, mounted_in: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        Box::new(DockerFiles { docker: self.clone(), helper, mounted_in: mounted_in.cloned() })
    }

    fn clock(&self) -> Timestamp {
        self.transport.clock()
    }

    fn disconnect(&self) {
        self.transport.forget_connections();
        self.host.disconnect();
    }

    async fn reach(&self) -> Result<()> {
        self.host.reach().await?;
        let deadline = tokio::time::Instant::now() + self.host.time_limit().min(DAEMON_START_TIMEOUT);
        loop {
            let pinged = tokio::time::timeout(DAEMON_START_TIMEOUT, self.transport.version()).await;
            match pinged.unwrap_or_else(|_| {
                Err(HostError::Unreachable(format!("Docker on {} does not answer", self.host.route)))
            }) {
                Err(HostError::Unreachable(_)) if tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(DAEMON_START_TIMEOUT / 20).await
                }
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    async fn list(&self) -> Result<Vec<ListedContainer>> {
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

    async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>> {
        let Some(found) = self.optional(self.api.inspect_container(container, None).await)? else { return Ok(None) };
        let (state, host) = (found.state.clone().unwrap_or_default(), found.host_config.clone().unwrap_or_default());
        let status_text = state.status.map(|status| status.to_string()).unwrap_or_default();
        let policy = host.restart_policy.and_then(|policy| policy.name);
        let found = InspectedContainer {
            config: Container::from_api(&found),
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
            restarts_itself: matches!(
                policy,
                Some(api::RestartPolicyNameEnum::UNLESS_STOPPED | api::RestartPolicyNameEnum::ALWAYS)
            ),
            removes_itself: host.auto_remove.unwrap_or(false),
        };
        // Docker also matches a prefix of an ID, and a short name can be one by chance.
        Ok(Some(found).filter(|found| found.config.name == container || container.len() >= 12))
    }

    async fn create(&self, container: &Container) -> Result<String> {
        self.create_from(&container.name, container.to_api(true)).await
    }

    async fn create_once(&self, container: &Container) -> Result<String> {
        self.create_from(&container.name, container.to_api(false)).await
    }

    async fn start(&self, id: &str) -> Result<()> {
        self.api.start_container(id, None).await.map_err(|error| self.explain(error))
    }

    async fn resume(&self, found: &InspectedContainer) -> Result<()> {
        match found.status {
            RunState::Paused => self.api.unpause_container(&found.id).await.map_err(|error| self.explain(error)),
            _ => self.start(&found.id).await,
        }
    }

    async fn stop(&self, id: &str, grace: Duration) -> Result<()> {
        let options = query::StopContainerOptions { t: Some(grace.as_secs() as i32), ..Default::default() };
        self.optional(self.api.stop_container(id, Some(options)).await).map(drop)
    }

    async fn remove(&self, id: &str) -> Result<()> {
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

    async fn rename(&self, id: &str, name: &str) -> Result<()> {
        let options = query::RenameContainerOptions { name: name.into() };
        self.api.rename_container(id, options).await.map_err(|error| self.explain(error))
    }

    async fn logs(&self, id: &str, lines: usize) -> Result<String> {
        self.logs_since(id, 0, lines).await
    }

    async fn logs_of_last_run(&self, found: &InspectedContainer, lines: usize) -> Result<String> {
        let since = crate::support::parse_rfc3339(&found.started_at).and_then(|since| since.try_into().ok());
        self.logs_since(&found.id, since.unwrap_or(0).max(0), lines).await
    }

    async fn find_in_log(&self, found: &InspectedContainer, read: LineReader) -> Option<u64> {
        let since = crate::support::parse_rfc3339(&found.started_at)?.try_into().ok()?;
        let options = query::LogsOptions { stdout: true, stderr: true, since, ..Default::default() };
        let mut lines = self.api.logs(&found.id, Some(options)).boxed();
        loop {
            if let Some(value) = read(&lines.next().await?.ok()?.to_string()) {
                return Some(value);
            }
        }
    }

    async fn has_image(&self, image: &str) -> Result<bool> {
        Ok(self.optional(self.api.inspect_image(image).await)?.is_some())
    }

    async fn ensure_image(&self, image: &str, logins: &[RegistryAuth]) -> Result<String> {
        let id = async || anyhow::Ok(self.optional(self.api.inspect_image(image).await)?.and_then(|image| image.id));
        if let Some(id) = id().await? {
            return Ok(id);
        }
        let reference = ImageReference::parse(image);
        let login = logins.iter().find(|login| reference.is_from_registry(&login.address));
        let credentials = login.map(|login| bollard::auth::DockerCredentials {
            username: Some(login.username.clone()),
            password: Some(login.password.0.clone()),
            serveraddress: Some(login.address.clone()),
            ..Default::default()
        });
        // With no tag, Docker would pull them all.
        let from_image = Some(if reference.has_tag_or_digest() { image.to_owned() } else { format!("{image}:latest") });
        let options = query::CreateImageOptions { from_image, ..Default::default() };
        let pulled = self.api.create_image(Some(options), None, credentials).try_for_each(async |_| Ok(())).await;
        pulled.map_err(|error| {
            let cause = self.explain(error);
            let detail =
                format!("Cannot pull {image}. {cause}\nCheck image and version, and registry_auth if it is private.");
            UserError::new("The image cannot be pulled", detail)
        })?;
        id().await?.ok_or_else(|| anyhow!("the image {image} was removed right after it was pulled"))
    }

    async fn run(&self, container: &Container) -> Result<Finished> {
        let created = HelperContainer::open(self, &container.name, container.to_api(false)).await?;
        let finished = self.start_and_wait(&created.id).await;
        created.close().await?;
        finished
    }
}
