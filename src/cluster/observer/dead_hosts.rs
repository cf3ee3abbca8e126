//! Ends the wait for a host that is dead, which would otherwise hold up an inventory for its whole time limit.
//! The host then counts as unreachable, like any other that does not answer, and is tried again in the background.

use super::Observer;
use crate::cluster::config::MemberKey;
use crate::cluster::planner::health::{PeerLink, others_agree_it_is_down};
use crate::cluster::planner::inventory::FactsByMember;
use crate::cluster::record::{Entry, Record};
use crate::etcd::{Url, quorum};
use crate::support::{boxed, lock};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Longer than the second after which a lost SYN is sent again.
const PROBE_TIME: Duration = Duration::from_millis(1100);
/// For a host that the refresh just before has found unreachable.
const SUSPECT_PROBE_TIME: Duration = Duration::from_millis(400);

/// Cancels the token of each member in `waits` whose host is silent, and which the serving members cannot reach either.
#[boxed]
pub(super) async fn give_up(
    observer: &Observer,
    record: &Record,
    collected: &FactsByMember,
    waits: &BTreeMap<MemberKey, CancellationToken>,
) {
    let serves = |entry: &&Entry| {
        collected.get(&entry.key).and_then(|facts| facts.answer()).is_some_and(|answer| answer.status.serving)
    };
    let serving: Vec<_> = record.entries.iter().filter(serves).collect();
    if serving.len() < quorum(record.entries.len()) {
        return;
    }
    let awaited = record.entries.iter().filter(|entry| !collected.contains_key(&entry.key));
    let checks = awaited.filter(|entry| observer.runtime(entry).is_silent()).map(async |entry| {
        let is_suspect = lock(&observer.suspects).contains(&entry.route.host_id());
        let time = if is_suspect { SUSPECT_PROBE_TIME } else { PROBE_TIME };
        let probes = join_all(serving.iter().map(|from| probe(observer, from, &entry.key, time)));
        let (links, ()) = tokio::join!(biased; probes, sleep(time));
        let links: Vec<_> = links.into_iter().flatten().collect();
        if others_agree_it_is_down(&links, record.entries.len()) && observer.runtime(entry).is_silent() {
            observer.connections.note_failure(&entry.key.peer_url);
            waits.get(&entry.key).inspect(|wait| wait.cancel());
        }
    });
    join_all(checks).await;
}

/// None if the host `from` is itself too slow for a missing answer to mean anything.
async fn probe(observer: &Observer, from: &Entry, to: &MemberKey, time: Duration) -> Option<PeerLink> {
    let (runtime, peer, began) = (observer.runtime(from), Url::parse(&to.peer_url)?, Instant::now());
    let to_peer = async {
        let is_open = timeout(time, runtime.port_is_open(&peer.host, peer.port)).await.unwrap_or(Ok(false));
        is_open.map(|is_open| is_open.then(|| began.elapsed()))
    };
    let (round_trip, to_itself) =
        tokio::join!(biased; to_peer, timeout(time / 2, runtime.port_is_open("127.0.0.1", peer.port)));
    to_itself.ok()?.ok()?;
    Some(PeerLink { from: from.key.name.clone(), to: to.name.clone(), round_trip: round_trip.ok()? })
}
