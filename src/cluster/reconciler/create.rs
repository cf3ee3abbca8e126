//! Creates a cluster: on empty hosts, on data that was kept, or over what a killed create left.

use super::interrupt::{self, interrupted};
use super::poller::Poller;
use super::{RETRY_TIMEOUT, Reconciler, clean_up, finish, keys, preflight, restore};
use crate::cluster::Actor;
use crate::cluster::config::input::Restore;
use crate::cluster::config::{CONFIG_ROOT, Member, Spec};
use crate::cluster::observer::{Observer, data_dir};
use crate::cluster::planner::Goal;
use crate::cluster::planner::Refusal;
use crate::cluster::planner::bootstrap::{self, InitialMember, Source};
use crate::cluster::planner::earlier_clusters::{self, EarlierClusters, FoundRecord};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::observation::Observation;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::record::data_dir::Contents;
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, Owner, Phase, Record};
use crate::support::{UserError, all_ok, boxed};
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const OTHER_HOST_TIMEOUT: Duration = Duration::from_secs(10);

/// Leaves no container behind when it fails, since Terraform keeps no state then.
pub async fn create(run: &mut Reconciler, restore: Option<&Restore>, limit: Duration) -> Result<()> {
    keys::load_for_create(run)?;
    let observer = run.observer.clone();
    let on_host =
        |member: &Member| [&member.name, &member.peer.url()].map(|name| format!("{} {name}", member.route.host_id()));
    // Two clusters of one apply may want the same names or ports. The order rules out a deadlock.
    let mut queue_positions = vec![];
    for name in observer.actor.wanted.iter().flat_map(on_host).collect::<BTreeSet<_>>() {
        queue_positions.push(observer.env.process().queue_for(&name).await);
    }
    let outcome = interrupt::within(run, limit, async |run| start_members(run, restore).await).await;
    if outcome.is_err() && run.lock.record().is_some() {
        let limit = Duration::from_secs(if run.interruption.stop.is_cancelled() { 3 } else { 30 });
        let undo = async {
            let inventory = run.take_inventory().await?;
            clean_up::remove_every_member(run, &inventory, false).await
        };
        timeout(limit, undo).await.ok();
    }
    run.lock.release().await;
    outcome
}

#[boxed]
async fn start_members(run: &mut Reconciler, restore: Option<&Restore>) -> Result<()> {
    let observer = run.observer.clone();
    all_ok(observer.actor.wanted.iter().map(|member| prepare_host(run, member))).await?;
    let mut inventory = inventory_of_every_host(run).await?;
    let mut earlier = read_earlier_clusters(&observer).await?;
    for old in earlier.conflicting.iter_mut().filter(|old| old.phase != Phase::Destroyed) {
        remove_earlier_cluster(run, old).await?;
        observer.cache.forget_all();
        inventory = inventory_of_every_host(run).await?;
    }
    if let Some((key, _)) = inventory.inspections.iter().find(|(_, inspection)| inspection.name_taken) {
        bail!(UserError::from(Refusal::NameTaken(key.clone())));
    }
    preflight::before_create(run, &inventory).await?;

    inventory.record = first_record(&observer, &inventory, earlier.conflicting.first()).await?;
    inventory.record.revoked = earlier.revoked(&observer.actor);
    let resumes = inventory.record.phase == Phase::StartingOnData;
    match restore {
        Some(restore) if resumes && inventory.record.restored.insert(restore.id.clone()) => {
            let detail = "The hosts hold data of these members, which is resumed instead. To replace it, change the \
                          restore's id and apply again.";
            run.warn("Nothing was restored", detail);
        }
        Some(restore) if !resumes => refuse_to_repeat_restore(run, &earlier, &restore.id).await?,
        None if !resumes => refuse_to_start_empty(&observer, &earlier).await?,
        _ => {}
    }
    run.lock.prepare_fence(&inventory);
    if let Some(restore) = restore {
        restore::restore(run, restore).await?;
    }
    let converged = run.converge(Goal::Members).await;
    let last = run.last.clone().context("nothing was observed")?;
    if resumes {
        let failure = converged.as_ref().err().filter(|_| !run.interruption.stop.is_cancelled());
        bootstrap::check_resumed_data(&observer.actor, &last, failure.map(|error| format!("{error:#}")))?;
    }
    converged?;
    if resumes {
        let directories = inventory.record.describe_directories();
        run.warn(
            "The cluster resumed earlier data",
            format!("It holds what an earlier cluster of these members left in {directories}."),
        );
    }
    await_writes(run, &last.observation).await?;
    // While it bootstraps, the planner only starts the members.
    if observer.actor.spec.auth_enabled == Some(true) || !last.observation.alarms().is_empty() {
        run.lock.update_record(&last, |record| record.phase = Phase::StartingOnData).await?;
        run.converge(Goal::Members).await?;
    }
    observer
        .env
        .pending_creates()
        .write(&observer.actor.spec.incarnation, last.observation.revision().unwrap_or(i64::MAX));
    finish::finish(run).await
}

fn host_is_needed(name: &str, host: &str, cause: &str) -> UserError {
    UserError::new("A host that is needed cannot be reached", format!("{name} on {host}: {cause}."))
}

async fn prepare_host(run: &Reconciler, member: &Member) -> Result<String> {
    let runtime = run.observer.runtime_of(member);
    let reached = run.interruption.stop.run_until_cancelled(runtime.reach()).await;
    let reached = reached.ok_or_else(|| interrupted("the wait for a host"))?;
    reached.map_err(|error| host_is_needed(&member.name, member.route.address(), &format!("{error:#}")))?;
    preflight::pull(&run.observer, member).await
}

async fn inventory_of_every_host(run: &mut Reconciler) -> Result<Inventory> {
    let inventory = run.take_inventory().await?;
    for member in &inventory.observation.observed_members {
        member
            .host_state
            .as_ref()
            .map_err(|cause| host_is_needed(&member.key.name, &member.location.address, cause))?;
    }
    Ok(inventory)
}

async fn read_earlier_clusters(observer: &Observer) -> Result<EarlierClusters> {
    let hosts: BTreeMap<_, _> = observer.actor.wanted.iter().map(|member| (member.route.host_id(), member)).collect();
    let found = all_ok(hosts.iter().map(async |(host_id, member)| {
        let mut config_dirs = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (path, file) in observer.files_of(member).read_directory(CONFIG_ROOT).await? {
            if let Some((member_name, name)) = path.split_once('/') {
                config_dirs.entry(member_name.into()).or_default().insert(name.to_owned(), file);
            }
        }
        let records = config_dirs.into_iter().filter_map(|(member_name, files)| {
            let record = Record::read(&files).ok()??;
            let is_pending_create = observer.env.pending_creates().exists(&record.incarnation);
            Some(FoundRecord { host_id: host_id.clone(), member_name, record, is_pending_create })
        });
        anyhow::Ok(records.collect::<Vec<_>>())
    }));
    Ok(EarlierClusters::new(&observer.actor, found.await?.into_iter().flatten().collect()))
}

/// Removes the containers of a create that never finished, and leaves `old` as that cluster's record then is.
#[boxed]
async fn remove_earlier_cluster(run: &Reconciler, old: &mut Record) -> Result<()> {
    let (actor, env) = (&run.observer.actor, &run.observer.env);
    let spec = Spec { incarnation: old.incarnation.clone(), ..actor.spec.clone() };
    let as_that_cluster =
        Actor { host_keys: run.observer.network.host_keys(), ..Actor::for_cluster(&spec, None, None) };
    let observer = Observer::new(env.clone(), as_that_cluster).also_inspecting(old.entries.clone());
    let mut removal = Reconciler::with_observer(Arc::new(observer), Mode::Apply, &run.interruption.stop);
    let inventory = removal.take_inventory().await?;
    let created_at_revision = env.pending_creates().left_by_earlier_run(&old.incarnation);
    *old = earlier_clusters::record_for_removal(actor, &inventory, created_at_revision)?;
    // The fence stops a create that is still running.
    removal.lock.raise_fence(&Inventory { record: old.clone(), ..inventory.clone() }).await?;
    removal.lock.confirm().await?;
    clean_up::remove_every_member(&removal, &inventory, false).await?;
    old.generation += 1;
    env.pending_creates().forget(&old.incarnation);
    removal.take_warnings().into_iter().for_each(|warning| run.warn(warning.summary, warning.detail));
    Ok(())
}

/// Reads what the members' `data_dir`s hold, for the planner to decide on.
#[boxed]
async fn first_record(observer: &Observer, inventory: &Inventory, old: Option<&Record>) -> Result<Record> {
    let Actor { spec, wanted, .. } = &observer.actor;
    let markers =
        wanted.iter().map(async |member| data_dir::read_marker(&*observer.files_of(member), &member.data_dir).await);
    let markers = all_ok(markers).await?;
    let members =
        wanted.iter().zip(&markers).map(|(member, marker)| initial_member(observer, inventory, member, old, marker));
    let members = all_ok(members).await?;
    let records = inventory.inspections.values().filter_map(Inspection::record).chain(old);
    let generations =
        markers.iter().flatten().map(|marker| marker.generation).chain(records.map(|record| record.generation));
    let blank = Record {
        generation: generations.max().unwrap_or(0),
        staging: old.and_then(|old| old.staging.clone()),
        ..Record::new(&spec.incarnation, &spec.name)
    };
    Ok(bootstrap::first_record(blank, &members, old)?)
}

async fn initial_member<'a>(
    observer: &Observer,
    inventory: &Inventory,
    member: &Member,
    old: Option<&'a Record>,
    marker: &'a Option<Marker>,
) -> Result<InitialMember<'a>> {
    let (files, wanted) = (observer.files_of(member), Entry::new(member, &Owner::Cluster));
    let has_record = inventory.inspections.get(&wanted.key).context("a host was not inspected")?.record().is_some();
    let source = Source::choose(&wanted, old, marker.as_ref());
    let entry = source.locate(wanted);
    let contents = data_dir::contents_of_member(&*files, &entry).await?;
    let has_wal_in_data_dir = member.wal_dir.is_some() && files.exists(&format!("{}/member/wal", entry.data())).await?;
    let has_old_wal = match entry.separate_wal() {
        Some(wal) => files.has_entries(&wal).await?,
        None => false,
    };
    let found = InitialMember { entry, source, contents, has_wal_in_data_dir, has_old_wal, has_record };
    for mount_point in found.mount_points_to_check() {
        if !files.is_mount_point(mount_point).await? {
            let (address, mount_point) = (member.route.address().into(), mount_point.clone());
            bail!(UserError::from(Refusal::DiskNotMounted { member_key: member.key(), address, mount_point }));
        }
    }
    if source.leaves_copies_in_doubt() && data_dir::may_hold_unmarked_data(&*files, &member.data_dir).await? {
        bail!(bootstrap::several_copies(member));
    }
    Ok(found)
}

async fn refuse_to_start_empty(observer: &Observer, earlier: &EarlierClusters) -> Result<()> {
    for (old, entry, successor) in earlier.members_passed_over(&observer.actor) {
        if data_dir::contents_of_member(&*observer.files_of(successor), entry).await? == Contents::Data {
            bail!(bootstrap::data_does_not_fit(&format!("{} on {}", entry.data(), successor.route), Some(old)));
        }
    }
    Ok(())
}

async fn refuse_to_repeat_restore(run: &Reconciler, earlier: &EarlierClusters, id: &str) -> Result<()> {
    let clusters = earlier.that_ran_restore(&run.observer.actor, id);
    for old in &clusters {
        for entry in &old.entries {
            let (files, directory) = (run.observer.files(entry, None), entry.data());
            let contents = timeout(OTHER_HOST_TIMEOUT, data_dir::contents_of(&*files, &directory)).await;
            earlier_clusters::check_repeated_restore(id, old, entry, contents.ok().and_then(Result::ok))?;
        }
    }
    if !clusters.is_empty() {
        let detail = format!("An earlier cluster ran the restore {id:?} too, and its data has been deleted since.");
        run.warn("The restore runs again", detail);
    }
    Ok(())
}

/// A member answers reads a moment before it takes writes.
async fn await_writes(run: &Reconciler, observation: &Observation) -> Result<()> {
    let is_writable = observation.member_list.is_some() && observation.alarms().is_empty();
    let writes = observation.statuses.keys().filter(|_| is_writable).map(async |peer_url| {
        let (Some(etcd), mut poller) = (run.observer.connections.get(peer_url), Poller::default()) else {
            return Ok(());
        };
        while let Err(error) = etcd.commit_empty_write().await {
            let waited = poller.wait("the first write", &run.interruption.stop).await?;
            ensure!(waited < RETRY_TIMEOUT, "The member at {peer_url} takes no write: {error:#}");
        }
        Ok(())
    });
    all_ok(writes).await.map(drop)
}
