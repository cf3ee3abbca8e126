//! From one member's host, finds the others, their containers and their files.

use super::assemble::assemble;
use super::external_managers::{KUBEADM_MANIFEST, kubelet_refusal, refuse_if_managed};
use super::running::{self, RunningEtcd};
use super::settings::Settings;
use super::{Imported, adopt};
use crate::cluster::Actor;
use crate::cluster::config::placement::is_local;
use crate::cluster::config::{ClusterKeys, KeyStorage, Member, Spec, flags, labels};
use crate::cluster::observer::{ConnectOptions, ETCD_TIMEOUT};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::record::{KeyFile, Owner, Record};
use crate::compat::hosted_containers::{ContainerStatus, HostedContainer};
use crate::env::{Env, Network, SystemEnv};
use crate::etcd::{ConnectionFailure, Peer, Url};
use crate::pki::{Chain, Identity, PrivateKey};
use crate::runtime::{HostRuntimes, InspectedContainer, RuntimeKind};
use crate::ssh::{Route, Ssh};
use crate::support::{UserError, all_ok, join, json, now, stamp};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::BTreeSet;
use tokio::time::timeout;

/// Where an import starts: a host, and optionally the name of a container or unit on it.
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
                format!("{id:?} is not of the form [user@]host[:port][/container or unit]."),
            )
        };
        let ssh = Ssh::parse_target(target).ok_or_else(malformed)?;
        let local = ssh.address.as_deref().is_some_and(is_local) && ssh.user.is_none() && ssh.port.is_none();
        Ok(Self {
            route: if local { Route { follows_docker_context: true, ..Route::default() } } else { Route::over(ssh) },
            container,
        })
    }
}

struct Discovered {
    member: Member,
    /// Set where the clients have a CA of their own.
    client_tls: Option<adopt::ClientTls>,
    settings: Settings,
    found: InspectedContainer,
    record: Option<Record>,
    token_key: Option<PrivateKey>,
    /// Set if its host has a key file that is not sealed.
    cluster_keys: Option<ClusterKeys>,
}

/// Asks the member at `origin` for the member list, and then finds every member's container.
pub async fn cluster(env: &SystemEnv, origin: Origin) -> Result<Imported> {
    let hosts = env.runtimes(Default::default());

    let first = match &search(&hosts, &origin.route, Wanted::Named(origin.container.as_deref())).await?[..] {
        [only] => examine(only).await?,
        several => bail!(
            "{} runs etcd several times. Add one of these to the ID, after a slash: {}",
            origin.route,
            join(several.iter().map(|etcd| &etcd.found.config.name), ", ")
        ),
    };
    let (cluster_id, member_list) = read_member_list(&*env.network(hosts.hosts.keys()), &first)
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
    // A unit's ID is only its name, so its current run counts too.
    let id_of = |found: &InspectedContainer| {
        if found.config.runtime.is_systemd() { format!("{}{}", found.id, found.started_at) } else { found.id.clone() }
    };
    let containers: BTreeSet<_> = all.iter().map(|discovered| id_of(&discovered.found)).collect();
    let new_incarnation = stamp(json(&(cluster_id, containers)))[..16].to_owned();
    let incarnation = record.as_ref().map_or(new_incarnation, |record| record.incarnation.clone());
    let token_key = all.iter().find_map(|discovered| discovered.token_key.clone());
    let key_files: Vec<_> = all.iter().filter_map(|discovered| discovered.cluster_keys.clone()).collect();
    let mut spec =
        assemble(incarnation, all.into_iter().map(|discovered| (discovered.member, discovered.settings)).collect());
    ensure!(spec.members.len() == member_list.len(), "two members have the same name. Rename one first");
    spec.defaults.pinned.token_key = token_key;
    if record.as_ref().is_some_and(|record| record.has_key_files) {
        take_keys_from(&mut spec, key_files);
    }
    spec.defaults.pinned.client_cas = first.client_tls.map(|tls| tls.cas);
    spec.remember_hosts(hosts.hosts.keys());
    let Some(record) = record else { return Ok(Imported { spec, member_resources: Default::default(), record: None }) };
    (spec.name, spec.next_index) = (record.name.clone(), record.next_index);
    let member_resources = spec
        .members
        .extract_if(.., |_, member| record.entry(&member.key()).is_some_and(|entry| entry.owner != Owner::Cluster))
        .collect();
    Ok(Imported { spec, member_resources, record: Some(record) })
}

/// Takes the CA that has signed the first member's certificate, since a key file may have earlier ones too.
fn take_keys_from(spec: &mut Spec, key_files: Vec<ClusterKeys>) {
    let mut keys = ClusterKeys::default();
    key_files.into_iter().for_each(|file| keys.merge(file));
    let (authority, shown) = (&mut spec.authority, spec.members.values().flat_map(Member::identities).next());
    let in_use = authority.ca.iter().flat_map(|bundle| bundle.iter());
    let in_use = in_use
        .filter(|ca| shown.is_some_and(|shown| shown.certificate().signed_by(ca)))
        .max_by_key(|ca| ca.not_after)
        .cloned();
    authority.store_keys_in(KeyStorage::Hosts);
    spec.defaults.pinned.token_key = spec.defaults.pinned.token_key.take().or(keys.token_key);
    let Some(in_use) = in_use else { return };
    match keys.cas.into_iter().find(|ca| in_use.belongs_to(&ca.identity.key)) {
        Some(ca) => {
            (authority.own, authority.generation, authority.replaces) = (ca.own, ca.generation, ca.replaces);
            authority.signer = Identity::new(in_use.into(), ca.identity.key);
            authority.ca =
                authority.signer.as_ref().filter(|_| ca.own).map(|own| own.chain.clone()).or(authority.ca.take());
            let served = spec.members.values().filter_map(|member| member.server.identity.as_ref());
            let mut cross_signed = served.filter_map(|identity| Chain::of(identity.chain.iter().skip(1).cloned()));
            authority.cross_signed = cross_signed.next().filter(|_| ca.own);
        }
        None => authority.root = keys.roots.into_iter().find(|root| root.chain.leads_to(&in_use)),
    }
}

enum Wanted<'a> {
    /// By the name of its container or unit. None stands for any.
    Named(Option<&'a str>),
    Member {
        name: &'a str,
        peer_port: u16,
    },
}

impl Wanted<'_> {
    async fn matches(&self, etcd: &RunningEtcd) -> Result<bool> {
        match *self {
            Self::Named(name) => Ok(name.is_none_or(|name| etcd.is_named(name))),
            Self::Member { name, peer_port } => {
                let settings = etcd.settings().await?;
                // The flag counts at the first start only, and the member list has the address that is in use.
                let advertised = settings
                    .flags
                    .get("initial-advertise-peer-urls")
                    .and_then(|urls| Url::parse(urls.split(',').next()?));
                Ok(settings.name() == name && advertised.is_none_or(|advertised| advertised.port == peer_port))
            }
        }
    }
}

/// The matches in the first runtime that has any. Most hosts lack some runtime, so that is an error only if none has.
async fn search(hosts: &HostRuntimes, route: &Route, wanted: Wanted<'_>) -> Result<Vec<RunningEtcd>> {
    hosts.hosts.get(route).reach().await?;
    let (mut causes, mut unreadable) = (String::new(), None);
    for kind in RuntimeKind::ALL {
        let running = running::on_host(hosts, route, kind).await;
        let mut found = vec![];
        for etcd in running.map_err(|error| causes += &format!("\n{kind}: {error:#}")).unwrap_or_default() {
            match wanted.matches(&etcd).await {
                Ok(is_match) => found.extend(is_match.then_some(etcd)),
                Err(error) => unreadable = Some(error),
            }
        }
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let files = hosts.open(route, RuntimeKind::Systemd).files(hosts.docker(route).helper("", ""), None);
    if files.exists(KUBEADM_MANIFEST).await.unwrap_or(false) {
        bail!(kubelet_refusal(&format!("etcd on {route}")));
    }
    Err(unreadable.unwrap_or_else(|| {
        anyhow!("no such etcd runs under Docker, Podman or systemd on {route}. Start it if it is stopped.{causes}")
    }))
}

/// Finds the container of one entry in etcd's member list, on the host that its peer URL names.
async fn find_member(hosts: &HostRuntimes, first: &Discovered, peer: &Peer) -> Result<Discovered> {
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
    let mut discovered =
        examine(&search(hosts, &route, Wanted::Member { name: &peer.name, peer_port: url.port }).await?[0]).await?;
    (discovered.member.peer.address, discovered.member.peer.port) = (url.host, url.port);
    Ok(discovered)
}

/// Reads a container's settings, certificates and record, and describes it as a member.
async fn examine(etcd: &RunningEtcd) -> Result<Discovered> {
    let (files, found) = (etcd.files(), &etcd.found);
    refuse_if_managed(&*files, found).await?;
    let settings = etcd.settings().await?;
    let container = &etcd.container(&settings).await?;
    let mut hosted = HostedContainer {
        route: etcd.runtime.route().clone(),
        container: container.clone(),
        files: Default::default(),
        status: ContainerStatus::of(Some(found)),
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
        entry.key.wal_dir.iter().for_each(|wal_dir| adopt::use_wal_dir(&mut member, wal_dir));
    }
    member.limits = found.config.limits;
    let uses_provider_token_key =
        settings.flags.get(flags::TOKEN).is_some_and(|token| token.contains(&member.token_path()));
    let token_key = config_dir
        .get("token.key")
        .filter(|_| uses_provider_token_key)
        .and_then(|file| PrivateKey::parse(&file.text()).ok());
    if let Some(as_imported) = &mut member.as_imported {
        as_imported.version = etcd.version().await?;
    }
    let mut cluster_keys = None;
    if let Some(record) = record.as_ref().filter(|record| record.has_key_files) {
        let file = files.read_file(&KeyFile::path(&member.key())).await?;
        cluster_keys = file.and_then(|file| KeyFile::parse(&file, &record.incarnation)?.open(&Spec::default()));
    }
    Ok(Discovered {
        cluster_keys,
        client_tls: adopt::separate_client_tls(&hosted, &settings)?,
        member: adopt::with_current_hash(member),
        settings,
        found: found.clone(),
        record,
        token_key,
    })
}

/// Gives the cluster's ID and its member list.
async fn read_member_list(network: &dyn Network, first: &Discovered) -> Result<(u64, Vec<Peer>)> {
    let member = &first.member;
    let actor = Actor::as_applied(&Spec { members: [(member.name.clone(), member.clone())].into(), ..Spec::default() });
    let inspection = Inspection { container: Some(first.found.clone()), ..Inspection::empty(&actor.entry_for(member)) };
    let from_hosts: Vec<_> = first.cluster_keys.iter().flat_map(ClusterKeys::identities).cloned().collect();
    let mut options = ConnectOptions::new(&actor, &inspection, &from_hosts, now());
    let identities = || first.client_tls.iter().map(|tls| &tls.server).chain(member.identities());
    options.logins.extend(identities().cloned());
    options.anchors.extend(identities().map(|identity| identity.certificate().clone()));
    let asked = async { options.open(network).await?.status(ETCD_TIMEOUT).await };
    match timeout(ETCD_TIMEOUT * 3, asked).await.context("it does not answer")? {
        Ok((status, member_list)) => Ok((status.cluster_id, member_list.context("it has no quorum")?)),
        Err(error) if error.downcast_ref() == Some(&ConnectionFailure::PermissionDenied) => {
            Err(error.context("auth is on, so grant the role root to the user that its certificate's CN names"))
        }
        Err(error) => Err(error),
    }
}
