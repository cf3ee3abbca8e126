//! Puts the facts about all members together.

use super::inspection::Inspection;
use super::observation::{HostState, Location, Observation, ObservedMember, Ownership};
use super::{DesiredMember, ownership, record_choice};
use crate::cluster::Actor;
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::record::Owner;
use crate::cluster::record::{Entry, Fence, Phase, Record};
use crate::etcd::{EndpointStatus, Peer, Url};
use crate::pki::Certificate;
use crate::ssh::HostError;
use crate::support::{Timestamp, authority};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// What the observer collected about one member.
pub struct MemberFacts {
    pub entry: Entry,
    /// An error if the host could not be inspected, whatever the cause.
    pub inspection: Result<Inspection>,
    /// None if nothing runs there.
    pub answer: Option<Result<Answer>>,
}

pub type FactsByMember = BTreeMap<MemberKey, MemberFacts>;

/// What a running member said.
#[derive(Clone)]
pub struct Answer {
    pub status: EndpointStatus,
    /// None unless the member has just proved a quorum.
    pub member_list: Option<Vec<Peer>>,
}

impl MemberFacts {
    pub fn answer(&self) -> Option<&Answer> {
        self.answer.as_ref()?.as_ref().ok()
    }
}

/// An observation, with all the detail that it takes to act on it.
#[derive(Clone)]
pub struct Inventory {
    pub observation: Observation,
    pub record: Record,
    /// False if no host that answers has a record, so that `record` comes from the state.
    pub recorded: bool,
    pub fences: BTreeSet<Fence>,
    /// Of the members whose hosts could be inspected.
    pub inspections: BTreeMap<MemberKey, Inspection>,
    /// Every CA of which there is a copy, by fingerprint.
    pub cas: BTreeMap<String, Certificate>,
    /// Why a member gave no answer.
    pub causes: BTreeMap<MemberKey, String>,
    /// The members whose hosts answer, but deny access.
    pub denied: BTreeSet<MemberKey>,
}

impl Inventory {
    pub fn new(actor: &Actor, mut record: Record, recorded: bool, collected: FactsByMember, now: Timestamp) -> Self {
        let answers = || collected.values().filter_map(MemberFacts::answer);
        record.cluster_id =
            record_choice::cluster_id(&record, answers().map(|answer| answer.status.cluster_id).collect());
        let has_list =
            |answer: &&Answer| Some(answer.status.cluster_id) == record.cluster_id && answer.member_list.is_some();
        let newest = answers().filter(has_list).max_by_key(|answer| answer.status.applied);
        let mut member_list = newest.and_then(|answer| answer.member_list.clone());
        member_list.iter_mut().for_each(|peers| peers.sort_by_key(Peer::label));

        let mut cas = actor.cas();
        let mut trusted: BTreeSet<String> = cas.keys().cloned().collect();
        for inspection in collected.values().filter_map(|facts| facts.inspection.as_ref().ok()) {
            cas.extend(inspection.files.ca_file.iter().map(|ca| (ca.fingerprint(), ca.clone())));
            let loaded = inspection.loaded_settings(actor.member(&inspection.entry.key), now);
            trusted.extend(loaded.into_iter().flat_map(|loaded| loaded.trust.cas).map(|ca| ca.fingerprint));
        }
        let bootstrapping = matches!(record.phase, Phase::Bootstrapping { .. });
        let mut inventory = Self {
            observation: Observation {
                member_list,
                bootstrapping,
                ready_for: record.ready_for,
                has_key_digests: true,
                revoked: record.revoked.keys().cloned().collect(),
                ..Observation::default()
            },
            fences: BTreeSet::new(),
            inspections: BTreeMap::new(),
            causes: BTreeMap::new(),
            denied: BTreeSet::new(),
            cas: cas.clone(),
            record,
            recorded,
        };
        let trusted: Vec<_> = trusted.iter().filter_map(|fingerprint| cas.get(fingerprint)).collect();
        collected.into_values().for_each(|facts| inventory.add(actor, facts, &trusted, now));
        ownership::merge_host_aliases(actor, &mut inventory);
        inventory.add_temporary_member(actor);
        inventory
    }

    fn add(&mut self, actor: &Actor, facts: MemberFacts, trusted_cas: &[&Certificate], now: Timestamp) {
        let MemberFacts { entry, inspection, answer } = facts;
        let key = entry.key.clone();
        let ownership = ownership::of_member(actor, self, &key);
        let mut host_state = match &inspection {
            Ok(inspection) => Ok(inspection.host_state(actor, trusted_cas, now)),
            Err(error) => Err(format!("{error:#}")),
        };
        let mut process = host_state.as_mut().ok().and_then(|host_state| host_state.process.as_mut());
        if let Some(error) = inspection.as_ref().err().or(answer.as_ref().and_then(|answer| answer.as_ref().err())) {
            self.causes.insert(key.clone(), format!("{error:#}"));
            self.denied.extend(matches!(error.downcast_ref(), Some(HostError::Denied(_))).then(|| key.clone()));
            process.iter_mut().for_each(|process| process.connection_failure = error.downcast_ref().copied());
        }
        match answer {
            Some(Ok(answer)) if Some(answer.status.cluster_id) != self.record.cluster_id => {
                self.causes.insert(key.clone(), "it belongs to another cluster".into());
                process.into_iter().for_each(|process| process.damaged = true);
            }
            Some(Ok(answer)) if ownership != Ownership::Unrecorded => {
                self.observation.statuses.insert(key.peer_url.clone(), answer.status);
            }
            _ => {}
        }
        let route = actor.route_to(&entry);
        let urls = [&key.peer_url, &entry.client_url].into_iter().filter_map(|url| Url::parse(url));
        let metrics = Url::parse(&entry.client_url).zip(inspection.as_ref().ok().and_then(Inspection::metrics_port));
        let sockets = urls
            .map(|url| (url.port, url))
            .chain(metrics.map(|(url, port)| (port, url)))
            .map(|(port, url)| authority(&url.host, port))
            .collect();
        self.observation.observed_members.push(ObservedMember {
            key: key.clone(),
            location: Location { host_id: route.host_id(), address: route.address().into(), sockets },
            ownership,
            host_state,
            last_trust: entry.trust.map(|trust| trust.at(now)),
            last_peer_certificate: entry.peer_certificate,
            is_data_set_aside: entry.is_data_set_aside,
            is_drained: entry.is_drained,
            runtime: entry.runtimes.for_files(),
        });
        if let Ok(inspection) = inspection {
            self.fences
                .extend(inspection.files.fence.clone().filter(|fence| fence.incarnation == self.record.incarnation));
            self.inspections.insert(key, inspection);
        }
    }

    /// It would run on a host that has just been inspected, under a name that nothing else has.
    fn add_temporary_member(&mut self, actor: &Actor) {
        let Some((first, temporary)) = actor.wanted.first().zip(actor.temporary_member.as_ref()) else { return };
        let observation = &mut self.observation;
        if let (None, Some(neighbour)) = (observation.member(&temporary.key()), observation.member(&first.key())) {
            let host_state = neighbour.host_state.as_ref().map(|_| HostState::default()).map_err(String::clone);
            let observed =
                ObservedMember::unrecorded(temporary.key(), DesiredMember::location(temporary), temporary.runtime);
            observation.observed_members.push(ObservedMember { host_state, ..observed });
        }
    }

    pub fn status_of(&self, inspection: &Inspection) -> Option<&EndpointStatus> {
        self.observation.statuses.get(&inspection.entry.key.peer_url)
    }

    pub fn serving_inspections(&self) -> impl Iterator<Item = &Inspection> {
        self.inspections.values().filter(|inspection| self.status_of(inspection).is_some_and(|status| status.serving))
    }

    /// The CAs of those members' certificates that none of `known` has signed.
    pub fn signers_beyond<'a>(
        &self,
        known: impl Iterator<Item = &'a Certificate>,
    ) -> impl Iterator<Item = &Certificate> {
        let known = TrustBundle::new(known, None, 0);
        let unknown = self.observation.peer_certificates_in_use().filter(move |peer| !known.knows_signer_of(peer));
        unknown.flat_map(|peer| &peer.signers).filter_map(|ca| self.cas.get(&ca.fingerprint))
    }

    /// Whether this member resource is missing from the record on all of the cluster's own hosts, as after they lost
    /// `/etc`. The cluster cannot find the member then.
    pub fn is_unknown_to_the_cluster(&self, entry: &Entry) -> bool {
        let own_hosts = self
            .inspections
            .values()
            .filter(|found| found.entry.owner == Owner::Cluster && self.record.entry(&found.entry.key).is_some());
        let mut copies = own_hosts
            .filter_map(Inspection::record)
            .filter(|copy| copy.incarnation == self.record.incarnation)
            .peekable();
        entry.owner != Owner::Cluster && copies.peek().is_some() && copies.all(|copy| copy.entry(&entry.key).is_none())
    }

    /// The highest in the record or in any fence.
    pub fn generation(&self) -> u64 {
        self.fences.iter().map(|fence| fence.generation).fold(self.record.generation, u64::max)
    }

    /// A line for each member that gave no answer.
    pub fn connection_errors(&self) -> String {
        self.causes.iter().map(|(key, cause)| format!("\n{key}: {cause}")).collect()
    }
}
