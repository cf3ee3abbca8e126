//! Writes one member's files, and makes or replaces its container.

use super::lock::files_among;
use super::poller::Poller;
use super::{Reconciler, time_limit};
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::observer::ETCD_TIMEOUT;
use crate::cluster::planner::inspection::Inspection;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::member_setup::MemberSetup;
use crate::cluster::planner::ownership::PREVIOUS_SUFFIX;
use crate::cluster::planner::{LeafCertificates, Wait};
use crate::cluster::record::Entry;
use crate::cluster::record::PROVIDER_DIR;
use crate::cluster::rule::Rule;
use crate::etcd::log;
use crate::runtime::Container;
use crate::runtime::{File, FileOwner, GRACEFUL_STOP, HostFiles, InspectedContainer, Item, Runtime, parent_and_name};
use crate::ssh::HostError;
use crate::support::{UserError, all_ok, boxed};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(super) struct MemberHost<'a> {
    pub run: &'a Reconciler,
    pub setup: MemberSetup<'a>,
    pub entry: &'a Entry,
    pub runtime: Arc<dyn Runtime>,
    pub owner: FileOwner,
}

impl<'a> MemberHost<'a> {
    pub fn new(run: &'a Reconciler, inventory: &'a Inventory, inspection: &'a Inspection) -> Self {
        let (actor, entry) = (&run.observer.actor, &inspection.entry);
        let setup = MemberSetup { actor, inventory, record: run.lock.newest_record(inventory), inspection };
        Self { run, entry, runtime: run.observer.runtime(entry), owner: setup.owner(), setup }
    }

    /// Without a container, the files are reached through a helper container.
    pub fn files(&self, container: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        self.runtime.files(self.run.observer.helper(&self.entry.key), container)
    }

    pub async fn remove_leftovers(&self) -> Result<()> {
        all_ok(self.setup.inspection.leftovers.iter().map(|id| self.runtime.remove(id))).await.map(drop)
    }

    /// `by_path` may lie in several directories.
    pub async fn write(&self, by_path: &BTreeMap<String, File>, container: Option<&InspectedContainer>) -> Result<()> {
        let (files, mut directories) = (self.files(container), BTreeMap::<&str, Vec<_>>::new());
        for (path, file) in by_path {
            let (directory, name) = parent_and_name(path);
            directories.entry(directory).or_default().push((name.to_owned(), Item::File(file.clone())));
        }
        for (directory, items) in directories {
            match Rule::CertificatesAreWrittenWhole.holds() {
                true => files.write(directory, &items, self.owner).await?,
                false => files.overwrite(directory, &items, self.owner).await?,
            }
        }
        Ok(())
    }

    /// Stops the member, and removes its container. Its data and its files stay.
    pub async fn stop(&self) -> Result<()> {
        let container = self.setup.inspection.container.as_ref().context("its container has gone")?;
        self.run.lock.confirm().await?;
        self.run.observer.connections.close(&self.entry.key.peer_url);
        self.runtime.stop(&container.id, GRACEFUL_STOP).await?;
        self.runtime.remove(&container.id).await
    }

    /// Makes a new container, and does not wait for the member to serve.
    #[boxed]
    pub async fn recreate(&self, trust: &TrustBundle, certificates: LeafCertificates) -> Result<()> {
        let (run, inspection, key) = (self.run, self.setup.inspection, &self.entry.key);
        let container = self.setup.container(trust).context("nothing says how to start it")?;
        // The checks before the first step cover only the wanted members, and a leaving one's host may have been reinstalled.
        if let Some(leaving) = self
            .setup
            .actor
            .member(key)
            .filter(|_| inspection.container.is_none() && self.setup.actor.wanted_member(key).is_none())
        {
            super::preflight::pull(&run.observer, leaving).await?;
        }
        let (config_dir, mut written) = (key.config_dir(), self.setup.files(trust, certificates));
        written.extend(files_among(&config_dir, &run.lock.items()));
        let (inside, outside): (BTreeMap<_, _>, BTreeMap<_, _>) =
            written.clone().into_iter().partition(|(path, _)| parent_and_name(path).0 == config_dir);
        let inside = inside.into_iter().map(|(path, file)| (parent_and_name(&path).1.to_owned(), Item::File(file)));
        let directories = [vec![(&*config_dir, inside.collect())], self.setup.items_by_directory()].concat();
        self.files(None).write_owned(&directories, self.owner).await?;
        self.write(&outside, None).await?;
        self.make_extra_mounts().await?;
        run.observer.connections.close(&key.peer_url);
        // The old container may still vote, so it goes only once the files for the new one are in place.
        let _downtime = inspection.runs().then(|| run.interruption.begin_downtime());
        if let Some(old) = &inspection.container {
            run.lock.confirm().await?;
            self.runtime.stop(&old.id, Duration::from_secs(1)).await?;
            self.runtime.remove(&old.id).await?;
        }
        let id = self.create(&container).await?;
        self.runtime.start(&id).await?;
        self.note_started(&id, written).await;
        Ok(())
    }

    /// Creates the container, and first gives the member's files to a unit's user: an earlier container or a restore may
    /// have written them as root. No container of the member may be running.
    async fn create(&self, container: &Container) -> Result<String> {
        let key = &self.entry.key;
        let owner = match container.owner() {
            FileOwner::ROOT if container.labels.is_empty() => self.owner,
            owner => owner,
        };
        if container.runtime.is_systemd() && owner != FileOwner::ROOT && Rule::FilesFollowTheirUser.holds() {
            // `data_dir` may also hold files that are not etcd's.
            for directory in key.directories() {
                let trees = ["member", "fixtures", PROVIDER_DIR].map(|name| format!("{directory}/{name}"));
                self.files(None).change_owner(directory, &[&trees[..], &[key.config_dir()]].concat(), owner).await?;
            }
        }
        self.runtime.create(container).await
    }

    async fn note_started(&self, id: &str, written: BTreeMap<String, File>) {
        if let Ok(Some(container)) = self.runtime.inspect(id).await {
            self.run.observer.cache.note_started(self.setup.inspection, container, written);
        }
    }

    /// As in the Go provider, a source that ends in a slash is a directory to be made.
    async fn make_extra_mounts(&self) -> Result<()> {
        let mounts = self.setup.actor.wanted_member(&self.entry.key).map_or(&[][..], |member| &member.mounts);
        for mount in mounts {
            if mount.source.ends_with('/') {
                self.files(None).ensure_directory(&mount.source, self.owner).await?;
            }
        }
        Ok(())
    }

    /// Replaces a serving member's container. Docker keeps the old one under another name until the new one serves.
    #[boxed]
    pub async fn restart(&self, trust: &TrustBundle, certificates: LeafCertificates) -> Result<()> {
        let (run, inspection, runtime, key) = (self.run, self.setup.inspection, &self.runtime, &self.entry.key);
        let container = self.setup.container(trust).context("nothing says how to start it")?;
        let old = inspection.container.as_ref().context("its container has gone")?;
        let written = self.setup.files(trust, certificates);
        let originals = inspection.files.current_versions_of(written.keys());
        self.make_extra_mounts().await?;
        if old.config.mounts.iter().all(|mount| mount.target != key.config_dir()) {
            self.files(None).write_owned(&[(&key.config_dir(), vec![])], self.owner).await?;
        }

        if !old.can_be_renamed && !container.host_options.is_empty() {
            self.check_host_options(&container).await?;
        }
        run.lock.confirm().await?;
        run.observer.connections.close(&key.peer_url);
        let mut downtime = Some(run.interruption.begin_downtime());
        // A follower can be killed at any time, so Ctrl-C need not wait for its clients to drain.
        match run.interruption.stop.run_until_cancelled(runtime.stop(&old.id, GRACEFUL_STOP)).await {
            Some(stopped) => stopped?,
            None => runtime.stop(&old.id, Duration::ZERO).await?,
        }
        let mut new_id = None;
        let replace = async {
            if old.can_be_renamed {
                runtime.rename(&old.id, &format!("{}{PREVIOUS_SUFFIX}", container.name)).await?;
            } else {
                runtime.remove(&old.id).await?;
            }
            self.write(&written, Some(old).filter(|old| old.can_be_renamed)).await?;
            let id = new_id.insert(self.create(&container).await?);
            runtime.start(id).await?;
            downtime = None;
            self.note_started(id, written).await;
            self.await_service(id).await
        };
        let error = match replace.await {
            Ok(()) => return runtime.remove(&old.id).await,
            Err(error) if error.is::<HostError>() => return Err(error),
            Err(error) => error,
        };
        drop(downtime);
        // The member may have failed to serve only because a newer run has changed it.
        run.lock.confirm().await?;
        let mut log = String::new();
        if let Some(id) = &new_id {
            log = log_excerpt(&**runtime, id, key).await;
        }
        let outcome = match self.put_back(old, new_id.as_deref(), &originals).await {
            Ok(()) => {
                "It was put back as it was, and no other member was touched after it. Correct or revert the change."
                    .to_owned()
            }
            Err(second) => format!("Putting it back failed too: {second:#}. Revert the change and apply again."),
        };
        let detail = format!("{key} did not serve after its restart: {error:#}. {outcome}{log}");
        bail!(UserError::new("A member did not come back", detail))
    }

    /// Has the engine accept the container's limits and options while the old container still exists. If the engine
    /// rejected them later, the old container could not be put back, since it has the same ones.
    async fn check_host_options(&self, container: &Container) -> Result<()> {
        let Container { name, labels, .. } = self.run.observer.helper(&self.entry.key).container();
        let trial = Container { name, labels, mounts: vec![], ..container.clone() };
        let id =
            self.runtime.create_once(&trial).await.context("a container with its limits and options cannot be made")?;
        self.runtime.remove(&id).await
    }

    async fn put_back(
        &self,
        old: &InspectedContainer,
        new_id: Option<&str>,
        originals: &BTreeMap<String, File>,
    ) -> Result<()> {
        let (runtime, downtime) = (&self.runtime, self.run.interruption.begin_downtime());
        if let Some(id) = new_id {
            runtime.remove(id).await?;
        }
        // On a full disk this fails as the write before it did, which changed nothing.
        let files_put_back = self.write(originals, None).await;
        let id = match runtime.inspect(&old.id).await? {
            Some(kept) if kept.config.name == old.config.name => kept.id,
            Some(kept) => runtime.rename(&kept.id, &old.config.name).await.map(|()| kept.id)?,
            None => self.create(&old.config).await?,
        };
        runtime.start(&id).await?;
        drop(downtime);
        self.await_service(&id).await.map_err(|error| files_put_back.err().unwrap_or(error))
    }

    async fn await_service(&self, id: &str) -> Result<()> {
        let (observer, key) = (&self.run.observer, &self.entry.key);
        let (wait, mut poller) = (Wait::Serving(key.clone()), Poller::default());
        // Ctrl-C leaves time for the member to come back: `interrupt::within` ends this wait.
        let never = CancellationToken::new();
        loop {
            let container = self.runtime.inspect(id).await?.context("its container was removed")?;
            ensure!(container.is_running() && container.restart_count == 0, "it exited");
            let options = || {
                let mut options = observer
                    .connect_options(&Inspection { container: Some(container), ..self.setup.inspection.clone() });
                options
                    .logins
                    .extend(observer.actor.wanted_member(key).into_iter().flat_map(Member::identities).cloned());
                options
            };
            let cause = match observer.connections.ask(&key.peer_url, options, ETCD_TIMEOUT).await {
                Ok(answer) if answer.status.serving => return Ok(()),
                Ok(_) => "it reaches no quorum".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            if poller.wait(&wait.to_string(), &never).await? > time_limit(&wait, &self.setup.inventory.observation) {
                bail!("{cause}");
            }
        }
    }
}

/// The lines of a container's log that are most likely to say what is wrong, set off for a message.
pub(super) async fn log_excerpt(runtime: &dyn Runtime, id: &str, key: &MemberKey) -> String {
    let lines = timeout(Duration::from_secs(3), runtime.logs(id, log::LINES_TO_READ)).await;
    let lines = lines.ok().and_then(Result::ok).unwrap_or_default();
    let advice = log::advice(&lines).map(|advice| format!("\n\n{advice}")).unwrap_or_default();
    match log::excerpt(&lines) {
        excerpt if excerpt.is_empty() => excerpt,
        excerpt => format!("\n\nFrom the log of {key}:\n{excerpt}{advice}"),
    }
}

/// The same for a member, also after this run has removed its container.
pub(super) async fn log_excerpt_of(run: &Reconciler, inventory: &Inventory, key: &MemberKey) -> String {
    let mut excerpt = String::new();
    if let Some(Inspection { entry, container: Some(container), .. }) = inventory.inspections.get(key) {
        excerpt = log_excerpt(&*run.observer.runtime(entry), &container.id, key).await;
    }
    let kept = crate::support::lock(&run.log_excerpts).get(key).cloned();
    kept.filter(|_| excerpt.is_empty()).unwrap_or(excerpt)
}
