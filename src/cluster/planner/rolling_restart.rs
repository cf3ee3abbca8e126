//! Changes running members: their files in place, and their containers one at a time, followers first.

use super::certificates::has_broken_certificate;
use super::observation::{Place, Reload, Site};
use super::situation::{Situation, only};
use super::{Leaves, Step, Verdict};
use crate::cluster::config::trust::{Badge, Trust};

impl Situation<'_> {
    pub fn can_reload(&self, place: &Place) -> bool {
        match place.process().map(|process| process.reload) {
            Some(Reload::Never) => false,
            Some(Reload::RsaOnly) => self.wanted.get(&place.seat).is_none_or(|target| target.rsa),
            _ => true,
        }
    }

    pub fn needs_restart(&self, place: &Place) -> bool {
        let (Some(target), Ok(site), Some(process)) = (self.wanted.get(&place.seat), &place.site, place.process())
        else {
            return false;
        };
        let stuck_files = !self.can_reload(place)
            && (self.leaves_for(place, site) != Leaves::Keep || site.ca_file != process.trust.cas);
        process.hash != target.hash || process.trust != self.trust_for(place) || stuck_files
    }

    /// A member whose settings change gets its certificates with its restart, so that they can be put back together.
    /// Members take new certificates one at a time, so that ones which do not work reach no second member.
    pub fn write_files(&self) -> Option<Verdict> {
        let mut writes = self.enrolled().filter_map(|(place, _)| {
            let (target, site, process) = (self.wanted.get(&place.seat)?, place.site.as_ref().ok()?, place.process()?);
            let leaves = self.leaves_for(place, site);
            let stale = leaves != Leaves::Keep || site.ca_file != process.trust.cas && !self.needs_restart(place);
            let step = Step::Write { seat: place.seat.clone(), trust: process.trust.clone(), leaves };
            (stale && process.hash == target.hash && self.can_reload(place)).then_some(step)
        });
        only(writes.next()?)
    }

    /// Members must admit a new CA or CN before anybody shows it. That goes for leaving members too.
    pub fn widen_trust(&self) -> Option<Verdict> {
        let narrow = |place: &Place| {
            let own = self.wanted.get(&place.seat).and_then(|target| target.badge.as_ref());
            let admits = |trust: &Trust, badge| {
                if own == Some(badge) { trust.knows_signer_of(badge) } else { trust.admits(badge) }
            };
            place.process().is_some_and(|process| !self.wanted_badges().all(|badge| admits(&process.trust, badge)))
        };
        self.restart_next(narrow)
    }

    /// No new member can connect to one whose certificate is broken, so this comes before any joins.
    pub fn restart_for_certificates(&self) -> Option<Verdict> {
        self.restart_next(|place| has_broken_certificate(place) && self.needs_restart(place))
    }

    pub fn roll(&self) -> Option<Verdict> {
        self.restart_next(|place| self.needs_restart(place))
    }

    /// False for a leaving member that has lost a certificate which nobody has a copy of.
    fn could_start(&self, place: &Place) -> bool {
        let has_leaves = |site: &Site| {
            site.badge.as_ref().is_none_or(Badge::is_valid) || self.leaves_for(place, site) != Leaves::Keep
        };
        place.site.as_ref().is_ok_and(has_leaves)
    }

    fn restart_next(&self, pending: impl Fn(&Place) -> bool) -> Option<Verdict> {
        let (place, peer) = self
            .enrolled()
            .filter(|(place, peer)| !peer.learner && pending(place) && self.could_start(place))
            .min_by_key(|(_, peer)| self.leads(peer))?;
        let leaves = self.leaves_for(place, place.site.as_ref().ok()?);
        Some(self.restart_safely(
            place,
            peer,
            Step::Restart { seat: place.seat.clone(), trust: self.trust_for(place), leaves },
        ))
    }
}
