//! The names of an archive's files. They say all that the supervisor needs to know, since it cannot decrypt.

use crate::backup::encryption::SUFFIX;
use crate::backup::{Recipients, Time};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    pub time: Time,
    /// A restore gives the cluster a new ID, and a history of its own.
    pub cluster_id: u64,
    pub content: Content,
    pub is_encrypted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    /// It holds at least this revision.
    Snapshot {
        revision: i64,
    },
    Segment {
        first: i64,
        last: i64,
    },
    /// An empty file, which says that the cluster was still at this revision at its time.
    Mark {
        revision: i64,
    },
}

impl Name {
    pub fn new(time: Time, cluster_id: u64, content: Content, recipients: &Recipients) -> Self {
        let is_encrypted = !recipients.suffix().is_empty() && !matches!(content, Content::Mark { .. });
        Self { time, cluster_id, content, is_encrypted }
    }

    /// None for any other file.
    pub fn parse(text: &str) -> Option<Self> {
        let plain = text.strip_suffix(SUFFIX);
        let (stem, extension) = plain.unwrap_or(text).rsplit_once('.')?;
        let (time, rest) = stem.split_once('-')?;
        let (cluster_id, revisions) = rest.split_once("-r")?;
        let number = |text: &str| text.parse().ok().filter(|revision| (0..i64::MAX).contains(revision));
        let content = match (extension, revisions.split_once('-')) {
            ("db", None) => Content::Snapshot { revision: number(revisions)? },
            ("mark", None) => Content::Mark { revision: number(revisions)? },
            ("changes", Some((first, last))) => Content::Segment { first: number(first)?, last: number(last)? },
            _ => return None,
        };
        let (time, cluster_id) = (Time::from_name(time)?, u64::from_str_radix(cluster_id, 16).ok()?);
        Some(Self { time, cluster_id, content, is_encrypted: plain.is_some() })
    }

    pub fn is_snapshot(&self) -> bool {
        matches!(self.content, Content::Snapshot { .. })
    }

    pub fn is_mark(&self) -> bool {
        matches!(self.content, Content::Mark { .. })
    }

    /// The revision that the file leads to.
    pub fn revision(&self) -> i64 {
        match self.content {
            Content::Snapshot { revision } | Content::Mark { revision } | Content::Segment { last: revision, .. } => {
                revision
            }
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}-r", self.time.for_name(), self.cluster_id)?;
        match self.content {
            Content::Snapshot { revision } => write!(f, "{revision}.db")?,
            Content::Segment { first, last } => write!(f, "{first}-{last}.changes")?,
            Content::Mark { revision } => write!(f, "{revision}.mark")?,
        }
        f.write_str(if self.is_encrypted { SUFFIX } else { "" })
    }
}
