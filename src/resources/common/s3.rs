//! The `s3` block of a snapshot or a restore.

use crate::backup::S3;
use crate::plugin::Value;
use crate::resources::model::{ConfigReader, model, optional};
use crate::support::Secret;

model! {
    pub struct S3Block {
        bucket: Value<String> = optional(
            "The name of the S3 bucket. A snapshot resource requires it, and a restore takes it from `from`."
        ),
        prefix: Value<String> = optional("The key prefix below which a snapshot resource stores its snapshots. A restore takes it from `from`."),
        region: Value<String> = optional(
            "The bucket's region. Default: `AWS_REGION`, then the region of the AWS profile, then `us-east-1`."
        ),
        endpoint: Value<String> = optional(
            "The URL of an S3 server other than AWS. Default: the endpoint that the AWS CLI would use."
        ),
        access_key: Value<String> =
            optional(
                "An access key ID for the bucket. By default the provider finds credentials as the AWS CLI does."
            ),
        secret_key: Value<String> = optional("The secret access key that goes with `access_key`.").sensitive(),
    }
}

pub fn read_s3(block: &ConfigReader<S3Block>) -> S3 {
    let (access_key, secret_key) = (block.access_key(), block.secret_key());
    for (one, other, other_name) in [(&access_key, &secret_key, "secret_key"), (&secret_key, &access_key, "access_key")]
    {
        if one.is_absent() && other.is_set() {
            one.error(format!(
                "{} is missing, and {other_name} is of no use without it. Set both, or neither to use AWS's usual sources.",
                one.label()
            ));
        }
    }
    S3 {
        bucket: block.bucket().single_line().unwrap_or_default(),
        region: block.region().single_line(),
        endpoint: block.endpoint().parse(parse_endpoint),
        keys: access_key.single_line().zip(secret_key.single_line().map(Secret)),
    }
}

fn parse_endpoint(text: &str) -> Result<String, String> {
    match text.parse::<http::Uri>() {
        Ok(url) if url.host().is_some() && matches!(url.scheme_str(), None | Some("http" | "https")) => Ok(text.into()),
        _ => Err(format!("{text:?} is not a URL. Write it as in https://s3.example:9000.")),
    }
}
