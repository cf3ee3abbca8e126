//! Real Terraform, sshd, Docker, Podman, systemd and etcd. These run with `TF_ACC=1`, as root, and are listed as ignored otherwise.

#[path = "../lab/mod.rs"]
pub mod lab;

mod access;
mod backups;
mod bad_certificates;
mod bad_changes;
mod certificates;
mod compatibility;
mod configuration;
mod consistent_results;
mod container_failures;
mod destroying;
mod docker_setups;
mod go_state;
mod imported_containers;
mod imported_units;
mod install;
mod interruptions;
mod lab_checks;
mod lifecycle;
mod locking;
mod lost_sites;
mod member_lifecycle;
mod member_replacement;
mod missing_data;
mod operator;
mod placement;
mod plain_containers;
mod protection;
mod rebuilding;
mod repairs;
mod replaced_clusters;
mod restoring;
mod runbook;
mod runtimes;
mod secrets;
mod sized_clusters;
mod snapshot_uploads;
mod ssh_config;
mod stale_data;
mod supervision;
mod survival;
mod systemd_access;
mod systemd_stories;
mod takeover;
mod users_and_roles;

use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn());

/// Lists a module's tests.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}

fn main() -> std::process::ExitCode {
    lab::wrapper::run_if_started_as_provider();
    let (arguments, enabled) = (Arguments::from_args(), std::env::var("TF_ACC").is_ok_and(|value| value == "1"));
    if enabled && !arguments.list {
        lab::prepare();
    }
    let modules = [
        install::TESTS,
        survival::TESTS,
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
    let trial = |&(name, test): &Test| {
        let run = move || {
            let started = std::time::Instant::now();
            test();
            eprintln!("{name} took {:.0?}", started.elapsed());
            Ok(())
        };
        Trial::test(name.trim_start_matches("acceptance::"), run).with_ignored_flag(!enabled)
    };
    libtest_mimic::run(&arguments, modules.concat().iter().map(trial).collect()).exit_code()
}
