//! The attributes of `flexkube_etcd_role`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::model::{model, optional, required};

pub fn schema() -> Block {
    RoleModel::schema().top_level("An etcd role. An apply removes any permission that is not listed here.")
}

model! {
    pub struct RoleModel {
        cluster: Value<String> = cluster_argument(),
        name: Value<String> = required(
            "The role's name. A change replaces the role. The role `root` is built in, and cannot be managed."
        ),
        permission: List<PermissionBlock> = PermissionBlock::schema().any_number(
            "Access that the role has to a key or to a range of keys."
        ),
    }
}

model! {
    pub struct PermissionBlock {
        key: Value<String> = optional(
            "The one key that the permission covers. Use either this or `prefix`."
        ),
        prefix: Value<String> = optional(
            "The permission covers every key that starts with this prefix. `\"\"` covers all keys."
        ),
        access: Value<String> = required("The kind of access: `read`, `write` or `readwrite`."),
    }
}
