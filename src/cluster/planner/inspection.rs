//! What the observer found of one member on its host: its container, its files and its data.

use super::DesiredMember;
use super::key_files::KeyFileState;
use super::observation::{HostState, Process, Reload};
use crate::cluster::Actor;
use crate::cluster::config::trust::{Ca, PeerCertificate, TrustBundle};
use crate::cluster::config::{ClusterKeys, Member, MemberKey, StartOptions, flags, labels};
use crate::cluster::record::{Entry, Fence, KeyFile, Record};
use crate::etcd::Url;
use crate::etcd::log::CauseOfDeath;
use crate::pki::revocation::{self, Serials};
use crate::pki::{Certificate, Chain, Identity, PrivateKey};
use crate::runtime::{Container, File, InspectedContainer, ListedContainer, within};
use crate::support::{Timestamp, UserError};
use anyhow::Result;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone)]
pub struct Inspection {
    /// The member's entry in the record, or the one that it would get.
    pub entry: Entry,
    /// Every container on the host.
    pub listed: Vec<ListedContainer>,
    pub container: Option<InspectedContainer>,
    /// The IDs of the containers that a killed run left.
    pub leftovers: Vec<String>,
    /// A container that is not this member's has its name.
    pub name_taken: bool,
    /// The commit index in the log of a member that answers nothing.
    pub committed: Option<u64>,
    pub cause_of_death: Option<CauseOfDeath>,
    pub file_access: FileAccess,
    pub files: Arc<MemberFiles>,
    pub data: Option<DataCheck>,
    /// The member's data was on a file system at this mount point, and nothing is mounted there now.
    pub missing_mount: Option<String>,
    /// The time on the host.
    pub clock: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileAccess {
    Read,
    /// The files and the data were left unread, since reading them would have taken a helper container.
    Skipped,
    /// The host has no image from which to make a helper container.
    NoImage,
}

#[derive(Clone)]
pub struct DataCheck {
    pub directory: String,
    pub has_wal: bool,
}

/// The member's configuration directory, those of its certificates and keys that lie elsewhere, and its key file.
pub struct MemberFiles {
    /// By their path on the host.
    pub by_path: BTreeMap<String, File>,
    /// An error if a newer release wrote it.
    pub record: Result<Option<Record>, UserError>,
    pub fence: Option<Fence>,
    pub server: Option<Identity>,
    pub peer: Option<Identity>,
    pub ca_file: Vec<Certificate>,
}

impl MemberFiles {
    pub fn new(entry: &Entry, by_path: BTreeMap<String, File>) -> Arc<Self> {
        let text = |flag: &str| Some(by_path.get(entry.paths.files.get(flag)?)?.text());
        let identity = |certificate: &str, key: &str| Identity::parse(&text(certificate)?, &text(key)?);
        let cas = text(flags::PEER_CA).or_else(|| text(flags::CA)).and_then(|text| Chain::parse(&text).ok());
        let config_dir = config_dir_among(entry, &by_path);
        Arc::new(Self {
            record: Record::read(&config_dir),
            fence: Fence::read(&config_dir),
            server: identity(flags::SERVER_CERTIFICATE, flags::SERVER_KEY),
            peer: identity(flags::PEER_CERTIFICATE, flags::PEER_KEY),
            ca_file: cas.iter().flat_map(Chain::iter).cloned().collect(),
            by_path,
        })
    }

    /// The same files, for a member whose flags may name other certificates among them.
    pub fn with_paths_of(&self, entry: &Entry) -> Arc<Self> {
        Self::new(entry, self.by_path.clone())
    }

    /// The same files after `written` have replaced some of them.
    pub fn after_writing(&self, entry: &Entry, written: BTreeMap<String, File>) -> Arc<Self> {
        let changes_certificates = entry.paths.files.values().any(|path| written.contains_key(path));
        let mut by_path = self.by_path.clone();
        by_path.extend(written);
        if changes_certificates {
            return Self::new(entry, by_path);
        }
        // Most writes are of the record, and a certificate that is parsed again has its signature checked again.
        let config_dir = config_dir_among(entry, &by_path);
        Arc::new(Self {
            record: Record::read(&config_dir),
            fence: Fence::read(&config_dir),
            server: self.server.clone(),
            peer: self.peer.clone(),
            ca_file: self.ca_file.clone(),
            by_path,
        })
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.server.iter().chain(&self.peer)
    }

    /// Those of the files that exist, to be put back if their replacements do not work.
    pub fn current_versions_of<'a>(&self, paths: impl Iterator<Item = &'a String>) -> BTreeMap<String, File> {
        paths.filter_map(|path| Some((path.clone(), self.by_path.get(path)?.clone()))).collect()
    }
}

/// The files in the member's configuration directory, by name.
fn config_dir_among(entry: &Entry, by_path: &BTreeMap<String, File>) -> BTreeMap<String, File> {
    let prefix = format!("{}/", entry.key.config_dir());
    let by_name = |(path, file): (&String, &File)| Some((path.strip_prefix(&prefix)?.to_owned(), file.clone()));
    by_path.iter().filter_map(by_name).collect()
}

/// What a container was started with.
pub struct LoadedSettings {
    pub trust: TrustBundle,
    /// Empty if somebody altered the container.
    pub hash: String,
    /// It is still the container that was imported.
    pub adopted: bool,
}

impl Inspection {
    /// Of a host that holds nothing of the member.
    pub fn empty(entry: &Entry) -> Self {
        Self {
            entry: entry.clone(),
            listed: vec![],
            container: None,
            leftovers: vec![],
            name_taken: false,
            committed: None,
            cause_of_death: None,
            file_access: FileAccess::Read,
            files: MemberFiles::new(entry, BTreeMap::new()),
            data: None,
            missing_mount: None,
            clock: 0,
        }
    }

    pub fn runs(&self) -> bool {
        self.container.as_ref().is_some_and(InspectedContainer::is_running)
    }

    /// None if it has no revocation list, or a damaged one.
    pub fn revoked(&self) -> Option<Serials> {
        revocation::read(&self.files.by_path.get(&self.entry.key.revocation_list())?.content)
    }

    fn key_file(&self, actor: &Actor) -> Option<KeyFile> {
        KeyFile::parse(self.files.by_path.get(&KeyFile::path(&self.entry.key))?, &actor.spec.incarnation)
    }

    /// What its key file holds.
    pub fn cluster_keys(&self, actor: &Actor) -> Option<ClusterKeys> {
        self.key_file(actor)?.open(&actor.spec)
    }

    pub fn token_key(&self) -> Option<PrivateKey> {
        PrivateKey::parse(&self.files.by_path.get(&self.entry.key.token_path())?.text()).ok()
    }

    /// The earliest end among its certificates and the newest of its CAs.
    pub fn certificates_end(&self) -> Option<Timestamp> {
        let leaf_certificates = self.files.identities().map(|identity| identity.certificate().not_after);
        leaf_certificates.chain(self.files.ca_file.iter().map(|ca| ca.not_after).max()).min()
    }

    pub fn has_divergence_note(&self) -> bool {
        self.files.by_path.get(&self.entry.key.divergence_note()).is_some_and(|file| !file.content.is_empty())
    }

    pub fn metrics_port(&self) -> Option<u16> {
        let prefix = format!("--{}=", flags::METRICS_URLS);
        let url = self.container.as_ref()?.config.args.iter().find_map(|arg| arg.strip_prefix(&prefix))?;
        Some(Url::parse(url)?.port)
    }

    pub fn has_data(&self) -> bool {
        self.data.as_ref().is_some_and(|data| data.has_wal)
    }

    /// None also where a newer release wrote it.
    pub fn record(&self) -> Option<&Record> {
        self.files.record.as_ref().ok()?.as_ref()
    }

    /// The record in the member's configuration directory, if it is another cluster's.
    pub fn foreign_record(&self, incarnation: &str) -> Option<&Record> {
        self.record().filter(|record| record.incarnation != incarnation)
    }

    /// Whether that container is on this host, under whatever address it was found.
    pub fn lists(&self, container: &InspectedContainer) -> bool {
        self.listed.iter().any(|listed| listed.id == container.id)
    }

    /// Whether the container of that member is on this host, which may have had another address then.
    pub fn lists_container_of(&self, key: &MemberKey) -> bool {
        self.listed.iter().any(|listed| listed.labels.get(labels::MEMBER_KEY) == Some(&key.stamp()))
    }

    /// The directory below `data_dir` that the container was made with. None for one that was imported.
    pub fn mounted_data_path(&self) -> Option<String> {
        let mounts = &self.container.as_ref()?.config.mounts;
        let guard = mounts.iter().find(|mount| mount.target == StartOptions::GUARD)?;
        Some(within(guard.source.strip_suffix("/member/snap")?, &self.entry.key.data_dir)?.into())
    }

    pub fn loaded_settings(&self, member: Option<&Member>, now: Timestamp) -> Option<LoadedSettings> {
        let container = self.container.as_ref()?;
        let label = |name: &str| container.config.labels.get(name);
        let as_imported = member.and_then(|member| member.as_imported.as_ref());
        if let Some(as_imported) = as_imported.filter(|as_imported| as_imported.container_id == container.id) {
            let is_unaltered = container.config.name == as_imported.container.name;
            return Some(LoadedSettings {
                trust: as_imported.trust.clone().at(now),
                hash: if is_unaltered { as_imported.hash.clone() } else { String::new() },
                adopted: label(labels::MEMBER_KEY).is_none(),
            });
        }
        let labelled = label(labels::TRUST).and_then(|text| serde_json::from_str::<TrustBundle>(text).ok());
        let trust = labelled.or_else(|| member.map(|member| member.trust(now)))?;
        let is_unaltered =
            container.restarts_itself && label(labels::SHAPE) == Some(&StartOptions::shape(&container.config));
        let hash = label(labels::HASH).filter(|_| is_unaltered).cloned().unwrap_or_default();
        Some(LoadedSettings { trust: trust.at(now), hash, adopted: false })
    }

    /// `trusted_cas` are those that are wanted or that some member has loaded. One that is only in a file proves nothing.
    pub fn host_state(&self, actor: &Actor, trusted_cas: &[&Certificate], now: Timestamp) -> HostState {
        let (entry, files) = (&self.entry, &self.files);
        let member = actor.former_member(&entry.key).or_else(|| actor.member(&entry.key));
        let process = self.process(member, now);
        let has_file = |flag: &str| entry.paths.files.contains_key(flag);
        let cannot_start = files.server.is_none() && has_file(flags::SERVER_CERTIFICATE);
        // etcd judges dates by its own host's clock.
        let usable =
            files.peer.as_ref().filter(|peer| !cannot_start && !peer.certificate().is_not_yet_valid(self.clock));
        let peer_certificate =
            usable.map(|peer| PeerCertificate::new(&peer.chain, trusted_cas.iter().copied(), self.clock));
        let needs_token_key = process.as_ref().is_some_and(|process| !process.adopted);
        // A refresh pulls no image, so it assumes that a member whose files it cannot read has its data.
        let is_assumed_to_have_data = self.file_access == FileAccess::NoImage && !entry.joining;
        HostState {
            process,
            has_data: self.missing_mount.is_none() && (self.has_data() || is_assumed_to_have_data),
            missing_mount: self.missing_mount.clone(),
            committed: self.committed,
            leaf_certificates: self.digest_of_keys(actor, member.is_some() && needs_token_key),
            peer_certificate: has_file(flags::PEER_CERTIFICATE).then(|| peer_certificate.unwrap_or_default()),
            ca_file: files.ca_file.iter().filter(|ca| !ca.expired(now)).map(Ca::of).collect(),
            revoked: self.revoked(),
            key_file: self.key_file(actor).map(|file| KeyFileState {
                is_sealed: file.is_sealed(),
                digests: file
                    .open(&actor.spec)
                    .iter()
                    .flat_map(ClusterKeys::digests)
                    .map(|(digest, _)| digest)
                    .collect(),
            }),
            leftovers: !self.leftovers.is_empty(),
            name_taken: self.name_taken,
        }
    }

    fn process(&self, member: Option<&Member>, now: Timestamp) -> Option<Process> {
        let container = self.container.as_ref()?;
        let LoadedSettings { trust, hash, adopted } = self.loaded_settings(member, now).unwrap_or_else(|| {
            let trust = TrustBundle::new(self.files.ca_file.iter(), None, now);
            LoadedSettings { trust, hash: String::new(), adopted: true }
        });
        let settings = flags::parse(&container.config.args);
        Some(Process {
            status: container.status,
            hash,
            trust,
            crashed: !container.is_running(),
            damaged: self.cause_of_death == Some(CauseOfDeath::CorruptData),
            was_removed: self.cause_of_death == Some(CauseOfDeath::RemovedFromCluster),
            connection_failure: None,
            reload: self.reload(&container.config, &settings),
            adopted,
            quota: (!adopted).then(|| flags::quota(&settings)),
        })
    }

    fn reload(&self, container: &Container, settings: &BTreeMap<String, String>) -> Reload {
        let is_certificate_file = |path: &String| self.entry.paths.files.values().any(|file| file == path);
        let token_options = settings.get(flags::TOKEN).into_iter().flat_map(|options| options.split(','));
        let mut token_keys = token_options.filter_map(|option| container.host_path(option.strip_prefix("priv-key=")?));
        if !container.runtime.is_systemd() && container.mounts.iter().any(|mount| is_certificate_file(&mount.source)) {
            Reload::Never
        } else if token_keys.any(|(path, _)| is_certificate_file(&path)) {
            Reload::RsaOnly
        } else {
            Reload::Any
        }
    }

    /// It differs from the wanted digest also where a key is readable by others, or the token key is wrong.
    fn digest_of_keys(&self, actor: &Actor, needs_token_key: bool) -> String {
        let (paths, files) = (&self.entry.paths, &self.files);
        let mut texts = BTreeMap::new();
        for (identity, certificate, key) in [
            (&files.server, flags::SERVER_CERTIFICATE, flags::SERVER_KEY),
            (&files.peer, flags::PEER_CERTIFICATE, flags::PEER_KEY),
        ] {
            let (Some(identity), Some(certificate), Some(key)) =
                (identity, paths.managed_file(certificate), paths.managed_file(key))
            else {
                continue;
            };
            let is_exposed = within(key, &self.entry.key.config_dir()).is_some()
                && files.by_path.get(key).is_some_and(|file| file.mode != File::PRIVATE);
            texts.insert(certificate.clone(), identity.chain.pem());
            texts.insert(key.clone(), if is_exposed { String::new() } else { identity.key.digest() });
        }
        let token_key = actor.spec.defaults.pinned.token_key.as_ref().filter(|_| needs_token_key);
        if token_key.is_some_and(|key| self.token_key().as_ref() != Some(key)) {
            texts.insert("token".into(), String::new());
        }
        DesiredMember::leaf_certificates(&texts)
    }
}
