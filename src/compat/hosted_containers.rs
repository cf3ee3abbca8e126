//! Plain containers with their files, across hosts: what `flexkube_containers` manages.

use crate::runtime::docker::Docker;
use crate::runtime::{
    Container, File, GRACEFUL_STOP, Helper, InspectedContainer, Item, Mount, NoImage, RunState, Runtime,
    parent_and_name,
};
use crate::runtime::{HostRuntimes, ImageSource};
use crate::ssh::{HostError, Route};
use crate::support::{UserError, all_ok, json, stamp};
use anyhow::{Context, Result};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// These labels say which resource created a container and from which settings, so that a container left by a killed
/// apply is recognised.
const OWNER_LABEL: &str = "io.flexkube.owner";
const ORIGIN_LABEL: &str = "io.flexkube.container";
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

pub type HostedContainers = BTreeMap<String, HostedContainer>;

/// A container on a host, wanted or as last seen.
#[derive(Clone, Default, PartialEq)]
pub struct HostedContainer {
    pub route: Route,
    pub container: Container,
    /// By path on the host.
    pub files: BTreeMap<String, String>,
    pub status: ContainerStatus,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    /// Empty if there is no container.
    pub id: String,
    pub status: String,
}

impl ContainerStatus {
    pub fn of(found: Option<&InspectedContainer>) -> Self {
        let gone = Self { id: String::new(), status: "gone".into() };
        found.map_or(gone, |found| Self { id: found.id.clone(), status: found.status_text.clone() })
    }
}

impl HostedContainer {
    /// Whether the container runs and needs no change. SSH settings are not compared.
    pub fn is_settled_as(&self, wanted: &Self) -> bool {
        self.status.status == "running" && !self.needs_recreating_as(wanted) && self.files == wanted.files
    }

    fn needs_recreating_as(&self, wanted: &Self) -> bool {
        self.route.engine_id() != wanted.route.engine_id() || self.hash() != wanted.hash()
    }

    fn hash(&self) -> String {
        let mut container = self.container.clone();
        container.mounts = container.mounts.iter().map(Mount::normal).collect();
        container.mounts.sort();
        container.ports.sort();
        stamp(json(&container))
    }

    fn helper(&self, docker: &Docker) -> Helper {
        docker.helper(&self.container.name, &self.container.image)
    }

    /// Leaves out the environment, which may hold secrets that a hash would let others guess.
    fn labels(&self, owner: &str, key: &str) -> BTreeMap<String, String> {
        let origin = stamp(json(&(key, &self.container.name, &self.container.image, &self.container.args)));
        [(OWNER_LABEL.into(), owner.into()), (ORIGIN_LABEL.into(), origin)].into()
    }
}

/// Reads the containers and files back. Gives a note for each that could not be seen, and keeps it as it was.
pub async fn refresh(hosts: &HostRuntimes, existing: &mut HostedContainers) -> Vec<String> {
    let notes = existing.iter_mut().map(async |(key, hosted)| {
        match tokio::time::timeout(REFRESH_TIMEOUT, inspect(&hosts.docker(&hosted.route), hosted)).await {
            Ok(Ok(seen)) => *hosted = seen,
            Ok(Err(error)) => return Some(format!("{key} on {}: {error:#}", hosted.route)),
            Err(_) => return Some(format!("{key} on {}: no answer within 10 s", hosted.route)),
        }
        None
    });
    join_all(notes).await.into_iter().flatten().collect()
}

async fn inspect(docker: &Docker, hosted: &HostedContainer) -> Result<HostedContainer> {
    let found = if hosted.status.id.is_empty() { None } else { docker.inspect(&hosted.status.id).await? };
    let mut seen =
        HostedContainer { status: ContainerStatus::of(found.as_ref()), files: BTreeMap::new(), ..hosted.clone() };
    if let Some(found) = found.as_ref().filter(|found| !hosted.container.is_realised_by(&found.config)) {
        seen.container = docker.as_configured(found).await?;
    }
    if found.as_ref().is_some_and(|found| !found.restarts_itself) {
        seen.status.status = "altered".into();
    }
    let files = docker.files(hosted.helper(docker), found.as_ref());
    for path in hosted.files.keys() {
        match files.read_file(path).await {
            Err(error) if error.is::<NoImage>() => {}
            file => seen.files.extend(file?.map(|file| (path.clone(), file.text()))),
        }
    }
    Ok(seen)
}

pub async fn import(hosts: &HostRuntimes, route: Route, name: &str) -> Result<HostedContainer> {
    let docker = hosts.docker(&route);
    docker.reach().await?;
    let found = docker.inspect(name).await?.with_context(|| format!("{route} has no container {name}"))?;
    let container = docker.as_configured(&found).await?;
    anyhow::ensure!(
        !found.removes_itself,
        "{name} was started with --rm, so Docker cannot keep it running. Start it without"
    );
    let beyond_schema = container.mounts.iter().any(|mount| mount.volume.is_some() || mount.read_only)
        || container.ports.iter().any(|port| port.published.is_some());
    anyhow::ensure!(
        !beyond_schema,
        "{name} has a volume, a read-only mount or a port published under another number. flexkube_containers cannot \
         express those, and would drop them when it recreates the container"
    );
    Ok(HostedContainer { route, container, files: BTreeMap::new(), status: ContainerStatus::of(Some(&found)) })
}

/// The resources that made the containers which hold the wanted names, on the hosts that answer.
pub async fn holders(hosts: &HostRuntimes, wanted: &HostedContainers) -> Vec<String> {
    let holders = wanted.values().map(async |hosted| {
        let found = hosts.docker(&hosted.route).inspect(&hosted.container.name).await;
        found.ok()??.config.labels.remove(OWNER_LABEL)
    });
    join_all(holders).await.into_iter().flatten().collect()
}

/// Changes the containers in `existing` to those in `wanted`, and returns warnings. Even after a failure, `existing`
/// describes what exists.
pub async fn reconcile(
    hosts: &HostRuntimes,
    owner: &str,
    existing: &mut HostedContainers,
    wanted: &HostedContainers,
) -> Result<Vec<String>> {
    update_routes(hosts, existing, wanted).await?;
    let needs_change = |key: &String| !existing.get(key).is_some_and(|hosted| hosted.is_settled_as(&wanted[key]));
    let pending: Vec<_> = wanted.iter().filter(|(key, _)| needs_change(key)).collect();
    all_ok(pending.iter().map(|(key, hosted)| check_name_and_image(hosts, owner, existing, key, hosted))).await?;

    let notes = remove_unwanted(hosts, existing, wanted).await?;
    // All old containers go first, since new ones may take their names and ports.
    for (key, new) in &pending {
        if let Some(old) = existing.get_mut(*key).filter(|old| old.needs_recreating_as(new)) {
            stop_and_remove(&hosts.docker(&old.route), &old.status.id)
                .await
                .with_context(|| format!("cannot replace {key}"))?;
            old.status = ContainerStatus::of(None);
        }
    }
    for (key, hosted) in pending {
        create_and_start(&hosts.docker(&hosted.route), owner, key, hosted, existing)
            .await
            .with_context(|| format!("cannot run {key}"))?;
    }
    Ok(notes)
}

/// Takes the new SSH and Docker settings of each container that stays on the same machine.
async fn update_routes(hosts: &HostRuntimes, existing: &mut HostedContainers, wanted: &HostedContainers) -> Result<()> {
    for (key, hosted) in existing.iter_mut() {
        let Some(route) = wanted.get(key).map(|wanted| &wanted.route) else { continue };
        // Another address or port may lead to the same machine.
        let has_the_container = async {
            let docker = hosts.docker(route);
            docker.reach().await.with_context(|| format!("cannot reach the host of {key}"))?;
            anyhow::Ok(!hosted.status.id.is_empty() && docker.inspect(&hosted.status.id).await?.is_some())
        };
        if route.engine_id() == hosted.route.engine_id() || has_the_container.await? {
            hosted.route = route.clone();
        }
    }
    Ok(())
}

/// Removes the containers that are no longer wanted on their host. An unreachable host gives only a warning, unless
/// the whole resource is being destroyed.
async fn remove_unwanted(
    hosts: &HostRuntimes,
    existing: &mut HostedContainers,
    wanted: &HostedContainers,
) -> Result<Vec<String>> {
    let mut notes = vec![];
    let leaves_its_host = |(key, hosted): &(&String, &HostedContainer)| {
        wanted.get(*key).is_none_or(|new| hosted.route.engine_id() != new.route.engine_id())
    };
    for (key, hosted) in existing.clone().iter().filter(leaves_its_host) {
        let docker = hosts.docker(&hosted.route);
        let is_unreachable = |error: &anyhow::Error| !matches!(error.downcast_ref(), Some(HostError::Denied(_)));
        match docker.reach().await {
            Err(error) if is_unreachable(&error) && !wanted.is_empty() => {
                notes.push(format!("The container {} stays on {}: {error}.", hosted.container.name, hosted.route));
            }
            reached => {
                reached?;
                stop_and_remove(&docker, &hosted.status.id).await.with_context(|| format!("cannot remove {key}"))?;
            }
        }
        existing.remove(key);
    }
    Ok(notes)
}

async fn check_name_and_image(
    hosts: &HostRuntimes,
    owner: &str,
    existing: &HostedContainers,
    key: &str,
    hosted: &HostedContainer,
) -> Result<()> {
    let docker = hosts.docker(&hosted.route);
    docker.reach().await.with_context(|| format!("cannot reach the host of {key}"))?;
    if let Some(holder) = docker.inspect(&hosted.container.name).await?
        && !existing.values().any(|managed| managed.status.id == holder.id)
        && !(hosted.labels(owner, key).iter().all(|(name, value)| holder.config.labels.get(name) == Some(value))
            && hosted.container.is_realised_by(&holder.config))
    {
        let (name, host) = (&hosted.container.name, &hosted.route);
        let detail = format!(
            "{key}: a container that this resource does not manage has the name {name} on {host}. Import it, remove it, or choose another name."
        );
        return Err(UserError::new("The container's name is taken", detail).into());
    }
    docker
        .ensure_image(&ImageSource { name: hosted.container.image.clone(), ..ImageSource::default() })
        .await
        .map(drop)
        .with_context(|| key.to_owned())
}

async fn stop_and_remove(docker: &Docker, id: &str) -> Result<()> {
    if !id.is_empty() {
        docker.stop(id, GRACEFUL_STOP).await?;
        docker.remove(id).await?;
    }
    Ok(())
}

async fn create_and_start(
    docker: &Docker,
    resource: &str,
    key: &str,
    wanted: &HostedContainer,
    existing: &mut HostedContainers,
) -> Result<()> {
    let (files, owner) = (docker.files(wanted.helper(docker), None), wanted.container.owner());
    for leftover in docker.list().await?.iter().filter(|listed| wanted.helper(docker).is_leftover(listed)) {
        docker.remove(&leftover.id).await?;
    }
    for mount in wanted.container.mounts.iter().filter(|mount| mount.source.ends_with('/')) {
        files.ensure_directory(&mount.source, owner).await?;
    }
    for (path, content) in &wanted.files {
        if existing.get(key).filter(|old| old.container.owner() == owner).and_then(|old| old.files.get(path))
            != Some(content)
        {
            let (directory, name) = parent_and_name(path);
            files.write(directory, &[(name.into(), Item::File(File::private(content.as_str())))], owner).await?;
        }
    }
    // `check_name_and_image` has made sure that any container with this name belongs to this resource.
    let id = match docker.inspect(&wanted.container.name).await? {
        Some(found) => found.id,
        None => docker.create(&Container { labels: wanted.labels(resource, key), ..wanted.container.clone() }).await?,
    };
    let found = docker.inspect(&id).await?.context("the container was removed right after it was created")?;
    existing.insert(key.into(), HostedContainer { status: ContainerStatus::of(Some(&found)), ..wanted.clone() });
    if !found.restarts_itself {
        docker.keep_running(&id).await?;
    }
    if found.status != RunState::Running {
        docker.resume(&found).await?;
    }
    existing.insert(
        key.into(),
        HostedContainer { status: ContainerStatus::of(docker.inspect(&id).await?.as_ref()), ..wanted.clone() },
    );
    Ok(())
}
