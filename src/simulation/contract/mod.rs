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
use crate::cluster::config::{Member, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::reconciler::{Reconciler, create};
use crate::env::{Env, SystemEnv};
use crate::runtime::Runtime;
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
    async fn create(env: Arc<dyn Env>, addresses: [String; 3], ssh: Ssh, image: String) -> Self {
        let member = |(index, address): (usize, String)| MemberConfig {
            name: format!("m{}", index + 1),
            peer_address: address.clone(),
            server_address: address,
            ..MemberConfig::default()
        };
        let members = addresses.into_iter().enumerate().map(member).collect();
        let mut config = ClusterConfig { ssh: Some(ssh), members, ..ClusterConfig::default() };
        config.shared.image = Some(image);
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
        self.observer.network.runtime(&self.member(number).route)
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
    let (simulation, process) = (Simulation::new(Environment::default(), 0), Process::new(&[], None));
    let intent = Intent {
        operation: Operation::Create,
        purge_data: false,
        data_dirs: vec![],
        unchanged_members: Default::default(),
        restore: None,
        has_newest_state: true,
    };
    let run = {
        let shared = &mut *simulation.lock();
        shared.checker.begin_run(intent, &process, &shared.world)
    };
    let env = Arc::new(FakeEnv { simulation, process, run });
    Cluster::create(env, [1, 2, 3].map(world::address), Ssh::default(), "etcd:v3.5.16".into()).await.check().await;
}

#[tokio::test]
#[ignore = "the lab needs root: `make test` runs this"]
async fn sshd_docker_and_etcd_meet_the_contract() {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    lab::prepare();
    let hosts = lab::Lab::new(3);
    let ssh = Ssh { private_key: Some(Secret(lab::read(hosts.file("id")))), ..Ssh::default() };
    Cluster::create(Arc::new(SystemEnv::default()), [1, 2, 3].map(lab::ip), ssh, lab::image(1)).await.check().await;
}
