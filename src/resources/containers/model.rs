//! The attributes of `flexkube_containers`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Value};
use crate::resources::common::container_model::{ConfigBlock, RuntimeBlock};
use crate::resources::common::container_state::ContainerOutputs;
use crate::resources::common::ssh::HostBlock;
use crate::resources::model::{computed, model, optional, required};

pub fn schema() -> Block {
    ContainersModel::schema()
        .top_level("Containers with their files, on any hosts. Only a container that changed is recreated.")
}

model! {
    pub struct ContainersModel {
        host_configured_container: List<HostedContainerBlock> =
            HostedContainerBlock::schema().any_number("One container on one host."),
        id: Value<String> = computed("Random, and made at creation."),
        host_keys: Map<String> = computed("The SSH key that each host first presented."),
        containers: ContainerOutputs = ContainerOutputs::schema(),
    }
}

model! {
    pub struct HostedContainerBlock {
        name: Value<String> = required("Tells this block from the others."),
        config_files: Map<String> = optional(
            "Contents by path on the host, written with mode 0600. A change restarts nothing, and files outlive the \
             container."
        ).sensitive(),
        container: List<ContainerBlock> = ContainerBlock::schema().at_most_one("The container. Required."),
        host: List<HostBlock> = HostBlock::schema().at_most_one("Where it runs."),
    }
}

model! {
    pub struct ContainerBlock {
        config: List<ConfigBlock> = ConfigBlock::schema().at_most_one("What to run. Required."),
        runtime: List<RuntimeBlock> = RuntimeBlock::schema().at_most_one("The container engine."),
    }
}
