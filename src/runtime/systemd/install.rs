//! Puts etcd's programs on a host.

use super::{Systemd, status};
use crate::runtime::shell::{ShellFiles, quote};
use crate::runtime::{FileOwner, ImageSource, Runtime, parent_and_name};
use crate::support::UserError;
use anyhow::{Context, Result, bail};

/// The first with `LogExtraFields=`.
const OLDEST_SYSTEMD: u32 = 236;

impl Systemd {
    /// Gives the program's ID.
    pub(super) async fn ensure_installed(&self, image: &ImageSource) -> Result<String> {
        self.version_checked.get_or_try_init(|| self.check_version()).await?;
        if let Some(id) = self.program_id(&image.name).await? {
            return Ok(id);
        }
        let Some(archive) = &image.archive else {
            let detail =
                format!("{} has no program at {}. Install etcd there, or correct binary.", self.route(), image.name);
            bail!(UserError::new("etcd is not on the host", detail));
        };
        let machine = self.shell.text("ask for the architecture", "uname -m").await?;
        let programs = self.downloads.programs(archive, machine.trim()).await?;
        let (files, directory) = (ShellFiles(self.shell.clone()), parent_and_name(&image.name).0);
        // The names run backwards, so etcd itself comes last. A directory that has it is complete.
        for (name, content) in programs.iter().rev() {
            let (path, size) = (format!("{directory}/{name}"), content.len() as u64);
            let stream = Box::pin(futures::stream::iter([Ok(content.clone())]));
            files.write_stream_with_mode(&path, (size, 0o755), FileOwner::ROOT, stream).await?;
        }
        self.program_id(&image.name)
            .await?
            .with_context(|| format!("{} was removed right after it was installed", image.name))
    }

    async fn check_version(&self) -> Result<()> {
        let printed = self.shell.text("ask systemd for its version", "systemctl --version").await?;
        match printed.split_whitespace().nth(1).and_then(|version| version.parse::<u32>().ok()) {
            Some(version) if version < OLDEST_SYSTEMD => {
                let detail = format!(
                    "{} has systemd {version}, and the provider needs {OLDEST_SYSTEMD} or later. Upgrade the host, or use Docker.",
                    self.route()
                );
                bail!(UserError::new("systemd is too old", detail))
            }
            _ => Ok(()),
        }
    }

    /// None if the host has no program at `path`.
    pub(super) async fn program_id(&self, path: &str) -> Result<Option<String>> {
        let script = format!("if [ -f {0} ] && [ -x {0} ]; then stat -L -c %s -- {0}; fi", quote(path));
        let size = self.shell.text(&format!("look for {path}"), &script).await?;
        Ok((!size.is_empty()).then(|| status::program_id(path, &size)))
    }
}
