//! A cluster that takes the place of an earlier one, while a state or a member still belongs to that one.

use crate::lab::Lab;
use crate::lab::terraform::{cluster, member_resource, members};

crate::tests![
    a_destroy_from_a_stale_state_leaves_the_next_cluster_alone,
    a_member_resource_is_not_forgotten_after_an_unfinished_replace,
    a_cluster_is_replaced_while_the_host_of_a_member_resource_is_down,
];

/// It leaves member resources with the old cluster's `access`, as an apply does that is cut off.
const REPLACE_ONLY_THE_CLUSTER: &str =
    "apply -auto-approve -replace=flexkube_etcd_cluster.main -target=flexkube_etcd_cluster.main";

fn a_destroy_from_a_stale_state_leaves_the_next_cluster_alone() {
    let lab = Lab::new(2);
    let (tf, stale) = (lab.terraform(), lab.workspace("stale"));
    let config = |hosts: &[usize]| cluster(&(members(hosts) + "purge_data = true"));
    tf.set(&config(&[1, 2])).apply_only();
    std::fs::copy(tf.directory.join("terraform.tfstate"), stale.directory.join("terraform.tfstate")).unwrap();
    tf.destroy();
    // Host 2 still has the first cluster's record, so the stale state finds something of its own to destroy.
    tf.set(&config(&[1])).apply_only();
    let files = || lab.on(1, "sha256sum /etc/flexkube/etcd/m1/*; ls /var/lib/etcd/m1.etcd/member");
    let (runs, files_before) = (lab.runs(&[1]), files());

    stale.set(&config(&[1, 2])).run("destroy -auto-approve -refresh=false").exits(0);
    assert_eq!(files(), files_before);
    assert_eq!(lab.runs(&[1]), runs);
    tf.has_no_changes();
}

fn a_member_resource_is_not_forgotten_after_an_unfinished_replace() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let without_m3 = cluster(&members(&[1, 2]));
    let with_m3 = without_m3.clone() + &member_resource(3);
    tf.set(&with_m3).apply_only();
    tf.run(REPLACE_ONLY_THE_CLUSTER).exits(0);

    // The old access cannot remove m3 from the new cluster. If the state let go of it, a dead voter would stay for good.
    tf.set(&without_m3).run("apply -auto-approve");
    let is_managed = tf.run("state list").exits(0).text.contains("flexkube_etcd_member.m3");
    assert_eq!(is_managed, tf.member_names(1).contains(&"m3".to_owned()), "the state and etcd disagree about m3");

    tf.set(&with_m3).apply_only();
    tf.set(&without_m3).apply();
    assert_eq!(tf.member_names(1), ["m1", "m2"]);
    assert!(lab.containers(3).is_empty());
}

/// The new cluster has a new CA, which the member that is down has never trusted.
fn a_cluster_is_replaced_while_the_host_of_a_member_resource_is_down() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1, 2])) + &member_resource(3))).apply_only();
    tf.etcdctl(1, "put kept yes");
    let old_ca = tf.credentials().ca;
    lab.on(3, "kill $(cat /run/sshd.pid); docker kill etcd-m3");

    tf.run(REPLACE_ONLY_THE_CLUSTER).exits(0);
    assert_ne!(tf.credentials().ca, old_ca);
    assert_eq!(tf.etcdctl(2, "get kept --print-value-only"), "yes");
    assert_eq!(tf.member_names(1), ["m1", "m2", "m3"]);

    // The destroy could not remove the old cluster's container, and has left that to the operator.
    lab.on(3, "docker rm etcd-m3; /usr/sbin/sshd -f /run/lab/sshd_config");
    tf.apply();
    assert_eq!(tf.etcdctl(3, "get kept --print-value-only"), "yes");
}
