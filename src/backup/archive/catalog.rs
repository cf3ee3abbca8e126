//! Decides from the names of an archive's files what it can restore, from which files, and which files may go. It is pure.

use super::name::{Content, Name};
use crate::backup::{Point, Time};
use crate::support::join;
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone)]
pub struct Catalog {
    /// In the order of the revisions that they lead to.
    files: Vec<Name>,
}

/// A stretch of one cluster's history, any point of which can be restored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub cluster_id: u64,
    pub first_revision: i64,
    pub last_revision: i64,
    pub first_time: Time,
    pub last_time: Time,
}

impl Catalog {
    pub fn new(names: impl IntoIterator<Item = Name>) -> Self {
        let mut files: Vec<_> = names.into_iter().collect();
        files.sort_by_key(|name| (name.revision(), name.time));
        Self { files }
    }

    pub fn files(&self) -> &[Name] {
        &self.files
    }

    pub fn remove(&mut self, name: &Name) {
        self.files.retain(|other| other != name);
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &Name> {
        self.files.iter().filter(|name| name.is_snapshot())
    }

    pub fn snapshots_newest_first(&self) -> Vec<Name> {
        let mut snapshots: Vec<_> = self.snapshots().copied().collect();
        snapshots.sort_by_key(|name| std::cmp::Reverse(name.time));
        snapshots
    }

    pub fn of_cluster(&self, cluster_id: u64) -> impl Iterator<Item = &Name> {
        self.files.iter().filter(move |name| name.cluster_id == cluster_id)
    }

    /// The segments that follow a snapshot with no gap. They overlap if two supervisors have written them.
    fn segments_after(&self, snapshot: &Name) -> Vec<Name> {
        let mut reached = snapshot.revision();
        let follows = |name: &&Name| match name.content {
            Content::Segment { first, last } if (first..=last).contains(&(reached + 1)) => {
                reached = last;
                true
            }
            _ => false,
        };
        self.of_cluster(snapshot.cluster_id).filter(follows).copied().collect()
    }

    /// The oldest first.
    pub fn spans(&self) -> Vec<Span> {
        let mut spans: Vec<Span> = vec![];
        for snapshot in self.snapshots() {
            let (cluster_id, first_revision) = (snapshot.cluster_id, snapshot.revision());
            if spans.iter().any(|span| span.holds(cluster_id, first_revision)) {
                continue;
            }
            let last_revision = self.segments_after(snapshot).last().unwrap_or(snapshot).revision();
            let within =
                self.of_cluster(cluster_id).filter(|name| (first_revision..=last_revision).contains(&name.revision()));
            let last_time = within.map(|name| name.time).fold(snapshot.time, Time::max);
            spans.push(Span { cluster_id, first_revision, last_revision, first_time: snapshot.time, last_time });
        }
        spans.sort_by_key(|span| span.last_time);
        spans
    }

    /// The first and last revision of each range that is missing between two spans of one cluster. A snapshot may be
    /// stored before the changes that precede it, so those count as missing only once a later segment or mark exists.
    pub fn gaps(&self) -> Vec<(i64, i64)> {
        let spans = self.spans();
        let gap_before = |span: &Span| {
            let of_cluster = spans.iter().filter(|other| other.cluster_id == span.cluster_id);
            let reached =
                of_cluster.map(|other| other.last_revision).filter(|last| *last < span.first_revision).max()?;
            let goes_on = |name: &Name| !name.is_snapshot() && name.revision() >= span.first_revision;
            let is_gap = reached + 1 < span.first_revision && self.of_cluster(span.cluster_id).any(goes_on);
            is_gap.then_some((reached + 1, span.first_revision - 1))
        };
        spans.iter().filter_map(gap_before).collect()
    }

    /// The cluster that the newest file is of, and the highest revision of it that any file tells of.
    fn latest(&self) -> Option<(u64, i64)> {
        let cluster_id = self.files.iter().max_by_key(|name| name.time)?.cluster_id;
        Some((cluster_id, self.of_cluster(cluster_id).last()?.revision()))
    }

    pub fn highest_revision(&self) -> i64 {
        self.files.last().map_or(0, Name::revision)
    }

    /// The snapshots from which the point can be reached, the nearest first. An error is a clause about the archive.
    pub fn starts_for(&self, point: Point) -> Result<Vec<Name>, String> {
        let holds_point = |span: &Span| match point {
            Point::Latest => self.latest().is_some_and(|(cluster_id, revision)| span.holds(cluster_id, revision)),
            Point::Revision(revision) => span.holds(span.cluster_id, revision),
            Point::Time(time) => (span.first_time..=span.last_time).contains(&time),
        };
        let span = self.spans().into_iter().rfind(holds_point).ok_or_else(|| match (point, self.latest()) {
            (Point::Latest, Some((_, revision))) => {
                format!("a file is missing, without which its latest revision, {revision}, cannot be reached")
            }
            _ => format!("it does not hold {point}, which is outside of it or needs a file that is missing"),
        })?;
        let mut starts = self.snapshots_newest_first();
        starts.retain(|start| {
            span.holds(start.cluster_id, start.revision())
                && match point {
                    Point::Latest => true,
                    Point::Revision(revision) => start.revision() <= revision,
                    Point::Time(time) => start.time <= time,
                }
        });
        Ok(starts)
    }

    /// The segments between a snapshot and the point. The last may go beyond it.
    pub fn segments_between(&self, snapshot: &Name, point: Point) -> Vec<Name> {
        let mut previous = *snapshot;
        let is_needed = |next: &Name| {
            let previous = std::mem::replace(&mut previous, *next);
            match point {
                Point::Latest => true,
                Point::Revision(revision) => previous.revision() < revision,
                Point::Time(time) => previous.time <= time,
            }
        };
        self.segments_after(snapshot).into_iter().take_while(is_needed).collect()
    }

    /// The revision after which to go on archiving this cluster. None if that takes a snapshot first.
    ///
    /// A snapshot may be ahead of the segments, and the changes in between are still to be archived then.
    pub fn resume_after(&self, cluster_id: u64) -> Option<i64> {
        let archived = self.of_cluster(cluster_id).filter(|name| !name.is_snapshot()).last().map(Name::revision);
        let spans: Vec<_> = self.spans().into_iter().filter(|span| span.cluster_id == cluster_id).collect();
        let current = spans.iter().find(|span| archived.is_some_and(|revision| span.holds(cluster_id, revision)));
        Some(current.or(spans.last())?.last_revision)
    }

    /// All files that the newest `keep` snapshots, and the points after them, can do without.
    pub fn expendable(&self, keep: usize) -> impl Iterator<Item = Name> {
        let mut kept = self.snapshots_newest_first();
        kept.truncate(keep);
        let mut oldest_revisions = BTreeMap::new();
        for snapshot in &kept {
            let oldest = oldest_revisions.entry(snapshot.cluster_id).or_insert(i64::MAX);
            *oldest = snapshot.revision().min(*oldest);
        }
        let oldest_time = kept.last().map(|snapshot| snapshot.time);
        let is_expendable = move |name: &Name| match (name.content, oldest_revisions.get(&name.cluster_id)) {
            (Content::Snapshot { .. }, _) => !kept.contains(name),
            (Content::Segment { last, .. }, Some(oldest)) => last <= *oldest,
            (Content::Mark { revision }, Some(oldest)) => revision < *oldest,
            (_, None) => oldest_time.is_some_and(|oldest| name.time < oldest),
        };
        self.files.iter().copied().filter(is_expendable)
    }

    /// A sentence, without its full stop.
    pub fn what_can_be_restored(&self) -> String {
        match self.spans() {
            spans if spans.is_empty() => "Nothing can be restored from it".into(),
            spans => format!("It can be restored to {}", join(spans, ", and to ")),
        }
    }
}

impl Span {
    pub fn holds(&self, cluster_id: u64, revision: i64) -> bool {
        cluster_id == self.cluster_id && (self.first_revision..=self.last_revision).contains(&revision)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first_revision, last_revision, first_time, last_time, .. } = self;
        write!(f, "the revisions {first_revision} to {last_revision}, from {first_time} to {last_time}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a supervisor leaves behind through snapshots that run ahead, overlaps, compactions and restores.
    fn random_archive(random: &mut fastrand::Rng) -> Catalog {
        let (mut cluster_id, mut archived, mut names) = (1, 1, vec![]);
        for time in 0..random.i64(1..60) {
            let content = match if time == 0 { 0 } else { random.u8(..12) } {
                choice @ (0 | 1) => {
                    (cluster_id, archived) = (cluster_id + u64::from(choice), archived + random.i64(1..9));
                    Content::Snapshot { revision: archived }
                }
                2 | 3 => Content::Snapshot { revision: archived + random.i64(0..3) },
                4 => Content::Mark { revision: archived },
                _ => {
                    let first = archived + random.i64(0..=1);
                    archived += random.i64(1..5);
                    Content::Segment { first, last: archived }
                }
            };
            let name = Name { time: Time(time), cluster_id, content, is_encrypted: random.bool() };
            names.push(Name::parse(&name.to_string()).filter(|parsed| *parsed == name).unwrap());
        }
        Catalog::new(names)
    }

    /// Follows the catalog's answer, and checks each step of it.
    fn reaches(catalog: &Catalog, revision: i64) -> Option<Name> {
        let point = Point::Revision(revision);
        let start = catalog.starts_for(point).ok()?[0];
        let mut reached = start.revision();
        for segment in catalog.segments_between(&start, point) {
            let Content::Segment { first, last } = segment.content else { panic!("{segment}") };
            assert!(segment.cluster_id == start.cluster_id && first <= reached + 1 && reached < revision);
            reached = last;
        }
        assert!((start.revision()..=reached).contains(&revision));
        Some(start)
    }

    #[test]
    fn pruning_keeps_every_point_that_starts_from_a_kept_snapshot_and_nothing_else() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (before, keep) = (random_archive(&mut random), random.usize(1..5));
            let (mut after, kept) =
                (before.clone(), Vec::from_iter(before.snapshots_newest_first().into_iter().take(keep)));
            before.expendable(keep).for_each(|name| after.remove(&name));
            assert_eq!(after.snapshots_newest_first(), kept, "seed {seed}");
            for revision in 0..=before.highest_revision() {
                let start = reaches(&before, revision).filter(|start| kept.contains(start));
                assert!(start.is_none() || reaches(&after, revision).is_some(), "seed {seed}, revision {revision}");
            }
            let follows_a_kept_snapshot =
                |name: &Name| kept.iter().any(|start| start.revision() <= name.revision() || start.time < name.time);
            assert!(after.files().iter().all(follows_a_kept_snapshot), "seed {seed}");
        }
    }

    fn catalog(contents: &[Content]) -> Catalog {
        let name = |(time, content)| Name { time: Time(time), cluster_id: 1, content, is_encrypted: false };
        Catalog::new((0..).zip(contents.iter().copied()).map(name))
    }

    const START: Content = Content::Snapshot { revision: 1 };
    const CHANGES: Content = Content::Segment { first: 2, last: 5 };

    #[test]
    fn the_changes_before_a_snapshot_that_ran_ahead_are_still_archived() {
        assert_eq!(catalog(&[START, CHANGES, Content::Snapshot { revision: 9 }]).resume_after(1), Some(5));
    }

    #[test]
    fn a_snapshot_that_ran_ahead_makes_a_gap_only_once_the_archive_goes_on_after_it() {
        let later = Content::Snapshot { revision: 9 };
        assert_eq!(catalog(&[START, CHANGES, later]).gaps(), []);
        assert_eq!(catalog(&[START, CHANGES, later, Content::Mark { revision: 9 }]).gaps(), [(6, 8)]);
    }

    #[test]
    fn a_lost_last_segment_is_not_taken_for_the_end() {
        let lacking = catalog(&[START, CHANGES, Content::Mark { revision: 9 }]);
        assert!(lacking.starts_for(Point::Latest).unwrap_err().contains("missing"));
        assert_eq!(lacking.resume_after(1), Some(5));
    }
}
