//! `snapshot`, and the flags that say where snapshots go.

use super::state::Source;
use crate::backup::{self, Recipients, S3, SnapshotSet, StorageLocation, Verified};
use crate::cluster::observer::Observer;
use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::num::NonZeroUsize;
use tokio_util::sync::CancellationToken;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// A file (its name has an extension, such as .db), a directory, or an s3:// URL of either
    #[arg(long, value_name = "PATH_OR_S3_URL")]
    to: String,
    /// After a success, delete all but so many of this cluster's snapshots in that directory
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    #[command(flatten)]
    encryption: EncryptionOptions,
    #[command(flatten)]
    s3: S3Options,
}

#[derive(clap::Args)]
pub struct EncryptionOptions {
    /// Encrypt to this age public key. Repeat it for several
    #[arg(long, value_name = "AGE_KEY")]
    recipient: Vec<String>,
}

impl EncryptionOptions {
    pub fn recipients(&self) -> Result<Recipients> {
        Recipients::parse(self.recipient.iter().map(String::as_str)).map_err(|cause| anyhow!("--recipient: {cause}"))
    }
}

#[derive(Clone, clap::Args)]
pub struct S3Options {
    /// The URL of an S3 server other than AWS [default: AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    s3_endpoint: Option<String>,
    /// [default: AWS_REGION]
    #[arg(long, value_name = "REGION")]
    s3_region: Option<String>,
}

impl S3Options {
    pub fn locate(&self, text: &str) -> Result<StorageLocation> {
        StorageLocation::parse(
            text,
            &S3 { endpoint: self.s3_endpoint.clone(), region: self.s3_region.clone(), ..S3::default() },
        )
        .map_err(anyhow::Error::msg)
    }
}

pub async fn run(options: Options, stop: &CancellationToken) -> Result<()> {
    let (location, recipients) = (options.s3.locate(&options.to)?, options.encryption.recipients()?);
    let dotted = |name: &str| !options.to.trim().ends_with('/') && std::path::Path::new(name).extension().is_some();
    let is_file = match &location {
        StorageLocation::File(path) => path.is_file() || !path.is_dir() && dotted(&options.to),
        StorageLocation::Object(_, key) => dotted(key),
    };
    ensure!(
        !is_file || options.keep.is_none(),
        "--keep needs a directory, and {location} names one file. End a directory's name with a slash"
    );
    let find = async {
        let cluster = options.source.one().await?;
        let etcd = Observer::new(options.source.env()?, cluster.actor()).snapshot_source().await?;
        anyhow::Ok((cluster, etcd))
    };
    let (cluster, etcd) = stop.run_until_cancelled(find).await.context("interrupted")??;
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?);
    let progress = |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    let snapshots = SnapshotSet { location: location.clone(), incarnation: cluster.spec.incarnation, recipients };
    let taken = if is_file {
        backup::take(&etcd.client()?, |_, _| location, &snapshots.recipients, stop, progress).await
    } else {
        snapshots.add(&etcd.client()?, stop, progress).await
    };
    bar.finish_and_clear();
    let taken = taken?;
    eprintln!("Saved revision {}: {} bytes, SHA-256 {}", taken.revision, taken.size, taken.sha256);
    super::print(&taken.location.to_string())?;
    match options.keep {
        Some(keep) => stop
            .run_until_cancelled(snapshots.prune(&taken, keep.get(), &Verified::default()))
            .await
            .context("interrupted")?,
        None => Ok(()),
    }
}
