//! `flexkube_etcd_role`.

use super::config_reader::{ConfigReader, Reader, Tell, word};
use super::schema::{self, TEXT, any_number, block, optional, required};
use super::value::{Edit, list, object};
use super::{Flexkube, access_attribute, is_only_a_name, read_access};
use crate::cluster::config::Spec;
use crate::etcd::auth::{self, Access, Permission, ROOT};
use crate::plugin::Upgrade;
use async_trait::async_trait;
use std::collections::BTreeSet;
use std::sync::LazyLock;
use tf_provider::schema::Block;
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

const ACCESS: [(&str, Access); 3] =
    [("read", Access::Read), ("write", Access::Write), ("readwrite", Access::ReadWrite)];

static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let permission = [
        ("key", optional(TEXT, "One key. Use this or `prefix`.")),
        ("prefix", optional(TEXT, "Every key that starts with this. `\"\"` means all keys.")),
        ("access", required(TEXT, "`read`, `write` or `readwrite`.")),
    ];
    let attributes = [
        access_attribute(),
        ("name", required(TEXT, "A change replaces the role. `root` is built in, and cannot be managed.")),
    ];
    block(
        "One of etcd's roles, with exactly these permissions.",
        attributes,
        [("permission", any_number(block("What the role may do.", permission, [])))],
    )
});

/// Each with its block.
fn permissions<'a>(config: &ConfigReader<'a>) -> Vec<(ConfigReader<'a>, Permission)> {
    let mut permissions = vec![];
    for block in config.get("permission").items() {
        let access = block
            .get("access")
            .one_of(&ACCESS.map(|(name, _)| name))
            .and_then(|chosen| ACCESS.iter().find(|(name, _)| *name == chosen));
        let access = access.map_or(Access::Read, |(_, access)| *access);
        let new = match (block.get("key").text(), block.get("prefix").value.as_text()) {
            _ if block.value.has_unknown() => continue,
            (Some(key), None) => Permission::key(&key, access),
            (None, Some(prefix)) => Permission::prefix(prefix, access),
            _ => {
                block.fault("Set one of key and prefix.");
                continue;
            }
        };
        permissions.push((block, new));
    }
    permissions
}

/// A state may hold these, since etcd allows them.
fn refuse_repeats(config: &ConfigReader) {
    let all = permissions(config);
    for (index, (block, new)) in all.iter().enumerate() {
        if all[..index].iter().any(|(_, old)| old.has_range_of(new)) {
            block.fault("Another permission has the same keys. Keep one, with readwrite if it is to allow both.");
        }
    }
}

fn settings(config: ConfigReader) -> Option<(Spec, String, BTreeSet<Permission>)> {
    let permissions = permissions(&config).into_iter().map(|(_, permission)| permission).collect();
    subject(&config).map(|(spec, name)| (spec, name, permissions))
}

/// The cluster, and the role's name.
fn subject(config: &ConfigReader) -> Option<(Spec, String)> {
    let name = config.get("name").required(|name| match name {
        ROOT => Err("The role root is built in, and the provider depends on it. Grant it to a user instead.".into()),
        name => word(name),
    });
    Some((read_access(config)?, name?))
}

fn permission_block(permission: &Permission) -> ValueAny {
    let (access, prefix) =
        (ACCESS.iter().find(|(_, access)| *access == permission.access).map(|(name, _)| *name), permission.as_prefix());
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    // A range that is no prefix cannot be configured. It shows as a key that says what it is, and an apply revokes it.
    let range =
        if permission.range_end.is_empty() { String::new() } else { format!(" up to {}", text(&permission.range_end)) };
    object! { key: prefix.is_none().then(|| text(&permission.key) + &range), prefix: prefix, access: access }
}

pub struct Role(pub Flexkube);

impl Role {
    async fn write(&self, diags: &mut Diagnostics, planned: ValueAny) -> Option<(ValueAny, ())> {
        let (spec, name, permissions) = Reader::quietly(diags, &planned, settings)??;
        let written = self.0.with_etcd(&spec, 3, async |etcd| auth::write_role(&etcd, &name, &permissions).await).await;
        diags.check("The role cannot be written", written).map(|()| (planned, ()))
    }
}

impl Upgrade for Role {}

#[async_trait]
impl Resource for Role {
    type State<'a> = ValueAny;
    type PrivateState<'a> = ();
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| {
            refuse_repeats(&config);
            subject(&config);
        })
    }

    async fn read<'a>(&self, diags: &mut Diagnostics, mut state: ValueAny, _: (), _: ()) -> Option<(ValueAny, ())> {
        if is_only_a_name(&state) {
            return Some((state, ()));
        }
        let (spec, name, known) = Reader::quietly(diags, &state, settings)??;
        match self.0.with_etcd(&spec, 1, async |etcd| auth::read_role(&etcd, &name).await).await {
            Ok(None) => state = ValueAny::Null,
            Ok(Some(found)) if found != known => state.set("permission", list(found.iter().map(permission_block))),
            Ok(Some(_)) => {}
            Err(error) => diags.warn(format!("The role {name} could not be checked"), format!("{error:#}")),
        }
        Some((state, ()))
    }

    async fn plan_create<'a>(
        &self,
        _: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, ())> {
        Some((config, ()))
    }

    async fn plan_update<'a>(
        &self,
        _: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, (), Vec<AttributePath>)> {
        let renamed = (prior.field("name") != config.field("name")).then(|| AttributePath::new("name"));
        Some((config, (), renamed.into_iter().collect()))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, _: (), _: ()) -> Option<()> {
        Some(())
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        _: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        self.write(diags, planned).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        planned: ValueAny,
        _: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        self.write(diags, planned).await
    }

    async fn destroy<'a>(&self, diags: &mut Diagnostics, prior: ValueAny, _: (), _: ()) -> Option<()> {
        if is_only_a_name(&prior) {
            diags.warn("Nothing was deleted in etcd", "Only its name had been imported. Use etcdctl to delete it.");
            return Some(());
        }
        let (spec, name, _) = Reader::quietly(diags, &prior, settings)??;
        diags.check(
            "The role cannot be deleted",
            self.0.with_etcd(&spec, 3, async |etcd| auth::delete_role(&etcd, &name).await).await,
        )
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, ())> {
        Some((self.0.import_account(diags, "The role cannot be imported", &id).await?, ()))
    }
}
