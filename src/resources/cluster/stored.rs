//! Reads the `Spec` from a cluster's state, and makes a state for a cluster that this provider did not create.

use super::model::{self, CertificateArguments, ClusterArguments, ClusterModel};
use super::outputs::config_yaml;
use crate::cluster::config::{Spec, flags};
use crate::import;
use crate::pki::Identity;
use crate::pki::tree::Tree;
use crate::plugin::Diagnostics;
use crate::resources::common::member_model::{MemberArguments, SharedArguments};
use crate::resources::common::ssh::read_ssh;
use crate::resources::model::{read_config, without_go_zero_values};

/// The cluster as it was last applied.
pub fn stored_spec(diags: &mut Diagnostics, state: &ClusterModel) -> Option<Spec> {
    let spec = Spec::from_access(state.outputs.access.as_str().unwrap_or_default());
    let mut spec = spec.map_err(|cause| diags.error("The cluster's state cannot be read", cause)).ok()?;
    for (name, pair) in state.outputs.client_certificates.entries() {
        let identity =
            pair.certificate.as_str().zip(pair.key.as_str()).and_then(|(chain, key)| Identity::parse(chain, key));
        spec.authority.clients.extend(identity.map(|identity| (name.clone(), identity)));
    }
    spec.add_member_keys(state.outputs.member_keys.entries().map(|(_, key)| key.as_str()));
    Some(spec)
}

pub fn imported_state(spec: &Spec) -> ClusterModel {
    let (image, runtime) = (&spec.defaults.image, spec.defaults.pinned.runtime);
    let has_containers = spec.members.values().any(|member| !member.runtime.is_systemd());
    let arguments = ClusterArguments {
        name: Some(spec.name.clone()).filter(|name| name != Spec::DEFAULT_NAME).into(),
        shared: SharedArguments {
            image: has_containers.then(|| image.clone()).into(),
            runtime: (!runtime.is_docker()).then(|| runtime.name().to_owned()).into(),
            ..SharedArguments::default()
        },
        certificates: CertificateArguments {
            key_storage: spec.has_keys_on_hosts().then(|| "hosts".to_owned()).into(),
            ..CertificateArguments::default()
        },
        member: spec.members.values().map(|member| MemberArguments::imported(member, &spec.defaults)).collect(),
        ..ClusterArguments::default()
    };
    let mut state = ClusterModel { arguments, ..ClusterModel::default() };
    state.outputs.id = spec.incarnation.clone().into();
    state.outputs.containers.config_yaml = config_yaml(spec, None).into();
    state.outputs.set_from_spec(spec, None);
    state
}

/// Adds `access` and the other outputs that the Go provider's state lacks, from the containers in its `state_yaml`.
pub fn upgrade_go_state(diags: &mut Diagnostics, stored: ClusterModel) -> ClusterModel {
    let mut state = without_go_zero_values(stored, &model::schema());
    let tree = state.arguments.certificates.pki_yaml.as_str().and_then(|text| Tree::from_yaml(text).ok());
    let containers = state.outputs.containers.stored_containers().map_err(anyhow::Error::msg);
    let spec =
        containers.and_then(|containers| import::from_containers(&containers, tree.as_ref(), &[flags::ALLOWED_CN]));
    let advice = "Take the cluster out with `terraform state rm`, and import it from a member's host";
    let spec = spec.map_err(|error| error.context(advice));
    let Some(mut spec) = diags.check("The Go provider's state cannot be read", spec) else { return state };
    // Validation reports the errors in the configuration's own `ssh` block, so those in the state's are dropped.
    spec.defaults.ssh =
        read_config(&mut Diagnostics::default(), &state.arguments, |cluster| read_ssh(&cluster.ssh())).flatten();
    state.outputs.set_from_spec(&spec, None);
    state
}
