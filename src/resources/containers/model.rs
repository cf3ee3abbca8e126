//! The attributes of `flexkube_containers`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Value};
use crate::resources::common::container_model::{ConfigBlock, RuntimeBlock};
use crate::resources::common::container_state::ContainerOutputs;
use crate::resources::common::ssh::HostBlock;
use crate::resources::model::{computed, model, optional, required};

pub fn schema() -> Block {
    ContainersModel::schema().top_level(
        "Docker containers with their configuration files, on any hosts. An apply recreates only the containers \
             that have changed.",
    )
}

model! {
    pub struct ContainersModel {
        host_configured_container: List<HostedContainerBlock> =
            HostedContainerBlock::schema().any_number("One container, with its files and its host."),
        id: Value<String> = computed("A random ID that the resource gets when it is created."),
        host_keys: Map<String> = computed(
            "The SSH host key that each host presented at the first connection."
        ),
        containers: ContainerOutputs = ContainerOutputs::schema(),
    }
}

model! {
    pub struct HostedContainerBlock {
        name: Value<String> = required("A name for this block, which must be unique within the resource."),
        config_files: Map<String> = optional(
            "Files to write on the host, as their contents by path. They get mode 0600, and stay when the container \
             is removed. A change does not restart the container."
        ).sensitive(),
        container: List<ContainerBlock> = ContainerBlock::schema().at_most_one(
            "Required. The container's settings and its runtime."
        ),
        host: List<HostBlock> = HostBlock::schema().at_most_one("How the provider reaches the host."),
    }
}

model! {
    pub struct ContainerBlock {
        config: List<ConfigBlock> = ConfigBlock::schema().at_most_one(
            "Required. The container's image, command, mounts and other settings."
        ),
        runtime: List<RuntimeBlock> = RuntimeBlock::schema().at_most_one(
            "Settings for the container engine."
        ),
    }
}
