//! Turns what a `restore` block names into the one snapshot that the members are given.

use super::archive::Archive;
use super::rewrite::rewrite;
use super::{Database, Identities, StorageLocation, Time, unpack};
use crate::support::{UserError, boxed};
use anyhow::{Result, bail, ensure};
use std::fmt;
use std::path::PathBuf;

/// A snapshot or an archive, and the point to take from it.
#[derive(Clone)]
pub struct Backup {
    pub location: StorageLocation,
    pub point: Point,
    pub identity_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Point {
    Latest,
    Revision(i64),
    Time(Time),
}

pub struct Restorable<File = Database> {
    pub snapshot: File,
    /// The highest revision that the backup tells of, if the snapshot stops short of it. Otherwise 0.
    pub highest_revision: i64,
    pub warnings: Vec<Warning>,
}

/// A summary and a detail.
pub type Warning = (&'static str, String);

impl Backup {
    /// `incarnation` picks the cluster's own archive from a directory that has several.
    #[boxed]
    pub async fn open(&self, incarnation: &str) -> Result<Restorable> {
        let open = async {
            let identities = Identities::read(self.identity_file.as_deref())?;
            if self.location.is_file().await? {
                self.open_snapshot(&identities).await
            } else {
                let archive = Archive::find(&self.location, incarnation).await?;
                let mut restorable = archive.replay(self.point, &identities).await?;
                let detail =
                    format!("{} is the archive of another cluster, or of one that was destroyed.", archive.location);
                let is_own = archive.is_of(incarnation);
                restorable.warnings.extend((!is_own).then_some(("The data is another cluster's", detail)));
                Ok(restorable)
            }
        };
        open.await.map_err(|error| {
            let detail = format!("{}: {error:#}. Nothing was changed.", self.location);
            UserError::new("The backup cannot be restored", detail).into()
        })
    }

    async fn open_snapshot(&self, identities: &Identities) -> Result<Restorable> {
        let (database, mut warnings) = (unpack(&self.location, identities).await?, vec![]);
        if !database.had_hash {
            let detail = format!("{} {}", self.location, Database::WHAT_A_COPY_LACKS);
            warnings.push(("The file is a copy of a member's database, not a snapshot", detail));
        }
        let (oldest, newest) = (database.summary.oldest_revision, database.summary.revision);
        let held = format!("It can be restored to the revisions {oldest} to {newest}");
        let revision = match self.point {
            Point::Latest => return Ok(Restorable { snapshot: database, highest_revision: 0, warnings }),
            Point::Time(_) => bail!("a single snapshot has no times, which only an archive has. {held}"),
            Point::Revision(revision) => revision,
        };
        ensure!((oldest..=newest).contains(&revision), "it does not hold revision {revision}. {held}");
        let (snapshot, about_leases) =
            tokio::task::spawn_blocking(move || rewrite(&database, revision, std::iter::empty())).await??;
        warnings.extend(about_leases);
        let detail = format!(
            "The keys are as at revision {revision}. Users and roles are as in the snapshot, at revision {newest}."
        );
        warnings.push(("The snapshot was rewound", detail));
        Ok(Restorable { snapshot, highest_revision: newest, warnings })
    }
}

impl Database {
    /// Completes a sentence about the file.
    pub const WHAT_A_COPY_LACKS: &str = "has no hash, so a changed value would not show. It lacks the writes that were only \
        in the member's WAL, and those that the member had not received. If etcd was running, the copy may mix two moments.";
}

impl fmt::Display for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, at {}", self.location, self.point)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("its latest revision"),
            Self::Revision(revision) => write!(f, "revision {revision}"),
            Self::Time(time) => write!(f, "the time {time}"),
        }
    }
}
