//! Takes, verifies, stores and fetches snapshots, always as a stream.

mod digest;
mod retention;
mod s3;
mod store;

pub use retention::SnapshotSet;
pub use s3::S3;
pub use store::StorageLocation;

use crate::support::{Timestamp, UserError, boxed, now};
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use digest::Digest;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// How long a stream may go without data before it counts as stalled.
const STALL: Duration = Duration::from_secs(60);
/// etcd sends 32 KiB at a time, which is too little to hand to a disk or to S3.
const BATCH_BYTES: usize = 1 << 20;

/// A whole snapshot, whose embedded hash is right.
#[derive(Clone)]
pub struct Verified {
    pub location: StorageLocation,
    pub size: u64,
    /// The SHA-256 of the whole file.
    pub sha256: String,
    /// etcd's revision just before the snapshot, which has at least that revision. Zero for a snapshot that was
    /// fetched.
    pub revision: i64,
    pub taken_at: Timestamp,
}

/// The file gets its name only once it is complete. `progress` is called with the bytes so far and the total.
pub async fn take(
    client: &etcd_client::Client,
    name: impl FnOnce(i64) -> StorageLocation,
    stop: &CancellationToken,
    progress: impl Fn(u64, u64),
) -> Result<Verified> {
    let mut client = client.clone();
    let revision = client.status().await?.header().map_or(0, |header| header.revision());
    let (location, taken_at) = (name(revision), now());
    let mut stream = client.snapshot().await.context("etcd did not start the snapshot")?;
    let mut sink = location.create().await.with_context(|| format!("Cannot write {location}"))?;
    let copy = async {
        let (mut digest, mut batch) = (Digest::default(), Vec::with_capacity(BATCH_BYTES));
        // The hash comes in a message of its own, after the one that says that nothing remains.
        while let Some(message) = tokio::time::timeout(STALL, stream.message())
            .await
            .context("etcd stopped sending")?
            .context("etcd broke off")?
        {
            digest.update(message.blob());
            progress(digest.size(), digest.size() + message.remaining_bytes());
            batch.extend_from_slice(message.blob());
            if batch.len() >= BATCH_BYTES {
                sink.write(std::mem::replace(&mut batch, Vec::with_capacity(BATCH_BYTES))).await?;
            }
        }
        sink.write(batch).await?;
        digest.finish().map_err(|cause| anyhow!("what etcd sent {cause}"))
    };
    let stored = match stop.run_until_cancelled(copy).await.unwrap_or(Err(anyhow!("interrupted"))) {
        Ok(summary) => sink.commit(stop).await.map(|()| summary),
        Err(error) => {
            sink.abort().await;
            Err(error)
        }
    };
    let (size, sha256) = stored.map_err(|error| UserError::new("The snapshot failed", format!("Cannot save {location}: {error:#}. Nothing was stored under that name, and no older snapshot was deleted.")))?;
    Ok(Verified { location, size, sha256, revision, taken_at })
}

/// The file lasts as long as the directory.
pub async fn take_temporary(client: &etcd_client::Client) -> Result<(tempfile::TempDir, Verified)> {
    let directory = tempfile::tempdir().context("Cannot make a temporary directory. Check TMPDIR")?;
    let taken = take(
        client,
        |_| StorageLocation::File(directory.path().join("snapshot.db")),
        &CancellationToken::new(),
        |_, _| {},
    )
    .await?;
    Ok((directory, taken))
}

#[boxed]
pub async fn verify(location: &StorageLocation) -> Result<Verified> {
    let read = async {
        let (mut content, mut digest) = (location.open().await?, Digest::default());
        while let Some(chunk) = content.try_next().await? {
            digest.update(&chunk);
        }
        digest.finish().map_err(|cause| anyhow!("it {cause}"))
    };
    let unusable = |error| {
        UserError::new(
            "The snapshot cannot be used",
            format!(
                "{location}: {error:#}. Nothing was changed. Give a whole snapshot, as `etcdctl snapshot save` writes it."
            ),
        )
    };
    let (size, sha256) = read.await.map_err(unusable)?;
    Ok(Verified { location: location.clone(), size, sha256, revision: 0, taken_at: 0 })
}

impl Verified {
    /// Ends in an error if the file has changed since it was verified.
    pub async fn read(&self) -> Result<BoxStream<'static, std::io::Result<Bytes>>> {
        let state = Some((self.location.open().await?, Digest::default(), self.sha256.clone()));
        let checked = futures::stream::try_unfold(state, async |state| {
            let Some((mut content, mut digest, expected)) = state else { return Ok(None) };
            match content.try_next().await? {
                Some(chunk) => {
                    digest.update(&chunk);
                    Ok(Some((chunk, Some((content, digest, expected)))))
                }
                None if digest.finish().is_ok_and(|(_, sha256)| sha256 == expected) => Ok(None),
                None => Err(std::io::Error::other("the snapshot changed while it was being read")),
            }
        });
        Ok(checked.boxed())
    }
}
