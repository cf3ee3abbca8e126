//! Writes a new file from entries that come in order: a bucket's leaves first, and then the branches above them.

use super::{BRANCH, ELEMENT, HEADER, IS_BUCKET, LEAF, META, Meta};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};

const PAGE_SIZE: usize = 4096;
const META_PAGES: u64 = 2;

pub struct Writer {
    file: BufWriter<File>,
    next_page: u64,
    /// The root page of each bucket.
    buckets: BTreeMap<Vec<u8>, u64>,
}

pub struct BucketWriter<'a> {
    writer: &'a mut Writer,
    name: Vec<u8>,
    flags: u32,
    /// The entries of the leaf that is being filled, and the bytes that they take.
    leaf: Vec<(Vec<u8>, Vec<u8>)>,
    leaf_size: usize,
    leaves: Vec<Child>,
}

struct Child {
    first_key: Vec<u8>,
    page: u64,
}

impl Writer {
    pub fn new(mut file: File) -> Result<Self> {
        file.seek(SeekFrom::Start(META_PAGES * PAGE_SIZE as u64))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), next_page: META_PAGES, buckets: BTreeMap::new() })
    }

    pub fn bucket(&mut self, name: &[u8]) -> BucketWriter<'_> {
        BucketWriter { writer: self, name: name.into(), flags: 0, leaf: vec![], leaf_size: 0, leaves: vec![] }
    }

    pub fn finish(mut self) -> Result<File> {
        let buckets = std::mem::take(&mut self.buckets);
        let mut list = BucketWriter { flags: IS_BUCKET, ..self.bucket(&[]) };
        for (name, root) in buckets {
            list.put(&name, &[root, 0].map(u64::to_le_bytes).concat())?;
        }
        let (root, pages) = (list.write_tree()?, self.next_page);
        self.file.rewind()?;
        self.next_page = 0;
        for transaction in 0..META_PAGES {
            self.write_node(META, 0, &Meta { page_size: PAGE_SIZE as u32, root, pages, transaction }.encode())?;
        }
        Ok(self.file.into_inner()?)
    }

    /// Gives the node's page.
    fn write_node(&mut self, kind: u16, count: usize, body: &[u8]) -> Result<u64> {
        let (page, pages) = (self.next_page, (HEADER + body.len()).div_ceil(PAGE_SIZE));
        self.file.write_all(&page.to_le_bytes())?;
        self.file.write_all(&[kind, u16::try_from(count)?].map(u16::to_le_bytes).concat())?;
        self.file.write_all(&u32::try_from(pages - 1)?.to_le_bytes())?;
        self.file.write_all(body)?;
        self.file.write_all(&[0; PAGE_SIZE][..pages * PAGE_SIZE - HEADER - body.len()])?;
        self.next_page += pages as u64;
        Ok(page)
    }

    /// Gives the branches. bbolt needs two children or more in each.
    fn write_branches(&mut self, mut children: &[Child]) -> Result<Vec<Child>> {
        let mut branches = vec![];
        while let Some(first) = children.first() {
            let mut size = HEADER;
            let fits = |child: &&Child| {
                size += ELEMENT + child.first_key.len();
                size <= PAGE_SIZE
            };
            let count = children.iter().take_while(fits).count().max(2);
            let (group, rest) = children.split_at(if count + 1 >= children.len() { children.len() } else { count });
            let (mut elements, mut keys) = (vec![], vec![]);
            for (index, child) in group.iter().enumerate() {
                elements.extend(words([(group.len() - index) * ELEMENT + keys.len(), child.first_key.len()])?);
                elements.extend(child.page.to_le_bytes());
                keys.extend_from_slice(&child.first_key);
            }
            let page = self.write_node(BRANCH, group.len(), &[elements, keys].concat())?;
            branches.push(Child { first_key: first.first_key.clone(), page });
            children = rest;
        }
        Ok(branches)
    }
}

impl BucketWriter<'_> {
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        ensure!(self.leaf.last().is_none_or(|(last, _)| **last < *key), "the keys of a bucket are out of order");
        let size = ELEMENT + key.len() + value.len();
        // As in bbolt's own leaves, two entries or more keep a value of over half a page from wasting the rest.
        if self.leaf.len() >= 2 && HEADER + self.leaf_size + size > PAGE_SIZE {
            self.write_leaf()?;
        }
        self.leaf.push((key.into(), value.into()));
        self.leaf_size += size;
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let root = self.write_tree()?;
        self.writer.buckets.insert(self.name, root);
        Ok(())
    }

    fn write_leaf(&mut self) -> Result<()> {
        let (leaf, mut body) = (std::mem::take(&mut self.leaf), Vec::with_capacity(self.leaf_size));
        let mut data_size = 0;
        for (index, (key, value)) in leaf.iter().enumerate() {
            let offset = (leaf.len() - index) * ELEMENT + data_size;
            body.extend(words([self.flags as usize, offset, key.len(), value.len()])?);
            data_size += key.len() + value.len();
        }
        leaf.iter().flat_map(|(key, value)| [key, value]).for_each(|bytes| body.extend_from_slice(bytes));
        let page = self.writer.write_node(LEAF, leaf.len(), &body)?;
        self.leaves.push(Child { first_key: leaf.into_iter().next().unwrap_or_default().0, page });
        self.leaf_size = 0;
        Ok(())
    }

    /// Gives the root's page.
    fn write_tree(&mut self) -> Result<u64> {
        self.write_leaf()?;
        let mut level = std::mem::take(&mut self.leaves);
        loop {
            if let [root] = &level[..] {
                return Ok(root.page);
            }
            level = self.writer.write_branches(&level)?;
        }
    }
}

fn words<const COUNT: usize>(numbers: [usize; COUNT]) -> Result<Vec<u8>> {
    let words: Result<Vec<_>, _> =
        numbers.into_iter().map(|number| u32::try_from(number).map(u32::to_le_bytes)).collect();
    Ok(words?.concat())
}
