//! A file of changes. Later releases must read this format: only add fields.

use super::name::{Content, Name};
use crate::backup::digest::{CORRUPT, HASH};
use crate::backup::{Identities, encryption};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use etcd_client::proto::PbEvent;
use prost::Message;
use std::collections::BTreeMap;
use std::io::Read;

const FIRST_LINE: &[u8] = b"flexkube etcd changes 1\n";

#[derive(Clone, PartialEq, Message)]
pub struct Segment {
    #[prost(uint64, tag = 1)]
    pub cluster_id: u64,
    /// One for each revision, with no gap.
    #[prost(message, repeated, tag = 2)]
    pub transactions: Vec<Transaction>,
    /// The times to live of leases that the changes use, in seconds, by their IDs.
    #[prost(btree_map = "int64, int64", tag = 3)]
    pub leases: BTreeMap<i64, i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Transaction {
    #[prost(int64, tag = 1)]
    pub revision: i64,
    /// When the supervisor received it, in milliseconds since 1970. etcd itself keeps no times.
    #[prost(int64, tag = 2)]
    pub time: i64,
    /// The supervisor was catching up, so the transaction may be much older than its time.
    #[prost(bool, tag = 3)]
    pub is_late: bool,
    #[prost(message, repeated, tag = 4)]
    pub events: Vec<PbEvent>,
}

impl Segment {
    /// None if it has no transaction.
    pub fn content(&self) -> Option<Content> {
        Some(Content::Segment { first: self.transactions.first()?.revision, last: self.transactions.last()?.revision })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [FIRST_LINE, &self.encode_to_vec()].concat();
        bytes.extend_from_slice(digest(&SHA256, &bytes).as_ref());
        bytes
    }

    /// An error is a clause about "it".
    pub fn from_bytes(mut bytes: Vec<u8>, name: &Name, identities: &Identities) -> Result<Self> {
        if encryption::is_encrypted(&bytes) {
            let mut plain = vec![];
            identities.decrypt(&bytes[..])?.read_to_end(&mut plain).context("it is corrupt")?;
            bytes = plain;
        }
        let (body, hash) = bytes.split_last_chunk::<HASH>().context("it is cut off")?;
        ensure!(digest(&SHA256, body).as_ref() == hash, "it {CORRUPT}");
        let message =
            body.strip_prefix(FIRST_LINE).context("it has the format of a later release. Upgrade the provider")?;
        let segment = Self::decode(message).context("it is corrupt")?;
        let has_no_gap =
            segment.transactions.is_sorted_by(|one, next| one.revision.checked_add(1) == Some(next.revision));
        let fits_name = (segment.cluster_id, segment.content()) == (name.cluster_id, Some(name.content));
        ensure!(has_no_gap && fits_name, "it does not hold the changes that its name says");
        Ok(segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use etcd_client::proto::PbKeyValue;

    const NAME: &str = "20260301T143000.250Z-00000000000000ab-r7-7.changes";

    fn example() -> Segment {
        let pair = PbKeyValue {
            key: "k".into(),
            create_revision: 7,
            mod_revision: 7,
            version: 1,
            value: "v".into(),
            lease: 9,
        };
        let events = vec![PbEvent { kv: Some(pair), ..PbEvent::default() }];
        let transaction = Transaction { revision: 7, time: 1_772_375_400_000, is_late: true, events };
        Segment { cluster_id: 0xab, transactions: vec![transaction], leases: [(9, 30)].into() }
    }

    fn open(bytes: Vec<u8>, name: &str) -> Result<Segment> {
        Segment::from_bytes(bytes, &Name::parse(name).unwrap(), &Identities::default())
    }

    #[test]
    fn format_1_stays_readable() {
        let stored = include_str!("../../../tests/fixtures/format-2/golden/segment.hex");
        assert_eq!(open(hex::decode(stored.trim()).unwrap(), NAME).unwrap(), example());
    }

    #[test]
    fn any_changed_byte_any_cut_and_a_wrong_name_are_found() {
        let whole = example().to_bytes();
        for index in 0..whole.len() {
            let mut changed = whole.clone();
            changed[index] ^= 1;
            assert!(open(changed, NAME).is_err() && open(whole[..index].into(), NAME).is_err(), "{index}");
        }
        assert!(open(whole.clone(), &NAME.replace("r7-7", "r7-8")).is_err() && open(whole, NAME).is_ok());
    }
}
