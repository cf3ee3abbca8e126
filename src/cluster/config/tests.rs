use super::input::{ClusterConfig, MemberConfig, Sizing};
use super::placement::Hints;
use super::trust::TrustBundle;
use super::{AsImported, Bootstrap, ConfigError, Spec, StartOptions};
use crate::pki::{Algorithm, Chain, Identity, PrivateKey, Profile, Usage, issue};
use crate::runtime::{Container, Mount};
use crate::support::json;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::collections::BTreeMap;

const NOW: i64 = 1_800_000_000;
const DAY: i64 = 86_400;

fn one_member() -> ClusterConfig {
    let member = MemberConfig {
        name: "m1".into(),
        peer_address: "10.0.0.1".into(),
        server_address: "10.0.0.1".into(),
        ..MemberConfig::default()
    };
    ClusterConfig { members: vec![member], ..ClusterConfig::default() }
}

fn resolve(config: &ClusterConfig, prior: Option<&Spec>, hints: &Hints, now: i64) -> Spec {
    let mut errors = vec![];
    let spec = Spec::resolve(config, prior, hints, now, &mut errors);
    assert_eq!(errors.iter().find(|error| error.fatal), None);
    spec
}

/// A release in which one of these differs would restart every member, or lose track of it.
#[test]
fn what_hosts_and_states_hold_keeps_its_form() {
    let mut config = one_member();
    config.shared.args.insert("snapshot-count".into(), Some("5".into()));
    config.shared.mounts.push(Mount::bind("/a/", "/b"));
    let spec = resolve(&config, None, &Hints::default(), NOW);
    let (member, trust) = (&spec.members["m1"], TrustBundle::default());
    let options = StartOptions {
        cluster: "etcd",
        incarnation: "0",
        pinned: &spec.defaults.pinned,
        trust: &trust,
        data_path: "",
        has_data: false,
        bootstrap: Bootstrap::default(),
    };
    let fixed = Container {
        name: "a".into(),
        image: "b".into(),
        args: vec!["c".into()],
        mounts: vec![Mount::bind("/d", "/e")],
        ..Container::default()
    };
    let stamps = format!(
        "{} {} {}\n{}",
        member.hash(),
        member.key().stamp(),
        StartOptions::shape(&fixed),
        member.container(&options).args.join("\n")
    );
    expect_test::expect![[r#"
        bcf186b33e1ffa72fe0d b3452a3abee57ebb405d b0ad5419ccf9fe9a3f50
        --advertise-client-urls=https://10.0.0.1:2379
        --auth-token=jwt,priv-key=/etc/flexkube/etcd/m1/token.key,sign-method=ES256,ttl=10m
        --auto-compaction-mode=periodic
        --auto-compaction-retention=8h
        --cert-file=/etc/flexkube/etcd/m1/server.crt
        --client-cert-auth=true
        --data-dir=/m1.etcd
        --initial-advertise-peer-urls=https://10.0.0.1:2380
        --initial-cluster=
        --initial-cluster-state=existing
        --key-file=/etc/flexkube/etcd/m1/server.key
        --listen-client-urls=https://10.0.0.1:2379
        --listen-peer-urls=https://10.0.0.1:2380
        --logger=zap
        --name=m1
        --peer-cert-file=/etc/flexkube/etcd/m1/peer.crt
        --peer-client-cert-auth=true
        --peer-key-file=/etc/flexkube/etcd/m1/peer.key
        --peer-trusted-ca-file=/etc/flexkube/etcd/m1/ca.crt
        --pre-vote=true
        --snapshot-count=5
        --trusted-ca-file=/etc/flexkube/etcd/m1/ca.crt"#]]
    .assert_eq(&stamps);

    let formats = |name: &str| {
        std::fs::read_to_string(format!("{}/tests/fixtures/format-1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let access = Spec::from_access(&format!("flexkube1:{}", BASE64_STANDARD.encode(formats("access.json")))).unwrap();
    let whole = |value: String, name| {
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&value).unwrap(),
            serde_json::from_str::<serde_json::Value>(&formats(name)).unwrap()
        )
    };
    whole(json(&access), "access.json");
}

#[test]
fn nothing_changes_until_certificates_are_due() {
    let (config, hints) = (one_member(), Hints::default());
    let first = resolve(&config, None, &hints, NOW);
    assert!(
        first == Spec::from_access(&first.to_access()).unwrap()
            && first == resolve(&config, Some(&first), &hints, NOW + 334 * DAY)
    );
    let peer = |spec: &Spec| spec.members["m1"].peer.identity.clone().unwrap();
    let renewed = resolve(&config, Some(&first), &hints, NOW + 336 * DAY);
    assert_eq!((peer(&renewed).key, peer(&renewed).certificate().not_after), (peer(&first).key, NOW + 701 * DAY));
    assert!(renewed.authority.ca == first.authority.ca && renewed.members["m1"].hash() == first.members["m1"].hash());
    let late = resolve(&config, Some(&renewed), &hints, NOW + 4000 * DAY);
    assert!(late.authority.ca != first.authority.ca && peer(&first).chain.leads_to(late.authority.ca.unwrap().first()));
}

#[test]
fn the_default_version_applies_at_creation_only() {
    let image = |config: &ClusterConfig, prior: Option<&Spec>| {
        resolve(config, prior, &Hints::default(), NOW).members["m1"].image.clone()
    };
    let pinned = ClusterConfig { version: Some("3.4.45".into()), ..one_member() };
    let old = resolve(&pinned, None, &Hints::default(), NOW);
    let mut mirrored = one_member();
    mirrored.shared.image = Some("mirror:5000/etcd".into());
    assert!(
        image(&one_member(), None).ends_with("/etcd:v3.5.33")
            && image(&one_member(), Some(&old)).ends_with("/etcd:v3.4.45")
    );
    assert_eq!(image(&mirrored, Some(&old)), "mirror:5000/etcd:v3.4.45");
    let mut tagged = one_member();
    tagged.shared.image = Some("images:5000/etcd:v3.4.23@sha256:00".into());
    let old = resolve(&tagged, None, &Hints::default(), NOW);
    assert_eq!(image(&mirrored, Some(&old)), "mirror:5000/etcd:v3.4.23");
}

#[test]
fn placement_spreads_over_zones_and_sticks() {
    let sized = |size, hosts: &str| {
        let zones = hosts.split(' ').map(|host| (host.to_owned(), host[..1].to_owned())).collect::<BTreeMap<_, _>>();
        ClusterConfig {
            sizing: Some(Sizing {
                size,
                hosts: zones.keys().cloned().collect(),
                zones,
                anti_affinity: true,
                ..Sizing::default()
            }),
            ..ClusterConfig::default()
        }
    };
    let hosts_of = |spec: &Spec| {
        crate::support::join(
            spec.members.values().map(|member| format!("{}@{}", &member.name[8..], member.peer.address)),
            " ",
        )
    };
    let (all, hints) = ("a1 a2 a3 b1 b2 c1", Hints::default());
    let five = resolve(&sized(5, all), None, &hints, NOW);
    assert_eq!(hosts_of(&five), "0@a1 1@b1 2@c1 3@a2 4@b2");
    assert_eq!(hosts_of(&resolve(&sized(5, "a0 a1 a2 b1 b2 c0 c1"), Some(&five), &hints, NOW)), hosts_of(&five));
    assert_eq!(
        hosts_of(&resolve(&sized(5, "a1 a2 a3 b1 b2 c2"), Some(&five), &hints, NOW)),
        "0@a1 1@b1 3@a2 4@b2 5@c2"
    );
    let three = resolve(
        &sized(3, all),
        Some(&five),
        &Hints { unhealthy: ["etcd-0000".into()].into(), ..Hints::default() },
        NOW,
    );
    assert_eq!(hosts_of(&three), "1@b1 2@c1 3@a2");
    assert_eq!(hosts_of(&resolve(&sized(4, all), Some(&three), &hints, NOW)), "1@b1 2@c1 3@a2 5@a1");

    // A killed apply had given out two more names, and one of those members is still on its host.
    let killed = Hints { next_index: 7, unrecorded: [("etcd-0006".into(), "b2".into())].into(), ..Hints::default() };
    assert_eq!(hosts_of(&resolve(&sized(5, all), Some(&three), &killed, NOW)), "1@b1 2@c1 3@a2 6@b2 7@a1");
}

fn errors_of(config: &ClusterConfig, prior: Option<&Spec>, now: i64) -> String {
    let mut errors = vec![];
    Spec::resolve(config, prior, &Hints::default(), now, &mut errors);
    let line = |error: &ConfigError| format!("{}: {}\n", if error.fatal { "error" } else { "warning" }, error.message);
    errors.iter().map(line).collect()
}

/// A CA where `usages` say so, from `start` for so many days.
fn issued(name: &str, usages: &[Usage], by: Option<&Identity>, (start, days): (i64, i64)) -> Identity {
    let (key, profile) = (PrivateKey::generate(Algorithm::EcdsaP256).unwrap(), Profile::new(name, usages));
    let own = issue(&profile.named(["10.0.0.1"]), &key, by, None, (start, days * DAY)).unwrap();
    let above = by.into_iter().flat_map(|by| by.chain.iter().cloned());
    Identity { chain: Chain::of([own].into_iter().chain(above)).unwrap(), key }
}

#[test]
fn certificates_that_etcd_would_reject_are_refused_and_expiring_ones_named() {
    let (sign, both) = (&[Usage::CERT_SIGNING], &[Usage::CLIENT, Usage::SERVER]);
    let errors = |ca: &Identity, by: &Identity, start: i64, extra: Option<&Identity>| {
        let (mut config, leaf) = (one_member(), Some(issued("m1", both, Some(by), (start, 300))));
        (config.shared.ca, config.members[0].peer, config.members[0].server) =
            (Some(ca.chain.clone()), leaf.clone(), leaf);
        config.certificates.extra_cas.extend(extra.map(|extra| extra.chain.clone()));
        errors_of(&config, None, NOW)
    };
    let (ca, expiring) = (issued("ca", sign, None, (NOW, 900)), issued("old", sign, None, (NOW - 299 * DAY, 300)));
    let below = |age: i64| issued("between", sign, Some(&ca), (NOW - age * DAY, 300));
    let no_ca = issued("leaf", both, None, (NOW, 900));
    assert_eq!(errors(&ca, &below(0), NOW, None), "");
    for (found, expected) in [
        (errors(&ca, &ca, NOW + 100_000 * DAY, None), "error: The peer certificate of m1 is not valid before"),
        (errors(&ca, &below(301), NOW, None), "error: The intermediate \"between\" of m1 expired"),
        (errors(&ca, &below(299), NOW, None), "warning: The intermediate \"between\" of m1 expires"),
        (
            errors(&no_ca, &no_ca, NOW, None),
            "error: The peer certificate of m1 was signed by a certificate that is not",
        ),
        (errors(&ca, &ca, NOW - 299 * DAY, None), "warning: The peer certificate of m1 expires on 2027-01-16"),
        (errors(&ca, &ca, NOW, Some(&expiring)), "warning: The CA \"old\" expires"),
    ] {
        assert!(found.starts_with(expected), "{found}");
    }

    let mut config = one_member();
    (config.shared.ca, config.certificates.ca_key) = (Some(ca.chain), Some(ca.key));
    let first = resolve(&config, None, &Hints::default(), NOW);
    config.certificates.ca_key = None;
    assert!(errors_of(&config, Some(&first), NOW + 360 * DAY).contains("The client certificate \"root\" expires"));
}

#[test]
fn what_a_member_was_imported_with_is_respected() {
    let mut config = one_member();
    let mut old = resolve(&config, None, &Hints::default(), NOW);
    let flags = [("client-crl-file".to_owned(), "/revoked".to_owned())].into();
    old.members
        .values_mut()
        .for_each(|m1| m1.as_imported = Some(AsImported { flags: BTreeMap::clone(&flags), ..AsImported::default() }));
    let address = "10.0.0.2".to_owned();
    config.members.push(MemberConfig {
        name: "m2".into(),
        peer_address: address.clone(),
        server_address: address,
        ..MemberConfig::default()
    });
    assert!(
        errors_of(&config, Some(&old), NOW).starts_with("warning: m1 has --client-crl-file, which m2 does not inherit")
    );
    config.auth_enabled = Some(true);
    assert!(errors_of(&config, Some(&old), NOW).starts_with("error: m1 was imported without --client-cert-auth"));
}

#[test]
fn ports_that_were_picked_stay_when_size_becomes_blocks() {
    let sizing = Sizing {
        size: 1,
        hosts: ["10.0.0.1".into()].into(),
        zones: BTreeMap::new(),
        anti_affinity: true,
        ..Sizing::default()
    };
    let shifted = Hints { base_port: Some(2479), ..Hints::default() };
    let mut spec = resolve(&ClusterConfig { sizing: Some(sizing), ..ClusterConfig::default() }, None, &shifted, NOW);
    let mut blocks = one_member();
    blocks.members[0].name = "etcd-0000".into();
    for _ in 0..2 {
        spec = resolve(&blocks, Some(&spec), &Hints::default(), NOW);
        assert_eq!(spec.members["etcd-0000"].peer.url(), "https://10.0.0.1:2480");
    }
}

#[test]
fn former_ports_are_not_reused_on_a_shared_host() {
    let sized = |hosts: &[&str]| {
        let hosts = hosts.iter().map(|host| host.to_string()).collect();
        ClusterConfig {
            sizing: Some(Sizing { size: 2, hosts, zones: BTreeMap::new(), anti_affinity: false, ..Sizing::default() }),
            ..ClusterConfig::default()
        }
    };
    let hints = Hints::to_resume(&resolve(&sized(&["a", "b"]), None, &Hints::default(), NOW));
    let together = resolve(&sized(&["a"]), None, &Hints { unrecorded: BTreeMap::new(), ..hints }, NOW);
    assert_eq!(together.endpoints(), ["https://a:2379", "https://a:2381"]);
}
