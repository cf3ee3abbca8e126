//! `verify`: checks a snapshot or an archive, and says what it can restore. It needs no cluster and no state.

use super::snapshot::S3Options;
use crate::backup::archive::{Archive, Span};
use crate::backup::{Database, Identities, StorageLocation, unpack};
use crate::support::join;
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// A snapshot, a copy of a member's db, or an archive of `supervise --archive-to`
    #[arg(value_name = "PATH_OR_S3_URL")]
    backup: String,
    /// The age identity with which to decrypt it
    #[arg(long, visible_alias = "identity", value_name = "FILE")]
    identity_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    s3: S3Options,
}

#[derive(Default, Serialize)]
struct Report {
    location: String,
    kind: &'static str,
    etcd_version: Option<String>,
    restorable: Vec<Restorable>,
    warnings: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Restorable {
    first_revision: i64,
    last_revision: i64,
    /// Only an archive has times.
    first_time: Option<String>,
    last_time: Option<String>,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let is_key = options.identity_file.as_ref().is_some_and(|path| Identities::is_in(&path.to_string_lossy()));
    ensure!(!is_key, "--identity-file takes the path of a file, not the key itself");
    let (location, identities) =
        (options.s3.locate(&options.backup)?, Identities::read(options.identity_file.as_deref())?);
    let reports = check(&location, &identities).await.with_context(|| location.to_string())?;
    let text = match &reports[..] {
        [only] if options.json => serde_json::to_string_pretty(only)?,
        several if options.json => serde_json::to_string_pretty(several)?,
        all => join(all, "\n\n"),
    };
    super::print(&text)?;
    Ok(if reports.iter().all(|report| report.problems.is_empty()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn check(location: &StorageLocation, identities: &Identities) -> Result<Vec<Report>> {
    if location.is_file().await? {
        return Ok(vec![of_snapshot(location.to_string(), unpack(location, identities).await)]);
    }
    let mut reports = vec![];
    for archive in Archive::all_in(location).await? {
        let (spans, problems) = archive.verify(identities).await?;
        let (location, restorable) = (archive.location.to_string(), spans.into_iter().map(Restorable::from).collect());
        reports.push(Report { location, kind: "archive", restorable, problems, ..Report::default() });
    }
    Ok(reports)
}

fn of_snapshot(location: String, database: Result<Database>) -> Report {
    let Database { summary, had_hash, .. } = match database {
        Ok(database) => database,
        Err(error) => {
            let problems = vec![format!("The provider cannot use the file: {error:#}.")];
            return Report { location, kind: "file", problems, ..Report::default() };
        }
    };
    let (first_revision, last_revision) = (summary.oldest_revision, summary.revision);
    Report {
        location,
        kind: if had_hash { "snapshot" } else { "database" },
        etcd_version: summary.version.map(|version| version.minor_text()),
        restorable: vec![Restorable { first_revision, last_revision, first_time: None, last_time: None }],
        warnings: Vec::from_iter(
            (!had_hash).then(|| format!("This copy of a member's database {}", Database::WHAT_A_COPY_LACKS)),
        ),
        problems: vec![],
    }
}

impl From<Span> for Restorable {
    fn from(Span { first_revision, last_revision, first_time, last_time, .. }: Span) -> Self {
        Self {
            first_revision,
            last_revision,
            first_time: Some(first_time.to_string()),
            last_time: Some(last_time.to_string()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.location, self.kind)?;
        self.etcd_version.iter().try_for_each(|version| write!(f, " of etcd {version}"))?;
        for span in &self.restorable {
            write!(f, "\n  Can restore the revisions {} to {}", span.first_revision, span.last_revision)?;
            if let Some((first, last)) = span.first_time.as_ref().zip(span.last_time.as_ref()) {
                write!(f, ", from {first} to {last}")?;
            }
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\n  Warning: {warning}"))?;
        self.problems.iter().try_for_each(|problem| write!(f, "\n  Problem: {problem}"))
    }
}
