//! Checks all that can be checked before the first running member changes: clocks, images, versions, flags, mounts and
//! ports.

use super::Reconciler;
use crate::backup::Verified;
use crate::cluster::config::CONFIG_ROOT;
use crate::cluster::config::Member;
use crate::cluster::config::{MemberKey, flags};
use crate::cluster::observer::Observer;
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::ownership::ContainerOwnership;
use crate::cluster::planner::{Refusal, runtimes};
use crate::cluster::planner::{Step, clocks, ownership, version};
use crate::cluster::record::Entry;
use crate::cluster::record::PROVIDER_DIR;
use crate::etcd::Version;
use crate::runtime::FileOwner;
use crate::runtime::ImageSource;
use crate::runtime::{Container, Mount};
use crate::support::{UserError, all_ok, authority, boxed, is_unspecified};
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, timeout};

const TRIAL_RUN_TIMEOUT: Duration = Duration::from_secs(30);
/// After checks that took longer, the inventory is taken again.
pub(super) const NEGLIGIBLE: Duration = Duration::from_millis(250);

/// What a run has checked so far.
#[derive(Default)]
pub(super) struct Preflight {
    clocks_checked: bool,
    members: MemberChecks,
    /// Those that ran at the last check, and those that it found in the new images.
    versions: Option<Vec<Version>>,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum MemberChecks {
    #[default]
    NotDone,
    /// No member answered, so they are done again once one does.
    DoneWithoutAnswers,
    Done,
}

/// False if the checks took long enough for `inventory` to be out of date.
#[boxed]
pub(super) async fn before_steps(run: &mut Reconciler, inventory: &Inventory, steps: &[Step]) -> Result<bool> {
    if steps.iter().any(|step| step.needs_preflight() || matches!(step, Step::Write { .. })) {
        check_clocks(run, inventory)?;
    }
    let makes_container = |step: &&Step| matches!(step, Step::Recreate { .. } | Step::Restart { .. });
    let in_hand: Vec<_> = steps.iter().filter(makes_container).filter_map(Step::key).collect();
    if steps.iter().any(Step::needs_preflight) && announce_runtimes(run, inventory, &in_hand).await? {
        return Ok(false);
    }
    let observation = &inventory.observation;
    let possible = if observation.statuses.is_empty() { MemberChecks::DoneWithoutAnswers } else { MemberChecks::Done };
    let is_outdated =
        run.preflight.versions.as_ref().is_some_and(|checked| version::has_moved_on(observation, checked));
    if run.preflight.members >= possible && !is_outdated || !steps.iter().any(Step::needs_preflight) {
        return Ok(true);
    }
    let started = Instant::now();
    run.lock.announce_candidates(inventory).await?;
    let actor = &run.observer.actor;
    let changing = version::changing_members(actor, observation);
    changing.iter().try_for_each(|member| version::check_quota(actor, observation, member))?;
    let images = all_ok(changing.iter().map(|member| check_host(&run.observer, inventory, member))).await?;
    let new = check_versions(run, inventory, changing.into_iter().zip(images).collect()).await?;
    run.preflight.members = possible;
    run.preflight.versions = Some(observation.statuses.values().map(|status| status.version).chain(new).collect());
    Ok(started.elapsed() < NEGLIGIBLE)
}

/// Gives whether the record has changed. A runtime that does not answer must not get into it, since its host would count
/// as unreachable from then on.
pub(super) async fn announce_runtimes(
    run: &mut Reconciler,
    inventory: &Inventory,
    in_hand: &[&MemberKey],
) -> Result<bool> {
    let observer = run.observer.clone();
    let mut members = runtimes::to_announce(&observer.actor, run.lock.newest_record(inventory), in_hand);
    members.retain(|member| inventory.inspections.contains_key(&member.key()));
    if members.is_empty() {
        return Ok(false);
    }
    let check = async |member: &&Member| {
        let runtime = observer.runtime_of(member);
        runtime.reach().await.map_err(|error| {
            UserError::new(
                "A member's runtime cannot be used",
                format!("{} is to run under {}, but {error:#}.", member.name, member.runtime),
            )
        })?;
        let ownership =
            ContainerOwnership { actor: &observer.actor, entry: &observer.new_entry(member), is_recorded: true };
        match runtime.inspect(&member.paths().container).await? {
            Some(named) if !ownership.owns_named(&named) => bail!(UserError::from(Refusal::NameTaken(member.key()))),
            _ => Ok(()),
        }
    };
    all_ok(members.iter().map(check)).await?;
    run.lock.announce_runtimes(inventory, &members).await?;
    Ok(true)
}

/// Nothing runs yet that a wrong tag could harm, so an image gets a trial run only where its tag leaves a doubt.
pub(super) async fn before_create(run: &mut Reconciler, inventory: &Inventory) -> Result<()> {
    check_clocks(run, inventory)?;
    let members = &run.observer.actor.wanted;
    let images = all_ok(members.iter().map(|member| check_host(&run.observer, inventory, member))).await?;
    let is_in_doubt = |(member, _): &(&Member, String)| {
        !Version::of_tag(&member.image).is_some_and(Version::takes_several_allowed_cns)
    };
    check_versions(run, inventory, members.iter().zip(images).filter(is_in_doubt).collect()).await?;
    run.preflight.members = MemberChecks::Done;
    Ok(())
}

pub(super) fn check_clocks(run: &mut Reconciler, inventory: &Inventory) -> Result<()> {
    if !std::mem::replace(&mut run.preflight.clocks_checked, true) {
        clocks::check_certificate_dates(&run.observer.actor, inventory, run.observer.env.now())?;
    }
    Ok(())
}

/// Gives the image's ID.
pub(super) async fn pull(observer: &Observer, member: &Member) -> Result<String> {
    observer
        .runtime_of(member)
        .ensure_image(&member.image_source(&observer.actor.spec))
        .await
        .with_context(|| member.name.clone())
}

/// For a host on which Docker has no image through which to reach the member's files.
pub(super) async fn pull_helper_image(observer: &Observer, entry: &Entry) -> Result<String> {
    let image = ImageSource {
        name: observer.helper(&entry.key).image,
        logins: observer.actor.spec.registry_auth.clone(),
        ..ImageSource::default()
    };
    observer.runtime(entry).ensure_image(&image).await.with_context(|| entry.key.name.clone())
}

/// Checks the image, the mounts and the ports, and gives the image's ID.
#[boxed]
pub(super) async fn check_host(observer: &Observer, inventory: &Inventory, member: &Member) -> Result<String> {
    let image_id = pull(observer, member).await?;
    let (runtime, files, name) = (observer.runtime_of(member), observer.files_of(member), &member.name);
    runtime.check_directory(observer.helper_of(member), CONFIG_ROOT).await?;
    if let Some(address) = runtime.apparent_peer_address().await? {
        runtimes::check_apparent_address(&observer.actor, member, &address)?;
    }
    for mount in &member.mounts {
        if !mount.source.ends_with('/') && !files.exists(&mount.source).await? {
            let detail = format!(
                "{name}: {} does not exist on {}. Create it, or end it with a slash to have a directory made.",
                mount.source, member.route
            );
            bail!(UserError::new("A mount has no source", detail));
        }
    }
    for (advertised, port) in member.endpoints() {
        let address = member.listen_address.as_ref().filter(|address| !is_unspecified(address)).unwrap_or(advertised);
        if !ownership::holds_port(inventory, &member.route.host_id(), port)
            && runtime.port_is_open(address, port).await.with_context(|| name.clone())?
        {
            let socket = authority(address, port);
            let setting =
                if Some(port) == member.metrics_port { "another metrics_port" } else { "client_port and peer_port" };
            let detail = format!("{name}: something already listens on {socket}. Stop it, or set {setting}.");
            bail!(UserError::new("A port is in use", detail));
        }
    }
    Ok(image_id)
}

/// `changing` are the members that get new containers, each with its image's ID. Gives the images' versions.
#[boxed]
async fn check_versions(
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
pub(super) async fn version_of(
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
    let Verified { revision, size, sha256, .. } = snapshot.summary();
    let path = format!("{}/{PROVIDER_DIR}/before-{}.{}-revision-{revision}.db", entry.key.data_dir, to.0, to.1);
    let content = snapshot.read().await?;
    observer.files(entry, None).write_stream(&path, *size, FileOwner::ROOT, content).await?;
    Ok(Some(format!("It is {path} on {}, with SHA-256 {sha256}. Delete it once you trust etcd {to}.", entry.route)))
}
