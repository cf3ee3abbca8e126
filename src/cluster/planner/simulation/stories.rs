//! One transcript under `tests/scenarios/` for each story. `UPDATE_EXPECT=1` rewrites them.

use super::checker;
use super::model::{BROKEN, Config, Place, World};
use super::run::Mishap::{self, *};
use super::run::Run;
use crate::cluster::planner::Decision;
use Event::*;

fn on(host: u8) -> Place {
    Place { name: host, host, directory: 0 }
}

fn members(hosts: &[u8]) -> Config {
    Config { members: hosts.iter().copied().map(on).collect(), ..Config::default() }
}

fn three() -> Config {
    members(&[1, 2, 3])
}

enum Event {
    Apply(Config),
    KilledAfter(usize, Config),
    Suffer(Mishap, u8),
    SpaceAlarm,
}

/// Every story ends with the cluster as last configured, and with one more pass that changes nothing.
fn check(name: &str, first: Config, events: impl IntoIterator<Item = Event>) {
    let (mut run, mut last) = (Run::new(World::bootstrapped(&first, false), first, None), None);
    for event in events {
        match event {
            Suffer(mishap, host) => run.suffer(mishap, on(host)),
            SpaceAlarm => {
                (run.world.no_space, run.transcript) =
                    (true, run.transcript + "! NOSPACE is raised, and its cause is gone\n")
            }
            KilledAfter(steps, config) => {
                run.kill_after = Some(steps);
                assert_eq!(run.apply(&config, None), Ok(None));
            }
            Apply(config) => last = run.apply(&config, None).unwrap(),
        }
    }
    expect_test::expect_file![format!("{}/tests/scenarios/{name}.txt", env!("CARGO_MANIFEST_DIR"))]
        .assert_eq(&run.transcript);
    assert_eq!(
        (last, checker::finished(&run.world, &run.settled), run.is_at_rest(&run.settled)),
        (Some(Decision::Done), Ok(()), Ok(()))
    );
}

#[test]
fn changes() {
    check("grow-from-one-to-five", members(&[1]), [Apply(members(&[1, 2, 3, 4, 5]))]);
    check("shrink-without-the-leader", members(&[1, 2, 3, 4, 5]), [Apply(members(&[2, 3, 4]))]);
    check("replace-every-member", three(), [Apply(members(&[4, 5, 6]))]);
    check(
        "move-a-member",
        three(),
        [Apply(Config { members: vec![on(1), on(2), Place { host: 4, ..on(3) }], ..three() })],
    );
    check(
        "move-the-only-members-data",
        members(&[1]),
        [Apply(Config { members: vec![Place { directory: 1, ..on(1) }], ..three() })],
    );
    check("roll", three(), [Apply(Config { settings: 1, ..three() })]);
    check("new-ca", three(), [Apply(Config { ca: 1, ..three() })]);
}

#[test]
fn changes_that_cannot_work() {
    check("member-does-not-come-back", three(), [Apply(Config { settings: BROKEN, ..three() }), Apply(three())]);
    check(
        "learner-cannot-start",
        three(),
        [Apply(Config { settings: BROKEN, ..members(&[1, 2, 3, 4]) }), Apply(three())],
    );
    check("new-host-does-not-answer", three(), [Suffer(HostDies, 4), Apply(members(&[1, 2, 4])), Apply(three())]);
}

#[test]
fn dead_hosts() {
    check("dead-host-is-replaced", three(), [Suffer(HostDies, 3), Apply(three()), Apply(members(&[1, 2, 4]))]);
    check(
        "restart-would-cost-the-quorum",
        three(),
        [Suffer(HostDies, 3), Apply(Config { settings: 1, ..three() }), Apply(three())],
    );
    check(
        "quorum-is-lost",
        three(),
        [
            Suffer(HostDies, 2),
            Suffer(HostDies, 3),
            Apply(members(&[1, 4, 5])),
            Suffer(HostReturns, 2),
            Apply(members(&[1, 2, 4])),
        ],
    );
    check("member-returns-to-its-old-data", three(), [Apply(members(&[1, 2, 4])), Apply(three())]);
}

#[test]
fn repairs() {
    for (name, mishap) in [
        ("container-stopped", ContainerStopped),
        ("container-removed", ContainerRemoved),
        ("certificate-deleted", CertificateDeleted),
        ("leader-wiped", DataWiped),
        ("removed-with-etcdctl", RemovedWithEtcdctl),
    ] {
        check(name, three(), [Suffer(mishap, 1), Apply(three())]);
    }
    check(
        "all-hosts-rebooted",
        three(),
        [1, 2, 3].map(|host| Suffer(ContainerStopped, host)).into_iter().chain([Apply(three())]),
    );
    check("space-alarm", three(), [SpaceAlarm, Apply(Config { settings: 1, ..three() })]);
}

#[test]
fn kills() {
    check("killed-join-is-finished", three(), [KilledAfter(2, members(&[1, 2, 4])), Apply(members(&[1, 2, 4]))]);
    check("killed-join-is-undone", three(), [KilledAfter(3, members(&[1, 2, 4])), Apply(three())]);
    let new_ca = || Config { ca: 1, ..three() };
    check(
        "new-ca-killed-in-each-pass",
        three(),
        [KilledAfter(1, new_ca()), KilledAfter(4, new_ca()), KilledAfter(3, new_ca()), Apply(new_ca())],
    );
}
