//! Reaches a bucket of S3, or of anything that speaks it.

use super::STALL;
use super::aws_settings::AwsSettings;
use crate::support::{Secret, boxed};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider, Checksum};
use object_store::path::Path as Key;
use object_store::{
    Certificate, ClientOptions, GetOptions, GetRange, ObjectStore, RetryConfig, StaticCredentialProvider,
};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;

/// After this long the settings are read again, so that a supervisor notices new credentials.
const REUSE_CLIENTS_FOR: Duration = Duration::from_secs(300);
/// An upload fails only if it is slower than this, in bytes a second.
const SLOWEST_UPLOAD: u64 = 16 << 10;
/// A download ends after so many failures in a row without a byte in between.
const MOST_FAILURES: u32 = 3;

/// What is left out comes from AWS's usual sources.
#[derive(Clone, Default)]
pub struct S3 {
    pub bucket: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    /// The access key and the secret key.
    pub keys: Option<(String, Secret)>,
}

/// Its clones share their connections and credentials.
#[derive(Clone)]
pub struct Bucket {
    pub settings: S3,
    clients: Arc<Mutex<Option<Clients>>>,
}

#[derive(Clone)]
pub(super) struct Clients {
    pub general: AmazonS3,
    /// It has no time limit of its own, since the library's would count the time that sending takes. See `time_to_send`.
    pub for_uploads: AmazonS3,
    made: Instant,
}

pub(super) fn time_to_send(bytes: usize) -> Duration {
    STALL + Duration::from_secs(bytes as u64 / SLOWEST_UPLOAD)
}

impl Bucket {
    pub(super) fn new(settings: S3) -> Self {
        Self { settings, clients: Arc::default() }
    }

    pub(super) async fn connect(&self) -> Result<Clients> {
        let mut cached = self.clients.lock().await;
        let clients = match cached.take().filter(|clients| clients.made.elapsed() < REUSE_CLIENTS_FOR) {
            Some(clients) => clients,
            None => self.settings.clients().await?,
        };
        Ok(cached.insert(clients).clone())
    }

    /// A download that breaks off goes on where it was, unless the object has changed.
    pub(super) async fn download(&self, key: &str) -> Result<BoxStream<'static, std::io::Result<Bytes>>> {
        let (client, key) = (self.connect().await?.general, Key::parse(key)?);
        let first = client.get_opts(&key, GetOptions::default()).await?;
        let (size, tag) = (first.meta.size, first.meta.e_tag.clone());
        let download = Download { client, key, tag, size, offset: 0, body: first.into_stream() };
        let chunks = futures::stream::try_unfold(download, async |mut download| {
            let chunk = download.next_chunk().await.map_err(std::io::Error::other)?;
            Ok(chunk.map(|chunk| (chunk, download)))
        });
        Ok(chunks.boxed())
    }
}

struct Download {
    client: AmazonS3,
    key: Key,
    tag: Option<String>,
    size: u64,
    offset: u64,
    body: BoxStream<'static, object_store::Result<Bytes>>,
}

impl Download {
    async fn next_chunk(&mut self) -> object_store::Result<Option<Bytes>> {
        let mut failures = 0;
        while self.offset < self.size {
            match self.body.next().await.transpose() {
                Ok(chunk) => return Ok(chunk.inspect(|chunk| self.offset += chunk.len() as u64)),
                Err(error) if failures == MOST_FAILURES => return Err(error),
                Err(_) => failures += 1,
            }
            let range = Some(GetRange::Offset(self.offset));
            let rest = GetOptions { range, if_match: self.tag.clone(), ..GetOptions::default() };
            self.body = match self.client.get_opts(&self.key, rest).await {
                Ok(rest) => rest.into_stream(),
                Err(error) => futures::stream::iter([Err(error)]).boxed(),
            };
        }
        Ok(None)
    }
}

impl S3 {
    #[boxed]
    async fn clients(&self) -> Result<Clients> {
        let found = AwsSettings::load(self.region.as_deref()).await?;
        // Ceph names the bucket of a tenant with a colon.
        check_name("bucket", &self.bucket, &[':'])?;
        check_name("region", &found.region, &[])?;
        let credentials: AwsCredentialProvider = match self.keys.clone() {
            Some((key_id, Secret(secret_key))) => {
                Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token: None }))
            }
            None => Arc::new(found.credentials),
        };
        let retry = RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
        // Google's S3 has no bulk delete.
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(&self.bucket)
            .with_region(found.region)
            .with_credentials(credentials)
            .with_retry(retry)
            .with_disable_bulk_delete(true);
        // A bucket with Object Lock refuses an upload that has no checksum.
        if found.sends_checksums {
            builder = builder.with_checksum_algorithm(Checksum::SHA256);
        }
        if let Some(endpoint) = self.endpoint.clone().or(found.endpoint) {
            let endpoint = if endpoint.contains("://") { endpoint } else { format!("https://{endpoint}") };
            ensure!(
                endpoint.parse::<http::Uri>().is_ok() && reqwest::Url::parse(&endpoint).is_ok(),
                "the S3 endpoint {endpoint:?} is not a URL. Write it as in https://s3.example:9000"
            );
            // This key wins over both of the environment's.
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.trim_end_matches('/'));
        }
        // A download of gigabytes is one request, so the time limit applies to each read and not to the request.
        let mut options = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
        for ca in Certificate::from_pem_bundle(&found.ca_bundle.unwrap_or_default())? {
            options = options.with_root_certificate(ca);
        }
        let build =
            |options| builder.clone().with_client_options(options).build().context("the S3 settings are incomplete");
        Ok(Clients {
            general: build(options.clone().with_read_timeout(STALL))?,
            for_uploads: build(options.with_read_timeout_disabled())?,
            made: Instant::now(),
        })
    }
}

/// object_store puts these names into a URL unchecked, and panics if that is not valid.
fn check_name(what: &str, name: &str, others: &[char]) -> Result<()> {
    ensure!(
        name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c) || others.contains(&c)),
        "the S3 {what} {name:?} is not valid. It may have only letters, digits, dots, hyphens and underscores"
    );
    Ok(())
}
