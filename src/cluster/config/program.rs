//! Chooses what runs a member: its runtime, and its image or its program.

use super::input::Shared;
use super::{ConfigError, Defaults, Member, Spec};
use crate::etcd::Version;
use crate::runtime::systemd::Archive;
use crate::runtime::{ImageSource, RuntimeKind};
use crate::support::image::ImageReference;
use serde::{Deserialize, Serialize};

pub(super) const OFFICIAL_IMAGE: &str = "gcr.io/etcd-development/etcd";

/// A `binary` block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    Archive(Archive),
    /// On the host.
    Path(String),
}

pub fn official_image(version: &str) -> String {
    with_version_tag(OFFICIAL_IMAGE, Some(version))
}

pub(super) fn with_version_tag(image: &str, version: Option<&str>) -> String {
    match version {
        Some(version) if !ImageReference::parse(image).has_tag_or_digest() => format!("{image}:v{version}"),
        _ => image.into(),
    }
}

/// What a member's program is chosen from.
pub(super) struct ProgramSources<'a> {
    pub defaults: &'a Defaults,
    pub own: &'a Shared,
    /// The member as the state has it.
    pub prior: Option<&'a Member>,
}

impl ProgramSources<'_> {
    /// `member` must have its `as_imported` already.
    pub fn assign_to(&self, member: &mut Member, errors: &mut Vec<ConfigError>) {
        let imported_with = member.as_imported.as_ref().map(|as_imported| as_imported.runtime);
        member.runtime =
            self.own.runtime.or(self.defaults.runtime).or(imported_with).unwrap_or(self.defaults.pinned.runtime);
        errors.extend(self.unused_argument(member));
        if !member.runtime.is_systemd() {
            member.image = self.image();
            return;
        }
        member.mounts.clear();
        match self.binary(member) {
            Some(Binary::Path(path)) => member.image = path,
            Some(Binary::Archive(archive)) => {
                (member.image, member.archive) = (archive.installed_path(), Some(archive))
            }
            None => {
                let message = format!(
                    "The image of {} has no version in its tag. Set version or binary for systemd.",
                    member.name
                );
                errors.push(ConfigError::new("runtime", message).of(&member.name).at_plan_time());
            }
        }
    }

    fn image(&self) -> String {
        let Some(image) = &self.own.image else { return self.defaults.image.clone() };
        with_version_tag(image, self.defaults.version.as_deref())
    }

    fn binary(&self, member: &Member) -> Option<Binary> {
        let configured = self.own.binary.as_ref().or(self.defaults.binary.as_ref());
        let unit = member.as_imported.as_ref().filter(|as_imported| as_imported.runtime.is_systemd());
        let images = self.prior.map(|prior| &prior.image).into_iter().chain([&self.defaults.image]);
        let version = (self.defaults.version.clone())
            .or_else(|| unit?.version.clone())
            .or_else(|| self.prior.and_then(Member::release).map(String::from))
            .or_else(|| images.filter_map(|image| Version::of_tag(image)).next().map(|tag| tag.to_string()));
        let release = version.clone().map(|version| Archive::Release { version });
        // An imported unit keeps its program until the configuration asks for another version.
        let is_release = |path: &&String| release.as_ref().is_some_and(|release| release.installed_path() == **path);
        let imported = unit.filter(|unit| unit.version == version).map(|unit| &unit.container.image);
        let imported = imported.filter(|path| !is_release(path)).cloned().map(Binary::Path);
        configured.cloned().or(imported).or(release.map(Binary::Archive))
    }

    /// An error for an argument that the member's runtime has no use for. Validation reports it earlier, unless the
    /// runtime is known only from the cluster's state.
    fn unused_argument(&self, member: &Member) -> Option<ConfigError> {
        let attribute = match member.runtime {
            RuntimeKind::Systemd if self.own.image.is_some() => "image",
            RuntimeKind::Systemd if !self.own.mounts.is_empty() => "extra_mount",
            RuntimeKind::Docker | RuntimeKind::Podman if self.own.binary.is_some() => "binary",
            _ => return None,
        };
        let message = format!(
            "{} runs under {}, which has no use for {attribute}. Remove it, or set runtime.",
            member.name, member.runtime
        );
        Some(ConfigError::new(attribute, message).of(&member.name).at_plan_time())
    }
}

impl Spec {
    /// The version that the configuration claims for a member. A `binary` with a `path` has only `version` to go by.
    pub fn version_of(&self, member: &Member) -> Option<Version> {
        member.stated_version().or_else(|| Version::parse(self.defaults.version.as_ref()?))
    }

    /// Validation cannot tell, because a cluster without `runtime` may have been imported from systemd.
    pub(super) fn unused_binary_error(&self) -> Option<ConfigError> {
        let default = self.defaults.runtime.unwrap_or(self.defaults.pinned.runtime);
        let mut runtimes = self.members.values().map(|member| member.runtime).chain([default]);
        let message = "No member runs under systemd. Set runtime = \"systemd\", or use image.";
        (self.defaults.binary.is_some() && !runtimes.any(RuntimeKind::is_systemd))
            .then(|| ConfigError::new("binary", message).at_plan_time())
    }
}

impl Member {
    /// The version, if the member runs one of etcd's own releases under systemd.
    fn release(&self) -> Option<&str> {
        if let Archive::Release { version } = self.archive.as_ref()? { Some(version) } else { None }
    }

    /// What its tag, its release or the name of its archive claims. Only the program itself can tell for sure.
    pub fn stated_version(&self) -> Option<Version> {
        let stated = match &self.archive {
            Some(Archive::Release { version }) => Version::parse(version),
            Some(Archive::Given { location, .. }) => Version::parse(location.rsplit_once("etcd-v")?.1),
            None if self.runtime.is_systemd() => None,
            None => Version::of_tag(&self.image),
        };
        stated.filter(|version| version.0 == 3)
    }

    /// For messages. An archive's URL may hold a password, so it is not shown.
    pub fn program(&self) -> String {
        self.stated_version().map_or(self.image.clone(), |version| format!("etcd {version}"))
    }

    pub fn image_source(&self, spec: &Spec) -> ImageSource {
        ImageSource {
            runtime: self.runtime,
            name: self.image.clone(),
            logins: spec.registry_auth.clone(),
            archive: self.archive.clone(),
        }
    }
}
