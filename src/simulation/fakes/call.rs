//! The way of every call from the provider to a host: it takes time, may be disturbed, and is checked.

use super::FakeEnv;
use crate::simulation::process::{Disturbance, Moment};
use crate::simulation::world::{Condition, HostNumber, World, address};
use crate::ssh::HostError;
use crate::support::lock;
use anyhow::Result;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// How long SSH takes to give up on a host that does not answer.
const SSH_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than a step may go on after Ctrl-C.
const STALL: Duration = Duration::from_secs(7);

/// What a call may change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    None,
    /// It changes nothing, and begins an inventory.
    ListContainers,
    /// Images, leases and helper containers.
    Minor,
    Files,
    /// A member's container, or the member list.
    Members,
}

impl FakeEnv {
    pub(super) async fn call<T>(
        &self,
        host: HostNumber,
        (effect, name): (Effect, &'static str),
        action: impl FnOnce(&mut World) -> Result<T>,
    ) -> Result<T> {
        let is_side_effect = !matches!(effect, Effect::None | Effect::ListContainers);
        let latency = self.simulation.lock().begin_call(&self.process);
        sleep(latency).await;
        self.disturb(Moment::Before).await;
        self.reach_host(host).await?;
        let outcome = self.simulation.lock().carry_out(self.run, host, (effect, name), action);
        if is_side_effect && self.disturb(Moment::After(name)).await {
            return Err(HostError::Unreachable(format!("{} broke off", address(host))).into());
        }
        outcome
    }

    /// Gives whether the reply to the call is lost.
    async fn disturb(&self, moment: Moment) -> bool {
        let mut is_reply_lost = false;
        self.process.until_running().await;
        for disturbance in self.process.take_due(moment) {
            self.simulation.lock().note_disturbance(&self.process, &disturbance);
            match disturbance {
                Disturbance::LoseReply => is_reply_lost = true,
                Disturbance::Stall => sleep(STALL).await,
                Disturbance::Fault(fault) => self.simulation.lock().suffer(fault),
                signal => self.process.signal(&signal),
            }
        }
        self.process.until_running().await;
        lock(&self.process.progress).has_lost_a_reply |= is_reply_lost;
        is_reply_lost
    }

    async fn reach_host(&self, host: HostNumber) -> Result<()> {
        let condition = self.simulation.lock().world.hosts[&host].condition;
        if condition == Condition::Up {
            lock(&self.process.unreachable_since).remove(&host);
            return Ok(());
        }
        lock(&self.process.unreachable_since).entry(host).or_insert_with(Instant::now);
        if condition != Condition::SshDown {
            sleep(SSH_TIMEOUT).await;
        }
        Err(HostError::Unreachable(format!("{} cannot be reached", address(host))).into())
    }
}
