//! Hosts, containers and etcd's rules of membership.

use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::{Ca, PeerCertificate, TrustBundle};
use crate::cluster::planner::observation::{HostState, Location, Observation, Ownership, Process, Reload};
use crate::cluster::planner::{DesiredMember, DesiredState, Disposal, LeafCertificates, Step, observation as seen};
use crate::etcd::{EndpointStatus, Peer, Version};
use crate::runtime::RunState;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

pub const HOSTS: u8 = 7;
/// Settings with which etcd exits at once.
pub const BROKEN: u8 = 3;
const TEMPORARY: u8 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub name: u8,
    pub host: u8,
    pub directory: u8,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub members: Vec<Place>,
    pub settings: u8,
    pub ca: u8,
    pub purge_data: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    Up,
    /// Its member runs on, but SSH does not answer.
    Locked,
    Dead,
}

#[derive(Clone)]
pub struct Container {
    pub running: bool,
    pub settings: u8,
    pub trusts: BTreeSet<u8>,
    /// The member that the process is, which it stays even when its directory is wiped.
    pub acts_as: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Node {
    pub container: Option<Container>,
    /// The member whose data is on disk.
    pub data: Option<u64>,
    /// etcd crashes on that data.
    pub damaged: bool,
    /// The disk with that data is not mounted, so nothing sees it.
    pub unmounted: bool,
    /// Ticks until it has the leader's log.
    pub lag: u8,
    pub leaf: Option<u8>,
    pub ca_file: BTreeSet<u8>,
}

#[derive(Clone)]
pub struct Member {
    pub id: u64,
    pub place: Place,
    pub learner: bool,
    pub has_started: bool,
}

#[derive(Clone)]
pub struct World {
    pub hosts: BTreeMap<u8, Host>,
    pub nodes: BTreeMap<Place, Node>,
    pub members: Vec<Member>,
    pub leader: Option<u64>,
    pub record: BTreeSet<Place>,
    /// From 3.5.30, a member can be added while a minority is down.
    pub lenient: bool,
    pub no_space: bool,
    /// As with some imported members, a running container does not see new certificate files.
    pub single_file_mounts: bool,
    /// A voter was started on an empty directory, and has forgotten its promises.
    pub amnesia: bool,
    /// The members that are or once were voters.
    pub has_voted: BTreeSet<u64>,
    last_id: u64,
}

impl Place {
    pub fn key(self) -> MemberKey {
        let (name, port) = if self.directory == TEMPORARY {
            (format!("m{}-stand-in", self.name), 23380)
        } else {
            (format!("m{}", self.name), 2380)
        };
        MemberKey {
            name,
            peer_url: format!("https://h{}:{port}", self.host),
            data_dir: format!("/{}/{}", self.name, self.directory),
        }
    }

    fn of(member_key: &MemberKey) -> Self {
        let number = |text: &str| text.parse().unwrap();
        Self {
            name: number(&member_key.data_dir[1..2]),
            host: number(&member_key.peer_url[9..10]),
            directory: number(&member_key.data_dir[3..]),
        }
    }

    fn location(self) -> Location {
        Location {
            host_id: format!("h{}", self.host),
            address: format!("h{}", self.host),
            sockets: vec![self.key().peer_url],
        }
    }
}

fn ca(number: u8) -> Ca {
    Ca { signer: number.to_string(), fingerprint: number.to_string(), not_after: 1 }
}

fn trust(cas: &BTreeSet<u8>) -> TrustBundle {
    TrustBundle { cas: cas.iter().copied().map(ca).collect(), common_names: None }
}

fn peer_certificate(leaf: Option<u8>) -> Option<PeerCertificate> {
    Some(PeerCertificate { signers: leaf.into_iter().map(ca).collect(), common_name: String::new() })
}

impl Config {
    fn target(&self, place: Place) -> (MemberKey, DesiredMember) {
        let (hash, leaf_certificates) = (self.settings.to_string(), format!("{:?}", Some(self.ca)));
        (
            place.key(),
            DesiredMember {
                location: place.location(),
                hash,
                trust: trust(&[self.ca].into()),
                peer_certificate: peer_certificate(Some(self.ca)),
                leaf_certificates,
                rsa: false,
            },
        )
    }

    pub fn desired(&self, settled: &Self) -> DesiredState {
        let targets = |config: &Self| config.members.iter().map(|place| config.target(*place)).collect();
        let temporary_member =
            self.members.iter().min().map(|first| self.target(Place { directory: TEMPORARY, ..*first }));
        DesiredState {
            targets: targets(self),
            former: targets(settled),
            temporary_member,
            auth_enabled: None,
            quota: Some(1 << 30),
            is_cluster_resource: true,
            purge_data: self.purge_data,
        }
    }
}

impl World {
    pub fn bootstrapped(config: &Config, lenient: bool) -> Self {
        let members: Vec<_> = config
            .members
            .iter()
            .zip(1..)
            .map(|(place, id)| Member { id, place: *place, learner: false, has_started: true })
            .collect();
        let node = |member: &Member| {
            let container = Container {
                running: true,
                settings: config.settings,
                trusts: [config.ca].into(),
                acts_as: Some(member.id),
            };
            (
                member.place,
                Node {
                    container: Some(container),
                    data: Some(member.id),
                    lag: 0,
                    leaf: Some(config.ca),
                    ca_file: [config.ca].into(),
                    ..Node::default()
                },
            )
        };
        let (hosts, record) =
            ((1..=HOSTS).map(|host| (host, Host::Up)).collect(), config.members.iter().copied().collect());
        Self {
            hosts,
            nodes: members.iter().map(node).collect(),
            has_voted: members.iter().map(|member| member.id).collect(),
            last_id: 100,
            members,
            leader: Some(1),
            record,
            lenient,
            no_space: false,
            single_file_mounts: false,
            amnesia: false,
        }
    }

    pub fn member(&self, id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.learner)
    }

    fn process(&self, member: &Member) -> Option<(&Node, &Container)> {
        let node = self.nodes.get(&member.place).filter(|_| self.hosts[&member.place.host] != Host::Dead)?;
        Some((
            node,
            node.container.as_ref().filter(|container| container.running && container.acts_as == Some(member.id))?,
        ))
    }

    /// Whether both run, and each accepts the other's certificate.
    pub fn linked(&self, one: &Member, other: &Member) -> bool {
        let accepts = |(_, container): (&Node, &Container), (node, _): (&Node, &Container)| {
            node.leaf.is_some_and(|leaf| container.trusts.contains(&leaf))
        };
        self.process(one)
            .zip(self.process(other))
            .is_some_and(|(a, b)| one.id == other.id || accepts(a, b) && accepts(b, a))
    }

    fn follows(&self, member: &Member, leader: &Member) -> bool {
        self.linked(member, leader) && self.nodes[&member.place].lag == 0
    }

    pub fn could_lead(&self, leader: &Member) -> bool {
        !leader.learner
            && self.follows(leader, leader)
            && self.voters().filter(|voter| self.follows(voter, leader)).count() * 2 > self.voters().count()
    }

    fn serves(&self, member: &Member) -> bool {
        self.leader.and_then(|id| self.member(id)).is_some_and(|leader| !member.learner && self.follows(member, leader))
    }

    /// Elections, catching up, and the exit of removed members.
    pub fn tick(&mut self) {
        let ids: BTreeSet<_> = self.members.iter().map(|member| member.id).collect();
        self.nodes
            .values_mut()
            .filter_map(|node| node.container.as_mut())
            .for_each(|container| container.acts_as = container.acts_as.filter(|id| ids.contains(id)));
        let incumbent = self.leader.and_then(|id| self.member(id)).into_iter();
        self.leader = incumbent.chain(&self.members).find(|member| self.could_lead(member)).map(|member| member.id);
        let sender = self
            .leader
            .and_then(|id| self.member(id))
            .or(self.voters().find(|voter| self.follows(voter, voter)))
            .cloned();
        for member in self
            .members
            .clone()
            .iter()
            .filter(|member| sender.as_ref().is_some_and(|sender| self.linked(member, sender)))
            .collect::<Vec<_>>()
        {
            self.nodes.entry(member.place).and_modify(|node| node.lag = node.lag.saturating_sub(1));
        }
    }

    pub fn observe(&self, desired: &DesiredState) -> Observation {
        let wanted = desired
            .targets
            .keys()
            .chain(desired.temporary_member.iter().map(|(member_key, _)| member_key))
            .map(Place::of);
        let observed_members: BTreeSet<_> = self.record.iter().copied().chain(wanted).collect();
        let place = |place: Place| {
            let (ownership, node) = if self.record.contains(&place) {
                (Ownership::Own, self.nodes.get(&place))
            } else {
                (Ownership::Unrecorded, None)
            };
            let host_state = if self.hosts[&place.host] == Host::Up {
                Ok(host_state(&node.cloned().unwrap_or_default(), self.single_file_mounts))
            } else {
                Err("it does not answer".into())
            };
            seen::ObservedMember {
                key: place.key(),
                location: place.location(),
                ownership,
                host_state,
                last_trust: None,
                last_peer_certificate: None,
            }
        };
        let witness = self.voters().any(|voter| self.serves(voter) && self.hosts[&voter.place.host] == Host::Up);
        let peer = |member: &Member| {
            let MemberKey { name, peer_url, .. } = member.place.key();
            Peer {
                id: member.id,
                name: if member.has_started { name } else { String::new() },
                peer_url,
                client_url: None,
                learner: member.learner,
            }
        };
        let endpoint_status = |member: &Member| {
            let (node, _) = self.process(member).filter(|_| witness || self.hosts[&member.place.host] == Host::Up)?;
            let leader = self
                .leader
                .filter(|id| self.member(*id).is_some_and(|leader| self.linked(member, leader)))
                .unwrap_or(0);
            let (version, applied) =
                (Version(3, 5, if self.lenient { 30 } else { 16 }), 10_000 - 1000 * u64::from(node.lag));
            let alarms = self.no_space.then(|| Observation::NO_SPACE.to_owned()).into_iter().collect();
            Some((
                member.place.key().peer_url,
                EndpointStatus {
                    id: member.id,
                    leader,
                    serving: self.serves(member),
                    applied,
                    version,
                    alarms,
                    ..EndpointStatus::default()
                },
            ))
        };
        Observation {
            observed_members: observed_members.into_iter().map(place).collect(),
            member_list: witness.then(|| self.members.iter().map(peer).collect()),
            statuses: self.members.iter().filter_map(endpoint_status).collect(),
            ..Observation::default()
        }
    }

    /// What a restart does first.
    pub fn stop(&mut self, member_key: &MemberKey) {
        self.nodes
            .get_mut(&Place::of(member_key))
            .and_then(|node| node.container.as_mut())
            .into_iter()
            .for_each(|container| container.running = false);
    }

    pub fn start(&mut self, place: Place) {
        let member = self.members.iter_mut().find(|member| member.place == place);
        let Some((node, mut container)) =
            self.nodes.get_mut(&place).and_then(|node| node.container.take().map(|container| (node, container)))
        else {
            return;
        };
        let works = container.settings != BROKEN && node.leaf.is_some() && !node.damaged && !node.unmounted;
        if let Some(member) = member.filter(|_| works && node.data.is_none()) {
            self.amnesia |= member.has_started && !member.learner;
            (node.data, node.lag, member.has_started) = (Some(member.id), 3, true);
        }
        (container.running, container.acts_as) = (true, node.data.filter(|_| works));
        node.container = Some(container);
    }

    fn write(
        &mut self,
        desired: &DesiredState,
        member_key: &MemberKey,
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) -> &mut Node {
        let wanted = desired.targets.get(member_key).or(desired
            .temporary_member
            .as_ref()
            .filter(|(own, _)| own == member_key)
            .map(|(_, target)| target));
        let source = match leaf_certificates {
            LeafCertificates::Keep => None,
            LeafCertificates::Wanted => wanted,
            LeafCertificates::Former => desired.former.get(member_key).or(wanted),
        };
        let node = self.nodes.entry(Place::of(member_key)).or_default();
        node.leaf = source
            .and_then(|target| target.peer_certificate.as_ref()?.signers.first()?.signer.parse().ok())
            .or(node.leaf);
        node.ca_file = trust.cas.iter().map(|ca| ca.signer.parse().unwrap()).collect();
        node
    }

    fn recreate(
        &mut self,
        desired: &DesiredState,
        member_key: &MemberKey,
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) {
        let temporary_member =
            desired.temporary_member.as_ref().filter(|(own, _)| own == member_key).map(|(_, target)| target);
        let settings = |target: &DesiredMember| target.hash.parse().ok();
        let (wanted, former) = (
            desired.targets.get(member_key).or(temporary_member).and_then(settings),
            desired.former.get(member_key).and_then(settings),
        );
        let node = self.write(desired, member_key, trust, leaf_certificates);
        let settings = wanted.or(node.container.as_ref().map(|old| old.settings)).or(former).unwrap_or(BROKEN);
        node.container = Some(Container { running: false, settings, trusts: node.ca_file.clone(), acts_as: None });
        self.start(Place::of(member_key));
    }

    /// `vigilant` is false while etcd has not yet noticed a failure, as happens for some seconds.
    pub fn execute(&mut self, desired: &DesiredState, step: &Step, vigilant: bool) -> Result<(), Failure> {
        let leader = self.leader.and_then(|id| self.member(id)).filter(|leader| self.could_lead(leader)).cloned();
        let connected = |member: &Member| leader.as_ref().is_some_and(|leader| self.linked(member, leader));
        let (voters, up) = (self.voters().count(), self.voters().filter(|voter| connected(voter)).count());
        let host_answers = step.key().is_none_or(|member_key| self.hosts[&Place::of(member_key).host] == Host::Up);
        match step {
            Step::CleanUp(member_key, disposal) => {
                self.record.remove(&Place::of(member_key));
                if let Some(node) = self.nodes.get_mut(&Place::of(member_key)).filter(|_| host_answers) {
                    (node.container, node.leaf) = (None, None);
                    node.data.take_if(|_| *disposal == Disposal::Purge && !node.unmounted);
                }
            }
            Step::AddLearner(member_key) => {
                let taken = self
                    .members
                    .iter()
                    .any(|member| member.learner || member.place.key().peer_url == member_key.peer_url);
                if leader.is_none() || taken || up < voters && !(self.lenient && up * 2 > voters + 1) {
                    return Err(Failure::NotNow);
                }
                self.last_id += 1;
                self.members.push(Member {
                    id: self.last_id,
                    place: Place::of(member_key),
                    learner: true,
                    has_started: false,
                });
            }
            _ if !host_answers => return Err(Failure::Fatal("the host does not answer")),
            Step::RemoveLeftovers(_) | Step::SetAuth(_) => {}
            Step::Write { member_key, trust, leaf_certificates } => {
                self.write(desired, member_key, trust, *leaf_certificates);
            }
            Step::Start(member_key) => self.start(Place::of(member_key)),
            Step::Recreate { member_key, trust, leaf_certificates } => {
                self.recreate(desired, member_key, trust, *leaf_certificates)
            }
            Step::Restart { member_key, trust, leaf_certificates } => {
                let (place, before) = (Place::of(member_key), self.nodes[&Place::of(member_key)].clone());
                self.recreate(desired, member_key, trust, *leaf_certificates);
                self.tick();
                if !self.members.iter().any(|member| member.place == place && self.serves(member)) {
                    // Only the files that existed are put back, so a certificate that was missing stays.
                    self.nodes.insert(place, Node { leaf: before.leaf.or(self.nodes[&place].leaf), ..before });
                    self.start(place);
                    return Err(Failure::Fatal("it did not come back, and was put back as it was"));
                }
            }
            Step::AllocateDataDir { member_key, .. } => {
                self.record.insert(Place::of(member_key));
                self.nodes.insert(Place::of(member_key), Node::default());
            }
            _ if leader.is_none() => return Err(Failure::NotNow),
            // etcd's own check compares with 90% of the leader's index, which a learner that is far behind can pass.
            Step::Promote(peer) => {
                self.members
                    .iter_mut()
                    .find(|member| member.id == peer.id && member.has_started)
                    .ok_or(Failure::NotNow)?
                    .learner = false;
                self.has_voted.insert(peer.id);
            }
            Step::MoveLeader { to, .. } => {
                self.leader =
                    Some(self.member(to.id).filter(|successor| self.could_lead(successor)).ok_or(Failure::NotNow)?.id)
            }
            Step::Remove(peer) => {
                let member = self.member(peer.id).ok_or(Failure::NotNow)?;
                if vigilant && !member.learner && connected(member) && (up - 1) * 2 < voters {
                    return Err(Failure::NotNow);
                }
                self.members.retain(|member| member.id != peer.id);
            }
            Step::Disarm => self.no_space = false,
        }
        Ok(())
    }
}

pub enum Failure {
    NotNow,
    Fatal(&'static str),
}

fn host_state(node: &Node, single_file_mounts: bool) -> HostState {
    let process = |container: &Container| {
        let status = match (container.running, container.acts_as) {
            (false, _) => RunState::Stopped,
            (true, None) => RunState::Restarting,
            (true, Some(_)) => RunState::Running,
        };
        let (hash, crashed) = (container.settings.to_string(), status != RunState::Running);
        Process {
            status,
            hash,
            trust: trust(&container.trusts),
            crashed,
            damaged: node.damaged && status == RunState::Restarting,
            was_removed: false,
            connection_failure: None,
            reload: if single_file_mounts { Reload::Never } else { Reload::Any },
            adopted: false,
            quota: None,
        }
    };
    HostState {
        committed: None,
        process: node.container.as_ref().map(process),
        has_data: node.data.is_some() && !node.unmounted,
        missing_mount: node.unmounted.then(|| "/disk".into()),
        leaf_certificates: format!("{:?}", node.leaf),
        peer_certificate: peer_certificate(node.leaf),
        ca_file: trust(&node.ca_file).cas,
        ..HostState::default()
    }
}
