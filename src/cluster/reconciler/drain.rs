//! Stops the members on a host so that they stay stopped, and starts them again.

use super::Reconciler;
use super::interrupt::{self, interrupted};
use crate::cluster::config::MemberKey;
use crate::cluster::observer::Observer;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::planner::{Goal, drain, health};
use crate::cluster::record::Record;
use crate::support::{ErrorKind, UserError, join};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

const PAUSE_BETWEEN_STARTS: Duration = Duration::from_secs(1);

/// The record has the members as drained before they stop, so that a supervisor never starts them again.
pub async fn drain(run: &mut Reconciler, members: &BTreeSet<MemberKey>, limit: Duration) -> Result<()> {
    let work = async |run: &mut Reconciler| {
        let mut inventory = run.take_locked_inventory().await?;
        while run.observer.compare_data(&mut inventory, Compare::Always).await {
            inventory = run.take_locked_inventory().await?;
        }
        drain::check(&inventory.observation, members).map_err(UserError::from)?;
        ensure!(run.lock.has_lease(), "etcd granted no lease in time, which keeps two drains apart. Try again.");
        set_drained(run, &inventory, members, true).await?;
        let outcome = run.converge(Goal::Drain).await;
        let last = run.last.clone().unwrap_or(inventory);
        let Err(error) = outcome else {
            return Ok(drain::check_hosts_answer(&last.observation, members).map_err(UserError::from)?);
        };
        // Another member has failed since the check, so the cluster needs those that still run.
        if UserError::kind_of(&error) == ErrorKind::Quorum {
            let runs = |key: &&MemberKey| last.observation.member(key).is_some_and(|member| member.runs());
            set_drained(run, &last, &members.iter().filter(runs).cloned().collect(), false).await?;
        }
        Err(error)
    };
    let outcome = interrupt::within(run, limit, work).await;
    run.lock.release().await;
    let is_marked =
        |key: &&MemberKey| run.lock.record().and_then(|record| record.entry(key)).is_some_and(|entry| entry.is_drained);
    match join(members.iter().filter(is_marked), ", ") {
        marked if marked.is_empty() => outcome,
        marked => {
            outcome.with_context(|| format!("The record has {marked} as drained. Run `drain` again, or `resume`"))
        }
    }
}

/// Takes the drain off the record. From then on the members are repaired like any that have no container.
pub async fn lift(run: &mut Reconciler, members: &BTreeSet<MemberKey>, limit: Duration) -> Result<()> {
    let work = async |run: &mut Reconciler| {
        let inventory = run.take_locked_inventory().await?;
        set_drained(run, &inventory, members, false).await
    };
    let outcome = interrupt::within(run, limit, work).await;
    run.lock.release().await;
    outcome
}

async fn set_drained(
    run: &mut Reconciler,
    inventory: &Inventory,
    members: &BTreeSet<MemberKey>,
    is_drained: bool,
) -> Result<()> {
    run.lock.prepare_fence(inventory);
    let change = |record: &mut Record| {
        members.iter().for_each(|key| record.change_entry(key, |entry| entry.is_drained = is_drained));
    };
    run.lock.update_record(inventory, change).await
}

/// Has each member's own resource repair it, until all serve. Their host may still be booting, and a supervisor may be
/// starting them already. `resources` are all of the cluster's, each with the mode in which a supervisor repairs it.
pub async fn start(
    resources: &[(Arc<Observer>, Mode)],
    members: &BTreeSet<MemberKey>,
    limit: Duration,
    stop: &CancellationToken,
) -> Result<()> {
    let (deadline, names) = (Instant::now() + limit, join(members, ", "));
    let is_wanted_by = |observer: &Observer, key| observer.actor.wanted_member(key).is_some();
    let not_started = |cause: String| {
        let detail = format!("The drain is lifted, but not all of {names} serve: {cause}");
        UserError::new("A resumed member does not serve", detail)
    };
    if !members.iter().all(|key| resources.iter().any(|(observer, _)| is_wanted_by(observer, key))) {
        bail!(not_started("this state does not describe them. Run terraform apply.".into()));
    }
    if members.is_empty() {
        return Ok(());
    }
    loop {
        for (observer, mode) in resources.iter().filter(|(own, _)| members.iter().any(|key| is_wanted_by(own, key))) {
            let mut run = Reconciler::with_observer(observer.clone(), *mode, stop);
            let outcome = run.update(None, deadline.saturating_duration_since(Instant::now())).await;
            run.take_warnings().iter().for_each(|warning| tracing::warn!("{}: {warning}", observer.actor.spec.name));
            let inventory = observer.take_inventory(None).await?;
            if drain::all_serve(&inventory.observation, members) {
                return Ok(());
            } else if let Some(reason) = mode.reason_to_yield(&inventory, &observer.actor) {
                bail!(not_started(format!("{reason}. Run terraform apply.")));
            }
            let observed = || members.iter().filter_map(|key| inventory.observation.member(key));
            let may_be_booting = observed().any(|member| member.host_state.is_err());
            let is_overdue = Instant::now() >= deadline;
            match outcome {
                Err(error) if is_overdue || !may_be_booting && UserError::kind_of(&error) != ErrorKind::Superseded => {
                    bail!(not_started(format!("{error:#}")))
                }
                Ok(()) if is_overdue => {
                    let reasons = join(observed().filter_map(|member| health::reason(&inventory, member, &[])), "; ");
                    bail!(not_started(format!("{reasons}. An apply or the supervisor starts them later.")))
                }
                _ => {}
            }
        }
        stop.run_until_cancelled(sleep(PAUSE_BETWEEN_STARTS)).await.ok_or_else(|| interrupted("the start"))?;
    }
}
