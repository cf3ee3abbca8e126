//! Notes in the record that a run's work is done, or that it has failed.

use super::{Reconciler, restore};
use crate::cluster::config::MemberKey;
use crate::cluster::observer::Observer;
use crate::cluster::planner::completion;
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::planner::runtimes;
use crate::cluster::record::Entry;
use crate::support::boxed;
use anyhow::{Context, Result};
use futures::future::join_all;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::timeout;

const MOUNT_POINT_TIMEOUT: Duration = Duration::from_secs(5);

#[boxed]
pub(super) async fn finish(run: &mut Reconciler) -> Result<()> {
    let (observer, mut inventory) = (run.observer.clone(), run.last.clone().context("nothing was observed")?);
    let current = |entry: &Entry| with_current_route(&observer, entry);
    if run.mode == Mode::Apply && completion::must_write_record(&observer.actor, &inventory, current) {
        while !run.acquire_lock(&inventory).await? {
            inventory = run.take_inventory().await?;
        }
        run.lock.raise_fence(&inventory).await?;
    }
    let Some(mut finished) = run.lock.record().cloned() else { return Ok(()) };
    restore::discard_staged(run, &inventory).await;
    let mut mount_points = mount_points(&observer, &inventory).await;
    completion::complete(&mut finished, &observer.actor, run.mode, &inventory, current);
    for entry in &mut finished.entries {
        let (of_data, of_wal) = mount_points.remove(&entry.key).unwrap_or_default();
        entry.mount_point = of_data.or(entry.mount_point.take());
        entry.wal_mount_point = of_wal.or(entry.wal_mount_point.take());
    }
    run.lock.update_record(&inventory, |record| *record = finished).await?;
    if let Some((last, record)) = run.last.as_mut().zip(run.lock.record()) {
        (last.record, last.observation.bootstrapping) = (record.clone(), false);
    }
    Ok(())
}

fn with_current_route(observer: &Observer, entry: &Entry) -> Entry {
    let Some(member) = observer.actor.wanted_member(&entry.key) else { return entry.clone() };
    let Entry { route, client_url, host_keys, .. } = observer.new_entry(member);
    let docker_socket = observer.runtime(entry).docker_socket().or(entry.docker_socket.clone());
    Entry { route, client_url, host_keys, docker_socket, ..entry.clone() }
}

/// Of a member's data and of its separate WAL.
type MountPoints = (Option<String>, Option<String>);

/// Of the actor's members that have data, where the runtime can find that out. Rootless Docker cannot.
async fn mount_points(observer: &Observer, inventory: &Inventory) -> BTreeMap<MemberKey, MountPoints> {
    let find = async |entry: &Entry, directory: Option<String>| {
        let found = timeout(MOUNT_POINT_TIMEOUT, observer.files(entry, None).mount_point_of(&directory?)).await;
        found.ok()?.inspect_err(|error| tracing::warn!("no mount point for {}: {error:#}", entry.key)).ok()?
    };
    let own = inventory.inspections.values().filter(|found| observer.actor.owns(&found.entry) && found.has_data());
    let found = own.map(async |Inspection { entry, .. }| {
        let of_data = find(entry, Some(entry.key.data_dir.clone())).await;
        (entry.key.clone(), (of_data, find(entry, entry.key.wal_dir.clone().or(entry.separate_wal())).await))
    });
    join_all(found).await.into_iter().collect()
}

/// Takes a last inventory, since the state must say what is true now, and takes this run's candidates off the record.
/// Its helper containers have been removed by then, unless it was interrupted.
pub(super) async fn after_failure(run: &mut Reconciler) -> Result<()> {
    let (inventory, observer) = (run.take_inventory().await?, run.observer.clone());
    let is_interrupted = run.interruption.stop.is_cancelled();
    let is_clean = |entry: &Entry| !is_interrupted && observer.actor.wanted_member(&entry.key).is_some();
    run.lock
        .update_record(&inventory, |record| {
            record.candidates.retain(|entry| !is_clean(entry));
            if !is_interrupted {
                runtimes::forget_unused(record, &observer.actor, &inventory);
            }
        })
        .await
}
