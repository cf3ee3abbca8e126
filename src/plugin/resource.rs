//! What a resource or a data source implements.

use super::diagnostics::{AttributePath, Diagnostics};
use super::object::Object;
use super::schema::Block;
use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A managed resource. Only `validate`, the `plan_*` methods, `create` and `update` see write-only values. A method that fails adds an error to `diags` and returns `None`, and the state stays as it was.
///
/// Terraform plans again during the apply, and rejects a plan that contradicts the first one. So the `plan_*` methods
/// must not use the network. They get the facts that they need from `read`, through the private state.
#[async_trait]
pub trait Resource: Send + Sync + 'static {
    /// The model of the configuration, the plan and the state.
    type Model: Object;
    /// Terraform stores this beside the state, and never shows it.
    type Private: Serialize + DeserializeOwned + Default + Send + Sync;

    fn schema(&self) -> Block;

    fn validate(&self, diags: &mut Diagnostics, config: &Self::Model);

    /// Terraform calls this on every stored state, which an earlier release or the Go provider may have written.
    fn upgrade_state(&self, _diags: &mut Diagnostics, stored: Self::Model) -> Self::Model {
        stored
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        state: Self::Model,
        private: Self::Private,
    ) -> Option<Refreshed<Self::Model, Self::Private>>;

    fn plan_create(&self, diags: &mut Diagnostics, config: Self::Model) -> Option<Self::Model>;

    /// Returns `prior` if there is nothing to change.
    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: Self::Model,
        config: Self::Model,
        private: &Self::Private,
    ) -> Option<Self::Model>;

    /// The attributes whose change makes Terraform replace the resource.
    fn requires_replace(&self, _prior: &Self::Model, _config: &Self::Model) -> Vec<AttributePath> {
        vec![]
    }

    /// Terraform has just planned an update with this configuration, and now plans it again as a replacement.
    fn begin_replacement(&self, _config: &Self::Model) {}

    fn plan_destroy(&self, _diags: &mut Diagnostics, _prior: &Self::Model) -> Option<()> {
        Some(())
    }

    /// Terraform rejects a result that has an unknown value, or that differs from a known value in `planned`.
    async fn create(&self, diags: &mut Diagnostics, planned: Self::Model) -> Option<(Self::Model, Self::Private)>;

    /// The result follows the same rule as that of `create`, unless there is an error. Terraform saves it either way.
    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: Self::Model,
        planned: Self::Model,
        private: Self::Private,
    ) -> Option<(Self::Model, Self::Private)>;

    async fn destroy(&self, diags: &mut Diagnostics, prior: Self::Model, private: Self::Private) -> Option<()>;

    async fn import(&self, diags: &mut Diagnostics, _id: &str) -> Option<(Self::Model, Self::Private)> {
        diags.error("Import is not supported", "This type of resource cannot be imported.");
        None
    }
}

/// What a refresh found.
pub enum Refreshed<Model, Private> {
    Exists(Model, Private),
    /// Terraform removes the resource from the state.
    Gone,
}

#[async_trait]
pub trait DataSource: Send + Sync + 'static {
    type Model: Object;

    fn schema(&self) -> Block;
    fn validate(&self, diags: &mut Diagnostics, config: &Self::Model);
    async fn read(&self, diags: &mut Diagnostics, config: Self::Model) -> Option<Self::Model>;
}
