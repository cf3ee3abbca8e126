//! An etcd cluster: what is wanted (`spec`), what is found (`observe`), the next step (`plan`), and doing it (`engine`).

mod actor;
pub mod auth;
pub mod data_dir;
pub mod engine;
pub mod etcd;
mod handshake;
pub mod import;
pub mod memory;
pub mod observation;
pub mod observe;
pub mod plan;
pub mod record;
pub mod report;
pub mod spec;
#[cfg(test)]
mod stored_formats;
pub mod trust;
pub mod version;

pub use actor::Actor;
