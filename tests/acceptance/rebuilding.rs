//! The way back from a lost quorum: a new cluster from the data of a member that survived.

use crate::lab::terraform::{cluster, member, member_resource, members};
use crate::lab::{Lab, eventually};
use crate::runbook::{first_cluster, in_lab, runbook};

crate::tests![
    a_lost_quorum_is_rebuilt_from_a_survivor,
    a_killed_rebuild_from_a_survivor_that_runs_on_is_finished,
    a_host_may_get_a_new_address_and_a_new_system;
    slow:
    the_survivor_that_is_furthest_ahead_is_named,
    lost_members_that_return_join_the_rebuilt_cluster,
];

const THREE: [usize; 3] = [1, 2, 3];

fn a_lost_quorum_is_rebuilt_from_a_survivor() {
    let lab = Lab::new(5);
    let tf = lab.terraform();
    let rebuild = in_lab(&runbook("Rebuild from a survivor"));
    tf.set(&first_cluster()).apply_only();
    tf.set(&rebuild).refuses(&["The cluster has a quorum"]);
    let (mut load, cluster_id) = (tf.load(&THREE), tf.cluster()["cluster_id"].clone());
    load.end();
    load.verify(&tf.credentials(), &[1]);
    lab.unplug(2);
    lab.unplug(3);
    // Restarted without a quorum, the survivor answers nothing.
    lab.docker(1, "restart -t 1 etcd-etcd-0000");
    tf.run("plan -refresh=false").exits(0).says(&["must stay off", "Writes that etcd-0000 missed are lost"]);
    tf.run("apply -auto-approve -refresh=false").exits(0);
    assert_eq!(tf.member_names(4), ["etcd-0000", "etcd-0003", "etcd-0004"]);
    assert_ne!(tf.cluster()["cluster_id"], cluster_id);
    lab.plug(2);
    lab.plug(3);
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 4, 5]);
}

fn a_killed_rebuild_from_a_survivor_that_runs_on_is_finished() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&first_cluster()).apply_only();
    tf.etcdctl(2, "put last yes");
    lab.power_off(1);
    lab.power_off(3);
    tf.set(&cluster("size = 1\nhosts = [\"10.77.0.12\"]\nrestore {\nid = \"1\"\nfrom_member = \"etcd-0001\"\n}"));
    tf.run_until("apply -auto-approve -refresh=false", &["stop every member", "DELETE "]).kill();
    tf.run("apply -auto-approve -refresh=false").exits(0);
    tf.has_no_changes();
    assert_eq!((tf.member_names(2).join(" "), tf.value(2, "last")), ("etcd-0001".into(), "yes".into()));
}

fn the_survivor_that_is_furthest_ahead_is_named() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |size: u8, more: &str| {
        cluster(&format!("size = {size}\nhosts = [\"10.77.0.11\"]\nanti_affinity = false\n{more}"))
    };
    tf.set(&config(5, "")).apply_only();
    let (login, second) = (tf.credentials(), "https://10.77.0.11:2381");
    lab.docker(1, "kill etcd-etcd-0000");
    // A member notes an entry as committed together with the next one.
    for key in ["late", "later"] {
        eventually("a write", || login.etcdctl(lab.file(""), second, &format!("put {key} yes")).code == 0);
    }
    lab.on(
        1,
        "docker kill etcd-etcd-0001; docker rm -f etcd-etcd-000{2,3,4}; rm -r /var/lib/etcd/etcd-000{2,3,4}.etcd",
    );
    tf.refuses(&["rebuild from etcd-0001, the survivor that is furthest ahead"]);
    tf.set(&config(2, "restore {\nid = \"1\"\nfrom_member = \"etcd-0001\"\n}"))
        .apply_until(&["by itself", "/start took"])
        .kill();
    tf.apply();
    assert_eq!((tf.value(1, "late"), lab.containers(1).len()), ("yes".into(), 2));
}

fn lost_members_that_return_join_the_rebuilt_cluster() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1])) + &member_resource(2) + &member_resource(3))).apply_only();
    lab.unplug(2);
    lab.unplug(3);
    tf.set(&cluster(&(members(&[1]) + "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}")));
    tf.run("apply -auto-approve -refresh=false").exits(0);
    let (load, cluster_id) = (tf.load(&[1]), tf.cluster()["cluster_id"].clone());

    // They still run, and are the majority of the old cluster and of the wanted one.
    lab.plug(2);
    lab.plug(3);
    tf.set(&cluster(&members(&THREE))).apply().says(&["Old data was left in place"]);
    assert_eq!((tf.member_names(3).len(), &tf.cluster()["cluster_id"]), (3, &cluster_id));
    load.verify(&tf.credentials(), &THREE);
}

fn a_host_may_get_a_new_address_and_a_new_system() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |host, more: &str| cluster(&(member("m1", host, "") + more));
    tf.set(&config(1, "")).apply_only();
    tf.etcdctl(1, "put state old");
    lab.on(1, "ip addr del 10.77.0.11/24 dev eth0; ip addr add 10.77.0.19/24 dev eth0");
    tf.set(&config(9, "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}"));
    tf.run("apply -auto-approve -refresh=false").exits(0).never_says("were left on its host");
    assert_eq!(tf.value(9, "state"), "old");

    // Only the data disk is left, and it also holds the data from before the restore.
    tf.etcdctl(9, "put state new");
    lab.on(1, "docker rm -f etcd-m1; rm -r /etc/flexkube");
    tf.apply();
    assert_eq!(tf.value(9, "state"), "new");
}
