//! Reads one member's container, files and data from its host.

use super::Observer;
use super::cache::Cached;
use super::data_dir;
use crate::cluster::planner::inspection::{DataCheck, FileAccess, Inspection, MemberFiles};
use crate::cluster::planner::ownership::ContainerOwnership;
use crate::cluster::record::{Entry, Fence, KeyFile, Record};
use crate::cluster::rule::Rule;
use crate::etcd::log;
use crate::runtime::{HostFiles, InspectedContainer, NoImage, Runtime, within};
use crate::support::all_ok;
use anyhow::Result;
use std::collections::BTreeSet;
use std::sync::Arc;

pub(super) struct Inspector<'a> {
    observer: &'a Observer,
    entry: &'a Entry,
    pub runtime: Arc<dyn Runtime>,
}

impl<'a> Inspector<'a> {
    pub fn new(observer: &'a Observer, entry: &'a Entry) -> Self {
        Self { observer, entry, runtime: observer.runtime(entry) }
    }

    fn files(&self, container: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        self.runtime.files(self.observer.helper(&self.entry.key), container)
    }

    pub async fn containers(&self, is_recorded: bool) -> Result<Inspection> {
        let (entry, runtime) = (self.entry, &self.runtime);
        let (listed, named) = runtime.list_and_inspect(&entry.paths.container).await?;
        let ownership = ContainerOwnership { actor: &self.observer.actor, entry, is_recorded };
        let (container, name_taken) = match (named, ownership.renamed(&listed)) {
            (Some(named), _) if ownership.owns_named(&named) => (Some(named), false),
            (named, Some(renamed)) => (runtime.inspect(&renamed.id).await?, named.is_some()),
            (named, None) => (None, named.is_some()),
        };
        let leftovers = ownership.leftovers(&listed, container.as_ref(), &self.observer.helper(&entry.key));
        Ok(Inspection { listed, container, leftovers, name_taken, clock: runtime.clock(), ..Inspection::empty(entry) })
    }

    /// Adds the files, and why the container died if it has.
    pub async fn read_files(&self, inspection: &mut Inspection, cached: Option<&Cached>) -> Result<()> {
        let files = self.files(inspection.container.as_ref());
        if let Some(cached) = cached
            && self.is_current(cached, inspection, &*files).await?
        {
            let before = &cached.inspection;
            let has_same_paths = before.entry.paths == self.entry.paths;
            inspection.files =
                if has_same_paths { before.files.clone() } else { before.files.with_paths_of(self.entry) };
            (inspection.data, inspection.cause_of_death) = (before.data.clone(), before.cause_of_death);
            return Ok(());
        }
        let config_dir = self.entry.key.config_dir();
        let paths = self.entry.paths.files.values();
        let mut elsewhere: BTreeSet<_> = paths.filter(|path| within(path, &config_dir).is_none()).collect();
        let (key_file, expects_key_file) = (KeyFile::path(&self.entry.key), self.observer.actor.uses_key_files());
        elsewhere.extend(expects_key_file.then_some(&key_file));
        let read = async |path: &String| anyhow::Ok(files.read_file(path).await?.map(|file| (path.clone(), file)));
        let (inside, outside) =
            tokio::join!(files.read_directory(&config_dir), all_ok(elsewhere.into_iter().map(read)));
        let (inside, outside) = match (inside, outside) {
            (Err(error), _) | (_, Err(error)) if error.is::<NoImage>() => {
                inspection.file_access = FileAccess::NoImage;
                return Ok(());
            }
            (inside, outside) => (inside?, outside?),
        };
        let inside = inside.into_iter().map(|(name, file)| (format!("{config_dir}/{name}"), file));
        inspection.files = MemberFiles::new(self.entry, inside.chain(outside.into_iter().flatten()).collect());
        // An apply that was killed may have put the keys on the hosts.
        if !expects_key_file && inspection.record().is_some_and(|record| record.has_key_files) {
            inspection.files = inspection.files.after_writing(self.entry, read(&key_file).await?.into_iter().collect());
        }
        let has_died = |container: &&InspectedContainer| {
            !container.is_running() && (container.exit_code != 0 || container.restart_count > 0)
        };
        if let Some(container) = inspection.container.as_ref().filter(has_died) {
            // A log that cannot be read proves nothing.
            let last_run = self.runtime.logs_of_last_run(container, log::LINES_TO_READ).await.unwrap_or_default();
            inspection.cause_of_death = log::cause_of_death(&last_run);
        }
        Ok(())
    }

    /// Every run writes the fence before it changes anything, so the files are as they were if the fence and the
    /// container are.
    async fn is_current(&self, cached: &Cached, inspection: &Inspection, files: &dyn HostFiles) -> Result<bool> {
        let run_of = |inspection: &Inspection| {
            inspection
                .container
                .as_ref()
                .map(|container| (container.id.clone(), container.started_at.clone(), container.status))
        };
        if cached.inspection.file_access != FileAccess::Read || run_of(&cached.inspection) != run_of(inspection) {
            return Ok(false);
        } else if inspection.container.is_none() && !cached.must_check_record {
            return Ok(true);
        }
        let name = if cached.must_check_record { Record::FILE } else { Fence::FILE };
        let path = format!("{}/{name}", self.entry.key.config_dir());
        let known = cached.inspection.files.by_path.get(&path).map(|file| file.modified as i64);
        Ok(files.modified(&path).await? == known)
    }

    /// etcd moves its WAL into place last, so a directory that has one has been a member's.
    pub async fn check_data(&self, inspection: &mut Inspection, data_path: &str) -> Result<()> {
        let directory = format!("{}{data_path}", self.entry.key.data_dir);
        // A member that has just started is about to make its data.
        let still_holds =
            |check: &DataCheck| check.directory == directory && (check.has_wal || inspection.container.is_none());
        if inspection.file_access != FileAccess::NoImage && !inspection.data.as_ref().is_some_and(still_holds) {
            let files = self.files(inspection.container.as_ref());
            let has_wal = match self.entry.separate_wal_of(data_path) {
                Some(wal) => data_dir::has_database_and_wal(&*files, &directory, &wal).await,
                None => files.exists(&format!("{directory}/member/wal")).await,
            };
            let has_wal = if Rule::UnknownIsNotAbsent.holds() { has_wal? } else { has_wal.unwrap_or(false) };
            inspection.data = Some(DataCheck { directory, has_wal });
        }
        Ok(())
    }

    /// Data that is gone or unusable counts as lost only if the file system that held it is still mounted.
    pub async fn check_mount(&self, inspection: &mut Inspection) -> Result<()> {
        let is_in_doubt = inspection.file_access != FileAccess::NoImage
            && (!inspection.has_data() || inspection.cause_of_death.is_some());
        for expected in self.entry.mount_points().filter(|_| is_in_doubt) {
            if !self.files(None).is_mount_point(expected).await? {
                inspection.missing_mount = Some(expected.clone());
            }
        }
        Ok(())
    }
}
