//! Asks members how they are, over connections that are kept from one look to the next.

use super::Inspection;
use crate::cluster::Actor;
use crate::cluster::config::flags;
use crate::cluster::record::Entry;
use crate::etcd::{EndpointStatus, Etcd, Peer, Url};
use crate::pki::{Certificate, Identity};
use crate::ssh::Host;
use crate::support::{boxed, lock, now};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A member without a quorum accepts connections and never answers.
pub const ETCD_TIMEOUT: Duration = Duration::from_secs(3);
/// Comes on top of the wait for a dead host.
const RELAY_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub struct Answer {
    pub etcd: Etcd,
    pub status: EndpointStatus,
    pub member_list: Option<Vec<Peer>>,
}

/// How to get in.
#[derive(Clone)]
pub struct ConnectOptions {
    pub host: Host,
    pub urls: Vec<Url>,
    pub anchors: Vec<Certificate>,
    pub logins: Vec<Identity>,
}

impl ConnectOptions {
    /// The running container may still have the addresses and certificates of any earlier apply.
    pub fn new(host: &Host, actor: &Actor, entry: &Entry, inspection: &Inspection) -> Self {
        let container = inspection.found.as_ref().map(|found| &found.container);
        let running = container.map(|container| flags::parse(&container.args)).unwrap_or_default();
        let on_host_network = container.is_some_and(|container| container.network_mode.as_deref() == Some("host"));
        let stated = [
            running.get("listen-client-urls").filter(|_| on_host_network),
            running.get("advertise-client-urls"),
            Some(&entry.client_url),
        ];
        let mut urls: Vec<Url> = vec![];
        for url in
            stated.into_iter().flatten().flat_map(|list| list.split(',')).filter_map(Url::parse).map(Url::dialable)
        {
            if !urls.contains(&url) {
                urls.push(url);
            }
        }
        let own: Vec<_> = inspection.identities(entry).into_iter().flatten().collect();
        let anchors = actor
            .cas()
            .into_values()
            .chain(inspection.ca_file(entry))
            .chain(own.iter().map(|own| own.certificate().clone()));
        let fallbacks =
            inspection.record().ok().flatten().map(|record| actor.fallback_logins(&record)).unwrap_or_default();
        Self {
            host: host.clone(),
            urls,
            anchors: anchors.collect(),
            logins: actor.logins(now()).into_iter().chain(fallbacks).chain(own.clone()).collect(),
        }
    }

    pub async fn open(&self) -> Result<Etcd> {
        Etcd::find(&self.host, &self.urls, &self.anchors, &self.logins).await
    }
}

#[derive(Clone)]
enum Connection {
    Open(Box<Etcd>),
    /// It is being tried in the background, and nobody waits for it.
    Trying,
    Dead,
}

/// By peer URL.
#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<BTreeMap<String, Connection>>>);

impl Connections {
    #[boxed]
    pub async fn ask(&self, peer_url: &str, connect_options: &ConnectOptions, time_limit: Duration) -> Result<Answer> {
        let connection = lock(&self.0).get(peer_url).cloned();
        let answer = async |etcd: Etcd| {
            etcd.endpoint_status(time_limit).await.map(|(status, member_list)| Answer { etcd, status, member_list })
        };
        if let Some(Connection::Open(etcd)) = connection {
            match answer(*etcd).await {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    self.close(peer_url);
                    if error.is::<tokio::time::error::Elapsed>() {
                        return Err(error);
                    }
                }
            }
        }
        answer(self.dial(peer_url, connect_options, time_limit).await?).await
    }

    pub async fn dial(&self, peer_url: &str, connect_options: &ConnectOptions, time_limit: Duration) -> Result<Etcd> {
        let etcd = tokio::time::timeout(time_limit, connect_options.open()).await.context("it does not answer")??;
        lock(&self.0).insert(peer_url.into(), Connection::Open(etcd.clone().into()));
        Ok(etcd)
    }

    pub fn is_open(&self, peer_url: &str) -> bool {
        matches!(lock(&self.0).get(peer_url), Some(Connection::Open(_)))
    }

    /// For a member that is asked through another's host. One that has failed to answer never holds up a look again.
    pub async fn relay(&self, peer_url: &str, connect_options: ConnectOptions) -> Option<Answer> {
        let connection = lock(&self.0).get(peer_url).cloned();
        match connection {
            Some(Connection::Trying) => None,
            Some(Connection::Dead) => {
                lock(&self.0).insert(peer_url.into(), Connection::Trying);
                let (connections, peer_url) = (self.clone(), peer_url.to_owned());
                tokio::spawn(async move {
                    let opened =
                        tokio::time::timeout(ETCD_TIMEOUT, connect_options.open()).await.ok().and_then(Result::ok);
                    lock(&connections.0)
                        .insert(peer_url, opened.map_or(Connection::Dead, |etcd| Connection::Open(etcd.into())));
                });
                None
            }
            _ => {
                let answer = self.ask(peer_url, &connect_options, RELAY_TIMEOUT).await.ok();
                if answer.is_none() {
                    lock(&self.0).insert(peer_url.into(), Connection::Dead);
                }
                answer
            }
        }
    }

    pub fn close(&self, peer_url: &str) {
        lock(&self.0).remove(peer_url);
    }

    pub fn open(&self) -> Vec<Etcd> {
        lock(&self.0)
            .values()
            .filter_map(
                |connection| if let Connection::Open(etcd) = connection { Some((**etcd).clone()) } else { None },
            )
            .collect()
    }
}
