//! Finds credentials, the region, the endpoint and the CA bundle where AWS's own tools do.

use crate::support::{decode_text, expand_home};
use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::os_shim_internal::{Env, Fs};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::AwsCredential;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::Mutex;

/// Temporary credentials are renewed this long before they expire, so that they outlast a request's retries.
const RENEW_BEFORE: Duration = Duration::from_secs(300);

pub(super) struct AwsSettings {
    pub region: String,
    pub endpoint: Option<String>,
    /// In PEM.
    pub ca_bundle: Option<Vec<u8>>,
    /// False for a server that rejects an upload with a checksum.
    pub sends_checksums: bool,
    /// They are looked up only when a request needs them.
    pub credentials: CredentialChain,
}

impl AwsSettings {
    pub async fn load(region: Option<&str>) -> Result<Self> {
        let files = shared_files();
        // If the files cannot be parsed and the credentials depend on them, the chain says so.
        let profile = aws_config::profile::load(&Fs::real(), &Env::real(), &files, None).await.ok();
        let setting = |variables: &[&str], name: &str| {
            let from_environment =
                variables.iter().filter_map(|name| std::env::var(name).ok()).find(|text| !text.is_empty());
            from_environment.or_else(|| Some(profile.as_ref()?.get(name)?.to_owned()))
        };
        // AWS's own search for a region would end at the instance's metadata, which takes seconds anywhere else.
        let region = region.map(String::from).or_else(|| setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region"));
        let region = region.unwrap_or("us-east-1".into());
        let read = |path: String| {
            std::fs::read(expand_home(&path)).with_context(|| format!("cannot read the CA bundle {path}"))
        };
        let ca_bundle = setting(&["AWS_CA_BUNDLE"], "ca_bundle").map(read).transpose()?;
        let sends_checksums = setting(&["AWS_REQUEST_CHECKSUM_CALCULATION"], "request_checksum_calculation")
            .is_none_or(|when| !when.trim().eq_ignore_ascii_case("when_required"));

        let mut loader =
            aws_config::defaults(BehaviorVersion::latest()).profile_files(files).region(Region::new(region.clone()));
        if let Some(bundle) = &ca_bundle {
            // AWS's client would panic at a bundle that it cannot parse.
            let cas = crate::pki::Chain::parse(&decode_text(bundle));
            let cas = cas.map_err(|cause| anyhow::anyhow!("the CA bundle of the AWS settings {cause}"))?;
            let trust = TlsContext::builder()
                .with_trust_store(TrustStore::default().with_pem_certificate(cas.pem()))
                .build()?;
            loader = loader.http_client(Builder::new().build_with_connector_fn(move |settings, _| {
                let provider = tls::Provider::Rustls(tls::rustls_provider::CryptoMode::AwsLc);
                let builder = Connector::builder().connector_settings(settings.cloned().unwrap_or_default());
                builder.proxy_config(ProxyConfig::from_env()).tls_provider(provider).tls_context(trust.clone()).build()
            }));
        }
        let config = loader.load().await;
        let key =
            ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build()?;
        let source = config.credentials_provider().context("AWS's library has no source of credentials")?;
        Ok(Self {
            region,
            endpoint: config.service_config().and_then(|services| services.load_config(key)),
            ca_bundle,
            sends_checksums,
            credentials: CredentialChain { source, last: Mutex::default() },
        })
    }
}

fn shared_files() -> EnvConfigFiles {
    let read = |variable, default: &str| {
        let path = expand_home(&std::env::var(variable).unwrap_or(default.into()));
        without_indentation(&decode_text(&std::fs::read(path).unwrap_or_default()))
    };
    EnvConfigFiles::builder()
        .with_contents(EnvConfigFileKind::Config, read("AWS_CONFIG_FILE", "~/.aws/config"))
        .with_contents(EnvConfigFileKind::Credentials, read("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        .build()
}

/// The AWS CLI accepts indented settings, and AWS's crate only those that are nested below one without a value.
fn without_indentation(text: &str) -> String {
    let mut parent_depth = None;
    let tidy = |line: &str| {
        let (depth, text) = (line.len() - line.trim_start().len(), line.trim());
        if parent_depth.is_some_and(|parent| depth > parent || text.is_empty()) {
            return format!("  {text}\n");
        }
        parent_depth = text.split_once('=').is_some_and(|(_, value)| value.is_empty()).then_some(depth);
        format!("{text}\n")
    };
    text.lines().map(tidy).collect()
}

#[derive(Debug)]
pub(super) struct CredentialChain {
    source: SharedCredentialsProvider,
    last: Mutex<Option<Credentials>>,
}

#[async_trait]
impl object_store::CredentialProvider for CredentialChain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut last = self.last.lock().await;
        let lasts = |found: &Credentials| found.expiry().is_none_or(|expiry| expiry > SystemTime::now() + RENEW_BEFORE);
        let found = match last.take().filter(lasts) {
            Some(found) => found,
            None => self.source.provide_credentials().await.map_err(|error| {
                let cause = format!("no AWS credentials were found: {:#}", anyhow::Error::new(error));
                object_store::Error::Generic { store: "S3", source: cause.into() }
            })?,
        };
        let found = last.insert(found);
        Ok(Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(String::from),
        }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_nested_settings_keep_their_indentation() {
        let text = " [profile work]\r\n  s3 =\r\n      endpoint_url = a\r\n  region=b\r\n";
        assert_eq!(super::without_indentation(text), "[profile work]\ns3 =\n  endpoint_url = a\nregion=b\n");
    }
}
