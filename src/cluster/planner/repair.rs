//! Gets members running: those of a new cluster, and those that have stopped.

use super::certificates::has_broken_certificate;
use super::observation::Process;
use super::observation::{HostState, Observation, ObservedMember, Ownership};
use super::situation::{Situation, all};
use super::{Decision, DesiredMember, LeafCertificates, Refusal, Step, Wait};
use crate::cluster::config::MemberKey;
use crate::cluster::rule::Rule;
use crate::etcd::{ConnectionFailure, quorum};
use crate::runtime::RunState;

impl Situation<'_> {
    pub fn remove_leftovers(&self) -> Option<Decision> {
        let has_leftovers = |member: &&ObservedMember| {
            member.ownership != Ownership::OtherResource
                && member.host_state.as_ref().is_ok_and(|host_state| host_state.leftovers)
        };
        all(self
            .observation
            .observed_members
            .iter()
            .filter(has_leftovers)
            .map(|member| Step::RemoveLeftovers(member.key.clone())))
    }

    /// The members of a new cluster start all at once, since none serves until a quorum runs.
    pub fn bootstrap(&self) -> Option<Decision> {
        if !self.observation.bootstrapping {
            return None;
        }
        let unstarted = self
            .own_members()
            .filter(|member| member.host_state.is_ok() && !self.history.recreated.contains(&member.key));
        let recreate = |member: &ObservedMember| self.recreate(member, LeafCertificates::Wanted);
        all(unstarted.map(recreate)).or_else(|| {
            let failed = self.own_members().find(|member| member.process().is_none_or(|process| process.crashed));
            let late = self
                .own_members()
                .find(|member| !self.observation.peer_at(member).is_some_and(|peer| self.observation.serves(peer)));
            match (failed, late) {
                (Some(member), _) => Some(Decision::Refuse(
                    self.unreachable(member).unwrap_or(Refusal::WillNotServe(member.key.clone())),
                )),
                (None, Some(member)) => {
                    Some(self.wait_or(Wait::Serving(member.key.clone()), Refusal::WillNotServe(member.key.clone())))
                }
                (None, None) => Some(Decision::Done),
            }
        })
    }

    /// Without a quorum any member may be the one that is needed, a leaving one too, unless its host is drained.
    pub fn start_stopped_members(&self) -> Option<Decision> {
        let needed = |member: &&ObservedMember| {
            self.observation.member_list.is_none() && !member.is_drained
                || self
                    .observation
                    .peer_at(member)
                    .is_some_and(|peer| !peer.learner && (self.is_wanted(member) || member.runs()))
        };
        // Once the wait for a quorum has timed out, running members get new containers too. They get them one at a time,
        // because the first may already bring the quorum back.
        let at_once = if self.is_overdue(&Wait::Quorum { likely: true }) { 1 } else { usize::MAX };
        let own = self
            .own_members()
            .filter(needed)
            .filter_map(|member| self.step_to_start(member, member.host_state.as_ref().ok()?));
        let merely_stopped = |member: &&ObservedMember| {
            member.process().is_some_and(|process| matches!(process.status, RunState::Stopped | RunState::Paused))
                && !self.history.started.contains(&member.key)
        };
        let others = self.others_down().filter(merely_stopped).map(|member| Step::Start(member.key.clone()));
        all(own.take(at_once).chain(others))
    }

    /// While there is no quorum: the members of other resources that could be taking part, and are not.
    fn others_down(&self) -> impl Iterator<Item = &ObservedMember> {
        self.observation.observed_members.iter().filter(|member| {
            let could_run =
                member.host_state.as_ref().is_ok_and(|host_state| host_state.has_data && !host_state.name_taken)
                    && !member.process().is_some_and(Process::cannot_use_its_data);
            self.observation.member_list.is_none()
                && member.ownership == Ownership::OtherResource
                && could_run
                && !self.stays_drained(member)
                && !takes_part(member)
        })
    }

    /// The members of other resources that may keep this resource from repairing its own, by being down, by having
    /// other data than the majority, or by not trusting a new CA yet.
    ///
    /// Terraform skips the resources that depend on one that fails, so a cluster whose members are not edited must then
    /// succeed. Otherwise those members would never be repaired.
    pub fn left_to_others(&self) -> Vec<String> {
        let is_unedited = |(key, target): (&MemberKey, &DesiredMember)| {
            let loaded = || Some(&self.observation.member(key)?.process()?.hash);
            self.desired
                .former
                .get(key)
                .map(|former| &former.hash)
                .into_iter()
                .chain(loaded())
                .any(|hash| *hash == target.hash)
        };
        let is_idle =
            self.desired.targets.iter().all(is_unedited) && self.own_members().all(|member| self.is_wanted(member));
        let is_down = |member: &&ObservedMember| {
            let is_repairable =
                member.ownership == Ownership::OtherResource && member.host_state.is_ok() && !member.is_drained;
            let rejects = |(key, target): (&MemberKey, &DesiredMember)| {
                self.observation.member(key).is_none_or(|own| self.observation.peer_at(own).is_none())
                    && self.members_rejecting(key, target.peer_certificate.as_ref()).contains(&member.key.name)
            };
            let is_outvoted = |peer| self.observation.majority_hash().is_some() && self.observation.has_diverged(peer);
            is_repairable
                && self.observation.peer_at(member).is_some_and(|peer| {
                    !self.can_rely_on(peer) || is_outvoted(peer) || self.desired.targets.iter().any(rejects)
                })
        };
        let needs_repair = |key: &MemberKey| {
            let member =
                self.observation.member(key).filter(|member| !member.lacks_data() && !self.needs_restart(member));
            !member
                .and_then(|member| self.observation.peer_at(member))
                .is_some_and(|peer| self.observation.serves(peer) && !self.observation.has_diverged(peer))
        };
        let down: Vec<_> = match self.observation.member_list {
            None if self.running_count() + self.others_down().count() >= quorum(self.recorded_count()) => {
                self.others_down().collect()
            }
            Some(_) if self.desired.is_cluster_resource && self.desired.targets.keys().any(needs_repair) => {
                self.observation.observed_members.iter().filter(is_down).collect()
            }
            _ => vec![],
        };
        down.into_iter().filter(|_| is_idle).map(|member| member.key.name.clone()).collect()
    }

    /// Whether the refusal may go away once other resources have repaired their members, so that they must get their turn.
    pub fn is_left_to_others(&self, refusal: &Refusal) -> bool {
        // A member that has restarted cannot connect to peers whose certificates are broken, although they still vote.
        let keeps_it_out =
            |other: &ObservedMember| other.ownership == Ownership::OtherResource && has_broken_certificate(other);
        let is_kept_out =
            matches!(refusal, Refusal::WillNotServe(_)) && self.observation.current_members().any(keeps_it_out);
        (refusal.may_depend_on_others() || is_kept_out) && !self.left_to_others().is_empty()
    }

    /// Of the recorded members, those that take part.
    fn running_count(&self) -> usize {
        let members = self.observation.observed_members.iter();
        members.filter(|member| member.ownership != Ownership::Unrecorded && takes_part(member)).count()
    }

    /// What gets a member that has its data to serve again. None if it serves, or if this run has nothing left to try.
    fn step_to_start(&self, member: &ObservedMember, host_state: &HostState) -> Option<Step> {
        let member_key = member.key.clone();
        if host_state.name_taken || !host_state.has_data && Rule::NeverStartWithoutData.holds() {
            return None;
        }
        let leaf_certificates = self.leaf_certificates_for(member, host_state);
        let describable = host_state.process.is_some() || self.is_wanted(member) || self.former(&member_key).is_some();
        let recreate = (describable && !self.history.recreated.contains(&member_key))
            .then(|| self.recreate(member, leaf_certificates));
        let Some(process) = &host_state.process else { return recreate };
        if process.cannot_use_its_data() && self.observation.member_list.is_some() {
            return None;
        }
        if has_broken_certificate(member) && leaf_certificates != LeafCertificates::Keep {
            return match self.can_reload(member) {
                true => Some(Step::Write { member_key, trust: process.trust.clone(), leaf_certificates }),
                // A member that runs may still vote, so `recreate_for_certificates` handles those one at a time.
                false => recreate.filter(|_| !member.runs() || !Rule::RecreateOneAtATime.holds()),
            };
        }
        let peer = self.observation.peer_at(member);
        let serves = peer.is_some_and(|peer| self.observation.serves(peer));
        match process.status {
            // If no member accepts new connections, a member that restarts alone can never rejoin, so all restart at once.
            _ if rejects_own_ca(member)
                && (!serves || self.recorded_count() > 1 && self.own_members().all(rejects_own_ca)) =>
            {
                recreate
            }
            RunState::Stopped | RunState::Paused if self.history.started.contains(&member_key) => recreate,
            RunState::Stopped if host_state.ca_file != process.trust.cas => recreate,
            RunState::Stopped | RunState::Paused => Some(Step::Start(member_key)),
            RunState::Restarting => recreate,
            RunState::Running if serves => None,
            // The member may vote although it does not answer, so it is stopped only if the others make a quorum.
            RunState::Running => match peer {
                Some(peer) => recreate.filter(|_| {
                    self.is_wanted(member) && self.is_overdue(&Wait::Serving(member_key)) && self.can_spare(peer)
                }),
                None => {
                    let outdated = self.wanted.get(&member_key).is_some_and(|target| target.hash != process.hash);
                    let stuck = outdated && self.recorded_count() <= 2 && self.observation.status_at(member).is_none();
                    let rejects_a_peer = self
                        .observation
                        .peer_certificates_in_use()
                        .any(|peer_certificate| !process.trust.knows_signer_of(peer_certificate));
                    recreate.filter(|_| (stuck || rejects_a_peer) && self.is_overdue(&Wait::Quorum { likely: true }))
                }
            },
        }
    }

    /// The member's data may be intact, so it must neither join again on another disk nor be given up in a restore.
    pub fn refuse_a_missing_disk(&self) -> Option<Decision> {
        let is_wanted = |member: &&ObservedMember| self.is_wanted(member) && Rule::MissingDiskIsNotLostData.holds();
        self.own_members().filter(is_wanted).find_map(Refusal::of_missing_disk).map(Decision::Refuse)
    }

    fn recorded_count(&self) -> usize {
        self.observation.observed_members.iter().filter(|member| member.ownership != Ownership::Unrecorded).count()
    }

    /// Every later rule needs etcd's member list, which only a quorum can give.
    pub fn await_quorum(&self) -> Option<Decision> {
        if self.observation.member_list.is_some() {
            return None;
        } else if !self.left_to_others().is_empty() && self.running_count() < quorum(self.recorded_count()) {
            return Some(Decision::Done);
        }
        let members = || self.observation.current_members();
        if members().all(|member| member.host_state.is_err()) {
            let has_moved = |new: &&ObservedMember| {
                new.host_state.as_ref().is_ok_and(|host| host.name_taken)
                    && members().any(|old| (&old.key.name, &old.key.data_dir) == (&new.key.name, &new.key.data_dir))
            };
            let moved: Vec<_> =
                self.observation.observed_members.iter().filter(has_moved).map(|new| new.key.name.clone()).collect();
            let refusal = if moved.is_empty() { Refusal::NoHost } else { Refusal::HostsReaddressed(moved) };
            return Some(self.wait_or(Wait::Quorum { likely: false }, refusal));
        }
        let likely =
            members().filter(|member| member.runs()).count() >= quorum(self.recorded_count().saturating_sub(1));
        let survivor = |member: &ObservedMember| {
            let host_state = member.host_state.as_ref().ok().filter(|host_state| host_state.has_data)?;
            Some((
                member.key.name.clone(),
                self.observation.status_at(member).map(|status| status.applied).or(host_state.committed),
            ))
        };
        let down = members()
            .map(|member| {
                format!("{} on {} ({})", member.key, member.location.address, self.observation.health_of(member))
            })
            .collect();
        let no_quorum = match self.observation.drained_members() {
            drained if drained.is_empty() => {
                Refusal::NoQuorum { down, survivors: members().filter_map(survivor).collect() }
            }
            drained => Refusal::MustResume { drained, because: "The cluster has no quorum" },
        };
        Some(match Refusal::of_lockout(self.observation) {
            Some(denied @ Refusal::LockedOut { failure: ConnectionFailure::PermissionDenied, .. }) => {
                Decision::Refuse(denied)
            }
            lockout => self.wait_or(Wait::Quorum { likely }, lockout.unwrap_or(no_quorum)),
        })
    }

    /// Nothing else is disturbed while a member that should serve does not.
    pub fn await_members(&self) -> Option<Decision> {
        let (member, _) = self
            .own_peers()
            .find(|(member, peer)| member.host_state.is_ok() && !peer.learner && !self.observation.serves(peer))?;
        let refusal = Refusal::WillNotServe(member.key.clone());
        let hopeless =
            self.history.recreated.contains(&member.key) && member.process().is_none_or(|process| process.crashed);
        Some(if hopeless {
            Decision::Refuse(refusal)
        } else {
            self.wait_or(Wait::Serving(member.key.clone()), refusal)
        })
    }

    pub fn unreachable(&self, member: &ObservedMember) -> Option<Refusal> {
        let cause = member.host_state.as_ref().err()?.clone();
        Some(Refusal::Unreachable { member_key: member.key.clone(), address: member.location.address.clone(), cause })
    }

    pub fn set_auth(&self) -> Option<Decision> {
        let wanted = self.desired.auth_enabled.filter(|wanted| self.observation.auth_enabled != Some(*wanted));
        all(wanted.map(Step::SetAuth).into_iter())
    }
}

impl Refusal {
    pub fn of_missing_disk(member: &ObservedMember) -> Option<Self> {
        let mount_point = member.missing_mount()?.clone();
        Some(Self::DiskNotMounted {
            member_key: member.key.clone(),
            address: member.location.address.clone(),
            mount_point,
        })
    }

    /// The refusal for when a quorum of members runs, and they reject the provider's login.
    pub fn of_lockout(observation: &Observation) -> Option<Self> {
        let running = observation.current_members().filter(|member| member.runs()).count();
        let may_have_quorum = running >= quorum(observation.current_members().count());
        if observation.member_list.is_some() || !may_have_quorum || !Rule::LockoutIsNotLostQuorum.holds() {
            return None;
        }
        [ConnectionFailure::PermissionDenied, ConnectionFailure::CertificateRejected].into_iter().find_map(|failure| {
            let refusing = observation.current_members().filter(|member| member.connection_failure() == Some(failure));
            let members: Vec<_> = refusing.map(|member| member.key.name.clone()).collect();
            (!members.is_empty()).then_some(Self::LockedOut { members, failure })
        })
    }
}

/// Whether the member runs, with a certificate that can make new connections.
fn takes_part(member: &ObservedMember) -> bool {
    member.runs() && !has_broken_certificate(member) && !rejects_own_ca(member)
}

/// A member that rejects its own CA, say because that has expired, can make no new connection.
fn rejects_own_ca(member: &ObservedMember) -> bool {
    member
        .peer_certificate()
        .zip(member.process())
        .is_some_and(|(peer_certificate, process)| !process.trust.knows_signer_of(peer_certificate))
}
