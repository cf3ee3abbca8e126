//! The promise, stated on the model's own truth.

use super::model::{BROKEN, Config, Host, World};
use crate::cluster::plan::{Goal, Step};

fn has_quorum(world: &World) -> bool {
    world.members.iter().any(|member| world.could_lead(member))
}

fn copies(world: &World) -> usize {
    world
        .voters()
        .filter(|voter| world.nodes.get(&voter.place).is_some_and(|node| node.data == Some(voter.id) && node.lag == 0))
        .count()
}

/// Tries a step on a copy of the world as it was when it was observed. What fails later is not the step's doing.
pub fn step(world: &World, goal: &Goal, step: &Step) -> Result<(), String> {
    let mut after = world.clone();
    let leader = world.leader.and_then(|id| world.member(id));
    let has_heir =
        leader.is_some_and(|leader| world.voters().any(|other| other.id != leader.id && world.linked(other, leader)));
    let deposes = match step {
        Step::Restart { seat, .. } => leader.is_some_and(|leader| leader.place.seat() == *seat),
        Step::Remove(peer) => world.leader == Some(peer.id),
        _ => false,
    };
    let mut kept = true;
    if let Step::Restart { seat, .. } | Step::Launch { seat, .. } = step {
        after.stop(seat);
        kept = has_quorum(&after) || world.voters().count() <= 2;
    }
    after.execute(goal, step, false).ok();
    if has_quorum(world) && !(kept && has_quorum(&after)) {
        Err(format!("\"{step}\" cost the quorum"))
    } else if copies(world) > 0 && copies(&after) == 0 {
        Err(format!("\"{step}\" cost the last copy of the data"))
    } else if after.amnesia && !world.amnesia {
        Err(format!("\"{step}\" started a voter without its data"))
    } else if deposes && has_heir {
        Err(format!("\"{step}\" took the leader down"))
    } else {
        Ok(())
    }
}

pub fn finished(world: &World, config: &Config) -> Result<(), String> {
    let sorted = |mut places: Vec<_>| {
        places.sort();
        places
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
    let away = config
        .members
        .iter()
        .chain(world.members.iter().map(|member| &member.place))
        .any(|place| world.hosts[&place.host] != Host::Up);
    let lost = |voter: &&super::model::Member| {
        let node = world.nodes.get(&voter.place).cloned().unwrap_or_default();
        let unstartable =
            node.leaf.is_none() || node.container.as_ref().is_none_or(|container| container.settings == BROKEN);
        node.data != Some(voter.id) || unstartable && !config.members.contains(&voter.place)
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
