//! What is wanted, reduced to what the planner needs.

use super::observation::Spot;
use crate::cluster::config::trust::{Badge, Trust};
use crate::cluster::config::{Member, Seat};
use crate::support::{Timestamp, authority, json, stamp};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Goal {
    pub targets: BTreeMap<Seat, Target>,
    /// As earlier applies had them, which is enough to start one that is leaving.
    pub former: BTreeMap<Seat, Target>,
    /// For the first wanted seat, should it need one.
    pub stand_in: Option<(Seat, Target)>,
    pub auth_enabled: Option<bool>,
    /// The smallest among the wanted members and the cluster's own.
    pub quota: Option<i64>,
    /// False for an actor that tends one member.
    pub tends_cluster: bool,
    pub purge_data: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    pub spot: Spot,
    pub hash: String,
    pub trust: Trust,
    pub badge: Option<Badge>,
    pub leaves: String,
    pub rsa: bool,
}

impl Target {
    pub fn spot(member: &Member) -> Spot {
        let sockets = [&member.peer, &member.server].map(|endpoint| authority(&endpoint.address, endpoint.port)).into();
        Spot { host_id: member.route.host_id(), address: member.route.address().into(), sockets }
    }

    pub fn of(member: &Member, now: Timestamp) -> Self {
        Self {
            spot: Self::spot(member),
            hash: member.hash(),
            trust: member.trust(now),
            badge: member.badge(now),
            leaves: Self::leaves(&member.leaf_files()),
            rsa: member.peer.identity.as_ref().is_some_and(|identity| identity.key.is_rsa()),
        }
    }

    pub fn leaves(files: &BTreeMap<String, String>) -> String {
        stamp(json(files))
    }

    pub(super) fn runs_like(&self, other: &Self) -> bool {
        (&self.hash, &self.trust) == (&other.hash, &other.trust)
    }
}

impl Goal {
    pub fn new<'a>(
        wanted: impl Iterator<Item = &'a Member> + Clone,
        former: impl Iterator<Item = &'a Member>,
        now: Timestamp,
    ) -> Self {
        let entry = |member: &Member| (member.seat(), Target::of(member, now));
        Self {
            stand_in: wanted.clone().next().map(|member| entry(&member.stand_in())),
            targets: wanted.map(entry).collect(),
            former: former.map(entry).collect(),
            auth_enabled: None,
            quota: None,
            tends_cluster: false,
            purge_data: false,
        }
    }
}
