//! Has each member's host hold the cluster's keys for as long as the state does not.

use super::inspection::Inspection;
use super::inventory::Inventory;
use super::observation::{ObservedMember, Ownership};
use super::situation::{Situation, all};
use super::{Decision, Refusal, Step, key_loading};
use crate::cluster::Actor;
use crate::cluster::config::{ClusterKeys, FoundCa, MemberKey};
use crate::cluster::record::{Entry, KeyFile};
use crate::cluster::rule::Rule;
use crate::pki::{Certificate, Chain, Identity};
use crate::support::UserError;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// What is known of one key file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyFileState {
    /// See `ClusterKeys::digests`.
    pub digests: BTreeSet<String>,
    pub is_sealed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KeyFileForm {
    /// The state has the keys.
    #[default]
    Absent,
    Plain,
    /// The keys move into the state with this apply.
    Sealed,
}

#[derive(Clone, Debug, Default)]
pub struct DesiredKeyFile {
    pub form: KeyFileForm,
    /// See `ClusterKeys::digests`.
    pub digests: BTreeMap<String, bool>,
    /// The digest of the CA's key, if that must come from a host.
    pub withheld_ca: Option<String>,
    /// The digests of keys that are write-only.
    pub forbidden: BTreeSet<String>,
}

impl DesiredKeyFile {
    pub fn of(actor: &Actor) -> Self {
        let (spec, keys) = (&actor.spec, actor.spec.cluster_keys());
        // A member resource's state may be that of an earlier cluster.
        let was_on_hosts = actor
            .earlier
            .first()
            .is_some_and(|prior| prior.has_keys_on_hosts() && prior.incarnation == spec.incarnation);
        let form = match () {
            _ if spec.has_keys_on_hosts() => KeyFileForm::Plain,
            _ if was_on_hosts && Rule::KeyFilesAreSealed.holds() => KeyFileForm::Sealed,
            _ => return Self::default(),
        };
        let write_only = spec.authority.ca.iter().filter(|_| spec.authority.is_signer_write_only).flat_map(Chain::iter);
        let withheld_ca = spec.authority.stored_signer().map(|ca| &ca.key).filter(|key| key.is_withheld());
        // With a write-only key at hand, the apply issues the certificate for root whose key the plan withholds.
        let can_issue = spec.authority.is_signer_write_only && spec.authority.signer.is_some();
        let is_of_root = |digest: &String| keys.roots.iter().any(|root| root.certificate().fingerprint() == *digest);
        let digests = keys.digests().map(|(digest, is_at_hand)| {
            let is_at_hand = is_at_hand || can_issue && is_of_root(&digest);
            (digest, is_at_hand)
        });
        Self {
            form,
            digests: digests.collect(),
            withheld_ca: withheld_ca.map(|key| key.digest()),
            forbidden: write_only.map(Certificate::key_digest).collect(),
        }
    }

    /// For a create or a restore, which makes anew whatever no host has.
    pub fn assume_all_at_hand(&mut self) {
        self.withheld_ca = None;
        self.digests.values_mut().for_each(|is_at_hand| *is_at_hand = true);
    }
}

impl ObservedMember {
    fn key_file(&self) -> Option<&KeyFileState> {
        self.host_state.as_ref().ok()?.key_file.as_ref().filter(|_| self.ownership != Ownership::Unrecorded)
    }

    fn can_take_a_key_file(&self) -> bool {
        self.ownership != Ownership::Unrecorded
            && self.host_state.as_ref().is_ok_and(|host_state| !host_state.name_taken)
    }

    fn holds_key(&self, digest: &String) -> bool {
        self.key_file().is_some_and(|file| file.digests.contains(digest))
    }
}

impl Situation<'_> {
    fn is_on_a_host(&self, digest: &String) -> bool {
        self.observation.observed_members.iter().any(|member| member.holds_key(digest))
    }

    /// The digests of the keys that a key file must have, and can be given.
    fn keys_to_store(&self) -> impl Iterator<Item = &String> {
        let wanted = self.desired.key_file.digests.iter();
        wanted.filter(|(digest, is_at_hand)| **is_at_hand || self.is_on_a_host(digest)).map(|(digest, _)| digest)
    }

    pub fn refuse_without_the_ca_key(&self) -> Option<Decision> {
        let digest = self.desired.key_file.withheld_ca.as_ref().filter(|_| !self.wanted.is_empty())?;
        let mut recorded = self.observation.current_members();
        let has_looked = recorded.any(|member| member.host_state.is_ok());
        (has_looked && !self.is_on_a_host(digest)).then_some(Decision::Refuse(Refusal::KeyNotFound))
    }

    /// This comes before any member starts or gets a certificate, so no member depends on a key that only this run has.
    pub fn write_key_files(&self) -> Option<Decision> {
        let must_wait = self.desired.key_file.form == KeyFileForm::Absent && Rule::KeyFilesAreDeletedLast.holds();
        if must_wait { None } else { self.update_key_files() }
    }

    /// Writes or deletes key files. The planner deletes them only after its other steps, because the state may be an old
    /// one, and the files may then hold the only copy of the current CA's key.
    pub fn update_key_files(&self) -> Option<Decision> {
        let DesiredKeyFile { form, forbidden, .. } = &self.desired.key_file;
        let is_outdated = |member: &&ObservedMember| {
            let is_plain = member.key_file().is_some_and(|file| !file.is_sealed);
            let is_sealed = member.key_file().is_some_and(|file| file.is_sealed);
            let lacks_a_key = self.is_wanted(member) && !self.keys_to_store().all(|digest| member.holds_key(digest));
            match form {
                KeyFileForm::Absent => is_plain,
                KeyFileForm::Sealed => is_plain || lacks_a_key,
                KeyFileForm::Plain => {
                    is_sealed && self.is_wanted(member)
                        || lacks_a_key
                        || is_plain && forbidden.iter().any(|digest| member.holds_key(digest))
                }
            }
        };
        let own = self.observation.observed_members.iter().filter(|member| member.ownership == Ownership::Own);
        let writable = own.filter(|member| member.can_take_a_key_file());
        all(writable.filter(is_outdated).map(|member| Step::WriteKeyFile(member.key.clone(), *form)))
    }

    /// The state is about to be saved without the keys.
    pub fn refuse_to_end_without_a_key_file(&self) -> Option<Decision> {
        let is_due = self.desired.key_file.form == KeyFileForm::Plain && Rule::KeysReachAHost.holds();
        (is_due && !self.keys_to_store().all(|digest| self.is_on_a_host(digest)))
            .then_some(Decision::Refuse(Refusal::KeysNotStored))
    }

    /// Comes before a member is cleaned up. If a key would then be on no host that can be seen, the host of another member
    /// gets it first, even if that one is leaving too or is another resource's.
    pub fn hand_over_last_key_file(&self, member_key: &MemberKey) -> Option<Decision> {
        let member = self.observation.member(member_key).filter(|_| Rule::LastKeyFileIsKept.holds())?;
        let has_other_file = |other: &&ObservedMember| {
            (&other.key.name, &other.location.host_id) != (&member.key.name, &member.location.host_id)
        };
        let others = || self.observation.observed_members.iter().filter(has_other_file);
        self.keys_to_store()
            .find(|digest| member.holds_key(digest) && !others().any(|other| other.holds_key(digest)))?;
        let stays = |other: &&ObservedMember| other.can_take_a_key_file() && self.observation.peer_at(other).is_some();
        Some(match others().find(stays) {
            Some(other) => Decision::Do(vec![Step::WriteKeyFile(other.key.clone(), self.desired.key_file.form)]),
            None => Decision::Refuse(Refusal::LastKeyFile(member_key.clone())),
        })
    }
}

/// All that the key files of the inspected hosts hold.
pub fn keys_on_hosts(actor: &Actor, inventory: &Inventory) -> ClusterKeys {
    let mut all = ClusterKeys::default();
    inventory.inspections.values().filter_map(|found| found.cluster_keys(actor)).for_each(|keys| all.merge(keys));
    all
}

/// The restored members whose hosts must get a key file before the restore cleans the old hosts. There are none if an
/// earlier run has cleaned the old hosts, because no keys are then left to copy.
pub fn restored_members_to_get_keys<'a>(
    actor: &Actor,
    inventory: &Inventory,
    restored: &'a [Entry],
) -> Result<Vec<&'a Entry>, UserError> {
    let has_keys = !key_loading::is_needed(actor) || keys_on_hosts(actor, inventory) != ClusterKeys::default();
    if DesiredKeyFile::of(actor).form == KeyFileForm::Absent || !has_keys || !Rule::RestoreCopiesTheKeys.holds() {
        return Ok(vec![]);
    }
    let reachable: Vec<_> = restored.iter().filter(|entry| inventory.inspections.contains_key(&entry.key)).collect();
    match restored.iter().find(|entry| actor.wanted_member(&entry.key).is_some()) {
        Some(entry) if reachable.is_empty() && Rule::RestoreWaitsForAHostWithKeys.holds() => {
            let detail = format!(
                "{} on {} must get the cluster's keys, and cannot be reached. Bring it back, or take the member out of \
                 the configuration, and apply again.",
                entry.key, entry.route
            );
            Err(UserError::new("The restore cannot finish", detail))
        }
        _ => Ok(reachable),
    }
}

fn trusted_cas(inventory: &Inventory) -> impl Iterator<Item = &Certificate> {
    let of_record = inventory.record.entries.iter().flat_map(|entry| &entry.trust).flat_map(|trust| &trust.cas);
    let in_files = inventory.inspections.values().flat_map(|found: &Inspection| &found.files.ca_file);
    in_files.chain(of_record.filter_map(|ca| inventory.cas.get(&ca.fingerprint)))
}

pub fn cas_on_hosts(actor: &Actor, inventory: &Inventory) -> Vec<FoundCa> {
    let found = keys_on_hosts(actor, inventory).cas.into_iter().map(|mut ca| {
        ca.identity.key = ca.identity.key.withheld();
        FoundCa { is_trusted: trusted_cas(inventory).any(|trusted| trusted.belongs_to(&ca.identity.key)), ca }
    });
    found.collect()
}

/// What to write into a key file. None if there is to be none.
///
/// Beside the wanted keys it has those of the state, which the next run needs if this one is killed, and those with
/// which to log in to a member that trusts no wanted CA yet.
pub fn content(actor: &Actor, inventory: &Inventory) -> Result<Option<KeyFile>> {
    let (desired, wanted) = (DesiredKeyFile::of(actor), actor.spec.cluster_keys());
    let known = actor.cas();
    let in_use = || known.values().chain(trusted_cas(inventory));
    let is_superseded = |root: &Identity| {
        let has_both = |new: &Identity| in_use().any(|ca| new.chain.leads_to(ca) && root.chain.leads_to(ca));
        wanted.roots.iter().any(|new| new != root && new.is_complete() && has_both(new))
    };
    let (mut keys, mut found) = (ClusterKeys::default(), keys_on_hosts(actor, inventory));
    found.cas.retain(|ca| {
        in_use().any(|trusted| trusted.belongs_to(&ca.identity.key))
            && !desired.forbidden.contains(&ca.identity.key.digest())
    });
    found.roots.retain(|root| in_use().any(|ca| root.chain.leads_to(ca)) && !is_superseded(root));
    keys.merge(wanted);
    keys.merge(found);
    Ok(match desired.form {
        KeyFileForm::Absent => None,
        KeyFileForm::Plain => Some(KeyFile::plain(&actor.spec, keys)),
        KeyFileForm::Sealed => Some(KeyFile::sealed(&actor.spec, &keys)?),
    })
}
