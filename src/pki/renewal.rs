//! Decides which certificates of a tree must be issued, and issues them.

use super::tree::{Order, Slot, Tree};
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
    /// On the key that it has, since a key file and a certificate file cannot change at once.
    Sign,
}

/// The wanted tree, filled with all that can be kept, and what is left to do.
pub struct Renewal {
    pub tree: Tree,
    pub work: BTreeMap<Slot, Work>,
    /// Why certificates that exist are issued again.
    pub reasons: Vec<String>,
    /// Certificates from the configuration that are near their end.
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

    fn decide(&mut self, slot: &Slot, wanted: &Tree, prior: &Tree, now: Timestamp) -> Result<(), String> {
        let order = wanted.order(slot)?;
        let mut node = wanted.slots.get(slot).cloned().unwrap_or_default();
        if let Some(given) = &node.x509_certificate {
            let chain = Chain::parse(given).map_err(|error| format!("The certificate {error}"))?;
            if order.lifetime.due(chain.first(), now) {
                self.expiring.push((slot.clone(), chain.first().not_after));
            }
            self.tree.slots.insert(slot.clone(), node);
            return Ok(());
        }
        let issuer = slot.issuer().map(|issuer| (self.work.get(&issuer), self.tree.slots[&issuer].clone()));
        let old = prior.slots.get(slot).cloned().unwrap_or_default();
        let old_order = prior.order(slot).ok();
        let old_key = old.private_key.as_ref().and_then(|key| PrivateKey::parse(&key.0).ok());
        let key = match &node.private_key {
            Some(given) => Some(PrivateKey::parse(&given.0).map_err(|error| format!("The private key {error}"))?),
            None => old_key.clone().filter(|key| {
                key.algorithm() == Some(order.algorithm)
                    || old_order.as_ref().is_some_and(|old| old.algorithm == order.algorithm)
            }),
        };
        if key.is_some() && key == old_key {
            node.private_key = node.private_key.or(old.private_key);
            node.public_key = node.public_key.or(old.public_key);
        }
        let chain = old.x509_certificate.as_ref().and_then(|text| Chain::parse(text).ok());
        let reason = match (&key, &chain) {
            (Some(key), Some(chain)) if chain.first().belongs_to(key) => {
                let issuer_changed = issuer.as_ref().is_some_and(|(work, settings)| {
                    let current = settings.x509_certificate.as_ref().and_then(|text| Chain::parse(text).ok());
                    let renamed = |ca: &Chain| {
                        let order = slot.issuer().and_then(|issuer| wanted.order(&issuer).ok());
                        work.is_some() && order.is_some_and(|order| !same_subject(&order, ca.first()))
                    };
                    *work == Some(&Work::NewKey)
                        || current.is_none_or(|ca| renamed(&ca) || !ca.iter().any(|ca| chain.first().signed_by(ca)))
                });
                let excluded = |name: &String| !wanted.issuer_permits(slot, name) && !order.profile.has_name(name);
                let constrained = chain.first().names().find(excluded).map(|name| format!("its CA excludes {name}"));
                reason_to_sign(chain.first(), &order, old_order.as_ref(), issuer_changed, now).or(constrained)
            }
            _ => Some("its key changes".to_owned()),
        };
        // A certificate that is signed again stays for now: its successor takes over its subject and key ID.
        if key.as_ref().zip(chain.as_ref()).is_some_and(|(key, chain)| chain.first().belongs_to(key)) {
            node.x509_certificate = old.x509_certificate;
        }
        if let Some(reason) = reason {
            if issuer.is_some_and(|(work, settings)| work.is_none() && settings.private_key.is_none()) {
                return Err("It must be issued, but its CA is given without a private_key. Add that key.".into());
            }
            self.reasons.extend(chain.map(|_| format!("{slot}: {reason}")));
            self.work.insert(slot.clone(), if key.is_some() { Work::Sign } else { Work::NewKey });
        }
        self.tree.slots.insert(slot.clone(), node);
        Ok(())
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
            let (order, node) = (order(slot)?, self.tree.slots.entry(slot.clone()).or_default());
            let key = PrivateKey::parse(&node.private_key.clone().unwrap_or_default().0)?;
            let previous = node.x509_certificate.as_ref().and_then(|text| Chain::parse(text).ok());
            let issuer = slot.issuer().map(|issuer| &issuers[&issuer]);
            let signed = issue(
                &order.profile,
                &key,
                issuer,
                previous.as_ref().map(Chain::first),
                (now, order.lifetime.validity),
            );
            node.x509_certificate = Some(signed.with_context(|| format!("cannot issue {slot}"))?.pem());
            node.public_key.get_or_insert_with(|| key.public_pem());
        }
        Ok(self.tree)
    }
}

fn same_subject(order: &Order, certificate: &Certificate) -> bool {
    let (wanted, found) = (&order.profile, &certificate.profile);
    wanted.common_name == found.common_name && wanted.organization == found.organization
}

/// Only a setting that was edited counts, so that a certificate from elsewhere is kept as it came.
fn reason_to_sign(
    found: &Certificate,
    order: &Order,
    old: Option<&Order>,
    issuer_changed: bool,
    now: Timestamp,
) -> Option<String> {
    let renamed = old.is_none_or(|old| old.profile != order.profile) && found.profile != order.profile;
    let retimed = old.is_none_or(|old| old.lifetime.validity != order.lifetime.validity) && !order.lifetime.fits(found);
    if issuer_changed {
        Some("its CA changes".into())
    } else if renamed || retimed {
        Some("its settings changed".into())
    } else if found.is_not_yet_valid(now) {
        Some(format!("it is not valid before {}", rfc3339(found.not_before)))
    } else {
        order.lifetime.due(found, now).then(|| format!("it ends on {}", rfc3339(found.not_after)))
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
