//! Finds the etcd processes of one host in each runtime, and describes each as a container.

use super::settings::Settings;
use crate::cluster::config::flags;
use crate::runtime::docker::Docker;
use crate::runtime::systemd::{RunningUnit, is_read_by_etcd};
use crate::runtime::{Container, Helper, HostFiles, HostRuntimes, InspectedContainer, Mount, Runtime, RuntimeKind};
use crate::runtime::{file_name, parent_and_name, within};
use crate::ssh::Route;
use crate::support::all_ok;
use anyhow::{Context, Result};
use std::sync::Arc;

pub(super) struct RunningEtcd {
    pub found: InspectedContainer,
    /// Without the variables that come from its image.
    container: Container,
    /// Set for a unit that the provider did not write, whose paths are the host's own and may be relative.
    working_directory: Option<String>,
    /// None under systemd.
    engine: Option<Docker>,
    pub runtime: Arc<dyn Runtime>,
    helper: Helper,
}

pub(super) async fn on_host(hosts: &HostRuntimes, route: &Route, kind: RuntimeKind) -> Result<Vec<RunningEtcd>> {
    let describe = |found: InspectedContainer, container, working_directory, engine| RunningEtcd {
        helper: hosts.docker(route).helper(&found.config.name, &found.image_id),
        runtime: hosts.open(route, kind),
        found,
        container,
        working_directory,
        engine,
    };
    if kind.is_systemd() {
        let of_unit = |unit: RunningUnit| match unit.inspected.config.labels.is_empty() {
            true => describe(unit.inspected.clone(), as_container(&unit), Some(unit.working_directory), None),
            false => describe(unit.inspected.clone(), unit.inspected.config, None, None),
        };
        return Ok(hosts.systemd(route).units_running_etcd().await?.into_iter().map(of_unit).collect());
    }
    let engine = hosts.engine(route, kind);
    let listed = engine.list().await?;
    // Podman's list leaves the entrypoint out.
    let likely = listed.iter().filter(|listed| listed.running && (!kind.is_docker() || runs_etcd(&listed.command)));
    let mut running = vec![];
    for found in all_ok(likely.map(|listed| engine.inspect(&listed.id))).await?.into_iter().flatten() {
        if runs_etcd(&[&found.config.entrypoint[..], &found.config.args[..]].concat().join(" ")) {
            let container = Container { env: engine.as_configured(&found).await?.env, ..found.config.clone() };
            running.push(describe(found, container, None, Some(engine.clone())));
        }
    }
    Ok(running)
}

fn runs_etcd(command: &str) -> bool {
    command.split_whitespace().any(|word| file_name(word.trim_matches(['\'', '"'])) == Some("etcd"))
}

/// A unit sees all of its host, and gets many variables from systemd that mean nothing to etcd.
fn as_container(unit: &RunningUnit) -> Container {
    Container {
        image: unit.program.clone(),
        entrypoint: vec![unit.program.clone()],
        args: unit.args.clone(),
        env: unit.env.clone().into_iter().filter(|(name, _)| is_read_by_etcd(name)).collect(),
        user: Some(unit.user.to_string()),
        group: Some(unit.group.to_string()),
        mounts: vec![Mount::bind("/", "/")],
        ..unit.inspected.config.clone()
    }
}

impl RunningEtcd {
    /// By a container's name or ID, or by a unit's name with or without its `.service`.
    pub fn is_named(&self, name: &str) -> bool {
        let own = &self.found.config.name;
        match self.engine {
            Some(_) => own == name || name.len() >= 12 && self.found.id.starts_with(name),
            None => own == name.strip_suffix(".service").unwrap_or(name),
        }
    }

    pub fn files(&self) -> Box<dyn HostFiles> {
        self.runtime.files(self.helper.clone(), Some(&self.found))
    }

    pub async fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::new(&self.container, None)?;
        if let Some(inside) = settings.config_file() {
            let inside = self.absolute(inside);
            let (path, _) = self
                .container
                .host_path(&inside)
                .with_context(|| format!("its configuration file {inside} is not on a mount"))?;
            let file = self.files().read_file(&path).await?.with_context(|| format!("{path} cannot be read"))?;
            settings = Settings::new(&self.container, Some(&file.text()))?;
        }
        if self.working_directory.is_some() {
            let default = format!("{}.etcd", settings.name());
            settings.flags.entry("data-dir".into()).or_insert(default);
            for (_, path) in settings.flags.iter_mut().filter(|(flag, _)| names_a_path(flag)) {
                *path = self.absolute(path);
            }
        }
        Ok(settings)
    }

    fn absolute(&self, path: &str) -> String {
        match &self.working_directory {
            Some(directory) => typed_path::Utf8UnixPath::new(directory).join(path).normalize().into_string(),
            None => path.into(),
        }
    }

    /// The container that would run this etcd again, with its user as a number and a unit's directories as mounts.
    pub async fn container(&self, settings: &Settings) -> Result<Container> {
        let mut container = self.container.clone();
        if self.working_directory.is_some() {
            container.mounts = mounts_for(settings);
        } else if let Some(engine) = &self.engine {
            resolve_names(engine, &self.found.id, &mut container).await?;
        }
        Ok(container)
    }

    /// Of a unit's program. A container's image has the version in its tag.
    pub async fn version(&self) -> Result<Option<String>> {
        if self.engine.is_some() {
            return Ok(None);
        }
        let trial = Container {
            entrypoint: self.container.entrypoint.clone(),
            args: vec!["--version".into()],
            ..Container::default()
        };
        let output = self.runtime.run(&trial).await?.output;
        let version = output.lines().find_map(|line| line.strip_prefix("etcd Version:"));
        Ok(Some(version.with_context(|| format!("{} gives no etcd version", self.container.image))?.trim().into()))
    }
}

fn names_a_path(flag: &str) -> bool {
    flag.ends_with("-file") || flag.ends_with("-dir")
}

/// The data, and the directory of every file that a flag names.
fn mounts_for(settings: &Settings) -> Vec<Mount> {
    let directories = ["data-dir", flags::WAL_DIR].into_iter().filter_map(|flag| settings.flags.get(flag));
    let mut mounts: Vec<_> = directories.map(|path| Mount::bind(path, path)).collect();
    let token_options = settings.flags.get(flags::TOKEN).into_iter().flat_map(|options| options.split(','));
    let token_keys = token_options.filter_map(|option| Some(option.split_once("-key=")?.1));
    let files = settings.flags.iter().filter(|(flag, _)| flag.ends_with("-file")).map(|(_, path)| path.as_str());
    for directory in files.chain(token_keys).map(|path| parent_and_name(path).0) {
        if !mounts.iter().any(|mount| within(directory, &mount.source).is_some()) {
            mounts.push(Mount { read_only: true, ..Mount::bind(directory, directory) });
        }
    }
    mounts
}

/// The provider must know the numbers to write files that the member can read.
async fn resolve_names(engine: &Docker, id: &str, container: &mut Container) -> Result<()> {
    let look_up = async |file: &str, name: &str| {
        let text = engine.read_in_container(id, file).await?;
        let mut lines = text.lines().map(|line| line.split(':').map(String::from).collect::<Vec<_>>());
        lines.find(|fields| fields[0] == name).with_context(|| format!("the {file} in its container has no {name}"))
    };
    let is_name = |text: &String| text != "root" && text.parse::<u32>().is_err();
    if let Some(name) = container.group.clone().filter(is_name) {
        container.group = look_up("/etc/group", &name).await?.get(2).cloned();
    }
    if let Some(name) = container.user.clone().filter(is_name) {
        let fields = look_up("/etc/passwd", &name).await?;
        (container.user, container.group) = (fields.get(2).cloned(), container.group.take().or(fields.get(3).cloned()));
    }
    Ok(())
}
