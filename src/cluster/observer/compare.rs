//! Asks the members for the hashes of their data, and keeps the answers for later inventories.

use super::{ETCD_TIMEOUT, Observer};
use crate::cluster::planner::divergence::{self, Compare, Hashes};
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::observation::Observation;
use crate::etcd::{Alarm, Etcd};
use crate::runtime::{File, FileOwner, Item, parent_and_name};
use crate::support::{boxed, lock};
use futures::StreamExt;
use futures::future::join_all;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// After a write or a compaction between two members' answers, those cannot be compared.
const FURTHER_TRIES: usize = 2;
const PAUSE_BEFORE_CONFIRMING: Duration = Duration::from_millis(500);
const SLOWEST_BYTES_A_SECOND: i64 = 10 << 20;
const NOTE: &str =
    "The data of this member has differed from that of others. Every plan compares it until that ends.\n";

#[derive(Default)]
pub(super) struct Comparison {
    hashes: Hashes,
    /// At the last inventory.
    had_corruption_alarm: bool,
}

impl Observer {
    /// Adds the hashes to the inventory if a comparison is due. Gives whether it was.
    #[boxed]
    pub async fn compare_data(&self, inventory: &mut Inventory, when: Compare) -> bool {
        if !divergence::is_comparison_due(inventory, when) {
            return false;
        }
        inventory.observation.hashes = self.collect_hashes(&inventory.observation).await;
        lock(&self.comparison).hashes.clone_from(&inventory.observation.hashes);
        if when == Compare::Always {
            self.update_divergence_notes(inventory).await;
        }
        true
    }

    /// The next comparison asks every member again.
    pub fn forget_hashes(&self) {
        lock(&self.comparison).hashes.clear();
    }

    /// The data of a member that has been down may have changed meanwhile, so its hash is dropped. So are all hashes from
    /// before a corruption alarm.
    pub(super) fn recall_hashes(&self, observation: &mut Observation) {
        let Comparison { hashes, had_corruption_alarm } = &mut *lock(&self.comparison);
        let has_alarm = observation.has_alarm(Alarm::Corrupt);
        let is_alarm_new = !std::mem::replace(had_corruption_alarm, has_alarm) && has_alarm;
        let is_valid = |id| !is_alarm_new && observation.serving_voters().any(|peer| peer.id == id);
        divergence::forget_outdated_hashes(hashes, is_valid);
        observation.hashes.clone_from(hashes);
    }

    async fn collect_hashes(&self, observation: &Observation) -> Hashes {
        let serving = || observation.voters().filter(|peer| observation.serves(peer));
        let members: Vec<_> = serving().map(|peer| (peer.id, self.connections.get(&peer.peer_url))).collect();
        let revisions = serving().filter_map(|peer| Some(observation.status_of(peer)?.revision)).collect();
        let mut hashes =
            ask_for_hashes(&members, divergence::revision_to_compare(revisions, &Hashes::new()), observation).await;
        for _ in 0..FURTHER_TRIES {
            if !divergence::must_ask_again(&hashes, observation.voters().count()) {
                break;
            }
            let revision = divergence::revision_to_compare(ask_for_revisions(&members).await, &hashes);
            // A member that serves a linearizable read now has every revision that any member had before.
            let level = join_all(members.iter().map(async |(id, etcd)| {
                let status = async { etcd.as_ref()?.status(ETCD_TIMEOUT).await.ok() }.await;
                (*id, etcd.clone().filter(|_| status.is_some_and(|(status, _)| status.serving)))
            }));
            let level = level.await;
            hashes = ask_for_hashes(&level, revision, observation).await;
            if divergence::has_contradiction(&hashes) {
                sleep(PAUSE_BEFORE_CONFIRMING).await;
                hashes = divergence::repeated(&hashes, ask_for_hashes(&level, revision, observation).await);
            }
            if divergence::has_contradiction(&hashes) {
                break;
            }
        }
        hashes
    }

    /// A plan does not hash a large database unless it finds such a note, so a failure to write one only delays the repair.
    async fn update_divergence_notes(&self, inventory: &Inventory) {
        let observation = &inventory.observation;
        for inspection in inventory.inspections.values() {
            let key = &inspection.entry.key;
            let peer = observation.member(key).and_then(|member| observation.peer_at(member));
            let needs_note =
                peer.is_some_and(|peer| observation.has_diverged(peer)) && !divergence::is_quick_to_hash(observation);
            let text = match inspection.has_divergence_note() {
                false if needs_note => NOTE,
                true if observation.all_voters_agree() => "",
                _ => continue,
            };
            let (path, files) = (key.divergence_note(), self.files(&inspection.entry, inspection.container.as_ref()));
            let (directory, name) = parent_and_name(&path);
            let items = [(name.to_owned(), Item::File(File::private(text)))];
            timeout(ETCD_TIMEOUT, files.overwrite(directory, &items, FileOwner::ROOT)).await.ok();
            self.cache.forget(key);
        }
    }
}

async fn ask_for_revisions(members: &[(u64, Option<Etcd>)]) -> Vec<i64> {
    let statuses = members.iter().filter_map(|(_, etcd)| Some(etcd.as_ref()?.status(ETCD_TIMEOUT)));
    join_all(statuses).await.into_iter().flatten().map(|(status, _)| status.revision).collect()
}

async fn ask_for_hashes(members: &[(u64, Option<Etcd>)], revision: Option<i64>, observation: &Observation) -> Hashes {
    let time_limit =
        ETCD_TIMEOUT + Duration::from_secs((observation.db_size() / SLOWEST_BYTES_A_SECOND).unsigned_abs());
    let mut requests = vec![];
    for (id, etcd) in members {
        requests.push(async move {
            let Some(etcd) = etcd else { return (*id, None) };
            (*id, timeout(time_limit, etcd.hash_keys(revision)).await.ok().and_then(Result::ok))
        });
    }
    // A member applies no write while it hashes, so large databases are hashed one after the other.
    let at_once = if divergence::is_quick_to_hash(observation) { members.len().max(1) } else { 1 };
    futures::stream::iter(requests).buffered(at_once).collect().await
}
