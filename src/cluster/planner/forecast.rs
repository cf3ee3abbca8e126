//! Runs the planner against a cluster in which every step succeeds, which gives the steps that `terraform plan` shows.

use super::observation::{HostState, Observation, ObservedMember, Ownership, Process, Reload};
use super::{Decision, DesiredState, History, LeafCertificates, Note, Refusal, Step, Wait, notes, plan};
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::{PeerCertificate, TrustBundle};
use crate::etcd::{EndpointStatus, Peer, quorum};
use crate::runtime::RunState;
use std::fmt;

/// Far more than the largest cluster needs to replace every member under a new CA.
const MOST_ROUNDS: usize = 2000;

pub struct Forecast {
    pub steps: Vec<Step>,
    pub refusal: Option<Refusal>,
    /// About the cluster as it will then be.
    pub notes: Vec<Note>,
    /// The fewest further failures that the cluster tolerates on the way. Negative if writes must pause.
    pub margin: Option<i64>,
}

impl Forecast {
    pub fn new(desired: &DesiredState, observation: &Observation) -> Self {
        let mut model = Model { desired, observation: observation.clone(), last_id: 0 };
        model.add_vacancies();
        let mut forecast = Self { steps: vec![], refusal: None, notes: vec![], margin: None };
        let mut history = History::default();
        for _ in 0..MOST_ROUNDS {
            match plan(desired, &model.observation, &history) {
                Decision::Do(steps) => {
                    for step in steps {
                        forecast.note_margin(&model.observation, matches!(step, Step::Restart { .. }));
                        model.apply(&step);
                        forecast.note_margin(&model.observation, false);
                        history.did(&step);
                        forecast.steps.push(step);
                    }
                }
                Decision::Wait(wait) if model.fulfil(&wait, &history) => {}
                Decision::Wait(wait) => history.gave_up(wait),
                Decision::Refuse(refusal) => {
                    forecast.refusal = Some(refusal);
                    break;
                }
                Decision::Done => break,
            }
        }
        forecast.notes = notes(desired, &model.observation);
        forecast
    }

    fn note_margin(&mut self, observation: &Observation, one_down: bool) {
        if observation.member_list.is_some() {
            let margin = observation.failures_tolerated() - i64::from(one_down);
            self.margin = Some(self.margin.map_or(margin, |least| least.min(margin)));
        }
    }

    /// Whether an apply has anything to do, or to say why it cannot.
    pub fn is_idle(&self) -> bool {
        self.steps.is_empty()
            && self.refusal.is_none()
            && !self.notes.iter().any(|note| matches!(note, Note::Deferred { .. }))
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, step) in self.steps.iter().filter(|step| !matches!(step, Step::AllocateDataDir { .. })).enumerate()
        {
            writeln!(f, "{:3}. {step}", index + 1)?;
        }
        match self.margin {
            Some(..0) => {
                f.write_str("Writes pause during each restart, as a cluster of one or two members cannot spare any.")
            }
            Some(margin) => write!(f, "Fewest failures tolerated on the way: {margin}."),
            None => Ok(()),
        }
    }
}

struct Model<'a> {
    desired: &'a DesiredState,
    observation: Observation,
    last_id: u64,
}

impl Model<'_> {
    /// Refresh never sees the configuration, so new seats are taken to be reachable and empty.
    fn add_vacancies(&mut self) {
        for (member_key, target) in self
            .desired
            .targets
            .iter()
            .chain(self.desired.temporary_member.iter().map(|(member_key, target)| (member_key, target)))
        {
            if self.observation.member(member_key).is_none() {
                let new = ObservedMember::unrecorded(member_key.clone(), target.location.clone());
                self.observation.observed_members.push(new);
            }
        }
    }

    fn host_state(&mut self, member_key: &MemberKey) -> Option<&mut HostState> {
        self.observation.observed_members.iter_mut().find(|member| member.key == *member_key)?.host_state.as_mut().ok()
    }

    fn ownership(&mut self, member_key: &MemberKey, ownership: Ownership) {
        self.observation
            .observed_members
            .iter_mut()
            .filter(|member| member.key == *member_key)
            .for_each(|member| member.ownership = ownership);
        if let Some(host_state) = self.host_state(member_key) {
            *host_state = HostState::default();
        }
    }

    fn apply(&mut self, step: &Step) {
        match step {
            Step::RemoveLeftovers(member_key) => {
                self.host_state(member_key).into_iter().for_each(|host_state| host_state.leftovers = false)
            }
            Step::Write { member_key, trust, leaf_certificates } => self.write(member_key, trust, *leaf_certificates),
            Step::Start(member_key) => {
                self.host_state(member_key)
                    .and_then(|host_state| host_state.process.as_mut())
                    .into_iter()
                    .for_each(|process| process.status = RunState::Running);
                self.serve(member_key);
            }
            Step::Recreate { member_key, trust, leaf_certificates }
            | Step::Restart { member_key, trust, leaf_certificates } => {
                self.write(member_key, trust, *leaf_certificates);
                let hash = self.target(member_key).map(|target| target.hash.clone()).unwrap_or_default();
                let process = Process {
                    status: RunState::Running,
                    hash,
                    trust: trust.clone(),
                    crashed: false,
                    damaged: false,
                    was_removed: false,
                    connection_failure: None,
                    reload: Reload::Any,
                    adopted: false,
                    quota: None,
                };
                self.host_state(member_key)
                    .into_iter()
                    .for_each(|host_state| (host_state.process, host_state.has_data) = (Some(process.clone()), true));
                self.serve(member_key);
            }
            Step::AllocateDataDir { member_key, .. } => self.ownership(member_key, Ownership::Own),
            Step::AddLearner(member_key) => self.enrol(member_key, true),
            Step::Promote(learner) => {
                self.observation
                    .member_list
                    .iter_mut()
                    .flatten()
                    .filter(|peer| peer.id == learner.id)
                    .for_each(|peer| *peer = Peer { learner: false, ..learner.clone() });
            }
            Step::MoveLeader { to, .. } => {
                self.observation.statuses.values_mut().for_each(|status| status.leader = to.id)
            }
            Step::Remove(gone) => {
                self.observation
                    .member_list
                    .iter_mut()
                    .for_each(|member_list| member_list.retain(|peer| peer.id != gone.id));
                self.observation.statuses.remove(&gone.peer_url);
            }
            Step::CleanUp(member_key, _) => {
                self.ownership(member_key, Ownership::Unrecorded);
                let successors =
                    self.observation.observed_members.iter_mut().filter(|member| member.key.name == member_key.name);
                successors
                    .filter_map(|member| member.host_state.as_mut().ok())
                    .for_each(|host_state| host_state.name_taken = false);
            }
            Step::Disarm => self
                .observation
                .statuses
                .values_mut()
                .for_each(|status| status.alarms.retain(|alarm| alarm != Observation::NO_SPACE)),
            Step::SetAuth(on) => self.observation.auth_enabled = Some(*on),
        }
    }

    fn target(&self, member_key: &MemberKey) -> Option<&super::DesiredMember> {
        let temporary_member = self
            .desired
            .temporary_member
            .as_ref()
            .filter(|(temporary_member, _)| temporary_member == member_key)
            .map(|(_, target)| target);
        self.desired.targets.get(member_key).or(temporary_member)
    }

    fn write(&mut self, member_key: &MemberKey, trust: &TrustBundle, leaf_certificates: LeafCertificates) {
        let source = match leaf_certificates {
            LeafCertificates::Keep => None,
            LeafCertificates::Wanted => self.target(member_key),
            LeafCertificates::Former => self.desired.former.get(member_key).or(self.target(member_key)),
        };
        let written: Option<(String, Option<PeerCertificate>)> =
            source.map(|target| (target.leaf_certificates.clone(), target.peer_certificate.clone()));
        if let Some(host_state) = self.host_state(member_key) {
            host_state.ca_file = trust.cas.clone();
            (host_state.leaf_certificates, host_state.peer_certificate) =
                written.unwrap_or((host_state.leaf_certificates.clone(), host_state.peer_certificate.clone()));
        }
    }

    fn enrol(&mut self, member_key: &MemberKey, learner: bool) {
        self.last_id += 1;
        let name = if learner { String::new() } else { member_key.name.clone() };
        let peer = Peer { id: self.last_id, name, peer_url: member_key.peer_url.clone(), client_url: None, learner };
        self.observation.member_list.get_or_insert_default().push(peer);
    }

    fn serve(&mut self, member_key: &MemberKey) {
        let Some(id) = self.observation.peers().find(|peer| peer.peer_url == member_key.peer_url).map(|peer| peer.id)
        else {
            return;
        };
        let like = self
            .observation
            .statuses
            .values()
            .filter(|status| status.serving)
            .max_by_key(|status| status.applied)
            .cloned();
        let like =
            like.unwrap_or(EndpointStatus { leader: id, applied: 1, serving: true, ..EndpointStatus::default() });
        self.observation.statuses.insert(member_key.peer_url.clone(), EndpointStatus { id, ..like });
    }

    /// Whether the wait can be expected to end well.
    fn fulfil(&mut self, wait: &Wait, history: &History) -> bool {
        let members: Vec<_> = self
            .observation
            .observed_members
            .iter()
            .filter(|member| member.ownership != Ownership::Unrecorded)
            .map(|member| (member.key.clone(), member.runs()))
            .collect();
        let running = members.iter().filter(|(_, runs)| *runs);
        match wait {
            Wait::Quorum { .. } if running.clone().count() >= quorum(members.len()) && history.has_repaired() => {
                self.observation.statuses.clear();
                members.iter().for_each(|(member_key, _)| self.enrol(member_key, false));
                running.for_each(|(member_key, _)| self.serve(member_key));
            }
            Wait::Leader => {
                let first =
                    self.observation.voters().find(|peer| self.observation.serves(peer)).map_or(0, |peer| peer.id);
                self.observation.statuses.values_mut().for_each(|status| status.leader = first);
                return first != 0;
            }
            Wait::CatchingUp(member_key) => self.serve(member_key),
            _ => return false,
        }
        true
    }
}
