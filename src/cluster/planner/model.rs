//! What each step does to an observation, in a cluster in which every step succeeds.

use super::key_files::{DesiredKeyFile, KeyFileForm, KeyFileState};
use super::observation::{HostState, Observation, ObservedMember, Ownership, Process, Reload};
use super::{DesiredMember, DesiredState, History, LeafCertificates, Step, Wait};
use crate::cluster::config::MemberKey;
use crate::cluster::config::trust::TrustBundle;
use crate::etcd::{EndpointStatus, Peer, quorum};
use crate::runtime::RunState;

pub(super) struct Model<'a> {
    pub desired: &'a DesiredState,
    pub observation: Observation,
}

impl<'a> Model<'a> {
    /// A refresh never sees the configuration, so the hosts of new members are taken to be reachable and empty.
    pub fn new(desired: &'a DesiredState, observation: &Observation) -> Self {
        let mut observation = observation.clone();
        let temporary_member = desired.temporary_member.iter().map(|(key, member)| (key, member));
        for (key, member) in desired.targets.iter().chain(temporary_member) {
            if observation.member(key).is_none() {
                let observed = ObservedMember::unrecorded(key.clone(), member.location.clone(), member.runtime);
                observation.observed_members.push(observed);
            }
        }
        observation.observed_members.sort_by(|one, other| one.key.cmp(&other.key));
        Self { desired, observation }
    }

    /// A new cluster, just before its members first start.
    pub fn bootstrapping(desired: &'a DesiredState) -> Self {
        let observation = Observation { bootstrapping: true, auth_enabled: Some(false), ..Observation::default() };
        let mut model = Self::new(desired, &observation);
        desired.targets.keys().for_each(|key| model.reset(key, Ownership::Own));
        model
    }

    pub fn apply(&mut self, step: &Step) {
        match step {
            Step::RemoveLeftovers(key) => self.change_host(key, |host| host.leftovers = false),
            Step::Write { member_key, trust, leaf_certificates } => self.write(member_key, trust, *leaf_certificates),
            Step::WriteRevocationList(key) => self.write_revocation_list(key),
            Step::WriteKeyFile(key, _) => self.write_key_file(key),
            Step::Stop(key, _) => {
                self.change_host(key, |host| host.process = None);
                self.observation.statuses.remove(&key.peer_url);
            }
            Step::Start(key) => {
                self.change_host(key, |host| {
                    host.process.iter_mut().for_each(|process| process.status = RunState::Running)
                });
                self.serve(key);
            }
            Step::Recreate { member_key, trust, leaf_certificates, .. }
            | Step::Restart { member_key, trust, leaf_certificates, .. } => {
                self.write(member_key, trust, *leaf_certificates);
                self.start_new_container(member_key, trust);
            }
            Step::AllocateDataDir { member_key, .. } => self.reset(member_key, Ownership::Own),
            Step::AddLearner(key) => self.add_member(key, true),
            Step::Promote(learner) => {
                for peer in self.observation.member_list.iter_mut().flatten().filter(|peer| peer.id == learner.id) {
                    *peer = Peer { learner: false, ..learner.clone() };
                }
            }
            Step::MoveLeader { to, .. } => self.set_leader(to.id),
            Step::Remove(removed, _) => {
                self.observation.member_list.iter_mut().for_each(|peers| peers.retain(|peer| peer.id != removed.id));
                self.observation.statuses.remove(&removed.peer_url);
                self.observation.hashes.remove(&removed.id);
            }
            Step::CleanUp(key, _) => self.clean_up(key),
            Step::SetDataAside(key) => {
                let members = self.observation.observed_members.iter_mut();
                members.filter(|member| member.key == *key).for_each(|member| member.is_data_set_aside = true);
            }
            Step::Disarm(alarm) => {
                for status in self.observation.statuses.values_mut() {
                    status.alarms.remove(alarm.name());
                }
            }
            Step::EnableDowngrade(to) => self.change_statuses(|status| status.downgrade_target = Some(*to)),
            Step::ConfirmDowngrade(to) => self.observation.ready_for = Some(*to),
            Step::CancelDowngrade => self.change_statuses(|status| status.downgrade_target = None),
            Step::SetAuth(on) => self.observation.auth_enabled = Some(*on),
            Step::StageSnapshot | Step::Defragment(_) => {}
            Step::SwitchToRestoredData => self.switch_to_restored_data(),
        }
    }

    /// Whether the wait can be expected to end in time. If so, the model moves on to that end.
    pub fn ends_well(&mut self, wait: &Wait, history: &History) -> bool {
        match wait {
            Wait::Quorum { .. } if history.has_repaired() => self.form_quorum(),
            Wait::Serving(_) if std::mem::take(&mut self.observation.bootstrapping) => self.form_quorum(),
            Wait::Leader => {
                let first = self.observation.serving_voters().next().map(|peer| peer.id);
                self.set_leader(first.unwrap_or(0));
                first.is_some()
            }
            Wait::Downgrade => {
                let has_answers = self.observation.peers().all(|peer| self.observation.status_of(peer).is_some());
                let target = self.observation.downgrade_target();
                self.change_statuses(|status| status.storage_version = target);
                has_answers
            }
            Wait::CatchingUp(key) => {
                self.serve(key);
                true
            }
            _ => false,
        }
    }

    /// False if too few members run.
    fn form_quorum(&mut self) -> bool {
        let members: Vec<_> =
            self.observation.current_members().map(|member| (member.key.clone(), member.runs())).collect();
        let running = members.iter().filter(|(_, runs)| *runs);
        if running.clone().count() < quorum(members.len()) {
            return false;
        }
        self.observation.statuses.clear();
        members.iter().for_each(|(key, _)| self.add_member(key, false));
        running.for_each(|(key, _)| self.serve(key));
        true
    }

    /// The wanted members have the restored data and no container. Those of other resources will join anew.
    fn switch_to_restored_data(&mut self) {
        let keys: Vec<_> = self.observation.observed_members.iter().map(|member| member.key.clone()).collect();
        let wanted = &self.desired.targets;
        keys.iter().filter(|key| !wanted.contains_key(key)).for_each(|key| self.clean_up(key));
        for member in self.observation.observed_members.iter_mut().filter(|member| wanted.contains_key(&member.key)) {
            member.ownership = Ownership::Own;
            if let Ok(host) = &mut member.host_state {
                (host.process, host.has_data, host.leftovers) = (None, true, false);
            }
        }
        if self.desired.key_file.form != KeyFileForm::Absent {
            wanted.keys().for_each(|key| self.write_key_file(key));
        }
        self.observation.member_list = None;
        self.observation.hashes.clear();
        self.observation.statuses.clear();
        // Whether the snapshot has auth on is not known.
        self.observation.auth_enabled = self.desired.auth_enabled;
    }

    fn change_host(&mut self, key: &MemberKey, change: impl FnOnce(&mut HostState)) {
        let member = self.observation.observed_members.iter_mut().find(|member| member.key == *key);
        member.and_then(|member| member.host_state.as_mut().ok()).map(change);
    }

    /// The member's host holds nothing of it afterwards.
    fn reset(&mut self, key: &MemberKey, ownership: Ownership) {
        for member in self.observation.observed_members.iter_mut().filter(|member| member.key == *key) {
            (member.ownership, member.is_data_set_aside, member.is_drained) = (ownership, false, false);
        }
        self.change_host(key, |host| *host = HostState::default());
    }

    fn clean_up(&mut self, key: &MemberKey) {
        self.reset(key, Ownership::Unrecorded);
        let namesakes = self.observation.observed_members.iter_mut().filter(|member| member.key.name == key.name);
        namesakes.filter_map(|member| member.host_state.as_mut().ok()).for_each(|host| host.name_taken = false);
    }

    fn wanted(&self, key: &MemberKey) -> Option<&'a DesiredMember> {
        let temporary_member = self.desired.temporary_member.as_ref().filter(|(temporary, _)| temporary == key);
        self.desired.targets.get(key).or(temporary_member.map(|(_, member)| member))
    }

    fn write(&mut self, key: &MemberKey, trust: &TrustBundle, leaf_certificates: LeafCertificates) {
        let source = match leaf_certificates {
            LeafCertificates::Keep => None,
            LeafCertificates::Wanted => self.wanted(key),
            LeafCertificates::Former => self.desired.former.get(key).or(self.wanted(key)),
        };
        self.change_host(key, |host| {
            host.ca_file = trust.cas.clone();
            if let Some(source) = source {
                (host.leaf_certificates, host.peer_certificate) =
                    (source.leaf_certificates.clone(), source.peer_certificate.clone());
            }
        });
    }

    fn write_key_file(&mut self, key: &MemberKey) {
        let DesiredKeyFile { form, digests, .. } = &self.desired.key_file;
        let file = KeyFileState { digests: digests.keys().cloned().collect(), is_sealed: *form == KeyFileForm::Sealed };
        self.change_host(key, |host| host.key_file = Some(file).filter(|_| *form != KeyFileForm::Absent));
    }

    fn write_revocation_list(&mut self, key: &MemberKey) {
        let revoked = self.observation.revoked.clone();
        self.change_host(key, |host| host.revoked = Some(revoked));
    }

    fn start_new_container(&mut self, key: &MemberKey, trust: &TrustBundle) {
        self.write_revocation_list(key);
        let process = Process {
            status: RunState::Running,
            hash: self.wanted(key).map(|member| member.hash.clone()).unwrap_or_default(),
            trust: trust.clone(),
            crashed: false,
            damaged: false,
            was_removed: false,
            connection_failure: None,
            reload: Reload::Any,
            adopted: false,
            quota: None,
        };
        self.change_host(key, |host| (host.process, host.has_data) = (Some(process), true));
        self.serve(key);
    }

    fn add_member(&mut self, key: &MemberKey, learner: bool) {
        let id = (1..).find(|id| self.observation.peers().all(|peer| peer.id != *id)).unwrap_or_default();
        let name = if learner { String::new() } else { key.name.clone() };
        let peer = Peer { id, name, peer_url: key.peer_url.clone(), client_url: None, learner };
        self.observation.member_list.get_or_insert_default().push(peer);
    }

    fn set_leader(&mut self, id: u64) {
        self.change_statuses(|status| status.leader = id);
    }

    fn change_statuses(&mut self, change: impl FnMut(&mut EndpointStatus)) {
        self.observation.statuses.values_mut().for_each(change);
    }

    /// The member is level with the others afterwards, or leads if it is the first to serve.
    fn serve(&mut self, key: &MemberKey) {
        let Some(id) = self.observation.peers().find(|peer| peer.peer_url == key.peer_url).map(|peer| peer.id) else {
            return;
        };
        let serving = self.observation.statuses.values().filter(|status| status.serving);
        let first = EndpointStatus { leader: id, applied: 1, serving: true, ..EndpointStatus::default() };
        let like = serving.max_by_key(|status| status.applied).cloned().unwrap_or(first);
        self.observation.statuses.insert(key.peer_url.clone(), EndpointStatus { id, ..like });
        let copied = self.observation.hashes.get(&like.leader).copied();
        self.observation.hashes.entry(id).or_insert(copied.flatten());
    }
}
