//! What Docker and Podman do with containers, and systemd with units.

use super::{Condition, HostNumber, World};
use crate::runtime::RuntimeKind;
use crate::runtime::{Container, InspectedContainer, RunState};
use anyhow::{Context, Result, ensure};
use std::time::Duration;

const RESTART_DELAY: Duration = Duration::from_secs(2);

pub struct FakeContainer {
    pub inspected: InspectedContainer,
    /// Of its last run.
    pub log: String,
    restarts_at: Duration,
}

impl World {
    pub fn container(&mut self, host: HostNumber, id: &str) -> Option<&mut FakeContainer> {
        self.host(host).containers.iter_mut().find(|container| container.inspected.id == id)
    }

    /// Each runtime has names of its own.
    pub fn find_container(
        &self,
        host: HostNumber,
        runtime: RuntimeKind,
        id_or_name: &str,
    ) -> Option<&InspectedContainer> {
        let mut all = self.hosts[&host].containers.iter().map(|container| &container.inspected);
        all.find(|found| found.config.runtime == runtime && [&*found.id, &*found.config.name].contains(&id_or_name))
    }

    pub fn create_container(&mut self, host: HostNumber, config: &Container, restarts_itself: bool) -> Result<String> {
        ensure!(
            self.find_container(host, config.runtime, &config.name).is_none(),
            "the container name {} is already in use",
            config.name
        );
        ensure!(
            self.hosts[&host].images.contains(&(config.runtime, config.image.clone())),
            "no such image: {}",
            config.image
        );
        self.check_mounts(host, config)?;
        let id = format!("{:012}", self.new_id());
        let inspected = InspectedContainer {
            id: id.clone(),
            config: config.clone(),
            image_id: config.image.clone(),
            status: RunState::Stopped,
            status_text: String::new(),
            started_at: String::new(),
            restart_count: 0,
            exit_code: 0,
            restarts_itself,
            can_be_renamed: config.runtime.is_docker(),
            removes_itself: false,
        };
        self.host(host).containers.push(FakeContainer { inspected, log: String::new(), restarts_at: Duration::ZERO });
        Ok(id)
    }

    fn check_mounts(&self, host: HostNumber, config: &Container) -> Result<()> {
        for mount in &config.mounts {
            ensure!(
                self.hosts[&host].disk.get(&mount.source).is_some(),
                "bind source path does not exist: {}",
                mount.source
            );
        }
        Ok(())
    }

    pub fn start_container(&mut self, host: HostNumber, id: &str) -> Result<()> {
        let container = &mut self.container(host, id).context("no such container")?.inspected;
        ensure!(container.status != RunState::Paused, "cannot start a paused container");
        if container.status == RunState::Stopped {
            container.restart_count = 0;
            self.run_container(host, id)?;
        }
        Ok(())
    }

    fn run_container(&mut self, host: HostNumber, id: &str) -> Result<()> {
        let run = self.new_id();
        let container = &mut self.container(host, id).context("no such container")?.inspected;
        container.status = RunState::Stopped;
        let (id, config) = (container.id.clone(), container.config.clone());
        self.check_mounts(host, &config)?;
        let container = self.container(host, &id).context("no such container")?;
        (container.inspected.status, container.inspected.exit_code) = (RunState::Running, 0);
        (container.inspected.started_at, container.log) = (run.to_string(), String::new());
        if let Err(last_words) = self.start_etcd(host, &id, &config) {
            self.crash(host, &id, &last_words);
        }
        Ok(())
    }

    pub(super) fn crash(&mut self, host: HostNumber, id: &str, last_words: &str) {
        self.processes.retain(|process| process.container != id);
        let restarts_at = self.now + RESTART_DELAY;
        self.settle_again_at(restarts_at);
        let Some(container) = self.container(host, id) else { return };
        container.log = format!("{{\"level\":\"fatal\",\"msg\":\"{last_words}\"}}\n");
        container.restarts_at = restarts_at;
        let inspected = &mut container.inspected;
        inspected.exit_code = 1;
        inspected.restart_count += i64::from(inspected.restarts_itself);
        inspected.status = if inspected.restarts_itself { RunState::Restarting } else { RunState::Stopped };
    }

    /// etcd exits with 0 then, and systemd restarts only a unit that has failed.
    pub(super) fn exit_as_removed(&mut self, host: HostNumber, id: &str) {
        self.crash(host, id, "the member has been permanently removed from the cluster");
        if let Some(FakeContainer { inspected, .. }) =
            self.container(host, id).filter(|found| found.inspected.config.runtime.is_systemd())
        {
            (inspected.status, inspected.exit_code, inspected.restart_count) = (RunState::Stopped, 0, 0);
        }
    }

    pub fn stop_container(&mut self, host: HostNumber, id: &str) {
        let Some(container) = self.container(host, id) else { return };
        container.inspected.status = RunState::Stopped;
        let id = container.inspected.id.clone();
        self.processes.retain(|process| process.container != id);
    }

    pub fn remove_container(&mut self, host: HostNumber, id: &str) {
        self.stop_container(host, id);
        self.host(host).containers.retain(|container| container.inspected.id != id);
    }

    pub fn rename_container(&mut self, host: HostNumber, id: &str, name: &str) -> Result<()> {
        ensure!(
            self.find_container(host, RuntimeKind::Docker, name).is_none(),
            "the container name {name} is already in use"
        );
        let container = self.container(host, id).filter(|found| found.inspected.can_be_renamed);
        container.context("no such container")?.inspected.config.name = name.into();
        Ok(())
    }

    pub fn set_paused(&mut self, host: HostNumber, id: &str, is_paused: bool) {
        let Some(process) = self.processes.iter_mut().find(|process| process.container == id) else { return };
        process.is_paused = is_paused;
        if let Some(container) = self.container(host, id) {
            container.inspected.status = if is_paused { RunState::Paused } else { RunState::Running };
        }
    }

    /// When the host is up again, Docker starts the containers that ran and that have a restart policy. Podman and systemd
    /// start those that were stopped too.
    pub fn power_off(&mut self, number: HostNumber) {
        self.processes.retain(|process| process.host != number);
        let host = self.host(number);
        host.condition = Condition::Off;
        for container in host.containers.iter_mut().filter(|FakeContainer { inspected, .. }| {
            inspected.status != RunState::Stopped || !inspected.config.runtime.is_docker()
        }) {
            let inspected = &mut container.inspected;
            inspected.status = if inspected.restarts_itself { RunState::Restarting } else { RunState::Stopped };
            container.restarts_at = Duration::ZERO;
        }
    }

    pub(super) fn restart_crashed_containers(&mut self) {
        let mut waiting = vec![];
        for (number, host) in self.hosts.iter().filter(|(_, host)| host.condition != Condition::Off) {
            let crashed = host.containers.iter().filter(|container| container.inspected.status == RunState::Restarting);
            waiting.extend(crashed.map(|container| (*number, container.inspected.id.clone(), container.restarts_at)));
        }
        for (host, id, restarts_at) in waiting {
            if restarts_at > self.now {
                self.settle_again_at(restarts_at);
            } else if self.run_container(host, &id).is_err() {
                self.container(host, &id).into_iter().for_each(|container| container.inspected.exit_code = 128);
            }
        }
    }
}
