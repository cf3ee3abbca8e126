//! The attributes of `flexkube_etcd_user`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{model, optional, required, write_only};

pub fn schema() -> Block {
    UserModel::schema().top_level("One of etcd's users, with exactly these roles.")
}

model! {
    pub struct UserModel {
        cluster: Value<String> = cluster_argument(),
        name: Value<String> = required(
            "A change replaces the user. A client certificate with this CN logs in as it. `root` always keeps the role \
             `root`, and is never deleted."
        ),
        password: Value<String> =
            optional("Up to 72 bytes. Without one, the user logs in by certificate only.").sensitive(),
        password_wo: Value<String> = write_only(
            "The same as `password`, but stored in no plan or state. It needs Terraform or OpenTofu 1.11. A refresh cannot \
             tell if it was changed in etcd."
        ),
        password_wo_version: Value<Number> =
            optional("Change this number whenever `password_wo` changes, because Terraform sees no change of that."),
        roles: List<String> = optional("The user's roles, which must exist."),
    }
}
