//! `flexkube_etcd_user`.

mod config;
mod model;

use super::common::account::{self, ImportedAccount};
use super::common::context::Context;
use super::model::{path_of, read_config, reread_config};
use crate::cluster::config::Spec;
use crate::etcd::auth::{self, ROOT};
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, AttributePath, Diagnostics, Refreshed, Resource, Value};
use crate::resources::common::access::planned_access;
use crate::resources::common::account::AuthState;
use async_trait::async_trait;
use config::{UserConfig, read_user};
use model::UserModel;
use std::collections::BTreeSet;

pub struct User {
    pub context: Context,
}

#[async_trait]
impl Resource for User {
    type Model = UserModel;
    type Private = AuthState;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &UserModel) {
        read_config(diags, config, read_user);
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        mut state: UserModel,
        _: AuthState,
    ) -> Option<Refreshed<UserModel, AuthState>> {
        let mut auth_state = AuthState::default();
        // With auth on, an import leaves `cluster` null until the first apply.
        if state.cluster.is_null() {
            return Some(Refreshed::Exists(state, auth_state));
        }
        let UserConfig { spec, name, password, roles } = reread_config(diags, &state, read_user)??;
        let query = self.context.with_etcd(&spec, 1, async |etcd| {
            let Some(actual_roles) = auth::read_user(&etcd, &name).await? else { return Ok(None) };
            let password_works = match &password {
                Some(password) => auth::password_is_accepted(&etcd, &name, password).await?,
                None => true,
            };
            Ok(Some((actual_roles, password_works, AuthState::read(&etcd).await?)))
        });
        match query.await {
            Ok(None) => return Some(Refreshed::Gone),
            Ok(Some((mut actual_roles, password_works, found))) => {
                auth_state = found;
                // The user root always has the role root, so that role is not drift.
                actual_roles.retain(|role| name != ROOT || role != ROOT || roles.contains(ROOT));
                if actual_roles != roles {
                    state.roles = actual_roles.into_iter().collect();
                }
                if !password_works {
                    state.password = Value::Null;
                }
            }
            Err(error) => diags.warn(format!("The user {name} could not be checked"), format!("{error:#}")),
        }
        Some(Refreshed::Exists(state, auth_state))
    }

    fn plan_create(&self, _: &mut Diagnostics, config: UserModel) -> Option<UserModel> {
        Some(config)
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: UserModel,
        config: UserModel,
        auth_state: &AuthState,
    ) -> Option<UserModel> {
        auth_state.warn_if_off(&self.context, diags, &config.cluster);
        Some(UserModel { cluster: planned_access(&prior.cluster, &config.cluster), ..config })
    }

    fn requires_replace(&self, prior: &UserModel, config: &UserModel) -> Vec<AttributePath> {
        if prior.name == config.name { vec![] } else { vec![path_of::<UserModel, _>(|user| user.name())] }
    }

    async fn create(&self, diags: &mut Diagnostics, planned: UserModel) -> Option<(UserModel, AuthState)> {
        self.update(diags, UserModel::default(), planned, AuthState::default()).await
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: UserModel,
        planned: UserModel,
        _: AuthState,
    ) -> Option<(UserModel, AuthState)> {
        let UserConfig { spec, name, password, roles } = reread_config(diags, &planned, read_user)??;
        // No refresh shows that a restore has brought back an older write-only password.
        let password_changed = prior.password != planned.password
            || prior.password_wo_version != planned.password_wo_version
            || planned.password_wo.is_set() && restore_id(&prior) != Some(spec.restore_id.clone());
        let write = self.context.with_etcd(&spec, 3, async |etcd| {
            auth::write_user(&etcd, &name, password.as_ref(), password_changed, &roles).await?;
            AuthState::read(&etcd).await
        });
        let auth_state = diags.check("The user cannot be written", write.await)?;
        auth_state.warn_if_off(&self.context, diags, &planned.cluster);
        Some((planned, auth_state))
    }

    async fn destroy(&self, diags: &mut Diagnostics, prior: UserModel, _: AuthState) -> Option<()> {
        if prior.cluster.is_null() {
            account::warn_of_skipped_delete(diags);
            return Some(());
        }
        let UserConfig { spec, name, .. } = reread_config(diags, &prior, read_user)??;
        // The provider logs in as root, so that user only loses its password and its other roles.
        let delete = self.context.with_etcd(&spec, 3, async |etcd| match name.as_str() {
            ROOT => auth::write_user(&etcd, ROOT, None, true, &BTreeSet::new()).await,
            name => auth::delete_user(&etcd, name).await,
        });
        diags.check("The user cannot be deleted", delete.await)
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(UserModel, AuthState)> {
        let ImportedAccount { cluster, name } =
            account::import(&self.context, diags, "The user cannot be imported", id).await?;
        Some((UserModel { cluster, name, ..UserModel::default() }, AuthState::default()))
    }
}

/// That of the cluster, as the state has it. None if the state has no `cluster`.
fn restore_id(state: &UserModel) -> Option<Option<String>> {
    Some(Spec::from_access(state.cluster.as_str()?).ok()?.restore_id)
}
