//! An etcd database in a file on this machine, which has been checked.

use super::bolt::{Bucket, Reader};
use super::digest::{self, HASH};
use crate::etcd::Version;
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::SHA256;
use bytes::Bytes;
use etcd_client::proto::PbKeyValue;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

const CHUNK_BYTES: u64 = 256 << 10;
/// It holds one entry for each change, by revision.
pub(super) const KEY_BUCKET: &[u8] = b"key";

#[derive(Clone)]
pub struct Database {
    pub(super) file: Arc<File>,
    /// Of the pages, which is what a snapshot ends in.
    hash: Bytes,
    /// False for a copy of a member's `db`.
    pub had_hash: bool,
    pub summary: Summary,
}

#[derive(Clone, Default)]
pub struct Summary {
    /// These two are of the snapshot that `read` gives.
    pub size: u64,
    pub sha256: String,
    /// The database holds every revision from the oldest to the newest.
    pub oldest_revision: i64,
    pub revision: i64,
    /// The revision of the last change that it holds, which is lower if a compaction has dropped the very last.
    pub last_change: i64,
    /// The minor version of etcd that the data is fit for. None if the cluster had not agreed on one yet.
    pub version: Option<Version>,
}

impl Database {
    /// Reads the whole file, and so blocks. An error is a clause about "it".
    pub(super) fn check(file: File) -> Result<Self> {
        let length = file.metadata()?.len();
        let had_hash = digest::looks_whole(length);
        ensure!(had_hash || length.is_multiple_of(512), "it is cut off: it ends neither in a hash nor with a page");
        let pages_size = if had_hash { length - HASH as u64 } else { length };
        let mut context = aws_lc_rs::digest::Context::new(&SHA256);
        for offset in (0..pages_size).step_by(CHUNK_BYTES as usize) {
            context.update(&chunk_at(&file, offset, pages_size)?);
        }
        let hash = Bytes::copy_from_slice(context.clone().finish().as_ref());
        ensure!(!had_hash || chunk_at(&file, pages_size, length)? == hash, "it {}", digest::CORRUPT);
        context.update(&hash);

        let reader = Reader::new(&file)?;
        let buckets = reader.buckets()?;
        // etcd's restore accepts a change that cannot be decoded, and the members then fail to start.
        for (name, bucket) in buckets.iter().filter(|_| !had_hash) {
            let is_of_changes = name == KEY_BUCKET;
            reader.for_each(bucket, |key, value| match is_of_changes {
                true => revision_of(key).and_then(|_| decode_change(value)).map(drop),
                false => Ok(()),
            })?;
        }
        let summary = Summary {
            size: pages_size + HASH as u64,
            sha256: hex::encode(context.finish()),
            ..facts(&reader, &buckets)?
        };
        Ok(Self { file: file.into(), hash, had_hash, summary })
    }

    /// As `etcdctl snapshot save` writes it. If the file has changed since it was checked, its hash does not match.
    pub fn read(&self) -> BoxStream<'static, std::io::Result<Bytes>> {
        let (file, end) = (self.file.clone(), self.summary.size - HASH as u64);
        let chunks = stream::iter((0..end).step_by(CHUNK_BYTES as usize)).then(move |offset| {
            let file = file.clone();
            async move { tokio::task::spawn_blocking(move || chunk_at(&file, offset, end)).await? }
        });
        chunks.map_ok(Bytes::from).chain(stream::iter([Ok(self.hash.clone())])).boxed()
    }
}

fn chunk_at(file: &File, offset: u64, end: u64) -> std::io::Result<Vec<u8>> {
    let mut chunk = vec![0; CHUNK_BYTES.min(end - offset) as usize];
    file.read_exact_at(&mut chunk, offset).map(|()| chunk)
}

fn facts(reader: &Reader, buckets: &BTreeMap<Vec<u8>, Bucket>) -> Result<Summary> {
    let keys = buckets.get(KEY_BUCKET).context("it is a bbolt database, but not one of etcd")?;
    let (mut compacted, mut version) = (1, None);
    for bucket in [&b"meta"[..], b"cluster"].into_iter().filter_map(|name| buckets.get(name)) {
        reader.for_each(bucket, |name, value| {
            match name {
                b"scheduledCompactRev" | b"finishedCompactRev" => compacted = compacted.max(revision_of(value)?),
                b"clusterVersion" | b"storageVersion" => {
                    version = version.max(Version::parse(&String::from_utf8_lossy(value)));
                }
                _ => {}
            }
            Ok(())
        })?;
    }
    let last_change = reader.last_key(keys)?.map(|key| revision_of(&key)).transpose()?.unwrap_or(0);
    Ok(Summary {
        oldest_revision: compacted,
        revision: compacted.max(last_change),
        last_change,
        version,
        ..Summary::default()
    })
}

/// The key of a change: its revision, `_`, its place in its transaction, and `t` for a deletion.
pub(super) fn key_of_change(revision: i64, index: usize, is_deletion: bool) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &(index as u64).to_be_bytes(), if is_deletion { b"t" } else { b"" }].concat()
}

pub(super) fn revision_of(key: &[u8]) -> Result<i64> {
    key.first_chunk().copied().map(i64::from_be_bytes).context("it is corrupt: a change has no revision")
}

pub(super) fn decode_change(value: &[u8]) -> Result<PbKeyValue> {
    PbKeyValue::decode(value).context("it is corrupt: a change cannot be decoded")
}

pub(super) fn is_deletion(key: &[u8]) -> bool {
    key.get(17) == Some(&b't')
}
