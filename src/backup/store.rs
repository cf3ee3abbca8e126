//! Where snapshots are kept: a directory or an S3 prefix.

use super::S3;
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt, PutPayloadMut};
use std::fmt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// With S3's 10,000 parts this allows 78 GiB.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;
pub(super) const PARTIAL: &str = ".flexkube-partial-";

/// One file.
#[derive(Clone, PartialEq)]
pub enum StorageLocation {
    File(PathBuf),
    Object(S3, String),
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
                Ok(Self::Object(S3 { bucket: bucket.into(), ..s3.clone() }, key.trim_matches('/').into()))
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
            Self::Object(s3, prefix) => {
                Self::Object(s3.clone(), format!("{prefix}/{name}").trim_start_matches('/').into())
            }
        }
    }

    pub(super) async fn open(&self) -> Result<BoxStream<'static, std::io::Result<Bytes>>> {
        Ok(match self {
            Self::File(path) => {
                tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::open(path).await?, 256 << 10).boxed()
            }
            Self::Object(s3, key) => {
                s3.connect()?.get(&Key::parse(key)?).await?.into_stream().map_err(std::io::Error::other).boxed()
            }
        })
    }

    /// None if there is no such file.
    pub async fn size(&self) -> Result<Option<u64>> {
        match self {
            Self::File(path) => match tokio::fs::metadata(path).await {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
                found => Ok(Some(found?.len())),
            },
            Self::Object(s3, key) => match s3.connect()?.head(&Key::parse(key)?).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(found?.size)),
            },
        }
    }

    pub(super) async fn delete(&self) -> Result<()> {
        match self {
            Self::File(path) => Ok(tokio::fs::remove_file(path).await?),
            Self::Object(s3, key) => Ok(s3.connect()?.delete(&Key::parse(key)?).await?),
        }
    }

    /// The names and sizes of the files directly below.
    pub(super) async fn list(&self) -> Result<Vec<(String, u64)>> {
        match self {
            Self::File(directory) => {
                let entries = match std::fs::read_dir(directory) {
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(vec![]),
                    entries => entries?,
                };
                Ok(entries
                    .flatten()
                    .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len())))
                    .collect())
            }
            Self::Object(s3, prefix) => {
                let listed = s3.connect()?.list_with_delimiter(Some(&Key::parse(prefix)?)).await?;
                Ok(listed
                    .objects
                    .iter()
                    .filter_map(|object| Some((object.location.filename()?.to_owned(), object.size)))
                    .collect())
            }
        }
    }

    pub(super) async fn create(&self) -> Result<Sink> {
        match self {
            Self::File(path) => {
                let directory = directory_of(path);
                std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
                let (file, partial) = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(directory)?.into_parts();
                Ok(Sink::File { file: file.into(), partial, path: path.clone() })
            }
            Self::Object(s3, key) => {
                let upload = s3.connect()?.put_multipart(&Key::parse(key)?).await?;
                Ok(Sink::Object { upload, part: PutPayloadMut::new(), sending: JoinSet::new() })
            }
        }
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl fmt::Display for StorageLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Object(s3, key) => write!(f, "s3://{}/{key}", s3.bucket),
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
                    Ok(upload.complete().await.map(drop)?)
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
            tokio::time::timeout(Duration::from_secs(5), upload.abort()).await.ok();
        }
    }
}

async fn settle(sending: &mut JoinSet<object_store::Result<()>>, most: usize) -> Result<()> {
    while sending.len() > most {
        let sent = tokio::time::timeout(super::STALL * 5, sending.join_next()).await.context("the upload timed out")?;
        sent.ok_or(anyhow!("the task that uploads a part has gone"))???;
    }
    Ok(())
}
