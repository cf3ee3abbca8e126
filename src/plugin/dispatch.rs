//! Puts resources of different types behind one interface, and picks create, update or destroy for each request.

use super::wire::fill_unknowns;
use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tf_provider::schema::Block;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, DataSource, Diagnostics, Resource};

/// What `tf-provider` does not let a resource do.
pub trait Upgrade {
    /// `stored` is as an earlier release wrote it, or the Go provider, with whatever keys those had.
    fn upgrade_state(&self, _: &mut Diagnostics, stored: ValueAny) -> ValueAny {
        stored
    }

    /// Terraform has just planned an update with this configuration, and now plans it again as a replacement.
    fn begin_replacement(&self, _config: &ValueAny) {}
}

#[derive(Clone, Default)]
pub struct Instance {
    pub state: ValueAny,
    pub private: Vec<u8>,
}

#[async_trait]
pub trait ServedResource: Upgrade + Send + Sync {
    fn block(&self) -> Block;
    async fn check(&self, diags: &mut Diagnostics, config: ValueAny);
    async fn refresh(&self, diags: &mut Diagnostics, current: Instance) -> Option<Instance>;
    async fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: Instance,
        proposed: ValueAny,
        config: ValueAny,
    ) -> Option<(Instance, Vec<AttributePath>)>;
    async fn apply(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: Instance,
        config: ValueAny,
    ) -> Option<Instance>;
    async fn adopt(&self, diags: &mut Diagnostics, id: String) -> Option<Instance>;
}

#[async_trait]
impl<R, P> ServedResource for R
where
    R: Resource<State<'static> = ValueAny, PrivateState<'static> = P, ProviderMetaState<'static> = ()> + Upgrade,
    P: serde::Serialize + DeserializeOwned + Default + Send + 'static,
{
    fn block(&self) -> Block {
        self.schema(&mut Diagnostics::default()).map(|schema| schema.block).unwrap_or_default()
    }

    async fn check(&self, diags: &mut Diagnostics, config: ValueAny) {
        self.validate(diags, config).await;
    }

    async fn refresh(&self, diags: &mut Diagnostics, current: Instance) -> Option<Instance> {
        self.read(diags, current.state, open(&current.private), ()).await.map(close)
    }

    async fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: Instance,
        proposed: ValueAny,
        config: ValueAny,
    ) -> Option<(Instance, Vec<AttributePath>)> {
        let private = open(&prior.private);
        let (state, private, replaces) = match (prior.state, proposed) {
            (prior, ValueAny::Null) => (ValueAny::Null, self.plan_destroy(diags, prior, private, ()).await?, vec![]),
            // A create has private data only as the second half of a replacement. What is planned here is what the
            // first half gets, so the old object's is handed back.
            (ValueAny::Null, proposed) if !prior.private.is_empty() => {
                self.begin_replacement(&config);
                (self.plan_create(diags, proposed, config, ()).await?.0, private, vec![])
            }
            (ValueAny::Null, proposed) => {
                self.plan_create(diags, proposed, config, ()).await.map(|(state, private)| (state, private, vec![]))?
            }
            (prior, proposed) => self.plan_update(diags, prior, proposed, config, private, ()).await?,
        };
        Some((close((state, private)), replaces))
    }

    async fn apply(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: Instance,
        config: ValueAny,
    ) -> Option<Instance> {
        let private = open(&planned.private);
        let (state, private) = match (prior, planned.state.clone()) {
            (prior, ValueAny::Null) => {
                return self.destroy(diags, prior, private, ()).await.map(|()| Instance::default());
            }
            // A state beside an error would taint the resource, and have it destroyed next time.
            (ValueAny::Null, planned) => {
                self.create(diags, planned, config, P::default(), ()).await.filter(|_| diags.errors.is_empty())?
            }
            (prior, planned) => self.update(diags, prior, planned, config, private, ()).await?,
        };
        Some(close((if diags.errors.is_empty() { fill_unknowns(planned.state, state) } else { state }, private)))
    }

    async fn adopt(&self, diags: &mut Diagnostics, id: String) -> Option<Instance> {
        self.import(diags, id).await.map(close)
    }
}

/// The Go provider's private data is of no use to us, and counts as none.
fn open<P: DeserializeOwned + Default>(private: &[u8]) -> P {
    serde_json::from_slice(private).unwrap_or_default()
}

fn close((state, private): (ValueAny, impl serde::Serialize)) -> Instance {
    Instance { state, private: crate::support::json(&private).into() }
}

#[async_trait]
pub trait ServedDataSource: Send + Sync {
    fn block(&self) -> Block;
    async fn check(&self, diags: &mut Diagnostics, config: ValueAny);
    async fn fetch(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<ValueAny>;
}

#[async_trait]
impl<D: DataSource<State<'static> = ValueAny, ProviderMetaState<'static> = ()>> ServedDataSource for D {
    fn block(&self) -> Block {
        self.schema(&mut Diagnostics::default()).map(|schema| schema.block).unwrap_or_default()
    }

    async fn check(&self, diags: &mut Diagnostics, config: ValueAny) {
        self.validate(diags, config).await;
    }

    async fn fetch(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<ValueAny> {
        self.read(diags, config, ()).await
    }
}
