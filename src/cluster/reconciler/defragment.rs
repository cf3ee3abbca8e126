//! Gives one member's free database pages back.

use super::{Attempt, Reconciler, execute, interrupt};
use crate::cluster::planner;
use anyhow::{Context, Result};
use std::time::Duration;

const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Does nothing if no member is due.
pub async fn defragment(run: &mut Reconciler, least_free_bytes: i64) -> Result<()> {
    let work = async |run: &mut Reconciler| {
        let inventory = run.take_locked_inventory().await?;
        let Some(peer) = planner::defragment::next_member(&inventory.observation, least_free_bytes) else {
            return Ok(());
        };
        if let Some(handover) = planner::defragment::handover(&inventory.observation, peer)
            && let Attempt::Failed(error) = execute::execute(run, &inventory, &[handover]).await?
        {
            return Err(error);
        }
        tracing::info!("{}: defragment {}", run.observer.actor.spec.name, peer.label());
        run.observer.connections.get(&peer.peer_url).context("the member stopped serving")?.defragment().await
    };
    let outcome = interrupt::within(run, TIME_LIMIT, work).await;
    run.lock.release().await;
    outcome
}
