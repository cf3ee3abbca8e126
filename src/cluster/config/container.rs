//! A member as a container with files, and the hash that decides whether it must restart.

use super::trust::TrustBundle;
use super::{Member, Paths, PinnedSettings, flags};
use crate::pki::{Identity, PrivateKey};
use crate::runtime::FileOwner;
use crate::runtime::{Container, Mount};
use crate::support::{join, json, stamp};
use std::collections::BTreeMap;
use std::net::IpAddr;

pub mod labels {
    pub const CLUSTER: &str = "io.flexkube.cluster";
    pub const INCARNATION: &str = "io.flexkube.incarnation";
    pub const MEMBER: &str = "io.flexkube.member";
    pub const MEMBER_KEY: &str = "io.flexkube.seat";
    pub const HASH: &str = "io.flexkube.spec-hash";
    /// The trust bundle that etcd loaded when it started. The CA file may have changed since.
    pub const TRUST: &str = "io.flexkube.trust";
    /// A hash of the container as it was created, to detect one that somebody recreated with the same labels.
    pub const SHAPE: &str = "io.flexkube.shape";
    pub const PORTS: &str = "io.flexkube.ports";
}

/// Where the data directory's `member/snap` is mounted a second time. See `Member::container`.
pub const GUARD: &str = "/flexkube-data-guard";
/// The same for the WAL in a `wal_dir`.
pub(super) const WAL_GUARD: &str = "/flexkube-data-guard-wal";
pub(super) const WAL_TARGET: &str = "/flexkube-wal";
const PROGRAM_IN_IMAGE: &str = "/usr/local/bin/etcd";

/// The `--initial-cluster*` flags, which etcd reads only when it has no data.
#[derive(Clone, Default)]
pub struct Bootstrap {
    pub members: String,
    /// Set only for the members that bootstrap a new cluster.
    pub token: Option<String>,
}

pub struct StartOptions<'a> {
    pub cluster: &'a str,
    pub incarnation: &'a str,
    pub pinned: &'a PinnedSettings,
    pub trust: &'a TrustBundle,
    /// The directory in use, below the member's `data_dir`.
    pub data_path: &'a str,
    /// False for a member's first start.
    pub has_data: bool,
    pub bootstrap: Bootstrap,
}

impl Member {
    /// Covers what the user chose and etcd reads only at its start. Changing its form would restart every member.
    pub fn hash(&self) -> String {
        let mounts: Vec<_> =
            self.all_mounts().into_iter().map(|m| (m.source, m.target, m.propagation, m.read_only)).collect();
        let dropped: Vec<_> = self.args.iter().filter(|(_, value)| value.is_none()).map(|(flag, _)| flag).collect();
        let mut settings = json(&(&self.image, self.addresses(), self.chosen_flags(), dropped, mounts));

        settings.extend((!self.limits.is_empty()).then(|| json(&self.limits)));
        stamp(if self.runtime.is_docker() { settings } else { settings + self.runtime.name() })
    }

    pub fn addresses(&self) -> String {
        format!("{} {}", self.server.url(), self.listen_address.as_deref().unwrap_or_default())
    }

    fn chosen_flags(&self) -> BTreeMap<String, String> {
        let mut chosen = self.as_imported.as_ref().map(|as_imported| as_imported.flags.clone()).unwrap_or_default();
        for (flag, value) in &self.args {
            match value {
                Some(value) => chosen.insert(flag.clone(), value.clone()),
                None => chosen.remove(flag),
            };
        }
        chosen.extend(self.metrics_endpoint().map(|metrics| (flags::METRICS_URLS.into(), self.listen_url(&metrics))));
        chosen
    }

    /// The backend quota, in bytes.
    pub fn quota(&self, pinned: &PinnedSettings) -> i64 {
        flags::quota(&self.flags(pinned, &TrustBundle::default()))
    }

    pub(super) fn flag(&self, pinned: &PinnedSettings, name: &str) -> Option<String> {
        self.flags(pinned, &TrustBundle::default()).remove(name)
    }

    fn all_mounts(&self) -> Vec<Mount> {
        let inherited = self.as_imported.iter().flat_map(|as_imported| &as_imported.container.mounts);
        let by_target: BTreeMap<_, _> =
            inherited.chain(&self.mounts).map(Mount::normal).map(|m| (m.target.clone(), m)).collect();
        by_target.into_values().collect()
    }

    pub fn paths(&self) -> Paths {
        if let Some(as_imported) = &self.as_imported {
            return as_imported.paths.clone();
        }
        let in_use =
            |flag: &str| if flag.starts_with("peer-") { self.peer.has_certificate_files() } else { !self.server.plain };
        let config_dir = self.key().config_dir();
        let files = flags::FILES.iter().filter(|(flag, _)| in_use(flag));
        let files = files.map(|(flag, name)| (flag.to_string(), format!("{config_dir}/{name}"))).collect();
        Paths { container: format!("etcd-{}", self.name), files, ..Paths::default() }
    }

    pub fn token_path(&self) -> String {
        self.key().token_path()
    }

    /// The files that etcd reads at every handshake, by their path on the host. A withheld key has none.
    pub fn leaf_files(&self) -> BTreeMap<String, String> {
        self.leaf_files_with(|key| (!key.is_withheld()).then(|| key.pem()))
    }

    /// The same with a digest for each key, so that it does not matter whether the keys are at hand.
    pub fn leaf_files_with_key_digests(&self) -> BTreeMap<String, String> {
        self.leaf_files_with(|key| Some(key.digest()))
    }

    fn leaf_files_with(&self, text_of: fn(&PrivateKey) -> Option<String>) -> BTreeMap<String, String> {
        let paths = self.paths().files;
        let pair = |identity: &Option<Identity>, certificate: &str, key: &str| {
            let identity = identity.as_ref()?;
            let key_file = Some(paths.get(key)?.clone()).zip(text_of(&identity.key));
            Some([(paths.get(certificate)?.clone(), identity.chain.pem())].into_iter().chain(key_file))
        };
        let server = pair(&self.server.identity, flags::SERVER_CERTIFICATE, flags::SERVER_KEY);
        let peer = pair(&self.peer.identity, flags::PEER_CERTIFICATE, flags::PEER_KEY);
        server.into_iter().chain(peer).flatten().collect()
    }

    pub fn owner(&self) -> FileOwner {
        self.template().owner()
    }

    /// The container's name, program and user, and whatever else it inherits from the one that was imported.
    fn template(&self) -> Container {
        let mut container = match &self.as_imported {
            Some(as_imported) => {
                Container { mounts: vec![], unset_env: as_imported.unset_env.clone(), ..as_imported.container.clone() }
            }
            None => Container {
                name: self.paths().container,
                user: self.runtime.is_systemd().then(|| FileOwner::SERVICE_USER.into()),
                network_mode: Some("host".into()),
                mounts: vec![Mount::bind(&self.data_dir, &self.data_target())],
                ..Container::default()
            },
        };
        (container.runtime, container.image) = (self.runtime, self.image.clone());
        if let Some(as_imported) = self.as_imported.as_ref().filter(|as_imported| as_imported.runtime == self.runtime) {
            container.host_options = as_imported.host_options.clone();
        }
        if self.runtime.is_systemd() {
            container.entrypoint = vec![self.image.clone()];
        } else if self.as_imported.as_ref().is_none_or(|as_imported| as_imported.runtime.is_systemd()) {
            container.entrypoint = vec![PROGRAM_IN_IMAGE.into()];
            container.user.take_if(|user| user == FileOwner::SERVICE_USER);
        }
        container
    }

    /// The container without the parts that vary from one start to the next.
    pub fn outline(&self, pinned: &PinnedSettings, trust: &TrustBundle) -> Container {
        let (config_dir, mut container) = (self.key().config_dir(), self.template());
        (container.rotate_logs, container.limits) = (true, self.limits);
        container.mounts.extend(self.all_mounts());
        container.mounts.extend(self.wal_dir.iter().map(|wal_dir| Mount::bind(wal_dir, WAL_TARGET)));
        if !container.mounts.iter().any(|mount| mount.target == config_dir) {
            container
                .mounts
                .push(Mount { read_only: self.runtime.is_systemd(), ..Mount::bind(&config_dir, &config_dir) });
        }
        let all = self.flags(pinned, trust);
        // etcd exits if a setting is given both as a flag and as an environment variable.
        container.env.retain(|name, _| {
            flags::of_variable(name).is_none_or(|flag| !all.contains_key(&flag) && !self.args.contains_key(&flag))
        });
        let overridden = all
            .keys()
            .chain(self.args.keys())
            .map(String::as_str)
            .chain(flags::BOOTSTRAP)
            .chain(flags::NEVER_INHERITED);
        container.unset_env.extend(overridden.map(flags::variable_of));
        container.args = flags::print(&all);
        container
    }

    fn data_target(&self) -> String {
        let inherited = self.as_imported.as_ref().and_then(|as_imported| as_imported.flags.get("data-dir"));
        inherited.cloned().unwrap_or_else(|| format!("/{}.etcd", self.name))
    }

    fn flags(&self, pinned: &PinnedSettings, trust: &TrustBundle) -> BTreeMap<String, String> {
        let chosen = self.chosen_flags();
        let mut all = if self.as_imported.is_none() { pinned.flags.clone() } else { BTreeMap::new() };
        // The mode and the retention make sense only together.
        let compacts = |flag: &String| flag.starts_with("auto-compaction-");
        all.retain(|flag, _| !(self.args.contains_key(flag) || compacts(flag) && self.args.keys().any(compacts)));
        if pinned.token_key.is_some() && !self.args.contains_key(flags::TOKEN) {
            all.insert(flags::TOKEN.into(), format!("jwt,priv-key={},sign-method=ES256,ttl=10m", self.token_path()));
        }
        if self.as_imported.is_none() {
            all.extend(self.paths().files);
            let checks = [
                ("client-cert-auth", !self.server.plain && !pinned.anonymous_clients),
                ("peer-client-cert-auth", self.peer.has_certificate_files()),
                ("peer-auto-tls", self.peer.auto_tls),
            ];
            all.extend(checks.iter().filter(|(_, on)| *on).map(|(flag, _)| (flag.to_string(), "true".into())));
            all.retain(|flag, _| flag != flags::CA || !pinned.anonymous_clients);
        }
        all.extend(chosen);
        if self.as_imported.as_ref().is_none_or(|as_imported| as_imported.addresses != self.addresses()) {
            all.extend(flags::URLS.map(String::from).into_iter().zip([
                self.listen_url(&self.server),
                self.listen_url(&self.peer),
                self.server.url(),
            ]));
        }

        flags::set_trust(&mut all, trust, &self.key());
        all.insert("name".into(), self.name.clone());
        all.insert("data-dir".into(), self.data_target());
        all.extend(self.wal_dir.iter().map(|_| (flags::WAL_DIR.into(), format!("{WAL_TARGET}/member/wal"))));
        all.insert("initial-advertise-peer-urls".into(), self.peer.url());
        all
    }

    /// etcd listens on IP addresses only.
    fn listen_url(&self, endpoint: &super::Endpoint) -> String {
        let own =
            Some(&*endpoint.address).filter(|address| address.parse::<IpAddr>().is_ok() || *address == "localhost");
        endpoint.url_at(self.listen_address.as_deref().or(own).unwrap_or("0.0.0.0"))
    }

    pub fn container(&self, options: &StartOptions) -> Container {
        let mut container = self.outline(options.pinned, options.trust);
        let mut all = self.flags(options.pinned, options.trust);
        all.insert("data-dir".into(), self.data_target() + options.data_path);
        match self.paths().wal_dir {
            Some(imported) if options.data_path.is_empty() => {
                container.mounts.push(Mount { read_only: true, ..Mount::bind(&imported, WAL_GUARD) });
            }
            Some(imported) => {
                all.remove(flags::WAL_DIR);
                container.mounts.retain(|mount| mount.source != imported);
            }
            None => {}
        }
        if let Some(wal_dir) = &self.wal_dir {
            all.insert(flags::WAL_DIR.into(), format!("{WAL_TARGET}{}/member/wal", options.data_path));
            // etcd replaces `member/wal` as it first starts, which a mount would prevent.
            let guarded = format!("{}/member{}", options.data_path, if options.has_data { "/wal" } else { "" });
            container.mounts.push(Mount { read_only: true, ..Mount::bind(&format!("{wal_dir}{guarded}"), WAL_GUARD) });
        }
        all.insert("initial-cluster".into(), options.bootstrap.members.clone());
        all.insert(
            "initial-cluster-state".into(),
            if options.bootstrap.token.is_some() { "new" } else { "existing" }.into(),
        );
        all.extend(options.bootstrap.token.clone().map(|token| ("initial-cluster-token".into(), token)));
        container.args = flags::print(&all);
        // No runtime starts a container if the source of a mount is missing. This mount therefore keeps a member
        // whose data was wiped from bootstrapping a new, empty cluster.
        let guarded = format!("{}{}/member/snap", self.data_dir, options.data_path);
        container.mounts.push(Mount { read_only: true, ..Mount::bind(&guarded, GUARD) });
        let labels = [
            (labels::CLUSTER, options.cluster.to_owned()),
            (labels::INCARNATION, options.incarnation.to_owned()),
            (labels::MEMBER, self.name.clone()),
            (labels::MEMBER_KEY, self.key().stamp()),
            (labels::HASH, self.hash()),
            (labels::PORTS, join([self.server.port, self.peer.port].iter().chain(&self.metrics_port), ",")),
        ];
        container.labels = labels.map(|(name, value)| (name.to_owned(), value)).into();
        StartOptions::seal(container, options.trust)
    }
}

impl StartOptions<'_> {
    pub const GUARD: &'static str = GUARD;

    /// Adds the `TRUST` and `SHAPE` labels. Call it last, because `SHAPE` is a hash of the finished container.
    pub fn seal(mut container: Container, trust: &TrustBundle) -> Container {
        container.labels.insert(labels::TRUST.into(), json(trust));
        container.labels.insert(labels::SHAPE.into(), Self::shape(&container));
        container
    }

    pub fn shape(container: &Container) -> String {
        // Volumes are left out, because an image may declare its own.
        let binds = container.mounts.iter().filter(|mount| mount.volume.is_none()).map(Mount::normal);
        let mut mounts: Vec<_> = binds.map(|mount| (mount.target, mount.read_only)).collect();
        mounts.sort();
        stamp(json(&(&container.name, &container.image, &container.entrypoint, &container.args, mounts)))
    }
}
