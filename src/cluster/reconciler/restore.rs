//! Replaces a cluster's data. Everything is staged in new directories first, and only then do the members stop. From the
//! moment that the record says so, any apply finishes the switch.

use super::interrupt::interrupted;
use super::member_host::MemberHost;
use super::{Reconciler, clean_up, force_new_cluster, keys, preflight};
use crate::backup::Restorable;
use crate::cluster::config::Member;
use crate::cluster::config::input::{Restore, Source};
use crate::cluster::observer::{Observer, data_dir};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::restore as rules;
use crate::cluster::planner::restore::Shutdown;
use crate::cluster::planner::teardown::Departure;
use crate::cluster::planner::{Disposal, Step, version};
use crate::cluster::record::{Entry, Owner, PROVIDER_DIR, Phase, Record, Restoring};
use crate::env::SnapshotFile;
use crate::etcd::{Version, log};
use crate::runtime::{Container, HostFiles, Item, Mount, parent_and_name};
use crate::support::{UserError, all_ok, boxed, join, random_id};
use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;

/// Below `<data_dir>/flexkube`, for files that are needed only while a restore is staged.
pub(super) const SCRATCH: &str = "staging";

#[boxed]
pub(super) async fn restore(run: &mut Reconciler, restore: &Restore) -> Result<()> {
    let (observer, mut inventory) = (run.observer.clone(), run.take_locked_inventory().await?);
    let actor = &observer.actor;
    if inventory.record.restored.contains(&restore.id) {
        if inventory.record.phase == Phase::Live && !run.interruption.must_finish_restore() {
            let detail = format!(
                "The restore {:?} has run before, so its source was not read again. Only a new id replaces the data.",
                restore.id
            );
            run.warn("No restore runs twice", detail);
        }
        return Ok(());
    }
    rules::check_members_can_stop(actor, &inventory.observation, &restore.source).map_err(UserError::from)?;
    inventory.record.generation = rules::generation(&inventory.record, observer.env.now());
    let versions = check_hosts(run, &inventory).await?;
    let Restorable { snapshot, highest_revision, warnings } = match &restore.source {
        Source::Backup(backup) => {
            let opened =
                run.interruption.stop.run_until_cancelled(observer.env.open_backup(backup, &actor.spec.incarnation));
            let opened = opened.await.ok_or_else(|| interrupted("the restore, which changed no data"))??;
            rules::check_version_of_snapshot(opened.snapshot.summary().version, &versions)?;
            opened
        }
        Source::Member(name) => {
            run.lock.raise_fence(&inventory).await?;
            let snapshot = force_new_cluster::snapshot_of_survivor(run, &inventory, name).await?;
            Restorable { snapshot, highest_revision: 0, warnings: vec![] }
        }
    };
    run.lock.raise_fence(&inventory).await?;
    discard_staged(run, &inventory).await;

    let record = run.lock.newest_record(&inventory).clone();
    let data_path = record.fresh_path();
    let entries =
        actor.wanted.iter().map(|member| restored_entry(&observer, (&inventory, &record), member, &data_path));
    let staging = Staging {
        observer: &observer,
        snapshot: &*snapshot,
        entries: all_ok(entries).await?,
        token: random_id(),
        revision_bump: rules::revision_bump(
            &inventory.observation,
            &record,
            highest_revision.max(snapshot.summary().revision),
            snapshot.summary().last_change,
        ),
    };
    run.lock.update_record(&inventory, |record| record.staging = Some(data_path.clone())).await?;
    tracing::info!("{}: {}", record.name, Step::StageSnapshot);
    let staged =
        all_ok(actor.wanted.iter().zip(&versions).map(|(member, version)| staging.stage(member, *version, &data_path)))
            .await;
    let inventory = run.take_inventory().await?;
    let may_switch =
        staged.and_then(|_| match run.interruption.stop.is_cancelled() {
            true => Err(interrupted("the restore, which changed no data")),
            false => Ok(rules::check_members_can_stop(actor, &inventory.observation, &restore.source)
                .map_err(UserError::from)?),
        });
    if may_switch.is_err() {
        discard_staged(run, &inventory).await;
        return may_switch;
    }
    warnings.into_iter().for_each(|(summary, detail)| run.warn(summary, detail));
    if versions.iter().any(|version| !version.bumps_revisions()) {
        let detail = "That takes etcd 3.4.27 or 3.5.10. Revisions may go back, so restart every client that watches, \
                      Kubernetes above all.";
        run.warn("The revision could not be bumped", detail);
    }
    let restoring = Restoring { id: restore.id.clone(), entries: staging.entries };
    let revision = snapshot.summary().last_change.saturating_add(staging.revision_bump);
    run.lock
        .update_record(&inventory, |record| rules::commit(record, &inventory.observation, restoring, revision))
        .await?;
    switch_over(run, &inventory).await
}

/// Gives the version of each wanted member's image.
#[boxed]
async fn check_hosts(run: &mut Reconciler, inventory: &Inventory) -> Result<Vec<Version>> {
    preflight::check_clocks(run, inventory)?;
    run.lock.announce_candidates(inventory).await?;
    preflight::announce_runtimes(run, inventory, &[]).await?;
    for inspection in inventory.inspections.values() {
        MemberHost::new(run, inventory, inspection).remove_leftovers().await?;
    }
    let observer = &run.observer;
    let versions = all_ok(observer.actor.wanted.iter().map(async |member| {
        let image_id = preflight::check_host(observer, inventory, member).await?;
        preflight::version_of(observer, inventory, member, &image_id).await
    }));
    let versions = versions.await?;
    version::check_allowed_names(&observer.actor, &inventory.observation, versions.iter().copied().min())?;
    Ok(versions)
}

async fn restored_entry(
    observer: &Observer,
    (inventory, record): (&Inventory, &Record),
    member: &Member,
    data_path: &str,
) -> Result<Entry> {
    let new = Entry { data_path: data_path.into(), ..observer.new_entry(member) };
    if let Some(old) = record.entry(&new.key) {
        return Ok(rules::restored_entry(new, old, &inventory.observation));
    }
    let existing = data_dir::existing_data(&*observer.files_of(member), member).await?;
    Ok(Entry { shares_data_dir: !existing.directories.is_empty(), ..new })
}

/// Frees the room that a restore took before it failed or was killed.
pub(super) async fn discard_staged(run: &Reconciler, inventory: &Inventory) {
    let Some(path) = run.lock.record().and_then(|record| record.staging.as_deref()) else { return };
    let entries = inventory.inspections.values().map(|inspection| &inspection.entry);
    let discard = async |entry: &Entry| {
        for directory in entry.key.directories() {
            empty_provider_subdirs(&*run.observer.files(entry, None), directory, &[parent_and_name(path).1, SCRATCH])
                .await
                .ok();
        }
    };
    join_all(entries.filter(|entry| entry.owner == Owner::Cluster).map(discard)).await;
}

pub(super) async fn empty_provider_subdirs(files: &dyn HostFiles, data_dir: &str, names: &[&str]) -> Result<()> {
    files.empty(&format!("{data_dir}/{PROVIDER_DIR}"), names, &[]).await
}

struct Staging<'a> {
    observer: &'a Observer,
    snapshot: &'a dyn SnapshotFile,
    /// Of all restored members.
    entries: Vec<Entry>,
    token: String,
    revision_bump: i64,
}

impl Staging<'_> {
    /// Unpacks the snapshot into `data_path`, which no member uses until the switch.
    #[boxed]
    async fn stage(&self, member: &Member, version: Version, data_path: &str) -> Result<()> {
        let (files, scratch) = (self.observer.files_of(member), format!("{PROVIDER_DIR}/{SCRATCH}"));
        let unpack = async {
            let directories = [PROVIDER_DIR.into(), scratch.clone()].map(|path| (path, Item::Directory));
            let for_wal = member.wal_dir.as_deref().map(|wal_dir| (wal_dir, directories[..1].to_vec()));
            let all: Vec<_> = [(&*member.data_dir, directories.into())].into_iter().chain(for_wal).collect();
            files.write_owned(&all, member.owner()).await?;
            let (path, content) = (format!("{}/{scratch}/snapshot.db", member.data_dir), self.snapshot.read());
            files.write_stream(&path, self.snapshot.summary().size, member.owner(), content).await?;
            let tool = self.tool(member, version, data_path);
            let finished = self.observer.runtime_of(member).run(&tool).await?;
            ensure!(finished.succeeded, "{} failed:\n{}", tool.entrypoint.concat(), log::excerpt(&finished.output));
            Ok(())
        };
        let staged = unpack.await.and(empty_provider_subdirs(&*files, &member.data_dir, &[SCRATCH]).await);
        staged.with_context(|| {
            format!("Cannot stage the snapshot for {} on {}. No data was changed", member.name, member.route)
        })
    }

    /// `etcdutl snapshot restore`, from the directory that has the member's etcd.
    fn tool(&self, member: &Member, version: Version, data_path: &str) -> Container {
        let initial_cluster =
            join(self.entries.iter().map(|entry| format!("{}={}", entry.key, entry.key.peer_url)), ",");
        let mut args = vec![
            "snapshot".to_owned(),
            "restore".into(),
            format!("/data/{PROVIDER_DIR}/{SCRATCH}/snapshot.db"),
            format!("--data-dir=/data{data_path}"),
            format!("--name={}", member.name),
            format!("--initial-advertise-peer-urls={}", member.peer.url()),
            format!("--initial-cluster={initial_cluster}"),
            format!("--initial-cluster-token={}", self.token),
        ];
        args.extend(member.wal_dir.iter().map(|_| format!("--wal-dir=/wal{data_path}/member/wal")));
        if version.bumps_revisions() {
            args.extend([format!("--bump-revision={}", self.revision_bump), "--mark-compacted".into()]);
        }
        let program = if version.minor() == (3, 4) { "etcdctl" } else { "etcdutl" };
        let for_wal = member.wal_dir.iter().map(|wal_dir| Mount::bind(wal_dir, "/wal"));
        let mounts = for_wal.chain([Mount::bind(&member.data_dir, "/data")]).collect();
        Container { args, mounts, ..self.observer.tool_of(member, program) }
    }
}

/// Stops every old member, then points the record at the staged data. The loop starts the members from there.
#[boxed]
pub(super) async fn switch_over(run: &mut Reconciler, inventory: &Inventory) -> Result<()> {
    let (observer, record) = (run.observer.clone(), run.lock.newest_record(inventory).clone());
    let Some(restoring) = &record.restoring else { return Ok(()) };
    if observer.actor.owner != Owner::Cluster {
        bail!(UserError::new("A restore is under way", "Apply the cluster first, which finishes it."));
    }
    tracing::info!("{}: {}", record.name, Step::SwitchToRestoredData);
    run.lock.confirm().await?;
    keys::copy_to_restored(run, inventory, &restoring.entries).await?;
    if record.phase == Phase::Live {
        run.interruption.begin_restore();
    }
    let shutdowns =
        record.entries.iter().map(async |old| match rules::shutdown_of(&observer.actor, inventory, restoring, old)? {
            Shutdown::RemoveContainer(Inspection { container: Some(container), .. }) => {
                observer.connections.close(&old.key.peer_url);
                observer.runtime(old).remove(&container.id).await
            }
            Shutdown::RemoveContainer(_) | Shutdown::Nothing => Ok(()),
            Shutdown::CleanUp => {
                clean_up::remove_member(run, inventory, &old.key, Disposal::Keep, Departure::ClusterGoesOn).await
            }
        });
    all_ok(shutdowns).await?;
    if record.phase == Phase::Live {
        let detail =
            format!("Delete `member` in each of these once you no longer need it: {}.", record.describe_directories());
        run.warn("The data from before the restore stays on disk", detail);
    }
    observer.cache.forget_all();
    run.lock.update_record(inventory, rules::switch).await?;
    run.lock.forget_lease();
    run.steps_done += 1;
    Ok(())
}
