//! Checks all that can be checked before the first running member changes: clocks, images, versions, flags, mounts and
//! ports.

mod versions;

pub(super) use versions::version_of;

use super::Reconciler;
use crate::cluster::config::{CONFIG_ROOT, Member, MemberKey};
use crate::cluster::observer::Observer;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::ownership::ContainerOwnership;
use crate::cluster::planner::{Refusal, Step, clocks, ownership, runtimes, version};
use crate::cluster::record::Entry;
use crate::etcd::Version;
use crate::runtime::ImageSource;
use crate::support::{UserError, all_ok, authority, boxed, is_unspecified};
use anyhow::{Context, Result, bail};
use std::time::Duration;
use tokio::time::Instant;
use versions::check_versions;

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
