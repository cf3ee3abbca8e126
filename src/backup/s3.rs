//! Reaches S3, or anything that speaks it.

use crate::support::{Secret, tidy_lines};
use anyhow::{Context, Result};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientOptions, RetryConfig};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// What is left out comes from AWS's usual sources.
#[derive(Clone, Default, PartialEq)]
pub struct S3 {
    pub bucket: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    /// The access key and the secret key.
    pub keys: Option<(String, Secret)>,
}

impl S3 {
    /// Tries the block, the environment, the shared credentials file, and then whatever role the machine has.
    pub(super) fn connect(&self) -> Result<AmazonS3> {
        let retry = RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
        // A download of gigabytes is one request, so the timeout applies to each read and not to the request.
        let options =
            ClientOptions::new().with_timeout_disabled().with_read_timeout(super::STALL).with_allow_http(true);
        let mut builder =
            AmazonS3Builder::from_env().with_bucket_name(&self.bucket).with_retry(retry).with_client_options(options);
        let has = |builder: &AmazonS3Builder, key| builder.get_config_value(&key).is_some();
        let mut profile = shared_profile();
        if let Some((access_key, secret_key)) = &self.keys {
            // A session token from the environment belongs to other keys.
            let credential = object_store::aws::AwsCredential {
                key_id: access_key.clone(),
                secret_key: secret_key.0.clone(),
                token: None,
            };
            builder =
                builder.with_credentials(std::sync::Arc::new(object_store::StaticCredentialProvider::new(credential)));
        } else if !has(&builder, AmazonS3ConfigKey::AccessKeyId) {
            for (name, value) in profile.iter().filter(|(name, _)| name.starts_with("aws_")) {
                if let Ok(key) = name.parse() {
                    builder = builder.with_config(key, value);
                }
            }
        }
        let from_profile = profile.remove("region").filter(|_| !has(&builder, AmazonS3ConfigKey::Region));
        if let Some(region) = self.region.clone().or(from_profile) {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = &self.endpoint {
            let endpoint = if endpoint.contains("://") { endpoint.clone() } else { format!("https://{endpoint}") };
            // This key wins over both of the environment's.
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.trim_end_matches('/'));
        }
        builder.build().context("the S3 settings are incomplete")
    }
}

/// The settings of `AWS_PROFILE` in AWS's two shared files.
fn shared_profile() -> BTreeMap<String, String> {
    let name = std::env::var("AWS_PROFILE").unwrap_or("default".into());
    let read = |variable, file: &str| {
        let path = std::env::var_os(variable)
            .map(PathBuf::from)
            .or(std::env::home_dir().map(|home| home.join(".aws").join(file)))?;
        std::fs::read(path).ok().map(|bytes| crate::support::decode_text(&bytes))
    };
    let files = [read("AWS_CONFIG_FILE", "config"), read("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
    files.into_iter().flatten().flat_map(|text| section(&text, &name)).collect()
}

fn section(text: &str, name: &str) -> Vec<(String, String)> {
    let text = tidy_lines(text);
    let heading = |line: &str| {
        line.strip_prefix('[')
            .and_then(|rest| rest.split(']').next())
            .map(|title| title.trim().trim_start_matches("profile ").trim() == name)
    };
    let body =
        text.lines().skip_while(|line| heading(line) != Some(true)).skip(1).take_while(|line| heading(line).is_none());
    body.filter_map(|line| line.split_once('='))
        .map(|(key, value)| (key.trim().to_lowercase(), value.trim().to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_one_profile() {
        let text = "\u{feff}[default]\r\nregion = a\r\n\r\n[profile work]\r\n  Region=b\r\n[other]\r\nregion = c";
        assert_eq!(super::section(text, "work"), [("region".to_owned(), "b".to_owned())]);
    }
}
