//! Gets a snapshot out of a member that has lost its quorum.

use super::recreate::log_excerpt;
use super::restore::{REFUSED, SCRATCH};
use super::{Poller, Reconciler};
use crate::backup::{self, Verified};
use crate::cluster::config::{Endpoint, Member, StartOptions, flags};
use crate::cluster::observer::{ConnectOptions, ETCD_TIMEOUT, Inspection, Inventory};
use crate::cluster::planner::LeafCertificates;
use crate::cluster::record::{Entry, PROVIDER_DIR};
use crate::etcd::{Etcd, Url};
use crate::runtime::{Container, Files, Mount, RunState};
use crate::support::{UserError, now};
use anyhow::{Context, Result, bail, ensure};
use std::time::Duration;

/// As much of another resource's member as the record tells.
fn recorded(entry: &Entry) -> Option<Member> {
    let endpoint = |url: &str| {
        Url::parse(url).map(|url| Endpoint { address: url.host, port: url.port, plain: url.plain, identity: None })
    };
    let (peer, server) = (endpoint(&entry.key.peer_url)?, endpoint(&entry.client_url)?);
    Some(Member { peer, server, ..Member::default() })
}

impl Reconciler {
    /// A survivor that still answers has applied all that it knows to be committed. One that was restarted answers
    /// nothing without a quorum, so a copy of its data is forced into a cluster of one, where only we can reach it.
    pub(super) async fn snapshot_of_survivor(
        &self,
        inventory: &Inventory,
        name: &str,
    ) -> Result<(tempfile::TempDir, Verified)> {
        let survivor = inventory.inspections.values().find(|(entry, inspection)| {
            entry.key.name == name && inspection.has_data() && inventory.record.entry(&entry.key).is_some()
        });
        let survivor = match survivor {
            None => self.readdressed(inventory, name).await,
            survivor => survivor.cloned(),
        };
        let Some((entry, inspection)) = &survivor else {
            bail!(UserError::new(
                REFUSED,
                format!(
                    "from_member is {name:?}, but no member of that name can be reached and has data. Name a survivor, or restore from a snapshot."
                )
            ));
        };
        if let Some(etcd) = inventory.connections.get(&entry.key.peer_url) {
            return backup::take_temporary(&etcd.client).await;
        }
        let member = self.actor().former_member(&entry.key).cloned().or(self.actor().member(&entry.key));
        let trust = member.as_ref().map(|member| member.trust(now()));
        let outline = match member.as_ref().zip(trust.as_ref()) {
            Some((member, trust)) => {
                self.put(entry, self.contents(inventory, entry, trust, LeafCertificates::Former), None).await?;
                Some(member.outline(&self.actor().spec.defaults.pinned, trust))
            }
            None => inspection.found.as_ref().map(|found| found.container.clone()),
        };
        let (mut outline, member) = outline
            .zip(member.or_else(|| recorded(entry)))
            .with_context(|| format!("{name} has no container. Apply its resource first, or name another survivor"))?;
        outline.mounts.retain(|mount| mount.target != StartOptions::GUARD);
        let (docker, helper) = (self.observer.docker(entry), self.actor().helper(&entry.key));
        if let Some(found) = &inspection.found {
            docker.stop_within(&found.id, 2).await?;
        }
        let copy = format!("{}/{PROVIDER_DIR}/{SCRATCH}", entry.key.data_dir);
        self.empty_provider_subdir(entry, SCRATCH).await?;
        Files { docker: &docker, helper: helper.clone(), through: None }
            .copy(&format!("{}/member", entry.data()), &copy)
            .await?;

        let mut all = flags::parse(&outline.args);
        // Ports that no client and no old peer knows.
        let spare = member.temporary_member();
        let loopback = |endpoint: &Endpoint| Endpoint { address: "127.0.0.1".into(), ..endpoint.clone() }.url();
        all.extend(flags::URLS.map(String::from).into_iter().zip([
            loopback(&spare.server),
            loopback(&spare.peer),
            loopback(&spare.server),
        ]));
        all.extend([("data-dir".into(), "/copy".into()), ("force-new-cluster".into(), "true".into())]);
        let mounts = [outline.mounts, vec![Mount::bind(&copy, "/copy")]].concat();
        let image = inspection.found.as_ref().map_or(outline.image, |found| found.container.image.clone());
        let alone = Container {
            image,
            entrypoint: outline.entrypoint,
            args: flags::print(&all),
            mounts,
            network_mode: Some("host".into()),
            ..helper.container()
        };
        let id = docker.create_once(&alone).await?;
        tracing::info!("{}: run a copy of {name} by itself", inventory.record.name);
        let taken = async {
            docker.start(&id).await?;
            match self.await_alone(entry, inspection, &id).await {
                Ok(etcd) => backup::take_temporary(&etcd.client).await,
                Err(error) => {
                    bail!("{name} does not start by itself: {error:#}{}", log_excerpt(&docker, &id, &entry.key).await)
                }
            }
        };
        let taken = taken.await;
        docker.remove(&id).await?;
        self.empty_provider_subdir(entry, SCRATCH).await?;
        taken
    }

    /// A survivor whose host has another address now, and still has its container.
    async fn readdressed(&self, inventory: &Inventory, name: &str) -> Option<(Entry, Inspection)> {
        let old = inventory.record.entries.iter().find(|old| old.key.name == name)?;
        let (entry, inspection) = inventory.inspections.values().find(|(entry, inspection)| {
            (&entry.key.name, &entry.key.data_dir) == (&old.key.name, &old.key.data_dir)
                && entry.key != old.key
                && inspection.hosts(&old.key)
        })?;
        let found = self.observer.docker(entry).inspect(&old.paths.container).await.ok()?;
        Some((Entry { data_path: old.data_path.clone(), ..entry.clone() }, Inspection { found, ..inspection.clone() }))
    }

    async fn await_alone(&self, entry: &Entry, inspection: &Inspection, id: &str) -> Result<Etcd> {
        let (docker, mut poller) = (self.observer.docker(entry), Poller::default());
        loop {
            let found =
                docker.inspect(id).await?.filter(|found| found.status == RunState::Running).context("it exited")?;
            let mut connect_options = ConnectOptions::new(
                &docker.host,
                self.actor(),
                entry,
                &Inspection { found: Some(found), ..inspection.clone() },
            );
            connect_options.urls.truncate(1);
            if let Ok(Ok(etcd)) = tokio::time::timeout(ETCD_TIMEOUT, connect_options.open()).await
                && etcd.endpoint_status(ETCD_TIMEOUT).await.is_ok_and(|(status, _)| status.serving)
            {
                return Ok(etcd);
            }
            ensure!(
                poller.wait("the survivor to serve", &self.stop).await? < Duration::from_secs(600),
                "it does not serve"
            );
        }
    }
}
