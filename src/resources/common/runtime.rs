//! Validates `runtime` and `binary`, and finds the arguments that no member's runtime has a use for.

use super::member_model::{BinaryBlock, SharedArguments};
use crate::cluster::config::Binary;
use crate::plugin::AnyValue;
use crate::resources::model::{ConfigReader, parse};
use crate::runtime::RuntimeKind;
use crate::runtime::systemd::Archive;

pub fn read_runtime(argument: &ConfigReader<String>) -> Option<RuntimeKind> {
    let name = argument.one_of(&RuntimeKind::ALL.map(RuntimeKind::name))?;
    RuntimeKind::ALL.into_iter().find(|kind| kind.name() == name)
}

pub fn read_binary(block: &ConfigReader<BinaryBlock>) -> Option<Binary> {
    let (archive, sha256, path) = (block.archive(), block.sha256(), block.path());
    let is_known = |argument: &ConfigReader<String>| argument.is_set() && !argument.is_unknown();
    if is_known(&archive) && is_known(&path) {
        block.error("Set one of archive and path.");
    } else if is_known(&sha256) && archive.is_absent() {
        sha256.error("This is the digest of archive. Set archive too, or leave this out.");
    }
    let (location, sha256) = (archive.parse(parse_location), sha256.parse(parse_sha256));
    let given = location.map(|location| Binary::Archive(Archive::Given { location, sha256 }));
    given.or(path.parse(parse::absolute_path).map(Binary::Path))
}

fn parse_location(text: &str) -> Result<String, String> {
    match text.split_once("://") {
        Some(("file", path)) => parse::single_line(path),
        Some(("http" | "https", _)) => {
            reqwest::Url::parse(text).map(String::from).map_err(|cause| format!("This is not a valid URL: {cause}."))
        }
        Some((scheme, _)) => {
            Err(format!("An archive cannot be fetched over {scheme}. Give a path, or an http or https URL."))
        }
        None => parse::single_line(text),
    }
}

/// Takes a whole line of `sha256sum` too, and the form `sha256:<digest>`.
fn parse_sha256(text: &str) -> Result<String, String> {
    let digest = text.split_whitespace().next().unwrap_or_default().to_lowercase();
    let digest = digest.trim_start_matches("sha256:");
    match hex::decode(digest) {
        Ok(bytes) if bytes.len() == 32 => Ok(digest.into()),
        _ => Err("This is not a SHA-256. Give the 64 hexadecimal digits that sha256sum prints.".into()),
    }
}

/// What a member's runtime can be, as far as the configuration tells.
#[derive(Clone, Copy)]
pub struct MayUse {
    pub containers: bool,
    pub systemd: bool,
}

impl MayUse {
    /// A cluster without `runtime` may have been imported from any.
    pub const ANY: Self = Self { containers: true, systemd: true };

    pub fn of(arguments: &ConfigReader<SharedArguments>, inherited: Self) -> Self {
        let runtime = arguments.runtime();
        let Some(name) = runtime.as_str().filter(|_| runtime.is_set() && !runtime.has_errors()) else {
            return if runtime.is_absent() { inherited } else { Self::ANY };
        };
        let systemd = name.to_lowercase().contains(RuntimeKind::Systemd.name());
        Self { containers: !systemd, systemd }
    }

    pub fn or(self, other: Self) -> Self {
        Self { containers: self.containers || other.containers, systemd: self.systemd || other.systemd }
    }

    pub fn check_arguments(self, arguments: &ConfigReader<SharedArguments>) {
        self.check_container_argument(&arguments.image(), "Use version or binary");
        self.check_container_argument(&arguments.extra_mount(), "etcd reads the host's files by their own paths");
        if !self.systemd && arguments.binary().first().is_some() {
            arguments.binary().error("This is for runtime = \"systemd\". Under Docker and Podman, use image.");
        }
    }

    pub fn check_container_argument<T: AnyValue>(self, argument: &ConfigReader<T>, instead: &str) {
        if !self.containers && argument.is_set() && !argument.is_unknown() {
            argument.error(format!("This has no meaning with runtime = \"systemd\". {instead}."));
        }
    }
}

/// Gives what the member's runtime can be.
pub fn check_member(arguments: &ConfigReader<SharedArguments>, inherited: MayUse) -> MayUse {
    let may_use = MayUse::of(arguments, inherited);
    may_use.check_arguments(arguments);
    may_use
}
