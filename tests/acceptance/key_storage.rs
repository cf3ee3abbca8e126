//! `key_storage = "hosts"`.

use crate::lab::load::{Credentials, Load};
use crate::lab::secrets::{cluster_with_keys_on_hosts, cluster_without_secrets, found_in};
use crate::lab::terraform::{SSH, Said, Terraform, cluster, member, member_resource, members};
use crate::lab::{Daemon, Lab, eventually, image, ip, read, systemd};
use std::collections::BTreeSet;

crate::tests![
    terraform_stores_no_secret,
    the_newest_terraform_stores_no_secret,
    opentofu_stores_no_secret,
    keys_move_both_ways_with_no_restart,
    a_move_whose_state_is_not_saved_loses_no_key,
    a_killed_apply_with_an_old_state_leaves_the_key_of_the_new_ca,
    one_host_is_enough_to_rebuild_and_grow,
    an_import_brings_the_ca_back,
    an_import_without_key_files_stores_no_key,
    keys_do_not_move_while_there_is_no_member,
    a_restore_without_any_host_makes_a_new_ca,
    an_emptied_cluster_comes_back_with_a_new_ca,
    etcd_cannot_read_the_ca_key_under_systemd,
    the_supervisor_renews_and_the_next_plan_is_empty,
    arguments_with_secrets_are_refused,
    access_has_no_key_of_a_member,
];

const THREE: [usize; 3] = [1, 2, 3];

fn with_auth(hosts: &[usize]) -> String {
    format!("auth_enabled = true\n{}", members(hosts))
}

#[track_caller]
fn etcdctl(tf: &Terraform, login: &Credentials, host: usize, arguments: &str) -> String {
    login.etcdctl(tf.directory.clone(), &login.url(host), arguments).exits(0).text.trim().to_owned()
}

fn forget_last_apply(tf: &Terraform, state: &str) {
    crate::lab::write(tf.directory.join("terraform.tfstate"), state);
}

fn stores_no_secret(program: &'static str) {
    let lab = Lab::new(3);
    let tf = Terraform { program, ..lab.terraform() }.with_env("TF_VAR_password", "correct horse battery");
    let dependents = r#"
        variable "password" {
            type = string
            ephemeral = true
        }
        resource "flexkube_etcd_user" "app" {
            cluster = flexkube_etcd_cluster.main.access
            name = "app"
            password_wo = var.password
        }
        resource "flexkube_etcd_snapshot" "hourly" {
            cluster = flexkube_etcd_cluster.main.access
            directory = "snapshots"
        }
        data "flexkube_etcd_status" "main" {
            cluster = flexkube_etcd_cluster.main.access
        }
        ephemeral "flexkube_etcd_credentials" "admin" {
            cluster = flexkube_etcd_cluster.main.access
        }"#;
    let config = |hosts| cluster_with_keys_on_hosts(&with_auth(hosts)) + &member_resource(3) + dependents;
    let stored = [&[1][..], &[1, 2]].map(|hosts| tf.set(&config(hosts)).apply_and_collect()).concat();
    tf.has_no_changes();

    let mut secrets = lab.secrets(&THREE);
    // Two keys for each member, the token key, the CA's key, and the two that are on no host.
    assert_eq!(secrets.len(), 10);
    secrets.insert("correct horse battery".into());
    assert_eq!(found_in(&stored, &secrets), BTreeSet::new());
    assert_eq!(THREE.map(|host| lab.ca_keys_on(host).len()), [1; 3]);
    let login = tf.issued_credentials();
    assert_eq!(etcdctl(&tf, &login, 3, "user list"), "app\nroot");

    tf.destroy();
    assert_eq!(THREE.map(|host| lab.keys_on(host).len()), [0; 3]);
}

fn terraform_stores_no_secret() {
    stores_no_secret("terraform");
}

fn the_newest_terraform_stores_no_secret() {
    stores_no_secret("terraform-newest");
}

fn opentofu_stores_no_secret() {
    stores_no_secret("tofu");
}

fn keys_move_both_ways_with_no_restart() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let (in_state, on_hosts) = (cluster(&with_auth(&[1, 2])), cluster_with_keys_on_hosts(&with_auth(&[1, 2])));
    tf.set(&(in_state.clone() + &member_resource(3))).apply_only();
    let (login, runs, load) = (tf.credentials(), lab.runs(&THREE), tf.load(&THREE));

    tf.set(&(on_hosts + &member_resource(3))).apply();
    let (secrets, ca_keys) = (lab.secrets(&THREE), lab.ca_keys_on(3));
    assert_eq!((tf.secrets_in_state(&secrets), ca_keys.len()), (BTreeSet::new(), 1));

    tf.set(&(in_state + &member_resource(3))).apply();
    assert_eq!(tf.secrets_in_state(&secrets), secrets);
    assert!(THREE.iter().all(|&host| lab.keys_on(host).is_disjoint(&ca_keys)));
    assert_eq!((lab.runs(&THREE), tf.credentials().ca), (runs, login.ca));
    load.verify(&tf.credentials(), &THREE);
}

fn a_move_whose_state_is_not_saved_loses_no_key() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster_with_keys_on_hosts(&with_auth(&[1]))).apply_only();
    let (state, ca_keys) = (read(tf.directory.join("terraform.tfstate")), lab.ca_keys_on(1));
    tf.set(&cluster_without_secrets(&with_auth(&[1]))).apply_only();
    forget_last_apply(&tf, &state);

    tf.set(&cluster_with_keys_on_hosts(&with_auth(&[2]))).apply();
    assert_eq!((lab.keys_on(1), lab.ca_keys_on(2)), (BTreeSet::new(), ca_keys));
}

fn a_killed_apply_with_an_old_state_leaves_the_key_of_the_new_ca() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let old_config = cluster_without_secrets(&with_auth(&[1]));
    tf.set(&old_config).apply_only();
    let old_state = read(tf.directory.join("terraform.tfstate"));
    tf.set(&cluster_with_keys_on_hosts(&(with_auth(&[1]) + "\nca_generation = 1"))).apply_only();
    let ca_keys = lab.ca_keys_on(1);

    forget_last_apply(&tf, &old_state);
    tf.set(&old_config).apply_until(&["restart m1"]).kill();
    assert!(!ca_keys.is_empty() && lab.ca_keys_on(1) == ca_keys);
}

fn one_host_is_enough_to_rebuild_and_grow() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&cluster_with_keys_on_hosts(&with_auth(&THREE))).apply_only();
    let login = tf.issued_credentials();
    etcdctl(&tf, &login, 2, "put kept yes");
    [1, 3].into_iter().for_each(|host| lab.power_off(host));

    let restore = "restore {\nid = \"1\"\nfrom_member = \"m2\"\n}\n".to_owned();
    tf.set(&cluster_with_keys_on_hosts(&(restore + &with_auth(&[2, 4])))).apply().never_says("new CA");
    assert_eq!(etcdctl(&tf, &login, 4, "get kept --print-value-only"), "yes");
}

fn an_import_brings_the_ca_back() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |hosts| cluster_with_keys_on_hosts(&format!("ca_generation = 7\n{}", with_auth(hosts)));
    tf.set(&config(&[1])).apply_only();
    let (login, runs) = (tf.issued_credentials(), lab.runs(&[1]));
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();

    tf.run(&format!("import flexkube_etcd_cluster.main {}", ip(1))).exits(0);
    assert_eq!(tf.secrets_in_state(&lab.secrets(&[1])), BTreeSet::new());
    tf.set(&config(&[1, 2])).apply();
    assert_eq!((etcdctl(&tf, &login, 2, "member list").lines().count(), lab.runs(&[1])), (2, runs));
}

fn an_import_without_key_files_stores_no_key() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |more: &str| cluster_with_keys_on_hosts(&format!("{more}\n{}", members(&[1])));
    tf.set(&config("")).apply_only();
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    lab.on(1, "rm -r /etc/flexkube/etcd/keys@m1");

    tf.run(&format!("import flexkube_etcd_cluster.main {}", ip(1))).exits(0);
    assert_eq!(tf.secrets_in_state(&lab.secrets(&[1])), BTreeSet::new());
    tf.set(&config("ca_generation = 1")).apply();
    assert!(tf.issued_credentials().is_admitted(&lab, 1));
}

fn keys_do_not_move_while_there_is_no_member() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let sized = |size: usize| format!("size = {size}\nhosts = [{:?}]", ip(1));
    tf.set(&cluster_with_keys_on_hosts(&sized(1))).apply_only();
    let keys = lab.keys_on(1);
    tf.set(&cluster_without_secrets(&sized(0))).refuses(&["key_storage", "while the cluster has members"]);
    assert_eq!((keys.len(), lab.keys_on(1)), (4, keys));
}

fn a_restore_without_any_host_makes_a_new_ca() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster_with_keys_on_hosts(&with_auth(&[1]))).apply_only();
    let old = tf.issued_credentials();
    etcdctl(&tf, &old, 1, "put kept yes");
    Said::of(&mut tf.cli("snapshot --to saved.db --ssh-key id")).exits(0);
    lab.power_off(1);

    let restore = "restore {\nid = \"1\"\nfrom = \"saved.db\"\n}\n".to_owned();
    tf.set(&cluster_with_keys_on_hosts(&(restore + &with_auth(&[2]))));
    tf.apply().says(&["will get a new CA", "The cluster has a new CA"]);
    assert_eq!(etcdctl(&tf, &tf.issued_credentials(), 2, "get kept --print-value-only"), "yes");
    assert!(!old.is_admitted(&lab, 2));
}

fn an_emptied_cluster_comes_back_with_a_new_ca() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |size: usize| cluster_with_keys_on_hosts(&format!("size = {size}\nhosts = [{:?}]", ip(1)));
    tf.set(&config(1)).apply_only();
    etcdctl(&tf, &tf.issued_credentials(), 1, "put kept yes");
    tf.set(&config(0)).apply().says(&["The key of its CA is deleted"]);
    assert_eq!(lab.keys_on(1), BTreeSet::new());

    tf.set(&config(1)).apply().says(&["The cluster has a new CA"]);
    assert_eq!(etcdctl(&tf, &tf.issued_credentials(), 1, "get kept --print-value-only"), "yes");
}

fn etcd_cannot_read_the_ca_key_under_systemd() {
    let lab = Lab::with_systemd(1);
    let tf = lab.terraform();
    let config = cluster_with_keys_on_hosts(&(systemd::preinstalled(2) + &members(&[1])));
    tf.set(&config.replace(&format!("image = {:?}", image(2)), "")).apply();

    let readable_by = |user: &str| {
        let text = lab.on(
            1,
            &format!(
                "setpriv --reuid {user} --regid nogroup --clear-groups sh -c 'cat /etc/flexkube/etcd/*/* || true'"
            ),
        );
        crate::lab::secrets::keys_in(&text)
    };
    let ca_keys = lab.ca_keys_on(1);
    assert_eq!((ca_keys.len(), readable_by("etcd").len(), readable_by("nobody").len()), (1, 3, 0));
    assert!(readable_by("etcd").is_disjoint(&ca_keys));
}

fn the_supervisor_renews_and_the_next_plan_is_empty() {
    let lab = Lab::new(2);
    let tf = lab.terraform().with_env("FAKETIME_DONT_FAKE_MONOTONIC", 1).with_env("FAKETIME_FMT", "%s");
    let lifetime = "validity_duration = \"365d\"\nrenew_threshold = \"8759h59m30s\"\n".to_owned();
    tf.set(&(cluster_with_keys_on_hosts(&(lifetime + &with_auth(&[1]))) + &member_resource(2))).apply_only();
    let paths = [(1, "peer"), (1, "server"), (2, "peer"), (2, "server")]
        .map(|(host, name)| lab.path(host, &format!("/etc/flexkube/etcd/m{host}/{name}.crt")));
    let certificates = || paths.each_ref().map(read);
    let (before, runs, login) = (certificates(), lab.runs(&[1, 2]), tf.issued_credentials());
    let load = Load::start(std::slice::from_ref(&login), &[1, 2]);

    let supervisor =
        Daemon::start(&tf.cli("supervise --interval 1s --ssh-key id"), &tf.directory.join("supervisor.log"));
    // Docker removes a file just before it links the new one.
    let is_renewed = |(path, old): (_, &String)| std::fs::read_to_string(path).is_ok_and(|new| new != *old);
    eventually("the renewal", || paths.iter().zip(&before).all(is_renewed));
    supervisor.signal(nix::sys::signal::Signal::SIGTERM);
    eventually("the supervisor to stop", || read(tf.directory.join("supervisor.log")).contains("stopped"));

    // The renewed certificates are soon due too, so the plan's clock stands at the renewal.
    let written = |host| lab.on(host, &format!("stat -c %Y /etc/flexkube/etcd/m{host}/peer.crt"));
    let renewal = written(1).min(written(2));
    Said::of(tf.tool("faketime").args(["-f", &renewal, "terraform", "plan", "-detailed-exitcode"])).exits(0);

    // A plan that knew only the state's certificates would write those again.
    let calm = cluster_with_keys_on_hosts(&with_auth(&[1])) + &member_resource(2);
    let renewed = certificates();
    tf.set(&calm).has_changes().never_says("write the certificates");
    tf.apply();
    assert_eq!((certificates(), lab.runs(&[1, 2])), (renewed, runs));
    load.verify(&login, &[1, 2]);
}

fn arguments_with_secrets_are_refused() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let with = |argument: &str| cluster_with_keys_on_hosts(&format!("{argument}\n{}", members(&[1])));
    let from_s3 = "restore {\nid = \"1\"\nfrom = \"s3://b/k\"\ns3 {\naccess_key = \"a\"\nsecret_key = \"s\"\n}\n}";
    let in_member = |argument: &str| cluster_with_keys_on_hosts(&member("m1", 1, argument));
    for (config, attribute, alternative) in [
        (with("client_cns = [\"app\"]"), "client_cns", "flexkube_etcd_credentials"),
        (with("ca_private_key = \"key\""), "ca_private_key", "ca_private_key_wo"),
        (with("pki_yaml = \"etcd: {}\""), "pki_yaml", "ca_private_key_wo"),
        (with(from_s3), "restore[0].s3[0].secret_key", "AWS_SECRET_ACCESS_KEY"),
        (with("").replace("ssh {}", SSH), "ssh[0].private_key", "the provider's ssh block"),
        (in_member("peer_key = \"key\""), "member[0].peer_key", "Let the cluster issue"),
        (in_member("host {\nssh {\npassword = \"x\"\n}\n}"), "member[0].host[0].ssh[0].password", "ssh block"),
        (in_member("extra_mount {\nsource = \"/etc\"\ntarget = \"/host\"\n}"), "key_storage", "Mount only"),
    ] {
        tf.set(&config).run("validate").exits(1).says(&[&format!("Invalid {attribute}"), alternative]);
    }
}

fn access_has_no_key_of_a_member() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let files = ["peer", "server"].map(|name| read(lab.path(1, &format!("/etc/flexkube/etcd/m1/{name}.key"))));
    let keys = crate::lab::secrets::keys_in(&files.concat());
    assert_eq!(found_in(tf.cluster()["access"].to_string().as_bytes(), &keys), BTreeSet::new());

    // The cluster's own state still has them, and puts them back.
    lab.on(1, "rm /etc/flexkube/etcd/m1/*.key");
    tf.apply();
    assert!(keys.len() == 2 && lab.keys_on(1).is_superset(&keys));
}
