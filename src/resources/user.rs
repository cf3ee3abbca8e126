//! `flexkube_etcd_user`.

use super::config_reader::{ConfigReader, Reader, Tell, word};
use super::schema::{self, TEXT, block, list_of, optional, required, secret};
use super::value::{Edit, list};
use super::{Flexkube, access_attribute, is_only_a_name, read_access};
use crate::cluster::config::Spec;
use crate::etcd::auth::{self, ROOT};
use crate::plugin::Upgrade;
use crate::support::Secret;
use async_trait::async_trait;
use std::collections::BTreeSet;
use std::sync::LazyLock;
use tf_provider::schema::Block;
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

/// bcrypt reads no more, and newer versions of etcd refuse more.
const LONGEST_PASSWORD: usize = 72;

static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let attributes = [
        access_attribute(),
        (
            "name",
            required(
                TEXT,
                "A change replaces the user. A client certificate with this CN logs in as it. `root` always keeps the role `root`, and is never deleted.",
            ),
        ),
        ("password", secret(optional(TEXT, "Up to 72 bytes. Without one, the user logs in by certificate only."))),
        ("roles", optional(list_of(TEXT), "The user's roles, which must exist.")),
    ];
    block("One of etcd's users, with exactly these roles.", attributes, [])
});

struct Settings {
    spec: Spec,
    name: String,
    password: Option<Secret>,
    roles: BTreeSet<String>,
}

fn settings(config: ConfigReader) -> Option<Settings> {
    let (name, password, roles) =
        (config.get("name").required(word), config.get("password").secret(), config.get("roles").words());
    if password.as_ref().is_some_and(|password| password.0.len() > LONGEST_PASSWORD) {
        config.get("password").fault("etcd takes passwords of up to 72 bytes. Use a shorter one.");
    }
    Some(Settings { spec: read_access(&config)?, name: name?, password, roles: roles.into_iter().collect() })
}

pub struct User(pub Flexkube);

impl User {
    async fn write(&self, diags: &mut Diagnostics, prior: &ValueAny, planned: ValueAny) -> Option<(ValueAny, ())> {
        let Settings { spec, name, password, roles } = Reader::quietly(diags, &planned, settings)??;
        let renew = prior.field("password") != planned.field("password");
        let written = self
            .0
            .with_etcd(&spec, 3, async |etcd| auth::write_user(&etcd, &name, password.as_ref(), renew, &roles).await)
            .await;
        diags.check("The user cannot be written", written).map(|()| (planned, ()))
    }
}

impl Upgrade for User {}

#[async_trait]
impl Resource for User {
    type State<'a> = ValueAny;
    type PrivateState<'a> = ();
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, settings).map(drop)
    }

    async fn read<'a>(&self, diags: &mut Diagnostics, mut state: ValueAny, _: (), _: ()) -> Option<(ValueAny, ())> {
        if is_only_a_name(&state) {
            return Some((state, ()));
        }
        let Settings { spec, name, password, roles } = Reader::quietly(diags, &state, settings)??;
        let found = self.0.with_etcd(&spec, 1, async |etcd| {
            let Some(roles) = auth::read_user(&etcd, &name).await? else { return Ok(None) };
            Ok(Some((
                roles,
                if let Some(password) = &password { auth::password_holds(&etcd, &name, password).await? } else { true },
            )))
        });
        match found.await {
            Ok(None) => state = ValueAny::Null,
            Ok(Some((mut found, password_holds))) => {
                found.retain(|role| name != ROOT || role != ROOT || roles.contains(ROOT));
                if found != roles {
                    state.set("roles", list(found));
                }
                if !password_holds {
                    state.set("password", ValueAny::Null);
                }
            }
            Err(error) => diags.warn(format!("The user {name} could not be checked"), format!("{error:#}")),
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
        self.write(diags, &ValueAny::Null, planned).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        _: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        self.write(diags, &prior, planned).await
    }

    async fn destroy<'a>(&self, diags: &mut Diagnostics, prior: ValueAny, _: (), _: ()) -> Option<()> {
        if is_only_a_name(&prior) {
            diags.warn("Nothing was deleted in etcd", "Only its name had been imported. Use etcdctl to delete it.");
            return Some(());
        }
        let Settings { spec, name, .. } = Reader::quietly(diags, &prior, settings)??;
        // The provider logs in as root, so that user only loses its password and its further roles.
        let deleted = self.0.with_etcd(&spec, 3, async |etcd| match name.as_str() {
            ROOT => auth::write_user(&etcd, ROOT, None, true, &BTreeSet::new()).await,
            name => auth::delete_user(&etcd, name).await,
        });
        diags.check("The user cannot be deleted", deleted.await)
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, ())> {
        Some((self.0.import_account(diags, "The user cannot be imported", &id).await?, ()))
    }
}
