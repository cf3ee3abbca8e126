//! Validates the arguments of `flexkube_containers`, and converts them to containers.

use super::model::{ContainersModel, HostedContainerBlock};
use crate::cluster::config::input::HostConfig;
use crate::cluster::config::is_name;
use crate::compat::hosted_containers::{HostedContainer, HostedContainers};
use crate::resources::common::container_model::{ConfigBlock, PortBlock};
use crate::resources::common::mount::read_mounts;
use crate::resources::common::ssh::read_host;
use crate::resources::model::{ConfigReader, parse};
use crate::runtime::docker::Socket;
use crate::runtime::{Container, Port};
use crate::ssh::Route;
use std::collections::BTreeMap;

pub fn read_containers(config: &ConfigReader<ContainersModel>) -> HostedContainers {
    let mut containers = HostedContainers::new();
    for block in config.host_configured_container().items() {
        let Some(container_config) = block.container().first().and_then(|container| container.config().first()) else {
            if !block.container().has_unknown() {
                block.error("This needs a container block, with a config block in it.");
            }
            continue;
        };
        let hosted = HostedContainer {
            route: read_route(&block),
            files: read_files(&block),
            container: read_container(&container_config),
            ..HostedContainer::default()
        };
        let name = &hosted.container.name;
        let has_same_name = |other: &HostedContainer| {
            other.route.engine_id() == hosted.route.engine_id() && other.container.name == *name
        };
        if !block.has_unknown() && containers.values().any(has_same_name) {
            container_config
                .name()
                .error(format!("Two containers on one host are named {name}. Give each its own name."));
        }
        if let Some(key) = block.name().required(parse::single_line)
            && containers.insert(key.clone(), hosted).is_some()
        {
            block.name().error(format!("Two blocks are named {key:?}. Give each its own name."));
        }
    }
    containers
}

fn read_route(block: &ConfigReader<HostedContainerBlock>) -> Route {
    let docker = block.container().first().and_then(|container| container.runtime().first()?.docker().first());
    let socket = docker.and_then(|docker| docker.host().parse(|url| Socket::parse(url).map(|_| url.to_owned())));
    let ssh = if let HostConfig::Ssh(ssh) = read_host(&block.host()) { Some(*ssh) } else { None };
    if ssh.as_ref().is_some_and(|ssh| ssh.address.is_none()) && !block.host().has_unknown() {
        block.host().error("The ssh block needs an address.");
    }
    Route { ssh, docker: socket.filter(|url| url != Socket::DEFAULT), ..Route::default() }
}

fn read_files(block: &ConfigReader<HostedContainerBlock>) -> BTreeMap<String, String> {
    for (path, file) in block.config_files().entries() {
        if let Err(cause) = parse::absolute_path(path) {
            file.error(cause);
        } else if path.ends_with('/') {
            file.error(format!("{path:?} is a directory, not a file."));
        }
    }
    block.config_files().string_map()
}

fn read_container(config: &ConfigReader<ConfigBlock>) -> Container {
    for (_, value) in config.env().entries().iter().filter(|(name, _)| name.is_empty() || name.contains('=')) {
        value.error("A variable's name cannot be empty or contain '='.");
    }
    Container {
        name: config.name().required(parse_container_name).unwrap_or_default(),
        image: config.image().required(parse::image).unwrap_or_default(),
        args: config.args().strings(),
        entrypoint: config.entrypoint().strings(),
        env: config.env().string_map(),
        user: config.user().single_line(),
        group: config.group().single_line(),
        network_mode: config.network_mode().single_line(),
        pid_mode: config.pid_mode().single_line(),
        ipc_mode: config.ipc_mode().single_line(),
        privileged: config.privileged().get().unwrap_or(false),
        mounts: read_mounts(&config.mount()),
        ports: config.port().items().iter().filter_map(read_port).collect(),
        ..Container::default()
    }
}

fn read_port(block: &ConfigReader<PortBlock>) -> Option<Port> {
    if block.port().is_absent() {
        block.port().error("Say which port to publish.");
    }
    let ip = block.ip().parse(|text| match text.parse::<std::net::IpAddr>() {
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err(format!("{text:?} is not an IP address.")),
    });
    let protocol = block.protocol().one_of(&["tcp", "udp", "sctp"]).unwrap_or("tcp").into();
    Some(Port { ip: ip.unwrap_or_default(), port: block.port().port_number()?, protocol, published: None })
}

fn parse_container_name(text: &str) -> Result<String, String> {
    match is_name(text) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "{text:?} cannot name a container. Use letters, digits, '_', '.' and '-', starting with a letter or digit."
        )),
    }
}
