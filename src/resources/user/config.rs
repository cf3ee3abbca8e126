//! Validates a user's arguments.

use super::model::UserModel;
use crate::cluster::config::Spec;
use crate::resources::common::access::read_access;
use crate::resources::model::{ConfigReader, parse};
use crate::support::Secret;
use std::collections::BTreeSet;

/// bcrypt ignores further bytes, and newer versions of etcd refuse them.
const LONGEST_PASSWORD: usize = 72;

pub struct UserConfig {
    pub spec: Spec,
    pub name: String,
    pub password: Option<Secret>,
    pub roles: BTreeSet<String>,
}

pub fn read_user(user: &ConfigReader<UserModel>) -> Option<UserConfig> {
    let name = user.name().required(parse::single_line);
    let roles = user.roles().parse_each(parse::single_line);
    let argument = if user.password_wo().is_set() { user.password_wo() } else { user.password() };
    let password = argument.secret();
    if password.is_some() && user.password_wo().is_set() && user.password().secret().is_some() {
        argument.error("Set either password or password_wo.");
    }
    if password.as_ref().is_some_and(|password| password.0.len() > LONGEST_PASSWORD) {
        argument.error("etcd takes passwords of up to 72 bytes. Use a shorter one.");
    }
    Some(UserConfig { spec: read_access(&user.cluster())?, name: name?, password, roles })
}
