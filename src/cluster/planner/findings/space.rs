//! Findings about room in the database and on the disk.

use super::{Evidence, Finding};
use crate::cluster::config::MemberKey;
use crate::etcd::EndpointStatus;
use indicatif::BinaryBytes;
use std::collections::BTreeSet;

const FULLEST_PERCENT: f64 = 80.0;
/// Less free space than this in a file is not worth a defragmentation, unless the quota is small.
const NOTABLE_FREE_BYTES: i64 = 100 << 20;
/// etcd writes its WAL in files of 64 MB, and keeps the next one ready.
const ROOM_FOR_THE_WAL: i64 = 128 << 20;

fn size(bytes: i64) -> BinaryBytes {
    BinaryBytes(bytes.unsigned_abs())
}

/// Each member that has answered, with its quota.
fn databases<'a>(evidence: &'a Evidence) -> impl Iterator<Item = (&'a MemberKey, &'a EndpointStatus, i64)> {
    let observation = &evidence.inventory.observation;
    observation.current_members().filter_map(|member| {
        let sample = evidence.measurements.get(&member.key).and_then(|measured| measured.sample.as_ref());
        let served =
            sample.and_then(|sample| sample.after.get("etcd_server_quota_backend_bytes")).map(|quota| quota as i64);
        let quota = member.process().and_then(|process| process.quota).or(served).filter(|quota| *quota > 0);
        Some((&member.key, observation.status_at(member)?, quota.unwrap_or(i64::MAX)))
    })
}

pub fn quotas(evidence: &Evidence) -> Vec<Finding> {
    let findings = databases(evidence).filter_map(|(key, status, quota)| {
        let percent = 100.0 * status.db_size as f64 / quota as f64;
        let (file, in_use) = (size(status.db_size), size(status.db_in_use));
        let figure = format!(
            "Its database has {file}, which is {percent:.0}% of its quota of {}. {in_use} is in use.",
            size(quota)
        );
        let cause = "Keys, their history or free pages fill the file. At the quota the cluster stops taking writes.";
        let way_out = "Run `compact` and then `defragment`, or raise quota-backend-bytes in extra_args.";
        (percent >= FULLEST_PERCENT).then(|| Finding::new("quota", figure, cause, way_out).of(key))
    });
    findings.collect()
}

pub fn fragmentation(evidence: &Evidence) -> Vec<Finding> {
    let findings = databases(evidence).filter_map(|(key, status, quota)| {
        let free = status.db_size - status.db_in_use;
        let figure = format!("{} of its database's {} is free.", size(free), size(status.db_size));
        let cause =
            "etcd never gives the space of compacted history back by itself, and that counts towards the quota.";
        let way_out = "Run `defragment`, or give the supervisor --defragment.";
        let is_notable = free >= status.db_in_use.max(NOTABLE_FREE_BYTES.min(quota / 4));
        is_notable.then(|| Finding::new("fragmentation", figure, cause, way_out).of(key))
    });
    findings.collect()
}

pub fn free_disk(evidence: &Evidence) -> Vec<Finding> {
    let database = evidence.inventory.observation.db_size();
    let disks = evidence
        .measurements
        .iter()
        .flat_map(|(key, measured)| measured.free_bytes.iter().map(move |disk| (key, disk)));
    let findings = disks.filter_map(|(key, (directory, free))| {
        let needed = ROOM_FOR_THE_WAL + if *directory == key.data_dir { database } else { 0 };
        let figure = format!("The disk of {directory} has {} free, and needs {}.", size(*free), size(needed));
        let cause = "etcd exits when its WAL cannot grow, and a defragmentation makes a second copy of the database.";
        let way_out = "Free some space there, or move the member with data_dir.";
        (*free < needed).then(|| Finding::new("free-disk", figure, cause, way_out).of(key))
    });
    findings.collect()
}

pub fn leftover_data(evidence: &Evidence) -> Vec<Finding> {
    let record = &evidence.inventory.record;
    let (mut reported, mut findings) = (BTreeSet::new(), vec![]);
    for (entry, measured) in
        record.entries.iter().filter_map(|entry| Some((entry, evidence.measurements.get(&entry.key)?)))
    {
        let is_in_use = |path: &String| {
            let mut neighbours = record.entries.iter().filter(|other| other.route.host_id() == entry.route.host_id());
            neighbours.any(|other| *path == format!("{}/member", other.data()))
        };
        for (path, bytes) in measured.copies.iter().filter(|(path, _)| !is_in_use(path)) {
            let figure = format!("{path} on {} holds {} that no member uses.", entry.route.address(), size(*bytes));
            let cause = "A restore, an upgrade or a replaced member has left it. It may hold every key of that time.";
            let finding =
                Finding::new("leftover-data", figure, cause, "Delete it once you no longer need it.").of(&entry.key);
            findings.extend(reported.insert((entry.route.host_id(), path)).then_some(finding));
        }
    }
    findings
}
