//! Decides what the record says once a run's work is done.

use super::inventory::Inventory;
use super::preconditions::Mode;
use super::runtimes;
use crate::cluster::Actor;
use crate::cluster::record::{Entry, Owner, Phase, Record};

/// Whether the record must change even if the apply had no step to take. `current` gives an entry with the route and
/// host keys that the actor has now.
pub fn must_write_record(actor: &Actor, inventory: &Inventory, current: impl Fn(&Entry) -> Entry) -> bool {
    let record = &inventory.record;
    let is_outdated = |entry: &Entry| {
        let is_unannounced = record.applied_by(&entry.owner) == 0 || entry.resource_id != actor.resource_id;
        let current = current(entry);
        entry.owner != Owner::Cluster
            && (is_unannounced || current.host_keys != entry.host_keys || current.route != entry.route)
    };
    let mut own = record.entries.iter().filter(|entry| actor.owns(entry));
    actor.changes_repairs()
        || own.any(|entry| {
            entry.joining
                || is_outdated(entry)
                || runtimes::has_unused(inventory, entry)
                || inventory.is_unknown_to_the_cluster(entry)
        })
}

/// Marks the record as live, and notes what other actors need to know of the actor's members.
pub fn complete(
    record: &mut Record,
    actor: &Actor,
    mode: Mode,
    inventory: &Inventory,
    current: impl Fn(&Entry) -> Entry,
) {
    (record.phase, record.staging, record.cluster_id) = (Phase::Live, None, inventory.record.cluster_id);
    record.candidates.clear();
    record.ready_for.take_if(|_| inventory.observation.downgrade_target().is_none());
    runtimes::forget_unused(record, actor, inventory);
    let may_have_key_file =
        |entry: &Entry| match inventory.observation.member(&entry.key).map(|member| &member.host_state) {
            Some(Ok(host_state)) => host_state.key_file.as_ref().is_some_and(|file| !file.is_sealed),
            _ => true,
        };
    record.has_key_files =
        actor.spec.has_keys_on_hosts() || record.has_key_files && record.entries.iter().any(may_have_key_file);
    // Only the one that this apply added is still needed, in case its state is never saved.
    if mode == Mode::Apply && actor.owner == Owner::Cluster {
        let earlier = record.fallback_certificates.len().saturating_sub(usize::from(actor.changes_ca()));
        record.fallback_certificates.drain(..earlier);
    }
    for entry in record.entries.iter_mut().filter(|entry| actor.owns(entry)) {
        let has_container = inventory.inspections.get(&entry.key).is_some_and(|found| found.container.is_some());
        let current = current(entry);
        let docker_socket = if has_container { current.docker_socket.clone() } else { entry.docker_socket.take() };
        *entry = Entry { joining: false, docker_socket, ..current };
        if let Some(Ok(host_state)) = inventory.observation.member(&entry.key).map(|member| &member.host_state) {
            entry.trust = host_state.process.as_ref().map(|process| process.trust.clone());
            entry.peer_certificate = host_state.peer_certificate.clone();
        }
    }
}
