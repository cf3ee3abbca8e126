//! Measures one member and its host: etcd's metrics, the clock and the disks.

use crate::cluster::observer::ConnectOptions;
use crate::cluster::planner::findings::{ClockReading, Sample};
use crate::cluster::record::{Entry, PROVIDER_DIR};
use crate::etcd::{Metrics, Url};
use crate::pki::Identity;
use crate::runtime::{parent_and_name, quote};
use crate::ssh::Host;
use anyhow::{Context, Result, anyhow, ensure};
use std::time::{Duration, Instant, SystemTime};
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

/// Long enough for a member that is held to 1% of a CPU.
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Of several tries the quickest counts.
const TRIES: u32 = 5;
/// A new connection, TLS and the answer take about so many round trips to the host.
const ROUND_TRIPS_OF_A_SCRAPE: u32 = 6;
const SAMPLE_DURATION: Duration = Duration::from_secs(2);
/// The longest time for which a member is measured while its sample is inconclusive.
const LONGEST_SAMPLE: Duration = Duration::from_secs(10);

pub async fn sample(host: &Host, options: &ConnectOptions) -> Result<Sample> {
    let (url, login, before) = first_scrape(host, options).await?;
    let (began, mut tries) = (Instant::now(), 0);
    let mut sample = Sample { after: before.clone(), before, duration: Duration::ZERO, response_time: Duration::MAX };
    let (mut quickest, mut round_trip) = (Duration::MAX, Duration::MAX);
    while tries < TRIES || sample.is_inconclusive() && sample.duration < LONGEST_SAMPLE {
        sleep(SAMPLE_DURATION / TRIES).await;
        let sent = Instant::now();
        match scrape(host, url, login).await {
            Ok(metrics) => (sample.after, tries) = (metrics, tries + 1),
            // The member answered the first scrape, so a timeout means that it is starved. It is not given all its tries.
            Err(error) if error.is::<Elapsed>() => tries = TRIES,
            Err(error) => return Err(error),
        }
        quickest = quickest.min(sent.elapsed());
        let sent = Instant::now();
        host.port_is_open("127.0.0.1", url.port).await?;
        round_trip = round_trip.min(sent.elapsed());
        sample.response_time = quickest.saturating_sub(round_trip * ROUND_TRIPS_OF_A_SCRAPE);
        sample.duration = began.elapsed();
    }
    Ok(sample)
}

/// Gives the URL and the login that have worked too.
async fn first_scrape<'a>(
    host: &Host,
    options: &'a ConnectOptions,
) -> Result<(&'a Url, Option<&'a Identity>, Metrics)> {
    let mut failure = anyhow!("it has no client URL");
    for url in &options.urls {
        for login in options.logins.iter().map(Some).chain([None]) {
            match scrape(host, url, login).await {
                Ok(metrics) => return Ok((url, login, metrics)),
                Err(error) if error.is::<Elapsed>() => return Err(error),
                Err(error) => failure = error,
            }
        }
    }
    Err(failure)
}

async fn scrape(host: &Host, url: &Url, login: Option<&Identity>) -> Result<Metrics> {
    timeout(TIME_LIMIT, Metrics::scrape(host, url, login)).await.context("it does not answer")?
}

pub async fn clock(host: &Host) -> Result<ClockReading> {
    let mut best = ClockReading { seconds_ahead: 0.0, error: f64::MAX };
    for _ in 0..TRIES {
        let (sent, began) = (SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64(), Instant::now());
        let stated: f64 =
            run(host, "date +%s.%N").await?.trim().parse().context("date prints no fractions of a second")?;
        let error = began.elapsed().as_secs_f64() / 2.0;
        if error < best.error {
            best = ClockReading { seconds_ahead: stated - (sent + error), error };
        }
    }
    Ok(best)
}

/// A user who may not enter a directory's parent asks about the nearest directory above it.
pub async fn free_bytes(host: &Host, entry: &Entry) -> Result<Vec<(String, i64)>> {
    let mut disks = vec![];
    for directory in entry.key.directories() {
        let script = format!(
            r#"path={}; while [ ! -e "$path" ]; do path=$(dirname "$path"); done; stat -f -c '%a %S' -- "$path""#,
            quote(directory)
        );
        let printed = run(host, &script).await?;
        let (blocks, block_size) = printed.trim().split_once(' ').context("stat gives no free space")?;
        disks.push((directory.clone(), blocks.parse::<i64>()?.saturating_mul(block_size.parse()?)));
    }
    Ok(disks)
}

/// The copies in the member's own directory, and in those beside it whose marker names this cluster.
pub async fn copies(host: &Host, entry: &Entry, incarnation: &str) -> Result<Vec<(String, i64)>> {
    let script = format!(
        r#"own={}
[ -r "$own" ] || {{ echo 'the SSH user may not read the data directory' >&2; exit 1; }}
for directory in {}/*; do
  [ "$directory" = "$own" ] || grep -qsF -- {} "$directory/{PROVIDER_DIR}/current.json" || continue
  for copy in "$directory/member" "$directory"/{PROVIDER_DIR}/*/member "$directory"/{PROVIDER_DIR}/before-*.db; do
    [ ! -f "$copy" ] && [ ! -f "$copy/snap/db" ] || printf '%s %s\0' "$(du -sk -- "$copy" | cut -f1 | head -n1)" "$copy"
  done
done"#,
        quote(&entry.key.data_dir),
        quote(parent_and_name(&entry.key.data_dir).0.trim_end_matches('/')),
        quote(incarnation)
    );
    let printed = run(host, &script).await?;
    let copies = printed.split_terminator('\0').filter_map(|line| line.split_once(' '));
    Ok(copies
        .map(|(kibibytes, path)| (path.into(), kibibytes.parse::<i64>().unwrap_or(0).saturating_mul(1024)))
        .collect())
}

async fn run(host: &Host, script: &str) -> Result<String> {
    let output = timeout(TIME_LIMIT, host.run(script)).await.context("its host does not answer")??;
    ensure!(output.exit_code == 0, "{}", output.stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
