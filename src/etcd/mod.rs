//! Talks to etcd's members, and knows its versions.

pub mod auth;
mod client;
mod handshake;
mod status;
mod version;

pub use client::{Etcd, Url, explain, says};
pub use handshake::handshake;
pub use status::{ConnectionFailure, EndpointStatus, Peer, quorum};
pub use version::Version;
