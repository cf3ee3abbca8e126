//! Which clusters pick their own ports, and how their new members step aside for other clusters.

use crate::cluster::config::input::ClusterConfig;
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Member, Spec};
use crate::cluster::reconciler::ports::{ports_of_others, reserve_ports};
use crate::resources::Flexkube;

/// Clusters by size that have names of their own are taken to share their hosts.
pub fn picks_its_ports(parsed: &ClusterConfig) -> bool {
    let named = parsed.name.as_ref().is_some_and(|name| name != Spec::DEFAULT_NAME);
    named && parsed.sizing.is_some() && parsed.shared.client_port.is_none() && parsed.shared.peer_port.is_none()
}

/// The new members of a cluster that picks its ports, whose hosts may have other clusters on them.
pub fn joiners_to_fit_in<'a>(parsed: &ClusterConfig, spec: &'a Spec, old: &Spec) -> Vec<&'a Member> {
    let grows = picks_its_ports(parsed) && !old.members.is_empty();
    spec.members.values().filter(|member| grows && !old.members.contains_key(&member.name)).collect()
}

/// Resolves `spec` again until its new members have ports that no other cluster has, on the hosts or in this apply.
pub async fn fit_in(
    provider: &Flexkube,
    (parsed, old): (&ClusterConfig, &Spec),
    mut spec: Spec,
    hints: &Hints,
    mut resolve: impl FnMut(&Hints) -> Option<Spec>,
) -> Option<Spec> {
    let joiners = joiners_to_fit_in(parsed, &spec, old);
    let found = provider.stop.run_until_cancelled(ports_of_others(&*provider.env, &spec, &joiners)).await;
    let (mut in_use, mut hints) = (found.unwrap_or_default(), hints.clone());
    loop {
        if !in_use.is_empty() {
            hints.ports_in_use.extend(in_use);
            spec = resolve(&hints)?;
        }
        in_use = reserve_ports(&*provider.env, &joiners_to_fit_in(parsed, &spec, old), 0);
        if in_use.is_subset(&hints.ports_in_use) {
            return Some(spec);
        }
    }
}
