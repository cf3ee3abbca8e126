//! The times of backups, in file names and as users write them.

use std::fmt;
use time::format_description::BorrowedFormatItem;
use time::format_description::well_known::Rfc3339;
use time::macros::format_description;
use time::{OffsetDateTime, PrimitiveDateTime};

const IN_NAMES: &[BorrowedFormatItem] =
    format_description!("[year][month][day]T[hour][minute][second].[subsecond digits:3]Z");

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        OffsetDateTime::now_utc().into()
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        OffsetDateTime::parse(text.trim(), &Rfc3339).map(Self::from).map_err(|_| {
            format!("{text:?} is not a time in RFC 3339. Write it with its zone, as in 2026-03-01T14:30:00Z.")
        })
    }

    pub fn seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// As in `20260301T143000.000Z`, which sorts by time.
    pub(super) fn for_name(self) -> String {
        self.format(IN_NAMES)
    }

    pub(super) fn from_name(text: &str) -> Option<Self> {
        Some(PrimitiveDateTime::parse(text, IN_NAMES).ok()?.assume_utc().into())
    }

    fn format(self, format: &(impl time::formatting::Formattable + ?Sized)) -> String {
        let at = OffsetDateTime::from_unix_timestamp_nanos(i128::from(self.0) * 1_000_000);
        at.ok().and_then(|at| at.format(format).ok()).unwrap_or_else(|| self.0.to_string())
    }
}

impl From<OffsetDateTime> for Time {
    fn from(at: OffsetDateTime) -> Self {
        Self(at.unix_timestamp() * 1000 + i64::from(at.millisecond()))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(&Rfc3339))
    }
}
