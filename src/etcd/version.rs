//! etcd's versions, and the upgrades between them that it supports.

use crate::support::image::ImageReference;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim().trim_start_matches('v').split(['.', '-', '+']).map(|part| part.parse().ok());
        Some(Self(parts.next()??, parts.next()??, parts.next()??))
    }

    /// What an image's tag claims.
    pub fn of_tag(image: &str) -> Option<Self> {
        Self::parse(ImageReference::parse(image).tag?)
    }

    pub fn minor(self) -> (u32, u32) {
        (self.0, self.1)
    }

    /// As in `3.5`.
    pub fn minor_text(self) -> String {
        format!("{}.{}", self.0, self.1)
    }

    /// Whether etcd's downgrade protocol leads from this version to the minor version before it.
    pub fn can_be_downgraded(self) -> bool {
        self.minor() >= (3, 6)
    }

    /// Older versions add a member only while every voter is up.
    pub fn adds_despite_failures(self) -> bool {
        self >= if self.minor() == (3, 5) { Self(3, 5, 30) } else { Self(3, 6, 11) }
    }

    /// Whether `snapshot restore` has `--bump-revision`.
    pub fn bumps_revisions(self) -> bool {
        self >= if self.minor() == (3, 4) { Self(3, 4, 27) } else { Self(3, 5, 10) }
    }

    /// Older versions may report a watch's progress ahead of its events.
    pub fn reports_progress_in_order(self) -> bool {
        self >= if self.minor() == (3, 4) { Self(3, 4, 31) } else { Self(3, 5, 13) }
    }

    /// The worst bug that can lose or corrupt data in this version, and the first patch release that has none of these.
    pub fn known_data_bug(self) -> Option<(&'static str, Self)> {
        let fixes = [
            ("A crash under load can leave a member without committed writes", Self(3, 5, 3)),
            ("A cluster of one member can lose an acknowledged write in a crash", Self(3, 4, 21)),
            ("A crash during a defragmentation can make a member's revision differ", Self(3, 5, 6)),
            ("A crash during a compaction can make a member's revision go back", Self(3, 4, 32)),
            ("A crash during a compaction can make a member's revision go back", Self(3, 5, 14)),
        ];
        let missing = || fixes.iter().filter(|(_, fixed)| fixed.minor() == self.minor() && self < *fixed);
        Some((missing().next()?.0, missing().map(|(_, fixed)| *fixed).max()?))
    }

    pub fn takes_several_allowed_cns(self) -> bool {
        self >= Self(3, 5, 15)
    }

    /// Whether this version can serve in a cluster whose oldest member is `oldest`, and if not, why. It must not be of an
    /// older minor version, which is a downgrade.
    pub fn may_follow(self, oldest: Option<Self>, auth_on: bool) -> Result<(), String> {
        if self.minor() < (3, 4) {
            return Err(format!("etcd {self} has no learners, so members cannot join safely. Use 3.4 or later."));
        }
        let Some(from) = oldest.filter(|from| from.minor() != self.minor()) else { return Ok(()) };
        let oldest_upgradable_patch = match from.minor() {
            (3, 5) => Self(3, 5, 32),
            (3, 6) => Self(3, 6, 11),
            _ => from,
        };
        if self.minor() != (from.0, from.1 + 1) {
            Err(format!(
                "etcd cannot skip a minor version from {from} to {self}. Go to {}.{} first.",
                from.0,
                from.1 + 1
            ))
        } else if from < oldest_upgradable_patch {
            Err(format!(
                "etcd {from} cannot move straight to {self}. Go to {oldest_upgradable_patch} or a later patch first."
            ))
        } else if from.minor() == (3, 4) && auth_on {
            Err("etcd cannot roll from 3.4 to 3.5 with auth on. Apply auth_enabled = false first, and turn it on again afterwards.".into())
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_supported_moves_pass() {
        let check = |from, to, auth| {
            Version::parse(to).unwrap().may_follow(Version::parse(from), auth).err().unwrap_or_default()
        };
        for (from, to) in
            [("3.4.23", "3.5.16"), ("3.5.30", "3.5.16"), ("3.5.32", "3.6.0"), ("3.6.11", "v3.7.0-rc.1"), ("", "3.7.1")]
        {
            assert_eq!(check(from, to, false), "");
        }
        assert!(check("3.4.23", "3.6.14", false).contains("Go to 3.5 first"));
        assert!(check("3.5.30", "3.6.14", false).contains("3.5.32"));
        assert!(check("3.6.10", "3.7.1", false).contains("3.6.11"));
        assert!(check("3.4.23", "3.5.16", true).contains("auth"));
        assert!(check("", "3.3.27", false).contains("learners"));
    }
}
