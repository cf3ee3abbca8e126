//! Asks the images for their versions, and prepares a change of the minor version.

use super::MemberChecks;
use crate::backup::Summary;
use crate::cluster::config::{Member, flags};
use crate::cluster::observer::Observer;
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::version;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::record::PROVIDER_DIR;
use crate::etcd::Version;
use crate::runtime::{Container, FileOwner, Mount};
use crate::support::{all_ok, boxed};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::timeout;

const TRIAL_RUN_TIMEOUT: Duration = Duration::from_secs(30);

/// `changing` are the members that get new containers, each with its image's ID. Gives the images' versions.
#[boxed]
pub(super) async fn check_versions(
    run: &Reconciler,
    inventory: &Inventory,
    changing: Vec<(&Member, String)>,
) -> Result<Vec<Version>> {
    let (observer, observation) = (&*run.observer, &inventory.observation);
    let mut trials = BTreeMap::new();
    for (member, image_id) in &changing {
        trials.entry((image_id, &member.args)).or_insert(*member);
    }
    let versions =
        all_ok(trials.iter().map(|((image_id, _), member)| version_of(observer, inventory, member, image_id))).await?;
    let oldest = match observation.statuses.values().map(|status| status.version).min() {
        None => version_of_the_data(observer, inventory, changing.iter().map(|(member, _)| *member).collect()).await?,
        oldest => oldest,
    };
    for (member, &new) in trials.values().zip(&versions) {
        let auth_is_on = match observer.any_serving(observation).filter(|_| version::depends_on_auth(oldest, new)) {
            Some(etcd) => etcd.auth_is_on().await?,
            None => false,
        };
        if let Some(warning) = version::check_change((&observer.actor, observation), member, (oldest, new), auth_is_on)?
        {
            run.warn(warning.summary, warning.detail);
        }
    }
    version::check_allowed_names(&observer.actor, observation, versions.iter().copied().min().or(oldest))?;
    if version::needs_v2_check(observation, &versions) {
        check_for_v2_data(run, inventory).await?;
    }
    let was_begun_blind = run.preflight.members == MemberChecks::DoneWithoutAnswers;
    if let Some(to) = version::upgrade_needing_snapshot(observation, &versions, was_begun_blind) {
        let saved = save_snapshot(run, inventory, to).await.context("Cannot leave a snapshot before the upgrade")?;
        saved.into_iter().for_each(|detail| run.warn("A snapshot was taken before the upgrade", detail));
    } else if let Some(to) = version::downgrade_needing_snapshot(observation, &versions) {
        let saved = save_snapshot(run, inventory, to).await.context("Cannot leave a snapshot before the downgrade")?;
        saved.into_iter().for_each(|detail| run.warn("A snapshot was taken before the downgrade", detail));
    }
    Ok(versions)
}

/// Each member has snapshots and a WAL of its own, so each is checked, with the tool of the version that it runs.
#[boxed]
async fn check_for_v2_data(run: &Reconciler, inventory: &Inventory) -> Result<()> {
    let observer = &run.observer;
    for Inspection { entry, .. } in inventory.serving_inspections() {
        let Some(member) = observer.actor.former_member(&entry.key) else { continue };
        let directories = [("data-dir", Some(entry.data())), (flags::WAL_DIR, entry.separate_wal())];
        let (mut args, mut mounts) = (vec!["check".to_owned(), "v2store".into()], vec![]);
        for (flag, directory) in directories.iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?))) {
            args.push(format!("--{flag}=/{flag}"));
            mounts.push(Mount { read_only: true, ..Mount::bind(directory, &format!("/{flag}")) });
        }
        let tool = Container { args, mounts, ..observer.tool_of(member, "etcdutl") };
        let finished = observer.runtime_of(member).run(&tool).await.with_context(|| member.name.clone())?;
        if let Some(warning) = version::read_v2_check(member, &finished)? {
            run.warn(warning.summary, warning.detail);
        }
    }
    Ok(())
}

async fn version_of_the_data(
    observer: &Observer,
    inventory: &Inventory,
    changing: Vec<&Member>,
) -> Result<Option<Version>> {
    let writers = version::members_that_wrote_the_data(&observer.actor, &inventory.record, &changing);
    let versions = writers.into_iter().map(async |old| {
        if observer.runtime_of(old).has_image(&old.image_source(&observer.actor.spec)).await? {
            version_of(observer, inventory, old, "").await.map(Some)
        } else {
            Ok(Version::of_tag(&old.image))
        }
    });
    Ok(all_ok(versions).await?.into_iter().flatten().min())
}

/// A tag may be wrong, so the image is asked.
#[boxed]
pub async fn version_of(
    observer: &Observer,
    inventory: &Inventory,
    member: &Member,
    image_id: &str,
) -> Result<Version> {
    let now = observer.env.now();
    if let Some(proven) = version::proven_version(&observer.actor, inventory, member, image_id, now) {
        return Ok(proven);
    }
    let outline = member.outline(&observer.actor.spec.defaults.pinned, &member.trust(now));
    let trial = Container {
        entrypoint: outline.entrypoint,
        unset_env: outline.unset_env,
        args: [outline.args, vec!["--version".into()]].concat(),
        ..observer.helper_of(member).container()
    };
    let finished = timeout(TRIAL_RUN_TIMEOUT, observer.runtime_of(member).run(&trial)).await;
    let finished = finished.context("`etcd --version` does not exit").and_then(|finished| finished);
    let finished =
        finished.with_context(|| format!("{}: the version of {} could not be checked", member.name, member.image))?;
    Ok(version::read_trial_run(member, &finished.output)?)
}

/// Says where the snapshot is. None if no member serves.
async fn save_snapshot(run: &Reconciler, inventory: &Inventory, to: Version) -> Result<Option<String>> {
    let observer = &run.observer;
    let source = inventory.observation.snapshot_source().and_then(|peer| observer.connections.get(&peer.peer_url));
    let Some(source) = source else { return Ok(None) };
    let stays = |inspection: &&Inspection| observer.actor.wanted_member(&inspection.entry.key).is_some();
    let entry = &inventory.serving_inspections().max_by_key(stays).context("no host can be reached")?.entry;
    let snapshot = observer.env.take_snapshot(&source).await?;
    let Summary { revision, size, sha256, .. } = snapshot.summary();
    let path = format!("{}/{PROVIDER_DIR}/before-{}.{}-revision-{revision}.db", entry.key.data_dir, to.0, to.1);
    let content = snapshot.read();
    observer.files(entry, None).write_stream(&path, *size, FileOwner::ROOT, content).await?;
    Ok(Some(format!("It is {path} on {}, with SHA-256 {sha256}. Delete it once you trust etcd {to}.", entry.route)))
}
