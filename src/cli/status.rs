//! `status`.

use super::state::Source;
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::{MemberReport, Report};
use crate::cluster::planner::divergence::Compare;
use crate::support::{join, now};
use anyhow::Result;
use indicatif::BinaryBytes;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let cluster = options.source.one().await?;
    let survey =
        Observer::new(options.source.env()?, cluster.actor()).take_compared_inventory(Compare::IfCheap).await?;
    let report = Report::new(&survey);
    super::print(&if options.json {
        serde_json::to_string_pretty(&report)?
    } else {
        table(&cluster.address, &report) + &survey.connection_errors()
    })?;
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn table(address: &str, report: &Report) -> String {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let row = |member: &MemberReport| {
        [
            member.name.clone(),
            member.host.clone(),
            member.status.into(),
            if report.leader.as_ref() == Some(&member.name) { "leader" } else { "" }.into(),
            or_dash(member.version.clone()),
            or_dash(member.db_size_bytes.map(|bytes| BinaryBytes(bytes.unsigned_abs()).to_string())),
            or_dash(member.db_in_use_bytes.map(|bytes| BinaryBytes(bytes.unsigned_abs()).to_string())),
            or_dash(member.certificates_end.map(|end| (end - now()).div_euclid(86_400).to_string())),
        ]
    };
    let heading =
        ["MEMBER", "HOST", "STATUS", "ROLE", "VERSION", "SIZE", "IN USE", "CERTIFICATE DAYS"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(report.members.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 8]| {
        join(row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))), "  ")
            .trim_end()
            .to_owned()
    };
    let alarms = if report.alarms.is_empty() { "none".into() } else { report.alarms.join(", ") };
    let health = if report.healthy { "healthy" } else { "NOT healthy" };
    format!(
        "{}\n\n{address} is {health}. Failures tolerated: {}. Alarms: {alarms}.",
        join(rows.iter().map(line), "\n"),
        report.failures_tolerated
    )
}
