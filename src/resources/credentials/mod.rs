//! The ephemeral resource `flexkube_etcd_credentials`.

mod model;

use super::common::access::read_access;
use super::common::client_certificates::{parse_common_name, signer_for_clients};
use super::common::context::Context;
use super::model::{ConfigReader, read_config, reread_config};
use crate::cluster::config::Spec;
use crate::etcd::auth::ROOT;
use crate::pki::Identity;
use crate::plugin::schema::Block;
use crate::plugin::{DataSource, Diagnostics};
use crate::support::now;
use async_trait::async_trait;
use model::CredentialsModel;

const DEFAULT_VALIDITY: i64 = 3600;

pub struct Credentials {
    pub context: Context,
}

#[async_trait]
impl DataSource for Credentials {
    type Model = CredentialsModel;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &CredentialsModel) {
        read_config(diags, config, read_credentials);
    }

    async fn read(&self, diags: &mut Diagnostics, config: CredentialsModel) -> Option<CredentialsModel> {
        let (spec, common_name, validity) = reread_config(diags, &config, read_credentials)??;
        let summary = "The credentials cannot be issued";
        let ca = diags.check(summary, self.context.authority_with_keys(&spec).await)?.signer?;
        let client = diags.check(summary, Identity::new_client(&common_name, &ca, (now(), validity)))?;
        Some(CredentialsModel {
            certificate: client.chain.pem().into(),
            ca_certificate: spec.cas_for_clients().map(|bundle| bundle.pem()).into(),
            key: client.key.pem().into(),
            endpoints: spec.endpoints().into_iter().collect(),
            ..config
        })
    }
}

/// Gives the cluster, the common name and the validity in seconds. None while `cluster` is unknown.
fn read_credentials(config: &ConfigReader<CredentialsModel>) -> Option<(Spec, String, i64)> {
    let common_name = config.common_name().parse(parse_common_name).unwrap_or(ROOT.into());
    let validity = config.validity_duration().duration().map_or(DEFAULT_VALIDITY, |validity| validity.as_secs() as i64);
    let spec = read_access(&config.cluster())?;
    signer_for_clients(&spec).map_err(|cause| config.cluster().error(cause)).ok()?;
    Some((spec, common_name, validity))
}
