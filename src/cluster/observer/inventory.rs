//! Puts the looks at all seats together.

use super::collect::MemberFacts;
use super::{Answer, Inspection};
use crate::cluster::Actor;
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{MemberKey, labels};
use crate::cluster::planner::DesiredMember;
use crate::cluster::planner::observation::{HostState, Location, Observation, ObservedMember, Ownership};
use crate::cluster::record::{Entry, Fence, Phase, Record};
use crate::etcd::{Etcd, Peer, Url, quorum};
use crate::pki::Certificate;
use crate::ssh::HostError;
use crate::support::{Timestamp, authority};
use std::collections::{BTreeMap, BTreeSet};

/// An observation, with all that acting on it takes.
#[derive(Clone)]
pub struct Inventory {
    pub observation: Observation,
    pub record: Record,
    /// False while the record is only assumed.
    pub recorded: bool,
    pub fences: BTreeSet<Fence>,
    pub inspections: BTreeMap<MemberKey, (Entry, Inspection)>,
    /// By peer URL.
    pub connections: BTreeMap<String, Etcd>,
    /// Every CA that we have a copy of, by fingerprint.
    pub cas: BTreeMap<String, Certificate>,
    /// Why a member gave no answer.
    pub causes: BTreeMap<MemberKey, String>,
    /// The seats whose hosts answer but will not let us in.
    pub denied: BTreeSet<MemberKey>,
}

/// A container that is plainly ours counts even where the record has lost it, or has never been written.
/// After a restore it is a leftover instead: it was away then, and still holds the cluster that was replaced.
pub(super) fn enter_unrecorded(actor: &Actor, record: &mut Record, collected: &mut BTreeMap<MemberKey, MemberFacts>) {
    for MemberFacts { entry, inspection, answer } in collected.values_mut() {
        let Ok(inspection) = inspection else { continue };
        let Some(found) = &inspection.found else { continue };
        let taken_over =
            actor.known().filter_map(|member| member.takeover.as_ref()).any(|old| old.container_id == found.id);
        let ours = taken_over || found.container.labels.contains_key(labels::MEMBER_KEY);
        if !ours || record.entry(&entry.key).is_some() {
            continue;
        }
        let belongs = matches!(answer, Some(Ok(answer)) if Some(answer.status.cluster_id) == record.cluster_id);
        if !record.restored.is_empty() && !belongs {
            inspection.leftovers.extend(inspection.found.take().map(|found| found.id));
            *answer = None;
        } else if record.phase == Phase::Live
            && record.entries.iter().all(|other| other.key.peer_url != entry.key.peer_url)
        {
            // Whatever made it need a directory of its own may still be there.
            let data_path = inspection.data_path(entry).unwrap_or_default();
            record.entries.push(Entry { shares_data_dir: !data_path.is_empty(), data_path, ..entry.clone() });
        }
    }
}

impl Inventory {
    pub(super) fn new(
        actor: &Actor,
        mut record: Record,
        recorded: bool,
        collected: BTreeMap<MemberKey, MemberFacts>,
        now: Timestamp,
    ) -> Self {
        let answers = || collected.values().filter_map(|facts| facts.answer.as_ref()?.as_ref().ok());
        let backers = |id: &u64| answers().filter(|answer| answer.status.cluster_id == *id).count();
        let commonest = answers().map(|answer| answer.status.cluster_id).max_by_key(backers);
        record.cluster_id =
            commonest.filter(|id| backers(id) >= quorum(record.entries.len())).or(record.cluster_id).or(commonest);
        let ours = |answer: &&Answer| Some(answer.status.cluster_id) == record.cluster_id;
        let witness = answers()
            .filter(ours)
            .filter(|answer| answer.member_list.is_some())
            .max_by_key(|answer| answer.status.applied);
        let mut member_list = witness.and_then(|answer| answer.member_list.clone());
        member_list.iter_mut().for_each(|member_list| member_list.sort_by_key(Peer::label));

        let mut cas = actor.cas();
        let mut trusted_cas: BTreeSet<String> = cas.keys().cloned().collect();
        for (entry, inspection) in
            collected.values().filter_map(|facts| Some((&facts.entry, facts.inspection.as_ref().ok()?)))
        {
            let in_file = inspection.ca_file(entry).into_iter().map(|ca| (ca.fingerprint(), ca));
            cas.extend(in_file);
            let loaded = inspection.loaded(actor.member(&entry.key).as_ref(), now);
            trusted_cas.extend(loaded.into_iter().flat_map(|(trust, ..)| trust.cas).map(|ca| ca.fingerprint));
        }
        let bootstrapping = matches!(record.phase, Phase::Bootstrapping { token: Some(_) });
        let mut inventory = Self {
            observation: Observation { member_list, bootstrapping, ..Observation::default() },
            fences: BTreeSet::new(),
            inspections: BTreeMap::new(),
            connections: BTreeMap::new(),
            causes: BTreeMap::new(),
            denied: BTreeSet::new(),
            cas: cas.clone(),
            record,
            recorded,
        };
        let trusted_cas: Vec<_> = trusted_cas.iter().filter_map(|fingerprint| cas.get(fingerprint)).collect();
        collected.into_values().for_each(|facts| inventory.add(actor, facts, &trusted_cas, now));
        inventory.join_aliases(actor);
        // The stand-in's seat lies on a host that has just been seen, under a name that nothing else has.
        if let Some(first) = actor.wanted.first()
            && inventory.observation.member(&first.temporary_member().key()).is_none()
            && let Some(observed) = inventory.observation.member(&first.key())
        {
            let (temporary_member, host_state) =
                (first.temporary_member(), observed.host_state.clone().map(|_| HostState::default()));
            let (member_key, location) = (temporary_member.key(), DesiredMember::location(&temporary_member));
            inventory.observation.observed_members.push(ObservedMember {
                key: member_key,
                location,
                ownership: Ownership::Unrecorded,
                host_state,
                last_trust: None,
                last_peer_certificate: None,
            });
        }
        inventory
    }

    fn add(
        &mut self,
        actor: &Actor,
        MemberFacts { entry, inspection, answer }: MemberFacts,
        trusted_cas: &[&Certificate],
        now: Timestamp,
    ) {
        let member_key = entry.key.clone();
        // Actors take turns, so a join that is unfinished now was abandoned.
        let abandoned = entry.joining && self.observation.member_list.is_some();
        let ownership = match self.record.entry(&member_key) {
            None => Ownership::Unrecorded,
            Some(entry) if actor.owns(entry) || abandoned => Ownership::Own,
            Some(_) => Ownership::OtherResource,
        };
        let mut host_state = inspection
            .as_ref()
            .map(|inspection| inspection.host_state(actor, &entry, trusted_cas, now))
            .map_err(|error| format!("{error:#}"));
        let failure = inspection.as_ref().err().or(answer.as_ref().and_then(|answer| answer.as_ref().err()));
        if let Some(error) = failure {
            self.causes.insert(member_key.clone(), format!("{error:#}"));
            for process in host_state.iter_mut().filter_map(|host_state| host_state.process.as_mut()) {
                process.connection_failure = error.downcast_ref().copied();
            }
            self.denied.extend(matches!(error.downcast_ref(), Some(HostError::Denied(_))).then(|| member_key.clone()));
        }
        match answer {
            Some(Ok(answer)) if Some(answer.status.cluster_id) != self.record.cluster_id => {
                self.causes.insert(member_key.clone(), "it belongs to another cluster".into());
                host_state
                    .iter_mut()
                    .filter_map(|host_state| host_state.process.as_mut())
                    .for_each(|process| process.damaged = true);
            }
            Some(Ok(answer)) if ownership != Ownership::Unrecorded => {
                self.observation.statuses.insert(member_key.peer_url.clone(), answer.status);
                self.connections.insert(member_key.peer_url.clone(), answer.etcd);
            }
            _ => {}
        }
        let route = actor.route_to(&entry);
        let sockets = [&member_key.peer_url, &entry.client_url]
            .into_iter()
            .filter_map(|url| Url::parse(url))
            .map(|url| authority(&url.host, url.port));
        let location =
            Location { host_id: route.host_id(), address: route.address().into(), sockets: sockets.collect() };
        let last_trust = entry.trust.clone().map(|trust| trust.at(now));
        self.observation.observed_members.push(ObservedMember {
            key: member_key.clone(),
            location,
            ownership,
            host_state,
            last_trust,
            last_peer_certificate: entry.peer_certificate.clone(),
        });
        if let Ok(inspection) = inspection {
            self.fences.extend(
                Fence::read(&inspection.config_dir).filter(|fence| fence.incarnation == self.record.incarnation),
            );
            self.inspections.insert(member_key, (entry, inspection));
        }
    }

    /// Two addresses are one machine where they list the same container, or one seat's name is held by the other's.
    fn join_aliases(&mut self, actor: &Actor) {
        let wanted: BTreeMap<_, _> = actor.wanted.iter().map(|member| (member.route.host_id(), member.key())).collect();
        for observed in self
            .observation
            .observed_members
            .iter_mut()
            .filter(|observed| !wanted.contains_key(&observed.location.host_id))
        {
            let found = self.inspections.get(&observed.key).and_then(|(_, inspection)| inspection.found.as_ref());
            let lists_it = |member_key: &MemberKey| {
                self.inspections.get(member_key).zip(found).is_some_and(|((_, inspection), it)| inspection.lists(it))
            };
            if let Some((host_id, _)) = wanted.iter().find(|(_, member_key)| lists_it(member_key)) {
                observed.location.host_id = host_id.clone();
            }
        }
        for (member_key, (entry, inspection)) in &self.inspections {
            let holder =
                inspection.listed.iter().find(|listed| inspection.name_taken && listed.name == entry.paths.container);
            let ours = holder.filter(|holder| holder.labels.get(labels::INCARNATION) == Some(&self.record.incarnation));
            let stamp = ours.and_then(|holder| holder.labels.get(labels::MEMBER_KEY));
            let host_id = self
                .observation
                .member(member_key)
                .map(|observed| observed.location.host_id.clone())
                .unwrap_or_default();
            let is_holder = |observed: &&mut ObservedMember| {
                let found = self.inspections.get(&observed.key).and_then(|(_, inspection)| inspection.found.as_ref());
                stamp == Some(&observed.key.stamp()) || holder.zip(found).is_some_and(|(one, other)| one.id == other.id)
            };
            self.observation
                .observed_members
                .iter_mut()
                .filter(is_holder)
                .for_each(|observed| observed.location.host_id = host_id.clone());
        }
    }

    /// Containers of ours that were left on a host while it was away, and whose members are long gone.
    pub(super) fn find_strays(&mut self, actor: &Actor) {
        let member_keys: BTreeSet<_> =
            self.observation.observed_members.iter().map(|observed| observed.key.stamp()).collect();
        let member_list = self.observation.member_list.clone().unwrap_or_default();
        for observed in self
            .observation
            .observed_members
            .iter_mut()
            .filter(|observed| observed.ownership != Ownership::OtherResource)
        {
            let (Some((entry, inspection)), Ok(host_state)) =
                (self.inspections.get_mut(&observed.key), &mut observed.host_state)
            else {
                continue;
            };
            for listed in &inspection.listed {
                let ours = listed.labels.get(labels::INCARNATION) == Some(&actor.spec.incarnation);
                let advertises = |peer: &Peer| {
                    listed
                        .command
                        .split(' ')
                        .any(|arg| arg.strip_prefix("--initial-advertise-peer-urls=") == Some(&peer.peer_url))
                };
                let may_vote = listed.running && member_list.iter().any(advertises);
                if ours
                    && !may_vote
                    && listed.labels.get(labels::MEMBER_KEY).is_some_and(|member_key| !member_keys.contains(member_key))
                {
                    inspection.leftovers.push(listed.id.clone());
                    host_state.leftovers = true;
                    host_state.name_taken &= listed.name != entry.paths.container;
                }
            }
        }
    }

    pub fn serving_inspections(&self) -> impl Iterator<Item = &(Entry, Inspection)> {
        self.inspections.values().filter(|(entry, _)| {
            self.observation.statuses.get(&entry.key.peer_url).is_some_and(|status| status.serving)
        })
    }

    pub fn connection(&self, peer: &Peer) -> Option<Etcd> {
        self.connections.get(&peer.peer_url).filter(|_| self.observation.serves(peer)).cloned()
    }

    /// The leader where it is known.
    pub fn any_serving(&self) -> Option<Etcd> {
        self.observation.leader().into_iter().chain(self.observation.voters()).find_map(|peer| self.connection(peer))
    }

    /// Best is a follower that is level with the leader, so that the leader is spared.
    pub fn snapshot_source(&self) -> Option<Etcd> {
        let rank = |peer: &&Peer| {
            (
                self.observation.leader().is_none_or(|leader| leader.id != peer.id),
                self.observation.status_of(peer).map(|status| status.applied),
            )
        };
        let sound = |peer: &&Peer| self.observation.serves(peer);
        self.connection(self.observation.voters().filter(sound).max_by_key(rank)?)
    }

    /// The CAs of those members' certificates that none of `known` vouches for.
    pub fn signers_beyond<'a>(
        &self,
        known: impl Iterator<Item = &'a Certificate>,
    ) -> impl Iterator<Item = &Certificate> {
        let known = TrustBundle::new(known, None, 0);
        let unknown = self
            .observation
            .peer_certificates_in_use()
            .filter(move |peer_certificate| !known.knows_signer_of(peer_certificate));
        unknown.flat_map(|peer_certificate| &peer_certificate.signers).filter_map(|ca| self.cas.get(&ca.fingerprint))
    }

    /// The homes that had our record have another cluster's now.
    pub fn is_replaced(&self, actor: &Actor) -> bool {
        let mut config_dirs = self.inspections.values().filter(|(entry, _)| self.record.entry(&entry.key).is_some());
        let taken = |(_, inspection): &(Entry, Inspection)| {
            inspection.found.is_none() && inspection.foreign_record(&self.record.incarnation).is_some()
        };
        !self.recorded && actor.remembered.is_some() && config_dirs.any(taken)
    }

    pub fn generation(&self) -> u64 {
        self.fences.iter().map(|fence| fence.generation).fold(self.record.generation, u64::max)
    }

    /// A line for each member that gave no answer.
    pub fn connection_errors(&self) -> String {
        self.causes.iter().map(|(member_key, cause)| format!("\n{member_key}: {cause}")).collect()
    }
}
