//! Gets a snapshot out of a member that has lost its quorum.

use super::Reconciler;
use super::member_host::{MemberHost, log_excerpt};
use super::poller::Poller;
use super::restore::{SCRATCH, empty_provider_subdirs};
use crate::cluster::config::{Endpoint, StartOptions, flags};
use crate::cluster::observer::{ETCD_TIMEOUT, Observer};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::{LeafCertificates, restore};
use crate::cluster::record::{Entry, PROVIDER_DIR};
use crate::env::SnapshotFile;
use crate::etcd::{Etcd, Url};
use crate::runtime::parent_and_name;
use crate::runtime::{Container, InspectedContainer, Mount};
use crate::support::boxed;
use anyhow::{Context, Result, bail, ensure};
use std::time::Duration;
use tokio::time::timeout;

const START_TIMEOUT: Duration = Duration::from_secs(600);
/// Below the copy of the data, for a WAL that lay elsewhere.
const WAL_COPY: &str = "separate-wal";

/// A survivor that still answers has applied all that it knows to be committed. One that was restarted answers nothing
/// without a quorum, so a copy of its data is run with `--force-new-cluster`, where only the provider can reach it.
#[boxed]
pub(super) async fn snapshot_of_survivor(
    run: &Reconciler,
    inventory: &Inventory,
    name: &str,
) -> Result<Box<dyn SnapshotFile>> {
    let (observer, survivor) = (&run.observer, find_survivor(&run.observer, inventory, name).await?);
    let key = &survivor.entry.key;
    if let Some(etcd) = observer.connections.get(&key.peer_url).filter(|_| inventory.status_of(&survivor).is_some()) {
        return observer.env.take_snapshot(&etcd).await;
    }
    let host = MemberHost::new(run, inventory, &survivor);
    if let Some(member) = host.setup.source_of(LeafCertificates::Former) {
        host.write(&host.setup.files(&member.trust(observer.env.now()), LeafCertificates::Former), None).await?;
    }
    let (files, copy) = (host.files(None), format!("{}/{PROVIDER_DIR}/{SCRATCH}", key.data_dir));
    let container = cluster_of_one(&host, &copy)
        .with_context(|| format!("{name} has no container. Apply its resource first, or name another survivor"))?;
    if let Some(old) = &survivor.container {
        host.runtime.stop(&old.id, Duration::from_secs(2)).await?;
    }
    empty_provider_subdirs(&*files, &key.data_dir, &[SCRATCH]).await?;
    files.copy(&format!("{}/member", survivor.entry.data()), &copy).await?;

    if let Some(wal) = survivor.entry.separate_wal() {
        files.copy(&wal, &format!("{copy}/{WAL_COPY}")).await?;
    }
    let id = host.runtime.create_once(&container).await?;
    tracing::info!("{}: run a copy of {name} by itself", inventory.record.name);
    let take = async {
        host.runtime.start(&id).await?;
        match await_service(&host, &id).await {
            Ok(etcd) => observer.env.take_snapshot(&etcd).await,
            Err(error) => {
                let log = log_excerpt(&*host.runtime, &id, key).await;
                bail!("{name} does not start by itself: {error:#}{log}")
            }
        }
    };
    let snapshot = take.await;
    host.runtime.remove(&id).await?;
    empty_provider_subdirs(&*files, &key.data_dir, &[SCRATCH]).await?;
    snapshot
}

async fn find_survivor(observer: &Observer, inventory: &Inventory, name: &str) -> Result<Inspection> {
    if let Some(survivor) = restore::survivor(inventory, name) {
        return Ok(survivor.clone());
    }
    let (old, new) = restore::readdressed_survivor(inventory, name)?;
    let container = observer.runtime(&new.entry).inspect(&old.paths.container).await?;
    Ok(Inspection { entry: Entry { data_path: old.data_path.clone(), ..new.entry.clone() }, container, ..new.clone() })
}

/// The survivor's container on the data in `copy`, with ports on loopback that no client and no old peer knows.
fn cluster_of_one(host: &MemberHost, copy: &str) -> Option<Container> {
    let (observer, entry) = (&host.run.observer, host.entry);
    let current = host.setup.inspection.container.as_ref().map(|container| &container.config);
    let described = host.setup.source_of(LeafCertificates::Former);
    let outline =
        described.map(|member| member.outline(&observer.actor.spec.defaults.pinned, &member.trust(observer.env.now())));
    let template =
        outline.filter(|outline| current.is_some() || entry.runtimes.contains(outline.runtime)).or(current.cloned())?;
    // The data was written by the program that last ran, whatever the state says.
    let program = current.filter(|current| !current.image.is_empty()).unwrap_or(&template);
    let entrypoint = if program.runtime == template.runtime && !program.runtime.is_systemd() {
        &template.entrypoint
    } else {
        &program.entrypoint
    };
    let (args, mut mounts) = (&template.args, template.mounts.clone());
    let loopback = |url: &str| {
        let Url { port, plain, .. } = Url::parse(url)?;
        Some(Endpoint { address: "127.0.0.1".into(), port, plain, ..Endpoint::default() }.on_spare_port().url())
    };
    let (client_url, peer_url) = (loopback(&entry.client_url)?, loopback(&entry.key.peer_url)?);
    let mut settings = flags::parse(args);
    settings.extend(flags::URLS.map(String::from).into_iter().zip([client_url.clone(), peer_url, client_url]));
    settings.extend([("data-dir".into(), "/copy".into()), ("force-new-cluster".into(), "true".into())]);
    for flag in [flags::WAL_DIR, flags::METRICS_URLS].into_iter().chain(flags::REVOCATION_LISTS) {
        settings.remove(flag);
    }
    settings.extend(
        entry
            .separate_wal()
            .map(|wal| (flags::WAL_DIR.into(), format!("/copy/{WAL_COPY}/{}", parent_and_name(&wal).1))),
    );
    mounts.retain(|mount| !mount.target.starts_with(StartOptions::GUARD));
    mounts.push(Mount::bind(copy, "/copy"));
    Some(Container {
        runtime: program.runtime,
        image: program.image.clone(),
        entrypoint: entrypoint.clone(),
        unset_env: template.unset_env.clone(),
        args: flags::print(&settings),
        mounts,
        network_mode: Some("host".into()),
        ..observer.helper(&entry.key).container()
    })
}

async fn await_service(host: &MemberHost<'_>, id: &str) -> Result<Etcd> {
    let (observer, mut poller) = (&host.run.observer, Poller::default());
    loop {
        let container = host.runtime.inspect(id).await?.filter(InspectedContainer::is_running).context("it exited")?;
        let mut options =
            observer.connect_options(&Inspection { container: Some(container), ..host.setup.inspection.clone() });
        options.urls.truncate(1);
        if let Ok(Ok(etcd)) = timeout(ETCD_TIMEOUT, options.open(&*observer.network)).await
            && etcd.status(ETCD_TIMEOUT).await.is_ok_and(|(status, _)| status.serving)
        {
            return Ok(etcd);
        }
        ensure!(
            poller.wait("the survivor to serve", &host.run.interruption.stop).await? < START_TIMEOUT,
            "it does not serve"
        );
    }
}
