//! Every host of a cluster is gone for good.

use crate::lab::Lab;
use crate::lab::terraform::{cluster, member_resource, members};

crate::tests![a_snapshot_is_restored_after_the_hosts_of_member_resources_are_lost_too];

fn a_snapshot_is_restored_after_the_hosts_of_member_resources_are_lost_too() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1])) + &member_resource(2))).apply_only();
    // From here on the cluster's own state knows of m2, and could wait for it to stop.
    tf.run("apply -auto-approve -refresh-only").exits(0);
    tf.etcdctl(1, "put kept yes");
    tf.save_snapshot("backup.db");
    for host in [1, 2] {
        lab.on(host, &format!("kill $(cat /run/sshd.pid); docker rm -f etcd-m{host}"));
    }

    tf.run("state rm flexkube_etcd_member.m2").exits(0);
    tf.set(&cluster(&(members(&[3]) + "restore {\nid = \"1\"\nfrom = \"backup.db\"\n}"))).apply();
    assert_eq!(tf.member_names(3), ["m3"]);
    assert_eq!(tf.etcdctl(3, "get kept --print-value-only"), "yes");
}
