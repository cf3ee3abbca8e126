//! The provider block, the resources, the data source and the ephemeral resource. Unknown and null values do not leave this module.
//!
//! Each type has a folder, in which `model.rs` declares its attributes, `config.rs` validates them and converts them to
//! the domain's types, and `mod.rs` reads, plans and applies. No type's folder imports from another's: `common` has
//! what they share, and `model` has the tools for declaring and reading attributes.

mod certificate;
mod cluster;
mod common;
mod containers;
mod credentials;
#[cfg(test)]
mod docs;
mod member;
mod model;
mod pki;
mod provider;
mod role;
mod snapshot;
mod status;
mod user;

pub use provider::Flexkube;
