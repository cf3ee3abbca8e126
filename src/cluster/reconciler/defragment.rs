//! Gives a database's free pages back: one member at a time, the leader last, and only while all are healthy.

use super::Reconciler;
use crate::cluster::planner::Step;
use crate::cluster::planner::observation::Observation;
use crate::etcd::{Peer, explain};
use anyhow::{Context, Result};
use std::time::Duration;

impl Reconciler {
    /// A member answers nobody meanwhile, so the others must make a quorum, unless there are too few for that ever.
    pub fn next_to_defragment(observation: &Observation, least_free_bytes: i64) -> Option<&Peer> {
        let mostly_free = |peer: &&Peer| {
            observation
                .status_of(peer)
                .is_some_and(|status| status.db_size - status.db_in_use >= least_free_bytes.max(status.db_in_use))
        };
        let all_serve = observation.voters().all(|peer| observation.serves(peer));
        observation
            .voters()
            .filter(|_| all_serve)
            .filter(mostly_free)
            .min_by_key(|peer| observation.leader() == Some(peer))
    }

    /// Does one member, if any is due.
    pub async fn defragment(&mut self, least_free_bytes: i64) -> Result<()> {
        let work = async |reconciler: &mut Self| {
            let inventory = loop {
                let inventory = reconciler.take_inventory().await?;
                if reconciler.may_proceed(&inventory).await? && reconciler.acquire_lock(&inventory).await? {
                    break inventory;
                }
            };
            let Some(peer) = Self::next_to_defragment(&inventory.observation, least_free_bytes) else { return Ok(()) };
            if let Some(successor) = inventory
                .observation
                .voters()
                .find(|other| other.id != peer.id)
                .filter(|_| inventory.observation.leader() == Some(peer))
            {
                reconciler
                    .execute(&inventory, &[Step::MoveLeader { from: peer.clone(), to: successor.clone() }])
                    .await?
                    .map_or(Ok(()), Err)?;
            }
            tracing::info!("{}: defragment {}", reconciler.actor().spec.name, peer.label());
            inventory
                .connection(peer)
                .context("the member stopped serving")?
                .client
                .defragment()
                .await
                .map(drop)
                .map_err(explain)
        };
        let outcome = self.within(Duration::from_secs(1800), work).await;
        self.lock.release().await;
        outcome
    }
}
