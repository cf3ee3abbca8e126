//! The attributes of `flexkube_etcd_role`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{model, optional, required};

pub fn schema() -> Block {
    RoleModel::schema().top_level("One of etcd's roles, with exactly these permissions.")
}

model! {
    pub struct RoleModel {
        cluster: Value<String> = cluster_argument(),
        name: Value<String> = required("A change replaces the role. `root` is built in, and cannot be managed."),
        permission: List<PermissionBlock> = PermissionBlock::schema().any_number("What the role may do."),
    }
}

model! {
    pub struct PermissionBlock {
        key: Value<String> = optional("One key. Use this or `prefix`."),
        prefix: Value<String> = optional("Every key that starts with this. `\"\"` means all keys."),
        access: Value<String> = required("`read`, `write` or `readwrite`."),
    }
}
