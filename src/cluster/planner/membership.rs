//! Adds and removes members: one voter at a time, as a learner first, and adding before removing.

use super::Disposal;
use super::certificates::has_broken_certificate;
use super::observation::{ObservedMember, Ownership, Process};
use super::situation::{Situation, all, collide, only};
use super::{Decision, LeafCertificates, Refusal, Step, Wait, safety};
use crate::cluster::config::MemberKey;
use crate::cluster::rule::Rule;
use crate::etcd::{Peer, quorum};

/// Under load the members are asked at slightly different moments, so a learner never looks exactly level.
const CAUGHT_UP_WITHIN: u64 = 500;

impl Situation<'_> {
    /// After `etcdctl member update` a member looks removed, but it still votes.
    pub fn refuse_a_changed_peer_url(&self) -> Option<Decision> {
        self.own_members().filter(|member| self.observation.peer_at(member).is_none()).find_map(|member| {
            let is_it = |peer: &&Peer| {
                self.observation.status_at(member).map_or(peer.name == member.key.name, |status| status.id == peer.id)
            };
            let peer = self.observation.unmanaged_peers().find(is_it)?;
            Some(Decision::Refuse(Refusal::Readdressed { member_key: member.key.clone(), peer: peer.clone().into() }))
        })
    }

    /// Undoes joins that failed or are no longer wanted, and cleans up after whatever has left the member list.
    pub fn remove_learners_and_clean_up(&self) -> Option<Decision> {
        let must_go = |(member, peer): &(&ObservedMember, &Peer)| {
            let lost_data = member.lacks_data() && !peer.name.is_empty();
            let damaged = member.process().is_some_and(Process::cannot_use_its_data);
            let may_have_diverged_data = self.observation.diverged_leader().is_some();
            !self.is_wanted(member)
                || member.host_state.is_err()
                || may_have_diverged_data
                || lost_data
                || damaged
                || self.join_failed(member)
        };
        if let Some((_, peer)) = self.own_peers().filter(|(_, peer)| peer.learner).find(must_go) {
            return only(safety::remove_learner(peer)?);
        }
        // Only a directory that this run has picked is known to be empty.
        let about_to_join = |member: &ObservedMember| {
            self.history.allocated.contains(&member.key) && self.is_wanted(member) && member.host_state.is_ok()
        };
        let out =
            self.own_members().filter(|member| self.observation.peer_at(member).is_none() && !about_to_join(member));
        all(out.map(|member| Step::CleanUp(member.key.clone(), self.disposal_of(member))).take(1))
    }

    fn join_failed(&self, member: &ObservedMember) -> bool {
        let crashed =
            self.history.recreated.contains(&member.key) && member.process().is_none_or(|process| process.crashed);
        crashed || self.is_overdue(&Wait::CatchingUp(member.key.clone()))
    }

    /// The wanted members that are not voters yet, a learner first.
    fn joiners(&self) -> Vec<&ObservedMember> {
        let mut joiners: Vec<_> = self
            .observation
            .observed_members
            .iter()
            .filter(|member| self.is_wanted(member) && !self.stays_drained(member))
            .collect();
        joiners.retain(|member| {
            member.ownership == Ownership::OtherResource
                || self.observation.peer_at(member).is_none_or(|peer| peer.learner)
        });
        joiners.sort_by_key(|member| {
            (self.observation.peer_at(member).is_none(), member.ownership == Ownership::Unrecorded)
        });
        joiners
    }

    /// A change that is sure to fail later is refused before any running member changes.
    pub fn refuse_what_cannot_work(&self) -> Option<Decision> {
        let joiners = self.joiners();
        let refusal = joiners.iter().find_map(|member| self.obstacle_to(member)).or_else(|| {
            let edited = |member: &ObservedMember| {
                self.desired.former.get(&member.key).is_none_or(|former| !former.runs_like(self.wanted[&member.key]))
            };
            let (member, _) = self
                .own_peers()
                .find(|(member, _)| self.is_wanted(member) && member.host_state.is_err() && edited(member))?;
            let restarted = self.own_peers().find(|(other, peer)| self.needs_restart(other) && !self.can_spare(peer));
            let costly = restarted
                .map(|(other, _)| Refusal::WouldCostQuorum { member_key: other.key.clone(), down: self.voters_down() });
            costly.filter(|_| !self.voters_down().is_empty()).or(self.unreachable(member))
        });
        let name_taken = || {
            self.own_members().find(|member| {
                self.is_wanted(member) && member.host_state.as_ref().is_ok_and(|host_state| host_state.name_taken)
            })
        };
        refusal.or_else(|| Some(Refusal::NameTaken(name_taken()?.key.clone()))).map(Decision::Refuse)
    }

    /// The members of other resources that have the name, the ports or the directory that `joiner` needs.
    fn others_in_the_way(&self, joiner: &ObservedMember) -> impl Iterator<Item = &ObservedMember> {
        // A member resource may share its name with the one that it replaces.
        let is_in_the_way = move |other: &&ObservedMember| {
            other.key == joiner.key
                || self.desired.is_cluster_resource && other.key.name == joiner.key.name
                || collide((&joiner.key, &joiner.location), (&other.key, &other.location))
        };
        self.observation
            .observed_members
            .iter()
            .filter(|other| other.ownership == Ownership::OtherResource)
            .filter(is_in_the_way)
    }

    /// A member resource that is in no state stays in the record after `etcdctl member remove`. Its data is not this
    /// resource's to purge.
    pub fn clean_up_removed_members_in_the_way(&self) -> Option<Decision> {
        let mut others = self.joiners().into_iter().flat_map(|joiner| self.others_in_the_way(joiner));
        let removed = others.find(|other| other.host_state.is_ok() && self.observation.peer_at(other).is_none())?;
        only(Step::CleanUp(removed.key.clone(), Disposal::Keep))
    }

    /// Why the member can never join as things are.
    fn obstacle_to(&self, member: &ObservedMember) -> Option<Refusal> {
        let member_key = member.key.clone();
        if self.history.added.contains(&member_key) && member.ownership == Ownership::Unrecorded {
            return Some(Refusal::JoinFailed(member_key));
        }
        let mut neighbours =
            self.observation.observed_members.iter().filter(|other| other.location.host_id == member.location.host_id);
        if let Some(drained) = neighbours.find(|other| other.is_drained) {
            return Some(Refusal::MustResume {
                drained: vec![drained.key.name.clone()],
                because: "A member is to join on a drained host",
            });
        }
        let unmanaged = || self.observation.unmanaged_peers();
        let holder = self.others_in_the_way(member).next().map(|other| other.key.name.clone());
        if let Some(by) = holder.or(unmanaged().find(|peer| peer.peer_url == member_key.peer_url).map(Peer::label)) {
            return Some(Refusal::Conflict { member_key, by });
        }
        if let Some(learner) = unmanaged().find(|peer| peer.learner) {
            return Some(Refusal::OtherLearner { member_key, learner: learner.label() });
        }
        // This resource cannot make another resource's members trust the joiner. It refuses now, before it has removed a
        // member to make room for that joiner.
        let mut by = self.members_rejecting(&member_key, self.wanted[&member_key].peer_certificate.as_ref());
        by.retain(|name| self.own_members().all(|own| own.key.name != *name));
        if !by.is_empty()
            && self.observation.peer_at(member).is_none()
            && !self.desired.former.contains_key(&member_key)
        {
            return Some(Refusal::NotAdmitted { member_key, by });
        }
        let name_taken = member.host_state.as_ref().is_ok_and(|host_state| host_state.name_taken)
            && self.blocker_of(&member_key).is_none();
        self.unreachable(member).or(name_taken.then_some(Refusal::NameTaken(member_key)))
    }

    /// etcd adds no member while a voter is down, so dead voters are removed first. One that is still wanted then joins
    /// anew, with an empty directory.
    pub fn remove_dead_voters(&self) -> Option<Decision> {
        let dead = |(member, peer): &(&ObservedMember, &Peer)| {
            let lost = member.lacks_data() || member.process().is_some_and(Process::cannot_use_its_data);
            let down = !self.observation.serves(peer)
                && (!member.runs() || self.is_overdue(&Wait::Serving(member.key.clone())));
            // A member is dead too if it is down and its peers reject its certificate, as during a change of CA.
            let peer_certificate = member
                .host_state
                .as_ref()
                .ok()
                .and_then(|host_state| host_state.peer_certificate.as_ref())
                .filter(|peer_certificate| peer_certificate.is_valid());
            lost || !self.is_wanted(member) && has_broken_certificate(member)
                || down
                    && (!self.is_wanted(member)
                        || member.runs() && !self.members_rejecting(&member.key, peer_certificate).is_empty())
        };
        let (member, peer) = self
            .own_peers()
            .filter(|(_, peer)| !peer.learner)
            .filter(dead)
            .min_by_key(|(_, peer)| self.observation.serves(peer))?;
        // A member that still serves is kept until it is clear whether the others do.
        let undecided = self
            .await_members()
            .filter(|decision| self.observation.serves(peer) && matches!(decision, Decision::Wait(_)));
        if undecided.is_some() {
            return undecided;
        }
        Some(self.remove_safely(member, peer))
    }

    /// The next of a new member's four steps: a data directory, a learner in etcd, a container, and the promotion.
    pub fn join(&self) -> Option<Decision> {
        let member = self.joiners().into_iter().find(|member| self.blocker_of(&member.key).is_none())?;
        let member_key = member.key.clone();
        let Some(learner) = self.observation.peer_at(member) else {
            return self.reason_not_to_add(&member_key).or_else(|| match member.ownership {
                Ownership::Unrecorded => {
                    only(Step::AllocateDataDir { address: member.location.address.clone(), member_key })
                }
                _ => only(Step::AddLearner(member_key)),
            });
        };
        let target = self.wanted[&member_key];
        let current = member.runs()
            && !self.needs_restart(member)
            && member
                .host_state
                .as_ref()
                .is_ok_and(|host_state| host_state.leaf_certificates == target.leaf_certificates);
        if !current && !self.history.recreated.contains(&member_key) {
            return only(self.recreate(member, LeafCertificates::Wanted));
        }
        let leader = self.observation.leader().and_then(|leader| self.observation.status_of(leader));
        let level = self.observation.status_of(learner).zip(leader).is_some_and(|(own, leader)| {
            own.leader != 0 && own.applied > 0 && own.applied + CAUGHT_UP_WITHIN >= leader.applied
        });
        Some(match level || !Rule::CatchUpBeforePromotion.holds() {
            true => Decision::Do(vec![Step::Promote(Peer { name: member_key.name, ..learner.clone() })]),
            false => Decision::Wait(Wait::CatchingUp(member_key)),
        })
    }

    /// Why the member cannot be added as a learner right now.
    fn reason_not_to_add(&self, member_key: &MemberKey) -> Option<Decision> {
        let by = self.members_rejecting(member_key, self.wanted[member_key].peer_certificate.as_ref());
        if !by.is_empty() {
            return Some(Decision::Refuse(Refusal::NotAdmitted { member_key: member_key.clone(), by }));
        }
        // The leader sends the new member its data.
        let doubtful_leader = self.observation.leader().filter(|leader| !self.observation.may_be_copied(leader));
        if let Some(handover) = doubtful_leader.and_then(|leader| self.hand_over(leader)) {
            return Some(handover);
        }
        let (down, voters) = (self.voters_down(), self.observation.voters().count());
        let lenient = self.observation.statuses.values().all(|status| status.version.adds_despite_failures())
            && voters - down.len() >= quorum(voters + 1);
        (!down.is_empty() && !lenient).then(|| {
            self.wait_or(
                Wait::Others(member_key.clone()),
                Refusal::JoinBlocked { member_key: member_key.clone(), down },
            )
        })
    }

    /// Removes a voter that is no longer wanted: first those whose name, ports or directory a new member needs, and the
    /// leader last.
    pub fn shrink(&self) -> Option<Decision> {
        let blocks = |member: &ObservedMember| {
            self.wanted
                .keys()
                .any(|member_key| self.blocker_of(member_key).is_some_and(|blocker| blocker.key == member.key))
        };
        let leaving = self.own_peers().filter(|(member, _)| !self.is_wanted(member));
        let (member, peer) = leaving.min_by_key(|(member, peer)| (!blocks(member), self.leads(peer)))?;
        Some(self.remove_safely(member, peer))
    }
}
