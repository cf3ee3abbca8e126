//! Drives the planner as the engine does, with or without bad luck, and writes down what happens.

use super::checker;
use super::model::{Config, Failure, HOSTS, Host, Place, World};
use crate::cluster::planner::rule::Rule;
use crate::cluster::planner::{Decision, History, Step, notes, plan};
use crate::support::join;
use anyhow::Result;
use fastrand::Rng;

/// Looks at which a wait is given up, and after which an apply is taken never to end.
const PATIENCE: usize = 8;
const MOST_LOOKS: usize = 1500;

/// Mishaps during an apply, lost replies, answers that come too late, and crashes.
pub struct Chaos(pub Rng);

pub struct Run {
    pub world: World,
    /// What Terraform's state has.
    pub settled: Config,
    pub transcript: String,
    /// The apply is killed once it has done so many steps.
    pub kill_after: Option<usize>,
    waived: Option<Rule>,
}

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    HostDies,
    HostLocksUsOut,
    HostReturns,
    ContainerStopped,
    ContainerRemoved,
    DataWiped,
    DataDamaged,
    DiskUnmounted,
    CertificateDeleted,
    RemovedWithEtcdctl,
}

impl Run {
    pub fn new(world: World, settled: Config, waived: Option<Rule>) -> Self {
        Self { transcript: format!("running: {}\n", describe(&settled)), world, settled, kill_after: None, waived }
    }

    fn say(&mut self, line: impl std::fmt::Display) {
        self.transcript += &format!("{line}\n");
    }

    pub fn mishap(&mut self, random: &mut Rng) {
        use Mishap::*;
        let kinds = [
            HostDies,
            HostLocksUsOut,
            HostReturns,
            HostReturns,
            ContainerStopped,
            ContainerRemoved,
            DataWiped,
            DataDamaged,
            DiskUnmounted,
            CertificateDeleted,
            RemovedWithEtcdctl,
        ];
        let elsewhere = Place { name: 0, host: random.u8(1..=HOSTS), directory: 0 };
        let place = random
            .choice(self.world.members.iter().map(|member| member.place).chain([elsewhere]).collect::<Vec<_>>())
            .unwrap();
        self.suffer(kinds[random.usize(..kinds.len())], place);
    }

    pub fn suffer(&mut self, mishap: Mishap, place: Place) {
        self.say(format!("! {mishap:?}: m{} on h{}", place.name, place.host));
        let world = &mut self.world;
        let node = world.nodes.entry(place).or_default();
        match mishap {
            Mishap::HostDies => drop(world.hosts.insert(place.host, Host::Dead)),
            Mishap::HostLocksUsOut => drop(world.hosts.insert(place.host, Host::Locked)),
            Mishap::HostReturns => drop(world.hosts.insert(place.host, Host::Up)),
            Mishap::ContainerStopped => world.stop(&place.key()),
            Mishap::ContainerRemoved => node.container = None,
            Mishap::DataWiped => (node.data, node.damaged) = (None, false),
            Mishap::DataDamaged => {
                node.damaged = node.data.is_some();
                world.start(place);
            }
            Mishap::DiskUnmounted => {
                node.unmounted = node.data.is_some();
                world.stop(&place.key());
            }
            Mishap::CertificateDeleted => node.leaf = None,
            Mishap::RemovedWithEtcdctl if world.voters().count() > 2 && world.leader.is_some() => {
                world.members.retain(|member| member.place != place)
            }
            Mishap::RemovedWithEtcdctl => {}
        }
        self.world.tick();
    }

    /// The last verdict, or None if the apply failed in a step or was killed. An error is a broken promise.
    pub fn apply(&mut self, config: &Config, mut chaos: Option<Chaos>) -> Result<Option<Decision>, String> {
        self.say(format!("\napply: {}", describe(config)));
        let (desired, mut history) = (config.desired(&self.settled), History::default());
        crate::cluster::planner::rule::WAIVED.set(self.waived);
        let (mut waited, mut done) = (0, 0);
        for _ in 0..MOST_LOOKS {
            let mut unlucky = |odds: u8| chaos.as_mut().is_some_and(|Chaos(random)| random.u8(..odds) == 0);
            self.world.tick();
            let mut seen = self.world.observe(&desired);
            seen.statuses.retain(|_, _| !unlucky(60));
            let steps = match plan(&desired, &seen, &history) {
                Decision::Do(steps) => steps,
                Decision::Wait(wait) => {
                    waited += 1;
                    if waited % PATIENCE == 0 {
                        self.say(format!("  give up waiting for {wait}"));
                        history.gave_up(wait);
                    }
                    continue;
                }
                Decision::Refuse(refusal) => {
                    self.say(format!("refused: {refusal}"));
                    return Ok(Some(Decision::Refuse(refusal)));
                }
                Decision::Done => {
                    notes(&desired, &seen).iter().for_each(|note| self.say(format!("warning: {note}")));
                    self.say("done");
                    self.settled = config.clone();
                    return Ok(Some(Decision::Done));
                }
            };
            for step in &steps {
                self.say(format!("  {step}"));
                checker::step(&self.world, &desired, step)?;
                let mut unlucky = |odds: u8| chaos.as_mut().is_some_and(|Chaos(random)| random.u8(..odds) == 0);
                let (overtaken, vigilant, reply_lost, killed_within) =
                    (unlucky(40), !unlucky(2), unlucky(10), unlucky(30));
                done += 1;
                let killed = unlucky(25) || self.kill_after.take_if(|after| *after == done).is_some();
                if let Some(Chaos(random)) = chaos.as_mut().filter(|_| overtaken && steps.len() == 1) {
                    self.mishap(random);
                }
                if let (Step::Restart { member_key, .. }, true) = (step, killed_within) {
                    self.world.stop(member_key);
                    self.say("killed in that step");
                    return Ok(None);
                }
                let asks_etcd = step.key().is_none() || matches!(step, Step::AddLearner(_));
                match self.world.execute(&desired, step, vigilant) {
                    Ok(()) if reply_lost && asks_etcd => self.say("    the reply is lost"),
                    Ok(()) => {
                        history.did(step);
                        waited = 0;
                    }
                    Err(Failure::NotNow) if waited < 3 * PATIENCE => waited += 1,
                    Err(Failure::NotNow) => return Ok(None),
                    Err(Failure::Fatal(cause)) => {
                        self.say(format!("failed: {cause}"));
                        return Ok(None);
                    }
                }
                if killed {
                    self.say("killed");
                    return Ok(None);
                }
            }
        }
        Err("the loop does not end".into())
    }

    pub fn is_at_rest(&self, config: &Config) -> Result<(), String> {
        let desired = config.desired(config);
        match plan(&desired, &self.world.observe(&desired), &History::default()) {
            Decision::Done => Ok(()),
            decision => Err(format!("one more pass is not idle: {decision:?}")),
        }
    }
}

fn describe(config: &Config) -> String {
    let member = |place: &Place| {
        format!("m{} on h{}{}", place.name, place.host, if place.directory == 0 { "" } else { " in another directory" })
    };
    let settings =
        if config.settings == super::model::BROKEN { "that etcd rejects".into() } else { config.settings.to_string() };
    let purge = if config.purge_data { "; purge_data" } else { "" };
    format!("{}; settings {settings}; CA {}{purge}", join(config.members.iter().map(member), ", "), config.ca)
}
