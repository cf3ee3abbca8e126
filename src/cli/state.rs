//! Finds clusters in a Terraform state.

use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::record::Record;
use crate::env::{Env, SystemEnv};
use crate::pki::Chain;
use crate::ssh::{Ssh, parse_private_key};
use crate::support::{Secret, Timestamp, decode_text, join};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, clap::Args)]
pub struct Source {
    /// A Terraform state, or - for standard input
    #[arg(long, value_name = "FILE", default_value = "terraform.tfstate", conflicts_with = "state_command")]
    state: PathBuf,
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
    /// The SSH port, for hosts whose port is not in the state
    #[arg(long, value_name = "PORT")]
    ssh_port: Option<u16>,
    /// A jump host, for hosts whose bastion is not in the state
    #[arg(long, value_name = "[USER@]HOST[:PORT]", value_parser = bastion)]
    ssh_bastion: Option<Box<Ssh>>,
}

fn bastion(text: &str) -> Result<Box<Ssh>, &'static str> {
    Ssh::parse_target(text.trim()).map(Box::new).ok_or("write [user@]host[:port]")
}

/// A cluster's resource, with the member resources that belong to it.
#[derive(Clone)]
pub struct Cluster {
    pub address: String,
    pub spec: Spec,
    pub applied: u64,
    record: Option<Record>,
    pub members: Vec<(Spec, PrivateState)>,
    /// By the address of a host.
    pub zones: BTreeMap<String, String>,
    /// When each expires, by its name in `client_cns` or by the address of its resource.
    pub client_certificates: BTreeMap<String, Timestamp>,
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
    zones: serde_json::Value,
    client_certificates: serde_json::Value,
    certificate: serde_json::Value,
}

impl Source {
    /// Standard input can be read only once.
    pub fn can_be_reread(&self) -> bool {
        self.state.as_os_str() != "-"
    }

    pub fn env(&self) -> Result<Arc<dyn Env>> {
        Ok(self.system_env()?)
    }

    pub fn system_env(&self) -> Result<Arc<SystemEnv>> {
        let read = |path: &PathBuf| {
            let text = decode_text(&std::fs::read(path)?);
            parse_private_key(&text, None).map(|_| Secret(text)).map_err(anyhow::Error::msg)
        };
        let private_key = self
            .ssh_key
            .as_ref()
            .map(|path| read(path).with_context(|| format!("--ssh-key {}", path.display())))
            .transpose()?;
        let env = SystemEnv::default();
        env.pool.set_defaults(Ssh {
            user: self.ssh_user.clone(),
            port: self.ssh_port,
            bastion: self.ssh_bastion.clone(),
            private_key,
            ..Ssh::default()
        });
        Ok(Arc::new(env))
    }

    pub async fn fetch(&self) -> Result<Vec<u8>> {
        if let Some(command) = &self.state_command {
            let running = tokio::process::Command::new("sh")
                .args(["-c", command])
                .stdin(std::process::Stdio::null())
                .kill_on_drop(true)
                .output();
            let output = tokio::time::timeout(COMMAND_TIMEOUT, running)
                .await
                .context("--state-command timed out after two minutes")??;
            ensure!(
                output.status.success(),
                "--state-command failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
            return Ok(output.stdout);
        }
        if self.can_be_reread() {
            let advice = "For a state that is kept elsewhere, use --state or --state-command 'terraform state pull'";
            return tokio::fs::read(&self.state)
                .await
                .map_err(|error| anyhow!("cannot read {}: {error}. {advice}", self.state.display()));
        }
        let mut bytes = vec![];
        tokio::io::stdin().read_to_end(&mut bytes).await?;
        Ok(bytes)
    }

    /// The clusters in a state that `--cluster` selects, by the address of their resource. Deposed and tainted
    /// instances are left out.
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
        let (mut clusters, mut unreadable) = (BTreeMap::new(), vec![]);
        for (resource, instance) in of_type("flexkube_etcd_cluster") {
            let (address, index) = (resource.address_of(instance), instance.index());
            let access = instance.attributes.access.as_str();
            let spec = access
                .ok_or("its state is still the Go provider's. Run `terraform apply` with this provider once".into())
                .and_then(Spec::from_access);
            let chosen =
                [Some(&address), Some(&format!("{}{index}", resource.name)), spec.as_ref().ok().map(|spec| &spec.name)]
                    .contains(&self.cluster.as_ref());
            match spec {
                _ if self.cluster.is_some() && !chosen => {}
                Err(cause) => unreadable.push(format!("{address}: {cause}")),
                Ok(spec) if spec.members.is_empty() => {}
                Ok(spec) => {
                    let PrivateState { applied, record, .. } = instance.private_state();
                    let (zones, client_certificates) = (instance.zones(), instance.client_certificates(&spec));
                    let cluster =
                        Cluster { address, spec, applied, record, members: vec![], zones, client_certificates };
                    clusters.insert(cluster.address.clone(), cluster);
                }
            }
        }
        ensure!(unreadable.is_empty() || !clusters.is_empty(), "{}", unreadable.join("\n"));
        unreadable.iter().for_each(|cause| eprintln!("Skipping {cause}"));
        for (_, instance) in of_type("flexkube_etcd_member") {
            if let Some((cluster, spec)) = instance.cluster_among(&mut clusters) {
                cluster.members.push((spec, instance.private_state()));
            }
        }
        for (resource, instance) in of_type("flexkube_etcd_certificate") {
            if let Some(((cluster, _), expiry)) =
                instance.cluster_among(&mut clusters).zip(expiry_of(&instance.attributes.certificate))
            {
                cluster.client_certificates.insert(resource.address_of(instance), expiry);
            }
        }
        Ok(clusters)
    }

    /// Fails if there is none.
    pub async fn all(&self) -> Result<Vec<Cluster>> {
        let clusters = self.clusters(&self.fetch().await?)?;
        self.ensure_chosen_cluster_exists(&clusters)?;
        ensure!(!clusters.is_empty(), "the state has no flexkube_etcd_cluster with members");
        Ok(clusters.into_values().collect())
    }

    pub async fn one(&self) -> Result<Cluster> {
        let [cluster] = self.all().await?.try_into().map_err(|several: Vec<Cluster>| {
            let addresses = join(several.iter().map(|cluster| &cluster.address), ", ");
            anyhow!("the state has several clusters. Pick one with --cluster: {addresses}")
        })?;
        Ok(cluster)
    }

    pub fn ensure_chosen_cluster_exists(&self, found: &BTreeMap<String, Cluster>) -> Result<()> {
        match self.cluster.as_ref().filter(|_| found.is_empty()) {
            Some(chosen) => {
                bail!("the state has no cluster {chosen:?}. Give a resource's address or name, or a cluster's name")
            }
            None => Ok(()),
        }
    }
}

impl Resource {
    fn address_of(&self, instance: &Instance) -> String {
        let module = self.module.as_ref().map(|module| format!("{module}.")).unwrap_or_default();
        format!("{module}{}.{}{}", self.r#type, self.name, instance.index())
    }
}

fn expiry_of(certificate: &serde_json::Value) -> Option<Timestamp> {
    Some(Chain::parse(certificate.as_str()?).ok()?.first().not_after)
}

impl Instance {
    fn index(&self) -> String {
        self.index_key.as_ref().map(|key| format!("[{key}]")).unwrap_or_default()
    }

    /// For a resource that has the argument `cluster`: that cluster, and the argument.
    fn cluster_among<'a>(&self, clusters: &'a mut BTreeMap<String, Cluster>) -> Option<(&'a mut Cluster, Spec)> {
        let spec = Spec::from_access(self.attributes.cluster.as_str()?).ok()?;
        Some((clusters.values_mut().find(|cluster| cluster.spec.incarnation == spec.incarnation)?, spec))
    }

    fn zones(&self) -> BTreeMap<String, String> {
        let zones = self.attributes.zones.as_object().into_iter().flatten();
        let address = |host: &String| host.trim().trim_matches(['[', ']']).to_lowercase();
        zones.filter_map(|(host, zone)| Some((address(host), zone.as_str()?.trim().into()))).collect()
    }

    fn client_certificates(&self, spec: &Spec) -> BTreeMap<String, Timestamp> {
        let listed = self.attributes.client_certificates.as_object().into_iter().flatten();
        let listed = listed.filter_map(|(name, pair)| Some((name.clone(), expiry_of(&pair["certificate"])?)));
        spec.authority.root.iter().map(|root| ("root".into(), root.certificate().not_after)).chain(listed).collect()
    }

    fn private_state(&self) -> PrivateState {
        let bytes = self.private.as_ref().and_then(|text| BASE64_STANDARD.decode(text).ok());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }
}

impl Cluster {
    /// For the cluster's resource and then its member resources: what it takes to repair them as they were last applied.
    pub fn repairers(&self, env: &Arc<dyn Env>) -> Vec<(Arc<Observer>, Mode)> {
        let member = |(spec, private_state): &(Spec, PrivateState)| {
            Some((private_state.member_actor(spec, private_state.member.as_ref())?, private_state.applied))
        };
        let repairer = |(actor, applied)| {
            (Arc::new(Observer::new(env.clone(), actor)), Mode::Repair { applied, cluster_applied: self.applied })
        };
        [(self.actor(), self.applied)].into_iter().chain(self.members.iter().filter_map(member)).map(repairer).collect()
    }

    /// Those of its member resources included.
    pub fn member_names(&self) -> impl Iterator<Item = &String> {
        let of_resources = self.members.iter().filter_map(|(_, private_state)| private_state.member.as_ref());
        self.spec.members.values().chain(of_resources).map(|member| &member.name)
    }

    pub fn maintenance_actor(&self) -> Actor {
        Actor { wanted: vec![], temporary_member: None, ..self.actor() }
    }

    /// A run that works on the members of every resource, as they are.
    pub fn maintenance(&self, env: &Arc<dyn Env>, stop: &CancellationToken) -> Reconciler {
        let observer = Observer::new(env.clone(), self.maintenance_actor());
        Reconciler::with_observer(Arc::new(observer), Mode::Maintenance, stop)
    }

    pub fn actor(&self) -> Actor {
        let mut actor = Actor::as_applied(&self.spec).remembering(self.record.as_ref());
        actor.host_keys.extend(self.members.iter().flat_map(|(_, private_state)| private_state.host_keys.clone()));
        actor
    }

    /// A hash that changes with each apply, but not with a refresh.
    pub fn digest(&self) -> String {
        let members: Vec<_> = self
            .members
            .iter()
            .map(|(spec, private_state)| (spec, &private_state.member, private_state.applied))
            .collect();
        crate::support::stamp(crate::support::json(&(&self.spec, self.applied, members, &self.client_certificates)))
    }
}
