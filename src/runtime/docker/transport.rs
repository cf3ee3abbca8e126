//! Carries Docker's HTTP over a host's streams.

use super::socket::Dialer;
use crate::runtime::RuntimeKind;
use crate::runtime::clock::HostClock;
use crate::ssh::{Host, HostError};
use crate::support::lock;
use anyhow::Result;
use bollard::BollardRequest;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;
use tokio::sync::OnceCell;

/// A relayed connection takes one of the few sessions that sshd allows, so it is not kept for long.
const RELAY_IDLE_TIME: Duration = Duration::from_secs(1);

type Body = <BollardRequest as HasBody>::Body;
/// With when it was last used.
type Connection = (SendRequest<Body>, Instant);

/// Names bollard's body type, which it does not export.
pub trait HasBody {
    type Body;
}
impl<B> HasBody for Request<B> {
    type Body = B;
}

pub(super) struct Transport {
    host: Host,
    pub dialer: Dialer,
    /// Connections that are idle, or will be once their response has been read.
    connections: Arc<Mutex<Vec<Connection>>>,
    version: OnceCell<String>,
    pub clock: HostClock,
}

impl Transport {
    pub fn new(host: Host, engine: RuntimeKind) -> Self {
        let dialer = Dialer::new(host.clone(), engine);
        Self { host, dialer, connections: Arc::default(), version: OnceCell::new(), clock: HostClock::default() }
    }

    pub async fn send(&self, mut request: BollardRequest) -> Result<Response<Incoming>, HostError> {
        let version = self.version().await?;
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        // With a custom transport, bollard leaves the API version out of the path.
        *request.uri_mut() = format!("/v{version}{path}").parse().map_err(|error| self.unreachable(&error))?;
        let (call, started) = (format!("{} {}", request.method(), request.uri().path()), Instant::now());
        let response = self.exchange(request).await;
        tracing::trace!("{}: {call} took {:.0?}", self.host.route, started.elapsed());
        response
    }

    /// The newest API version that both sides know.
    pub async fn version(&self) -> Result<&String, HostError> {
        self.version.get_or_try_init(|| self.negotiate()).await
    }

    fn note_date(&self, response: &Response<Incoming>) {
        let date = response.headers().get(http::header::DATE).and_then(|header| header.to_str().ok());
        if let Some(date) = date.and_then(|text| OffsetDateTime::parse(text, &Rfc2822).ok()) {
            self.clock.note(date.unix_timestamp());
        }
    }

    async fn negotiate(&self) -> Result<String, HostError> {
        let ping = Request::get("/_ping")
            .body(bollard::body_full(bytes::Bytes::new()))
            .map_err(|error| self.unreachable(&error))?;
        // An inventory goes on with two requests at once, so the second connection is opened meanwhile.
        let open_spare = async {
            if self.host.route.ssh.is_some()
                && let Ok(spare) = self.connect().await
            {
                lock(&self.connections).push((spare, Instant::now()));
            }
        };
        let response = match self.dialer.is_relayed() {
            true => self.exchange(ping).await?,
            false => tokio::join!(self.exchange(ping), open_spare).0?,
        };
        let stated = response.headers().get("api-version").and_then(|header| header.to_str().ok()?.split_once('.'));
        let daemon_version = stated.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        http_body_util::BodyExt::collect(response.into_body()).await.ok();
        let client_version = (bollard::API_DEFAULT_VERSION.major_version, bollard::API_DEFAULT_VERSION.minor_version);
        let (major, minor) =
            daemon_version.ok_or_else(|| self.unreachable(&"it gives no API version"))?.min(client_version);
        Ok(format!("{major}.{minor}"))
    }

    async fn exchange(&self, mut request: BollardRequest) -> Result<Response<Incoming>, HostError> {
        request.headers_mut().insert(http::header::HOST, http::HeaderValue::from_static("docker"));
        let idle = {
            let mut connections = lock(&self.connections);
            connections.retain(|(connection, _)| !connection.is_closed());
            let ready = connections.iter().position(|(connection, _)| connection.is_ready());
            ready.map(|index| connections.swap_remove(index).0)
        };
        let mut connection = match idle.filter(|_| self.host.is_connected()) {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let response = connection.send_request(request).await.map_err(|error| self.unreachable(&error))?;
        self.note_date(&response);
        lock(&self.connections).push((connection, Instant::now()));
        if self.dialer.is_relayed() {
            let connections = self.connections.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RELAY_IDLE_TIME).await;
                lock(&connections).retain(|(_, used)| used.elapsed() < RELAY_IDLE_TIME);
            });
        }
        Ok(response)
    }

    async fn connect(&self) -> Result<SendRequest<Body>, HostError> {
        let handshake = http1::handshake(TokioIo::new(self.dialer.dial().await?));
        let (sender, driver) = handshake.await.map_err(|error| self.unreachable(&error))?;
        tokio::spawn(driver);
        Ok(sender)
    }

    fn unreachable(&self, cause: &dyn std::fmt::Display) -> HostError {
        let engine = self.dialer.engine;
        let advice = match self.dialer.is_relayed() {
            true => format!(". Check that `sudo {} system dial-stdio` works there", engine.name()),
            false => String::new(),
        };
        HostError::Unreachable(format!("{engine} on {} does not answer: {cause}{advice}", self.host.route))
    }

    pub fn forget_connections(&self) {
        lock(&self.connections).clear();
    }
}
