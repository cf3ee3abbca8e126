//! Several runtimes of one host as one, for a member whose `runtime` is changing. A change of runtime is then a restart
//! like any other: the old container is in one runtime, and the new one is made in another.

use super::{ByteStream, LogStart, Runtimes};
use super::{
    Container, Finished, Helper, HostFiles, ImageSource, InspectedContainer, LineReader, ListedContainer, Runtime,
    RuntimeKind,
};
use crate::ssh::Route;
use crate::support::{Timestamp, all_ok};
use anyhow::{Context, Result};
use async_trait::async_trait;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub fn combine(kinds: &Runtimes, open: impl Fn(RuntimeKind) -> Arc<dyn Runtime>) -> Arc<dyn Runtime> {
    let host = open(kinds.for_files());
    if kinds.are_several() {
        Arc::new(Mixed { all: kinds.iter().map(|kind| (kind, open(kind))).collect(), host })
    } else {
        host
    }
}

struct Mixed {
    all: BTreeMap<RuntimeKind, Arc<dyn Runtime>>,
    /// Answers what concerns the host as a whole.
    host: Arc<dyn Runtime>,
}

impl Mixed {
    fn of(&self, kind: RuntimeKind) -> Result<&dyn Runtime> {
        Ok(&**self.all.get(&kind).with_context(|| format!("the record does not name {kind} for {}", self.route()))?)
    }

    async fn holder_of(&self, id: &str) -> Result<Option<&dyn Runtime>> {
        self.inspect(id).await?.map(|found| self.of(found.config.runtime)).transpose()
    }

    async fn existing_holder_of(&self, id: &str) -> Result<&dyn Runtime> {
        self.holder_of(id).await?.with_context(|| format!("{id} has been removed from {}", self.route()))
    }
}

#[async_trait]
impl Runtime for Mixed {
    fn route(&self) -> &Route {
        self.host.route()
    }

    fn clock(&self) -> Timestamp {
        self.host.clock()
    }

    fn is_connected(&self) -> bool {
        self.host.is_connected()
    }

    fn is_silent(&self) -> bool {
        self.host.is_silent()
    }

    fn unreachable_for(&self) -> Duration {
        self.host.unreachable_for()
    }

    fn disconnect(&self) {
        self.all.values().for_each(|runtime| runtime.disconnect());
    }

    async fn reach(&self) -> Result<()> {
        all_ok(self.all.values().map(|runtime| runtime.reach())).await.map(drop)
    }

    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool> {
        self.host.port_is_open(address, port).await
    }

    fn files(&self, helper: Helper, _: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        self.host.files(helper, None)
    }

    fn docker_socket(&self) -> Option<String> {
        self.all.values().find_map(|runtime| runtime.docker_socket())
    }

    async fn list(&self) -> Result<Vec<ListedContainer>> {
        Ok(all_ok(self.all.values().map(|runtime| runtime.list())).await?.concat())
    }

    /// Should two runtimes have the name, the container that runs counts.
    async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>> {
        let found = all_ok(self.all.values().map(|runtime| runtime.inspect(container))).await?;
        Ok(found.into_iter().flatten().max_by_key(InspectedContainer::is_running))
    }

    async fn create(&self, container: &Container) -> Result<String> {
        self.of(container.runtime)?.create(container).await
    }

    async fn create_once(&self, container: &Container) -> Result<String> {
        self.of(container.runtime)?.create_once(container).await
    }

    async fn start(&self, id: &str) -> Result<()> {
        self.existing_holder_of(id).await?.start(id).await
    }

    async fn resume(&self, container: &InspectedContainer) -> Result<()> {
        self.of(container.config.runtime)?.resume(container).await
    }

    async fn stop(&self, id: &str, grace: Duration) -> Result<()> {
        let Some(runtime) = self.holder_of(id).await? else { return Ok(()) };
        runtime.stop(id, grace).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        let Some(runtime) = self.holder_of(id).await? else { return Ok(()) };
        runtime.remove(id).await
    }

    async fn rename(&self, id: &str, name: &str) -> Result<()> {
        self.existing_holder_of(id).await?.rename(id, name).await
    }

    async fn logs(&self, id: &str, lines: usize) -> Result<String> {
        self.existing_holder_of(id).await?.logs(id, lines).await
    }

    async fn logs_of_last_run(&self, container: &InspectedContainer, lines: usize) -> Result<String> {
        self.of(container.config.runtime)?.logs_of_last_run(container, lines).await
    }

    async fn stream_logs(&self, container: &InspectedContainer, start: LogStart, follow: bool) -> Result<ByteStream> {
        self.of(container.config.runtime)?.stream_logs(container, start, follow).await
    }

    async fn find_in_log(&self, container: &InspectedContainer, read: LineReader) -> Option<u64> {
        self.of(container.config.runtime).ok()?.find_in_log(container, read).await
    }

    async fn has_image(&self, image: &ImageSource) -> Result<bool> {
        self.of(image.runtime)?.has_image(image).await
    }

    async fn ensure_image(&self, image: &ImageSource) -> Result<String> {
        self.of(image.runtime)?.ensure_image(image).await
    }

    async fn run(&self, container: &Container) -> Result<Finished> {
        self.of(container.runtime)?.run(container).await
    }
}
