//! `compact` and `defragment`, which together make room in the database.

use super::progress::Progress;
use super::state::Source;
use crate::cluster::observer::Observer;
use crate::cluster::planner::defragment::Defragment;
use crate::cluster::reconciler::defragment;
use crate::etcd::{self, Alarm};
use anyhow::{Context, Result, ensure};
use indicatif::BinaryBytes;
use tokio_util::sync::CancellationToken;

#[derive(clap::Args)]
pub struct CompactOptions {
    #[command(flatten)]
    source: Source,
    /// Keep the history of this many revisions before the current one
    #[arg(long, value_name = "N", default_value = "0")]
    keep: u32,
}

pub async fn compact(options: CompactOptions) -> Result<()> {
    let (cluster, progress) = (options.source.one().await?, Progress::start("Compacting")?);
    let observer = Observer::new(options.source.env()?, cluster.actor());
    let inventory = observer.take_steady_inventory().await?;
    let observation = &inventory.observation;
    let first = observer.serving_member(&inventory)?;
    let revision = observation.revision().unwrap_or(0) - i64::from(options.keep);
    if revision < 1 {
        return Ok(progress.print("The history is no longer than --keep, so nothing was compacted.")?);
    }
    // etcd counts freed pages only at its next commit, and under a space alarm only a compaction makes one.
    etcd::compact(&first.client()?, (revision - 1).max(1)).await.context("cannot compact")?;
    // One request compacts every member. The others only wait until their member has freed its pages.
    for peer in observation.voters().filter(|peer| observation.serves(peer)) {
        let Some(member) = observer.connections.get(&peer.peer_url) else { continue };
        tracing::info!("{}: compact {}", cluster.spec.name, peer.label());
        etcd::compact(&member.client()?, revision).await.with_context(|| format!("cannot compact {}", peer.label()))?;
    }
    Ok(progress.print(&format!(
        "The history before revision {revision} is gone. Run `defragment` to make the members' files smaller."
    ))?)
}

pub async fn defragment(source: Source, stop: &CancellationToken) -> Result<()> {
    let (cluster, progress) = (source.one().await?, Progress::start("Defragmenting")?);
    let mut run = cluster.maintenance(&source.env()?, stop);
    defragment::defragment(&mut run, Defragment::EveryMember).await?;
    let observation = &run.last.as_ref().context("nothing was observed")?.observation;
    let size = BinaryBytes(observation.db_size().unsigned_abs());
    ensure!(
        !observation.has_alarm(Alarm::NoSpace),
        "the database still has {size}, which leaves no room in its quota, so the alarm NOSPACE stays. Delete keys if \
         you can, and run `compact` and `defragment` again. Or raise quota-backend-bytes in extra_args"
    );
    Ok(progress.print(&format!("Every member is defragmented. The largest database has {size} now."))?)
}
