//! Serves a provider to Terraform over plugin protocol 5. This module knows nothing of etcd or hosts.

mod command;
mod diagnostics;
mod dispatch;
mod dynamic;
mod log;
mod object;
mod phase;
mod provider;
mod resource;
pub mod schema;
mod serve;
mod service;
mod typed;
mod value;
mod warnings;
mod wire;
mod write_only;

pub use diagnostics::{AttributePath, Diagnostics};
pub use dispatch::{DynDataSource, DynResource};
pub use dynamic::Dynamic;
pub use object::{Field, Object};
pub use phase::Phase;
pub use provider::Provider;
pub use resource::{DataSource, Refreshed, Resource};
pub use serve::{serve, started_by_terraform};
pub use typed::{AnyValue, TypeError, Typed};
pub use value::{List, Map, Number, Value};

mod proto {
    tonic::include_proto!("tfplugin5");
    tonic::include_proto!("plugin");
}
