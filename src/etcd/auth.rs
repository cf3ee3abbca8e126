//! etcd's own users and roles.

use super::error::{explain, says};
use crate::support::Secret;
use anyhow::{Result, ensure};
use etcd_client::{Client, PermissionType, RoleRevokePermissionOptions, UserAddOptions};
use std::collections::BTreeSet;

/// The user that the provider's certificate names, and the role that may do anything.
pub const ROOT: &str = "root";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub key: Vec<u8>,
    /// Empty for a single key.
    pub range_end: Vec<u8>,
    pub access: Access,
}

impl Permission {
    pub fn key(key: &str, access: Access) -> Self {
        Self { key: key.into(), range_end: vec![], access }
    }

    pub fn prefix(prefix: &str, access: Access) -> Self {
        // No byte of UTF-8 is 0xff, so the last can always be raised. A zero byte stands for "from the start" and "to
        // the end".
        match prefix.as_bytes().split_last() {
            Some((last, rest)) => Self { key: prefix.into(), range_end: [rest, &[last + 1]].concat(), access },
            None => Self { key: vec![0], range_end: vec![0], access },
        }
    }

    pub fn has_range_of(&self, other: &Self) -> bool {
        (&self.key, &self.range_end) == (&other.key, &other.range_end)
    }

    pub fn as_prefix(&self) -> Option<String> {
        let prefix = if self.key == [0] || self.key.is_empty() {
            String::new()
        } else {
            String::from_utf8(self.key.clone()).ok()?
        };
        (Self::prefix(&prefix, self.access).range_end == self.range_end).then_some(prefix)
    }
}

/// Turns an error from etcd that has `words` into None. This makes each change idempotent.
fn unless<T>(words: &str, outcome: Result<T, etcd_client::Error>) -> Result<Option<T>> {
    match outcome.map_err(explain) {
        Err(error) if says(&error, words) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The root user has no password unless a `flexkube_etcd_user` gave it one: it logs in by certificate.
pub async fn switch(etcd: &Client, on: bool) -> Result<()> {
    let mut client = etcd.clone();
    if !on {
        return client.auth_disable().await.map(drop).map_err(explain);
    }
    unless(
        "already exists",
        client.user_add(ROOT, crate::support::random_id() + &crate::support::random_id(), None).await,
    )?;
    unless("already exists", client.role_add(ROOT).await)?;
    client.user_grant_role(ROOT, ROOT).await.map_err(explain)?;
    client.auth_enable().await.map(drop).map_err(explain)
}

pub async fn read_role(etcd: &Client, name: &str) -> Result<Option<BTreeSet<Permission>>> {
    let role = unless("not found", etcd.clone().role_get(name).await)?;
    let permission = |found: &etcd_client::Permission| {
        let access = [Access::Read, Access::Write, Access::ReadWrite]
            .get(found.get_type() as usize)
            .copied()
            .unwrap_or(Access::ReadWrite);
        Permission { key: found.key().into(), range_end: found.range_end().into(), access }
    };
    Ok(role.map(|role| role.permissions().iter().map(permission).collect()))
}

/// Grants before it revokes, so that clients are not briefly denied a permission that they keep.
pub async fn write_role(etcd: &Client, name: &str, wanted: &BTreeSet<Permission>) -> Result<()> {
    let mut client = etcd.clone();
    unless("already exists", client.role_add(name).await)?;
    let present = read_role(etcd, name).await?.unwrap_or_default();
    let revoke = async |old: &Permission| {
        let range = RoleRevokePermissionOptions::new().with_range_end(old.range_end.clone());
        unless("not granted", etcd.clone().role_revoke_permission(name, old.key.clone(), Some(range)).await)
    };
    for new in wanted {
        // etcd changes in place only the first of the permissions that start at one key. For any other it adds a
        // second.
        let alike = || present.iter().filter(|old| old.has_range_of(new));
        let crowded =
            alike().count() > 1 || present.union(wanted).any(|other| other.key == new.key && !other.has_range_of(new));
        if crowded && alike().any(|old| old != new) {
            revoke(new).await?;
        } else if present.contains(new) {
            continue;
        }
        let kind = match new.access {
            Access::Read => PermissionType::Read,
            Access::Write => PermissionType::Write,
            Access::ReadWrite => PermissionType::Readwrite,
        };
        let grant = etcd_client::Permission::new(kind, new.key.clone()).with_range_end(new.range_end.clone());
        client.role_grant_permission(name, grant).await.map_err(explain)?;
    }
    for old in present.iter().filter(|old| !wanted.iter().any(|new| new.has_range_of(old))) {
        revoke(old).await?;
    }
    Ok(())
}

pub async fn delete_role(etcd: &Client, name: &str) -> Result<()> {
    unless("not found", etcd.clone().role_delete(name).await).map(drop)
}

/// The user's roles.
pub async fn read_user(etcd: &Client, name: &str) -> Result<Option<BTreeSet<String>>> {
    Ok(unless("not found", etcd.clone().user_get(name).await)?.map(|user| user.roles().iter().cloned().collect()))
}

/// Whether the user can authenticate with the password. With auth off etcd cannot check it, and the answer is true.
pub async fn password_holds(etcd: &Client, name: &str, password: &Secret) -> Result<bool> {
    match etcd.auth_client().authenticate(name.into(), password.0.clone()).await.map_err(explain) {
        Err(error) if says(&error, "authentication failed") => Ok(false),
        Err(error) if !says(&error, "not enabled") => Err(error),
        _ => Ok(true),
    }
}

/// `password` is set only if `renew` says so, since a change ends the user's sessions.
pub async fn write_user(
    etcd: &Client,
    name: &str,
    password: Option<&Secret>,
    renew: bool,
    roles: &BTreeSet<String>,
) -> Result<()> {
    let mut client = etcd.clone();
    let chosen = password.is_some();
    // etcd can never give a password to a user that was made without one, so an unguessable one stands for none.
    let password = password
        .map_or_else(|| crate::support::random_id() + &crate::support::random_id(), |password| password.0.clone());
    if unless("already exists", client.user_add(name, password.clone(), Some(UserAddOptions::new())).await)?.is_none()
        && renew
    {
        client.user_change_password(name, password.clone()).await.map_err(explain)?;
        ensure!(
            !chosen || password_holds(etcd, name, &Secret(password)).await?,
            "{name} was made with --no-password, and etcd never lets such a user have one. Leave the password out, or delete the user and apply again"
        );
    }
    let present = read_user(etcd, name).await?.unwrap_or_default();
    for role in roles.difference(&present) {
        let granted = client.user_grant_role(name, role).await.map_err(explain);
        granted.map_err(|error| error.context(format!("cannot grant the role {role:?}, which must exist first")))?;
    }
    for role in present.difference(roles).filter(|role| (name, role.as_str()) != (ROOT, ROOT)) {
        client.user_revoke_role(name, role).await.map_err(explain)?;
    }
    Ok(())
}

pub async fn delete_user(etcd: &Client, name: &str) -> Result<()> {
    unless("not found", etcd.clone().user_delete(name).await).map(drop)
}
