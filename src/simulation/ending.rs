//! How every story ends: once the faults are over, one apply makes the cluster what was last configured, and the next
//! plan is empty. An apply may be refused only for a cause that the world shows, and the way out must then work.

use super::checker::{self, Restore};
use super::config::{Config, Flags};
use super::faults::{self, Fault, FaultKind};
use super::shared::Shared;
use super::story::{Command, Event, Player};
use super::terraform::Action;
use super::world::{Condition, Host, World, address};
use crate::runtime::InspectedContainer;
use std::time::Duration;

/// A new CA takes up to three passes, and a member resource does one with each apply.
const APPLIES_WITH_MEMBER_RESOURCES: usize = 4;

fn works(host: &Host) -> bool {
    host.condition == Condition::Up && host.clock_offset == 0 && host.disk.works()
}

/// Whether a forecast can be held to its word. It takes new hosts to be empty, and every step to succeed.
pub fn is_predictable(shared: &Shared, config: &Config) -> bool {
    let world = &shared.world;
    let is_new = world.stores.is_empty();
    let is_member = |container: &InspectedContainer| {
        world.processes.iter().any(|process| process.container == container.id && world.serves(process))
    };
    let is_tidy = |host: &Host| works(host) && host.containers.iter().all(|container| is_member(&container.inspected));
    (is_new || shared.checker.before_effect(world).is_healthy() && world.serving_leaders().count() == 1)
        && world.hosts.values().all(is_tidy)
        && matches!(config.flags, Flags::Working(_))
}

pub async fn converge(player: &mut Player) {
    let Some(mut config) = player.config.clone() else { return };
    let broken: Vec<_> = player
        .simulation
        .lock()
        .world
        .hosts
        .iter()
        .filter(|(_, host)| !works(host))
        .map(|(number, _)| *number)
        .collect();
    for host in broken {
        player.play(&Event::Suffer(Fault(FaultKind::Recovered, host))).await;
    }
    correct_mistakes(player, &mut config);
    let mut applies_left = if config.member_resources.is_empty() { 1 } else { APPLIES_WITH_MEMBER_RESOURCES };
    let mut ways_out_left = 3;
    while !player.has_failed() {
        let Some(Err(plan)) = player.run(&Command::new(Action::ExpectNoChanges, config.clone())).await else {
            let shared = &mut *player.simulation.lock();
            return check_hosts(shared, &config).unwrap_or_else(|violation| shared.checker.fail(violation));
        };
        if applies_left == 0 {
            return player
                .simulation
                .lock()
                .checker
                .fail(format!("the plan after the last apply is not empty: {plan:#}"));
        }
        match player.run(&Command::new(Action::Apply, config.clone())).await {
            Some(Err(_)) if ways_out_left > 0 && take_way_out(player, &mut config).await => ways_out_left -= 1,
            Some(Err(error)) => {
                player.simulation.lock().checker.fail(format!("the last apply failed without a cause: {error:#}"))
            }
            _ => applies_left -= 1,
        }
    }
}

/// Takes out of the configuration what can never work.
fn correct_mistakes(player: &Player, config: &mut Config) {
    let shared = player.simulation.lock();
    if !matches!(config.flags, Flags::Working(_)) {
        config.flags = Flags::Working(0);
    }
    config.names_nat_addresses |= shared.world.environment.is_behind_nat;
    if shared.world.stores.iter().any(|store| store.state.minor_version > 4) {
        config.version = config.version.max(1);
    }
    let can_be_read = |restore: &Restore| matches!(restore, Restore::Snapshot { snapshot, .. } if *snapshot < shared.world.snapshots.len());
    config.restore = config.restore.filter(can_be_read);
}

/// Does what a user must do after a refusal. False if the world shows no cause for one.
async fn take_way_out(player: &mut Player, config: &mut Config) -> bool {
    let (has_state, has_data_on_hosts, has_lost_quorum, was_told_to_stop) = {
        let Shared { world, checker, .. } = &*player.simulation.lock();
        let has_data =
            config.members.iter().any(|member| world.hosts[&member.host].disk.stores_below("/var").next().is_some());
        (
            player.state(0).cluster.is_some(),
            has_data,
            has_lost_quorum(world, checker.clients.cluster),
            checker.has_unfinished_destroy,
        )
    };
    if has_state && was_told_to_stop {
        player.run(&Command::new(Action::Destroy, config.clone())).await;
    } else if !has_state && has_data_on_hosts {
        let shared = &mut *player.simulation.lock();
        shared.say("! the old data is deleted");
        shared.checker.clients.cluster = None;
        for host in 1..=super::world::HOSTS {
            Fault(FaultKind::Reinstalled, host).strike(&mut shared.world);
            faults::wipe_data(&mut shared.world, host);
        }
    } else if has_state && has_lost_quorum {
        player.play(&Event::TakeSnapshot).await;
        let snapshot = player.simulation.lock().world.snapshots.len() - 1;
        config.restore = Some(Restore::Snapshot { id: 100 + snapshot as u8, snapshot });
    } else if let Some(applied) = player.applied.clone().filter(|_| has_state && needs_repair_first(player)) {
        let mut repair = Config { restore: None, ..applied };
        correct_mistakes(player, &mut repair);
        player.run(&Command::new(Action::Apply, repair)).await;
    } else {
        return false;
    }
    true
}

/// Whether an edit may be refused until the last applied configuration has been applied again. No resource repairs
/// another's member, and no member that is leaving gets a new certificate.
fn needs_repair_first(player: &Player) -> bool {
    let Shared { world, checker, .. } = &*player.simulation.lock();
    let mut members =
        checker::newest_state(world, checker.clients.cluster).into_iter().flat_map(|state| state.members.iter());
    let has_member_resources = members.any(|peer| peer.name.starts_with('r'));
    let has_expired = |process| world.peer_certificate(process).is_some_and(|own| !world.accepts(process, own));
    has_member_resources && checker.has_had_fault_since(Duration::ZERO) || world.processes.iter().any(has_expired)
}

/// Whether too few voters have their data to make a quorum.
fn has_lost_quorum(world: &World, cluster: Option<u64>) -> bool {
    let Some(state) = checker::newest_state(world, cluster) else { return false };
    state.voters().filter(|peer| checker::has_data_on_disk(world, peer.id)).count() * 2 <= state.voters().count()
}

fn check_hosts(shared: &Shared, config: &Config) -> Result<(), String> {
    let world = &shared.world;
    let leader =
        checker::leader_of(world, shared.checker.clients.cluster).ok_or("the cluster does not serve at the end")?;
    let state = &world.store_of(leader).state;
    let (flag, value) = config.flags.as_flag();
    for placement in config.placements() {
        let host = placement.host;
        let process = world.processes.iter().find(|process| process.host == host && world.serves(process));
        let process = process.ok_or(format!("no member serves on host {host}"))?;
        let [container] = &world.hosts[&host].containers[..] else {
            return Err(format!("host {host} has a stray container"));
        };
        let settings = &container.inspected.config;
        let is_as_configured = settings.image == config.image() && settings.args.contains(&format!("--{flag}={value}"));
        if !is_as_configured || !checker::has_data_on_disk(world, world.store_of(process).member) {
            return Err(format!("the member on host {host} is not as configured"));
        } else if process.cas.len() != 1 || !world.could_reconnect(process, leader) {
            return Err(format!("the member on host {host} does not have the certificates that it should"));
        }
    }
    // A member resource that was killed before its state was saved is in no state, and stays.
    let is_configured =
        |url: &str| config.placements().any(|member| url == format!("https://{}:2380", address(member.host)));
    if let Some(extra) =
        state.members.iter().find(|peer| peer.learner || !is_configured(&peer.peer_url) && !peer.name.starts_with('r'))
    {
        return Err(format!("{} is still a member", extra.label()));
    }
    if state.has_space_alarm || config.auth_enabled.is_some_and(|wanted| wanted != state.auth_enabled) {
        return Err("the space alarm or auth is not as it should be".into());
    }
    let mut containers = world.hosts.values().flat_map(|host| &host.containers);
    if shared.checker.can_find_all_helpers() && containers.any(|container| !container.inspected.restarts_itself) {
        return Err("a helper container was left behind".into());
    }
    Ok(())
}
