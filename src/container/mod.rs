//! A container with its files: spec, hash and difference, and Docker through bollard.

mod archive;
mod docker;
mod files;
pub mod fleet;
pub mod libflexkube;
mod mount_point;
mod run;
mod spec;
mod transport;
mod window;

pub use archive::{File, Item};
pub use docker::{Docker, Engines, Found, Listed, RegistryAuth, Status};
pub use files::{Files, Helper, TooLarge};
pub use spec::{Container, Mount, Port, parent_and_name, within};
pub use transport::Socket;
