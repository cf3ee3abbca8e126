//! Reads and writes a host's files through Docker's archive API: through a container that has them mounted, or else
//! through a helper that is created for the purpose and never started.

use super::archive::{self, File, Item};
use super::helper_container::HelperContainer;
use super::{Docker, InspectedContainer};
use crate::runtime::{Container, Mount, parent_and_name, within};
use crate::ssh::HostError;
use crate::support::{boxed, parse_rfc3339, random_id};
use anyhow::{Context, Result, ensure};
use bollard::models::ContainerCreateBody;
use bollard::query_parameters as query;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use std::collections::BTreeMap;
use std::sync::LazyLock;

pub(super) const HELPER_MOUNT: &str = "/flexkube";
/// For certificates and settings. Data is never read this way.
const LARGEST_READ: usize = 64 << 20;

/// Short-lived containers carry their owner, so that those of a killed run can be swept up.
#[derive(Clone)]
pub struct Helper {
    pub owner: String,
    /// Any other on the host serves for files, if this one is missing.
    pub image: String,
}

static PROCESS: LazyLock<String> = LazyLock::new(random_id);

impl Helper {
    const OWNER: &str = "io.flexkube.helper";
    const PROCESS: &str = "io.flexkube.process";

    pub fn container(&self) -> Container {
        Container {
            name: format!("flexkube-helper-{}", random_id()),
            image: self.image.clone(),
            network_mode: Some("none".into()),
            // The daemon's own log driver may be one that cannot be read back.
            rotate_logs: true,
            labels: [(Self::OWNER.into(), self.owner.clone()), (Self::PROCESS.into(), PROCESS.clone())].into(),
            ..Container::default()
        }
    }

    pub fn left_behind(&self, listed: &super::ListedContainer) -> bool {
        listed.labels.get(Self::OWNER) == Some(&self.owner) && listed.labels.get(Self::PROCESS) != Some(&PROCESS)
    }
}

/// The host has no image at all, so no container can be made to look at its files.
#[derive(Debug, thiserror::Error)]
#[error("the host has no image through which to reach its files")]
pub struct NoImage;

#[derive(Debug, thiserror::Error)]
#[error("{0} holds more than the limit of 64 MiB")]
pub struct TooLarge(String);

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Read,
    Write,
    /// Writes, and labels the directory for SELinux.
    Own,
}

pub struct Files<'a> {
    pub docker: &'a Docker,
    pub helper: Helper,
    pub through: Option<&'a InspectedContainer>,
}

impl Files<'_> {
    pub fn lacks_image(error: &anyhow::Error) -> bool {
        error.is::<NoImage>()
    }

    /// When the path was last changed, or None if it is absent.
    #[boxed]
    pub async fn modified(&self, path: &str) -> Result<Option<i64>> {
        let stat = async |id: String, inside: String| {
            let stat = self.docker.stat(&id, &inside).await?;
            Ok(stat.map(|stat| stat.modification_time.as_deref().and_then(parse_rfc3339).unwrap_or(0)))
        };
        self.visit(path, Purpose::Read, stat).await
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.modified(path).await?.is_some())
    }

    pub async fn read_file(&self, path: &str) -> Result<Option<File>> {
        Ok(self.read_directory(path).await?.remove(""))
    }

    /// Empty if the directory is absent.
    #[boxed]
    pub async fn read_directory(&self, path: &str) -> Result<BTreeMap<String, File>> {
        let download = async |id: String, inside: String| {
            let options = query::DownloadFromContainerOptions { path: inside };
            let mut chunks = std::pin::pin!(self.docker.api.download_from_container(&id, Some(options)));
            let mut bytes = Vec::new();
            while let Some(chunk) = self.docker.optional(chunks.try_next().await)?.flatten() {
                bytes.extend(chunk);
                ensure!(bytes.len() <= LARGEST_READ, TooLarge(path.into()));
            }
            Some(&bytes).filter(|bytes| !bytes.is_empty()).map(|bytes| archive::unpack(bytes)).transpose()
        };
        Ok(self.visit(path, Purpose::Read, download).await?.unwrap_or_default())
    }

    /// Writes below `directory`, which is made if need be. If any file cannot be written whole, none changes.
    /// A file never replaces a directory, nor the reverse.
    pub async fn write(&self, directory: &str, items: &[(String, Item)], owner: (u64, u64)) -> Result<()> {
        let written = self.upload(directory, archive::pack(items, owner)?, false).await;
        let files = items.iter().filter(|(_, item)| matches!(item, Item::File(_))).map(|(path, _)| path.as_str());
        self.clean_up_after(written, directory, archive::pack_clean_up(files, owner)?).await
    }

    /// Like `write`, but it needs no free space, and a failure leaves a file cut off.
    pub async fn overwrite(&self, directory: &str, items: &[(String, Item)], owner: (u64, u64)) -> Result<()> {
        self.upload(directory, archive::pack_in_place(items, owner)?, false).await
    }

    /// What a failed write left may be part of a key, and may be what now fills the disk.
    async fn clean_up_after(&self, written: Result<()>, directory: &str, clean_up: Vec<u8>) -> Result<()> {
        if written.as_ref().is_err_and(|error| !error.is::<HostError>()) {
            self.upload(directory, clean_up, false).await.ok();
        }
        written
    }

    /// Like `write`, for directories that are ours alone: only `owner` may enter them, and SELinux lets containers in.
    #[boxed]
    pub async fn write_owned(&self, directories: &[(&str, Vec<(String, Item)>)], owner: (u64, u64)) -> Result<()> {
        let mut items = vec![];
        for (index, (_, content)) in directories.iter().enumerate() {
            items.push((index.to_string(), Item::Directory));
            items.extend(content.iter().map(|(path, item)| (format!("{index}/{path}"), item.clone())));
        }
        let paths: Vec<_> = directories.iter().map(|(path, _)| *path).collect();
        let mounts =
            paths.iter().enumerate().map(|(index, path)| Mount::bind(path, &format!("{HELPER_MOUNT}/{index}")));
        let archive = futures::stream::iter([Ok(archive::pack(&items, owner)?.into())]);
        self.upload_stream(mounts.collect(), archive)
            .await
            .with_context(|| format!("cannot write to {}", paths.join(" and ")))
    }

    /// Makes a directory that only `owner` may enter, unless it exists.
    pub async fn ensure_directory(&self, path: &str, owner: (u64, u64)) -> Result<()> {
        match parent_and_name(path).1.is_empty() || self.exists(path).await? {
            true => Ok(()),
            false => self.write_owned(&[(path, vec![])], owner).await,
        }
    }

    /// Deletes all that the named directories under `parent` hold, then writes `keep` below `parent`.
    /// The API cannot delete, but a file that is put over a directory takes all of it along.
    pub async fn empty(&self, parent: &str, names: &[&str], keep: &[(String, Item)]) -> Result<()> {
        let replace =
            |name: &&str| [(name.to_string(), Item::File(File::private(""))), (name.to_string(), Item::Directory)];
        ensure!(names.iter().all(|name| !matches!(*name, "" | "." | "..")), "refusing to empty {parent} itself");
        let items: Vec<_> = names.iter().flat_map(replace).chain(keep.iter().cloned()).collect();
        let outside = Files { docker: self.docker, helper: self.helper.clone(), through: None };
        outside.upload(parent, archive::pack_in_place(&items, (0, 0))?, true).await
    }

    /// Streams one private file of a known size.
    pub async fn write_stream(
        &self,
        path: &str,
        size: u64,
        owner: (u64, u64),
        content: impl Stream<Item = std::io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let (directory, name) = parent_and_name(path);
        let (head, tail) = archive::frame(name, size, owner)?;
        let once = |bytes: Vec<u8>| futures::stream::iter([Ok(Bytes::from(bytes))]);
        let archive = once(head).chain(content).chain(once(tail));
        let written = self.upload_stream(vec![Mount::bind(directory, HELPER_MOUNT)], archive).await;
        self.clean_up_after(written, directory, archive::pack_clean_up([name].into_iter(), owner)?).await
    }

    #[boxed]
    async fn upload(&self, directory: &str, archive: Vec<u8>, replaces: bool) -> Result<()> {
        let archive = Bytes::from(archive);
        let send = async |id: String, inside: String| {
            let (options, body) = (upload_options(&inside, replaces), bollard::body_full(archive.clone()));
            self.docker
                .api
                .upload_to_container(&id, Some(options), body)
                .await
                .map(Some)
                .map_err(|error| self.docker.explain(error))
        };
        self.visit(directory, Purpose::Write, send)
            .await
            .with_context(|| format!("cannot write to {directory}"))
            .map(drop)
    }

    /// Runs `action` on a container in which `path` can be seen. None if a path to be read is absent.
    async fn visit<T, F>(&self, path: &str, purpose: Purpose, action: impl Fn(String, String) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        let usable = |mount: &&Mount| purpose == Purpose::Read || !mount.read_only;
        if let Some(found) = self.through
            && let Some(inside) = (found.container.mounts.iter().filter(usable))
                .find_map(|mount| Some(format!("{}{}", mount.target, within(path, &mount.source)?)))
        {
            match self.unless_unreadable(&found.id, action(found.id.clone(), inside)).await {
                // This happens when any of the container's mounts has lost its source.
                Err(error) if !error.is::<HostError>() => {}
                outcome => return outcome,
            }
        }
        let Some(container) = self.open_helper(vec![Mount::bind(path, HELPER_MOUNT)], purpose).await? else {
            return Ok(None);
        };
        let outcome = self.unless_unreadable(&container.id, action(container.id.clone(), HELPER_MOUNT.into())).await;
        container.close().await?;
        outcome
    }

    /// Docker answers 404 for an absent path, but also for every path of a container that has gone, or that has lost
    /// the source of any of its mounts. A path counts as absent only if the container's root can be seen.
    async fn unless_unreadable<T>(
        &self,
        id: &str,
        action: impl Future<Output = Result<Option<T>>>,
    ) -> Result<Option<T>> {
        let outcome = action.await?;
        let readable = outcome.is_some() || self.docker.stat(id, "/").await?.is_some();
        ensure!(readable, "a container or directory on {} was removed while it was read", self.docker.host.route);
        Ok(outcome)
    }

    /// Copies a directory into another on the same host. It goes by way of a local file: on one SSH connection, a
    /// download that waits for an upload would block the very messages that the upload waits for.
    #[boxed]
    pub async fn copy(&self, from: &str, into: &str) -> Result<()> {
        let mut spool =
            tokio::fs::File::from(tempfile::tempfile().context("Cannot make a temporary file. Check TMPDIR")?);
        let source = self
            .open_helper(vec![Mount::bind(parent_and_name(from).0, HELPER_MOUNT)], Purpose::Read)
            .await?
            .context("there is nothing to copy")?;
        let options =
            query::DownloadFromContainerOptions { path: format!("{HELPER_MOUNT}/{}", parent_and_name(from).1) };
        let content = self.docker.api.download_from_container(&source.id, Some(options)).map_err(std::io::Error::other);
        let fetched = tokio::io::copy(&mut tokio_util::io::StreamReader::new(Box::pin(content)), &mut spool).await;
        source.close().await?;
        fetched?;
        tokio::io::AsyncSeekExt::rewind(&mut spool).await?;
        self.upload_stream(
            vec![Mount::bind(into, HELPER_MOUNT)],
            tokio_util::io::ReaderStream::with_capacity(spool, 256 << 10),
        )
        .await
    }

    async fn upload_stream(
        &self,
        mounts: Vec<Mount>,
        archive: impl Stream<Item = std::io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let container = self.open_helper(mounts, Purpose::Own).await?.context("cannot reach the directory")?;
        let sent = self
            .docker
            .api
            .upload_to_container(
                &container.id,
                Some(upload_options(HELPER_MOUNT, false)),
                bollard::body_try_stream(archive),
            )
            .await;
        container.close().await?;
        sent.map_err(|error| self.docker.explain(error))
    }

    /// Of Docker's two ways to bind, `Mounts` refuses a missing source and `Binds` makes it.
    #[boxed]
    async fn open_helper(&self, mounts: Vec<Mount>, purpose: Purpose) -> Result<Option<HelperContainer>> {
        let mut helper = Container { entrypoint: vec!["/never-started".into()], ..self.helper.container() };
        if purpose == Purpose::Read {
            helper.mounts = mounts.clone();
        }
        let mut body = helper.to_api(false);
        if purpose != Purpose::Read {
            ensure!(
                mounts.iter().all(|mount| !mount.source.contains(':')),
                "Docker cannot make a directory whose name has a colon"
            );
            let label = if purpose == Purpose::Own && self.docker.has_selinux().await? { ":z" } else { "" };
            body.host_config.get_or_insert_default().binds =
                Some(mounts.iter().map(|mount| format!("{}:{}{label}", mount.source, mount.target)).collect());
        }
        match self.create_helper(&helper.name, body).await {
            Err(error) if purpose == Purpose::Read && is_missing_source(&error) => Ok(None),
            created => created.map(Some),
        }
    }

    /// A helper that is never started can be made from any image.
    pub(super) async fn create_helper(&self, name: &str, mut body: ContainerCreateBody) -> Result<HelperContainer> {
        let says = |outcome: &Result<HelperContainer>, words: &str| {
            outcome.as_ref().is_err_and(|e| e.to_string().to_lowercase().contains(words))
        };
        let created = HelperContainer::open(self.docker, name, body.clone()).await;
        if says(&created, "no such image") || says(&created, "reference format") || self.helper.image.is_empty() {
            body.image = Some(self.docker.any_image().await?.ok_or(NoImage)?);
            return HelperContainer::open(self.docker, name, body).await;
        }
        created
    }
}

/// Whether Docker refused to create a container because the source of a mount is absent.
pub(super) fn is_missing_source(error: &anyhow::Error) -> bool {
    let message = error.to_string();
    message.contains("source path does not exist") || message.contains("not a directory")
}

fn upload_options(path: &str, replaces: bool) -> query::UploadToContainerOptions {
    query::UploadToContainerOptions {
        path: path.into(),
        no_overwrite_dir_non_dir: Some((!replaces).to_string()),
        ..Default::default()
    }
}
