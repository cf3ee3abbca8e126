//! What a destroy keeps, what it purges, and what protects a cluster from it.

use crate::lab::terraform::{cluster, member, members};
use crate::lab::{Lab, write};

crate::tests![
    deletion_protection_refuses_a_destroy_and_an_empty_cluster,
    a_create_does_not_take_the_place_of_a_cluster_that_runs,
    destroy_keeps_data_that_only_the_same_members_resume,
    data_with_no_record_is_resumed_only_by_the_same_members,
    purge_data_comes_with_no_restart_and_empties_the_data_directory,
    purging_spares_a_successor_on_the_same_machine,
];

fn deletion_protection_refuses_a_destroy_and_an_empty_cluster() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&[1]) + "deletion_protection = true"))).apply();
    let runs = lab.runs(&[1]);
    tf.run("destroy -auto-approve").exits(1).says(&["deletion_protection"]);
    tf.set(&cluster("deletion_protection = true")).refuses(&["deletion_protection"]);
    tf.set(&cluster(&members(&[1]))).apply();
    assert_eq!(lab.runs(&[1]), runs);
    tf.destroy();
    assert!(lab.containers(1).is_empty());
}

fn a_create_does_not_take_the_place_of_a_cluster_that_runs() {
    let lab = Lab::new(1);
    let (tf, config) = (lab.terraform(), cluster(&members(&[1])));
    tf.set(&config).apply();
    let runs = lab.runs(&[1]);
    lab.workspace("second").set(&config).refuses(&["Another cluster runs on these hosts", "terraform import"]);
    tf.set(&cluster(&(members(&[1]) + "lifecycle {\ncreate_before_destroy = true\n}")));
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main")
        .exits(1)
        .says(&["Another cluster runs on these hosts"]);
    tf.set(&config).has_no_changes();
    assert_eq!(lab.runs(&[1]), runs);
}

fn destroy_keeps_data_that_only_the_same_members_resume() {
    let lab = Lab::new(3);
    let (tf, three) = (lab.terraform(), cluster(&members(&[1, 2, 3])));
    tf.set(&three).apply();
    tf.etcdctl(1, "put kept yes");
    tf.destroy();
    assert_eq!((lab.containers(1), lab.on(1, "find /etc/flexkube -type f ! -name '*json*'")), (vec![], String::new()));
    tf.set(&cluster(&members(&[1]))).refuses(&[
        "The hosts hold data of other members",
        "/var/lib/etcd/m1.etcd",
        "data_dir",
    ]);
    tf.set(&three).apply().says(&["resumed earlier data"]);
    assert_eq!(tf.value(3, "kept"), "yes");
}

fn data_with_no_record_is_resumed_only_by_the_same_members() {
    let lab = Lab::new(3);
    let (tf, three) = (lab.terraform(), cluster(&members(&[1, 2, 3])));
    tf.set(&three).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf.set(&cluster("")).has_changes().says(&["will stop"]);
    tf.apply();
    assert!((1..=3).all(|host| lab.containers(host).is_empty()));
    // This is how the Go provider leaves its data.
    (1..=3).for_each(|host| drop(lab.on(host, "rm -r /etc/flexkube")));
    tf.set(&cluster(&members(&[1, 2]))).refuses(&["also has the members m3"]);
    tf.set(&three).apply().says(&["resumed earlier data"]);
    assert_eq!(tf.value(2, "kept"), "yes");
}

fn purge_data_comes_with_no_restart_and_empties_the_data_directory() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1, 2]))).apply_only();
    let runs = lab.runs(&[1, 2]);
    // Nor do the members' order and the cluster's name restart anybody.
    tf.set(&cluster(&(members(&[2, 1]) + "name = \"other\"\npurge_data = true"))).apply();
    assert_eq!(lab.runs(&[1, 2]), runs);
    tf.destroy();
    assert_eq!(lab.on(1, "ls -A /var/lib/etcd/m1.etcd"), "");
}

fn purging_spares_a_successor_on_the_same_machine() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    lab.on(1, "ip addr add 10.77.0.19/24 dev eth0");
    let config = |name: &str, host| {
        let moving = member(name, host, "data_dir = \"/var/lib/store\"");
        let staying = member("m2", 2, "listen_address = \"0.0.0.0\"");
        cluster(&format!("purge_data = true\nextra_sans = [\"10.77.0.11\"]\n{moving}{staying}"))
    };
    tf.set(&config("old", 1)).apply_only();
    // Nor does a join that fails take along what it found there.
    let kept = lab.path(2, "/var/lib/etcd/m3.etcd/member/snap/db");
    write(&kept, "an earlier cluster's");
    let failing =
        member("m3", 2, "client_port = 3379\npeer_port = 3380\nextra_args = { auto-compaction-mode = \"never\" }");
    tf.set(&config("old", 1).replacen("member {", &(failing + "member {"), 1)).refuses(&["m3 did not catch up"]);
    assert!(kept.exists());
    let load = tf.load(&[2]);
    tf.set(&config("new", 9)).apply();
    lab.docker(1, "restart -t 0 etcd-new");
    lab.on(2, "</dev/tcp/127.0.0.1/2379");
    load.await_a_write();
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[2]);
}
