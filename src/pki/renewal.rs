//! Decides which certificates of a tree must be issued, and issues them.

use super::tree::{CertificateSpec, Slot, Tree};
use super::{Algorithm, Certificate, Chain, Identity, PrivateKey, issue};
use crate::support::{Secret, Timestamp, rfc3339};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    NewKey,
    /// Reuses the key, because a key file and a certificate file cannot be replaced in one atomic step.
    Sign,
}

/// The desired tree with every key and certificate that can be kept, and the work that remains.
pub struct Renewal {
    pub tree: Tree,
    pub work: BTreeMap<Slot, Work>,
    /// Why certificates that exist are issued again.
    pub reasons: Vec<String>,
    /// Certificates from the configuration that expire soon.
    pub expiring: Vec<(Slot, Timestamp)>,
}

impl Renewal {
    pub fn plan(wanted: &Tree, prior: &Tree, now: Timestamp) -> Result<Self, (Slot, String)> {
        let mut plan = Self { tree: wanted.clone(), work: BTreeMap::new(), reasons: vec![], expiring: vec![] };
        for slot in wanted.certificates() {
            plan.decide(&slot, wanted, prior, now).map_err(|message| (slot, message))?;
        }
        Ok(plan)
    }

    /// Whether all that changes is that etcd gets further peers and servers.
    pub fn only_adds_members_to(&self, prior: &Tree) -> bool {
        let mut rest = Tree { peers: prior.peers.clone(), servers: prior.servers.clone(), ..self.tree.clone() };
        rest.slots.retain(|slot, _| !self.work.contains_key(slot));
        let is_new_member =
            |slot: &Slot| matches!(slot, Slot::Peer(_) | Slot::Server(_)) && !prior.slots.contains_key(slot);
        self.work.keys().all(is_new_member) && rest == *prior
    }

    /// Copies into the tree what can be kept of one certificate and its key, and notes any work that it needs.
    fn decide(&mut self, slot: &Slot, wanted: &Tree, prior: &Tree, now: Timestamp) -> Result<(), String> {
        let spec = wanted.order(slot)?;
        let mut settings = wanted.slots.get(slot).cloned().unwrap_or_default();
        if let Some(supplied) = &settings.x509_certificate {
            let chain = Chain::parse(supplied).map_err(|error| format!("The certificate {error}"))?;
            if spec.lifetime.due(chain.first(), now) {
                self.expiring.push((slot.clone(), chain.first().not_after));
            }
            self.tree.slots.insert(slot.clone(), settings);
            return Ok(());
        }

        let old = prior.slots.get(slot).cloned().unwrap_or_default();
        let (old_spec, old_chain) = (prior.order(slot).ok(), old.chain());
        let old_key = old.private_key.as_ref().and_then(|key| PrivateKey::parse(&key.0).ok());
        let algorithm_is_unedited = old_spec.as_ref().is_some_and(|old| old.algorithm == spec.algorithm);
        let key = match &settings.private_key {
            Some(supplied) => Some(PrivateKey::parse(&supplied.0).map_err(|error| format!("The private key {error}"))?),
            None => old_key.clone().filter(|key| algorithm_is_unedited || key.algorithm() == Some(spec.algorithm)),
        };
        if key.is_some() && key == old_key {
            settings.private_key = settings.private_key.or(old.private_key);
            settings.public_key = settings.public_key.or(old.public_key);
        }

        let is_for_key = |certificate: &&Certificate| key.as_ref().is_some_and(|key| certificate.belongs_to(key));
        let reason = match old_chain.as_ref().map(Chain::first).filter(is_for_key) {
            Some(current) => {
                // It stays in the tree even if it is to be issued again, so that the renewal keeps its subject and key
                // ID.
                settings.x509_certificate = old.x509_certificate;
                let issuer_changes = self.issuer_changes(slot, current, wanted);
                let is_excluded = |name: &String| !wanted.issuer_permits(slot, name) && !spec.profile.has_name(name);
                let excluded_name = current.names().find(is_excluded);
                reason_to_sign(current, &spec, old_spec.as_ref(), issuer_changes, now)
                    .or(excluded_name.map(|name| format!("its CA excludes {name}")))
            }
            None => Some("its key changes".to_owned()),
        };
        if let Some(reason) = reason {
            if self.issuer_lacks_key(slot) {
                return Err("It must be issued, but its CA is given without a private_key. Add that key.".into());
            }
            self.reasons.extend(old_chain.map(|_| format!("{slot}: {reason}")));
            self.work.insert(slot.clone(), if key.is_some() { Work::Sign } else { Work::NewKey });
        }
        self.tree.slots.insert(slot.clone(), settings);
        Ok(())
    }

    /// Whether `certificate` would no longer verify under its CA. The CA has been decided on already.
    fn issuer_changes(&self, slot: &Slot, certificate: &Certificate, wanted: &Tree) -> bool {
        let Some(issuer) = slot.issuer() else { return false };
        let Some(ca) = self.tree.slots[&issuer].chain() else { return true };
        let gets_new_key_or_name = match self.work.get(&issuer) {
            Some(Work::NewKey) => true,
            Some(Work::Sign) => {
                wanted.order(&issuer).is_ok_and(|spec| !spec.profile.has_same_subject(&ca.first().profile))
            }
            None => false,
        };
        gets_new_key_or_name || !ca.iter().any(|ca| certificate.signed_by(ca))
    }

    fn issuer_lacks_key(&self, slot: &Slot) -> bool {
        slot.issuer()
            .is_some_and(|issuer| !self.work.contains_key(&issuer) && self.tree.slots[&issuer].private_key.is_none())
    }

    /// `wanted` is the tree that was planned from.
    pub fn carry_out(mut self, wanted: &Tree, now: Timestamp) -> Result<Tree> {
        let order = |slot: &Slot| wanted.order(slot).map_err(anyhow::Error::msg);
        let keyless: Vec<_> =
            self.work.iter().filter(|(_, work)| **work == Work::NewKey).map(|(slot, _)| slot).collect();
        let algorithms = keyless.iter().map(|slot| Ok(order(slot)?.algorithm)).collect::<Result<Vec<_>>>()?;
        for (slot, key) in keyless.into_iter().zip(generate_keys(&algorithms)?) {
            self.tree.slots.entry(slot.clone()).or_default().private_key = Some(Secret(key.pem()));
        }
        let mut issuers = BTreeMap::<Slot, Identity>::new();
        for slot in self.work.keys() {
            if let Some(issuer) = slot.issuer().filter(|issuer| !issuers.contains_key(issuer)) {
                let identity =
                    self.tree.slots[&issuer].identity().with_context(|| format!("{issuer} has no usable key"))?;
                issuers.insert(issuer, identity);
            }
            let (order, settings) = (order(slot)?, self.tree.slots.entry(slot.clone()).or_default());
            let key = PrivateKey::parse(&settings.private_key.clone().unwrap_or_default().0)?;
            let previous = settings.chain();
            let issuer = slot.issuer().map(|issuer| &issuers[&issuer]);
            let signed = issue(
                &order.profile,
                &key,
                issuer,
                previous.as_ref().map(Chain::first),
                (now, order.lifetime.validity),
            );
            settings.x509_certificate = Some(signed.with_context(|| format!("cannot issue {slot}"))?.pem());
            settings.public_key.get_or_insert_with(|| key.public_pem());
        }
        Ok(self.tree)
    }
}

/// A difference from the settings counts only if the setting was edited, so that an imported certificate is kept.
fn reason_to_sign(
    current: &Certificate,
    spec: &CertificateSpec,
    old: Option<&CertificateSpec>,
    issuer_changed: bool,
    now: Timestamp,
) -> Option<String> {
    let profile_changed = old.is_none_or(|old| old.profile != spec.profile) && current.profile != spec.profile;
    let validity_changed =
        old.is_none_or(|old| old.lifetime.validity != spec.lifetime.validity) && !spec.lifetime.fits(current);
    if issuer_changed {
        Some("its CA changes".into())
    } else if profile_changed || validity_changed {
        Some("its settings changed".into())
    } else if current.is_not_yet_valid(now) {
        Some(format!("it is not valid before {}", rfc3339(current.not_before)))
    } else {
        spec.lifetime.due(current, now).then(|| format!("it expires on {}", rfc3339(current.not_after)))
    }
}

/// Spreads the work over all cores, because one RSA key takes tens of milliseconds.
fn generate_keys(algorithms: &[Algorithm]) -> Result<Vec<PrivateKey>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let keys: Vec<OnceLock<Result<PrivateKey>>> = algorithms.iter().map(|_| OnceLock::new()).collect();
    // The time for one RSA key varies widely, so each thread takes the next key when it is free.
    let next = AtomicUsize::new(0);
    let generate_until_done = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(algorithm) = algorithms.get(index) else { break };
            keys[index].get_or_init(|| PrivateKey::generate(*algorithm));
        }
    };
    thread::scope(|scope| {
        for _ in 0..cores.min(algorithms.len()) {
            scope.spawn(generate_until_done);
        }
    });
    keys.into_iter().map(|key| key.into_inner().context("a key was not generated")?).collect()
}
