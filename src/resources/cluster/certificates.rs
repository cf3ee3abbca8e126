//! Validates the arguments from which a cluster gets its certificates.

use super::model::{CertificateArguments, ClusterArguments};
use crate::cluster::config::KeyStorage;
use crate::cluster::config::input::Certificates;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Chain, Identity, Lifetime, PrivateKey, pem};
use crate::resources::common::certainty::Certainty;
use crate::resources::common::key_storage::{refuse_secret, refuse_secrets_of_member, refuse_ssh_secrets};
use crate::resources::model::{ConfigReader, parse};

/// The caller sets `pending`, by `are_pending`.
pub fn read_certificates(arguments: &ConfigReader<CertificateArguments>) -> Certificates {
    let seconds = |duration: ConfigReader<String>| duration.duration().map(|duration| duration.as_secs() as i64);
    let write_only_key = arguments.ca_private_key_wo().private_key();
    if write_only_key.is_some() && arguments.ca_private_key().is_set() && !arguments.ca_private_key().is_unknown() {
        arguments.ca_private_key_wo().error("Set either ca_private_key or ca_private_key_wo.");
    }
    let certificates = Certificates {
        tree: arguments.pki_yaml().parse(parse_pki_yaml),
        is_ca_key_write_only: write_only_key.is_some(),
        ca_key: write_only_key.or(arguments.ca_private_key().private_key()),
        ca_generation: arguments.ca_generation().integer(0..=u32::MAX.into()),
        key_storage: match arguments.key_storage().one_of(&["state", "hosts"]) {
            Some("hosts") => KeyStorage::Hosts,
            _ => KeyStorage::State,
        },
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

/// For a cluster whose keys are on its hosts.
pub fn refuse_secrets(cluster: &ConfigReader<ClusterArguments>) {
    let arguments = cluster.certificates();
    refuse_secret(&arguments.ca_private_key(), "Use ca_private_key_wo.");
    refuse_secret(&arguments.pki_yaml(), "Use the built-in CA, or ca_certificate and ca_private_key_wo.");
    refuse_secret(
        &arguments.client_cns(),
        "Use the ephemeral resource flexkube_etcd_credentials, or a flexkube_etcd_certificate with a certificate_request.",
    );
    refuse_ssh_secrets(&cluster.ssh());
    if let Some(s3) = cluster.restore().first().and_then(|restore| restore.s3().first()) {
        refuse_secret(&s3.secret_key(), "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use an AWS profile.");
    }
    cluster.member().items().iter().for_each(refuse_secrets_of_member);
    if let Some(login) = cluster.registry_auth().first() {
        let detail = "key_storage does not cover registry_auth. Use a token that can only pull, or put the image on the hosts beforehand.";
        login.password().warn("The registry's password is stored in the state", detail);
    }
}

/// Whether a certificate is unknown, or a CA has been reported as invalid. Checks of the certificates are skipped then.
pub fn are_pending(cluster: &ConfigReader<ClusterArguments>) -> bool {
    let arguments = cluster.certificates();
    let (pki_yaml, extra_cas) = (arguments.pki_yaml(), arguments.extra_ca_certificates());
    let (ca, ca_key) = (cluster.shared().ca_certificate(), arguments.ca_private_key());
    let has_unusable_ca = [pki_yaml, ca, ca_key, arguments.ca_private_key_wo()]
        .iter()
        .any(|argument| argument.has_unknown() || argument.has_errors())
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
