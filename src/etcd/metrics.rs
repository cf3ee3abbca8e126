//! A member's Prometheus metrics, from its client port.

use super::Url;
use super::client::tls_connector;
use crate::pki::Identity;
use crate::ssh::{Host, Stream};
use crate::support::boxed;
use crate::support::tls::Pin;
use anyhow::{Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use tokio_util::task::AbortOnDropHandle;

const LARGEST_ANSWER: usize = 16 << 20;

/// By the series as etcd prints it, with its labels.
#[derive(Clone, Default)]
pub struct Metrics(BTreeMap<String, f64>);

impl Metrics {
    /// No secret is sent, and SSH has authenticated the host, so any certificate is accepted.
    #[boxed]
    pub async fn scrape(host: &Host, url: &Url, login: Option<&Identity>) -> Result<Self> {
        let mut stream: Box<dyn Stream> = host.tcp(&url.host, url.port).await?;
        if !url.plain {
            let connector = tls_connector(Pin::new(|_| true), login, b"http/1.1")?;
            stream = Box::new(connector.connect(ServerName::from(Ipv4Addr::LOCALHOST), stream).await?);
        }
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = http::Request::get("/metrics").header("host", "localhost").body(String::new())?;
        let response = sender.send_request(request).await?;
        ensure!(response.status().is_success(), "etcd answers {}", response.status());
        let body =
            Limited::new(response.into_body(), LARGEST_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
        Ok(Self::parse(&String::from_utf8_lossy(&body.to_bytes())))
    }

    pub fn parse(text: &str) -> Self {
        let samples = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
        Self(samples.filter_map(|(series, value)| Some((series.to_owned(), value.parse().ok()?))).collect())
    }

    pub fn get(&self, series: &str) -> Option<f64> {
        self.0.get(series).copied()
    }

    /// What the counters have gained since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self(
            self.0.iter().map(|(series, value)| (series.clone(), value - earlier.get(series).unwrap_or(0.0))).collect(),
        )
    }

    /// How many of a histogram's observations were above `bound`, which is that of one of its buckets, and how many it has.
    pub fn count_above(&self, histogram: &str, bound: f64) -> Option<(f64, f64)> {
        let count = self.get(&format!("{histogram}_count"))?;
        Some((count - self.get(&format!("{histogram}_bucket{{le=\"{bound}\"}}"))?, count))
    }
}
