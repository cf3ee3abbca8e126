//! Plays a story: a series of commands and faults, against the shipped observer, planner and reconciler.

use super::config::Config;
use super::faults::Fault;
use super::process::{Disturbance, Process, When};
use super::shared::Simulation;
use super::state::State;
use super::terraform::{Action, Terraform};
use super::world::Environment;
use super::{checker, ending, step_log};
use crate::cluster::rule::{Rule, WAIVED};
use crate::support::{UserError, lock};
use anyhow::Result;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

const SUPERVISOR_INTERVAL: Duration = Duration::from_secs(3);
/// Longer than the lease lives.
const FREEZE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Story {
    pub environment: Environment,
    pub events: Vec<Event>,
    /// For the latencies.
    pub seed: u64,
}

#[derive(Clone)]
pub enum Event {
    Run(Command),
    Suffer(Fault),
    /// Adds one to `World::snapshots`, if the cluster serves. The first is number 0.
    TakeSnapshot,
    PassDays(u64),
    /// As if Terraform had been killed just before it saved the state of an update.
    DropLastState,
    /// One round, with the state as it was so many commands ago.
    Supervise {
        commands_ago: usize,
    },
}

#[derive(Clone)]
pub struct Command {
    pub config: Config,
    pub action: Action,
    pub state: WhichState,
    pub disturbances: Vec<(When, Disturbance)>,
    /// A supervisor is at work meanwhile, with the state from before this command.
    pub is_supervised: bool,
    /// Another command, which runs from the same state while this one is frozen.
    pub while_frozen: Option<Box<Command>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhichState {
    Newest,
    /// As it was before the previous command.
    Previous,
    /// The state is found again afterwards, unless the command has saved a new one.
    Lost,
}

impl Command {
    pub fn new(action: Action, config: Config) -> Self {
        Self {
            config,
            action,
            state: WhichState::Newest,
            disturbances: vec![],
            is_supervised: false,
            while_frozen: None,
        }
    }

    pub fn with(mut self, when: When, disturbance: Disturbance) -> Self {
        self.disturbances.push((when, disturbance));
        self
    }
}

pub struct Played {
    pub transcript: String,
    pub violation: Option<String>,
    /// One for each event.
    pub runs: Vec<RunSummary>,
}

#[derive(Default)]
pub struct RunSummary {
    pub side_effects: usize,
    pub has_failed: bool,
}

impl Story {
    /// `waived` is a safety rule to take out.
    pub fn play(&self, waived: Option<Rule>) -> Played {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        step_log::begin();
        WAIVED.set(waived);
        let played = runtime.block_on(async {
            let simulation = Simulation::new(self.environment, self.seed);
            let mut player =
                Player { simulation, states: vec![State::default()], config: None, last_run: RunSummary::default() };
            let mut runs = vec![];
            for event in &self.events {
                player.play(event).await;
                runs.push(std::mem::take(&mut player.last_run));
            }
            ending::converge(&mut player).await;
            let shared = &mut *player.simulation.lock();
            Played {
                transcript: std::mem::take(&mut shared.transcript),
                violation: shared.checker.violation.take(),
                runs,
            }
        });
        WAIVED.set(None);
        played
    }
}

pub struct Player {
    pub simulation: Simulation,
    /// After each command, the newest last.
    pub states: Vec<State>,
    /// Of the last command.
    pub config: Option<Config>,
    last_run: RunSummary,
}

impl Player {
    pub fn has_failed(&self) -> bool {
        self.simulation.lock().checker.violation.is_some()
    }

    pub fn state(&self, commands_ago: usize) -> &State {
        &self.states[self.states.len().saturating_sub(1 + commands_ago)]
    }

    pub async fn play(&mut self, event: &Event) {
        if self.has_failed() {
            return;
        }
        match event {
            Event::Run(command) => drop(self.run(command).await),
            Event::Suffer(fault) => self.simulation.lock().suffer(*fault),
            Event::TakeSnapshot => {
                let shared = &mut *self.simulation.lock();
                let state = checker::newest_state(&shared.world, shared.checker.clients.cluster).cloned();
                shared.world.snapshots.extend(state);
            }
            Event::PassDays(days) => {
                let mut shared = self.simulation.lock();
                shared.say(format_args!("! {days} days pass"));
                shared.skip(Duration::from_secs(days * 86_400));
            }
            Event::DropLastState if self.state(1).incarnation() != self.state(0).incarnation() => {}
            Event::DropLastState => {
                self.simulation.lock().say("! the state is not saved");
                self.states.pop();
            }
            Event::Supervise { commands_ago } => {
                let age = if *commands_ago == 0 { "" } else { ", with an old state" };
                self.simulation.lock().say(format_args!("\nsupervise{age}"));
                let outcome = self.supervise(self.state(*commands_ago), &CancellationToken::new()).await;
                self.report(outcome.as_ref());
            }
        }
        sleep(Duration::from_secs(1)).await;
        let shared = &mut *self.simulation.lock();
        shared.checker.run_clients(&mut shared.world);
    }

    /// None if the command was killed.
    pub async fn run(&mut self, command: &Command) -> Option<Result<()>> {
        let before = match command.state {
            WhichState::Newest => self.state(0).clone(),
            WhichState::Previous => self.state(1).clone(),
            WhichState::Lost => State::default(),
        };
        let (process, has_ended) = (Process::new(&command.disturbances, None), CancellationToken::new());
        let first = async {
            let result = self.run_terraform(command, &process, &before, command.state == WhichState::Newest).await;
            has_ended.cancel();
            result
        };
        let second = async {
            let mut saved = None;
            while has_ended.run_until_cancelled(process.until_frozen()).await.is_some() {
                sleep(FREEZE).await;
                if let Some(other) = &command.while_frozen {
                    let other_process = Process::new(&other.disturbances, Some(process.clone()));
                    saved = Some(self.run_terraform(other, &other_process, &before, false).await.0);
                }
                process.thaw();
            }
            saved
        };
        let supervisor = async {
            while command.is_supervised && has_ended.run_until_cancelled(sleep(SUPERVISOR_INTERVAL)).await.is_some() {
                self.supervise(self.state(0), &has_ended).await;
            }
        };
        let ((first, outcome), second, ()) = tokio::join!(first, second, supervisor);
        let last_saved = second.filter(|second| second.saved > first.saved).unwrap_or(first);
        let is_found_again = command.state != WhichState::Newest && !matches!(outcome, Some(Ok(())));
        self.states.push(if is_found_again { self.state(0).clone() } else { last_saved });
        self.config = Some(command.config.clone());
        self.last_run =
            RunSummary { side_effects: lock(&process.progress).effects, has_failed: matches!(outcome, Some(Err(_))) };
        outcome
    }

    async fn run_terraform(
        &self,
        command: &Command,
        process: &Arc<Process>,
        state: &State,
        has_newest_state: bool,
    ) -> (State, Option<Result<()>>) {
        let Command { config, action, .. } = command;
        let checks_forecast = {
            let mut shared = self.simulation.lock();
            let which_state = if command.state == WhichState::Newest {
                String::new()
            } else {
                format!(", state {:?}", command.state)
            };
            let supervisor = if command.is_supervised { ", supervised" } else { "" };
            if *action != Action::ExpectNoChanges {
                shared.say(format_args!("\n{action:?}{which_state}{supervisor}: {config}"));
            }
            has_newest_state
                && !matches!(action, Action::RevokeAndApply(_))
                && command.disturbances.is_empty()
                && !command.is_supervised
                && ending::is_predictable(&shared, config)
        };
        let state = RefCell::new(state.clone());
        let has_newest_state = has_newest_state && command.while_frozen.is_none();
        let terraform = Terraform {
            simulation: &self.simulation,
            process,
            config,
            action: *action,
            state: &state,
            has_newest_state,
            checks_forecast,
        };
        let outcome = process.run(Box::pin(terraform.run())).await;
        process.end();
        self.simulation.lock().collect_steps(process);
        if *action != Action::ExpectNoChanges {
            self.report(outcome.as_ref());
        }
        (state.into_inner(), outcome)
    }

    async fn supervise(&self, state: &State, stop: &CancellationToken) -> Option<Result<()>> {
        let (process, state) = (Process::new(&[], None), RefCell::new(state.clone()));
        let terraform = Terraform {
            simulation: &self.simulation,
            process: &process,
            config: self.config.as_ref()?,
            action: Action::Apply,
            state: &state,
            has_newest_state: false,
            checks_forecast: false,
        };
        let mut round = Box::pin(terraform.supervise());
        let outcome = match stop.run_until_cancelled(&mut round).await {
            Some(outcome) => outcome,
            None => {
                process.stop.cancel();
                round.await
            }
        };
        process.end();
        Some(outcome)
    }

    /// Details hold random names, so only a trace has them.
    fn report(&self, outcome: Option<&Result<()>>) {
        let mut shared = self.simulation.lock();
        match outcome {
            None => shared.say("killed"),
            Some(Ok(())) => shared.say("done"),
            Some(Err(error)) => {
                let summary = error.downcast_ref::<UserError>().map_or("The change failed", |error| error.summary);
                let detail = if shared.is_traced { format!(": {error:#}") } else { String::new() };
                shared.say(format_args!("error: {summary}{detail}"));
            }
        }
    }
}
