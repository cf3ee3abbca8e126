//! Dead hosts, failed disks, alarms, and members that somebody else added.

use crate::lab::terraform::{Terraform, cluster, member_resource, members};
use crate::lab::{Lab, eventually, image};

crate::tests![
    a_dead_host_is_replaced_without_it,
    only_a_host_that_its_peers_cannot_reach_either_is_given_up_early,
    neither_a_space_alarm_nor_a_failed_disk_holds_up_a_replacement,
    a_larger_quota_clears_the_space_alarm_and_one_too_small_is_refused,
    the_last_member_to_get_its_quota_clears_the_alarm,
    a_learner_that_somebody_else_added_is_left_alone;
    slow:
    nothing_changes_while_most_hosts_are_dead,
];

const THREE: [usize; 3] = [1, 2, 3];

fn a_dead_host_is_replaced_without_it() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], more: &str| cluster(&format!("image = {:?}\n{}{more}", image(1), members(hosts)));
    tf.set(&config(&THREE, "")).apply_only();
    let (load, runs) = (tf.load(&[1, 2, 3, 4]), lab.runs(&[1, 2]));
    lab.unplug(3);
    load.await_a_write();
    tf.set(&config(&THREE, "extra_args = { snapshot-count = 99 }"))
        .refuses(&["The host 10.77.0.13 cannot be reached", "would cost the quorum"]);
    tf.set(&config(&[1, 2, 4], "")).apply().says(&["container and keys were left"]);
    assert_eq!((tf.member_names(4).join(" "), lab.runs(&[1, 2])), ("m1 m2 m4".into(), runs));
    let log = lab.logs(1, "etcd-m1");
    assert!(log.find("\"removed member\"").unwrap() < log.rfind("\"added member\"").unwrap(), "m3 must leave first");

    // It returns with its old container and data.
    lab.plug(3);
    tf.set(&config(&THREE, "")).apply().says(&["Old data was left in place"]);
    load.verify(&tf.credentials(), &THREE);
}

fn only_a_host_that_its_peers_cannot_reach_either_is_given_up_early() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let leader = tf.leader(&THREE);
    let follower = leader % 3 + 1;
    let drop_ports = |ports: &str| {
        let chain = "nft add table ip dead; nft add chain ip dead in '{ type filter hook input priority 0; }'";
        lab.on(follower, &format!("{chain}; nft add rule ip dead in tcp dport {ports} drop"));
    };
    drop_ports("22");
    tf.has_no_changes().says(&["does not answer within"]).never_says("cannot connect to it either");
    drop_ports("2379-2380");
    // The probe of a host that is itself slow to answer does not count.
    eventually("a plan that gives the host up", || {
        tf.has_no_changes().flowed().contains("cannot connect to it either")
    });
}

fn nothing_changes_while_most_hosts_are_dead() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let runs = lab.runs(&THREE);
    lab.unplug(2);
    lab.unplug(3);
    tf.refuses(&["The cluster has no quorum", "from_member = \"m1\""]);
    tf.run("destroy -auto-approve -refresh=false").exits(1).says(&["Most hosts cannot be reached"]);
    assert_eq!(lab.runs(&THREE), runs);
    lab.plug(2);
    tf.run("destroy -auto-approve -refresh=false").exits(0).says(&["10.77.0.13 cannot be reached", "etcd-m3"]);
    assert!(lab.containers(1).is_empty() && lab.containers(2).is_empty());
}

fn with_quota(hosts: &[usize], bytes: u32) -> String {
    cluster(&format!("{}extra_args = {{ quota-backend-bytes = {bytes} }}", members(hosts)))
}

fn raise_the_space_alarm(tf: &Terraform) {
    let (login, put) = (tf.credentials(), format!("put big {}", "x".repeat(100_000)));
    eventually("the alarm", || {
        login.etcdctl(tf.directory.clone(), &login.url(1), &put).text.contains("space exceeded")
    });
}

fn has_the_space_alarm(tf: &Terraform) -> bool {
    tf.etcdctl(1, "alarm list").contains("NOSPACE")
}

fn neither_a_space_alarm_nor_a_failed_disk_holds_up_a_replacement() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&with_quota(&THREE, 1 << 20)).apply_only();
    raise_the_space_alarm(&tf);
    lab.on(3, "mount --bind -o ro /etc/flexkube /etc/flexkube");
    tf.set(&with_quota(&[1, 2, 4], 1 << 20)).apply().says(&["raised the alarm NOSPACE", "Cannot clean up after m3"]);
    assert_eq!((tf.member_names(4).join(" "), has_the_space_alarm(&tf)), ("m1 m2 m4".into(), true));
}

fn a_larger_quota_clears_the_space_alarm_and_one_too_small_is_refused() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&with_quota(&[1, 2], 1 << 20)).apply_only();
    raise_the_space_alarm(&tf);
    tf.set(&with_quota(&[1, 2], 64 << 20)).apply();
    assert!(!has_the_space_alarm(&tf));
    tf.etcdctl(2, "put a b");
    let runs = lab.runs(&[1, 2]);
    tf.set(&with_quota(&[1, 2], 1 << 16)).refuses(&["would have a quota of 65536 bytes"]);
    assert_eq!(lab.runs(&[1, 2]), runs);
}

fn the_last_member_to_get_its_quota_clears_the_alarm() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |quota| with_quota(&[1], quota) + &member_resource(2);
    tf.set(&config(1 << 20)).apply_only();
    raise_the_space_alarm(&tf);
    let running = tf.set(&config(64 << 20)).apply_until(&["restart m1", "restart m2"]);
    assert!(has_the_space_alarm(&tf));
    running.resume().exits(0);
    assert!(!has_the_space_alarm(&tf));
    tf.etcdctl(2, "put a b");
}

fn a_learner_that_somebody_else_added_is_left_alone() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "member add x --learner --peer-urls=https://10.77.0.12:9380");
    tf.has_no_changes().says(&["https://10.77.0.12:9380 is not managed here"]);
    tf.set(&cluster(&members(&[1, 2]))).refuses(&["which no resource manages, is a learner"]);
    assert_eq!(tf.member_names(1), ["?", "m1"]);
}
