//! Performs go-plugin's handshake, and listens on a Unix socket that admits only the Terraform that started us.

use super::log;
use super::proto::grpc_controller_server::GrpcControllerServer;
use super::proto::provider_server::ProviderServer;
use super::provider::Provider;
use super::service::{Controller, Service};
use crate::pki::{Algorithm, Lifetime, PrivateKey, Profile, Usage, issue, pem};
use crate::support::tls::{self, Pin};
use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures::StreamExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

const COOKIE: &str = "d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2";
/// Go providers have the same limit.
const LARGEST_MESSAGE: usize = 256 << 20;
/// On macOS a socket's path is limited to 104 bytes, and our part of it takes about 30.
const LONGEST_TEMP_DIR: usize = 70;

pub fn started_by_terraform() -> bool {
    std::env::var("TF_PLUGIN_MAGIC_COOKIE").is_ok_and(|cookie| cookie == COOKIE)
}

pub async fn serve(provider: impl Provider) -> Result<()> {
    log::install();
    // Ctrl-C reaches the whole process group. The provider ignores it, and waits for Terraform's Stop call.
    let _ignored = signal(SignalKind::interrupt())?;
    let parent = std::os::unix::process::parent_id();
    let make_in = |directory| tempfile::Builder::new().prefix("flexkube").tempdir_in(directory);
    let preferred = Some(std::env::temp_dir()).filter(|directory| directory.as_os_str().len() <= LONGEST_TEMP_DIR);
    let directory =
        preferred.and_then(|directory| make_in(directory).ok()).map_or_else(|| make_in("/tmp".into()), Ok)?;
    let socket = directory.path().join("plugin");
    let listener = UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let client = std::env::var("PLUGIN_CLIENT_CERT").ok().filter(|text| !text.is_empty());
    let (acceptor, certificate) = client.as_deref().map(mutual_tls).transpose()?.unzip();
    println!("1|5|unix|{}|grpc|{}", socket.display(), certificate.unwrap_or_default());

    let shutdown = CancellationToken::new();
    let service = ProviderServer::new(Service::new(provider)).max_decoding_message_size(LARGEST_MESSAGE);
    let routes = tonic::service::Routes::new(service)
        .add_service(GrpcControllerServer::new(Controller(shutdown.clone())))
        .prepare();
    let connections = futures::stream::poll_fn(|context| listener.poll_accept(context).map(Result::ok));
    let serving = connections.for_each_concurrent(None, async |(stream, _)| {
        let stream = match &acceptor {
            None => Either::Left(stream),
            Some(acceptor) => match acceptor.accept(stream).await {
                Ok(stream) => Either::Right(stream),
                Err(error) => return tracing::warn!("refused a connection: {error}"),
            },
        };
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone())).await.ok();
    });
    // A Terraform that was killed never calls Shutdown, so the provider also exits when its parent is gone.
    let orphaned = async {
        while std::os::unix::process::parent_id() == parent {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let shut_down = async {
        shutdown.cancelled().await;
        // The pause lets the reply to Shutdown reach Terraform.
        tokio::time::sleep(Duration::from_millis(2)).await;
    };
    tokio::select! { () = serving => {}, () = orphaned => {}, () = shut_down => {} }
    Ok(())
}

/// Returns the acceptor, and our certificate encoded for the handshake line.
fn mutual_tls(client: &str) -> Result<(TlsAcceptor, String)> {
    let client = pem::decode(client).context("PLUGIN_CLIENT_CERT")?.swap_remove(0).der;
    let key = PrivateKey::generate(Algorithm::EcdsaP256)?;
    let profile = Profile::new("localhost", &[Usage::SERVER]).named(["localhost"]);
    // The key lives only as long as this process, so the dates are such that no clock can put them in doubt.
    let certificate = issue(&profile, &key, None, None, (0, 500 * Lifetime::YEAR))?;
    let mut config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(Pin::new(move |chain| chain[0] == client)))
        .with_single_cert(vec![certificate.der.clone().into()], key.der()?)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok((Arc::new(config).into(), BASE64_STANDARD_NO_PAD.encode(&certificate.der)))
}
