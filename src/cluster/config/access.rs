//! The output `access`, through which other resources reach a cluster.

use super::{Defaults, Endpoint, Member, Spec};
use crate::pki::PrivateKey;
use crate::support::json;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::collections::BTreeMap;

const FORMAT: &str = "flexkube1:";

impl Spec {
    pub fn to_access(&self) -> String {
        self.for_other_resources().encode()
    }

    /// No other resource needs the keys of the members or of the clients, which have outputs of their own.
    pub fn for_other_resources(&self) -> Self {
        let mut spec = self.for_state();
        spec.authority.clients.clear();
        spec.members.values_mut().for_each(Member::withhold_keys);
        spec
    }

    /// In the form of `access`, with every key that it has.
    pub fn encode(&self) -> String {
        format!("{FORMAT}{}", BASE64_STANDARD.encode(json(self)))
    }

    /// The keys that `to_access` leaves out, in PEM, by `<member>/peer` and `<member>/server`.
    pub fn member_keys(&self) -> BTreeMap<String, String> {
        let endpoints =
            self.members.iter().flat_map(|(name, own)| [(name, "peer", &own.peer), (name, "server", &own.server)]);
        let entry = |(name, role, endpoint): (_, _, &Endpoint)| {
            let key = &endpoint.identity.as_ref()?.key;
            (!key.is_withheld()).then(|| (format!("{name}/{role}"), key.pem()))
        };
        endpoints.filter_map(entry).collect()
    }

    /// Puts back the values of `member_keys`.
    pub fn add_member_keys<'a>(&mut self, texts: impl Iterator<Item = &'a str>) {
        let keys: Vec<_> = texts.filter_map(|text| PrivateKey::parse(text).ok()).collect();
        for identity in self.members.values_mut().flat_map(Member::identities_mut) {
            identity.key = keys.iter().find(|key| **key == identity.key).unwrap_or(&identity.key).clone();
        }
    }

    pub fn from_access(text: &str) -> Result<Self, String> {
        let encoded = text.trim().strip_prefix(FORMAT).and_then(|rest| BASE64_STANDARD.decode(rest).ok());
        encoded.and_then(|bytes| serde_json::from_slice(&bytes).ok()).ok_or_else(|| {
            "This is not a cluster's access value, or it comes from a newer provider. Give flexkube_etcd_cluster.<name>.access.".into()
        })
    }

    /// Whether the two have the same hosts, logins, CAs and data, whatever settings and certificates their members run with.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        self.without_settings() == other.without_settings()
    }

    fn without_settings(&self) -> Self {
        let member = |member: &Member| Member {
            name: member.name.clone(),
            route: member.route.clone(),
            peer: Endpoint { identity: None, ..member.peer.clone() },
            server: Endpoint { identity: None, ..member.server.clone() },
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
