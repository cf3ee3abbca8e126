//! Names a cluster's snapshots, and prunes them.

use super::digest::looks_whole;
use super::encryption::{self, Recipients};
use super::save::Saved;
use super::store::StorageLocation;
use super::{Identities, Time, unpack};
use crate::support::lock;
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
    pub recipients: Recipients,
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
    ) -> Result<Saved> {
        let (prefix, suffix) = (self.prefix(), self.recipients.suffix());
        let name =
            |revision, time: Time| self.location.child(&format!("{prefix}{}-r{revision}.db{suffix}", time.for_name()));
        super::take(client, name, &self.recipients, stop, progress).await
    }

    fn taken_at(&self, name: &str) -> Option<Time> {
        let name = name.strip_suffix(encryption::SUFFIX).unwrap_or(name);
        Time::from_name(name.strip_prefix(&self.prefix())?.strip_suffix(".db")?.split_once("-r")?.0)
    }

    /// Newest first.
    async fn snapshots(&self) -> Result<Vec<String>> {
        let files = self.location.list().await?.files.into_iter();
        let own = files.filter(|(name, size)| self.taken_at(name).is_some() && may_be_whole(name, *size));
        let mut names: Vec<_> = own.map(|(name, _)| name).collect();
        names.sort_by(|a, b| b.cmp(a));
        Ok(names)
    }

    pub async fn newest(&self) -> Result<Option<Time>> {
        Ok(self.snapshots().await?.first().and_then(|name| self.taken_at(name)))
    }

    /// Deletes all but `keep` snapshots, counting `new` first. On disk, one that has gone bad is neither counted nor
    /// deleted.
    pub async fn prune(&self, new: &Saved, keep: usize, verified: &Verified) -> Result<()> {
        let all = self.snapshots().await?.into_iter().map(|name| self.location.child(&name));
        let older: Vec<_> = all.filter(|old| old.to_string() != new.location.to_string()).collect();
        let mut kept = 1;
        for old in older.iter().filter(|_| older.len() >= keep) {
            if kept >= keep {
                old.delete().await.with_context(|| format!("cannot delete {old}"))?;
            } else if verified.is_sound(old).await {
                kept += 1;
            }
        }
        self.location.delete_abandoned_files().await
    }
}

/// A file gets a snapshot's name only after it was verified. A plain one that was cut off since shows by its size, and an
/// encrypted one only if it is empty, because age's header varies in length.
pub(super) fn may_be_whole(name: &str, size: u64) -> bool {
    if name.ends_with(encryption::SUFFIX) { size > 0 } else { looks_whole(size) }
}

/// The snapshots that retention has verified, each with the time of its file's last change. Without them, the supervisor
/// would reread all after each snapshot.
#[derive(Default)]
pub struct Verified(Mutex<BTreeMap<PathBuf, SystemTime>>);

impl Verified {
    /// Only a plain file on disk can be verified.
    pub(super) async fn is_sound(&self, snapshot: &StorageLocation) -> bool {
        let StorageLocation::File(path) = snapshot else { return true };
        let Ok(modified) = path.metadata().and_then(|file| file.modified()) else { return false };
        let known = snapshot.to_string().ends_with(encryption::SUFFIX) || lock(&self.0).get(path) == Some(&modified);
        let sound = known || unpack(snapshot, &Identities::default()).await.is_ok_and(|database| database.had_hash);
        let mut verified = lock(&self.0);
        verified.retain(|path, _| path.exists());
        verified.extend(sound.then(|| (path.clone(), modified)));
        sound
    }
}
