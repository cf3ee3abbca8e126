//! Looks at one seat on its host: its container, its files and its data.

use super::log::{self, CauseOfDeath};
use crate::cluster::Actor;
use crate::cluster::config::trust::{Ca, PeerCertificate, TrustBundle};
use crate::cluster::config::{Member, MemberKey, StartOptions, flags, labels};
use crate::cluster::planner::DesiredMember;
use crate::cluster::planner::observation::{HostState, Process, Reload};
use crate::cluster::record::{Entry, Fence, Record};
use crate::pki::{Certificate, Chain, Identity};
use crate::runtime::{Docker, File, Files, InspectedContainer, ListedContainer, RunState, within};
use crate::support::Timestamp;
use crate::support::all_ok;
use anyhow::Result;
use std::collections::BTreeMap;

/// What a member's container is renamed to while its successor is tried.
pub const PREVIOUS: &str = "--previous";

#[derive(Clone, Default)]
pub struct Inspection {
    pub listed: Vec<ListedContainer>,
    pub found: Option<InspectedContainer>,
    pub leftovers: Vec<String>,
    pub name_taken: bool,
    pub committed: Option<u64>,
    pub cause_of_death: Option<CauseOfDeath>,
    /// By name.
    pub config_dir: BTreeMap<String, File>,
    /// The certificates and keys, by their path on the host.
    pub files: BTreeMap<String, File>,
    /// The path that was checked for data, and whether it has any.
    pub data: Option<(String, bool)>,
    /// See `HostState::missing_mount`.
    pub missing_mount: Option<String>,
    /// The time on the host.
    pub clock: Timestamp,
    /// Its files and data were left unread, since that would take a helper container.
    pub containers_only: bool,
    /// The host has no image, so its files could not be seen.
    pub has_no_image: bool,
    /// Another actor may have been at work since, under the fence that was seen.
    pub doubted: bool,
}

impl Inspection {
    /// Finds the seat's container. `recorded` lets one with no labels count, if it has the seat's name and data.
    pub async fn containers(docker: &Docker, actor: &Actor, entry: &Entry, recorded: bool) -> Result<Self> {
        let (name, stamp) = (&entry.paths.container, entry.key.stamp());
        let (listed, named) = tokio::try_join!(docker.list(), docker.inspect(name))?;
        let taken_over = |id: &str| {
            actor.known().any(|member| {
                member.key() == entry.key && member.takeover.as_ref().is_some_and(|old| old.container_id == id)
            })
        };
        let labelled = |listed: &ListedContainer| {
            listed.labels.get(labels::INCARNATION) == Some(&actor.spec.incarnation)
                && listed.labels.get(labels::MEMBER_KEY) == Some(&stamp)
        };
        let imitation = |found: &InspectedContainer| {
            let has_data =
                found.container.mounts.iter().any(|mount| within(&entry.key.data_dir, &mount.source).is_some());
            recorded && has_data && !found.container.labels.contains_key(labels::INCARNATION)
        };
        let ours: Vec<_> = listed.iter().filter(|listed| labelled(listed) || taken_over(&listed.id)).collect();
        let (found, name_taken) = match named {
            Some(found) if ours.iter().any(|listed| listed.id == found.id) || imitation(&found) => (Some(found), false),
            named => match ours.iter().find(|listed| !listed.name.ends_with(PREVIOUS)) {
                Some(renamed) => (docker.inspect(&renamed.id).await?, named.is_some()),
                None => (None, named.is_some()),
            },
        };
        let helper = actor.helper(&entry.key);
        let spare = |listed: &&ListedContainer| {
            let previous = recorded && listed.name == format!("{name}{PREVIOUS}");
            (labelled(listed) || taken_over(&listed.id) || previous || helper.left_behind(listed))
                && found.as_ref().is_none_or(|found| found.id != listed.id)
        };
        let leftovers = listed.iter().filter(spare).map(|listed| listed.id.clone()).collect();
        Ok(Self { listed, found, leftovers, name_taken, clock: docker.clock(), ..Self::default() })
    }

    /// Reads the files, unless the fence shows that those of `before` still hold.
    pub async fn with_files(
        mut self,
        docker: &Docker,
        actor: &Actor,
        entry: &Entry,
        before: Option<&Self>,
    ) -> Result<Self> {
        let found = self.found.clone();
        let (files, config_dir) =
            (Files { docker, helper: actor.helper(&entry.key), through: found.as_ref() }, entry.key.config_dir());
        let run = |found: &InspectedContainer| (found.id.clone(), found.started_at.clone(), found.status);
        if let Some(before) = before.filter(|before| {
            !before.has_no_image && !before.containers_only && before.found.as_ref().map(run) == found.as_ref().map(run)
        }) {
            let unchanged = async |name: &str| {
                let known = before.config_dir.get(name).map(|file| file.modified as i64);
                anyhow::Ok(files.modified(&format!("{config_dir}/{name}")).await? == known)
            };
            let witness = if before.doubted { Record::FILE } else { Fence::FILE };
            if found.is_none() && !before.doubted || unchanged(witness).await? {
                return Ok(Self {
                    listed: self.listed,
                    leftovers: self.leftovers,
                    name_taken: self.name_taken,
                    clock: self.clock,
                    found,
                    doubted: false,
                    ..before.clone()
                });
            }
        }
        let elsewhere = entry
            .paths
            .files
            .values()
            .filter(|path| within(path, &config_dir).is_none())
            .collect::<std::collections::BTreeSet<_>>();
        let read = elsewhere
            .into_iter()
            .map(async |path| anyhow::Ok(files.read_file(path).await?.map(|file| (path.clone(), file))));
        let (config_files, others) = match both(tokio::join!(files.read_directory(&config_dir), all_ok(read))) {
            Err(error) if Files::lacks_image(&error) => return Ok(Self { has_no_image: true, ..self }),
            outcome => outcome?,
        };
        self.files = config_files
            .iter()
            .map(|(name, file)| (format!("{config_dir}/{name}"), file.clone()))
            .chain(others.into_iter().flatten())
            .collect();
        self.config_dir = config_files;
        if let Some(found) = found
            .as_ref()
            .filter(|found| found.status != RunState::Running && (found.exit_code != 0 || found.restart_count > 0))
        {
            // A log that cannot be read proves nothing.
            let last_run = docker.logs_of_last_run(found, log::LINES_TO_READ).await.unwrap_or_default();
            self.cause_of_death = log::cause_of_death(&last_run);
        }
        Ok(self)
    }

    /// etcd moves its log into place last, so a directory that has one has been a member's.
    pub async fn check_data(&mut self, docker: &Docker, actor: &Actor, entry: &Entry) -> Result<()> {
        let path = entry.data();
        // A member that has just started is about to make its data.
        let settled = |(checked, present): &(String, bool)| *checked == path && (*present || self.found.is_none());
        if !self.has_no_image && !self.data.as_ref().is_some_and(settled) {
            let files = Files { docker, helper: actor.helper(&entry.key), through: self.found.as_ref() };
            self.data = Some((path.clone(), files.exists(&format!("{path}/member/wal")).await?));
        }
        Ok(())
    }

    /// Data that is gone or unusable counts as lost only if the file system that held it is still mounted.
    pub async fn check_mount(&mut self, docker: &Docker, actor: &Actor, entry: &Entry) -> Result<()> {
        let in_doubt = !self.has_no_image && (!self.has_data() || self.cause_of_death.is_some());
        if let Some(expected) = entry.mount_point.as_ref().filter(|path| in_doubt && *path != "/") {
            let files = Files { docker, helper: actor.helper(&entry.key), through: None };
            let is_mounted = files.mount_point_of(expected).await?.as_ref() == Some(expected);
            self.missing_mount = (!is_mounted).then(|| expected.clone());
        }
        Ok(())
    }

    /// Whether that container is on this machine, under whatever address it was found.
    pub fn lists(&self, found: &InspectedContainer) -> bool {
        self.listed.iter().any(|listed| listed.id == found.id)
    }

    /// Whether the container of that seat is on this machine, which may have had another address then.
    pub fn hosts(&self, member_key: &MemberKey) -> bool {
        self.listed.iter().any(|listed| listed.labels.get(labels::MEMBER_KEY) == Some(&member_key.stamp()))
    }

    /// The record in this home, if it is not the one of `incarnation`.
    pub fn foreign_record(&self, incarnation: &str) -> Option<Record> {
        self.record().ok()?.filter(|record| record.incarnation != incarnation)
    }

    pub fn runs(&self) -> bool {
        self.found.as_ref().is_some_and(|found| found.status == RunState::Running)
    }

    pub fn has_data(&self) -> bool {
        self.data.as_ref().is_some_and(|(_, present)| *present)
    }

    pub fn record(&self) -> Result<Option<Record>> {
        Ok(Record::read(&self.config_dir)?)
    }

    /// The data path that our container was made with.
    pub fn data_path(&self, entry: &Entry) -> Option<String> {
        let guard = self.found.as_ref()?.container.mounts.iter().find(|mount| mount.target == StartOptions::GUARD)?;
        Some(within(guard.source.strip_suffix("/member/snap")?, &entry.key.data_dir)?.into())
    }

    /// Those of the files that exist, to be put back if their replacements do not work.
    pub fn current_versions_of<'a>(&self, paths: impl Iterator<Item = &'a String>) -> BTreeMap<String, File> {
        paths.filter_map(|path| Some((path.clone(), self.files.get(path)?.clone()))).collect()
    }

    fn text(&self, entry: &Entry, flag: &str) -> Option<String> {
        Some(self.files.get(entry.paths.files.get(flag)?)?.text())
    }

    pub fn identity(&self, entry: &Entry, certificate: &str, key: &str) -> Option<Identity> {
        Identity::parse(&self.text(entry, certificate)?, &self.text(entry, key)?)
    }

    pub fn identities(&self, entry: &Entry) -> [Option<Identity>; 2] {
        [
            self.identity(entry, flags::SERVER_CERTIFICATE, flags::SERVER_KEY),
            self.identity(entry, flags::PEER_CERTIFICATE, flags::PEER_KEY),
        ]
    }

    pub fn ca_file(&self, entry: &Entry) -> Vec<Certificate> {
        let text = self.text(entry, flags::PEER_CA).or(self.text(entry, flags::CA));
        text.and_then(|text| Chain::parse(&text).ok()).iter().flat_map(Chain::iter).cloned().collect()
    }

    /// What the running process loaded, and the hash of its settings.
    pub fn loaded(&self, member: Option<&Member>, now: Timestamp) -> Option<(TrustBundle, String, bool)> {
        let found = self.found.as_ref()?;
        let label = |name: &str| found.container.labels.get(name);
        if let Some(takeover) =
            member.and_then(|member| member.takeover.as_ref()).filter(|takeover| takeover.container_id == found.id)
        {
            let unaltered = found.container.name == takeover.container.name;
            return Some((
                takeover.trust.clone().at(now),
                if unaltered { takeover.hash.clone() } else { String::new() },
                label(labels::MEMBER_KEY).is_none(),
            ));
        }
        let trust = label(labels::TRUST)
            .and_then(|text| serde_json::from_str::<TrustBundle>(text).ok())
            .or(member.map(|member| member.trust(now)))?;
        let unaltered = found.comes_back && label(labels::SHAPE) == Some(&StartOptions::shape(&found.container));
        Some((trust.at(now), label(labels::HASH).filter(|_| unaltered).cloned().unwrap_or_default(), false))
    }

    /// `trusted_cas` are the CAs that are wanted or that some member has loaded. One that is only in a file proves nothing.
    pub fn host_state(&self, actor: &Actor, entry: &Entry, trusted_cas: &[&Certificate], now: Timestamp) -> HostState {
        let member = actor.former_member(&entry.key).cloned().or_else(|| actor.member(&entry.key));
        let ca_file = self.ca_file(entry);
        let unlabelled = || Some((TrustBundle::new(ca_file.iter(), None, now), String::new(), true));
        let process = self.found.as_ref().zip(self.loaded(member.as_ref(), now).or_else(unlabelled)).map(
            |(found, (trust, hash, adopted))| Process {
                status: found.status,
                hash,
                trust,
                crashed: found.status != RunState::Running,
                damaged: self.cause_of_death == Some(CauseOfDeath::CorruptData),
                was_removed: self.cause_of_death == Some(CauseOfDeath::RemovedFromCluster),
                connection_failure: None,
                reload: reload(found, entry),
                adopted,
                quota: (!adopted).then(|| flags::quota(&flags::parse(&found.container.args))),
            },
        );
        let [server, peer] = self.identities(entry);
        let mut leaf_certificates = BTreeMap::new();
        for (identity, certificate, key) in
            [(&server, flags::SERVER_CERTIFICATE, flags::SERVER_KEY), (&peer, flags::PEER_CERTIFICATE, flags::PEER_KEY)]
        {
            if let (Some(identity), Some(certificate), Some(key)) =
                (identity, entry.paths.files.get(certificate), entry.paths.files.get(key))
            {
                let exposed = within(key, &entry.key.config_dir()).is_some()
                    && self.files.get(key).is_some_and(|file| file.mode != File::PRIVATE);
                leaf_certificates.extend([
                    (certificate.clone(), identity.chain.pem()),
                    (key.clone(), if exposed { String::new() } else { identity.key.pem() }),
                ]);
            }
        }
        let token = actor
            .spec
            .defaults
            .pinned
            .token_key
            .as_ref()
            .zip(member.as_ref())
            .filter(|_| process.as_ref().is_some_and(|process| !process.adopted));
        if token.is_some_and(|(key, member)| {
            self.files.get(&member.token_path()).is_none_or(|file| file.text() != key.pem())
        }) {
            leaf_certificates.insert("token".into(), String::new());
        }
        let cannot_start = server.is_none() && entry.paths.files.contains_key(flags::SERVER_CERTIFICATE);
        // etcd judges dates by its own host's clock.
        let usable = peer.filter(|peer| !cannot_start && !peer.certificate().is_not_yet_valid(self.clock));
        let peer_certificate =
            usable.map(|peer| PeerCertificate::new(&peer.chain, trusted_cas.iter().copied(), self.clock));
        HostState {
            process,
            // Refresh pulls nothing, so it assumes the best of a host that it cannot look into. An apply pulls first.
            has_data: self.missing_mount.is_none() && (self.has_data() || self.has_no_image && !entry.joining),
            missing_mount: self.missing_mount.clone(),
            committed: self.committed,
            leaf_certificates: DesiredMember::leaf_certificates(&leaf_certificates),
            peer_certificate: entry
                .paths
                .files
                .contains_key(flags::PEER_CERTIFICATE)
                .then(|| peer_certificate.unwrap_or_default()),
            ca_file: ca_file.iter().filter(|ca| !ca.expired(now)).map(Ca::of).collect(),
            leftovers: !self.leftovers.is_empty(),
            name_taken: self.name_taken,
        }
    }
}

fn both<A, B>((first, second): (Result<A>, Result<B>)) -> Result<(A, B)> {
    Ok((first?, second?))
}

fn reload(found: &InspectedContainer, entry: &Entry) -> Reload {
    let container = &found.container;
    let token = flags::parse(&container.args).remove(flags::TOKEN).unwrap_or_default();
    let signs_with = |path: &String| {
        token
            .split(',')
            .filter_map(|option| container.host_path(option.strip_prefix("priv-key=")?))
            .any(|(key, _)| key == *path)
    };
    if container.mounts.iter().any(|mount| entry.paths.files.values().any(|path| *path == mount.source)) {
        Reload::Never
    } else if entry.paths.files.values().any(signs_with) {
        Reload::RsaOnly
    } else {
        Reload::Any
    }
}
