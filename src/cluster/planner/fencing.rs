//! Decides what the fences on the hosts mean for a run that has raised its own.

use super::inspection::Inspection;
use super::inventory::Inventory;
use super::ownership;
use crate::cluster::record::Fence;
use crate::cluster::rule::Rule;

/// Whether a newer run has begun. Its record shows that too, in case this run has written over its fence.
pub fn is_superseded(own: &Fence, inventory: &Inventory) -> bool {
    let mut records = inventory.inspections.values().filter_map(Inspection::record);
    let has_newer_record =
        records.any(|record| record.incarnation == own.incarnation && record.generation > own.generation);
    (has_newer_record
        || ownership::has_lost_hosts_to_another_create(inventory)
        || inventory.fences.iter().any(|fence| fence.supersedes(own)))
        && Rule::NewerFenceStopsTheRun.holds()
}

/// Whether a member's host has the fence of an earlier run. That run may have written it late, and still be at work, so
/// the fence must be raised again.
pub fn is_overwritten(own: &Fence, inventory: &Inventory) -> bool {
    let is_member = |inspection: &&Inspection| {
        inspection.container.is_some() && inventory.record.entry(&inspection.entry.key).is_some()
    };
    let mut fences =
        inventory.inspections.values().filter(is_member).filter_map(|inspection| inspection.files.fence.as_ref());
    fences.any(|fence| fence.incarnation == own.incarnation && fence != own)
}
