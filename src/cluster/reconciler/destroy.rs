//! Destroys a cluster, or one member resource.

use super::{Reconciler, clean_up, interrupt};
use crate::cluster::planner::teardown::{self, Destroy, Leave};
use crate::cluster::record::Phase;
use crate::support::{ErrorKind, UserError, join};
use anyhow::Result;
use std::time::Duration;

pub async fn destroy(run: &mut Reconciler, limit: Duration) -> Result<()> {
    let work = async |run: &mut Reconciler| {
        let mut inventory = run.take_inventory().await?;
        loop {
            match teardown::destroy(&inventory)? {
                Destroy::Nothing => return Ok(()),
                Destroy::RemoveEveryMember if run.acquire_lock(&inventory).await? => break,
                Destroy::RemoveEveryMember => inventory = run.take_inventory().await?,
            }
        }
        inventory.record.phase = Phase::Destroyed;
        run.lock.raise_fence(&inventory).await?;
        run.lock.release().await;
        clean_up::remove_every_member(run, &inventory, run.observer.actor.spec.purge_data).await
    };
    interrupt::within(run, limit, work).await
}

/// Takes one `flexkube_etcd_member` out. Where etcd cannot remove it, this does what needs no quorum.
pub async fn leave(run: &mut Reconciler, limit: Duration) -> Result<()> {
    let (observer, mut inventory) = (run.observer.clone(), run.take_inventory().await?);
    while inventory.observation.member_list.is_none() && !run.acquire_lock(&inventory).await? {
        inventory = run.take_inventory().await?;
    }
    match teardown::leave(&observer.actor, &inventory)? {
        Leave::RemoveFromCluster => return run.update(None, limit).await.map_err(with_way_out),
        Leave::CleanUp(keys) => {
            for key in &keys {
                clean_up::remove_member_of_stopped_cluster(run, &inventory, key, observer.actor.spec.purge_data)
                    .await?;
            }
        }
        Leave::DropFromRecord(keys) => {
            let detail = format!(
                "The cluster has no quorum and the host of {} is unreachable, so the member was only taken off the record. \
                 Keep that host off.",
                join(&keys, ", ")
            );
            run.warn("The member could not be removed from etcd", detail);
            run.lock.raise_fence(&inventory).await?;
            run.lock
                .update_record(&inventory, |record| record.entries.retain(|entry| !keys.contains(&entry.key)))
                .await?;
        }
        Leave::Nothing { taken_over } => {
            for member in taken_over {
                let detail = format!(
                    "Another resource describes the same member now, so {} keeps running. To have a member leave and join \
                     again, replace it without create_before_destroy.",
                    member.name
                );
                run.warn("The member was not removed", detail);
            }
        }
    }
    Ok(())
}

fn with_way_out(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(refusal) = error.downcast_mut::<UserError>().filter(|error| error.kind == ErrorKind::Quorum) {
        refusal.detail += "\n\nTo destroy the whole cluster, take this resource out with `terraform state rm`: the \
                           cluster's own destroy removes every member.";
    }
    error
}
