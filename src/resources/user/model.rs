//! The attributes of `flexkube_etcd_user`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{model, optional, required, write_only};

pub fn schema() -> Block {
    UserModel::schema().top_level("An etcd user. An apply revokes any role that is not listed here.")
}

model! {
    pub struct UserModel {
        cluster: Value<String> = cluster_argument(),
        name: Value<String> = required(
            "The user's name. A client certificate with this common name logs in as the user. A change replaces the \
             user. The user `root` always keeps the role `root`, and is never deleted."
        ),
        password: Value<String> =
            optional(
                "The user's password, of up to 72 bytes. A user with no password logs in only with a certificate."
            ).sensitive(),
        password_wo: Value<String> = write_only(
            "The user's password, as a write-only argument that is stored in no plan or state. A refresh cannot tell \
             if it was changed in etcd. It needs Terraform or OpenTofu 1.11."
        ),
        password_wo_version: Value<Number> =
            optional(
                "Change this number whenever you change `password_wo`, because Terraform cannot see that change by \
                 itself."
            ),
        roles: List<String> = optional("The names of the user's roles. The roles must exist."),
    }
}
