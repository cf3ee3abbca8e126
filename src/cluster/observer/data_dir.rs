//! Reads what a `data_dir` holds.

use crate::cluster::config::Member;
use crate::cluster::record::Entry;
use crate::cluster::record::PROVIDER_DIR;
use crate::cluster::record::data_dir::{Contents, ExistingData, Marker};
use crate::runtime::{HostFiles, TooLarge};
use anyhow::Result;

pub async fn read_marker(files: &dyn HostFiles, data_dir: &str) -> Result<Option<Marker>> {
    Ok(files.read_file(&format!("{data_dir}/{}", Marker::PATH)).await?.as_ref().and_then(Marker::parse))
}

pub async fn contents_of(files: &dyn HostFiles, directory: &str) -> Result<Contents> {
    let exists = async |path: &str| files.exists(&format!("{directory}/{path}")).await;
    Ok(if !exists("member").await? {
        Contents::Nothing
    } else if exists("member/wal").await? {
        Contents::Data
    } else if exists("member/snap/db").await? {
        Contents::DatabaseOnly
    } else if exists("member/snap").await? {
        Contents::EmptyDirectories
    } else {
        Contents::Nothing
    })
}

/// For a member whose WAL lies outside of its data directory.
pub async fn has_database_and_wal(files: &dyn HostFiles, directory: &str, wal: &str) -> Result<bool> {
    Ok(files.has_entries(wal).await? && files.exists(&format!("{directory}/member/snap/db")).await?)
}

/// Like `contents_of`, and it counts a WAL that lies where `entry` has it.
pub async fn contents_of_member(files: &dyn HostFiles, entry: &Entry) -> Result<Contents> {
    let contents = contents_of(files, &entry.data()).await?;
    Ok(match entry.separate_wal() {
        Some(wal) if contents == Contents::DatabaseOnly && files.has_entries(&wal).await? => Contents::Data,
        _ => contents,
    })
}

/// Whether `<data_dir>/flexkube` may hold a member's data. This reads all of it, so ask only where no marker tells.
pub async fn may_hold_unmarked_data(files: &dyn HostFiles, data_dir: &str) -> Result<bool> {
    match files.read_directory(&format!("{data_dir}/{PROVIDER_DIR}")).await {
        Err(error) if error.is::<TooLarge>() => Ok(true),
        listing => Ok(listing?.keys().any(|path| path.contains("/member/"))),
    }
}

/// Lists the data that a member which is to start empty must leave alone.
pub async fn existing_data(files: &dyn HostFiles, member: &Member) -> Result<ExistingData> {
    let mut existing = existing_in_data_dir(files, &member.data_dir).await?;
    if let Some(wal) = member.wal_dir.as_ref().map(|wal_dir| format!("{wal_dir}/member/wal"))
        && files.has_entries(&wal).await?
    {
        existing.directories.push(wal);
    }
    Ok(existing)
}

async fn existing_in_data_dir(files: &dyn HostFiles, data_dir: &str) -> Result<ExistingData> {
    if !files.exists(data_dir).await? {
        return Ok(ExistingData::default());
    }
    let (top, marker) = tokio::join!(contents_of(files, data_dir), read_marker(files, data_dir));
    let (top, marker, mut directories) = (top?, marker?, vec![]);
    directories.extend((top >= Contents::DatabaseOnly).then(|| format!("{data_dir}/member")));
    let marked =
        marker.as_ref().map(|marker| format!("{data_dir}{}", marker.data_path)).filter(|path| path != data_dir);
    let may_hold_more = marker.is_none_or(|marker| marker.shares_data_dir && directories.is_empty());
    if let Some(marked) = marked
        && contents_of(files, &marked).await? >= Contents::DatabaseOnly
    {
        directories.push(format!("{marked}/member"));
    } else if may_hold_more && may_hold_unmarked_data(files, data_dir).await? {
        directories.push(format!("{data_dir}/{PROVIDER_DIR}"));
    }
    Ok(ExistingData { top, directories })
}
