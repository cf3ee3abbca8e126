//! Where rootless Docker differs. Its daemon has a network and an `/etc` of its own, which are not the host's.

use super::Docker;
use crate::etcd::Url;
use crate::runtime::shell::quote;
use crate::runtime::{Container, Helper, Port, Runtime};
use crate::support::{UserError, json};
use anyhow::{Result, bail};
use http::Method;
use std::collections::BTreeMap;

/// Holds the arguments that `with_published_ports` has replaced, by their position.
const REPLACED_LABEL: &str = "io.flexkube.listen";

impl Docker {
    pub(super) async fn is_rootless(&self) -> Result<bool> {
        Ok(self.engine.is_docker() && self.has_security_option("name=rootless").await?)
    }

    /// The daemon would make a missing directory in its own `/etc`, which is in memory and lost when it restarts.
    pub(super) async fn check_directory_is_shared(&self, helper: Helper, directory: &str) -> Result<()> {
        let proof = format!("{directory}/.seen-by-the-host");
        let made = self.host.run(&format!("mkdir -p {} && : >{}", quote(directory), quote(&proof))).await?;
        if made.exit_code != 0 || !self.files(helper, None).exists(&proof).await? {
            let detail = format!(
                "Docker on {} is rootless. As root, make the directories {directory} and /var/lib/etcd there, and give them to \
                 the user who runs Docker. Then restart that Docker, and apply again.",
                self.host.route
            );
            bail!(UserError::new("Rootless Docker cannot write the member's files", detail));
        }
        Ok(())
    }

    /// Connections to a published port seem to come from here.
    pub(super) async fn bridge_gateway(&self) -> Result<Option<String>> {
        let bridge = self.request(Method::GET, "/networks/bridge", None).await?.unwrap_or_default();
        let settings = &bridge["IPAM"]["Config"][0];
        // Docker leaves the gateway out until it has restarted once. It is the subnet's first address.
        let first_address = || {
            let subnet: std::net::Ipv4Addr = settings["Subnet"].as_str()?.split('/').next()?.parse().ok()?;
            Some(std::net::Ipv4Addr::from_bits(subnet.to_bits() + 1).to_string())
        };
        Ok(settings["Gateway"].as_str().map(String::from).or_else(first_address))
    }
}

/// For a container that is meant for the host's network: it listens on all addresses of a bridge instead, and its ports
/// are published at the addresses that it was to listen on.
pub(super) fn with_published_ports(container: &Container) -> Container {
    let (mut bridged, mut replaced) = (Container { network_mode: None, ..container.clone() }, BTreeMap::new());
    for (index, arg) in bridged.args.iter_mut().enumerate() {
        let Some((flag, urls)) = arg.split_once('=').filter(|(flag, _)| flag.starts_with("--listen-")) else {
            continue;
        };
        let mut inside = vec![];
        for Url { host, port, plain } in urls.split(',').filter_map(Url::parse) {
            let ip = if host == "localhost" { "127.0.0.1".into() } else { host };
            bridged.ports.push(Port { ip, port, protocol: "tcp".into(), published: None });
            inside.push(format!("{}://0.0.0.0:{port}", if plain { "http" } else { "https" }));
        }
        inside.dedup();
        let rewritten = format!("{flag}={}", inside.join(","));
        replaced.insert(index, std::mem::replace(arg, rewritten));
    }
    bridged.labels.insert(REPLACED_LABEL.into(), json(&replaced));
    bridged
}

/// Undoes `with_published_ports`.
pub(super) fn on_host_network(mut container: Container) -> Container {
    let label = container.labels.remove(REPLACED_LABEL);
    let Some(replaced) = label.and_then(|text| serde_json::from_str::<BTreeMap<usize, String>>(&text).ok()) else {
        return container;
    };
    for (index, original) in replaced {
        container.args.get_mut(index).into_iter().for_each(|arg| *arg = original.clone());
    }
    Container { network_mode: Some("host".into()), ports: vec![], ..container }
}
