//! Finds settings that are each valid, but cannot work together.

use super::PinnedSettings;
use super::container::{WAL_GUARD, WAL_TARGET};
use super::{ConfigError, Endpoint, Member, Spec, StartOptions, flags};
use crate::runtime::within;
use crate::support::{Timestamp, authority, is_unspecified, join};

impl Spec {
    /// At most one error for each member that shares a port or a data directory with an earlier one.
    pub(super) fn clashes(&self) -> Vec<ConfigError> {
        let members: Vec<_> = self.members.values().collect();
        let first_clash = |index: usize| members[..index].iter().find_map(|other| members[index].clash_with(other));
        (0..members.len()).filter_map(first_clash).collect()
    }

    /// At most one error for each member whose peer certificate another member would reject.
    pub(super) fn rejected_peers(&self, now: Timestamp) -> Vec<ConfigError> {
        let first_rejection = |member: &Member| {
            let mut others = self.members.values().filter(|other| other.name != member.name);
            others.find_map(|other| member.rejected_by(other, now))
        };
        self.members.values().filter_map(first_rejection).collect()
    }

    /// etcd takes a certificate's CN as the user name only with `--client-cert-auth`.
    pub(super) fn lockout_error(&self) -> Option<ConfigError> {
        if self.auth_enabled != Some(true) {
            return None;
        }
        let requires_certificates = |member: &Member| {
            let value = member.flag(&self.defaults.pinned, "client-cert-auth").unwrap_or_default();
            !member.server.plain && ["1", "t", "true"].contains(&&*value.to_lowercase())
        };
        let member = self.members.values().find(|member| !requires_certificates(member))?;
        let message = format!(
            "{} was imported without --client-cert-auth, so with auth on, certificate authentication would fail and the \
             provider would be locked out. Restore a snapshot into a new cluster, and turn auth on there.",
            member.name
        );
        Some(ConfigError::new("auth_enabled", message).at_plan_time())
    }

    pub(super) fn client_ca_warning(&self, new_member: &Member) -> Option<ConfigError> {
        let (client_cas, server) = self.defaults.pinned.client_cas.as_ref().zip(new_member.server.identity.as_ref())?;
        let message = format!(
            "The cluster's clients have a CA of their own, and would reject {0}. Give {0} a server_certificate from that CA, and \
both CAs in its ca_certificate.",
            new_member.name
        );
        (!client_cas.iter().any(|ca| server.chain.leads_to(ca)))
            .then(|| ConfigError::new("server_certificate", message).of(&new_member.name).warning())
    }

    /// Some flags of imported members name files. A new member does not inherit them, because its host lacks the files.
    pub(super) fn uninherited_flags_warning(&self, new_member: &Member) -> Option<ConfigError> {
        let has = |member: &Member, flag: &str| {
            member.flag(&self.defaults.pinned, flag).is_some_and(|value| value != member.key().revocation_list())
        };
        let imported = self.members.values().find(|member| member.as_imported.is_some())?;
        let file_flags = [flags::TOKEN].into_iter().chain(flags::REVOCATION_LISTS);
        let missing = join(file_flags.filter(|flag| has(imported, flag) && !has(new_member, flag)), ", --");
        let message = format!(
            "{} has --{missing}, which {} does not inherit. Give it that with extra_args and extra_mount.",
            imported.name, new_member.name
        );
        (!missing.is_empty()).then(|| ConfigError::new("extra_args", message).of(&new_member.name).warning())
    }
}

impl Member {
    /// An error if the two members would use the same port or the same data directory.
    pub fn clash_with(&self, other: &Self) -> Option<ConfigError> {
        let (name, other_name) = (&self.name, &other.name);
        let same_host = self.route.host_id() == other.route.host_id();
        let same_listen_address = self.listen_address.is_some() && self.listen_address == other.listen_address;
        for (attribute, own) in [("peer_address", &self.peer), ("server_address", &self.server)] {
            // Such an address means a different interface on each host.
            let is_host_local =
                is_unspecified(&own.address) || own.address == "localhost" || own.address.starts_with("127.");
            let uses_same_socket = |theirs: &Endpoint| {
                let same_interface = theirs.address == own.address && (same_host || !is_host_local);
                theirs.port == own.port && (same_interface || same_host && same_listen_address)
            };
            if uses_same_socket(&other.peer) || uses_same_socket(&other.server) {
                let message = format!(
                    "{name} and {other_name} both use {}. Give one another address, or its own client_port and peer_port.",
                    authority(&own.address, own.port)
                );
                return Some(ConfigError::new(attribute, message).of(name));
            }
        }
        let has_metrics_port = |one: &Self, other: &Self| {
            let same_interface = |address: &String| *address == one.server.address || one.listen_address.is_some();
            other.endpoints().any(|(address, port)| Some(port) == one.metrics_port && same_interface(address))
        };
        if same_host && (has_metrics_port(self, other) || has_metrics_port(other, self)) {
            let message = format!("{name} and {other_name} share a host, so each needs a metrics_port of its own.");
            return Some(ConfigError::new("metrics_port", message).of(name));
        }
        let (own, theirs) = (self.key(), other.key());
        let shared =
            own.directories().find(|own| same_host && theirs.directories().any(|theirs| are_nested(own, theirs)))?;
        let attribute = if *shared == self.data_dir { "data_dir" } else { "wal_dir" };
        let message =
            format!("{name} and {other_name} share {shared} on one host. Give each a {attribute} of its own.");
        Some(ConfigError::new(attribute, message).of(name))
    }

    /// An error if `other` would reject this member's peer certificate.
    pub fn rejected_by(&self, other: &Self, now: Timestamp) -> Option<ConfigError> {
        let (identity, name, other_name) = (self.peer.identity.as_ref()?, &self.name, &other.name);
        let common_name = &identity.certificate().profile.common_name;
        if other.allowed_cns.as_ref().is_some_and(|allowed| !allowed.contains(common_name)) {
            let message = format!(
                "{other_name} would reject {name}, whose peer certificate has the CN {common_name:?}. Add that to peer_cert_allowed_cn."
            );
            // Only a plan can tell, because an imported member keeps the CN that it has in the state.
            return Some(ConfigError::new("peer_cert_allowed_cn", message).of(other_name).at_plan_time());
        }
        let trusted = other.trusted.as_ref()?;
        let message = format!(
            "{other_name} would reject {name}, whose peer certificate is from a CA that it does not trust. Give all members the same CAs."
        );
        (self.peer_certificate(now)?.is_valid() && !trusted.iter().any(|ca| identity.chain.leads_to(ca)))
            .then(|| ConfigError::new("ca_certificate", message).of(other_name))
    }

    /// `0.0.0.0` and `::` cannot be advertised, but a member that was imported with such an address may keep it.
    pub(super) fn unspecified_address_error(&self, imported: Option<&Self>) -> Option<ConfigError> {
        let addresses = [
            ("peer_address", &self.peer.address, imported.map(|imported| &imported.peer.address)),
            ("server_address", &self.server.address, imported.map(|imported| &imported.server.address)),
        ];
        let (attribute, address, _) = addresses
            .into_iter()
            .find(|(_, address, imported)| is_unspecified(address) && Some(*address) != *imported)?;
        let message =
            format!("Nobody can connect to {address}. Give {}'s own address, and set listen_address.", self.name);
        Some(ConfigError::new(attribute, message).of(&self.name).at_plan_time())
    }

    pub(super) fn shared_port_error(&self) -> Option<ConfigError> {
        let same_interface = self.peer.address == self.server.address || self.listen_address.is_some();
        let message = format!("{} has one port for clients and peers. Give each its own.", self.name);
        (same_interface && self.peer.port == self.server.port)
            .then(|| ConfigError::new("peer_port", message).of(&self.name))
    }

    /// etcd checks these two flags only when it starts to serve, which a trial run does not show.
    pub(super) fn timing_error(&self, pinned: &PinnedSettings) -> Option<ConfigError> {
        let milliseconds = |flag, default: u64| self.flag(pinned, flag).map_or(Some(default), |text| text.parse().ok());
        let (heartbeat, election) = (milliseconds("heartbeat-interval", 100)?, milliseconds("election-timeout", 1000)?);
        let message = format!(
            "etcd does not start with an election-timeout of {election} ms and a heartbeat-interval of {heartbeat} ms. The \
             election-timeout must be at least five heartbeats, and at most 50000. Ten heartbeats is usual."
        );
        let works = heartbeat > 0 && (heartbeat.saturating_mul(5)..=50_000).contains(&election);
        (!works).then(|| ConfigError::new("extra_args", message).of(&self.name).at_plan_time())
    }

    pub(super) fn wal_dir_error(&self) -> Option<ConfigError> {
        let wal_dir = self.wal_dir.as_ref().filter(|wal_dir| are_nested(wal_dir, &self.data_dir))?;
        let message = format!(
            "{} would have its WAL in {wal_dir} and its data in {}, and one of them holds the other. Give two separate \
             directories, or leave wal_dir out.",
            self.name, self.data_dir
        );
        Some(ConfigError::new("wal_dir", message).of(&self.name))
    }

    pub(super) fn metrics_error(&self) -> Option<ConfigError> {
        let (port, name) = (self.metrics_port?, &self.name);
        let message = if [self.peer.port, self.server.port].contains(&port) {
            format!("{name} already uses the port {port} for clients or peers. Choose another, such as 2381.")
        } else if self.args.get(flags::METRICS_URLS).is_some_and(Option::is_some) {
            format!("{name} has {} in extra_args too. Keep one of the two.", flags::METRICS_URLS)
        } else {
            return None;
        };
        Some(ConfigError::new("metrics_port", message).of(name))
    }

    pub(super) fn exposed_key_file_error(&self) -> Option<ConfigError> {
        let (name, directory) = (&self.name, self.key().key_dir());
        let inherited = self.as_imported.iter().flat_map(|as_imported| &as_imported.container.mounts);
        let mounts = self.mounts.iter().chain(inherited).filter(|_| !self.runtime.is_systemd());
        let mount = mounts.map(|mount| mount.normal()).find(|mount| are_nested(&directory, &mount.source))?;
        let message = format!(
            "{name} mounts {}, so etcd could read the CA's key in {directory}. Mount only what etcd needs, or replace the \
             member if it was imported with that mount.",
            mount.source
        );
        Some(ConfigError::new("key_storage", message).of(name))
    }

    pub(super) fn hidden_files_error(&self) -> Option<ConfigError> {
        if self.as_imported.is_some() {
            return None;
        }
        let name = &self.name;
        let reserved = [
            format!("/{name}.etcd"),
            self.key().config_dir(),
            StartOptions::GUARD.into(),
            WAL_TARGET.into(),
            WAL_GUARD.into(),
        ];
        let is_reserved = |target: &str| reserved.iter().any(|directory| within(target, directory).is_some());
        let mount = self.mounts.iter().find(|mount| is_reserved(&mount.target))?;
        let message = format!("A mount at {} would hide {name}'s own files. Choose another target.", mount.target);
        Some(ConfigError::new("extra_mount", message).of(name))
    }
}

fn are_nested(one: &str, other: &str) -> bool {
    within(one, other).or(within(other, one)).is_some()
}
