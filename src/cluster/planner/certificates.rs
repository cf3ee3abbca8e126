//! Repairs running members whose certificates do not work. An open connection outlives its certificate, so such
//! a member may still vote although it accepts no new connection.

use super::observation::ObservedMember;
use super::situation::{Situation, all, only};
use super::{Decision, LeafCertificates, Refusal, Step, Wait};
use crate::etcd::ConnectionFailure;

impl Situation<'_> {
    /// Gives new containers to running members that would not see new files, one member at a time.
    pub fn recreate_for_certificates(&self) -> Option<Decision> {
        let serves = |member: &ObservedMember| {
            self.observation.peer_at(member).is_some_and(|peer| self.observation.serves(peer))
        };
        let leads = |member: &ObservedMember| self.observation.peer_at(member).is_some_and(|peer| self.leads(peer));
        let member = self
            .own_members()
            .filter(|member| self.needs_new_container(member))
            .min_by_key(|member| (serves(member), leads(member)))?;
        // A member that was recreated earlier may be unable to serve until this one has a working certificate too, so
        // this rule goes on after the wait has timed out.
        for earlier in self.own_members().filter(|other| self.history.recreated.contains(&other.key) && !serves(other))
        {
            let wait = Wait::Serving(earlier.key.clone());
            // A member that is leaving may have been removed already, which would explain why it exits.
            if !earlier.runs() && self.is_wanted(earlier) {
                return Some(Decision::Refuse(Refusal::WillNotServe(earlier.key.clone())));
            } else if earlier.runs() && !self.is_overdue(&wait) {
                return Some(Decision::Wait(wait));
            }
        }
        // One missed answer does not show that the member is down.
        let answer = Wait::Serving(member.key.clone());
        let may_serve =
            self.observation.member_list.is_some() && !serves(member) && member.connection_failure().is_none();
        if may_serve && !self.is_overdue(&answer) {
            return Some(Decision::Wait(answer));
        }
        let leaf_certificates = self.leaf_certificates_for(member, member.host_state.as_ref().ok()?);
        let recreate = self.recreate(member, leaf_certificates);
        let is_part_of_this_repair = |other: &ObservedMember| {
            self.history.recreated.contains(&other.key)
                || self.needs_new_container(other)
                || self.is_cut_off_by_its_peers(other)
        };
        let mut down = self.observation.voters().filter(|peer| !self.observation.serves(peer));
        match self.observation.peer_at(member) {
            Some(peer) if self.can_spare(peer) => Some(self.restart_safely(member, peer, |_| recreate)),
            _ if down.all(|peer| self.observation.member_of(peer).is_some_and(is_part_of_this_repair)) => {
                only(recreate)
            }
            _ => Some(self.would_cost_quorum(member)),
        }
    }

    fn needs_new_container(&self, member: &ObservedMember) -> bool {
        let Some(host_state) =
            member.host_state.as_ref().ok().filter(|host_state| host_state.has_data && !host_state.name_taken)
        else {
            return false;
        };
        let is_voter = |member: &ObservedMember| {
            self.observation.member_list.is_none() || self.observation.peer_at(member).is_some_and(|peer| !peer.learner)
        };
        let is_broken = has_broken_certificate(member);
        // Its container holds on to a file or directory that has since been deleted from the host.
        let misses_good_files =
            !is_broken && member.connection_failure() == Some(ConnectionFailure::CannotLoadCertificate);
        let misses_new_files = (is_broken || self.quorum_wait_timed_out())
            && !self.can_reload(member)
            && self.leaf_certificates_for(member, host_state) != LeafCertificates::Keep;
        // An ordinary restart can be undone, and does the job where the member will be able to reach its peers afterwards.
        let peers_are_sound = self.observation.current_members().all(|other| {
            other.key == member.key
                || !is_voter(other)
                || !has_broken_certificate(other) && !self.is_cut_off_by_its_peers(other)
        });
        let can_roll =
            peers_are_sound && self.observation.peer_at(member).is_some_and(|peer| self.observation.serves(peer));
        member.runs()
            && !(can_roll && self.is_wanted(member))
            && is_voter(member)
            && !self.history.recreated.contains(&member.key)
            && (misses_good_files || misses_new_files)
    }

    /// A run that was killed may have left this member with a good certificate, and with no peer that it can connect to.
    /// A peer that cannot reload its files may still show an old certificate, whatever the files hold.
    fn is_cut_off_by_its_peers(&self, member: &ObservedMember) -> bool {
        let may_be_broken = |other: &ObservedMember| has_broken_certificate(other) || !self.can_reload(other);
        let mut serving = self.observation.voters().filter(|peer| self.observation.serves(peer));
        member.runs()
            && !has_broken_certificate(member)
            && self.observation.peer_at(member).is_some_and(|peer| !self.observation.serves(peer))
            && serving.all(|peer| self.observation.member_of(peer).is_some_and(may_be_broken))
    }

    /// Enough members run and still form no quorum. etcd may reject their certificates for a reason that
    /// the provider does not check, so they get the wanted ones.
    pub fn write_certificates_without_quorum(&self) -> Option<Decision> {
        let write = |member: &ObservedMember| {
            let (leaf_certificates, process) =
                (self.leaf_certificates_for(member, member.host_state.as_ref().ok()?), member.process()?);
            let step = Step::Write { member_key: member.key.clone(), trust: process.trust.clone(), leaf_certificates };
            (leaf_certificates != LeafCertificates::Keep && self.can_reload(member)).then_some(step)
        };
        all(self.own_members().filter(|_| self.quorum_wait_timed_out()).filter_map(write))
    }

    fn quorum_wait_timed_out(&self) -> bool {
        self.observation.member_list.is_none() && self.is_overdue(&Wait::Quorum { likely: true })
    }
}

pub(super) fn has_broken_certificate(member: &ObservedMember) -> bool {
    member.host_state.as_ref().is_ok_and(|host_state| {
        host_state.peer_certificate.as_ref().is_some_and(|peer_certificate| !peer_certificate.is_valid())
    })
}
