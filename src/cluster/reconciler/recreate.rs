//! Writes a member's files and makes its container.

use super::{Poller, Reconciler, time_limit};
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{Bootstrap, Member, MemberKey, StartOptions, flags, labels};
use crate::cluster::observer::{ConnectOptions, ETCD_TIMEOUT, Inspection, Inventory, PREVIOUS, log};
use crate::cluster::planner::{LeafCertificates, Wait};
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, Phase};
use crate::runtime::{Container, Docker, File, Files, InspectedContainer, Item, RunState, parent_and_name, within};
use crate::support::{UserError, join};
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::time::Duration;

type Contents = BTreeMap<String, File>;

impl Reconciler {
    pub(super) fn source_of_leaf_certificates(
        &self,
        member_key: &MemberKey,
        leaf_certificates: LeafCertificates,
    ) -> Option<Member> {
        match leaf_certificates {
            LeafCertificates::Keep => None,
            LeafCertificates::Wanted => self.actor().wanted_member(member_key),
            LeafCertificates::Former => {
                self.actor().former_member(member_key).cloned().or_else(|| self.actor().member(member_key))
            }
        }
    }

    /// By path on the host, and only what differs from what is there.
    pub(super) fn contents(
        &self,
        inventory: &Inventory,
        entry: &Entry,
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) -> Contents {
        let (actor, member_key) = (self.actor(), &entry.key);
        let source = self.source_of_leaf_certificates(member_key, leaf_certificates);
        let mut texts = source.map(|member| member.leaf_files()).unwrap_or_default();
        let bundle: String =
            trust.cas.iter().filter_map(|ca| inventory.cas.get(&ca.fingerprint)).map(|ca| ca.pem()).collect();
        let bundles = [flags::CA, flags::PEER_CA]
            .into_iter()
            .filter_map(|flag| entry.paths.files.get(flag))
            .filter(|_| !bundle.is_empty());
        texts.extend(bundles.map(|path| (path.clone(), bundle.clone())));
        texts.extend(
            actor
                .member(member_key)
                .zip(actor.spec.defaults.pinned.token_key.as_ref())
                .map(|(member, key)| (member.token_path(), key.pem())),
        );
        let present = inventory.inspections.get(member_key).map(|(_, inspection)| &inspection.files);
        let change = |(path, text): (String, String)| {
            let old = present.and_then(|files| files.get(&path));
            // Others on the host may read the files that a member was taken over with.
            let mode =
                old.filter(|_| within(&path, &member_key.config_dir()).is_none()).map_or(File::PRIVATE, |old| old.mode);
            old.is_none_or(|old| old.text() != text || old.mode != mode)
                .then(|| (path, File { mode, ..File::private(text) }))
        };
        texts.into_iter().filter_map(change).collect()
    }

    pub(super) async fn put(
        &self,
        entry: &Entry,
        contents: Contents,
        through: Option<&InspectedContainer>,
    ) -> Result<()> {
        let docker = self.observer.docker(entry);
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.key), through };
        let mut directories = BTreeMap::<&str, Vec<_>>::new();
        for (path, file) in &contents {
            let (directory, name) = parent_and_name(path);
            directories.entry(directory).or_default().push((name.to_owned(), Item::File(file.clone())));
        }
        for (directory, items) in directories {
            files.write(directory, &items, self.owner_of(entry)).await?;
        }
        Ok(())
    }

    pub(super) fn owner_of(&self, entry: &Entry) -> (u64, u64) {
        self.actor().member(&entry.key).map_or((0, 0), |member| member.owner())
    }

    /// A member that is leaving keeps the container that it has, with only its trust changed.
    fn container(&self, inventory: &Inventory, entry: &Entry, trust: &TrustBundle) -> Result<Container> {
        let actor = self.actor();
        let labelled = inventory
            .inspections
            .get(&entry.key)
            .and_then(|(_, inspection)| inspection.found.as_ref())
            .filter(|found| found.container.labels.contains_key(labels::MEMBER_KEY));
        if let Some(found) = labelled.filter(|_| actor.wanted_member(&entry.key).is_none()) {
            let mut all = flags::parse(&found.container.args);
            all.remove(flags::ALLOWED_CN);
            all.extend(trust.common_names.as_ref().map(|names| (flags::ALLOWED_CN.into(), join(names, ","))));
            return Ok(StartOptions::seal(Container { args: flags::print(&all), ..found.container.clone() }, trust));
        }
        let member = actor.member(&entry.key).context("nothing says how to start it")?;
        let token = match self.held(inventory).phase {
            Phase::Bootstrapping { token } => token,
            _ => None,
        };
        let members = member
            .initial_cluster
            .clone()
            .filter(|_| token.is_some())
            .unwrap_or_else(|| self.initial_cluster(inventory, &entry.key));
        let spec = &actor.spec;
        let bootstrap = Bootstrap { members, token };
        Ok(member.container(&StartOptions {
            cluster: &spec.name,
            incarnation: &spec.incarnation,
            pinned: &spec.defaults.pinned,
            trust,
            data_path: &entry.data_path,
            bootstrap,
        }))
    }

    /// etcd matches a joiner's list to the live one by URL. Names only have to differ, and two members may share one.
    fn initial_cluster(&self, inventory: &Inventory, own: &MemberKey) -> String {
        let Some(member_list) =
            inventory.observation.member_list.as_ref().filter(|_| !inventory.observation.bootstrapping)
        else {
            let others = self
                .held(inventory)
                .entries
                .into_iter()
                .map(|entry| entry.key)
                .filter(|member_key| member_key == own || member_key.name != own.name);
            return join(others.map(|member_key| format!("{member_key}={}", member_key.peer_url)), ",");
        };
        let pairs = member_list.iter().flat_map(|peer| {
            let plain = crate::cluster::config::is_name(&peer.name);
            let name = match peer.name.as_str() {
                _ if peer.peer_url == own.peer_url => own.name.clone(),
                name if plain
                    && name != own.name
                    && member_list.iter().filter(|other| other.name == name).count() == 1 =>
                {
                    name.into()
                }
                _ => format!("{:x}", peer.id),
            };
            peer.peer_url.split(',').map(move |url| format!("{name}={url}"))
        });
        join(pairs, ",")
    }

    pub(super) async fn recreate(
        &self,
        inventory: &Inventory,
        entry: &Entry,
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) -> Result<()> {
        let (docker, container) = (self.observer.docker(entry), self.container(inventory, entry, trust)?);
        let (_, inspection) = inventory.inspections.get(&entry.key).context("its host was not seen")?;
        let (config_dir, mut contents) =
            (entry.key.config_dir(), self.contents(inventory, entry, trust, leaf_certificates));
        contents.extend(self.config_dir_items().into_iter().filter_map(|(name, item)| match item {
            Item::File(file) => Some((format!("{config_dir}/{name}"), file)),
            Item::Directory => None,
        }));
        let (inside, outside): (Contents, Contents) =
            contents.clone().into_iter().partition(|(path, _)| parent_and_name(path).0 == config_dir);
        let config_dir_items =
            inside.into_iter().map(|(path, file)| (parent_and_name(&path).1.to_owned(), Item::File(file))).collect();
        let guarded = format!("{}/member/snap", entry.data_path);
        let ancestors = guarded
            .match_indices('/')
            .map(|(end, _)| &guarded[..end])
            .chain([&*guarded])
            .filter(|path| !path.is_empty());
        let mut data_items: Vec<_> = ancestors.map(|path| (path[1..].to_owned(), Item::Directory)).collect();
        data_items.extend(Marker::new(&self.held(inventory), entry).items());
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.key), through: None };
        files
            .write_owned(&[(&config_dir, config_dir_items), (&entry.key.data_dir, data_items)], self.owner_of(entry))
            .await?;
        self.put(entry, outside, None).await?;
        self.make_extra_mounts(&files, entry).await?;
        self.observer.connections.close(&entry.key.peer_url);
        // The old container may still vote, so it goes only once the files for the new one are in place.
        let _downtime = inspection.runs().then(|| self.downtimes.begin());
        if let Some(found) = &inspection.found {
            self.confirm_lock().await?;
            docker.stop_within(&found.id, 1).await?;
            docker.remove(&found.id).await?;
        }
        let id = docker.create(&container).await?;
        docker.start(&id).await?;
        self.observer.started(entry, &id, inspection, contents).await;
        Ok(())
    }

    /// As in the Go provider, a source that ends in a slash is a directory to be made.
    pub(super) async fn make_extra_mounts(&self, files: &Files<'_>, entry: &Entry) -> Result<()> {
        for mount in self
            .actor()
            .wanted_member(&entry.key)
            .iter()
            .flat_map(|member| &member.mounts)
            .filter(|mount| mount.source.ends_with('/'))
        {
            files.ensure_directory(&mount.source, self.owner_of(entry)).await?;
        }
        Ok(())
    }

    /// The old container is kept under another name until the new one serves.
    pub(super) async fn restart(
        &self,
        inventory: &Inventory,
        entry: &Entry,
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) -> Result<()> {
        let (docker, container) = (self.observer.docker(entry), self.container(inventory, entry, trust)?);
        let (_, inspection) = inventory.inspections.get(&entry.key).context("its host was not seen")?;
        let old = inspection.found.as_ref().context("its container has gone")?;
        let contents = self.contents(inventory, entry, trust, leaf_certificates);
        let originals = inspection.current_versions_of(contents.keys());
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.key), through: None };
        self.make_extra_mounts(&files, entry).await?;
        if old.container.mounts.iter().all(|mount| mount.target != entry.key.config_dir()) {
            files.write_owned(&[(&entry.key.config_dir(), vec![])], self.owner_of(entry)).await?;
        }

        self.confirm_lock().await?;
        self.observer.connections.close(&entry.key.peer_url);
        let mut downtime = Some(self.downtimes.begin());
        // A follower can be killed at any time, so Ctrl-C need not wait for its clients to drain.
        match self.stop.run_until_cancelled(docker.stop(&old.id)).await {
            Some(stopped) => stopped?,
            None => docker.stop_within(&old.id, 0).await?,
        }
        let mut new = None;
        let tried = async {
            if !old.removes_itself {
                docker.rename(&old.id, &format!("{}{PREVIOUS}", container.name)).await?;
            } else {
                docker.remove(&old.id).await?;
            }
            self.put(entry, contents.clone(), Some(old).filter(|old| !old.removes_itself)).await?;
            let id = new.insert(docker.create(&container).await?);
            docker.start(id).await?;
            downtime = None;
            self.observer.started(entry, id, inspection, contents).await;
            self.await_service(inventory, entry, id).await
        };
        let Err(error) = tried.await else { return docker.remove(&old.id).await };
        if error.is::<crate::ssh::HostError>() {
            return Err(error);
        }
        drop(downtime);
        let mut log = String::new();
        let put_back = async {
            let downtime = self.downtimes.begin();
            if let Some(id) = &new {
                log = log_excerpt(&docker, id, &entry.key).await;
                docker.remove(id).await?;
            }
            // On a full disk this fails as the write before it did, which changed nothing.
            let files_put_back = self.put(entry, originals, None).await;
            let id = match docker.inspect(&old.id).await? {
                Some(kept) if kept.container.name == old.container.name => kept.id,
                Some(kept) => docker.rename(&kept.id, &old.container.name).await.map(|()| kept.id)?,
                None => docker.create(&old.container).await?,
            };
            docker.start(&id).await?;
            drop(downtime);
            self.await_service(inventory, entry, &id).await.map_err(|error| files_put_back.err().unwrap_or(error))
        };
        let outcome = match put_back.await {
            Ok(()) => "It was put back as it was, and no other member was touched after it. Mend or revert the change."
                .to_owned(),
            Err(second) => format!("Putting it back failed too: {second:#}. Revert the change and apply again."),
        };
        bail!(UserError::new(
            "A member did not come back",
            format!("{} did not serve after its restart: {error:#}. {outcome}{log}", entry.key)
        ))
    }

    async fn await_service(&self, inventory: &Inventory, entry: &Entry, id: &str) -> Result<()> {
        let (docker, wait) = (self.observer.docker(entry), Wait::Serving(entry.key.clone()));
        let mut inspection =
            inventory.inspections.get(&entry.key).map(|(_, inspection)| inspection.clone()).unwrap_or_default();
        let mut poller = Poller::default();
        // Ctrl-C leaves time for the member to come back: `within` ends this wait.
        let never = tokio_util::sync::CancellationToken::new();
        loop {
            let found = docker.inspect(id).await?.context("its container was removed")?;
            if found.status != RunState::Running || found.restart_count > 0 {
                bail!("it exited");
            }
            inspection = Inspection { found: Some(found), ..inspection };
            let mut connect_options = ConnectOptions::new(&docker.host, self.actor(), entry, &inspection);
            connect_options
                .logins
                .extend(self.actor().wanted_member(&entry.key).iter().flat_map(|member| member.identities().cloned()));
            let cause = match self.observer.connections.ask(&entry.key.peer_url, &connect_options, ETCD_TIMEOUT).await {
                Ok(answer) if answer.status.serving => return Ok(()),
                Ok(_) => "it reaches no quorum".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            if poller.wait(&wait.to_string(), &never).await? > time_limit(&wait, inventory) {
                bail!("{cause}");
            }
        }
    }
}

/// The lines most likely to say what is wrong.
pub(super) async fn log_excerpt(docker: &Docker, id: &str, member_key: &MemberKey) -> String {
    let log = tokio::time::timeout(Duration::from_secs(3), docker.logs(id, log::LINES_TO_READ))
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    match log::excerpt(&log) {
        excerpt if excerpt.is_empty() => excerpt,
        excerpt => format!("\n\nFrom the log of {member_key}:\n{excerpt}"),
    }
}
