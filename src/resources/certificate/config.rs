//! Validates a certificate's arguments.

use super::model::CertificateModel;
use crate::cluster::config::Spec;
use crate::pki::{CertificateRequest, Identity, Lifetime, Profile, Usage};
use crate::resources::common::access::read_access;
use crate::resources::model::{ConfigReader, parse};

/// X.509's limit.
const LONGEST_COMMON_NAME: usize = 64;
/// A subject must not be empty, so a certificate with no CN has this instead.
const ORGANIZATION: &str = "etcd clients";

pub struct CertificateConfig {
    pub spec: Spec,
    pub ca: Identity,
    pub profile: Profile,
    pub request: Option<CertificateRequest>,
    pub lifetime: Lifetime,
}

/// None while `cluster` is unknown.
pub fn read_certificate(config: &ConfigReader<CertificateModel>) -> Option<CertificateConfig> {
    let common_name = config.common_name().parse(|text| match text.chars().count() {
        ..=LONGEST_COMMON_NAME => parse::single_line(text),
        _ => Err(format!("A common name may have up to {LONGEST_COMMON_NAME} characters.")),
    });
    let request = config.certificate_request().parse_public(CertificateRequest::parse);
    if let Some(name) = request.as_ref().and_then(|request| request.common_name.as_ref())
        && config.common_name().is_absent()
    {
        let detail = format!("The certificate gets no CN. To have it log in as the user {name}, set common_name.");
        config.certificate_request().warn(format!("The request's CN {name} is not used"), detail);
    }
    let validity = config.validity_duration().duration().map(|validity| validity.as_secs() as i64);
    let spec = read_access(&config.cluster())?;
    let ca = signer_of(&spec).map_err(|cause| config.cluster().error(cause)).ok()?;
    let profile = match common_name {
        Some(name) => Profile::new(&name, &[Usage::CLIENT]),
        None => Profile { organization: ORGANIZATION.into(), ..Profile::new("", &[Usage::CLIENT]) },
    };
    let lifetime = validity.map_or(spec.authority.lifetime(), |validity| Lifetime::new(Some(validity), None));
    Some(CertificateConfig { spec, ca, profile, request, lifetime })
}

fn signer_of(spec: &Spec) -> Result<Identity, &'static str> {
    match &spec.authority.signer {
        _ if spec.defaults.pinned.plain_clients => {
            Err("The cluster talks plain HTTP, so its clients need no certificate.")
        }
        _ if spec.defaults.pinned.client_cas.is_some() => {
            Err("The cluster was imported with a separate CA for its clients. Issue the certificate with that CA.")
        }
        Some(ca) => Ok(ca.clone()),
        None => Err("The cluster does not have its CA's key. Give it ca_certificate and ca_private_key."),
    }
}
