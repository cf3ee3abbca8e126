//! Turns `size` and `hosts` into members: spread over zones, the same way every time, and moving nobody without need.

use super::input::{HostConfig, MemberConfig, Shared, Sizing};
use super::{ConfigError, Member, Spec};
use crate::support::join;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// What the last look at the hosts adds to the configuration.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hints {
    pub unhealthy: BTreeSet<String>,
    /// The hosts may know of names that a killed apply gave out.
    pub next_index: u32,
    /// Members that a killed apply added, by name, with their address.
    pub unrecorded: BTreeMap<String, String>,
    /// The first client port of a new cluster that shares its hosts with others.
    pub base_port: Option<u16>,
    /// How the members of a cluster that was emptied or destroyed sat, by name. Their data fits nothing else.
    pub former: BTreeMap<String, Former>,
    /// Other clusters' ports on the hosts of new members, by address. Only an apply finds them.
    #[serde(skip)]
    pub ports_in_use: BTreeSet<(String, u16)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Former {
    pub client_port: u16,
    pub peer_port: u16,
    pub data_dir: String,
}

impl Hints {
    /// Brings back the same members, and so their data, when a cluster that was emptied gets a size again.
    pub fn to_resume(spec: &Spec) -> Self {
        let members = || spec.members.values();
        let kept = || members().filter(|_| !spec.purge_data);
        let former = |member: &Member| Former {
            client_port: member.server.port,
            peer_port: member.peer.port,
            data_dir: member.data_dir.clone(),
        };
        Self {
            former: kept().map(|member| (member.name.clone(), former(member))).collect(),
            unrecorded: kept().map(|member| (member.name.clone(), member.peer.address.clone())).collect(),
            base_port: members().map(|member| member.server.port).min(),
            ..Self::default()
        }
    }
}

pub fn is_local(address: &str) -> bool {
    matches!(address, "127.0.0.1" | "localhost")
}

pub fn generated_name(cluster: &str, index: u32) -> String {
    format!("{cluster}-{index:04}")
}

pub fn index_in(name: &str) -> Option<u32> {
    name.rsplit_once('-').filter(|(_, digits)| digits.len() >= 4)?.1.parse().ok()
}

pub(super) fn place(
    sizing: &Sizing,
    spec: &mut Spec,
    prior: Option<&Spec>,
    hints: &Hints,
    faults: &mut Vec<ConfigError>,
) -> Vec<MemberConfig> {
    let (size, hosts) = (sizing.size, sizing.hosts.len());
    if size > 0 && (hosts == 0 || sizing.anti_affinity && hosts < size) {
        let message = format!(
            "{size} members need {size} hosts, and there are {hosts}. Add hosts, lower size, or set anti_affinity = false to share hosts."
        );
        faults.push(ConfigError::new("hosts", message));
        return vec![];
    }
    let old: Vec<&Member> = prior.iter().flat_map(|prior| prior.members.values()).collect();
    let zone = |host: &String| sizing.zones.get(host).cloned().unwrap_or_default();
    let crowd = |members: &[(String, MemberConfig)], host: &String| {
        (
            members.iter().filter(|(other, _)| other == host).count(),
            members.iter().filter(|(other, _)| zone(other) == zone(host)).count(),
        )
    };

    let mut members: Vec<(String, MemberConfig)> = vec![];
    let mut healthy_first = old.clone();
    healthy_first.sort_by_key(|member| hints.unhealthy.contains(&member.name));
    for member in healthy_first {
        let listed = [member.peer.address.as_str(), member.route.address()]
            .into_iter()
            .find_map(|address| sizing.hosts.get(address));
        if let Some(host) = listed.filter(|host| !sizing.anti_affinity || crowd(&members, host).0 == 0) {
            members.push((host.clone(), kept(member, host, spec, prior)));
        }
    }
    while members.len() > size {
        let expendable = |index: &usize| {
            (
                hints.unhealthy.contains(&members[*index].1.name),
                crowd(&members, &members[*index].0),
                &members[*index].1.name,
            )
        };
        let last = (0..members.len()).max_by_key(expendable).unwrap_or_default();
        members.remove(last);
    }

    let base = |pick: fn(&Member) -> u16, stated: Option<u16>, default: u16| {
        stated.or(old.iter().map(|member| pick(member)).min()).unwrap_or(default)
    };
    let first = hints.base_port.unwrap_or(Spec::CLIENT_PORT);
    let client_base = base(|member| member.server.port, spec.defaults.client_port, first);
    let peer_base = base(|member| member.peer.port, spec.defaults.peer_port, first + 1);
    while members.len() < size {
        let resumed = |host: &String| {
            let unplaced = |name: &&String| {
                members.iter().all(|(_, member)| member.name != **name)
                    && (index_in(name).is_some() || hints.former.contains_key(*name))
            };
            hints
                .unrecorded
                .iter()
                .filter(|(_, address)| *address == host)
                .map(|(name, _)| name)
                .find(unplaced)
                .cloned()
        };
        let Some(host) = sizing.hosts.iter().min_by_key(|host| (crowd(&members, host), resumed(host).is_none())) else {
            break;
        };
        let name = resumed(host)
            .unwrap_or_else(|| generated_name(&spec.name, spec.next_index.max(hints.next_index).max(next_after(&old))));
        spec.next_index = spec.next_index.max(index_in(&name).map_or(0, |index| index + 1));
        let same_machine = |other: &str| other == host || is_local(other) && is_local(host);
        let staying = members
            .iter()
            .filter(|(other, _)| same_machine(other))
            .flat_map(|(_, m)| [m.shared.client_port, m.shared.peer_port]);
        let others = hints.ports_in_use.iter().filter(|(address, _)| address == host).map(|(_, port)| *port);
        let taken: BTreeSet<u16> = staying.flatten().chain(others).collect();
        let ports = (0..1000).map(|slot| (client_base.saturating_add(2 * slot), peer_base.saturating_add(2 * slot)));
        let (client_port, peer_port) =
            ports.into_iter().find(|(client, peer)| !taken.contains(client) && !taken.contains(peer)).unzip();
        let former = hints.former.get(&name);
        let had = |pick: fn(&Former) -> u16, stated: Option<u16>| {
            former.map(pick).filter(|port| stated.is_none() && !taken.contains(port))
        };
        let client_port = had(|former| former.client_port, spec.defaults.client_port).or(client_port);
        let peer_port = had(|former| former.peer_port, spec.defaults.peer_port).or(peer_port);
        let shared = Shared { client_port, peer_port, ..Shared::default() };
        let config = MemberConfig {
            name,
            data_dir: former.map(|former| former.data_dir.clone()),
            peer_address: host.clone(),
            server_address: host.clone(),
            host: reach(host),
            shared,
            placed: true,
            ..MemberConfig::default()
        };
        members.push((host.clone(), config));
    }

    let zones: BTreeSet<_> = sizing.hosts.iter().map(zone).collect();
    let fatal =
        zones.iter().filter(|name| size - members.iter().filter(|(host, _)| zone(host) == **name).count() <= size / 2);
    let fatal: Vec<_> = fatal.map(|name| format!("{name:?}")).collect();
    if size > 0 && zones.len() > 1 && !fatal.is_empty() {
        let message = format!(
            "Losing the zone {} would cost the quorum. Spread the members over three zones or more.",
            join(fatal, " or ")
        );
        faults.push(ConfigError::new("zones", message).warning());
    }
    members.into_iter().map(|(_, member)| member).collect()
}

fn next_after(members: &[&Member]) -> u32 {
    members.iter().filter_map(|member| index_in(&member.name)).max().map_or(0, |index| index.saturating_add(1))
}

fn reach(host: &str) -> HostConfig {
    match is_local(host) {
        true => HostConfig::Local,
        false => HostConfig::Ssh(Box::new(crate::ssh::Ssh { address: Some(host.into()), ..Default::default() })),
    }
}

/// A member stays as it is, but follows an edit of the cluster's ports.
fn kept(member: &Member, host: &str, spec: &Spec, prior: Option<&Spec>) -> MemberConfig {
    let old = || prior.iter().flat_map(|prior| prior.members.values());
    let follow = |pick: fn(&Member) -> u16, stated: Option<u16>, was: Option<u16>| match stated {
        Some(base) if stated != was => base.saturating_add(pick(member) - old().map(pick).min().unwrap_or(0)),
        _ => pick(member),
    };
    let was = prior.map(|prior| &prior.defaults);
    MemberConfig {
        name: member.name.clone(),
        peer_address: member.peer.address.clone(),
        server_address: member.server.address.clone(),
        listen_address: member.listen_address.clone(),
        data_dir: Some(member.data_dir.clone()),
        host: if member.route.ssh.is_none() { HostConfig::Local } else { reach(host) },
        shared: Shared {
            client_port: Some(follow(
                |member| member.server.port,
                spec.defaults.client_port,
                was.and_then(|was| was.client_port),
            )),
            peer_port: Some(follow(
                |member| member.peer.port,
                spec.defaults.peer_port,
                was.and_then(|was| was.peer_port),
            )),
            ..Shared::default()
        },
        placed: true,
        ..MemberConfig::default()
    }
}
