//! Streams a snapshot from etcd into a store, and checks it on the way.

use super::digest::Digest;
use super::encryption::{Encryptor, Recipients};
use super::store::Sink;
use super::unpack::temporary_file;
use super::{Database, STALL, StorageLocation, Time};
use crate::support::UserError;
use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest::{self, SHA256};
use etcd_client::{SnapshotResponse, SnapshotStreaming};
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// etcd sends 32 KiB at a time, which is too little to hand to a disk or to S3.
const BATCH_BYTES: usize = 1 << 20;

/// A whole snapshot, whose embedded hash was right.
pub struct Saved {
    pub location: StorageLocation,
    /// These two are of the file as it is stored.
    pub size: u64,
    pub sha256: String,
    /// etcd's revision just before the snapshot, which has at least that revision.
    pub revision: i64,
    pub taken_at: Time,
}

/// `name` is called with the revision and the time. The file gets that name only once it is complete. `progress` is
/// called with the bytes so far and the total.
pub async fn take(
    client: &etcd_client::Client,
    name: impl FnOnce(i64, Time) -> StorageLocation,
    recipients: &Recipients,
    stop: &CancellationToken,
    progress: impl Fn(u64, u64),
) -> Result<Saved> {
    let mut client = client.clone();
    let (revision, taken_at) = (client.status().await?.header().map_or(0, |header| header.revision()), Time::now());
    let location = name(revision, taken_at);
    let mut stream = client.snapshot().await.context("etcd did not start the snapshot")?;
    let mut encrypting = recipients.begin()?.map(|encryptor| Encrypted::new(encryptor).add(vec![]));
    let mut sink = location.create().await.with_context(|| format!("Cannot write {location}"))?;
    let copy = async {
        let (mut digest, mut batch) = (Digest::default(), Vec::with_capacity(BATCH_BYTES));
        // The hash comes in a message of its own, after the one that says that nothing remains.
        while let Some(message) = next_message(&mut stream).await? {
            digest.update(message.blob());
            progress(digest.size(), digest.size() + message.remaining_bytes());
            batch.extend_from_slice(message.blob());
            if batch.len() >= BATCH_BYTES {
                store(std::mem::replace(&mut batch, Vec::with_capacity(BATCH_BYTES)), &mut encrypting, &mut sink)
                    .await?;
            }
        }
        store(batch, &mut encrypting, &mut sink).await?;
        let plain = digest.finish().map_err(|cause| anyhow!("what etcd sent {cause}"))?;
        let Some(last) = encrypting.take() else { return Ok(plain) };
        let (encrypted, bytes) = last.await??;
        sink.write(bytes).await?;
        encrypted.finish(&mut sink).await
    };
    let stored = match stop.run_until_cancelled(copy).await.unwrap_or(Err(anyhow!("interrupted"))) {
        Ok(summary) => sink.commit(stop).await.map(|()| summary),
        Err(error) => {
            sink.abort().await;
            Err(error)
        }
    };
    let (size, sha256) = stored.map_err(|error| {
        let outcome = "Nothing was stored under that name, and no older snapshot was deleted.";
        UserError::new("The snapshot failed", format!("Cannot save {location}: {error:#}. {outcome}"))
    })?;
    Ok(Saved { location, size, sha256, revision, taken_at })
}

async fn next_message(stream: &mut SnapshotStreaming) -> Result<Option<SnapshotResponse>> {
    tokio::time::timeout(STALL, stream.message()).await.context("etcd stopped sending")?.context("etcd broke off")
}

async fn store(batch: Vec<u8>, encrypting: &mut Option<Encrypting>, sink: &mut Sink) -> Result<()> {
    let Some(encrypting) = encrypting else { return sink.write(batch).await };
    let (encrypted, bytes) = (&mut *encrypting).await??;
    *encrypting = encrypted.add(batch);
    sink.write(bytes).await
}

/// A task that encrypts one batch on another thread while the next batch arrives. It returns the encryptor with the bytes.
type Encrypting = JoinHandle<Result<(Encrypted, Vec<u8>)>>;

struct Encrypted {
    encryptor: Encryptor,
    hash: digest::Context,
    size: u64,
}

impl Encrypted {
    fn new(encryptor: Encryptor) -> Self {
        Self { encryptor, hash: digest::Context::new(&SHA256), size: 0 }
    }

    fn add(mut self, batch: Vec<u8>) -> Encrypting {
        tokio::task::spawn_blocking(move || {
            let bytes = self.encryptor.update(&batch)?;
            self.hash.update(&bytes);
            self.size += bytes.len() as u64;
            Ok((self, bytes))
        })
    }

    /// Gives the size and the SHA-256 of the encrypted file.
    async fn finish(mut self, sink: &mut Sink) -> Result<(u64, String)> {
        let rest = self.encryptor.finish()?;
        self.hash.update(&rest);
        let size = self.size + rest.len() as u64;
        sink.write(rest).await?;
        Ok((size, hex::encode(self.hash.finish())))
    }
}

/// The file never has a name, and lasts as long as the result.
pub async fn take_temporary(client: &etcd_client::Client) -> Result<Database> {
    const CANNOT_WRITE: &str = "cannot write the snapshot to a temporary file. Check TMPDIR";
    let mut file = BufWriter::with_capacity(BATCH_BYTES, tokio::fs::File::from(temporary_file()?));
    let mut stream = client.clone().snapshot().await.context("etcd did not start the snapshot")?;
    while let Some(message) = next_message(&mut stream).await? {
        file.write_all(message.blob()).await.context(CANNOT_WRITE)?;
    }
    file.flush().await.context(CANNOT_WRITE)?;
    file.rewind().await?;
    let file = file.into_inner().into_std().await;
    let database = tokio::task::spawn_blocking(|| Database::check(file)).await?.context("etcd sent a bad snapshot")?;
    ensure!(database.had_hash, "etcd sent a snapshot that is cut off");
    Ok(database)
}
