//! Which `flexkube_etcd_member` a member belongs to, when resources are replaced or share a name.

use crate::lab::terraform::{SSH, Terraform, cluster, members};
use crate::lab::{Lab, ip, read, write};

crate::tests![
    replace_makes_a_member_leave_and_join_again,
    replace_works_on_opentofu,
    a_tainted_member_is_replaced,
    replace_with_a_move_removes_the_old_member,
    replace_with_a_move_and_a_new_name_removes_the_old_member,
    create_before_destroy_with_a_move_removes_the_old_member,
    a_deposed_object_leaves_the_member_of_its_successor_alone,
    two_resources_with_one_name_are_refused,
    a_resource_in_another_state_does_not_evict_a_member_of_its_name,
    no_resource_sends_the_password_to_a_members_host_whose_key_has_changed,
];

const REPLACE: &str = "apply -auto-approve -replace=flexkube_etcd_member.extra";
const CREATE_FIRST: &str = "lifecycle {\ncreate_before_destroy = true\n}";

/// A member named `extra`, in the resource `label`.
fn resource(label: &str, host: usize, more: &str) -> String {
    format!(
        "resource \"flexkube_etcd_member\" {label:?} {{\ncluster = flexkube_etcd_cluster.main.access\nname = \"extra\"\n\
         peer_address = {:?}\n{more}\n}}\n",
        ip(host)
    )
}

fn config(host: usize, more: &str) -> String {
    cluster(&members(&[1])) + &resource("extra", host, more)
}

fn peer_urls(tf: &Terraform) -> Vec<String> {
    let list = tf.etcdctl(1, "member list");
    let mut urls: Vec<_> = list.lines().map(|line| line.split(", ").nth(3).unwrap().to_owned()).collect();
    urls.sort();
    urls
}

fn urls_of(hosts: &[usize]) -> Vec<String> {
    hosts.iter().map(|&host| format!("https://{}:2380", ip(host))).collect()
}

fn gets_a_new_member_id(program: &'static str, commands: &[&str]) {
    let lab = Lab::new(2);
    let mut tf = lab.terraform();
    tf.program = program;
    tf.set(&config(2, "")).apply_only();
    let (load, id) = (tf.load(&[1, 2]), tf.member_id(1, "extra"));
    commands.iter().for_each(|command| drop(tf.run(command).exits(0)));
    assert_ne!(tf.member_id(1, "extra"), id);
    assert_eq!(peer_urls(&tf), urls_of(&[1, 2]));
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 2]);
}

fn replace_makes_a_member_leave_and_join_again() {
    gets_a_new_member_id("terraform", &[REPLACE]);
}

fn replace_works_on_opentofu() {
    gets_a_new_member_id("tofu", &[REPLACE]);
}

fn a_tainted_member_is_replaced() {
    gets_a_new_member_id("terraform", &["taint flexkube_etcd_member.extra", "apply -auto-approve"]);
}

fn moves_in_a_replacement(more: &str, new_name: &str) {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(2, more)).apply_only();
    let load = tf.load(&[1, 2, 3]);
    let moved = config(3, more).replace("name = \"extra\"", &format!("name = {new_name:?}"));
    tf.set(&moved).run(REPLACE).exits(0);
    assert_eq!((peer_urls(&tf), lab.containers(2)), (urls_of(&[1, 3]), vec![]));
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 3]);
}

fn replace_with_a_move_removes_the_old_member() {
    moves_in_a_replacement("", "extra");
}

fn replace_with_a_move_and_a_new_name_removes_the_old_member() {
    moves_in_a_replacement("", "renamed");
}

fn create_before_destroy_with_a_move_removes_the_old_member() {
    moves_in_a_replacement(CREATE_FIRST, "extra");
}

fn a_deposed_object_leaves_the_member_of_its_successor_alone() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(2, CREATE_FIRST)).apply_only();
    let instances = |state: &mut serde_json::Value| state["resources"][1]["instances"].take();
    let mut deposed = instances(&mut tf.state())[0].take();
    deposed["deposed"] = "0badc0de".into();
    tf.set(&config(3, CREATE_FIRST)).run(REPLACE).exits(0);
    // The state is now as if Terraform had been killed before it could note that the old object was destroyed.
    let mut state = tf.state();
    state["resources"][1]["instances"].as_array_mut().unwrap().push(deposed);
    write(tf.directory.join("terraform.tfstate"), state.to_string());
    let id = tf.member_id(1, "extra");
    tf.apply().says(&["1 destroyed"]);
    assert_eq!((peer_urls(&tf), tf.member_id(3, "extra")), (urls_of(&[1, 3]), id));
}

fn two_resources_with_one_name_are_refused() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(2, "")).apply_only();
    tf.set(&(config(2, "") + &resource("twin", 3, ""))).run("apply -auto-approve").exits(1);
    assert_eq!(peer_urls(&tf), urls_of(&[1, 2]));
}

fn a_resource_in_another_state_does_not_evict_a_member_of_its_name() {
    let lab = Lab::new(3);
    let (tf, other) = (lab.terraform(), lab.workspace("other"));
    tf.set(&config(2, "")).apply_only();
    let id = tf.member_id(1, "extra");
    write(other.directory.join("access"), tf.cluster()["access"].as_str().unwrap());
    other.set(&resource("twin", 3, "").replace("flexkube_etcd_cluster.main.access", "file(\"access\")"));
    other.apply_only().says(&["Two members are named extra"]);
    other.destroy();
    assert_eq!((peer_urls(&tf), tf.member_id(2, "extra")), (urls_of(&[1, 2]), id));
}

fn no_resource_sends_the_password_to_a_members_host_whose_key_has_changed() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    [1, 2].iter().for_each(|&host| drop(lab.on(host, "echo root:s3cret | chpasswd")));
    let status = "data \"flexkube_etcd_status\" \"main\" {\ncluster = flexkube_etcd_cluster.main.access\n}\n";
    let config = |more: &str| config(2, more).replace(SSH, "ssh {\npassword = \"s3cret\"\n}") + status;
    tf.set(&config("")).apply();
    std::fs::remove_file(lab.home(2).join("host_key")).unwrap();
    lab.keygen("h2/host_key", "-t ed25519");
    lab.configure_sshd(2, "");
    let attempts = || read(lab.home(2).join("sshd.log")).matches(" password for ").count();
    let before = attempts();
    tf.run("plan");
    tf.run("apply -auto-approve");
    assert_eq!(attempts(), before);

    // Once the member's resource has accepted the new key, the others learn it too.
    tf.set(&config("host {\nssh {\nhost_key = file(\"../h2/host_key.pub\")\n}\n}")).apply_only();
    tf.set(&config("")).apply();
    assert_eq!(tf.resource("flexkube_etcd_status.main")["members"]["extra"]["status"], "healthy");
}
