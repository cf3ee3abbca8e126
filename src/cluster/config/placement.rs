//! Turns `size` and `hosts` into members. They are spread over zones, the result is deterministic, and an existing
//! member moves only if it must.

use super::input::{HostConfig, MemberConfig, Shared, Sizing};
use super::{ConfigError, Defaults, FoundCa, Member, Spec};
use crate::ssh::Ssh;
use crate::support::join;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Facts from the last refresh that affect where members go, what they are called, and which CA they get.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hints {
    /// These members are the first to be removed when `size` is lowered.
    pub unhealthy: BTreeSet<String>,
    /// The name counter in the hosts' record. After a killed apply it is ahead of the one in the state.
    pub next_index: u32,
    /// Members that a killed apply added, by name, with their address.
    pub unrecorded: BTreeMap<String, String>,
    /// The first client port of a new cluster that shares its hosts with others.
    pub base_port: Option<u16>,
    /// The ports and data directories of the members of an emptied or destroyed cluster, by name. Their data can be
    /// reused only with the same settings.
    pub former: BTreeMap<String, Former>,
    /// The CAs whose keys are on the hosts. One may be from an apply that was killed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cas_on_hosts: Vec<FoundCa>,
    /// Other clusters' ports on the hosts of new members, by address. Only an apply detects them.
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

/// Gives the members for `sizing`, and advances `spec.next_index` past their names.
pub(super) fn assign_hosts(
    sizing: &Sizing,
    spec: &mut Spec,
    prior: Option<&Spec>,
    hints: &Hints,
    errors: &mut Vec<ConfigError>,
) -> Vec<MemberConfig> {
    let (size, hosts) = (sizing.size, sizing.hosts.len());
    if size > 0 && (hosts == 0 || sizing.anti_affinity && hosts < size) {
        let message = format!(
            "{size} members need {size} hosts, and there are {hosts}. Add hosts, lower size, or set anti_affinity = false to share hosts."
        );
        errors.push(ConfigError::new("hosts", message));
        return vec![];
    }
    let mut placement = Placement {
        sizing,
        hints,
        cluster_name: &spec.name,
        defaults: &spec.defaults,
        prior_defaults: prior.map(|prior| &prior.defaults),
        client_port: PortSetting::new(spec, prior, |defaults| defaults.client_port, |member| member.server.port),
        peer_port: PortSetting::new(spec, prior, |defaults| defaults.peer_port, |member| member.peer.port),
        existing: prior.iter().flat_map(|prior| prior.members.values()).collect(),
        next_index: spec.next_index,
        assigned: vec![],
    };
    placement.keep_existing_members();
    while placement.assigned.len() > size {
        placement.remove_one_member();
    }
    while placement.assigned.len() < size
        && let Some(host) = placement.least_loaded_host()
    {
        placement.add_member(host);
    }
    placement.choose_metrics_ports();
    errors.extend(placement.zone_warning());
    let Placement { next_index, assigned, .. } = placement;
    let members = assigned.into_iter().map(|assigned| assigned.member).collect();
    spec.next_index = next_index;
    members
}

/// The members that have a host so far, and what decides about the others.
struct Placement<'a> {
    sizing: &'a Sizing,
    hints: &'a Hints,
    cluster_name: &'a str,
    defaults: &'a Defaults,
    prior_defaults: Option<&'a Defaults>,
    client_port: PortSetting,
    peer_port: PortSetting,
    /// The members in the state.
    existing: Vec<&'a Member>,
    next_index: u32,
    assigned: Vec<Assigned<'a>>,
}

struct Assigned<'a> {
    /// As `hosts` spells it.
    host: &'a str,
    member: MemberConfig,
}

/// How many members a host and its zone have. The count on the host is compared first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Load {
    on_host: usize,
    in_zone: usize,
}

impl<'a> Placement<'a> {
    /// Keeps each member whose host is still listed. If anti-affinity allows only one of several, a healthy one stays.
    fn keep_existing_members(&mut self) {
        let mut healthy_first = self.existing.clone();
        healthy_first.sort_by_key(|member| self.hints.unhealthy.contains(&member.name));
        let hosts = &self.sizing.hosts;
        for member in healthy_first {
            // One host may forward SSH to another, and is not that member's host then.
            let is_anothers = |host: &&String| self.existing.iter().any(|other| other.peer.address == **host);
            let by_ssh_address = hosts.get(member.route.address()).filter(|host| !is_anothers(host));
            let Some(host) = hosts.get(&member.peer.address).or(by_ssh_address) else { continue };
            if !self.sizing.anti_affinity || self.load(host).on_host == 0 {
                self.assigned.push(Assigned { host, member: self.config_of_existing(member, host) });
            }
        }
    }

    fn config_of_existing(&self, member: &Member, host: &str) -> MemberConfig {
        let is_local = member.route.ssh.is_none() && !self.sizing.ssh_addresses.contains_key(host);
        MemberConfig {
            name: member.name.clone(),
            peer_address: member.peer.address.clone(),
            server_address: member.server.address.clone(),
            listen_address: member.listen_address.clone().filter(|_| self.is_unedited(|all| &all.listen_address)),
            data_dir: Some(member.data_dir.clone()).filter(|_| self.is_unedited(|all| &all.data_dir)),
            wal_dir: member.wal_dir.clone().filter(|_| self.is_unedited(|all| &all.wal_dir)),
            host: if is_local { HostConfig::Local } else { self.host_config(host) },
            shared: Shared {
                client_port: Some(self.client_port.for_existing_member(member.server.port)),
                peer_port: Some(self.peer_port.for_existing_member(member.peer.port)),
                metrics_port: member.metrics_port.filter(|_| self.is_unedited(|all| &all.metrics_port)),
                ..Shared::default()
            },
            is_from_size: true,
            ..MemberConfig::default()
        }
    }

    /// A member keeps what it has, perhaps from its time as a `member` block, until the cluster's setting is edited.
    fn is_unedited<T: PartialEq>(&self, setting: fn(&Defaults) -> &T) -> bool {
        self.prior_defaults.is_some_and(|prior| setting(prior) == setting(self.defaults))
    }

    fn host_config(&self, host: &str) -> HostConfig {
        let (address, port) = match self.sizing.ssh_addresses.get(host) {
            Some(for_ssh) => for_ssh.clone(),
            None if is_local(host) => return HostConfig::Local,
            None => (host.into(), None),
        };
        HostConfig::Ssh(Box::new(Ssh { address: Some(address), port, ..Ssh::default() }))
    }

    /// Members that share a host take the next free ports.
    fn choose_metrics_ports(&mut self) {
        let Some(base) = self.defaults.metrics_port else { return };
        for index in 0..self.assigned.len() {
            let host = self.assigned[index].host;
            let in_use = if self.load(host).on_host > 1 { self.ports_in_use(host) } else { BTreeSet::new() };
            let free = (base..=u16::MAX).find(|port| !in_use.contains(port));
            let port = &mut self.assigned[index].member.shared.metrics_port;
            *port = port.or(free);
        }
    }

    /// Prefers an unhealthy member, then one on the most loaded host and zone, then the last by name.
    fn remove_one_member(&mut self) {
        let removal_priority = |index: &usize| {
            let Assigned { host, member } = &self.assigned[*index];
            (self.hints.unhealthy.contains(&member.name), self.load(host), &member.name)
        };
        if let Some(index) = (0..self.assigned.len()).max_by_key(removal_priority) {
            self.assigned.remove(index);
        }
    }

    /// Among equally loaded hosts, prefers one with a member that can be resumed.
    fn least_loaded_host(&self) -> Option<&'a str> {
        let hosts = self.sizing.hosts.iter().map(String::as_str);
        hosts.min_by_key(|host| (self.load(host), self.resumable_name(host).is_none()))
    }

    /// The name of a member on `host` that is missing from the state, because an apply was killed or the cluster was
    /// emptied. A new member with that name gets its container and data back.
    fn resumable_name(&self, host: &str) -> Option<&'a String> {
        let is_assigned = |name: &String| self.assigned.iter().any(|assigned| assigned.member.name == *name);
        let came_from_size = |name: &String| index_in(name).is_some() || self.hints.former.contains_key(name);
        let mut names_on_host =
            self.hints.unrecorded.iter().filter(|(_, address)| *address == host).map(|(name, _)| name);
        names_on_host.find(|name| !is_assigned(name) && came_from_size(name))
    }

    fn add_member(&mut self, host: &'a str) {
        let name = self.resumable_name(host).cloned().unwrap_or_else(|| self.new_name());
        self.next_index = self.next_index.max(index_in(&name).map_or(0, |index| index + 1));
        let former = self.hints.former.get(&name);
        let (client_port, peer_port) = self.choose_ports(host, former);
        let member = MemberConfig {
            name,
            data_dir: former
                .filter(|_| self.defaults.data_dir.is_none() || self.is_unedited(|all| &all.data_dir))
                .map(|former| former.data_dir.clone()),
            peer_address: host.into(),
            server_address: host.into(),
            host: self.host_config(host),
            shared: Shared { client_port, peer_port, ..Shared::default() },
            is_from_size: true,
            ..MemberConfig::default()
        };
        self.assigned.push(Assigned { host, member });
    }

    /// A name that neither the state nor the hosts' record has used.
    fn new_name(&self) -> String {
        let highest = self.existing.iter().filter_map(|member| index_in(&member.name)).max();
        let after_existing = highest.map_or(0, |index| index.saturating_add(1));
        generated_name(self.cluster_name, self.next_index.max(self.hints.next_index).max(after_existing))
    }

    /// The client and peer ports for a new member: those that it formerly had, or else the first free pair.
    fn choose_ports(&self, host: &str, former: Option<&Former>) -> (Option<u16>, Option<u16>) {
        let in_use = self.ports_in_use(host);
        let default_client_port = self.hints.base_port.unwrap_or(Spec::CLIENT_PORT);
        let client_base = self.client_port.base().unwrap_or(default_client_port);
        let peer_base = self.peer_port.base().unwrap_or(default_client_port + 1);
        let mut pairs =
            (0..1000).map(|pair| (client_base.saturating_add(2 * pair), peer_base.saturating_add(2 * pair)));
        let (free_client_port, free_peer_port) =
            pairs.find(|(client, peer)| !in_use.contains(client) && !in_use.contains(peer)).unzip();
        let reuse = |port: u16, setting: &PortSetting| {
            (setting.configured.is_none() && !in_use.contains(&port)).then_some(port)
        };
        (
            former.and_then(|former| reuse(former.client_port, &self.client_port)).or(free_client_port),
            former.and_then(|former| reuse(former.peer_port, &self.peer_port)).or(free_peer_port),
        )
    }

    fn ports_in_use(&self, host: &str) -> BTreeSet<u16> {
        let is_same_machine = |other: &str| other == host || is_local(other) && is_local(host);
        let neighbours = self.assigned.iter().filter(|assigned| is_same_machine(assigned.host));
        let of_this_cluster = neighbours
            .map(|assigned| &assigned.member.shared)
            .flat_map(|own| [own.client_port, own.peer_port, own.metrics_port]);
        let of_other_clusters =
            self.hints.ports_in_use.iter().filter(|(address, _)| address == host).map(|(_, port)| *port);
        of_this_cluster.flatten().chain(of_other_clusters).collect()
    }

    /// Warns if there are several zones, and the cluster would still not survive the loss of one.
    fn zone_warning(&self) -> Option<ConfigError> {
        let size = self.sizing.size;
        let zones: BTreeSet<_> = self.sizing.hosts.iter().map(|host| self.zone_of(host)).collect();
        let is_needed_for_quorum = |zone: &&&str| size - self.members_in_zone(zone) <= size / 2;
        let critical: Vec<_> = zones.iter().filter(is_needed_for_quorum).map(|zone| format!("{zone:?}")).collect();
        if size == 0 || zones.len() < 2 || critical.is_empty() {
            return None;
        }
        let message = format!(
            "Losing the zone {} would cost the quorum. Spread the members over three zones or more.",
            join(critical, " or ")
        );
        Some(ConfigError::new("zones", message).warning())
    }

    fn load(&self, host: &str) -> Load {
        let on_host = self.assigned.iter().filter(|assigned| assigned.host == host).count();
        Load { on_host, in_zone: self.members_in_zone(self.zone_of(host)) }
    }

    fn members_in_zone(&self, zone: &str) -> usize {
        self.assigned.iter().filter(|assigned| self.zone_of(assigned.host) == zone).count()
    }

    /// Hosts that `zones` leaves out share the zone "".
    fn zone_of(&self, host: &str) -> &'a str {
        self.sizing.zones.get(host).map_or("", String::as_str)
    }
}

/// The cluster's `client_port` or `peer_port`. Members that share a host count upwards from it.
struct PortSetting {
    configured: Option<u16>,
    configured_before: Option<u16>,
    /// Among the members in the state.
    lowest_in_use: Option<u16>,
}

impl PortSetting {
    fn new(spec: &Spec, prior: Option<&Spec>, setting: fn(&Defaults) -> Option<u16>, port: fn(&Member) -> u16) -> Self {
        Self {
            configured: setting(&spec.defaults),
            configured_before: prior.and_then(|prior| setting(&prior.defaults)),
            lowest_in_use: prior.and_then(|prior| prior.members.values().map(port).min()),
        }
    }

    /// Where the search for a free port starts.
    fn base(&self) -> Option<u16> {
        self.configured.or(self.lowest_in_use)
    }

    /// A member keeps its port unless the setting was edited. Then it keeps its distance from the lowest port.
    fn for_existing_member(&self, port: u16) -> u16 {
        match self.configured {
            Some(base) if self.configured != self.configured_before => {
                base.saturating_add(port - self.lowest_in_use.unwrap_or(0))
            }
            _ => port,
        }
    }
}
