//! `logs`: a member's log, from whichever runtime has it.

use super::state::{Cluster, Source};
use crate::cluster::observer::Observer;
use crate::cluster::planner::health;
use crate::runtime::{InspectedContainer, LogStart, Runtime};
use crate::support::join;
use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// The member's name, as `status` shows it
    member: String,
    /// Go on printing new lines, also after the member has been restarted
    #[arg(long, short)]
    follow: bool,
    /// Begin with the last N lines
    #[arg(long, short = 'n', value_name = "N", default_value = "100")]
    lines: u32,
}

/// The reader of a pipe has gone.
struct ReaderGone;

pub async fn run(options: Options) -> Result<()> {
    let name = options.member.trim();
    let observer = observer_for(&options.source, name).await?;
    let (mut runtime, mut container) = find_container(&observer, name).await?;
    let mut start = LogStart::LastLines(options.lines as usize);
    loop {
        match print_log(&*runtime, &container, start, options.follow).await {
            Ok(None) if options.follow => {}
            Err(error) if options.follow => eprintln!("Reconnecting: {error:#}"),
            outcome => return outcome.map(drop),
        }
        let last_run = container.started_at.clone();
        (runtime, container) = loop {
            tokio::time::sleep(RECONNECT_PAUSE).await;
            let found = find_container(&observer, name).await.ok();
            if let Some(found) = found.filter(|(_, found)| found.is_running() || found.started_at != last_run) {
                break found;
            }
        };
        start = if container.started_at == last_run { LogStart::LastLines(0) } else { LogStart::CurrentRun };
    }
}

async fn observer_for(source: &Source, name: &str) -> Result<Observer> {
    let (clusters, env) = (source.all().await?, source.env()?);
    let (with_it, others): (Vec<_>, Vec<_>) =
        clusters.iter().partition(|cluster| cluster.member_names().any(|own| own == name));
    match with_it[..] {
        [cluster] => Ok(Observer::new(env, cluster.actor())),
        [] => bail!(
            "the state has no member {name:?}. It has {}",
            join(others.into_iter().flat_map(Cluster::member_names), ", ")
        ),
        _ => bail!(
            "several clusters have a member {name}. Pick one with --cluster: {}",
            join(with_it.iter().map(|cluster| &cluster.address), ", ")
        ),
    }
}

async fn find_container(observer: &Observer, name: &str) -> Result<(Arc<dyn Runtime>, InspectedContainer)> {
    let inventory = observer.take_inventory(None).await?;
    let mut inspections = inventory.inspections.values().filter(|found| found.entry.key.name == name);
    let found = inspections.find_map(|found| Some((observer.runtime(&found.entry), found.container.clone()?)));
    found.with_context(|| {
        let observed = inventory.observation.observed_members.iter().find(|member| member.key.name == name);
        let reason = observed.and_then(|member| health::reason(&inventory, member, &[]));
        format!("the log of {name} cannot be read: {}", reason.unwrap_or("it has left the cluster".into()))
    })
}

async fn print_log(
    runtime: &dyn Runtime,
    container: &InspectedContainer,
    start: LogStart,
    follow: bool,
) -> Result<Option<ReaderGone>> {
    let mut chunks = runtime.stream_logs(container, start, follow).await?;
    while let Some(chunk) = chunks.try_next().await? {
        if std::io::stdout().write_all(&chunk).is_err() {
            return Ok(Some(ReaderGone));
        }
    }
    Ok(None)
}
