//! Describes a container that somebody else started as a member, so that a roll makes the same again.

use super::settings::Settings;
use crate::cluster::config::{Endpoint, Member, Paths, StartOptions, Takeover, flags};
use crate::compat::fleet::HostedContainer;
use crate::etcd::Url;
use crate::pki::{Chain, Identity};
use crate::runtime::Container;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

/// The files that its flags name, on the host.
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

/// `placed.files` holds what `paths` names. `data_path` is set where it runs in a fresh directory of ours.
pub fn member(placed: &HostedContainer, settings: &Settings, data_path: &str) -> Result<Member> {
    let (container, flag) = (&placed.container, |name: &str| settings.flags.get(name));
    let on = |name: &str| flag(name).is_some_and(|value| value != "false");
    ensure!(
        !on("auto-tls") && !on("peer-auto-tls"),
        "it uses auto-TLS, which proves nothing about who is who. Give it certificates first"
    );
    ensure!(
        !on("wal-dir"),
        "it keeps its log apart from its data, in --wal-dir, which we cannot guard. Move the log into the data directory first"
    );
    ensure!(
        container.user.iter().chain(&container.group).all(|id| id == "root" || id.parse::<u32>().is_ok()),
        "it runs as a user that only its image knows by name, so we could not give it its files. Start it with --user <uid>:<gid> first"
    );
    let inside = flag("data-dir").map(|path| path.trim_end_matches('/')).unwrap_or_default();
    let inside = inside.strip_suffix(data_path).unwrap_or(inside);
    let (data_dir, _) = container
        .host_path(inside)
        .context("its data is not on a mount or a volume, so a new container would lose it")?;
    let paths = paths(container, settings)?;
    let text = |flag: &str| {
        paths
            .files
            .get(flag)
            .map(|path| placed.files.get(path).with_context(|| format!("{path} cannot be read")))
            .transpose()
    };
    let bundle = |flag| {
        text(flag)?.map(|text| Chain::parse(text).map_err(|error| anyhow::anyhow!("its --{flag} {error}"))).transpose()
    };
    let (client_cas, peer_cas) = (bundle(flags::CA)?, bundle(flags::PEER_CA)?);
    let fingerprints =
        |chain: &Chain| chain.iter().map(|ca| ca.fingerprint()).collect::<std::collections::BTreeSet<_>>();
    ensure!(
        client_cas
            .as_ref()
            .zip(peer_cas.as_ref())
            .is_none_or(|(clients, peers)| fingerprints(clients) == fingerprints(peers)),
        "it trusts different CAs for clients and for peers, and we keep one set for both. Give both files the same bundle first"
    );
    let endpoint = |urls: &str, default: &str, certificate: &str, key: &str| {
        let first = flag(urls).map_or(default, String::as_str).split(',').next().unwrap_or_default();
        let url = Url::parse(first).with_context(|| format!("its --{urls} is not an http or https URL with a port"))?;
        ensure!(
            url.plain || paths.files.get(certificate) != paths.files.get(key),
            "its certificate and key share one file. Split them first"
        );
        let identity =
            text(certificate)?.zip(text(key)?).and_then(|(certificate, key)| Identity::parse(certificate, key));
        ensure!(url.plain || identity.is_some(), "its --{certificate} and --{key} are not a usable pair");
        Ok(Endpoint { address: url.host, port: url.port, plain: url.plain, identity: identity.filter(|_| !url.plain) })
    };
    let peer =
        endpoint("initial-advertise-peer-urls", "http://localhost:2380", flags::PEER_CERTIFICATE, flags::PEER_KEY)?;
    let server =
        endpoint("advertise-client-urls", "http://localhost:2379", flags::SERVER_CERTIFICATE, flags::SERVER_KEY)?;
    ensure!(peer.plain || peer_cas.is_some(), "it names no CA for its peers. Give it --peer-trusted-ca-file first");

    let mut inherited = settings.flags.clone();
    inherited.insert("data-dir".into(), inside.into());
    inherited.retain(|flag, _| flag != flags::TOKEN || !settings.signs_tokens_like_libflexkube());
    let mut kept = Container {
        entrypoint: vec![settings.binary.clone()],
        args: vec![],
        env: settings.env.clone(),
        ..container.clone()
    };
    kept.mounts.retain(|mount| mount.target != StartOptions::GUARD);
    (kept.labels, kept.rotate_logs) = Default::default();
    // Files that its flags name but its URLs do not use are none of our business.
    let in_use = |flag: &String| if flag.starts_with("peer-") { !peer.plain } else { !server.plain };
    let paths = Paths { files: paths.files.clone().into_iter().filter(|(flag, _)| in_use(flag)).collect(), ..paths };
    Ok(Member {
        name: flag("name").cloned().unwrap_or("default".into()),
        route: placed.route.clone(),
        data_dir,
        image: container.image.clone(),
        trusted: peer_cas.filter(|_| !peer.plain).or(client_cas.filter(|_| !server.plain)),
        allowed_cns: flag(flags::ALLOWED_CN).map(|names| names.split(',').map(String::from).collect()),
        takeover: Some(Takeover {
            container_id: placed.status.id.clone(),
            container: kept,
            flags: inherited,
            paths,
            ..Takeover::default()
        }),
        peer,
        server,
        ..Member::default()
    })
}

/// Lets its container stand for the member as it is now.
pub fn sealed(mut member: Member) -> Member {
    let (hash, trust, addresses) = (member.hash(), member.trust(0), member.addresses());
    if let Some(takeover) = &mut member.takeover {
        (takeover.hash, takeover.trust, takeover.addresses) = (hash, trust, addresses);
    }
    member
}
