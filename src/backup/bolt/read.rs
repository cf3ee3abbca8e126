//! Reads the buckets of a file that may be damaged in any way.

use super::{BRANCH, ELEMENT, HEADER, IS_BUCKET, LEAF, Meta, u16_at, u32_at, u64_at};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Far deeper than any real tree, and so the sign of a loop.
const MOST_LEVELS: usize = 32;
const DAMAGED: &str = "it is corrupt: the pages of its database do not fit together";

pub struct Reader<'a> {
    file: &'a File,
    meta: Meta,
}

pub enum Bucket {
    AtPage(u64),
    /// A small bucket's one leaf lies in the list of buckets.
    Inline(Vec<u8>),
}

enum Entry<'a> {
    Child(u64),
    Pair { key: &'a [u8], value: &'a [u8], is_bucket: bool },
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File) -> Result<Self> {
        let meta_at = |offset| {
            let mut page = [0; Meta::SIZE];
            file.read_exact_at(&mut page, offset).ok().and_then(|()| Meta::parse(&page))
        };
        let first = meta_at(0).context("it is corrupt: its database has no header")?;
        let meta =
            meta_at(first.page_size.into()).filter(|second| second.transaction > first.transaction).unwrap_or(first);
        let (size, expected) = (file.metadata()?.len(), meta.database_size());
        ensure!(size >= expected, "it is cut off: it has {size} of {expected} bytes");
        Ok(Self { file, meta })
    }

    pub fn buckets(&self) -> Result<BTreeMap<Vec<u8>, Bucket>> {
        let mut buckets = BTreeMap::new();
        self.walk(&Bucket::AtPage(self.meta.root), true, |name, value| {
            let bucket = match u64_at(value, 0).context(DAMAGED)? {
                0 => Bucket::Inline(value.get(16..).context(DAMAGED)?.into()),
                page => Bucket::AtPage(page),
            };
            buckets.insert(name.into(), bucket);
            Ok(())
        })?;
        Ok(buckets)
    }

    /// In the order of the keys.
    pub fn for_each(&self, bucket: &Bucket, visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.walk(bucket, false, visit)
    }

    pub fn last_key(&self, bucket: &Bucket) -> Result<Option<Vec<u8>>> {
        let mut node = self.root_of(bucket)?;
        for _ in 0..MOST_LEVELS {
            node = match entries(&node).context(DAMAGED)?.pop() {
                Some(Entry::Child(page)) => self.node(page)?,
                Some(Entry::Pair { key, .. }) => return Ok(Some(key.into())),
                None => return Ok(None),
            };
        }
        anyhow::bail!(DAMAGED)
    }

    /// etcd nests no buckets, so only the list of buckets holds any.
    fn walk(
        &self,
        bucket: &Bucket,
        holds_buckets: bool,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut node, mut pending, mut previous) = (self.root_of(bucket)?, vec![], vec![]);
        // A tree has no more nodes than the file has pages.
        for _ in 0..=self.meta.pages {
            let mut children = vec![];
            for entry in entries(&node).context(DAMAGED)? {
                match entry {
                    Entry::Child(page) => children.push(page),
                    Entry::Pair { key, value, is_bucket } => {
                        ensure!(is_bucket == holds_buckets && *key > *previous, DAMAGED);
                        key.clone_into(&mut previous);
                        visit(key, value)?;
                    }
                }
            }
            pending.extend(children.into_iter().rev());
            let Some(page) = pending.pop() else { return Ok(()) };
            ensure!(pending.len() as u64 <= self.meta.pages, DAMAGED);
            node = self.node(page)?;
        }
        anyhow::bail!(DAMAGED)
    }

    fn root_of(&self, bucket: &Bucket) -> Result<Vec<u8>> {
        match bucket {
            Bucket::AtPage(page) => self.node(*page),
            Bucket::Inline(node) => Ok(node.clone()),
        }
    }

    fn node(&self, page: u64) -> Result<Vec<u8>> {
        ensure!(page < self.meta.pages, DAMAGED);
        let (page_size, offset) = (self.meta.page_size as usize, page * u64::from(self.meta.page_size));
        let mut node = vec![0; page_size];
        self.file.read_exact_at(&mut node, offset)?;
        let further_pages = u32_at(&node, 12).context(DAMAGED)?;
        ensure!(u64_at(&node, 0) == Some(page) && page + u64::from(further_pages) < self.meta.pages, DAMAGED);
        node.resize(page_size * (1 + further_pages as usize), 0);
        self.file.read_exact_at(&mut node[page_size..], offset + page_size as u64)?;
        Ok(node)
    }
}

fn entries(node: &[u8]) -> Option<Vec<Entry<'_>>> {
    let kind = u16_at(node, 8).filter(|kind| [BRANCH, LEAF].contains(kind))?;
    let entry = |index: u16| {
        let element = node.get(HEADER + usize::from(index) * ELEMENT..)?;
        if kind == BRANCH {
            return u64_at(element, 8).map(Entry::Child);
        }
        let (key, rest) = element.get(u32_at(element, 4)? as usize..)?.split_at_checked(u32_at(element, 8)? as usize)?;
        let value = rest.get(..u32_at(element, 12)? as usize)?;
        Some(Entry::Pair { key, value, is_bucket: u32_at(element, 0)? & IS_BUCKET != 0 })
    };
    (0..u16_at(node, 10)?).map(entry).collect()
}
