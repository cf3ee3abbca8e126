//! Tools to declare a typed model with its schema, and to read a configuration through it.

mod declaration;
mod go_state;
mod macros;
pub mod parse;
mod reader;
#[cfg(test)]
mod tests;

pub use declaration::{Declaration, computed, optional, optional_computed, required, write_only, yaml_output};
pub use go_state::without_go_zero_values;
pub(crate) use macros::{model, object};
pub use reader::{ConfigReader, path_of, read_config, reread_config};
