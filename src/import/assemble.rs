//! Derives the settings of an imported cluster from those of its members.

use super::settings::Settings;
use crate::cluster::config::official_image;
use crate::cluster::config::{Authority, Defaults, Member, PinnedSettings, Spec, flags};
use crate::etcd::Version;

pub(super) fn assemble(incarnation: String, members: Vec<(Member, Settings)>) -> Spec {
    let first = members.first();
    let pinned = first.map(|(member, settings)| PinnedSettings {
        // New members inherit the flags that all members share. With etcd's default quota, for instance, a new member
        // would stop all writes to a larger cluster.
        flags: (settings.portable().into_iter())
            .filter(|(flag, value)| members.iter().all(|(_, other)| other.portable().get(flag) == Some(value)))
            .collect(),
        from_libflexkube: settings.signs_tokens_like_libflexkube(),
        plain_peers: member.peer.plain,
        peer_auto_tls: member.peer.auto_tls,
        runtime: member.runtime,
        follows_docker_context: member.route.follows_docker_context,
        plain_clients: member.server.plain,
        anonymous_clients: !member.server.plain && !settings.flags.contains_key(flags::CA),
        ..PinnedSettings::default()
    });
    let unit_versions = members.iter().filter_map(|(member, _)| member.as_imported.as_ref()?.version.as_deref());
    let image_of_units = unit_versions.min_by_key(|version| Version::parse(version)).map(official_image);
    let most_common_image = members
        .iter()
        .filter(|(member, _)| !member.runtime.is_systemd())
        .map(|(member, _)| &member.image)
        .max_by_key(|image| members.iter().filter(|(member, _)| member.image == **image).count());
    Spec {
        incarnation,
        name: Spec::DEFAULT_NAME.into(),
        defaults: Defaults {
            image: most_common_image.cloned().or(image_of_units).unwrap_or_default(),
            pinned: pinned.unwrap_or_default(),
            ..Defaults::default()
        },
        authority: Authority { ca: first.and_then(|(member, _)| member.trusted.clone()), ..Authority::default() },
        members: members.into_iter().map(|(member, _)| (member.name.clone(), member)).collect(),
        ..Spec::default()
    }
}
