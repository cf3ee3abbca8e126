//! Asks members for their status, over connections that are kept from one inventory to the next.

use crate::cluster::Actor;
use crate::cluster::config::{LOGIN_VALIDITY, flags};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Answer;
use crate::env::{Env, Network};
use crate::etcd::auth::ROOT;
use crate::etcd::{ConnectionFailure, Etcd, Url};
use crate::pki::{Certificate, Identity};
use crate::ssh::{HostError, Route};
use crate::support::{Timestamp, boxed, lock};
use anyhow::{Context, Result, anyhow};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

/// A member without a quorum accepts connections and never answers.
pub const ETCD_TIMEOUT: Duration = Duration::from_secs(3);
/// It comes on top of the wait for an unreachable host.
const RELAY_TIMEOUT: Duration = Duration::from_millis(1500);

/// Every way that might lead to one member, the likeliest first.
#[derive(Clone)]
pub struct ConnectOptions {
    /// The host from which to connect.
    pub from: Route,
    pub urls: Vec<Url>,
    /// The member's certificate must lead to one of these.
    pub anchors: Vec<Certificate>,
    pub logins: Vec<Identity>,
}

impl ConnectOptions {
    /// The running container may still have the addresses and certificates of any earlier apply. `from_hosts` are the CAs and
    /// client certificates in key files.
    pub fn new(actor: &Actor, inspection: &Inspection, from_hosts: &[Identity], now: Timestamp) -> Self {
        let container = inspection.container.as_ref().map(|container| &container.config);
        let settings = container.map(|container| flags::parse(&container.args)).unwrap_or_default();
        let is_on_host_network = container.is_some_and(|container| container.network_mode.as_deref() == Some("host"));
        let lists = [
            settings.get("listen-client-urls").filter(|_| is_on_host_network),
            settings.get("advertise-client-urls"),
            Some(&inspection.entry.client_url),
        ];
        let mut urls: Vec<Url> = vec![];
        for url in
            lists.into_iter().flatten().flat_map(|list| list.split(',')).filter_map(Url::parse).map(Url::dialable)
        {
            if !urls.contains(&url) {
                urls.push(url);
            }
        }
        let files = &inspection.files;
        let on_host = files.ca_file.iter().chain(files.identities().map(Identity::certificate));
        let fallbacks = inspection.record().map(|record| actor.fallback_logins(record)).unwrap_or_default();
        // etcd judges dates by its own host's clock.
        let clock = if inspection.clock == 0 { now } else { inspection.clock };
        let login_from = |found: &Identity| match found.certificate().profile.ca {
            true => Identity::new_client(ROOT, found, (clock, LOGIN_VALIDITY)).ok(),
            false => Some(found.clone()).filter(|root| !root.certificate().expired(clock)),
        };
        let logins = actor.logins(now).into_iter().chain(from_hosts.iter().filter_map(login_from));
        Self {
            from: actor.route_to(&inspection.entry),
            urls,
            anchors: actor.cas().into_values().chain(on_host.cloned()).collect(),
            logins: logins.chain(fallbacks).chain(files.identities().cloned()).collect(),
        }
    }

    /// Tries each URL and each login until the member answers.
    pub async fn open(&self, network: &dyn Network) -> Result<Etcd> {
        let mut failure = anyhow!("it has no client URL");
        for url in &self.urls {
            let is_anonymous = url.plain || self.logins.is_empty();
            let logins: Vec<_> = if is_anonymous { vec![None] } else { self.logins.iter().map(Some).collect() };
            for login in logins {
                let error = match network.connect(&self.from, url, &self.anchors, login).await {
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
}

#[derive(Clone)]
enum Connection {
    Open(Etcd),
    /// It is being tried in the background, and nobody waits for it.
    Retrying,
    Failed,
}

#[derive(Clone)]
pub struct Connections {
    env: Arc<dyn Env>,
    network: Arc<dyn Network>,
    by_peer_url: Arc<Mutex<BTreeMap<String, Connection>>>,
}

impl Connections {
    pub(super) fn new(env: Arc<dyn Env>, network: Arc<dyn Network>) -> Self {
        Self { env, network, by_peer_url: Arc::default() }
    }

    /// Uses the open connection, and `options` only if there is none or it has broken.
    pub async fn ask(
        &self,
        peer_url: &str,
        options: impl FnOnce() -> ConnectOptions,
        time_limit: Duration,
    ) -> Result<Answer> {
        if let Some(etcd) = self.get(peer_url) {
            match answer_of(etcd, time_limit).await.inspect_err(|_| self.close(peer_url)) {
                Err(error) if !error.is::<Elapsed>() => {}
                outcome => return outcome,
            }
        }
        answer_of(self.open(peer_url, &options(), time_limit).await?, time_limit).await
    }

    #[boxed]
    pub(super) async fn open(&self, peer_url: &str, options: &ConnectOptions, time_limit: Duration) -> Result<Etcd> {
        let etcd = timeout(time_limit, options.open(&*self.network)).await.context("it does not answer")??;
        self.set(peer_url, Connection::Open(etcd.clone()));
        Ok(etcd)
    }

    /// For a member that is asked through another's host. One that has failed to answer holds up no inventory again.
    pub(super) async fn ask_through_relay(&self, peer_url: &str, options: ConnectOptions) -> Option<Answer> {
        let connection = lock(&self.by_peer_url).get(peer_url).cloned();
        match connection {
            Some(Connection::Retrying) => None,
            Some(Connection::Failed) => {
                self.set(peer_url, Connection::Retrying);
                let (connections, peer_url) = (self.clone(), peer_url.to_owned());
                self.env.spawn(Box::pin(async move {
                    if connections.open(&peer_url, &options, ETCD_TIMEOUT).await.is_err() {
                        connections.set(&peer_url, Connection::Failed);
                    }
                }));
                None
            }
            _ => self
                .ask(peer_url, || options, RELAY_TIMEOUT)
                .await
                .inspect_err(|_| self.set(peer_url, Connection::Failed))
                .ok(),
        }
    }

    /// No inventory waits to ask this member through another host.
    pub(super) fn note_failure(&self, peer_url: &str) {
        self.set(peer_url, Connection::Failed);
    }

    fn set(&self, peer_url: &str, connection: Connection) {
        lock(&self.by_peer_url).insert(peer_url.into(), connection);
    }

    pub fn get(&self, peer_url: &str) -> Option<Etcd> {
        lock(&self.by_peer_url).get(peer_url)?.if_open()
    }

    pub fn all_open(&self) -> Vec<Etcd> {
        lock(&self.by_peer_url).values().filter_map(Connection::if_open).collect()
    }

    pub fn close(&self, peer_url: &str) {
        lock(&self.by_peer_url).remove(peer_url);
    }
}

impl Connection {
    fn if_open(&self) -> Option<Etcd> {
        if let Self::Open(etcd) = self { Some(etcd.clone()) } else { None }
    }
}

async fn answer_of(etcd: Etcd, time_limit: Duration) -> Result<Answer> {
    let (status, member_list) = etcd.status(time_limit).await?;
    Ok(Answer { status, member_list })
}
