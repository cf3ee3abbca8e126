//! An old copy of the data, or a cluster that was replaced, never wins over a newer one.

use crate::lab::Lab;
use crate::lab::terraform::{Terraform, addresses, cluster, members};

crate::tests![
    restored_data_is_resumed_after_the_record_is_lost,
    copies_that_nothing_tells_apart_are_not_resumed,
    members_that_missed_a_rebuild_do_not_outvote_it_at_creation,
    a_state_that_knows_of_a_rebuild_outranks_the_hosts_that_missed_it,
    a_restore_does_not_run_again_over_later_writes,
    a_restore_runs_again_once_its_cluster_is_purged,
    a_new_cluster_does_not_start_on_a_database_that_has_no_wal,
];

const THREE: [usize; 3] = [1, 2, 3];
const RESTORE: &str = "restore {\nid = \"1\"\nfrom = \"s.db\"\n}";
const REBUILD: &str = "restore {\nid = \"1\"\nfrom_member = \"m3\"\n}";

/// Leaves `state` as "old" in the directory from before the restore, and as "new" in the current one.
fn restore_and_write(lab: &Lab, body: &str) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(body)).apply_only();
    tf.etcdctl(1, "put state old");
    tf.save_snapshot("s.db");
    tf.set(&cluster(&format!("{body}\n{RESTORE}"))).apply_only();
    tf.etcdctl(1, "put state new");
    tf
}

fn restored_data_is_resumed_after_the_record_is_lost() {
    let lab = Lab::new(1);
    let tf = restore_and_write(&lab, &members(&[1]));
    tf.destroy();
    lab.on(1, "rm -r /etc/flexkube");
    tf.apply();
    assert_eq!(tf.value(1, "state"), "new");
}

/// The first release left no marker beside the data.
fn copies_that_nothing_tells_apart_are_not_resumed() {
    let lab = Lab::new(1);
    let tf = restore_and_write(&lab, &members(&[1]));
    tf.destroy();
    lab.on(1, "rm -rf /etc/flexkube /var/lib/etcd/m1.etcd/flexkube/current.json");
    tf.set(&cluster(&members(&[1]))).run("apply -auto-approve").exits(1);
    assert!(lab.containers(1).is_empty());

    // The way out that the error gives.
    lab.on(1, "cd /var/lib/etcd/m1.etcd; mv member ../old; mv flexkube/*/member .; mv flexkube ../rest");
    tf.apply_only();
    assert_eq!(tf.value(1, "state"), "new");
}

/// Rebuilds three members from m3 alone while the others are cut off. They return as a cluster of their own.
fn rebuild_from_m3(lab: &Lab) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    [1, 2].iter().for_each(|&host| lab.unplug(host));
    tf.set(&cluster(&(members(&[3]) + REBUILD))).run("apply -auto-approve -refresh=false").exits(0);
    tf.etcdctl(3, "put state new");
    [1, 2].iter().for_each(|&host| lab.plug(host));
    tf
}

fn members_that_missed_a_rebuild_do_not_outvote_it_at_creation() {
    let lab = Lab::new(3);
    let tf = rebuild_from_m3(&lab);
    tf.destroy();
    THREE.iter().for_each(|&host| drop(lab.on(host, "docker ps -aq | xargs -r docker rm -f; rm -r /etc/flexkube")));
    let mark = lab.mark();
    tf.set(&cluster(&members(&THREE))).run("apply -auto-approve").exits(1);
    assert!(lab.started_since(mark).is_empty());
    tf.set(&cluster(&members(&[3]))).apply_only();
    assert_eq!(tf.value(3, "state"), "new");
}

fn a_state_that_knows_of_a_rebuild_outranks_the_hosts_that_missed_it() {
    let lab = Lab::new(3);
    let tf = rebuild_from_m3(&lab);
    lab.unplug(3);
    tf.set(&cluster(&members(&THREE))).run("apply -auto-approve").exits(1);
    assert!(lab.containers(1).is_empty() && lab.containers(2).is_empty(), "the old cluster must not serve");
    lab.plug(3);
    tf.apply();
    assert_eq!(THREE.map(|host| tf.value(host, "state")), ["new"; 3]);
}

fn one_on(host: usize) -> String {
    format!("size = 1\nhosts = {}", addresses(&[host]))
}

fn a_restore_does_not_run_again_over_later_writes() {
    let lab = Lab::new(2);
    let tf = restore_and_write(&lab, &one_on(1));
    tf.set(&cluster(&format!("{}\n{RESTORE}", one_on(2)))).apply_only();
    tf.destroy();
    tf.run("apply -auto-approve").exits(1);
    assert!(lab.containers(2).is_empty());
    tf.set(&cluster(&(crate::lab::terraform::member("etcd-0001", 2, "") + RESTORE))).apply_only();
    assert_eq!(tf.value(2, "state"), "new");
}

fn a_restore_runs_again_once_its_cluster_is_purged() {
    let lab = Lab::new(1);
    let tf = restore_and_write(&lab, &(members(&[1]) + "purge_data = true"));
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(0).says(&["The restore runs again"]);
    assert_eq!(tf.value(1, "state"), "old");
}

fn a_new_cluster_does_not_start_on_a_database_that_has_no_wal() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put state old");
    lab.docker(1, "stop etcd-m1");
    tf.destroy();
    let checksum = || lab.on(1, "sha256sum /var/lib/etcd/m1.etcd/member/snap/db");
    let before = checksum();
    lab.on(1, "rm -r /var/lib/etcd/m1.etcd/member/wal");
    tf.apply_only();
    assert_eq!((tf.value(1, "state"), checksum()), (String::new(), before));
}
