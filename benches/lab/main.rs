//! Measures whole Terraform commands on the lab. Name some parts to run only those; the soaks run only when named.

#[path = "../../tests/lab/mod.rs"]
pub mod lab;

mod archive;
mod endurance;
mod floor;
mod scale;
mod speed;
mod systemd;

use std::time::{Duration, Instant};

fn main() {
    lab::wrapper::run_if_started_as_provider();
    let parts: [(&str, fn()); 11] = [
        ("speed", speed::against_the_floor),
        ("systemd", systemd::against_systemctl),
        ("latency", speed::with_latency),
        ("replace", speed::replacing_a_dead_host),
        ("scale", scale::many_resources),
        ("snapshot", scale::a_large_database),
        ("archive", archive::archiving_and_replaying),
        ("compare", scale::comparing_data),
        ("supervisor", endurance::supervisor),
        ("soak", endurance::killed_applies_under_docker),
        ("soak-systemd", endurance::killed_applies_under_systemd),
    ];
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    lab::prepare();
    for (name, part) in parts.into_iter().filter(|(name, _)| {
        if named.is_empty() { !name.starts_with("soak") } else { named.iter().any(|one| one == name) }
    }) {
        println!("\n## {name}\n");
        part();
    }
}

/// In seconds.
fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn median_of_five(mut sample: impl FnMut() -> f64) -> f64 {
    median((0..5).map(|_| sample()).collect())
}

/// A line of `/proc/<pid>/status`, in MiB.
fn memory(pid: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))
        .ok()
        .filter(|status| status.contains("terraform-provi"))?;
    Some(status.lines().find(|line| line.starts_with(field))?.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
}

/// Runs a command, and gives the most memory that any provider process under it had, in MiB.
fn peak_memory(tf: &lab::terraform::Terraform, arguments: &str) -> f64 {
    let (mut running, mut peak) = (tf.start(arguments), 0.0_f64);
    while !running.has_ended() {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", running.child.id())).into_iter().flatten().flatten();
        let children: String =
            tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
        peak = children.split_whitespace().filter_map(|pid| memory(pid.parse().ok()?, "VmHWM")).fold(peak, f64::max);
        std::thread::sleep(Duration::from_millis(10));
    }
    running.resume().exits(0);
    peak
}

/// Logs cost time, and only the tests read them.
fn quiet(tf: lab::terraform::Terraform) -> lab::terraform::Terraform {
    tf.with_env("TF_LOG_PROVIDER", "").with_env("TF_LOG_PATH", "")
}
