//! A cluster's computed attributes: as they are, and as they are planned.

use super::config::Known;
use super::layout::BLOCK;
use crate::cluster::config::{Member, Spec, StartOptions, flags};
use crate::cluster::observer::report::{MemberReport, Report};
use crate::cluster::planner::inventory::Inventory;
use crate::compat::fleet::{Fleet, HostedContainer, Seen};
use crate::compat::libflexkube;
use crate::pki::{Chain, Identity};
use crate::resources::container_state;
use crate::resources::value::{self, Edit, UNKNOWN, list, map, object};
use crate::runtime::{Container, within};
use crate::support::yaml;
use serde_json::json;
use tf_provider::value::ValueAny;

pub fn member_value(member: &MemberReport) -> ValueAny {
    object! {
        id: member.id.clone(),
        host: &member.host,
        client_url: member.client_url.clone(),
        peer_url: &member.peer_url,
        version: member.version.clone(),
        status: member.status,
        adopted: member.adopted,
    }
}

/// What follows from the spec. While a new CA waits for other resources, clients need the old one from `inventory` too.
pub fn of_spec(spec: &Spec, inventory: Option<&Inventory>) -> ValueAny {
    let pair = |identity: Option<&Identity>| object! { certificate: identity.map(|own| own.chain.pem()), key: identity.map(|own| own.key.pem()) };
    let trusted = spec
        .members
        .values()
        .filter_map(|member| member.trusted.clone())
        .chain(spec.authority.bundle(None))
        .collect::<Vec<_>>();
    let cas = || trusted.iter().flat_map(Chain::iter);
    let outgoing = inventory.into_iter().flat_map(|inventory| inventory.signers_beyond(cas()));
    let ca_certificate = Chain::of(cas().chain(outgoing).cloned()).map(|bundle| bundle.pem());
    object! {
        endpoints: list(spec.endpoints()),
        client_credentials: pair(spec.authority.root.as_ref()).with(object! { ca_certificate: ca_certificate }),
        client_certificates: map(spec.authority.clients.iter().map(|(name, identity)| (name, pair(Some(identity))))),
        access: spec.to_access(),
    }
}

/// What a look at the hosts adds. Where that has nothing to say, `prior` stands; `order` gives the order of `state`.
pub fn of_inventory(spec: &Spec, inventory: Option<&Inventory>, prior: &ValueAny, order: &ValueAny) -> ValueAny {
    let report = inventory.map(Report::new);
    let members = spec.members.values().map(|member| {
        let seen = report
            .iter()
            .flat_map(|report| &report.members)
            .find(|seen| seen.name == member.name && seen.peer_url == member.peer.url());
        let mut value =
            seen.map_or(object! { status: "missing", adopted: false }, member_value).with(addresses(member));
        for name in
            ["id", "version"].into_iter().filter(|name| *value.field(name) == ValueAny::Null).collect::<Vec<_>>()
        {
            value.set(name, prior.field("members").field(&member.name).field(name));
        }
        (&member.name, value)
    });
    let known =
        prior.field("state_yaml").as_text().and_then(|text| libflexkube::read_state(text).ok()).unwrap_or_default();
    let container = |member: &Member| {
        let unseen = || {
            known
                .get(&member.name)
                .cloned()
                .unwrap_or_else(|| HostedContainer { status: Seen::of(None), ..wanted(spec, member) })
        };
        (member.name.clone(), inventory.and_then(|inventory| found(spec, member, inventory)).unwrap_or_else(unseen))
    };
    let cluster_id =
        report.as_ref().and_then(|report| report.cluster_id.as_deref()).or(prior.field("cluster_id").as_text());
    container_state::outputs(&spec.members.values().map(container).collect(), order)
        .with(object! { members: map(members), cluster_id: cluster_id })
}

fn addresses(member: &Member) -> ValueAny {
    object! { host: member.route.address(), client_url: member.server.url(), peer_url: member.peer.url() }
}

/// A member's container as `state` shows it: without what differs from one start to the next.
fn wanted(spec: &Spec, member: &Member) -> HostedContainer {
    let mut container = member.outline(&spec.defaults.pinned, &member.trust(0));
    container.mounts = container.mounts.iter().map(|mount| mount.normal()).collect();
    container.mounts.sort();
    let (paths, mut files) = (member.paths().files, member.leaf_files());
    let bundles = [flags::CA, flags::PEER_CA]
        .into_iter()
        .filter_map(|flag| paths.get(flag).cloned().zip(member.trusted.as_ref().map(Chain::pem)));
    files.extend(bundles);
    HostedContainer { route: member.route.clone(), container, files, status: Seen::default() }
}

fn found(spec: &Spec, member: &Member, inventory: &Inventory) -> Option<HostedContainer> {
    let inspection = inventory.inspections.get(&member.key())?;
    let entry = &inspection.entry;
    let mut placed = wanted(spec, member);
    placed.status = Seen::of(inspection.container.as_ref());
    placed.files = entry
        .paths
        .files
        .values()
        .filter_map(|path| Some((path.clone(), inspection.files.by_path.get(path)?.text())))
        .collect();
    if let Some(found) = &inspection.container {
        let mut all = flags::parse(&found.config.args);
        all.retain(|flag, _| !flags::BOOTSTRAP.contains(&flag.as_str()));
        all.entry("data-dir".into())
            .and_modify(|path| *path = path.strip_suffix(&entry.data_path).unwrap_or(path).to_owned());
        let mounts = found
            .config
            .mounts
            .iter()
            .filter(|mount| within(&mount.target, StartOptions::GUARD).is_none())
            .cloned()
            .collect();
        placed.container =
            Container { image: found.config.image.clone(), args: flags::print(&all), mounts, ..placed.container };
    }
    Some(placed)
}

pub fn config_yaml(spec: &Spec, pki_yaml: Option<&str>) -> String {
    let member = |member: &Member| {
        let host = libflexkube::host(&member.route);
        json!({ "name": member.name, "image": member.image, "peerAddress": member.peer.address, "serverAddress": member.server.address, "host": host })
    };
    yaml::print(&json!({
        "image": spec.defaults.image,
        "members": spec.members.iter().map(|(name, one)| (name.clone(), member(one))).collect::<serde_json::Map<_, _>>(),
        "pki": pki_yaml.and_then(|text| yaml::parse::<serde_json::Value>(text).ok()),
        "ssh": spec.defaults.ssh,
    }))
}

/// What is certain about an apply's outcome. The hosts may have moved on since the refresh, so nothing seen there is.
pub struct Expected<'a> {
    pub spec: &'a Spec,
    pub old: Option<&'a Spec>,
    pub known: Known,
    /// New members' ports are picked during the apply.
    pub ports_open: bool,
    pub same_data: bool,
    /// The members that keep their containers, as far as can be seen.
    pub undisturbed: &'a dyn Fn(&Member) -> bool,
}

impl Expected<'_> {
    pub fn outputs(&self, prior: &ValueAny) -> ValueAny {
        let (spec, mut planned) = (self.spec, value::outputs(&BLOCK, |_| UNKNOWN));
        let keep = |planned: &mut ValueAny, name: &str| {
            planned.set(name, Some(prior.field(name).clone()).filter(|old| *old != ValueAny::Null).unwrap_or(UNKNOWN))
        };
        keep(&mut planned, "id");
        if self.same_data {
            keep(&mut planned, "cluster_id");
        }
        if self.known == Known::Little {
            return planned;
        }
        let (certain, derived) = (self.known == Known::All && self.old.is_some(), of_spec(spec, None));
        for name in ["client_credentials", "client_certificates", "access"]
            .into_iter()
            .filter(|name| certain && derived.field(name) == prior.field(name))
        {
            keep(&mut planned, name);
        }
        let member = |member: &Member| {
            let is_new = self.old.is_none_or(|old| !old.members.contains_key(&member.name));
            let urls = if self.ports_open && is_new {
                object! { client_url: UNKNOWN, peer_url: UNKNOWN }
            } else {
                object! {}
            };
            let before = prior.field("members").field(&member.name);
            let stays = |name, holds: bool| {
                if holds && *before.field(name) != ValueAny::Null { before.field(name).clone() } else { UNKNOWN }
            };
            let version =
                stays("version", (self.undisturbed)(member) && before.field("status").as_text() == Some("healthy"));
            let adopted = if member.takeover.is_none() {
                ValueAny::Bool(false)
            } else {
                stays("adopted", *before.field("adopted") == ValueAny::Bool(false))
            };
            addresses(member)
                .with(urls)
                .with(object! { id: UNKNOWN, version: version, status: UNKNOWN, adopted: adopted })
        };
        planned.set("members", map(spec.members.iter().map(|(name, one)| (name, member(one)))));
        if !self.ports_open {
            planned.set("endpoints", derived.field("endpoints"));
        }
        if self.old.is_some() {
            let known = prior
                .field("state_yaml")
                .as_text()
                .and_then(|text| libflexkube::read_state(text).ok())
                .unwrap_or_default();
            let container = |member: &Member| {
                let mut placed = wanted(spec, member);
                if let Some(old) = known.get(&member.name).filter(|_| (self.undisturbed)(member)) {
                    placed.container = old.container.clone();
                }
                (member.name.clone(), placed)
            };
            let fleet: Fleet = spec.members.values().map(container).collect();
            planned.set("state", container_state::planned(&fleet, prior.field("state"), false));
        }
        planned
    }
}

/// The arguments of a member that was imported, with defaults left out.
pub fn member_arguments(member: &Member, cluster_image: &str) -> ValueAny {
    object! {
        name: &member.name,
        peer_address: &member.peer.address,
        server_address: &member.server.address,
        client_port: Some(member.server.port).filter(|port| *port != Spec::CLIENT_PORT),
        peer_port: Some(member.peer.port).filter(|port| *port != Spec::PEER_PORT),
        data_dir: Some(&member.data_dir).filter(|path| **path != crate::cluster::config::default_data_dir(&member.name)),
        image: Some(&member.image).filter(|image| *image != cluster_image),
        host: crate::resources::ssh::imported_host(&member.route),
    }
}
