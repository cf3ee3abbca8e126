//! `flexkube_etcd_role`.

mod config;
mod model;

use super::common::account::{self, ImportedAccount};
use super::common::context::Context;
use super::model::{path_of, read_config, reread_config};
use crate::etcd::auth;
use crate::plugin::schema::Block;
use crate::plugin::{AttributePath, Diagnostics, Refreshed, Resource};
use crate::resources::common::access::planned_access;
use crate::resources::common::account::AuthState;
use async_trait::async_trait;
use config::{RoleConfig, permission_block, read_role};
use model::RoleModel;

pub struct Role {
    pub context: Context,
}

#[async_trait]
impl Resource for Role {
    type Model = RoleModel;
    type Private = AuthState;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &RoleModel) {
        read_config(diags, config, config::validate);
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        mut state: RoleModel,
        _: AuthState,
    ) -> Option<Refreshed<RoleModel, AuthState>> {
        let mut auth_state = AuthState::default();
        // With auth on, an import leaves `cluster` null until the first apply.
        if state.cluster.is_null() {
            return Some(Refreshed::Exists(state, auth_state));
        }
        let RoleConfig { spec, name, permissions } = reread_config(diags, &state, read_role)??;
        let query = async |etcd| Ok((auth::read_role(&etcd, &name).await?, AuthState::read(&etcd).await?));
        match self.context.with_etcd(&spec, 1, query).await {
            Ok((None, _)) => return Some(Refreshed::Gone),
            Ok((Some(actual), found)) => {
                auth_state = found;
                if actual != permissions {
                    state.permission = actual.iter().map(permission_block).collect();
                }
            }
            Err(error) => diags.warn(format!("The role {name} could not be checked"), format!("{error:#}")),
        }
        Some(Refreshed::Exists(state, auth_state))
    }

    fn plan_create(&self, _: &mut Diagnostics, config: RoleModel) -> Option<RoleModel> {
        Some(config)
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: RoleModel,
        config: RoleModel,
        auth_state: &AuthState,
    ) -> Option<RoleModel> {
        auth_state.warn_if_off(&self.context, diags, &config.cluster);

        Some(RoleModel { cluster: planned_access(&prior.cluster, &config.cluster), ..config })
    }

    fn requires_replace(&self, prior: &RoleModel, config: &RoleModel) -> Vec<AttributePath> {
        if prior.name == config.name { vec![] } else { vec![path_of::<RoleModel, _>(|role| role.name())] }
    }

    async fn create(&self, diags: &mut Diagnostics, planned: RoleModel) -> Option<(RoleModel, AuthState)> {
        let RoleConfig { spec, name, permissions } = reread_config(diags, &planned, read_role)??;
        let write = self.context.with_etcd(&spec, 3, async |etcd| {
            auth::write_role(&etcd, &name, &permissions).await?;
            AuthState::read(&etcd).await
        });
        let auth_state = diags.check("The role cannot be written", write.await)?;
        auth_state.warn_if_off(&self.context, diags, &planned.cluster);
        Some((planned, auth_state))
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        _: RoleModel,
        planned: RoleModel,
        _: AuthState,
    ) -> Option<(RoleModel, AuthState)> {
        self.create(diags, planned).await
    }

    async fn destroy(&self, diags: &mut Diagnostics, prior: RoleModel, _: AuthState) -> Option<()> {
        if prior.cluster.is_null() {
            account::warn_of_skipped_delete(diags);
            return Some(());
        }
        let RoleConfig { spec, name, .. } = reread_config(diags, &prior, read_role)??;
        let delete = self.context.with_etcd(&spec, 3, async |etcd| auth::delete_role(&etcd, &name).await);
        diags.check("The role cannot be deleted", delete.await)
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(RoleModel, AuthState)> {
        let ImportedAccount { cluster, name } =
            account::import(&self.context, diags, "The role cannot be imported", id).await?;
        Some((RoleModel { cluster, name, ..RoleModel::default() }, AuthState::default()))
    }
}
