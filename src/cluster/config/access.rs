//! The output `access`, through which other resources reach a cluster.

use super::{Defaults, Member, Spec};
use crate::support::json;
use base64::prelude::{BASE64_STANDARD, Engine};

const FORMAT: &str = "flexkube1:";

impl Spec {
    /// Leaves out the clients' certificates, which have an output of their own.
    pub fn to_access(&self) -> String {
        let mut spec = self.clone();
        spec.authority.clients.clear();
        format!("{FORMAT}{}", BASE64_STANDARD.encode(json(&spec)))
    }

    pub fn from_access(text: &str) -> Result<Self, String> {
        let encoded = text.trim().strip_prefix(FORMAT).and_then(|rest| BASE64_STANDARD.decode(rest).ok());
        encoded.and_then(|bytes| serde_json::from_slice(&bytes).ok()).ok_or_else(|| {
            "This is not a cluster's access value, or it comes from a newer provider. Give flexkube_etcd_cluster.<name>.access.".into()
        })
    }

    /// Whether the two have the same hosts, logins, certificates and data, whatever settings their members run with.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        self.without_settings() == other.without_settings()
    }

    fn without_settings(&self) -> Self {
        let member = |member: &Member| Member {
            name: member.name.clone(),
            route: member.route.clone(),
            peer: member.peer.clone(),
            server: member.server.clone(),
            listen_address: member.listen_address.clone(),
            data_dir: member.data_dir.clone(),
            wal_dir: member.wal_dir.clone(),
            runtime: member.runtime,
            trusted: member.trusted.clone(),
            ..Member::default()
        };
        let mut authority = self.authority.clone();
        authority.clients.clear();
        Self {
            incarnation: self.incarnation.clone(),
            defaults: Defaults {
                ssh: self.defaults.ssh.clone(),
                pinned: self.defaults.pinned.clone(),
                ..Defaults::default()
            },
            members: self.members.iter().map(|(name, own)| (name.clone(), member(own))).collect(),
            authority,
            host_keys: self.host_keys.clone(),
            // A restore replaces the users and roles, which must then be written again.
            restore_id: self.restore_id.clone(),
            ..Self::default()
        }
    }
}
