//! Client certificates, their revocation, and what tells clients how to connect.

use crate::lab::load::Credentials;
use crate::lab::terraform::{Said, Terraform, cluster, member_resource, members};
use crate::lab::{Lab, etcd_tool, read, shell};
use serde_json::json;
use std::os::unix::fs::PermissionsExt;

crate::tests![
    a_destroyed_certificate_is_rejected_by_the_members_of_every_resource,
    a_revocation_is_finished_after_a_kill_and_outlives_its_file,
    a_certificate_is_issued_for_a_request,
    a_renewal_keeps_the_key_and_both_certificates_are_revoked,
    tainting_a_certificate_revokes_its_earlier_renewals,
    a_new_ca_does_not_certify_the_old_key,
    a_certificate_that_moves_to_another_cluster_is_revoked_as_the_plan_advises,
    the_plan_warns_of_auth_that_is_off_and_of_clients_locked_out_or_left_in,
    etcdctl_works_with_the_credentials_command_and_every_endpoint,
];

fn certificate(name: &str, more: &str) -> String {
    format!(
        "resource \"flexkube_etcd_certificate\" {name:?} {{\ncluster = flexkube_etcd_cluster.main.access\ncommon_name = {name:?}\n{more}\n}}\n"
    )
}

fn login(tf: &Terraform, name: &str) -> Credentials {
    let issued = tf.resource(&format!("flexkube_etcd_certificate.{name}"));
    let text = |name: &str| issued[name].as_str().unwrap_or_default().to_owned();
    Credentials { ca: text("ca_certificate"), certificate: text("certificate"), key: text("key") }
}

fn a_destroyed_certificate_is_rejected_by_the_members_of_every_resource() {
    let (lab, hosts) = (Lab::new(3), [1, 2, 3]);
    let tf = lab.terraform();
    let config = |names: &[&str]| {
        cluster(&members(&[1, 2]))
            + &member_resource(3)
            + &names.iter().map(|name| certificate(name, "")).collect::<String>()
    };
    tf.set(&config(&["a", "b", "c"])).apply_only();
    let (load, logins) = (tf.load(&hosts), ["a", "b", "c"].map(|name| login(&tf, name)));
    let admitted =
        || logins.each_ref().map(|login| hosts.iter().filter(|&&host| login.is_admitted(&lab, host)).count());
    assert_eq!(admitted(), [3, 3, 3]);
    tf.set(&config(&["b", "c"])).apply();
    assert_eq!(admitted(), [0, 3, 3]);
    let runs = lab.runs(&hosts);
    tf.set(&config(&["c"])).apply_only();
    assert_eq!((admitted(), lab.runs(&hosts)), ([0, 0, 3], runs));
    load.verify(&tf.credentials(), &hosts);
}

fn a_revocation_is_finished_after_a_kill_and_outlives_its_file() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1])) + &certificate("a", ""))).apply_only();
    let revoked = login(&tf, "a");
    tf.set(&cluster(&members(&[1]))).apply_until(&["restart m1", "/stop took"]).kill();
    tf.apply();
    assert!(!revoked.is_admitted(&lab, 1));
    lab.on(1, "rm /etc/flexkube/etcd/m1/revoked.crl");
    tf.apply();
    assert!(!revoked.is_admitted(&lab, 1) && tf.credentials().is_admitted(&lab, 1));
    lab.on(1, "openssl crl -inform DER -in /etc/flexkube/etcd/m1/revoked.crl -noout -text | grep 'Serial Number'");
}

fn a_certificate_is_issued_for_a_request() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let request =
        "openssl req -new -newkey rsa:2048 -noenc -keyout a.key -subj /CN=root -addext basicConstraints=CA:TRUE";
    shell(&format!("cd '{}'; {request} | sed 's/$/\\r/' >a.csr", tf.directory.display()));
    let config =
        |file: &str| cluster(&members(&[1])) + &certificate("a", &format!("certificate_request = file({file:?})"));
    tf.set(&config("a.key")).refuses(&["Invalid certificate_request"]).never_says("BEGIN PRIVATE KEY");
    tf.set(&config("a.csr")).apply();
    assert!(tf.resource("flexkube_etcd_certificate.a")["key"].is_null());
    assert!(Credentials { key: read(tf.directory.join("a.key")), ..login(&tf, "a") }.is_admitted(&lab, 1));
    let described =
        shell(&format!("openssl x509 -in '{}' -noout -subject -ext basicConstraints", lab.file("cert").display()));
    assert!(described.contains("CN = a") && described.contains("CA:FALSE"), "{described}");
}

fn a_renewal_keeps_the_key_and_both_certificates_are_revoked() {
    let lab = Lab::new(1);
    let tf = lab.terraform().with_env("FAKETIME_DONT_FAKE_MONOTONIC", 1);
    let config = cluster(&members(&[1]));
    tf.set(&(config.clone() + &certificate("a", "validity_duration = \"90d\""))).apply();
    let (first, runs) = (login(&tf, "a"), lab.runs(&[1]));
    let plan_after =
        |days: &str| Said::of(tf.tool("faketime").args(["-f", days, "terraform", "plan", "-detailed-exitcode"])).code;
    assert_eq!((plan_after("+59d"), plan_after("+61d")), (0, 2));
    tf.set(&(config.clone() + &certificate("a", "validity_duration = \"91d\""))).apply();
    let second = login(&tf, "a");
    assert!(second.key == first.key && second.certificate != first.certificate && second.is_admitted(&lab, 1));
    assert_eq!(lab.runs(&[1]), runs);
    tf.set(&config).apply_only();
    assert!(!first.is_admitted(&lab, 1) && !second.is_admitted(&lab, 1));
}

fn tainting_a_certificate_revokes_its_earlier_renewals() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |days: u32| cluster(&members(&[1])) + &certificate("a", &format!("validity_duration = \"{days}d\""));
    tf.set(&config(90)).apply_only();
    let first = login(&tf, "a");
    tf.set(&config(91)).apply_only();
    tf.run("taint flexkube_etcd_certificate.a").exits(0);
    tf.apply_only();
    assert!(!first.is_admitted(&lab, 1) && login(&tf, "a").is_admitted(&lab, 1));
}

fn a_new_ca_does_not_certify_the_old_key() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config =
        |generation: u32| cluster(&format!("ca_generation = {generation}\n{}", members(&[1]))) + &certificate("a", "");
    tf.set(&config(0)).apply_only();
    let leaked = login(&tf, "a");
    tf.set(&config(1)).apply();
    let new = login(&tf, "a");
    assert!(new.key != leaked.key && new.is_admitted(&lab, 1));
}

fn a_certificate_that_moves_to_another_cluster_is_revoked_as_the_plan_advises() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let clusters = cluster(&members(&[1])) + &cluster(&members(&[2])).replace("\"main\"", "\"other\"");
    tf.set(&(clusters.clone() + &certificate("a", ""))).apply_only();
    let old = login(&tf, "a");
    tf.set(&(clusters + &certificate("a", "").replace(".main.", ".other.")));
    tf.has_changes().says(&["The certificate of a may stay valid in its previous cluster", "-replace"]);
    tf.run("apply -auto-approve -replace=flexkube_etcd_certificate.a").exits(0);
    assert!(!old.is_admitted(&lab, 1) && login(&tf, "a").is_admitted(&lab, 2));
}

fn the_plan_warns_of_auth_that_is_off_and_of_clients_locked_out_or_left_in() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let user =
        "resource \"flexkube_etcd_user\" \"app\" {\ncluster = flexkube_etcd_cluster.main.access\nname = \"app\"\n}\n";
    let config = |names: &str, more: &str| cluster(&format!("client_cns = {names}\n{more}\n{}", members(&[1]))) + user;
    tf.set(&config(r#"["app", "batch"]"#, "")).apply_only().says(&["enforce nothing"]);
    tf.has_no_changes().says(&["enforce nothing"]);
    tf.set(&config(r#"["app", "batch"]"#, "auth_enabled = true"))
        .has_changes()
        .says(&["locks out batch "])
        .never_says("enforce nothing");
    tf.set(&config(r#"["app"]"#, "")).has_changes().says(&["The certificate of batch stays valid", "1 to change"]);
}

fn etcdctl_works_with_the_credentials_command_and_every_endpoint() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let status = "data \"flexkube_etcd_status\" \"main\" {\ncluster = flexkube_etcd_cluster.main.access\ndepends_on = [flexkube_etcd_member.m2]\n}";
    tf.set(&(cluster(&members(&[1])) + &member_resource(2) + status)).apply_only();
    let endpoints = [1, 2].map(|host| tf.credentials().url(host));
    assert_eq!(tf.resource("flexkube_etcd_status.main")["endpoints"], json!(endpoints));
    let script = r#"eval "$("$0" credentials --to "it's here")"; cd /; "$1" endpoint health"#;
    let said =
        Said::of(tf.tool("sh").args(["-ec", script, crate::lab::provider()]).arg(etcd_tool("etcdctl").get_program()));
    said.exits(0).says(&[&format!("{} is healthy", endpoints[0]), &format!("{} is healthy", endpoints[1])]);
    assert_eq!(tf.directory.join("it's here/client.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
