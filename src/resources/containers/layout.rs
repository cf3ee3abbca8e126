//! The schema of `flexkube_containers`.

use crate::resources::schema::{
    FLAG, NUMBER, TEXT, any_number, at_most_one, block, computed, list_of, map_of, optional, required, secret,
};
use crate::resources::{container_state, ssh};
use std::sync::LazyLock;
use tf_provider::schema::Block;

pub const BLOCKS: &str = "host_configured_container";

pub static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let mount = [
        (
            "source",
            optional(TEXT, "Required. A path on the host. With a final slash, the directory is made if it is missing."),
        ),
        ("target", optional(TEXT, "Required. The path in the container.")),
        ("propagation", optional(TEXT, "Docker's bind propagation, such as `rshared`.")),
    ];
    let port = [
        ("ip", optional(TEXT, "The host's address to publish on. Default: all.")),
        ("port", optional(NUMBER, "The port, on the host and in the container alike.")),
        ("protocol", optional(TEXT, "`tcp`, `udp` or `sctp`. Default `tcp`.")),
    ];
    let config = [
        (
            "name",
            required(TEXT, "The container's name in Docker. It is never taken from a container that is not ours."),
        ),
        ("image", required(TEXT, "Pulled if the host lacks it.")),
        ("args", optional(list_of(TEXT), "The command or its arguments.")),
        ("entrypoint", optional(list_of(TEXT), "Default: the image's.")),
        (
            "env",
            secret(optional(
                map_of(TEXT),
                "Environment variables. An imported container keeps its own until this is set.",
            )),
        ),
        ("user", optional(TEXT, "The user to run as. A numeric one also owns `config_files`.")),
        ("group", optional(TEXT, "The group to run as. A numeric one also owns `config_files`.")),
        ("network_mode", optional(TEXT, "Docker's network mode, such as `host`.")),
        ("pid_mode", optional(TEXT, "Docker's PID mode.")),
        ("ipc_mode", optional(TEXT, "Docker's IPC mode.")),
        ("privileged", optional(FLAG, "Default `false`.")),
    ];
    let config = block(
        "What to run. Required.",
        config,
        [
            ("mount", any_number(block("A bind mount.", mount, []))),
            ("port", any_number(block("A published port.", port, []))),
        ],
    );
    let docker = block(
        "Docker.",
        [("host", optional(TEXT, "Where Docker listens, as the host sees it. Default `unix:///var/run/docker.sock`."))],
        [],
    );
    let runtime = block("The container engine.", [], [("docker", at_most_one(docker))]);
    let container =
        block("The container. Required.", [], [("config", at_most_one(config)), ("runtime", at_most_one(runtime))]);
    let own = [
        ("name", required(TEXT, "Tells this block from the others.")),
        (
            "config_files",
            secret(optional(
                map_of(TEXT),
                "Contents by path on the host, written with mode 0600. A change restarts nothing, and files outlive the container.",
            )),
        ),
    ];
    let outputs = vec![
        ("id", computed(TEXT, "Random, and made at creation.")),
        ("host_keys", computed(map_of(TEXT), "The SSH key that each host first presented.")),
    ];
    let blocks = [(
        BLOCKS,
        any_number(block(
            "One container on one host.",
            own,
            [("container", at_most_one(container)), ssh::host_block()],
        )),
    )];
    block(
        "Containers with their files, on any hosts. Only a container that changed is recreated.",
        [outputs, container_state::attributes()].concat(),
        blocks,
    )
});
