//! Finds the database in a file as people have it: plain, encrypted, in gzip, in zip, or in several of these.

use super::bolt::Meta;
use super::encryption::{self, Identities};
use super::{Database, StorageLocation};
use crate::support::boxed;
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use futures::StreamExt;
use std::fs::File;
use std::io::{BufWriter, Cursor, Read, Seek};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

/// Eight times the largest quota that etcd recommends.
const LARGEST_DATABASE: ByteSize = ByteSize::gib(64);
/// How much larger than its first header says a database may be. etcd grows its file in steps of 16 MiB.
const SLACK: ByteSize = ByteSize::gib(1);
const MOST_LAYERS: usize = 4;

/// A plain file on this machine is used where it is. Anything else is unpacked into a temporary file. An error is a
/// clause about "it".
#[boxed]
pub async fn unpack(location: &StorageLocation, identities: &Identities) -> Result<Database> {
    if let StorageLocation::File(path) = location
        && path.is_file()
    {
        let file = File::open(path)?;
        if Meta::parse(&peek(&file)?.0).is_some() {
            return tokio::task::spawn_blocking(|| Database::check(file)).await?;
        }
    }
    // The thread must not go on reading once nobody waits for it.
    let abandoned = CancellationToken::new();
    let _guard = abandoned.clone().drop_guard();
    let content = location.open().await?.take_until(abandoned.cancelled_owned()).boxed();
    let (content, identities) = (SyncIoBridge::new(StreamReader::new(content)), identities.clone());
    tokio::task::spawn_blocking(move || Database::check(remove_layers(Box::new(content), &identities)?)).await?
}

fn remove_layers(mut content: Box<dyn Read>, identities: &Identities) -> Result<File> {
    for _ in 0..MOST_LAYERS {
        let (start, whole) = peek(content)?;
        content = match Meta::parse(&start) {
            Some(meta) => return copy_database(whole, meta),
            None if encryption::is_encrypted(&start) => Box::new(identities.decrypt(whole)?),
            None if start.starts_with(b"\x1f\x8b") => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            None if start.starts_with(b"PK\x03\x04") => return database_in_zip(copy(whole, LARGEST_DATABASE)?),
            None if start.is_empty() => bail!("it is empty"),
            None => break,
        };
    }
    bail!("it is not a snapshot or a database of etcd, whether plain, in gzip, in zip or encrypted with age")
}

/// RKE's archives hold other files too.
fn database_in_zip(file: File) -> Result<File> {
    let mut archive = zip::ZipArchive::new(file).context("it is a zip file that is cut off or corrupt")?;
    let mut found = None;
    for index in 0..archive.len() {
        let (start, whole) = peek(archive.by_index(index).context("it is a zip file that cannot be unpacked")?)?;
        if let Some(meta) = Meta::parse(&start) {
            ensure!(found.is_none(), "it is a zip file of several snapshots. Unpack the one that you want");
            found = Some(copy_database(whole, meta)?);
        }
    }
    found.context("it is a zip file that holds no snapshot")
}

/// Gives the first bytes, and a reader that starts with them again.
fn peek<R: Read>(mut content: R) -> Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = vec![];
    content.by_ref().take(Meta::SIZE as u64).read_to_end(&mut start).context("it cannot be read")?;
    Ok((start.clone(), Cursor::new(start).chain(content)))
}

fn copy_database(content: impl Read, meta: Meta) -> Result<File> {
    let size = ByteSize(meta.database_size());
    ensure!(size <= LARGEST_DATABASE, "it unpacks to {size}, and the limit is {LARGEST_DATABASE}");
    copy(content, size + SLACK)
}

fn copy(content: impl Read, limit: ByteSize) -> Result<File> {
    let mut file = BufWriter::with_capacity(1 << 20, temporary_file()?);
    let failed = || format!("it cannot be unpacked into {}", std::env::temp_dir().display());
    let size = std::io::copy(&mut content.take(limit.0 + 1), &mut file).with_context(failed)?;
    ensure!(size <= limit.0, "it unpacks to more than {limit}, which is the limit for this file");
    let mut file = file.into_inner().with_context(failed)?;
    file.rewind()?;
    Ok(file)
}

/// It has no name, so not even a kill leaves its plain text behind.
pub(super) fn temporary_file() -> Result<File> {
    tempfile::tempfile().context("cannot make a temporary file. Check TMPDIR")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_content_is_refused_at_the_limit() {
        let error = copy(std::io::repeat(0), ByteSize::mib(2)).unwrap_err().to_string();
        assert!(error.contains("more than 2.0 MiB"), "{error}");
    }
}
