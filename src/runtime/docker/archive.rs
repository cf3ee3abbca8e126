//! Tar archives, which is how files travel through Docker.

use crate::runtime::host_files::TEMPORARY_DIRECTORY;
use crate::runtime::{File, FileOwner, Item};
use anyhow::Result;
use std::collections::BTreeMap;
use std::io::Read;

/// An archive that Docker extracts straight over what is there. A write that fails leaves its file cut off.
pub(super) fn pack_in_place(items: &[(String, Item)], owner: FileOwner) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, item) in items {
        append(&mut archive, path, item, owner)?;
    }
    Ok(archive.into_inner()?)
}

/// An archive whose files appear whole or not at all. The API cannot rename, so every file is first written under a
/// temporary name, and then hard-linked into place. Docker stops extracting at the first failure.
pub(super) fn pack(items: &[(String, Item)], owner: FileOwner) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut files = vec![];
    for (path, item) in items {
        match item {
            Item::Directory => append(&mut archive, path, item, owner)?,
            Item::File(file) => {
                append(&mut archive, &temporary_paths(path).0, &Item::Directory, owner)?;
                append(&mut archive, &temporary_paths(path).1, item, owner)?;
                files.push((path.as_str(), file));
            }
        }
    }
    link_into_place(&mut archive, &files, owner)?;
    Ok(archive.into_inner()?)
}

/// What goes before and after the content, in an archive like `pack`'s of one private file.
pub(super) fn frame(name: &str, size: u64, owner: FileOwner) -> Result<(Vec<u8>, Vec<u8>)> {
    let (file, (directory, temporary)) = (File::private(""), temporary_paths(name));
    let mut head = tar::Builder::new(Vec::new());
    append(&mut head, &directory, &Item::Directory, owner)?;
    head.append_data(&mut header(tar::EntryType::Regular, &file, size, owner), temporary, std::io::empty())?;
    let padding = vec![0; (size.next_multiple_of(512) - size) as usize];
    let mut tail = tar::Builder::new(padding);
    link_into_place(&mut tail, &[(name, &file)], owner)?;
    Ok((head.get_ref().clone(), tail.into_inner()?))
}

/// An archive that empties the temporary files which a failed write of `paths` may have left.
pub(super) fn pack_clean_up<'a>(paths: impl Iterator<Item = &'a str>, owner: FileOwner) -> Result<Vec<u8>> {
    let emptied: Vec<_> = paths.map(|path| (temporary_paths(path).1, Item::File(File::private("")))).collect();
    pack_in_place(&emptied, owner)
}

/// The temporary directory and file for `path`. A hard link cannot cross file systems, so they lie beside it.
/// The API cannot delete, so the directory stays, with empty files in it.
fn temporary_paths(path: &str) -> (String, String) {
    let (parent, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    let directory = format!("{parent}{TEMPORARY_DIRECTORY}");
    let file = format!("{directory}/{name}");
    (directory, file)
}

fn link_into_place(archive: &mut tar::Builder<Vec<u8>>, files: &[(&str, &File)], owner: FileOwner) -> Result<()> {
    for (path, file) in files {
        archive.append_link(&mut header(tar::EntryType::Link, file, 0, owner), path, temporary_paths(path).1)?;
    }
    // Docker unlinks a file before it writes it, so this leaves the new files alone.
    for (path, _) in files {
        append(archive, &temporary_paths(path).1, &Item::File(File::private("")), owner)?;
    }
    Ok(())
}

fn append(archive: &mut tar::Builder<Vec<u8>>, path: &str, item: &Item, owner: FileOwner) -> Result<()> {
    let directory = File { mode: 0o700, ..File::private("") };
    let (kind, file) = match item {
        Item::File(file) => (tar::EntryType::Regular, file),
        Item::Directory => (tar::EntryType::Directory, &directory),
    };
    Ok(archive.append_data(&mut header(kind, file, file.content.len() as u64, owner), path, &file.content[..])?)
}

fn header(kind: tar::EntryType, file: &File, size: u64, owner: FileOwner) -> tar::Header {
    let (user, group) = match owner {
        FileOwner::Ids(user, group) => (user, group),
        // The member still runs in Docker. It gets that user's files when its unit is made.
        FileOwner::ServiceUser => (0, 0),
    };
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(file.mode);
    header.set_mtime(file.modified);
    header.set_uid(user);
    header.set_gid(group);
    header
}

/// The plain files but for temporary ones, by their path below the top entry.
/// A lone file is its own top, and has the path "".
pub(super) fn unpack(archive: &[u8]) -> Result<BTreeMap<String, File>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let below_top = |path: &[u8]| {
            String::from_utf8_lossy(path).split_once('/').map_or(String::new(), |(_, rest)| rest.to_owned())
        };
        let (path, kind) = (below_top(&entry.path_bytes()), entry.header().entry_type());
        if kind.is_file() {
            let mut file =
                File { content: vec![], mode: entry.header().mode()? & 0o777, modified: entry.header().mtime()? };
            entry.read_to_end(&mut file.content)?;
            files.insert(path, file);
        } else if kind.is_hard_link() {
            // A write that was cut off may have left a file linked to its temporary name.
            let linked = entry.link_name_bytes().and_then(|target| files.get(&below_top(&target)).cloned());
            files.extend(linked.map(|file| (path, file)));
        }
    }
    files.retain(|path, _| !path.split('/').any(|part| part == TEMPORARY_DIRECTORY));
    Ok(files)
}

/// In bytes: enough for the headers of a directory and of its first entry, long names included.
pub(super) const FIRST_HEADERS: usize = 16 << 10;

/// Whether the directory whose archive begins with these bytes holds anything.
pub(super) fn has_second_entry(beginning: &[u8]) -> bool {
    tar::Archive::new(beginning).entries().is_ok_and(|mut entries| entries.nth(1).is_some())
}
