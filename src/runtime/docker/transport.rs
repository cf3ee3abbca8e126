//! Carries Docker's HTTP over a host's streams.

use crate::ssh::{Host, HostError, Stream};
use crate::support::{Timestamp, lock, now, split_authority};
use anyhow::Result;
use bollard::BollardRequest;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;
use tokio::sync::OnceCell;

/// In seconds. The Date header has whole seconds, and an answer takes time to arrive.
const CLOCK_PRECISION: i64 = 5;

type Body = <BollardRequest as HasBody>::Body;
/// Names bollard's body type, which it does not export.
pub trait HasBody {
    type Body;
}
impl<B> HasBody for Request<B> {
    type Body = B;
}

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

pub struct Transport {
    host: Host,
    /// Connections that are idle, or will be once their response has been read.
    connections: Mutex<Vec<SendRequest<Body>>>,
    version: OnceCell<String>,
    /// How many seconds the host's clock is ahead of the local clock.
    clock_offset: AtomicI64,
}

impl Transport {
    pub fn new(host: Host) -> Self {
        Self { host, connections: Mutex::default(), version: OnceCell::new(), clock_offset: AtomicI64::new(0) }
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

    /// The time on the host, according to its last response.
    pub fn clock(&self) -> Timestamp {
        now() + self.clock_offset.load(Ordering::Relaxed)
    }

    fn update_clock_offset(&self, response: &Response<Incoming>) {
        let date = response.headers().get(http::header::DATE).and_then(|header| header.to_str().ok());
        if let Some(date) = date.and_then(|text| OffsetDateTime::parse(text, &Rfc2822).ok()) {
            let offset = date.unix_timestamp() - now();
            self.clock_offset.store(if offset.abs() > CLOCK_PRECISION { offset } else { 0 }, Ordering::Relaxed);
        }
    }

    async fn negotiate(&self) -> Result<String, HostError> {
        let ping = Request::get("/_ping")
            .body(bollard::body_full(bytes::Bytes::new()))
            .map_err(|error| self.unreachable(&error))?;
        let response = self.exchange(ping).await?;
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
            connections.retain(|connection| !connection.is_closed());
            connections.iter().position(SendRequest::is_ready).map(|index| connections.swap_remove(index))
        };
        let mut connection = match idle.filter(|_| self.host.is_connected()) {
            Some(connection) => connection,
            None => {
                let (sender, driver) =
                    http1::handshake(TokioIo::new(self.dial().await?)).await.map_err(|e| self.unreachable(&e))?;
                tokio::spawn(driver);
                sender
            }
        };
        let response = connection.send_request(request).await.map_err(|error| self.unreachable(&error))?;
        self.update_clock_offset(&response);
        lock(&self.connections).push(connection);
        Ok(response)
    }

    async fn dial(&self) -> Result<Box<dyn Stream>, HostError> {
        let route = &self.host.route;
        let local = || std::env::var("DOCKER_HOST").ok().filter(|url| route.ssh.is_none() && !url.is_empty());
        let url = route.docker.clone().or_else(local).unwrap_or(Socket::DEFAULT.into());
        match Socket::parse(&url).map_err(HostError::Denied)? {
            Socket::Unix(path) => self.host.unix(&path).await,
            Socket::Tcp(address, port) => self.host.tcp(&address, port).await,
        }
    }

    fn unreachable(&self, cause: &dyn std::fmt::Display) -> HostError {
        HostError::Unreachable(format!("Docker on {} does not answer: {cause}", self.host.route))
    }

    pub fn forget_connections(&self) {
        lock(&self.connections).clear();
    }
}
