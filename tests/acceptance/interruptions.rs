//! Applies that are killed or interrupted, or that meet another.

use crate::lab::terraform::{Terraform, cluster, member, members};
use crate::lab::{Lab, eventually};

crate::tests![
    a_killed_replacement_is_undone_or_finished,
    ctrl_c_ends_a_roll_once_the_member_in_hand_is_back,
    a_killed_roll_is_finished,
    a_killed_create_is_finished_with_other_members,
    a_killed_create_gives_its_ports_to_a_member_of_another_name,
    a_create_whose_state_was_not_saved_is_taken_up_until_a_plan_has_seen_it,
    a_failed_create_leaves_no_container_and_no_state,
    applies_take_turns,
];

const THREE: [usize; 3] = [1, 2, 3];

fn config(hosts: &[usize], count: u32) -> String {
    cluster(&format!("{}extra_args = {{ snapshot-count = {count} }}", members(hosts)))
}

/// Applies once, and demands members on `hosts` that run with `count`, and no other container in the lab.
#[track_caller]
fn settles_on(lab: &Lab, tf: &Terraform, hosts: &[usize], count: u32) {
    tf.set(&config(hosts, count)).apply_only();
    tf.has_no_changes();
    assert_eq!(tf.member_names(hosts[0]), hosts.iter().map(|host| format!("m{host}")).collect::<Vec<_>>());
    assert!((1..=lab.size()).all(|host| lab.containers(host).len() == usize::from(hosts.contains(&host))));
    assert!(hosts.iter().all(|&host| runs_with(lab, host, count)));
}

fn runs_with(lab: &Lab, host: usize, count: u32) -> bool {
    lab.docker(host, &format!("inspect etcd-m{host}")).contains(&format!("--snapshot-count={count}"))
}

fn a_killed_replacement_is_undone_or_finished() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&config(&THREE, 1000)).apply_only();
    let load = tf.load(&[1, 2, 3, 4]);
    // The joiner is in no state and no configuration: only the hosts' record knows of it.
    tf.set(&config(&[1, 2, 4], 1000)).apply_until(&["start m4", "/start took"]).kill();
    assert_eq!(lab.lasting_containers(4), ["etcd-m4"]);
    settles_on(&lab, &tf, &THREE, 1000);
    tf.set(&config(&[1, 2, 4], 1000)).apply_until(&["remove m3 and its keys", "DELETE "]).kill();
    settles_on(&lab, &tf, &[1, 2, 4], 1000);
    load.verify(&tf.credentials(), &[1, 2, 4]);
}

fn ctrl_c_ends_a_roll_once_the_member_in_hand_is_back() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(&THREE, 1000)).apply_only();
    let (load, mark) = (tf.load(&THREE), lab.mark());
    let running = tf.set(&config(&THREE, 2000)).apply_until(&["restart m", "/stop took"]);
    running.interrupt().exits(1).says(&["Interrupted"]);
    assert_eq!((lab.stopped_since(mark).len(), lab.started_since(mark)), (1, lab.stopped_since(mark)));
    assert_eq!(tf.cluster()["extra_args"]["snapshot-count"], "1000");
    assert_eq!(THREE.map(|host| tf.cluster()["members"][format!("m{host}")]["status"].clone()), ["healthy"; 3]);
    load.verify(&tf.credentials(), &THREE);
}

fn a_killed_roll_is_finished() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(&THREE, 1000)).apply_only();
    let load = tf.load(&THREE);
    tf.set(&config(&THREE, 2000)).apply_until(&["restart m", "/rename took"]).kill();
    settles_on(&lab, &tf, &THREE, 2000);
    load.verify(&tf.credentials(), &THREE);
}

fn a_killed_create_is_finished_with_other_members() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&config(&THREE, 1000)).apply_until(&["start m3", "PUT "]).kill();
    let running = tf.apply_until(&["start m3", "/start took", "/start took", "/start took"]);
    eventually("a founder's data", || lab.path(1, "/var/lib/etcd/m1.etcd/member/wal").exists());
    running.kill();
    settles_on(&lab, &tf, &[1, 2, 4], 1000);
}

fn a_killed_create_gives_its_ports_to_a_member_of_another_name() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let running = tf.set(&cluster(&member("x", 1, ""))).apply_until(&["start x", "/start took"]);
    eventually("its data", || lab.path(1, "/var/lib/etcd/x.etcd/member/wal").exists());
    running.kill();
    tf.set(&cluster(&member("y", 1, ""))).apply();
    assert_eq!(lab.containers(1), ["etcd-y"]);
}

fn a_create_whose_state_was_not_saved_is_taken_up_until_a_plan_has_seen_it() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let cluster_id = tf.cluster_id(1);
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    tf.apply();
    assert_eq!(tf.cluster_id(1), cluster_id);
    let runs = lab.runs(&[1]);
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    tf.refuses(&["Another cluster runs on these hosts"]);
    assert_eq!(lab.runs(&[1]), runs);
}

fn a_failed_create_leaves_no_container_and_no_state() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&member("x", 1, "extra_args = { no-such-flag = 1 }")))
        .refuses(&["x does not serve", "no-such-flag"]);
    assert!(lab.containers(1).is_empty() && tf.state()["resources"] == serde_json::json!([]));
    tf.set(&cluster(&member("x", 1, ""))).apply_only();
    assert_eq!(tf.member_names(1), ["x"]);
}

fn applies_take_turns() {
    let lab = Lab::new(3);
    let (first, second) = (lab.terraform(), lab.workspace("second"));
    first.set(&config(&THREE, 1000)).apply_only();
    std::fs::copy(first.directory.join("terraform.tfstate"), second.directory.join("terraform.tfstate")).unwrap();
    let load = first.load(&THREE);
    let mark = lab.mark();
    // The second has chosen its first step, and goes for its turn while the first is in the middle of a restart.
    let mut waiting = second.set(&config(&THREE, 3000)).apply_until(&["Do(["]);
    let rolling = first.set(&config(&THREE, 2000)).apply_until(&["restart m", "/stop took"]);
    waiting.thaw();
    rolling.resume().exits(0);
    waiting.resume().exits(0);
    second.has_no_changes();
    let mut started = lab.started_since(mark);
    started.chunks_mut(3).for_each(<[_]>::sort);
    assert_eq!(started, ["m1", "m2", "m3", "m1", "m2", "m3"]);
    assert!(THREE.iter().all(|&host| runs_with(&lab, host, 3000)));
    load.verify(&first.credentials(), &THREE);
}
