//! Validates a certificate's arguments.

use super::model::CertificateModel;
use crate::cluster::config::Spec;
use crate::pki::{CertificateRequest, Identity, Lifetime, Profile, Usage};
use crate::resources::common::access::read_access;
use crate::resources::common::client_certificates::{parse_common_name, signer_for_clients};
use crate::resources::model::ConfigReader;

/// A subject must not be empty, so a certificate with no CN has this instead.
const ORGANIZATION: &str = "etcd clients";

pub struct CertificateConfig {
    pub spec: Spec,
    /// Its key may be withheld.
    pub ca: Identity,
    pub profile: Profile,
    pub request: Option<CertificateRequest>,
    pub lifetime: Lifetime,
}

/// None while `cluster` is unknown.
pub fn read_certificate(config: &ConfigReader<CertificateModel>) -> Option<CertificateConfig> {
    let common_name = config.common_name().parse(parse_common_name);
    let request = config.certificate_request().parse_public(CertificateRequest::parse);
    if let Some(name) = request.as_ref().and_then(|request| request.common_name.as_ref())
        && config.common_name().is_absent()
    {
        let detail = format!("The certificate gets no CN. To have it log in as the user {name}, set common_name.");
        config.certificate_request().warn(format!("The request's CN {name} is not used"), detail);
    }
    let validity = config.validity_duration().duration().map(|validity| validity.as_secs() as i64);
    let spec = read_access(&config.cluster())?;
    let ca = signer_for_clients(&spec).map_err(|cause| config.cluster().error(cause)).ok()?;
    let profile = match common_name {
        Some(name) => Profile::new(&name, &[Usage::CLIENT]),
        None => Profile { organization: ORGANIZATION.into(), ..Profile::new("", &[Usage::CLIENT]) },
    };
    let lifetime = validity.map_or(spec.authority.lifetime(), |validity| Lifetime::new(Some(validity), None));
    Some(CertificateConfig { spec, ca, profile, request, lifetime })
}
