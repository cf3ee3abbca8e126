//! Gives the members' free database pages back.

use super::{Reconciler, interrupt};
use crate::cluster::planner::Goal;
use crate::cluster::planner::defragment::Defragment;
use anyhow::Result;
use std::time::Duration;

const TIME_LIMIT: Duration = Duration::from_secs(3600);

/// Gives how many members were defragmented.
pub async fn defragment(run: &mut Reconciler, which: Defragment) -> Result<usize> {
    run.observer.forget_hashes();
    let work = async |run: &mut Reconciler| run.converge(Goal::Defragment(which)).await;
    let outcome = interrupt::within(run, TIME_LIMIT, work).await;
    run.lock.release().await;
    Ok(outcome?.defragmented_count())
}
