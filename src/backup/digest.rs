//! Checks a snapshot as it passes: its last 32 bytes are the SHA-256 of all before them.

use anyhow::Result;
use aws_lc_rs::digest::{Context, SHA256};

pub const HASH: usize = 32;
pub const CORRUPT: &str = "is corrupt: its content does not match its SHA-256";

pub struct Digest {
    body: Context,
    /// The newest bytes, which may turn out to be the hash.
    tail: Vec<u8>,
    size: u64,
}

impl Default for Digest {
    fn default() -> Self {
        Self { body: Context::new(&SHA256), tail: vec![], size: 0 }
    }
}

impl Digest {
    pub fn update(&mut self, chunk: &[u8]) {
        self.size += chunk.len() as u64;
        let (early, late) = chunk.split_at(chunk.len().saturating_sub(HASH));
        let released = (self.tail.len() + late.len()).saturating_sub(HASH);
        self.body.update(&self.tail[..released]);
        self.body.update(early);
        self.tail.drain(..released);
        self.tail.extend_from_slice(late);
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The size and the SHA-256 of the whole file. An error completes "The file …".
    pub fn finish(mut self) -> Result<(u64, String), &'static str> {
        if !looks_whole(self.size) {
            return Err("is cut off, or is not a snapshot: it does not end in a hash");
        }
        if self.body.clone().finish().as_ref() != self.tail {
            return Err(CORRUPT);
        }
        self.body.update(&self.tail);
        Ok((self.size, hex::encode(self.body.finish())))
    }
}

/// A database is whole pages, and the hash follows them.
pub fn looks_whole(size: u64) -> bool {
    size > 512 && size % 512 == HASH as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::sha256;

    #[test]
    fn any_chunking_gives_the_same_verdict() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut file: Vec<u8> = (0..2048).map(|_| random.u8(..)).collect();
            file.extend(hex::decode(sha256(&file)).unwrap());
            let flipped = random.usize(..file.len());
            let mut check = |mut rest: &[u8]| {
                let mut digest = Digest::default();
                while !rest.is_empty() {
                    digest.update(rest.split_off(..random.usize(..=rest.len().min(70))).unwrap());
                }
                digest.finish()
            };
            assert_eq!(check(&file), Ok((2080, sha256(&file))));
            assert!(check(&file[..flipped]).is_err());
            file[flipped] ^= 1;
            assert!(check(&file).unwrap_err().contains("corrupt"));
        }
    }
}
