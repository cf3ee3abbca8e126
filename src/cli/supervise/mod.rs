//! `supervise`: keeps one tender running for each cluster in the state, and rereads the state as it goes.

mod http;
mod metrics;
mod reconcile;

use super::snapshot::S3Options;
use super::state::Source;
use crate::support::{duration, stamp};
use anyhow::{Context, Result};
use metrics::Metrics;
use reconcile::{ClusterSupervisor, SupervisorSettings};
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::layer::SubscriberExt;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Where to serve /metrics and /readyz. A port alone means loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9379")]
    listen: String,
    /// How often to look at each cluster, and to reread the state
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::parse_positive)]
    interval: Duration,
    /// Take snapshots into this directory or s3:// prefix
    #[arg(long, value_name = "PATH_OR_S3_URL")]
    snapshot_to: Option<String>,
    /// How often to take one
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse_positive, requires = "snapshot_to")]
    snapshot_interval: Duration,
    /// How many of each cluster's snapshots to keep [default: all]
    #[arg(long, value_name = "N", requires = "snapshot_to")]
    snapshot_keep: Option<NonZeroUsize>,
    #[command(flatten)]
    s3: S3Options,
    /// Defragment a member whose database is mostly free
    #[arg(long)]
    defragment: bool,
    /// The least free space that is worth it
    #[arg(long, value_name = "MIB", default_value = "100", requires = "defragment")]
    defragment_above: u32,
}

struct Running {
    version: String,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

pub async fn run(options: Options, stop: &CancellationToken) -> Result<()> {
    let ours = tracing_subscriber::filter::Targets::new().with_target(env!("CARGO_CRATE_NAME"), tracing::Level::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(ours))?;
    let duties = SupervisorSettings {
        interval: options.interval,
        snapshots: options.snapshot_to.as_deref().map(|place| options.s3.locate(place)).transpose()?,
        snapshot_interval: options.snapshot_interval,
        keep: options.snapshot_keep.map(NonZeroUsize::get),
        defragment_above: options.defragment.then_some(i64::from(options.defragment_above) << 20),
    };
    let (source, env, metrics) = (&options.source, options.source.env()?, Arc::new(Metrics::default()));
    let address = match options.listen.trim_start_matches(':').parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) => options.listen.clone(),
    };
    let listener =
        tokio::net::TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("serving /metrics and /readyz on {}", listener.local_addr()?);
    tokio::spawn(http::serve(listener, metrics.clone()));

    let (mut running, mut last_read) = (BTreeMap::<String, Running>::new(), None);
    while let Some(state) = stop.run_until_cancelled(source.fetch()).await {
        let digest = state.as_ref().ok().map(stamp);
        match state.and_then(|state| if digest == last_read { Ok(None) } else { source.clusters(&state).map(Some) }) {
            Ok(None) => {}
            Ok(Some(clusters)) => {
                if last_read.is_none() {
                    source.check_the_choice(&clusters)?;
                }
                let outdated: Vec<_> = running
                    .extract_if(.., |address, old| clusters.get(address).is_none_or(|new| new.version() != old.version))
                    .collect();
                outdated.iter().for_each(|(_, old)| old.stop.cancel());
                let mut changed = vec![];
                for (address, old) in outdated {
                    old.task.await.ok();
                    metrics.forget(&address, clusters.contains_key(&address));
                    changed.push(address);
                }
                for (address, cluster) in clusters {
                    running.entry(address.clone()).or_insert_with(|| {
                        tracing::info!("{address}: watching");
                        metrics.watch(&address, changed.contains(&address));
                        let (version, stop) = (cluster.version(), stop.child_token());
                        let task = tokio::spawn(
                            ClusterSupervisor::new(&env, cluster, duties.clone(), metrics.clone(), stop.clone()).run(),
                        );
                        Running { version, stop, task }
                    });
                }
                metrics.state_was_read();
                last_read = digest;
            }
            Err(error) if last_read.is_none() => return Err(error),
            // Terraform may be writing it. The hosts' generation guards against acting on the old one.
            Err(error) => {
                tracing::warn!("keeping the last state: {error:#}");
                metrics.state_read_failures.inc();
            }
        }
        if !source.can_be_reread() {
            stop.cancelled().await;
        }
        stop.run_until_cancelled(tokio::time::sleep(options.interval)).await;
    }
    futures::future::join_all(running.into_values().map(|supervisor| supervisor.task)).await;
    tracing::info!("stopped");
    Ok(())
}
