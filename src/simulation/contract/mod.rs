//! One set of expectations for `Runtime`, `HostFiles` and `EtcdApi`, which the fakes and the real ones must both meet.

mod etcd_api;
mod host_files;
// The contract needs only the hosts, and none of the lab's Terraform.
#[allow(dead_code)]
#[path = "../../../tests/lab/mod.rs"]
mod lab;
mod runtime;

use super::checker::{Intent, Operation};
use super::fakes::FakeEnv;
use super::process::Process;
use super::shared::Simulation;
use super::world::{self, Environment};
use crate::cluster::Actor;
use crate::cluster::config::input::{ClusterConfig, MemberConfig};
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Binary, input::Shared};
use crate::cluster::config::{Member, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::reconciler::{Reconciler, create};
use crate::env::{Env, SystemEnv};
use crate::runtime::Runtime;
use crate::runtime::{RuntimeKind, systemd::Archive};
use crate::ssh::Ssh;
use crate::support::Secret;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// Three members, m1 to m3, that the reconciler has created.
struct Cluster {
    observer: Arc<Observer>,
}

impl Cluster {
    async fn create(env: Arc<dyn Env>, addresses: [String; 3], ssh: Ssh, shared: Shared) -> Self {
        let member = |(index, address): (usize, String)| MemberConfig {
            name: format!("m{}", index + 1),
            peer_address: address.clone(),
            server_address: address,
            ..MemberConfig::default()
        };
        let members = addresses.into_iter().enumerate().map(member).collect();
        let config = ClusterConfig { ssh: Some(ssh), members, shared, ..ClusterConfig::default() };
        let spec = Spec::resolve(&config, None, &Hints::default(), env.now(), &mut vec![]);
        let mut run = Reconciler::new(env, Actor::for_cluster(&spec, None, None), &CancellationToken::new());
        create::create(&mut run, None, Duration::from_secs(300)).await.unwrap();
        Self { observer: run.observer }
    }

    /// `number` counts from 1.
    fn member(&self, number: usize) -> &Member {
        &self.observer.actor.wanted[number - 1]
    }

    fn runtime(&self, number: usize) -> Arc<dyn Runtime> {
        self.observer.runtime_of(self.member(number))
    }

    async fn check(&self) {
        host_files::check(self).await;
        runtime::check(self).await;
        etcd_api::check(self).await;
    }
}

async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_fakes_meet_the_contract() {
    for runtime in RuntimeKind::ALL {
        check_the_fakes(runtime).await;
    }
}

async fn check_the_fakes(runtime: RuntimeKind) {
    let (simulation, process) = (Simulation::new(Environment::default(), 0), Process::new(&[], None));
    let intent = Intent {
        operation: Operation::Create,
        purge_data: false,
        data_dirs: vec![],
        unchanged_members: Default::default(),
        restore: None,
        has_newest_state: true,
        spec_in_state: None,
    };
    let run = {
        let shared = &mut *simulation.lock();
        shared.checker.begin_run(intent, &process, &shared.world)
    };
    let env = Arc::new(FakeEnv { simulation, process, run });
    let shared = program(runtime, "etcd:v3.5.16".into(), Archive::Release { version: "3.5.16".into() });
    Cluster::create(env, [1, 2, 3].map(world::address), Ssh::default(), shared).await.check().await;
}

fn program(runtime: RuntimeKind, image: String, archive: Archive) -> Shared {
    let (image, binary) =
        if runtime.is_systemd() { (None, Some(Binary::Archive(archive))) } else { (Some(image), None) };
    Shared { runtime: Some(runtime), image, binary, ..Shared::default() }
}

#[test]
#[ignore = "the lab needs root: `make test` runs this"]
fn sshd_the_runtimes_and_etcd_meet_the_contract() {
    lab::prepare();
    let check = |runtime: RuntimeKind| {
        let hosts = if runtime.is_docker() { lab::Lab::new(3) } else { lab::Lab::with_systemd(3) };
        if runtime == RuntimeKind::Podman {
            (1..=3).for_each(|host| hosts.enable_podman(host, &[1]));
        }
        let ssh = Ssh { private_key: Some(Secret(lab::read(hosts.file("id")))), ..Ssh::default() };
        let shared =
            program(runtime, lab::image(1), Archive::Given { location: lab::systemd::archive(1), sha256: None });
        lab::load::block_on(async {
            Cluster::create(Arc::new(SystemEnv::default()), [1, 2, 3].map(lab::ip), ssh, shared).await.check().await
        });
    };
    std::thread::scope(|scope| {
        for runtime in RuntimeKind::ALL {
            std::thread::Builder::new().name(runtime.to_string()).spawn_scoped(scope, move || check(runtime)).unwrap();
        }
    });
}
