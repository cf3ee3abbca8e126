//! Runs the shipped observer, planner and reconciler on fakes, under a paused clock. `docs/testing.md` has the variables.

mod checker;
mod commands;
mod config;
mod contract;
mod ending;
mod fakes;
mod faults;
mod process;
mod random;
mod shared;
mod state;
mod step_log;
mod stories;
mod story;
mod terraform;
mod ways_out;
mod world;

use process::{Disturbance, When};
use rayon::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use story::{Event, Played, Story};

/// The system's allocator would take nearly half of a story's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// These two keep an unoptimised build to a few minutes. `make simulate` goes further.
const SEEDS_BY_DEFAULT: u64 = 200;
const KILL_EVERY_BY_DEFAULT: u64 = 16;

/// Seeds beyond the default ones that have found a fault in the provider, each with that fault.
const SEEDS_THAT_FOUND_FAULTS: &[(u64, &str)] = &[
    (2616, "a create took the record of one that was killed twice for that of a newer create"),
    (3564, "a repair waited for a member resource that only the cluster's success would restart"),
    (4976, "a suspended create took over the cluster that another had made meanwhile"),
    (6810, "a restart relied on a member resource whose certificate was deleted"),
    (10378, "the entry of a member that was removed with etcdctl kept a new member from joining"),
    (13077, "a supervisor wrote its fence over that of a restore, and both went on"),
    (14737, "a restart relied on a member resource whose certificate had expired"),
    (18176, "a cluster without a quorum waited for a member resource whose data was damaged"),
    (24788, "a restart relied on a leaving member whose certificate had expired"),
    (27208, "a suspended create emptied the directories of the cluster that another had made meanwhile"),
    (31394, "a member that exited because it had been removed was blamed on its new certificate"),
    (31654, "plan and apply disagreed on a member that only an old copy of the record had"),
    (35180, "a new certificate was not tried against a member whose host could not be inspected"),
    (35339, "members did not trust the certificate that a leaving one was about to get back"),
    (45994, "a leaving member that the quorum needed had no image on its reinstalled host"),
    (59681, "a suspended apply started an old version on data that another apply had upgraded meanwhile"),
    (66252, "a restarted member waited for member resources whose certificates only the cluster's success would renew"),
    (92023, "a restart relied on a member whose host's clock had gone back behind the start of its certificate"),
    (95016, "a member that a supervisor had started during a restore went on running on its old data"),
    (2_000_417, "a member that was leaving got its sealed key file back in plain text"),
    (2_001_609, "a member resource of a replaced cluster tried to seal a key file, and could never join"),
    (2_003_454, "the plan left out a step on the sealed key file of a member that was leaving"),
    (2_004_578, "a member that had lost its data could not join again, as its host had the last key file"),
    (2_005_179, "a restore deleted key files without the steps that its plan showed"),
    (2_009_623, "the leader was restarted with no handover, as its only successor had once failed to give a hash"),
];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Fails with the first of the stories that breaks the promise, and lists the others.
fn assert_all_pass(stories: impl ParallelIterator<Item = (String, Story)>) {
    let failures: Vec<_> = stories
        .filter_map(|(name, story)| {
            let (violation, transcript) = match catch_unwind(AssertUnwindSafe(|| story.play(None))) {
                Ok(played) => (played.violation?, played.transcript),
                Err(_) => ("the story panicked".into(), String::new()),
            };
            // A long run shows its failures as it goes, under `--nocapture`.
            eprintln!("{name}: {}", violation.lines().next().unwrap_or_default());
            Some((format!("{name}: {violation}"), transcript))
        })
        .collect();
    if let Some((first, transcript)) = failures.first() {
        let names = crate::support::join(failures.iter().filter_map(|(failure, _)| failure.lines().next()), "\n");
        panic!("{names}\n\n{transcript}\n{first}\n\n{} stories failed", failures.len());
    }
}

#[test]
fn random_stories_keep_the_promise() {
    if let Some(seed) = setting("SEED") {
        let played = random::story(seed).play(None);
        println!("{:?}\n{}", random::story(seed).environment, played.transcript);
        return assert_eq!(played.violation, None);
    }
    let first = setting("FIRST_SEED").unwrap_or(0);
    let seeds: Vec<u64> = match std::env::var("SEED_LIST") {
        Ok(list) => list.split_whitespace().map(|seed| seed.parse().expect("a number")).collect(),
        Err(_) => (first..first + setting("SEEDS").unwrap_or(SEEDS_BY_DEFAULT)).collect(),
    };
    assert_all_pass(seeds.into_par_iter().map(|seed| (format!("SEED={seed}"), random::story(seed))));
}

#[test]
fn random_day_two_stories_keep_the_promise() {
    let count = setting("SEEDS").unwrap_or(SEEDS_BY_DEFAULT) / 10;
    let seeds = random::FIRST_DAY_TWO_SEED..random::FIRST_DAY_TWO_SEED + count;
    assert_all_pass(seeds.into_par_iter().map(|seed| (format!("SEED={seed}"), random::story(seed))));
}

#[test]
fn random_stories_about_keys_keep_the_promise() {
    let count = setting("SEEDS").unwrap_or(SEEDS_BY_DEFAULT) / 10;
    let seeds = random::FIRST_KEY_SEED..random::FIRST_KEY_SEED + count;
    assert_all_pass(seeds.into_par_iter().map(|seed| (format!("SEED={seed}"), random::story(seed))));
}

#[test]
fn faults_that_seeds_have_found_stay_fixed() {
    let stories = SEEDS_THAT_FOUND_FAULTS.par_iter();
    assert_all_pass(stories.map(|(seed, fault)| (format!("SEED={seed} ({fault})"), random::story(*seed))));
}

/// `UPDATE_EXPECT=1` rewrites the transcripts.
#[test]
fn written_stories_match_their_transcripts() {
    let played: Vec<_> =
        stories::all().into_par_iter().map(|written| (written.name, written.story.play(None))).collect();
    for (name, played) in &played {
        expect_test::expect_file![format!("{}/tests/scenarios/{name}.txt", env!("CARGO_MANIFEST_DIR"))]
            .assert_eq(played.transcript.trim_start());
    }
    let violations: Vec<_> =
        played.iter().filter_map(|(name, played)| Some((name, played.violation.as_ref()?))).collect();
    assert!(violations.is_empty(), "{violations:#?}");
}

/// `KILL_EVERY=1` kills after every side effect. A kill just before a side effect leaves the same behind as one just after the one before it.
#[test]
fn written_stories_survive_kills() {
    let mut killed = vec![];
    for stories::Written { name, story, .. } in stories::all() {
        // All stories begin with a create, which is killed in those that are about nothing else.
        let first = if story.events.len() == 1 { 0 } else { 1 };
        for (index, run) in story.play(None).runs.into_iter().enumerate().skip(first) {
            // What follows a run that fails is its way out.
            let events = if run.has_failed { &story.events[..] } else { &story.events[..=index] };
            for effect in 0..run.side_effects {
                let mut story = Story { events: events.to_vec(), ..story.clone() };
                if let Event::Run(command) = &mut story.events[index] {
                    command.disturbances.push((When::Effect(effect), Disturbance::Kill));
                }
                killed.push((format!("{name}, event {index}, side effect {effect}"), story));
            }
        }
    }
    if let Ok(wanted) = std::env::var("KILL") {
        killed.retain(|(name, _)| *name == wanted);
        assert!(!killed.is_empty(), "no kill has that name");
    }
    let killed: Vec<_> =
        killed.into_iter().step_by(setting("KILL_EVERY").unwrap_or(KILL_EVERY_BY_DEFAULT) as usize).collect();
    println!("{} kills", killed.len());
    assert_all_pass(killed.into_par_iter());
}

#[test]
fn each_safety_rule_is_missed_when_it_is_taken_out() {
    let stories = stories::all();
    let missed = |rule: &crate::cluster::rule::Rule| {
        let Some((written, expected)) = stories
            .iter()
            .find_map(|written| Some((written, written.needs.iter().find(|(needed, _)| needed == rule)?.1)))
        else {
            return Some(format!("no story needs {rule:?}"));
        };
        let Played { violation, transcript, .. } = written.story.play(Some(*rule));
        let is_noticed = violation.as_ref().is_some_and(|violation| violation.contains(expected));
        (!is_noticed).then(|| format!("without {rule:?}, {} gives {violation:?}:\n{transcript}", written.name))
    };
    let failures: Vec<_> = crate::cluster::rule::Rule::ALL.par_iter().filter_map(missed).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
