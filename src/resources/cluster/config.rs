//! Validates a cluster's arguments, and converts them to a `ClusterConfig` and a `Spec`.

use super::certificates;
use super::model::{ClusterArguments, RegistryAuthBlock, TimeoutsBlock};
use super::restore_block::read_restore;
use crate::cluster::config::input::{ClusterConfig, MemberConfig, Restore, Sizing};
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Spec, is_name};
use crate::etcd::Version;
use crate::plugin::{AnyValue, Diagnostics, Value};
use crate::resources::common::certainty::Certainty;
use crate::resources::common::config_errors;
use crate::resources::common::member_config::{parse_data_dir, parse_listen_address};
use crate::resources::common::member_config::{read_member, read_shared};
use crate::resources::common::runtime::{MayUse, check_member};
use crate::resources::common::ssh::read_ssh;
use crate::resources::model::{ConfigReader, parse, read_config, reread_config};
use crate::runtime::RegistryAuth;
use crate::support::image::ImageReference;
use crate::support::split_authority;
use crate::support::{Timestamp, duration, now};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// This is far above the seven members that etcd advises.
const MOST_MEMBERS: usize = 31;

/// Reports the errors that depend on neither the state nor the date. The plan reports the others.
pub fn validate(cluster: &ConfigReader<ClusterArguments>) {
    let mut errors = vec![];
    Spec::resolve(&read_cluster(cluster), None, &Hints::default(), now(), &mut errors);
    errors.retain(|error| error.fatal && !error.needs_plan);
    check_runtimes(cluster);
    config_errors::report(cluster, &cluster.member().items(), errors);
}

/// An argument of the cluster is refused only if no member has a use for it.
fn check_runtimes(cluster: &ConfigReader<ClusterArguments>) {
    let default = MayUse::of(&cluster.shared(), MayUse::ANY);
    let blocks = cluster.member().items();
    let of_members = blocks.iter().map(|block| check_member(&block.shared(), default)).reduce(MayUse::or);
    // Member resources inherit from the cluster too.
    let of_resources = Some(default).filter(|_| cluster.shared().runtime().is_set());
    let may_use = of_members.into_iter().chain(of_resources).reduce(MayUse::or);
    let may_use = may_use.filter(|_| !cluster.member().is_unknown()).unwrap_or(MayUse::ANY);
    may_use.check_arguments(&cluster.shared());
    may_use.check_container_argument(&cluster.registry_auth(), "No image is pulled");
}

/// Fills in defaults, placement and certificates. `old` is the cluster as it was last applied.
pub fn resolve(
    diags: &mut Diagnostics,
    arguments: &ClusterArguments,
    old: Option<&Spec>,
    hints: &Hints,
    now: Timestamp,
) -> Option<(ClusterConfig, Spec)> {
    let config = reread_config(diags, arguments, read_cluster)?;
    let mut errors = vec![];
    let spec = Spec::resolve(&config, old, hints, now, &mut errors);
    if Certainty::of(arguments).knows_members() {
        read_config(diags, arguments, |cluster| config_errors::report(cluster, &cluster.member().items(), errors))?;
    }
    Some((config, spec))
}

/// The `restore` block, unless a restore with its `id` has already been done.
pub fn pending_restore<'a>(config: &'a ClusterConfig, old: &Spec) -> Option<&'a Restore> {
    config.restore.as_ref().filter(|restore| old.restore_id.as_ref() != Some(&restore.id))
}

pub struct Timeouts {
    pub create: Duration,
    pub update: Duration,
    pub delete: Duration,
}

impl Timeouts {
    pub fn of(arguments: &ClusterArguments) -> Self {
        let TimeoutsBlock { create, update, delete } = arguments.timeouts.first().cloned().unwrap_or_default();
        let or_minutes = |timeout: Value<String>, minutes: u64| {
            let configured = timeout.as_str().and_then(|text| duration::parse_positive(text).ok());
            configured.unwrap_or(Duration::from_secs(minutes * 60))
        };
        Self { create: or_minutes(create, 30), update: or_minutes(update, 60), delete: or_minutes(delete, 10) }
    }
}

fn read_cluster(cluster: &ConfigReader<ClusterArguments>) -> ClusterConfig {
    let mut certificates = certificates::read_certificates(&cluster.certificates());
    let shared = read_shared(&cluster.shared());
    certificates.pending = certificates::are_pending(cluster);
    if !certificates.key_storage.is_state() {
        certificates::refuse_secrets(cluster);
    }
    let mut members = read_members(cluster);
    let sizing = read_sizing(cluster);
    let block_count = cluster.member().items().len();
    if block_count > MOST_MEMBERS {
        let detail = format!("A cluster may have up to {MOST_MEMBERS} members, and etcd works best with 3, 5 or 7.");
        cluster.member().error(detail);
        members.clear();
    } else if let Some(sizing) = &sizing {
        warn_if_even(cluster, &cluster.size(), sizing.size);
    } else {
        warn_if_even(cluster, &cluster.member(), block_count);
    }
    let version = read_version(&cluster.version(), shared.image.as_deref());
    if let Some(timeouts) = cluster.timeouts().first() {
        for timeout in [timeouts.create(), timeouts.update(), timeouts.delete()] {
            timeout.duration();
        }
    }
    ClusterConfig {
        name: cluster.name().parse(parse::cluster_or_member_name),
        version,
        // An `ssh` block that is not known yet still makes the members remote, so their ports do not clash.
        ssh: read_ssh(&cluster.ssh()).or_else(|| cluster.ssh().has_unknown().then(Default::default)),
        registry_auth: cluster.registry_auth().items().iter().filter_map(read_registry_auth).collect(),
        data_dir: cluster.data_dir().parse(parse_data_dir),
        wal_dir: cluster.wal_dir().parse(parse_data_dir),
        listen_address: cluster.listen_address().parse(parse_listen_address),
        allow_downgrade: cluster.allow_downgrade().get().unwrap_or(false),
        purge_data: cluster.purge_data().get().unwrap_or(false),
        auth_enabled: cluster.auth_enabled().get(),
        restore: cluster.restore().first().and_then(|block| read_restore(&block)),
        shared,
        members,
        sizing,
        certificates,
    }
}

/// Leaves out the members that are unknown or invalid, so that the others can still be checked.
fn read_members(cluster: &ConfigReader<ClusterArguments>) -> Vec<MemberConfig> {
    let (mut names, mut members) = (BTreeSet::new(), vec![]);
    for block in cluster.member().items() {
        let duplicate_name = block.name().single_line().filter(|name| !names.insert(name.clone()));
        if let Some(name) = &duplicate_name {
            block.name().error(format!("Two members are named {name:?}. Give each its own name."));
        }
        let is_known = block.value.known().is_some_and(|member| Certainty::of(*member).knows_members());
        members.extend(read_member(&block).filter(|_| is_known && duplicate_name.is_none()));
    }
    members
}

fn warn_if_even<T>(cluster: &ConfigReader<ClusterArguments>, argument: &ConfigReader<T>, count: usize) {
    if count > 0 && count.is_multiple_of(2) {
        let detail = format!("{count} members tolerate no more failures than {} do. Use an odd number.", count - 1);
        let name = cluster.name().as_str().unwrap_or(Spec::DEFAULT_NAME);
        argument.warn(format!("The number of members is even: {count} in the cluster {name}"), detail);
    }
}

fn read_version(argument: &ConfigReader<String>, image: Option<&str>) -> Option<String> {
    let version = argument.parse(|text| match Version::parse(text) {
        Some(_) if is_name(text) => Ok(text.trim_start_matches('v').to_owned()),
        _ => Err(format!("{text:?} is not a full etcd version. Write it as in 3.5.33.")),
    })?;
    let tag = image.and_then(|image| ImageReference::parse(image).tag);
    if tag.is_some_and(|tag| !tag.contains(&version)) {
        argument.warn(
            format!("The version {version} is ignored"),
            "image has a tag, which wins. Leave the tag out to use version.",
        );
    }
    Some(version)
}

/// Returns `None` if `size` is not set, or if one of the arguments for placement is unknown or invalid.
fn read_sizing(cluster: &ConfigReader<ClusterArguments>) -> Option<Sizing> {
    let (size, hosts, zones, anti_affinity) =
        (cluster.size(), cluster.hosts(), cluster.zones(), cluster.anti_affinity());
    if size.is_absent() {
        refuse_without_size(&hosts);
        refuse_without_size(&zones);
        refuse_without_size(&cluster.ssh_addresses());
        refuse_without_size(&anti_affinity);
        return None;
    }
    if cluster.member().first().is_some() && !size.is_unknown() {
        size.error("Use either size and hosts, or member blocks.");
    }
    let earlier_errors = cluster.error_count();
    let addresses = hosts.parse_each(parse::address);
    let mut zone_by_address = BTreeMap::new();
    for (host, zone) in zones.entries() {
        let address = parse::address(host.trim()).map_err(|cause| zone.error(cause)).ok();
        zone_by_address.extend(address.zip(zone.single_line()));
    }
    let sizing = Sizing {
        size: size.integer(0..=MOST_MEMBERS as i64)?,
        ssh_addresses: read_ssh_addresses(cluster, &addresses),
        hosts: addresses,
        zones: zone_by_address,
        anti_affinity: anti_affinity.get().unwrap_or(true),
    };
    let has_unknown = hosts.has_unknown()
        || zones.has_unknown()
        || anti_affinity.has_unknown()
        || cluster.ssh_addresses().has_unknown();
    (cluster.error_count() == earlier_errors && !has_unknown).then_some(sizing)
}

fn read_ssh_addresses(
    cluster: &ConfigReader<ClusterArguments>,
    hosts: &BTreeSet<String>,
) -> BTreeMap<String, (String, Option<u16>)> {
    let parse_target = |text: &str| {
        let (address, port) =
            split_authority(text).ok_or_else(|| format!("{text:?} is neither host nor host:port."))?;
        Ok((parse::address(address)?, port))
    };
    let read = |(host, entry): (&String, ConfigReader<String>)| {
        let host = parse::address(host.trim()).map_err(|cause| entry.error(cause)).ok()?;
        if !hosts.contains(&host) && !cluster.hosts().has_unknown() {
            entry.warn(
                format!("{host} is not in hosts"),
                "The keys of ssh_addresses are addresses in hosts, so this entry is not used.",
            );
        }
        Some((host, entry.required(parse_target)?))
    };
    cluster.ssh_addresses().entries().into_iter().filter_map(read).collect()
}

fn refuse_without_size<T: AnyValue>(argument: &ConfigReader<T>) {
    if argument.is_set() && !argument.is_unknown() {
        argument.error("This places members by size. Set size too, or leave this out and use member blocks.");
    }
}

fn read_registry_auth(block: &ConfigReader<RegistryAuthBlock>) -> Option<RegistryAuth> {
    let address = block.address().required(parse::single_line);
    let username = block.username().required(parse::single_line);
    Some(RegistryAuth {
        address: address?,
        username: username?,
        password: block.password().secret().unwrap_or_default(),
    })
}
