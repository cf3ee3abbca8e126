//! Renewal, expiry, a new CA, and keys from elsewhere.

use crate::lab::load::{Credentials, Load};
use crate::lab::terraform::{Terraform, cluster, member_resource, members};
use crate::lab::{Lab, eventually, ip, read, shell, write};
use serde_json::Value;

crate::tests![
    a_member_resource_gets_a_new_ca_with_auth_on,
    keys_from_openssl_work_however_they_were_saved,
    certificates_from_the_tls_provider_work;
    slow:
    leaves_are_renewed_with_no_restart,
    one_apply_revives_a_cluster_whose_certificates_all_expired,
    a_new_ca_comes_in_three_passes_and_survives_kills,
    a_new_ca_waits_for_member_resources,
];

const THREE: [usize; 3] = [1, 2, 3];

fn pki(name: &str, hosts: &[usize], leaves: &str, ca: &str) -> String {
    let peers: String = hosts.iter().map(|&host| format!("m{host} = {:?}\n", ip(host))).collect();
    format!(
        "resource \"flexkube_pki\" {name:?} {{\ncertificate {{\nalgorithm = \"ECDSA\"\n}}\n\
         etcd {{\npeers = {{\n{peers}}}\nclient_cns = [\"root\"]\ncertificate {{\n{leaves}\n}}\nca {{\n{ca}\n}}\n}}\n}}\n"
    )
}

fn client_of(tf: &Terraform, name: &str) -> Credentials {
    let etcd = &tf.resource(&format!("flexkube_pki.{name}"))["state_sensitive"][0]["etcd"][0];
    let (client, text) =
        (&etcd["client_certificates"][0]["certificate"][0], |value: &Value| value.as_str().unwrap().to_owned());
    Credentials {
        ca: text(&etcd["ca"][0]["x509_certificate"]),
        certificate: text(&client["x509_certificate"]),
        key: text(&client["private_key"]),
    }
}

/// What a member shows on the wire.
fn served(host: usize, field: &str) -> String {
    shell(&format!(
        "(openssl s_client -connect {}:2379 </dev/null 2>/dev/null || true) | openssl x509 -noout -{field}",
        ip(host)
    ))
}

/// Applies, and kills the run at the first Docker call with `phrase` after which `has_begun` holds.
#[track_caller]
fn kill_once(tf: &Terraform, phrase: &str, has_begun: impl Fn() -> bool) {
    let mut running = tf.apply_until(&[phrase]);
    while !has_begun() {
        running = running.resume_until(&[phrase]);
    }
    running.kill();
}

fn leaves_are_renewed_with_no_restart() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let apart = |body: &str| {
        cluster(&format!(
            "name = \"own\"\nclient_port = 3379\npeer_port = 3380\n{body}\n{}",
            crate::lab::terraform::member("own", 1, "")
        ))
        .replace("\"main\"", "\"own\"")
    };
    let config = |leaves: &str, own: &str| {
        pki("main", &THREE, leaves, "renew_threshold = \"1h\"")
            + &cluster(&format!("pki_yaml = flexkube_pki.main.state_yaml\n{}", members(&THREE)))
            + &apart(own)
    };
    tf.set(&config("", "")).apply();
    let own_leaf = || read(lab.path(1, "/etc/flexkube/etcd/own/peer.crt"));
    let (load, runs, serial, key, own) =
        (tf.load(&THREE), lab.runs(&THREE), served(2, "serial"), served(2, "pubkey"), own_leaf());

    // Due by now, as certificates are some months later; and once renewed, not due again for the rest of the test.
    let issued_by = std::time::SystemTime::now();
    eventually("the certificates to age", || issued_by.elapsed().unwrap().as_secs() >= 2);
    let due = "renew_threshold = \"8759h59m59s\"";
    tf.set(&config(due, due)).has_changes().says(&["etcd.peerCertificates.m1: it expires on"]).never_says("etcd.ca:");
    tf.apply_only();
    assert!(served(2, "serial") != serial && own_leaf() != own);
    tf.set(&config("", "")).apply();
    assert_eq!((lab.runs(&THREE), served(2, "pubkey")), (runs.clone(), key));
    tf.set(&config("", "extra_sans = [\"etcd.example\"]")).apply();
    assert!(
        lab.on(1, "openssl x509 -noout -ext subjectAltName </etc/flexkube/etcd/own/server.crt")
            .contains("etcd.example")
    );
    assert_eq!(lab.runs(&THREE), runs);

    // A CA is renewed on its key, so the old leaves and clients stay good.
    let (client, serial, mark) = (client_of(&tf, "main"), served(2, "serial"), lab.mark());
    tf.set(
        &config("", "ca_validity_duration = \"9999h\"")
            .replace("renew_threshold = \"1h\"", "validity_duration = \"20000h\""),
    )
    .apply();
    assert!(lab.started_since(mark).contains(&"own".into()), "etcd reads its CA only at its start");
    assert_eq!(
        (read(lab.path(3, "/etc/flexkube/etcd/m3/ca.crt")), served(2, "serial")),
        (client_of(&tf, "main").ca, serial)
    );
    assert_ne!(client.ca, client_of(&tf, "main").ca);
    load.verify(&client, &THREE);
}

fn one_apply_revives_a_cluster_whose_certificates_all_expired() {
    let lab = Lab::new(6);
    let (tf, own, apart) = (lab.terraform(), lab.workspace("own"), lab.workspace("apart"));
    // This one has no quorum without a member that its own resource renews.
    let halves = |lifetime: &str| cluster(&(members(&[5]) + lifetime)) + &member_resource(6);
    apart.set(&halves("")).apply_only();
    let config = |lifetime: &str| {
        pki("main", &THREE, lifetime, "")
            + &cluster(&format!("pki_yaml = flexkube_pki.main.state_yaml\n{}", members(&THREE)))
    };
    let short = "validity_duration = \"40s\"";
    tf.set(&config("")).apply_only();
    let load = tf.load(&THREE);
    tf.set(&config(short)).apply_only();
    apart.set(&halves(short)).apply_only();
    // This one's CA is its own and expires too, and its configuration stays as it is.
    let pair = "size = 2\nhosts = [\"10.77.0.14\"]\nanti_affinity = false";
    own.set(&cluster(&format!("{pair}\n{short}\nca_{short}"))).apply_only();
    own.etcdctl(4, "put kept yes");
    let (old, old_own) = (tf.credentials(), own.credentials());
    eventually("the certificates to expire", || {
        !old_own.is_admitted(&lab, 4) && THREE.iter().all(|&host| !old.is_admitted(&lab, host))
    });
    // Connections that stand outlive their certificates.
    load.allowing_down(3, || {
        (1..=6).for_each(|host| drop(lab.on(host, "docker restart -t 0 $(docker ps -q)")));
        tf.set(&config("")).apply().never_says("likely to be refused");
    });
    load.verify(&tf.credentials(), &THREE);
    apart.set(&halves("")).apply().says(&["which their own resources start"]);
    apart.etcdctl(6, "put a b");
    own.apply_only().never_says("likely to be refused");
    assert_eq!(["etcd-0000", "etcd-0001"].map(|name| own.cluster()["members"][name]["status"].clone()), ["healthy"; 2]);
    own.set(&cluster(pair)).apply();
    assert_eq!(own.etcdctl(4, "get kept --print-value-only"), "yes");
}

fn a_new_ca_comes_in_three_passes_and_survives_kills() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let config = |name: &str, more: &str| {
        pki("old", &THREE, "", "")
            + &pki("new", &THREE, "", "")
            + &cluster(&format!("pki_yaml = flexkube_pki.{name}.state_yaml\n{more}\n{}", members(&THREE)))
    };
    tf.set(&config("old", "")).apply();
    let (old, new) = (client_of(&tf, "old"), client_of(&tf, "new"));
    let both = |login: &Credentials| Credentials { ca: format!("{}{}", old.ca, new.ca), ..login.clone() };
    let load = Load::start(&[both(&old), both(&new)], &THREE);
    tf.set(&config("new", "")).has_changes().says(&["trusting 2 CAs", "Fewest failures tolerated on the way: 0."]);
    let files = |name: &str| THREE.map(|host| read(lab.path(host, &format!("/etc/flexkube/etcd/m{host}/{name}"))));
    let old_leaves = files("peer.crt");
    // One kill in each pass: the members trust both CAs, get new certificates, and trust only the new CA.
    tf.apply_until(&["restart m", "/stop took"]).kill();
    load.await_a_write();
    kill_once(&tf, "PUT ", || files("peer.crt") != old_leaves);
    load.await_a_write();
    kill_once(&tf, "/start took", || files("ca.crt").contains(&new.ca));
    load.await_a_write();
    tf.apply();
    assert!(THREE.iter().all(|&host| !both(&old).is_admitted(&lab, host) && new.is_admitted(&lab, host)));

    let keep_old = "extra_ca_certificates = [flexkube_pki.old.state[0].etcd[0].ca[0].x509_certificate]";
    tf.set(&config("new", keep_old)).run("apply -auto-approve -replace=flexkube_pki.new").exits(0);
    tf.has_no_changes();
    let newest = client_of(&tf, "new");
    assert!(
        Credentials { ca: newest.ca.clone(), ..old }.is_admitted(&lab, 1)
            && !Credentials { ca: newest.ca.clone(), ..new }.is_admitted(&lab, 1)
    );
    tf.set(&config("new", "")).apply_only();
    assert!(!Credentials { ca: newest.ca.clone(), ..client_of(&tf, "old") }.is_admitted(&lab, 1));
    load.verify(&newest, &THREE);
}

fn a_new_ca_waits_for_member_resources() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(
        &(pki("main", &THREE, "", "")
            + &cluster(&format!("pki_yaml = flexkube_pki.main.state_yaml\n{}", members(&[1, 2])))
            + &member_resource(3)),
    )
    .apply();
    let (old, load) = (client_of(&tf, "main"), tf.load(&THREE));
    tf.run("apply -auto-approve -replace=flexkube_pki.main")
        .exits(0)
        .says(&["The change of CA is not finished", "waits for m3"]);
    assert!(THREE.iter().all(|&host| tf.credentials().is_admitted(&lab, host)), "the outputs work meanwhile");
    assert!(old.is_admitted(&lab, 1), "m1 keeps its certificates until m3 trusts the new CA");
    tf.has_changes().says(&["Steps for"]);
    tf.apply();
    let new = client_of(&tf, "main");
    assert!(THREE.iter().all(|&host| !Credentials { ca: new.ca.clone(), ..old.clone() }.is_admitted(&lab, host)));
    load.verify(&new, &THREE);
}

fn a_member_resource_gets_a_new_ca_with_auth_on() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let body = format!("pki_yaml = flexkube_pki.main.state_yaml\nauth_enabled = true\n{}", members(&[1]));
    tf.set(&(pki("main", &[1, 2], "", "") + &cluster(&body) + &member_resource(2))).apply();
    tf.run("apply -auto-approve -replace=flexkube_pki.main").exits(0);
    tf.apply();
    let new = client_of(&tf, "main");
    assert!([1, 2].iter().all(|&host| new.is_admitted(&lab, host)));
}

fn keys_from_openssl_work_however_they_were_saved() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let leaf = |name: &str, key: &str, host, usages: &str| {
        format!(
            "openssl {key} >{name}.key
             openssl req -x509 -new -key {name}.key -subj /CN={name} -CA ca.crt -CAkey ca.key -days 90 -addext basicConstraints=CA:FALSE \
               -addext subjectAltName=IP:{} -addext extendedKeyUsage={usages} >{name}.crt; cat ca.crt >>{name}.crt\n",
            ip(host)
        )
    };
    shell(&format!(
        "cd '{}'; openssl req -x509 -newkey rsa:2048 -noenc -keyout root.key -subj /CN=root-ca -days 900 >root.crt
         openssl ecparam -genkey -name secp384r1 >ca.key; openssl req -x509 -new -key ca.key -subj /O=a/OU=b/OU=c/CN=ca -CA root.crt -CAkey root.key -days 900 >ca.crt
         cat root.crt ca.crt >bundle.crt\n{}{}{}",
        tf.directory.display(),
        leaf("a", "genpkey -algorithm ed25519", 1, "serverAuth,clientAuth"),
        leaf("b", "genrsa -traditional 2048", 2, "serverAuth,clientAuth"),
        leaf("c", "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256", 2, "serverAuth"),
    ));
    let own = |peer: &str, server: &str| {
        format!(
            "peer_certificate = file(\"{peer}.crt\")\npeer_key = file(\"{peer}.key\")\nserver_certificate = file(\"{server}.crt\")\nserver_key = file(\"{server}.key\")"
        )
    };
    let blocks = [
        crate::lab::terraform::member("m1", 1, &own("a", "a")),
        crate::lab::terraform::member("m2", 2, &own("b", "c")),
        members(&[3]),
    ]
    .concat();
    tf.set(&cluster(&format!("ca_certificate = file(\"bundle.crt\")\nca_private_key = file(\"ca.key\")\n{blocks}")))
        .apply()
        .says(&["server certificate of m2 lacks the usage clientAuth"]);
    assert_eq!(tf.member_names(1), ["m1", "m2", "m3"]);
    let (runs, access) = (lab.runs(&THREE), tf.cluster()["access"].clone());
    for name in ["bundle.crt", "ca.key", "a.crt", "a.key", "b.crt", "b.key", "id"] {
        let (path, around) = (tf.directory.join(name), if name == "id" { "" } else { "saved by hand\n" });
        write(&path, format!("\u{feff}{around}  {}", read(&path).trim_end().replace('\n', "\r\n  ")));
    }
    tf.has_changes().never_says("Steps for");
    tf.apply();
    assert_eq!(lab.runs(&THREE), runs);
    assert_ne!(tf.cluster()["access"], access, "the SSH key's text is part of it");
    tf.set(&cluster(&format!(
        "ca_certificate = file(\"bundle.crt\")\nrenew_threshold = \"2400h\"\n{blocks}{}",
        members(&[4])
    )))
    .refuses(&["m4 has no peer_certificate", "ca_private_key"]);
}

fn certificates_from_the_tls_provider_work() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let tls = r#"
        resource "tls_private_key" "all" {
          for_each    = { ca = "RSA", peer = "ECDSA", server = "ED25519" }
          algorithm   = each.value
          ecdsa_curve = "P256"
        }
        resource "tls_self_signed_cert" "ca" {
          private_key_pem       = tls_private_key.all["ca"].private_key_pem
          is_ca_certificate     = true
          validity_period_hours = 9000
          allowed_uses          = ["cert_signing"]
          subject { common_name = "Büro CA" }
        }
        resource "tls_cert_request" "m1" {
          for_each        = toset(["peer", "server"])
          private_key_pem = tls_private_key.all[each.key].private_key_pem
          ip_addresses    = ["10.77.0.11"]
          subject { common_name = "m1" }
        }
        resource "tls_locally_signed_cert" "m1" {
          for_each              = toset(["peer", "server"])
          cert_request_pem      = tls_cert_request.m1[each.key].cert_request_pem
          ca_cert_pem           = tls_self_signed_cert.ca.cert_pem
          ca_private_key_pem    = tls_private_key.all["ca"].private_key_pem
          validity_period_hours = 9000
          allowed_uses          = ["digital_signature", "server_auth", "client_auth"]
        }
    "#;
    let own = ["peer", "server"].map(|side| {
        format!("{side}_certificate = tls_locally_signed_cert.m1[{side:?}].cert_pem\n{side}_key = tls_private_key.all[{side:?}].private_key_pem\n")
    });
    let ca = "ca_certificate = tls_self_signed_cert.ca.cert_pem\nca_private_key = tls_private_key.all[\"ca\"].private_key_pem_pkcs8\n";
    tf.set(&(cluster(&[ca, &crate::lab::terraform::member("m1", 1, &own.concat()), &members(&[2])].concat()) + tls))
        .apply();
    assert_eq!(tf.member_names(1), ["m1", "m2"]);
}
