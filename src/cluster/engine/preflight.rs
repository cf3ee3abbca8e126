//! Checks all that can be checked before the first running member changes: images, versions, flags, mounts and ports.

use super::Engine;
use super::launch::excerpt;
use crate::cluster::observation::Claim;
use crate::cluster::observe::Survey;
use crate::cluster::plan::Step;
use crate::cluster::record::{ANNEX, Entry};
use crate::cluster::spec::{Endpoint, Member, flags};
use crate::cluster::version::Version;
use crate::container::{Container, Files};
use crate::snapshot;
use crate::support::all_ok;
use crate::support::{Problem, authority, boxed, is_unspecified, now};
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::time::Duration;

impl Engine {
    /// False if it took long enough for `survey` to be out of date.
    #[boxed]
    pub(super) async fn vet(&mut self, survey: &Survey, steps: &[Step]) -> Result<bool> {
        let harmless = |step: &Step| {
            matches!(step, Step::Sweep(_) | Step::Start(_) | Step::Write { .. } | Step::Retire(_))
                || matches!(step, Step::Remove(peer) if peer.learner)
        };
        if self.vetted || steps.iter().all(harmless) {
            return Ok(true);
        }
        let started = tokio::time::Instant::now();
        let changes = |member: &&Member| {
            let place = survey.seen.place(&member.seat()).filter(|place| place.site.is_ok());
            place.is_some_and(|place| place.process().is_none_or(|process| process.hash != member.hash()))
        };
        let changing: Vec<_> = self.actor().wanted.iter().filter(changes).collect();
        changing.iter().try_for_each(|member| self.vet_quota(survey, member))?;
        let images = all_ok(changing.iter().map(|member| self.vet_host(survey, member))).await?;
        let mut trials = BTreeMap::new();
        for (member, image_id) in changing.iter().zip(images) {
            trials.entry((image_id, &member.args)).or_insert(*member);
        }
        let versions =
            all_ok(trials.iter().map(|((image_id, _), member)| self.version_of(survey, member, image_id))).await?;
        let running = || survey.seen.pulses.values().map(|pulse| pulse.version);
        for (member, version) in trials.values().zip(&versions) {
            self.vet_version(survey, member, *version, running().min()).await?;
        }
        self.vet_allowed_names(versions.iter().copied().min().or(running().min()))?;
        if let (Some(from), Some(to)) = (running().max(), versions.iter().max())
            && from.minor() < to.minor()
        {
            self.keep_a_snapshot(survey, *to).await.context("Cannot leave a snapshot before the upgrade")?;
        }
        self.vetted = true;
        Ok(started.elapsed() < Duration::from_millis(250))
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
            let listens = |found: &crate::container::Found| {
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

    /// Tags lie, so the image is asked, and with the member's flags, which etcd parses before it prints its version.
    #[boxed]
    pub(super) async fn version_of(&self, survey: &Survey, member: &Member, image_id: &str) -> Result<Version> {
        let proven = survey.serving_looks().find(|(entry, look)| {
            let same_flags = self.actor().known().any(|old| {
                old.seat() == entry.seat
                    && old.args == member.args
                    && look.loaded(Some(old), now()).is_some_and(|(_, hash, _)| hash == old.hash())
            });
            same_flags && look.found.as_ref().is_some_and(|found| found.image_id == image_id)
        });
        if let Some(pulse) = proven.and_then(|(entry, _)| survey.seen.pulses.get(&entry.seat.peer_url)) {
            return Ok(pulse.version);
        }
        let outline = member.outline(&self.actor().spec.defaults.heritage, &member.trust(now()));
        let args = [outline.args, vec!["--version".into()]].concat();
        let trial = Container {
            image: member.image.clone(),
            entrypoint: outline.entrypoint,
            args,
            ..self.actor().helper(&member.seat()).container()
        };
        let docker = self.observer.engines.get(&member.route);
        let ran = tokio::time::timeout(Duration::from_secs(30), docker.run(&trial)).await;
        if ran.is_err() {
            docker.remove(&trial.name).await?;
        }
        let (name, image) = (&member.name, &member.image);
        let output = match ran.context("it does not exit").and_then(|ran| ran) {
            Err(error) if error.is::<crate::host::HostError>() => return Err(error.context(name.clone())),
            ran => ran.map_or_else(|error| format!("{error:#}"), |(_, output)| output),
        };
        match output.lines().find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?)) {
            Some(version) => Ok(version),
            None if output.contains("flag provided")
                || output.contains("invalid value")
                || output.contains("invalid boolean") =>
            {
                let complaint = output.lines().find(|line| line.contains("flag")).unwrap_or_default().trim();
                bail!(Problem::new(
                    "etcd rejects a flag",
                    format!(
                        "{name}: etcd in {image} says: {complaint}. Mend that in extra_args, or drop the flag by setting it to null."
                    )
                ))
            }
            None => bail!(Problem::new(
                "The image is not etcd",
                format!("{name}: {image} gives no etcd version. Check image and version.\n{}", excerpt(&output))
            )),
        }
    }

    async fn vet_version(
        &self,
        survey: &Survey,
        member: &Member,
        version: Version,
        oldest: Option<Version>,
    ) -> Result<()> {
        let leaves_3_4 = oldest.is_some_and(|oldest| oldest.minor() == (3, 4)) && version.minor() > (3, 4);
        let auth_on = match survey.any_serving().filter(|_| leaves_3_4) {
            Some(etcd) => etcd.auth_is_on().await?,
            None => false,
        };
        version.may_follow(oldest, auth_on).map_err(|cause| {
            Problem::new(
                "This change of version cannot work",
                format!("{} with {}: {cause}", member.name, member.image),
            )
        })?;
        if (Version(3, 5, 0)..=Version(3, 5, 2)).contains(&version) {
            self.warn("This etcd can corrupt data", format!("{} is etcd {version}. Use 3.5.3 or later.", member.image));
        }
        Ok(())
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

    /// Older versions take the whole list for one name, and would reject every peer.
    fn vet_allowed_names(&self, version: Option<Version>) -> Result<()> {
        let names = self
            .actor()
            .wanted
            .iter()
            .filter_map(|member| member.allowed_cns.as_ref())
            .flatten()
            .collect::<std::collections::BTreeSet<_>>();
        match version.filter(|version| names.len() > 1 && !version.takes_several_allowed_cns()) {
            Some(version) => bail!(Problem::new(
                "Peers would reject each other",
                format!(
                    "etcd {version} takes only one name in --{}. Use 3.5.15 or later, or leave peer_cert_allowed_cn out.",
                    flags::ALLOWED_CN
                )
            )),
            None => Ok(()),
        }
    }

    /// A minor upgrade cannot be undone, except from a snapshot.
    async fn keep_a_snapshot(&self, survey: &Survey, to: Version) -> Result<()> {
        let Some(source) = survey.snapshot_source() else { return Ok(()) };
        let stays = |entry: &&Entry| self.actor().wanted_member(&entry.seat).is_some();
        let entry =
            survey.serving_looks().map(|(entry, _)| entry).max_by_key(stays).context("no host can be reached")?;
        let (_directory, saved) = snapshot::take_temporary(&source.client).await?;
        let path = format!("{}/{ANNEX}/before-{}.{}-revision-{}.db", entry.seat.data_dir, to.0, to.1, saved.revision);
        let docker = self.observer.docker(entry);
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.seat), through: None };
        files.write_stream(&path, saved.size, saved.read().await?).await?;
        let detail = format!(
            "It is {path} on {}, with SHA-256 {}. Delete it once you trust the upgrade.",
            docker.host.route, saved.sha256
        );
        self.warn("A snapshot was taken before the upgrade", detail);
        Ok(())
    }
}
