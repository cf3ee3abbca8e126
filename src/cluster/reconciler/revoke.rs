//! Revokes client certificates.

use super::{Reconciler, interrupt};
use crate::cluster::planner::{Goal, revocation, teardown};
use crate::support::{Timestamp, UserError, join};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::time::Duration;

/// `certificates` says, by serial number, when each expires.
///
/// It succeeds once the record has them, even if a member cannot follow yet. Terraform would otherwise skip the
/// cluster's own update, which is what repairs that member.
pub async fn revoke(run: &mut Reconciler, certificates: &BTreeMap<String, Timestamp>, limit: Duration) -> Result<()> {
    let work = async |run: &mut Reconciler| {
        let inventory = run.take_inventory().await?;
        if teardown::has_ended(&run.observer.actor, &inventory) {
            return Ok(());
        }
        let detail = format!(
            "No host of the cluster can be reached. To restore it onto other hosts, apply the cluster alone first, \
             with -target. If it is gone for good, use terraform state rm.{}",
            inventory.connection_errors()
        );
        ensure!(!inventory.inspections.is_empty(), UserError::new("The certificate cannot be revoked", detail));
        let (inventory, now) = (run.take_locked_inventory().await?, run.observer.env.now());
        run.lock.raise_fence(&inventory).await?;
        run.lock.update_record(&inventory, |record| revocation::add_to(record, certificates, now)).await?;
        let cause = match run.converge(Goal::Revocation).await {
            Err(error) if run.interruption.stop.is_cancelled() => return Err(error),
            outcome => outcome.err().map(|error| format!("\n\n{error:#}")).unwrap_or_default(),
        };
        let with_other_lists = run.last.iter().flat_map(revocation::members_with_other_lists).collect::<Vec<_>>();
        if !with_other_lists.is_empty() {
            let (members, serials) = (join(with_other_lists, ", "), join(certificates.keys(), ", "));
            let detail = format!(
                "{members} read a client-crl-file that the provider does not write. Add these serial numbers to it: {serials}."
            );
            run.warn("A certificate must be added to your own revocation list", detail);
        }
        let behind = run.last.iter().flat_map(|last| revocation::members_behind(&last.observation)).collect::<Vec<_>>();
        if !behind.is_empty() {
            let detail = format!(
                "{} may still admit it. The next plan shows the steps that are left.{cause}",
                join(behind, ", ")
            );
            run.warn("A revoked certificate is not rejected everywhere yet", detail);
        }
        Ok(())
    };
    let outcome = interrupt::within(run, limit, work).await;
    run.lock.release().await;
    outcome
}
