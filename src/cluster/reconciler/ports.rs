//! Picks the ports of a cluster that shares its hosts with others.

use crate::cluster::Actor;
use crate::cluster::config::placement::{Former, Hints};
use crate::cluster::config::{Member, Spec, labels};
use crate::cluster::observer::Observer;
use crate::cluster::planner::inspection::Inspection;
use crate::env::Env;
use crate::etcd::Url;
use crate::runtime::ListedContainer;
use crate::support::{UserError, all_ok, lock};
use anyhow::{Context, Result, bail};
use futures::TryFutureExt;
use futures::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// The first of 2379, 2479, 2579… from which a new cluster's ports are free on all of its hosts. One whose members
/// left a record there gets the ports that it had, since its data fits no others. With `fixed`, only notes the choice.
pub async fn first_ports(env: Arc<dyn Env>, spec: &Spec, fixed: bool) -> Result<Hints> {
    let members: Vec<_> = spec.members.values().collect();
    let choose = |shift: u16| reserve_ports(&*env, &members, shift).is_empty();
    if fixed {
        choose(0);
        return Ok(Hints::default());
    }
    let observer = Observer::new(env.clone(), Actor::for_cluster(spec, None, None));
    for member in spec.members.values() {
        let runtime = observer.runtime_of(member);
        runtime.reach().await.with_context(|| member.name.clone())?;
    }
    let inventory = observer.take_inventory(None).await?;
    let recorded =
        inventory.inspections.values().filter_map(Inspection::record).flat_map(|record| record.entries.clone());
    let former = recorded.filter(|entry| spec.members.contains_key(&entry.key.name)).filter_map(|entry| {
        let (client_port, peer_port) = (Url::parse(&entry.client_url)?.port, Url::parse(&entry.key.peer_url)?.port);
        Some((entry.key.name, Former { client_port, peer_port, data_dir: entry.key.data_dir }))
    });
    let former: BTreeMap<_, _> = former.collect();
    if let Some(base) = former.values().map(|former| former.client_port).min() {
        choose(base.saturating_sub(Spec::CLIENT_PORT));
        return Ok(Hints { base_port: Some(base), former, ..Hints::default() });
    }
    let labelled: BTreeSet<_> =
        inventory.inspections.values().flat_map(|inspection| &inspection.listed).flat_map(ports_of).collect();
    for shift in (0..250)
        .map(|step| step * 100)
        .filter(|shift| ports_wanted(&members, *shift).iter().all(|(_, port)| !labelled.contains(port)))
    {
        let asked =
            spec.members.values().flat_map(|member| [&member.server, &member.peer].map(|endpoint| (member, endpoint)));
        let open = all_ok(asked.map(async |(member, endpoint)| {
            observer.runtime_of(member).port_is_open(&endpoint.address, endpoint.port + shift).await
        }));
        if !open.await?.contains(&true) && choose(shift) {
            return Ok(Hints { base_port: Some(Spec::CLIENT_PORT + shift), ..Hints::default() });
        }
    }
    bail!(UserError::new("A port is in use", "No free ports were found on the hosts. Set client_port and peer_port."))
}

/// The ports that other clusters have on the hosts of `joiners`, by address. The apply reports a host that is unreachable.
pub async fn ports_of_others(env: &dyn Env, spec: &Spec, joiners: &[&Member]) -> BTreeSet<(String, u16)> {
    let network = env.network(spec.host_keys.clone());
    let asked = joiners.iter().map(async |member| {
        let runtime = network.runtime(&member.route, member.runtime);
        let listed = tokio::time::timeout(Duration::from_secs(10), runtime.reach().and_then(|()| runtime.list())).await;
        let mut listed = listed.ok().and_then(Result::ok).unwrap_or_default();
        listed.retain(|listed| listed.labels.get(labels::INCARNATION) != Some(&spec.incarnation));
        listed.iter().flat_map(ports_of).map(|port| (member.peer.address.clone(), port)).collect::<Vec<_>>()
    });
    join_all(asked).await.into_iter().flatten().collect()
}

/// Takes the members' ports, raised by `shift`, for this apply. Or gives those that another cluster has just taken.
pub fn reserve_ports(env: &dyn Env, members: &[&Member], shift: u16) -> BTreeSet<(String, u16)> {
    let (wanted, mut chosen) = (ports_wanted(members, shift), lock(&env.process().chosen_ports));
    let lost = wanted.iter().filter(|(member, port)| chosen.contains(&(member.route.host_id(), *port)));
    let lost: BTreeSet<_> = lost.map(|(member, port)| (member.peer.address.clone(), *port)).collect();
    if lost.is_empty() {
        chosen.extend(wanted.iter().map(|(member, port)| (member.route.host_id(), *port)));
    }
    lost
}

fn ports_wanted<'a>(members: &[&'a Member], shift: u16) -> Vec<(&'a Member, u16)> {
    let both =
        |&member: &&'a Member| [member.server.port, member.peer.port].map(|port| (member, port.saturating_add(shift)));
    members.iter().flat_map(both).collect()
}

/// A member that is stopped still has a right to its ports.
fn ports_of(listed: &ListedContainer) -> impl Iterator<Item = u16> {
    listed.labels.get(labels::PORTS).into_iter().flat_map(|ports| ports.split(',')).filter_map(|port| port.parse().ok())
}
