//! The machine that the provider runs on, as a host that needs no SSH.

use super::session::Session;
use super::shell::Shells;
use super::{HostError, HostKeys, Stream};
use crate::support::authority;
use anyhow::Result;
use async_trait::async_trait;
use std::process::Stdio;
use tokio::net::{TcpStream, UnixStream};

#[derive(Default)]
pub(super) struct Local {
    shells: Shells,
}

#[async_trait]
impl Session for Local {
    fn keys(&self) -> HostKeys {
        HostKeys::new()
    }

    fn is_closed(&self) -> bool {
        false
    }

    fn shells(&self) -> &Shells {
        &self.shells
    }

    async fn tcp(&self, address: &str, port: u16) -> Result<Box<dyn Stream>, HostError> {
        let stream =
            TcpStream::connect((address, port)).await.map_err(|_| HostError::Closed(authority(address, port)))?;
        stream.set_nodelay(true).ok();
        Ok(Box::new(stream))
    }

    async fn unix(&self, path: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        match UnixStream::connect(path).await {
            Ok(stream) => Ok(Some(Box::new(stream))),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(HostError::Denied(format!(
                "permission denied on {path}. For Docker, add the user to the docker group and log in again. Podman needs root"
            ))),
            Err(_) => Ok(None),
        }
    }

    async fn exec(&self, command: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        let mut shell = tokio::process::Command::new("/bin/sh");
        // In a process group of its own, it does not get the terminal's Ctrl-C halfway through a script.
        shell.args(["-c", command]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = shell.spawn().map_err(|error| HostError::Denied(format!("cannot run /bin/sh: {error}")))?;
        let pipes = child.stdout.take().zip(child.stdin.take());
        Ok(pipes.map(|(output, input)| Box::new(tokio::io::join(output, input)) as Box<dyn Stream>))
    }
}
