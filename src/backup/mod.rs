//! Takes, stores and checks snapshots and archives, and makes the database that a restore starts from.

pub mod archive;
mod aws_settings;
mod bolt;
mod database;
mod digest;
mod encryption;
mod restorable;
mod retention;
mod rewrite;
mod s3;
mod save;
mod store;
mod time;
mod unpack;

pub use database::{Database, Summary};
pub use encryption::{Identities, Recipients};
pub use restorable::{Backup, Point, Restorable};
pub use retention::{SnapshotSet, Verified};
pub use s3::S3;
pub use save::{take, take_temporary};
pub use store::StorageLocation;
pub use time::Time;
pub use unpack::unpack;

use std::time::Duration;

/// How long a stream may go without data before it counts as stalled.
const STALL: Duration = Duration::from_secs(60);
