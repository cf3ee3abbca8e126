//! The gRPC service. It reports every failure, even a panic, as a diagnostic and never as a gRPC status.

use super::diagnostics::Diagnostics;
use super::dispatch::{DynDataSource, DynResource, Instance, from_dynamic};
use super::proto;
use super::proto::grpc_controller_server::GrpcController;
use super::provider::Provider;
use super::schema::Block;
use super::warnings::WarningLog;
use super::wire::{self, decode, encode};
use super::write_only;
use futures::FutureExt;
use futures::future::BoxFuture;
use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service<P> {
    provider: P,
    warnings: WarningLog,
    resources: Types<dyn DynResource>,
    data_sources: Types<dyn DynDataSource>,
    ephemeral_resources: Types<dyn DynDataSource>,
}

/// By name, each with its schema.
type Types<T> = BTreeMap<&'static str, (Box<T>, Block)>;

fn with_schemas<T: ?Sized>(types: BTreeMap<&'static str, Box<T>>, schema: fn(&T) -> Block) -> Types<T> {
    let described = types.into_iter().map(|(name, served)| (name, schema(&served), served));
    described.map(|(name, block, served)| (name, (served, block))).collect()
}

fn schemas_of<T: ?Sized>(types: &Types<T>) -> HashMap<String, proto::Schema> {
    types.iter().map(|(name, (_, block))| (name.to_string(), wire::schema(block))).collect()
}

impl<P: Provider> Service<P> {
    pub fn new(provider: P) -> Self {
        Self {
            resources: with_schemas(provider.resources(), DynResource::schema),
            data_sources: with_schemas(provider.data_sources(), DynDataSource::schema),
            ephemeral_resources: with_schemas(provider.ephemeral_resources(), DynDataSource::schema),
            provider,
            warnings: WarningLog::default(),
        }
    }
}

fn find<'a, T>(types: &'a BTreeMap<&str, T>, name: &str) -> Result<&'a T, String> {
    types.get(name).ok_or_else(|| format!("This provider has no type {name}."))
}

/// Runs a call, and returns its result with its diagnostics. An `Err` or a panic becomes one error diagnostic.
async fn guarded<'a, T: Default>(
    warnings: &WarningLog,
    call: impl FnOnce(Diagnostics) -> BoxFuture<'a, Result<(T, Diagnostics), String>>,
) -> (T, Vec<proto::Diagnostic>) {
    let (summary, detail) = match AssertUnwindSafe(call(Diagnostics::default())).catch_unwind().await {
        Ok(Ok((value, mut diags))) => {
            warnings.make_distinct(&mut diags);
            return (value, wire::diagnostics(diags));
        }
        Ok(Err(cause)) => ("The provider cannot handle Terraform's request", cause),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (
                "The provider has a bug",
                format!("Please report this: {}. It is safe to run again.", message.unwrap_or("a panic")),
            )
        }
    };
    let mut diags = Diagnostics::default();
    diags.error(summary, detail);
    (T::default(), wire::diagnostics(diags))
}

macro_rules! guard {
    ($service:ident, $diags:ident => $body:expr) => {
        guarded(&$service.warnings, |mut $diags| async move { Ok(($body, $diags)) }.boxed()).await
    };
}

#[tonic::async_trait]
impl<P: Provider> proto::provider_server::Provider for Service<P> {
    async fn get_schema(&self, _: Request<proto::Nothing>) -> Reply<proto::Schemas> {
        Ok(Response::new(proto::Schemas {
            provider: Some(wire::schema(&self.provider.schema())),
            resource_schemas: schemas_of(&self.resources),
            data_source_schemas: schemas_of(&self.data_sources),
            ephemeral_resource_schemas: schemas_of(&self.ephemeral_resources),
            server_capabilities: Some(proto::schemas::Capabilities {
                plan_destroy: true,
                get_provider_schema_optional: true,
            }),
        }))
    }

    async fn prepare_provider_config(&self, request: Request<proto::ProviderConfig>) -> Reply<proto::PreparedConfig> {
        let config = request.into_inner().config;
        let prepared_config = config.clone();
        let ((), diagnostics) = guard!(self, diags => {
            if let Some(config) = from_dynamic(&mut diags, decode(config)?) {
                self.provider.validate(&mut diags, &config);
            }
        });
        Ok(Response::new(proto::PreparedConfig { prepared_config, diagnostics }))
    }

    async fn configure(&self, request: Request<proto::ConfigureRequest>) -> Reply<proto::Findings> {
        let ((), diagnostics) = guard!(self, diags => {
            if let Some(config) = from_dynamic(&mut diags, decode(request.into_inner().config)?) {
                self.provider.configure(&mut diags, &config);
            }
        });
        Ok(Response::new(proto::Findings { diagnostics }))
    }

    async fn validate_resource_type_config(&self, request: Request<proto::ResourceConfig>) -> Reply<proto::Findings> {
        let request = request.into_inner();
        let ((), diagnostics) = guard!(self, diags => {
            let ((resource, block), config) = (find(&self.resources, &request.type_name)?, decode(request.config)?);
            if !request.client_capabilities.unwrap_or_default().write_only_attributes_allowed {
                write_only::refuse(&mut diags, &config, block);
            }
            resource.validate(&mut diags, config);
        });
        Ok(Response::new(proto::Findings { diagnostics }))
    }

    async fn validate_data_source_config(&self, request: Request<proto::TypedConfig>) -> Reply<proto::Findings> {
        let request = request.into_inner();
        let ((), diagnostics) = guard!(self, diags => {
            let (source, _) = find(&self.data_sources, &request.type_name)?;
            source.validate(&mut diags, decode(request.config)?);
        });
        Ok(Response::new(proto::Findings { diagnostics }))
    }

    async fn upgrade_resource_state(&self, request: Request<proto::UpgradeRequest>) -> Reply<proto::StateResponse> {
        let request = request.into_inner();
        let (state, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.resources, &request.type_name)?;
            if request.version > 0 {
                return Err("A newer release wrote this state. Upgrade the provider.".into());
            }
            let stored = wire::decode_json(&request.raw_state.unwrap_or_default().json)?;
            resource.upgrade_state(&mut diags, stored).and_then(|state| encode(state, block))
        });
        Ok(Response::new(proto::StateResponse { state, diagnostics }))
    }

    async fn read_resource(&self, request: Request<proto::ReadRequest>) -> Reply<proto::ReadResponse> {
        let request = request.into_inner();
        let unchanged = (request.current_state.clone(), request.private.clone());
        let (read, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.resources, &request.type_name)?;
            let current = Instance { state: decode(request.current_state)?, private: request.private };
            resource.read(&mut diags, current).await.map(|new| (encode(new.state, block), new.private))
        });
        let (new_state, private) = read.unwrap_or(unchanged);
        Ok(Response::new(proto::ReadResponse { new_state, diagnostics, private }))
    }

    async fn plan_resource_change(&self, request: Request<proto::PlanRequest>) -> Reply<proto::PlanResponse> {
        let request = request.into_inner();
        let (response, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.resources, &request.type_name)?;
            let prior = Instance { state: decode(request.prior_state)?, private: request.prior_private };
            let (proposed, config) = (decode(request.proposed_new_state)?, decode(request.config)?);
            let plan = resource.plan(&mut diags, prior, &proposed, config);
            let (planned, replaces) = plan.unwrap_or_default();
            proto::PlanResponse {
                planned_state: encode(planned.state, block),
                requires_replace: replaces.into_iter().map(wire::path).collect(),
                planned_private: planned.private,
                diagnostics: vec![],
            }
        });
        Ok(Response::new(proto::PlanResponse { diagnostics, ..response }))
    }

    async fn apply_resource_change(&self, request: Request<proto::ApplyRequest>) -> Reply<proto::ApplyResponse> {
        let request = request.into_inner();
        let unchanged = (request.prior_state.clone(), request.planned_private.clone());
        let (applied, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.resources, &request.type_name)?;
            let state = write_only::copied(decode(request.planned_state)?, &decode(request.config)?, block);
            let planned = Instance { state, private: request.planned_private };
            let applied = resource.apply(&mut diags, decode(request.prior_state)?, planned).await;
            applied.map(|new| (encode(new.state, block), new.private))
        });
        let (new_state, private) = applied.unwrap_or(unchanged);
        Ok(Response::new(proto::ApplyResponse { new_state, private, diagnostics }))
    }

    async fn import_resource_state(&self, request: Request<proto::ImportRequest>) -> Reply<proto::ImportResponse> {
        let proto::ImportRequest { type_name, id } = request.into_inner();
        let (imported, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.resources, &type_name)?;
            let imported = resource.import(&mut diags, &id).await;
            imported.map(|new| proto::import_response::Imported {
                state: encode(new.state, block),
                private: new.private,
                type_name,
            })
        });
        Ok(Response::new(proto::ImportResponse { imported_resources: imported.into_iter().collect(), diagnostics }))
    }

    async fn read_data_source(&self, request: Request<proto::TypedConfig>) -> Reply<proto::StateResponse> {
        let request = request.into_inner();
        let (state, diagnostics) = guard!(self, diags => {
            let (source, block) = find(&self.data_sources, &request.type_name)?;
            encode(source.read(&mut diags, decode(request.config)?).await.unwrap_or_default(), block)
        });
        Ok(Response::new(proto::StateResponse { state, diagnostics }))
    }

    async fn validate_ephemeral_resource_config(&self, request: Request<proto::TypedConfig>) -> Reply<proto::Findings> {
        let request = request.into_inner();
        let ((), diagnostics) = guard!(self, diags => {
            let (resource, _) = find(&self.ephemeral_resources, &request.type_name)?;
            resource.validate(&mut diags, decode(request.config)?);
        });
        Ok(Response::new(proto::Findings { diagnostics }))
    }

    async fn open_ephemeral_resource(&self, request: Request<proto::TypedConfig>) -> Reply<proto::OpenResponse> {
        let request = request.into_inner();
        let (result, diagnostics) = guard!(self, diags => {
            let (resource, block) = find(&self.ephemeral_resources, &request.type_name)?;
            encode(resource.read(&mut diags, decode(request.config)?).await.unwrap_or_default(), block)
        });
        Ok(Response::new(proto::OpenResponse { diagnostics, result }))
    }

    async fn renew_ephemeral_resource(&self, _: Request<proto::Nothing>) -> Reply<proto::Nothing> {
        Ok(Response::new(proto::Nothing {}))
    }

    async fn close_ephemeral_resource(&self, _: Request<proto::Nothing>) -> Reply<proto::Nothing> {
        Ok(Response::new(proto::Nothing {}))
    }

    async fn stop(&self, _: Request<proto::Nothing>) -> Reply<proto::Nothing> {
        self.provider.stop();
        Ok(Response::new(proto::Nothing {}))
    }
}

pub struct Controller(pub CancellationToken);

#[tonic::async_trait]
impl GrpcController for Controller {
    async fn shutdown(&self, _: Request<proto::Empty>) -> Reply<proto::Empty> {
        self.0.cancel();
        Ok(Response::new(proto::Empty {}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_becomes_a_diagnostic() {
        let (value, diagnostics): (Option<u8>, _) =
            guarded(&Default::default(), |_| async { panic!("out of {}", "luck") }.boxed()).await;
        assert_eq!((value, &*diagnostics[0].summary), (None, "The provider has a bug"));
        assert!(diagnostics[0].detail.contains("out of luck"));
    }
}
