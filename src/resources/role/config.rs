//! Validates a role's arguments, and converts its permissions to and from etcd's.

use super::model::{PermissionBlock, RoleModel};
use crate::cluster::config::Spec;
use crate::etcd::auth::{Access, Permission, ROOT};
use crate::resources::common::access::read_access;
use crate::resources::model::{ConfigReader, parse};
use std::collections::BTreeSet;

const ACCESS_NAMES: [(&str, Access); 3] =
    [("read", Access::Read), ("write", Access::Write), ("readwrite", Access::ReadWrite)];

pub struct RoleConfig {
    pub spec: Spec,
    pub name: String,
    pub permissions: BTreeSet<Permission>,
}

/// Only validation refuses two permissions for the same keys. etcd allows them, so a state may have them.
pub fn validate(role: &ConfigReader<RoleModel>) {
    let permissions = read_permissions(role);
    for (index, (block, permission)) in permissions.iter().enumerate() {
        if permissions[..index].iter().any(|(_, earlier)| earlier.has_same_range(permission)) {
            block.error("Another permission has the same keys. Keep one, with readwrite if it is to allow both.");
        }
    }
    read_cluster_and_name(role);
}

pub fn read_role(role: &ConfigReader<RoleModel>) -> Option<RoleConfig> {
    let permissions = read_permissions(role).into_iter().map(|(_, permission)| permission).collect();
    read_cluster_and_name(role).map(|(spec, name)| RoleConfig { spec, name, permissions })
}

fn read_cluster_and_name(role: &ConfigReader<RoleModel>) -> Option<(Spec, String)> {
    let name = role.name().required(|name| match name {
        ROOT => Err("The role root is built in, and the provider depends on it. Grant it to a user instead.".into()),
        name => parse::single_line(name),
    });
    Some((read_access(&role.cluster())?, name?))
}

/// Returns each known permission with its block.
fn read_permissions<'a>(role: &ConfigReader<'a, RoleModel>) -> Vec<(ConfigReader<'a, PermissionBlock>, Permission)> {
    let mut permissions = vec![];
    for block in role.permission().items() {
        let access_name = block.access().one_of(&ACCESS_NAMES.map(|(name, _)| name));
        let access = ACCESS_NAMES.iter().find(|(name, _)| Some(*name) == access_name);
        let access = access.map_or(Access::Read, |(_, access)| *access);
        if block.has_unknown() {
            continue;
        }
        match (block.key().non_empty(), block.prefix().as_str()) {
            (Some(key), None) => permissions.push((block, Permission::key(&key, access))),
            (None, Some(prefix)) => permissions.push((block, Permission::prefix(prefix, access))),
            _ => block.error("Set one of key and prefix."),
        }
    }
    permissions
}

/// A range that is not a prefix cannot be configured. It is shown as the key "a up to b", and an apply revokes it.
pub fn permission_block(permission: &Permission) -> PermissionBlock {
    let access = ACCESS_NAMES.iter().find(|(_, access)| *access == permission.access);
    let prefix = permission.as_prefix();
    let mut key = String::from_utf8_lossy(&permission.key).into_owned();
    if !permission.range_end.is_empty() {
        key += &format!(" up to {}", String::from_utf8_lossy(&permission.range_end));
    }
    PermissionBlock {
        key: prefix.is_none().then_some(key).into(),
        prefix: prefix.into(),
        access: access.map(|(name, _)| name.to_string()).into(),
    }
}
