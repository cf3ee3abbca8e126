//! Describes an existing etcd container as a member, so that a rolling restart recreates it with the same settings.

use super::settings::Settings;
use crate::cluster::config::{AsImported, Endpoint, Member, Paths, StartOptions, flags};
use crate::compat::hosted_containers::HostedContainer;
use crate::etcd::Url;
use crate::pki::{Chain, Identity};
use crate::runtime::Container;
use crate::runtime::within;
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
    let wal_dir = settings.flags.get(flags::WAL_DIR).map(|inside| {
        let on_host = container.host_path(inside.trim_end_matches('/')).map(|(path, _)| path);
        on_host.context("its --wal-dir is not on a mount or a volume, so a new container would lose it")
    });
    Ok(Paths { container: container.name.clone(), files, wal_dir: wal_dir.transpose()?, ..Paths::default() })
}

/// `hosted.files` must hold the files that `paths` names. `data_path` is empty, unless the provider created the member
/// in a subdirectory of its `data_dir`.
pub fn member(hosted: &HostedContainer, settings: &Settings, data_path: &str) -> Result<Member> {
    let (container, flag) = (&hosted.container, |name: &str| settings.flags.get(name));
    ensure_user_is_known(container)?;
    let data_dir_flag = flag("data-dir").map(|path| path.trim_end_matches('/')).unwrap_or_default();
    let data_dir_inside = data_dir_flag.strip_suffix(data_path).unwrap_or(data_dir_flag);
    let (data_dir, _) = container
        .host_path(data_dir_inside)
        .context("its data is not on a mount or a volume, so a new container would lose it")?;

    let paths = paths(container, settings)?;
    let tls = TlsFiles { paths: &paths, contents: &hosted.files };
    let (client_cas, peer_cas) = (tls.ca_bundle(flags::CA)?, tls.ca_bundle(flags::PEER_CA)?);
    let has_foreign_client_tls = separate_client_tls(hosted, settings)?.is_some();
    let peer_url = first_url(settings, "initial-advertise-peer-urls", "http://localhost:2380")?;
    // etcd ignores --peer-auto-tls where it is given a certificate.
    let auto_tls = !peer_url.plain && settings.is_on("peer-auto-tls") && flag(flags::PEER_CERTIFICATE).is_none();
    let peer = match auto_tls {
        true => Endpoint { address: peer_url.host, port: peer_url.port, auto_tls, ..Endpoint::default() },
        false => tls.endpoint(peer_url, flags::PEER_CERTIFICATE, flags::PEER_KEY)?,
    };
    let client_url = first_url(settings, "advertise-client-urls", "http://localhost:2379")?;
    ensure!(
        client_url.plain || !settings.is_on("auto-tls") || flag(flags::SERVER_CERTIFICATE).is_some(),
        "it uses auto-TLS for its clients, so the provider cannot verify it. Give it --cert-file and --key-file first"
    );
    let mut server = tls.endpoint(client_url, flags::SERVER_CERTIFICATE, flags::SERVER_KEY)?;
    server.identity.take_if(|_| has_foreign_client_tls);
    ensure!(
        !peer.has_certificate_files() || peer_cas.is_some(),
        "it names no CA for its peers. Give it --peer-trusted-ca-file first"
    );

    let mut inherited = settings.flags.clone();
    inherited.insert("data-dir".into(), data_dir_inside.into());
    inherited.retain(|flag, _| flag != flags::TOKEN || !settings.signs_tokens_like_libflexkube());
    let mut template = Container {
        entrypoint: vec![settings.binary.clone()],
        args: vec![],
        env: settings.env.clone(),
        ..container.clone()
    };
    template.mounts.retain(|mount| !mount.target.starts_with(StartOptions::GUARD));
    // These are not stored with the container, and would make it differ from its stored form.
    (template.labels, template.rotate_logs, template.runtime, template.unset_env, template.host_options) =
        Default::default();
    template.limits = Default::default();
    let is_replaced = |name: &&String| flags::of_variable(name).is_some() && !settings.env.contains_key(*name);
    // The provider leaves alone the TLS files of an endpoint that uses plain HTTP.
    let in_use = |flag: &String| if flag.starts_with("peer-") { peer.has_certificate_files() } else { !server.plain };
    let paths = Paths {
        files: paths.files.clone().into_iter().filter(|(flag, _)| in_use(flag)).collect(),
        has_foreign_client_tls,
        ..paths
    };
    Ok(Member {
        name: settings.name().into(),
        runtime: container.runtime,
        route: hosted.route.clone(),
        data_dir,
        image: container.image.clone(),
        trusted: peer_cas.filter(|_| peer.has_certificate_files()).or(client_cas.filter(|_| !server.plain)),
        allowed_cns: flag(flags::ALLOWED_CN).map(|names| names.split(',').map(String::from).collect()),
        as_imported: Some(AsImported {
            container_id: hosted.status.id.clone(),
            container: template,
            flags: inherited,
            paths,
            runtime: container.runtime,
            host_options: container.host_options.clone(),
            unset_env: container.env.keys().filter(is_replaced).cloned().collect(),
            ..AsImported::default()
        }),
        peer,
        server,
        ..Member::default()
    })
}

/// For a member that the provider has created with this `wal_dir`. It makes the flag and the mounts anew at each start.
pub fn use_wal_dir(member: &mut Member, wal_dir: &str) {
    member.wal_dir = Some(wal_dir.into());
    if let Some(as_imported) = &mut member.as_imported {
        as_imported.flags.remove(flags::WAL_DIR);
        as_imported.paths.wal_dir = None;
        as_imported.container.mounts.retain(|mount| within(&mount.source, wal_dir).is_none());
    }
}

fn ensure_user_is_known(container: &Container) -> Result<()> {
    let mut ids = container.user.iter().chain(&container.group);
    ensure!(
        container.runtime.is_systemd() || ids.all(|id| id == "root" || id.parse::<u32>().is_ok()),
        "it runs as a user that only its image knows by name. Import it from its host, where the provider can look that name up"
    );
    Ok(())
}

/// The clients' side of a member whose clients have other CAs than its peers.
pub struct ClientTls {
    pub cas: Chain,
    pub server: Identity,
}

/// One bundle for both would let any client join as a peer, so the provider then manages only the peers' files.
pub fn separate_client_tls(hosted: &HostedContainer, settings: &Settings) -> Result<Option<ClientTls>> {
    let paths = paths(&hosted.container, settings)?;
    let tls = TlsFiles { paths: &paths, contents: &hosted.files };
    let Some((cas, peer_cas)) = tls.ca_bundle(flags::CA)?.zip(tls.ca_bundle(flags::PEER_CA)?) else { return Ok(None) };
    let fingerprints = |bundle: &Chain| bundle.iter().map(|ca| ca.fingerprint()).collect::<BTreeSet<_>>();
    let peer_url = first_url(settings, "initial-advertise-peer-urls", "http://localhost:2380")?;
    if peer_url.plain || fingerprints(&cas) == fingerprints(&peer_cas) {
        return Ok(None);
    }
    let client_url = first_url(settings, "advertise-client-urls", "http://localhost:2379")?;
    let server = tls.endpoint(client_url, flags::SERVER_CERTIFICATE, flags::SERVER_KEY)?.identity;
    Ok(server.map(|server| ClientTls { cas, server }))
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
        Ok(Endpoint {
            address: url.host,
            port: url.port,
            plain: url.plain,
            auto_tls: false,
            identity: identity.filter(|_| !url.plain),
        })
    }
}

/// Records that the imported container matches the member as it is now, so that the import causes no restart.
pub fn with_current_hash(mut member: Member) -> Member {
    let (hash, trust, addresses) = (member.hash(), member.trust(0), member.addresses());
    if let Some(as_imported) = &mut member.as_imported {
        (as_imported.hash, as_imported.trust, as_imported.addresses) = (hash, trust, addresses);
    }
    member
}
