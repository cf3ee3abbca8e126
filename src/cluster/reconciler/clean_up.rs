//! Takes members off their hosts: containers and private keys always, and data only where the planner says so.

use super::Reconciler;
use super::member_host::MemberHost;
use crate::cluster::config::{CONFIG_ROOT, MemberKey};
use crate::cluster::observer::data_dir;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::teardown::{self, DataCleanUp, Departure, FileCleanUp};
use crate::cluster::planner::{Disposal, disposal_at_destroy};
use crate::cluster::record::data_dir::Marker;
use crate::runtime::FileOwner;
use crate::runtime::{File, Item, parent_and_name};
use crate::support::boxed;
use crate::support::join;
use anyhow::{Context, Result};
use futures::future::join_all;

/// For a destroy, and for a create that failed or was killed.
pub(super) async fn remove_every_member(run: &Reconciler, inventory: &Inventory, purge_data: bool) -> Result<()> {
    let entries = &run.lock.newest_record(inventory).entries;
    let unrecorded = inventory.inspections.iter().filter(|(key, _)| entries.iter().all(|entry| entry.key != **key));
    let hosts: Vec<_> = unrecorded.map(|(_, inspection)| MemberHost::new(run, inventory, inspection)).collect();
    // These hosts have no member of the cluster, so a failure there must not hold up the rest.
    join_all(hosts.iter().map(MemberHost::remove_leftovers)).await;
    let outcomes =
        join_all(entries.iter().map(|entry| remove_member_of_stopped_cluster(run, inventory, &entry.key, purge_data)))
            .await;
    // If most fail, so does the run, and the state keeps the cluster. An unreachable host is no failure: it gets a warning.
    let most_failed = outcomes.iter().filter(|outcome| outcome.is_err()).count() * 2 > outcomes.len();
    for (entry, outcome) in entries.iter().zip(outcomes) {
        match outcome {
            Err(error) if !most_failed => warn_not_cleaned_up(run, inventory, &entry.key, &format!("{error:#}")),
            outcome => outcome?,
        }
    }
    Ok(())
}

pub(super) async fn remove_member_of_stopped_cluster(
    run: &Reconciler,
    inventory: &Inventory,
    key: &MemberKey,
    purge_data: bool,
) -> Result<()> {
    let observed = inventory.observation.member(key);
    let disposal = observed.map_or(Disposal::Keep, |observed| disposal_at_destroy(purge_data, observed));
    remove_member(run, inventory, key, disposal, Departure::ClusterStops).await
}

#[boxed]
pub(super) async fn remove_member(
    run: &Reconciler,
    inventory: &Inventory,
    key: &MemberKey,
    disposal: Disposal,
    departure: Departure,
) -> Result<()> {
    let Some(inspection) = inventory.inspections.get(key) else {
        let host = inventory.record.entry(key).map(|entry| entry.route.to_string()).unwrap_or_default();
        warn_not_cleaned_up(run, inventory, key, &format!("{host} cannot be reached"));
        return Ok(());
    };
    let host = MemberHost::new(run, inventory, inspection);
    run.observer.cache.forget(key);
    run.observer.connections.close(&key.peer_url);
    let erase = async {
        if let Some(container) = &inspection.container {
            host.runtime.remove(&container.id).await?;
        }
        host.remove_leftovers().await?;
        match teardown::file_clean_up(host.setup.actor, (inventory, host.setup.record), inspection, disposal, departure)
        {
            Some(plan) => clean_files(&host, plan).await,
            None => Ok(()),
        }
    };
    erase.await.with_context(|| format!("Cannot clean up after {key} on {}", host.runtime.route()))
}

async fn clean_files(host: &MemberHost<'_>, plan: FileCleanUp) -> Result<()> {
    let (files, entry) = (host.files(None), host.entry);
    // Docker's API cannot delete a single file, so an imported member's private keys are truncated.
    for path in &plan.keys_to_empty {
        let (directory, name) = parent_and_name(path);
        files.overwrite(directory, &[(name.into(), Item::File(File::private("")))], FileOwner::ROOT).await?;
    }
    match &plan.data {
        DataCleanUp::Keep => {}
        DataCleanUp::KeepAndWarn(reason) => {
            let detail =
                format!("{reason}. Delete {}/member on {} once you no longer need it.", entry.data(), entry.route);
            host.run.warn("A member's data was not purged", detail);
        }
        DataCleanUp::Purge(directories) => {
            for (parent, names) in directories {
                files.empty(parent, &names.iter().map(String::as_str).collect::<Vec<_>>(), &[]).await?;
            }
        }
    }
    // A full or failing data disk must not keep the member's keys on its host.
    if let Some(marker) = &plan.marker
        && let Err(error) = update_marker(host, marker).await
    {
        tracing::warn!("cannot mark the data of {}: {error:#}", entry.key);
    }
    // The record stays, with the fence if this run has one, so that later runs know what became of the member.
    let kept = if host.run.lock.record().is_some() { host.run.lock.items() } else { host.setup.record.items() };
    let kept: Vec<_> = kept.into_iter().map(|(name, item)| (format!("{}/{name}", entry.key.name), item)).collect();
    let key_dir = Some(entry.key.key_dir_name()).filter(|_| plan.empties_key_dir);
    files
        .empty(CONFIG_ROOT, &key_dir.iter().chain([&entry.key.name]).map(String::as_str).collect::<Vec<_>>(), &kept)
        .await
}

async fn update_marker(host: &MemberHost<'_>, marker: &Marker) -> Result<()> {
    let (files, directory) = (host.files(None), &host.entry.key.data_dir);
    match data_dir::read_marker(&*files, directory).await? {
        Some(newer) if newer.generation > marker.generation => Ok(()),
        _ => files.write(directory, &marker.items(), host.owner).await,
    }
}

pub(super) fn warn_not_cleaned_up(run: &Reconciler, inventory: &Inventory, key: &MemberKey, cause: &str) {
    if let Some(entry) = run.lock.newest_record(inventory).entry(key).or(inventory.record.entry(key)) {
        let mut detail = format!(
            "{cause}. Once you can, remove the {} {}, the keys in {} and, if you no longer need it, the data in {}.",
            entry.runtimes.for_files().noun(),
            entry.paths.container,
            key.config_dir(),
            join(key.directories(), " and ")
        );
        let actor = &run.observer.actor;
        if teardown::may_have_key_file(actor, run.lock.newest_record(inventory)) {
            let way_out = if actor.spec.authority.own { "raise ca_generation" } else { "change to another CA" };
            detail += &format!(
                " The cluster's keys are in {}. If somebody else may get that host, {way_out}.",
                key.key_dir()
            );
        }
        run.warn("A member's container and keys were left on its host", detail);
    }
}
