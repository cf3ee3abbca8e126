//! Serves `tf-provider`'s traits to Terraform over plugin protocol 5. Knows nothing of etcd or hosts.

mod dispatch;
mod log;
mod schema;
mod serve;
mod service;
mod wire;

pub use dispatch::{ServedDataSource, ServedResource, Upgrade};
pub use schema::nested;
pub use serve::{serve, started_by_terraform};

use std::collections::BTreeMap;
use tf_provider::Diagnostics;
use tf_provider::schema::Block;
use tf_provider::value::ValueAny;

mod proto {
    tonic::include_proto!("tfplugin5");
    tonic::include_proto!("plugin");
}

pub trait Provider: Send + Sync + 'static {
    fn schema(&self) -> Block;
    fn validate(&self, diags: &mut Diagnostics, config: &ValueAny);
    fn configure(&self, diags: &mut Diagnostics, config: &ValueAny);
    fn resources(&self) -> BTreeMap<&'static str, Box<dyn ServedResource>>;
    fn data_sources(&self) -> BTreeMap<&'static str, Box<dyn ServedDataSource>>;
    /// Ends whatever is running at its next safe point.
    fn stop(&self);
}
