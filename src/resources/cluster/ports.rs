//! Decides which clusters pick their own ports, and finds free ports for the new members of those.

use crate::cluster::config::input::ClusterConfig;
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Member, Spec};
use crate::cluster::reconciler::ports::{ports_of_others, reserve_ports};
use crate::resources::common::context::Context;

/// A cluster with `size` and a name of its own may share its hosts with others. So it picks its ports, unless the
/// configuration sets them.
pub fn picks_its_ports(config: &ClusterConfig) -> bool {
    let named = config.name.as_ref().is_some_and(|name| name != Spec::DEFAULT_NAME);
    named && config.sizing.is_some() && config.shared.client_port.is_none() && config.shared.peer_port.is_none()
}

/// The new members of an existing cluster that picks its ports.
pub fn members_needing_ports<'a>(config: &ClusterConfig, spec: &'a Spec, old: &Spec) -> Vec<&'a Member> {
    let grows = picks_its_ports(config) && !old.members.is_empty();
    spec.members.values().filter(|member| grows && !old.members.contains_key(&member.name)).collect()
}

/// Resolves `spec` again until its new members have ports that no other cluster has, on the hosts or in this apply.
pub async fn pick_free_ports(
    context: &Context,
    config: &ClusterConfig,
    old: &Spec,
    mut spec: Spec,
    hints: &Hints,
    mut resolve: impl FnMut(&Hints) -> Option<Spec>,
) -> Option<Spec> {
    let new_members = members_needing_ports(config, &spec, old);
    let found = context.stop.run_until_cancelled(ports_of_others(&*context.env, &spec, &new_members)).await;
    let (mut in_use, mut hints) = (found.unwrap_or_default(), hints.clone());
    loop {
        if !in_use.is_empty() {
            hints.ports_in_use.extend(in_use);
            spec = resolve(&hints)?;
        }
        in_use = reserve_ports(&*context.env, &members_needing_ports(config, &spec, old), 0);
        if in_use.is_subset(&hints.ports_in_use) {
            return Some(spec);
        }
    }
}
