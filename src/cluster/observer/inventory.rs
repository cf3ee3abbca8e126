//! Puts the looks at all seats together.

use super::collect::Visit;
use super::{Answer, Look};
use crate::cluster::Actor;
use crate::cluster::config::trust::Trust;
use crate::cluster::config::{Seat, labels};
use crate::cluster::planner::Target;
use crate::cluster::planner::observation::{Claim, Observation, Place, Site, Spot};
use crate::cluster::record::{Entry, Fence, Phase, Record};
use crate::etcd::{Etcd, Peer, Url, quorum};
use crate::pki::Certificate;
use crate::ssh::HostError;
use crate::support::{Timestamp, authority};
use std::collections::{BTreeMap, BTreeSet};

/// An observation, with all that acting on it takes.
#[derive(Clone)]
pub struct Survey {
    pub seen: Observation,
    pub record: Record,
    /// False while the record is only assumed.
    pub recorded: bool,
    pub fences: BTreeSet<Fence>,
    pub looks: BTreeMap<Seat, (Entry, Look)>,
    /// By peer URL.
    pub connections: BTreeMap<String, Etcd>,
    /// Every CA that we have a copy of, by fingerprint.
    pub cas: BTreeMap<String, Certificate>,
    /// Why a member gave no answer.
    pub causes: BTreeMap<Seat, String>,
    /// The seats whose hosts answer but will not let us in.
    pub denied: BTreeSet<Seat>,
}

/// A container that is plainly ours counts even where the record has lost it, or has never been written.
/// After a restore it is a leftover instead: it was away then, and still holds the cluster that was replaced.
pub(super) fn enter_unrecorded(actor: &Actor, record: &mut Record, visits: &mut BTreeMap<Seat, Visit>) {
    for Visit { entry, look, answer } in visits.values_mut() {
        let Ok(look) = look else { continue };
        let Some(found) = &look.found else { continue };
        let taken_over =
            actor.known().filter_map(|member| member.takeover.as_ref()).any(|old| old.container_id == found.id);
        let ours = taken_over || found.container.labels.contains_key(labels::SEAT);
        if !ours || record.entry(&entry.seat).is_some() {
            continue;
        }
        let belongs = matches!(answer, Some(Ok(answer)) if Some(answer.pulse.cluster_id) == record.cluster_id);
        if !record.restored.is_empty() && !belongs {
            look.leftovers.extend(look.found.take().map(|found| found.id));
            *answer = None;
        } else if record.phase == Phase::Live
            && record.entries.iter().all(|other| other.seat.peer_url != entry.seat.peer_url)
        {
            // Whatever made it need a directory of its own may still be there.
            let data_path = look.data_path(entry).unwrap_or_default();
            record.entries.push(Entry { lodger: !data_path.is_empty(), data_path, ..entry.clone() });
        }
    }
}

impl Survey {
    pub(super) fn new(
        actor: &Actor,
        mut record: Record,
        recorded: bool,
        visits: BTreeMap<Seat, Visit>,
        now: Timestamp,
    ) -> Self {
        let answers = || visits.values().filter_map(|visit| visit.answer.as_ref()?.as_ref().ok());
        let backers = |id: &u64| answers().filter(|answer| answer.pulse.cluster_id == *id).count();
        let commonest = answers().map(|answer| answer.pulse.cluster_id).max_by_key(backers);
        record.cluster_id =
            commonest.filter(|id| backers(id) >= quorum(record.entries.len())).or(record.cluster_id).or(commonest);
        let ours = |answer: &&Answer| Some(answer.pulse.cluster_id) == record.cluster_id;
        let witness =
            answers().filter(ours).filter(|answer| answer.roster.is_some()).max_by_key(|answer| answer.pulse.applied);
        let mut roster = witness.and_then(|answer| answer.roster.clone());
        roster.iter_mut().for_each(|roster| roster.sort_by_key(Peer::label));

        let mut cas = actor.cas();
        let mut vouching: BTreeSet<String> = cas.keys().cloned().collect();
        for (entry, look) in visits.values().filter_map(|visit| Some((&visit.entry, visit.look.as_ref().ok()?))) {
            let in_file = look.ca_file(entry).into_iter().map(|ca| (ca.fingerprint(), ca));
            cas.extend(in_file);
            let loaded = look.loaded(actor.member(&entry.seat).as_ref(), now);
            vouching.extend(loaded.into_iter().flat_map(|(trust, ..)| trust.cas).map(|ca| ca.fingerprint));
        }
        let founding = matches!(record.phase, Phase::Founding { token: Some(_) });
        let mut survey = Self {
            seen: Observation { roster, founding, ..Observation::default() },
            fences: BTreeSet::new(),
            looks: BTreeMap::new(),
            connections: BTreeMap::new(),
            causes: BTreeMap::new(),
            denied: BTreeSet::new(),
            cas: cas.clone(),
            record,
            recorded,
        };
        let vouching: Vec<_> = vouching.iter().filter_map(|fingerprint| cas.get(fingerprint)).collect();
        visits.into_values().for_each(|visit| survey.add(actor, visit, &vouching, now));
        survey.join_aliases(actor);
        // The stand-in's seat lies on a host that has just been seen, under a name that nothing else has.
        if let Some(first) = actor.wanted.first()
            && survey.seen.place(&first.stand_in().seat()).is_none()
            && let Some(place) = survey.seen.place(&first.seat())
        {
            let (stand_in, site) = (first.stand_in(), place.site.clone().map(|_| Site::default()));
            let (seat, spot) = (stand_in.seat(), Target::spot(&stand_in));
            survey.seen.places.push(Place {
                seat,
                spot,
                claim: Claim::Vacant,
                site,
                last_trust: None,
                last_badge: None,
            });
        }
        survey
    }

    fn add(&mut self, actor: &Actor, Visit { entry, look, answer }: Visit, vouching: &[&Certificate], now: Timestamp) {
        let seat = entry.seat.clone();
        // Actors take turns, so a join that is unfinished now was abandoned.
        let abandoned = entry.joining && self.seen.roster.is_some();
        let claim = match self.record.entry(&seat) {
            None => Claim::Vacant,
            Some(entry) if actor.owns(entry) || abandoned => Claim::Mine,
            Some(_) => Claim::Theirs,
        };
        let mut site =
            look.as_ref().map(|look| look.site(actor, &entry, vouching, now)).map_err(|error| format!("{error:#}"));
        let failure = look.as_ref().err().or(answer.as_ref().and_then(|answer| answer.as_ref().err()));
        if let Some(error) = failure {
            self.causes.insert(seat.clone(), format!("{error:#}"));
            for process in site.iter_mut().filter_map(|site| site.process.as_mut()) {
                process.connection_failure = error.downcast_ref().copied();
            }
            self.denied.extend(matches!(error.downcast_ref(), Some(HostError::Denied(_))).then(|| seat.clone()));
        }
        match answer {
            Some(Ok(answer)) if Some(answer.pulse.cluster_id) != self.record.cluster_id => {
                self.causes.insert(seat.clone(), "it belongs to another cluster".into());
                site.iter_mut().filter_map(|site| site.process.as_mut()).for_each(|process| process.damaged = true);
            }
            Some(Ok(answer)) if claim != Claim::Vacant => {
                self.seen.pulses.insert(seat.peer_url.clone(), answer.pulse);
                self.connections.insert(seat.peer_url.clone(), answer.etcd);
            }
            _ => {}
        }
        let route = actor.route_to(&entry);
        let sockets = [&seat.peer_url, &entry.client_url]
            .into_iter()
            .filter_map(|url| Url::parse(url))
            .map(|url| authority(&url.host, url.port));
        let spot = Spot { host_id: route.host_id(), address: route.address().into(), sockets: sockets.collect() };
        let last_trust = entry.trust.clone().map(|trust| trust.at(now));
        self.seen.places.push(Place {
            seat: seat.clone(),
            spot,
            claim,
            site,
            last_trust,
            last_badge: entry.badge.clone(),
        });
        if let Ok(look) = look {
            self.fences.extend(Fence::read(&look.home).filter(|fence| fence.incarnation == self.record.incarnation));
            self.looks.insert(seat, (entry, look));
        }
    }

    /// Two addresses are one machine where they list the same container, or one seat's name is held by the other's.
    fn join_aliases(&mut self, actor: &Actor) {
        let wanted: BTreeMap<_, _> =
            actor.wanted.iter().map(|member| (member.route.host_id(), member.seat())).collect();
        for place in self.seen.places.iter_mut().filter(|place| !wanted.contains_key(&place.spot.host_id)) {
            let found = self.looks.get(&place.seat).and_then(|(_, look)| look.found.as_ref());
            let lists_it = |seat: &Seat| self.looks.get(seat).zip(found).is_some_and(|((_, look), it)| look.lists(it));
            if let Some((host_id, _)) = wanted.iter().find(|(_, seat)| lists_it(seat)) {
                place.spot.host_id = host_id.clone();
            }
        }
        for (seat, (entry, look)) in &self.looks {
            let holder = look.listed.iter().find(|listed| look.squatted && listed.name == entry.paths.container);
            let ours = holder.filter(|holder| holder.labels.get(labels::INCARNATION) == Some(&self.record.incarnation));
            let stamp = ours.and_then(|holder| holder.labels.get(labels::SEAT));
            let host_id = self.seen.place(seat).map(|place| place.spot.host_id.clone()).unwrap_or_default();
            let is_holder = |place: &&mut Place| {
                let found = self.looks.get(&place.seat).and_then(|(_, look)| look.found.as_ref());
                stamp == Some(&place.seat.stamp()) || holder.zip(found).is_some_and(|(one, other)| one.id == other.id)
            };
            self.seen.places.iter_mut().filter(is_holder).for_each(|place| place.spot.host_id = host_id.clone());
        }
    }

    /// Containers of ours that were left on a host while it was away, and whose members are long gone.
    pub(super) fn find_strays(&mut self, actor: &Actor) {
        let seats: BTreeSet<_> = self.seen.places.iter().map(|place| place.seat.stamp()).collect();
        let roster = self.seen.roster.clone().unwrap_or_default();
        for place in self.seen.places.iter_mut().filter(|place| place.claim != Claim::Theirs) {
            let (Some((entry, look)), Ok(site)) = (self.looks.get_mut(&place.seat), &mut place.site) else { continue };
            for listed in &look.listed {
                let ours = listed.labels.get(labels::INCARNATION) == Some(&actor.spec.incarnation);
                let advertises = |peer: &Peer| {
                    listed
                        .command
                        .split(' ')
                        .any(|arg| arg.strip_prefix("--initial-advertise-peer-urls=") == Some(&peer.peer_url))
                };
                let may_vote = listed.running && roster.iter().any(advertises);
                if ours && !may_vote && listed.labels.get(labels::SEAT).is_some_and(|seat| !seats.contains(seat)) {
                    look.leftovers.push(listed.id.clone());
                    site.leftovers = true;
                    site.squatted &= listed.name != entry.paths.container;
                }
            }
        }
    }

    pub fn serving_looks(&self) -> impl Iterator<Item = &(Entry, Look)> {
        self.looks
            .values()
            .filter(|(entry, _)| self.seen.pulses.get(&entry.seat.peer_url).is_some_and(|pulse| pulse.serving))
    }

    pub fn connection(&self, peer: &Peer) -> Option<Etcd> {
        self.connections.get(&peer.peer_url).filter(|_| self.seen.serves(peer)).cloned()
    }

    /// The leader where it is known.
    pub fn any_serving(&self) -> Option<Etcd> {
        self.seen.leader().into_iter().chain(self.seen.voters()).find_map(|peer| self.connection(peer))
    }

    /// Best is a follower that is level with the leader, so that the leader is spared.
    pub fn snapshot_source(&self) -> Option<Etcd> {
        let rank = |peer: &&Peer| {
            (
                self.seen.leader().is_none_or(|leader| leader.id != peer.id),
                self.seen.pulse_of(peer).map(|pulse| pulse.applied),
            )
        };
        let sound = |peer: &&Peer| self.seen.serves(peer);
        self.connection(self.seen.voters().filter(sound).max_by_key(rank)?)
    }

    /// The CAs of those members' certificates that none of `known` vouches for.
    pub fn signers_beyond<'a>(
        &self,
        known: impl Iterator<Item = &'a Certificate>,
    ) -> impl Iterator<Item = &Certificate> {
        let known = Trust::new(known, None, 0);
        let unknown = self.seen.badges_in_use().filter(move |badge| !known.knows_signer_of(badge));
        unknown.flat_map(|badge| &badge.signers).filter_map(|ca| self.cas.get(&ca.fingerprint))
    }

    /// The homes that had our record have another cluster's now.
    pub fn is_usurped(&self, actor: &Actor) -> bool {
        let mut homes = self.looks.values().filter(|(entry, _)| self.record.entry(&entry.seat).is_some());
        let taken =
            |(_, look): &(Entry, Look)| look.found.is_none() && look.foreign_record(&self.record.incarnation).is_some();
        !self.recorded && actor.remembered.is_some() && homes.any(taken)
    }

    pub fn generation(&self) -> u64 {
        self.fences.iter().map(|fence| fence.generation).fold(self.record.generation, u64::max)
    }

    /// A line for each member that gave no answer.
    pub fn silences(&self) -> String {
        self.causes.iter().map(|(seat, cause)| format!("\n{seat}: {cause}")).collect()
    }
}
