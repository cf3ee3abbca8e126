//! The `Runtime` for Docker and Podman: API calls to one host's daemon.

mod archive;
mod create;
mod error;
mod files;
mod helper_container;
mod inspect;
mod limits;
mod list;
mod mount_point;
mod podman;
mod rootless;
mod run;
mod socket;
mod stop;
mod transport;
mod unremoved;

pub use socket::Socket;

use super::{
    ByteStream, Container, Finished, Helper, HostFiles, ImageSource, InspectedContainer, LineReader, ListedContainer,
    LogStart, RunState, Runtime, RuntimeKind,
};
use crate::ssh::{Host, HostError, Route};
use crate::support::image::ImageReference;
use crate::support::{Timestamp, UserError, boxed};
use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use bollard::container::PathStatResponse;
use bollard::errors::Error;
use bollard::{models as api, query_parameters as query};
use error::DaemonError;
use files::DockerFiles;
use futures::{StreamExt, TryStreamExt};
use helper_container::HelperContainer;
use http::Method;
use http_body_util::BodyExt;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::OnceCell;
use transport::Transport;
use unremoved::Unremoved;

/// Callers set their own deadlines; this one only bounds an upload of many gigabytes.
const LONGEST_REQUEST_SECONDS: u64 = 6 * 3600;
const DAEMON_START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Clone)]
pub struct Docker {
    host: Host,
    /// Docker or Podman.
    engine: RuntimeKind,
    /// False for the plain containers of `flexkube_containers`, which get their image's settings unchanged.
    runs_etcd: bool,
    process: String,
    api: bollard::Docker,
    transport: Arc<Transport>,
    security_options: Arc<OnceCell<Vec<String>>>,
    unremoved: Arc<Unremoved>,
}

impl Docker {
    /// `process` is the ID of this provider process.
    pub(super) fn new(host: Host, engine: RuntimeKind, process: &str) -> Self {
        let transport = Arc::new(Transport::new(host.clone(), engine));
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
            engine,
            runs_etcd: false,
            process: process.into(),
            api: api.expect("a custom transport needs no setup"),
            transport,
            security_options: Arc::default(),
            unremoved: Arc::default(),
        }
    }

    pub(super) fn for_etcd(self) -> Self {
        Self { runs_etcd: true, ..self }
    }

    pub fn helper(&self, owner: &str, image: &str) -> Helper {
        Helper { owner: owner.into(), image: image.into(), runtime: self.engine, process: self.process.clone() }
    }

    /// Keeps a `HostError` recognisable, and gives Docker's own words otherwise.
    fn explain(&self, error: Error) -> anyhow::Error {
        match error {
            Error::IOError { err } => err.downcast::<HostError>().map_or_else(Into::into, Into::into),
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                self.daemon_error(&message)
            }
            Error::HyperResponseError { err } => HostError::Unreachable(format!(
                "the connection to {} on {} was lost: {err}",
                self.engine, self.host.route
            ))
            .into(),
            other => anyhow!("{} on {} failed: {other}", self.engine, self.host.route),
        }
    }

    /// Turns a 404 into None.
    fn optional<T>(&self, outcome: Result<T, Error>) -> Result<Option<T>> {
        match outcome {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.explain(error)),
        }
    }

    /// Sends JSON as it is, where bollard's types do not fit Podman. None for a 404 to a GET.
    #[boxed]
    async fn request(&self, method: Method, path: &str, body: Option<Value>) -> Result<Option<Value>> {
        let body = bollard::body_full(body.map(|body| body.to_string()).unwrap_or_default().into());
        let request = http::Request::builder().method(&method).uri(path).header("content-type", "application/json");
        let (head, body) = self.transport.send(request.body(body)?).await?.into_parts();
        let body = body.collect().await.map_err(|err| self.explain(Error::HyperResponseError { err }))?.to_bytes();
        let answer = serde_json::from_slice::<Value>(&body);
        if head.status == http::StatusCode::NOT_FOUND && method == Method::GET {
            return Ok(None);
        } else if head.status.is_success() {
            return Ok(Some(answer?));
        }
        let stated = answer.ok().and_then(|answer| answer["message"].as_str().map(String::from));
        Err(self.daemon_error(&stated.unwrap_or_else(|| String::from_utf8_lossy(&body).into())))
    }

    fn daemon_error(&self, message: &str) -> anyhow::Error {
        DaemonError { engine: self.engine, host: self.host.route.to_string(), message: message.trim().into() }.into()
    }

    async fn create_container(&self, container: &Container, restarts: bool) -> Result<String> {
        ensure!(
            container.runtime == self.engine,
            "the record does not name {} for {}",
            container.runtime,
            self.host.route
        );
        if self.engine == RuntimeKind::Podman {
            self.check_mount_sources(container).await?;
        }
        self.create_from(&container.name, self.creation_request(container, restarts).await?).await
    }

    async fn create_from(&self, name: &str, request: Value) -> Result<String> {
        let mut url = reqwest::Url::parse("http://docker/containers/create")?;
        url.query_pairs_mut().append_pair("name", name);
        let answer = self.request(Method::POST, url.as_str(), Some(request)).await;
        if answer.as_ref().is_err_and(|error| error.is::<HostError>()) {
            // The engine may have made the container all the same.
            self.unremoved.note(name);
        }
        let answer = answer?.unwrap_or_default();
        Ok(answer["Id"].as_str().context("the new container has no ID")?.into())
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
        let mut container = Container {
            labels: Default::default(),
            rotate_logs: false,
            host_options: Default::default(),
            unset_env: Default::default(),
            ..found.config.clone()
        };
        container.env.retain(|name, value| !image.env.iter().flatten().any(|pair| *pair == format!("{name}={value}")));
        if image.entrypoint.unwrap_or_default() == container.entrypoint {
            container.entrypoint.clear();
            if image.cmd.unwrap_or_default() == container.args {
                container.args.clear();
            }
        }
        Ok(container)
    }

    /// A small file that is part of the container, and not of the host. Empty if it is absent.
    pub async fn read_in_container(&self, id: &str, path: &str) -> Result<String> {
        let options = query::DownloadFromContainerOptions { path: path.into() };
        let chunks = self.api.download_from_container(id, Some(options)).try_collect::<Vec<_>>().await;
        let archive = self.optional(chunks)?.unwrap_or_default().concat();
        Ok(archive::unpack(&archive)?.remove("").map(|file| file.text()).unwrap_or_default())
    }

    async fn any_image(&self) -> Result<Option<String>> {
        let images =
            self.api.list_images(None::<query::ListImagesOptions>).await.map_err(|error| self.explain(error))?;
        Ok(images.into_iter().min_by_key(|image| image.size).map(|image| image.id))
    }

    async fn has_security_option(&self, name: &str) -> Result<bool> {
        let ask = async || {
            anyhow::Ok(self.api.info().await.map_err(|error| self.explain(error))?.security_options.unwrap_or_default())
        };
        Ok(self.security_options.get_or_try_init(ask).await?.iter().any(|option| option.contains(name)))
    }
}

/// In seconds since 1970, or zero if the container has never run.
fn start_time(found: &InspectedContainer) -> i32 {
    crate::support::parse_rfc3339(&found.started_at).and_then(|since| since.try_into().ok()).unwrap_or(0).max(0)
}

#[async_trait]
impl Runtime for Docker {
    fn route(&self) -> &Route {
        &self.host.route
    }

    fn is_connected(&self) -> bool {
        self.host.is_connected()
    }

    fn is_silent(&self) -> bool {
        self.host.is_silent()
    }

    fn unreachable_for(&self) -> Duration {
        self.host.unreachable_for()
    }

    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool> {
        Ok(self.host.port_is_open(address, port).await?)
    }

    fn files(&self, helper: Helper, mounted_in: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        match self.engine {
            RuntimeKind::Podman => Box::new(self.shell_files()),
            _ => Box::new(DockerFiles { docker: self.clone(), helper, mounted_in: mounted_in.cloned() }),
        }
    }

    fn clock(&self) -> Timestamp {
        self.transport.clock.now()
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
                Err(HostError::Unreachable(format!("{} on {} does not answer", self.engine, self.host.route)))
            }) {
                Err(HostError::Unreachable(_)) if tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(DAEMON_START_TIMEOUT / 20).await
                }
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    fn docker_socket(&self) -> Option<String> {
        self.transport.dialer.chosen_socket()
    }

    async fn check_directory(&self, helper: Helper, directory: &str) -> Result<()> {
        if self.is_rootless().await? { self.check_directory_is_shared(helper, directory).await } else { Ok(()) }
    }

    async fn apparent_peer_address(&self) -> Result<Option<String>> {
        if self.is_rootless().await? { self.bridge_gateway().await } else { Ok(None) }
    }

    async fn list(&self) -> Result<Vec<ListedContainer>> {
        self.list_without_abandoned_helpers().await
    }

    async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>> {
        match self.inspect_once(container).await? {
            Some(found) if self.engine == RuntimeKind::Podman => self.detect_crash_loop(found).await.map(Some),
            found => Ok(found),
        }
    }

    async fn create(&self, container: &Container) -> Result<String> {
        self.create_container(container, true).await
    }

    async fn create_once(&self, container: &Container) -> Result<String> {
        self.create_container(container, false).await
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
        self.stop_container(id, grace).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        if self.engine == RuntimeKind::Podman {
            // Podman would give the process ten seconds.
            self.stop(id, Duration::ZERO).await.ok();
        }
        let options = query::RemoveContainerOptions { force: true, ..Default::default() };
        match self.api.remove_container(id, Some(options)).await {
            // A removal that a killed run began is still going on.
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => {
                let removed = query::WaitContainerOptions { condition: "removed".into() };
                self.api.wait_container(id, Some(removed)).next().await;
                Ok(())
            }
            outcome => self.optional(outcome).map(drop).inspect_err(|_| self.unremoved.note(id)),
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
        self.logs_since(&found.id, start_time(found), lines).await
    }

    async fn stream_logs(&self, found: &InspectedContainer, start: LogStart, follow: bool) -> Result<ByteStream> {
        let (since, tail) = match start {
            LogStart::LastLines(lines) => (0, lines.to_string()),
            LogStart::CurrentRun => (start_time(found), "all".into()),
        };
        let options = query::LogsOptions { stdout: true, stderr: true, since, tail, follow, ..Default::default() };
        let (chunks, docker) = (self.api.logs(&found.id, Some(options)), self.clone());
        let chunks = chunks.map_ok(|output| output.into_bytes());
        Ok(chunks.map_err(move |error| std::io::Error::other(docker.explain(error))).boxed())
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

    async fn has_image(&self, image: &ImageSource) -> Result<bool> {
        Ok(self.optional(self.api.inspect_image(&image.name).await)?.is_some())
    }

    async fn ensure_image(&self, source: &ImageSource) -> Result<String> {
        let (image, logins) = (source.name.as_str(), &source.logins);
        if self.engine == RuntimeKind::Podman {
            self.check_containers_return_after_a_reboot().await?;
        }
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
        let created =
            HelperContainer::open(self, &container.name, self.creation_request(container, false).await?).await?;
        let finished = self.start_and_wait(&created.id).await;
        created.close().await?;
        finished
    }
}
