//! The provider's own commands, which work from a state and do not change it. They follow `src/cli`.

use super::checker::Operation;
use super::state::State;
use super::terraform::{TIME_LIMIT, Terraform};
use super::world::{Condition, HostNumber, address};
use crate::cluster::Actor;
use crate::cluster::config::{MemberKey, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::planner;
use crate::cluster::planner::defragment::Defragment;
use crate::cluster::planner::preconditions::Mode;
use crate::cluster::reconciler::defragment::defragment;
use crate::cluster::reconciler::{Reconciler, drain};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

const RESUME_TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Chore {
    Drain(HostNumber),
    Resume(HostNumber),
    Defragment,
    /// One round, which can be disturbed.
    Supervise,
}

impl Terraform<'_> {
    pub async fn operate(&self, chore: Chore) -> Result<()> {
        let spec = self.state.borrow().cluster.as_ref().context("the state has no cluster")?.spec.clone();
        match chore {
            Chore::Drain(host) => self.drain(&spec, host).await,
            Chore::Resume(host) => self.resume(&spec, host).await,
            Chore::Supervise => self.supervise().await,
            Chore::Defragment => {
                self.maintain(&spec, async |run| defragment(run, Defragment::EveryMember).await).await.map(drop)
            }
        }
    }

    async fn drain(&self, spec: &Spec, host: HostNumber) -> Result<()> {
        self.simulation.lock().checker.may_be_drained.insert(host);
        self.simulation.lock().checker.has_had_drain = true;
        let work = async |run: &mut Reconciler| {
            let members = members_on(run, host).await?;
            drain::drain(run, &members, TIME_LIMIT).await
        };
        self.maintain(spec, work).await?;
        let shared = &mut *self.simulation.lock();
        shared.checker.note_drained(host, &shared.world);
        Ok(())
    }

    async fn resume(&self, spec: &Spec, host: HostNumber) -> Result<()> {
        self.simulation.lock().checker.drained.remove(&host);
        let work = async |run: &mut Reconciler| {
            let members = members_on(run, host).await?;
            drain::lift(run, &members, TIME_LIMIT).await.map(|()| members)
        };
        let members = self.maintain(spec, work).await?;
        // A drain that was killed may have reached only a host that is away.
        if self.simulation.lock().world.hosts.values().all(|host| host.condition == Condition::Up) {
            self.simulation.lock().checker.may_be_drained.remove(&host);
        }
        let repairer = |(actor, mode)| {
            let env = self.begin(Operation::Repair(self.state.borrow().saved), &actor);
            (Arc::new(Observer::new(Arc::new(env), actor)), mode)
        };
        let resources: Vec<_> = self.resources_to_repair().into_iter().map(repairer).collect();
        drain::start(&resources, &members, RESUME_TIME_LIMIT, &self.process.stop).await
    }

    /// Runs `work` on the members of every resource.
    pub async fn maintain<T>(&self, spec: &Spec, work: impl AsyncFnOnce(&mut Reconciler) -> Result<T>) -> Result<T> {
        self.run_as(Operation::Maintenance, (Actor::for_maintenance(spec), Mode::Maintenance), work).await
    }

    /// One round of the supervisor over the resources of the state.
    pub async fn supervise(&self) -> Result<()> {
        let (operation, mut outcomes) = (Operation::Repair(self.state.borrow().saved), vec![]);
        for resource in self.resources_to_repair() {
            outcomes.push(self.run_as(operation, resource, async |run| run.update(None, TIME_LIMIT).await).await);
        }
        outcomes.into_iter().collect()
    }

    fn resources_to_repair(&self) -> Vec<(Actor, Mode)> {
        let State { cluster: Some(cluster), members, .. } = &*self.state.borrow() else { return vec![] };
        let mode = |applied| Mode::Repair { applied, cluster_applied: cluster.private.applied };
        let own = Actor::as_applied(&cluster.spec).remembering(cluster.private.record.as_ref());
        let others = members.values().map(|member| (member.member_actor(), mode(member.private.applied)));
        [(own, mode(cluster.private.applied))].into_iter().chain(others).collect()
    }

    async fn run_as<T>(
        &self,
        operation: Operation,
        (actor, mode): (Actor, Mode),
        work: impl AsyncFnOnce(&mut Reconciler) -> Result<T>,
    ) -> Result<T> {
        let env = self.begin(operation, &actor);
        let observer = Arc::new(Observer::new(Arc::new(env.clone()), actor));
        let outcome = work(&mut Reconciler::with_observer(observer, mode, &self.process.stop)).await;
        let shared = &mut *self.simulation.lock();
        shared.collect_steps(self.process);
        shared.checker.end_run(env.run, outcome.as_ref().err(), &mut shared.world);
        outcome
    }
}

async fn members_on(run: &Reconciler, host: HostNumber) -> Result<BTreeSet<MemberKey>> {
    let record = run.observer.take_steady_inventory().await?.record;
    let host_ids = planner::drain::hosts_named(record.entries.iter(), &address(host)).map_err(anyhow::Error::msg)?;
    Ok(planner::drain::members_on(&record, &host_ids))
}
