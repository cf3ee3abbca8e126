//! Makes the database that etcd had at one revision, from a snapshot of another revision and the changes in between.
//!
//! etcd stores every change under its revision, in the very form in which a watch delivers it. So leaving the later
//! changes out, or adding those that follow, gives the same keys, values, versions and revisions.

use super::archive::segment::Segment;
use super::bolt::{Reader, Writer};
use super::database::{Database, KEY_BUCKET, decode_change, is_deletion, key_of_change, revision_of};
use super::restorable::Warning;
use super::unpack::temporary_file;
use anyhow::{Context, Result};
use etcd_client::EventType;
use etcd_client::proto::PbKeyValue;
use prost::Message;
use std::collections::{BTreeMap, HashMap};

const LEASE_BUCKET: &[u8] = b"lease";
/// In seconds, for a lease whose time to live the backup lacks, as when it ended before anybody recorded that.
const UNKNOWN_TIME_TO_LIVE: i64 = 60;

/// etcd's `leasepb.Lease`.
#[derive(Message)]
struct Lease {
    #[prost(int64, tag = 1)]
    id: i64,
    #[prost(int64, tag = 2)]
    time_to_live: i64,
}

/// Keeps the changes of `base` up to `last_kept`, and adds those of `segments` that come after it. This blocks.
pub(super) fn rewrite(
    base: &Database,
    last_kept: i64,
    segments: impl Iterator<Item = Result<Segment>>,
) -> Result<(Database, Option<Warning>)> {
    let (reader, mut writer) = (Reader::new(&base.file)?, Writer::new(temporary_file()?)?);
    let mut buckets = reader.buckets()?;
    let (mut lease_of_key, mut times_to_live) = (HashMap::new(), HashMap::new());
    let mut note_lease = |pair: PbKeyValue| match pair.lease {
        0 => lease_of_key.remove(&pair.key),
        lease => lease_of_key.insert(pair.key, lease),
    };

    let mut changes = writer.bucket(KEY_BUCKET);
    reader.for_each(&buckets.remove(KEY_BUCKET).context("it has no keys")?, |key, value| {
        if revision_of(key)? <= last_kept {
            let pair = decode_change(value)?;
            note_lease(if is_deletion(key) { PbKeyValue { lease: 0, ..pair } } else { pair });
            changes.put(key, value)?;
        }
        Ok(())
    })?;
    for segment in segments {
        let Segment { transactions, leases, .. } = segment?;
        times_to_live.extend(leases);
        for transaction in transactions.into_iter().filter(|transaction| transaction.revision > last_kept) {
            for (index, event) in transaction.events.into_iter().enumerate() {
                let (is_deletion, pair) = (event.r#type == EventType::Delete as i32, event.kv.unwrap_or_default());
                let pair = if is_deletion { PbKeyValue { key: pair.key, ..PbKeyValue::default() } } else { pair };
                changes.put(&key_of_change(transaction.revision, index, is_deletion), &pair.encode_to_vec())?;
                note_lease(pair);
            }
        }
    }
    changes.finish()?;

    let mut leases = BTreeMap::<Vec<u8>, Vec<u8>>::new();
    if let Some(bucket) = buckets.remove(LEASE_BUCKET) {
        reader.for_each(&bucket, |id, stored| {
            leases.insert(id.into(), stored.into());
            Ok(())
        })?;
    }
    // etcd never deletes a key whose lease it does not know.
    let mut unknown_leases = 0;
    for id in lease_of_key.into_values() {
        leases.entry(id.to_be_bytes().into()).or_insert_with(|| {
            let known = times_to_live.get(&id).copied();
            unknown_leases += usize::from(known.is_none());
            Lease { id, time_to_live: known.unwrap_or(UNKNOWN_TIME_TO_LIVE) }.encode_to_vec()
        });
    }
    let mut bucket = writer.bucket(LEASE_BUCKET);
    leases.iter().try_for_each(|(id, lease)| bucket.put(id, lease))?;
    bucket.finish()?;

    for (name, bucket) in &buckets {
        let mut copy = writer.bucket(name);
        reader.for_each(bucket, |key, value| copy.put(key, value))?;
        copy.finish()?;
    }
    let detail = format!(
        "The backup lacks the time to live of {unknown_leases} of the leases that keys use. Those keys expire after \
         {UNKNOWN_TIME_TO_LIVE} s, unless their clients renew the leases."
    );
    Ok((Database::check(writer.finish()?)?, (unknown_leases > 0).then_some(("Some leases were shortened", detail))))
}
