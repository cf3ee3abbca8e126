//! A connection to one member, tunnelled through a host.

use super::error::{explain, explain_tls, says};
use super::{Alarm, ConnectionFailure, EndpointStatus, EtcdApi, KeyHash, LeaseGrant, Peer, Url, Version, auth};
use crate::pki::{Certificate, Chain, Identity};
use crate::ssh::{Host, Stream};
use crate::support::boxed;
use crate::support::tls::{self, Pin};
use anyhow::{Context, Result};
use async_trait::async_trait;
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Client, CompactionOptions, DowngradeOptions, GetOptions, LeaseGrantOptions,
    MemberAddOptions,
};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

/// Large enough that a snapshot is not held up by round trips.
const WINDOW_BYTES: u32 = 4 << 20;

pub struct GrpcClient {
    client: Client,
}

impl GrpcClient {
    /// The member must show a certificate from one of `anchors`. Its dates and names are not checked: the provider
    /// must reach members to renew expired certificates, and SSH has already authenticated the host.
    #[boxed]
    pub async fn connect(host: &Host, url: &Url, anchors: &[Certificate], login: Option<&Identity>) -> Result<Self> {
        let anchors = anchors.to_vec();
        let verifier = Pin::new(move |presented| {
            let chain = Chain::of(presented.iter().filter_map(|der| Certificate::from_der(der).ok()));
            chain.is_some_and(|chain| anchors.iter().any(|anchor| chain.leads_to(anchor)))
        });
        let (connector, host, url) = (tls_connector(verifier, login, b"h2")?, host.clone(), url.clone());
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
        let mut client = Client::from_channel(channel, None).await?;
        // etcd checks the client's certificate only after the handshake, so it takes a call to show that it was
        // accepted.
        match client.status().await.map_err(explain) {
            // Where this call needs the role root, etcd looks the certificate's CN up first.
            Err(error) if says(&error, "user name not found") => {
                Err(error.context(ConnectionFailure::PermissionDenied))
            }
            answer => answer.map(|_| Self { client }),
        }
    }
}

#[async_trait]
impl EtcdApi for GrpcClient {
    async fn status(&self, time_limit: Duration) -> Result<(EndpointStatus, Option<Vec<Peer>>)> {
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
            storage_version: Version::parse(status.storage_version()),
            downgrade_target: (status.downgrade_info().filter(|downgrade| downgrade.enabled()))
                .and_then(|downgrade| Version::parse(downgrade.target_version())),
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
    async fn commit_empty_write(&self) -> Result<()> {
        let mut client = self.client.clone();
        let lease = client.lease_grant(5, None).await.map_err(explain)?;
        client.lease_revoke(lease.id()).await.map(drop).map_err(explain)
    }

    async fn auth_is_on(&self) -> Result<bool> {
        auth::is_enabled(&self.client).await
    }

    async fn add_learner(&self, peer_url: &str) -> Result<()> {
        let as_learner = MemberAddOptions::new().with_is_learner();
        self.client.clone().member_add([peer_url], Some(as_learner)).await.map(drop).map_err(explain)
    }

    async fn promote(&self, member_id: u64) -> Result<()> {
        self.client.clone().member_promote(member_id).await.map(drop).map_err(explain)
    }

    async fn move_leader(&self, member_id: u64) -> Result<()> {
        self.client.clone().move_leader(member_id).await.map(drop).map_err(explain)
    }

    async fn remove_member(&self, member_id: u64) -> Result<()> {
        self.client.clone().member_remove(member_id).await.map(drop).map_err(explain)
    }

    async fn disarm(&self, alarm: Alarm) -> Result<()> {
        let kind = match alarm {
            Alarm::NoSpace => AlarmType::Nospace,
            Alarm::Corrupt => AlarmType::Corrupt,
        };
        let mut client = self.client.clone();
        let raised = client.alarm(AlarmAction::Get, AlarmType::None, None).await.map_err(explain)?;
        for alarm in raised.alarms().iter().filter(|alarm| alarm.alarm() == kind) {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member_id());
            client.alarm(AlarmAction::Deactivate, kind, Some(options)).await.map_err(explain)?;
        }
        Ok(())
    }

    async fn hash_keys(&self, revision: Option<i64>) -> Result<KeyHash> {
        match self.client.clone().hash_kv(revision.unwrap_or(0)).await.map_err(explain) {
            Ok(answer) => Ok(KeyHash::Hash {
                revision: revision.unwrap_or(answer.header().context("its answer has no header")?.revision()),
                compact_revision: answer.compact_version(),
                hash: answer.hash(),
            }),
            Err(error) if says(&error, "future revision") => Ok(KeyHash::FutureRevision),
            Err(error) if says(&error, "has been compacted") => Ok(KeyHash::Compacted),
            Err(error) => Err(error),
        }
    }

    async fn set_auth(&self, on: bool) -> Result<()> {
        auth::set_enabled(&self.client, on).await
    }

    async fn enable_downgrade(&self, to: Version) -> Result<()> {
        let (mut client, target) = (self.client.maintenance_client(), to.minor_text());
        client.downgrade(DowngradeOptions::Validate(target.clone())).await.map_err(explain)?;
        client.downgrade(DowngradeOptions::Enable(target)).await.map(drop).map_err(explain)
    }

    async fn cancel_downgrade(&self) -> Result<()> {
        self.client.maintenance_client().downgrade(DowngradeOptions::Cancel).await.map(drop).map_err(explain)
    }

    async fn defragment(&self) -> Result<()> {
        self.client.clone().defragment().await.map(drop).map_err(explain)
    }

    async fn grant_lease(&self, id: i64, time_to_live: Duration) -> Result<LeaseGrant> {
        let options = LeaseGrantOptions::new().with_id(id);
        match self.client.clone().lease_grant(time_to_live.as_secs() as i64, Some(options)).await.map_err(explain) {
            Err(error) if says(&error, "already exists") => Ok(LeaseGrant::AlreadyExists),
            answer => answer.map(|_| LeaseGrant::Granted),
        }
    }

    async fn renew_lease(&self, id: i64) -> Result<()> {
        self.client.clone().lease_keep_alive(id).await.map(drop).map_err(explain)
    }

    async fn revoke_lease(&self, id: i64) -> Result<()> {
        self.client.clone().lease_revoke(id).await.map(drop).map_err(explain)
    }

    fn client(&self) -> Result<Client> {
        Ok(self.client.clone())
    }
}

/// Drops the history before `revision` on all members, and returns once this one has freed its pages.
pub async fn compact(client: &Client, revision: i64) -> Result<()> {
    match client.clone().compact(revision, Some(CompactionOptions::new().with_physical())).await.map_err(explain) {
        Err(error) if says(&error, "has been compacted") => Ok(()),
        answer => answer.map(drop),
    }
}

/// `verifier` decides on the member's certificate, and `protocol` is an ALPN name.
pub(super) fn tls_connector(verifier: Pin, login: Option<&Identity>, protocol: &[u8]) -> Result<TlsConnector> {
    let builder = rustls::ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match login {
        Some(login) => {
            let chain = login.chain.iter().map(|certificate| certificate.der.clone().into()).collect();
            builder.with_client_auth_cert(chain, login.key.der()?)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.to_vec()];
    Ok(Arc::new(config).into())
}
