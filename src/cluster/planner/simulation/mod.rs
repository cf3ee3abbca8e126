//! Runs the planner against a model of etcd and its hosts, under a checker that shares no code with the planner.
//! `SEEDS=1000000` runs more seeds, and `SEED=<n>` replays one and prints what happened.

mod checker;
mod model;
mod run;
mod stories;

use super::Decision;
use super::rule::Rule;
use anyhow::Result;
use fastrand::Rng;
use model::{Config, HOSTS, Place, World};
use run::{Chaos, Run};

fn random_config(random: &mut Rng, old: Option<&Config>) -> Config {
    let mut config = old.cloned().unwrap_or_default();
    for _ in 0..random.usize(1..=if old.is_some() { 3 } else { 6 }) {
        let place =
            Place { name: random.u8(1..=7), host: random.u8(1..=HOSTS), directory: u8::from(random.u8(..6) == 0) };
        match random.u8(..8) {
            0..=3 => {
                config.members.retain(|other| other.host != place.host && other.name != place.name);
                config.members.push(place);
            }
            4 | 5 if config.members.len() > 1 => drop(config.members.swap_remove(random.usize(..config.members.len()))),
            6 => config.settings = if old.is_some() && random.u8(..4) == 0 { model::BROKEN } else { random.u8(..3) },
            _ => config.ca = random.u8(..3),
        }
    }
    config.purge_data = random.bool();
    if config.members.is_empty() {
        config.members.push(Place { name: 1, host: 1, directory: 0 });
    }
    config
}

/// An error holds the violation, and all that led to it.
fn simulate(seed: u64, waived: Option<Rule>) -> Result<String, String> {
    let mut random = Rng::with_seed(seed);
    let first = random_config(&mut random, None);
    let mut run = Run::new(World::bootstrapped(&first, random.bool()), first, waived);
    run.world.single_file_mounts = random.u8(..6) == 0;
    let outcome = (|| {
        let mut config = run.settled.clone();
        for _ in 0..random.usize(1..6) {
            for _ in 0..random.usize(..3) {
                run.mishap(&mut random);
            }
            config = random_config(&mut random, Some(&config));
            run.apply(&config, Some(Chaos(random.fork())))?;
        }
        // Once nothing more goes wrong, one apply must do the job, or have a reason that the checker accepts.
        config.settings %= model::BROKEN;
        if random.bool() {
            run.world.hosts.values_mut().for_each(|host| *host = model::Host::Up);
            run.world.nodes.values_mut().for_each(|node| node.unmounted = false);
        }
        match run.apply(&config, None)? {
            Some(Decision::Done) => checker::finished(&run.world, &config).and_then(|()| run.is_at_rest(&config)),
            Some(Decision::Refuse(_)) => checker::excused(&run.world, &config, &run.settled),
            _ => Err("the apply did not end".into()),
        }
    })();
    match outcome {
        Ok(()) => Ok(run.transcript),
        Err(violation) => Err(format!("{}\nSEED={seed}: {violation}", run.transcript)),
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn no_step_costs_the_quorum_or_the_data() {
    use rayon::prelude::*;
    if let Some(seed) = setting("SEED") {
        return println!("{}", simulate(seed, None).unwrap_or_else(|failure| panic!("{failure}")));
    }
    if let Some(failure) =
        (0..setting("SEEDS").unwrap_or(3000)).into_par_iter().find_map_first(|seed| simulate(seed, None).err())
    {
        panic!("{failure}");
    }
}

#[test]
fn every_safety_rule_is_needed() {
    // The search starts at a seed that is known to do, and goes on from there if the model changes.
    for (rule, start, violation) in [
        (Rule::QuorumWithoutTheStopped, 2220, "cost the quorum"),
        (Rule::QuorumWithoutTheRemoved, 294, "cost the quorum"),
        (Rule::CopiesOutliveTheRemoved, 10593, "the last copy"),
        (Rule::HandOverLeadership, 0, "took the leader down"),
        (Rule::CatchUpBeforePromotion, 3, "cost the quorum"),
        (Rule::NeverStartWithoutData, 18, "without its data"),
        (Rule::AdmitBeforeShowing, 9, "cost the quorum"),
        (Rule::TrustWhatIsInUse, 4463, "cost the quorum"),
        (Rule::RepairNeverPurges, 22, "purged the data of a wanted member"),
        (Rule::DamagedDataIsSetAside, 109, "purged damaged data"),
        (Rule::MissingDiskIsNotLostData, 9, "gave up on a disk that is not mounted"),
    ] {
        let caught = |failure: String| failure.lines().last().is_some_and(|last| last.contains(violation));
        let seed = (start..100_000).find(|seed| simulate(*seed, Some(rule)).is_err_and(caught));
        println!("{rule:?} is missed at seed {}", seed.unwrap_or_else(|| panic!("nothing misses {rule:?}")));
    }
}
