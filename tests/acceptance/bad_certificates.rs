//! A certificate that does not work reaches no member, or one at most, and an apply repairs those that have one.

use crate::lab::load::{Credentials, Load};
use crate::lab::terraform::{SSH, Terraform, cluster, member, members};
use crate::lab::{Lab, image, ip, read, shell, write};

crate::tests![
    certificates_from_a_clock_that_is_ahead_are_not_written,
    names_that_the_ca_excludes_are_left_out,
    the_pki_leaves_out_names_that_its_ca_excludes,
    an_address_that_the_ca_excludes_is_refused,
    a_certificate_that_peers_reject_is_not_written,
    a_certificate_that_the_member_cannot_serve_is_taken_back,
    certificates_that_are_not_valid_yet_are_replaced,
    a_state_from_a_clock_that_was_ahead_gets_new_certificates,
    a_full_disk_leaves_the_old_certificates_whole,
    members_whose_mounted_files_were_replaced_are_recreated_in_turn;
    slow:
    certificates_that_only_etcd_finds_wrong_are_replaced,
    members_whose_mounted_files_were_overwritten_are_recreated_in_turn,
];

const THREE: [usize; 3] = [1, 2, 3];
const OWN_CA: &str = "ca_certificate = file(\"ca.crt\")\nca_private_key = file(\"ca.key\")\n";
const CONSTRAINED: &str = "-addext 'nameConstraints=critical,permitted;DNS:lab,permitted;IP:10.77.0.0/255.255.255.0'";
const ECDSA: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";

/// Only the provider reads the time through libc. Terraform and the hosts keep the true one.
fn three_hours_ahead(tf: &Terraform) -> Terraform {
    let library = shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
    tf.clone().with_env("LD_PRELOAD", library).with_env("FAKETIME", "+3h").with_env("FAKETIME_DONT_FAKE_MONOTONIC", 1)
}

fn make_ca(tf: &Terraform, options: &str) {
    let request = "openssl req -x509 -newkey rsa:2048 -noenc -days 900 -subj /CN=ca -keyout ca.key";
    shell(&format!("cd '{}'; {request} {options} >ca.crt", tf.directory.display()));
}

/// Makes `<name>.crt` and `<name>.key`, valid for all of the first three hosts. `openssl` is the command to run.
fn make_leaf(tf: &Terraform, name: &str, openssl: &str, options: &str) {
    let addresses = THREE.map(|host| format!("IP:{}", ip(host))).join(",");
    shell(&format!(
        "cd '{}'; {openssl} req -x509 {options} -noenc -days 400 -subj /CN={name} -CA ca.crt -CAkey ca.key -keyout {name}.key \
         -addext basicConstraints=CA:FALSE -addext subjectAltName={addresses} >{name}.crt",
        tf.directory.display()
    ));
}

fn three_members_with(leaf: &str, more: &str) -> String {
    let files = ["peer", "server"]
        .map(|side| format!("{side}_certificate = file(\"{leaf}.crt\")\n{side}_key = file(\"{leaf}.key\")\n"));
    cluster(&format!(
        "{OWN_CA}{more}\n{}",
        THREE.map(|host| member(&format!("m{host}"), host, &files.concat())).concat()
    ))
}

fn certificate_files(lab: &Lab, hosts: &[usize]) -> Vec<String> {
    hosts.iter().map(|&host| lab.on(host, "sha256sum /etc/flexkube/etcd/*/*.{crt,key}")).collect()
}

/// Connections that stand outlive their certificates, so only a restart shows whether those work.
fn restart_all(lab: &Lab) {
    THREE.iter().for_each(|&host| drop(lab.docker(host, &format!("restart -t 0 etcd-m{host}"))));
}

#[track_caller]
fn serves_after_a_restart(lab: &Lab, tf: &Terraform, load: &Load) {
    load.allowing_down(3, || restart_all(lab));
    load.verify(&tf.credentials(), &THREE);
}

fn certificates_from_a_clock_that_is_ahead_are_not_written() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let before = certificate_files(&lab, &[1]);
    tf.set(&cluster(&(members(&[1]) + "extra_sans = [\"etcd.example\"]")));
    three_hours_ahead(&tf).refuses(&["clock"]);
    assert_eq!(certificate_files(&lab, &[1]), before);
}

fn names_that_the_ca_excludes_are_left_out() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    make_ca(&tf, CONSTRAINED);
    tf.set(&cluster(&(members(&THREE) + OWN_CA))).apply();
    serves_after_a_restart(&lab, &tf, &tf.load(&THREE));
}

fn the_pki_leaves_out_names_that_its_ca_excludes() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    make_ca(&tf, CONSTRAINED);
    let pki = "resource \"flexkube_pki\" \"main\" {\ncertificate {\nalgorithm = \"ECDSA\"\n}\netcd {\n\
               peers = { m1 = \"10.77.0.11\" }\nca {\nx509_certificate = file(\"ca.crt\")\nprivate_key = file(\"ca.key\")\n}\n}\n}\n";
    tf.set(&(cluster(&(members(&[1]) + "pki_yaml = flexkube_pki.main.state_yaml")) + pki)).apply();
    tf.etcdctl(1, "put a b");
}

fn an_address_that_the_ca_excludes_is_refused() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    make_ca(&tf, CONSTRAINED);
    tf.set(&cluster(&(members(&[1]) + OWN_CA + "extra_sans = [\"etcd.example\"]")));
    tf.run("plan").exits(1).says(&["name constraints", "etcd.example"]);
}

fn good_cluster(lab: &Lab, more: &str) -> Terraform {
    let tf = lab.terraform();
    make_ca(&tf, "");
    make_leaf(&tf, "good", "openssl", ECDSA);
    tf.set(&three_members_with("good", more)).apply_only();
    tf
}

/// Go has refused SHA-1 signatures since 1.18, and the provider's own checks do not know that.
fn make_sha1_leaf(tf: &Terraform) {
    make_leaf(tf, "bad", "openssl", &format!("{ECDSA} -sha1"));
}

fn a_certificate_that_peers_reject_is_not_written() {
    let lab = Lab::new(3);
    let tf = good_cluster(&lab, "");
    let before = certificate_files(&lab, &THREE);
    make_sha1_leaf(&tf);
    tf.set(&three_members_with("bad", "")).run("apply -auto-approve").exits(1);
    assert_eq!(certificate_files(&lab, &THREE), before);
}

fn a_certificate_that_the_member_cannot_serve_is_taken_back() {
    let lab = Lab::new(3);
    // Peers accept an RSA certificate from a client, but no server can use one with these settings.
    let ecdsa_only =
        "extra_args = { tls-max-version = \"TLS1.2\", cipher-suites = \"TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256\" }";
    let tf = good_cluster(&lab, ecdsa_only);
    let (before, load) = (certificate_files(&lab, &THREE), tf.load(&THREE));
    make_leaf(&tf, "bad", "openssl", "-newkey rsa:2048");
    tf.set(&three_members_with("bad", ecdsa_only)).run("apply -auto-approve").exits(1);
    assert_eq!(certificate_files(&lab, &THREE), before);
    serves_after_a_restart(&lab, &tf, &load);
}

/// Puts `bad` on every host, as an apply of the first release would have, and lets the cluster die of it.
fn is_repaired_after_dying_of_a_bad_leaf(lab: &Lab, tf: &Terraform) {
    let load = tf.load(&THREE);
    for (host, side) in THREE.into_iter().flat_map(|host| [(host, "peer"), (host, "server")]) {
        for kind in ["crt", "key"] {
            let path = lab.path(host, &format!("/etc/flexkube/etcd/m{host}/{side}.{kind}"));
            write(path, read(tf.directory.join(format!("bad.{kind}"))));
        }
    }
    load.allowing_down(3, || restart_all(lab));
    tf.apply();
    load.verify(&tf.credentials(), &THREE);
}

fn certificates_that_are_not_valid_yet_are_replaced() {
    let lab = Lab::new(3);
    let tf = good_cluster(&lab, "");
    make_leaf(&tf, "bad", "faketime -f +3h openssl", ECDSA);
    is_repaired_after_dying_of_a_bad_leaf(&lab, &tf);
}

fn certificates_that_only_etcd_finds_wrong_are_replaced() {
    let lab = Lab::new(3);
    let tf = good_cluster(&lab, "");
    make_sha1_leaf(&tf);
    is_repaired_after_dying_of_a_bad_leaf(&lab, &tf);
}

fn a_state_from_a_clock_that_was_ahead_gets_new_certificates() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let pki = "resource \"flexkube_pki\" \"main\" {\ncertificate {\nalgorithm = \"ECDSA\"\n}\n\
               etcd {\npeers = { m1 = \"10.77.0.11\" }\nclient_cns = [\"root\"]\n}\n}\n";
    three_hours_ahead(tf.set(pki)).apply_only();
    tf.set(&(cluster(&(members(&[1]) + "pki_yaml = flexkube_pki.main.state_yaml")) + pki)).apply();
    tf.etcdctl(1, "put a b");
}

fn a_full_disk_leaves_the_old_certificates_whole() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.on(1, "mkdir /etc/flexkube; mount -t tmpfs -o size=256k tmpfs /etc/flexkube");
    tf.set(&cluster(&members(&[1]))).apply_only();
    let before = certificate_files(&lab, &[1]);
    lab.on(1, "cat /dev/zero >/etc/flexkube/filler || true");
    // So many names make the certificates larger than the blocks that the old ones have.
    tf.set(&cluster(&(members(&[1]) + "extra_sans = [for n in range(300) : \"client-${n}.etcd.example\"]")));
    tf.refuses(&["no space left"]);
    assert_eq!(certificate_files(&lab, &[1]), before);
    lab.on(1, "rm /etc/flexkube/filler");
    tf.apply();
}

/// Imports three members that each mount their certificate files one by one, and runs `damage` on every host.
fn are_recreated_in_turn(damage: &str) {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    make_ca(&tf, "");
    make_leaf(&tf, "etcd", "openssl", ECDSA);
    let (names, file) = (["ca.crt", "etcd.crt", "etcd.key"], |name: &str| read(tf.directory.join(name)));
    let mounts = names.map(|name| format!("-v /etc/pki/{name}:/{name} ")).concat();
    let tls = ["", "peer-"].map(|side| {
        format!("--{side}client-cert-auth --{side}trusted-ca-file=/ca.crt --{side}cert-file=/etcd.crt --{side}key-file=/etcd.key ")
    });
    let initial = THREE.map(|host| format!("m{host}=https://{}:2380", ip(host))).join(",");
    for host in THREE {
        names.iter().for_each(|name| write(lab.path(host, &format!("/etc/pki/{name}")), file(name)));
        let (client, peer) = (format!("https://{}:2379", ip(host)), format!("https://{}:2380", ip(host)));
        lab.docker(host, &format!(
            "run -d --name store --network host -v /var/lib/store:/store {mounts} {} /usr/local/bin/etcd --name=m{host} \
             --data-dir=/store --initial-cluster={initial} --initial-advertise-peer-urls={peer} --listen-peer-urls={peer} \
             --advertise-client-urls={client} --listen-client-urls={client} {}",
            image(2),
            tls.concat()
        ));
    }
    let client = Credentials { ca: file("ca.crt"), certificate: file("etcd.crt"), key: file("etcd.key") };
    let load = Load::start(std::slice::from_ref(&client), &THREE);
    load.verify(&client, &THREE);
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.set(&cluster(&members(&THREE))).run("import flexkube_etcd_cluster.main 10.77.0.11").exits(0);
    tf.apply_only();
    THREE.iter().for_each(|&host| drop(lab.on(host, damage)));
    tf.apply();
    load.verify(&client, &THREE);
    assert!(THREE.iter().all(|&host| read(lab.path(host, "/etc/pki/etcd.crt")) == client.certificate));
}

fn members_whose_mounted_files_were_replaced_are_recreated_in_turn() {
    are_recreated_in_turn("rm /etc/pki/etcd.crt; echo junk >/etc/pki/etcd.crt");
}

fn members_whose_mounted_files_were_overwritten_are_recreated_in_turn() {
    are_recreated_in_turn("echo junk >/etc/pki/etcd.crt");
}
