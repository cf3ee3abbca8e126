//! The files of one host.

use super::parent_and_name;
use crate::support::Timestamp;
use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use std::collections::BTreeMap;

/// Holds files while they are written, in the directory that they go into.
pub(super) const TEMPORARY_DIRECTORY: &str = ".flexkube-tmp";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileOwner {
    /// A numeric user and group.
    Ids(u64, u64),
    /// The user that members run as under systemd, whose ID differs from host to host.
    ServiceUser,
}

impl FileOwner {
    pub const ROOT: Self = Self::Ids(0, 0);
    pub const SERVICE_USER: &str = "etcd";
}

pub type ByteStream = BoxStream<'static, std::io::Result<Bytes>>;

/// Paths are absolute paths on the host. A path counts as absent only on proof: any failure to read it is an error.
#[async_trait]
pub trait HostFiles: Send + Sync {
    /// When the path was last changed, or None if it is absent.
    async fn modified(&self, path: &str) -> Result<Option<Timestamp>>;

    /// Every file at or below `path`, by its path below it. Empty if `path` is absent.
    async fn read_directory(&self, path: &str) -> Result<BTreeMap<String, File>>;

    /// Whether the directory exists and holds anything. It reads no content.
    async fn has_entries(&self, directory: &str) -> Result<bool>;

    /// Writes below `directory`, which is made if need be. If any file cannot be written whole, none changes.
    async fn write(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()>;

    /// Like `write`, but it needs no free space, and a failure leaves a file cut off.
    async fn overwrite(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()>;

    /// Like `write`, for directories that are the provider's alone: only `owner` may enter them.
    async fn write_owned(&self, directories: &[(&str, Vec<(String, Item)>)], owner: FileOwner) -> Result<()>;

    /// Writes one private file of a known size.
    async fn write_stream(&self, path: &str, size: u64, owner: FileOwner, content: ByteStream) -> Result<()>;

    /// Deletes all that the named directories under `parent` hold, and then writes `keep` below `parent`.
    async fn empty(&self, parent: &str, names: &[&str], keep: &[(String, Item)]) -> Result<()>;

    /// Copies the directory `from` into the directory `into`.
    async fn copy(&self, from: &str, into: &str) -> Result<()>;

    /// The nearest mount point or symbolic link at or above `directory`. None if `directory` is absent.
    async fn mount_point_of(&self, directory: &str) -> Result<Option<String>>;

    /// Gives `owner` the directory `parent` itself, and those of `trees` that exist with all that they hold.
    async fn change_owner(&self, parent: &str, trees: &[String], owner: FileOwner) -> Result<()>;

    async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.modified(path).await?.is_some())
    }

    async fn read_file(&self, path: &str) -> Result<Option<File>> {
        Ok(self.read_directory(path).await?.remove(""))
    }

    async fn is_mount_point(&self, directory: &str) -> Result<bool> {
        Ok(self.mount_point_of(directory).await?.as_deref() == Some(directory))
    }

    /// Makes a directory that only `owner` may enter, unless it exists.
    async fn ensure_directory(&self, path: &str, owner: FileOwner) -> Result<()> {
        if parent_and_name(path).1.is_empty() || self.exists(path).await? {
            return Ok(());
        }
        self.write_owned(&[(path, vec![])], owner).await
    }
}

#[derive(Clone, PartialEq)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    pub modified: u64,
}

impl File {
    pub const PRIVATE: u32 = 0o600;

    pub fn private(content: impl Into<Vec<u8>>) -> Self {
        Self { content: content.into(), mode: Self::PRIVATE, modified: crate::support::now() as u64 }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.content).into_owned()
    }
}

#[derive(Clone)]
pub enum Item {
    File(File),
    Directory,
}

/// The host has no image at all, so no container can be made to read its files.
#[derive(Debug, thiserror::Error)]
#[error("the host has no image through which to reach its files")]
pub struct NoImage;

#[derive(Debug, thiserror::Error)]
#[error("{0} holds more than the limit of 64 MiB")]
pub struct TooLarge(pub String);
