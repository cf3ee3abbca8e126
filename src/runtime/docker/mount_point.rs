//! Finds out which file system a directory is on, with nothing but Docker's archive API.
//!
//! A bind mount that is not recursive leaves out whatever is mounted below its source. So a directory is a mount point
//! if it looks different through such a mount of its parent than through a mount of its own.

use super::error::is_missing_source;
use super::files::{DockerFiles, HELPER_MOUNT};
use crate::runtime::{Container, Mount, parent_and_name, path};
use crate::support::boxed;
use anyhow::{Context, Result, bail};

/// For a directory that keeps changing while it is compared.
const MOST_TRIES: usize = 5;

impl DockerFiles {
    /// The nearest mount point or symbolic link at or above `directory`. None if `directory` is absent.
    #[boxed]
    pub(super) async fn find_mount_point(&self, directory: &str) -> Result<Option<String>> {
        let ancestors = path::ancestors(directory);
        let mount = |(index, path): (usize, &&str)| Mount::bind(path, &format!("{HELPER_MOUNT}/{index}"));
        let helper = Container {
            entrypoint: vec!["/never-started".into()],
            mounts: ancestors.iter().enumerate().map(mount).collect(),
            ..self.helper.container()
        };
        let mut body = helper.to_api(false);
        for mount in body.host_config.get_or_insert_default().mounts.iter_mut().flatten() {
            mount.bind_options.get_or_insert_default().non_recursive = Some(true);
        }
        let container = match self.create_helper(&helper.name, body).await {
            Err(error) if is_missing_source(&error) => return Ok(None),
            created => created?,
        };
        let found = self.first_mount_point(&container.id, &ancestors).await;
        container.close().await?;
        found.map(Some)
    }

    /// `ancestors` run from the directory up to the root, and each is mounted under its index.
    async fn first_mount_point(&self, id: &str, ancestors: &[&str]) -> Result<String> {
        for (index, path) in ancestors.iter().enumerate().filter(|(_, path)| **path != "/") {
            let through_parent = format!("{HELPER_MOUNT}/{}/{}", index + 1, parent_and_name(path).1);
            if self.differ(id, &format!("{HELPER_MOUNT}/{index}"), &through_parent).await? {
                return Ok(path.to_string());
            }
        }
        Ok("/".into())
    }

    async fn differ(&self, id: &str, direct: &str, through_parent: &str) -> Result<bool> {
        let describe = async |path: &str| {
            let stat = self.docker.stat(id, path).await?.context("a directory was removed while it was read")?;
            anyhow::Ok((stat.modification_time, stat.size, stat.file_mode))
        };
        for _ in 0..MOST_TRIES {
            let before = describe(direct).await?;
            if describe(through_parent).await? == before {
                return Ok(false);
            } else if describe(direct).await? == before {
                return Ok(true);
            }
        }
        bail!("a directory on {} keeps changing", self.docker.host.route)
    }
}
