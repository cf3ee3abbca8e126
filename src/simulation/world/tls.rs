//! Which certificates etcd accepts, and so which peers are connected.

use super::disk::Node;
use super::{EtcdProcess, HostNumber, World, address, nat_address};
use crate::pki::revocation::{self, Serials};
use crate::pki::{Certificate, Chain};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Where a process gets its own certificates from.
pub enum Certificates {
    /// It reads these files at every handshake. Each has its key beside it.
    Files { directory: String, peer: String, server: String },
    /// It has single files mounted, or its directory was deleted, so it sees no new file.
    Fixed { peer: Option<Chain>, server: Option<Chain> },
}

impl Certificates {
    pub fn mounted_directory(&self) -> Option<&str> {
        if let Self::Files { directory, .. } = self { Some(directory) } else { None }
    }
}

/// Pairs of process IDs, the lower first.
#[derive(Default)]
pub struct Links {
    /// With the time at which each was opened.
    open: BTreeMap<(u64, u64), Duration>,
    /// Those that could be opened now.
    possible: BTreeSet<(u64, u64)>,
}

fn pair(one: &EtcdProcess, other: &EtcdProcess) -> (u64, u64) {
    (one.id.min(other.id), one.id.max(other.id))
}

impl World {
    pub(super) fn identity_at(&self, host: HostNumber, certificate: &str) -> Option<&Chain> {
        let disk = &self.hosts[&host].disk;
        disk.certificates(certificate).filter(|_| disk.has_whole_key(&certificate.replace(".crt", ".key")))
    }

    pub fn peer_certificate<'a>(&'a self, process: &'a EtcdProcess) -> Option<&'a Chain> {
        match &process.certificates {
            Certificates::Files { peer, .. } => self.identity_at(process.host, peer),
            Certificates::Fixed { peer, .. } => peer.as_ref(),
        }
    }

    pub fn server_certificate<'a>(&'a self, process: &'a EtcdProcess) -> Option<&'a Chain> {
        match &process.certificates {
            Certificates::Files { server, .. } => self.identity_at(process.host, server),
            Certificates::Fixed { server, .. } => server.as_ref(),
        }
    }

    /// None if the process cannot read its list.
    pub fn revoked_by(&self, process: &EtcdProcess) -> Option<Serials> {
        let Some(path) = &process.revocation_list else { return Some(Serials::new()) };
        let Node::File(stored) = self.hosts[&process.host].disk.get(path)? else { return None };
        revocation::read(&stored.file.content)
    }

    /// A process goes by the CAs that it read at its start, and by its own host's clock.
    pub fn accepts(&self, process: &EtcdProcess, shown: &Chain) -> bool {
        let now = self.clock_of(process.host);
        let is_valid = |certificate: &Certificate| (certificate.not_before..certificate.not_after).contains(&now);
        is_valid(shown.first())
            && self.revoked_by(process).is_some()
            && process.cas.iter().any(|ca| is_valid(ca) && shown.first().signed_by(ca))
    }

    /// A peer's certificate must also name the address that its connection comes from.
    pub fn accepts_peer(&self, process: &EtcdProcess, shown: &Chain, from: HostNumber) -> bool {
        let is_translated = self.environment.is_behind_nat && from != process.host;
        self.accepts(process, shown)
            && shown.first().covers(&if is_translated { nat_address(from) } else { address(from) })
    }

    fn can_reach(&self, one: &EtcdProcess, other: &EtcdProcess) -> bool {
        let takes_part = |process: &EtcdProcess| !process.is_paused && !process.is_private;
        let has_route = one.host == other.host || self.is_on_network(one.host) && self.is_on_network(other.host);
        takes_part(one) && takes_part(other) && has_route
    }

    pub(super) fn can_handshake(&self, one: &EtcdProcess, other: &EtcdProcess) -> bool {
        let accepts = |server: &EtcdProcess, client: &EtcdProcess| {
            self.peer_certificate(client).is_some_and(|shown| self.accepts_peer(server, shown, client.host))
        };
        self.can_reach(one, other) && accepts(one, other) && accepts(other, one)
    }

    pub(super) fn connect_peers(&mut self) {
        let mut links = Links::default();
        for (index, one) in self.processes.iter().enumerate() {
            for other in &self.processes[..index] {
                if self.stores[one.store].cluster != self.stores[other.store].cluster {
                    continue;
                }
                let (pair, opened) = (pair(one, other), self.links.open.get(&pair(one, other)));
                let lasts = self.environment.connections_last && opened.is_some() && self.can_reach(one, other);
                let is_possible = self.can_handshake(one, other);
                links.possible.extend(is_possible.then_some(pair));
                links.open.extend((is_possible || lasts).then(|| (pair, *opened.unwrap_or(&self.now))));
            }
        }
        self.links = links;
    }

    /// None if the two are not connected.
    pub(super) fn connected_for(&self, one: &EtcdProcess, other: &EtcdProcess) -> Option<Duration> {
        if one.id == other.id {
            return (!one.is_paused).then_some(Duration::MAX);
        }
        self.links.open.get(&pair(one, other)).map(|opened| self.now - *opened)
    }

    pub fn could_reconnect(&self, one: &EtcdProcess, other: &EtcdProcess) -> bool {
        one.id == other.id && !one.is_paused || self.links.possible.contains(&pair(one, other))
    }
}
