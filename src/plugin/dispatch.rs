//! Puts resources with different models behind one interface, and picks create, update or destroy for each request.

use super::diagnostics::{AttributePath, Diagnostics};
use super::dynamic::Dynamic;
use super::resource::{DataSource, Refreshed, Resource};
use super::schema::Block;
use super::typed::Typed;
use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A state or a plan, with its private state.
#[derive(Clone, Default)]
pub struct Instance {
    pub state: Dynamic,
    pub private: Vec<u8>,
}

impl Instance {
    fn new(state: impl Typed, private: &impl Serialize) -> Self {
        Self { state: state.into_dynamic(), private: encode_private(private) }
    }
}

/// A `Resource` whose model is hidden.
#[async_trait]
pub trait DynResource: Send + Sync {
    fn schema(&self) -> Block;
    fn validate(&self, diags: &mut Diagnostics, config: Dynamic);
    fn upgrade_state(&self, diags: &mut Diagnostics, stored: Dynamic) -> Option<Dynamic>;
    async fn read(&self, diags: &mut Diagnostics, current: Instance) -> Option<Instance>;
    /// Returns the plan, and the attributes that force a replacement.
    fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: Instance,
        proposed: &Dynamic,
        config: Dynamic,
    ) -> Option<(Instance, Vec<AttributePath>)>;
    async fn apply(&self, diags: &mut Diagnostics, prior: Dynamic, planned: Instance) -> Option<Instance>;
    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<Instance>;
}

#[async_trait]
impl<R: Resource> DynResource for R {
    fn schema(&self) -> Block {
        Resource::schema(self)
    }

    fn validate(&self, diags: &mut Diagnostics, config: Dynamic) {
        if let Some(config) = from_dynamic(diags, config) {
            Resource::validate(self, diags, &config);
        }
    }

    fn upgrade_state(&self, diags: &mut Diagnostics, stored: Dynamic) -> Option<Dynamic> {
        let Some(stored) = nullable(diags, stored)? else { return Some(Dynamic::Null) };
        Some(Resource::upgrade_state(self, diags, stored).into_dynamic())
    }

    async fn read(&self, diags: &mut Diagnostics, current: Instance) -> Option<Instance> {
        let state = from_dynamic(diags, current.state)?;
        match Resource::read(self, diags, state, decode_private(&current.private)).await? {
            Refreshed::Exists(state, private) => Some(Instance::new(state, &private)),
            Refreshed::Gone => Some(Instance::default()),
        }
    }

    fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: Instance,
        proposed: &Dynamic,
        config: Dynamic,
    ) -> Option<(Instance, Vec<AttributePath>)> {
        let private: R::Private = decode_private(&prior.private);
        let prior_state = nullable(diags, prior.state)?;
        if *proposed == Dynamic::Null {
            if let Some(prior_state) = prior_state {
                self.plan_destroy(diags, &prior_state)?;
            }
            return Some((Instance { state: Dynamic::Null, private: encode_private(&private) }, vec![]));
        }
        let config = from_dynamic(diags, config)?;
        let Some(prior_state) = prior_state else {
            // A create has private state only when it is part of a replacement. Terraform passes the planned private
            // state to the destroy of the old object, so the plan returns it unchanged.
            if !prior.private.is_empty() {
                self.begin_replacement(&config);
            }
            return Some((Instance::new(self.plan_create(diags, config)?, &private), vec![]));
        };
        let requires_replace = self.requires_replace(&prior_state, &config);
        Some((Instance::new(self.plan_update(diags, prior_state, config, &private)?, &private), requires_replace))
    }

    async fn apply(&self, diags: &mut Diagnostics, prior: Dynamic, planned: Instance) -> Option<Instance> {
        let private = decode_private(&planned.private);
        let (state, private) = match (nullable(diags, prior)?, nullable(diags, planned.state)?) {
            (None, None) => return Some(Instance::default()),
            (Some(prior), None) => return self.destroy(diags, prior, private).await.map(|()| Instance::default()),
            // Terraform taints a resource whose create returns both a state and an error, and destroys it next time.
            (None, Some(planned)) => self.create(diags, planned).await.filter(|_| diags.errors.is_empty())?,
            (Some(prior), Some(planned)) => self.update(diags, prior, planned, private).await?,
        };
        Some(Instance::new(state, &private))
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<Instance> {
        let (state, private) = Resource::import(self, diags, id).await?;
        Some(Instance::new(state, &private))
    }
}

/// A `DataSource` whose model is hidden.
#[async_trait]
pub trait DynDataSource: Send + Sync {
    fn schema(&self) -> Block;
    fn validate(&self, diags: &mut Diagnostics, config: Dynamic);
    async fn read(&self, diags: &mut Diagnostics, config: Dynamic) -> Option<Dynamic>;
}

#[async_trait]
impl<D: DataSource> DynDataSource for D {
    fn schema(&self) -> Block {
        DataSource::schema(self)
    }

    fn validate(&self, diags: &mut Diagnostics, config: Dynamic) {
        if let Some(config) = from_dynamic(diags, config) {
            DataSource::validate(self, diags, &config);
        }
    }

    async fn read(&self, diags: &mut Diagnostics, config: Dynamic) -> Option<Dynamic> {
        let config = from_dynamic(diags, config)?;
        Some(DataSource::read(self, diags, config).await?.into_dynamic())
    }
}

pub fn from_dynamic<T: Typed>(diags: &mut Diagnostics, value: Dynamic) -> Option<T> {
    T::from_dynamic(value).map_err(|error| diags.error("A value does not match the schema", error)).ok()
}

/// Like `from_dynamic`, for a state or a plan. It is null, and so `Some(None)`, where the resource does not exist.
fn nullable<T: Typed>(diags: &mut Diagnostics, value: Dynamic) -> Option<Option<T>> {
    if value == Dynamic::Null { Some(None) } else { from_dynamic(diags, value).map(Some) }
}

/// Private state that cannot be parsed, such as the Go provider's, counts as none.
fn decode_private<P: DeserializeOwned + Default>(private: &[u8]) -> P {
    serde_json::from_slice(private).unwrap_or_default()
}

fn encode_private(private: &impl Serialize) -> Vec<u8> {
    crate::support::json(private).into()
}
