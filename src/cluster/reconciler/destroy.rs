//! Takes members off their hosts: containers and keys always, data only when told to.

use super::Engine;
use crate::cluster::config::{HOMES, Seat, default_data_dir, flags};
use crate::cluster::observer::{Look, Survey};
use crate::cluster::planner::{Disposal, disposal_at_destroy};
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{ANNEX, Entry, Phase};
use crate::runtime::{File, Files, Item, parent_and_name, within};
use crate::support::Problem;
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

impl Engine {
    pub async fn destroy(&mut self, limit: Duration) -> Result<()> {
        let work = async |engine: &mut Self| {
            let mut survey = engine.look().await?;
            let lost = |survey: &Survey| {
                survey.record.entries.iter().filter(|entry| !survey.looks.contains_key(&entry.seat)).count()
            };
            if lost(&survey) * 2 > survey.record.entries.len() {
                let detail = format!(
                    "Most hosts cannot be reached, so nothing was removed and the state keeps the cluster's keys. Restore the \
                     connection and destroy again. If the hosts are gone for good, use terraform state rm.{}",
                    survey.silences()
                );
                bail!(Problem::new("The cluster cannot be destroyed", detail));
            }
            // Hosts that hold another cluster's record now, and nothing of this one, are not ours to write to.
            if !survey.recorded
                && survey
                    .looks
                    .values()
                    .all(|(_, look)| look.found.is_none() && look.record().is_ok_and(|record| record.is_some()))
            {
                return Ok(());
            }
            while !engine.take_turn(&survey).await? {
                survey = engine.look().await?;
            }
            survey.record.phase = Phase::Destroyed;
            engine.claim(&survey).await?;
            engine.turn.release().await;
            engine.clean_up_all(&survey, engine.actor().spec.purge_data).await
        };
        self.within(limit, work).await
    }

    /// Takes one `flexkube_etcd_member` out. Where that cannot be done by a vote, it does what needs none.
    pub async fn leave(&mut self, limit: Duration) -> Result<()> {
        let mut survey = self.look().await?;
        while survey.seen.roster.is_none() && !self.take_turn(&survey).await? {
            survey = self.look().await?;
        }
        let mut successors =
            survey.looks.values().filter_map(|(_, look)| look.foreign_record(&survey.record.incarnation));
        if successors.any(|new| new.phase == Phase::Live && new.entries.iter().any(|entry| self.actor().owns(entry))) {
            let detail = "Its cluster was replaced and has kept it, but this resource still has the old access. Put it back, apply, and then remove it. If the whole cluster is to go, use `terraform state rm`.";
            bail!(Problem::new("The member cannot leave yet", detail));
        }
        let own = || survey.record.entries.iter().filter(|entry| self.actor().owns(entry));
        let gone = survey.record.phase == Phase::Destroyed
            || survey.looks.values().all(|(_, look)| look.found.is_none())
                && survey.causes.is_empty()
                && !survey.recorded;
        let stranded = survey.seen.roster.is_none()
            && !survey.looks.is_empty()
            && own().all(|entry| !survey.looks.contains_key(&entry.seat));
        let seats: Vec<_> = own().map(|entry| entry.seat.clone()).collect();
        if gone || seats.is_empty() {
            for seat in &seats {
                self.clean_up_at_destroy(&survey, seat, self.actor().spec.purge_data).await?;
            }
            for taken_over in
                self.actor().settled.iter().filter(|old| !gone && survey.record.entry(&old.seat()).is_some())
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
                seats[0]
            );
            self.warn("The member could not be removed from etcd", detail);
            self.claim(&survey).await?;
            return self.amend(&survey, |record| record.entries.retain(|entry| !seats.contains(&entry.seat))).await;
        }
        self.update(None, limit).await.map_err(|error| match error.downcast::<Problem>() {
            Ok(Problem { summary, detail }) if summary.contains("quorum") => {
                let way_out = "To destroy the whole cluster, take this resource out with `terraform state rm`: the cluster's own destroy removes every member.";
                Problem::new(summary, format!("{detail}\n\n{way_out}")).into()
            }
            Ok(problem) => problem.into(),
            Err(error) => error,
        })
    }

    pub(super) async fn clean_up_all(&self, survey: &Survey, purge: bool) -> Result<()> {
        let record = self.held(survey);
        let unrecorded = survey.looks.values().filter(|(entry, _)| record.entry(&entry.seat).is_none());
        let leftovers = unrecorded.flat_map(|(entry, look)| look.leftovers.iter().map(move |id| (entry, id)));
        join_all(leftovers.map(async |(entry, id)| self.observer.docker(entry).remove(id).await)).await;
        let outcomes =
            join_all(record.entries.iter().map(|entry| self.clean_up_at_destroy(survey, &entry.seat, purge))).await;
        let most_failed = outcomes.iter().filter(|outcome| outcome.is_err()).count() * 2 > outcomes.len();
        for (entry, outcome) in record.entries.iter().zip(outcomes) {
            match outcome {
                Err(error) if !most_failed => self.warn_of_leftovers(survey, &entry.seat, &format!("{error:#}")),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn clean_up_at_destroy(&self, survey: &Survey, seat: &Seat, purge: bool) -> Result<()> {
        let disposal = survey.seen.place(seat).map_or(Disposal::Keep, |place| disposal_at_destroy(purge, place));
        self.clean_up(survey, seat, disposal, Departure::ClusterStops).await
    }

    pub(super) fn warn_of_leftovers(&self, survey: &Survey, seat: &Seat, cause: &str) {
        if let Some(entry) = survey.record.entry(seat) {
            let detail = format!(
                "{cause}. Once you can, remove the container {}, the keys in {} and the data in {}.",
                entry.paths.container,
                seat.home(),
                seat.data_dir
            );
            self.warn("A member's container and keys were left on its host", detail);
        }
    }

    /// Another member that lives in this one's `data_dir`, on the same machine under another address.
    fn tenant<'a>(&self, survey: &'a Survey, entry: &Entry, look: &Look) -> Option<&'a Seat> {
        let lives_there = |(other, theirs): &&(Entry, Look)| {
            other.seat != entry.seat
                && within(&other.data(), &entry.seat.data_dir).is_some()
                && theirs.found.as_ref().is_some_and(|found| look.lists(found))
        };
        let live = self.held(survey).phase != Phase::Destroyed;
        survey.looks.values().find(lives_there).map(|(other, _)| &other.seat).filter(|_| live)
    }

    #[boxed]
    pub(super) async fn clean_up(
        &self,
        survey: &Survey,
        seat: &Seat,
        disposal: Disposal,
        departure: Departure,
    ) -> Result<()> {
        let Some((entry, look)) = survey.looks.get(seat) else {
            let host = survey.record.entry(seat).map(|entry| entry.route.to_string()).unwrap_or_default();
            self.warn_of_leftovers(survey, seat, &format!("{host} cannot be reached"));
            return Ok(());
        };
        let docker = self.observer.docker(entry);
        self.observer.forget(seat);
        self.observer.lines.close(&seat.peer_url);
        let erase = async {
            for id in look.found.iter().map(|found| &found.id).chain(&look.leftovers) {
                docker.remove(id).await?;
            }
            let usurped =
                look.foreign_record(&survey.record.incarnation).is_some_and(|record| record.phase != Phase::Destroyed);
            if look.blind || look.squatted || usurped && look.found.is_none() {
                return Ok(());
            }
            let files = Files { docker: &docker, helper: self.actor().helper(seat), through: None };
            let shared = |path: &String| {
                survey.looks.values().any(|(other, _)| {
                    let stays = self.actor().wanted_member(&other.seat).is_some()
                        && self.held(survey).phase != Phase::Destroyed;
                    stays
                        && other.route.host_id() == entry.route.host_id()
                        && other.paths.files.values().any(|theirs| theirs == path)
                })
            };
            // The API cannot delete a file, so the keys of a member that was taken over are emptied.
            for path in [flags::SERVER_KEY, flags::PEER_KEY].iter().filter_map(|flag| entry.paths.files.get(*flag)) {
                if within(path, &seat.home()).is_none() && look.files.contains_key(path) && !shared(path) {
                    let (directory, name) = parent_and_name(path);
                    files.overwrite(directory, &[(name.into(), Item::File(File::private("")))], (0, 0)).await?;
                }
            }
            self.dispose_of_data(survey, (entry, look), &files, disposal, departure).await?;
            let mut kept = self.home_items();
            if kept.is_empty() {
                kept = survey.record.items();
            }
            let kept: Vec<_> = kept.into_iter().map(|(name, item)| (format!("{seat}/{name}"), item)).collect();
            files.empty(HOMES, &[&seat.name], &kept).await
        };
        erase.await.with_context(|| format!("Cannot clean up after {seat} on {}", docker.host.route))
    }

    async fn dispose_of_data(
        &self,
        survey: &Survey,
        (entry, look): (&Entry, &Look),
        files: &Files<'_>,
        disposal: Disposal,
        departure: Departure,
    ) -> Result<()> {
        let (seat, data) = (&entry.seat, entry.data());
        let tenant = self.tenant(survey, entry, look);
        let reason_to_keep = match (tenant, &look.missing_mount) {
            (Some(tenant), _) => Some(format!("{tenant} keeps its data in {} too", seat.data_dir)),
            (_, Some(mount_point)) => Some(format!("Nothing is mounted at {mount_point}")),
            _ => {
                (disposal == Disposal::SetAside).then(|| format!("The data of {seat} is damaged, or another cluster's"))
            }
        };
        if let Some(reason) = reason_to_keep.as_ref().filter(|_| disposal != Disposal::Keep) {
            let detail = format!("{reason}. Delete {data}/member on {} once you no longer need it.", entry.route);
            self.warn("A member's data was not purged", detail);
        } else if disposal == Disposal::Purge {
            purge(files, entry).await?;
        }
        let has_data_left = entry.lodger || disposal != Disposal::Purge && look.has_data();
        if has_data_left && tenant.is_none() && look.missing_mount.is_none() {
            let left_cluster = departure == Departure::ClusterGoesOn;
            let marker = Marker { left_cluster, ..Marker::new(&self.held(survey), entry) };
            // A full or failing data disk must not keep the member's keys on its host.
            if let Err(error) = self.update_marker(files, entry, &marker).await {
                tracing::warn!("cannot mark the data of {seat}: {error:#}");
            }
        }
        Ok(())
    }

    async fn update_marker(&self, files: &Files<'_>, entry: &Entry, marker: &Marker) -> Result<()> {
        match Marker::read(files, &entry.seat.data_dir).await? {
            Some(newer) if newer.generation > marker.generation => Ok(()),
            _ => files.write(&entry.seat.data_dir, &marker.items(), self.owner_of(entry)).await,
        }
    }
}

async fn purge(files: &Files<'_>, entry: &Entry) -> Result<()> {
    let (seat, data) = (&entry.seat, entry.data());
    if entry.lodger {
        files.empty(&data, &["member"], &[]).await
    } else if seat.data_dir == default_data_dir(&seat.name) {
        let (parent, name) = parent_and_name(&seat.data_dir);
        files.empty(parent, &[name], &[]).await
    } else {
        files.empty(&seat.data_dir, &["member", ANNEX], &[]).await
    }
}
