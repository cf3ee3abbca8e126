//! Asks etcd for the times to live of leases, since a watch names only a key's lease.

use super::segment::Transaction;
use etcd_client::Client;
use futures::StreamExt;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The changes wait for the answers, and must not fall behind.
const LOOKUP_LIMIT: Duration = Duration::from_millis(500);
const LOOKUPS_AT_ONCE: usize = 32;
const MOST_REMEMBERED: usize = 100_000;

#[derive(Default)]
pub struct Leases {
    /// In seconds, by ID. A lease that had ended has 0.
    times_to_live: BTreeMap<i64, i64>,
    /// No answer has come for these, as during an election. A later segment gets them.
    unanswered: BTreeSet<i64>,
}

impl Leases {
    /// Gives the times to live for a segment of these transactions.
    pub async fn look_up(&mut self, client: &Client, transactions: &[Transaction]) -> BTreeMap<i64, i64> {
        if transactions.is_empty() {
            return BTreeMap::new();
        } else if self.times_to_live.len() + self.unanswered.len() > MOST_REMEMBERED {
            *self = Self::default();
        }
        let events = transactions.iter().flat_map(|transaction| &transaction.events);
        let mut wanted = std::mem::take(&mut self.unanswered);
        wanted.extend(events.filter_map(|event| Some(event.kv.as_ref()?.lease)).filter(|id| *id != 0));
        let new: Vec<_> =
            wanted.iter().filter(|id| !self.times_to_live.contains_key(id)).map(|id| (client.clone(), *id)).collect();
        let lookups = futures::stream::iter(new).map(time_to_live).buffer_unordered(LOOKUPS_AT_ONCE);
        let answers: Vec<_> = lookups.take_until(tokio::time::sleep(LOOKUP_LIMIT)).collect().await;
        self.times_to_live.extend(answers.into_iter().flatten());
        self.unanswered = wanted.iter().copied().filter(|id| !self.times_to_live.contains_key(id)).collect();
        let known = wanted.into_iter().filter_map(|id| Some((id, *self.times_to_live.get(&id)?)));
        known.filter(|(_, seconds)| *seconds > 0).collect()
    }
}

async fn time_to_live((mut client, id): (Client, i64)) -> Option<(i64, i64)> {
    Some((id, client.lease_time_to_live(id, None).await.ok()?.granted_ttl()))
}
