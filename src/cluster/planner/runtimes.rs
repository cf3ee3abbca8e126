//! Decides in which runtimes the provider looks for a member's containers.
//!
//! A container in a runtime that nobody looks at would be taken for missing. So the record names a runtime before any
//! container is made in it, and until the last is gone.

use super::inspection::Inspection;
use super::inventory::Inventory;
use crate::cluster::Actor;
use crate::cluster::config::placement::is_local;
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::record::{Entry, Record};
use crate::cluster::rule::Rule;
use crate::runtime::Runtimes;
use crate::ssh::HostError;
use crate::support::UserError;

/// The members that may get a container in a runtime that their entry lacks. `in_hand` are the members for
/// which the next steps make a container.
pub fn to_announce<'a>(actor: &'a Actor, record: &Record, in_hand: &[&MemberKey]) -> Vec<&'a Member> {
    let in_hand = in_hand.iter().filter_map(|key| actor.member(key));
    let is_new =
        |member: &&Member| record.entry(&member.key()).is_some_and(|entry| !entry.runtimes.contains(member.runtime));
    actor
        .wanted
        .iter()
        .filter(|member| record.entry(&member.key()).is_some_and(|entry| actor.owns(entry)))
        .chain(in_hand)
        .filter(is_new)
        .collect()
}

pub fn announce(record: &mut Record, members: &[&Member]) {
    for entry in &mut record.entries {
        for member in members.iter().filter(|member| member.has_key(&entry.key)) {
            match Rule::RecordNamesEveryRuntime.holds() {
                true => entry.runtimes.add(member.runtime),
                false => entry.runtimes = Runtimes::only(member.runtime),
            }
        }
    }
}

/// The runtimes that hold a container of the member. None if that is not known, or if none does.
fn in_use(inventory: &Inventory, entry: &Entry) -> Option<Runtimes> {
    let inspection = inventory.inspections.get(&entry.key).filter(|found| found.entry.runtimes == entry.runtimes)?;
    let leftovers = inspection.listed.iter().filter(|listed| inspection.leftovers.contains(&listed.id));
    let current = inspection.container.iter().map(|container| container.config.runtime);
    Runtimes::of(leftovers.map(|listed| listed.runtime).chain(current))
}

pub fn has_unused(inventory: &Inventory, entry: &Entry) -> bool {
    entry.runtimes.are_several() && in_use(inventory, entry).is_some_and(|used| used != entry.runtimes)
}

/// Takes each runtime that holds no container of a member out of that member's entry. The user may then uninstall it.
pub fn forget_unused(record: &mut Record, actor: &Actor, inventory: &Inventory) {
    for entry in record.entries.iter_mut().filter(|entry| actor.owns(entry)) {
        if let Some(used) = in_use(inventory, entry) {
            entry.runtimes = used;
        }
    }
}

/// Adds every runtime that the state or the configuration names for a member. This is for when no host has the record,
/// because nothing then shows whether a change of runtime has begun.
pub fn add_those_in_state(record: &mut Record, actor: &Actor) {
    for entry in &mut record.entries {
        actor.known().filter(|member| member.has_key(&entry.key)).for_each(|member| entry.runtimes.add(member.runtime));
    }
}

/// etcd admits a peer only if its certificate names the address that its connection comes from.
pub fn check_apparent_address(actor: &Actor, member: &Member, address: &str) -> Result<(), UserError> {
    let peers = || actor.wanted.iter().chain(actor.spec.members.values()).filter(|other| other.name != member.name);
    let lacks_it = |peer: &&Member| peer.peer.identity.as_ref().is_some_and(|own| !own.certificate().covers(address));
    let detail = if let Some(peer) = peers().find(|peer| is_local(&peer.peer.address)) {
        format!(
            "It cannot reach {} at {}. Give the members another address of this host.",
            peer.name, peer.peer.address
        )
    } else if let Some(peer) = peers().find(lacks_it) {
        format!(
            "It sees all peers as {address}, and would reject {}. Add {address} to extra_sans, or to the peer certificates.",
            peer.name
        )
    } else {
        return Ok(());
    };
    Err(UserError::new(
        "Peers would reject each other",
        format!("{} runs under rootless Docker. {detail}", member.name),
    ))
}

/// A container that one daemon lacks may well run in another. `asked` is the socket of the daemon that has answered.
pub fn check_same_docker(inspection: &Inspection, asked: Option<String>) -> Result<(), HostError> {
    let Entry { key, route, docker_socket, .. } = &inspection.entry;
    match docker_socket.as_ref().zip(asked).filter(|_| inspection.container.is_none()) {
        Some((recorded, asked)) if *recorded != asked => Err(HostError::Denied(format!(
            "the Docker on {route} that has {key} is at {recorded}, but the one at {asked} answered. Start the first, or go back \
             to its context and user. To move to the second, give the member another name"
        ))),
        _ => Ok(()),
    }
}
