//! Write-only arguments and the ephemeral resource, also on a Terraform that has neither.

use crate::lab::load::Credentials;
use crate::lab::secrets::{Secret, cluster_with_keys_on_hosts, cluster_without_secrets, found_in, keys_in};
use crate::lab::terraform::{Said, Terraform, cluster, members};
use crate::lab::{Lab, ip, provider, read, shell};
use std::collections::BTreeSet;

crate::tests![
    a_write_only_ca_key_is_stored_nowhere,
    a_write_only_ca_key_is_not_stored_on_the_hosts_either,
    the_key_of_the_built_in_ca_cannot_be_write_only,
    a_write_only_ca_key_is_used_when_its_version_changes,
    a_write_only_password_changes_with_its_version,
    ephemeral_credentials_log_in,
    a_certificate_is_issued_with_the_key_on_the_hosts,
    the_oldest_terraform_keeps_keys_on_hosts_and_refuses_what_it_lacks,
];

/// Writes `ca.crt` and `ca.key`.
pub fn make_ca(tf: &Terraform) -> BTreeSet<Secret> {
    shell(&format!(
        "cd '{}'; openssl ecparam -name prime256v1 -genkey -noout -out ca.key; openssl req -x509 -key ca.key -subj /CN=ca -days 3650 -out ca.crt",
        tf.directory.display()
    ));
    keys_in(&read(tf.directory.join("ca.key")))
}

fn ca_key_is_stored_nowhere(cluster: fn(&str) -> String) {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let ca_key = make_ca(&tf);
    let with_key = tf.clone().with_env("TF_VAR_key", read(tf.directory.join("ca.key")));
    let config = |hosts| {
        let arguments = "auth_enabled = true\nca_certificate = file(\"ca.crt\")\nca_private_key_wo = var.key\n";
        cluster(&(arguments.to_owned() + &members(hosts))) + "variable \"key\" {\nephemeral = true\ndefault = null\n}"
    };
    let stored = [&[1][..], &[1, 2]].map(|hosts| with_key.set(&config(hosts)).apply_and_collect()).concat();
    assert_eq!(found_in(&stored, &ca_key), BTreeSet::new());
    assert!(lab.keys_on(1).is_disjoint(&ca_key) && lab.keys_on(2).is_disjoint(&ca_key));

    with_key.has_no_changes();
    tf.has_no_changes();
    Said::of(&mut tf.cli("status --ssh-key id")).exits(0);
    lab.docker(2, "rm -f etcd-m2");
    tf.apply();
    let login = tf.issued_credentials();
    login.etcdctl(lab.file(""), &login.url(2), "user list").exits(0).says(&["root"]);
    tf.destroy();
    assert_eq!((lab.containers(1), lab.keys_on(1)), (vec![], BTreeSet::new()));
}

fn a_write_only_ca_key_is_stored_nowhere() {
    ca_key_is_stored_nowhere(cluster_without_secrets);
}

fn a_write_only_ca_key_is_not_stored_on_the_hosts_either() {
    ca_key_is_stored_nowhere(cluster_with_keys_on_hosts);
}

fn the_key_of_the_built_in_ca_cannot_be_write_only() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster_with_keys_on_hosts(&members(&[1]))).apply_only();
    let key_file: serde_json::Value =
        serde_json::from_str(&read(lab.path(1, "/etc/flexkube/etcd/keys@m1/keys.json"))).unwrap();
    let argument = format!("ca_private_key_wo = {}\n", key_file["keys"]["cas"][0]["identity"]["key"]);
    tf.set(&cluster_with_keys_on_hosts(&(argument + &members(&[1])))).refuses(&["Give ca_certificate too"]);
}

/// A key that does not fit the CA shows that the apply has read it.
fn a_write_only_ca_key_is_used_when_its_version_changes() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    make_ca(&tf);
    let config = |version: u8| {
        let ca = format!(
            "ca_certificate = file(\"ca.crt\")\nca_private_key_wo = file(\"ca.key\")\nca_private_key_wo_version = {version}\n"
        );
        cluster_without_secrets(&(ca + &members(&[1])))
    };
    tf.set(&config(1)).apply();
    let runs = lab.runs(&[1]);
    tf.set(&config(2)).has_changes().says(&["1 to change"]);
    tf.apply();
    assert_eq!(lab.runs(&[1]), runs);
    tf.shell("openssl ecparam -name prime256v1 -genkey -noout -out ca.key");
    tf.set(&config(3)).refuses(&["ca_private_key_wo"]);
}

fn user(arguments: &str) -> String {
    format!(
        "resource \"flexkube_etcd_user\" \"app\" {{\ncluster = flexkube_etcd_cluster.main.access\nname = \"app\"\n{arguments}\n}}\n"
    )
}

fn a_write_only_password_changes_with_its_version() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |password: &str, version: u8| {
        cluster(&format!("auth_enabled = true\n{}", members(&[1])))
            + &user(&format!("password_wo = {password:?}\npassword_wo_version = {version}"))
    };
    let works = |password: &str| {
        let login = tf.credentials();
        login.etcdctl(lab.file(""), &login.url(1), &format!("--user app:{password} user get app")).code == 0
    };
    tf.set(&config("first", 1)).apply();
    tf.set(&config("second", 1)).has_no_changes();
    assert_eq!(["first", "second"].map(works), [true, false]);
    tf.set(&config("second", 2)).apply();
    assert_eq!(["first", "second"].map(works), [false, true]);
}

fn ephemeral_credentials_log_in() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let client = r#"
        ephemeral "flexkube_etcd_credentials" "admin" {
            cluster = flexkube_etcd_cluster.main.access
            validity_duration = "10m"
        }
        resource "terraform_data" "client" {
            provisioner "local-exec" {
                command = "for name in CA CERTIFICATE KEY ENDPOINTS; do printenv $name >$name; done"
                environment = {
                    CA = ephemeral.flexkube_etcd_credentials.admin.ca_certificate
                    CERTIFICATE = ephemeral.flexkube_etcd_credentials.admin.certificate
                    KEY = ephemeral.flexkube_etcd_credentials.admin.key
                    ENDPOINTS = join(",", ephemeral.flexkube_etcd_credentials.admin.endpoints)
                }
            }
        }"#;
    let stored = tf
        .set(&(cluster_with_keys_on_hosts(&format!("auth_enabled = true\n{}", members(&[1]))) + client))
        .apply_and_collect();
    let [ca, certificate, key, endpoints] =
        ["CA", "CERTIFICATE", "KEY", "ENDPOINTS"].map(|name| read(tf.directory.join(name)));
    assert_eq!(found_in(&stored, &keys_in(&key)), BTreeSet::new());
    Credentials { ca, certificate, key }.etcdctl(lab.file(""), endpoints.trim(), "user list").exits(0).says(&["root"]);
    let is_valid_in =
        |seconds| Said::of(tf.tool("openssl").args(["x509", "-in", "CERTIFICATE", "-checkend", seconds])).code == 0;
    assert_eq!(["0", "601"].map(is_valid_in), [true, false]);
}

fn a_certificate_is_issued_with_the_key_on_the_hosts() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    shell(&format!(
        "cd '{}'; openssl req -newkey rsa:2048 -nodes -subj /CN=app -keyout app.key -out app.csr",
        tf.directory.display()
    ));
    let main = cluster_with_keys_on_hosts(&members(&[1]));
    let certificate = "resource \"flexkube_etcd_certificate\" \"app\" {\ncluster = flexkube_etcd_cluster.main.access\ncommon_name = \"app\"\ncertificate_request = file(\"app.csr\")\n}";
    tf.set(&main).apply_only();
    let without_request = certificate.replace("certificate_request = file(\"app.csr\")", "");
    tf.set(&(main.clone() + &without_request)).has_changes().says(&["private key will be stored in the state"]);
    tf.set(&(main.clone() + certificate)).apply().never_says("private key will be stored");
    let output = |name: &str| tf.resource("flexkube_etcd_certificate.app")[name].as_str().unwrap().to_owned();
    let login = Credentials {
        ca: output("ca_certificate"),
        certificate: output("certificate"),
        key: read(tf.directory.join("app.key")),
    };
    assert!(login.is_admitted(&lab, 1));
    assert_eq!(tf.secrets_in_state(&lab.secrets(&[1])), BTreeSet::new());

    tf.set(&main).apply();
    assert!(!login.is_admitted(&lab, 1));
}

/// It takes a provider from its working directory, and knows no `source`.
fn the_oldest_terraform_keeps_keys_on_hosts_and_refuses_what_it_lacks() {
    let lab = Lab::new(2);
    let tf = Terraform { program: "terraform-oldest", ..lab.terraform() }.with_env("TF_CLI_CONFIG_FILE", "/dev/null");
    std::fs::remove_file(tf.directory.join("versions.tf")).unwrap();
    std::os::unix::fs::symlink(provider(), tf.directory.join("terraform-provider-flexkube")).unwrap();
    let config = |hosts| cluster_with_keys_on_hosts(&format!("auth_enabled = true\n{}", members(hosts)));
    tf.set(&(config(&[1]) + &user(""))).run("init -get-plugins=false").exits(0);
    let stored = [&[1][..], &[1, 2]].map(|hosts| tf.set(&(config(hosts) + &user(""))).apply_and_collect()).concat();
    tf.has_no_changes();
    // It saves the provider's block, and so the SSH key's path, but not what file() has read.
    assert_eq!(found_in(&stored, &lab.secrets(&[1, 2])), BTreeSet::new());
    let login = tf.issued_credentials();
    login.etcdctl(lab.file(""), &format!("https://{}:2379", ip(2)), "user list").exits(0).says(&["app"]);

    tf.set(&(config(&[1, 2]) + &user("password_wo = \"secret\"")))
        .refuses(&["password_wo is write-only", "Terraform 1.11"]);
    let ephemeral =
        "ephemeral \"flexkube_etcd_credentials\" \"admin\" {\ncluster = flexkube_etcd_cluster.main.access\n}";
    tf.set(&(config(&[1, 2]) + ephemeral)).refuses(&["Blocks of type \"ephemeral\" are not expected here"]);
    tf.set(&(config(&[1, 2]) + &user(""))).destroy();
}
