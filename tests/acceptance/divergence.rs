//! A member that serves other data than the rest.

use crate::lab::systemd;
use crate::lab::terraform::{Said, Terraform, cluster, members};
use crate::lab::{Daemon, Lab, eventually, read, shell};
use std::process::Command;

crate::tests![
    a_follower_with_a_changed_value_gives_no_snapshot_and_is_replaced,
    the_supervisor_replaces_a_leader_with_a_changed_value,
    a_supervisor_that_starts_archives_no_changed_value,
    without_a_majority_the_user_chooses,
    a_large_database_is_compared_by_doctor_and_then_by_the_plan,
    a_corruption_alarm_in_a_snapshot_is_cleared,
];

const THREE: [usize; 3] = [1, 2, 3];
pub const RIGHT: &str = "the-right-value";
const WRONG: &str = "the-wrong-value";

/// `tool` is `docker`, `podman` or `systemctl`.
pub fn change_the_value(lab: &Lab, tf: &Terraform, host: usize, tool: &str) {
    tf.etcdctl(host, &format!("put key {RIGHT}"));
    let database = format!("/var/lib/etcd/m{host}.etcd/member/snap/db");
    lab.on(
        host,
        &format!(
            "{tool} stop etcd-m{host}
             for offset in $(grep -abo {RIGHT} {database} | cut -d: -f1); do
               printf {WRONG} | dd of={database} bs=1 seek=$offset conv=notrunc status=none
             done
             {tool} start etcd-m{host}"
        ),
    );
    let login = tf.credentials();
    eventually("the changed value", || login.etcdctl(lab.file(""), &login.url(host), "get key").text.contains(WRONG));
}

fn contains(file: &std::path::Path, text: &str) -> bool {
    Said::of(Command::new("grep").args(["-qa", text]).arg(file)).code == 0
}

fn old_data_stays(lab: &Lab, host: usize) -> bool {
    contains(&lab.path(host, &format!("/var/lib/etcd/m{host}.etcd/member/snap/db")), WRONG)
}

pub fn make_leader(tf: &Terraform, host: usize) {
    let leader = tf.leader(&THREE);
    if leader != host {
        tf.etcdctl(leader, &format!("move-leader {}", tf.member_id(leader, &format!("m{host}"))));
    }
}

/// Of two followers that are level, a snapshot prefers the last.
fn a_follower_with_a_changed_value_gives_no_snapshot_and_is_replaced() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&THREE) + "purge_data = true"))).apply_only();
    make_leader(&tf, 1);
    change_the_value(&lab, &tf, 3, "docker");
    tf.save_snapshot("s.db");
    assert!(contains(&tf.directory.join("s.db"), RIGHT) && !contains(&tf.directory.join("s.db"), WRONG));

    let (load, mark) = (tf.load(&THREE), lab.mark());
    Said::of(&mut tf.cli("status")).exits(1).says(&["m3 10.77.0.13 diverged", "m3: its data differs"]);
    tf.has_changes().says(&["remove m3 from the cluster: its data differs"]);
    tf.apply();
    assert_eq!((tf.value(3, "key"), lab.started_since(mark)), (RIGHT.into(), vec!["m3".into()]));
    assert!(old_data_stays(&lab, 3));
    load.verify(&tf.credentials(), &THREE);
}

fn the_supervisor_replaces_a_leader_with_a_changed_value() {
    let lab = Lab::with_systemd(3);
    let tf = lab.terraform();
    tf.set(&systemd::cluster(&(systemd::preinstalled(0) + &members(&THREE)))).apply_only();
    change_the_value(&lab, &tf, 2, "systemctl");
    make_leader(&tf, 2);
    let (load, log) = (tf.load(&THREE), lab.file("supervisor.log"));
    let _supervisor = Daemon::start(&tf.cli("supervise --interval 1s"), &log);
    let login = tf.credentials();
    eventually("the right value", || login.etcdctl(lab.file(""), &login.url(2), "get key").text.contains(RIGHT));
    assert!(read(&log).contains("the data of m2 differs") && old_data_stays(&lab, 2));
    load.verify(&login, &THREE);
}

/// The member with the changed value is the quickest to answer, as the SSH logins of the others are slow.
fn a_supervisor_that_starts_archives_no_changed_value() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    drop(tf.start_archiving("archive", ""));
    change_the_value(&lab, &tf, 1, "docker");
    for host in [2, 3] {
        shell(&format!("tc qdisc add dev h{host} root tbf rate 400kbit burst 2k limit 4m"));
    }
    let _supervisor = tf.start_archiving("archive", "");
    let segment = &tf.archived_files(".changes")[0];
    assert!(contains(segment, RIGHT) && !contains(segment, WRONG));
}

fn without_a_majority_the_user_chooses() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let config = |hosts: &[usize]| cluster(&(members(hosts) + "purge_data = true"));
    tf.set(&config(&[1, 2])).apply_only();
    change_the_value(&lab, &tf, 2, "docker");
    Said::of(&mut tf.cli("snapshot --to s.db")).exits(1).says(&["no majority"]);
    tf.set(&config(&THREE)).refuses(&["The members have different data", "m1 and m2"]);
    assert_eq!(tf.member_names(1), ["m1", "m2"]);
    tf.set(&config(&[1])).apply();
    assert_eq!((tf.member_names(1), tf.value(1, "key")), (vec!["m1".into()], RIGHT.into()));
    assert!(old_data_stays(&lab, 2));
}

fn a_large_database_is_compared_by_doctor_and_then_by_the_plan() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    tf.fill(66);
    change_the_value(&lab, &tf, 2, "docker");
    tf.has_no_changes();
    Said::of(&mut tf.cli("doctor")).exits(1).says(&["m2 [divergence]"]).never_says("m1 [divergence]");
    tf.apply();
    assert_eq!(tf.value(2, "key"), RIGHT);
}

fn a_corruption_alarm_in_a_snapshot_is_cleared() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let login = tf.credentials();
    crate::lab::load::block_on(async {
        let mut client = login.connect(&login.url(1)).await.unwrap();
        client.alarm(etcd_client::AlarmAction::Activate, etcd_client::AlarmType::Corrupt, None).await.unwrap();
    });
    tf.save_snapshot("s.db");
    tf.set(&cluster(&(members(&THREE) + "restore {\nid = \"1\"\nfrom = \"s.db\"\n}"))).apply();
    assert_eq!((tf.etcdctl(1, "alarm list"), tf.etcdctl(2, "put key value")), (String::new(), "OK".into()));
}
