//! Makes a fresh TLS connection to a member, to see whether it accepts a client certificate and which one it presents.

use super::Url;
use super::client::tls_connector;
use crate::pki::Identity;
use crate::ssh::Host;
use crate::support::boxed;
use crate::support::tls::Pin;
use anyhow::{Context, Result, ensure};
use rustls::pki_types::ServerName;
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const TIME_LIMIT: Duration = Duration::from_secs(3);

/// Connects from `host`, so that etcd sees the address that the member on it would connect from. Gives the certificate
/// that etcd showed, in DER. No secret is sent, so any certificate is accepted.
#[boxed]
pub async fn handshake(host: &Host, url: &Url, login: &Identity) -> Result<Vec<u8>> {
    let connector = tls_connector(Pin::new(|_| true), Some(login), b"http/1.1")?;
    let exchange = async {
        let stream = host.tcp(&url.host, url.port).await?;
        let mut stream = connector.connect(ServerName::from(Ipv4Addr::LOCALHOST), stream).await?;
        // etcd checks the client's certificate and address after the handshake, so only an answer shows that they
        // passed.
        stream.write_all(b"GET /version HTTP/1.1\r\nHost: etcd\r\nConnection: close\r\n\r\n").await?;
        stream.flush().await?;
        ensure!(stream.read(&mut [0; 1024]).await? > 0, "etcd closed the connection");
        let shown = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
        Ok(shown.context("etcd showed no certificate")?.to_vec())
    };
    tokio::time::timeout(TIME_LIMIT, exchange).await.context("etcd does not answer")?
}
