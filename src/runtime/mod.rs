//! Runs a container on one host, and reads and writes that host's files.

mod container;
mod docker;

pub use container::{Container, Mount, Port, parent_and_name, within};
pub use docker::{
    Docker, File, Files, Helper, InspectedContainer, Item, ListedContainer, RegistryAuth, RunState, Runtimes, Socket,
    TooLarge,
};
