//! Replaces a cluster's data. Everything is staged in fresh directories first; only then do members stop, and from the
//! moment that the record says so, any apply finishes the switch.

use super::Reconciler;
use super::destroy::Departure;
use crate::backup::{self, Verified};
use crate::cluster::config::input::{Restore, Source};
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::observer::{Inventory, log};
use crate::cluster::planner::{Disposal, Refusal};
use crate::cluster::record::{Entry, Owner, PROVIDER_DIR, Phase, Restoring};
use crate::etcd::Version;
use crate::runtime::{Container, Files, Item, Mount, parent_and_name};
use crate::support::all_ok;
use crate::support::{UserError, boxed, join, now, random_id};
use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;

/// More revisions than a cluster makes between a snapshot and its restore, so that watchers see none twice.
const REVISION_BUMP: i64 = 1_000_000_000;
pub(super) const SCRATCH: &str = "staging";
pub(super) const REFUSED: &str = "The restore cannot start";

/// Its host is away, and the cluster does not count it among its members any more.
fn is_long_gone(inventory: &Inventory, member_key: &MemberKey) -> bool {
    let observation = &inventory.observation;
    observation.member_list.is_some()
        && observation
            .member(member_key)
            .is_some_and(|observed| observed.host_state.is_err() && observation.peer_at(observed).is_none())
}

impl Reconciler {
    #[boxed]
    pub(super) async fn restore(&mut self, restore: &Restore) -> Result<()> {
        let mut inventory = loop {
            let inventory = self.take_inventory().await?;
            if self.may_proceed(&inventory).await? && self.acquire_lock(&inventory).await? {
                break inventory;
            }
        };
        if inventory.record.restored.contains(&restore.id) {
            if inventory.record.phase == Phase::Live && self.restore_downtime.is_none() {
                let detail = format!(
                    "The restore {:?} has run before, so its source was not read again. Only a new id replaces the data.",
                    restore.id
                );
                self.warn("No restore runs twice", detail);
            }
            return Ok(());
        }
        self.check_everyone_can_stop(&inventory, &restore.source)?;
        // Hosts that are away may hold any generation, and their record must never pass for the newer. The clock is
        // ahead of every count.
        inventory.record.generation = inventory.record.generation.max(now().unsigned_abs());
        self.check_clocks(&inventory)?;
        self.announce_candidates(&inventory).await?;
        for (entry, inspection) in inventory.inspections.values() {
            let docker = self.observer.docker(entry);
            all_ok(inspection.leftovers.iter().map(|id| docker.remove(id))).await?;
        }
        let versions = all_ok(self.actor().wanted.iter().map(async |member| {
            let image_id = self.check_host(&inventory, member).await?;
            self.version_of(&inventory, member, &image_id).await
        }))
        .await?;
        self.check_allowed_names(&inventory, versions.iter().copied().min())?;
        let (_directory, file) = match &restore.source {
            Source::Snapshot(location) => (None, backup::verify(location).await?),
            Source::Survivor(name) => {
                self.raise_fence(&inventory).await?;
                self.snapshot_of_survivor(&inventory, name).await.map(|(directory, file)| (Some(directory), file))?
            }
        };
        self.raise_fence(&inventory).await?;
        self.discard_staged(&inventory).await;

        let record = self.held(&inventory);
        let (data_path, token) = (record.fresh_path(), random_id());
        let entries = self.actor().wanted.iter().map(|member| self.restored_entry(&inventory, member, &data_path));
        let entries = all_ok(entries).await?;
        self.update_record(&inventory, |record| record.staging = Some(data_path.clone())).await?;
        // With no member to ask, each earlier restore may have taken the revision a bump further than this snapshot knows.
        let reached = inventory.observation.statuses.values().map(|status| status.revision).max();
        let bump = REVISION_BUMP + reached.unwrap_or(REVISION_BUMP * record.restored.len() as i64);
        tracing::info!("{}: stage the snapshot on every host", record.name);
        let staging = self.actor().wanted.iter().zip(&versions).map(async |(member, version)| {
            let staged = self.stage(member, *version, &file, (&entries, &token), bump).await;
            staged.with_context(|| {
                format!("Cannot stage the snapshot for {} on {}. No data was changed", member.name, member.route)
            })
        });
        let failure = join_all(staging).await.into_iter().find_map(Result::err);
        let inventory = self.take_inventory().await?;
        let interrupted = || self.stop.is_cancelled().then(|| super::interrupted("the restore, which changed no data"));
        let unstoppable = || self.check_everyone_can_stop(&inventory, &restore.source).err();
        if let Some(error) = failure.or_else(interrupted).or_else(unstoppable) {
            self.discard_staged(&inventory).await;
            return Err(error);
        }
        if versions.iter().any(|version| !version.bumps_revisions()) {
            let detail = "That takes etcd 3.4.27 or 3.5.10. Revisions may go back, so restart every client that watches, Kubernetes above all.";
            self.warn("The revision could not be bumped", detail.into());
        }
        self.update_record(&inventory, |record| {
            record.entries.retain(|entry| entry.owner == Owner::Cluster || !is_long_gone(&inventory, &entry.key));
            (record.staging, record.restoring) = (None, Some(Restoring { id: restore.id.clone(), entries }));
        })
        .await?;
        self.switch_over(&inventory).await
    }

    /// A later purge deletes the member's own data from before the restore, but not damaged data or anybody else's.
    async fn restored_entry(&self, inventory: &Inventory, member: &Member, data_path: &str) -> Result<Entry> {
        let (record, member_key) = (self.held(inventory), member.key());
        let is_damaged = inventory
            .observation
            .member(&member_key)
            .and_then(|observed| observed.process())
            .is_some_and(|process| process.damaged);
        let (shares_data_dir, mount_point) = match record.entry(&member_key) {
            Some(old) => (old.shares_data_dir || is_damaged, old.mount_point.clone()),
            None => (!self.existing_data(member).await?.locations.is_empty(), None),
        };
        Ok(Entry { data_path: data_path.into(), shares_data_dir, mount_point, ..self.new_entry(member) })
    }

    /// Frees the room that a restore took before it failed or was killed.
    pub(super) async fn discard_staged(&self, inventory: &Inventory) {
        let Some(path) = self.lock.record().and_then(|record| record.staging.as_deref()) else { return };
        let hosts =
            inventory.inspections.values().map(|(entry, _)| entry).filter(|entry| entry.owner == Owner::Cluster);
        let names = [parent_and_name(path).1, SCRATCH];
        join_all(hosts.flat_map(|entry| names.map(|name| self.empty_provider_subdir(entry, name)))).await;
    }

    /// An old member that went on running could take writes that nobody would ever see again.
    fn check_everyone_can_stop(&self, inventory: &Inventory, source: &Source) -> Result<()> {
        if let (Source::Survivor(name), true) = (source, inventory.observation.member_list.is_some()) {
            let detail = format!(
                "The cluster has a quorum, so rebuilding it from {name} could only lose writes. Remove the restore block: a plain apply repairs or replaces members."
            );
            bail!(UserError::new(REFUSED, detail));
        }
        let lockout = Refusal::of_lockout(&inventory.observation).filter(|_| matches!(source, Source::Survivor(_)));
        let wanted = inventory
            .observation
            .observed_members
            .iter()
            .filter(|observed| self.actor().wanted_member(&observed.key).is_some());
        if let Some(refusal) = lockout.or(wanted.filter_map(Refusal::of_missing_disk).next()) {
            bail!(UserError::new(refusal.summary(), refusal.to_string()));
        }
        let configured = |observed: &&crate::cluster::planner::observation::ObservedMember| {
            self.actor().wanted_member(&observed.key).is_some()
                || inventory.record.entry(&observed.key).is_some_and(|entry| !self.actor().owns(entry))
                    && !is_long_gone(inventory, &observed.key)
        };
        if let Some((observed, cause)) = inventory
            .observation
            .observed_members
            .iter()
            .filter(configured)
            .find_map(|observed| Some((observed, observed.host_state.as_ref().err()?)))
        {
            bail!(UserError::new(
                REFUSED,
                format!(
                    "Every member must stop, but {} cannot: {cause}. Bring {} back, or take the member out of the configuration.",
                    observed.key, observed.location.address
                )
            ));
        }
        let running = inventory.observation.peers().filter(|peer| {
            inventory
                .observation
                .member_of(peer)
                .is_none_or(|observed| observed.host_state.is_err() && inventory.observation.serves(peer))
        });
        match join(running.map(|peer| peer.label()), ", ") {
            names if names.is_empty() => Ok(()),
            names => bail!(UserError::new(
                REFUSED,
                format!("Every member must stop, but we cannot stop {names}. Remove them from the cluster first.")
            )),
        }
    }

    pub(super) async fn empty_provider_subdir(&self, entry: &Entry, name: &str) -> Result<()> {
        let docker = self.observer.docker(entry);
        Files { docker: &docker, helper: self.actor().helper(&entry.key), through: None }
            .empty(&format!("{}/{PROVIDER_DIR}", entry.key.data_dir), &[name], &[])
            .await
    }

    /// The tool writes below the scratch directory's sibling, which no member uses until the switch.
    async fn stage(
        &self,
        member: &Member,
        version: Version,
        file: &Verified,
        (entries, token): (&[Entry], &str),
        bump: i64,
    ) -> Result<()> {
        let (docker, helper) = (self.observer.runtimes.get(&member.route), self.actor().helper(&member.key()));
        let files = Files { docker: &docker, helper: helper.clone(), through: None };
        let staged = async {
            let directories =
                [PROVIDER_DIR.into(), format!("{PROVIDER_DIR}/{SCRATCH}")].map(|path| (path, Item::Directory));
            files.write_owned(&[(&member.data_dir, directories.into())], member.owner()).await?;
            files
                .write_stream(
                    &format!("{}/{PROVIDER_DIR}/{SCRATCH}/snapshot.db", member.data_dir),
                    file.size,
                    member.owner(),
                    file.read().await?,
                )
                .await?;
            let mut args = vec![
                "snapshot".to_owned(),
                "restore".into(),
                format!("/data/{PROVIDER_DIR}/{SCRATCH}/snapshot.db"),
                format!("--data-dir=/data{}", entries[0].data_path),
                format!("--name={}", member.name),
                format!("--initial-advertise-peer-urls={}", member.peer.url()),
                format!(
                    "--initial-cluster={}",
                    join(entries.iter().map(|entry| format!("{}={}", entry.key, entry.key.peer_url)), ",")
                ),
                format!("--initial-cluster-token={token}"),
            ];
            if version.bumps_revisions() {
                args.extend([format!("--bump-revision={bump}"), "--mark-compacted".into()]);
            }
            let Container { entrypoint, user, group, .. } =
                member.outline(&self.actor().spec.defaults.pinned, &member.trust(now()));
            let etcd = entrypoint.concat();
            let tool = if version.minor() == (3, 4) { "etcdctl" } else { "etcdutl" };
            let entrypoint =
                vec![etcd.rsplit_once('/').map_or(tool.into(), |(directory, _)| format!("{directory}/{tool}"))];
            let finished = docker
                .run(&Container {
                    entrypoint,
                    args,
                    user,
                    group,
                    mounts: vec![Mount::bind(&member.data_dir, "/data")],
                    ..helper.container()
                })
                .await?;
            ensure!(finished.succeeded, "{tool} failed:\n{}", log::excerpt(&finished.output));
            Ok(())
        };
        let staged = staged.await;
        staged.and(self.empty_provider_subdir(&Entry::new(member, &Owner::Cluster), SCRATCH).await)
    }

    /// Stops every old member, then points the record at the staged data. The loop starts the members from there.
    #[boxed]
    pub(super) async fn switch_over(&mut self, inventory: &Inventory) -> Result<()> {
        let record = self.held(inventory);
        let Some(Restoring { id, entries }) = record.restoring.clone() else { return Ok(()) };
        ensure!(
            self.actor().owner == Owner::Cluster,
            UserError::new("A restore is under way", "Apply the cluster first, which finishes it.")
        );
        tracing::info!("{}: stop every member, and switch to the restored data", record.name);
        self.confirm_lock().await?;
        if record.phase == Phase::Live {
            self.restore_downtime = Some(self.downtimes.begin());
        }
        let stays = |old: &Entry| old.owner != Owner::Cluster || entries.iter().any(|new| new.key == old.key);
        let stops = record.entries.iter().map(async |old| match inventory.inspections.get(&old.key) {
            Some((_, inspection)) if stays(old) => {
                self.observer.connections.close(&old.key.peer_url);
                let docker = self.observer.docker(old);
                all_ok(inspection.found.iter().map(|found| docker.remove(&found.id))).await.map(drop)
            }
            None if old.owner != Owner::Cluster || self.actor().wanted_member(&old.key).is_some() => bail!(UserError::new(
                "The restore cannot finish",
                format!(
                    "{} on {} must stop, and cannot be reached. Bring it back, or take the member out of the configuration, and apply again.",
                    old.key, old.route
                )
            )),
            // Its host has a new address. The container is swept from there, and the paths are its successor's.
            None if inventory.inspections.values().any(|(_, inspection)| inspection.hosts(&old.key)) => Ok(()),
            _ => self.clean_up(inventory, &old.key, Disposal::Keep, Departure::ClusterGoesOn).await,
        });
        all_ok(stops).await?;
        if record.phase == Phase::Live {
            let kept = join(record.entries.iter().map(|entry| format!("{} on {}", entry.data(), entry.route)), ", ");
            self.warn(
                "The data from before the restore stays on disk",
                format!("Delete `member` in each of these once you no longer need it: {kept}."),
            );
        }
        self.observer.forget_all();
        self.update_record(inventory, |record| {
            // Members that are managed apart join anew with their own apply.
            let fresh = record.fresh_path();
            record.entries.retain(|entry| entry.owner != Owner::Cluster);
            for entry in &mut record.entries {
                (entry.data_path, entry.shares_data_dir) = (fresh.clone(), true);
            }
            record.entries.extend(entries);
            (record.restoring, record.cluster_id) = (None, None);
            record.restored.insert(id);
            if record.phase != Phase::Live {
                (record.phase, record.seeded) = (Phase::Bootstrapping { token: None }, true);
            }
        })
        .await?;
        self.lock.forget_lease();
        self.steps_done += 1;
        Ok(())
    }
}
