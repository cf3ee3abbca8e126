//! Containers as libflexkube writes them in YAML, which is also what the Go provider's `state_yaml` holds.

use super::hosted_containers::{ContainerStatus, HostedContainer, HostedContainers};
use crate::runtime::Container;
use crate::runtime::docker::Socket;
use crate::ssh::{Route, Ssh};
use crate::support::yaml;
use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    config_files: BTreeMap<String, String>,
    container: Body,
    host: Host,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    config: Container,
    runtime: BTreeMap<String, BTreeMap<String, String>>,
    status: ContainerStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Host {
    ssh: Option<Ssh>,
}

pub fn read(containers: &serde_json::Value) -> Result<HostedContainers, String> {
    let entries =
        Option::<BTreeMap<String, Entry>>::deserialize(containers).map_err(|_| "it does not describe containers")?;
    let to_container = |Entry { config_files, container, host }| {
        let docker = container
            .runtime
            .get("docker")
            .and_then(|docker| docker.get("host"))
            .filter(|url| !["", Socket::DEFAULT].contains(&url.as_str()));
        HostedContainer {
            route: Route { ssh: host.ssh, docker: docker.cloned(), ..Route::default() },
            container: container.config,
            files: config_files,
            status: container.status,
        }
    };
    Ok(entries.into_iter().flatten().map(|(key, entry)| (key, to_container(entry))).collect())
}

pub fn read_state(text: &str) -> Result<HostedContainers, String> {
    read(&yaml::parse::<serde_json::Value>(text)?["state"])
}

pub fn print_state(all_hosted: &HostedContainers) -> String {
    print("state", all_hosted, true)
}

pub fn print_config(all_hosted: &HostedContainers) -> String {
    print("containers", all_hosted, false)
}

pub fn host(route: &Route) -> serde_json::Value {
    route.ssh.as_ref().map_or(json!({ "direct": {} }), |ssh| json!({ "ssh": ssh }))
}

fn print(root: &str, all_hosted: &HostedContainers, with_status: bool) -> String {
    let entry = |hosted: &HostedContainer| {
        json!({
            "configFiles": Some(&hosted.files).filter(|files| !files.is_empty()),
            "container": {
                "config": hosted.container,
                "runtime": { "docker": { "host": hosted.route.docker.as_deref().unwrap_or(Socket::DEFAULT) } },
                "status": Some(&hosted.status).filter(|_| with_status),
            },
            "host": host(&Route { ssh: hosted.route.ssh.clone().map(Ssh::with_defaults), ..Route::default() }),
        })
    };
    yaml::print(
        &json!({ root: all_hosted.iter().map(|(key, hosted)| (key, entry(hosted))).collect::<BTreeMap<_, _>>() }),
    )
}
