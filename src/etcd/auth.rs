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
        match prefix.as_bytes().split_last() {
            // UTF-8 has no byte 0xff, so the last byte can always be incremented.
            Some((last, rest)) => Self { key: prefix.into(), range_end: [rest, &[last + 1]].concat(), access },
            // To etcd, the range from a zero byte to a zero byte is all keys.
            None => Self { key: vec![0], range_end: vec![0], access },
        }
    }

    pub fn has_same_range(&self, other: &Self) -> bool {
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
fn ignore_error<T>(words: &str, outcome: Result<T, etcd_client::Error>) -> Result<Option<T>> {
    match outcome.map_err(explain) {
        Err(error) if says(&error, words) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Turns auth on or off. etcd needs a root user first, which gets a random password that nobody keeps: the provider logs
/// in by certificate.
pub async fn set_enabled(etcd: &Client, on: bool) -> Result<()> {
    let mut client = etcd.clone();
    if !on {
        return client.auth_disable().await.map(drop).map_err(explain);
    }
    ignore_error(
        "already exists",
        client.user_add(ROOT, crate::support::random_id() + &crate::support::random_id(), None).await,
    )?;
    ignore_error("already exists", client.role_add(ROOT).await)?;
    client.user_grant_role(ROOT, ROOT).await.map_err(explain)?;
    client.auth_enable().await.map(drop).map_err(explain)
}

pub async fn read_role(etcd: &Client, name: &str) -> Result<Option<BTreeSet<Permission>>> {
    let role = ignore_error("not found", etcd.clone().role_get(name).await)?;
    let permission = |found: &etcd_client::Permission| {
        // These are in the order of etcd's own numbers. A number that a later etcd adds counts as the widest access.
        let access = [Access::Read, Access::Write, Access::ReadWrite]
            .get(found.get_type() as usize)
            .copied()
            .unwrap_or(Access::ReadWrite);
        Permission { key: found.key().into(), range_end: found.range_end().into(), access }
    };
    Ok(role.map(|role| role.permissions().iter().map(permission).collect()))
}

/// Grants before it revokes, so that clients are not briefly denied a permission that they keep. The exception is a
/// range whose access etcd cannot update in place.
pub async fn write_role(etcd: &Client, name: &str, wanted: &BTreeSet<Permission>) -> Result<()> {
    let mut client = etcd.clone();
    ignore_error("already exists", client.role_add(name).await)?;
    let present = read_role(etcd, name).await?.unwrap_or_default();
    let revoke = async |old: &Permission| {
        let range = RoleRevokePermissionOptions::new().with_range_end(old.range_end.clone());
        ignore_error("not granted", etcd.clone().role_revoke_permission(name, old.key.clone(), Some(range)).await)
    };
    for new in wanted {
        // Of the permissions that start at one key, etcd updates only the first in place. For any other it adds a
        // duplicate, so that range is revoked first.
        let same_range = || present.iter().filter(|old| old.has_same_range(new));
        let cannot_update_in_place = same_range().count() > 1
            || present.union(wanted).any(|other| other.key == new.key && !other.has_same_range(new));
        if cannot_update_in_place && same_range().any(|old| old != new) {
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
    for old in present.iter().filter(|old| !wanted.iter().any(|new| new.has_same_range(old))) {
        revoke(old).await?;
    }
    Ok(())
}

pub async fn delete_role(etcd: &Client, name: &str) -> Result<()> {
    ignore_error("not found", etcd.clone().role_delete(name).await).map(drop)
}

pub async fn user_names(etcd: &Client) -> Result<BTreeSet<String>> {
    Ok(etcd.clone().user_list().await.map_err(explain)?.users().iter().cloned().collect())
}

/// etcd 3.4 has no call for this, so the answer is read from how a login fails.
pub async fn is_enabled(etcd: &Client) -> Result<bool> {
    match etcd.auth_client().authenticate(String::new(), String::new()).await.map_err(explain) {
        Err(error) if says(&error, "not enabled") => Ok(false),
        Err(error) if !says(&error, "authentication failed") => Err(error),
        _ => Ok(true),
    }
}

/// The user's roles.
pub async fn read_user(etcd: &Client, name: &str) -> Result<Option<BTreeSet<String>>> {
    Ok(ignore_error("not found", etcd.clone().user_get(name).await)?.map(|user| user.roles().iter().cloned().collect()))
}

/// Whether the user can authenticate with the password. With auth off etcd cannot check it, and the answer is true.
pub async fn password_is_accepted(etcd: &Client, name: &str, password: &Secret) -> Result<bool> {
    match etcd.auth_client().authenticate(name.into(), password.0.clone()).await.map_err(explain) {
        Err(error) if says(&error, "authentication failed") => Ok(false),
        Err(error) if !says(&error, "not enabled") => Err(error),
        _ => Ok(true),
    }
}

/// An existing user's password changes only with `change_password`, since that ends the user's sessions.
pub async fn write_user(
    etcd: &Client,
    name: &str,
    password: Option<&Secret>,
    change_password: bool,
    roles: &BTreeSet<String>,
) -> Result<()> {
    let mut client = etcd.clone();
    let chosen = password.is_some();
    // etcd can never give a password to a user that was made without one, so an unguessable one stands for none.
    let password = password
        .map_or_else(|| crate::support::random_id() + &crate::support::random_id(), |password| password.0.clone());
    if ignore_error("already exists", client.user_add(name, password.clone(), Some(UserAddOptions::new())).await)?
        .is_none()
        && change_password
    {
        client.user_change_password(name, password.clone()).await.map_err(explain)?;
        ensure!(
            !chosen || password_is_accepted(etcd, name, &Secret(password)).await?,
            "{name} was made with `etcdctl user add --no-password`, and etcd never lets such a user have one. Leave the password out, or delete the user and apply again"
        );
    }
    let present = read_user(etcd, name).await?.unwrap_or_default();
    for role in roles.difference(&present) {
        let granted = client.user_grant_role(name, role).await.map_err(explain);
        granted.map_err(|error| error.context(format!("cannot grant the role {role:?}, which must exist first")))?;
    }
    // etcd does not let the user root lose the role root.
    for role in present.difference(roles).filter(|role| (name, role.as_str()) != (ROOT, ROOT)) {
        client.user_revoke_role(name, role).await.map_err(explain)?;
    }
    Ok(())
}

pub async fn delete_user(etcd: &Client, name: &str) -> Result<()> {
    ignore_error("not found", etcd.clone().user_delete(name).await).map(drop)
}
