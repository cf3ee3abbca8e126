//! Issues, parses, checks and renews certificates. No I/O; time is an argument.

mod certificate;
mod constraints;
mod issue;
mod key;
pub mod pem;
mod profile;
pub mod renewal;
pub mod revocation;
#[cfg(test)]
mod tests;
pub mod tree;
mod usage;
mod x509;

pub use certificate::{Certificate, Chain, Identity};
pub use issue::{Lifetime, issue};
pub use key::{Algorithm, PrivateKey};
pub use profile::Profile;
pub use usage::Usage;
