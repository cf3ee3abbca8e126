//! Stories that are written by hand. Each has its transcript in `tests/scenarios/`, and ends as `ending.rs` says.

mod day_two;
mod keys;

use super::checker::Restore;
use super::commands::Chore;
use super::config::{Config, Flags, Placement};
use super::faults::Fault;
use super::faults::FaultKind::{self, *};
use super::process::Disturbance::*;
use super::process::When::{After, Effect, Step};
use super::story::{Command, Event, Story, WhichState};
use super::terraform::Action;
use super::world::{Environment, HostNumber};
use crate::cluster::rule::Rule::{self, *};
use crate::runtime::RuntimeKind;
use std::time::Duration;

pub struct Written {
    pub name: &'static str,
    pub story: Story,
    /// The safety rules without which the story fails, each with words of that failure.
    pub needs: Vec<(Rule, &'static str)>,
}

pub fn all() -> Vec<Written> {
    let groups = [
        creates,
        edits,
        edits_that_cannot_work,
        dead_hosts,
        repairs,
        certificates,
        restores,
        purges,
        member_resources,
        locks,
        runtimes,
        wal_dirs,
        revocations,
        day_two::divergences,
        day_two::drains,
        day_two::defragmentations,
        day_two::downgrades,
        keys::stories,
    ];
    groups.iter().flat_map(|group| group()).collect()
}

/// The story begins with the create of `first`.
fn story(name: &'static str, first: Config, events: impl IntoIterator<Item = Event>) -> Written {
    let environment = Environment { has_data_disks: true, catch_up: Duration::from_secs(2), ..Environment::default() };
    let events = [apply(first)].into_iter().chain(events).collect();
    Written { name, story: Story { environment, events, seed: 0 }, needs: vec![] }
}

impl Written {
    fn needs(mut self, rule: Rule, violation: &'static str) -> Self {
        self.needs.push((rule, violation));
        self
    }

    fn with_lasting_connections(mut self) -> Self {
        self.story.environment.connections_last = true;
        self
    }

    fn with_silent_dead_hosts(mut self) -> Self {
        self.story.environment.dead_hosts_are_silent = true;
        self
    }

    fn behind_nat(mut self) -> Self {
        self.story.environment.is_behind_nat = true;
        self
    }
}

fn on(hosts: &[HostNumber]) -> Config {
    Config::on(hosts)
}

fn three() -> Config {
    on(&[1, 2, 3])
}

fn five(flags: u8) -> Config {
    Config { flags: Flags::Working(flags), ..on(&[1, 2, 3, 4, 5]) }
}

fn rolled() -> Config {
    Config { flags: Flags::Working(1), ..three() }
}

fn purging(config: Config) -> Config {
    Config { purge_data: true, ..config }
}

fn restoring(config: Config) -> Config {
    Config { restore: Some(Restore::Snapshot { id: 1, snapshot: 0 }), ..config }
}

fn rebuilding_from(name: u8, config: Config) -> Config {
    Config { restore: Some(Restore::FromMember { id: 1, name }), ..config }
}

fn with_resources(hosts: &[HostNumber], config: Config) -> Config {
    Config { member_resources: hosts.iter().copied().map(Placement::on).collect(), ..config }
}

fn command(config: Config) -> Command {
    Command::new(Action::Apply, config)
}

fn apply(config: Config) -> Event {
    Event::Run(command(config))
}

fn destroy(config: Config) -> Event {
    Event::Run(Command::new(Action::Destroy, config))
}

fn fault(kind: FaultKind, host: HostNumber) -> Event {
    Event::Suffer(Fault(kind, host))
}

fn creates() -> Vec<Written> {
    let lost_state = Command { state: WhichState::Lost, ..command(three()) };
    vec![
        story("create", three(), []),
        story("create-with-auth", Config { auth_enabled: Some(true), ..on(&[1]) }, []),
        story("create-resumes-data", three(), [destroy(three()), apply(three())]),
        story(
            "create-from-a-snapshot",
            on(&[1]),
            [Event::TakeSnapshot, destroy(on(&[1])), apply(restoring(on(&[2, 3, 4])))],
        ),
        story("create-with-a-lost-state", three(), [Event::Run(lost_state)])
            .needs(LiveClusterIsNotTakenOver, "two voters were stopped"),
    ]
}

fn edits() -> Vec<Written> {
    let moved = Config {
        members: vec![Placement::on(1), Placement::on(2), Placement { host: 4, ..Placement::on(3) }],
        ..three()
    };
    let other_data_dir =
        Config { members: vec![Placement { has_other_data_dir: true, ..Placement::on(1) }], ..three() };
    let killed_grow = command(on(&[1, 2, 3, 4, 5])).with(After("create a helper"), Kill);
    vec![
        story("grow-from-one-to-three", on(&[1]), [apply(three())]).needs(CatchUpBeforePromotion, "cost the quorum"),
        story("shrink-without-the-leader", three(), [apply(on(&[2]))]),
        story("replace-every-member", three(), [apply(on(&[4, 5, 6]))]),
        story("move-a-member", three(), [apply(moved)]),
        story("move-the-only-members-data", on(&[1]), [apply(other_data_dir)]),
        story("roll", three(), [apply(rolled())]).needs(HandOverLeadership, "without a handover"),
        story("upgrade", Config { version: 0, ..three() }, [apply(three())]),
        story("killed-grow-is-undone", three(), [Event::Run(killed_grow), apply(three())])
            .needs(NewHostsAreAnnounced, "helper container"),
    ]
}

fn edits_that_cannot_work() -> Vec<Written> {
    let crashing = |config| Config { flags: Flags::Crashing, ..config };
    vec![
        story("member-does-not-come-back", three(), [apply(crashing(three()))]),
        story("learner-cannot-start", three(), [apply(crashing(on(&[1, 2, 3, 4]))), apply(three())]),
        story("unknown-flag", three(), [apply(Config { flags: Flags::Unknown, ..three() })]),
        story("downgrade", three(), [apply(Config { version: 0, ..three() })])
            .needs(VersionsMoveOneStepUp, "a version that it cannot use"),
        story("new-host-does-not-answer", three(), [fault(PoweredOff, 4), apply(on(&[1, 2, 4])), apply(three())]),
    ]
}

fn dead_hosts() -> Vec<Written> {
    let quorum_is_lost =
        [fault(PoweredOff, 2), fault(PoweredOff, 3), apply(on(&[1, 4, 5])), fault(Recovered, 2), apply(on(&[1, 2, 4]))];
    let last_copy = [fault(ContainerStopped, 3), fault(DataWiped, 1), fault(DataWiped, 2), apply(on(&[1, 2]))];
    vec![
        story("dead-host-is-replaced", three(), [fault(PoweredOff, 3), apply(on(&[1, 2, 4]))]),
        story("silent-host-is-replaced", three(), [fault(Unplugged, 3), apply(on(&[1, 2, 4]))])
            .with_silent_dead_hosts(),
        story("unreachable-host-is-left-alone", three(), [fault(SshDown, 3), apply(three())]),
        story(
            "restart-would-cost-the-quorum",
            with_resources(&[3], on(&[1, 2])),
            [fault(PoweredOff, 3), apply(with_resources(&[3], Config { flags: Flags::Working(1), ..on(&[1, 2]) }))],
        )
        .needs(QuorumWithoutTheStopped, "cost the quorum"),
        story("removal-would-cost-the-quorum", three(), [fault(PoweredOff, 3), apply(on(&[1, 3]))])
            .needs(QuorumWithoutTheRemoved, "cost the quorum"),
        story("quorum-is-lost", three(), quorum_is_lost),
        story("last-copy-cannot-leave", three(), last_copy).needs(CopiesOutliveTheRemoved, "the last copy"),
    ]
}

fn repairs() -> Vec<Written> {
    let repair = |name, faults: &[FaultKind]| {
        story(name, purging(three()), faults.iter().map(|kind| fault(*kind, 1)).chain([apply(purging(three()))]))
    };
    let all_stopped = [1, 2, 3].map(|host| fault(ContainerStopped, host));
    vec![
        repair("container-paused", &[ContainerPaused]),
        repair("container-removed", &[ContainerRemoved]),
        repair("config-directory-deleted", &[ConfigDirectoryDeleted]),
        repair("leader-wiped", &[DataWiped]),
        repair("container-and-data-gone", &[ContainerRemoved, DataWiped])
            .needs(NeverStartWithoutData, "without its data"),
        repair("data-unreadable", &[ReadErrors]).needs(UnknownIsNotAbsent, "intact data was removed"),
        repair("data-damaged", &[DataDamaged]),
        repair("disk-not-mounted", &[RebootedWithoutDataDisk]).needs(MissingDiskIsNotLostData, "not mounted"),
        repair("removed-with-etcdctl", &[RemovedWithEtcdctl]).needs(RepairNeverPurges, "a wanted member was purged"),
        repair("space-alarm", &[SpaceAlarm]),
        story("all-containers-stopped", three(), all_stopped.into_iter().chain([apply(three())])),
    ]
}

fn certificates() -> Vec<Written> {
    let new_ca = |config| Config { ca: Some(0), ..config };
    let with_auth = || Config { auth_enabled: Some(true), ..three() };
    let torn_renewal = command(three()).with(Step("write the certificates"), TearWrite);
    let single_files = [1, 2, 3].map(|host| fault(SingleFilesMounted, host));
    // m2 has its new container then, and m3 has new files under its old one.
    let killed_repair = Event::Run(command(three()).with(Effect(13), Kill));
    let single_files_with_kill = single_files.clone().into_iter().chain([Event::PassDays(400), killed_repair]);
    let locked_out = [fault(RootRoleRevoked, 1), apply(with_auth()), fault(RootRoleGranted, 1)];
    vec![
        story("new-ca", three(), [apply(new_ca(three()))])
            .needs(AdmitBeforeShowing, "rejects the new one")
            .needs(TrustWhatIsInUse, "failed without a cause"),
        story(
            "new-ca-reverted-with-auth",
            with_auth(),
            [apply(new_ca(with_auth())), Event::DropLastState, apply(with_auth())],
        )
        .needs(FallbackCertificateIsLeft, "failed without a cause"),
        story("renewal-is-torn", three(), [Event::PassDays(340), Event::Run(torn_renewal)])
            .needs(CertificatesAreWrittenWhole, "cut off"),
        story("renewal-on-a-slow-clock", five(0), [Event::PassDays(340), fault(ClockHoursBehind, 3), apply(five(1))])
            .needs(HostClocksAreChecked, "left a voter down"),
        story("certificates-expired", three(), [Event::PassDays(400), apply(three())]),
        story("ca-expired", three(), [Event::PassDays(4000), apply(three())]).with_lasting_connections(),
        story("single-files-expired", three(), single_files.into_iter().chain([Event::PassDays(400), apply(three())]))
            .with_lasting_connections()
            .needs(RecreateOneAtATime, "two voters were stopped"),
        story("repair-of-single-files-is-killed", three(), single_files_with_kill).with_lasting_connections(),
        story("peers-reject-new-certificates", three(), [apply(Config { names_nat_addresses: false, ..three() })])
            .with_lasting_connections()
            .behind_nat()
            .needs(NewCertificatesAreProved, "cost the quorum"),
        story("permission-denied", with_auth(), locked_out).needs(LockoutIsNotLostQuorum, "said to have no quorum"),
    ]
}

fn restores() -> Vec<Written> {
    let restored = || [Event::TakeSnapshot, apply(restoring(three()))].into_iter();
    let etc_is_lost = [1, 2, 3].map(|host| fault(ConfigDirectoryDeleted, host));
    let rebuilt = |hosts| apply(rebuilding_from(3, on(hosts)));
    let old_hosts_return = [
        fault(Unplugged, 1),
        fault(Unplugged, 2),
        rebuilt(&[3]),
        fault(Recovered, 1),
        fault(Recovered, 2),
        fault(Unplugged, 3),
        rebuilt(&[1, 2, 3]),
    ];
    let renamed = Config { members: vec![Placement { name: 3, ..Placement::on(1) }], ..three() };
    let moved_after_restore = [
        Event::TakeSnapshot,
        apply(restoring(on(&[1]))),
        apply(restoring(on(&[2]))),
        destroy(on(&[2])),
        apply(restoring(renamed)),
    ];
    let switch = After("remove");
    let interrupted = command(restoring(three())).with(switch, CtrlC).with(switch, Stall);
    vec![
        story("restore", three(), restored()),
        story("restore-is-interrupted", three(), [Event::TakeSnapshot, Event::Run(interrupted)])
            .needs(StoppedMembersOutlastCtrlC, "Ctrl-C left"),
        story(
            "restore-outlives-etc",
            three(),
            restored().chain([destroy(three())]).chain(etc_is_lost).chain([apply(three())]),
        )
        .needs(MarkerNamesCurrentData, "from before a restore"),
        story("restore-runs-once", on(&[1]), moved_after_restore).needs(RestoreRunsOnce, "a second time"),
        story(
            "restore-cannot-stop-members",
            three(),
            [Event::TakeSnapshot, fault(SshDown, 2), fault(SshDown, 3), apply(restoring(on(&[1])))],
        )
        .needs(RestoreStopsEveryMember, "two clusters serve"),
        story("rebuild-with-a-quorum", three(), [rebuilt(&[1, 2, 3])]).needs(RebuildNeedsLostQuorum, "taken down"),
        story(
            "rebuild-from-a-restarted-member",
            three(),
            [fault(PoweredOff, 1), fault(PoweredOff, 2), fault(Rebooted, 3), rebuilt(&[3, 4, 5])],
        ),
        story("rebuild-outranks-old-hosts", three(), old_hosts_return).needs(NewestRecordWins, "has been replaced"),
    ]
}

fn purges() -> Vec<Written> {
    let returns = || [apply(on(&[1, 2])), apply(purging(three()))].into_iter();
    let restored_and_destroyed = [Event::TakeSnapshot, apply(restoring(purging(three()))), destroy(purging(three()))];
    vec![
        story(
            "destroy-on-reinstalled-hosts",
            three(),
            [fault(Reinstalled, 2), fault(Reinstalled, 3), destroy(three())],
        ),
        story("destroy-with-purge", purging(three()), [destroy(purging(three()))]),
        story("damaged-member-leaves", purging(three()), [fault(DataDamaged, 3), apply(purging(on(&[1, 2])))])
            .needs(DamagedDataIsSetAside, "damaged data was purged"),
        story("member-returns-to-its-old-data", three(), returns().chain(restored_and_destroyed))
            .needs(OtherDataIsNeverPurged, "set aside was purged"),
    ]
}

fn member_resources() -> Vec<Written> {
    let two = || with_resources(&[2, 3], on(&[1]));
    let other_data_dir = Config {
        members: vec![Placement { has_other_data_dir: true, ..Placement::on(1) }],
        ..with_resources(&[2], on(&[1]))
    };
    let with_auth = |ca| Config { ca, auth_enabled: Some(true), ..with_resources(&[2], on(&[1])) };
    let replace = |create_before_destroy, config| {
        Event::Run(Command::new(Action::ReplaceMember { address: 3, create_before_destroy }, config))
    };
    let moved = Config { member_resources: vec![Placement::on(2), Placement { host: 4, ..Placement::on(3) }], ..two() };
    vec![
        story("member-resources-join-and-leave", on(&[1]), [apply(two()), apply(on(&[1]))]),
        story("member-resource-gets-a-new-ca-with-auth", with_auth(None), [apply(with_auth(Some(0)))]),
        story(
            "last-recorded-member-cannot-leave",
            with_resources(&[2], on(&[1])),
            [fault(ConfigDirectoryDeleted, 1), apply(other_data_dir)],
        ),
        story("member-resource-is-replaced", two(), [replace(false, two())]),
        story("member-resource-is-moved-and-deposed", two(), [replace(true, moved)])
            .needs(ResourcesOwnById, "intact data was removed"),
        story("member-resources-after-a-restore", two(), [Event::TakeSnapshot, apply(restoring(two()))]),
    ]
}

fn locks() -> Vec<Written> {
    let frozen = |when, other: Command| {
        Event::Run(Command { while_frozen: Some(Box::new(other)), ..command(rolled()).with(when, Freeze) })
    };
    let other = || command(Config { flags: Flags::Working(2), ..three() });
    let unanswered = Command::new(Action::Operate(Chore::Supervise), three()).with(After("grant the lease"), LoseReply);
    let supervised = Command { is_supervised: true, ..command(on(&[1, 2, 4])) };
    vec![
        story(
            "frozen-with-the-lease",
            three(),
            [frozen(After("grant the lease"), other().with(Step("restart m3"), ThawTheOther))],
        )
        .needs(ExpiredLeaseIsLost, "was evicted"),
        story("frozen-between-steps", three(), [frozen(After("remove"), other())])
            .needs(NewerFenceStopsTheRun, "a newer one had taken over"),
        story("supervisor-repairs", three(), [fault(DataWiped, 2), Event::Supervise { commands_ago: 0 }]),
        story("supervisor-gets-no-answer-for-its-lease", three(), [fault(ContainerStopped, 2), Event::Run(unanswered)]),
        story("supervisor-during-an-apply", three(), [Event::Run(supervised)]),
        story("supervisor-with-an-old-state", three(), [apply(rolled()), Event::Supervise { commands_ago: 1 }])
            .needs(SupervisorYields, "out of date"),
    ]
}

fn runtimes() -> Vec<Written> {
    use RuntimeKind::*;
    let under = |runtime, config| Config { runtime, ..config };
    let mixed = Config { exception: Some((2, Podman)), ..under(Systemd, three()) };
    let cut_off = command(under(Systemd, three())).with(After("create"), Kill);
    let crashing = Config { flags: Flags::Crashing, ..three() };
    vec![
        story("create-under-systemd", under(Systemd, three()), []),
        story("docker-to-systemd", three(), [apply(under(Systemd, three()))])
            .needs(RecordNamesEveryRuntime, "failed without a cause")
            .needs(FilesFollowTheirUser, "failed without a cause"),
        story("mixed-runtimes-to-docker", mixed, [apply(three())]),
        story("runtime-change-is-reverted", three(), [Event::Run(cut_off), fault(Rebooted, 2), apply(three())]),
        story("runtime-change-is-put-back", under(Systemd, three()), [apply(crashing), apply(under(Systemd, three()))]),
        story(
            "restore-under-another-runtime",
            three(),
            [Event::TakeSnapshot, apply(under(Systemd, restoring(three())))],
        ),
    ]
}

fn wal_dirs() -> Vec<Written> {
    let separate = |config| Config { has_wal_dir: true, ..config };
    let apart = || separate(three());
    let rebuilt = apply(separate(rebuilding_from(3, on(&[3]))));
    vec![
        story("wal-dir-is-added", three(), [apply(apart())]),
        story(
            "wal-dir-is-wiped",
            purging(apart()),
            [fault(WalDirWiped, 1), fault(Rebooted, 1), apply(purging(apart()))],
        ),
        story(
            "wal-dir-is-restored-and-resumed",
            apart(),
            [Event::TakeSnapshot, apply(restoring(apart())), destroy(apart()), apply(apart())],
        ),
        story(
            "wal-dir-is-rebuilt-from",
            apart(),
            [fault(PoweredOff, 1), fault(PoweredOff, 2), fault(Rebooted, 3), rebuilt],
        ),
        story(
            "wal-dirs-are-missing",
            apart(),
            [destroy(apart())]
                .into_iter()
                .chain([1, 2, 3].map(|host| fault(WalDirWiped, host)))
                .chain([apply(apart())]),
        )
        .needs(HalfOfTheDataIsNotPassedOver, "beside a database"),
        story(
            "wal-dir-is-forgotten",
            apart(),
            [destroy(apart())]
                .into_iter()
                .chain([1, 2, 3].map(|host| fault(ConfigDirectoryDeleted, host)))
                .chain([apply(three()), apply(apart())]),
        )
        .needs(MovedWalIsNotLostData, "passed over the data"),
    ]
}

fn revocations() -> Vec<Written> {
    let revoke = |serial, config| Event::Run(Command::new(Action::RevokeAndApply(serial), config));
    let mixed = || with_resources(&[3], on(&[1, 2]));
    vec![
        story(
            "certificates-are-revoked",
            mixed(),
            [revoke(1, mixed()), revoke(2, mixed()), apply(with_resources(&[3], on(&[1, 2, 4])))],
        ),
        story("revocation-waits-for-a-repair", three(), [fault(ContainerStopped, 2), revoke(1, three())]),
        story("revocation-misses-a-host", three(), [revoke(1, three()), fault(SshDown, 3), revoke(2, three())]),
    ]
}
