//! Stories of diverged data, drains, defragmentation and downgrades.

use super::*;
use crate::simulation::commands::Chore::{self, *};
use crate::simulation::process::Disturbance;

fn operate(chore: Chore, config: Config) -> Event {
    Event::Run(Command::new(Action::Operate(chore), config))
}

pub fn divergences() -> Vec<Written> {
    let changed = |host| fault(ValueChanged, host);
    let systemd = || Config { runtime: RuntimeKind::Systemd, ..three() };
    let resource_leads = [apply(with_resources(&[2], on(&[3, 4]))), changed(2)];
    let mixed = || with_resources(&[2], on(&[1, 3]));
    let alarm_in_snapshot = [fault(CorruptionAlarm, 1), Event::TakeSnapshot, apply(restoring(three()))];
    vec![
        story("follower-has-diverged", purging(three()), [changed(1), apply(purging(three()))]),
        story("leader-has-diverged", systemd(), [changed(2), fault(CorruptionAlarm, 1), apply(systemd())]),
        story("supervisor-replaces-diverged-member", three(), [changed(3), Event::Supervise { commands_ago: 0 }]),
        story("upgrade-with-diverged-member", Config { version: 0, ..three() }, [changed(2), apply(three())])
            .needs(DivergedDataIsNotCopied, "changed data was copied"),
        story(
            "member-resource-has-diverged",
            mixed(),
            resource_leads.into_iter().chain([apply(with_resources(&[2], on(&[3, 4, 5])))]),
        ),
        story(
            "no-majority-agrees",
            purging(on(&[1, 2])),
            [changed(2), apply(purging(on(&[1, 2, 3]))), apply(purging(on(&[1])))],
        )
        .needs(OnlyAMajorityOutvotesData, "changed data was made the leader")
        .needs(DivergedDataIsSetAside, "changed data was purged"),
        story(
            "distrusted-members-get-no-majority",
            on(&[1, 2, 3, 4]),
            [changed(2), fault(ValueChangedAlike, 3), fault(PoweredOff, 4), apply(on(&[1]))],
        )
        .needs(DistrustedDataGetsNoMajority, "with intact data was removed"),
        story(
            "dead-member-resource-leaves-without-a-majority",
            mixed(),
            [changed(3), fault(PoweredOff, 2), apply(on(&[1]))],
        ),
        story("good-members-outlast-a-diverged-one", with_resources(&[2, 3], on(&[1])), [changed(1), apply(on(&[1]))])
            .needs(RemovalKeepsTheMajority, "changed data was made the leader"),
        story("diverged-member-resource-is-repaired-first", mixed(), [changed(2), fault(DataWiped, 3), apply(mixed())]),
        story(
            "stopped-member-resource-makes-the-majority",
            mixed(),
            [changed(3), fault(ContainerStopped, 2), apply(mixed())],
        ),
        story("restore-brings-an-alarm", three(), alarm_in_snapshot),
    ]
}

pub fn drains() -> Vec<Written> {
    let supervise = || Event::Supervise { commands_ago: 0 };
    let patched = |name, config: Config| {
        let drained = [operate(Drain(1), config.clone()), fault(Rebooted, 1), supervise(), apply(config.clone())];
        story(name, config.clone(), drained.into_iter().chain([operate(Resume(1), config)]))
    };
    let mixed = || with_resources(&[3], on(&[1, 2]));
    let drain = |host| Command::new(Action::Operate(Drain(host)), three());
    let overtaken = Command { while_frozen: Some(Box::new(drain(3))), ..drain(2).with(Step("stop m2"), Freeze) };
    let killed = || Event::Run(drain(2).with(Step("stop m2"), Kill));
    let fails_meanwhile = drain(2).with(After("write"), Disturbance::Fault(Fault(PoweredOff, 3)));
    let renamed = Config {
        members: vec![Placement::on(1), Placement { name: 5, ..Placement::on(2) }, Placement::on(3)],
        ..three()
    };
    let drained =
        |name, events: Vec<Event>| story(name, three(), [operate(Drain(2), three())].into_iter().chain(events));
    vec![
        patched("drain-under-docker", three()).needs(DrainedMembersStayStopped, "a drained member runs"),
        patched("drain-under-podman", Config { runtime: RuntimeKind::Podman, ..three() }),
        patched("drain-under-systemd", Config { runtime: RuntimeKind::Systemd, ..three() }),
        story(
            "drain-a-member-resource",
            mixed(),
            [operate(Drain(3), mixed()), apply(mixed()), operate(Resume(3), mixed())],
        ),
        story("two-drains-at-once", three(), [Event::Run(overtaken)]),
        story("killed-drain-is-finished", three(), [killed(), apply(three())]),
        story("killed-drain-is-needed-for-the-quorum", three(), [killed(), fault(PoweredOff, 3), supervise()]),
        story("drain-meets-a-failure", three(), [Event::Run(fails_meanwhile)]),
        story("drain-leaves-diverged-data", three(), [fault(ValueChanged, 3), operate(Drain(2), three())])
            .needs(DrainKeepsTheQuorum, "a drain left changed data"),
        story("roll-of-five-while-drained", five(0), [operate(Drain(2), five(0)), apply(five(1))]),
        drained("roll-of-three-while-drained", vec![apply(rolled())]),
        drained("drained-host-is-reinstalled", vec![fault(Reinstalled, 2), fault(DataWiped, 2), apply(three())]),
        drained("no-member-joins-on-a-drained-host", vec![apply(renamed)]),
        drained("drained-member-is-replaced", vec![apply(on(&[1, 3, 4]))]),
        drained(
            "quorum-needs-a-drained-member",
            vec![fault(PoweredOff, 3), apply(three()), operate(Resume(2), three())],
        ),
        drained("drained-member-is-not-started-to-leave", vec![fault(PoweredOff, 3), apply(on(&[1, 3, 4]))]),
        drained("restore-while-drained", vec![Event::TakeSnapshot, apply(restoring(three()))]),
    ]
}

pub fn defragmentations() -> Vec<Written> {
    vec![
        story("defragment-under-an-alarm", three(), [fault(SpaceAlarm, 1), operate(Defragment, three())]),
        story("defragment-while-drained", three(), [operate(Drain(3), three()), operate(Defragment, three())])
            .needs(DefragmentNeedsEveryVoter, "was defragmented"),
    ]
}

pub fn downgrades() -> Vec<Written> {
    let newer = |config| Config { version: 4, ..config };
    let older = |config| Config { version: 2, allow_downgrade: true, ..config };
    let killed = |when| Event::Run(command(older(three())).with(when, Kill));
    let mixed = || Config { runtime: RuntimeKind::Systemd, ..with_resources(&[3], on(&[1, 2])) };
    let newer_snapshot = [Event::TakeSnapshot, apply(restoring(older(three()))), apply(restoring(newer(three())))];
    let v2_data = [fault(V2DataWritten, 1), apply(newer(three())), fault(V2DataRemoved, 1)];
    vec![
        story("downgrade-is-allowed", newer(three()), [apply(older(three()))])
            .needs(DowngradeWaitsForStorage, "a version that it cannot use"),
        story("downgrade-of-one-member", newer(on(&[1])), [apply(older(on(&[1])))]),
        story("downgrade-with-a-member-resource", newer(mixed()), [apply(older(mixed()))]),
        story(
            "downgrade-is-not-allowed",
            newer(three()),
            [apply(Config { version: 2, ..three() }), apply(newer(three()))],
        ),
        story(
            "downgrade-starts-a-stopped-member-first",
            newer(three()),
            [fault(ContainerStopped, 2), apply(older(three()))],
        ),
        story("downgrade-is-reverted", newer(three()), [killed(After("enable the downgrade")), apply(newer(three()))])
            .needs(RevertCancelsTheDowngrade, "a downgrade or auth is not"),
        story("downgrade-is-reverted-halfway", newer(three()), [killed(Step("restart m3")), apply(newer(three()))]),
        story("snapshot-is-of-a-newer-version", newer(three()), newer_snapshot)
            .needs(SnapshotFitsTheVersion, "a version that it cannot use"),
        story("upgrade-meets-v2-data", Config { version: 3, ..three() }, v2_data)
            .needs(V2DataBlocksTheUpgrade, "a version that it cannot use"),
    ]
}
