//! The flags that say where the Terraform state is, which of its clusters is meant, and how to reach the hosts.

mod cluster;
mod file;

pub use cluster::Cluster;

use crate::env::{Env, SystemEnv};
use crate::ssh::{Ssh, parse_private_key};
use crate::support::{Secret, decode_text, join};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;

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
    /// Use passwordless sudo, on hosts for which the state does not set `sudo`
    #[arg(long)]
    ssh_sudo: bool,
    /// An OpenSSH client configuration, for hosts whose `config_file` is not in the state
    #[arg(long, value_name = "FILE")]
    ssh_config_file: Option<String>,
}

fn bastion(text: &str) -> Result<Box<Ssh>, &'static str> {
    Ssh::parse_target(text.trim()).map(Box::new).ok_or("write [user@]host[:port]")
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
            sudo: self.ssh_sudo.then_some(true),
            config_file: self.ssh_config_file.clone(),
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
                console::strip_ansi_codes(&String::from_utf8_lossy(&output.stderr)).trim()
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
        file::clusters(state, self.cluster.as_ref())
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
