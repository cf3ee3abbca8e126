//! Writes a member's files and makes its container.

use super::{Engine, Pace, patience};
use crate::cluster::config::trust::Trust;
use crate::cluster::config::{Bootstrap, Launch, Member, Seat, flags, labels};
use crate::cluster::observer::{Door, Look, PATIENCE, PREVIOUS, Survey, log};
use crate::cluster::planner::{Leaves, Wait};
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Entry, Phase};
use crate::runtime::{Container, Docker, File, Files, Found, Item, Status, parent_and_name, within};
use crate::support::{Problem, join};
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::time::Duration;

type Contents = BTreeMap<String, File>;

impl Engine {
    pub(super) fn source_of_leaves(&self, seat: &Seat, leaves: Leaves) -> Option<Member> {
        match leaves {
            Leaves::Keep => None,
            Leaves::Wanted => self.actor().wanted_member(seat),
            Leaves::Former => self.actor().former_member(seat).cloned().or_else(|| self.actor().member(seat)),
        }
    }

    /// By path on the host, and only what differs from what is there.
    pub(super) fn contents(&self, survey: &Survey, entry: &Entry, trust: &Trust, leaves: Leaves) -> Contents {
        let (actor, seat) = (self.actor(), &entry.seat);
        let source = self.source_of_leaves(seat, leaves);
        let mut texts = source.map(|member| member.leaf_files()).unwrap_or_default();
        let bundle: String =
            trust.cas.iter().filter_map(|ca| survey.cas.get(&ca.fingerprint)).map(|ca| ca.pem()).collect();
        let bundles = [flags::CA, flags::PEER_CA]
            .into_iter()
            .filter_map(|flag| entry.paths.files.get(flag))
            .filter(|_| !bundle.is_empty());
        texts.extend(bundles.map(|path| (path.clone(), bundle.clone())));
        texts.extend(
            actor
                .member(seat)
                .zip(actor.spec.defaults.heritage.token_key.as_ref())
                .map(|(member, key)| (member.token_path(), key.pem())),
        );
        let present = survey.looks.get(seat).map(|(_, look)| &look.files);
        let change = |(path, text): (String, String)| {
            let old = present.and_then(|files| files.get(&path));
            // Others on the host may read the files that a member was taken over with.
            let mode = old.filter(|_| within(&path, &seat.home()).is_none()).map_or(File::PRIVATE, |old| old.mode);
            old.is_none_or(|old| old.text() != text || old.mode != mode)
                .then(|| (path, File { mode, ..File::private(text) }))
        };
        texts.into_iter().filter_map(change).collect()
    }

    pub(super) async fn put(&self, entry: &Entry, contents: Contents, through: Option<&Found>) -> Result<()> {
        let docker = self.observer.docker(entry);
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.seat), through };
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
        self.actor().member(&entry.seat).map_or((0, 0), |member| member.owner())
    }

    /// A member that is leaving keeps the container that it has, with only its trust changed.
    fn container(&self, survey: &Survey, entry: &Entry, trust: &Trust) -> Result<Container> {
        let actor = self.actor();
        let labelled = survey
            .looks
            .get(&entry.seat)
            .and_then(|(_, look)| look.found.as_ref())
            .filter(|found| found.container.labels.contains_key(labels::SEAT));
        if let Some(found) = labelled.filter(|_| actor.wanted_member(&entry.seat).is_none()) {
            let mut all = flags::parse(&found.container.args);
            all.remove(flags::ALLOWED_CN);
            all.extend(trust.common_names.as_ref().map(|names| (flags::ALLOWED_CN.into(), join(names, ","))));
            return Ok(Launch::seal(Container { args: flags::print(&all), ..found.container.clone() }, trust));
        }
        let member = actor.member(&entry.seat).context("nothing says how to start it")?;
        let token = match self.held(survey).phase {
            Phase::Founding { token } => token,
            _ => None,
        };
        let members = member
            .initial_cluster
            .clone()
            .filter(|_| token.is_some())
            .unwrap_or_else(|| self.initial_cluster(survey, &entry.seat));
        let spec = &actor.spec;
        let bootstrap = Bootstrap { members, token };
        Ok(member.container(&Launch {
            cluster: &spec.name,
            incarnation: &spec.incarnation,
            heritage: &spec.defaults.heritage,
            trust,
            data_path: &entry.data_path,
            bootstrap,
        }))
    }

    /// etcd matches a joiner's list to the live one by URL. Names only have to differ, and two members may share one.
    fn initial_cluster(&self, survey: &Survey, own: &Seat) -> String {
        let Some(roster) = survey.seen.roster.as_ref().filter(|_| !survey.seen.founding) else {
            let others = self
                .held(survey)
                .entries
                .into_iter()
                .map(|entry| entry.seat)
                .filter(|seat| seat == own || seat.name != own.name);
            return join(others.map(|seat| format!("{seat}={}", seat.peer_url)), ",");
        };
        let pairs = roster.iter().flat_map(|peer| {
            let plain = crate::cluster::config::is_name(&peer.name);
            let name = match peer.name.as_str() {
                _ if peer.peer_url == own.peer_url => own.name.clone(),
                name if plain && name != own.name && roster.iter().filter(|other| other.name == name).count() == 1 => {
                    name.into()
                }
                _ => format!("{:x}", peer.id),
            };
            peer.peer_url.split(',').map(move |url| format!("{name}={url}"))
        });
        join(pairs, ",")
    }

    pub(super) async fn launch(&self, survey: &Survey, entry: &Entry, trust: &Trust, leaves: Leaves) -> Result<()> {
        let (docker, container) = (self.observer.docker(entry), self.container(survey, entry, trust)?);
        let (_, look) = survey.looks.get(&entry.seat).context("its host was not seen")?;
        let (home, mut contents) = (entry.seat.home(), self.contents(survey, entry, trust, leaves));
        contents.extend(self.home_items().into_iter().filter_map(|(name, item)| match item {
            Item::File(file) => Some((format!("{home}/{name}"), file)),
            Item::Directory => None,
        }));
        let (inside, outside): (Contents, Contents) =
            contents.clone().into_iter().partition(|(path, _)| parent_and_name(path).0 == home);
        let home_items =
            inside.into_iter().map(|(path, file)| (parent_and_name(&path).1.to_owned(), Item::File(file))).collect();
        let guarded = format!("{}/member/snap", entry.data_path);
        let ancestors = guarded
            .match_indices('/')
            .map(|(end, _)| &guarded[..end])
            .chain([&*guarded])
            .filter(|path| !path.is_empty());
        let mut data_items: Vec<_> = ancestors.map(|path| (path[1..].to_owned(), Item::Directory)).collect();
        data_items.extend(Marker::new(&self.held(survey), entry).items());
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.seat), through: None };
        files.write_owned(&[(&home, home_items), (&entry.seat.data_dir, data_items)], self.owner_of(entry)).await?;
        self.put(entry, outside, None).await?;
        self.make_extra_mounts(&files, entry).await?;
        self.observer.lines.close(&entry.seat.peer_url);
        // The old container may still vote, so it goes only once the files for the new one are in place.
        let _downtime = look.runs().then(|| self.downtimes.begin());
        if let Some(found) = &look.found {
            self.confirm_turn().await?;
            docker.stop_within(&found.id, 1).await?;
            docker.remove(&found.id).await?;
        }
        let id = docker.create(&container).await?;
        docker.start(&id).await?;
        self.observer.started(entry, &id, look, contents).await;
        Ok(())
    }

    /// As in the Go provider, a source that ends in a slash is a directory to be made.
    pub(super) async fn make_extra_mounts(&self, files: &Files<'_>, entry: &Entry) -> Result<()> {
        for mount in self
            .actor()
            .wanted_member(&entry.seat)
            .iter()
            .flat_map(|member| &member.mounts)
            .filter(|mount| mount.source.ends_with('/'))
        {
            files.ensure_directory(&mount.source, self.owner_of(entry)).await?;
        }
        Ok(())
    }

    /// The old container is kept under another name until the new one serves.
    pub(super) async fn restart(&self, survey: &Survey, entry: &Entry, trust: &Trust, leaves: Leaves) -> Result<()> {
        let (docker, container) = (self.observer.docker(entry), self.container(survey, entry, trust)?);
        let (_, look) = survey.looks.get(&entry.seat).context("its host was not seen")?;
        let old = look.found.as_ref().context("its container has gone")?;
        let contents = self.contents(survey, entry, trust, leaves);
        let originals = look.current_versions_of(contents.keys());
        let files = Files { docker: &docker, helper: self.actor().helper(&entry.seat), through: None };
        self.make_extra_mounts(&files, entry).await?;
        if old.container.mounts.iter().all(|mount| mount.target != entry.seat.home()) {
            files.write_owned(&[(&entry.seat.home(), vec![])], self.owner_of(entry)).await?;
        }

        self.confirm_turn().await?;
        self.observer.lines.close(&entry.seat.peer_url);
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
            self.observer.started(entry, id, look, contents).await;
            self.await_service(survey, entry, id).await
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
                log = log_excerpt(&docker, id, &entry.seat).await;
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
            self.await_service(survey, entry, &id).await.map_err(|error| files_put_back.err().unwrap_or(error))
        };
        let outcome = match put_back.await {
            Ok(()) => "It was put back as it was, and no other member was touched after it. Mend or revert the change."
                .to_owned(),
            Err(second) => format!("Putting it back failed too: {second:#}. Revert the change and apply again."),
        };
        bail!(Problem::new(
            "A member did not come back",
            format!("{} did not serve after its restart: {error:#}. {outcome}{log}", entry.seat)
        ))
    }

    async fn await_service(&self, survey: &Survey, entry: &Entry, id: &str) -> Result<()> {
        let (docker, wait) = (self.observer.docker(entry), Wait::Serving(entry.seat.clone()));
        let mut look = survey.looks.get(&entry.seat).map(|(_, look)| look.clone()).unwrap_or_default();
        let mut pace = Pace::default();
        // Ctrl-C leaves time for the member to come back: `within` ends this wait.
        let never = tokio_util::sync::CancellationToken::new();
        loop {
            let found = docker.inspect(id).await?.context("its container was removed")?;
            if found.status != Status::Running || found.restart_count > 0 {
                bail!("it exited");
            }
            look = Look { found: Some(found), ..look };
            let mut door = Door::new(&docker.host, self.actor(), entry, &look);
            door.logins
                .extend(self.actor().wanted_member(&entry.seat).iter().flat_map(|member| member.identities().cloned()));
            let cause = match self.observer.lines.ask(&entry.seat.peer_url, &door, PATIENCE).await {
                Ok(answer) if answer.pulse.serving => return Ok(()),
                Ok(_) => "it reaches no quorum".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            if pace.wait(&wait.to_string(), &never).await? > patience(&wait, survey) {
                bail!("{cause}");
            }
        }
    }
}

/// The lines most likely to say what is wrong.
pub(super) async fn log_excerpt(docker: &Docker, id: &str, seat: &Seat) -> String {
    let log = tokio::time::timeout(Duration::from_secs(3), docker.logs(id, log::LINES_TO_READ))
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    match log::excerpt(&log) {
        excerpt if excerpt.is_empty() => excerpt,
        excerpt => format!("\n\nFrom the log of {seat}:\n{excerpt}"),
    }
}
