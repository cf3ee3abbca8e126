//! Real Terraform, sshd, Docker, Podman, systemd and etcd. These run with `TF_ACC=1`, as root, and are listed as ignored otherwise.

#[path = "../lab/mod.rs"]
pub mod lab;

mod access;
mod archiving;
mod backup_files;
mod backups;
mod bad_certificates;
mod bad_changes;
mod ca_generation;
mod certificates;
mod clients;
mod compatibility;
mod configuration;
mod consistent_results;
mod container_failures;
mod destroying;
mod divergence;
mod docker_setups;
mod doctor;
mod draining;
mod examples;
mod go_state;
mod imported_containers;
mod imported_units;
mod install;
mod interruptions;
mod key_storage;
mod lab_checks;
mod lifecycle;
mod locking;
mod lost_sites;
mod manual;
mod member_lifecycle;
mod member_replacement;
mod missing_data;
mod operator;
mod placement;
mod plain_containers;
mod plans;
mod point_in_time;
mod protection;
mod rebuilding;
mod repairs;
mod replaced_clusters;
mod restoring;
mod runbook;
mod runtimes;
mod s3_access;
mod secrets;
mod short_form;
mod sized_clusters;
mod snapshot_uploads;
mod space;
mod ssh_config;
mod stale_data;
mod supervision;
mod survival;
mod systemd_access;
mod systemd_stories;
mod takeover;
mod users_and_roles;
mod write_only;

use libtest_mimic::{Arguments, Trial};

struct Test {
    name: &'static str,
    run: fn(),
    /// It takes minutes of CPU, so it runs only with `SLOW=1` or when it is named.
    is_slow: bool,
}

/// Lists a module's tests.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)? $(; slow: $($slow:ident),* $(,)?)?) => {
        pub(crate) const TESTS: &[$crate::Test] = &[$($crate::tests!(@one $name, false),)* $($($crate::tests!(@one $slow, true),)*)?];
    };
    (@one $name:ident, $is_slow:literal) => {
        $crate::Test { name: concat!(module_path!(), "::", stringify!($name)), run: $name, is_slow: $is_slow }
    };
}

fn main() -> std::process::ExitCode {
    lab::wrapper::run_if_started_as_provider();
    let (arguments, enabled) = (Arguments::from_args(), std::env::var("TF_ACC").is_ok_and(|value| value == "1"));
    if enabled && !arguments.list {
        lab::GO_SETTINGS.set([("GOMAXPROCS", "1"), ("GOGC", "400")]).unwrap();
        lab::prepare();
    }
    let modules = [
        install::TESTS,
        survival::TESTS,
        examples::TESTS,
        key_storage::TESTS,
        ca_generation::TESTS,
        write_only::TESTS,
        s3_access::TESTS,
        archiving::TESTS,
        point_in_time::TESTS,
        backup_files::TESTS,
        doctor::TESTS,
        draining::TESTS,
        divergence::TESTS,
        space::TESTS,
        short_form::TESTS,
        clients::TESTS,
        plans::TESTS,
        docker_setups::TESTS,
        imported_units::TESTS,
        runtimes::TESTS,
        ssh_config::TESTS,
        systemd_access::TESTS,
        systemd_stories::TESTS,
        missing_data::TESTS,
        stale_data::TESTS,
        bad_certificates::TESTS,
        protection::TESTS,
        consistent_results::TESTS,
        member_replacement::TESTS,
        locking::TESTS,
        bad_changes::TESTS,
        repairs::TESTS,
        interruptions::TESTS,
        member_lifecycle::TESTS,
        lifecycle::TESTS,
        placement::TESTS,
        destroying::TESTS,
        certificates::TESTS,
        backups::TESTS,
        restoring::TESTS,
        rebuilding::TESTS,
        operator::TESTS,
        supervision::TESTS,
        users_and_roles::TESTS,
        takeover::TESTS,
        container_failures::TESTS,
        imported_containers::TESTS,
        lost_sites::TESTS,
        manual::TESTS,
        replaced_clusters::TESTS,
        sized_clusters::TESTS,
        snapshot_uploads::TESTS,
        plain_containers::TESTS,
        access::TESTS,
        secrets::TESTS,
        configuration::TESTS,
        lab_checks::TESTS,
        compatibility::TESTS,
    ];
    let runs_slow = arguments.filter.is_some() || std::env::var("SLOW").is_ok_and(|value| value == "1");
    let trial = |&Test { name, run: test, is_slow }: &Test| {
        let run = move || {
            let started = std::time::Instant::now();
            test();
            eprintln!("{name} took {:.0?}", started.elapsed());
            Ok(())
        };
        Trial::test(name.trim_start_matches("acceptance::"), run).with_ignored_flag(!enabled || is_slow && !runs_slow)
    };
    libtest_mimic::run(&arguments, modules.into_iter().flatten().map(trial).collect()).exit_code()
}
