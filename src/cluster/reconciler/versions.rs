//! Finds out which etcd an image holds, and whether the cluster can move to it.

use super::Reconciler;
use super::preflight::Preflight;
use crate::backup;
use crate::cluster::config::{Member, flags};
use crate::cluster::observer::{Inventory, log};
use crate::cluster::record::{Entry, PROVIDER_DIR};
use crate::etcd::Version;
use crate::runtime::{Container, Files};
use crate::support::{UserError, all_ok, boxed, join, now};
use anyhow::{Context, Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

impl Reconciler {
    /// `changing` are the members that get new containers, each with its image's ID.
    #[boxed]
    pub(super) async fn check_versions(&self, inventory: &Inventory, changing: Vec<(&Member, String)>) -> Result<()> {
        let mut trials = BTreeMap::new();
        for (member, image_id) in &changing {
            trials.entry((image_id, &member.args)).or_insert(*member);
        }
        let versions =
            all_ok(trials.iter().map(|((image_id, _), member)| self.version_of(inventory, member, image_id))).await?;
        let running = || inventory.observation.statuses.values().map(|status| status.version);
        let oldest = match running().min() {
            None => self.version_of_the_data(inventory, changing.iter().map(|(member, _)| *member).collect()).await?,
            oldest => oldest,
        };
        for (member, version) in trials.values().zip(&versions) {
            self.check_version(inventory, member, *version, oldest).await?;
        }
        self.check_allowed_names(inventory, versions.iter().copied().min().or(oldest))?;
        // An upgrade that an earlier apply began has its snapshot.
        let from = if self.preflight_done == Preflight::WithoutMembers { running().min() } else { running().max() };
        if let (Some(from), Some(to)) = (from, versions.iter().max())
            && from.minor() < to.minor()
        {
            self.keep_a_snapshot(inventory, *to).await.context("Cannot leave a snapshot before the upgrade")?;
        }
        Ok(())
    }

    /// With no member to ask, the images of the last apply tell. Data that was just restored is new to any version.
    async fn version_of_the_data(&self, inventory: &Inventory, changing: Vec<&Member>) -> Result<Option<Version>> {
        let restored = inventory.record.is_just_restored();
        let replaced = self
            .actor()
            .settled
            .iter()
            .filter(|old| !restored && changing.iter().any(|new| new.key() == old.key() && new.image != old.image));
        let versions = replaced.map(async |old| {
            if self.observer.runtimes.get(&old.route).has_image(&old.image).await? {
                self.version_of(inventory, old, "").await.map(Some)
            } else {
                Ok(Version::of_tag(&old.image))
            }
        });
        Ok(all_ok(versions).await?.into_iter().flatten().min())
    }

    /// Tags lie, so the image is asked, and with the member's flags, which etcd parses before it prints its version.
    #[boxed]
    pub(super) async fn version_of(&self, inventory: &Inventory, member: &Member, image_id: &str) -> Result<Version> {
        let proven = inventory.serving_inspections().find(|(entry, inspection)| {
            let same_flags = self.actor().known().any(|old| {
                old.key() == entry.key
                    && old.args == member.args
                    && inspection.loaded(Some(old), now()).is_some_and(|(_, hash, _)| hash == old.hash())
            });
            same_flags && inspection.found.as_ref().is_some_and(|found| found.image_id == image_id)
        });
        if let Some(status) = proven.and_then(|(entry, _)| inventory.observation.statuses.get(&entry.key.peer_url)) {
            return Ok(status.version);
        }
        let outline = member.outline(&self.actor().spec.defaults.pinned, &member.trust(now()));
        let args = [outline.args, vec!["--version".into()]].concat();
        let trial = Container {
            image: member.image.clone(),
            entrypoint: outline.entrypoint,
            args,
            ..self.actor().helper(&member.key()).container()
        };
        let docker = self.observer.runtimes.get(&member.route);
        let (name, image) = (&member.name, &member.image);
        let ran = tokio::time::timeout(Duration::from_secs(30), docker.run(&trial)).await;
        let finished = ran.context("`etcd --version` does not exit").and_then(|finished| finished);
        let output = finished.with_context(|| format!("{name}: the version of {image} could not be checked"))?.output;
        match output.lines().find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?)) {
            Some(version) => Ok(version),
            None if output.contains("flag provided")
                || output.contains("invalid value")
                || output.contains("invalid boolean") =>
            {
                let complaint = output.lines().find(|line| line.contains("flag")).unwrap_or_default().trim();
                bail!(UserError::new(
                    "etcd rejects a flag",
                    format!(
                        "{name}: etcd in {image} says: {complaint}. Mend that in extra_args, or drop the flag by setting it to null."
                    )
                ))
            }
            None => bail!(UserError::new(
                "The image is not etcd",
                format!("{name}: {image} gives no etcd version. Check image and version.\n{}", log::excerpt(&output))
            )),
        }
    }

    async fn check_version(
        &self,
        inventory: &Inventory,
        member: &Member,
        version: Version,
        oldest: Option<Version>,
    ) -> Result<()> {
        let leaves_3_4 = oldest.is_some_and(|oldest| oldest.minor() == (3, 4)) && version.minor() > (3, 4);
        let auth_on = match inventory.any_serving().filter(|_| leaves_3_4) {
            Some(etcd) => etcd.auth_is_on().await?,
            None => false,
        };
        version.may_follow(oldest, auth_on).map_err(|cause| {
            UserError::new(
                "This change of version cannot work",
                format!("{} with {}: {cause}", member.name, member.image),
            )
        })?;
        let variables = member.outline(&self.actor().spec.defaults.pinned, &member.trust(now())).env.into_keys();
        let dropped =
            variables.filter_map(|name| flags::of_variable(&name)).find(|flag| flag.starts_with("experimental-"));
        if let Some(flag) = dropped.filter(|_| version.minor() >= (3, 7)) {
            let detail = format!(
                "{} sets {flag} by a variable, which etcd {version} would ignore. Set it to null in extra_args, and give its successor there.",
                member.name
            );
            bail!(UserError::new("etcd rejects a flag", detail));
        }
        if (Version(3, 5, 0)..=Version(3, 5, 2)).contains(&version) {
            self.warn("This etcd can corrupt data", format!("{} is etcd {version}. Use 3.5.3 or later.", member.image));
        }
        Ok(())
    }

    /// Older versions take the whole list for one name, and would reject every peer.
    pub(super) fn check_allowed_names(&self, inventory: &Inventory, version: Option<Version>) -> Result<()> {
        let wanted = self.actor().wanted.iter().filter_map(|member| member.allowed_cns.as_ref());
        let mut names: BTreeSet<_> = wanted.flatten().collect();
        if !names.is_empty() {
            // Members admit the names in use too, for as long as a change of name lasts.
            names.extend(
                inventory.observation.peer_certificates_in_use().map(|peer_certificate| &peer_certificate.common_name),
            );
        }
        match version.filter(|version| names.len() > 1 && !version.takes_several_allowed_cns()) {
            Some(version) => bail!(UserError::new(
                "Peers would reject each other",
                format!(
                    "etcd {version} takes only one name in --{}, and members would have to admit {}. Use 3.5.15 or \
                     later, or leave peer_cert_allowed_cn out until all have one name.",
                    flags::ALLOWED_CN,
                    join(names, ", ")
                )
            )),
            None => Ok(()),
        }
    }

    /// A minor upgrade cannot be undone, except from a snapshot.
    async fn keep_a_snapshot(&self, inventory: &Inventory, to: Version) -> Result<()> {
        let Some(source) = inventory.snapshot_source() else { return Ok(()) };
        let stays = |entry: &&Entry| self.actor().wanted_member(&entry.key).is_some();
        let entry = inventory
            .serving_inspections()
            .map(|(entry, _)| entry)
            .max_by_key(stays)
            .context("no host can be reached")?;
        let (_directory, saved) = backup::take_temporary(&source.client).await?;
        let path =
            format!("{}/{PROVIDER_DIR}/before-{}.{}-revision-{}.db", entry.key.data_dir, to.0, to.1, saved.revision);
        let docker = self.observer.docker(entry);
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.key), through: None };
        files.write_stream(&path, saved.size, (0, 0), saved.read().await?).await?;
        let detail = format!(
            "It is {path} on {}, with SHA-256 {}. Delete it once you trust the upgrade.",
            docker.host.route, saved.sha256
        );
        self.warn("A snapshot was taken before the upgrade", detail);
        Ok(())
    }
}
