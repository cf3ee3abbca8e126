//! What etcd's users and roles have in common.

use super::context::Context;
use crate::cluster::config::Spec;
use crate::etcd::auth;
use crate::plugin::{Diagnostics, Value};
use crate::support::lock;
use crate::support::{ErrorKind, UserError};
use serde::{Deserialize, Serialize};

/// The arguments of a user or a role that an import can find.
pub struct ImportedAccount {
    /// This is null if auth is on, and stays so until the first apply.
    pub cluster: Value<String>,
    pub name: Value<String>,
}

/// With auth on, only the cluster's `access` can read users and roles, and Terraform does not pass that to an import.
pub async fn import(
    context: &Context,
    diags: &mut Diagnostics,
    error_summary: &'static str,
    id: &str,
) -> Option<ImportedAccount> {
    match (context.import_cluster_and_name(id).await, id.trim().split_once('#')) {
        (Err(error), Some((_, name))) if UserError::kind_of(&error) == ErrorKind::PermissionDenied => {
            let detail = "Auth is on, so it cannot be read yet. The next apply makes it what the configuration says.";
            diags.warn(format!("Only the name of {name} was imported"), detail);
            Some(ImportedAccount { cluster: Value::Null, name: name.into() })
        }
        (result, _) => {
            let (imported, name) = diags.check(error_summary, result)?;
            Some(ImportedAccount { cluster: imported.spec.to_access().into(), name: name.into() })
        }
    }
}

/// Warns about the destroy of a user or a role whose `cluster` is still null after its import.
pub fn warn_of_skipped_delete(diags: &mut Diagnostics) {
    diags.warn("Nothing was deleted in etcd", "Only its name had been imported. Use etcdctl to delete it.");
}

/// The private state of a user or a role. Releases up to 1.0.0 stored `null`, which reads as the default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AuthState {
    pub is_off: bool,
}

impl AuthState {
    pub async fn read(etcd: &etcd_client::Client) -> anyhow::Result<Self> {
        Ok(Self { is_off: !auth::is_enabled(etcd).await? })
    }

    /// Warns once for each cluster, unless `cluster` turns auth on or may do so.
    pub fn warn_if_off(&self, context: &Context, diags: &mut Diagnostics, cluster: &Value<String>) {
        let Some(spec) = cluster.as_str().and_then(|access| Spec::from_access(access).ok()) else { return };
        if self.is_off
            && spec.auth_enabled != Some(true)
            && lock(&context.clusters_without_auth).insert(spec.incarnation)
        {
            let detail = "Auth is off, so every client with a certificate from the cluster's CA can read and write every key. \
                 Set auth_enabled = true on the cluster.";
            diags.warn(format!("The users and roles of the cluster {} enforce nothing", spec.name), detail);
        }
    }
}
