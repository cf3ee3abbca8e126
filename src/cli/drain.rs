//! `drain` and `resume`, for patching hosts from a script. Both work on every cluster that has members on the host.

use super::progress::Progress;
use super::state::{Cluster, Source};
use crate::cluster::config::MemberKey;
use crate::cluster::observer::Observer;
use crate::cluster::planner;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::preconditions::{self, Mode};
use crate::cluster::reconciler::drain;
use crate::env::Env;
use crate::support::{UserError, all_ok, duration, join};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

#[derive(clap::Args)]
pub struct HostOptions {
    #[command(flatten)]
    source: Source,
    /// The host's address, as `status` shows it, or the name of a member on it
    host: String,
    /// How long to wait for the lock, for the host and for its members
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration::parse_positive)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct DrainOptions {
    #[command(flatten)]
    target: HostOptions,
    /// Only say whether it is safe now
    #[arg(long)]
    check: bool,
}

/// A cluster that has members on the host.
struct Affected {
    cluster: Cluster,
    inventory: Inventory,
    members: BTreeSet<MemberKey>,
}

pub async fn drain(DrainOptions { target, check }: DrainOptions, stop: &CancellationToken) -> Result<()> {
    let (env, progress) = (target.source.env()?, Progress::start("Draining")?);
    let when = if check { Compare::Always } else { Compare::IfCheap };
    let affected = stop.run_until_cancelled(find(&env, &target, when)).await.context("interrupted")??;
    // All clusters are checked first, so that a refusal seldom leaves the host half drained.
    for Affected { cluster, inventory, members } in &affected {
        let checked = preconditions::check(Mode::Maintenance, &cluster.maintenance_actor(), inventory)
            .and_then(|_| planner::drain::check(&inventory.observation, members).map_err(UserError::from));
        checked.context(cluster.address.clone())?;
    }
    for Affected { cluster, members, .. } in &affected {
        let (address, names) = (&cluster.address, join(members, ", "));
        if check {
            progress.print(&format!("{address} can spare {names}."))?;
            continue;
        }
        drain::drain(&mut cluster.maintenance(&env, stop), members, target.timeout).await.context(address.clone())?;
        progress.print(&format!("{address}: drained {names}, until `resume {}`.", target.host.trim()))?;
    }
    Ok(())
}

pub async fn resume(target: HostOptions, stop: &CancellationToken) -> Result<()> {
    let (env, progress) = (target.source.env()?, Progress::start("Resuming")?);
    let affected = stop.run_until_cancelled(find(&env, &target, Compare::IfCheap)).await.context("interrupted")??;
    let resume = async |Affected { cluster, members, .. }: &Affected| {
        drain::lift(&mut cluster.maintenance(&env, stop), members, target.timeout).await?;
        drain::start(&cluster.repairers(&env), members, target.timeout, stop).await?;
        anyhow::Ok(progress.print(&format!("{}: resumed {}.", cluster.address, join(members, ", ")))?)
    };
    all_ok(affected.iter().map(async |one| resume(one).await.context(one.cluster.address.clone()))).await.map(drop)
}

/// The record is asked rather than the state, which may lack members.
async fn find(env: &Arc<dyn Env>, target: &HostOptions, when: Compare) -> Result<Vec<Affected>> {
    let inspect = async |cluster: Cluster| {
        let observer = Observer::new(env.clone(), cluster.actor());
        let inventory = observer.take_compared_inventory(when).await.context(cluster.address.clone())?;
        anyhow::Ok((cluster, inventory))
    };
    let all = all_ok(target.source.all().await?.into_iter().map(inspect)).await?;
    let entries = all.iter().flat_map(|(_, inventory)| &inventory.record.entries);
    let host_ids = planner::drain::hosts_named(entries, &target.host).map_err(anyhow::Error::msg)?;
    let affected = all.into_iter().map(|(cluster, inventory)| Affected {
        members: planner::drain::members_on(&inventory.record, &host_ids),
        cluster,
        inventory,
    });
    Ok(affected.filter(|one| !one.members.is_empty()).collect())
}
