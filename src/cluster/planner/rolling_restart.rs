//! Changes running members: their files in place, and their containers one at a time, followers first.

use super::certificates::has_broken_certificate;
use super::observation::{HostState, ObservedMember, Reload};
use super::situation::{Situation, only};
use super::{Decision, LeafCertificates, Step};
use crate::cluster::config::trust::{PeerCertificate, TrustBundle};

impl Situation<'_> {
    pub fn can_reload(&self, member: &ObservedMember) -> bool {
        match member.process().map(|process| process.reload) {
            Some(Reload::Never) => false,
            Some(Reload::RsaOnly) => self.wanted.get(&member.key).is_none_or(|target| target.rsa),
            _ => true,
        }
    }

    pub fn needs_restart(&self, member: &ObservedMember) -> bool {
        let (Some(target), Ok(host_state), Some(process)) =
            (self.wanted.get(&member.key), &member.host_state, member.process())
        else {
            return false;
        };
        let stuck_files = !self.can_reload(member)
            && (self.leaf_certificates_for(member, host_state) != LeafCertificates::Keep
                || host_state.ca_file != process.trust.cas);
        process.hash != target.hash || process.trust != self.trust_for(member) || stuck_files
    }

    /// A member whose settings change gets its certificates with its restart, so that they can be put back together.
    /// Members take new certificates one at a time, so that ones which do not work reach no second member.
    pub fn write_files(&self) -> Option<Decision> {
        let mut writes = self.own_peers().filter_map(|(member, _)| {
            let (target, host_state, process) =
                (self.wanted.get(&member.key)?, member.host_state.as_ref().ok()?, member.process()?);
            let leaf_certificates = self.leaf_certificates_for(member, host_state);
            let stale = leaf_certificates != LeafCertificates::Keep
                || host_state.ca_file != process.trust.cas && !self.needs_restart(member);
            let step = Step::Write { member_key: member.key.clone(), trust: process.trust.clone(), leaf_certificates };
            (stale && process.hash == target.hash && self.can_reload(member)).then_some(step)
        });
        only(writes.next()?)
    }

    /// Members must admit a new CA or CN before anybody shows it. That goes for leaving members too.
    pub fn widen_trust(&self) -> Option<Decision> {
        let narrow = |member: &ObservedMember| {
            let own = self.wanted.get(&member.key).and_then(|target| target.peer_certificate.as_ref());
            let admits = |trust: &TrustBundle, peer_certificate| {
                if own == Some(peer_certificate) {
                    trust.knows_signer_of(peer_certificate)
                } else {
                    trust.admits(peer_certificate)
                }
            };
            member.process().is_some_and(|process| {
                !self.wanted_peer_certificates().all(|peer_certificate| admits(&process.trust, peer_certificate))
            })
        };
        self.restart_next(narrow)
    }

    /// No new member can connect to one whose certificate is broken, so this comes before any joins.
    pub fn restart_for_certificates(&self) -> Option<Decision> {
        self.restart_next(|member| has_broken_certificate(member) && self.needs_restart(member))
    }

    pub fn roll(&self) -> Option<Decision> {
        self.restart_next(|member| self.needs_restart(member))
    }

    /// False for a leaving member that has lost a certificate which nobody has a copy of.
    fn could_start(&self, member: &ObservedMember) -> bool {
        let has_leaf_certificates = |host_state: &HostState| {
            host_state.peer_certificate.as_ref().is_none_or(PeerCertificate::is_valid)
                || self.leaf_certificates_for(member, host_state) != LeafCertificates::Keep
        };
        member.host_state.as_ref().is_ok_and(has_leaf_certificates)
    }

    fn restart_next(&self, pending: impl Fn(&ObservedMember) -> bool) -> Option<Decision> {
        let (member, peer) = self
            .own_peers()
            .filter(|(member, peer)| !peer.learner && pending(member) && self.could_start(member))
            .min_by_key(|(_, peer)| self.leads(peer))?;
        let leaf_certificates = self.leaf_certificates_for(member, member.host_state.as_ref().ok()?);
        Some(self.restart_safely(member, peer, |permit| Step::Restart {
            member_key: member.key.clone(),
            trust: self.trust_for(member),
            leaf_certificates,
            permit,
        }))
    }
}
