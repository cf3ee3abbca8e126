//! Gathers the events of a watch into whole transactions, each revision once and in order. It is pure.

use super::segment::Transaction;
use crate::backup::Time;
use etcd_client::proto::PbEvent;
use prost::Message;

/// A batch of this size is stored without waiting for its time, and takes no more events until then.
const FULL_BYTES: usize = 8 << 20;
/// About what an event takes in memory beside its key and value.
const OVERHEAD_BYTES: usize = 400;
/// In milliseconds. If the cluster's revision has not been read for so long, the recorder has been held up.
const OVERDUE_AFTER: i64 = 5000;

pub struct Batch {
    /// The events up to this revision are in the archive already.
    resumed_after: i64,
    last_revision: i64,
    transactions: Vec<Transaction>,
    /// etcd has split its answer, so more events of the last transaction may follow.
    is_last_open: bool,
    bytes: usize,
    /// The cluster had reached this revision a while ago.
    late_up_to: i64,
    /// The cluster's revision when it was last read, and that time.
    reading: (i64, Time),
    last_time: Time,
}

/// The watch has skipped a revision.
#[derive(Debug, PartialEq)]
pub struct Gap;

impl Batch {
    /// The cluster is at the revision `current` at the time `now`.
    pub fn new(resumed_after: i64, current: i64, now: Time) -> Self {
        let (transactions, last_time) = (vec![], Time::default());
        Self {
            resumed_after,
            last_revision: resumed_after,
            transactions,
            is_last_open: false,
            bytes: 0,
            late_up_to: current,
            reading: (current, now),
            last_time,
        }
    }

    pub fn note_revision(&mut self, current: i64, now: Time) {
        self.late_up_to = if self.is_overdue(now) { current } else { self.reading.0 };
        self.reading = (current, now);
    }

    fn is_overdue(&self, now: Time) -> bool {
        now.0 - self.reading.1.0 > OVERDUE_AFTER
    }

    pub fn add(&mut self, events: Vec<PbEvent>, is_fragment: bool, now: Time) -> Result<(), Gap> {
        // A clock that is set back must not put the times out of order.
        self.last_time = self.last_time.max(now);
        for event in events {
            let revision = event.kv.as_ref().map_or(0, |pair| pair.mod_revision);
            if revision <= self.resumed_after {
                continue;
            } else if revision == self.last_revision + 1 {
                let is_late = revision <= self.late_up_to || self.is_overdue(now);
                self.transactions.push(Transaction { revision, time: self.last_time.0, is_late, events: vec![] });
                (self.last_revision, self.is_last_open) = (revision, true);
            }
            let is_open = self.is_last_open && revision == self.last_revision;
            let transaction = self.transactions.last_mut().filter(|_| is_open).ok_or(Gap)?;
            self.bytes += event.encoded_len() + OVERHEAD_BYTES;
            transaction.events.push(event);
        }
        self.is_last_open &= is_fragment;
        Ok(())
    }

    /// One transaction that is still open is never too large, because it can only be stored whole.
    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES && self.whole_transactions() > 0
    }

    fn whole_transactions(&self) -> usize {
        self.transactions.len() - usize::from(self.is_last_open)
    }

    pub fn take_whole_transactions(&mut self) -> Vec<Transaction> {
        let open = self.transactions.split_off(self.whole_transactions());
        self.bytes = 0;
        std::mem::replace(&mut self.transactions, open)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use etcd_client::proto::PbKeyValue;

    fn events(revisions: &[i64]) -> Vec<PbEvent> {
        let pair = |&mod_revision| PbKeyValue { mod_revision, ..PbKeyValue::default() };
        revisions.iter().map(|revision| PbEvent { kv: Some(pair(revision)), ..PbEvent::default() }).collect()
    }

    fn take(batch: &mut Batch) -> Vec<(i64, usize)> {
        batch.take_whole_transactions().iter().map(|whole| (whole.revision, whole.events.len())).collect()
    }

    #[test]
    fn a_transaction_in_fragments_is_held_back_until_it_is_whole() {
        let mut batch = Batch::new(4, 0, Time(0));
        batch.add(events(&[4, 5, 6, 6]), true, Time(0)).unwrap();
        assert_eq!(take(&mut batch), [(5, 1)]);
        batch.add(events(&[6]), false, Time(0)).unwrap();
        assert_eq!(take(&mut batch), [(6, 3)]);
    }

    #[test]
    fn a_skipped_revision_is_a_gap() {
        assert_eq!(Batch::new(4, 0, Time(0)).add(events(&[5, 7]), false, Time(0)), Err(Gap));
    }
}
