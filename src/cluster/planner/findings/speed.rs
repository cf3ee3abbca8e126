//! Findings about what makes a cluster slow. Each needs most or all of several measurements to be bad, so that a host
//! which is busy for a moment raises none.

use super::{Evidence, Finding, Sample};
use crate::cluster::config::flags;
use crate::etcd::Metrics;
use std::time::Duration;

/// etcd needs about 10 ms of CPU for a TLS handshake and its metrics.
const SLOWEST_RESPONSE: Duration = Duration::from_millis(350);
/// A disk is judged by so many operations of a sample.
const FEWEST_OPERATIONS: f64 = 5.0;
/// A disk whose operations take this long in all is judged even if they were fewer.
const BUSY_SECONDS: f64 = 1.0;
const DEFAULT_HEARTBEAT_MILLISECONDS: u64 = 100;
const LEADER_CHANGES: &str = "etcd_server_leader_changes_seen_total";
/// An apply or a drain makes one or two.
const MOST_ELECTIONS_AN_HOUR: f64 = 5.0;

struct DiskCheck {
    check: &'static str,
    histogram: &'static str,
    operations: &'static str,
    /// In seconds. It is the bound of the first bucket above etcd's advice.
    slow: f64,
    advice: &'static str,
}

const DISK_CHECKS: [DiskCheck; 2] = [
    DiskCheck {
        check: "slow-fsync",
        histogram: "etcd_disk_wal_fsync_duration_seconds",
        operations: "fsyncs of its WAL",
        slow: 0.016,
        advice: "10 ms",
    },
    DiskCheck {
        check: "slow-commit",
        histogram: "etcd_disk_backend_commit_duration_seconds",
        operations: "commits to its database",
        slow: 0.032,
        advice: "25 ms",
    },
];

impl DiskCheck {
    /// Few operations of a very slow disk fit into a sample.
    fn can_be_judged_by(&self, metrics: &Metrics) -> bool {
        let get = |suffix| metrics.get(&format!("{}_{suffix}", self.histogram)).unwrap_or(0.0);
        get("count") >= FEWEST_OPERATIONS || get("sum") >= BUSY_SECONDS
    }
}

impl Sample {
    fn is_starved(&self) -> bool {
        self.response_time > SLOWEST_RESPONSE
    }

    /// Whether the member should be measured for longer. If it seems starved, its host may only be busy for a moment.
    pub fn is_inconclusive(&self) -> bool {
        let now = self.after.since(&self.before);
        self.is_starved() || !DISK_CHECKS.iter().all(|disk| disk.can_be_judged_by(&now))
    }
}

pub fn starved_processes(evidence: &Evidence) -> Vec<Finding> {
    let starved = evidence.samples().filter(|(_, sample)| sample.is_starved());
    let findings = starved.map(|(key, sample)| {
        let cpu_seconds = sample.after.since(&sample.before).get("process_cpu_seconds_total").unwrap_or(0.0);
        let figure = format!(
            "Its quickest answer took {} ms, and it got {:.0}% of a CPU meanwhile.",
            sample.response_time.as_millis(),
            100.0 * cpu_seconds / sample.duration.as_secs_f64()
        );
        let cause =
            "The process is starved: a CPU limit holds it back, other programs take the CPU, or the host swaps.";
        Finding::new("starved", figure, cause, "Raise cpus and memory in limits, or move the other work off its host.")
            .of(key)
    });
    findings.collect()
}

/// A starved process is slow at everything, whatever its disk.
pub fn slow_disks(evidence: &Evidence) -> Vec<Finding> {
    let samples = evidence.samples().filter(|(_, sample)| !sample.is_starved());
    let findings = samples.flat_map(|(key, sample)| {
        DISK_CHECKS.iter().filter_map(move |disk| {
            let figure = format!("{} etcd needs 99% below {}.", slowness(disk, sample)?, disk.advice);
            let cause = "Its disk is slow, or other programs keep it busy.";
            let way_out = "Move it to a faster disk with data_dir, or give its WAL a disk of its own with wal_dir.";
            Some(Finding::new(disk.check, figure, cause, way_out).of(key))
        })
    });
    findings.collect()
}

/// The disk is slow now, or it has had long stalls since the member started.
fn slowness(disk: &DiskCheck, sample: &Sample) -> Option<String> {
    let now = sample.after.since(&sample.before);
    let least_count = if disk.can_be_judged_by(&now) { 1.0 } else { FEWEST_OPERATIONS };
    let periods = [
        (now, disk.slow, least_count, 0.5, "just now"),
        (sample.after.clone(), disk.slow * 4.0, 5000.0, 0.01, "since it started"),
    ];
    periods.into_iter().find_map(|(metrics, bound, least_count, largest_share, period)| {
        let (slow, count) = metrics.count_above(disk.histogram, bound)?;
        let figure = format!("{slow} of {count} {} {period} took over {} ms.", disk.operations, bound * 1000.0);
        (count >= least_count && slow > count * largest_share).then_some(figure)
    })
}

pub fn round_trips(evidence: &Evidence) -> Vec<Finding> {
    let findings = evidence.inventory.inspections.iter().filter_map(|(key, inspection)| {
        let settings = flags::parse(&inspection.container.as_ref()?.config.args);
        let heartbeat = settings.get("heartbeat-interval").and_then(|text| text.parse().ok());
        let heartbeat = Duration::from_millis(heartbeat.unwrap_or(DEFAULT_HEARTBEAT_MILLISECONDS));
        let own_links = evidence.links.iter().filter(|link| link.from == key.name);
        let (round_trip, to) = own_links.filter_map(|link| Some((link.round_trip?, &link.to))).max()?;
        let (taken, interval) = (round_trip.as_millis(), heartbeat.as_millis());
        let figure = format!("A round trip to {to} takes {taken} ms, and the heartbeat interval is {interval} ms.");
        let way_out = format!(
            "Bring the members closer together, or set heartbeat-interval = {taken} and election-timeout = {} in extra_args.",
            taken * 10
        );
        let cause = "The hosts are far apart, or the network between them is congested.";
        // etcd advises an interval of 0.5 to 1.5 round trips.
        (round_trip > heartbeat * 3 / 2).then(|| Finding::new("round-trip", figure, cause, way_out).of(key))
    });
    findings.collect()
}

/// Each member counts from its own start, where it also counts the first leader that it sees.
pub fn elections(evidence: &Evidence) -> Vec<Finding> {
    let counts = evidence.samples().filter_map(|(key, Sample { before, after, .. })| {
        let is_electing_now = after.since(before).get(LEADER_CHANGES)? > 1.0;
        let changes = after.get(LEADER_CHANGES)? - 1.0;
        let minutes = (evidence.now as f64 - after.get("process_start_time_seconds")?) / 60.0;
        (is_electing_now || changes > MOST_ELECTIONS_AN_HOUR * (minutes / 60.0).max(1.0)).then_some((
            key,
            changes,
            minutes.max(1.0),
        ))
    });
    let finding = counts.max_by(|one, other| one.1.total_cmp(&other.1)).map(|(key, changes, minutes)| {
        Finding::new(
            "elections",
            format!("It has seen {changes} changes of leader in the {minutes:.0} min since it started."),
            "Heartbeats come late, because of a slow disk, a starved process or the network. Writes pause at each election.",
            "Correct what the other findings show, or raise heartbeat-interval and election-timeout in extra_args.",
        )
        .of(key)
    });
    finding.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No fsync falls into the sample itself.
    fn sample_after(quick: u32, stalled: u32) -> Sample {
        let name = DISK_CHECKS[0].histogram;
        let buckets = format!("{name}_bucket{{le=\"0.016\"}} {quick}\n{name}_bucket{{le=\"0.064\"}} {quick}\n");
        let metrics = Metrics::parse(&format!("{buckets}{name}_count {}\n", quick + stalled));
        Sample { before: metrics.clone(), after: metrics, duration: Duration::ZERO, response_time: Duration::ZERO }
    }

    #[test]
    fn past_stalls_count_only_among_many_fsyncs() {
        let found = |quick, stalled| slowness(&DISK_CHECKS[0], &sample_after(quick, stalled));
        assert_eq!(found(9800, 200).unwrap(), "200 of 10000 fsyncs of its WAL since it started took over 64 ms.");
        assert_eq!((found(9950, 50), found(98, 2)), (None, None));
    }
}
