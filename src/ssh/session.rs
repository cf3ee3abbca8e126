//! The streams that a logged-in SSH connection carries.

use super::handshake::Handler;
use super::shell::Shells;
use super::{HostError, HostKeys, Ssh, Stream};
use crate::support::authority;
use anyhow::Result;
use async_trait::async_trait;
use russh::ChannelOpenFailure;
use russh::client::Handle;

/// A trait object, because russh's types take the compiler seconds to prove `Send` in each future that holds them.
#[async_trait]
pub(super) trait Session: Send + Sync {
    /// The keys to remember, a bastion's included.
    fn keys(&self) -> HostKeys;
    fn is_closed(&self) -> bool;
    async fn tcp(&self, address: &str, port: u16) -> Result<Box<dyn Stream>, HostError>;
    /// None if the socket cannot be opened.
    async fn unix(&self, path: &str) -> Result<Option<Box<dyn Stream>>, HostError>;
    /// The standard input and output of a command of the user's login shell. None while sshd allows no further session.
    async fn exec(&self, command: &str) -> Result<Option<Box<dyn Stream>>, HostError>;
    fn shells(&self) -> &Shells;
}

pub(super) struct LoggedIn {
    pub handle: Handle<Handler>,
    pub keys: HostKeys,
    pub ssh: Ssh,
    pub shells: Shells,
}

#[async_trait]
impl Session for LoggedIn {
    fn keys(&self) -> HostKeys {
        self.keys.clone()
    }

    fn is_closed(&self) -> bool {
        self.handle.is_closed()
    }

    async fn tcp(&self, address: &str, port: u16) -> Result<Box<dyn Stream>, HostError> {
        match self.handle.channel_open_direct_tcpip(address, port.into(), "127.0.0.1", 0).await {
            Ok(channel) => Ok(Box::new(channel.into_stream())),
            Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited)) => {
                Err(HostError::Denied(format!(
                    "sshd on {} refuses to forward to {}. Set AllowTcpForwarding to yes or local in its sshd_config, and \
                     check DisableForwarding, PermitOpen and the key's options in authorized_keys",
                    self.ssh.host(),
                    authority(address, port)
                )))
            }
            Err(russh::Error::ChannelOpenFailure(_)) => Err(HostError::Closed(authority(address, port))),
            Err(error) => Err(self.dropped(&error)),
        }
    }

    /// OpenSSH gives one answer for a forward that it forbids and for a socket that it cannot open.
    async fn unix(&self, path: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        match self.handle.channel_open_direct_streamlocal(path).await {
            Ok(channel) => Ok(Some(Box::new(channel.into_stream()))),
            Err(russh::Error::ChannelOpenFailure(_)) => Ok(None),
            Err(error) => Err(self.dropped(&error)),
        }
    }

    async fn exec(&self, command: &str) -> Result<Option<Box<dyn Stream>>, HostError> {
        let channel = match self.handle.channel_open_session().await {
            Err(russh::Error::ChannelOpenFailure(_)) => return Ok(None),
            opened => opened.map_err(|error| self.dropped(&error))?,
        };
        channel.exec(false, command).await.map_err(|error| self.dropped(&error))?;
        Ok(Some(Box::new(channel.into_stream())))
    }

    fn shells(&self) -> &Shells {
        &self.shells
    }
}

impl LoggedIn {
    fn dropped(&self, error: &russh::Error) -> HostError {
        HostError::Unreachable(format!("the SSH connection to {} was lost: {error}", self.ssh.endpoint()))
    }
}
