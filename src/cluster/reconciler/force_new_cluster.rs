//! Gets a snapshot out of a member that has lost its quorum.

use super::recreate::log_excerpt;
use super::restore::{REFUSED, SCRATCH};
use super::{Engine, Pace};
use crate::backup::{self, Verified};
use crate::cluster::config::{Endpoint, Launch, Member, flags};
use crate::cluster::observer::{Door, Look, PATIENCE, Survey};
use crate::cluster::planner::Leaves;
use crate::cluster::record::{ANNEX, Entry};
use crate::etcd::{Etcd, Url};
use crate::runtime::{Container, Files, Mount, Status};
use crate::support::{Problem, now};
use anyhow::{Context, Result, bail, ensure};
use std::time::Duration;

/// As much of another resource's member as the record tells.
fn recorded(entry: &Entry) -> Option<Member> {
    let endpoint = |url: &str| {
        Url::parse(url).map(|url| Endpoint { address: url.host, port: url.port, plain: url.plain, identity: None })
    };
    let (peer, server) = (endpoint(&entry.seat.peer_url)?, endpoint(&entry.client_url)?);
    Some(Member { peer, server, ..Member::default() })
}

impl Engine {
    /// A survivor that still answers has applied all that it knows to be committed. One that was restarted answers
    /// nothing without a quorum, so a copy of its data is forced into a cluster of one, where only we can reach it.
    pub(super) async fn snapshot_of_survivor(
        &self,
        survey: &Survey,
        name: &str,
    ) -> Result<(tempfile::TempDir, Verified)> {
        let survivor = survey.looks.values().find(|(entry, look)| {
            entry.seat.name == name && look.has_data() && survey.record.entry(&entry.seat).is_some()
        });
        let survivor = match survivor {
            None => self.readdressed(survey, name).await,
            survivor => survivor.cloned(),
        };
        let Some((entry, look)) = &survivor else {
            bail!(Problem::new(
                REFUSED,
                format!(
                    "from_member is {name:?}, but no member of that name can be reached and has data. Name a survivor, or restore from a snapshot."
                )
            ));
        };
        if let Some(etcd) = survey.connections.get(&entry.seat.peer_url) {
            return backup::take_temporary(&etcd.client).await;
        }
        let member = self.actor().former_member(&entry.seat).cloned().or(self.actor().member(&entry.seat));
        let trust = member.as_ref().map(|member| member.trust(now()));
        let outline = match member.as_ref().zip(trust.as_ref()) {
            Some((member, trust)) => {
                self.put(entry, self.contents(survey, entry, trust, Leaves::Former), None).await?;
                Some(member.outline(&self.actor().spec.defaults.heritage, trust))
            }
            None => look.found.as_ref().map(|found| found.container.clone()),
        };
        let (mut outline, member) = outline
            .zip(member.or_else(|| recorded(entry)))
            .with_context(|| format!("{name} has no container. Apply its resource first, or name another survivor"))?;
        outline.mounts.retain(|mount| mount.target != Launch::GUARD);
        let (docker, helper) = (self.observer.docker(entry), self.actor().helper(&entry.seat));
        if let Some(found) = &look.found {
            docker.stop_within(&found.id, 2).await?;
        }
        let copy = format!("{}/{ANNEX}/{SCRATCH}", entry.seat.data_dir);
        self.empty_annex(entry, SCRATCH).await?;
        Files { docker: &docker, helper: helper.clone(), through: None }
            .copy(&format!("{}/member", entry.data()), &copy)
            .await?;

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
        tracing::info!("{}: run a copy of {name} by itself", survey.record.name);
        let taken = async {
            docker.start(&id).await?;
            match self.await_alone(entry, look, &id).await {
                Ok(etcd) => backup::take_temporary(&etcd.client).await,
                Err(error) => {
                    bail!("{name} does not start by itself: {error:#}{}", log_excerpt(&docker, &id, &entry.seat).await)
                }
            }
        };
        let taken = taken.await;
        docker.remove(&id).await?;
        self.empty_annex(entry, SCRATCH).await?;
        taken
    }

    /// A survivor whose host has another address now, and still has its container.
    async fn readdressed(&self, survey: &Survey, name: &str) -> Option<(Entry, Look)> {
        let old = survey.record.entries.iter().find(|old| old.seat.name == name)?;
        let (entry, look) = survey.looks.values().find(|(entry, look)| {
            (&entry.seat.name, &entry.seat.data_dir) == (&old.seat.name, &old.seat.data_dir)
                && entry.seat != old.seat
                && look.hosts(&old.seat)
        })?;
        let found = self.observer.docker(entry).inspect(&old.paths.container).await.ok()?;
        Some((Entry { data_path: old.data_path.clone(), ..entry.clone() }, Look { found, ..look.clone() }))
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
