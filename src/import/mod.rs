//! Imports a cluster that is already running, without changing anything on its hosts.

mod adopt;
mod assemble;
mod discover;
mod external_managers;
mod running;
mod settings;

pub use discover::Origin;

use crate::cluster::config::{Member, Spec};
use crate::cluster::record::Record;
use crate::compat::hosted_containers::HostedContainers;
use crate::compat::libflexkube;
use crate::env::SystemEnv;
use crate::etcd::ConnectionFailure;
use crate::pki::tree::Tree;
use crate::support::{ErrorKind, UserError, boxed, stamp, yaml};
use anyhow::{Context, Result, anyhow};
use assemble::assemble;
use std::collections::BTreeMap;
use std::path::Path;

const REFUSED: &str = "The cluster cannot be imported";

pub struct Imported {
    pub spec: Spec,
    /// The members that, according to the hosts' record, belong to `flexkube_etcd_member` resources.
    pub member_resources: BTreeMap<String, Member>,
    pub record: Option<Record>,
}

/// `id` is `[user@]host[:port][/container or unit]` or `file:<directory>`.
#[boxed]
pub async fn import(env: &SystemEnv, id: &str) -> Result<Imported> {
    let imported = match id.trim().strip_prefix("file:") {
        Some(directory) => from_directory(Path::new(directory)).map(|spec| Imported {
            spec,
            member_resources: BTreeMap::new(),
            record: None,
        }),
        None => discover::cluster(env, Origin::parse(id)?).await,
    };
    imported.map_err(|error| {
        let is_denied = error.downcast_ref() == Some(&ConnectionFailure::PermissionDenied);
        let kind = if is_denied { ErrorKind::PermissionDenied } else { ErrorKind::Other };
        UserError::new(REFUSED, format!("{error:#}.")).of_kind(kind).into()
    })
}

fn from_directory(directory: &Path) -> Result<Spec> {
    let read = |name: &str| {
        std::fs::read(directory.join(name))
            .map(|bytes| crate::support::decode_text(&bytes))
            .with_context(|| format!("cannot read {}", directory.join(name).display()))
    };
    let text = read("state.yaml")?;
    let state: serde_json::Value = yaml::parse(&text).map_err(|cause| anyhow!("state.yaml is not valid: {cause}"))?;
    let containers =
        state.pointer("/state/etcd").filter(|etcd| etcd.get("container").is_none()).unwrap_or(&state["state"]);
    let all_hosted =
        libflexkube::read(containers).map_err(|cause| anyhow!("state.yaml is not libflexkube's: {cause}"))?;
    let trees = [Ok(text), read("config.yaml")].into_iter().filter_map(|text| Tree::from_yaml(&text.ok()?).ok());
    let tree = trees
        .into_iter()
        .find(|tree| tree.slots.get(&crate::pki::tree::Slot::EtcdCa).is_some_and(|ca| ca.identity().is_some()));
    anyhow::ensure!(!all_hosted.is_empty(), "state.yaml has no etcd members");
    from_containers(&all_hosted, tree.as_ref(), &[])
}

/// From the containers that libflexkube or the Go provider recorded. Needs no host.
/// The flags in `configured` are not inherited, since the configuration has them and may remove them.
pub fn from_containers(all_hosted: &HostedContainers, tree: Option<&Tree>, configured: &[&str]) -> Result<Spec> {
    let mut members = vec![];
    for (key, hosted) in all_hosted {
        let settings = settings::Settings::new(&hosted.container, None).with_context(|| key.clone())?;
        let mut member = adopt::member(hosted, &settings, "").with_context(|| key.clone())?;
        if let Some(as_imported) = &mut member.as_imported {
            as_imported.flags.retain(|flag, _| !configured.contains(&flag.as_str()));
        }
        members.push((adopt::with_current_hash(member), settings));
    }
    let incarnation =
        stamp(crate::support::join(all_hosted.values().map(|hosted| &hosted.status.id), ","))[..16].to_owned();
    let mut spec = assemble(incarnation, members);
    spec.authority.learn_from(tree);
    Ok(spec)
}
