//! Logs in to etcd with the keys that the hosts hold, where the state has none.

use super::{ETCD_TIMEOUT, Observer};
use crate::cluster::Actor;
use crate::cluster::config::{Authority, Spec};
use crate::cluster::planner::Refusal;
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::{FactsByMember, MemberFacts};
use crate::env::Env;
use crate::etcd::ConnectionFailure;
use crate::pki::Identity;
use crate::support::{UserError, lock};
use anyhow::{Result, ensure};
use futures::future::join_all;
use std::sync::Arc;

impl Observer {
    pub(super) fn remember_keys(&self, inspection: &Inspection) {
        let Some(keys) = inspection.cluster_keys(&self.actor) else { return };
        let mut by_cluster = lock(&self.env.process().identities_from_hosts);
        let known = by_cluster.entry(self.actor.spec.incarnation.clone()).or_default();
        for identity in keys.identities() {
            if !known.contains(identity) {
                known.insert(0, identity.clone());
            }
        }
    }

    /// Those that this process has read from any host of the cluster, the newest first.
    pub(super) fn identities_from_hosts(&self) -> Vec<Identity> {
        lock(&self.env.process().identities_from_hosts).get(&self.actor.spec.incarnation).cloned().unwrap_or_default()
    }

    /// A member whose host has no key file may have been asked before that of another host was read.
    pub(super) async fn ask_again_with_keys(&self, collected: &mut FactsByMember) {
        let has_keys = !self.identities_from_hosts().is_empty();
        let asked =
            collected.values_mut().filter(|_| has_keys).map(async |MemberFacts { entry, inspection, answer }| {
                let was_refused = matches!(answer, Some(Err(error)) if error.is::<ConnectionFailure>());
                if let Some(inspection) = inspection.as_ref().ok().filter(|_| was_refused) {
                    let options = || self.connect_options(inspection);
                    *answer = Some(self.connections.ask(&entry.key.peer_url, options, ETCD_TIMEOUT).await);
                }
            });
        join_all(asked).await;
    }
}

/// The cluster's CA and root certificate with their keys, which are read from a host if `spec` withholds them.
pub async fn authority_with_keys(env: Arc<dyn Env>, spec: &Spec) -> Result<Authority> {
    let observer = Observer::new(env, Actor::as_applied(spec));
    let with_keys = || {
        let (mut authority, found) = (spec.authority.clone(), observer.identities_from_hosts());
        for identity in authority.signer.iter_mut().chain(&mut authority.root).filter(|own| own.key.is_withheld()) {
            identity.key = found.iter().find(|found| found.key == identity.key)?.key.clone();
        }
        Some(authority)
    };
    if let Some(authority) = with_keys() {
        return Ok(authority);
    }
    ensure!(
        !spec.members.is_empty(),
        "The cluster has no members, and so no host with its keys. Give it members first."
    );
    let inventory = observer.take_inventory(None).await?;
    let error = UserError::from(Refusal::KeyNotFound);
    with_keys().ok_or_else(|| UserError { detail: error.detail + &inventory.connection_errors(), ..error }.into())
}
