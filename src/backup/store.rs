//! Where backups are kept: a directory or an S3 prefix.

use super::s3::{Bucket, time_to_send};
use super::{S3, STALL};
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::path::Path as Key;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt, PutPayloadMut};
use std::fmt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// With S3's 10,000 parts this allows 78 GiB.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;
/// S3 may take minutes to join the parts of a large file.
const TIME_TO_COMPLETE: Duration = Duration::from_secs(600);
const TIMED_OUT: &str = "the upload timed out";
const PARTIAL: &str = ".flexkube-partial-";

/// One file, or one directory.
#[derive(Clone)]
pub enum StorageLocation {
    File(PathBuf),
    Object(Bucket, String),
}

/// What lies directly below a directory or a prefix.
#[derive(Default)]
pub(super) struct Listing {
    /// With their sizes.
    pub files: Vec<(String, u64)>,
    pub directories: Vec<String>,
}

impl StorageLocation {
    /// A path, or `s3://bucket/key` with the other settings from `s3`.
    pub fn parse(text: &str, s3: &S3) -> Result<Self, String> {
        let text = text.trim();
        match text.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, ""))) {
            Some(("", _)) => Err(format!("{text:?} names no bucket. Write s3://bucket/key.")),
            Some((bucket, key)) => {
                Key::parse(key).map_err(|_| {
                    format!("{key:?} is not a usable S3 key. Leave out empty parts, \"..\" and control characters.")
                })?;
                Ok(Self::Object(Bucket::new(S3 { bucket: bucket.into(), ..s3.clone() }), key.trim_matches('/').into()))
            }
            None if text.contains("://") || text.is_empty() => {
                Err(format!("{text:?} is neither a path nor an s3:// URL."))
            }
            None => Ok(Self::File(
                text.strip_prefix("~/").zip(std::env::home_dir()).map_or(text.into(), |(rest, home)| home.join(rest)),
            )),
        }
    }

    pub(super) fn child(&self, name: &str) -> Self {
        match self {
            Self::File(directory) => Self::File(directory.join(name)),
            Self::Object(bucket, prefix) => {
                Self::Object(bucket.clone(), format!("{prefix}/{name}").trim_start_matches('/').into())
            }
        }
    }

    pub(super) async fn open(&self) -> Result<BoxStream<'static, std::io::Result<Bytes>>> {
        Ok(match self {
            Self::File(path) => {
                tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::open(path).await?, 256 << 10).boxed()
            }
            Self::Object(bucket, key) => bucket.download(key).await?,
        })
    }

    /// None if there is no such file.
    pub async fn size(&self) -> Result<Option<u64>> {
        match self {
            Self::File(path) => match tokio::fs::metadata(path).await {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
                found => Ok(Some(found?.len())),
            },
            Self::Object(bucket, key) => match bucket.connect().await?.general.head(&Key::parse(key)?).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(found?.size)),
            },
        }
    }

    /// False for a directory or a prefix, and where there is nothing.
    pub async fn is_file(&self) -> Result<bool> {
        match self {
            Self::File(path) => Ok(!path.is_dir() && self.size().await?.is_some()),
            // Some servers show a prefix as an empty object.
            Self::Object(_, key) => Ok(!key.is_empty() && self.size().await?.is_some_and(|size| size > 0)),
        }
    }

    pub(super) async fn delete(&self) -> Result<()> {
        match self {
            Self::File(path) => Ok(tokio::fs::remove_file(path).await?),
            Self::Object(bucket, key) => Ok(bucket.connect().await?.general.delete(&Key::parse(key)?).await?),
        }
    }

    pub(super) async fn list(&self) -> Result<Listing> {
        match self.clone() {
            Self::File(directory) => Ok(tokio::task::spawn_blocking(move || list_directory(&directory)).await??),
            Self::Object(bucket, prefix) => {
                let listed = bucket.connect().await?.general.list_with_delimiter(Some(&Key::parse(prefix)?)).await?;
                let name = |key: &Key| key.filename().map(String::from);
                Ok(Listing {
                    files: listed.objects.iter().filter_map(|file| Some((name(&file.location)?, file.size))).collect(),
                    directories: listed.common_prefixes.iter().filter_map(name).collect(),
                })
            }
        }
    }

    /// A killed run leaves a partial file in a directory. It is deleted once it is too old to be still in use.
    pub(super) async fn delete_abandoned_files(&self) -> Result<()> {
        let Self::File(directory) = self else { return Ok(()) };
        let is_abandoned = |path: &PathBuf| {
            path.metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > STALL * 60))
        };
        let partial = self.list().await?.files.into_iter().filter(|(name, _)| name.starts_with(PARTIAL));
        partial
            .map(|(name, _)| directory.join(name))
            .filter(is_abandoned)
            .for_each(|path| drop(std::fs::remove_file(path)));
        Ok(())
    }

    /// A directory's device and inode, which change when its volume is unmounted. None in S3, or if there is no such directory.
    pub(super) fn inode(&self) -> Option<(u64, u64)> {
        let Self::File(path) = self else { return None };
        path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
    }

    /// For a small file, which appears whole or not at all.
    pub(super) async fn put(&self, bytes: Vec<u8>) -> Result<()> {
        if let Self::Object(bucket, key) = self {
            let (client, key) = (bucket.connect().await?.for_uploads, Key::parse(key)?);
            timeout(time_to_send(bytes.len()), client.put(&key, bytes.into())).await.context(TIMED_OUT)??;
            return Ok(());
        }
        let mut sink = self.create().await?;
        sink.write(bytes).await?;
        sink.commit(&CancellationToken::new()).await
    }

    pub(super) async fn create(&self) -> Result<Sink> {
        match self {
            Self::File(path) => {
                let directory = directory_of(path);
                std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
                let (file, partial) = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(directory)?.into_parts();
                Ok(Sink::File { file: file.into(), partial, path: path.clone() })
            }
            Self::Object(bucket, key) => {
                let (client, key) = (bucket.connect().await?.for_uploads, Key::parse(key)?);
                let upload = timeout(STALL, client.put_multipart(&key)).await.context(TIMED_OUT)??;
                Ok(Sink::Object { upload, part: PutPayloadMut::new(), sending: JoinSet::new() })
            }
        }
    }
}

fn list_directory(directory: &Path) -> std::io::Result<Listing> {
    let mut listing = Listing::default();
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(listing),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        // A file may have been deleted since it was listed.
        let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.path().metadata()) else { continue };
        if metadata.is_dir() {
            listing.directories.push(name);
        } else {
            listing.files.push((name, metadata.len()));
        }
    }
    Ok(listing)
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl fmt::Display for StorageLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Object(bucket, key) => write!(f, "s3://{}/{key}", bucket.settings.bucket),
        }
    }
}

/// A file that has no name yet.
pub(super) enum Sink {
    File { file: tokio::fs::File, partial: tempfile::TempPath, path: PathBuf },
    Object { upload: Box<dyn MultipartUpload>, part: PutPayloadMut, sending: JoinSet<object_store::Result<()>> },
}

impl Sink {
    pub async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        match self {
            Self::File { file, .. } => file.write_all(&bytes).await?,
            Self::Object { upload, part, sending } => {
                // Some servers want all parts but the last to have one size.
                let mut bytes = Bytes::from(bytes);
                while part.content_length() + bytes.len() >= PART_BYTES {
                    part.push(bytes.split_to(PART_BYTES - part.content_length()));
                    settle(sending, PARTS_IN_FLIGHT - 1).await?;
                    sending.spawn(upload.put_part(std::mem::take(part).freeze()));
                }
                part.push(bytes);
            }
        }
        Ok(())
    }

    pub async fn commit(mut self, stop: &CancellationToken) -> Result<()> {
        let completed = match self {
            Self::File { mut file, partial, path } => {
                file.flush().await?;
                file.sync_all().await?;
                partial.persist(&path)?;
                return Ok(tokio::fs::File::open(directory_of(&path)).await?.sync_all().await?);
            }
            Self::Object { ref mut upload, ref mut part, ref mut sending } => {
                if !part.is_empty() {
                    sending.spawn(upload.put_part(std::mem::take(part).freeze()));
                }
                let complete = async {
                    settle(sending, 0).await?;
                    Ok(timeout(TIME_TO_COMPLETE, upload.complete()).await.context(TIMED_OUT)?.map(drop)?)
                };
                stop.run_until_cancelled(complete).await.unwrap_or(Err(anyhow!("interrupted")))
            }
        };
        if completed.is_err() {
            self.abort().await;
        }
        completed
    }

    pub async fn abort(self) {
        if let Self::Object { mut upload, mut sending, .. } = self {
            sending.shutdown().await;
            timeout(Duration::from_secs(5), upload.abort()).await.ok();
        }
    }
}

async fn settle(sending: &mut JoinSet<object_store::Result<()>>, most: usize) -> Result<()> {
    while sending.len() > most {
        let sent = timeout(time_to_send(PART_BYTES * PARTS_IN_FLIGHT), sending.join_next()).await.context(TIMED_OUT)?;
        sent.ok_or(anyhow!("the task that uploads a part has gone"))???;
    }
    Ok(())
}
