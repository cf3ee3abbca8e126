//! Replacing the built-in CA.

use crate::lab::load::Load;
use crate::lab::secrets::{cluster_with_keys_on_hosts, keys_in};
use crate::lab::terraform::{cluster, members};
use crate::lab::{Lab, ip, read, write};

crate::tests![
    a_new_generation_locks_the_old_ca_out,
    clients_of_the_old_ca_can_be_given_time,
    an_import_keeps_the_clients_of_the_old_ca,
    no_time_is_promised_without_the_old_key,
    a_killed_change_goes_on_with_its_ca,
    a_supplied_ca_has_no_generation,
];

const THREE: [usize; 3] = [1, 2, 3];

fn a_new_generation_locks_the_old_ca_out() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |more: &str| cluster(&format!("auth_enabled = true\n{more}\n{}", members(&[1])));
    let peer_key = || keys_in(&read(lab.path(1, "/etc/flexkube/etcd/m1/peer.key")));
    tf.set(&config("")).apply_only();
    let (old, old_key) = (tf.credentials(), peer_key());

    tf.set(&config("ca_generation = 1")).apply().says(&["will get a new CA"]);
    let new = tf.credentials();
    assert!(new.is_admitted(&lab, 1) && peer_key() != old_key && new.key != old.key);
    assert!(!crate::lab::load::Credentials { ca: new.ca.clone(), ..old }.is_admitted(&lab, 1));

    let runs = lab.runs(&[1]);
    tf.set(&config("")).apply();
    assert_eq!((tf.credentials().ca, lab.runs(&[1])), (new.ca, runs));
}

fn clients_of_the_old_ca_can_be_given_time() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let config = |more: &str| cluster_with_keys_on_hosts(&format!("auth_enabled = true\n{more}\n{}", members(&THREE)));
    tf.set(&config("")).apply_only();
    let old = tf.issued_credentials();
    write(tf.directory.join("old.crt"), &old.ca);
    let load = Load::start(std::slice::from_ref(&old), &THREE);

    tf.set(&config(WITH_OLD_CA)).apply();
    assert!(THREE.iter().all(|&host| old.is_admitted(&lab, host)));
    let new = tf.issued_credentials();
    load.verify(&new, &THREE);
    drop(load);

    tf.set(&config("ca_generation = 1")).apply();
    assert!(THREE.iter().all(|&host| new.is_admitted(&lab, host) && !old.is_admitted(&lab, host)));
}

const WITH_OLD_CA: &str = "ca_generation = 1\nextra_ca_certificates = [file(\"old.crt\")]";

fn an_import_keeps_the_clients_of_the_old_ca() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |more: &str| cluster_with_keys_on_hosts(&format!("{more}\n{}", members(&[1])));
    tf.set(&config("")).apply_only();
    let old = tf.issued_credentials();
    write(tf.directory.join("old.crt"), &old.ca);
    tf.set(&config(WITH_OLD_CA)).apply_only();
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();

    tf.run(&format!("import flexkube_etcd_cluster.main {}", ip(1))).exits(0);
    tf.apply();
    assert!(old.is_admitted(&lab, 1));
}

fn no_time_is_promised_without_the_old_key() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |more: &str| cluster_with_keys_on_hosts(&format!("{more}\n{}", members(&[1])));
    tf.set(&config("")).apply_only();
    write(tf.directory.join("old.crt"), &tf.issued_credentials().ca);
    lab.on(1, "rm -r /etc/flexkube/etcd/keys@m1");
    tf.set(&config(WITH_OLD_CA)).has_changes().says(&["cannot sign the new one"]).never_says("keep working");
}

fn a_killed_change_goes_on_with_its_ca() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |generation| {
        cluster_with_keys_on_hosts(&format!("auth_enabled = true\nca_generation = {generation}\n{}", members(&[1])))
    };
    tf.set(&config(1)).apply_only();
    let old = tf.issued_credentials();
    tf.set(&config(2)).apply_until(&["write the certificates of m1", "restart m1"]).kill();
    let (keys, mark) = (lab.ca_keys_on(1), lab.mark());

    tf.apply();
    assert_eq!((keys.len(), lab.started_since(mark)), (2, vec!["m1".to_owned()]));
    assert_eq!(lab.ca_keys_on(1), keys);
    assert!(tf.issued_credentials().is_admitted(&lab, 1) && !old.is_admitted(&lab, 1));
}

fn a_supplied_ca_has_no_generation() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    crate::write_only::make_ca(&tf);
    let supplied =
        "ca_certificate = file(\"ca.crt\")\nca_private_key = file(\"ca.key\")\nca_generation = 1\n".to_owned();
    tf.set(&cluster(&(supplied + &members(&[1])))).run("validate").exits(1).says(&["Invalid ca_generation"]);
}
