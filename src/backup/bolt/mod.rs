//! The files of bbolt, in which etcd keeps its data: read from end to end, or written anew in one pass.
//!
//! etcd has no tool that rewinds a database, and no maintained crate reads this format. Nothing here changes a file in
//! place, so none of bbolt's transactions, free lists or rebalancing is needed.
//!
//! A file is an array of pages. The first two hold a `Meta` each. The others are the nodes of one B+ tree for each
//! bucket, and of a tree that lists the buckets. A node is a header, one element for each entry, and then the keys and
//! values. Numbers are little-endian.

mod read;
mod write;

pub use read::{Bucket, Reader};
pub use write::Writer;

/// The page's number (8 bytes), its kind (2), its count of elements (2), and how many further pages the node takes (4).
const HEADER: usize = 16;
/// In a leaf: flags, the key's offset from the element, the key's size and the value's, of 4 bytes each. In a branch:
/// the key's offset and size, and the child's page (8).
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const META: u16 = 4;
/// The flag of a leaf's element whose value is a bucket: its root page, a counter, and the page itself if the root is 0.
const IS_BUCKET: u32 = 1;
const MAGIC: u32 = 0xED0C_DAED;
const FORMAT: u32 = 2;
/// As in etcd's own files. bbolt finds the free pages when it opens the file.
const NO_FREE_LIST: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Meta {
    page_size: u32,
    root: u64,
    pages: u64,
    transaction: u64,
}

impl Meta {
    /// With its page's header.
    pub const SIZE: usize = HEADER + 64;

    /// None unless `page` starts with a whole one.
    pub fn parse(page: &[u8]) -> Option<Self> {
        let fields = page.get(HEADER..Self::SIZE)?;
        let is_whole =
            (u32_at(fields, 0)?, u32_at(fields, 4)?, u64_at(fields, 56)?) == (MAGIC, FORMAT, fnv(&fields[..56]));
        let meta = Self {
            page_size: u32_at(fields, 8)?,
            root: u64_at(fields, 16)?,
            pages: u64_at(fields, 40)?,
            transaction: u64_at(fields, 48)?,
        };
        (is_whole && (512..=1 << 20).contains(&meta.page_size)).then_some(meta)
    }

    /// The bytes in use. A member's own file is somewhat larger.
    pub fn database_size(self) -> u64 {
        self.pages.saturating_mul(self.page_size.into())
    }

    /// Without its page's header.
    fn encode(self) -> Vec<u8> {
        let words = [MAGIC, FORMAT, self.page_size, 0].map(u32::to_le_bytes).concat();
        let long_words = [self.root, 0, NO_FREE_LIST, self.pages, self.transaction].map(u64::to_le_bytes).concat();
        let fields = [words, long_words].concat();
        [&fields[..], &fnv(&fields).to_le_bytes()].concat()
    }
}

/// FNV-1a, bbolt's checksum.
fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xCBF2_9CE4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3))
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_le_bytes)
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    type Buckets = BTreeMap<Vec<u8>, BTreeMap<Vec<u8>, Vec<u8>>>;

    fn random_buckets(random: &mut fastrand::Rng, most_entries: usize) -> Buckets {
        let mut bucket = |name: u8| {
            let entry = |_| {
                let (key_size, value_size) = (random.usize(1..900), [0, 40, 9000][random.usize(..3)]);
                ((0..key_size).map(|_| random.u8(..)).collect(), vec![random.u8(..); value_size])
            };
            (vec![name], (0..most_entries * usize::from(name) / 3).map(entry).collect())
        };
        (0..4).map(&mut bucket).collect()
    }

    fn write(buckets: &Buckets) -> File {
        let mut writer = Writer::new(tempfile::tempfile().unwrap()).unwrap();
        for (name, entries) in buckets {
            let mut bucket = writer.bucket(name);
            entries.iter().for_each(|(key, value)| bucket.put(key, value).unwrap());
            bucket.finish().unwrap();
        }
        writer.finish().unwrap()
    }

    fn read(file: &File) -> anyhow::Result<Buckets> {
        let (reader, mut buckets) = (Reader::new(file)?, Buckets::new());
        for (name, bucket) in reader.buckets()? {
            let entries = buckets.entry(name).or_default();
            reader.for_each(&bucket, |key, value| {
                entries.insert(key.into(), value.into());
                Ok(())
            })?;
            anyhow::ensure!(reader.last_key(&bucket)?.as_ref() == entries.keys().next_back());
        }
        Ok(buckets)
    }

    #[test]
    fn what_was_written_is_read_back() {
        for seed in 0..60 {
            let buckets = random_buckets(&mut fastrand::Rng::with_seed(seed), seed as usize * 2);
            assert!(read(&write(&buckets)).unwrap() == buckets, "seed {seed}");
        }
    }

    #[test]
    fn a_damaged_node_is_an_error_and_never_a_panic() {
        let mut random = fastrand::Rng::with_seed(0);
        let (file, mut errors) = (write(&random_buckets(&mut random, 12)), 0);
        let pages = file.metadata().unwrap().len() / 4096;
        for _ in 0..2000 {
            let (offset, mut byte) = (random.u64(..pages) * 4096 + random.u64(..48), [0]);
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[random.u8(..)], offset).unwrap();
            errors += usize::from(read(&file).is_err());
            file.write_all_at(&byte, offset).unwrap();
        }
        assert!(errors > 200, "{errors}");
    }
}
