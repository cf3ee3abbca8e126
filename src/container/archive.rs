//! Tar archives, which is how files travel through Docker.

use anyhow::Result;
use std::collections::BTreeMap;
use std::io::Read;

#[derive(Clone, PartialEq)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    pub modified: u64,
}

impl File {
    pub const PRIVATE: u32 = 0o600;

    pub fn private(content: impl Into<Vec<u8>>) -> Self {
        Self { content: content.into(), mode: Self::PRIVATE, modified: crate::support::now() as u64 }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.content).into_owned()
    }
}

#[derive(Clone)]
pub enum Item {
    File(File),
    Directory,
}

pub(super) fn pack(items: &[(String, Item)], owner: (u64, u64)) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, item) in items {
        let directory = File { mode: 0o700, ..File::private("") };
        let (kind, file) = match item {
            Item::File(file) => (tar::EntryType::Regular, file),
            Item::Directory => (tar::EntryType::Directory, &directory),
        };
        let mut header = header(kind, file, file.content.len() as u64, owner);
        archive.append_data(&mut header, path, &file.content[..])?;
    }
    Ok(archive.into_inner()?)
}

fn header(kind: tar::EntryType, file: &File, size: u64, (user, group): (u64, u64)) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(file.mode);
    header.set_mtime(file.modified);
    header.set_uid(user);
    header.set_gid(group);
    header
}

/// What goes before and after the content, in an archive of one private file.
pub(super) fn frame(name: &str, size: u64, owner: (u64, u64)) -> Result<(Vec<u8>, Vec<u8>)> {
    let mut header = header(tar::EntryType::Regular, &File::private(""), size, owner);
    header.set_path(name)?;
    header.set_cksum();
    Ok((header.as_bytes().to_vec(), vec![0; (size.next_multiple_of(512) - size) as usize + 1024]))
}

/// The plain files, by their path below the top entry. A lone file is its own top, and has the path "".
pub(super) fn unpack(archive: &[u8]) -> Result<BTreeMap<String, File>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() {
            let path =
                String::from_utf8_lossy(&entry.path_bytes()).split_once('/').map_or("", |(_, rest)| rest).to_owned();
            let mut file =
                File { content: vec![], mode: entry.header().mode()? & 0o777, modified: entry.header().mtime()? };
            entry.read_to_end(&mut file.content)?;
            files.insert(path, file);
        }
    }
    Ok(files)
}
