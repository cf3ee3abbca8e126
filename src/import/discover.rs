//! From one member's host, finds the others, their containers and their files.

use super::assemble::assemble;
use super::external_managers::refuse_if_managed;
use super::settings::Settings;
use super::{Imported, adopt};
use crate::cluster::Actor;
use crate::cluster::config::placement::is_local;
use crate::cluster::config::{Member, Spec, flags, labels};
use crate::cluster::observer::{ConnectOptions, ETCD_TIMEOUT};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::record::{Owner, Record};
use crate::compat::fleet::{HostedContainer, Seen};
use crate::env::{Network, SystemEnv};
use crate::etcd::{ConnectionFailure, Peer, Url};
use crate::pki::PrivateKey;
use crate::runtime::docker::{Docker, DockerHosts};
use crate::runtime::{HostFiles, InspectedContainer, Runtime, file_name};
use crate::ssh::{Route, Ssh};
use crate::support::{UserError, all_ok, join, json, now, stamp};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;
use tokio::time::timeout;

/// Where an import starts: a host, and optionally the name of a container on it.
pub struct Origin {
    pub route: Route,
    pub container: Option<String>,
}

impl Origin {
    pub fn parse(id: &str) -> Result<Self, UserError> {
        let (target, container) =
            id.trim().split_once('/').map_or((id.trim(), None), |(target, name)| (target, Some(name.to_owned())));
        let malformed = || {
            UserError::new(
                "The import ID is malformed",
                format!("{id:?} is not of the form [user@]host[:port][/container]."),
            )
        };
        let ssh = Ssh::parse_target(target).ok_or_else(malformed)?;
        let local = ssh.address.as_deref().is_some_and(is_local) && ssh.user.is_none() && ssh.port.is_none();
        Ok(Self { route: if local { Route::default() } else { Route::over(ssh) }, container })
    }
}

struct Discovered {
    member: Member,
    settings: Settings,
    found: InspectedContainer,
    record: Option<Record>,
    token_key: Option<PrivateKey>,
}

/// Asks the member at `origin` for the member list, and then finds every member's container.
pub async fn cluster(env: &SystemEnv, origin: Origin) -> Result<Imported> {
    let hosts = env.docker_hosts(Default::default());
    let docker = hosts.get(&origin.route);
    let mut etcd_containers = etcd_containers(&docker).await?;
    etcd_containers.retain(|found| origin.container.as_ref().is_none_or(|name| found.config.name == *name));
    let first = match &etcd_containers[..] {
        [only] => examine(&docker, only).await?,
        [] => bail!("{}", no_container(&origin.route)),
        several => bail!(
            "{} runs several etcd containers. Add one to the ID, after a slash: {}",
            origin.route,
            join(several.iter().map(|found| &found.config.name), ", ")
        ),
    };
    let (cluster_id, member_list) = read_member_list(&hosts, &first)
        .await
        .with_context(|| format!("cannot ask {} for its member list", first.member.name))?;
    let all = all_ok(member_list.iter().map(async |peer| {
        let found = find_member(&hosts, &first, peer).await;
        found.with_context(|| format!("{} at {}", peer.label(), peer.peer_url))
    }))
    .await?;

    let record = all.iter().filter_map(|discovered| discovered.record.clone()).max_by_key(Record::age);
    // etcd's cluster ID is not enough for a new incarnation: the same data may have been imported, and destroyed,
    // before.
    let containers: BTreeSet<_> = all.iter().map(|discovered| &discovered.found.id).collect();
    let new_incarnation = stamp(json(&(cluster_id, containers)))[..16].to_owned();
    let incarnation = record.as_ref().map_or(new_incarnation, |record| record.incarnation.clone());
    let token_key = all.iter().find_map(|discovered| discovered.token_key.clone());
    let mut spec =
        assemble(incarnation, all.into_iter().map(|discovered| (discovered.member, discovered.settings)).collect());
    ensure!(spec.members.len() == member_list.len(), "two members have the same name. Rename one first");
    spec.defaults.pinned.token_key = token_key;
    spec.remember_hosts(hosts.host_keys());
    let Some(record) = record else { return Ok(Imported { spec, apart: Default::default(), record: None }) };
    (spec.name, spec.next_index) = (record.name.clone(), record.next_index);
    let apart = spec
        .members
        .extract_if(.., |_, member| record.entry(&member.key()).is_some_and(|entry| entry.owner != Owner::Cluster))
        .collect();
    Ok(Imported { spec, apart, record: Some(record) })
}

fn no_container(route: &Route) -> String {
    format!(
        "no such etcd container runs in Docker on {route}. Start it if it is stopped. An etcd that systemd or a kubelet runs cannot be imported"
    )
}

async fn etcd_containers(docker: &Docker) -> Result<Vec<InspectedContainer>> {
    docker.reach().await?;
    let runs_etcd = |command: &str| {
        command.split_whitespace().any(|word| file_name(word.trim_matches(['\'', '"'])) == Some("etcd"))
    };
    let listed = docker.list().await?;
    let found = all_ok(
        listed
            .iter()
            .filter(|listed| listed.running && runs_etcd(&listed.command))
            .map(|listed| docker.inspect(&listed.id)),
    );
    Ok(found.await?.into_iter().flatten().collect())
}

/// Finds the container of one entry in etcd's member list, on the host that its peer URL names.
async fn find_member(hosts: &DockerHosts, first: &Discovered, peer: &Peer) -> Result<Discovered> {
    ensure!(
        !peer.name.is_empty() && !peer.learner,
        "it has not finished joining. Promote or remove it with etcdctl first"
    );
    ensure!(
        !peer.peer_url.contains(','),
        "it has several peer URLs, and the provider supports only one. Use `etcdctl member update` first"
    );
    let url = Url::parse(&peer.peer_url).context("its peer URL has no port")?;
    let entry =
        first.record.iter().flat_map(|record| &record.entries).find(|entry| entry.key.peer_url == peer.peer_url);
    let address = entry.and_then(|entry| entry.route.ssh.as_ref()?.address.clone()).unwrap_or(url.host.clone());
    let route = match first.member.route.ssh.clone() {
        _ if url.host == first.member.peer.address || is_local(&url.host) => first.member.route.clone(),
        ssh => Route::over(Ssh { address: Some(address), ..ssh.unwrap_or_default() }),
    };
    let docker = hosts.get(&route);
    let mut last_error = None;
    for found in etcd_containers(&docker).await? {
        match settings_of(&docker, &found).await {
            Ok(settings) if settings.flags.get("name").map_or("default", String::as_str) == peer.name => {
                let mut discovered = examine(&docker, &found).await?;
                // The flag counts at the first start only; the member list has the URL that is in use.
                let same_port = discovered.member.peer.port == url.port
                    || !settings.flags.contains_key("initial-advertise-peer-urls");
                if same_port {
                    (discovered.member.peer.address, discovered.member.peer.port) = (url.host, url.port);
                    return Ok(discovered);
                }
            }
            Ok(_) => {}
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error.unwrap_or_else(|| anyhow::anyhow!(no_container(&route))))
}

async fn settings_of(docker: &Docker, found: &InspectedContainer) -> Result<Settings> {
    let container = crate::runtime::Container { env: docker.as_configured(found).await?.env, ..found.config.clone() };
    let settings = Settings::new(&container, None)?;
    let Some(inside) = settings.config_file() else { return Ok(settings) };
    let (path, _) =
        container.host_path(inside).with_context(|| format!("its configuration file {inside} is not on a mount"))?;
    let file = files(docker, found).read_file(&path).await?.with_context(|| format!("{path} cannot be read"))?;
    Settings::new(&container, Some(&file.text()))
}

/// Reads a container's settings, certificates and record, and describes it as a member.
async fn examine(docker: &Docker, found: &InspectedContainer) -> Result<Discovered> {
    let (files, container) = (files(docker, found), &found.config);
    refuse_if_managed(&*files, found).await?;
    let settings = settings_of(docker, found).await?;
    let mut hosted = HostedContainer {
        route: docker.route().clone(),
        container: container.clone(),
        files: Default::default(),
        status: Seen::of(Some(found)),
    };
    for path in adopt::paths(container, &settings)?.files.into_values() {
        if !hosted.files.contains_key(&path) {
            hosted.files.extend(files.read_file(&path).await?.map(|file| (path, file.text())));
        }
    }
    let mut member = adopt::member(&hosted, &settings, "")?;
    ensure!(
        crate::cluster::config::is_name(&member.name),
        "its name {:?} cannot be a directory's. Restart it with a plain --name first",
        member.name
    );
    let config_dir = files.read_directory(&member.key().config_dir()).await?;
    let belongs_to_container = |record: &Record| {
        let recorded = record.entries.iter().any(|entry| entry.paths.container == container.name)
            && record.phase == crate::cluster::record::Phase::Live;
        container.labels.get(labels::INCARNATION).map_or(recorded, |label| *label == record.incarnation)
    };
    let record = Record::read(&config_dir)?.filter(belongs_to_container);
    if let Some(entry) = record.iter().flat_map(|record| &record.entries).find(|entry| entry.data() == member.data_dir)
    {
        member = adopt::member(&hosted, &settings, &entry.data_path)?;
    }
    let uses_provider_token_key =
        settings.flags.get(flags::TOKEN).is_some_and(|token| token.contains(&member.token_path()));
    let token_key = config_dir
        .get("token.key")
        .filter(|_| uses_provider_token_key)
        .and_then(|file| PrivateKey::parse(&file.text()).ok());
    Ok(Discovered { member: adopt::with_current_hash(member), settings, found: found.clone(), record, token_key })
}

fn files(docker: &Docker, found: &InspectedContainer) -> Box<dyn HostFiles> {
    docker.files(docker.helper(&found.config.name, &found.image_id), Some(found))
}

/// Gives the cluster's ID and its member list.
async fn read_member_list(network: &dyn Network, first: &Discovered) -> Result<(u64, Vec<Peer>)> {
    let member = &first.member;
    let actor = Actor::as_applied(&Spec { members: [(member.name.clone(), member.clone())].into(), ..Spec::default() });
    let inspection = Inspection { container: Some(first.found.clone()), ..Inspection::empty(&actor.entry_for(member)) };
    let mut options = ConnectOptions::new(&actor, &inspection, now());
    options.logins.extend(member.identities().cloned());
    options.anchors.extend(member.identities().map(|identity| identity.certificate().clone()));
    let asked = async { options.open(network).await?.status(ETCD_TIMEOUT).await };
    match timeout(ETCD_TIMEOUT * 3, asked).await.context("it does not answer")? {
        Ok((status, member_list)) => Ok((status.cluster_id, member_list.context("it has no quorum")?)),
        Err(error) if error.downcast_ref() == Some(&ConnectionFailure::PermissionDenied) => {
            Err(error.context("auth is on, so grant the role root to the user that its certificate's CN names"))
        }
        Err(error) => Err(error),
    }
}
