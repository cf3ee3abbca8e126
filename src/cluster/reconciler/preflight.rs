//! Checks all that can be checked before the first running member changes: images, versions, flags, mounts and ports.

use super::Engine;
use crate::cluster::config::{Endpoint, Member};
use crate::cluster::observer::Survey;
use crate::cluster::planner::Step;
use crate::cluster::planner::observation::Claim;
use crate::etcd::Version;
use crate::runtime::Files;
use crate::support::{Problem, all_ok, authority, boxed, is_unspecified};
use anyhow::{Context, Result, bail};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Vetted {
    Not,
    /// No member answered, so it is done again once one does.
    Blindly,
    Fully,
}

impl Engine {
    /// False if it took long enough for `survey` to be out of date.
    #[boxed]
    pub(super) async fn vet(&mut self, survey: &Survey, steps: &[Step]) -> Result<bool> {
        let harmless = |step: &Step| {
            matches!(step, Step::Sweep(_) | Step::Start(_) | Step::Write { .. } | Step::Retire(..))
                || matches!(step, Step::Remove(peer) if peer.learner)
        };
        let may_write_certificates = |step: &Step| matches!(step, Step::Write { .. }) || !harmless(step);
        if steps.iter().any(may_write_certificates) {
            self.vet_clocks(survey)?;
        }
        let possible = if survey.seen.pulses.is_empty() { Vetted::Blindly } else { Vetted::Fully };
        if self.vetted >= possible || steps.iter().all(harmless) {
            return Ok(true);
        }
        let started = tokio::time::Instant::now();
        self.announce_candidates(survey).await?;
        let changes = |member: &&Member| {
            let place = survey.seen.place(&member.seat()).filter(|place| place.site.is_ok());
            place.is_some_and(|place| place.process().is_none_or(|process| process.hash != member.hash()))
        };
        let changing: Vec<_> = self.actor().wanted.iter().filter(changes).collect();
        changing.iter().try_for_each(|member| self.vet_quota(survey, member))?;
        let images = all_ok(changing.iter().map(|member| self.vet_host(survey, member))).await?;
        self.vet_versions(survey, changing.into_iter().zip(images).collect()).await?;
        self.vetted = possible;
        Ok(started.elapsed() < Duration::from_millis(250))
    }

    /// Nothing runs yet that a tag's lie could harm, so an image is tried only where its tag leaves a doubt.
    pub(super) async fn vet_founders(&self, survey: &Survey) -> Result<()> {
        let founders = &self.actor().wanted;
        let images = all_ok(founders.iter().map(|member| self.vet_host(survey, member))).await?;
        let doubtful = |(member, _): &(&Member, String)| {
            !Version::of_tag(&member.image).is_some_and(Version::takes_several_allowed_cns)
        };
        self.vet_versions(survey, founders.iter().zip(images).filter(doubtful).collect()).await
    }

    pub(super) async fn pull(&self, member: &Member) -> Result<String> {
        let docker = self.observer.engines.get(&member.route);
        docker.ensure_image(&member.image, &self.actor().spec.registry_auth).await.with_context(|| member.name.clone())
    }

    /// Gives the image's ID.
    #[boxed]
    pub(super) async fn vet_host(&self, survey: &Survey, member: &Member) -> Result<String> {
        let image_id = self.pull(member).await?;
        let (docker, name) = (self.observer.engines.get(&member.route), &member.name);
        let files = Files { docker: &docker, helper: self.actor().helper(&member.seat()), through: None };
        for mount in member.mounts.iter().filter(|mount| !mount.source.ends_with('/')) {
            if !files.exists(&mount.source).await? {
                let detail = format!(
                    "{name}: {} does not exist on {}. Create it, or end it with a slash to have a directory made.",
                    mount.source, member.route
                );
                bail!(Problem::new("A mount has no source", detail));
            }
        }
        let ours = |endpoint: &Endpoint| {
            let running = survey.seen.places.iter().filter(|place| {
                place.claim == Claim::Mine && place.process().is_some() && place.spot.host_id == member.route.host_id()
            });
            let found = running.clone().filter_map(|place| survey.looks.get(&place.seat)?.1.found.as_ref());
            let listens = |found: &crate::runtime::Found| {
                found
                    .container
                    .args
                    .iter()
                    .any(|arg| arg.starts_with("--listen-") && arg.ends_with(&format!(":{}", endpoint.port)))
            };
            running.flat_map(|place| &place.spot.sockets).any(|socket| socket.ends_with(&format!(":{}", endpoint.port)))
                || found.into_iter().any(listens)
        };
        for endpoint in [&member.peer, &member.server].into_iter().filter(|endpoint| !ours(endpoint)) {
            let address =
                member.listen_address.as_ref().filter(|address| !is_unspecified(address)).unwrap_or(&endpoint.address);
            if docker.host.port_is_open(address, endpoint.port).await.with_context(|| name.clone())? {
                let detail = format!(
                    "{name}: something already listens on {}. Stop it, or set client_port and peer_port.",
                    authority(address, endpoint.port)
                );
                bail!(Problem::new("A port is in use", detail));
            }
        }
        Ok(image_id)
    }

    /// One member that is over its quota stops the writes of all.
    fn vet_quota(&self, survey: &Survey, member: &Member) -> Result<()> {
        let quota_of = |member: &Member| member.quota(&self.actor().spec.defaults.heritage);
        let size = survey.seen.pulses.values().map(|pulse| pulse.db_size).max().unwrap_or(0);
        let before = self.actor().settled.iter().chain(self.actor().spec.members.values()).map(quota_of).max();
        let is_new = self.actor().former_member(&member.seat()).is_none_or(|old| quota_of(old) != quota_of(member));
        if is_new && quota_of(member) < size && Some(quota_of(member)) < before {
            let detail = format!(
                "{} would have a quota of {} bytes, and the database has {size}. Raise quota-backend-bytes in extra_args.",
                member.name,
                quota_of(member)
            );
            bail!(Problem::new("The database is over a member's quota", detail));
        }
        Ok(())
    }
}
