//! A connection to one member, tunnelled through a host.

use super::{ConnectionFailure, EndpointStatus, Peer, Version};
use crate::pki::{Certificate, Chain, Identity};
use crate::ssh::{Host, HostError, Stream};
use crate::support::tls::{self, Pin};
use crate::support::{boxed, is_unspecified, split_authority};
use anyhow::{Context, Result, anyhow};
use etcd_client::{Client, GetOptions};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

/// Large enough that a snapshot is not held up by round trips.
const WINDOW_BYTES: u32 = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Url {
    pub plain: bool,
    pub host: String,
    pub port: u16,
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").filter(|(scheme, _)| matches!(*scheme, "http" | "https"))?;
        let (host, port) = split_authority(rest.trim_end_matches('/'))?;
        Some(Self { plain: scheme == "http", host: host.into(), port: port? })
    }

    /// Where to connect to a listener at this URL, from its own host.
    pub fn dialable(mut self) -> Self {
        if is_unspecified(&self.host) {
            self.host = "127.0.0.1".into();
        }
        self
    }
}

#[derive(Clone)]
pub struct Etcd {
    pub client: Client,
}

impl Etcd {
    /// The member must show a certificate from one of `anchors`. Its dates and names are not checked: we come to renew
    /// expired ones, and the host that we dial from has already proved who it is.
    pub async fn connect(host: &Host, url: &Url, anchors: &[Certificate], login: Option<&Identity>) -> Result<Self> {
        let anchors = anchors.to_vec();
        let vouched = Pin::new(move |presented| {
            let chain = Chain::of(presented.iter().filter_map(|der| Certificate::from_der(der).ok()));
            chain.is_some_and(|chain| anchors.iter().any(|anchor| chain.leads_to(anchor)))
        });
        let (connector, host, url) = (tls_connector(vouched, login, b"h2")?, host.clone(), url.clone());
        let dial = move || {
            let (connector, host, url) = (connector.clone(), host.clone(), url.clone());
            async move {
                let stream = host.tcp(&url.host, url.port).await?;
                let name = ServerName::from(Ipv4Addr::LOCALHOST);
                let stream: Box<dyn Stream> = if url.plain {
                    stream
                } else {
                    Box::new(connector.connect(name, stream).await.map_err(explain_tls)?)
                };
                anyhow::Ok(TokioIo::new(stream))
            }
        };
        // The first connection is made here, where its error still has a type.
        let mut first = Some(dial().await?);
        let connector = tower::service_fn(move |_| {
            let (first, again) = (first.take(), dial());
            async move { if let Some(first) = first { Ok(first) } else { again.await } }
        });
        let endpoint = tonic::transport::Endpoint::from_static("http://etcd")
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .http2_keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(10));
        let channel = etcd_client::Channel::Tonic(endpoint.connect_with_connector_lazy(connector));
        Ok(Self { client: Client::from_channel(channel, None).await? })
    }

    /// Tries each URL and each login until the member answers.
    #[boxed]
    pub async fn find(host: &Host, urls: &[Url], anchors: &[Certificate], logins: &[Identity]) -> Result<Self> {
        let mut failure = anyhow!("it has no client URL");
        for url in urls {
            for login in logins
                .iter()
                .map(Some)
                .filter(|_| !url.plain)
                .chain([None].into_iter().filter(|_| url.plain || logins.is_empty()))
            {
                let attempt = async {
                    let mut etcd = Self::connect(host, url, anchors, login).await?;
                    // Where this call needs the role root, etcd looks the certificate's CN up first.
                    etcd.client.status().await.map_err(explain).map_err(|error| {
                        match says(&error, "user name not found") {
                            true => error.context(ConnectionFailure::PermissionDenied),
                            false => error,
                        }
                    })?;
                    anyhow::Ok(etcd)
                };
                let error = match attempt.await {
                    Ok(etcd) => return Ok(etcd),
                    Err(error) => error,
                };
                let is_closed = matches!(error.downcast_ref(), Some(HostError::Closed(_)));
                if error.is::<HostError>() && !is_closed {
                    return Err(error);
                }
                // What etcd itself said tells more than a later URL that is closed, or a connection that is reset.
                if error.is::<ConnectionFailure>() || !failure.is::<ConnectionFailure>() {
                    failure = error;
                }
                if is_closed {
                    break;
                }
            }
        }
        Err(failure)
    }

    /// The member list comes only after a linearizable read, so it is as new as anything that a quorum has agreed on.
    #[boxed]
    pub async fn endpoint_status(&self, time_limit: Duration) -> Result<(EndpointStatus, Option<Vec<Peer>>)> {
        let member_list = async {
            let mut client = self.client.clone();
            // An election fails the reads that were waiting for it.
            while let Err(error) = client.get("health", Some(GetOptions::new().with_count_only())).await {
                if !error.to_string().contains("leader changed") {
                    return Err(error);
                }
            }
            client.member_list().await
        };
        let mut client = self.client.clone();
        let (status, member_list) =
            tokio::join!(timeout(time_limit, client.status()), timeout(time_limit, member_list));
        let status = status.context("it does not answer")?.map_err(explain)?;
        let header = status.header().context("its answer has no header")?;
        let peer = |member: &etcd_client::Member| Peer {
            id: member.id(),
            name: member.name().into(),
            peer_url: member.peer_urls().join(","),
            client_url: member.client_urls().first().cloned(),
            learner: member.is_learner(),
        };
        let member_list: Option<Vec<_>> = match member_list.map(|answer| answer.map_err(explain)) {
            Ok(Ok(list)) => Some(list.members().iter().map(peer).collect()),
            Ok(Err(error)) if error.is::<ConnectionFailure>() => return Err(error),
            _ => None,
        };
        let endpoint_status = EndpointStatus {
            id: header.member_id(),
            cluster_id: header.cluster_id(),
            leader: status.leader(),
            serving: member_list.is_some(),
            applied: status.raft_applied_index(),
            revision: header.revision(),
            version: Version::parse(status.version()).unwrap_or_default(),
            db_size: status.db_size(),
            db_in_use: status.raft_used_db_size(),
            alarms: status
                .errors()
                .iter()
                .filter_map(|error| Some(error.split_once("alarm:")?.1.trim().to_owned()))
                .collect(),
        };
        Ok((endpoint_status, member_list))
    }

    /// A lease goes through the log like any write, and leaves no key and no revision behind.
    pub async fn take_a_write(&self) -> Result<()> {
        let mut client = self.client.clone();
        let lease = client.lease_grant(5, None).await.map_err(explain)?;
        client.lease_revoke(lease.id()).await.map(drop).map_err(explain)
    }

    /// etcd 3.4 has no call for this, so the answer is read from how a login fails.
    pub async fn auth_is_on(&self) -> Result<bool> {
        match self.client.auth_client().authenticate(String::new(), String::new()).await.map_err(explain) {
            Err(error) if says(&error, "not enabled") => Ok(false),
            Err(error) if !says(&error, "authentication failed") => Err(error),
            _ => Ok(true),
        }
    }
}

/// `verifier` decides on the member's certificate, and `protocol` is an ALPN name.
pub(super) fn tls_connector(verifier: Pin, login: Option<&Identity>, protocol: &[u8]) -> Result<TlsConnector> {
    let builder = rustls::ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match login {
        Some(login) => {
            let chain = login.chain.iter().map(|certificate| certificate.der.clone().into()).collect();
            builder.with_client_auth_cert(chain, login.key.der())?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.to_vec()];
    Ok(Arc::new(config).into())
}

/// etcd's own words, without the transport's. A refusal to let us in can be downcast to a `ConnectionFailure`.
pub fn explain(error: etcd_client::Error) -> anyhow::Error {
    let etcd_client::Error::GRpcStatus(status) = error else { return error.into() };
    let message = match std::error::Error::source(&status) {
        Some(source) => format!("the connection failed: {}", anyhow::Chain::new(source).last().unwrap_or(source)),
        None => status.message().to_owned(),
    };
    classified(message)
}

fn explain_tls(error: std::io::Error) -> anyhow::Error {
    classified(format!("the TLS handshake failed: {error}"))
}

/// HTTP/2 passes a TLS alert on as text only.
fn classified(message: String) -> anyhow::Error {
    let alert = message.split_once("received fatal alert: ").map(|(_, alert)| alert);
    let failure = match alert {
        Some(alert) if alert.starts_with("InternalError") => ConnectionFailure::CannotLoadCertificate,
        Some(alert) if alert.contains("Certificate") || alert.contains("CA") => ConnectionFailure::CertificateRejected,
        None if ["etcdserver: permission denied", "etcdserver: user name is empty"].contains(&message.as_str()) => {
            ConnectionFailure::PermissionDenied
        }
        _ => return anyhow!(message),
    };
    anyhow!(message).context(failure)
}

pub fn says(error: &anyhow::Error, words: &str) -> bool {
    format!("{error:#}").contains(words)
}
