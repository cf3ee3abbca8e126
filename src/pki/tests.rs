use super::issue::issue;
use super::pem::{self, PemError};
use super::renewal::{Renewal, Work};
use super::tree::{Settings, Slot, Tree};
use super::{Algorithm, Chain, Identity, PrivateKey, Profile, Usage};
use std::process::Command;

const NOW: i64 = 1_800_000_000;
const DAY: i64 = 86_400;

fn wanted(peers: &[&str]) -> Tree {
    let ecdsa = Settings { algorithm: Some("ECDSA".into()), ..Settings::default() };
    Tree {
        slots: [(Slot::Top, ecdsa), (Slot::Etcd, Settings::default())].into(),
        peers: peers.iter().map(|name| (name.to_string(), "10.0.0.1".to_owned())).collect(),
        client_cns: vec!["root".into()],
        ..Tree::default()
    }
}

fn issued(wanted: &Tree, prior: &Tree, now: i64) -> Tree {
    Renewal::plan(wanted, prior, now).unwrap().carry_out(wanted, now).unwrap()
}

fn work(wanted: &Tree, prior: &Tree, now: i64) -> Vec<(Slot, Work)> {
    Renewal::plan(wanted, prior, now).unwrap().work.into_iter().collect()
}

fn openssl(directory: &std::path::Path, arguments: &str) -> String {
    let output = Command::new("openssl")
        .current_dir(directory)
        .args(arguments.split(' '))
        .output()
        .expect("openssl is installed");
    assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_new_peer_leaves_the_rest_alone() {
    let prior = issued(&wanted(&["a"]), &Tree::default(), NOW);
    assert_eq!(work(&wanted(&["a"]), &prior, NOW + DAY), []);
    let added = [(Slot::Peer("b".into()), Work::NewKey), (Slot::Server("b".into()), Work::NewKey)];
    assert_eq!(work(&wanted(&["a", "b"]), &prior, NOW), added);
}

#[test]
fn a_changed_address_is_signed_on_the_same_key() {
    let prior = issued(&wanted(&["a"]), &Tree::default(), NOW);
    let mut moved = wanted(&["a"]);
    moved.servers.insert("a".into(), "fd00::1".into());
    assert_eq!(work(&moved, &prior, NOW), [(Slot::Server("a".into()), Work::Sign)]);
}

#[test]
fn renewal_keeps_keys_and_what_the_ca_signed() {
    let tree = wanted(&["a"]);
    let old = issued(&tree, &Tree::default(), NOW);
    assert_eq!(work(&tree, &old, NOW + 334 * DAY), []);
    let new = issued(&tree, &old, NOW + 336 * DAY);
    for slot in tree.certificates() {
        let (old, new) = (old.slots[&slot].identity().unwrap(), new.slots[&slot].identity().unwrap());
        assert_eq!(old.key, new.key);
        assert_eq!(new.certificate().not_after, NOW + (336 + 365) * DAY);
    }
    let old_leaf = old.slots[&Slot::Peer("a".into())].identity().unwrap();
    assert!(old_leaf.chain.leads_to(new.slots[&Slot::EtcdCa].identity().unwrap().certificate()));
}

#[test]
fn a_renamed_ca_signs_its_leaves_again() {
    let prior = issued(&wanted(&["a"]), &Tree::default(), NOW);
    let mut renamed = wanted(&["a"]);
    renamed.slots.insert(Slot::EtcdCa, Settings { common_name: Some("other".into()), ..Settings::default() });
    let new = issued(&renamed, &prior, NOW);
    let ca = new.slots[&Slot::EtcdCa].identity().unwrap();
    assert!(new.slots[&Slot::Client("root".into())].identity().unwrap().chain.leads_to(ca.certificate()));
    assert_eq!(new.slots[&Slot::RootCa], prior.slots[&Slot::RootCa]);
}

#[test]
fn the_tree_survives_yaml() {
    let mut tree = wanted(&["a", "007", "no"]);
    tree.slots.extend([(Slot::Kubernetes, Settings::default()), (Slot::ApiServer, Settings::default())]);
    tree.server_ips = vec!["10.0.0.9".into()];
    let tree = issued(&tree, &Tree::default(), NOW);
    assert_eq!(Tree::from_yaml(&tree.to_yaml()), Ok(tree));
}

#[test]
fn pem_as_people_save_it_is_the_same() {
    let identity = issued(&wanted(&[]), &Tree::default(), NOW).slots[&Slot::EtcdCa].identity().unwrap();
    let savings: [fn(&str) -> String; 7] = [
        |text| text.replace('\n', "\r\n"),
        |text| format!("\u{feff}{text}"),
        |text| format!("  {}", text.replace('\n', "\n\t  ")),
        |text| format!("Bag Attributes\n  friendlyName: x\n{text}\nthe end"),
        |text| text.trim_end().to_owned(),
        |text| text.replace('\n', " "),
        |text| text.replace('\n', "\\n"),
    ];
    for save in savings {
        let read = Identity::parse(&save(&identity.chain.pem()), &save(&identity.key.pem())).unwrap();
        assert_eq!((read.chain.pem(), read.key.pem()), (identity.chain.pem(), identity.key.pem()));
    }
    assert_eq!(Chain::parse(&identity.key.pem()), Err(PemError::KeyForCertificate));
    assert_eq!(PrivateKey::parse(&identity.chain.pem()), Err(PemError::CertificateForKey));
    assert_eq!(Chain::parse("certs/ca.pem"), Err(PemError::Path));
    assert_eq!(Chain::parse(&identity.chain.pem()[..200]), Err(PemError::Damaged));
}

#[test]
fn openssl_verifies_what_is_issued_from_its_cas() {
    let directory = tempfile::tempdir().unwrap();
    let (dir, now) = (directory.path(), crate::support::now());
    let keys = [
        "genrsa -traditional 2048",
        "genpkey -algorithm RSA",
        "ecparam -genkey -name prime256v1",
        "ecparam -genkey -name secp384r1 -noout",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521",
        "genpkey -algorithm ed25519",
    ];
    for command in keys {
        let key = openssl(dir, command);
        std::fs::write(dir.join("ca.key"), &key).unwrap();
        let certificate = openssl(dir, "req -x509 -new -key ca.key -subj /DC=com/DC=example/OU=a/OU=b/CN=ca");
        std::fs::write(dir.join("ca.crt"), &certificate).unwrap();
        let ca = Identity::parse(&certificate, &key).expect(command);
        let leaf_key = PrivateKey::generate(Algorithm::EcdsaP256).unwrap();
        let profile = Profile::new("m1", &[Usage::CLIENT, Usage::SERVER]).named(["fd00::1", "m1.example"]);
        let leaf = issue(&profile, &leaf_key, Some(&ca), None, (now, DAY)).unwrap();
        assert!(leaf.signed_by(ca.certificate()) && leaf.profile == profile, "{command}");
        std::fs::write(dir.join("leaf.crt"), leaf.pem()).unwrap();
        openssl(
            dir,
            "verify -CAfile ca.crt -purpose sslserver -verify_ip fd00::1 -verify_hostname m1.example leaf.crt",
        );
    }
    for command in
        ["genrsa -traditional -aes128 -passout pass:word 2048", "genpkey -algorithm ed25519 -aes128 -pass pass:word"]
    {
        assert_eq!(PrivateKey::parse(&openssl(dir, command)), Err(PemError::Encrypted));
    }
}

#[test]
fn names_are_kept_byte_for_byte() {
    // The common name comes before the organization in one set, which is not the order that DER sorts them in.
    const UNSORTED_NAME: &[u8] =
        b"\x30\x17\x31\x15\x30\x09\x06\x03\x55\x04\x03\x13\x02ca\x30\x08\x06\x03\x55\x04\x0a\x13\x01o";
    let key = PrivateKey::generate(Algorithm::EcdsaP256).unwrap();
    let profile = Profile { organization: "o".into(), ..Profile::new("ca", &[Usage::CERT_SIGNING]) };
    let template = super::x509::Template {
        profile: &profile,
        public_key_info: key.public_key_info(),
        key_id: b"from elsewhere",
        subject: UNSORTED_NAME,
        issuer: UNSORTED_NAME,
        issuer_key_id: None,
        not_before: NOW,
        not_after: NOW + DAY,
    };
    let original = super::Certificate::from_der(&template.sign(&key).unwrap()).unwrap();
    let renewed = issue(&profile, &key, None, Some(&original), (NOW, DAY)).unwrap();
    assert_eq!((&renewed.subject[..], &renewed.key_id), (UNSORTED_NAME, &original.key_id));
    let ca = Identity::new(renewed.into(), key.clone()).unwrap();
    let leaf = issue(&Profile::new("m1", &[Usage::CLIENT]), &key, Some(&ca), None, (NOW, DAY)).unwrap();
    assert!(leaf.signed_by(&original));
}

#[test]
fn a_generated_rsa_key_is_pkcs1_and_knows_its_size() {
    let key = PrivateKey::generate(Algorithm::Rsa { bits: 2048 }).unwrap();
    assert!(key.pem().starts_with("-----BEGIN RSA PRIVATE KEY-----"));
    assert_eq!(PrivateKey::parse(&key.pem()).unwrap().algorithm(), Some(Algorithm::Rsa { bits: 2048 }));
}

#[test]
fn mangled_input_never_panics() {
    let tree = issued(&wanted(&["a"]), &Tree::default(), NOW);
    let ca = tree.slots[&Slot::EtcdCa].identity().unwrap();
    let mut refused = 0;
    for seed in 0..600 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut mangle = |bytes: &[u8]| {
            let (mut bytes, at) = (bytes.to_vec(), random.usize(..bytes.len()));
            match random.u8(..3) {
                0 => bytes.truncate(at),
                1 => bytes[at] = random.u8(..),
                _ => drop(bytes.drain(at..random.usize(at..bytes.len()))),
            }
            bytes
        };
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        for pem in [text(mangle(ca.chain.pem().as_bytes())), pem::encode("CERTIFICATE", &mangle(&ca.certificate().der))]
        {
            refused += usize::from(!Chain::parse(&pem).is_ok_and(|chain| chain.leads_to(ca.certificate())));
        }
        for pem in [
            text(mangle(ca.key.pem().as_bytes())),
            pem::encode("PRIVATE KEY", &mangle(ca.key.der().unwrap().secret_der())),
        ] {
            refused += usize::from(PrivateKey::parse(&pem).is_err());
        }
        if let Ok(prior) = Tree::from_yaml(&text(mangle(tree.to_yaml().as_bytes()))) {
            let repaired = issued(&wanted(&["a"]), &prior, NOW);
            assert!(repaired.slots[&Slot::Peer("a".into())].identity().is_some(), "seed {seed}");
        }
    }
    assert!(refused > 1500, "the mangling is too mild: {refused}");
}
