//! The supervisor's metrics. They are built anew at each scrape, so those of a removed cluster or member disappear.

use crate::backup::Time;
use crate::cluster::observer::report::Report;
use crate::support::{Timestamp, lock, now};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Watched {
    report: Option<Report>,
    client_certificates: BTreeMap<String, Timestamp>,
    standing_down: bool,
    failing: bool,
    snapshot_time: Option<Timestamp>,
    /// The archive has every change up to then. Until that is known, it is the time at which archiving started.
    archived_until: Option<Time>,
    archive_gaps: u64,
    /// Failures, then successes.
    repairs: [u64; 2],
    snapshots: [u64; 2],
    defragmentations: u64,
    divergences: u64,
}

#[derive(Default)]
pub struct Metrics {
    clusters: Mutex<BTreeMap<String, Watched>>,
    added: Counter,
    changed: Counter,
    removed: Counter,
    failed: Counter,
    pub state_read_failures: Counter,
    state_read: AtomicBool,
}

impl Metrics {
    pub fn watch(&self, address: &str, client_certificates: BTreeMap<String, Timestamp>, changed: bool) {
        lock(&self.clusters).entry(address.into()).or_default().client_certificates = client_certificates;
        if changed { &self.changed } else { &self.added }.inc();
    }

    pub fn cluster_removed(&self, address: &str) {
        lock(&self.clusters).remove(address);
        self.removed.inc();
    }

    fn update(&self, address: &str, change: impl FnOnce(&mut Watched)) {
        lock(&self.clusters).get_mut(address).map(change);
    }

    pub fn observed(&self, address: &str, report: &Report, standing_down: bool) {
        self.update(address, |watched| (watched.report, watched.standing_down) = (Some(report.clone()), standing_down));
    }

    pub fn set_failing(&self, address: &str, failing: bool) {
        self.update(address, |watched| watched.failing = failing);
    }

    pub fn repaired(&self, address: &str, succeeded: bool, newly_failed: bool) {
        self.update(address, |watched| watched.repairs[usize::from(succeeded)] += 1);
        self.failed.inc_by(newly_failed.into());
    }

    pub fn snapshotted(&self, address: &str, succeeded: bool) {
        self.update(address, |watched| watched.snapshots[usize::from(succeeded)] += 1);
    }

    pub fn set_snapshot_time(&self, address: &str, time: Option<Timestamp>) {
        self.update(address, |watched| watched.snapshot_time = time);
    }

    pub fn archive_started(&self, address: &str) {
        self.update(address, |watched| watched.archived_until = watched.archived_until.or(Some(Time::now())));
    }

    pub fn archived(&self, address: &str, until: Time) {
        self.update(address, |watched| watched.archived_until = Some(until));
    }

    pub fn archive_has_gap(&self, address: &str) {
        self.update(address, |watched| watched.archive_gaps += 1);
    }

    pub fn defragmented(&self, address: &str, members: usize) {
        self.update(address, |watched| watched.defragmentations += members as u64);
    }

    pub fn found_divergence(&self, address: &str) {
        self.update(address, |watched| watched.divergences += 1);
    }

    /// Whether the last check of the cluster found no diverged member. It is false until the first check has ended.
    pub fn has_no_divergence(&self, address: &str) -> bool {
        let clusters = lock(&self.clusters);
        let report = clusters.get(address).and_then(|watched| watched.report.as_ref());
        report.is_some_and(|report| report.members.iter().all(|member| member.status != "diverged"))
    }

    pub fn state_was_read(&self) {
        self.state_read.store(true, Ordering::Relaxed);
    }

    /// Says that the supervisor works, not that the clusters do.
    pub fn is_ready(&self) -> bool {
        self.state_read.load(Ordering::Relaxed)
            && lock(&self.clusters).values().all(|watched| watched.report.is_some() || watched.failing)
    }

    pub fn text(&self) -> String {
        let (mut registry, clusters) = (Registry::with_prefix("flexkube"), lock(&self.clusters));
        let watched = Gauge::<i64>::default();
        watched.set(clusters.len() as i64);
        registry.register("clusters_watched", "Clusters in the state", watched);
        registry.register("clusters_added", "Clusters that appeared in the state", self.added.clone());
        registry.register(
            "clusters_changed",
            "Times that an apply changed a cluster in the state",
            self.changed.clone(),
        );
        registry.register("clusters_removed", "Clusters that left the state", self.removed.clone());
        registry.register("clusters_failed", "Times that a cluster's repairs began to fail", self.failed.clone());
        registry.register(
            "state_read_failures",
            "Times that the state could not be read again",
            self.state_read_failures.clone(),
        );

        let mut gauge = |name: &str, help: &str, series: &dyn Fn(&Watched) -> Vec<(Labels, i64)>| {
            let family = Family::<Labels, Gauge>::default();
            for (labels, value) in labelled(&clusters, series) {
                family.get_or_create(&labels).set(value);
            }
            registry.register(name, help, family);
        };
        let whole = |value: Option<i64>| value.map(|value| (vec![], value)).into_iter().collect::<Vec<_>>();
        let each = |watched: &Watched, value: fn(&crate::cluster::observer::report::MemberReport) -> Option<i64>| {
            let members = watched.report.iter().flat_map(|report| &report.members);
            members.filter_map(|member| Some((vec![("member", member.name.clone())], value(member)?))).collect()
        };
        gauge("cluster_healthy", "1 if every voter serves and there is no alarm", &|w| {
            whole(w.report.as_ref().map(|report| report.healthy.into()))
        });
        gauge("cluster_has_quorum", "1 if a member serves a linearizable read", &|w| {
            whole(w.report.as_ref().map(|report| report.has_quorum.into()))
        });
        gauge("cluster_failures_tolerated", "How many more voters may fail", &|w| {
            whole(w.report.as_ref().map(|report| report.failures_tolerated))
        });
        gauge("cluster_standing_down", "1 while the hosts are ahead of the state, and nothing is repaired", &|w| {
            whole(Some(w.standing_down.into()))
        });
        gauge("cluster_repair_failing", "1 while the last repair has failed", &|w| whole(Some(w.failing.into())));
        gauge("snapshot_age_seconds", "The age of the newest snapshot", &|w| {
            whole(w.snapshot_time.map(|time| now() - time))
        });
        gauge("archive_lag_seconds", "How long ago the archive last had every change", &|w| {
            whole(w.archived_until.map(|until| (Time::now().0 - until.0) / 1000))
        });
        gauge("member_healthy", "1 if the member serves", &|w| {
            each(w, |member| Some((member.status == "healthy").into()))
        });
        gauge("member_drained", "1 while the member is drained", &|w| {
            each(w, |member| Some((member.status == "drained").into()))
        });
        gauge("member_diverged", "1 if the member's data differs from that of other members", &|w| {
            each(w, |member| Some((member.status == "diverged").into()))
        });
        gauge("member_db_size_bytes", "The size of the member's database", &|w| each(w, |member| member.db_size_bytes));
        gauge("certificate_expiry_timestamp_seconds", "When the first of the member's certificates expires", &|w| {
            each(w, |member| member.certificates_end)
        });
        gauge("client_certificate_expiry_timestamp_seconds", "When a client certificate in the state expires", &|w| {
            w.client_certificates.iter().map(|(client, expiry)| (vec![("client", client.clone())], *expiry)).collect()
        });

        let mut counter = |name: &str, help: &str, series: &dyn Fn(&Watched) -> Vec<(Labels, i64)>| {
            let family = Family::<Labels, Counter>::default();
            for (labels, value) in labelled(&clusters, series) {
                family.get_or_create(&labels).inc_by(value.unsigned_abs());
            }
            registry.register(name, help, family);
        };
        let by_outcome = |counts: [u64; 2]| {
            ["failure", "success"]
                .into_iter()
                .zip(counts)
                .map(|(outcome, count)| (vec![("outcome", outcome.to_owned())], count as i64))
                .collect()
        };
        counter("repairs", "Repairs, by outcome", &|w| by_outcome(w.repairs));
        counter("snapshots", "Snapshots, by outcome", &|w| by_outcome(w.snapshots));
        counter("archive_gaps", "Times that etcd compacted changes before they were archived", &|w| {
            whole(w.archived_until.map(|_| w.archive_gaps as i64))
        });
        counter("divergences", "Times that a member's data was found to differ", &|w| {
            whole(Some(w.divergences as i64))
        });
        counter("defragmentations", "Members defragmented", &|w| whole(Some(w.defragmentations as i64)));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        text
    }
}

/// The library writes label values as they are, and an address such as `cluster["a"]` has quotes.
fn labelled(
    clusters: &BTreeMap<String, Watched>,
    series: &dyn Fn(&Watched) -> Vec<(Labels, i64)>,
) -> Vec<(Labels, i64)> {
    let escape = |(name, value): (&'static str, String)| {
        (name, value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    let of = |(address, watched): (&String, &Watched)| {
        let label = |(labels, value): (Labels, i64)| {
            ([("cluster", address.clone())].into_iter().chain(labels).map(escape).collect(), value)
        };
        series(watched).into_iter().map(label).collect::<Vec<_>>()
    };
    clusters.iter().flat_map(of).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_stays_text_in_a_label() {
        let metrics = super::Metrics::default();
        metrics.watch("c[\"a\\b\"]", Default::default(), false);
        assert!(
            metrics.text().contains(r#"flexkube_cluster_standing_down{cluster="c[\"a\\b\"]"} 0"#),
            "{}",
            metrics.text()
        );
        metrics.cluster_removed("c[\"a\\b\"]");
        assert!(!metrics.text().contains("cluster=") && metrics.text().contains("flexkube_clusters_removed_total 1"));
    }
}
