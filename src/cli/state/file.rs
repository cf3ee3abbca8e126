//! Reads the clusters out of a state file.

use super::Cluster;
use crate::cluster::config::Spec;
use crate::cluster::private_state::PrivateState;
use crate::pki::Chain;
use crate::support::{Timestamp, decode_text};
use anyhow::{Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Deserialize)]
struct State {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    module: Option<String>,
    r#type: String,
    name: String,
    instances: Vec<Instance>,
}

#[derive(Deserialize)]
struct Instance {
    index_key: Option<serde_json::Value>,
    deposed: Option<String>,
    status: Option<String>,
    #[serde(default)]
    attributes: Attributes,
    private: Option<String>,
}

/// Other providers have attributes of these names too, of any type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    access: serde_json::Value,
    cluster: serde_json::Value,
    zones: serde_json::Value,
    client_certificates: serde_json::Value,
    member_keys: serde_json::Value,
    certificate: serde_json::Value,
}

/// `wanted` is the value of `--cluster`.
pub fn clusters(state: &[u8], wanted: Option<&String>) -> Result<BTreeMap<String, Cluster>> {
    let state: State = serde_json::from_str(&decode_text(state)).map_err(|error| {
            anyhow!("this is not a Terraform state (line {}, column {}). Give terraform.tfstate, or the output of `terraform state pull`", error.line(), error.column())
        })?;
    let of_type = |kind: &'static str| {
        let resources = state.resources.iter().filter(move |resource| resource.r#type == kind);
        resources
            .flat_map(|resource| resource.instances.iter().map(move |instance| (resource, instance)))
            .filter(|(_, instance)| instance.deposed.is_none() && instance.status.is_none())
    };
    let (mut clusters, mut unreadable) = (BTreeMap::new(), vec![]);
    for (resource, instance) in of_type("flexkube_etcd_cluster") {
        let (address, index) = (resource.address_of(instance), instance.index());
        let access = instance.attributes.access.as_str();
        let spec = access
            .ok_or("its state is still the Go provider's. Run `terraform apply` with this provider once".into())
            .and_then(Spec::from_access);
        let chosen =
            [Some(&address), Some(&format!("{}{index}", resource.name)), spec.as_ref().ok().map(|spec| &spec.name)]
                .contains(&wanted);
        match spec {
            _ if wanted.is_some() && !chosen => {}
            Err(cause) => unreadable.push(format!("{address}: {cause}")),
            Ok(spec) if spec.members.is_empty() => {}
            Ok(mut spec) => {
                let member_keys = instance.attributes.member_keys.as_object().into_iter().flatten();
                spec.add_member_keys(member_keys.filter_map(|(_, key)| key.as_str()));
                let PrivateState { applied, record, .. } = instance.private_state();
                let (zones, client_certificates) = (instance.zones(), instance.client_certificates(&spec));
                let cluster = Cluster { address, spec, applied, record, members: vec![], zones, client_certificates };
                clusters.insert(cluster.address.clone(), cluster);
            }
        }
    }
    ensure!(unreadable.is_empty() || !clusters.is_empty(), "{}", unreadable.join("\n"));
    unreadable.iter().for_each(|cause| eprintln!("Skipping {cause}"));
    for (_, instance) in of_type("flexkube_etcd_member") {
        if let Some((cluster, spec)) = instance.cluster_among(&mut clusters) {
            cluster.members.push((spec, instance.private_state()));
        }
    }
    for (resource, instance) in of_type("flexkube_etcd_certificate") {
        if let Some(((cluster, _), expiry)) =
            instance.cluster_among(&mut clusters).zip(expiry_of(&instance.attributes.certificate))
        {
            cluster.client_certificates.insert(resource.address_of(instance), expiry);
        }
    }
    Ok(clusters)
}

impl Resource {
    fn address_of(&self, instance: &Instance) -> String {
        let module = self.module.as_ref().map(|module| format!("{module}.")).unwrap_or_default();
        format!("{module}{}.{}{}", self.r#type, self.name, instance.index())
    }
}

fn expiry_of(certificate: &serde_json::Value) -> Option<Timestamp> {
    Some(Chain::parse(certificate.as_str()?).ok()?.first().not_after)
}

impl Instance {
    fn index(&self) -> String {
        self.index_key.as_ref().map(|key| format!("[{key}]")).unwrap_or_default()
    }

    /// For a resource that has the argument `cluster`: that cluster, and the argument.
    fn cluster_among<'a>(&self, clusters: &'a mut BTreeMap<String, Cluster>) -> Option<(&'a mut Cluster, Spec)> {
        let spec = Spec::from_access(self.attributes.cluster.as_str()?).ok()?;
        Some((clusters.values_mut().find(|cluster| cluster.spec.incarnation == spec.incarnation)?, spec))
    }

    fn zones(&self) -> BTreeMap<String, String> {
        let zones = self.attributes.zones.as_object().into_iter().flatten();
        let address = |host: &String| host.trim().trim_matches(['[', ']']).to_lowercase();
        zones.filter_map(|(host, zone)| Some((address(host), zone.as_str()?.trim().into()))).collect()
    }

    fn client_certificates(&self, spec: &Spec) -> BTreeMap<String, Timestamp> {
        let listed = self.attributes.client_certificates.as_object().into_iter().flatten();
        let listed = listed.filter_map(|(name, pair)| Some((name.clone(), expiry_of(&pair["certificate"])?)));
        spec.authority.root.iter().map(|root| ("root".into(), root.certificate().not_after)).chain(listed).collect()
    }

    fn private_state(&self) -> PrivateState {
        let bytes = self.private.as_ref().and_then(|text| BASE64_STANDARD.decode(text).ok());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }
}
