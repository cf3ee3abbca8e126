//! Runs that are suspended, interrupted or killed at the worst moment.

use crate::lab::terraform::{Terraform, cluster, members};
use crate::lab::{Lab, eventually, image, read, write};
use std::time::Duration;

crate::tests![
    a_run_suspended_before_its_claim_does_not_evict_the_next,
    a_run_suspended_before_a_restart_stops_no_member,
    ctrl_c_at_the_switch_of_a_restore_still_starts_the_members,
    ctrl_c_in_a_slow_restart_still_starts_the_member,
    a_kill_at_the_first_container_on_a_new_host_leaves_nothing_there,
    a_helper_container_that_another_process_is_using_is_no_change,
    a_killed_change_of_ca_is_reverted_with_auth_on,
    permission_denied_is_not_taken_for_a_lost_quorum,
];

const THREE: [usize; 3] = [1, 2, 3];

fn rolled(count: u32) -> String {
    cluster(&format!("{}extra_args = {{ snapshot-count = {count} }}", members(&THREE)))
}

/// Two working directories with the same state.
fn two_operators(lab: &Lab) -> (Terraform, Terraform) {
    let (first, second) = (lab.terraform(), lab.workspace("second"));
    first.set(&rolled(1000)).apply_only();
    write(second.directory.join("terraform.tfstate"), first.state().to_string());
    (first, second)
}

fn a_run_suspended_before_its_claim_does_not_evict_the_next() {
    let lab = Lab::new(3);
    let (first, second) = two_operators(&lab);
    let load = first.load(&THREE);
    // The planner decides once before the run has the lease, and once after.
    let mut suspended = first.set(&rolled(2000)).apply_until(&["Do([", "Do(["]);
    let next = second.set(&rolled(3000)).apply_until(&["restart m"]);
    suspended.thaw();
    next.resume().exits(0);
    suspended.resume().exits(0);
    assert!(THREE.iter().all(|&host| lab.docker(host, &format!("inspect etcd-m{host}")).contains("count=2000")));
    load.verify(&first.credentials(), &THREE);
}

fn a_run_suspended_before_a_restart_stops_no_member() {
    let lab = Lab::new(3);
    let (first, second) = two_operators(&lab);
    let suspended = first.set(&rolled(2000)).apply_until(&["restart m", "/start took", "Do([", "restart m"]);
    // This puts back the one member that has restarted, and leaves the others in the containers that the first run saw.
    second.set(&rolled(1000)).apply_only();
    let mark = lab.mark();
    suspended.resume().exits(1);
    assert!(lab.stopped_since(mark).is_empty());
}

/// Longer than a run may normally go on after Ctrl-C.
fn stall_docker(lab: &Lab, host: usize, while_stalled: impl FnOnce()) {
    lab.on(host, "kill -STOP $(cat /run/docker.pid)");
    while_stalled();
    std::thread::sleep(Duration::from_secs(8));
    lab.on(host, "kill -CONT $(cat /run/docker.pid)");
}

#[track_caller]
fn eventually_has(lab: &Lab, tf: &Terraform, host: usize, value: &str) {
    assert!(!lab.docker(host, &format!("ps -q --filter name=^etcd-m{host}$")).is_empty(), "m{host} does not run");
    let login = tf.credentials();
    eventually("a read", || login.etcdctl(lab.file(""), &login.url(host), "get state").code == 0);
    assert_eq!(tf.value(host, "state"), value);
}

fn ctrl_c_at_the_switch_of_a_restore_still_starts_the_members() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    tf.etcdctl(1, "put state old");
    tf.save_snapshot("s.db");
    tf.etcdctl(1, "put state new");
    tf.set(&cluster(&(members(&THREE) + "restore {\nid = \"1\"\nfrom = \"s.db\"\n}")));
    let mut running = tf.apply_until(&["stop every member"]);
    stall_docker(&lab, 2, || {
        running.press_ctrl_c();
        running.thaw();
    });
    running.resume();
    THREE.iter().for_each(|&host| eventually_has(&lab, &tf, host, "old"));
}

fn ctrl_c_in_a_slow_restart_still_starts_the_member() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put state old");
    tf.set(&cluster(&(members(&[1]) + "extra_args = { snapshot-count = 2000 }")));
    let mut running = tf.apply_until(&["restart m1", "/stop took"]);
    stall_docker(&lab, 1, || {
        running.press_ctrl_c();
        running.thaw();
    });
    running.resume();
    eventually_has(&lab, &tf, 1, "old");
}

fn a_kill_at_the_first_container_on_a_new_host_leaves_nothing_there() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    // Docker refuses to make a helper container for a directory that is missing.
    lab.on(2, "mkdir -p /etc/flexkube/etcd/m2 /var/lib/etcd/m2.etcd/member/wal");
    tf.set(&cluster(&members(&THREE))).apply_until(&["10.77.0.12: POST"]).kill();
    assert!(!lab.containers(2).is_empty(), "the kill must leave a helper container");
    tf.set(&cluster(&members(&[1]))).apply();
    assert!(lab.containers(2).is_empty() && lab.containers(3).is_empty());
}

fn a_helper_container_that_another_process_is_using_is_no_change() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let plan = tf.run_until("plan -detailed-exitcode", &["opened an SSH connection"]);
    let labels = "--label io.flexkube.helper=etcd-m1 --label io.flexkube.process=supervisor";
    lab.docker(1, &format!("create --name flexkube-helper-1 {labels} {} etcd", image(2)));
    let plan = plan.resume_until(&["/containers/json took"]);
    lab.docker(1, "rm flexkube-helper-1");
    plan.resume().exits(0);
}

fn with_ca(name: &str, more: &str) -> String {
    let pki = |name: &str| {
        format!(
            "resource \"flexkube_pki\" {name:?} {{\ncertificate {{\nalgorithm = \"ECDSA\"\n}}\n\
             etcd {{\npeers = {{ m1 = \"10.77.0.11\" }}\nclient_cns = [\"root\"]\n}}\n}}\n"
        )
    };
    let body = format!("auth_enabled = true\npki_yaml = flexkube_pki.{name}.state_yaml\n{}{more}", members(&[1]));
    pki("old") + &pki("new") + &cluster(&body)
}

/// Kills a change of CA once the member has been started without the old one.
fn kill_in_the_last_pass(lab: &Lab) -> Terraform {
    let tf = lab.terraform();
    tf.set(&with_ca("old", "")).apply_only();
    tf.etcdctl(1, "put state old");
    tf.set(&with_ca("new", "")).apply_until(&["write the certificates", "restart m1", "/start took"]).kill();
    tf
}

fn a_killed_change_of_ca_is_reverted_with_auth_on() {
    let lab = Lab::new(1);
    let tf = kill_in_the_last_pass(&lab);
    let old_root = tf.credentials();
    tf.set(&with_ca("old", "")).apply();
    old_root.etcdctl(lab.file(""), &old_root.url(1), "get state").exits(0).says(&["old"]);
}

fn permission_denied_is_not_taken_for_a_lost_quorum() {
    let lab = Lab::new(1);
    let tf = kill_in_the_last_pass(&lab);
    // The first release left no certificate for the old root key.
    let path = lab.path(1, "/etc/flexkube/etcd/m1/record.json");
    let mut record: serde_json::Value = serde_json::from_str(&read(&path)).unwrap();
    record.as_object_mut().unwrap().remove("fallback_certificates");
    write(&path, record.to_string());
    let runs = lab.docker(1, "inspect -f {{.Id}}{{.State.StartedAt}} etcd-m1");
    tf.set(&with_ca("old", "")).refuses(&["permission denied"]).never_says("from_member");
    tf.set(&with_ca("old", "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}")).refuses(&["permission denied"]);
    assert_eq!(lab.docker(1, "inspect -f {{.Id}}{{.State.StartedAt}} etcd-m1"), runs);
    tf.set(&with_ca("new", "")).apply();
    assert_eq!(tf.value(1, "state"), "old");
}
