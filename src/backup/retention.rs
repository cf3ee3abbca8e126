//! Names a cluster's snapshots, and prunes them.

use super::Verified;
use super::digest::looks_whole;
use super::store::{PARTIAL, StorageLocation};
use crate::support::{Timestamp, lock, now, parse_rfc3339, rfc3339};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

/// One cluster's snapshots in a directory or under a prefix, which others may share.
pub struct SnapshotSet {
    pub location: StorageLocation,
    /// Tells this cluster's files from another's, whatever the two are called.
    pub incarnation: String,
}

impl SnapshotSet {
    fn prefix(&self) -> String {
        format!("etcd-{}-", self.incarnation)
    }

    /// Names sort by time. `progress` is as in `take`.
    pub async fn add(
        &self,
        client: &etcd_client::Client,
        stop: &tokio_util::sync::CancellationToken,
        progress: impl Fn(u64, u64),
    ) -> Result<Verified> {
        let millis = time::OffsetDateTime::now_utc().millisecond();
        let time = rfc3339(now()).replace(['-', ':'], "").replace('Z', &format!(".{millis:03}Z"));
        super::take(
            client,
            |revision| self.location.child(&format!("{}{time}-r{revision}.db", self.prefix())),
            stop,
            progress,
        )
        .await
    }

    fn taken_at(&self, name: &str) -> Option<Timestamp> {
        let (time, _) = name.strip_prefix(&self.prefix())?.strip_suffix(".db")?.split_once("Z-r")?;
        let part = |range: std::ops::Range<usize>| time.get(range);
        parse_rfc3339(&format!("{}-{}-{}:{}:{}Z", part(0..4)?, part(4..6)?, part(6..11)?, part(11..13)?, part(13..15)?))
    }

    /// Newest first. A file gets such a name only after it was verified, and one that was cut off since shows by its
    /// size.
    async fn snapshots(&self) -> Result<Vec<String>> {
        let listed = self
            .location
            .list()
            .await?
            .into_iter()
            .filter(|(name, size)| self.taken_at(name).is_some() && looks_whole(*size));
        let mut names: Vec<_> = listed.map(|(name, _)| name).collect();
        names.sort_by(|a, b| b.cmp(a));
        Ok(names)
    }

    pub async fn newest(&self) -> Result<Option<Timestamp>> {
        Ok(self.snapshots().await?.first().and_then(|name| self.taken_at(name)))
    }

    /// Deletes all but `keep` snapshots, counting `new` first. On disk, one that has gone bad is neither counted nor
    /// deleted.
    pub async fn prune(&self, new: &Verified, keep: usize) -> Result<()> {
        let older: Vec<_> = self
            .snapshots()
            .await?
            .iter()
            .map(|name| self.location.child(name))
            .filter(|old| *old != new.location)
            .collect();
        let mut kept = 1;
        for old in older.iter().filter(|_| older.len() >= keep) {
            if kept >= keep {
                old.delete().await.with_context(|| format!("cannot delete {old}"))?;
            } else if is_sound(old).await {
                kept += 1;
            }
        }
        // A killed run leaves a partial file. It is deleted once it is too old to belong to a snapshot in progress.
        if let StorageLocation::File(directory) = &self.location {
            let stale = |path: &PathBuf| {
                path.metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > super::STALL * 60))
            };
            let partials = self
                .location
                .list()
                .await?
                .into_iter()
                .filter(|(name, _)| name.starts_with(PARTIAL))
                .map(|(name, _)| directory.join(name));
            partials.filter(stale).for_each(|path| drop(std::fs::remove_file(path)));
        }
        Ok(())
    }
}

/// A file is verified only once while it is unchanged. Otherwise the supervisor would reread all after each snapshot.
async fn is_sound(snapshot: &StorageLocation) -> bool {
    static VERIFIED: Mutex<BTreeMap<PathBuf, SystemTime>> = Mutex::new(BTreeMap::new());
    let StorageLocation::File(path) = snapshot else { return true };
    let Ok(modified) = path.metadata().and_then(|file| file.modified()) else { return false };
    let known = lock(&VERIFIED).get(path) == Some(&modified);
    let sound = known || super::verify(snapshot).await.is_ok();
    let mut verified = lock(&VERIFIED);
    verified.retain(|path, _| path.exists());
    verified.extend(sound.then(|| (path.clone(), modified)));
    sound
}
