//! Replaces a cluster's data. Everything is staged in fresh directories first; only then do members stop, and from the
//! moment that the record says so, any apply finishes the switch.

use super::Engine;
use super::destroy::Departure;
use crate::backup::{self, Verified};
use crate::cluster::config::input::{Restore, Source};
use crate::cluster::config::{Member, Seat};
use crate::cluster::observer::{Survey, log};
use crate::cluster::planner::{Disposal, Refusal};
use crate::cluster::record::{ANNEX, Entry, Owner, Phase, Restoring};
use crate::etcd::Version;
use crate::runtime::{Container, Files, Item, Mount, parent_and_name};
use crate::support::all_ok;
use crate::support::{Problem, boxed, join, now, random_id};
use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;

/// More revisions than a cluster makes between a snapshot and its restore, so that watchers see none twice.
const REVISION_BUMP: i64 = 1_000_000_000;
pub(super) const SCRATCH: &str = "staging";
pub(super) const REFUSED: &str = "The restore cannot start";

/// Its host is away, and the cluster does not count it among its members any more.
fn is_long_gone(survey: &Survey, seat: &Seat) -> bool {
    let seen = &survey.seen;
    seen.roster.is_some() && seen.place(seat).is_some_and(|place| place.site.is_err() && seen.peer_at(place).is_none())
}

impl Engine {
    #[boxed]
    pub(super) async fn restore(&mut self, restore: &Restore) -> Result<()> {
        let mut survey = loop {
            let survey = self.look().await?;
            if self.may_proceed(&survey).await? && self.take_turn(&survey).await? {
                break survey;
            }
        };
        if survey.record.restored.contains(&restore.id) {
            if survey.record.phase == Phase::Live && self.restore_downtime.is_none() {
                let detail = format!(
                    "The restore {:?} has run before, so its source was not read again. Only a new id replaces the data.",
                    restore.id
                );
                self.warn("No restore runs twice", detail);
            }
            return Ok(());
        }
        self.check_everyone_can_stop(&survey, &restore.source)?;
        // Hosts that are away may hold any generation, and their record must never pass for the newer. The clock is
        // ahead of every count.
        survey.record.generation = survey.record.generation.max(now().unsigned_abs());
        self.vet_clocks(&survey)?;
        self.announce_candidates(&survey).await?;
        for (entry, look) in survey.looks.values() {
            let docker = self.observer.docker(entry);
            all_ok(look.leftovers.iter().map(|id| docker.remove(id))).await?;
        }
        let versions = all_ok(self.actor().wanted.iter().map(async |member| {
            let image_id = self.vet_host(&survey, member).await?;
            self.version_of(&survey, member, &image_id).await
        }))
        .await?;
        self.vet_allowed_names(&survey, versions.iter().copied().min())?;
        let (_directory, file) = match &restore.source {
            Source::Snapshot(location) => (None, backup::verify(location).await?),
            Source::Survivor(name) => {
                self.claim(&survey).await?;
                self.snapshot_of_survivor(&survey, name).await.map(|(directory, file)| (Some(directory), file))?
            }
        };
        self.claim(&survey).await?;
        self.discard_staged(&survey).await;

        let record = self.held(&survey);
        let (data_path, token) = (record.fresh_path(), random_id());
        let entries = self.actor().wanted.iter().map(|member| self.restored_entry(&survey, member, &data_path));
        let entries = all_ok(entries).await?;
        self.amend(&survey, |record| record.staging = Some(data_path.clone())).await?;
        // With no member to ask, each earlier restore may have taken the revision a bump further than this snapshot knows.
        let reached = survey.seen.pulses.values().map(|pulse| pulse.revision).max();
        let bump = REVISION_BUMP + reached.unwrap_or(REVISION_BUMP * record.restored.len() as i64);
        tracing::info!("{}: stage the snapshot on every host", record.name);
        let staging = self.actor().wanted.iter().zip(&versions).map(async |(member, version)| {
            let staged = self.stage(member, *version, &file, (&entries, &token), bump).await;
            staged.with_context(|| {
                format!("Cannot stage the snapshot for {} on {}. No data was changed", member.name, member.route)
            })
        });
        let failure = join_all(staging).await.into_iter().find_map(Result::err);
        let survey = self.look().await?;
        let interrupted = || self.stop.is_cancelled().then(|| super::interrupted("the restore, which changed no data"));
        let unstoppable = || self.check_everyone_can_stop(&survey, &restore.source).err();
        if let Some(error) = failure.or_else(interrupted).or_else(unstoppable) {
            self.discard_staged(&survey).await;
            return Err(error);
        }
        if versions.iter().any(|version| !version.bumps_revisions()) {
            let detail = "That takes etcd 3.4.27 or 3.5.10. Revisions may go back, so restart every client that watches, Kubernetes above all.";
            self.warn("The revision could not be bumped", detail.into());
        }
        self.amend(&survey, |record| {
            record.entries.retain(|entry| entry.owner == Owner::Cluster || !is_long_gone(&survey, &entry.seat));
            (record.staging, record.restoring) = (None, Some(Restoring { id: restore.id.clone(), entries }));
        })
        .await?;
        self.switch_over(&survey).await
    }

    /// A later purge deletes the member's own data from before the restore, but not damaged data or anybody else's.
    async fn restored_entry(&self, survey: &Survey, member: &Member, data_path: &str) -> Result<Entry> {
        let (record, seat) = (self.held(survey), member.seat());
        let is_damaged =
            survey.seen.place(&seat).and_then(|place| place.process()).is_some_and(|process| process.damaged);
        let (lodger, mount_point) = match record.entry(&seat) {
            Some(old) => (old.lodger || is_damaged, old.mount_point.clone()),
            None => (!self.existing_data(member).await?.locations.is_empty(), None),
        };
        Ok(Entry { data_path: data_path.into(), lodger, mount_point, ..self.new_entry(member) })
    }

    /// Frees the room that a restore took before it failed or was killed.
    pub(super) async fn discard_staged(&self, survey: &Survey) {
        let Some(path) = self.turn.record().and_then(|record| record.staging.as_deref()) else { return };
        let hosts = survey.looks.values().map(|(entry, _)| entry).filter(|entry| entry.owner == Owner::Cluster);
        let names = [parent_and_name(path).1, SCRATCH];
        join_all(hosts.flat_map(|entry| names.map(|name| self.empty_annex(entry, name)))).await;
    }

    /// An old member that went on running could take writes that nobody would ever see again.
    fn check_everyone_can_stop(&self, survey: &Survey, source: &Source) -> Result<()> {
        if let (Source::Survivor(name), true) = (source, survey.seen.roster.is_some()) {
            let detail = format!(
                "The cluster has a quorum, so rebuilding it from {name} could only lose writes. Remove the restore block: a plain apply repairs or replaces members."
            );
            bail!(Problem::new(REFUSED, detail));
        }
        let lockout = Refusal::of_lockout(&survey.seen).filter(|_| matches!(source, Source::Survivor(_)));
        let wanted = survey.seen.places.iter().filter(|place| self.actor().wanted_member(&place.seat).is_some());
        if let Some(refusal) = lockout.or(wanted.filter_map(Refusal::of_missing_disk).next()) {
            bail!(Problem::new(refusal.summary(), refusal.to_string()));
        }
        let configured = |place: &&crate::cluster::planner::observation::Place| {
            self.actor().wanted_member(&place.seat).is_some()
                || survey.record.entry(&place.seat).is_some_and(|entry| !self.actor().owns(entry))
                    && !is_long_gone(survey, &place.seat)
        };
        if let Some((place, cause)) =
            survey.seen.places.iter().filter(configured).find_map(|place| Some((place, place.site.as_ref().err()?)))
        {
            bail!(Problem::new(
                REFUSED,
                format!(
                    "Every member must stop, but {} cannot: {cause}. Bring {} back, or take the member out of the configuration.",
                    place.seat, place.spot.address
                )
            ));
        }
        let running = survey.seen.peers().filter(|peer| {
            survey.seen.place_of(peer).is_none_or(|place| place.site.is_err() && survey.seen.serves(peer))
        });
        match join(running.map(|peer| peer.label()), ", ") {
            names if names.is_empty() => Ok(()),
            names => bail!(Problem::new(
                REFUSED,
                format!("Every member must stop, but we cannot stop {names}. Remove them from the cluster first.")
            )),
        }
    }

    pub(super) async fn empty_annex(&self, entry: &Entry, name: &str) -> Result<()> {
        let docker = self.observer.docker(entry);
        Files { docker: &docker, helper: self.actor().helper(&entry.seat), through: None }
            .empty(&format!("{}/{ANNEX}", entry.seat.data_dir), &[name], &[])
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
        let (docker, helper) = (self.observer.engines.get(&member.route), self.actor().helper(&member.seat()));
        let files = Files { docker: &docker, helper: helper.clone(), through: None };
        let staged = async {
            let directories = [ANNEX.into(), format!("{ANNEX}/{SCRATCH}")].map(|path| (path, Item::Directory));
            files.write_owned(&[(&member.data_dir, directories.into())], member.owner()).await?;
            files
                .write_stream(
                    &format!("{}/{ANNEX}/{SCRATCH}/snapshot.db", member.data_dir),
                    file.size,
                    member.owner(),
                    file.read().await?,
                )
                .await?;
            let mut args = vec![
                "snapshot".to_owned(),
                "restore".into(),
                format!("/data/{ANNEX}/{SCRATCH}/snapshot.db"),
                format!("--data-dir=/data{}", entries[0].data_path),
                format!("--name={}", member.name),
                format!("--initial-advertise-peer-urls={}", member.peer.url()),
                format!(
                    "--initial-cluster={}",
                    join(entries.iter().map(|entry| format!("{}={}", entry.seat, entry.seat.peer_url)), ",")
                ),
                format!("--initial-cluster-token={token}"),
            ];
            if version.bumps_revisions() {
                args.extend([format!("--bump-revision={bump}"), "--mark-compacted".into()]);
            }
            let Container { entrypoint, user, group, .. } =
                member.outline(&self.actor().spec.defaults.heritage, &member.trust(now()));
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
        staged.and(self.empty_annex(&Entry::new(member, &Owner::Cluster), SCRATCH).await)
    }

    /// Stops every old member, then points the record at the staged data. The loop starts the members from there.
    #[boxed]
    pub(super) async fn switch_over(&mut self, survey: &Survey) -> Result<()> {
        let record = self.held(survey);
        let Some(Restoring { id, entries }) = record.restoring.clone() else { return Ok(()) };
        ensure!(
            self.actor().owner == Owner::Cluster,
            Problem::new("A restore is under way", "Apply the cluster first, which finishes it.")
        );
        tracing::info!("{}: stop every member, and switch to the restored data", record.name);
        self.confirm_turn().await?;
        if record.phase == Phase::Live {
            self.restore_downtime = Some(self.downtimes.begin());
        }
        let stays = |old: &Entry| old.owner != Owner::Cluster || entries.iter().any(|new| new.seat == old.seat);
        let stops = record.entries.iter().map(async |old| match survey.looks.get(&old.seat) {
            Some((_, look)) if stays(old) => {
                self.observer.lines.close(&old.seat.peer_url);
                let docker = self.observer.docker(old);
                all_ok(look.found.iter().map(|found| docker.remove(&found.id))).await.map(drop)
            }
            None if old.owner != Owner::Cluster || self.actor().wanted_member(&old.seat).is_some() => bail!(Problem::new(
                "The restore cannot finish",
                format!(
                    "{} on {} must stop, and cannot be reached. Bring it back, or take the member out of the configuration, and apply again.",
                    old.seat, old.route
                )
            )),
            // Its host has a new address. The container is swept from there, and the paths are its successor's.
            None if survey.looks.values().any(|(_, look)| look.hosts(&old.seat)) => Ok(()),
            _ => self.clean_up(survey, &old.seat, Disposal::Keep, Departure::ClusterGoesOn).await,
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
        self.amend(survey, |record| {
            // Members that are managed apart join anew with their own apply.
            let fresh = record.fresh_path();
            record.entries.retain(|entry| entry.owner != Owner::Cluster);
            for entry in &mut record.entries {
                (entry.data_path, entry.lodger) = (fresh.clone(), true);
            }
            record.entries.extend(entries);
            (record.restoring, record.cluster_id) = (None, None);
            record.restored.insert(id);
            if record.phase != Phase::Live {
                (record.phase, record.seeded) = (Phase::Founding { token: None }, true);
            }
        })
        .await?;
        self.turn.forget_lease();
        self.steps_done += 1;
        Ok(())
    }
}
