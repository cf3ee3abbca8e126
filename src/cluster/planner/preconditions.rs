//! Decides whether a run may work on the cluster at all, and what must happen before its members are planned.

use super::inspection::FileAccess;
use super::inventory::Inventory;
use super::ownership;
use crate::cluster::Actor;
use crate::cluster::config::MemberKey;
use crate::cluster::record::Entry;
use crate::cluster::record::Phase;
use crate::cluster::rule::Rule;
use crate::support::{ErrorKind, UserError};
use anyhow::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Apply,
    /// The supervisor's: it repairs what the applies of these generations left, and yields to anything newer.
    Repair {
        applied: u64,
        cluster_applied: u64,
    },
    /// It waits for the lock as an apply does, and changes nothing that a state holds.
    Maintenance,
}

impl Mode {
    pub fn reason_to_yield(self, inventory: &Inventory, actor: &Actor) -> Option<&'static str> {
        let Self::Repair { applied, cluster_applied } = self else { return None };
        let record = &inventory.record;
        let has_newer_apply = record.applied_by(&actor.owner) > applied || record.applied > cluster_applied;
        match record.phase {
            _ if ownership::is_replaced(actor, inventory) => Some("another cluster has taken its place"),
            Phase::Destroyed => Some("the cluster was destroyed"),
            Phase::Bootstrapping { .. } | Phase::StartingOnData => Some("the cluster is being created"),
            _ if record.restoring.is_some() => Some("a restore is under way"),
            _ if has_newer_apply && Rule::SupervisorYields.holds() => {
                Some("the hosts show a newer apply than this state does")
            }
            _ => None,
        }
    }
}

pub fn superseded(detail: &str) -> UserError {
    UserError::new("Another run has taken over", detail).of_kind(ErrorKind::Superseded)
}

pub enum Precondition<'a> {
    /// The hosts of these members have no image, so their files and data are unknown.
    PullImages(Vec<&'a Entry>),
    /// A restore has begun to stop the members, and can only be finished.
    FinishRestore,
}

/// None if the members can be planned.
pub fn check<'a>(mode: Mode, actor: &Actor, inventory: &'a Inventory) -> Result<Option<Precondition<'a>>, UserError> {
    if let Some(reason) = mode.reason_to_yield(inventory, actor) {
        return Err(superseded(reason));
    }
    if inventory.record.phase == Phase::Destroyed {
        let detail = "Its hosts say so, and no apply starts a destroyed cluster again. Finish with terraform destroy or \
                      -replace. Creating the same members again resumes their data.";
        return Err(UserError::new("The cluster was destroyed", detail));
    }
    if ownership::is_replaced(actor, inventory) {
        let detail = "The hosts have the record of a later cluster, so this state is out of date. Use the current \
                      state, or `terraform state rm` and import.";
        return Err(UserError::new("Another cluster runs on these hosts", detail));
    }
    if ownership::has_lost_hosts_to_another_create(inventory) {
        return Err(superseded("Another create has used these hosts meanwhile, so this one stops. Plan again."));
    }
    if mode == Mode::Maintenance && (inventory.record.phase != Phase::Live || inventory.record.restoring.is_some()) {
        return Err(UserError::new(
            "The cluster is not finished",
            "A create or a restore is under way. Finish it first, with terraform apply and -target for the cluster.",
        ));
    }
    let is_wanted = |key: &MemberKey| actor.wanted_member(key).is_some();
    if let Some((key, cause)) =
        inventory.causes.iter().find(|(key, _)| inventory.denied.contains(key) && is_wanted(key))
    {
        return Err(UserError::new("Access to a host was denied", format!("{key}: {cause}.")));
    }
    let is_needed = |key: &MemberKey| is_wanted(key) || inventory.observation.member_list.is_none();
    let without_image: Vec<_> = (inventory.inspections.iter())
        .filter(|(key, inspection)| {
            inspection.file_access == FileAccess::NoImage && is_needed(key) && actor.member(key).is_some()
        })
        .map(|(_, inspection)| &inspection.entry)
        .collect();
    if !without_image.is_empty() {
        return Ok(Some(Precondition::PullImages(without_image)));
    }
    Ok(inventory.record.restoring.is_some().then_some(Precondition::FinishRestore))
}
