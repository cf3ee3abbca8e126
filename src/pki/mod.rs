//! Issues, parses, checks and renews certificates. No I/O; time is an argument.

mod certificate;
mod constraints;
mod issue;
mod key;
pub mod pem;
mod profile;
pub mod renewal;
mod request;
pub mod revocation;
#[cfg(test)]
mod tests;
pub mod tree;
mod usage;
mod x509;

pub use certificate::{Certificate, Chain, Identity};
pub use issue::{Lifetime, issue, issue_for_public_key};
pub use key::{Algorithm, PrivateKey};
pub use profile::Profile;
pub use request::CertificateRequest;
pub use usage::Usage;
