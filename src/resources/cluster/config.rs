//! Reads a cluster's or a member's configuration into a wish.

use crate::backup::StorageLocation;
use crate::cluster::config::input::{Certificates, ClusterConfig, MemberConfig, Restore, Shared, Sizing, Source};
use crate::cluster::config::{Args, ConfigError, flags, is_name};
use crate::etcd::Version;
use crate::pki::tree::{Slot, Tree};
use crate::pki::{Chain, Identity, Lifetime, PrivateKey, pem};
use crate::resources::config_reader::{ConfigReader, absolute_path, address, word};
use crate::resources::value::Edit;
use crate::resources::{containers, snapshot, ssh};
use crate::runtime::{Mount, RegistryAuth};
use anyhow::Result;
use std::collections::BTreeSet;
use std::time::Duration;
use tf_provider::value::ValueAny;

/// Far above the seven that etcd advises.
const MOST_MEMBERS: usize = 31;
const CERTIFICATE_ATTRIBUTES: [&str; 10] = [
    "pki_yaml",
    "ca_certificate",
    "ca_private_key",
    "extra_ca_certificates",
    "extra_sans",
    "client_cns",
    "peer_certificate",
    "peer_key",
    "server_certificate",
    "server_key",
];

/// How much of a configuration is known yet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    /// Not even who the members are.
    Little,
    AllButCertificates,
    All,
}

impl Known {
    pub fn of(config: &ValueAny) -> Self {
        let ValueAny::Map(fields) = config else { return Self::Little };
        let of_field = |(name, field): (&String, &ValueAny)| match field {
            ValueAny::List(members) if name == "member" => members.iter().map(Self::of).min().unwrap_or(Self::All),
            _ if !field.has_unknown() => Self::All,
            _ if CERTIFICATE_ATTRIBUTES.contains(&name.as_str()) => Self::AllButCertificates,
            _ => Self::Little,
        };
        fields.iter().map(of_field).min().unwrap_or(Self::All)
    }
}

/// Members that are unknown or faulty are left out, so that the others can still be checked.
pub fn cluster(config: &ConfigReader) -> ClusterConfig {
    let errors = config.error_count();
    let (mut certificates, shared) = (certificates(config), shared(config));
    let blocks = config.get("member").items();
    let mut names = BTreeSet::new();
    let mut members = vec![];
    for block in &blocks {
        let name = block.get("name").word();
        if name.clone().is_some_and(|name| !names.insert(name)) {
            block
                .get("name")
                .fault(format!("Two members are named {:?}. Give each its own name.", name.unwrap_or_default()));
            member(block);
        } else {
            members.extend(member(block).filter(|_| Known::of(block.value) > Known::Little));
        }
    }
    let unusable = |name| config.get(name).value.has_unknown();
    let own_unknown = blocks.iter().any(|block| Known::of(block.value) == Known::AllButCertificates);
    certificates.pending = own_unknown
        || CERTIFICATE_ATTRIBUTES.into_iter().any(unusable)
        || config.errors_since(errors, &CERTIFICATE_ATTRIBUTES[..4]);
    let sizing = sizing(config);
    let (count, counted) = sizing.as_ref().map_or((blocks.len(), "member"), |sizing| (sizing.size, "size"));
    if blocks.len() > MOST_MEMBERS {
        config
            .get("member")
            .fault(format!("A cluster may have up to {MOST_MEMBERS} members, and etcd works best with 3, 5 or 7."));
        members.clear();
    } else if count > 0 && count % 2 == 0 {
        let detail = format!("{count} members tolerate no more failures than {} do. Use an odd number.", count - 1);
        config.get(counted).warn("The number of members is even", detail);
    }
    let version = config.get("version").parse(|text| match Version::parse(text) {
        Some(_) if is_name(text) => Ok(text.trim_start_matches('v').to_owned()),
        _ => Err(format!("{text:?} is not a full etcd version. Write it as in 3.5.33.")),
    });
    if let Some((version, (_, tag))) =
        version.as_ref().zip(shared.image.as_ref().and_then(|image| image.rsplit('/').next()?.split_once(':')))
        && !tag.contains(version)
    {
        config
            .get("version")
            .warn("The version is ignored", "image has a tag, which wins. Leave the tag out to use version.");
    }
    if let Some(timeouts) = config.get("timeouts").first() {
        for name in ["create", "update", "delete"] {
            timeouts.get(name).duration();
        }
    }
    ClusterConfig {
        name: config.get("name").parse(name),
        version,
        // Members with a block that is not known yet must not be taken to share the local host.
        ssh: ssh::read(&config.get("ssh")).or_else(|| config.get("ssh").value.has_unknown().then(Default::default)),
        registry_auth: config.get("registry_auth").items().iter().filter_map(registry_auth).collect(),
        purge_data: config.get("purge_data").flag().unwrap_or(false),
        auth_enabled: config.get("auth_enabled").flag(),
        restore: config.get("restore").first().and_then(|block| restore(&block)),
        shared,
        members,
        sizing,
        certificates,
    }
}

pub fn timeout(config: &ValueAny, operation: &str, default_minutes: u64) -> Duration {
    let stated = config
        .field("timeouts")
        .only()
        .field(operation)
        .as_text()
        .and_then(|text| crate::support::duration::parse_positive(text).ok());
    stated.unwrap_or(Duration::from_secs(default_minutes * 60))
}

fn name(text: &str) -> Result<String, String> {
    match is_name(text) && text.len() <= 100 {
        true => Ok(text.into()),
        false => Err(format!(
            "{text:?} cannot name a container. Use up to 100 letters, digits, '_', '.' and '-', starting with a letter or digit."
        )),
    }
}

pub fn member(block: &ConfigReader) -> Option<MemberConfig> {
    let errors = block.error_count();
    let (peer_address, server_address) =
        (block.get("peer_address").parse(address), block.get("server_address").parse(address));
    if block.get("peer_address").is_absent() && block.get("server_address").is_absent() {
        block.get("peer_address").fault("A member needs peer_address or server_address. Each defaults to the other.");
    }
    let listen = |text: &str| {
        address(text)
            .ok()
            .filter(|ip| ip.parse::<std::net::IpAddr>().is_ok())
            .ok_or(format!("{text:?} is not an IP address, and etcd listens on those only."))
    };
    let data_dir = |text: &str| match absolute_path(text)?.trim_end_matches('/') {
        "" => Err("The root directory cannot hold a member's data. Give one of its own.".into()),
        path if path.contains(':') => {
            Err("Docker cannot make a directory whose name has a colon. Choose another.".into())
        }
        path => Ok(path.to_owned()),
    };
    let parsed = MemberConfig {
        name: block.get("name").required(name).unwrap_or_default(),
        peer_address: peer_address.clone().or(server_address.clone()).unwrap_or_default(),
        server_address: server_address.or(peer_address).unwrap_or_default(),
        listen_address: block.get("listen_address").parse(listen),
        data_dir: block.get("data_dir").parse(data_dir),
        host: ssh::read_host(&block.get("host")),
        shared: shared(block),
        peer: identity(&block.get("peer_certificate"), &block.get("peer_key")),
        server: identity(&block.get("server_certificate"), &block.get("server_key")),
        initial_cluster: block.get("initial_cluster").word(),
        placed: false,
    };
    (block.error_count() == errors).then_some(parsed)
}

fn identity(certificate: &ConfigReader, key: &ConfigReader) -> Option<Identity> {
    for (absent, given) in [(certificate, key), (key, certificate)]
        .into_iter()
        .filter(|(absent, given)| absent.is_absent() && given.is_set())
    {
        absent.fault(format!("{} is set, so this must be too.", given.label()));
    }
    let (chain, private_key) = certificate.pem(Chain::parse).zip(key.pem(PrivateKey::parse))?;
    let identity = Identity::new(chain, private_key);
    if identity.is_none() {
        key.fault(format!("This is not the key of {}. Give the two as a pair.", certificate.label()));
    }
    identity
}

fn shared(block: &ConfigReader) -> Shared {
    let mount = |block: &ConfigReader| {
        Some(Mount { read_only: block.get("read_only").flag().unwrap_or(false), ..containers::mount(block)? })
    };
    let names = |text: &str| {
        Ok(word(text)?.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect())
    };
    Shared {
        image: block.get("image").parse(containers::image),
        args: extra_args(&block.get("extra_args")),
        mounts: containers::distinct_mounts(&block.get("extra_mount"), mount),
        allowed_cns: block.get("peer_cert_allowed_cn").parse(names).filter(|names: &BTreeSet<_>| !names.is_empty()),
        ca: block.get("ca_certificate").pem(Chain::parse),
        client_port: block.get("client_port").port(),
        peer_port: block.get("peer_port").port(),
    }
}

fn extra_args(map: &ConfigReader) -> Args {
    let mut args = Args::new();
    for (key, entry) in map.entries() {
        let flag = key.trim().trim_start_matches('-');
        let value = entry.value.as_text().map(String::from);
        if flag.is_empty() || !flag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            entry.fault(format!("{key:?} is not the name of a flag. Write it as in \"snapshot-count\" = \"10000\"."));
        } else if let Some(instead) = flags::reserved(flag) {
            entry.fault(format!("The provider sets --{flag} itself. {instead}"));
        } else if value.as_ref().is_some_and(|value| value.contains('\0') || value.len() > 65_536) {
            entry.fault("A flag's value may have up to 64 KiB, and no NUL character.");
        } else if args.insert(flag.into(), value).is_some() {
            entry.fault(format!("--{flag} is given twice. Keep one."));
        }
    }
    args
}

fn certificates(config: &ConfigReader) -> Certificates {
    let seconds = |name| config.get(name).duration().map(|span| span.as_secs() as i64);
    let certificates = Certificates {
        tree: config.get("pki_yaml").parse(pki_yaml),
        ca_key: config.get("ca_private_key").pem(PrivateKey::parse),
        extra_cas: config
            .get("extra_ca_certificates")
            .items()
            .iter()
            .filter_map(|item| item.pem(Chain::parse))
            .collect(),
        extra_sans: config.get("extra_sans").items().iter().filter_map(|item| item.required(san)).collect(),
        client_cns: config.get("client_cns").words().into_iter().collect(),
        validity: seconds("validity_duration"),
        ca_validity: seconds("ca_validity_duration"),
        renew_threshold: seconds("renew_threshold"),
        pending: false,
    };
    if certificates
        .renew_threshold
        .is_some_and(|threshold| threshold >= certificates.validity.unwrap_or(Lifetime::YEAR))
    {
        config.get("renew_threshold").warn(
            "Certificates are always due",
            "renew_threshold is no shorter than validity_duration, so every apply renews them.",
        );
    }
    certificates
}

pub fn san(text: &str) -> Result<String, String> {
    text.strip_prefix("*.").map_or_else(|| address(text), |domain| Ok(format!("*.{}", address(domain)?)))
}

fn pki_yaml(text: &str) -> Result<Tree, String> {
    let way_out = "Give the state_yaml of a flexkube_pki that has an etcd block.";
    if pem::looks_like_path(text) {
        return Err(format!("This value {}", pem::PemError::Path));
    }
    let tree = Tree::from_yaml(text).map_err(|cause| format!("This is not a PKI in YAML: {cause}. {way_out}"))?;
    for (slot, settings) in
        tree.slots.iter().filter(|(slot, _)| **slot == Slot::EtcdCa || slot.issuer() == Some(Slot::EtcdCa))
    {
        let chain = settings
            .x509_certificate
            .as_deref()
            .map(Chain::parse)
            .transpose()
            .map_err(|error| format!("The certificate of {slot} {error}"))?;
        let key = settings
            .private_key
            .as_ref()
            .map(|key| PrivateKey::parse(&key.0))
            .transpose()
            .map_err(|error| format!("The key of {slot} {error}"))?;
        if chain.zip(key).is_some_and(|(chain, key)| Identity::new(chain, key).is_none()) {
            return Err(format!("The key of {slot} is not its certificate's. {way_out}"));
        }
    }
    match tree.slots.keys().any(|slot| *slot == Slot::EtcdCa || slot.issuer() == Some(Slot::EtcdCa)) {
        true => Ok(tree),
        false => Err(format!("This holds no certificates for etcd. {way_out}")),
    }
}

fn sizing(config: &ConfigReader) -> Option<Sizing> {
    let (size, hosts) = (config.get("size"), config.get("hosts"));
    if size.is_absent() {
        for reader in [hosts, config.get("zones"), config.get("anti_affinity")]
            .iter()
            .filter(|reader| reader.is_set() && *reader.value != ValueAny::Unknown)
        {
            reader.fault("This places members by size. Set size too, or leave this out and use member blocks.");
        }
        return None;
    }
    if config.get("member").first().is_some() && *size.value != ValueAny::Unknown {
        size.fault("Use either size and hosts, or member blocks.");
    }
    let errors = config.error_count();
    let listed: BTreeSet<_> = hosts.items().iter().filter_map(|host| host.required(address)).collect();
    let mut zones = std::collections::BTreeMap::new();
    for (host, zone) in config.get("zones").entries() {
        zones.extend(address(host.trim()).map_err(|cause| zone.fault(cause)).ok().zip(zone.word()));
    }
    let anti_affinity = config.get("anti_affinity");
    let sizing = Sizing {
        size: size.number(0..=MOST_MEMBERS as i64)?,
        hosts: listed,
        zones,
        anti_affinity: anti_affinity.flag().unwrap_or(true),
    };
    let usable = config.error_count() == errors
        && [&hosts, &anti_affinity, &config.get("zones")].iter().all(|reader| !reader.value.has_unknown());
    usable.then_some(sizing)
}

fn registry_auth(block: &ConfigReader) -> Option<RegistryAuth> {
    let (address, username) = (block.get("address").required(word), block.get("username").required(word));
    Some(RegistryAuth {
        address: address?,
        username: username?,
        password: block.get("password").secret().unwrap_or_default(),
    })
}

fn restore(block: &ConfigReader) -> Option<Restore> {
    let (id, from, survivor) = (block.get("id").required(word), block.get("from"), block.get("from_member"));
    if from.is_set() == survivor.is_set() && !from.value.has_unknown() && !survivor.value.has_unknown() {
        block.fault("Set one of from and from_member.");
    }
    let s3 = block.get("s3").first().map(|s3| snapshot::read_s3(&s3)).unwrap_or_default();
    let snapshot = from.parse(|text| StorageLocation::parse(text, &s3)).map(Source::Snapshot);
    Some(Restore { id: id?, source: snapshot.or(survivor.word().map(Source::Survivor))? })
}

/// Shows each fault on the member's own attribute where it has set one, and otherwise on whatever it came from.
pub fn report(config: &ConfigReader, faults: impl IntoIterator<Item = ConfigError>) {
    let blocks = config.get("member").items();
    let mut shown = BTreeSet::new();
    for fault in faults.into_iter().filter(|fault| shown.insert(fault.message.clone())) {
        let block =
            blocks.iter().find(|block| block.get("name").value.as_text().map(str::trim) == fault.member.as_deref());
        let from_pki = Some("pki_yaml").filter(|_| fault.attribute.contains("certificate"));
        let candidates = block
            .map(|block| block.get(fault.attribute))
            .into_iter()
            .chain([fault.attribute].into_iter().chain(from_pki).map(|name| config.get(name)));
        let reader = candidates.into_iter().find(ConfigReader::is_set).or(block.cloned()).unwrap_or(config.clone());
        match fault.fatal {
            true => reader.fault(fault.message),
            false => reader.warn(
                format!(
                    "Check {}{}",
                    fault.attribute,
                    fault.member.map(|name| format!(" of {name}")).unwrap_or_default()
                ),
                fault.message,
            ),
        }
    }
}
