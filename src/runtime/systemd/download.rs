//! Fetches, verifies, caches and unpacks etcd's release archives, on the machine that Terraform runs on.

use crate::runtime::file_name;
use crate::support::{UserError, decode_text, expand_home, sha256, stamp};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

const RELEASES: &str = "https://github.com/etcd-io/etcd/releases/download";
/// Names a server that has the same paths as `RELEASES`.
const MIRROR_VARIABLE: &str = "FLEXKUBE_ETCD_MIRROR";
/// Of an archive, and of each program in it. etcd's own are below 30 MiB.
const LARGEST: u64 = 512 << 20;
const PROGRAMS: [&str; 3] = ["etcd", "etcdctl", "etcdutl"];
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// Stored in `access`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Archive {
    /// etcd's own, for the host's architecture.
    Release { version: String },
    /// `location` is a URL, or a path on this machine.
    Given { location: String, sha256: Option<String> },
}

impl Archive {
    /// Where its etcd lies on a host. Each archive has a directory of its own, so that an upgrade can be put back.
    pub fn installed_path(&self) -> String {
        let directory = match self {
            Self::Release { version } => format!("v{version}"),
            Self::Given { sha256: Some(digest), .. } => format!("sha256-{digest:.20}"),
            Self::Given { location, sha256: None } => format!("archive-{}", stamp(location)),
        };
        format!("/opt/flexkube/etcd/{directory}/etcd")
    }
}

/// A URL or a path, and the digest that was configured.
type Source = (String, Option<String>);

/// By file name.
type Programs = BTreeMap<&'static str, Bytes>;

/// Lets the hosts that need an archive at the same time share one download, and one copy in memory.
#[derive(Default)]
pub struct Downloads(tokio::sync::Mutex<BTreeMap<Source, Weak<Programs>>>);

impl Downloads {
    /// `machine` is what `uname -m` prints on the host.
    pub(super) async fn programs(&self, archive: &Archive, machine: &str) -> Result<Arc<Programs>> {
        let source = match archive {
            Archive::Release { version } => (release_url(version, machine), None),
            Archive::Given { location, sha256 } => (location.clone(), sha256.clone()),
        };
        let mut unpacked = self.0.lock().await;
        if let Some(programs) = unpacked.get(&source).and_then(Weak::upgrade) {
            return Ok(programs);
        }
        let read = async {
            let bytes = fetch(&source.0, source.1.clone()).await?;
            tokio::task::spawn_blocking(move || unpack(&bytes)).await?
        };
        let programs = Arc::new(read.await.map_err(|error| {
            let detail = format!(
                "{}: {error:#}. Check version, or archive and sha256 in the binary block.",
                without_credentials(&source.0)
            );
            UserError::new("etcd's archive cannot be used", detail)
        })?);
        unpacked.insert(source, Arc::downgrade(&programs));
        Ok(programs)
    }
}

/// A URL may have a password, or a signature in its query.
fn without_credentials(location: &str) -> String {
    match reqwest::Url::parse(location) {
        Ok(url) if url.has_host() => url.origin().ascii_serialization() + url.path(),
        _ => location.into(),
    }
}

fn release_url(version: &str, machine: &str) -> String {
    let architecture = match machine {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let mirror = std::env::var(MIRROR_VARIABLE).ok().filter(|url| !url.is_empty());
    let base = mirror.as_deref().unwrap_or(RELEASES).trim_end_matches('/');
    format!("{base}/v{version}/etcd-v{version}-linux-{architecture}.tar.gz")
}

/// A download is checked against `digest`, or else against the `SHA256SUMS` beside it.
async fn fetch(location: &str, digest: Option<String>) -> Result<Vec<u8>> {
    if !location.starts_with("http://") && !location.starts_with("https://") {
        let path = expand_home(location);
        ensure!(tokio::fs::metadata(&path).await?.len() <= LARGEST, "it is larger than the limit of 512 MiB");
        let bytes = tokio::fs::read(path).await?;
        digest.iter().try_for_each(|digest| verify(&bytes, digest))?;
        return Ok(bytes);
    }
    let digest_file = format!("{}.sha256", stamp(location));
    let digest = match digest.or_else(|| String::from_utf8(read_cache(&digest_file)?).ok()) {
        Some(digest) => digest,
        None => published_digest(location).await?,
    };
    let archive_file = format!("{}.tar.gz", stamp(&digest));
    if let Some(bytes) = read_cache(&archive_file).filter(|bytes| verify(bytes, &digest).is_ok()) {
        return Ok(bytes);
    }
    let bytes = download(location).await?;
    verify(&bytes, &digest)?;
    // The cache only saves time, so a home directory that cannot be written to is no error.
    write_cache(&archive_file, &bytes).and_then(|()| write_cache(&digest_file, digest.as_bytes())).ok();
    Ok(bytes)
}

fn verify(bytes: &[u8], expected: &str) -> Result<()> {
    let actual = sha256(bytes);
    ensure!(actual == expected, "its SHA-256 is {actual}, and should be {expected}");
    Ok(())
}

async fn published_digest(archive_url: &str) -> Result<String> {
    let url = reqwest::Url::parse(archive_url)?;
    let name = file_name(url.path()).unwrap_or_default();
    let sums =
        download(url.join("SHA256SUMS")?.as_str()).await.context("no SHA256SUMS can be fetched from beside it")?;
    let digest_in = |line: &str| {
        let (digest, listed) = line.trim().split_once(char::is_whitespace)?;
        (file_name(listed.trim_start().trim_start_matches('*')) == Some(name)).then(|| digest.to_lowercase())
    };
    decode_text(&sums).lines().find_map(digest_in).context("the SHA256SUMS beside it does not list it")
}

async fn download(url: &str) -> Result<Vec<u8>> {
    let client = reqwest::Client::builder().connect_timeout(SILENCE_TIMEOUT).read_timeout(SILENCE_TIMEOUT).build()?;
    let response = client.get(url).send().await.and_then(reqwest::Response::error_for_status);
    let (mut response, mut bytes) = (response.map_err(reqwest::Error::without_url)?, vec![]);
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        bytes.extend_from_slice(&chunk);
        ensure!(
            response.content_length().unwrap_or(0).max(bytes.len() as u64) <= LARGEST,
            "it is larger than the limit of 512 MiB"
        );
    }
    Ok(bytes)
}

fn cache_directory() -> PathBuf {
    let configured = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    configured.map_or_else(|| expand_home("~/.cache"), PathBuf::from).join("flexkube")
}

fn read_cache(name: &str) -> Option<Vec<u8>> {
    std::fs::read(cache_directory().join(name)).ok()
}

fn write_cache(name: &str, bytes: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(cache_directory())?;
    let mut file = tempfile::NamedTempFile::new_in(cache_directory())?;
    file.write_all(bytes)?;
    file.persist(cache_directory().join(name))?;
    Ok(())
}

fn unpack(archive: &[u8]) -> Result<Programs> {
    let read = || {
        let mut programs = Programs::new();
        for entry in tar::Archive::new(flate2::read::MultiGzDecoder::new(archive)).entries()? {
            let mut entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let name = PROGRAMS.into_iter().find(|name| file_name(&path) == Some(name));
            if let Some(name) = name.filter(|_| entry.header().entry_type().is_file()) {
                ensure!(entry.size() <= LARGEST, "its {name} is larger than the limit of 512 MiB");
                let mut content = vec![];
                entry.read_to_end(&mut content)?;
                programs.insert(name, content.into());
            }
        }
        Ok(programs)
    };
    let programs = read().context("it is not a whole .tar.gz file")?;
    if !programs.contains_key("etcd") {
        bail!("it holds no program named etcd");
    }
    Ok(programs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack(files: &[&str]) -> Vec<u8> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(vec![], Default::default()));
        for path in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(path.len() as u64);
            archive.append_data(&mut header, path, path.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn an_error_shows_no_credentials_of_a_url() {
        assert_eq!(
            without_credentials("https://user:secret@host:8443/a.tar.gz?signature=secret"),
            "https://host:8443/a.tar.gz"
        );
    }

    #[test]
    fn only_etcds_programs_are_unpacked() {
        let programs = unpack(&pack(&["release/README.md", "release/etcd", "release/etcdutl"])).unwrap();
        assert_eq!(programs, [("etcd", "release/etcd".into()), ("etcdutl", "release/etcdutl".into())].into());
    }

    #[test]
    fn an_archive_without_etcd_or_cut_off_is_refused() {
        assert!(unpack(&pack(&["release/etcdctl"])).unwrap_err().to_string().contains("no program named etcd"));
        let whole = pack(&["release/etcd"]);
        for bytes in [&whole[..whole.len() / 2], b"<html>", b""] {
            assert!(unpack(bytes).is_err());
        }
    }
}
