//! Warns where a change locks clients out, or does not although the user may think so.

use crate::cluster::config::Spec;
use crate::cluster::observer::{ETCD_TIMEOUT, Observer};
use crate::cluster::planner::observation::Observation;
use crate::etcd::auth::{self, ROOT};
use crate::plugin::Diagnostics;
use crate::support::{join, rfc3339};
use std::collections::BTreeSet;

/// None if they are not needed, or if etcd does not say.
pub async fn read_users(observer: &Observer, observation: &Observation) -> Option<BTreeSet<String>> {
    let spec = &observer.actor.spec;
    let etcd = observer
        .any_serving(observation)
        .filter(|_| !spec.authority.clients.is_empty() && spec.auth_enabled != Some(true))?;
    tokio::time::timeout(ETCD_TIMEOUT, auth::user_names(&etcd.client().ok()?)).await.ok()?.ok()
}

pub fn warn_of_lockout(diags: &mut Diagnostics, spec: &Spec, old: &Spec, users: Option<&BTreeSet<String>>) {
    let has_user = |name: &&String| *name == ROOT || users.is_some_and(|users| users.contains(*name));
    let without_user: Vec<_> = spec.authority.clients.keys().filter(|name| !has_user(name)).collect();
    if spec.auth_enabled == Some(true) && old.auth_enabled != Some(true) && !without_user.is_empty() {
        let names = join(without_user, ", ");
        let detail = format!(
            "With auth on, etcd denies permission to a certificate whose CN is no user, and these client_cns have none yet: \
             {names}. Give each a flexkube_etcd_user with roles. Apply those first, or the clients fail until they exist."
        );
        diags.warn(format!("Turning auth on locks out {names}"), detail);
    }
}

pub fn warn_of_dropped_names(diags: &mut Diagnostics, spec: &Spec, old: &Spec) {
    let cas = spec.cas_for_clients();
    for (name, client) in old.authority.clients.iter().filter(|(name, _)| !spec.authority.clients.contains_key(*name)) {
        if name != ROOT && cas.iter().flat_map(|bundle| bundle.iter()).any(|ca| client.chain.leads_to(ca)) {
            let detail = format!(
                "{name} leaves client_cns, and its certificate is not revoked: it works until {}. To lock it out, turn auth \
                 on and have no user {name}, or change the CA. A flexkube_etcd_certificate is revoked when it is destroyed.",
                rfc3339(client.certificate().not_after)
            );
            diags.warn(format!("The certificate of {name} stays valid"), detail);
        }
    }
}
