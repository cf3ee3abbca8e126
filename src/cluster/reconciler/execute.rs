//! Carries out the planner's steps.

use super::member_host::{self, MemberHost};
use super::{Attempt, Reconciler, certificates, clean_up, keys};
use crate::cluster::config::MemberKey;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::teardown::Departure;
use crate::cluster::planner::{Step, member_setup};
use crate::etcd::Peer;
use crate::ssh::HostError;
use crate::support::{all_ok, boxed, join, lock};
use anyhow::{Context, Result, anyhow};
use std::time::Duration;
use tokio::time::timeout;

/// Longer than etcd's own limit on a request.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[boxed]
pub(super) async fn execute(run: &mut Reconciler, inventory: &Inventory, steps: &[Step]) -> Result<Attempt> {
    match &steps[0] {
        Step::AllocateDataDir { member_key, .. } => allocate_data_dir(run, inventory, member_key).await?,
        // This takes as long as the database is large, so only the run's own time limit applies.
        Step::Defragment(peer) => {
            let etcd = run.observer.connections.get(&peer.peer_url).context("the member has stopped serving")?;
            etcd.defragment().await.with_context(|| format!("Cannot defragment {}", peer.label()))?;
        }
        Step::ConfirmDowngrade(to) => run.lock.update_record(inventory, |record| record.ready_for = Some(*to)).await?,
        Step::SetDataAside(key) => {
            run.lock
                .update_record(inventory, |record| record.change_entry(key, |entry| entry.is_data_set_aside = true))
                .await?;
        }
        Step::CleanUp(key, disposal) => {
            match clean_up::remove_member(run, inventory, key, *disposal, Departure::ClusterGoesOn).await {
                // A failing disk must not hold up its member's replacement.
                Err(error) if run.observer.actor.wanted_member(key).is_none() && !error.is::<HostError>() => {
                    clean_up::warn_not_cleaned_up(run, inventory, key, &format!("{error:#}"));
                }
                outcome => outcome?,
            }
            run.lock.update_record(inventory, |record| record.entries.retain(|entry| entry.key != *key)).await?;
        }
        Step::RemoveLeftovers(_)
        | Step::Write { .. }
        | Step::WriteRevocationList(_)
        | Step::WriteKeyFile(..)
        | Step::Start(_)
        | Step::Stop(..)
        | Step::Recreate { .. }
        | Step::Restart { .. } => {
            all_ok(steps.iter().map(|step| on_host(run, inventory, step))).await?;
        }
        step => {
            // The members convert their files from the moment of either step on.
            if matches!(step, Step::EnableDowngrade(_) | Step::CancelDowngrade) {
                run.lock.update_record(inventory, |record| record.ready_for = None).await?;
            }
            let outcome = timeout(CALL_TIMEOUT, in_etcd(run, inventory, step)).await;
            if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("etcd does not answer"))) {
                return Ok(Attempt::Failed(error));
            }
        }
    }
    Ok(Attempt::Done)
}

#[boxed]
async fn on_host(run: &Reconciler, inventory: &Inventory, step: &Step) -> Result<()> {
    let key = step.key().context("the step has no member")?;
    let inspection = inventory.inspections.get(key).context("the member's host was not inspected")?;
    let host = MemberHost::new(run, inventory, inspection);
    if let Step::Write { leaf_certificates, .. }
    | Step::Recreate { leaf_certificates, .. }
    | Step::Restart { leaf_certificates, .. } = step
    {
        host.setup.check_keys(*leaf_certificates)?;
    }
    run.observer.cache.forget(key);
    let is_learner = || inventory.observation.peers().any(|peer| peer.learner && peer.peer_url == key.peer_url);
    let outcome = match step {
        Step::RemoveLeftovers(_) => host.remove_leftovers().await,
        Step::Write { trust, leaf_certificates, .. } => certificates::reload(&host, trust, *leaf_certificates).await,
        Step::WriteRevocationList(_) => host.write(&host.setup.revocation_list().into_iter().collect(), None).await,
        Step::WriteKeyFile(..) => keys::write_key_file(run, inventory, host.entry).await,
        Step::Stop(..) => host.stop().await,
        Step::Start(_) => {
            // The planner gives one that will not start a new container next.
            let started = host.runtime.resume(inspection.container.as_ref().context("the container has gone")?).await;
            started.unwrap_or_else(|error| tracing::warn!("cannot start {key}: {error:#}"));
            Ok(())
        }
        Step::Recreate { trust, leaf_certificates, .. } => match host.recreate(trust, *leaf_certificates).await {
            // The planner removes a learner that does not run, and then reports this.
            Err(error) if is_learner() && !error.is::<HostError>() => {
                lock(&run.log_excerpts).insert(key.clone(), format!("\n\n{error:#}"));
                Ok(())
            }
            outcome => outcome,
        },
        Step::Restart { trust, leaf_certificates, .. } => host.restart(trust, *leaf_certificates).await,
        _ => Ok(()),
    };
    outcome.with_context(|| format!("Cannot {step} on {}", host.runtime.route()))
}

async fn in_etcd(run: &Reconciler, inventory: &Inventory, step: &Step) -> Result<()> {
    let observation = &inventory.observation;
    let leader = observation.leader().filter(|leader| observation.serves(leader));
    let leader = leader.and_then(|leader| run.observer.connections.get(&leader.peer_url)).context("there is no leader");
    match step {
        Step::AddLearner(key) => leader?.add_learner(&key.peer_url).await,
        Step::Promote(peer) => leader?.promote(peer.id).await,
        Step::MoveLeader { to, .. } => leader?.move_leader(to.id).await,
        Step::Remove(peer, _) => remove(run, inventory, peer).await,
        Step::Disarm(alarm) => leader?.disarm(*alarm).await,
        Step::EnableDowngrade(to) => leader?.enable_downgrade(*to).await,
        Step::CancelDowngrade => leader?.cancel_downgrade().await,
        Step::SetAuth(on) => leader?.set_auth(*on).await,
        _ => Ok(()),
    }
}

async fn remove(run: &Reconciler, inventory: &Inventory, peer: &Peer) -> Result<()> {
    let (observer, member) = (&run.observer, inventory.observation.member_of(peer));
    if let Some(member) = member.filter(|_| peer.learner) {
        let excerpt = member_host::log_excerpt_of(run, inventory, &member.key).await;
        lock(&run.log_excerpts).insert(member.key.clone(), excerpt);
    }
    let mut others = inventory.observation.serving_voters().filter(|other| other.id != peer.id);
    let etcd = others.find_map(|other| observer.connections.get(&other.peer_url)).context("no other member serves")?;
    etcd.remove_member(peer.id).await?;
    observer.connections.close(&peer.peer_url);
    // The member is about to exit, and asking it anything would only wait for that.
    if let Some(inspection) = member.and_then(|member| inventory.inspections.get(&member.key))
        && let Some(container) = &inspection.container
    {
        observer.runtime(&inspection.entry).stop(&container.id, Duration::ZERO).await.ok();
    }
    Ok(())
}

async fn allocate_data_dir(run: &mut Reconciler, inventory: &Inventory, key: &MemberKey) -> Result<()> {
    let observer = &run.observer;
    let member = observer.actor.wanted_member(key).context("the member is not wanted")?;
    let existing = crate::cluster::observer::data_dir::existing_data(&*observer.files_of(member), member).await?;
    let record = run.lock.newest_record(inventory);
    let entry = member_setup::joining_entry(observer.new_entry(member), member, record, &existing, observer.env.now());
    if entry.shares_data_dir {
        let detail = format!(
            "{key} starts empty in {}. The data in {} on {} is not used, and no purge touches it. Delete it once you no \
             longer need it.",
            entry.data(),
            join(existing.directories, " and "),
            member.route
        );
        run.warn("Old data was left in place", detail);
    }
    run.lock.update_record(inventory, |record| record.entries.push(entry)).await
}
