//! Reads the configuration of containers.

use super::layout::BLOCKS;
use crate::cluster::config::input::HostConfig;
use crate::compat::fleet::{Fleet, HostedContainer};
use crate::resources::config_reader::{ConfigReader, absolute_path, word};
use crate::resources::ssh;
use crate::resources::value::Edit;
use crate::runtime::docker::Socket;
use crate::runtime::{Container, Mount, Port};
use crate::ssh::Route;
use anyhow::Result;
use std::collections::BTreeSet;

pub fn image(text: &str) -> Result<String, String> {
    match text.len() <= 512
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c))
        && !text.contains("..")
        && !text.contains("//")
    {
        true => Ok(text.into()),
        false => Err(format!("{text:?} is not the name of an image. Write it as in registry.example/etcd:v3.5.33.")),
    }
}

pub fn mount(block: &ConfigReader) -> Option<Mount> {
    let (source, target) = (block.get("source").required(absolute_path), block.get("target").required(absolute_path));
    let propagation = block.get("propagation").one_of(&["private", "rprivate", "shared", "rshared", "slave", "rslave"]);
    Some(Mount { propagation: propagation.map(String::from), ..Mount::bind(&source?, &target?) })
}

pub fn distinct_mounts(blocks: &ConfigReader, read: impl Fn(&ConfigReader) -> Option<Mount>) -> Vec<Mount> {
    let mut targets = BTreeSet::new();
    let read = |block: &ConfigReader| {
        let mount = read(block)?;
        if !targets.insert(mount.normal().target) {
            block.get("target").fault(format!("Two mounts have the target {}. Keep one.", mount.target));
        }
        Some(mount)
    };
    blocks.items().iter().filter_map(read).collect()
}

fn read_container(config: &ConfigReader) -> Container {
    let port = |block: &ConfigReader| {
        if block.get("port").is_absent() {
            block.get("port").fault("Say which port to publish.");
        }
        let ip = block.get("ip").parse(|text| {
            text.parse::<std::net::IpAddr>()
                .map(|_| text.to_owned())
                .map_err(|_| format!("{text:?} is not an IP address."))
        });
        let protocol = block.get("protocol").one_of(&["tcp", "udp", "sctp"]).unwrap_or("tcp").into();
        Some(Port { ip: ip.unwrap_or_default(), port: block.get("port").port()?, protocol, published: None })
    };
    let name = |text: &str| match crate::cluster::config::is_name(text) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "{text:?} cannot name a container. Use letters, digits, '_', '.' and '-', starting with a letter or digit."
        )),
    };
    for (_, value) in config.get("env").entries().iter().filter(|(name, _)| name.is_empty() || name.contains('=')) {
        value.fault("A variable's name cannot be empty or contain '='.");
    }
    Container {
        name: config.get("name").required(name).unwrap_or_default(),
        image: config.get("image").required(image).unwrap_or_default(),
        args: config.get("args").texts(),
        entrypoint: config.get("entrypoint").texts(),
        env: config.get("env").text_map(),
        user: config.get("user").word(),
        group: config.get("group").word(),
        network_mode: config.get("network_mode").word(),
        pid_mode: config.get("pid_mode").word(),
        ipc_mode: config.get("ipc_mode").word(),
        privileged: config.get("privileged").flag().unwrap_or(false),
        mounts: distinct_mounts(&config.get("mount"), mount),
        ports: config.get("port").items().iter().filter_map(port).collect(),
        ..Container::default()
    }
}

pub fn read_fleet(config: &ConfigReader) -> Fleet {
    let mut fleet = Fleet::new();
    for block in config.get(BLOCKS).items() {
        let container = block.get("container").first();
        let Some(settings) = container.as_ref().and_then(|container| container.get("config").first()) else {
            if !block.get("container").value.has_unknown() {
                block.fault("This needs a container block, with a config block in it.");
            }
            continue;
        };
        let docker = container.and_then(|container| container.get("runtime").first()?.get("docker").first());
        let docker =
            docker.and_then(|docker| docker.get("host").parse(|url| Socket::parse(url).map(|_| url.to_owned())));
        let ssh = if let HostConfig::Ssh(ssh) = ssh::read_host(&block.get("host")) { Some(*ssh) } else { None };
        if ssh.as_ref().is_some_and(|ssh| ssh.address.is_none()) && !block.get("host").value.has_unknown() {
            block.get("host").fault("The ssh block needs an address.");
        }
        for (path, file) in block.get("config_files").entries() {
            if let Err(cause) = absolute_path(path).and_then(|_| {
                if path.ends_with('/') { Err(format!("{path:?} is a directory, not a file.")) } else { Ok(()) }
            }) {
                file.fault(cause);
            }
        }
        let route = Route { ssh, docker: docker.filter(|url| url != Socket::DEFAULT), recorded_keys: None };
        let placed = HostedContainer {
            route,
            container: read_container(&settings),
            files: block.get("config_files").text_map(),
            ..HostedContainer::default()
        };
        let twin = |other: &HostedContainer| {
            (other.route.engine_id(), &other.container.name) == (placed.route.engine_id(), &placed.container.name)
        };
        if !block.value.has_unknown() && fleet.values().any(twin) {
            settings.get("name").fault(format!(
                "Two containers on one host are named {}. Give each its own name.",
                placed.container.name
            ));
        }
        if let Some(key) = block.get("name").required(word).filter(|key| fleet.insert(key.clone(), placed).is_some()) {
            block.get("name").fault(format!("Two blocks are named {key:?}. Give each its own name."));
        }
    }
    fleet
}
