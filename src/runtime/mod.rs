//! Runs members on one host, and reads and writes that host's files.

mod clock;
mod container;
pub mod docker;
mod helper;
mod host_files;
mod hosts;
mod kind;
mod limits;
pub mod mixed;
mod path;
mod shell;
mod state;
pub mod systemd;

pub use container::{Container, HostOptions, Mount, Port};
pub use helper::Helper;
pub use host_files::{ByteStream, File, FileOwner, HostFiles, Item, NoImage, TooLarge};
pub use hosts::HostRuntimes;
pub use kind::{RuntimeKind, Runtimes};
pub use limits::Limits;
pub use path::{file_name, parent_and_name, within};
pub use shell::quote;
pub use state::{Finished, ImageSource, InspectedContainer, ListedContainer, RegistryAuth, RunState};

use crate::ssh::Route;
use crate::support::Timestamp;
use anyhow::Result;
use async_trait::async_trait;
use std::time::Duration;

/// etcd drains its clients before it exits.
pub const GRACEFUL_STOP: Duration = Duration::from_secs(30);

/// What supervises processes on one host. The words are Docker's. Under systemd, a container is a unit, and its image is
/// the path of a program.
///
/// A call that cannot reach the host fails with a `HostError`, and may or may not have taken effect.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn route(&self) -> &Route;

    /// The time on the host, according to its last response.
    fn clock(&self) -> Timestamp;

    /// Whether a connection to the host is open now. If not, one is tried in the background.
    fn is_connected(&self) -> bool;

    /// For how long this process has been failing to connect.
    fn unreachable_for(&self) -> Duration;

    /// Whether the host has neither accepted nor refused the TCP connection that is being made to it. A slow login is not silent.
    fn is_silent(&self) -> bool;

    /// Drops a connection that has stopped answering.
    fn disconnect(&self);

    /// Waits for a host that is still booting, for as long as its retry settings say.
    async fn reach(&self) -> Result<()>;

    /// Whether anything accepts connections there, as seen from the host.
    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool>;

    /// `mounted_in` is a container that has some of the files mounted, which may be a faster way to them.
    fn files(&self, helper: Helper, mounted_in: Option<&InspectedContainer>) -> Box<dyn HostFiles>;

    /// Which of a host's Docker daemons has answered, where the configuration names none.
    fn docker_socket(&self) -> Option<String> {
        None
    }

    /// Fails unless files that are written below `directory` will be on the host's disk.
    async fn check_directory(&self, _helper: Helper, _directory: &str) -> Result<()> {
        Ok(())
    }

    /// The address from which all connections to a member seem to come, if the runtime hides the real ones.
    async fn apparent_peer_address(&self) -> Result<Option<String>> {
        Ok(None)
    }

    async fn list(&self) -> Result<Vec<ListedContainer>>;

    /// By ID or by name.
    async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>>;

    /// `list` and `inspect` at once, which every inventory needs. A runtime may have a cheaper way to both.
    async fn list_and_inspect(&self, name: &str) -> Result<(Vec<ListedContainer>, Option<InspectedContainer>)> {
        tokio::try_join!(self.list(), self.inspect(name))
    }

    /// Gives the ID of a container that, once started, is started again after a crash or a reboot.
    async fn create(&self, container: &Container) -> Result<String>;

    /// Gives the ID of a container that is never started again by itself.
    async fn create_once(&self, container: &Container) -> Result<String>;

    async fn start(&self, id: &str) -> Result<()>;

    /// Starts a container that is stopped, or unpauses one that is paused.
    async fn resume(&self, container: &InspectedContainer) -> Result<()>;

    /// Kills the process if it has not exited after `grace`. A container that is gone counts as stopped.
    async fn stop(&self, id: &str, grace: Duration) -> Result<()>;

    /// Kills the process if need be. A container that is gone counts as removed.
    async fn remove(&self, id: &str) -> Result<()>;

    /// Only for a container that `can_be_renamed`.
    async fn rename(&self, id: &str, name: &str) -> Result<()>;

    /// The last `lines` of the log, over all runs.
    async fn logs(&self, id: &str, lines: usize) -> Result<String>;

    /// The last `lines` that the container has printed since it was last started.
    async fn logs_of_last_run(&self, container: &InspectedContainer, lines: usize) -> Result<String>;

    /// With `follow`, the stream goes on at least until the container stops.
    async fn stream_logs(&self, container: &InspectedContainer, start: LogStart, follow: bool) -> Result<ByteStream>;

    /// The first number that `read` finds in a line of the container's current run.
    async fn find_in_log(&self, container: &InspectedContainer, read: LineReader) -> Option<u64>;

    async fn has_image(&self, image: &ImageSource) -> Result<bool>;

    /// Pulls or installs the image if the host lacks it, and gives its ID.
    async fn ensure_image(&self, image: &ImageSource) -> Result<String>;

    /// Runs a tool to its end and removes its container. A tool that was stopped from outside gives an error.
    async fn run(&self, container: &Container) -> Result<Finished>;
}

pub type LineReader = fn(&str) -> Option<u64>;

#[derive(Clone, Copy)]
pub enum LogStart {
    LastLines(usize),
    /// Where the container was last started. Under systemd, where its host was booted.
    CurrentRun,
}
