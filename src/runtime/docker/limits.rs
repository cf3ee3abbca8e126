//! Puts a member's limits into the request that creates its container, and reads them back.

use crate::runtime::{Container, HostOptions, Limits};
use crate::support::json;
use serde_json::{Value, json};

/// Tells the limits that were configured from those that a member was imported with.
const LIMITS_LABEL: &str = "io.flexkube.limits";

pub(super) fn add_to(request: &mut Value, limits: Limits) {
    let Some(options) = request["HostConfig"].as_object_mut().filter(|_| !limits.is_empty()) else { return };
    remove_overridden(options, limits);
    options.extend(limits.memory_bytes.map(|bytes| ("Memory".into(), bytes.into())));
    options.extend(limits.cpu_percent.map(|percent| ("NanoCpus".into(), (percent * 10_000_000).into())));
    if let Some(count) = limits.open_files {
        let others = options.get("Ulimits").and_then(Value::as_array).into_iter().flatten().cloned();
        let all = others.chain([json!({ "Name": "nofile", "Soft": count, "Hard": count })]).collect();
        options.insert("Ulimits".into(), all);
    }
    request["Labels"][LIMITS_LABEL] = json(&limits).into();
}

/// Undoes `add_to`.
pub(super) fn read_back(mut container: Container) -> Container {
    let label = container.labels.remove(LIMITS_LABEL);
    container.limits = label.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    remove_overridden(&mut container.host_options, container.limits);
    container
}

/// Docker refuses a container that has two limits on the same thing.
fn remove_overridden(options: &mut HostOptions, limits: Limits) {
    let of_memory = ["Memory", "MemorySwap", "MemoryReservation"].iter().filter(|_| limits.memory_bytes.is_some());
    let of_cpu = ["NanoCpus", "CpuPeriod", "CpuQuota"].iter().filter(|_| limits.cpu_percent.is_some());
    for name in of_memory.chain(of_cpu) {
        options.remove(*name);
    }
    if let Some(ulimits) = options.get_mut("Ulimits").and_then(Value::as_array_mut) {
        ulimits.retain(|ulimit| limits.open_files.is_none() || ulimit["Name"] != "nofile");
    }
}
