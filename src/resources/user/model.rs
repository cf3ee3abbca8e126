//! The attributes of `flexkube_etcd_user`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{model, optional, required};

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
        roles: List<String> = optional("The user's roles, which must exist."),
    }
}
