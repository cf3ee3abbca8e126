//! The command `supervise`, which repairs clusters between applies, and can back them up and defragment. It runs one
//! `ClusterSupervisor` for each cluster in the state, and rereads the state at intervals.

mod archive;
mod backoff;
mod http;
mod metrics;
mod reconcile;
mod snapshots;

use super::snapshot::{EncryptionOptions, S3Options};
use super::state::{Cluster, Source};
use crate::env::Env;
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
#[command(group = clap::ArgGroup::new("backups").multiple(true))]
#[command(mut_arg("recipient", |recipient| recipient.requires("backups")))]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Where to serve /metrics and /readyz. A port alone means loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9379")]
    listen: String,
    /// How often to check each cluster, and to reread the state
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::parse_positive)]
    interval: Duration,
    /// How often to compare the members' data, if a database has more than 64 MiB in use. Smaller ones are compared every 30 s
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse_positive)]
    compare_interval: Duration,
    /// Take snapshots into this directory or s3:// prefix
    #[arg(long, value_name = "PATH_OR_S3_URL", group = "backups")]
    snapshot_to: Option<String>,
    /// Keep snapshots and every change between them in this directory or s3:// prefix, for a restore to any point
    #[arg(long, value_name = "PATH_OR_S3_URL", group = "backups")]
    archive_to: Option<String>,
    /// How often to take a snapshot
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse_positive, requires = "backups")]
    snapshot_interval: Duration,
    /// How many of each cluster's snapshots to keep, with the changes since the oldest of them [default: all]
    #[arg(long, value_name = "N", requires = "backups")]
    snapshot_keep: Option<NonZeroUsize>,
    #[command(flatten)]
    encryption: EncryptionOptions,
    #[command(flatten)]
    s3: S3Options,
    /// Defragment a member whose database file is more than half unused, or that is too large during a space alarm
    #[arg(long)]
    defragment: bool,
    /// Defragment only if at least this much of the database file is unused
    #[arg(long, value_name = "MIB", default_value = "100", requires = "defragment")]
    defragment_above: u32,
}

pub async fn run(options: Options, stop: &CancellationToken) -> Result<()> {
    log_to_stderr()?;
    let settings = SupervisorSettings {
        interval: options.interval,
        compare_interval: options.compare_interval,
        snapshots: options.snapshot_to.as_deref().map(|location| options.s3.locate(location)).transpose()?,
        archive: options.archive_to.as_deref().map(|location| options.s3.locate(location)).transpose()?,
        recipients: options.encryption.recipients()?,
        snapshot_interval: options.snapshot_interval,
        keep: options.snapshot_keep.map(NonZeroUsize::get),
        defragment_above_bytes: options.defragment.then_some(i64::from(options.defragment_above) << 20),
    };
    let (source, env, metrics) = (&options.source, options.source.env()?, Arc::new(Metrics::default()));
    start_http_server(&options.listen, metrics.clone()).await?;

    let mut supervisors = Supervisors { env, settings, metrics: metrics.clone(), running: BTreeMap::new() };
    let mut last_digest = None;
    while let Some(state) = stop.run_until_cancelled(source.fetch()).await {
        let is_first_read = last_digest.is_none();
        let digest = state.as_ref().ok().map(stamp);
        let clusters_if_state_changed =
            state.and_then(|state| if digest == last_digest { Ok(None) } else { source.clusters(&state).map(Some) });
        match clusters_if_state_changed {
            Ok(None) => {}
            Ok(Some(clusters)) => {
                if is_first_read {
                    source.ensure_chosen_cluster_exists(&clusters)?;
                }
                supervisors.update(clusters, stop).await;
                metrics.state_was_read();
                last_digest = digest;
            }
            Err(error) if is_first_read => return Err(error),
            // Terraform may be writing the state. Going on with the old one is safe, because a supervisor repairs
            // nothing once the hosts' record shows a newer apply.
            Err(error) => {
                tracing::warn!("keeping the last state: {error:#}");
                metrics.state_read_failures.inc();
            }
        }
        // Standard input can be read only once.
        if !source.can_be_reread() {
            stop.cancelled().await;
        }
        stop.run_until_cancelled(tokio::time::sleep(options.interval)).await;
    }
    futures::future::join_all(supervisors.running.into_values().map(|supervisor| supervisor.task)).await;
    tracing::info!("stopped");
    Ok(())
}

fn log_to_stderr() -> Result<()> {
    let this_crate =
        tracing_subscriber::filter::Targets::new().with_target(env!("CARGO_CRATE_NAME"), tracing::Level::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(this_crate))?)
}

async fn start_http_server(listen: &str, metrics: Arc<Metrics>) -> Result<()> {
    let address = match listen.trim_start_matches(':').parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) => listen.to_owned(),
    };
    let listener =
        tokio::net::TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("serving /metrics and /readyz on {}", listener.local_addr()?);
    tokio::spawn(http::serve(listener, metrics));
    Ok(())
}

struct Supervisors {
    env: Arc<dyn Env>,
    settings: SupervisorSettings,
    metrics: Arc<Metrics>,
    /// By the address of the cluster's resource.
    running: BTreeMap<String, Running>,
}

struct Running {
    /// The `Cluster::digest` that the supervisor was started with.
    digest: String,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Supervisors {
    /// Stops the supervisors of clusters that changed or left the state, and starts one for each cluster without one.
    async fn update(&mut self, clusters: BTreeMap<String, Cluster>, stop: &CancellationToken) {
        let is_outdated =
            |address: &String, old: &mut Running| clusters.get(address).is_none_or(|new| new.digest() != old.digest);
        let outdated: Vec<_> = self.running.extract_if(.., is_outdated).collect();
        outdated.iter().for_each(|(_, old)| old.stop.cancel());
        let mut changed = vec![];
        for (address, old) in outdated {
            old.task.await.ok();
            if !clusters.contains_key(&address) {
                self.metrics.cluster_removed(&address);
            }
            changed.push(address);
        }
        for (address, cluster) in clusters {
            if self.running.contains_key(&address) {
                continue;
            }
            tracing::info!("{address}: watching");
            self.metrics.watch(&address, cluster.client_certificates.clone(), changed.contains(&address));
            let (digest, stop) = (cluster.digest(), stop.child_token());
            let supervisor =
                ClusterSupervisor::new(&self.env, cluster, self.settings.clone(), self.metrics.clone(), stop.clone());
            self.running.insert(address, Running { digest, stop, task: tokio::spawn(supervisor.run()) });
        }
    }
}
