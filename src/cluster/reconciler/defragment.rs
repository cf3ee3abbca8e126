//! Gives a database's free pages back: one member at a time, the leader last, and only while all are healthy.

use super::Engine;
use crate::cluster::planner::Step;
use crate::cluster::planner::observation::Observation;
use crate::etcd::{Peer, explain};
use anyhow::{Context, Result};
use std::time::Duration;

impl Engine {
    /// A member answers nobody meanwhile, so the others must make a quorum, unless there are too few for that ever.
    pub fn next_to_defragment(seen: &Observation, least_free_bytes: i64) -> Option<&Peer> {
        let mostly_free = |peer: &&Peer| {
            seen.pulse_of(peer)
                .is_some_and(|pulse| pulse.db_size - pulse.db_in_use >= least_free_bytes.max(pulse.db_in_use))
        };
        let all_serve = seen.voters().all(|peer| seen.serves(peer));
        seen.voters().filter(|_| all_serve).filter(mostly_free).min_by_key(|peer| seen.leader() == Some(peer))
    }

    /// Does one member, if any is due.
    pub async fn defragment(&mut self, least_free_bytes: i64) -> Result<()> {
        let work = async |engine: &mut Self| {
            let survey = loop {
                let survey = engine.look().await?;
                if engine.may_proceed(&survey).await? && engine.take_turn(&survey).await? {
                    break survey;
                }
            };
            let Some(peer) = Self::next_to_defragment(&survey.seen, least_free_bytes) else { return Ok(()) };
            if let Some(heir) =
                survey.seen.voters().find(|other| other.id != peer.id).filter(|_| survey.seen.leader() == Some(peer))
            {
                engine
                    .execute(&survey, &[Step::MoveLeader { from: peer.clone(), to: heir.clone() }])
                    .await?
                    .map_or(Ok(()), Err)?;
            }
            tracing::info!("{}: defragment {}", engine.actor().spec.name, peer.label());
            survey
                .connection(peer)
                .context("the member stopped serving")?
                .client
                .defragment()
                .await
                .map(drop)
                .map_err(explain)
        };
        let outcome = self.within(Duration::from_secs(1800), work).await;
        self.turn.release().await;
        outcome
    }
}
