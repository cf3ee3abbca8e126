//! Runs a container on one host, and reads and writes that host's files.

mod container;
mod docker;

pub use container::{Container, Mount, Port, parent_and_name, within};
pub use docker::{Docker, Engines, File, Files, Found, Helper, Item, Listed, RegistryAuth, Socket, Status, TooLarge};
