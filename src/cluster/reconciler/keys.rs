//! Reads the keys that the state withholds from the hosts, and writes the key files.

use super::Reconciler;
use crate::cluster::config::CONFIG_ROOT;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::key_files;
use crate::cluster::planner::key_loading::{self, IfLost};
use crate::cluster::record::{Entry, KeyFile};
use crate::runtime::{FileOwner, Item};
use crate::support::{all_ok, boxed};
use anyhow::{Context, Result};
use std::sync::Arc;

/// Comes first in a run. From here on, the run's actor has the keys.
#[boxed]
pub(super) async fn load(run: &mut Reconciler, if_lost: IfLost) -> Result<()> {
    while key_loading::is_needed(&run.observer.actor) {
        let inventory = run.take_inventory().await?;
        if run.meet_preconditions(&inventory).await? {
            return load_from(run, Some(&inventory), if_lost);
        }
    }
    Ok(())
}

/// A cluster that was emptied has lost its keys with its last host.
pub(super) fn load_for_create(run: &mut Reconciler) -> Result<()> {
    if key_loading::is_needed(&run.observer.actor) { load_from(run, None, IfLost::MakeNewCa) } else { Ok(()) }
}

fn load_from(run: &mut Reconciler, inventory: Option<&Inventory>, if_lost: IfLost) -> Result<()> {
    let actor = key_loading::load(&run.observer.actor, inventory, if_lost, run.observer.env.now())?;
    if actor.spec.authority.ca_id() != run.observer.actor.spec.authority.ca_id() {
        let detail = "No host had the key of the old CA any more. Every client needs the new ca_certificate, and a new \
                      certificate of its own.";
        run.warn("The cluster has a new CA", detail);
    }
    run.observer = Arc::new(run.observer.with_actor(actor));
    run.lock.use_observer(run.observer.clone());
    Ok(())
}

#[boxed]
pub(super) async fn write_key_file(run: &Reconciler, inventory: &Inventory, entry: &Entry) -> Result<()> {
    let files = run.observer.files(entry, None);
    match key_files::content(&run.observer.actor, inventory)? {
        Some(content) => {
            let items = vec![(KeyFile::NAME.to_owned(), Item::File(content.file()))];
            files.write_owned(&[(&entry.key.key_dir(), items)], FileOwner::ROOT).await
        }
        None => files.empty(CONFIG_ROOT, &[&entry.key.key_dir_name()], &[]).await,
    }
}

pub(super) async fn copy_to_restored(run: &Reconciler, inventory: &Inventory, entries: &[Entry]) -> Result<()> {
    let recipients = key_files::restored_members_to_get_keys(&run.observer.actor, inventory, entries)?;
    let writes = recipients.into_iter().map(async |entry| {
        let written = write_key_file(run, inventory, entry).await;
        written.with_context(|| format!("Cannot store the cluster's keys on {}", entry.route))
    });
    all_ok(writes).await.map(drop)
}
