//! Validates the arguments from which a cluster gets its certificates.

use super::model::{CertificateArguments, ClusterArguments};
use crate::cluster::config::input::Certificates;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Chain, Identity, Lifetime, PrivateKey, pem};
use crate::resources::common::certainty::Certainty;
use crate::resources::model::{ConfigReader, parse};

/// The caller sets `pending`, by `are_pending`.
pub fn read_certificates(arguments: &ConfigReader<CertificateArguments>) -> Certificates {
    let seconds = |duration: ConfigReader<String>| duration.duration().map(|duration| duration.as_secs() as i64);
    let certificates = Certificates {
        tree: arguments.pki_yaml().parse(parse_pki_yaml),
        ca_key: arguments.ca_private_key().private_key(),
        extra_cas: arguments.extra_ca_certificates().items().iter().filter_map(|ca| ca.certificate_chain()).collect(),
        extra_sans: arguments.extra_sans().parse_each(parse::subject_alt_name),
        client_cns: arguments.client_cns().parse_each(parse::single_line),
        validity: seconds(arguments.validity_duration()),
        ca_validity: seconds(arguments.ca_validity_duration()),
        renew_threshold: seconds(arguments.renew_threshold()),
        pending: false,
    };
    let validity = certificates.validity.unwrap_or(Lifetime::YEAR);
    if certificates.renew_threshold.is_some_and(|threshold| threshold >= validity) {
        arguments.renew_threshold().warn(
            "Certificates are always due",
            "renew_threshold is no shorter than validity_duration, so every apply renews them.",
        );
    }
    certificates
}

/// Whether a certificate is unknown, or a CA has been reported as invalid. Checks of the certificates are skipped then.
pub fn are_pending(cluster: &ConfigReader<ClusterArguments>) -> bool {
    let arguments = cluster.certificates();
    let (pki_yaml, extra_cas) = (arguments.pki_yaml(), arguments.extra_ca_certificates());
    let (ca, ca_key) = (cluster.shared().ca_certificate(), arguments.ca_private_key());
    let has_unusable_ca = [pki_yaml, ca, ca_key].iter().any(|argument| argument.has_unknown() || argument.has_errors())
        || extra_cas.has_unknown()
        || extra_cas.has_errors();
    let has_unknown_name = arguments.extra_sans().has_unknown() || arguments.client_cns().has_unknown();
    let member_has_unknown = cluster.member().items().iter().any(|block| {
        block.value.known().is_some_and(|member| Certainty::of(*member) == Certainty::CertificatesUnknown)
    });
    has_unusable_ca || has_unknown_name || member_has_unknown
}

fn parse_pki_yaml(text: &str) -> Result<Tree, String> {
    let advice = "Give the state_yaml of a flexkube_pki that has an etcd block.";
    if pem::looks_like_path(text) {
        return Err(format!("This value {}", pem::PemError::Path));
    }
    let tree = Tree::from_yaml(text).map_err(|cause| format!("This is not a PKI in YAML: {cause}. {advice}"))?;
    let is_for_etcd = |slot: &Slot| *slot == Slot::EtcdCa || slot.issuer() == Some(Slot::EtcdCa);
    if !tree.slots.keys().any(is_for_etcd) {
        return Err(format!("This holds no certificates for etcd. {advice}"));
    }
    for (slot, settings) in tree.slots.iter().filter(|(slot, _)| is_for_etcd(slot)) {
        let chain = settings.x509_certificate.as_deref().map(Chain::parse).transpose();
        let chain = chain.map_err(|error| format!("The certificate of {slot} {error}"))?;
        let key = settings.private_key.as_ref().map(|key| PrivateKey::parse(&key.0)).transpose();
        let key = key.map_err(|error| format!("The key of {slot} {error}"))?;
        if chain.zip(key).is_some_and(|(chain, key)| Identity::new(chain, key).is_none()) {
            return Err(format!("The key of {slot} is not its certificate's. {advice}"));
        }
    }
    Ok(tree)
}
