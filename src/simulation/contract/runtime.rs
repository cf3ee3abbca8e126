//! What `Runtime` must do, and how etcd behaves in a container.

use super::{Cluster, eventually};
use crate::runtime::{Container, Mount, Runtime};
use crate::simulation::world::UNKNOWN_FLAG;
use std::time::Duration;

pub async fn check(cluster: &Cluster) {
    for number in [1, 2] {
        let runtime = &*cluster.runtime(number);
        let member = runtime.inspect(&format!("etcd-m{number}")).await.unwrap().unwrap();
        assert!(
            member.is_running()
                && member.restarts_itself
                && runtime.has_image(&cluster.member(number).image_source(&cluster.observer.actor.spec)).await.unwrap()
        );
        let (listed, named) = runtime.list_and_inspect(&member.config.name).await.unwrap();
        assert!(listed.iter().any(|listed| listed.id == member.id && listed.running) && named.unwrap().id == member.id);
        let (listed, named) = runtime.list_and_inspect("absent").await.unwrap();
        assert!(listed.iter().any(|listed| listed.id == member.id && listed.running) && named.is_none());
        let spare = Container { name: "spare".into(), ..member.config };
        a_name_belongs_to_one_container(runtime, &spare).await;
        a_mount_needs_its_source(runtime, &spare).await;
        a_tool_runs_to_its_end(runtime, &spare).await;
        a_container_that_crashes_is_started_again(runtime, &spare).await;
        let address = &cluster.member(number).peer.address;
        assert!(
            runtime.port_is_open(address, 2380).await.unwrap() && !runtime.port_is_open(address, 2381).await.unwrap()
        );
    }
}

async fn a_name_belongs_to_one_container(runtime: &dyn Runtime, container: &Container) {
    let id = runtime.create(container).await.unwrap();
    assert!(runtime.create(container).await.is_err());
    let mut name = &*container.name;
    if runtime.inspect(&id).await.unwrap().unwrap().can_be_renamed {
        name = "renamed";
        runtime.rename(&id, name).await.unwrap();
        assert!(runtime.inspect(&container.name).await.unwrap().is_none());
    }
    let listed = runtime.list().await.unwrap().into_iter().find(|listed| listed.id == id).unwrap();
    assert_eq!((listed.name.as_str(), listed.running, listed.runtime), (name, false, container.runtime));
    assert!(container.labels.iter().all(|(name, value)| listed.labels.get(name) == Some(value)));
    // A container that is gone counts as removed and as stopped.
    runtime.remove(&id).await.unwrap();
    runtime.remove(&id).await.unwrap();
    runtime.stop(&id, Duration::ZERO).await.unwrap();
    assert!(runtime.start(&id).await.is_err());
}

async fn a_mount_needs_its_source(runtime: &dyn Runtime, container: &Container) {
    let mounts = vec![Mount::bind("/var/lib/absent", "/absent")];
    assert!(runtime.create(&Container { mounts, ..container.clone() }).await.is_err());
}

async fn a_tool_runs_to_its_end(runtime: &dyn Runtime, container: &Container) {
    let run = async |args: &[&str]| {
        let args = args.iter().map(|arg| format!("--{arg}")).collect();
        runtime.run(&Container { args, ..container.clone() }).await.unwrap()
    };
    let (version, rejected) = (run(&["version"]).await, run(&[UNKNOWN_FLAG, "version"]).await);
    assert!(version.succeeded && version.output.starts_with("etcd Version: 3.5."), "{}", version.output);
    assert!(!rejected.succeeded && rejected.output.contains("flag provided but not defined"), "{}", rejected.output);
    assert!(runtime.inspect(&container.name).await.unwrap().is_none());
}

async fn a_container_that_crashes_is_started_again(runtime: &dyn Runtime, container: &Container) {
    // The member that runs has the ports.
    let id = runtime.create(container).await.unwrap();
    runtime.start(&id).await.unwrap();
    eventually("it has been restarted", async || {
        runtime.inspect(&id).await.unwrap().filter(|found| found.restart_count > 1)
    })
    .await;
    assert!(runtime.logs(&id, 100).await.unwrap().contains("address already in use"));
    runtime.remove(&id).await.unwrap();
}
