//! Turns a configuration into a `Spec`, by filling in defaults and whatever the cluster already has.

use super::directory_below;
use super::input::{ClusterConfig, HostConfig, MemberConfig};
use super::member_certificates::CertificateSources;
use super::placement::{self, Hints};
use super::program::{OFFICIAL_IMAGE, ProgramSources, with_version_tag};
use super::{Authority, ConfigError, Defaults, Endpoint, Member, PinnedSettings, Spec, default_data_dir, flags};
use crate::etcd::Version;
use crate::pki::{Algorithm, PrivateKey};
use crate::ssh::{Route, Ssh};
use crate::support::{Timestamp, random_id};
use std::collections::BTreeMap;

const DEFAULT_VERSION: &str = "3.5.33";
const NEW_CLUSTER_FLAGS: [(&str, &str); 4] = [
    ("logger", "zap"),
    ("pre-vote", "true"),
    ("auto-compaction-mode", "periodic"),
    ("auto-compaction-retention", "8h"),
];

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
        errors: &mut Vec<ConfigError>,
    ) -> Self {
        let configured_restore = config.restore.as_ref().map(|restore| restore.id.clone());
        let mut spec = Self {
            incarnation: prior.map_or_else(random_id, |prior| prior.incarnation.clone()),
            name: config.name.clone().unwrap_or(Self::DEFAULT_NAME.into()),
            authority: Authority::resolve(config, prior, &hints.cas_on_hosts, now, errors),
            defaults: member_defaults(config, prior.map(|prior| &prior.defaults)),
            members: BTreeMap::new(),
            host_keys: prior.map(|prior| prior.host_keys.clone()).unwrap_or_default(),
            registry_auth: config.registry_auth.clone(),
            allow_downgrade: config.allow_downgrade,
            purge_data: config.purge_data,
            auth_enabled: config.auth_enabled,
            restore_id: configured_restore.or_else(|| prior?.restore_id.clone()),
            next_index: prior.map_or(0, |prior| prior.next_index),
        };
        let member_configs = match &config.sizing {
            Some(sizing) => placement::assign_hosts(sizing, &mut spec, prior, hints, errors),
            None => config.members.clone(),
        };
        for member_config in &member_configs {
            let old = prior.and_then(|prior| prior.members.get(&member_config.name));
            let mut member = spec.member(member_config, old, config.certificates.pending, now, errors);
            // Imported members may run different images. Each keeps its own until the configuration sets one.
            let image_is_set =
                config.shared.image.is_some() || config.version.is_some() || member_config.shared.image.is_some();
            if let Some(imported) = old.filter(|old| old.as_imported.is_some() && !old.runtime.is_systemd())
                && !image_is_set
                && !member.runtime.is_systemd()
            {
                member.image = imported.image.clone();
            }
            spec.members.insert(member.name.clone(), member);
        }
        spec.authority.supplied_members.retain(|name, _| !spec.members.contains_key(name));
        spec.remember_hosts(spec.host_keys.clone());

        errors.extend(spec.clashes());
        if !config.certificates.pending {
            errors.extend(spec.rejected_peers(now));
        }
        errors.extend(spec.lockout_error());
        errors.extend(spec.unused_binary_error());
        if let Some(prior) = prior {
            let new_members = spec.members.values().filter(|member| !prior.members.contains_key(&member.name));
            errors.extend(
                new_members
                    .flat_map(|member| [spec.uninherited_flags_warning(member), spec.client_ca_warning(member)])
                    .flatten(),
            );
        }
        spec
    }

    /// Resolves one member with this cluster's settings and certificates. `old` is the member as the state has it, and
    /// `pending` says that some certificates are unknown until the apply.
    pub fn member(
        &self,
        config: &MemberConfig,
        old: Option<&Member>,
        pending: bool,
        now: Timestamp,
        errors: &mut Vec<ConfigError>,
    ) -> Member {
        let (defaults, own) = (&self.defaults, config.shared.clone());
        let at_same_address = old.filter(|old| old.peer.address == config.peer_address);
        let imported = at_same_address.filter(|old| old.as_imported.is_some());
        let endpoint =
            |address: &String, port, plain| Endpoint { address: address.clone(), port, plain, ..Endpoint::default() };
        let from_size = at_same_address.filter(|old| old.is_from_size);
        let (old_client_port, old_peer_port) =
            imported.or(from_size).map(|old| (old.server.port, old.peer.port)).unzip();
        let peer_port = own.peer_port.or(defaults.peer_port).or(old_peer_port).unwrap_or(Self::PEER_PORT);
        let client_port = own.client_port.or(defaults.client_port).or(old_client_port).unwrap_or(Self::CLIENT_PORT);
        let mut member = Member {
            name: config.name.clone(),
            route: self.route(config),
            peer: Endpoint {
                auto_tls: defaults.pinned.peer_auto_tls,
                ..endpoint(&config.peer_address, peer_port, defaults.pinned.plain_peers)
            },
            server: endpoint(&config.server_address, client_port, defaults.pinned.plain_clients),
            listen_address: config.listen_address.clone().or(defaults.listen_address.clone()),
            metrics_port: own.metrics_port.or(defaults.metrics_port),
            limits: own.limits.or(defaults.limits),
            data_dir: config
                .data_dir
                .clone()
                .or(defaults.data_dir.as_ref().map(|parent| directory_below(parent, &config.name)))
                .or(imported.map(|old| old.data_dir.clone()))
                .unwrap_or_else(|| default_data_dir(&config.name)),
            wal_dir: config
                .wal_dir
                .clone()
                .or(defaults.wal_dir.as_ref().map(|parent| directory_below(parent, &config.name)))
                .or_else(|| imported?.wal_dir.clone()),
            args: defaults.args.clone().into_iter().chain(own.args).collect(),
            mounts: if own.mounts.is_empty() { defaults.mounts.clone() } else { own.mounts },
            allowed_cns: own.allowed_cns.or(defaults.allowed_cns.clone()),
            initial_cluster: config.initial_cluster.clone(),
            is_from_size: config.is_from_size || from_size.is_some(),
            ..Member::default()
        };
        member.as_imported = imported.filter(|old| old.key() == member.key()).and_then(|old| old.as_imported.clone());
        if let Some(inherited) =
            member.as_imported.as_ref().and_then(|as_imported| as_imported.flags.get(flags::ALLOWED_CN))
        {
            member.allowed_cns.get_or_insert_with(|| inherited.split(',').map(String::from).collect());
        }
        ProgramSources { defaults, own: &config.shared, prior: old }.assign_to(&mut member, errors);
        CertificateSources { authority: &self.authority, config, prior: old, pending, now }
            .assign_to(&mut member, errors);
        errors.extend(member.shared_port_error().or_else(|| member.hidden_files_error()));
        errors.extend(member.unspecified_address_error(imported));
        errors.extend(member.exposed_key_file_error().filter(|_| self.has_keys_on_hosts()));
        errors.extend(member.timing_error(&defaults.pinned));
        errors.extend(member.metrics_error().into_iter().chain(member.wal_dir_error()));
        member
    }

    fn route(&self, config: &MemberConfig) -> Route {
        let own = match (&config.host, &self.defaults.ssh) {
            (HostConfig::Local, _) | (HostConfig::Inherited, None) => {
                return Route {
                    follows_docker_context: self.defaults.pinned.follows_docker_context,
                    ..Route::default()
                };
            }
            (HostConfig::Inherited, Some(_)) => Ssh::default(),
            (HostConfig::Ssh(ssh), _) => (**ssh).clone(),
        };
        let ssh = own.or(self.defaults.ssh.as_ref().unwrap_or(&Ssh::default()));
        Route::over(ssh.or(&Ssh { address: Some(config.peer_address.clone()), ..Ssh::default() }))
    }
}

fn member_defaults(config: &ClusterConfig, prior: Option<&Defaults>) -> Defaults {
    let mut pinned = prior.map(|prior| prior.pinned.clone()).unwrap_or_else(|| PinnedSettings {
        flags: NEW_CLUSTER_FLAGS.map(|(flag, value)| (flag.to_owned(), value.to_owned())).into(),
        follows_docker_context: true,
        ..PinnedSettings::default()
    });
    if pinned.token_key.is_none() && (prior.is_none() || pinned.from_libflexkube) {
        pinned.token_key = PrivateKey::generate(Algorithm::EcdsaP256).ok();
    }
    let (image, version) = default_image(config, prior);
    let shared = config.shared.clone();
    Defaults {
        runtime: shared.runtime,
        binary: shared.binary,
        image,
        version,
        ssh: config.ssh.clone(),
        args: shared.args,
        mounts: shared.mounts,
        allowed_cns: shared.allowed_cns,
        client_port: shared.client_port,
        peer_port: shared.peer_port,
        metrics_port: shared.metrics_port,
        listen_address: config.listen_address.clone(),
        data_dir: config.data_dir.clone(),
        wal_dir: config.wal_dir.clone(),
        limits: shared.limits,
        pinned,
    }
}

/// The cluster's image and version. Whichever the configuration leaves out stays as it was, so that neither a new
/// provider release nor the removal of an attribute upgrades a cluster.
fn default_image(config: &ClusterConfig, prior: Option<&Defaults>) -> (String, Option<String>) {
    let version = config.version.clone().or(prior.map_or(Some(DEFAULT_VERSION.into()), |prior| prior.version.clone()));
    let image = match (&config.shared.image, &config.version, prior) {
        (None, None, Some(prior)) => prior.image.clone(),
        (image, ..) => with_version_tag(image.as_deref().unwrap_or(OFFICIAL_IMAGE), version.as_deref()),
    };
    // The version in a configured tag is remembered, in case the image is later set to one without a tag.
    let of_tag =
        Version::of_tag(&image).filter(|_| config.version.is_none() && config.shared.image.as_ref() == Some(&image));
    (image, version.map(|version| of_tag.map_or(version, |tag| tag.to_string())))
}
