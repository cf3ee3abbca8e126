//! What a plan shows, and what errors and warnings say.

use crate::go_state::configure;
use crate::lab::terraform::{Said, addresses, cluster, member, member_resource, members};
use crate::lab::{Lab, VERSIONS, image, ip};

crate::tests![
    a_flag_edit_is_short_and_changes_no_dependent_resource,
    a_new_member_in_the_go_providers_configuration_is_short,
    a_member_resource_follows_a_flag_edit_in_the_same_apply,
    a_plan_says_that_a_member_resource_will_join_or_leave,
    a_saved_plan_applies_after_a_member_has_lost_its_data,
    steps_say_why_and_are_not_repeated_after_the_apply,
    a_plan_says_that_it_cannot_list_the_steps_for_unknown_hosts,
    what_etcd_would_refuse_fails_the_plan,
    the_plan_checks_the_version_of_a_new_member_resource,
    no_warning_is_folded_into_another,
    a_warning_of_the_plan_is_not_repeated_by_the_apply,
    data_of_a_newer_etcd_is_named_as_such,
    hosts_with_new_addresses_are_told_to_rebuild,
];

const THREE: [usize; 3] = [1, 2, 3];

const DEPENDENTS: &str = r#"
resource "flexkube_etcd_role" "app" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "app"
}
resource "flexkube_etcd_user" "app" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "app"
}
resource "flexkube_etcd_snapshot" "app" {
  cluster   = flexkube_etcd_cluster.main.access
  directory = "snapshots"
}
resource "flexkube_etcd_certificate" "app" {
  cluster = flexkube_etcd_cluster.main.access
}
"#;

#[track_caller]
fn has_at_most(lines: usize, plan: Said) -> Said {
    assert!(plan.text.lines().count() <= lines, "{} lines:\n{}", plan.text.lines().count(), plan.text);
    plan
}

fn a_flag_edit_is_short_and_changes_no_dependent_resource() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let config = |more: &str| {
        cluster(&format!("size = 3\nhosts = {}\nauth_enabled = true\n{more}", addresses(&THREE))) + DEPENDENTS
    };
    tf.set(&config("")).apply_only();
    tf.set(&config("purge_data = true")).has_changes().says(&["1 to change"]);
    tf.set(&config("extra_args = { log-level = \"warn\", snapshot-count = 777, quota-backend-bytes = \"3GiB\" }"));
    has_at_most(80, tf.has_changes())
        .never_says("known after apply")
        .says(&["1 to change", "restart etcd-0001: log-level, quota-backend-bytes, snapshot-count change"]);
    tf.apply();
    assert!(lab.docker(1, "inspect etcd-etcd-0000").contains("--quota-backend-bytes=3221225472"));
    assert!(tf.cluster()["state_sensitive"].to_string().contains("--snapshot-count=777"));
    tf.run("apply -refresh-only -auto-approve").exits(0);
    assert!(tf.cluster()["state"].to_string().contains("--snapshot-count=777"));
}

fn a_new_member_in_the_go_providers_configuration_is_short() {
    let lab = Lab::new(4);
    let tf = configure(lab.terraform(), "ssh-three");
    tf.apply_only();
    let four = format!("{{ {} }}", [1, 2, 3, 4].map(|host| format!("m{host} = {:?}", ip(host))).join(", "));
    let tf = tf.with_env("TF_VAR_members", four);
    has_at_most(120, tf.has_changes()).says(&["add m4 at https://10.77.0.14:2380 as a learner: it is new"]);
    tf.apply();
    assert_eq!(lab.containers(4), ["etcd-m4"]);
    tf.run("apply -refresh-only -auto-approve").exits(0);
    assert_eq!(tf.resource("flexkube_pki.pki")["state"][0]["etcd"][0]["peer_certificates"][3]["common_name"], "m4");
    assert_eq!(tf.resource("flexkube_etcd_cluster.etcd")["state"][3]["name"], "m4");
}

fn a_member_resource_follows_a_flag_edit_in_the_same_apply() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |more: &str| cluster(&(members(&[1]) + more)) + &member_resource(2);
    tf.set(&config("")).apply_only();
    tf.set(&config("deletion_protection = false\nclient_cns = [\"app\"]")).has_changes().says(&["1 to change"]);
    tf.set(&config("extra_args = { snapshot-count = 777 }")).apply();
    assert!(lab.docker(2, "inspect etcd-m2").contains("--snapshot-count=777"));
}

fn a_plan_says_that_a_member_resource_will_join_or_leave() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let alone = cluster(&format!("image = {:?}\n{}", image(1), members(&[1])));
    tf.set(&alone).apply_only();
    tf.set(&(alone.clone() + &member_resource(2))).run("plan -out=saved").says(&["m2 will join", &VERSIONS[1]]);
    tf.run("apply saved").exits(0).never_says("will join");
    tf.set(&alone).has_changes().says(&["m2 will leave"]);
}

fn a_saved_plan_applies_after_a_member_has_lost_its_data() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let id = tf.member_id(1, "m2");
    tf.set(&cluster(&(members(&THREE) + "purge_data = true"))).run("plan -out=saved").exits(0);
    lab.on(2, "docker rm -f etcd-m2; rm -r /var/lib/etcd");
    tf.run("apply saved").exits(0);
    assert_ne!(tf.member_id(2, "m2"), id);
    tf.has_no_changes();
}

fn steps_say_why_and_are_not_repeated_after_the_apply() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |version| cluster(&format!("image = {:?}\n{}", image(version), members(&[1])));
    let create = format!("start m1 in a new container: etcd {}", VERSIONS[1]);
    tf.set(&config(1)).run("plan -out=saved").exits(0).says(&[&create]);
    tf.run("apply saved").exits(0).never_says("Steps for");
    lab.docker(1, "kill etcd-m1");
    tf.has_changes().says(&["start m1: its container is stopped"]);
    tf.set(&config(2)).apply_only().never_says("Steps for");
    // This apply shows its plan and asks.
    let asked = Said::of(tf.set(&config(1)).tool("sh").args(["-c", "echo yes | terraform apply -no-color 2>&1"]));
    let text = asked.exits(0).says(&[&format!("restart m1: {} to {}", VERSIONS[2], VERSIONS[1])]).text;
    assert!(!text.split_once("Modifying...").unwrap().1.contains("Steps for"), "{text}");
}

fn a_plan_says_that_it_cannot_list_the_steps_for_unknown_hosts() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&format!("size = 1\nhosts = {}", addresses(&[1])))).apply_only();
    let late = format!("resource \"terraform_data\" \"hosts\" {{ input = {} }}\n", addresses(&[1]));
    tf.set(&(late + &cluster("size = 1\nhosts = terraform_data.hosts.output")))
        .has_changes()
        .says(&["cannot list the steps", "remove members"]);
}

fn what_etcd_would_refuse_fails_the_plan() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    for (edit, error) in [
        (format!("image = {:?}", image(0)), "etcd cannot go back"),
        ("image = \"lab/etcd:v3.7.1\"".into(), "cannot skip a minor version"),
        ("extra_args = { heartbeat-interval = 300 }".into(), "at least five heartbeats"),
    ] {
        tf.set(&cluster(&(members(&[1]) + &edit))).run("plan").exits(1).says(&[error]).never_says("Steps for");
    }
}

fn the_plan_checks_the_version_of_a_new_member_resource() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let plan = |image: &str| {
        let resource = member_resource(2).replace("peer_address", &format!("image = {image:?}\npeer_address"));
        tf.set(&(cluster(&members(&[1])) + &resource)).run("plan")
    };
    plan(&image(0)).exits(0).says(&["likely to be refused", "etcd cannot go back"]);
    plan("lab/etcd:v3.7.1").exits(1).says(&["cannot skip a minor version"]).never_says("will join");
    plan(&image(1)).exits(0).says(&["m2 will join"]).never_says("refused");
}

fn no_warning_is_folded_into_another() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let named = |name: &str, hosts: &[usize]| cluster(&members(hosts)).replace("\"main\"", &format!("{name:?}"));
    let plan = tf.set(&(named("a", &[1, 2]) + &named("b", &[3, 4, 5, 6]))).has_changes();
    plan.says(&["2 members tolerate", "4 members tolerate", "start m1 in", "start m6 in"])
        .never_says("more similar warning");
}

fn a_warning_of_the_plan_is_not_repeated_by_the_apply() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let text = tf.set(&cluster(&members(&[1, 2]))).apply_only().never_says("more similar warning").text;
    assert_eq!(text.matches("Warning: The number of members is even").count(), 1, "{text}");
}

fn data_of_a_newer_etcd_is_named_as_such() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf.destroy();
    tf.set(&cluster(&format!("image = {:?}\n{}", image(0), members(&[1])))).refuses(&["is from a newer etcd"]);
    tf.set(&cluster(&members(&[1]))).apply_only();
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn hosts_with_new_addresses_are_told_to_rebuild() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put kept yes");
    lab.on(1, &format!("ip addr del {}/24 dev eth0; ip addr add {}/24 dev eth0", ip(1), ip(2)));
    tf.set(&cluster(&member("m1", 2, ""))).refuses(&["The hosts have new addresses", "from_member = \"m1\""]);
    tf.set(&cluster(&(member("m1", 2, "") + "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}"))).apply_only();
    assert_eq!(tf.value(2, "kept"), "yes");
}
