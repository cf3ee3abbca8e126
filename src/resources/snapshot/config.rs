//! Validates a snapshot's arguments.

use super::model::SnapshotModel;
use crate::backup::{Recipients, S3, StorageLocation};
use crate::cluster::config::Spec;
use crate::resources::common::access::read_access;
use crate::resources::common::s3::{S3Block, read_s3};
use crate::resources::model::ConfigReader;
use std::time::Duration;

/// A field is `None` if its argument is not set, or not known yet.
pub struct SnapshotConfig {
    pub spec: Option<Spec>,
    pub location: Option<StorageLocation>,
    pub recipients: Recipients,
    pub max_age: Option<Duration>,
    pub keep: Option<usize>,
}

pub fn read_snapshot(snapshot: &ConfigReader<SnapshotModel>) -> SnapshotConfig {
    let (directory, s3) = (snapshot.directory(), snapshot.s3());
    if directory.is_set() == s3.is_set() && !directory.is_unknown() && !s3.is_unknown() {
        directory.error("Set one of directory and s3.");
    }
    let s3_location = s3.first().and_then(|block| read_s3_location(&block));
    SnapshotConfig {
        spec: read_access(&snapshot.cluster()),
        location: directory.parse(|text| StorageLocation::parse(text, &S3::default())).or(s3_location),
        recipients: read_recipients(snapshot),
        max_age: snapshot.max_age().duration(),
        keep: snapshot.keep().integer(1..=100_000),
    }
}

fn read_recipients(snapshot: &ConfigReader<SnapshotModel>) -> Recipients {
    let items = snapshot.recipients().items();
    // An empty or null item is an error, or a missing key would mean a snapshot in plain text.
    let texts = items.iter().filter(|item| !item.is_unknown()).map(|item| item.as_str().unwrap_or_default());
    Recipients::parse(texts).inspect_err(|cause| snapshot.recipients().error(cause)).unwrap_or_default()
}

fn read_s3_location(block: &ConfigReader<S3Block>) -> Option<StorageLocation> {
    let s3 = read_s3(block);
    if block.bucket().is_absent() {
        block.bucket().error("The bucket is missing. Say which one to keep snapshots in.");
    }
    let prefix = block.prefix().single_line().unwrap_or_default();
    block.bucket().parse(|bucket| StorageLocation::parse(&format!("s3://{bucket}/{}", prefix.trim_matches('/')), &s3))
}
