//! Reads and writes a host's files through Docker's archive API: through a container that has them mounted, or else
//! through a helper that is created for the purpose and never started.

use super::error::{is_missing_image, is_missing_source};
use super::helper_container::HelperContainer;
use super::{Docker, archive};
use crate::runtime::{
    ByteStream, Container, File, FileOwner, Helper, HostFiles, InspectedContainer, Item, Mount, NoImage, TooLarge,
    parent_and_name, within,
};
use crate::ssh::HostError;
use crate::support::{boxed, parse_rfc3339};
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters as query;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use std::collections::BTreeMap;

pub(super) const HELPER_MOUNT: &str = "/flexkube";
/// For certificates and settings. Data is never read this way.
const LARGEST_READ: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Read,
    Write,
    /// Writes, and labels the directory for SELinux.
    Own,
}

pub(super) struct DockerFiles {
    pub docker: Docker,
    pub helper: Helper,
    pub mounted_in: Option<InspectedContainer>,
}

#[async_trait]
impl HostFiles for DockerFiles {
    async fn modified(&self, path: &str) -> Result<Option<i64>> {
        let stat = async |id: String, inside: String| {
            let stat = self.docker.stat(&id, &inside).await?;
            Ok(stat.map(|stat| stat.modification_time.as_deref().and_then(parse_rfc3339).unwrap_or(0)))
        };
        self.with_access(path, Purpose::Read, stat).await
    }

    async fn read_directory(&self, path: &str) -> Result<BTreeMap<String, File>> {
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
        Ok(self.with_access(path, Purpose::Read, download).await?.unwrap_or_default())
    }

    async fn has_entries(&self, directory: &str) -> Result<bool> {
        let peek = async |id: String, inside: String| {
            let options = query::DownloadFromContainerOptions { path: inside };
            let mut chunks = std::pin::pin!(self.docker.api.download_from_container(&id, Some(options)));
            let mut bytes = Vec::new();
            while bytes.len() < archive::FIRST_HEADERS
                && let Some(chunk) = self.docker.optional(chunks.try_next().await)?.flatten()
            {
                bytes.extend(chunk);
            }
            Ok((!bytes.is_empty()).then(|| archive::has_second_entry(&bytes)))
        };
        Ok(self.with_access(directory, Purpose::Read, peek).await?.unwrap_or(false))
    }

    async fn write(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()> {
        let written = self.upload(directory, archive::pack(items, owner)?, false).await;
        let files = items.iter().filter(|(_, item)| matches!(item, Item::File(_))).map(|(path, _)| path.as_str());
        self.clean_up_after(written, directory, archive::pack_clean_up(files, owner)?).await
    }

    async fn overwrite(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()> {
        self.upload(directory, archive::pack_in_place(items, owner)?, false).await
    }

    async fn write_owned(&self, directories: &[(&str, Vec<(String, Item)>)], owner: FileOwner) -> Result<()> {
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

    async fn empty(&self, parent: &str, names: &[&str], keep: &[(String, Item)]) -> Result<()> {
        // The API cannot delete, but extracting a file over a directory removes that directory and its contents.
        let replace =
            |name: &&str| [(name.to_string(), Item::File(File::private(""))), (name.to_string(), Item::Directory)];
        ensure!(names.iter().all(|name| !matches!(*name, "" | "." | "..")), "refusing to empty {parent} itself");
        let items: Vec<_> = names.iter().flat_map(replace).chain(keep.iter().cloned()).collect();
        let outside = Self { docker: self.docker.clone(), helper: self.helper.clone(), mounted_in: None };
        outside.upload(parent, archive::pack_in_place(&items, FileOwner::ROOT)?, true).await
    }

    async fn write_stream(&self, path: &str, size: u64, owner: FileOwner, content: ByteStream) -> Result<()> {
        let (directory, name) = parent_and_name(path);
        let (head, tail) = archive::frame(name, size, owner)?;
        let once = |bytes: Vec<u8>| futures::stream::iter([Ok(Bytes::from(bytes))]);
        let archive = once(head).chain(content).chain(once(tail));
        let written = self.upload_stream(vec![Mount::bind(directory, HELPER_MOUNT)], archive).await;
        self.clean_up_after(written, directory, archive::pack_clean_up([name].into_iter(), owner)?).await
    }

    /// The copy goes by way of a local file: on one SSH connection, a download that waits for an upload would block
    /// the very messages that the upload waits for.
    async fn copy(&self, from: &str, into: &str) -> Result<()> {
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

    async fn mount_point_of(&self, directory: &str) -> Result<Option<String>> {
        self.find_mount_point(directory).await
    }

    /// Under Docker a member's tools run as the member's user, which never changes.
    async fn change_owner(&self, _: &str, _: &[String], _: FileOwner) -> Result<()> {
        Ok(())
    }
}

impl DockerFiles {
    /// Empties the temporary files of a failed write. They may hold part of a private key, or be what fills the disk.
    async fn clean_up_after(&self, written: Result<()>, directory: &str, clean_up: Vec<u8>) -> Result<()> {
        if written.as_ref().is_err_and(|error| !error.is::<HostError>()) {
            self.upload(directory, clean_up, false).await.ok();
        }
        written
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
        self.with_access(directory, Purpose::Write, send)
            .await
            .with_context(|| format!("cannot write to {directory}"))
            .map(drop)
    }

    /// Runs `action` on a container in which `path` can be seen. None if a path to be read is absent.
    async fn with_access<T, F>(
        &self,
        path: &str,
        purpose: Purpose,
        action: impl Fn(String, String) -> F,
    ) -> Result<Option<T>>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        let usable = |mount: &&Mount| purpose == Purpose::Read || !mount.read_only;
        if let Some(found) = &self.mounted_in
            && let Some(inside) = (found.config.mounts.iter().filter(usable))
                .find_map(|mount| Some(format!("{}{}", mount.target, within(path, &mount.source)?)))
        {
            match self.unless_unreadable(&found.id, action(found.id.clone(), inside)).await {
                // The container is unusable if any of its mounts has lost its source, so fall back to a helper.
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

    /// Reads use Docker's `Mounts`, which refuses a missing source. Writes use `Binds`, which creates it.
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
            let label = if purpose == Purpose::Own && self.docker.has_security_option("name=selinux").await? {
                ":z"
            } else {
                ""
            };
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
        let created = HelperContainer::open(&self.docker, name, serde_json::to_value(&body)?).await;
        if created.as_ref().is_err_and(is_missing_image) || self.helper.image.is_empty() {
            body.image = Some(self.docker.any_image().await?.ok_or(NoImage)?);
            return HelperContainer::open(&self.docker, name, serde_json::to_value(body)?).await;
        }
        created
    }
}

fn upload_options(path: &str, replaces: bool) -> query::UploadToContainerOptions {
    query::UploadToContainerOptions {
        path: path.into(),
        no_overwrite_dir_non_dir: Some((!replaces).to_string()),
        ..Default::default()
    }
}
