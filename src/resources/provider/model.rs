//! The attributes of the `provider` block.

use crate::plugin::List;
use crate::plugin::schema::Block;
use crate::resources::common::ssh::SshBlock;
use crate::resources::model::model;

pub fn schema() -> Block {
    ProviderModel::schema().top_level("Runs etcd clusters on plain hosts, under systemd, Docker or Podman.")
}

model! {
    pub struct ProviderModel {
        ssh: List<SshBlock> = SshBlock::schema().at_most_one(
            "Defaults for every host that is reached over SSH, and the login for imports. It never makes a local \
             member remote, and its secrets never reach the state."
        ),
    }
}
