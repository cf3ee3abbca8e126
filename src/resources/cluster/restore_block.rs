//! Validates a cluster's `restore` block.

use super::model::RestoreBlock;
use crate::backup::{Backup, Identities, Point, StorageLocation, Time};
use crate::cluster::config::input::{Restore, Source};
use crate::resources::common::s3::read_s3;
use crate::resources::model::{ConfigReader, parse};
use crate::support::expand_home;
use std::path::PathBuf;

/// None while its `id`, its source or its point is unknown.
pub fn read_restore(block: &ConfigReader<RestoreBlock>) -> Option<Restore> {
    let (id, from, from_member) = (block.id().required(parse::single_line), block.from(), block.from_member());
    if from.is_set() == from_member.is_set() && !from.is_unknown() && !from_member.is_unknown() {
        block.error("Set one of from and from_member.");
    }
    let s3 = block.s3().first().map(|s3| read_s3(&s3)).unwrap_or_default();
    let (location, survivor) = (from.parse(|text| StorageLocation::parse(text, &s3)), from_member.single_line());
    let (point, identity_file) = (read_point(block), block.identity_file().parse(identity_path));
    if survivor.is_some() && (point.is_some_and(|point| point != Point::Latest) || identity_file.is_some()) {
        from_member.error("revision, time and identity_file go with from. A rebuild takes all that the survivor has.");
    }
    let backup = location.zip(point).map(|(location, point)| Source::Backup(Backup { location, point, identity_file }));
    Some(Restore { id: id?, source: backup.or(survivor.map(Source::Member))? })
}

fn read_point(block: &ConfigReader<RestoreBlock>) -> Option<Point> {
    let (revision, time) = (block.revision().integer(1..=i64::MAX), block.time().parse(Time::parse));
    if revision.is_some() && time.is_some() {
        block.time().error("Set either revision or time.");
    }
    let is_known = !block.revision().is_unknown() && !block.time().is_unknown();
    is_known.then(|| revision.map(Point::Revision).or(time.map(Point::Time)).unwrap_or(Point::Latest))
}

fn identity_path(text: &str) -> Result<PathBuf, String> {
    if Identities::is_in(text) {
        return Err(
            "This is the secret key itself, which would be stored in the state. Give the path of its file.".into()
        );
    }
    Ok(expand_home(&parse::single_line(text)?))
}
