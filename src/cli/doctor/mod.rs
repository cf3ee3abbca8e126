//! `doctor`: measures every cluster in a state, and prints what `planner/findings/` makes of that.

mod measure;

use super::progress::Progress;
use super::state::{Cluster, Source};
use crate::cluster::config::MemberKey;
use crate::cluster::observer::Observer;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::findings::{self, Evidence, Finding, Measurements};
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::env::SystemEnv;
use crate::ssh::Hosts;
use crate::support::{boxed, join, now};
use anyhow::{Context, Result};
use futures::future::join_all;
use serde::Serialize;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

const PEER_LINK_TRIES: usize = 4;
/// etcd commits to its database at most this often.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Diagnosis {
    findings: Vec<OfCluster>,
    /// What could not be measured, and why.
    not_checked: Vec<String>,
}

#[derive(Serialize)]
struct OfCluster {
    /// The address of its resource.
    cluster: String,
    #[serde(flatten)]
    finding: Finding,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let (clusters, env) = (options.source.all().await?, options.source.system_env()?);
    let (progress, mut diagnosis) = (Progress::start("Measuring")?, Diagnosis::default());
    // One after the other, so that measuring one cluster does not slow another on the same hosts.
    for cluster in &clusters {
        diagnosis.examine(&env, cluster).await.context(cluster.address.clone())?;
    }
    progress.print(&if options.json {
        serde_json::to_string_pretty(&diagnosis)?
    } else {
        diagnosis.text(&clusters)
    })?;
    Ok(if diagnosis.findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Diagnosis {
    #[boxed]
    async fn examine(&mut self, env: &Arc<SystemEnv>, cluster: &Cluster) -> Result<()> {
        let observer = Observer::new(env.clone(), cluster.actor());
        let inventory = observer.take_compared_inventory(Compare::Always).await?;
        let hosts = env.runtimes(observer.network.host_keys()).hosts;
        let links = observer.probe_peer_links(&inventory, PEER_LINK_TRIES).await;
        let members = inventory.inspections.values().filter(|found| inventory.record.entry(&found.entry.key).is_some());
        let measured = tokio::select! {
            measured = join_all(members.map(|inspection| measure_member(&observer, &hosts, inspection))) => measured,
            never = keep_writing(&observer, &inventory) => never,
        };
        let mut evidence = Evidence {
            inventory: &inventory,
            links,
            measurements: Default::default(),
            zones: &cluster.zones,
            client_certificates: &cluster.client_certificates,
            now: now(),
        };
        for (key, measurements, failures) in measured {
            self.not_checked.extend(failures.iter().map(|failure| format!("{}: {key}: {failure}", cluster.address)));
            evidence.measurements.insert(key, measurements);
        }
        let observation = &inventory.observation;
        if observation.member_list.is_some() && !observation.all_voters_agree() && !observation.has_divergence() {
            self.not_checked.push(format!("{}: the data of every member: not all gave a hash", cluster.address));
        }
        let findings = findings::of(&evidence).into_iter();
        self.findings.extend(findings.map(|finding| OfCluster { cluster: cluster.address.clone(), finding }));
        Ok(())
    }

    fn text(&self, clusters: &[Cluster]) -> String {
        let describe = |OfCluster { finding, .. }: &OfCluster| {
            let Finding { check, member, figure, cause, way_out } = finding;
            let subject = member.as_deref().unwrap_or("The cluster");
            format!("\n\n{subject} [{check}]: {figure}\n  Likely cause: {cause}\n  Way out: {way_out}")
        };
        let of_cluster = |cluster: &Cluster| {
            let own: Vec<_> =
                self.findings.iter().filter(|found| found.cluster == cluster.address).map(describe).collect();
            let count = match own.len() {
                0 => "no findings".into(),
                1 => "1 finding".into(),
                count => format!("{count} findings"),
            };
            format!("{}: {count}.{}", cluster.address, own.concat())
        };
        let not_checked = self.not_checked.iter().map(|what| format!("Not checked: {what}"));
        join(clusters.iter().map(of_cluster).chain(not_checked), "\n\n")
    }
}

/// Gives what could not be measured too.
async fn measure_member(
    observer: &Observer,
    hosts: &Hosts,
    inspection: &Inspection,
) -> (MemberKey, Measurements, Vec<String>) {
    fn noted<T>(what: &str, outcome: Result<T>, failures: &mut Vec<String>) -> Option<T> {
        outcome.inspect_err(|error| failures.push(format!("{what}: {error:#}"))).ok()
    }
    let (entry, options) = (&inspection.entry, observer.connect_options(inspection));
    let (host, mut failures, mut measured) = (hosts.get(&options.from), vec![], Measurements::default());
    if inspection.runs() {
        measured.sample = noted("its metrics", measure::sample(&host, &options).await, &mut failures);
    }
    measured.clock = noted("its clock", measure::clock(&host).await, &mut failures);
    measured.free_bytes =
        noted("its free disk", measure::free_bytes(&host, entry).await, &mut failures).unwrap_or_default();
    let copies = measure::copies(&host, entry, &observer.actor.spec.incarnation).await;
    measured.copies = noted("leftover data", copies, &mut failures).unwrap_or_default();
    (entry.key.clone(), measured, failures)
}

/// An idle member never syncs its disk, so the members get writes that change no key.
async fn keep_writing<T>(observer: &Observer, inventory: &Inventory) -> T {
    loop {
        let write = async { observer.any_serving(&inventory.observation)?.commit_empty_write().await.ok() };
        tokio::join!(write, tokio::time::sleep(WRITE_INTERVAL));
    }
}
