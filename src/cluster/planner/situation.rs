//! The desired state and the observation side by side, with the questions that every rule asks.

use super::certificates::has_broken_certificate;
use super::observation::{HostState, Location, Observation, ObservedMember, Ownership};
use super::{Decision, DesiredMember, DesiredState, History, LeafCertificates, Note, Refusal, Step, Wait};
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::{PeerCertificate, TrustBundle};
use crate::cluster::rule::Rule;
use crate::etcd::Peer;
use std::collections::BTreeMap;

pub struct Situation<'a> {
    pub desired: &'a DesiredState,
    pub observation: &'a Observation,
    pub history: &'a History,
    /// The desired members, and the temporary member while a cluster's only member blocks its own successor.
    pub wanted: BTreeMap<&'a MemberKey, &'a DesiredMember>,
}

/// The decision to take one step.
pub fn only(step: Step) -> Option<Decision> {
    Some(Decision::Do(vec![step]))
}

/// The decision to take these steps at once. None if there are none.
pub fn all(steps: impl Iterator<Item = Step>) -> Option<Decision> {
    Some(steps.collect::<Vec<_>>()).filter(|steps| !steps.is_empty()).map(Decision::Do)
}

/// Whether two members cannot exist at once.
pub fn collide((one, one_location): (&MemberKey, &Location), (other, other_location): (&MemberKey, &Location)) -> bool {
    let same_host = one_location.host_id == other_location.host_id;
    let same_socket = one_location.sockets.iter().any(|socket| other_location.sockets.contains(socket));
    one != other
        && (one.peer_url == other.peer_url
            || same_host
                && (same_socket
                    || one.name == other.name
                    || one.directories().any(|own| other.directories().any(|theirs| own == theirs))))
}

impl<'a> Situation<'a> {
    pub fn new(desired: &'a DesiredState, observation: &'a Observation, history: &'a History) -> Self {
        let mut situation = Self { desired, observation, history, wanted: desired.targets.iter().collect() };
        if let Some((member_key, target)) = &desired.temporary_member {
            let others: Vec<_> = observation.voters().filter(|peer| peer.peer_url != member_key.peer_url).collect();
            if others.len() == 1
                && desired.targets.keys().all(|wanted| {
                    situation.blocker_of(wanted).is_some_and(|blocker| observation.peer_at(blocker) == Some(others[0]))
                })
            {
                situation.wanted.insert(member_key, target);
            }
        }
        situation
    }

    /// Without those that stay drained, so that no rule starts, repairs or waits for them.
    pub fn own_members(&self) -> impl Iterator<Item = &'a ObservedMember> {
        let members = self.observation.observed_members.iter();
        members.filter(|member| member.ownership == Ownership::Own && !self.stays_drained(member))
    }

    /// This resource's members that are in etcd's member list.
    pub fn own_peers(&self) -> impl Iterator<Item = (&'a ObservedMember, &'a Peer)> {
        let observation = self.observation;
        self.own_members().filter_map(move |member| Some((member, observation.peer_at(member)?)))
    }

    pub fn is_wanted(&self, member: &ObservedMember) -> bool {
        self.wanted.contains_key(&member.key)
    }

    /// The leaving member that must go before this member can join.
    pub fn blocker_of(&self, member_key: &MemberKey) -> Option<&'a ObservedMember> {
        let location = &self.wanted.get(member_key)?.location;
        self.own_members()
            .find(|member| !self.is_wanted(member) && collide((member_key, location), (&member.key, &member.location)))
    }

    pub fn former(&self, member_key: &MemberKey) -> Option<&'a DesiredMember> {
        let temporary_member = self
            .desired
            .temporary_member
            .as_ref()
            .filter(|(temporary_member, _)| temporary_member == member_key)
            .map(|(_, target)| target);
        self.desired.former.get(member_key).or(temporary_member)
    }

    pub fn recreate(&self, member: &ObservedMember, leaf_certificates: LeafCertificates) -> Step {
        let described = self.wanted.get(&member.key).copied().or_else(|| self.former(&member.key));
        let runtime = described.map(|described| described.runtime).unwrap_or_default();
        Step::Recreate { member_key: member.key.clone(), runtime, trust: self.trust_for(member), leaf_certificates }
    }

    pub fn is_overdue(&self, wait: &Wait) -> bool {
        self.history.overdue.contains(wait)
    }

    pub fn wait_or(&self, wait: Wait, refusal: Refusal) -> Decision {
        if self.is_overdue(&wait) { Decision::Refuse(refusal) } else { Decision::Wait(wait) }
    }

    pub fn wanted_peer_certificates(&self) -> impl Iterator<Item = &PeerCertificate> {
        self.wanted
            .values()
            .filter_map(|target| target.peer_certificate.as_ref())
            .filter(|peer_certificate| peer_certificate.is_valid())
    }

    /// What a member is to trust now: what is wanted, and whatever certificates in use still need.
    /// The bundle shrinks as members get new certificates, so the three passes of a new CA need no state of their own.
    pub fn trust_for(&self, member: &ObservedMember) -> TrustBundle {
        let loaded = || member.process().map(|process| process.trust.clone());
        let former = || self.former(&member.key).map(|former| former.trust.clone());
        let mut own = self
            .wanted
            .get(&member.key)
            .map(|target| target.trust.clone())
            .or_else(loaded)
            .or_else(former)
            .unwrap_or_default();
        // A member whose certificate has never been seen may need any CA that is trusted now.
        if self
            .observation
            .current_members()
            .any(|other| other.host_state.is_err() && other.last_peer_certificate.is_none())
        {
            own.cas.extend(loaded().into_iter().flat_map(|loaded| loaded.cas));
        }
        own.checks_revocations =
            !self.observation.revoked.is_empty() || loaded().is_some_and(|loaded| loaded.checks_revocations);
        let in_use = self.observation.peer_certificates_in_use().filter(|_| Rule::TrustWhatIsInUse.holds());
        // A leaving member that has lost its certificate gets that of the last apply again.
        let leaving =
            self.observation.current_members().filter(|other| !self.is_wanted(other) && has_broken_certificate(other));
        let to_be_put_back = leaving.filter_map(|other| self.former(&other.key)?.peer_certificate.as_ref());
        own.widened(in_use.chain(self.wanted_peer_certificates()).chain(to_be_put_back))
    }

    /// The members that would reject this certificate on `member_key`.
    pub fn members_rejecting(&self, member_key: &MemberKey, peer_certificate: Option<&PeerCertificate>) -> Vec<String> {
        let Some(peer_certificate) = peer_certificate.filter(|_| Rule::AdmitBeforeShowing.holds()) else {
            return vec![];
        };
        // A member of which nothing is known is taken to trust the CAs in use, and no others.
        let votes = |member: &&ObservedMember| {
            self.observation.peer_at(member).is_none_or(|peer| !peer.learner && self.observation.serves(peer))
        };
        let in_use = TrustBundle::default()
            .widened(self.observation.current_members().filter(votes).filter_map(ObservedMember::peer_certificate));
        let unmanaged_admit =
            self.observation.peer_certificates_in_use().next().is_none() || in_use.admits(peer_certificate);
        let rejects = |member: &&ObservedMember| match (&member.host_state, member.process(), &member.last_trust) {
            (_, Some(process), _) if member.key == *member_key => !process.trust.knows_signer_of(peer_certificate),
            (_, Some(process), _) => !process.trust.admits(peer_certificate),
            (Ok(_), None, _) => false,
            (Err(_), _, Some(last)) => !last.admits(peer_certificate),
            (Err(_), _, None) => !unmanaged_admit,
        };
        let unmanaged =
            self.observation.peers().filter(|peer| self.observation.member_of(peer).is_none() && !unmanaged_admit);
        self.observation
            .current_members()
            .filter(rejects)
            .map(|member| member.key.name.clone())
            .chain(unmanaged.map(Peer::label))
            .collect()
    }

    /// The newest certificates that the member's peers would admit.
    pub fn leaf_certificates_for(&self, member: &ObservedMember, host_state: &HostState) -> LeafCertificates {
        let admitted =
            |target: &&DesiredMember| self.members_rejecting(&member.key, target.peer_certificate.as_ref()).is_empty();
        let wanted = self.wanted.get(&member.key).copied();
        let former = self
            .former(&member.key)
            .filter(|former| former.peer_certificate.as_ref().is_none_or(PeerCertificate::is_valid));
        let usable = host_state.peer_certificate.as_ref().is_none_or(PeerCertificate::is_valid);
        let (choice, target) = match (wanted, former) {
            (Some(wanted), _) if admitted(&wanted) => (LeafCertificates::Wanted, wanted),
            _ if usable => return LeafCertificates::Keep,
            (_, Some(former)) if wanted.is_none() || admitted(&former) => (LeafCertificates::Former, former),
            (Some(wanted), _) => (LeafCertificates::Wanted, wanted),
            (None, _) => return LeafCertificates::Keep,
        };
        if host_state.leaf_certificates == target.leaf_certificates { LeafCertificates::Keep } else { choice }
    }

    pub fn notes(&self) -> Vec<Note> {
        let mut notes = vec![];
        for member in self.own_members() {
            if let Err(cause) = &member.host_state {
                notes.push(Note::Unreachable {
                    member_key: member.key.clone(),
                    address: member.location.address.clone(),
                    cause: cause.clone(),
                });
            }
        }
        let own = self.observation.observed_members.iter().filter(|member| member.ownership == Ownership::Own);
        notes.extend(
            own.filter(|member| self.stays_drained(member)).map(|member| Note::Drained {
                member_key: member.key.clone(),
                address: member.location.address.clone(),
            }),
        );
        for (member, _) in self.own_peers().filter(|(member, peer)| self.is_wanted(member) && !peer.learner) {
            if member
                .host_state
                .as_ref()
                .is_ok_and(|host_state| !host_state.has_data && host_state.missing_mount.is_none())
            {
                notes.push(Note::DataMissing {
                    member_key: member.key.clone(),
                    address: member.location.address.clone(),
                });
            }
            let namesakes = self
                .observation
                .current_members()
                .filter(|other| other.ownership == Ownership::OtherResource && other.key.name == member.key.name);
            notes.extend(
                namesakes.map(|other| Note::SameName {
                    name: other.key.name.clone(),
                    address: other.location.address.clone(),
                }),
            );
        }
        if self.desired.is_cluster_resource {
            let foreign = self.observation.unmanaged_peers();
            notes.extend(foreign.map(|peer| Note::Foreign { name: peer.label(), is_learner: peer.learner }));
            notes.extend(self.observation.alarms().into_iter().map(Note::Alarm));
            let has_majority = self.observation.majority_hash().is_some();
            notes.extend(self.observation.diverged_members().into_iter().filter(|_| has_majority).map(Note::Diverged));
        }
        let note = if self.observation.member_list.is_some() { Note::RepairWaits } else { Note::OthersDown };
        notes.extend(Some(self.left_to_others()).filter(|names| !names.is_empty()).map(note));
        let by = self.awaited();
        notes.extend((!by.is_empty()).then_some(Note::Deferred { by }));
        notes
    }

    /// The members that hold up a new CA, by not trusting it or by still using the old one, and that this resource
    /// cannot change.
    fn awaited(&self) -> Vec<String> {
        let out_of_reach =
            |name: &String| !self.own_members().any(|member| member.key.name == *name && member.host_state.is_ok());
        let mut awaited = vec![];
        for (member, _) in self.own_peers() {
            let (Some(target), Ok(host_state)) = (self.wanted.get(&member.key), &member.host_state) else { continue };
            if host_state.leaf_certificates != target.leaf_certificates {
                awaited.extend(self.members_rejecting(&member.key, target.peer_certificate.as_ref()));
            }
            let behind = self.observation.current_members().filter(|other| {
                other.peer_certificate().is_some_and(|peer_certificate| !target.trust.knows_signer_of(peer_certificate))
            });
            awaited.extend(behind.map(|other| other.key.name.clone()));
        }
        awaited.retain(out_of_reach);
        awaited.sort();
        awaited.dedup();
        awaited
    }
}
