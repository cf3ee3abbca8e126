//! Where Podman differs from the Docker whose API it speaks.

use super::Docker;
use crate::runtime::shell::{RootShell, ShellFiles};
use crate::runtime::{Container, HostFiles, InspectedContainer, RunState, Runtime};
use crate::support::{UserError, parse_rfc3339};
use anyhow::{Result, bail, ensure};
use std::time::Duration;

/// In seconds. A container that has run for longer is not in a crash loop.
const RECENT_START: i64 = 10;
/// Longer than etcd takes to exit over a flag, a port or damaged data.
const CRASH_WATCH: Duration = Duration::from_millis(700);

impl Docker {
    /// Podman's archive API can neither replace a directory nor prove that a path is absent.
    pub(super) fn shell_files(&self) -> ShellFiles {
        ShellFiles(RootShell { host: self.host.clone() })
    }

    /// Podman has no daemon that would start containers at boot.
    pub(super) async fn check_containers_return_after_a_reboot(&self) -> Result<()> {
        let script = "systemctl is-enabled podman-restart.service 2>/dev/null || true";
        if self.shell_files().0.text("check podman-restart.service", script).await?.trim() != "enabled" {
            let detail = format!(
                "Podman on {} starts no container at boot. Run `systemctl enable podman-restart.service` there, and apply again.",
                self.host.route
            );
            bail!(UserError::new("Members would not return after a reboot", detail));
        }
        Ok(())
    }

    /// Podman would make a missing source, and so undo the guard against starting without data.
    pub(super) async fn check_mount_sources(&self, container: &Container) -> Result<()> {
        for mount in container.mounts.iter().filter(|mount| mount.volume.is_none()) {
            ensure!(
                self.shell_files().exists(&mount.source).await?,
                "bind source path does not exist: {}",
                mount.source
            );
        }
        Ok(())
    }

    /// Podman restarts a container with no pause, so one that crashes at every start seems to be running.
    pub(super) async fn detect_crash_loop(&self, found: InspectedContainer) -> Result<InspectedContainer> {
        let is_recent = parse_rfc3339(&found.started_at).is_some_and(|started| self.clock() - started < RECENT_START);
        if found.restart_count == 0 || !is_recent || found.status == RunState::Paused {
            return Ok(found);
        }
        tokio::time::sleep(CRASH_WATCH).await;
        Ok(match self.inspect_once(&found.id).await? {
            Some(later) if later.restart_count > found.restart_count => {
                InspectedContainer { status: RunState::Restarting, ..found }
            }
            later => later.unwrap_or(found),
        })
    }
}
