//! The blocks that configure a container. They are arguments of `flexkube_containers`, and also part of `state`.

use super::mount::MountBlock;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::model::{model, optional, required};

model! {
    pub struct ConfigBlock {
        name: Value<String> =
            required("The container's name in Docker. It is never taken from a container that this resource does not manage."),
        image: Value<String> = required("Pulled if the host lacks it."),
        args: List<String> = optional("The command or its arguments."),
        entrypoint: List<String> = optional("Default: the image's."),
        env: Map<String> =
            optional("Environment variables. An imported container keeps its own until this is set.").sensitive(),
        user: Value<String> = optional("The user to run as. A numeric one also owns `config_files`."),
        group: Value<String> = optional("The group to run as. A numeric one also owns `config_files`."),
        network_mode: Value<String> = optional("Docker's network mode, such as `host`."),
        pid_mode: Value<String> = optional("Docker's PID mode."),
        ipc_mode: Value<String> = optional("Docker's IPC mode."),
        privileged: Value<bool> = optional("Default `false`."),
        mount: List<MountBlock> = MountBlock::schema().any_number("A bind mount."),
        port: List<PortBlock> = PortBlock::schema().any_number("A published port."),
    }
}

model! {
    pub struct PortBlock {
        ip: Value<String> = optional("The host's address to publish on. Default: all."),
        port: Value<Number> = optional("The port, on the host and in the container alike."),
        protocol: Value<String> = optional("`tcp`, `udp` or `sctp`. Default `tcp`."),
    }
}

model! {
    pub struct RuntimeBlock {
        docker: List<DockerBlock> = DockerBlock::schema().at_most_one("Docker."),
    }
}

model! {
    pub struct DockerBlock {
        host: Value<String> =
            optional("Where Docker listens, as the host sees it. Default `unix:///var/run/docker.sock`."),
    }
}
