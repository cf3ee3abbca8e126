//! The promise, stated on the model's own truth.

use super::model::{BROKEN, Config, Host, World};
use crate::cluster::planner::{DesiredState, Step};
use anyhow::Result;

fn has_quorum(world: &World) -> bool {
    world.members.iter().any(|member| world.could_lead(member))
}

fn copies(world: &World) -> usize {
    world
        .voters()
        .filter(|voter| {
            world
                .nodes
                .get(&voter.place)
                .is_some_and(|node| node.data == Some(voter.id) && node.lag == 0 && !node.damaged)
        })
        .count()
}

/// Tries a step on a copy of the world as it was when it was observed. What fails later is not the step's doing.
pub fn step(world: &World, desired: &DesiredState, step: &Step) -> Result<(), String> {
    let mut after = world.clone();
    let leader = world.leader.and_then(|id| world.member(id));
    let has_successor =
        leader.is_some_and(|leader| world.voters().any(|other| other.id != leader.id && world.linked(other, leader)));
    let deposes = match step {
        Step::Restart { member_key, .. } => leader.is_some_and(|leader| leader.place.key() == *member_key),
        Step::Remove(peer) => world.leader == Some(peer.id),
        _ => false,
    };
    let mut kept = true;
    if let Step::Restart { member_key, .. } | Step::Recreate { member_key, .. } = step {
        after.stop(member_key);
        kept = has_quorum(&after) || world.voters().count() <= 2;
    }
    after.execute(desired, step, false).ok();
    if let Some(harm) = harm_to_data(world, &after, desired) {
        Err(format!("\"{step}\" {harm}"))
    } else if has_quorum(world) && !(kept && has_quorum(&after)) {
        Err(format!("\"{step}\" cost the quorum"))
    } else if copies(world) > 0 && copies(&after) == 0 {
        Err(format!("\"{step}\" cost the last copy of the data"))
    } else if after.amnesia && !world.amnesia {
        Err(format!("\"{step}\" started a voter without its data"))
    } else if deposes && has_successor {
        Err(format!("\"{step}\" took the leader down"))
    } else {
        Ok(())
    }
}

fn harm_to_data(before: &World, after: &World, desired: &DesiredState) -> Option<&'static str> {
    before.nodes.iter().find_map(|(place, node)| {
        let is_wanted = desired.targets.contains_key(&place.key());
        let votes = |world: &World| world.voters().any(|voter| voter.place == *place);
        let is_cleaned_up = before.record.contains(place) && !after.record.contains(place);
        let is_purged = is_cleaned_up && node.data.is_some() && after.nodes[place].data.is_none();
        let is_crashing = node.container.as_ref().is_some_and(|container| container.running);
        if node.unmounted && is_wanted && votes(before) && !votes(after) && before.hosts[&place.host] == Host::Up {
            Some("gave up on a disk that is not mounted")
        } else if is_purged && !desired.purge_data {
            Some("purged without purge_data")
        } else if is_purged && node.damaged && is_crashing {
            Some("purged damaged data")
        } else if is_purged && is_wanted && node.data.is_some_and(|id| before.has_voted.contains(&id)) {
            Some("purged the data of a wanted member")
        } else {
            None
        }
    })
}

pub fn finished(world: &World, config: &Config) -> Result<(), String> {
    let sorted = |mut observed_members: Vec<_>| {
        observed_members.sort();
        observed_members
    };
    if sorted(world.members.iter().map(|member| member.place).collect()) != sorted(config.members.clone())
        || world.members.iter().any(|member| member.learner)
    {
        return Err("the members are not the wanted ones".into());
    }
    let all_up = config.members.iter().all(|place| world.hosts[&place.host] == Host::Up);
    let as_wanted = |place| {
        let node = &world.nodes[place];
        let container = node.container.as_ref().filter(|container| {
            container.running && container.acts_as.is_some() && container.settings == config.settings
        });
        node.data.is_some()
            && container.is_some_and(|container| {
                !all_up || container.trusts == [config.ca].into() && node.leaf == Some(config.ca)
            })
    };
    match config.members.iter().filter(|place| world.hosts[&place.host] == Host::Up).all(as_wanted)
        && world.record.len() == config.members.len()
    {
        true => Ok(()),
        false => Err("a member is not as wanted".into()),
    }
}

/// A refusal needs a cause in the world: a host that is away, or too little left to work with.
pub fn excused(world: &World, config: &Config, settled: &Config) -> Result<(), String> {
    let away =
        config.members.iter().chain(world.members.iter().map(|member| &member.place)).any(|place| {
            world.hosts[&place.host] != Host::Up || world.nodes.get(place).is_some_and(|node| node.unmounted)
        });
    let lost = |voter: &&super::model::Member| {
        let node = world.nodes.get(&voter.place).cloned().unwrap_or_default();
        let unstartable =
            node.leaf.is_none() || node.container.as_ref().is_none_or(|container| container.settings == BROKEN);
        node.data != Some(voter.id) || node.damaged || unstartable && !config.members.contains(&voter.place)
    };
    let lost = world.voters().filter(lost).count();
    // A killed apply added it and no configuration has it, so nobody can replace the certificate that it lost.
    let mute = |voter: &super::model::Member| {
        let leaf = world.nodes.get(&voter.place).and_then(|node| node.leaf);
        leaf.is_none() && !config.members.contains(&voter.place) && !settled.members.contains(&voter.place)
    };
    match away || world.voters().any(mute) || copies(world) == 0 || lost * 2 >= world.voters().count() {
        true => Ok(()),
        false => Err("the refusal has no cause".into()),
    }
}
