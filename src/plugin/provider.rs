//! What a provider implements.

use super::diagnostics::Diagnostics;
use super::dispatch::{DynDataSource, DynResource};
use super::object::Object;
use super::schema::Block;
use std::collections::BTreeMap;

pub trait Provider: Send + Sync + 'static {
    /// The model of the `provider` block.
    type Config: Object;

    fn schema(&self) -> Block;
    fn validate(&self, diags: &mut Diagnostics, config: &Self::Config);
    fn configure(&self, diags: &mut Diagnostics, config: &Self::Config);
    fn resources(&self) -> BTreeMap<&'static str, Box<dyn DynResource>>;
    fn data_sources(&self) -> BTreeMap<&'static str, Box<dyn DynDataSource>>;
    /// These are read as data sources are, and Terraform stores nothing of them. None may need renewing or closing.
    fn ephemeral_resources(&self) -> BTreeMap<&'static str, Box<dyn DynDataSource>>;
    /// Ends whatever is running at its next safe point. Terraform calls this on Ctrl-C.
    fn stop(&self);
}
