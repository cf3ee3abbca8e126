//! Replaces a cluster's data. Everything is staged in fresh directories first; only then do members stop, and from the
//! moment that the record says so, any apply finishes the switch.

use super::launch::{excerpt, log_excerpt};
use super::{Engine, Pace};
use crate::cluster::etcd::Etcd;
use crate::cluster::observe::{Door, Look, PATIENCE, Survey};
use crate::cluster::record::{ANNEX, Entry, Owner, Phase, Restoring};
use crate::cluster::spec::wish::{Restore, Source};
use crate::cluster::spec::{Endpoint, Member, flags};
use crate::cluster::version::Version;
use crate::container::{Container, Files, Item, Mount, Status, parent_and_name};
use crate::snapshot::{self, Verified};
use crate::support::all_ok;
use crate::support::{Problem, boxed, join, now, random_id};
use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use std::time::Duration;

/// More revisions than a cluster makes between a snapshot and its restore, so that watchers see none twice.
const REVISION_BUMP: i64 = 1_000_000_000;
const SCRATCH: &str = "staging";
const REFUSED: &str = "The restore cannot start";

impl Engine {
    #[boxed]
    pub(super) async fn restore(&mut self, restore: &Restore) -> Result<()> {
        let survey = loop {
            let survey = self.look().await?;
            if self.may_proceed(&survey).await? && self.take_turn(&survey).await? {
                break survey;
            }
        };
        if survey.record.restored.contains(&restore.id) {
            return Ok(());
        }
        self.check_everyone_can_stop(&survey, &restore.source)?;
        for (entry, look) in survey.looks.values() {
            let docker = self.observer.docker(entry);
            all_ok(look.leftovers.iter().map(|id| docker.remove(id))).await?;
        }
        let versions = all_ok(self.actor().wanted.iter().map(async |member| {
            let image_id = self.vet_host(&survey, member).await?;
            self.version_of(&survey, member, &image_id).await
        }))
        .await?;
        let (_directory, file) = match &restore.source {
            Source::Snapshot(location) => (None, snapshot::verify(location).await?),
            Source::Survivor(name) => {
                self.claim(&survey).await?;
                self.snapshot_of_survivor(&survey, name).await.map(|(directory, file)| (Some(directory), file))?
            }
        };
        self.claim(&survey).await?;

        let record = self.held(&survey);
        let (data_path, token) = (record.fresh_path(), random_id());
        let entry = |member| Entry { data_path: data_path.clone(), ..Entry::new(member, &Owner::Cluster) };
        let entries: Vec<_> = self.actor().wanted.iter().map(entry).collect();
        let bump = REVISION_BUMP + survey.seen.pulses.values().map(|pulse| pulse.revision).max().unwrap_or(0);
        tracing::info!("{}: stage the snapshot on every host", record.name);
        let staging = self.actor().wanted.iter().zip(&versions).map(async |(member, version)| {
            let staged = self.stage(member, *version, &file, (&entries, &token), bump).await;
            staged.with_context(|| {
                format!(
                    "Cannot stage the snapshot for {} on {}. No member was stopped, and no data was changed",
                    member.name, member.route
                )
            })
        });
        if let Some(error) = join_all(staging).await.into_iter().find_map(Result::err) {
            join_all(self.actor().wanted.iter().map(|member| self.empty_annex(member, parent_and_name(&data_path).1)))
                .await;
            return Err(error);
        }
        if versions.iter().any(|version| !version.bumps_revisions()) {
            let detail = "That takes etcd 3.4.27 or 3.5.10. Revisions may go back, so restart every client that watches, Kubernetes above all.";
            self.warn("The revision could not be bumped", detail.into());
        }
        let survey = self.look().await?;
        self.check_everyone_can_stop(&survey, &restore.source)?;
        self.amend(&survey, |record| record.restoring = Some(Restoring { id: restore.id.clone(), entries })).await?;
        self.switch_over(&survey).await
    }

    /// An old member that went on running could take writes that nobody would ever see again.
    fn check_everyone_can_stop(&self, survey: &Survey, source: &Source) -> Result<()> {
        if let (Source::Survivor(name), true) = (source, survey.seen.roster.is_some()) {
            let detail = format!(
                "The cluster has a quorum, so rebuilding it from {name} could only lose writes. Remove the restore block: a plain apply repairs or replaces members."
            );
            bail!(Problem::new(REFUSED, detail));
        }
        let configured = |place: &&crate::cluster::observation::Place| {
            self.actor().wanted_member(&place.seat).is_some()
                || survey.record.entry(&place.seat).is_some_and(|entry| !self.actor().owns(entry))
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

    async fn empty_annex(&self, member: &Member, name: &str) -> Result<()> {
        let docker = self.observer.engines.get(&member.route);
        Files { docker: &docker, helper: self.actor().helper(&member.seat()), through: None }
            .empty(&format!("{}/{ANNEX}", member.data_dir), &[name], &[])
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
            files.write_owned(&[(&member.data_dir, vec![(ANNEX.into(), Item::Directory)])], member.owner()).await?;
            files
                .write_stream(
                    &format!("{}/{ANNEX}/{SCRATCH}/snapshot.db", member.data_dir),
                    file.size,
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
            let etcd = member.outline(&self.actor().spec.defaults.heritage, &member.trust(now())).entrypoint.concat();
            let tool = if version.minor() == (3, 4) { "etcdctl" } else { "etcdutl" };
            let entrypoint =
                vec![etcd.rsplit_once('/').map_or(tool.into(), |(directory, _)| format!("{directory}/{tool}"))];
            let (succeeded, output) = docker
                .run(&Container {
                    entrypoint,
                    args,
                    mounts: vec![Mount::bind(&member.data_dir, "/data")],
                    ..helper.container()
                })
                .await?;
            ensure!(succeeded, "{tool} failed:\n{}", excerpt(&output));
            ensure!(
                member.owner() == (0, 0),
                "it runs as a user other than root, who could not read the restored data"
            );
            Ok(())
        };
        let staged = staged.await;
        staged.and(self.empty_annex(member, SCRATCH).await)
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
        let stays = |old: &Entry| old.owner != Owner::Cluster || entries.iter().any(|new| new.seat == old.seat);
        let stops = record.entries.iter().map(async |old| match survey.looks.get(&old.seat) {
            Some((_, look)) if stays(old) => {
                self.observer.lines.close(&old.seat.peer_url);
                let docker = self.observer.docker(old);
                all_ok(look.found.iter().map(|found| docker.remove(&found.id))).await.map(drop)
            }
            None if stays(old) => bail!(Problem::new(
                "The restore cannot finish",
                format!(
                    "{} on {} must stop, and cannot be reached. Bring it back and apply again.",
                    old.seat, old.route
                )
            )),
            _ => self.clean_up(survey, &old.seat, false).await,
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
            record.entries.iter_mut().for_each(|entry| entry.data_path = fresh.clone());
            record.entries.extend(entries);
            (record.restoring, record.cluster_id) = (None, None);
            record.restored.insert(id);
            if record.phase != Phase::Live {
                record.phase = Phase::Founding { token: None };
            }
        })
        .await?;
        self.turn.forget_lease();
        self.steps_done += 1;
        Ok(())
    }

    /// A survivor that still answers has applied all that it knows to be committed. One that was restarted answers
    /// nothing without a quorum, so a copy of its data is forced into a cluster of one, where only we can reach it.
    async fn snapshot_of_survivor(&self, survey: &Survey, name: &str) -> Result<(tempfile::TempDir, Verified)> {
        let survivor = survey.looks.values().find(|(entry, look)| {
            entry.seat.name == name && look.has_data() && survey.record.entry(&entry.seat).is_some()
        });
        let Some((entry, look)) = survivor else {
            bail!(Problem::new(
                REFUSED,
                format!(
                    "from_member is {name:?}, but no member of that name can be reached and has data. Name a survivor, or restore from a snapshot."
                )
            ));
        };
        if let Some(etcd) = survey.connections.get(&entry.seat.peer_url) {
            return snapshot::take_temporary(&etcd.client).await;
        }
        let member = self.actor().former_member(&entry.seat).cloned().or(self.actor().member(&entry.seat));
        let member = member.context("from_member must be one of the cluster's own members while it does not answer")?;
        let (docker, helper) = (self.observer.docker(entry), self.actor().helper(&entry.seat));
        if let Some(found) = &look.found {
            docker.stop_within(&found.id, 2).await?;
        }
        let copy = format!("{}/{ANNEX}/{SCRATCH}", member.data_dir);
        self.empty_annex(&member, SCRATCH).await?;
        Files { docker: &docker, helper: helper.clone(), through: None }
            .copy(&format!("{}/member", entry.data()), &copy)
            .await?;

        let (heritage, trust) = (&self.actor().spec.defaults.heritage, member.trust(now()));
        self.write_files(survey, entry, &trust, crate::cluster::plan::Leaves::Former, None).await?;
        let outline = member.outline(heritage, &trust);
        let mut all = flags::parse(&outline.args);
        // Ports that no client and no old peer knows.
        let spare = member.stand_in();
        let loopback = |endpoint: &Endpoint| Endpoint { address: "127.0.0.1".into(), ..endpoint.clone() }.url();
        all.extend(flags::URLS.map(String::from).into_iter().zip([
            loopback(&spare.server),
            loopback(&spare.peer),
            loopback(&spare.server),
        ]));
        all.extend([("data-dir".into(), "/copy".into()), ("force-new-cluster".into(), "true".into())]);
        let mounts = [outline.mounts, vec![Mount::bind(&copy, "/copy")]].concat();
        let image = look.found.as_ref().map_or(outline.image, |found| found.container.image.clone());
        let alone = Container {
            image,
            entrypoint: outline.entrypoint,
            args: flags::print(&all),
            mounts,
            network_mode: Some("host".into()),
            ..helper.container()
        };
        let id = docker.create_once(&alone).await?;
        let taken = async {
            docker.start(&id).await?;
            match self.await_alone(entry, look, &id).await {
                Ok(etcd) => snapshot::take_temporary(&etcd.client).await,
                Err(error) => {
                    bail!("{name} does not start by itself: {error:#}{}", log_excerpt(&docker, &id, &entry.seat).await)
                }
            }
        };
        let taken = taken.await;
        docker.remove(&id).await?;
        self.empty_annex(&member, SCRATCH).await?;
        taken
    }

    async fn await_alone(&self, entry: &Entry, look: &Look, id: &str) -> Result<Etcd> {
        let (docker, mut pace) = (self.observer.docker(entry), Pace::default());
        loop {
            let found =
                docker.inspect(id).await?.filter(|found| found.status == Status::Running).context("it exited")?;
            let mut door = Door::new(&docker.host, self.actor(), entry, &Look { found: Some(found), ..look.clone() });
            door.urls.truncate(1);
            if let Ok(Ok(etcd)) = tokio::time::timeout(PATIENCE, door.open()).await
                && etcd.pulse(PATIENCE).await.is_ok_and(|(pulse, _)| pulse.serving)
            {
                return Ok(etcd);
            }
            ensure!(
                pace.wait("the survivor to serve", &self.stop).await? < Duration::from_secs(600),
                "it does not serve"
            );
        }
    }
}
