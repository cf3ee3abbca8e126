//! Visits one seat within a time limit: looks at its host, and asks its member.

use super::{Answer, ConnectOptions, ETCD_TIMEOUT, Inspection, Observer};
use crate::cluster::record::Entry;
use crate::cluster::record::data_dir::Marker;
use crate::runtime::{Docker, Files};
use crate::ssh::HostError;
use crate::support::{boxed, lock};
use anyhow::{Result, anyhow};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

/// Whatever the retry settings say: unreachable is reported, not waited for.
const HOST_TIMEOUT: Duration = Duration::from_secs(10);
/// For a host that the refresh just before, or another resource, has found dead.
pub(super) const SUSPECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For one that this very process has waited for in full, so that a plan's resources do not each wait again.
const LAST_CHANCE: Duration = Duration::from_millis(500);

/// What the record says of the member that is visited.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listing {
    Recorded,
    Unrecorded,
    /// The record may not even name its host, so nobody would find a helper container that a killed run left there.
    /// Its files are read only if it has a container.
    Candidate,
}

pub(super) struct MemberFacts {
    pub entry: Entry,
    pub inspection: Result<Inspection>,
    /// None if nothing runs there.
    pub answer: Option<Result<Answer>>,
}

impl Observer {
    pub(super) async fn collect(&self, entry: Entry, listing: Listing) -> MemberFacts {
        let docker = self.docker(&entry);
        let host_id = docker.host.route.host_id();
        let known_silence = lock(&self.silent).get(&host_id).cloned().filter(|_| !docker.host.is_connected());
        if let Some(cause) = known_silence {
            return MemberFacts { entry, inspection: Err(HostError::Unreachable(cause).into()), answer: None };
        }
        let waited_for = docker.host.unreachable_for() + SUSPECT_TIMEOUT >= HOST_TIMEOUT;
        let suspected = (waited_for || lock(&self.suspects).contains(&host_id)) && !docker.host.is_connected();
        let time_limit = match suspected {
            true if docker.host.unreachable_for() >= HOST_TIMEOUT => LAST_CHANCE,
            true => SUSPECT_TIMEOUT,
            false => HOST_TIMEOUT,
        };
        let before = lock(&self.inspections).get(&entry.key).cloned();
        let (found, glance) = oneshot::channel();
        // Once more, since a connection that was idle may turn out to have died.
        let twice = async {
            match self.inspect(&docker, &entry, listing, before.as_ref(), Some(found)).await {
                Err(error) if !matches!(error.downcast_ref(), Some(HostError::Denied(_))) => {
                    self.inspect(&docker, &entry, listing, None, None).await
                }
                outcome => outcome,
            }
        };
        let (inspection, dialled) = tokio::join!(timeout(time_limit, twice), self.dial_ahead(&docker, &entry, glance));
        let inspection = inspection.unwrap_or_else(|_| {
            docker.hang_up();
            let waited = time_limit.max(docker.host.unreachable_for());
            let cause = format!("{} does not answer within {waited:.0?}", docker.host.route);
            lock(&self.silent).insert(host_id.clone(), cause.clone());
            Err(HostError::Unreachable(cause).into())
        });
        let mut answer = None;
        match &inspection {
            Ok(inspection) => {
                lock(&self.silent).remove(&host_id);
                lock(&self.inspections).insert(entry.key.clone(), inspection.clone());
                if inspection.runs() {
                    let connect_options = ConnectOptions::new(&docker.host, &self.actor, &entry, inspection);
                    answer = Some(match dialled {
                        Err(silence) if silence.is::<Elapsed>() => Err(silence),
                        _ => self.connections.ask(&entry.key.peer_url, &connect_options, ETCD_TIMEOUT).await,
                    });
                }
            }
            Err(error)
                if matches!(error.downcast_ref(), Some(HostError::Unreachable(_))) && !docker.host.is_connected() =>
            {
                lock(&self.silent).insert(host_id, error.to_string());
            }
            Err(_) => {}
        }
        MemberFacts { entry, inspection, answer }
    }

    /// Connects while the member's files are read, with the certificates that we already know.
    async fn dial_ahead(&self, docker: &Docker, entry: &Entry, glance: oneshot::Receiver<Inspection>) -> Result<()> {
        let inspection =
            glance.await.ok().filter(|inspection| inspection.runs() && !self.connections.is_open(&entry.key.peer_url));
        let connect_options =
            inspection.map(|inspection| ConnectOptions::new(&docker.host, &self.actor, entry, &inspection));
        if let Some(connect_options) = connect_options.filter(|connect_options| !connect_options.logins.is_empty()) {
            self.connections.dial(&entry.key.peer_url, &connect_options, ETCD_TIMEOUT).await?;
        }
        Ok(())
    }

    /// `glance` gets a first look's containers as soon as they are known.
    #[boxed]
    async fn inspect(
        &self,
        docker: &Docker,
        entry: &Entry,
        listing: Listing,
        before: Option<&Inspection>,
        glance: Option<oneshot::Sender<Inspection>>,
    ) -> Result<Inspection> {
        let inspection = Inspection::containers(docker, &self.actor, entry, listing == Listing::Recorded).await?;
        if listing == Listing::Candidate && inspection.found.is_none() && !inspection.name_taken {
            return Ok(Inspection { containers_only: true, ..inspection });
        }
        if let Some(glance) = glance.filter(|_| before.is_none()) {
            glance.send(inspection.clone()).ok();
        }
        let mut inspection = inspection.with_files(docker, &self.actor, entry, before).await?;
        let data_path = inspection.data_path(entry).unwrap_or(entry.data_path.clone());
        inspection.check_data(docker, &self.actor, &Entry { data_path, ..entry.clone() }).await?;
        Ok(inspection)
    }

    /// Where no host has the record, the marker or the container says which of the member's directories is current.
    pub(super) async fn recover_data_path(&self, entry: &mut Entry, inspection: &Inspection) -> Result<()> {
        let is_adopted = inspection.found.is_some() && inspection.data_path(entry).is_none();
        if is_adopted || inspection.has_no_image {
            return Ok(());
        }
        let docker = self.docker(entry);
        let files =
            Files { docker: &docker, helper: self.actor.helper(&entry.key), through: inspection.found.as_ref() };
        let marker = timeout(HOST_TIMEOUT, Marker::read(&files, &entry.key.data_dir)).await??;
        let known_generation = self.actor.remembered.as_ref().map_or(0, |record| record.generation);
        match marker.filter(|marker| marker.incarnation == self.actor.spec.incarnation) {
            Some(marker) if marker.generation >= known_generation => {
                (entry.data_path, entry.shares_data_dir) = (marker.data_path, marker.shares_data_dir);
            }
            Some(_) => {}
            None => {
                if let Some(path) = inspection.data_path(entry).filter(|path| *path != entry.data_path) {
                    (entry.shares_data_dir, entry.data_path) = (!path.is_empty(), path);
                }
            }
        }
        Ok(())
    }

    /// The newest record may name another data directory than the one that was checked. And data that was missing is
    /// looked for again now, after all answers are in: a member that was starting may have made it and answered since.
    pub(super) async fn align(&self, entry: &Entry, facts: &mut MemberFacts) {
        facts.entry = entry.clone();
        let Ok(inspection) = &mut facts.inspection else { return };
        let docker = self.docker(entry);
        let check = async {
            inspection.check_data(&docker, &self.actor, entry).await?;
            inspection.check_mount(&docker, &self.actor, entry).await
        };
        let checked = timeout(HOST_TIMEOUT, check).await;
        match checked.unwrap_or_else(|_| Err(anyhow!("{} stopped answering", entry.route))) {
            Ok(()) => lock(&self.inspections)
                .get_mut(&entry.key)
                .into_iter()
                .for_each(|kept| kept.data = inspection.data.clone()),
            Err(error) => facts.inspection = Err(error),
        }
    }
}
