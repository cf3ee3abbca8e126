//! The provider: its own block, and the list of its resource types.

mod model;

use super::certificate;
use super::common::context::Context;
use super::common::ssh::{SshBlock, read_ssh};
use super::model::read_config;
use super::{cluster, containers, credentials, member, pki, role, snapshot, status, user};
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, Diagnostics, DynDataSource, DynResource, List, Object, Provider};
use model::ProviderModel;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Flexkube {
    context: Context,
}

impl Provider for Flexkube {
    type Config = ProviderModel;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &ProviderModel) {
        read_config(diags, config, |config| read_ssh(&config.ssh()));
    }

    fn configure(&self, diags: &mut Diagnostics, config: &ProviderModel) {
        if let Some(defaults) = read_config(diags, config, |config| read_ssh(&config.ssh())).flatten() {
            self.context.env.pool.set_defaults(defaults);
        }
        self.context.env.pool.set_unknown_defaults(unknown_ssh_settings(&config.ssh));
    }

    fn resources(&self) -> BTreeMap<&'static str, Box<dyn DynResource>> {
        let context = || self.context.clone();
        BTreeMap::from([
            ("flexkube_containers", Box::new(containers::Containers { context: context() }) as Box<dyn DynResource>),
            ("flexkube_etcd_certificate", Box::new(certificate::ClientCertificate { context: context() })),
            ("flexkube_etcd_cluster", Box::new(cluster::Cluster { context: context() })),
            ("flexkube_etcd_member", Box::new(member::EtcdMember::new(context()))),
            ("flexkube_etcd_role", Box::new(role::Role { context: context() })),
            ("flexkube_etcd_snapshot", Box::new(snapshot::Snapshot { context: context() })),
            ("flexkube_etcd_user", Box::new(user::User { context: context() })),
            ("flexkube_pki", Box::new(pki::Pki)),
        ])
    }

    fn data_sources(&self) -> BTreeMap<&'static str, Box<dyn DynDataSource>> {
        let status = status::Status { context: self.context.clone() };
        BTreeMap::from([("flexkube_etcd_status", Box::new(status) as Box<dyn DynDataSource>)])
    }

    fn ephemeral_resources(&self) -> BTreeMap<&'static str, Box<dyn DynDataSource>> {
        let credentials = credentials::Credentials { context: self.context.clone() };
        BTreeMap::from([("flexkube_etcd_credentials", Box::new(credentials) as Box<dyn DynDataSource>)])
    }

    fn stop(&self) {
        self.context.stop.cancel();
    }
}

/// The names of the arguments in the `ssh` block that are not known yet. A `dynamic` block may be unknown as a whole.
fn unknown_ssh_settings(blocks: &List<SshBlock>) -> Vec<String> {
    let Some(block) = blocks.first() else {
        return if blocks.has_unknown() { vec!["ssh".into()] } else { vec![] };
    };
    let unknown = block.attributes().into_iter().filter(|(_, value)| value.has_unknown());
    let mut names: Vec<_> = unknown.map(|(name, _)| name.to_owned()).collect();
    names.sort();
    names
}
