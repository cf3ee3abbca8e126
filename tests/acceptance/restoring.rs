//! Restores from a snapshot.

use crate::lab::terraform::{SSH, Said, Terraform, addresses, cluster, member_resource, members};
use crate::lab::{Daemon, Lab, etcd_tool, eventually, read, write};

crate::tests![
    a_damaged_snapshot_or_deletion_protection_refuses_a_restore,
    a_restore_that_one_host_has_no_room_for_changes_nothing,
    a_restore_that_is_cut_off_while_it_is_staged_changes_nothing,
    a_restore_that_is_killed_at_its_switch_is_finished_even_without_its_block,
    a_restore_survives_kills_and_gives_a_new_cluster_with_later_revisions,
    a_member_that_is_not_root_is_restored_in_place;
    slow:
    an_unknown_id_restores_beside_a_supervisor_and_an_old_id_does_not,
    a_killed_restore_is_finished_on_the_hosts_that_are_left,
];

const THREE: [usize; 3] = [1, 2, 3];

fn restoring(hosts: &[usize], id: &str, file: &str) -> String {
    cluster(&format!("{}restore {{\nid = {id:?}\nfrom = {file:?}\n}}", members(hosts)))
}

/// Creates a cluster whose key `state` is "new", and is "old" in the snapshot `good.db`.
fn with_a_snapshot(lab: &Lab, config: &str) -> Terraform {
    let tf = lab.terraform();
    tf.set(config).apply_only();
    tf.etcdctl(1, "put state old");
    tf.fill(3);
    tf.save_snapshot("good.db");
    tf.etcdctl(1, "put state new");
    tf
}

fn a_damaged_snapshot_or_deletion_protection_refuses_a_restore() {
    let lab = Lab::new(1);
    let tf = with_a_snapshot(&lab, &cluster(&members(&[1])));
    let (runs, mut bytes) = (lab.runs(&[1]), std::fs::read(tf.directory.join("good.db")).unwrap());
    write(tf.directory.join("cut.db"), &bytes[..bytes.len() / 2]);
    bytes[9000] ^= 1;
    write(tf.directory.join("corrupt.db"), bytes);
    tf.set(&restoring(&[1], "1", "cut.db")).has_changes().says(&["will be replaced", "cut.db"]);
    tf.refuses(&["is cut off"]);
    tf.set(&restoring(&[1], "1", "corrupt.db")).refuses(&["does not match its SHA-256"]);
    tf.set(&restoring(&[1], "1", "good.db").replace("restore {", "deletion_protection = true\nrestore {"))
        .refuses(&["deletion_protection"]);
    assert_eq!((lab.runs(&[1]), tf.value(1, "state")), (runs, "new".into()));
}

fn a_restore_that_one_host_has_no_room_for_changes_nothing() {
    let lab = Lab::new(2);
    let tf = with_a_snapshot(&lab, &cluster(&members(&[1, 2])));
    let (runs, annex) = (lab.runs(&[1, 2]), "/var/lib/etcd/m2.etcd/flexkube");
    lab.on(2, &format!("mkdir -p {annex}; mount -t tmpfs -o size=1m tmpfs {annex}"));
    tf.set(&restoring(&[1, 2], "1", "good.db")).refuses(&["Cannot stage the snapshot for m2", "no space left"]);
    assert_eq!((lab.runs(&[1, 2]), tf.value(2, "state")), (runs, "new".into()));
}

fn a_restore_that_is_cut_off_while_it_is_staged_changes_nothing() {
    let lab = Lab::new(2);
    let tf = with_a_snapshot(&lab, &cluster(&members(&[1, 2])));
    let runs = lab.runs(&[1, 2]);
    let staged = || lab.on(1, "ls -d /var/lib/etcd/m1.etcd/flexkube/*/member || true").lines().count();
    tf.set(&restoring(&[1, 2], "1", "good.db"));
    tf.apply_until(&["stage the snapshot", "PUT "]).interrupt().exits(1).says(&["Interrupted"]);
    assert_eq!(staged(), 0);

    let mut running = tf.apply_until(&["stage the snapshot"]);
    // With one host frozen, the other's copy is whole and the restore cannot go on.
    lab.on(2, "kill -STOP $(cat /run/docker.pid)");
    running.thaw();
    eventually("a staged copy", || staged() > 0);
    running.kill();
    lab.on(2, "kill -CONT $(cat /run/docker.pid)");
    assert_eq!((lab.runs(&[1, 2]), tf.value(2, "state")), (runs, "new".into()));
    tf.apply_only();
    assert_eq!((staged(), tf.value(2, "state")), (1, "old".into()), "the copy of the killed restore is gone");
    assert_eq!([lab.containers(1), lab.containers(2)], [["etcd-m1"], ["etcd-m2"]]);
}

fn a_restore_that_is_killed_at_its_switch_is_finished_even_without_its_block() {
    let lab = Lab::new(1);
    let tf = with_a_snapshot(&lab, &cluster(&members(&[1])));
    tf.set(&restoring(&[1], "1", "good.db")).kill_at("stop every member");
    tf.set(&cluster(&members(&[1]))).has_changes().says(&["will be replaced", "any apply finishes it"]);
    tf.apply();
    assert_eq!(tf.value(1, "state"), "old");
}

fn a_restore_survives_kills_and_gives_a_new_cluster_with_later_revisions() {
    let lab = Lab::new(3);
    let tf = with_a_snapshot(&lab, &(cluster(&members(&[1, 2])) + &member_resource(3)));
    let cluster_id = tf.cluster_id(1);
    tf.set(&(restoring(&[1, 2], "1", "good.db") + &member_resource(3)));
    tf.apply_until(&["stop every member", "DELETE "]).kill();
    tf.apply_until(&["start m", "/start took"]).kill();
    tf.apply();
    assert_eq!((tf.member_names(3).join(" "), tf.value(3, "state")), ("m1 m2 m3".into(), "old".into()));
    assert_ne!(tf.cluster_id(3), cluster_id);
    assert_eq!(tf.cluster()["cluster_id"], format!("{:x}", tf.cluster_id(3)));
    assert!(lab.path(1, "/var/lib/etcd/m1.etcd/member/snap/db").exists(), "the old data stays");
    assert!(THREE.iter().all(|&host| lab.containers(host).len() == 1));
    let credentials = tf.credentials();
    credentials.etcdctl(lab.file(""), &credentials.url(1), "get state --rev=2").exits(1).says(&["has been compacted"]);
    assert!(tf.etcdctl(1, "put state newer -w fields").contains("\"Revision\" : 10000000"));
}

fn an_unknown_id_restores_beside_a_supervisor_and_an_old_id_does_not() {
    let lab = Lab::new(2);
    let tf = with_a_snapshot(&lab, &cluster(&members(&[1, 2])));
    tf.set(&restoring(&[1, 2], "1", "good.db")).apply_only();
    tf.etcdctl(1, "put state newer");
    tf.set(&cluster(&members(&[1, 2]))).apply();
    let _supervisor = Daemon::start(&tf.cli("supervise --listen 9379 --interval 1s"), &lab.file("supervisor.log"));
    eventually("the supervisor", || read(lab.file("supervisor.log")).contains("watching"));
    let unknown = restoring(&[1, 2], "2", "good.db").replace("id = \"2\"", "id = terraform_data.id.output");
    tf.set(&(unknown + "resource \"terraform_data\" \"id\" { input = \"2\" }"))
        .has_changes()
        .says(&["may be replaced"]);
    tf.apply();
    assert_eq!(tf.value(2, "state"), "old");
    tf.etcdctl(1, "put state newest");
    tf.set(&restoring(&[1, 2], "1", "good.db")).apply().says(&["has run before"]);
    assert_eq!(tf.value(2, "state"), "newest");
}

fn a_killed_restore_is_finished_on_the_hosts_that_are_left() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], id: &str| {
        cluster(&format!(
            "size = {}\nhosts = {}\nrestore {{\nid = {id:?}\nfrom = \"s.db\"\n}}",
            hosts.len(),
            addresses(hosts)
        ))
    };
    tf.set(&cluster(&members(&[4]))).apply_only();
    tf.etcdctl(4, "put kept yes");
    tf.save_snapshot("s.db");
    tf.destroy();
    tf.set(&config(&[1, 4], "1")).kill_at("stop every member");
    tf.apply_until(&["start etcd-", "/start took"]).kill();
    tf.set(&config(&[1], "1")).apply_only();

    // The new members' names are in no state, and the host of one never comes back.
    tf.set(&config(&THREE, "2")).apply_until(&["stop every member", "DELETE "]).kill();
    lab.on(3, "kill $(cat /run/sshd.pid); docker ps -aq | xargs -r docker rm -f");
    tf.set(&config(&[1, 2], "2")).apply();
    assert_eq!((tf.member_names(2).join(" "), tf.value(2, "kept")), ("etcd-0000 etcd-0001".into(), "yes".into()));

    tf.destroy();
    tf.set(&config(&[1, 2], "3")).apply_only().says(&["Nothing was restored"]);
}

fn a_member_that_is_not_root_is_restored_in_place() {
    let lab = Lab::new(1);
    let (tf, image) = (lab.terraform(), crate::lab::image(2));
    let (client, peer) = ("http://10.77.0.11:2379", "http://10.77.0.11:2380");
    lab.on(1, &format!(
        "install -d -o 900 -g 901 -m 700 /var/lib/store
         docker run -d --name store --network host --user 900:901 -v /var/lib/store:/store {image} etcd --name=m1 --data-dir=/store \
           --listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"
    ));
    let etcdctl =
        |arguments: &str| Said::of(etcd_tool("etcdctl").args(["--endpoints", client]).args(arguments.split(' ')));
    eventually("a write", || etcdctl("put state old").code == 0);
    etcdctl(&format!("snapshot save {}", tf.directory.join("s.db").display())).exits(0);
    etcdctl("put state new").exits(0);
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}"));
    tf.set(&cluster(&members(&[1]))).run("import flexkube_etcd_cluster.main 10.77.0.11").exits(0);
    tf.set(&cluster(&(members(&[1]) + "auth_enabled = true"))).refuses(&["without --client-cert-auth"]);
    tf.set(&cluster(&(members(&[1]) + "restore {\nid = \"1\"\nfrom = \"s.db\"\n}"))).apply();
    tf.set(&cluster(&members(&[1])));
    etcdctl("get state").exits(0).says(&["old"]);
    assert_eq!(lab.docker(1, "inspect -f {{.Config.User}} store"), "900:901");
    // The configuration never named its data_dir.
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(1).says(&["left data in /var/lib/store"]);
}
