//! Connects from each member's host to the peer ports of the others.

use super::Observer;
use crate::cluster::planner::health::PeerLink;
use crate::cluster::planner::inventory::Inventory;
use crate::etcd::Url;
use crate::runtime::Runtime;
use anyhow::Result;
use futures::future::join_all;
use std::time::Duration;
use tokio::time::Instant;

impl Observer {
    /// Between members that may be running. A round trip is the shortest of `tries`, so that a busy moment does not count.
    pub async fn probe_peer_links(&self, inventory: &Inventory, tries: usize) -> Vec<PeerLink> {
        let members =
            || inventory.observation.current_members().filter(|member| member.runs() || member.host_state.is_err());
        let sources = members().filter_map(|member| inventory.inspections.get(&member.key));
        let pairs = sources.flat_map(|from| members().map(move |to| (&from.entry, &to.key)));
        let probes = pairs.filter(|(from, to)| from.key != **to).map(async |(from, to)| {
            let round_trip = round_trip(&*self.runtime(from), &Url::parse(&to.peer_url)?, tries).await.ok()?;
            Some(PeerLink { from: from.key.name.clone(), to: to.name.clone(), round_trip })
        });
        join_all(probes).await.into_iter().flatten().collect()
    }
}

/// A connection to the host's own loopback, open or refused, shows how much of the time is the way to that host.
async fn round_trip(runtime: &dyn Runtime, peer: &Url, tries: usize) -> Result<Option<Duration>> {
    let (mut to_host, mut to_peer) = (Duration::MAX, None::<Duration>);
    for _ in 0..tries {
        let began = Instant::now();
        runtime.port_is_open("127.0.0.1", peer.port).await?;
        to_host = to_host.min(began.elapsed());
        let began = Instant::now();
        if runtime.port_is_open(&peer.host, peer.port).await? {
            to_peer = Some(to_peer.unwrap_or(Duration::MAX).min(began.elapsed()));
        }
    }
    Ok(to_peer.map(|to_peer| to_peer.saturating_sub(to_host)))
}
