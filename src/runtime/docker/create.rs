//! Makes the request that creates a container, so that etcd runs whatever the image and the daemon assume.

use super::Docker;
use super::limits;
use super::rootless;
use crate::runtime::{Container, HostOptions, RuntimeKind, file_name, parent_and_name};
use crate::support::join;
use anyhow::Result;
use bollard::models::ImageConfig;
use serde_json::{Value, json};

/// These two labels hold the container's image and program as the provider named them, where the engine reports others.
const IMAGE_LABEL: &str = "io.flexkube.image";
const PROGRAM_LABEL: &str = "io.flexkube.program";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The fields of a `HostConfig` that a member keeps from one container to the next.
const HOST_OPTIONS: [&str; 34] = [
    "BlkioWeight",
    "BlkioWeightDevice",
    "BlkioDeviceReadBps",
    "BlkioDeviceWriteBps",
    "BlkioDeviceReadIOps",
    "BlkioDeviceWriteIOps",
    "CapAdd",
    "CapDrop",
    "CgroupParent",
    "CpuPeriod",
    "CpuQuota",
    "CpuShares",
    "CpusetCpus",
    "CpusetMems",
    "Dns",
    "DnsOptions",
    "DnsSearch",
    "ExtraHosts",
    "GroupAdd",
    "Init",
    "LogConfig",
    "Memory",
    "MemoryReservation",
    "MemorySwap",
    "NanoCpus",
    "OomKillDisable",
    "OomScoreAdj",
    "PidsLimit",
    "ReadonlyRootfs",
    "SecurityOpt",
    "Sysctls",
    "Tmpfs",
    "Ulimits",
    "UsernsMode",
];

impl Docker {
    pub(super) async fn creation_request(&self, container: &Container, restarts: bool) -> Result<Value> {
        if !self.runs_etcd {
            return Ok(serde_json::to_value(container.to_api(restarts))?);
        }
        let needs_bridge = container.network_mode.as_deref() == Some("host") && self.is_rootless().await?;
        let container = &if needs_bridge { rootless::with_published_ports(container) } else { container.clone() };
        let mut request = serde_json::to_value(container.to_api(restarts))?;
        let image = self.optional(self.api.inspect_image(&container.image).await)?.and_then(|image| image.config);
        override_image(&mut request, container, &image.unwrap_or_default(), self.engine);
        if self.engine == RuntimeKind::Podman {
            request["Labels"][IMAGE_LABEL] = container.image.clone().into();
            // The provider writes the member's files with no label for containers, so SELinux would deny it all of them.
            request["HostConfig"]["SecurityOpt"] = json!(["label=disable"]);
            if restarts {
                // Before version 5.8, Podman starts no container with another policy after a reboot.
                request["HostConfig"]["RestartPolicy"]["Name"] = "always".into();
            }
        } else if container.network_mode.as_deref() == Some("host") || container.host_options.is_empty() {
            // With `userns-remap`, Docker refuses the host's network otherwise, and root could not read its own files.
            request["HostConfig"]["UsernsMode"] = "host".into();
        }
        for (name, value) in &container.host_options {
            request["HostConfig"][name] = value.clone();
        }
        limits::add_to(&mut request, container.limits);
        Ok(request)
    }
}

fn override_image(request: &mut Value, container: &Container, image: &ImageConfig, engine: RuntimeKind) {
    let inherited: Vec<_> = image.env.iter().flatten().filter_map(|pair| pair.split_once('=')).collect();
    let mut env: Vec<_> = container.env.iter().map(|(name, value)| format!("{name}={value}")).collect();

    // A member's files belong to root, unless it was imported with a user.
    if container.user.is_none() && image.user.as_ref().is_some_and(|user| !user.is_empty()) {
        request["User"] = "0".into();
    }

    let is_unwanted = |name: &&str| container.unset_env.contains(*name) && !container.env.contains_key(*name);
    let unwanted: Vec<_> = inherited.iter().map(|(name, _)| *name).filter(is_unwanted).collect();
    match engine {
        RuntimeKind::Podman => request["UnsetEnv"] = json!(unwanted),
        _ => env.extend(unwanted.iter().map(|name| name.to_string())),
    }

    // Unless the image's own command shows that it has a program there, the engine searches for it from there on.
    let own_programs = || image.entrypoint.iter().chain(&image.cmd).flatten().filter(|word| word.starts_with('/'));
    if let [program] = &container.entrypoint[..]
        && let (directory, name) = parent_and_name(program)
        && !name.is_empty()
        && !own_programs().any(|own| parent_and_name(own) == (directory, "etcd"))
    {
        let of_image = inherited.iter().find(|(name, _)| *name == "PATH").map_or(DEFAULT_PATH, |(_, path)| path);
        let of_command = own_programs().map(|own| parent_and_name(own).0);
        env.retain(|pair| !pair.starts_with("PATH="));
        env.push(format!("PATH={}", join([directory, of_image].into_iter().chain(of_command), ":")));
        request["Entrypoint"] = json!([name]);
        request["Labels"][PROGRAM_LABEL] = program.clone().into();
    }
    request["Env"] = env.into();
}

/// Undoes what the engine and `creation_request` have changed, so that a container compares equal to what was asked for.
pub(super) fn as_requested(mut container: Container) -> Container {
    let names_it =
        |asked: &String| [asked.clone(), format!("{asked}:latest")].iter().any(|name| container.image.ends_with(name));
    // For an image that is named by its digest, Podman may report a tag.
    if let Some(asked) = container.labels.remove(IMAGE_LABEL).filter(|asked| names_it(asked) || asked.contains('@')) {
        container.image = asked;
    }
    let is_it = |asked: &String| matches!(&container.entrypoint[..], [name] if file_name(asked) == Some(name));
    if let Some(asked) = container.labels.remove(PROGRAM_LABEL).filter(is_it) {
        container.entrypoint = vec![asked];
    }
    limits::read_back(rootless::on_host_network(container))
}

/// Those of `HOST_OPTIONS` that are set in the `HostConfig` of an inspected container.
pub(super) fn host_options(host_config: &Value) -> HostOptions {
    // The default log driver without options never rotates, so the provider's own setting is the better one.
    let unset = [json!(null), json!(0), json!(false), json!(""), json!([]), json!({})];
    let is_default_log = |value: &Value| value["Type"] == "json-file" && unset.contains(&value["Config"]);
    let options = HOST_OPTIONS.iter().map(|name| (name.to_string(), host_config[name].clone()));
    let mut options: HostOptions =
        options.filter(|(_, value)| !unset.contains(value) && !is_default_log(value)).collect();
    // Podman reports the limit `nofile` as `RLIMIT_NOFILE`, and does not take that name back.
    for limit in options.get_mut("Ulimits").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(name)) = limit.get_mut("Name") {
            *name = name.trim_start_matches("RLIMIT_").to_lowercase();
        }
    }
    options
}
