//! `status`: the health of every cluster in a state, and of each member.

use super::state::{Cluster, Source};
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::{MemberReport, Report};
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::health;
use crate::env::Env;
use crate::support::{all_ok, join, now};
use anyhow::{Context, Result};
use indicatif::BinaryBytes;
use serde::Serialize;
use std::process::ExitCode;
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Print JSON instead of a table: an object for one cluster, and a list of them for several
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    /// The address of its resource.
    cluster: String,
    summary: String,
    #[serde(flatten)]
    report: Report,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let (clusters, env) = (options.source.all().await?, options.source.env()?);
    let check = async |cluster: &Cluster| status_of(env.clone(), cluster).await.context(cluster.address.clone());
    let statuses = all_ok(clusters.iter().map(check)).await?;
    super::print(&match (options.json, &statuses[..]) {
        (true, [only]) => serde_json::to_string_pretty(only)?,
        (true, several) => serde_json::to_string_pretty(several)?,
        (false, all) => join(all.iter().map(table), "\n\n"),
    })?;
    Ok(if statuses.iter().all(|status| status.report.healthy) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn status_of(env: Arc<dyn Env>, cluster: &Cluster) -> Result<Status> {
    let observer = Observer::new(env, cluster.actor());
    let inventory = observer.take_compared_inventory(Compare::IfCheap).await?;
    let observation = &inventory.observation;
    let has_silent_member =
        observation.current_members().any(|member| member.runs() && observation.health_of(member) == "unhealthy");
    let links = if has_silent_member { observer.probe_peer_links(&inventory, 1).await } else { vec![] };
    let report = Report::in_detail(&observer.actor, &inventory, &links);
    let alarms = if report.alarms.is_empty() { "none".into() } else { report.alarms.join(", ") };
    let figures = format!("Failures tolerated: {}. Alarms: {alarms}", report.failures_tolerated);
    let health = match health::lack_of_quorum(observation) {
        Some(lack) => lack.into(),
        None if report.healthy => format!("is healthy. {figures}"),
        None => format!("is NOT healthy, but has a quorum. {figures}"),
    };
    Ok(Status { cluster: cluster.address.clone(), summary: format!("{} {health}.", cluster.address), report })
}

fn table(Status { summary, report, .. }: &Status) -> String {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let size = |bytes: Option<i64>| or_dash(bytes.map(|bytes| BinaryBytes(bytes.unsigned_abs()).to_string()));
    let row = |member: &MemberReport| {
        let quota_use = member.db_size_bytes.zip(member.quota_bytes).map(|(size, quota)| size as f64 / quota as f64);
        [
            member.name.clone(),
            member.host.clone(),
            member.status.into(),
            if report.leader.as_ref() == Some(&member.name) { "leader" } else { "" }.into(),
            or_dash(member.version.clone()),
            size(member.db_size_bytes),
            size(member.db_in_use_bytes),
            or_dash(quota_use.map(|share| format!("{:.0}%", share * 100.0))),
            or_dash(member.lag.map(|entries| entries.to_string())),
            or_dash(member.certificates_end.map(|end| (end - now()).div_euclid(86_400).to_string())),
        ]
    };
    let heading = ["MEMBER", "HOST", "STATUS", "ROLE", "VERSION", "SIZE", "IN USE", "QUOTA", "LAG", "CERTIFICATE DAYS"];
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(report.members.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 10]| {
        join(row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))), "  ")
            .trim_end()
            .to_owned()
    };
    let reason =
        |member: &MemberReport| Some(format!("\n{}: {}.", member.name, member.reason.as_ref()?.trim_end_matches('.')));
    let reasons: String = report.members.iter().filter_map(reason).collect();
    format!("{}\n\n{summary}{reasons}", join(rows.iter().map(line), "\n"))
}
