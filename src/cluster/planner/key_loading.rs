//! Gives an actor the keys that its state withholds, from an inventory, and signs the certificates that a plan has drafted.

use super::Refusal;
use super::inventory::Inventory;
use super::key_files::keys_on_hosts;
use crate::cluster::Actor;
use crate::cluster::config::{Authority, ClusterKeys, Member, Spec, cross_signed};
use crate::pki::{Algorithm, Certificate, Chain, Identity, Lifetime, PrivateKey, issue};
use crate::support::{Timestamp, UserError};
use anyhow::{Result, anyhow, bail};

/// What happens if no host has the CA's key.
#[derive(Clone, Copy, PartialEq)]
pub enum IfLost {
    Refuse,
    /// For a create or a restore, in which every member starts anew.
    MakeNewCa,
}

pub fn is_needed(actor: &Actor) -> bool {
    let Spec { authority, defaults, .. } = &actor.spec;
    let of_members = actor.wanted.iter().chain(&actor.settled).flat_map(Member::identities);
    of_members.chain(&authority.signer).chain(&authority.root).any(|identity| !identity.is_complete())
        || defaults.pinned.token_key.as_ref().is_some_and(PrivateKey::is_withheld)
}

/// `inventory` is None for a create. A certificate that is due is renewed, which is how the supervisor does that.
pub fn load(actor: &Actor, inventory: Option<&Inventory>, if_lost: IfLost, now: Timestamp) -> Result<Actor> {
    let found = inventory.map(|inventory| keys_on_hosts(actor, inventory)).unwrap_or_default();
    let mut loader = Loader { inventory, found, authority: actor.spec.authority.clone(), replaced_ca: None, now };
    // A host that is to stay may have the keys, and only be out of reach for a moment.
    let has_seen = |key| inventory.is_none_or(|inventory| inventory.inspections.contains_key(&key));
    let may_replace = if_lost == IfLost::MakeNewCa && actor.wanted.iter().map(Member::key).all(has_seen);
    let has_ca = loader.load_ca(may_replace)?;
    let mut loaded = actor.clone();
    if let Some(key) = loaded.spec.defaults.pinned.token_key.as_mut().filter(|key| key.is_withheld()) {
        let has_seen_all =
            inventory.iter().flat_map(|inventory| &inventory.record.entries).all(|entry| has_seen(entry.key.clone()));
        match loader.token_key(key) {
            Some(found) => *key = found,
            None if may_replace || has_seen_all => *key = PrivateKey::generate(Algorithm::EcdsaP256)?,
            None if actor.wanted.is_empty() => {}
            None => bail!(not_found(inventory)),
        }
    }
    if !has_ca && !actor.wanted.is_empty() {
        bail!(not_found(inventory));
    }
    for member in &mut loaded.wanted {
        loader.load_wanted(member)?;
        loaded.spec.members.entry(member.name.clone()).and_modify(|own| own.clone_from(member));
    }
    for member in loaded.settled.iter_mut().chain(&mut loaded.attempted) {
        match actor.wanted.iter().position(|wanted| wanted == member) {
            Some(index) => member.clone_from(&loaded.wanted[index]),
            None => loader.load_former(member)?,
        }
    }
    loaded.temporary_member = actor.temporary_member.as_ref().and(loaded.wanted.first()).map(Member::temporary_member);
    loaded.spec.authority = loader.with_clients()?;
    Ok(loaded)
}

/// For a refresh: the actor with the certificates that the supervisor or a killed apply has issued in place of its own.
/// The keys stay withheld.
pub fn with_renewals(actor: &Actor, inventory: &Inventory, now: Timestamp) -> Actor {
    let mut renewed = actor.clone();
    if !actor.spec.has_keys_on_hosts() {
        return renewed;
    }
    let cas: Vec<_> = actor.cas().into_values().collect();
    for member in renewed.wanted.iter_mut().chain(&mut renewed.settled).chain(renewed.spec.members.values_mut()) {
        let Some(files) = inventory.inspections.get(&member.key()).map(|inspection| &inspection.files) else {
            continue;
        };
        for (own, on_host) in [(&mut member.peer.identity, &files.peer), (&mut member.server.identity, &files.server)] {
            let Some((own, on_host)) = own.as_mut().zip(on_host.as_ref()) else { continue };
            let new = on_host.certificate();
            if is_renewal_of(new, own.certificate(), &cas) && !new.expired(now) && !new.is_not_yet_valid(now) {
                *own = Identity { chain: own.chain.with_first(new.clone()), key: on_host.key.withheld() };
            }
        }
    }
    let token_keys: Vec<_> =
        inventory.inspections.values().filter_map(|inspection| inspection.cluster_keys(actor)?.token_key).collect();
    if let Some((own, found)) = renewed.spec.defaults.pinned.token_key.as_mut().zip(token_keys.first())
        && !token_keys.contains(own)
    {
        *own = found.withheld();
    }
    renewed
}

fn is_renewal_of<'a>(new: &Certificate, old: &Certificate, cas: impl IntoIterator<Item = &'a Certificate>) -> bool {
    new.profile == old.profile && cas.into_iter().any(|ca| old.signed_by(ca) && new.signed_by(ca))
}

fn not_found(inventory: Option<&Inventory>) -> UserError {
    let has_no_host = inventory.is_some_and(|inventory| inventory.inspections.is_empty());
    let error = UserError::from(if has_no_host { Refusal::NoHost } else { Refusal::KeyNotFound });
    UserError { detail: error.detail + &inventory.map(Inventory::connection_errors).unwrap_or_default(), ..error }
}

struct Loader<'a> {
    inventory: Option<&'a Inventory>,
    found: ClusterKeys,
    authority: Authority,
    /// A draft of the CA, or a CA whose key is lost. The signer of `authority` has taken its place.
    replaced_ca: Option<Certificate>,
    now: Timestamp,
}

impl Loader<'_> {
    /// False if the CA's key stays withheld.
    fn load_ca(&mut self, may_replace: bool) -> Result<bool> {
        let Some(mut signer) = self.authority.signer.clone() else { return Ok(true) };
        let old = signer.certificate().clone();
        let lifetime = Lifetime::of(&old);
        match self.key_at_hand(&signer.key) {
            Some(key) if old.is_draft => {
                let renewed = issue(&old.profile, &key, None, Some(&old), (self.now, lifetime.validity))?;
                signer = Identity { chain: renewed.into(), key };
            }
            Some(key) => signer.key = key,
            None if may_replace => {
                // A restore that was killed may have made the new CA already.
                let made = self
                    .found
                    .cas
                    .iter()
                    .find(|ca| ca.replaces == Some(old.signer_id()) && ca.generation == self.authority.generation);
                signer = Authority::built_in_ca(made.map(|ca| &ca.identity), lifetime, self.now)
                    .map_err(|error| anyhow!(error.message))?;
                let authority = &mut self.authority;
                (authority.own, authority.replaces, authority.cross_signed) = (true, Some(old.signer_id()), None);
            }
            None => return Ok(false),
        }
        if let Some(draft) = self.authority.cross_signed.take_if(|chain| chain.first().is_draft) {
            let earlier = self.found.identities().find(|ca| draft.first().signed_by(ca.certificate()));
            self.authority.cross_signed = earlier.and_then(|earlier| cross_signed(&signer, earlier, self.now));
        }
        self.replaced_ca = Some(old).filter(|old| old != signer.certificate());
        self.authority.signer = Some(signer);
        self.authority.ca = self.with_current_ca(self.authority.ca.as_ref());
        Ok(true)
    }

    fn with_current_ca(&self, bundle: Option<&Chain>) -> Option<Chain> {
        let current = self.authority.signer.as_ref().map(Identity::certificate);
        let replace = |ca| current.filter(|_| self.replaced_ca.as_ref() == Some(ca)).unwrap_or(ca).clone();
        Chain::of(bundle?.iter().map(replace))
    }

    /// A key file has the token key that the cluster uses now, even if an apply that was killed has made it.
    fn token_key(&self, withheld: &PrivateKey) -> Option<PrivateKey> {
        let inspections = self.inventory.iter().flat_map(|inventory| inventory.inspections.values());
        inspections.filter_map(|found| found.token_key()).find(|key| key == withheld).or(self.found.token_key.clone())
    }

    fn load_wanted(&self, member: &mut Member) -> Result<()> {
        let signer = self.authority.signer.as_ref().filter(|signer| !signer.key.is_withheld());
        member.trusted = self.with_current_ca(member.trusted.as_ref());
        self.load_member(member, |certificate| {
            let cas = signer.map(Identity::certificate).into_iter().chain(&self.replaced_ca);
            signer.filter(|_| cas.into_iter().any(|ca| certificate.signed_by(ca)))
        })?;
        if let Some(server) = member.server.identity.as_mut().filter(|_| self.authority.own) {
            let is_built_in = signer.is_some_and(|ca| server.certificate().signed_by(ca.certificate()));
            *server = if is_built_in { self.authority.as_served(server.clone()) } else { server.clone() };
        }
        Ok(())
    }

    fn load_former(&self, member: &mut Member) -> Result<()> {
        self.load_member(member, |certificate| {
            let mut cas = self.found.identities().chain(&self.authority.signer);
            cas.find(|ca| !ca.key.is_withheld() && certificate.signed_by(ca.certificate()))
        })
    }

    fn load_member<'a>(
        &self,
        member: &mut Member,
        issuer_of: impl Fn(&Certificate) -> Option<&'a Identity>,
    ) -> Result<()> {
        let inspections = self.inventory.map(|inventory| &inventory.inspections);
        let files = inspections.and_then(|all| all.get(&member.key())).map(|inspection| &inspection.files);
        let on_host = [files.and_then(|files| files.peer.as_ref()), files.and_then(|files| files.server.as_ref())];
        for (identity, on_host) in [&mut member.peer.identity, &mut member.server.identity].into_iter().zip(on_host) {
            let Some(identity) = identity else { continue };
            *identity = self.loaded(identity, on_host, issuer_of(identity.certificate()))?;
        }
        Ok(())
    }

    fn with_clients(self) -> Result<Authority> {
        let mut authority = self.authority.clone();
        let signer = self.authority.signer.as_ref().filter(|signer| !signer.key.is_withheld());
        for client in authority.root.iter_mut().chain(authority.clients.values_mut()) {
            if !client.is_complete() {
                *client = self.loaded(client, None, signer)?;
            }
        }
        Ok(authority)
    }

    /// From any host, since a member that moves takes its key along.
    fn key_at_hand(&self, key: &PrivateKey) -> Option<PrivateKey> {
        let inspections = self.inventory.iter().flat_map(|inventory| inventory.inspections.values());
        let identities = inspections.flat_map(|found| found.files.identities()).chain(self.found.identities());
        let mut keys = [key].into_iter().chain(identities.map(|identity| &identity.key));
        keys.find(|found| *found == key && !found.is_withheld()).cloned()
    }

    /// Takes `wanted` with its key, else a renewal that is on the host, else a new certificate. Without an issuer, the
    /// key may stay withheld.
    fn loaded(&self, wanted: &Identity, on_host: Option<&Identity>, issuer: Option<&Identity>) -> Result<Identity> {
        let (old, key, lifetime) = (wanted.certificate(), self.key_at_hand(&wanted.key), self.authority.lifetime());
        let with = |certificate: Certificate, key| Identity { chain: wanted.chain.with_first(certificate), key };
        let Some(issuer) = issuer else { return Ok(with(old.clone(), key.unwrap_or(wanted.key.clone()))) };
        // Under such a threshold a certificate is due from its first moment, and only an apply renews it.
        let is_always_due = lifetime.renew_threshold >= lifetime.validity;
        let is_good = |certificate: &Certificate| {
            !certificate.is_draft
                && certificate.signed_by(issuer.certificate())
                && !certificate.expired(self.now)
                && (is_always_due || !lifetime.needs_reissuing(certificate, self.now))
        };
        let on_host = on_host.filter(|found| found.certificate().signed_by(issuer.certificate()));
        let is_renewal = |found: &&Identity| {
            !old.is_draft
                && is_good(found.certificate())
                && is_renewal_of(found.certificate(), old, [issuer.certificate()])
        };
        if let Some(key) = key.clone().filter(|_| is_good(old)) {
            return Ok(with(old.clone(), key));
        } else if let Some(renewal) = on_host.filter(is_renewal) {
            return Ok(with(renewal.certificate().clone(), renewal.key.clone()));
        }
        let key = match on_host.map(|found| found.key.clone()).or(key) {
            Some(key) => key,
            None => PrivateKey::generate(Algorithm::EcdsaP256)?,
        };
        Ok(with(issue(&old.profile, &key, Some(issuer), Some(old), (self.now, lifetime.validity))?, key))
    }
}
