//! What every resource gets from the provider.

use crate::cluster::config::{Authority, Member, Spec};
use crate::env::SystemEnv;
use crate::import::{self, Imported};
use crate::plugin::Diagnostics;
use crate::plugin::Phase;
use crate::support::UserError;
use anyhow::Result;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::Mutex;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

const ETCD_CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Context {
    pub env: Arc<SystemEnv>,
    /// Cancelled on Ctrl-C.
    pub stop: CancellationToken,
    pub phase: Arc<Phase>,
    /// The incarnations of the clusters for which this process has warned that auth is off.
    pub clusters_without_auth: Arc<Mutex<BTreeSet<String>>>,
}

impl Context {
    /// Warns and returns true if the provider's `ssh` block has an unknown setting that one of `members` needs. A
    /// refresh could not log in then, and would wrongly report the hosts as down.
    pub fn must_skip_refresh<'a>(
        &self,
        diags: &mut Diagnostics,
        subject: &str,
        members: impl IntoIterator<Item = &'a Member>,
    ) -> bool {
        let unknown_setting = |member: &Member| self.env.pool.check_known(member.route.ssh.as_ref()?).err();
        let Some(cause) = members.into_iter().find_map(unknown_setting) else { return false };
        diags.warn(
            format!("The hosts of {subject} were not checked"),
            format!("The plan is based on the state alone: {cause}."),
        );
        true
    }

    /// Runs work that is safe to drop on Ctrl-C.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let finished = self.stop.run_until_cancelled(work).await;
        finished.unwrap_or_else(|| Err(UserError::new("Interrupted", "Run the command again to continue.").into()))
    }

    /// Runs `call` against any member that serves, up to `attempts` times. The call must be safe to repeat, because a
    /// member may restart during it.
    pub async fn with_etcd<T, F>(
        &self,
        spec: &Spec,
        attempts: usize,
        call: impl Fn(etcd_client::Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let attempt = async || {
            let etcd = crate::cluster::observer::connect(self.env.clone(), spec).await?.client()?;
            tokio::time::timeout(ETCD_CALL_TIMEOUT, call(etcd)).await?
        };
        self.unless_stopped(async {
            for _ in 1..attempts {
                if let Ok(value) = attempt().await {
                    return Ok(value);
                }
            }
            attempt().await
        })
        .await
    }

    /// The cluster's CA and root certificate with their keys, wherever those are stored.
    pub async fn authority_with_keys(&self, spec: &Spec) -> Result<Authority> {
        self.unless_stopped(crate::cluster::observer::authority_with_keys(self.env.clone(), spec)).await
    }

    /// Splits an import ID of the form `<the cluster's import ID>#<name>`, and finds the cluster.
    pub async fn import_cluster_and_name(&self, id: &str) -> Result<(Imported, String)> {
        let malformed = || {
            UserError::new(
                "The import ID is malformed",
                format!("{id:?} is not of the form <the cluster's import ID>#<name>."),
            )
        };
        let (cluster, name) = id.trim().split_once('#').ok_or_else(malformed)?;
        Ok((self.unless_stopped(import::import(&self.env, cluster)).await?, name.into()))
    }
}
