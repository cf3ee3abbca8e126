//! Checks all that can be checked before the first running member changes: images, versions, flags, mounts and ports.

use super::Reconciler;
use crate::cluster::config::{Endpoint, Member};
use crate::cluster::observer::Inventory;
use crate::cluster::planner::Step;
use crate::cluster::planner::observation::Ownership;
use crate::etcd::Version;
use crate::runtime::Files;
use crate::support::{UserError, all_ok, authority, boxed, is_unspecified};
use anyhow::{Context, Result, bail};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Preflight {
    Not,
    /// No member answered, so it is done again once one does.
    WithoutMembers,
    Fully,
}

impl Reconciler {
    /// False if it took long enough for `inventory` to be out of date.
    #[boxed]
    pub(super) async fn preflight(&mut self, inventory: &Inventory, steps: &[Step]) -> Result<bool> {
        let harmless = |step: &Step| {
            matches!(step, Step::RemoveLeftovers(_) | Step::Start(_) | Step::Write { .. } | Step::CleanUp(..))
                || matches!(step, Step::Remove(peer) if peer.learner)
        };
        let may_write_certificates = |step: &Step| matches!(step, Step::Write { .. }) || !harmless(step);
        if steps.iter().any(may_write_certificates) {
            self.check_clocks(inventory)?;
        }
        let possible =
            if inventory.observation.statuses.is_empty() { Preflight::WithoutMembers } else { Preflight::Fully };
        if self.preflight_done >= possible || steps.iter().all(harmless) {
            return Ok(true);
        }
        let started = tokio::time::Instant::now();
        self.announce_candidates(inventory).await?;
        let changes = |member: &&Member| {
            let observed = inventory.observation.member(&member.key()).filter(|observed| observed.host_state.is_ok());
            observed.is_some_and(|observed| observed.process().is_none_or(|process| process.hash != member.hash()))
        };
        let changing: Vec<_> = self.actor().wanted.iter().filter(changes).collect();
        changing.iter().try_for_each(|member| self.check_quota(inventory, member))?;
        let images = all_ok(changing.iter().map(|member| self.check_host(inventory, member))).await?;
        self.check_versions(inventory, changing.into_iter().zip(images).collect()).await?;
        self.preflight_done = possible;
        Ok(started.elapsed() < Duration::from_millis(250))
    }

    /// Nothing runs yet that a tag's lie could harm, so an image is tried only where its tag leaves a doubt.
    pub(super) async fn check_initial_members(&self, inventory: &Inventory) -> Result<()> {
        let initial_members = &self.actor().wanted;
        let images = all_ok(initial_members.iter().map(|member| self.check_host(inventory, member))).await?;
        let doubtful = |(member, _): &(&Member, String)| {
            !Version::of_tag(&member.image).is_some_and(Version::takes_several_allowed_cns)
        };
        self.check_versions(inventory, initial_members.iter().zip(images).filter(doubtful).collect()).await
    }

    pub(super) async fn pull(&self, member: &Member) -> Result<String> {
        let docker = self.observer.runtimes.get(&member.route);
        docker.ensure_image(&member.image, &self.actor().spec.registry_auth).await.with_context(|| member.name.clone())
    }

    /// Gives the image's ID.
    #[boxed]
    pub(super) async fn check_host(&self, inventory: &Inventory, member: &Member) -> Result<String> {
        let image_id = self.pull(member).await?;
        let (docker, name) = (self.observer.runtimes.get(&member.route), &member.name);
        let files = Files { docker: &docker, helper: self.actor().helper(&member.key()), through: None };
        for mount in member.mounts.iter().filter(|mount| !mount.source.ends_with('/')) {
            if !files.exists(&mount.source).await? {
                let detail = format!(
                    "{name}: {} does not exist on {}. Create it, or end it with a slash to have a directory made.",
                    mount.source, member.route
                );
                bail!(UserError::new("A mount has no source", detail));
            }
        }
        let ours = |endpoint: &Endpoint| {
            let running = inventory.observation.observed_members.iter().filter(|observed| {
                observed.ownership == Ownership::Own
                    && observed.process().is_some()
                    && observed.location.host_id == member.route.host_id()
            });
            let found =
                running.clone().filter_map(|observed| inventory.inspections.get(&observed.key)?.1.found.as_ref());
            let listens = |found: &crate::runtime::InspectedContainer| {
                found
                    .container
                    .args
                    .iter()
                    .any(|arg| arg.starts_with("--listen-") && arg.ends_with(&format!(":{}", endpoint.port)))
            };
            running
                .flat_map(|observed| &observed.location.sockets)
                .any(|socket| socket.ends_with(&format!(":{}", endpoint.port)))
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
                bail!(UserError::new("A port is in use", detail));
            }
        }
        Ok(image_id)
    }

    /// One member that is over its quota stops the writes of all.
    fn check_quota(&self, inventory: &Inventory, member: &Member) -> Result<()> {
        let quota_of = |member: &Member| member.quota(&self.actor().spec.defaults.pinned);
        let size = inventory.observation.statuses.values().map(|status| status.db_size).max().unwrap_or(0);
        let before = self.actor().settled.iter().chain(self.actor().spec.members.values()).map(quota_of).max();
        let is_new = self.actor().former_member(&member.key()).is_none_or(|old| quota_of(old) != quota_of(member));
        if is_new && quota_of(member) < size && Some(quota_of(member)) < before {
            let detail = format!(
                "{} would have a quota of {} bytes, and the database has {size}. Raise quota-backend-bytes in extra_args.",
                member.name,
                quota_of(member)
            );
            bail!(UserError::new("The database is over a member's quota", detail));
        }
        Ok(())
    }
}
