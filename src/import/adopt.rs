//! Describes an existing etcd container as a member, so that a rolling restart recreates it with the same settings.

use super::settings::Settings;
use crate::cluster::config::{Endpoint, Member, Paths, StartOptions, Takeover, flags};
use crate::compat::fleet::HostedContainer;
use crate::etcd::Url;
use crate::pki::{Chain, Identity};
use crate::runtime::Container;
use anyhow::{Context, Result, anyhow, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// The host paths of the certificate and key files that the container's flags name.
pub fn paths(container: &Container, settings: &Settings) -> Result<Paths> {
    let mut files = BTreeMap::new();
    for (flag, inside) in flags::FILES.iter().filter_map(|(flag, _)| Some((flag, settings.flags.get(*flag)?))) {
        let (path, _) = container.host_path(inside).with_context(|| {
            format!("{inside} is not on a mount, so a new container would lack it. Mount its directory")
        })?;
        files.insert(flag.to_string(), path);
    }
    Ok(Paths { container: container.name.clone(), files })
}

/// `hosted.files` must hold the files that `paths` names. `data_path` is empty, unless the provider created the member
/// in a subdirectory of its `data_dir`.
pub fn member(hosted: &HostedContainer, settings: &Settings, data_path: &str) -> Result<Member> {
    let (container, flag) = (&hosted.container, |name: &str| settings.flags.get(name));
    ensure_supported(container, settings)?;
    let data_dir_flag = flag("data-dir").map(|path| path.trim_end_matches('/')).unwrap_or_default();
    let data_dir_inside = data_dir_flag.strip_suffix(data_path).unwrap_or(data_dir_flag);
    let (data_dir, _) = container
        .host_path(data_dir_inside)
        .context("its data is not on a mount or a volume, so a new container would lose it")?;

    let paths = paths(container, settings)?;
    let tls = TlsFiles { paths: &paths, contents: &hosted.files };
    let (client_cas, peer_cas) = (tls.ca_bundle(flags::CA)?, tls.ca_bundle(flags::PEER_CA)?);
    if let (Some(client_cas), Some(peer_cas)) = (&client_cas, &peer_cas) {
        let fingerprints = |bundle: &Chain| bundle.iter().map(|ca| ca.fingerprint()).collect::<BTreeSet<_>>();
        ensure!(
            fingerprints(client_cas) == fingerprints(peer_cas),
            "it trusts different CAs for clients and for peers, and the provider keeps one set for both. Give both files \
             the same bundle first"
        );
    }
    let peer_url = first_url(settings, "initial-advertise-peer-urls", "http://localhost:2380")?;
    let peer = tls.endpoint(peer_url, flags::PEER_CERTIFICATE, flags::PEER_KEY)?;
    let client_url = first_url(settings, "advertise-client-urls", "http://localhost:2379")?;
    let server = tls.endpoint(client_url, flags::SERVER_CERTIFICATE, flags::SERVER_KEY)?;
    ensure!(peer.plain || peer_cas.is_some(), "it names no CA for its peers. Give it --peer-trusted-ca-file first");

    let mut inherited = settings.flags.clone();
    inherited.insert("data-dir".into(), data_dir_inside.into());
    inherited.retain(|flag, _| flag != flags::TOKEN || !settings.signs_tokens_like_libflexkube());
    let mut template = Container {
        entrypoint: vec![settings.binary.clone()],
        args: vec![],
        env: settings.env.clone(),
        ..container.clone()
    };
    template.mounts.retain(|mount| mount.target != StartOptions::GUARD);
    (template.labels, template.rotate_logs) = Default::default();
    // The provider leaves alone the TLS files of an endpoint that uses plain HTTP.
    let in_use = |flag: &String| if flag.starts_with("peer-") { !peer.plain } else { !server.plain };
    let paths = Paths { files: paths.files.clone().into_iter().filter(|(flag, _)| in_use(flag)).collect(), ..paths };
    Ok(Member {
        name: flag("name").cloned().unwrap_or("default".into()),
        route: hosted.route.clone(),
        data_dir,
        image: container.image.clone(),
        trusted: peer_cas.filter(|_| !peer.plain).or(client_cas.filter(|_| !server.plain)),
        allowed_cns: flag(flags::ALLOWED_CN).map(|names| names.split(',').map(String::from).collect()),
        takeover: Some(Takeover {
            container_id: hosted.status.id.clone(),
            container: template,
            flags: inherited,
            paths,
            ..Takeover::default()
        }),
        peer,
        server,
        ..Member::default()
    })
}

fn ensure_supported(container: &Container, settings: &Settings) -> Result<()> {
    let is_set = |flag: &str| settings.flags.get(flag).is_some_and(|value| value != "false");
    ensure!(
        !is_set("auto-tls") && !is_set("peer-auto-tls"),
        "it uses auto-TLS, which provides no authentication. Give it certificates first"
    );
    ensure!(
        !is_set("wal-dir"),
        "it keeps its log apart from its data, in --wal-dir, which the provider does not support. Move the log into the \
         data directory first"
    );
    ensure!(
        container.user.iter().chain(&container.group).all(|id| id == "root" || id.parse::<u32>().is_ok()),
        "it runs as a user that only its image knows by name, so the provider cannot set the owner of its files. Start it \
         with --user <uid>:<gid> first"
    );
    Ok(())
}

fn first_url(settings: &Settings, flag: &str, default: &str) -> Result<Url> {
    let urls = settings.flags.get(flag).map_or(default, String::as_str);
    let first = urls.split(',').next().unwrap_or_default();
    Url::parse(first).with_context(|| format!("its --{flag} is not an http or https URL with a port"))
}

/// A container's certificate and key files, looked up by the flag that names each.
struct TlsFiles<'a> {
    paths: &'a Paths,
    /// By path on the host.
    contents: &'a BTreeMap<String, String>,
}

impl TlsFiles<'_> {
    /// None if the flag is not set.
    fn read(&self, flag: &str) -> Result<Option<&String>> {
        let Some(path) = self.paths.files.get(flag) else { return Ok(None) };
        self.contents.get(path).with_context(|| format!("{path} cannot be read")).map(Some)
    }

    fn ca_bundle(&self, flag: &str) -> Result<Option<Chain>> {
        let Some(text) = self.read(flag)? else { return Ok(None) };
        Chain::parse(text).map(Some).map_err(|error| anyhow!("its --{flag} {error}"))
    }

    fn endpoint(&self, url: Url, certificate_flag: &str, key_flag: &str) -> Result<Endpoint> {
        ensure!(
            url.plain || self.paths.files.get(certificate_flag) != self.paths.files.get(key_flag),
            "its certificate and key share one file. Split them first"
        );
        let texts = self.read(certificate_flag)?.zip(self.read(key_flag)?);
        let identity = texts.and_then(|(certificate, key)| Identity::parse(certificate, key));
        ensure!(url.plain || identity.is_some(), "its --{certificate_flag} and --{key_flag} are not a usable pair");
        Ok(Endpoint { address: url.host, port: url.port, plain: url.plain, identity: identity.filter(|_| !url.plain) })
    }
}

/// Records that the imported container matches the member as it is now, so that the import causes no restart.
pub fn with_current_hash(mut member: Member) -> Member {
    let (hash, trust, addresses) = (member.hash(), member.trust(0), member.addresses());
    if let Some(takeover) = &mut member.takeover {
        (takeover.hash, takeover.trust, takeover.addresses) = (hash, trust, addresses);
    }
    member
}
