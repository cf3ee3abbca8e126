//! Takes members off their hosts: containers and keys always, data only when told to.

use super::Reconciler;
use crate::cluster::config::{CONFIG_ROOT, MemberKey, default_data_dir, flags};
use crate::cluster::observer::{Inspection, Inventory};
use crate::cluster::planner::{Disposal, disposal_at_destroy};
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, PROVIDER_DIR, Phase};
use crate::runtime::{File, Files, Item, parent_and_name, within};
use crate::support::UserError;
use crate::support::boxed;
use anyhow::{Context, Result, bail};
use futures::future::join_all;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    /// The member's data is out of date from here on.
    ClusterGoesOn,
    /// Creating the same members again resumes the data.
    ClusterStops,
}

impl Reconciler {
    pub async fn destroy(&mut self, limit: Duration) -> Result<()> {
        let work = async |reconciler: &mut Self| {
            let mut inventory = reconciler.take_inventory().await?;
            let lost = |inventory: &Inventory| {
                inventory.record.entries.iter().filter(|entry| !inventory.inspections.contains_key(&entry.key)).count()
            };
            if lost(&inventory) * 2 > inventory.record.entries.len() {
                let detail = format!(
                    "Most hosts cannot be reached, so nothing was removed and the state keeps the cluster's keys. Restore the \
                     connection and destroy again. If the hosts are gone for good, use terraform state rm.{}",
                    inventory.connection_errors()
                );
                bail!(UserError::new("The cluster cannot be destroyed", detail));
            }
            // Hosts that hold another cluster's record now, and nothing of this one, are not ours to write to.
            if !inventory.recorded
                && inventory.inspections.values().all(|(_, inspection)| {
                    inspection.found.is_none() && inspection.record().is_ok_and(|record| record.is_some())
                })
            {
                return Ok(());
            }
            while !reconciler.acquire_lock(&inventory).await? {
                inventory = reconciler.take_inventory().await?;
            }
            inventory.record.phase = Phase::Destroyed;
            reconciler.raise_fence(&inventory).await?;
            reconciler.lock.release().await;
            reconciler.clean_up_all(&inventory, reconciler.actor().spec.purge_data).await
        };
        self.within(limit, work).await
    }

    /// Takes one `flexkube_etcd_member` out. Where that cannot be done by a vote, it does what needs none.
    pub async fn leave(&mut self, limit: Duration) -> Result<()> {
        let mut inventory = self.take_inventory().await?;
        while inventory.observation.member_list.is_none() && !self.acquire_lock(&inventory).await? {
            inventory = self.take_inventory().await?;
        }
        let mut successors = inventory
            .inspections
            .values()
            .filter_map(|(_, inspection)| inspection.foreign_record(&inventory.record.incarnation));
        if successors.any(|new| new.phase == Phase::Live && new.entries.iter().any(|entry| self.actor().owns(entry))) {
            let detail = "Its cluster was replaced and has kept it, but this resource still has the old access. Put it back, apply, and then remove it. If the whole cluster is to go, use `terraform state rm`.";
            bail!(UserError::new("The member cannot leave yet", detail));
        }
        let own = || inventory.record.entries.iter().filter(|entry| self.actor().owns(entry));
        let gone = inventory.record.phase == Phase::Destroyed
            || inventory.inspections.values().all(|(_, inspection)| inspection.found.is_none())
                && inventory.causes.is_empty()
                && !inventory.recorded;
        let stranded = inventory.observation.member_list.is_none()
            && !inventory.inspections.is_empty()
            && own().all(|entry| !inventory.inspections.contains_key(&entry.key));
        let member_keys: Vec<_> = own().map(|entry| entry.key.clone()).collect();
        if gone || member_keys.is_empty() {
            for member_key in &member_keys {
                self.clean_up_at_destroy(&inventory, member_key, self.actor().spec.purge_data).await?;
            }
            for taken_over in
                self.actor().settled.iter().filter(|old| !gone && inventory.record.entry(&old.key()).is_some())
            {
                let detail = format!(
                    "Another resource describes the same member now, so {} keeps running. To have a member leave and \
                     join again, replace it without create_before_destroy.",
                    taken_over.name
                );
                self.warn("The member was not removed", detail);
            }
            return Ok(());
        }
        if stranded {
            let detail = format!(
                "The cluster has no quorum and the host of {} is away, so it was only taken off the record. Keep that host off.",
                member_keys[0]
            );
            self.warn("The member could not be removed from etcd", detail);
            self.raise_fence(&inventory).await?;
            return self
                .update_record(&inventory, |record| record.entries.retain(|entry| !member_keys.contains(&entry.key)))
                .await;
        }
        self.update(None, limit).await.map_err(|error| match error.downcast::<UserError>() {
            Ok(UserError { summary, detail }) if summary.contains("quorum") => {
                let way_out = "To destroy the whole cluster, take this resource out with `terraform state rm`: the cluster's own destroy removes every member.";
                UserError::new(summary, format!("{detail}\n\n{way_out}")).into()
            }
            Ok(problem) => problem.into(),
            Err(error) => error,
        })
    }

    pub(super) async fn clean_up_all(&self, inventory: &Inventory, purge: bool) -> Result<()> {
        let record = self.held(inventory);
        let unrecorded = inventory.inspections.values().filter(|(entry, _)| record.entry(&entry.key).is_none());
        let leftovers =
            unrecorded.flat_map(|(entry, inspection)| inspection.leftovers.iter().map(move |id| (entry, id)));
        join_all(leftovers.map(async |(entry, id)| self.observer.docker(entry).remove(id).await)).await;
        let outcomes =
            join_all(record.entries.iter().map(|entry| self.clean_up_at_destroy(inventory, &entry.key, purge))).await;
        let most_failed = outcomes.iter().filter(|outcome| outcome.is_err()).count() * 2 > outcomes.len();
        for (entry, outcome) in record.entries.iter().zip(outcomes) {
            match outcome {
                Err(error) if !most_failed => self.warn_of_leftovers(inventory, &entry.key, &format!("{error:#}")),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn clean_up_at_destroy(&self, inventory: &Inventory, member_key: &MemberKey, purge: bool) -> Result<()> {
        let disposal = inventory
            .observation
            .member(member_key)
            .map_or(Disposal::Keep, |observed| disposal_at_destroy(purge, observed));
        self.clean_up(inventory, member_key, disposal, Departure::ClusterStops).await
    }

    pub(super) fn warn_of_leftovers(&self, inventory: &Inventory, member_key: &MemberKey, cause: &str) {
        if let Some(entry) = inventory.record.entry(member_key) {
            let detail = format!(
                "{cause}. Once you can, remove the container {}, the keys in {} and the data in {}.",
                entry.paths.container,
                member_key.config_dir(),
                member_key.data_dir
            );
            self.warn("A member's container and keys were left on its host", detail);
        }
    }

    /// Another member that lives in this one's `data_dir`, on the same machine under another address.
    fn tenant<'a>(&self, inventory: &'a Inventory, entry: &Entry, inspection: &Inspection) -> Option<&'a MemberKey> {
        let lives_there = |(other, theirs): &&(Entry, Inspection)| {
            other.key != entry.key
                && within(&other.data(), &entry.key.data_dir).is_some()
                && theirs.found.as_ref().is_some_and(|found| inspection.lists(found))
        };
        let live = self.held(inventory).phase != Phase::Destroyed;
        inventory.inspections.values().find(lives_there).map(|(other, _)| &other.key).filter(|_| live)
    }

    #[boxed]
    pub(super) async fn clean_up(
        &self,
        inventory: &Inventory,
        member_key: &MemberKey,
        disposal: Disposal,
        departure: Departure,
    ) -> Result<()> {
        let Some((entry, inspection)) = inventory.inspections.get(member_key) else {
            let host = inventory.record.entry(member_key).map(|entry| entry.route.to_string()).unwrap_or_default();
            self.warn_of_leftovers(inventory, member_key, &format!("{host} cannot be reached"));
            return Ok(());
        };
        let docker = self.observer.docker(entry);
        self.observer.forget(member_key);
        self.observer.connections.close(&member_key.peer_url);
        let erase = async {
            for id in inspection.found.iter().map(|found| &found.id).chain(&inspection.leftovers) {
                docker.remove(id).await?;
            }
            let replaced = inspection
                .foreign_record(&inventory.record.incarnation)
                .is_some_and(|record| record.phase != Phase::Destroyed);
            if inspection.has_no_image || inspection.name_taken || replaced && inspection.found.is_none() {
                return Ok(());
            }
            let files = Files { docker: &docker, helper: self.actor().helper(member_key), through: None };
            let shared = |path: &String| {
                inventory.inspections.values().any(|(other, _)| {
                    let stays = self.actor().wanted_member(&other.key).is_some()
                        && self.held(inventory).phase != Phase::Destroyed;
                    stays
                        && other.route.host_id() == entry.route.host_id()
                        && other.paths.files.values().any(|theirs| theirs == path)
                })
            };
            // The API cannot delete a file, so the keys of a member that was taken over are emptied.
            for path in [flags::SERVER_KEY, flags::PEER_KEY].iter().filter_map(|flag| entry.paths.files.get(*flag)) {
                if within(path, &member_key.config_dir()).is_none()
                    && inspection.files.contains_key(path)
                    && !shared(path)
                {
                    let (directory, name) = parent_and_name(path);
                    files.overwrite(directory, &[(name.into(), Item::File(File::private("")))], (0, 0)).await?;
                }
            }
            self.dispose_of_data(inventory, (entry, inspection), &files, disposal, departure).await?;
            let mut kept = self.config_dir_items();
            if kept.is_empty() {
                kept = inventory.record.items();
            }
            let kept: Vec<_> = kept.into_iter().map(|(name, item)| (format!("{member_key}/{name}"), item)).collect();
            files.empty(CONFIG_ROOT, &[&member_key.name], &kept).await
        };
        erase.await.with_context(|| format!("Cannot clean up after {member_key} on {}", docker.host.route))
    }

    async fn dispose_of_data(
        &self,
        inventory: &Inventory,
        (entry, inspection): (&Entry, &Inspection),
        files: &Files<'_>,
        disposal: Disposal,
        departure: Departure,
    ) -> Result<()> {
        let (member_key, data) = (&entry.key, entry.data());
        let tenant = self.tenant(inventory, entry, inspection);
        let reason_to_keep = match (tenant, &inspection.missing_mount) {
            (Some(tenant), _) => Some(format!("{tenant} keeps its data in {} too", member_key.data_dir)),
            (_, Some(mount_point)) => Some(format!("Nothing is mounted at {mount_point}")),
            _ => (disposal == Disposal::SetAside)
                .then(|| format!("The data of {member_key} is damaged, or another cluster's")),
        };
        if let Some(reason) = reason_to_keep.as_ref().filter(|_| disposal != Disposal::Keep) {
            let detail = format!("{reason}. Delete {data}/member on {} once you no longer need it.", entry.route);
            self.warn("A member's data was not purged", detail);
        } else if disposal == Disposal::Purge {
            purge(files, entry).await?;
        }
        let has_data_left = entry.shares_data_dir || disposal != Disposal::Purge && inspection.has_data();
        if has_data_left && tenant.is_none() && inspection.missing_mount.is_none() {
            let left_cluster = departure == Departure::ClusterGoesOn;
            let marker = Marker { left_cluster, ..Marker::new(&self.held(inventory), entry) };
            // A full or failing data disk must not keep the member's keys on its host.
            if let Err(error) = self.update_marker(files, entry, &marker).await {
                tracing::warn!("cannot mark the data of {member_key}: {error:#}");
            }
        }
        Ok(())
    }

    async fn update_marker(&self, files: &Files<'_>, entry: &Entry, marker: &Marker) -> Result<()> {
        match Marker::read(files, &entry.key.data_dir).await? {
            Some(newer) if newer.generation > marker.generation => Ok(()),
            _ => files.write(&entry.key.data_dir, &marker.items(), self.owner_of(entry)).await,
        }
    }
}

async fn purge(files: &Files<'_>, entry: &Entry) -> Result<()> {
    let (member_key, data) = (&entry.key, entry.data());
    if entry.shares_data_dir {
        files.empty(&data, &["member"], &[]).await
    } else if member_key.data_dir == default_data_dir(&member_key.name) {
        let (parent, name) = parent_and_name(&member_key.data_dir);
        files.empty(parent, &[name], &[]).await
    } else {
        files.empty(&member_key.data_dir, &["member", PROVIDER_DIR], &[]).await
    }
}
