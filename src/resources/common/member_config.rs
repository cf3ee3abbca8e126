//! Validates a member's arguments, and converts them to a `MemberConfig`.

use super::member_model::LimitsBlock;
use super::member_model::{MemberArguments, SharedArguments};
use super::mount::read_extra_mounts;
use super::runtime::{read_binary, read_runtime};
use super::ssh::read_host;
use crate::cluster::config::input::{MemberConfig, Shared};
use crate::cluster::config::{Args, flags};
use crate::pki::Identity;
use crate::plugin::Value;
use crate::resources::model::{ConfigReader, parse};
use crate::runtime::Limits;
use crate::support::size;
use std::collections::{BTreeMap, BTreeSet};

const LEAST_MEMORY: i64 = 64 << 20;
const LONGEST_FLAG_VALUE: usize = 64 << 10;

/// Returns `None` if any argument is invalid.
pub fn read_member(member: &ConfigReader<MemberArguments>) -> Option<MemberConfig> {
    let earlier_errors = member.error_count();
    let peer_address = member.peer_address().parse(parse::address);
    let server_address = member.server_address().parse(parse::address);
    if member.peer_address().is_absent() && member.server_address().is_absent() {
        member.peer_address().error("A member needs peer_address or server_address. Each defaults to the other.");
    }
    let config = MemberConfig {
        name: member.name().required(parse::cluster_or_member_name).unwrap_or_default(),
        peer_address: peer_address.clone().or(server_address.clone()).unwrap_or_default(),
        server_address: server_address.or(peer_address).unwrap_or_default(),
        listen_address: member.listen_address().parse(parse_listen_address),
        data_dir: member.data_dir().parse(parse_data_dir),
        wal_dir: member.wal_dir().parse(parse_data_dir),
        host: read_host(&member.host()),
        shared: read_shared(&member.shared()),
        peer: read_identity(&member.peer_certificate(), &member.peer_key()),
        server: read_identity(&member.server_certificate(), &member.server_key()),
        initial_cluster: member.initial_cluster().single_line(),
        is_from_size: false,
    };
    (member.error_count() == earlier_errors).then_some(config)
}

pub fn read_shared(shared: &ConfigReader<SharedArguments>) -> Shared {
    Shared {
        runtime: read_runtime(&shared.runtime()),
        binary: shared.binary().first().and_then(|block| read_binary(&block)),
        image: shared.image().parse(parse::image),
        args: read_extra_args(&shared.extra_args()),
        mounts: read_extra_mounts(&shared.extra_mount()),
        allowed_cns: shared.peer_cert_allowed_cn().parse(parse_common_names).filter(|names| !names.is_empty()),
        ca: shared.ca_certificate().certificate_chain(),
        client_port: shared.client_port().port_number(),
        peer_port: shared.peer_port().port_number(),
        metrics_port: shared.metrics_port().port_number(),
        limits: shared.limits().first().map(|block| read_limits(&block)).unwrap_or_default(),
    }
}

fn read_limits(block: &ConfigReader<LimitsBlock>) -> Limits {
    let memory_bytes = block.memory().parse(|text| match size::parse(text)? {
        ..LEAST_MEMORY => Err(format!("etcd cannot run in {text}. Give at least 64MiB, with its unit.")),
        bytes => Ok(bytes),
    });
    let cpu_percent = block.cpus().decimal(0.01..=4096.0).map(|cpus| (cpus * 100.0).round() as i64);
    Limits { memory_bytes, cpu_percent, open_files: block.open_files().integer(256..=1 << 30) }
}

fn read_identity(certificate: &ConfigReader<String>, key: &ConfigReader<String>) -> Option<Identity> {
    for (one, other) in [(certificate, key), (key, certificate)] {
        if one.is_absent() && other.is_set() {
            one.error(format!("{} is set, so this must be too.", other.label()));
        }
    }
    let (chain, private_key) = certificate.certificate_chain().zip(key.private_key())?;
    let identity = Identity::new(chain, private_key);
    if identity.is_none() {
        key.error(format!("This is not the key of {}. Give the two as a pair.", certificate.label()));
    }
    identity
}

fn read_extra_args(extra_args: &ConfigReader<BTreeMap<String, Value<String>>>) -> Args {
    let mut args = Args::new();
    for (key, entry) in extra_args.entries() {
        let flag = key.trim().trim_start_matches('-');
        let value = entry.as_str();
        if flag.is_empty() || !flag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            entry.error(format!("{key:?} is not the name of a flag. Write it as in \"snapshot-count\" = \"10000\"."));
        } else if let Some(instead) = flags::reserved(flag) {
            entry.error(format!("The provider sets --{flag} itself. {instead}"));
        } else if value.is_some_and(|value| value.contains('\0') || value.len() > LONGEST_FLAG_VALUE) {
            entry.error("A flag's value may have up to 64 KiB, and no NUL character.");
        } else if args.insert(flag.into(), value.map(|value| in_etcds_units(flag, value, &entry))).is_some() {
            entry.error(format!("--{flag} is given twice. Keep one."));
        }
    }
    args
}

/// etcd takes neither sizes with units nor days. A value that it does take stays as it was written, since any change
/// of its text would restart the members.
fn in_etcds_units(flag: &str, value: &str, entry: &ConfigReader<String>) -> String {
    let has_unit = value.trim().ends_with(char::is_alphabetic) && !value.to_lowercase().starts_with("0x");
    let converted = match flag {
        _ if flag.ends_with("-bytes") && has_unit => entry.parse(size::parse).map(|bytes| bytes.to_string()),
        "auto-compaction-retention" if value.contains('d') => {
            entry.duration().map(|retention| format!("{}m", retention.as_secs() / 60))
        }
        _ if flags::is_duration(flag) && value.contains('d') => {
            entry.duration().map(|duration| format!("{}s", duration.as_secs()))
        }
        _ => None,
    };
    converted.unwrap_or(value.into())
}

pub fn parse_listen_address(text: &str) -> Result<String, String> {
    let ip = parse::address(text).ok().filter(|address| address.parse::<std::net::IpAddr>().is_ok());
    ip.ok_or_else(|| format!("{text:?} is not an IP address, and etcd listens on those only."))
}

pub fn parse_data_dir(text: &str) -> Result<String, String> {
    match parse::absolute_path(text)?.trim_end_matches('/') {
        "" => Err("The root directory cannot hold a member's data. Give one of its own.".into()),
        path if path.contains(':') => {
            Err("Docker cannot make a directory whose name has a colon. Choose another.".into())
        }
        path => Ok(path.to_owned()),
    }
}

fn parse_common_names(text: &str) -> Result<BTreeSet<String>, String> {
    Ok(parse::single_line(text)?.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect())
}
