//! Fills a wish with defaults, and with what the cluster already has.

use super::input::{ClusterConfig, HostConfig, MemberConfig};
use super::placement::{self, Hints};
use super::{Authority, Defaults, Endpoint, Member, PinnedSettings, Spec, default_data_dir, flags};
use crate::etcd::Version;
use crate::pki::{Algorithm, PrivateKey};
use crate::runtime::within;
use crate::ssh::{Route, Ssh};
use crate::support::image::ImageReference;
use crate::support::{Timestamp, is_unspecified, join, random_id};
use std::collections::BTreeMap;

const DEFAULT_IMAGE: &str = "gcr.io/etcd-development/etcd";
const DEFAULT_VERSION: &str = "3.5.33";
const NEW_CLUSTER_FLAGS: [(&str, &str); 4] = [
    ("logger", "zap"),
    ("pre-vote", "true"),
    ("auto-compaction-mode", "periodic"),
    ("auto-compaction-retention", "8h"),
];

/// Something wrong with a configuration as a whole, and the attribute to show it on.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    /// Set where the attribute is one of a member's.
    pub member: Option<String>,
    pub attribute: &'static str,
    pub message: String,
    pub fatal: bool,
    /// It depends on the state or the date, which validation does not know.
    pub needs_plan: bool,
}

impl ConfigError {
    pub fn new(attribute: &'static str, message: impl Into<String>) -> Self {
        Self { member: None, attribute, message: message.into(), fatal: true, needs_plan: false }
    }

    pub fn of(mut self, member: &str) -> Self {
        self.member = Some(member.into());
        self
    }

    pub fn for_the_plan(mut self) -> Self {
        self.needs_plan = true;
        self
    }

    pub fn warning(mut self) -> Self {
        self.fatal = false;
        self
    }
}

impl Spec {
    pub const DEFAULT_NAME: &str = "etcd";
    pub const CLIENT_PORT: u16 = 2379;
    pub const PEER_PORT: u16 = 2380;

    /// Equal to `prior` where nothing needs to change. Only new keys and certificates are random.
    pub fn resolve(
        config: &ClusterConfig,
        prior: Option<&Spec>,
        hints: &Hints,
        now: Timestamp,
        faults: &mut Vec<ConfigError>,
    ) -> Self {
        let mut pinned = prior.map(|prior| prior.defaults.pinned.clone()).unwrap_or_else(|| PinnedSettings {
            flags: NEW_CLUSTER_FLAGS.map(|(flag, value)| (flag.to_owned(), value.to_owned())).into(),
            ..PinnedSettings::default()
        });
        if pinned.token_key.is_none() && (prior.is_none() || pinned.from_libflexkube) {
            pinned.token_key = PrivateKey::generate(Algorithm::EcdsaP256).ok();
        }
        let (image, version) = default_image(config, prior.map(|prior| &prior.defaults));
        let shared = config.shared.clone();
        let mut spec = Self {
            incarnation: prior.map_or_else(random_id, |prior| prior.incarnation.clone()),
            name: config.name.clone().unwrap_or(Self::DEFAULT_NAME.into()),
            authority: Authority::resolve(config, prior, now, faults),
            defaults: Defaults {
                image,
                version,
                ssh: config.ssh.clone(),
                args: shared.args,
                mounts: shared.mounts,
                allowed_cns: shared.allowed_cns,
                client_port: shared.client_port,
                peer_port: shared.peer_port,
                pinned,
            },
            members: BTreeMap::new(),
            host_keys: prior.map(|prior| prior.host_keys.clone()).unwrap_or_default(),
            registry_auth: config.registry_auth.clone(),
            purge_data: config.purge_data,
            auth_enabled: config.auth_enabled,
            restore_id: config
                .restore
                .as_ref()
                .map(|restore| restore.id.clone())
                .or(prior.and_then(|p| p.restore_id.clone())),
            next_index: prior.map_or(0, |prior| prior.next_index),
        };
        let members = match &config.sizing {
            Some(sizing) => placement::place(sizing, &mut spec, prior, hints, faults),
            None => config.members.clone(),
        };
        for member in &members {
            let old = prior.and_then(|prior| prior.members.get(&member.name));
            let mut resolved = spec.member(member, old, config.certificates.pending, now, faults);
            // Members that were taken over may differ, and stay so until the configuration names an image.
            if config.shared.image.is_none() && config.version.is_none() && member.shared.image.is_none() {
                resolved.image =
                    old.filter(|old| old.takeover.is_some()).map_or(resolved.image, |old| old.image.clone());
            }
            spec.members.insert(member.name.clone(), resolved);
        }
        spec.authority.spare.retain(|name, _| !spec.members.contains_key(name));
        spec.remember_hosts(spec.host_keys.clone());
        for (index, member) in spec.members.values().enumerate() {
            faults.extend(spec.members.values().take(index).find_map(|other| member.clash_with(other)));
        }
        if !config.certificates.pending {
            spec.check_mutual_trust(now, faults);
        }
        faults.extend(spec.lockout());
        faults.extend(
            spec.members
                .values()
                .filter(|member| prior.is_some_and(|prior| !prior.members.contains_key(&member.name)))
                .flat_map(|joiner| spec.not_inherited(joiner)),
        );
        spec
    }

    /// One member, with this cluster's settings and certificates.
    pub fn member(
        &self,
        config: &MemberConfig,
        old: Option<&Member>,
        pending: bool,
        now: Timestamp,
        faults: &mut Vec<ConfigError>,
    ) -> Member {
        let (defaults, own) = (&self.defaults, config.shared.clone());
        let kept = old.filter(|old| old.takeover.is_some() && old.peer.address == config.peer_address);
        let endpoint =
            |address: &String, port, plain| Endpoint { address: address.clone(), port, plain, identity: None };
        let placed = old.filter(|old| old.placed && old.peer.address == config.peer_address);
        let (client_port, peer_port) = kept.or(placed).map(|old| (old.server.port, old.peer.port)).unzip();
        let peer_port = own.peer_port.or(defaults.peer_port).or(peer_port).unwrap_or(Self::PEER_PORT);
        let client_port = own.client_port.or(defaults.client_port).or(client_port).unwrap_or(Self::CLIENT_PORT);
        let mut member = Member {
            name: config.name.clone(),
            route: self.route(config),
            peer: endpoint(&config.peer_address, peer_port, defaults.pinned.plain_peers),
            server: endpoint(&config.server_address, client_port, defaults.pinned.plain_clients),
            listen_address: config.listen_address.clone(),
            data_dir: config
                .data_dir
                .clone()
                .or(kept.map(|old| old.data_dir.clone()))
                .unwrap_or_else(|| default_data_dir(&config.name)),
            image: own.image.map_or(defaults.image.clone(), |image| match old {
                Some(old) if old.image == image && defaults.version.is_none() => image,
                _ => tagged(&image, defaults.version.as_deref()),
            }),
            args: defaults.args.clone().into_iter().chain(own.args).collect(),
            mounts: if own.mounts.is_empty() { defaults.mounts.clone() } else { own.mounts },
            trusted: None,
            allowed_cns: own.allowed_cns.or(defaults.allowed_cns.clone()),
            initial_cluster: config.initial_cluster.clone(),
            takeover: None,
            placed: config.placed || placed.is_some(),
        };
        member.takeover = kept.filter(|old| old.key() == member.key()).and_then(|old| old.takeover.clone());
        if let Some(inherited) = member.takeover.as_ref().and_then(|takeover| takeover.flags.get(flags::ALLOWED_CN)) {
            member.allowed_cns.get_or_insert_with(|| inherited.split(',').map(String::from).collect());
        }
        self.authority.equip(&mut member, config, old, (now, pending), faults);
        faults.extend(member.own_faults());
        faults.extend(member.undialable(kept));
        member
    }

    fn route(&self, config: &MemberConfig) -> Route {
        let own = match (&config.host, &self.defaults.ssh) {
            (HostConfig::Local, _) | (HostConfig::Inherited, None) => return Route::default(),
            (HostConfig::Inherited, Some(_)) => Ssh::default(),
            (HostConfig::Ssh(ssh), _) => (**ssh).clone(),
        };
        let ssh = own.or(self.defaults.ssh.as_ref().unwrap_or(&Ssh::default()));
        Route::over(ssh.or(&Ssh { address: Some(config.peer_address.clone()), ..Ssh::default() }))
    }

    /// etcd takes a certificate's CN for the user only where it demands certificates.
    fn lockout(&self) -> Option<ConfigError> {
        let demands = |member: &&Member| {
            let value = member.flag(&self.defaults.pinned, "client-cert-auth").unwrap_or_default();
            !member.server.plain && ["1", "t", "true"].contains(&&*value.to_lowercase())
        };
        let lax = self.members.values().find(|member| self.auth_enabled == Some(true) && !demands(member))?;
        let message = format!(
            "{} was taken over without --client-cert-auth, so with auth on, nobody could log in by certificate and the \
             provider would be locked out. Restore a snapshot into a new cluster, and turn auth on there.",
            lax.name
        );
        Some(ConfigError::new("auth_enabled", message).for_the_plan())
    }

    /// These name files, which a new member's host does not have unless the configuration sees to it.
    fn not_inherited(&self, joiner: &Member) -> Option<ConfigError> {
        let has = |member: &Member, flag: &str| member.flag(&self.defaults.pinned, flag).is_some();
        let old = self.members.values().find(|member| member.takeover.is_some())?;
        let lacking = [flags::TOKEN, "client-crl-file", "peer-crl-file"].into_iter();
        let lacking = join(lacking.filter(|flag| has(old, flag) && !has(joiner, flag)), ", --");
        let message = format!(
            "{} has --{lacking}, which {} does not inherit. Give it that with extra_args and extra_mount.",
            old.name, joiner.name
        );
        (!lacking.is_empty()).then(|| ConfigError::new("extra_args", message).of(&joiner.name).warning())
    }

    fn check_mutual_trust(&self, now: Timestamp, faults: &mut Vec<ConfigError>) {
        for member in self.members.values() {
            faults.extend(
                self.members
                    .values()
                    .filter(|other| other.name != member.name)
                    .find_map(|other| member.rejected_by(other, now)),
            );
        }
    }
}

impl Member {
    pub fn clash_with(&self, other: &Self) -> Option<ConfigError> {
        let same_host = self.route.host_id() == other.route.host_id();
        let (name, other_name) = (&self.name, &other.name);
        for (attribute, own) in [("peer_address", &self.peer), ("server_address", &self.server)] {
            let everywhere =
                same_host && (self.listen_address.is_some() && self.listen_address == other.listen_address);
            let local = is_unspecified(&own.address) || own.address == "localhost" || own.address.starts_with("127.");
            let shares = |theirs: &&Endpoint| {
                theirs.port == own.port && (everywhere || theirs.address == own.address && (same_host || !local))
            };
            if [&other.peer, &other.server].iter().any(shares) {
                let at = crate::support::authority(&own.address, own.port);
                let message = format!(
                    "{name} and {other_name} both use {at}. Give one another address, or its own client_port and peer_port."
                );
                return Some(ConfigError::new(attribute, message).of(name));
            }
        }
        let nested = within(&self.data_dir, &other.data_dir).or(within(&other.data_dir, &self.data_dir)).is_some();
        let message =
            format!("{name} and {other_name} share {} on one host. Give each a data_dir of its own.", self.data_dir);
        (same_host && nested).then(|| ConfigError::new("data_dir", message).of(name))
    }

    pub fn rejected_by(&self, other: &Self, now: Timestamp) -> Option<ConfigError> {
        let (identity, name, other_name) = (self.peer.identity.as_ref()?, &self.name, &other.name);
        let common_name = &identity.certificate().profile.common_name;
        if other.allowed_cns.as_ref().is_some_and(|allowed| !allowed.contains(common_name)) {
            let message = format!(
                "{other_name} would reject {name}, whose peer certificate has the CN {common_name:?}. Add that to peer_cert_allowed_cn."
            );
            // A member that was taken over keeps its own CN.
            return Some(ConfigError::new("peer_cert_allowed_cn", message).of(other_name).for_the_plan());
        }
        let trusted = other.trusted.as_ref()?;
        let message = format!(
            "{other_name} would reject {name}, whose peer certificate is from a CA that it does not trust. Give all members the same CAs."
        );
        (self.peer_certificate(now)?.is_valid() && !trusted.iter().any(|ca| identity.chain.leads_to(ca)))
            .then(|| ConfigError::new("ca_certificate", message).of(other_name))
    }

    /// One that was taken over may keep such an address.
    fn undialable(&self, taken_over: Option<&Self>) -> Option<ConfigError> {
        let addresses = |member: &Self| [member.peer.address.clone(), member.server.address.clone()];
        let (own, inherited) = (addresses(self), taken_over.map(addresses).unwrap_or_default());
        let side = (0..2).find(|&side| is_unspecified(&own[side]) && own[side] != inherited[side])?;
        let message =
            format!("Nobody can connect to {}. Give {}'s own address, and set listen_address.", own[side], self.name);
        Some(ConfigError::new(["peer_address", "server_address"][side], message).of(&self.name).for_the_plan())
    }

    fn own_faults(&self) -> Option<ConfigError> {
        let name = &self.name;
        if self.peer.port == self.server.port
            && (self.peer.address == self.server.address || self.listen_address.is_some())
        {
            return Some(
                ConfigError::new("peer_port", format!("{name} has one port for clients and peers. Give each its own."))
                    .of(name),
            );
        }
        let ours = [format!("/{name}.etcd"), self.key().config_dir(), super::StartOptions::GUARD.into()];
        let hidden = self
            .mounts
            .iter()
            .find(|mount| self.takeover.is_none() && ours.iter().any(|ours| within(&mount.target, ours).is_some()))?;
        Some(
            ConfigError::new(
                "extra_mount",
                format!("A mount at {} would hide {name}'s own files. Choose another target.", hidden.target),
            )
            .of(name),
        )
    }
}

/// What is left out stays as it was, so that neither a new release nor a tidied configuration moves a cluster.
fn default_image(config: &ClusterConfig, prior: Option<&Defaults>) -> (String, Option<String>) {
    let version = config.version.clone().or(prior.map_or(Some(DEFAULT_VERSION.into()), |prior| prior.version.clone()));
    let image = match (&config.shared.image, &config.version, prior) {
        (None, None, Some(prior)) => prior.image.clone(),
        (image, ..) => tagged(image.as_deref().unwrap_or(DEFAULT_IMAGE), version.as_deref()),
    };
    // A tag is the version that the cluster has, should a later image come without one.
    let of_tag =
        Version::of_tag(&image).filter(|_| config.version.is_none() && config.shared.image.as_ref() == Some(&image));
    (image, version.map(|version| of_tag.map_or(version, |tag| tag.to_string())))
}

fn tagged(image: &str, version: Option<&str>) -> String {
    match version {
        Some(version) if !ImageReference::parse(image).has_tag_or_digest() => {
            format!("{image}:v{version}")
        }
        _ => image.into(),
    }
}
