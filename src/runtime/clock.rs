//! A host's clock, from the times that its answers state.

use crate::support::{Timestamp, now};
use std::sync::atomic::{AtomicI64, Ordering};

/// In seconds. An answer states whole seconds, and takes time to arrive.
const PRECISION: i64 = 5;

#[derive(Default)]
pub(super) struct HostClock {
    seconds_ahead: AtomicI64,
}

impl HostClock {
    pub fn now(&self) -> Timestamp {
        now() + self.seconds_ahead.load(Ordering::Relaxed)
    }

    pub fn note(&self, stated: Timestamp) {
        let offset = stated.saturating_sub(now());
        self.seconds_ahead.store(if offset.abs() > PRECISION { offset } else { 0 }, Ordering::Relaxed);
    }
}
