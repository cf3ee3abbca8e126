//! One runtime on one host.

use super::host_files::FakeFiles;
use super::{Effect, FakeEnv};
use crate::runtime::{ByteStream, ImageSource, LogStart, RuntimeKind};
use crate::runtime::{
    Container, Finished, Helper, HostFiles, InspectedContainer, LineReader, ListedContainer, RunState, Runtime,
};
use crate::simulation::world::{FakeContainer, HostNumber, World, host_at};
use crate::ssh::Route;
use crate::support::{Timestamp, lock};
use anyhow::{Context, Result};
use async_trait::async_trait;
use std::time::Duration;

#[derive(Clone)]
pub(super) struct FakeRuntime {
    pub env: FakeEnv,
    pub route: Route,
    pub host: HostNumber,
    pub kind: RuntimeKind,
}

impl FakeRuntime {
    pub async fn call<T>(
        &self,
        effect: Effect,
        name: &'static str,
        action: impl FnOnce(&mut World, HostNumber) -> Result<T>,
    ) -> Result<T> {
        self.env.call(self.host, (effect, name), |world| action(world, self.host)).await
    }

    /// Runs `work` while the container exists, which it goes on doing if the process is killed meanwhile.
    pub async fn with_helper<T>(
        &self,
        create: impl FnOnce(&mut World, HostNumber) -> Result<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut helper = HelperContainer { runtime: self, id: None };
        self.call(Effect::Minor, "create a helper", |world, host| create(world, host).map(|id| helper.id = Some(id)))
            .await?;
        work.await
    }
}

struct HelperContainer<'a> {
    runtime: &'a FakeRuntime,
    id: Option<String>,
}

impl Drop for HelperContainer<'_> {
    fn drop(&mut self) {
        let FakeRuntime { env, host, .. } = self.runtime;
        let world = &mut env.simulation.lock().world;
        if let Some(id) = self.id.as_ref().filter(|_| !env.process.has_ended() && world.has_ssh(*host)) {
            world.remove_container(*host, id);
        }
    }
}

#[async_trait]
impl Runtime for FakeRuntime {
    fn route(&self) -> &Route {
        &self.route
    }

    fn clock(&self) -> Timestamp {
        self.env.simulation.lock().world.clock_of(self.host)
    }

    fn is_connected(&self) -> bool {
        self.env.simulation.lock().world.has_ssh(self.host)
    }

    fn is_silent(&self) -> bool {
        let world = &self.env.simulation.lock().world;
        world.environment.dead_hosts_are_silent && world.is_cut_off(self.host)
    }

    fn unreachable_for(&self) -> Duration {
        lock(&self.env.process.unreachable_since).get(&self.host).map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn disconnect(&self) {}

    async fn reach(&self) -> Result<()> {
        self.call(Effect::None, "reach", |_, _| Ok(())).await
    }

    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool> {
        let is_open = |world: &mut World, host| {
            let target = host_at(address).unwrap_or(host);
            Ok(!world.is_cut_off(target) && world.listener(target, port).is_some())
        };
        self.call(Effect::None, "probe a port", is_open).await
    }

    fn files(&self, helper: Helper, mounted_in: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        let mounts = mounted_in.map(|container| container.config.mounts.clone()).unwrap_or_default();
        Box::new(FakeFiles { runtime: self.clone(), helper, mounts })
    }

    async fn list(&self) -> Result<Vec<ListedContainer>> {
        let listed = |FakeContainer { inspected, .. }: &FakeContainer| ListedContainer {
            id: inspected.id.clone(),
            runtime: self.kind,
            name: inspected.config.name.clone(),
            running: inspected.is_running(),
            command: inspected.config.args.join(" "),
            labels: inspected.config.labels.clone().into_iter().collect(),
        };
        self.call(Effect::ListContainers, "list", |world, host| {
            Ok(world.hosts[&host]
                .containers
                .iter()
                .filter(|found| found.inspected.config.runtime == self.kind)
                .map(listed)
                .collect())
        })
        .await
    }

    async fn inspect(&self, id: &str) -> Result<Option<InspectedContainer>> {
        self.call(Effect::None, "inspect", |world, host| Ok(world.find_container(host, self.kind, id).cloned())).await
    }

    async fn create(&self, container: &Container) -> Result<String> {
        assert_eq!(container.runtime, self.kind);
        self.call(Effect::Members, "create", |world, host| world.create_container(host, container, true)).await
    }

    async fn create_once(&self, container: &Container) -> Result<String> {
        assert_eq!(container.runtime, self.kind);
        self.call(Effect::Members, "create", |world, host| world.create_container(host, container, false)).await
    }

    async fn start(&self, id: &str) -> Result<()> {
        self.call(Effect::Members, "start", |world, host| world.start_container(host, id)).await
    }

    async fn resume(&self, container: &InspectedContainer) -> Result<()> {
        if container.status != RunState::Paused {
            return self.start(&container.id).await;
        }
        self.call(Effect::Members, "unpause", |world, host| {
            world.set_paused(host, &container.id, false);
            Ok(())
        })
        .await
    }

    async fn stop(&self, id: &str, _: Duration) -> Result<()> {
        self.call(Effect::Members, "stop", |world, host| {
            // At worst a crashing container has just started again, and is stopped before it logs why it crashes.
            if let Some(crashing) =
                world.container(host, id).filter(|found| found.inspected.status == RunState::Restarting)
            {
                crashing.log.clear();
            }
            world.stop_container(host, id);
            Ok(())
        })
        .await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.call(Effect::Members, "remove", |world, host| {
            world.remove_container(host, id);
            Ok(())
        })
        .await
    }

    async fn rename(&self, id: &str, name: &str) -> Result<()> {
        self.call(Effect::Members, "rename", |world, host| world.rename_container(host, id, name)).await
    }

    async fn logs(&self, id: &str, _: usize) -> Result<String> {
        self.call(Effect::None, "logs", |world, host| {
            Ok(world.container(host, id).context("no such container")?.log.clone())
        })
        .await
    }

    async fn logs_of_last_run(&self, container: &InspectedContainer, lines: usize) -> Result<String> {
        self.logs(&container.id, lines).await
    }

    async fn stream_logs(&self, _: &InspectedContainer, _: LogStart, _: bool) -> Result<ByteStream> {
        anyhow::bail!("only the command `logs` streams, and the simulation leaves it out")
    }

    async fn find_in_log(&self, container: &InspectedContainer, read: LineReader) -> Option<u64> {
        self.logs(&container.id, usize::MAX).await.ok()?.lines().find_map(read)
    }

    async fn has_image(&self, image: &ImageSource) -> Result<bool> {
        self.call(Effect::None, "inspect an image", |world, host| {
            Ok(world.hosts[&host].images.contains(&(self.kind, image.name.clone())))
        })
        .await
    }

    async fn ensure_image(&self, image: &ImageSource) -> Result<String> {
        if !self.has_image(image).await? {
            self.call(Effect::Minor, "pull", |world, host| {
                Ok(world.host(host).images.insert((self.kind, image.name.clone())))
            })
            .await?;
        }
        Ok(image.name.clone())
    }

    async fn run(&self, container: &Container) -> Result<Finished> {
        let run = self.call(Effect::Files, "run a tool", |world, host| Ok(world.run_tool(host, container)));
        assert_eq!(container.runtime, self.kind);
        if self.kind.is_systemd() {
            return run.await;
        }
        self.with_helper(|world, host| world.create_container(host, container, false), run).await
    }
}
