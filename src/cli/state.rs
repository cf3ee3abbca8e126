//! Finds clusters in a Terraform state.

use crate::cluster::Actor;
use crate::cluster::memory::Memory;
use crate::cluster::spec::Spec;
use crate::host::{Pool, Ssh, login};
use crate::support::{Secret, decode_text, join};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;

const COMMAND_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, clap::Args)]
pub struct Source {
    /// A Terraform state, or - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "state_command", conflicts_with = "state_command")]
    state: Option<PathBuf>,
    /// A shell command that prints the state, such as 'terraform state pull'
    #[arg(long, value_name = "CMD")]
    state_command: Option<String>,
    /// One of several clusters: its resource's address or name, or its `name`
    #[arg(long)]
    cluster: Option<String>,
    /// The SSH user, for hosts whose user is not in the state
    #[arg(long, value_name = "USER")]
    ssh_user: Option<String>,
    /// A private key, for hosts whose key is not in the state. The agent is tried too
    #[arg(long, value_name = "FILE", alias = "ssh-private-key")]
    ssh_key: Option<PathBuf>,
}

/// A cluster's resource, with the member resources that belong to it.
#[derive(Clone)]
pub struct Cluster {
    pub address: String,
    pub spec: Spec,
    pub applied: u64,
    pub members: Vec<(Spec, Memory)>,
}

#[derive(Deserialize)]
struct State {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    module: Option<String>,
    r#type: String,
    name: String,
    instances: Vec<Instance>,
}

#[derive(Deserialize)]
struct Instance {
    index_key: Option<serde_json::Value>,
    deposed: Option<String>,
    status: Option<String>,
    #[serde(default)]
    attributes: Attributes,
    private: Option<String>,
}

/// Other providers have attributes of these names too, of any type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    access: serde_json::Value,
    cluster: serde_json::Value,
}

impl Source {
    /// Standard input can be read only once.
    pub fn can_be_reread(&self) -> bool {
        self.state.as_ref().is_none_or(|path| path.as_os_str() != "-")
    }

    pub fn pool(&self) -> Result<Arc<Pool>> {
        let read = |path: &PathBuf| {
            let text = decode_text(&std::fs::read(path)?);
            login::parse_private_key(&text, None).map(|_| Secret(text)).map_err(anyhow::Error::msg)
        };
        let private_key = self
            .ssh_key
            .as_ref()
            .map(|path| read(path).with_context(|| format!("--ssh-key {}", path.display())))
            .transpose()?;
        let pool = Pool::default();
        pool.set_defaults(Ssh { user: self.ssh_user.clone(), private_key, ..Ssh::default() });
        Ok(pool.into())
    }

    pub async fn fetch(&self) -> Result<Vec<u8>> {
        let Some(path) = &self.state else {
            let command = self.state_command.as_deref().unwrap_or_default();
            let running = tokio::process::Command::new("sh")
                .args(["-c", command])
                .stdin(std::process::Stdio::null())
                .kill_on_drop(true)
                .output();
            let output = tokio::time::timeout(COMMAND_PATIENCE, running)
                .await
                .context("--state-command takes over two minutes")??;
            ensure!(
                output.status.success(),
                "--state-command failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
            return Ok(output.stdout);
        };
        if self.can_be_reread() {
            return tokio::fs::read(path).await.with_context(|| format!("cannot read {}", path.display()));
        }
        let mut bytes = vec![];
        tokio::io::stdin().read_to_end(&mut bytes).await?;
        Ok(bytes)
    }

    /// By address.
    pub fn clusters(&self, state: &[u8]) -> Result<BTreeMap<String, Cluster>> {
        let state: State = serde_json::from_str(&decode_text(state)).map_err(|error| {
            anyhow!("this is not a Terraform state (line {}, column {}). Give terraform.tfstate, or the output of `terraform state pull`", error.line(), error.column())
        })?;
        let of_type = |kind: &'static str| {
            let resources = state.resources.iter().filter(move |resource| resource.r#type == kind);
            resources
                .flat_map(|resource| resource.instances.iter().map(move |instance| (resource, instance)))
                .filter(|(_, instance)| instance.deposed.is_none() && instance.status.is_none())
        };
        let mut clusters = BTreeMap::new();
        for (resource, instance) in of_type("flexkube_etcd_cluster") {
            let module = resource.module.as_ref().map(|module| format!("{module}.")).unwrap_or_default();
            let index = instance.index_key.as_ref().map(|key| format!("[{key}]")).unwrap_or_default();
            let address = format!("{module}{}.{}{index}", resource.r#type, resource.name);
            let access = instance.attributes.access.as_str().with_context(|| {
                format!("{address} is as the Go provider left it. Run `terraform apply` with this provider once")
            })?;
            let spec = Spec::from_access(access).map_err(|cause| anyhow!("{address}: {cause}"))?;
            let short = format!("{}{index}", resource.name);
            if self.cluster.as_ref().is_none_or(|chosen| [&address, &short, &spec.name].contains(&chosen))
                && !spec.members.is_empty()
            {
                clusters.insert(
                    address.clone(),
                    Cluster { address, spec, applied: instance.memory().applied, members: vec![] },
                );
            }
        }
        for (_, instance) in of_type("flexkube_etcd_member") {
            let Some(spec) = instance.attributes.cluster.as_str().and_then(|access| Spec::from_access(access).ok())
            else {
                continue;
            };
            if let Some(cluster) = clusters.values_mut().find(|cluster| cluster.spec.incarnation == spec.incarnation) {
                cluster.members.push((spec, instance.memory()));
            }
        }
        Ok(clusters)
    }

    pub async fn one(&self) -> Result<Cluster> {
        let mut clusters = self.clusters(&self.fetch().await?)?;
        ensure!(
            clusters.len() <= 1,
            "the state has several clusters. Pick one with --cluster: {}",
            join(clusters.keys(), ", ")
        );
        match (clusters.pop_first(), &self.cluster) {
            (Some((_, cluster)), _) => Ok(cluster),
            (None, Some(chosen)) => {
                bail!("the state has no cluster {chosen:?}. Give a resource's address or name, or a cluster's name")
            }
            (None, None) => bail!("the state has no flexkube_etcd_cluster with members"),
        }
    }
}

impl Instance {
    fn memory(&self) -> Memory {
        let bytes = self.private.as_ref().and_then(|text| BASE64_STANDARD.decode(text).ok());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }
}

impl Cluster {
    /// Each with the generation of its last apply, the cluster's own first.
    pub fn actors(&self) -> Vec<(Actor, u64)> {
        let member = |(spec, memory): &(Spec, Memory)| {
            let member = memory.member.as_ref()?;
            Some((
                Actor::for_member(spec, &member.name, Some(member), Some(member), memory.host_keys.clone()),
                memory.applied,
            ))
        };
        [(self.actor(), self.applied)].into_iter().chain(self.members.iter().filter_map(member)).collect()
    }

    pub fn actor(&self) -> Actor {
        let mut actor = Actor::as_applied(&self.spec);
        actor.host_keys.extend(self.members.iter().flat_map(|(_, memory)| memory.host_keys.clone()));
        actor
    }

    /// The same for two readings of a state in which only a refresh has happened.
    pub fn version(&self) -> String {
        let members: Vec<_> =
            self.members.iter().map(|(spec, memory)| (spec, &memory.member, memory.applied)).collect();
        crate::support::stamp(crate::support::json(&(&self.spec, self.applied, members)))
    }
}
