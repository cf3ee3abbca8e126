//! `flexkube_etcd_certificate`.

mod config;
mod model;

use self::config::{CertificateConfig, read_certificate};
use self::model::{CertificateModel, CertificateOutputs};
use super::common::access::{planned_access, read_access};
use super::common::context::Context;
use super::model::{path_of, read_config, reread_config};
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::reconciler::{Reconciler, revoke::revoke};
use crate::pki::{self, Algorithm, Chain, PrivateKey};
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, AttributePath, Diagnostics, Object, Refreshed, Resource, Value};
use crate::support::{Timestamp, now, parse_rfc3339, rfc3339};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const REVOCATION_TIME_LIMIT: Duration = Duration::from_secs(3600);

pub struct ClientCertificate {
    pub context: Context,
}

/// The private state. Later releases must read it: only add fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Issued {
    /// The time of the last refresh, since a plan must not use the clock.
    now: Timestamp,
}

#[async_trait]
impl Resource for ClientCertificate {
    type Model = CertificateModel;
    type Private = Issued;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &CertificateModel) {
        read_config(diags, config, read_certificate);
    }

    async fn read(
        &self,
        _: &mut Diagnostics,
        state: CertificateModel,
        _: Issued,
    ) -> Option<Refreshed<CertificateModel, Issued>> {
        Some(Refreshed::Exists(state, Issued { now: now() }))
    }

    fn plan_create(&self, diags: &mut Diagnostics, config: CertificateModel) -> Option<CertificateModel> {
        let wanted = reread_config(diags, &config, read_certificate)?;
        if let (Some(wanted), Value::Null) = (&wanted, &config.certificate_request) {
            warn_of_key_in_state(diags, wanted);
        }
        Some(CertificateModel { outputs: CertificateOutputs::unknown(), ..config })
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: CertificateModel,
        config: CertificateModel,
        issued: &Issued,
    ) -> Option<CertificateModel> {
        if !self.requires_replace(&prior, &config).is_empty() {
            self.plan_destroy(diags, &prior)?;
            return self.plan_create(diags, config);
        }
        let wanted = reread_config(diags, &config, read_certificate)?.filter(|_| !config.has_unknown());
        let mut outputs = CertificateOutputs::unknown();
        if let Some(wanted) = wanted {
            self.warn_of_changed_cluster(diags, &prior, &wanted);
            // A CA is replaced when keys have leaked, so a new one must not certify the old key.
            if let Some(current) = current_of(&prior).filter(|current| current.signed_by(wanted.ca.certificate())) {
                let is_good = wanted.lifetime.fits(&current) && !wanted.lifetime.needs_reissuing(&current, issued.now);
                outputs =
                    if is_good { prior.outputs } else { CertificateOutputs { key: prior.outputs.key, ..outputs } };
            }
            outputs.ca_certificate = wanted.spec.cas_for_clients().map(|bundle| bundle.pem()).into();
        }
        Some(CertificateModel { cluster: planned_access(&prior.cluster, &config.cluster), outputs, ..config })
    }

    fn requires_replace(&self, prior: &CertificateModel, config: &CertificateModel) -> Vec<AttributePath> {
        let name =
            (prior.common_name != config.common_name).then(|| path_of::<CertificateModel, _>(|own| own.common_name()));
        let request = (prior.certificate_request != config.certificate_request)
            .then(|| path_of::<CertificateModel, _>(|own| own.certificate_request()));
        name.into_iter().chain(request).collect()
    }

    fn plan_destroy(&self, diags: &mut Diagnostics, prior: &CertificateModel) -> Option<()> {
        if let Some(current) = current_of(prior).filter(|current| !self.context.phase.is_second_plan(&current.serial)) {
            let detail = format!(
                "Members will reject new connections with the serial number {}. If this is the cluster's first \
                 revocation, they restart for it, one at a time.",
                current.serial
            );
            diags.warn(format!("The certificate{} will be revoked", of_name(prior)), detail);
        }
        Some(())
    }

    async fn create(&self, diags: &mut Diagnostics, planned: CertificateModel) -> Option<(CertificateModel, Issued)> {
        self.update(diags, CertificateModel::default(), planned, Issued::default()).await
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: CertificateModel,
        planned: CertificateModel,
        issued: Issued,
    ) -> Option<(CertificateModel, Issued)> {
        if !planned.outputs.has_unknown() {
            return Some((planned, issued));
        }
        let (config, summary) =
            (reread_config(diags, &planned, read_certificate)??, "The certificate cannot be issued");
        let ca = diags.check(summary, self.context.authority_with_keys(&config.spec).await)?.signer?;
        let outputs = diags.check(summary, issue(&CertificateConfig { ca, ..config }, &planned.outputs.key))?;
        let earlier_certificates =
            unexpired(&prior).into_iter().map(|(serial, expiry)| (serial, rfc3339(expiry))).collect();
        let outputs = CertificateOutputs { earlier_certificates, ..outputs };
        Some((CertificateModel { outputs, ..planned }, Issued { now: now() }))
    }

    async fn destroy(&self, diags: &mut Diagnostics, prior: CertificateModel, _: Issued) -> Option<()> {
        let spec = reread_config(diags, &prior, |state| read_access(&state.cluster()))??;
        let certificates = unexpired(&prior);
        if certificates.is_empty() {
            return Some(());
        } else if spec.members.is_empty() {
            let detail = "The cluster has no members, and so no revocation list. If it gets members again, they admit the certificate.";
            diags.warn("The certificate was not revoked", detail);
            return Some(());
        }
        let observer = Arc::new(Observer::new(self.context.env.clone(), Actor::for_maintenance(&spec)));
        let mut reconciler = Reconciler::with_observer(observer, Mode::Maintenance, &self.context.stop);
        let outcome = revoke(&mut reconciler, &certificates, REVOCATION_TIME_LIMIT).await;
        reconciler.take_warnings().into_iter().for_each(|warning| diags.warn(warning.summary, warning.detail));
        diags.check("The certificate cannot be revoked", outcome)
    }
}

impl ClientCertificate {
    /// The plan cannot replace the resource for this, since `cluster` is often unknown until the apply.
    fn warn_of_changed_cluster(&self, diags: &mut Diagnostics, prior: &CertificateModel, wanted: &CertificateConfig) {
        let old = prior.cluster.as_str().and_then(|access| Spec::from_access(access).ok());
        let Some((old, current)) = old.zip(current_of(prior)) else { return };
        if !old.has_keys_on_hosts() {
            warn_of_key_in_state(diags, wanted);
        }
        if old.incarnation != wanted.spec.incarnation && !self.context.phase.is_second_plan(&current.serial) {
            let detail = format!(
                "The certificate moves to another cluster. Unless this plan replaces the resource, the previous cluster \
                 admits it until {}, and its earlier renewals too. To revoke them there, apply with -replace for this resource.",
                rfc3339(current.not_after)
            );
            diags.warn(format!("The certificate{} may stay valid in its previous cluster", of_name(prior)), detail);
        }
    }
}

fn warn_of_key_in_state(diags: &mut Diagnostics, wanted: &CertificateConfig) {
    if wanted.spec.has_keys_on_hosts() && wanted.request.is_none() {
        let detail = "The cluster keeps its keys out of the state, and this resource does not. Give it a \
                      certificate_request, or use the ephemeral resource flexkube_etcd_credentials.";
        diags.warn("A client's private key will be stored in the state", detail);
    }
}

fn of_name(state: &CertificateModel) -> String {
    state.common_name.as_str().map(|name| format!(" of {name}")).unwrap_or_default()
}

fn current_of(state: &CertificateModel) -> Option<pki::Certificate> {
    Some(Chain::parse(state.outputs.certificate.as_str()?).ok()?.first().clone())
}

/// Every certificate of the resource that is still valid: by serial number, when each expires.
fn unexpired(state: &CertificateModel) -> BTreeMap<String, Timestamp> {
    let current = current_of(state).map(|current| (current.serial.clone(), current.not_after));
    let earlier = state.outputs.earlier_certificates.entries();
    let earlier = earlier.filter_map(|(serial, expiry)| Some((serial.clone(), parse_rfc3339(expiry)?)));
    earlier.chain(current).filter(|(_, expiry)| *expiry > now()).collect()
}

fn issue(config: &CertificateConfig, old_key: &Value<String>) -> anyhow::Result<CertificateOutputs> {
    let (public_key_info, key) = match &config.request {
        Some(request) => (request.public_key_info.clone(), None),
        None => {
            let key = match old_key.as_str() {
                Some(text) => PrivateKey::parse(text)?,
                None => PrivateKey::generate(Algorithm::EcdsaP256)?,
            };
            (key.public_key_info().to_vec(), Some(key.pem()))
        }
    };
    let certificate =
        pki::issue_for_public_key(&config.profile, &public_key_info, &config.ca, (now(), config.lifetime.validity))?;
    Ok(CertificateOutputs {
        certificate: certificate.pem().into(),
        ca_certificate: config.spec.cas_for_clients().map(|bundle| bundle.pem()).into(),
        key: key.into(),
        not_after: rfc3339(certificate.not_after).into(),
        earlier_certificates: Value::Null,
    })
}
