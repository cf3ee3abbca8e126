//! One module a resource: its schema, its validation, and the way to and from the domain's types.
//! Unknown and null stop here.

mod cluster;
mod config_reader;
mod container_state;
mod containers;
#[cfg(test)]
mod docs;
mod member;
mod pki;
mod role;
mod schema;
mod snapshot;
mod ssh;
mod status;
mod user;
mod value;

use crate::cluster::config::{Member, Spec};
use crate::env::SystemEnv;
use crate::plugin::{Provider, ServedDataSource, ServedResource};
use crate::support::{ErrorKind, UserError};
use config_reader::{ConfigReader, Reader, Tell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tf_provider::Diagnostics;
use tf_provider::schema::{Attribute, Block};
use tf_provider::value::ValueAny;
use tokio_util::sync::CancellationToken;
use value::{Edit, object};

/// What all resources share.
#[derive(Clone, Default)]
pub struct Flexkube {
    env: Arc<SystemEnv>,
    stop: CancellationToken,
}

impl Provider for Flexkube {
    fn schema(&self) -> Block {
        let ssh = ssh::block(
            "Defaults for every host that is reached over SSH, and the login for imports. It never makes a local member remote, and its secrets never reach the state.",
        );
        schema::block("Runs etcd clusters in Docker on plain hosts.", [], [("ssh", ssh)])
    }

    fn validate(&self, diags: &mut Diagnostics, config: &ValueAny) {
        Reader::run(diags, config, |config| ssh::read(&config.get("ssh")));
    }

    fn configure(&self, diags: &mut Diagnostics, config: &ValueAny) {
        if let Some(defaults) = Reader::run(diags, config, |config| ssh::read(&config.get("ssh"))).flatten() {
            self.env.pool.set_defaults(defaults);
        }
        self.env.pool.set_unknown_defaults(unknown_ssh_settings(config.field("ssh")));
    }

    fn resources(&self) -> BTreeMap<&'static str, Box<dyn ServedResource>> {
        BTreeMap::from([
            ("flexkube_containers", Box::new(containers::Containers(self.clone())) as Box<dyn ServedResource>),
            ("flexkube_etcd_cluster", Box::new(cluster::Cluster(self.clone()))),
            ("flexkube_etcd_member", Box::new(member::EtcdMember::new(self.clone()))),
            ("flexkube_etcd_role", Box::new(role::Role(self.clone()))),
            ("flexkube_etcd_snapshot", Box::new(snapshot::Snapshot(self.clone()))),
            ("flexkube_etcd_user", Box::new(user::User(self.clone()))),
            ("flexkube_pki", Box::new(pki::Pki)),
        ])
    }

    fn data_sources(&self) -> BTreeMap<&'static str, Box<dyn ServedDataSource>> {
        BTreeMap::from([("flexkube_etcd_status", Box::new(status::Status(self.clone())) as Box<dyn ServedDataSource>)])
    }

    fn stop(&self) {
        self.stop.cancel();
    }
}

impl Flexkube {
    /// A refresh that cannot log in yet must not report the hosts as down.
    fn postpones_refresh<'a>(
        &self,
        diags: &mut Diagnostics,
        subject: &str,
        mut members: impl Iterator<Item = &'a Member>,
    ) -> bool {
        let Some(cause) = members.find_map(|member| self.env.pool.check_known(member.route.ssh.as_ref()?).err()) else {
            return false;
        };
        diags.warn(
            format!("The hosts of {subject} were not checked"),
            format!("The plan goes by the state alone: {cause}."),
        );
        true
    }

    /// For work that may simply be dropped on Ctrl-C.
    async fn unless_stopped<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        self.stop
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(UserError::new("Interrupted", "Run again to go on.").into()))
    }

    /// Makes calls to any member that serves. They must be safe to repeat, as a member may be restarting.
    async fn with_etcd<T, F>(
        &self,
        spec: &Spec,
        tries: usize,
        call: impl Fn(etcd_client::Client) -> F,
    ) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let attempt = async || {
            let etcd = crate::cluster::observer::connect(self.env.clone(), spec).await?.client()?;
            tokio::time::timeout(Duration::from_secs(30), call(etcd)).await?
        };
        self.unless_stopped(async {
            for _ in 1..tries {
                if let Ok(value) = attempt().await {
                    return Ok(value);
                }
            }
            attempt().await
        })
        .await
    }

    /// Splits `<the cluster's import ID>#<name>`, and finds the cluster.
    async fn import_within(&self, id: &str) -> anyhow::Result<(crate::import::Imported, String)> {
        let malformed = || {
            UserError::new(
                "The import ID is malformed",
                format!("{id:?} is not of the form <the cluster's import ID>#<name>."),
            )
        };
        let (cluster, name) = id.trim().split_once('#').ok_or_else(malformed)?;
        Ok((self.unless_stopped(crate::import::import(&self.env, cluster)).await?, name.into()))
    }

    /// A user or a role. With auth on, only the cluster's `access` can read it, and an import is not given that.
    async fn import_account(&self, diags: &mut Diagnostics, failure: &'static str, id: &str) -> Option<ValueAny> {
        match (self.import_within(id).await, id.trim().split_once('#')) {
            (Err(error), Some((_, name))) if UserError::kind_of(&error) == ErrorKind::PermissionDenied => {
                let detail =
                    "Auth is on, so it cannot be read yet. The next apply makes it what the configuration says.";
                diags.warn(format!("Only the name of {name} was imported"), detail);
                Some(object! { name: name })
            }
            (found, _) => {
                let (imported, name) = diags.check(failure, found)?;
                Some(object! { cluster: imported.spec.to_access(), name: name })
            }
        }
    }
}

/// The arguments of the provider's `ssh` block that are not known yet. A `dynamic` block may be unknown as a whole.
fn unknown_ssh_settings(blocks: &ValueAny) -> Vec<String> {
    match blocks.only() {
        ValueAny::Map(settings) => {
            settings.iter().filter(|(_, value)| value.has_unknown()).map(|(name, _)| name.clone()).collect()
        }
        _ if blocks.has_unknown() => vec!["ssh".into()],
        _ => vec![],
    }
}

fn access_attribute() -> (&'static str, Attribute) {
    (
        "cluster",
        schema::secret(schema::required(
            schema::TEXT,
            "The cluster's `access`. A change never replaces this resource.",
        )),
    )
}

/// What `import_account` leaves with auth on, until the first apply.
fn is_only_a_name(state: &ValueAny) -> bool {
    *state.field("cluster") == ValueAny::Null
}

fn read_access(config: &ConfigReader) -> Option<Spec> {
    config.get("cluster").required(Spec::from_access)
}
