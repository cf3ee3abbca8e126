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
            "Default SSH settings for every host that is reached over SSH, also during an import. Terraform does not \
             store this block, so its secrets never reach the state. It does not affect a member on the machine that \
             runs Terraform."
        ),
    }
}
