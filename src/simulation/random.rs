//! Makes a story from a seed.

use super::checker::Restore;
use super::commands::Chore;
use super::config::{Config, Flags, Placement};
use super::faults::{Fault, FaultKind};
use super::process::{Disturbance, When};
use super::story::{Command, Event, Story, WhichState};
use super::terraform::Action;
use super::world::{Environment, HOSTS, HostNumber};
use crate::runtime::RuntimeKind;
use fastrand::Rng;
use std::time::Duration;

const FAULTS: [FaultKind; 23] = {
    use FaultKind::*;
    [
        PoweredOff,
        PoweredOff,
        Unplugged,
        SshDown,
        Recovered,
        Recovered,
        Recovered,
        Rebooted,
        Reinstalled,
        RebootedWithoutDataDisk,
        DiskFull,
        ReadErrors,
        ClockHoursBehind,
        ContainerStopped,
        ContainerPaused,
        ContainerRemoved,
        SingleFilesMounted,
        DataWiped,
        DataDamaged,
        ConfigDirectoryDeleted,
        CertificateDeleted,
        RemovedWithEtcdctl,
        SpaceAlarm,
    ]
};

struct Author {
    random: Rng,
    /// Set if the story varies the runtime. It has numbers of its own, so that the rest of a seed's story stays the same.
    runtimes: Option<Rng>,
    /// The same for where the keys are kept, and for `ca_generation`.
    keys: Option<Rng>,
    config: Config,
    has_member_resources: bool,
    /// etcd cannot leave 3.4 with auth on, so a story varies either the version or auth.
    varies_version: bool,
    last_restore_id: u8,
}

pub fn story(seed: u64) -> Story {
    let mut random = Rng::with_seed(seed);
    let environment = Environment {
        has_data_disks: random.bool(),
        is_behind_nat: random.u8(..8) == 0,
        connections_last: random.bool(),
        dead_hosts_are_silent: seed % 5 == 2,
        catch_up: Duration::from_millis(random.u64(..2000)),
    };
    let size = [1, 1, 2, 3, 3, 3, 3, 3, 4, 5][random.usize(..10)];
    let (has_member_resources, varies_version) = (random.u8(..5) == 0, random.u8(..4) == 0);
    let version = if varies_version { 0 } else { random.usize(1..=2) };
    let config = Config { version, purge_data: random.bool(), ..Config::on(&(1..=size).collect::<Vec<_>>()) };
    let mut runtimes = Rng::with_seed(!seed);
    let runtimes = runtimes.bool().then_some(runtimes);
    let keys = (seed >= FIRST_KEY_SEED).then(|| Rng::with_seed(seed << 32));
    let config = Config { has_keys_on_hosts: keys.is_some() && !seed.is_multiple_of(4), ..config };
    let mut author =
        Author { random, runtimes, keys, config, has_member_resources, varies_version, last_restore_id: 0 };
    author.edit_runtime(1);
    let events =
        if (FIRST_DAY_TWO_SEED..FIRST_KEY_SEED).contains(&seed) { author.day_two_events() } else { author.events() };
    Story { environment, events, seed }
}

/// Seeds from here on are about drains, defragmentation and diverged data. They are apart so that the others keep their stories.
pub const FIRST_DAY_TWO_SEED: u64 = 1_000_000;
/// Seeds from here on have stories like the first ones, in which the keys move to and from the hosts and the CA is replaced.
pub const FIRST_KEY_SEED: u64 = 2_000_000;

/// Those after which every member comes back by itself or by a repair.
const PASSING_FAULTS: [FaultKind; 8] = {
    use FaultKind::*;
    [PoweredOff, SshDown, Recovered, Recovered, Rebooted, ContainerStopped, ContainerRemoved, SpaceAlarm]
};

impl Author {
    /// At most one member's data is changed, and only while all serve, so that a majority always has the right data.
    fn day_two_events(&mut self) -> Vec<Event> {
        let size = [3, 3, 4, 5, 5][self.random.usize(..5)];
        self.config.members = (1..=size).map(Placement::on).collect();
        self.config.member_resources.extend(self.config.members.pop_if(|_| self.has_member_resources));
        let mut events = vec![Event::Run(Command::new(Action::Apply, self.config.clone()))];
        let is_about_data = self.one_in(3);
        events.extend(is_about_data.then(|| Event::Suffer(Fault(FaultKind::ValueChanged, self.random.u8(1..=size)))));
        for _ in 0..self.random.u8(2..=5) {
            let host = self.random.u8(1..=size);
            if !is_about_data && self.one_in(3) {
                let kind = PASSING_FAULTS[self.random.usize(..PASSING_FAULTS.len())];
                events.push(Event::Suffer(Fault(kind, self.random.u8(1..=size))));
            }
            events.extend(self.one_in(4).then_some(Event::Supervise { commands_ago: 0 }));
            events.push(Event::Run(self.day_two_command(host)));
        }
        events
    }

    fn day_two_command(&mut self, host: HostNumber) -> Command {
        let action = match self.random.u8(..8) {
            0..=2 => Action::Operate(Chore::Drain(host)),
            3 => Action::Operate(Chore::Resume(host)),
            4 => Action::Operate(Chore::Defragment),
            choice => {
                self.edit_runtime(3);
                match choice {
                    5 => self.config.flags = Flags::Working(self.random.u8(..3)),
                    6 if self.config.members.iter().all(|member| member.host != HOSTS) => {
                        self.config.members.push(Placement::on(HOSTS));
                    }
                    _ => {}
                }
                Action::Apply
            }
        };
        let mut command = Command { is_supervised: self.one_in(4), ..Command::new(action, self.config.clone()) };
        let when = When::Effect(self.random.usize(..14));
        match self.random.u8(..8) {
            0 | 1 => command.disturbances.push((when, Disturbance::Kill)),
            2 => command.disturbances.push((when, Disturbance::CtrlC)),
            3 => command.disturbances.push((when, Disturbance::LoseReply)),
            4 if matches!(action, Action::Operate(Chore::Drain(_))) => {
                let other = Action::Operate(Chore::Drain(host % 3 + 1));
                command.while_frozen = Some(Box::new(Command::new(other, self.config.clone())));
                command.disturbances.push((when, Disturbance::Freeze));
            }
            _ => {}
        }
        command
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn events(&mut self) -> Vec<Event> {
        if self.has_member_resources {
            self.add_member(true);
        }
        let mut create = Command::new(Action::Apply, self.config.clone());
        if self.one_in(8) {
            create.disturbances = self.disturbances();
        }
        let mut events = vec![Event::Run(create), Event::TakeSnapshot];
        for _ in 0..self.random.u8(1..=3) {
            for _ in 0..self.random.u8(..3) {
                events.push(match self.random.u8(..24) {
                    0 => Event::PassDays([340, 400, 4000][self.random.usize(..3)]),
                    1 | 2 => Event::Supervise { commands_ago: self.random.usize(..2) },
                    _ => Event::Suffer(self.fault()),
                });
            }
            let command = self.command();
            let is_update = command.action == Action::Apply
                && command.state == WhichState::Newest
                && command.while_frozen.is_none();
            events.push(Event::Run(command));
            events.extend((is_update && self.one_in(12)).then_some(Event::DropLastState));
        }
        events
    }

    /// Most faults strike a host that has a member.
    fn fault(&mut self) -> Fault {
        let hosts: Vec<_> = self.config.placements().map(|member| member.host).collect();
        let host = if self.one_in(6) { self.random.u8(1..=HOSTS) } else { hosts[self.random.usize(..hosts.len())] };
        let kind = FAULTS[self.random.usize(..FAULTS.len())];
        Fault(
            if self.keys.as_mut().is_some_and(|random| random.u8(..10) == 0) {
                FaultKind::KeyFileDeleted
            } else {
                kind
            },
            host,
        )
    }

    fn command(&mut self) -> Command {
        let (action, state) = match self.random.u8(..32) {
            0 | 1 => (Action::Destroy, WhichState::Newest),
            2 => (Action::ReplaceCluster, WhichState::Newest),
            3 => (Action::Apply, WhichState::Lost),
            4 => (Action::Apply, WhichState::Previous),
            5..=12 if !self.config.member_resources.is_empty() => {
                let address = self.config.member_resources[0].name;
                (Action::ReplaceMember { address, create_before_destroy: self.random.bool() }, WhichState::Newest)
            }
            _ => (Action::Apply, WhichState::Newest),
        };
        for _ in 0..if state == WhichState::Newest { self.random.u8(..3) } else { 0 } {
            self.edit();
        }
        let mut command =
            Command { state, is_supervised: self.one_in(12), ..Command::new(action, self.config.clone()) };
        if action == Action::Apply && state == WhichState::Newest && self.one_in(10) {
            self.edit();
            let thaw = When::Effect(self.random.usize(..30));
            command.while_frozen =
                Some(Box::new(Command::new(Action::Apply, self.config.clone()).with(thaw, Disturbance::ThawTheOther)));
            command.disturbances = vec![(self.when(), Disturbance::Freeze)];
        } else if !self.one_in(3) {
            command.disturbances = self.disturbances();
        }
        command
    }

    fn when(&mut self) -> When {
        let scale = [10, 30, 80][self.random.usize(..3)];
        if self.one_in(4) {
            When::Call(self.random.usize(..scale * 8))
        } else {
            When::Effect(self.random.usize(..scale))
        }
    }

    fn disturbances(&mut self) -> Vec<(When, Disturbance)> {
        let mut disturbances = vec![];
        for _ in 0..self.random.u8(1..=2) {
            let disturbance = match self.random.u8(..12) {
                0..=3 => Disturbance::Kill,
                4 => Disturbance::TearWrite,
                5 => Disturbance::CtrlC,
                6 | 7 => Disturbance::LoseReply,
                8 => [Disturbance::Stall, Disturbance::Freeze][self.random.usize(..2)],
                _ => Disturbance::Fault(self.fault()),
            };
            disturbances.push((self.when(), disturbance));
        }
        disturbances
    }

    /// With a chance of one in `count`.
    fn edit_runtime(&mut self, count: u8) {
        let Some(random) = &mut self.runtimes else { return };
        let runtime = RuntimeKind::ALL[random.usize(..RuntimeKind::ALL.len())];
        match random.u8(..count * 4) {
            0 => self.config.exception = Some((random.u8(1..=4), runtime)),
            1..4 => self.config.runtime = runtime,
            _ => {}
        }
    }

    fn edit_keys(&mut self) {
        match self.keys.as_mut().map(|random| random.u8(..8)) {
            Some(0..=2) => self.config.has_keys_on_hosts = !self.config.has_keys_on_hosts,
            Some(3 | 4) => (self.config.ca, self.config.ca_generation) = (None, self.config.ca_generation + 1),
            _ => {}
        }
    }

    fn edit(&mut self) {
        self.edit_runtime(3);
        self.edit_keys();
        let (choice, is_resource) = (self.random.u8(..20), self.has_member_resources && self.random.bool());
        let Self { random, config, .. } = self;
        match choice {
            0..=5 => self.add_member(is_resource),
            6..=8 if is_resource => drop(config.member_resources.pop()),
            6..=8 if config.members.len() > 1 => drop(config.members.remove(random.usize(..config.members.len()))),
            9..=11 => config.flags = Flags::Working(random.u8(..3)),
            12 => config.flags = [Flags::Crashing, Flags::Crashing, Flags::Unknown][random.usize(..3)],
            13 | 14 => config.ca = Some(random.usize(..2)),
            15 if self.varies_version => config.version = random.usize(..3),
            15 => config.auth_enabled = Some(random.u8(..4) > 0),
            16 => config.names_nat_addresses = !config.names_nat_addresses,
            17 => config.purge_data = !config.purge_data,
            18 | 19 => {
                self.last_restore_id += 1;
                let (id, name) = (self.last_restore_id, config.members[random.usize(..config.members.len())].name);
                config.restore = Some(if choice == 18 {
                    Restore::Snapshot { id, snapshot: 0 }
                } else {
                    Restore::FromMember { id, name }
                });
            }
            _ => {}
        }
    }

    /// The new member may take the host or the name of one that there is, and so replace or move it.
    fn add_member(&mut self, is_resource: bool) {
        let host = self.random.u8(1..=HOSTS);
        let name = if self.one_in(4) { self.random.u8(1..=HOSTS) } else { host };
        let new = Placement { name, host, has_other_data_dir: self.one_in(6) };
        let Config { members, member_resources, .. } = &mut self.config;
        let (own_kind, other_kind) =
            if is_resource { (member_resources, members) } else { (members, member_resources) };
        if other_kind.iter().all(|other| other.host != host) {
            own_kind.retain(|other| other.host != host && other.name != name);
            own_kind.push(new);
        }
    }
}
