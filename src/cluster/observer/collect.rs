//! Visits one seat within a time limit: looks at its host, and asks its member.

use super::{Answer, Door, Look, Observer, PATIENCE};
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
const HOST_PATIENCE: Duration = Duration::from_secs(10);
/// For a host that the refresh just before, or another resource, has found dead.
pub(super) const SUSPECT_PATIENCE: Duration = Duration::from_secs(2);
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

pub(super) struct Visit {
    pub entry: Entry,
    pub look: Result<Look>,
    /// None if nothing runs there.
    pub answer: Option<Result<Answer>>,
}

impl Observer {
    pub(super) async fn visit(&self, entry: Entry, listing: Listing) -> Visit {
        let docker = self.docker(&entry);
        let host_id = docker.host.route.host_id();
        let known_silence = lock(&self.silent).get(&host_id).cloned().filter(|_| !docker.host.is_connected());
        if let Some(cause) = known_silence {
            return Visit { entry, look: Err(HostError::Silent(cause).into()), answer: None };
        }
        let waited_for = docker.host.silent_for() + SUSPECT_PATIENCE >= HOST_PATIENCE;
        let suspected = (waited_for || lock(&self.suspects).contains(&host_id)) && !docker.host.is_connected();
        let patience = match suspected {
            true if docker.host.silent_for() >= HOST_PATIENCE => LAST_CHANCE,
            true => SUSPECT_PATIENCE,
            false => HOST_PATIENCE,
        };
        let before = lock(&self.looks).get(&entry.seat).cloned();
        let (found, glance) = oneshot::channel();
        // Once more, since a connection that was idle may turn out to have died.
        let twice = async {
            match self.look(&docker, &entry, listing, before.as_ref(), Some(found)).await {
                Err(error) if !matches!(error.downcast_ref(), Some(HostError::Denied(_))) => {
                    self.look(&docker, &entry, listing, None, None).await
                }
                outcome => outcome,
            }
        };
        let (look, dialled) = tokio::join!(timeout(patience, twice), self.dial_ahead(&docker, &entry, glance));
        let look = look.unwrap_or_else(|_| {
            docker.hang_up();
            let waited = patience.max(docker.host.silent_for());
            let cause = format!("{} does not answer within {waited:.0?}", docker.host.route);
            lock(&self.silent).insert(host_id.clone(), cause.clone());
            Err(HostError::Silent(cause).into())
        });
        let mut answer = None;
        match &look {
            Ok(look) => {
                lock(&self.silent).remove(&host_id);
                lock(&self.looks).insert(entry.seat.clone(), look.clone());
                if look.runs() {
                    let door = Door::new(&docker.host, &self.actor, &entry, look);
                    answer = Some(match dialled {
                        Err(silence) if silence.is::<Elapsed>() => Err(silence),
                        _ => self.lines.ask(&entry.seat.peer_url, &door, PATIENCE).await,
                    });
                }
            }
            Err(error) if matches!(error.downcast_ref(), Some(HostError::Silent(_))) && !docker.host.is_connected() => {
                lock(&self.silent).insert(host_id, error.to_string());
            }
            Err(_) => {}
        }
        Visit { entry, look, answer }
    }

    /// Connects while the member's files are read, with the certificates that we already know.
    async fn dial_ahead(&self, docker: &Docker, entry: &Entry, glance: oneshot::Receiver<Look>) -> Result<()> {
        let look = glance.await.ok().filter(|look| look.runs() && !self.lines.is_open(&entry.seat.peer_url));
        let door = look.map(|look| Door::new(&docker.host, &self.actor, entry, &look));
        if let Some(door) = door.filter(|door| !door.logins.is_empty()) {
            self.lines.dial(&entry.seat.peer_url, &door, PATIENCE).await?;
        }
        Ok(())
    }

    /// `glance` gets a first look's containers as soon as they are known.
    #[boxed]
    async fn look(
        &self,
        docker: &Docker,
        entry: &Entry,
        listing: Listing,
        before: Option<&Look>,
        glance: Option<oneshot::Sender<Look>>,
    ) -> Result<Look> {
        let look = Look::containers(docker, &self.actor, entry, listing == Listing::Recorded).await?;
        if listing == Listing::Candidate && look.found.is_none() && !look.squatted {
            return Ok(Look { containers_only: true, ..look });
        }
        if let Some(glance) = glance.filter(|_| before.is_none()) {
            glance.send(look.clone()).ok();
        }
        let mut look = look.with_files(docker, &self.actor, entry, before).await?;
        let data_path = look.data_path(entry).unwrap_or(entry.data_path.clone());
        look.check_data(docker, &self.actor, &Entry { data_path, ..entry.clone() }).await?;
        Ok(look)
    }

    /// Where no host has the record, the marker or the container says which of the member's directories is current.
    pub(super) async fn recover_data_path(&self, entry: &mut Entry, look: &Look) -> Result<()> {
        let is_adopted = look.found.is_some() && look.data_path(entry).is_none();
        if is_adopted || look.blind {
            return Ok(());
        }
        let docker = self.docker(entry);
        let files = Files { docker: &docker, helper: self.actor.helper(&entry.seat), through: look.found.as_ref() };
        let marker = timeout(HOST_PATIENCE, Marker::read(&files, &entry.seat.data_dir)).await??;
        let known_generation = self.actor.remembered.as_ref().map_or(0, |record| record.generation);
        match marker.filter(|marker| marker.incarnation == self.actor.spec.incarnation) {
            Some(marker) if marker.generation >= known_generation => {
                (entry.data_path, entry.lodger) = (marker.data_path, marker.shares_data_dir);
            }
            Some(_) => {}
            None => {
                if let Some(path) = look.data_path(entry).filter(|path| *path != entry.data_path) {
                    (entry.lodger, entry.data_path) = (!path.is_empty(), path);
                }
            }
        }
        Ok(())
    }

    /// The newest record may name another data directory than the one that was checked. And data that was missing is
    /// looked for again now, after all answers are in: a member that was starting may have made it and answered since.
    pub(super) async fn align(&self, entry: &Entry, visit: &mut Visit) {
        visit.entry = entry.clone();
        let Ok(look) = &mut visit.look else { return };
        let docker = self.docker(entry);
        let check = async {
            look.check_data(&docker, &self.actor, entry).await?;
            look.check_mount(&docker, &self.actor, entry).await
        };
        let checked = timeout(HOST_PATIENCE, check).await;
        match checked.unwrap_or_else(|_| Err(anyhow!("{} stopped answering", entry.route))) {
            Ok(()) => lock(&self.looks).get_mut(&entry.seat).into_iter().for_each(|kept| kept.data = look.data.clone()),
            Err(error) => visit.look = Err(error),
        }
    }
}
