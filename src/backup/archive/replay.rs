//! Reads an archive: to make the database of one point, or to check every file.

use super::catalog::{Catalog, Span};
use super::name::Name;
use super::segment::{Segment, Transaction};
use super::{Archive, REQUESTS_AT_ONCE};
use crate::backup::encryption::CannotDecrypt;
use crate::backup::restorable::Warning;
use crate::backup::rewrite::rewrite;
use crate::backup::{Database, Identities, Point, Restorable, StorageLocation, Time, unpack};
use anyhow::{Context, Result, anyhow, ensure};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

/// If a snapshot is damaged, an earlier one and more changes lead to the same point.
const MOST_SNAPSHOTS_TO_TRY: usize = 3;

/// The context of an error that one file has caused.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {0}")]
struct BadFile(Name);

/// How far the changes have been replayed.
struct Progress {
    point: Point,
    revision: i64,
    /// The first transaction after the point, without its events.
    next: Option<Transaction>,
}

impl Progress {
    /// Leaves those transactions in the segment that are new, and not after the point.
    fn trim(&mut self, mut segment: Segment) -> Segment {
        segment.transactions.retain(|transaction| {
            let is_after_point = match self.point {
                Point::Latest => false,
                Point::Revision(revision) => transaction.revision > revision,
                Point::Time(time) => transaction.time > time.0,
            };
            let is_next = self.next.is_none() && transaction.revision == self.revision + 1;
            if is_next && is_after_point {
                self.next = Some(Transaction { events: vec![], ..*transaction });
            } else if is_next {
                self.revision += 1;
            }
            is_next && !is_after_point
        });
        segment
    }
}

impl Archive {
    pub(in crate::backup) async fn replay(&self, point: Point, identities: &Identities) -> Result<Restorable> {
        let (mut catalog, mut warnings) = (self.catalog().await?, vec![]);
        let highest_revision = catalog.highest_revision();
        let starts =
            catalog.starts_for(point).map_err(|cause| anyhow!("{cause}. {}", catalog.what_can_be_restored()))?;
        let mut starts = starts.iter().take(MOST_SNAPSHOTS_TO_TRY).peekable();
        while let Some(start) = starts.next() {
            let error = match self.replay_from(start, &catalog, point, identities).await {
                Ok((snapshot, remarks)) => {
                    warnings.extend(remarks);
                    return Ok(Restorable { snapshot, highest_revision, warnings });
                }
                Err(error) => error,
            };
            let Some(&BadFile(name)) = error.downcast_ref().filter(|_| !error.is::<CannotDecrypt>()) else {
                return Err(error);
            };
            catalog.remove(&name);
            if name != *start || starts.peek().is_none() {
                return Err(anyhow!("{error:#}. {} without that file", catalog.what_can_be_restored()));
            }
            warnings
                .push(("A snapshot of the archive was passed over", format!("An earlier one was taken: {error:#}.")));
        }
        Err(anyhow!("it has no snapshot before {point}. {}", catalog.what_can_be_restored()))
    }

    async fn replay_from(
        &self,
        start: &Name,
        catalog: &Catalog,
        point: Point,
        identities: &Identities,
    ) -> Result<(Database, Vec<Warning>)> {
        let base = self.snapshot(start, identities).await?;
        // A snapshot may hold later revisions than its name says, and may even have been compacted beyond it.
        let (oldest, newest) = (base.summary.oldest_revision, base.summary.revision);
        let last_kept = match point {
            Point::Latest => newest,
            Point::Revision(revision) => revision.clamp(oldest, newest),
            Point::Time(_) => start.revision().max(oldest),
        };
        let abandoned = CancellationToken::new();
        let _guard = abandoned.clone().drop_guard();
        let needed_segments = catalog.segments_between(start, point).len();
        // Only the first change after a time shows whether the archive was behind, and it may be in a later segment.
        let read_until = if matches!(point, Point::Time(_)) { Point::Latest } else { point };
        let segments = self.segments(catalog.segments_between(start, read_until), identities);
        let (mut segments, runtime) =
            (segments.take_until(abandoned.cancelled_owned()).boxed(), tokio::runtime::Handle::current());
        let mut progress = Progress { point, revision: start.revision(), next: None };
        let replay = move || {
            let trimmed = (0..).map_while(|index| {
                if progress.next.is_some() {
                    return None;
                }
                match runtime.block_on(segments.next())? {
                    Ok(segment) => Some(Ok(progress.trim(segment))),
                    Err(error) if index < needed_segments => Some(Err(error)),
                    // This segment was read only for the warning, so the restore can do without it.
                    Err(_) => None,
                }
            });
            let database = rewrite(&base, last_kept, trimmed)?;
            anyhow::Ok((database, progress))
        };
        let ((database, about_leases), progress) = tokio::task::spawn_blocking(replay).await??;
        if point != Point::Latest && progress.revision < last_kept {
            return Err(anyhow!("it has been compacted beyond {point}").context(BadFile(*start)));
        }
        let reached = Progress { revision: progress.revision.max(last_kept), ..progress };
        Ok((database, describe(start, &reached).into_iter().chain(about_leases).collect()))
    }

    async fn snapshot(&self, name: &Name, identities: &Identities) -> Result<Database> {
        let read = async {
            let database = unpack(&self.locate(name), identities).await?;
            ensure!(database.had_hash, "it is cut off");
            ensure!(database.summary.revision >= name.revision(), "it does not hold the revision that its name says");
            Ok(database)
        };
        read.await.context(BadFile(*name))
    }

    fn segments(&self, names: Vec<Name>, identities: &Identities) -> BoxStream<'static, Result<Segment>> {
        let (archive, identities) = (self.clone(), identities.clone());
        let fetched = futures::stream::iter(names).map(move |name| fetch(archive.locate(&name), name));
        let decode = move |(name, bytes): (Name, Result<Vec<u8>>)| {
            bytes.and_then(|bytes| Segment::from_bytes(bytes, &name, &identities)).context(BadFile(name))
        };
        fetched.buffered(REQUESTS_AT_ONCE).map(decode).boxed()
    }

    /// Reads every file. Gives what can be restored, and a sentence for each problem.
    pub async fn verify(&self, identities: &Identities) -> Result<(Vec<Span>, Vec<String>)> {
        let mut catalog = self.catalog().await?;
        let (spans, starts) = (catalog.spans(), catalog.snapshots_newest_first());
        let is_within = |name: &Name| spans.iter().any(|span| span.holds(name.cluster_id, name.revision()));
        // Earlier files are left over from pruning.
        let follows_a_snapshot = |name: &Name| {
            starts.iter().any(|start| start.cluster_id == name.cluster_id && start.revision() < name.revision())
        };
        let lost = catalog.files().iter().find(|name| !is_within(name) && follows_a_snapshot(name));
        let mut problems = Vec::from_iter(lost.map(|name| format!("A segment before {name} is missing.")));
        problems.extend(catalog.gaps().into_iter().map(|(first, last)| {
            format!(
                "The revisions {first} to {last} cannot be restored. A segment is missing, or etcd compacted them before \
                 they were archived."
            )
        }));
        let mut errors = vec![];
        for start in &starts {
            errors.extend(self.snapshot(start, identities).await.err());
        }
        let names = catalog.files().iter().filter(|name| !name.is_snapshot() && !name.is_mark() && is_within(name));
        let mut segments = self.segments(names.copied().collect(), identities);
        while let Some(segment) = segments.next().await {
            errors.extend(segment.err());
        }
        let (locked, damaged): (Vec<_>, Vec<_>) = errors.into_iter().partition(anyhow::Error::is::<CannotDecrypt>);
        problems.extend(
            locked.first().map(|error| format!("{} files were not checked. The provider {error:#}.", locked.len())),
        );
        for error in damaged {
            error.downcast_ref().inspect(|BadFile(name)| catalog.remove(name));
            problems.push(format!("The provider {error:#}."));
        }
        problems.extend(starts.is_empty().then(|| "The archive has no snapshot.".into()));
        Ok((catalog.spans(), problems))
    }
}

async fn fetch(location: StorageLocation, name: Name) -> (Name, Result<Vec<u8>>) {
    let read = async { Ok(location.open().await?.try_collect::<Vec<_>>().await?.concat()) };
    (name, read.await)
}

fn describe(start: &Name, progress: &Progress) -> Vec<Warning> {
    let revision = progress.revision;
    let detail = format!(
        "The keys are as at revision {revision}. Users and roles are as in the snapshot of {}, since the archive has no changes to them.",
        start.time
    );
    let mut warnings = vec![("The archive was replayed", detail)];
    if let (Point::Time(time), Some(next)) = (progress.point, progress.next.as_ref().filter(|next| next.is_late)) {
        let detail = format!(
            "The changes after revision {revision} reached the archive only at {}, so some of them may be from before {time}. They \
             were left out. To have them, restore a revision instead.",
            Time(next.time)
        );
        warnings.push(("The archive was behind at that time", detail));
    }
    warnings
}
