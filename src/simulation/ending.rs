//! How every story ends: once the faults are over, one apply makes the cluster what was last configured, and the next
//! plan is empty. An apply may be refused only for a cause that the world shows, and the way out must then work.

use super::checker::{self, keys};
use super::commands::Chore;
use super::config::VERSIONS;
use super::config::{Config, Flags};
use super::faults::{Fault, FaultKind};
use super::shared::Shared;
use super::state::State;
use super::story::{Command, Event, Player};
use super::terraform::Action;
use super::ways_out::{APPLIES_WITH_MEMBER_RESOURCES, WaysOut, correct_mistakes};
use super::world::{Condition, Host, address};
use crate::cluster::record::KeyFile;
use crate::runtime::InspectedContainer;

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
    let is_tidy = |host: &Host| {
        let certificates = host.disk.below("/etc").filter(|(path, _)| path.ends_with("/peer.crt"));
        let key_files = host.disk.below("/etc").filter(|(path, _)| path.ends_with(KeyFile::NAME)).count();
        // A frozen run may have written a key file that the record does not tell of.
        let expected_key_files = if shared.checker.has_had_stale_effect() { 0 } else { host.containers.len() };
        works(host)
            && key_files <= expected_key_files
            && host.containers.iter().all(|container| is_member(&container.inspected))
            && certificates.count() <= host.containers.len()
    };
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
    let drained = player.simulation.lock().checker.may_be_drained.clone();
    for host in drained {
        player.play(&Event::Run(Command::new(Action::Operate(Chore::Resume(host)), config.clone()))).await;
    }
    correct_mistakes(player, &mut config);
    let applies = if config.member_resources.is_empty() { 1 } else { APPLIES_WITH_MEMBER_RESOURCES };
    let mut applies_left = applies;
    let mut ways_out = WaysOut::default();
    while !player.has_failed() {
        let Some(Err(plan)) = player.run(&Command::new(Action::ExpectNoChanges, config.clone())).await else {
            if ways_out.restore_without_member_resources(player, &mut config).await {
                applies_left = applies;
                continue;
            }
            ways_out.remove_containers_of_earlier_clusters(player);
            ways_out.remove_containers_in_other_runtimes(player, &config);
            ways_out.remove_members_that_overlapping_runs_left(player, &config);
            let shared = &mut *player.simulation.lock();
            let checked = check_hosts(shared, &config).and_then(|()| check_key_files(shared, &config, player.state(0)));
            return checked.unwrap_or_else(|violation| shared.checker.fail(violation));
        };
        if applies_left == 0 && ways_out.remove_members_of_no_state(player) {
            applies_left = applies;
        } else if applies_left == 0 {
            return player
                .simulation
                .lock()
                .checker
                .fail(format!("the plan after the last apply is not empty: {plan:#}"));
        }
        match player.run(&Command::new(Action::Apply, config.clone())).await {
            Some(Err(_)) if ways_out.take_one(player, &mut config).await => applies_left = applies_left.max(applies),
            Some(Err(error)) => {
                player.simulation.lock().checker.fail(format!("the last apply failed without a cause: {error:#}"))
            }
            _ => applies_left -= 1,
        }
    }
}

fn check_hosts(shared: &Shared, config: &Config) -> Result<(), String> {
    let world = &shared.world;
    // A cluster that was created while a disk was missing gives way to the one on that disk.
    let may_be_another = shared.checker.has_had_unmounted_disk && shared.checker.has_created_twice();
    let leader = checker::leader_of(world, shared.checker.clients.cluster)
        .or(world.serving_leaders().find(|_| may_be_another))
        .ok_or("the cluster does not serve at the end")?;
    let state = &world.store_of(leader).state;
    let (flag, value) = config.flags.as_flag();
    for placement in config.placements() {
        let host = placement.host;
        let process = world.processes.iter().find(|process| process.host == host && world.serves(process));
        let process = process.ok_or(format!("no member serves on host {host}"))?;
        let lasting = world.hosts[&host].containers.iter().filter(|container| container.inspected.restarts_itself);
        let [container] = lasting.collect::<Vec<_>>()[..] else {
            return Err(format!("host {host} has a stray container"));
        };
        let settings = &container.inspected.config;
        let is_as_configured = settings.runtime == config.runtime_on(host)
            && process.version.to_string() == VERSIONS[config.version]
            && settings.args.contains(&format!("--{flag}={value}"));
        if !is_as_configured || !checker::has_data_on_disk(world, world.store_of(process).member) {
            return Err(format!("the member on host {host} is not as configured"));
        } else if process.cas.iter().filter(|ca| !ca.expired(world.clock_of(host))).count() != 1
            && !shared.checker.has_had_stale_effect()
            || !world.could_reconnect(process, leader)
        {
            return Err(format!("the member on host {host} does not have the certificates that it should"));
        }
        if world.store_of(process).changed_on.is_some() {
            return Err(format!("the member on host {host} serves changed data"));
        }
        if !world.revoked_by(process).is_some_and(|listed| listed.is_superset(&shared.checker.revoked)) {
            return Err(format!("the member on host {host} admits a revoked certificate"));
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
    if state.has_alarm()
        || state.downgrade.is_some()
        || config.auth_enabled.is_some_and(|wanted| wanted != state.auth_enabled)
    {
        return Err("an alarm, a downgrade or auth is not as it should be".into());
    }
    let mut containers = world.hosts.values().flat_map(|host| &host.containers);
    if shared.checker.can_find_all_helpers() && containers.any(|container| !container.inspected.restarts_itself) {
        return Err("a helper container was left behind".into());
    }
    Ok(())
}

fn check_key_files(shared: &Shared, config: &Config, state: &State) -> Result<(), String> {
    let Some(spec) = state.cluster.as_ref().map(|cluster| &cluster.spec) else { return Ok(()) };
    // A warning names the keys on a host that could not be cleaned.
    let may_have_warned = shared.checker.has_had_fault_since(std::time::Duration::ZERO)
        || shared.checker.has_had_stale_effect()
        || shared.checker.has_lost_a_reply();
    for (number, host) in &shared.world.hosts {
        let is_in_use = config.placements().any(|member| member.host == *number);
        let is_wanted = config.has_keys_on_hosts && is_in_use;
        let has_open_file = keys::key_files_on(host, spec).iter().any(|file| !file.is_sealed());
        let has_member = host.containers.iter().any(|container| container.inspected.restarts_itself);
        if is_wanted && keys::has_ca_key(host, spec) != spec.authority.signer.is_some() {
            return Err(format!("host {number} does not have the keys that it should"));
        } else if !is_wanted && has_open_file && !may_have_warned && (is_in_use || !has_member) {
            return Err(format!("the keys were left on host {number}"));
        }
    }
    Ok(())
}
