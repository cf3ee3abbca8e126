//! Watches every key of a cluster, and stores the changes as segments.

use super::Archive;
use super::batch::Batch;
use super::leases::Leases;
use super::name::{Content, Name};
use super::segment::Segment;
use crate::backup::save::Saved;
use crate::backup::{Recipients, Time};
use crate::etcd::explain;
use crate::support::lock;
use anyhow::{Context, Result, ensure};
use etcd_client::{Client, GetOptions, WatchOptions, WatchStream};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{MissedTickBehavior, timeout};
use tokio_util::sync::CancellationToken;

/// With a member that takes its whole time limit to answer, the archive is still less than 5 s behind.
const STORE_EVERY: Duration = Duration::from_secs(2);
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// In milliseconds. An idle cluster gets a mark in every second round.
const MARK_AFTER: i64 = 3000;

pub struct Recorder {
    archive: Archive,
    recipients: Recipients,
    /// None while only the store knows, as after a write that may or may not have succeeded.
    position: Option<Position>,
    /// Each is deleted once there is a newer one.
    marks: Vec<Name>,
    last_written: Time,
    /// The `inode` of the directory in which the position was found.
    directory: Option<(u64, u64)>,
    /// The cluster that has gone back behind the archive. Its revisions will soon pass for those that follow.
    rolled_back: Option<u64>,
    leases: Leases,
}

/// The archive has every change of this cluster up to this revision.
#[derive(Clone, Copy)]
struct Position {
    cluster_id: u64,
    revision: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Stopped,
    /// The archive has no snapshot of this cluster, which is new or has been restored.
    NoSnapshot,
    /// etcd no longer has the changes that follow this revision.
    Compacted {
        after: i64,
    },
}

/// The archive has every change up to that time.
pub enum Progress {
    /// According to the files that were there already.
    Found(Time),
    Stored(Time),
}

/// What the two halves of `Recorder::follow` share.
struct Buffer {
    batch: Mutex<Batch>,
    is_full: Notify,
    has_room: Notify,
    watch_ended: CancellationToken,
}

impl Recorder {
    pub fn new(archive: Archive, recipients: Recipients) -> Self {
        Self {
            archive,
            recipients,
            position: None,
            marks: vec![],
            last_written: Time::default(),
            directory: None,
            rolled_back: None,
            leases: Leases::default(),
        }
    }

    /// Takes the snapshot that an `Ending` asks for. The changes are recorded from there on.
    pub async fn start_anew(&mut self, client: &Client, stop: &CancellationToken) -> Result<Saved> {
        self.position = None;
        let (cluster_id, saved) = self.archive.add_snapshot(client, &self.recipients, stop).await?;
        // The last mark before a restore or a gap says until when that history can be restored.
        self.marks.clear();
        self.directory = self.archive.location.inode();
        self.write(cluster_id, Content::Mark { revision: saved.revision }, saved.taken_at, vec![]).await?;
        Ok(saved)
    }

    /// Records changes for as long as this member serves.
    pub async fn follow(
        &mut self,
        client: &Client,
        stop: &CancellationToken,
        on_progress: impl Fn(Progress),
    ) -> Result<Ending> {
        let Some(start) = stop.run_until_cancelled(self.find_position(client, &on_progress)).await else {
            return Ok(Ending::Stopped);
        };
        let Some(start) = start? else { return Ok(Ending::NoSnapshot) };
        let current = position_of(client).await?;
        self.check_continues(start, current)?;
        // Some versions drop a deletion at the very revision of a compaction. Starting one revision early has etcd
        // report that compaction instead.
        let options = WatchOptions::new().with_all_keys().with_fragment().with_start_revision(start.revision.max(1));
        let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
        let watch =
            timeout(ANSWER_LIMIT, watcher.watch("", Some(options))).await.context("the member does not answer")?;
        let watch = watch.map_err(explain)?;
        let buffer = Buffer {
            batch: Mutex::new(Batch::new(start.revision, current.revision, Time::now())),
            is_full: Notify::new(),
            has_room: Notify::new(),
            watch_ended: CancellationToken::new(),
        };
        let receive = async {
            let ended = stop.run_until_cancelled(receive(watch, start.cluster_id, &buffer)).await;
            buffer.watch_ended.cancel();
            Ok(ended)
        };
        // What has been received is stored however the watch ends: the cluster may be gone for good.
        let (ended, after) = tokio::try_join!(receive, self.store(client, start, &buffer, on_progress))?;
        ended.map_or(Ok(Ending::Stopped), |ended| ended.map(|()| Ending::Compacted { after }))
    }

    async fn find_position(&mut self, client: &Client, on_progress: impl Fn(Progress)) -> Result<Option<Position>> {
        let cluster_id = position_of(client).await?.cluster_id;
        if self.position.is_none_or(|known| known.cluster_id != cluster_id) {
            let catalog = self.archive.catalog().await?;
            if catalog.files().is_empty() {
                self.check_directory()?;
            }
            self.directory = self.archive.location.inode();
            self.position = catalog.resume_after(cluster_id).map(|revision| Position { cluster_id, revision });
            let Some(Position { revision, .. }) = self.position else { return Ok(None) };
            let span = catalog.spans().into_iter().find(|span| span.holds(cluster_id, revision));
            let of_span = || {
                catalog
                    .of_cluster(cluster_id)
                    .filter(|name| span.is_some_and(|span| span.holds(cluster_id, name.revision())))
            };
            self.marks = of_span().copied().filter(Name::is_mark).collect();
            of_span()
                .filter(|name| !name.is_snapshot())
                .map(|name| name.time)
                .max()
                .map(Progress::Found)
                .map(on_progress);
        }
        Ok(self.position)
    }

    /// Files that went below an empty mount point would be missing once the volume is back.
    fn check_directory(&self) -> Result<()> {
        let location = &self.archive.location;
        ensure!(
            self.directory.is_none_or(|known| location.inode() == Some(known)),
            "{location} has been removed or unmounted. Mount it again, or restart the supervisor to begin a new archive"
        );
        Ok(())
    }

    /// `current` comes from a linearizable read that began after `archived` was stored.
    fn check_continues(&mut self, archived: Position, current: Position) -> Result<()> {
        if current.cluster_id == archived.cluster_id && current.revision < archived.revision {
            self.rolled_back = Some(current.cluster_id);
        }
        ensure!(
            self.rolled_back != Some(current.cluster_id),
            "the cluster has been rolled back to before revision {}, by other means than a restore block. Move {} aside, and \
             restart the supervisor",
            archived.revision,
            self.archive.location
        );
        Ok(())
    }

    /// Runs until the watch has ended, and gives the last revision that is stored.
    async fn store(
        &mut self,
        client: &Client,
        start: Position,
        buffer: &Buffer,
        on_progress: impl Fn(Progress),
    ) -> Result<i64> {
        let (Position { cluster_id, revision: mut stored }, mut ticks) = (start, tokio::time::interval(STORE_EVERY));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The revisions that the cluster had at recent times, and that are not stored yet.
        let mut readings = VecDeque::<(Time, i64)>::new();
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                () = buffer.is_full.notified() => {}
                () = buffer.watch_ended.cancelled() => {}
            }
            let (is_last_round, asked_at) = (buffer.watch_ended.is_cancelled(), Time::now());
            // A member that is cut off keeps its watch open and silent, so only a read shows that.
            let reading = buffer.watch_ended.run_until_cancelled(position_of(client)).await.transpose();
            if let Ok(Some(current)) = reading {
                self.check_continues(Position { cluster_id, revision: stored }, current)?;
            }
            let transactions = {
                let mut batch = lock(&buffer.batch);
                if let Ok(Some(current)) = &reading {
                    batch.note_revision(current.revision, asked_at);
                }
                batch.take_whole_transactions()
            };
            buffer.has_room.notify_one();
            let leases = self.leases.look_up(client, &transactions).await;
            let segment = Segment { cluster_id, transactions, leases };
            if let Some((content, last)) = segment.content().zip(segment.transactions.last()) {
                let (bytes, time) = (self.recipients.encrypt(segment.to_bytes())?, asked_at.max(Time(last.time)));
                stored = last.revision;
                drop(segment);
                self.write(cluster_id, content, time, bytes).await?;
            }
            if is_last_round {
                return Ok(stored);
            }
            let current = reading?.filter(|current| current.cluster_id == cluster_id);
            readings.extend(current.map(|current| (asked_at, current.revision)));
            while let Some((time, _)) = readings.pop_front_if(|(_, revision)| *revision <= stored) {
                if time.0 - self.last_written.0 > MARK_AFTER {
                    self.write(cluster_id, Content::Mark { revision: stored }, time, vec![]).await?;
                }
                on_progress(Progress::Stored(time));
            }
        }
    }

    async fn write(&mut self, cluster_id: u64, content: Content, time: Time, bytes: Vec<u8>) -> Result<()> {
        let name = Name::new(time, cluster_id, content, &self.recipients);
        let location = self.archive.locate(&name);
        self.position = None;
        self.check_directory()?;
        location.put(bytes).await.with_context(|| format!("cannot write to {}", self.archive.location))?;
        (self.position, self.last_written) = (Some(Position { cluster_id, revision: name.revision() }), time);
        if name.is_mark() {
            // A store that allows no deletion only gathers empty files.
            for old in std::mem::replace(&mut self.marks, vec![name]).iter().rev().take(super::REQUESTS_AT_ONCE) {
                self.archive.locate(old).delete().await.ok();
            }
        }
        Ok(())
    }
}

/// Returns `Ok` once etcd turns out to have dropped changes that it has not sent.
async fn receive(mut watch: WatchStream, cluster_id: u64, buffer: &Buffer) -> Result<()> {
    loop {
        let response = watch.message().await.map_err(explain)?.context("the member closed the watch")?.0;
        ensure!(response.header.is_none_or(|header| header.cluster_id == cluster_id), "the cluster has been restored");
        if response.compact_revision > 0 {
            return Ok(());
        }
        ensure!(!response.canceled, "the member cancelled the watch: {}", response.cancel_reason);
        if lock(&buffer.batch).add(response.events, response.fragment, Time::now()).is_err() {
            return Ok(());
        }
        while lock(&buffer.batch).is_full() {
            buffer.is_full.notify_one();
            buffer.has_room.notified().await;
        }
    }
}

async fn position_of(client: &Client) -> Result<Position> {
    let mut client = client.clone();
    let answer = timeout(ANSWER_LIMIT, client.get("health", Some(GetOptions::new().with_count_only()))).await;
    let answer = answer.context("the member does not serve")?.map_err(explain)?;
    let header = answer.header().context("the member's answer has no header")?;
    Ok(Position { cluster_id: header.cluster_id(), revision: header.revision() })
}
