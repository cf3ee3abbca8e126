//! An archive: a cluster's snapshots and every change between them, in one directory or under one S3 prefix.
//! `docs/guides/backups.md` describes the format.

mod batch;
mod catalog;
mod leases;
mod name;
mod recorder;
mod replay;
pub(super) mod segment;

pub use catalog::Span;
pub use recorder::{Ending, Progress, Recorder};

use super::retention::{Verified, may_be_whole};
use super::save::Saved;
use super::{Recipients, StorageLocation, Time, take};
use crate::support::join;
use anyhow::{Context, Result, bail};
use catalog::Catalog;
use futures::{StreamExt, TryStreamExt};
use name::{Content, Name};
use tokio_util::sync::CancellationToken;

const DIRECTORY_PREFIX: &str = "etcd-";
/// Segments are small, so the time to fetch or delete one is mostly that of a round trip.
const REQUESTS_AT_ONCE: usize = 8;
/// In milliseconds, between the clocks of two supervisors.
const CLOCK_TOLERANCE: i64 = 60_000;

#[derive(Clone)]
pub struct Archive {
    pub location: StorageLocation,
}

impl Archive {
    /// Each cluster has a directory of its own below the one that the supervisor is given.
    pub fn of_cluster(parent: &StorageLocation, incarnation: &str) -> Self {
        Self { location: parent.child(&format!("{DIRECTORY_PREFIX}{incarnation}")) }
    }

    /// The archive at `location`, or those directly below it. There is at least one.
    pub async fn all_in(location: &StorageLocation) -> Result<Vec<Self>> {
        let listing = location.list().await?;
        if listing.files.iter().any(|(name, _)| Name::parse(name).is_some()) {
            return Ok(vec![Self { location: location.clone() }]);
        }
        let incarnations = listing.directories.iter().filter_map(|name| name.strip_prefix(DIRECTORY_PREFIX));
        match incarnations.map(|incarnation| Self::of_cluster(location, incarnation)).collect::<Vec<_>>() {
            archives if !archives.is_empty() => Ok(archives),
            _ if listing.files.is_empty() => bail!("there is no such file, and no archive"),
            _ => bail!("this is no archive of `supervise --archive-to`. Name one of the files in it"),
        }
    }

    /// Takes the only archive there, or else this cluster's own.
    pub(super) async fn find(location: &StorageLocation, incarnation: &str) -> Result<Self> {
        let all = Self::all_in(location).await?;
        if let Some(found) = all.iter().find(|archive| all.len() == 1 || archive.is_of(incarnation)) {
            return Ok(found.clone());
        }
        let names = join(all.iter().map(|archive| &archive.location), ", ");
        bail!("it holds the archives of several clusters. Name one of {names}. The command `verify` shows their times")
    }

    pub(super) fn is_of(&self, incarnation: &str) -> bool {
        self.location.to_string().trim_end_matches('/').ends_with(&format!("{DIRECTORY_PREFIX}{incarnation}"))
    }

    async fn names_and_sizes(&self) -> Result<Vec<(Name, u64)>> {
        let listing = self.location.list().await.with_context(|| format!("cannot list {}", self.location))?;
        Ok(listing.files.iter().filter_map(|(name, size)| Some((Name::parse(name)?, *size))).collect())
    }

    async fn catalog(&self) -> Result<Catalog> {
        Ok(Catalog::new(self.names_and_sizes().await?.into_iter().map(|(name, _)| name)))
    }

    fn locate(&self, name: &Name) -> StorageLocation {
        self.location.child(&name.to_string())
    }

    pub async fn newest_snapshot(&self) -> Result<Option<Time>> {
        Ok(self.catalog().await?.snapshots().map(|name| name.time).max())
    }

    /// Gives the ID of the cluster that it is of, too.
    pub async fn add_snapshot(
        &self,
        client: &etcd_client::Client,
        recipients: &Recipients,
        stop: &CancellationToken,
    ) -> Result<(u64, Saved)> {
        let cluster_id = client.clone().status().await?.header().context("etcd's answer has no header")?.cluster_id();
        let name =
            |revision, time| self.locate(&Name::new(time, cluster_id, Content::Snapshot { revision }, recipients));
        Ok((cluster_id, take(client, name, recipients, stop, |_, _| {}).await?))
    }

    /// Deletes all but the newest `keep` snapshots, and the changes that none of those needs. A snapshot that is seen to
    /// have gone bad is not counted, and stays until it is older than all that are kept.
    pub async fn prune(&self, keep: usize, verified: &Verified) -> Result<()> {
        let files = self.names_and_sizes().await?;
        let is_cut_off = |snapshot: Name| {
            files.iter().any(|(name, size)| *name == snapshot && !may_be_whole(&name.to_string(), *size))
        };
        let (mut catalog, mut kept) = (Catalog::new(files.iter().map(|(name, _)| *name)), 0);
        for snapshot in catalog.snapshots_newest_first() {
            if snapshot.time.0 > Time::now().0 + CLOCK_TOLERANCE {
                bail!(
                    "nothing was pruned, because {} is dated in the future. Correct the clock, or delete that file",
                    self.locate(&snapshot)
                );
            } else if kept == keep {
                break;
            } else if !is_cut_off(snapshot) && verified.is_sound(&self.locate(&snapshot)).await {
                kept += 1;
            } else {
                catalog.remove(&snapshot);
            }
        }
        // The snapshots go first, so that a kill leaves none that lacks its changes.
        let (snapshots, others): (Vec<_>, Vec<_>) = catalog.expendable(keep).partition(Name::is_snapshot);
        for names in [snapshots, others] {
            let locations: Vec<_> = names.iter().map(|name| self.locate(name)).collect();
            let deletions = futures::stream::iter(locations).map(delete);
            deletions.buffered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        }
        self.location.delete_abandoned_files().await
    }
}

async fn delete(location: StorageLocation) -> Result<()> {
    location.delete().await.with_context(|| format!("cannot delete {location}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_empty_snapshot_does_not_push_out_a_sound_one() {
        let directory = tempfile::tempdir().unwrap();
        let archive = Archive { location: StorageLocation::File(directory.path().into()) };
        let paths = [(1, "sound"), (2, ""), (3, "sound")].map(|(revision, content)| {
            let name = Name {
                time: Time(revision),
                cluster_id: 1,
                content: Content::Snapshot { revision },
                is_encrypted: true,
            };
            let path = directory.path().join(name.to_string());
            std::fs::write(&path, content).unwrap();
            path
        });
        archive.prune(2, &Verified::default()).await.unwrap();
        assert_eq!(paths.each_ref().map(|path| path.exists()), [true, true, true]);
        archive.prune(1, &Verified::default()).await.unwrap();
        assert_eq!(paths.each_ref().map(|path| path.exists()), [false, false, true]);
    }
}
