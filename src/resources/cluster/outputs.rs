//! Computes a cluster's outputs from its `Spec` and from an inventory of its hosts.

use super::model::{ClientCredentials, ClusterOutputs, KeyPair};
use crate::cluster::config::{Member, Spec, StartOptions, flags};
use crate::cluster::observer::report::Report;
use crate::cluster::planner::inventory::Inventory;
use crate::compat::hosted_containers::{ContainerStatus, HostedContainer};
use crate::compat::libflexkube;
use crate::pki::{Chain, Identity, pem};
use crate::resources::common::member_status::MemberStatus;
use crate::runtime::Container;
use crate::support::yaml;
use serde_json::json;

impl ClusterOutputs {
    /// Sets `endpoints`, `access` and the outputs with keys. While a new CA waits for member resources to be
    /// applied, clients must also trust the old CA, which only `inventory` still has.
    pub fn set_from_spec(&mut self, spec: &Spec, inventory: Option<&Inventory>) {
        let bundles = spec.cas_for_clients();
        let current_cas = || bundles.iter().flat_map(Chain::iter);
        let old_cas = inventory.into_iter().flat_map(|inventory| inventory.signers_beyond(current_cas()));
        let ca_certificate = Chain::of(current_cas().chain(old_cas).cloned()).map(|bundle| bundle.pem()).into();
        let root = spec.authority.root.as_ref().filter(|_| !spec.has_keys_on_hosts()).map(key_pair).unwrap_or_default();
        self.endpoints = spec.endpoints().into_iter().collect();
        self.metrics_endpoints = spec.metrics_endpoints().into_iter().collect();
        self.client_credentials = ClientCredentials { ca_certificate, root }.into();
        self.client_certificates =
            spec.authority.clients.iter().map(|(name, client)| (name, key_pair(client))).collect();
        self.member_keys = spec.for_state().member_keys().into_iter().collect();
        self.access = spec.to_access().into();
    }

    /// Sets `cluster_id`, `members` and the `state` outputs. What `inventory` lacks is taken from `prior`.
    pub fn set_from_inventory(&mut self, spec: &Spec, inventory: Option<&Inventory>, prior: &Self) {
        let report = inventory.map(Report::new);
        let status = |member: &Member| member_status(member, report.as_ref(), prior.members.get(&member.name));
        self.members = spec.members.values().map(|member| (&member.name, status(member))).collect();
        self.cluster_id = report.and_then(|report| report.cluster_id).or(prior.cluster_id.known().cloned()).into();

        let stored = prior.containers.stored_containers().unwrap_or_default();
        let container = |member: &Member| {
            let observed = inventory.and_then(|inventory| observed_container(spec, member, inventory));
            let missing = || HostedContainer { status: ContainerStatus::of(None), ..desired_container(spec, member) };
            let mut hosted = observed.or_else(|| stored.get(&member.name).cloned()).unwrap_or_else(missing);
            hosted.files.retain(|_, text| !(spec.has_keys_on_hosts() && pem::holds_private_key(text)));
            // The route is configured and not observed, so a stored one may be out of date.
            (member.name.clone(), HostedContainer { route: member.route.clone(), ..hosted })
        };
        self.containers.set_containers(&spec.members.values().map(container).collect());
    }
}

fn key_pair(identity: &Identity) -> KeyPair {
    KeyPair { certificate: identity.chain.pem().into(), key: identity.key.pem().into() }
}

fn member_status(member: &Member, report: Option<&Report>, prior: Option<&MemberStatus>) -> MemberStatus {
    let mut reports = report.into_iter().flat_map(|report| &report.members);
    let observed = match reports.find(|report| report.name == member.name && report.peer_url == member.peer.url()) {
        Some(report) => MemberStatus::of(report),
        None => MemberStatus { status: "missing".into(), adopted: false.into(), ..MemberStatus::default() },
    };
    let prior = prior.cloned().unwrap_or_default();
    let (id, version) = (observed.id.known_or(prior.id), observed.version.known_or(prior.version));
    with_addresses(MemberStatus { id, version, ..observed }, member)
}

pub fn with_addresses(status: MemberStatus, member: &Member) -> MemberStatus {
    MemberStatus {
        host: member.route.address().into(),
        client_url: member.server.url().into(),
        peer_url: member.peer.url().into(),
        ..status
    }
}

/// The container that a member should have, without the flags and mounts that differ from one start to the next.
pub fn desired_container(spec: &Spec, member: &Member) -> HostedContainer {
    let mut container = member.outline(&spec.defaults.pinned, &member.trust(0));
    container.mounts = container.mounts.iter().map(|mount| mount.normal()).collect();
    container.mounts.sort();
    let (paths, mut files) = (member.paths(), member.leaf_files());
    let bundles = [flags::CA, flags::PEER_CA]
        .into_iter()
        .filter_map(|flag| paths.managed_file(flag).cloned().zip(member.trusted.as_ref().map(Chain::pem)));
    files.extend(bundles);
    HostedContainer { route: member.route.clone(), container, files, status: ContainerStatus::default() }
}

/// The container that a member has, in the same form as `desired_container`. `None` if its host was not inspected.
fn observed_container(spec: &Spec, member: &Member, inventory: &Inventory) -> Option<HostedContainer> {
    let inspection = inventory.inspections.get(&member.key())?;
    let entry = &inspection.entry;
    let mut hosted = desired_container(spec, member);
    hosted.status = ContainerStatus::of(inspection.container.as_ref());
    let read_file = |path: &String| Some((path.clone(), inspection.files.by_path.get(path)?.text()));
    hosted.files =
        entry.paths.files.keys().filter_map(|flag| entry.paths.managed_file(flag)).filter_map(read_file).collect();
    // A unit that is still as it was imported may have its settings in variables, and has none while it is stopped.
    let is_comparable = |actual: &&Container| !actual.runtime.is_systemd() || !actual.labels.is_empty();
    if let Some(actual) = inspection.container.as_ref().map(|container| &container.config).filter(is_comparable) {
        let mut args = flags::parse(&actual.args);
        args.retain(|flag, _| !flags::BOOTSTRAP.contains(&flag.as_str()));
        args.entry(flags::WAL_DIR.into()).and_modify(|path| *path = path.replacen(&entry.data_path, "", 1));
        args.entry("data-dir".into())
            .and_modify(|path| *path = path.strip_suffix(&entry.data_path).unwrap_or(path).to_owned());
        let mounts = actual.mounts.iter().filter(|mount| !mount.target.starts_with(StartOptions::GUARD));
        hosted.container = Container {
            image: actual.image.clone(),
            args: flags::print(&args),
            mounts: mounts.cloned().collect(),
            ..hosted.container
        };
    }
    Some(hosted)
}

pub fn config_yaml(spec: &Spec, pki_yaml: Option<&str>) -> String {
    let describe = |member: &Member| {
        json!({
            "name": member.name,
            "image": member.image,
            "peerAddress": member.peer.address,
            "serverAddress": member.server.address,
            "host": libflexkube::host(&member.route),
        })
    };
    let members: serde_json::Map<_, _> =
        spec.members.iter().map(|(name, member)| (name.clone(), describe(member))).collect();
    yaml::print(&json!({
        "image": spec.defaults.image,
        "members": members,
        "pki": pki_yaml.and_then(|text| yaml::parse::<serde_json::Value>(text).ok()),
        "ssh": spec.defaults.ssh,
    }))
}
