//! The blocks that configure a container. They are arguments of `flexkube_containers`, and also part of `state`.

use super::mount::MountBlock;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::model::{model, optional, required};

model! {
    pub struct ConfigBlock {
        name: Value<String> =
            required(
                "The container's name in Docker. The provider refuses a name that a container outside this resource \
                 has."
            ),
        image: Value<String> = required("The container's image. The host pulls it if it does not have it."),
        args: List<String> = optional("The container's command, or the arguments for its entrypoint."),
        entrypoint: List<String> = optional("The container's entrypoint. Default: that of the image."),
        env: Map<String> =
            optional(
                "The container's environment variables. An imported container keeps those that it has until this is \
                 set."
            ).sensitive(),
        user: Value<String> = optional(
            "The user as which the container runs. If it is a number, it also owns the `config_files`."
        ),
        group: Value<String> = optional(
            "The group as which the container runs. If it is a number, it also owns the `config_files`."
        ),
        network_mode: Value<String> = optional("Docker's network mode, such as `host`."),
        pid_mode: Value<String> = optional("Docker's PID mode."),
        ipc_mode: Value<String> = optional("Docker's IPC mode."),
        privileged: Value<bool> = optional("Whether the container is privileged. Default `false`."),
        mount: List<MountBlock> = MountBlock::schema().any_number("A bind mount for the container."),
        port: List<PortBlock> = PortBlock::schema().any_number(
            "A port of the container to publish on the host."
        ),
    }
}

model! {
    pub struct PortBlock {
        ip: Value<String> = optional(
            "The host's IP address on which to publish the port. Default: all addresses."
        ),
        port: Value<Number> = optional(
            "The port's number, which is the same on the host and in the container."
        ),
        protocol: Value<String> = optional("The port's protocol: `tcp`, `udp` or `sctp`. Default `tcp`."),
    }
}

model! {
    pub struct RuntimeBlock {
        docker: List<DockerBlock> = DockerBlock::schema().at_most_one("Settings for Docker."),
    }
}

model! {
    pub struct DockerBlock {
        host: Value<String> =
            optional(
                "The address of the Docker daemon, as seen from the host. Default `unix:///var/run/docker.sock`."
            ),
    }
}
