//! Where a cluster's private keys are kept, and what that leaves of a `Spec` in the state.

use super::{Authority, Member, Spec};
use crate::pki::{Identity, PrivateKey};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyStorage {
    #[default]
    State,
    Hosts,
}

impl KeyStorage {
    pub fn is_state(&self) -> bool {
        *self == Self::State
    }
}

/// The keys in a key file. The members' own keys lie with their certificates instead.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterKeys {
    /// While a CA is replaced, there are several.
    pub cas: Vec<StoredCa>,
    /// The provider's client certificates, for a cluster whose CA's key is not stored.
    pub roots: Vec<Identity>,
    pub token_key: Option<PrivateKey>,
}

/// A CA with the fields of `Authority` that an import or an interrupted apply must get back.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredCa {
    pub identity: Identity,
    pub own: bool,
    pub generation: u32,
    pub replaces: Option<String>,
}

/// A CA that the last refresh found in a key file. Its key is withheld.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FoundCa {
    pub ca: StoredCa,
    pub is_trusted: bool,
}

impl ClusterKeys {
    /// A digest of each, and whether its key is at hand.
    pub fn digests(&self) -> impl Iterator<Item = (String, bool)> {
        let keys = self.cas.iter().map(|ca| &ca.identity.key).chain(&self.token_key);
        let roots = self.roots.iter().map(|root| (root.certificate().fingerprint(), !root.key.is_withheld()));
        keys.map(|key| (key.digest(), !key.is_withheld())).chain(roots)
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.cas.iter().map(|ca| &ca.identity).chain(&self.roots)
    }

    /// Adds those of `other` that this lacks. Withheld keys are left out.
    pub fn merge(&mut self, other: Self) {
        for ca in other.cas.into_iter().filter(|ca| ca.identity.is_complete()) {
            self.cas.extend(self.cas.iter().all(|known| known.identity.key != ca.identity.key).then_some(ca));
        }
        for root in other.roots.into_iter().filter(Identity::is_complete) {
            self.roots.extend((!self.roots.contains(&root)).then_some(root));
        }
        self.token_key = self.token_key.take().or(other.token_key.filter(|key| !key.is_withheld()));
    }
}

impl Authority {
    /// None if the CA's key is not known, or is write-only.
    pub fn stored_signer(&self) -> Option<&Identity> {
        self.signer.as_ref().filter(|_| !self.is_signer_write_only)
    }
}

impl Spec {
    pub fn has_keys_on_hosts(&self) -> bool {
        self.authority.key_storage == KeyStorage::Hosts
    }

    /// What a key file must hold for this cluster.
    pub fn cluster_keys(&self) -> ClusterKeys {
        let Authority { own, generation, replaces, root, .. } = self.authority.clone();
        let signer = self.authority.stored_signer().cloned();
        ClusterKeys {
            roots: root.into_iter().filter(|_| signer.is_none()).collect(),
            cas: signer.map(|identity| StoredCa { identity, own, generation, replaces }).into_iter().collect(),
            token_key: self.defaults.pinned.token_key.clone(),
        }
    }

    /// Without the keys that the state must not hold.
    pub fn for_state(&self) -> Self {
        let mut spec = self.clone();
        spec.authority.signer = self.authority.stored_signer().cloned();
        if self.has_keys_on_hosts() {
            let identities = spec.authority.signer.iter_mut().chain(&mut spec.authority.root);
            let keys = identities.map(|identity| &mut identity.key).chain(&mut spec.defaults.pinned.token_key);
            keys.for_each(|key| *key = key.withheld());
            spec.members.values_mut().for_each(Member::withhold_keys);
        }
        spec
    }

    /// The same for the member of a member resource.
    pub fn member_for_state(&self, member: &Member) -> Member {
        let mut member = member.clone();
        if self.has_keys_on_hosts() {
            member.withhold_keys();
        }
        member
    }
}

impl Member {
    pub fn identities_mut(&mut self) -> impl Iterator<Item = &mut Identity> {
        self.server.identity.iter_mut().chain(&mut self.peer.identity)
    }

    pub(super) fn withhold_keys(&mut self) {
        self.identities_mut().for_each(|identity| identity.key = identity.key.withheld());
    }
}
