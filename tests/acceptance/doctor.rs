//! `doctor` and `status`, each beside a fault that is provoked on the hosts. `space.rs` and `divergence.rs` have the rest.

use crate::lab::terraform::{Said, Terraform, addresses, cluster, member, members};
use crate::lab::{Daemon, Lab, eventually, image, ip, read, shell};
use serde_json::Value;
use std::net::UdpSocket;
use std::time::Duration;

crate::tests![
    a_healthy_cluster_under_load_has_no_finding,
    starved_members_are_named_and_not_taken_for_lost,
    a_slow_disk_is_named,
    a_disk_is_named_whose_fsyncs_are_too_slow_for_many_to_be_measured,
    a_long_round_trip_is_held_against_the_heartbeat,
    a_blocked_peer_port_is_named,
    frequent_elections_and_a_wrong_clock_are_found,
    what_will_hurt_later_is_found,
    status_tells_a_member_down_from_a_lost_quorum_in_every_cluster,
];

const THREE: [usize; 3] = [1, 2, 3];

fn three(lab: &Lab, more: &str) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&THREE) + more))).apply_only();
    tf
}

/// Each as its check, and its member if it has one. The text is for a failed assertion.
fn findings(tf: &Terraform) -> (Vec<String>, String) {
    let said = Said::of(&mut tf.cli("doctor --json"));
    let diagnosis: Value = serde_json::from_str(&said.text).unwrap_or_else(|_| panic!("{}", said.text));
    let name =
        |found: &Value| format!("{} {}", found["check"].as_str().unwrap(), found["member"].as_str().unwrap_or("-"));
    let names: Vec<_> = diagnosis["findings"].as_array().unwrap().iter().map(name).collect();
    assert_eq!(said.code, i32::from(!names.is_empty()));
    (names, said.text)
}

#[track_caller]
fn assert_finds(tf: &Terraform, check: &str, expected: &[&str]) {
    let (names, text) = findings(tf);
    let members: Vec<_> = names.iter().filter_map(|name| name.strip_prefix(&format!("{check} "))).collect();
    assert_eq!(members, expected, "{text}");
}

fn a_healthy_cluster_under_load_has_no_finding() {
    let lab = Lab::new(3);
    let tf = three(&lab, "auth_enabled = true");
    let _load = tf.load(&THREE);
    Said::of(&mut tf.cli("doctor")).exits(0).says(&["no findings"]).never_says("Not checked");
}

fn starved_members_are_named_and_not_taken_for_lost() {
    let lab = Lab::new(3);
    let tf = three(&lab, "");
    let log = lab.file("supervisor.log");
    [2, 3].iter().for_each(|&host| drop(lab.docker(host, &format!("update --cpus 0.01 etcd-m{host}"))));
    assert_finds(&tf, "starved", &["m2", "m3"]);

    // A member that is frozen is as slow as can be.
    let signal = |name| THREE.iter().for_each(|&host| drop(lab.on(host, &format!("pkill -{name} -x etcd"))));
    signal("STOP");
    let _supervisor = Daemon::start(&tf.cli("supervise --snapshot-to backups"), &log);
    eventually("the snapshot to fail", || read(&log).contains("snapshot failed"));
    assert!(read(&log).contains("although they run") && !read(&log).contains("No member serves"), "{}", read(&log));
}

fn a_slow_disk_is_named() {
    assert_eq!(findings_with_fsyncs_of(60), ["slow-fsync m2", "slow-commit m2"]);
}

fn a_disk_is_named_whose_fsyncs_are_too_slow_for_many_to_be_measured() {
    assert!(findings_with_fsyncs_of(2500).contains(&"slow-fsync m2".into()));
}

/// Slows the disk of m2 to so many milliseconds, and gives the findings about disks.
fn findings_with_fsyncs_of(milliseconds: u32) -> Vec<String> {
    let lab = Lab::new(3);
    let tf = three(&lab, "");
    // A leader's slow disk holds up doctor's own writes, and so leaves the fewest operations to measure.
    crate::divergence::make_leader(&tf, 2);
    let mut strace = lab.command_on(2, "strace");
    strace.args([
        "-f",
        "-e",
        "trace=fdatasync",
        "-e",
        &format!("inject=fdatasync:delay_exit={milliseconds}000"),
        "-p",
        &lab.on(2, "pgrep -x etcd"),
    ]);
    let _strace = Daemon::start(&strace, &lab.file("strace.log"));
    eventually("strace", || read(lab.file("strace.log")).contains("attached"));
    let (names, text) = findings(&tf);
    println!("{text}");
    names.into_iter().filter(|name| name.starts_with("slow-")).collect()
}

/// Datagrams that go round and round keep a queue standing in front of a slow link to host 3.
fn a_long_round_trip_is_held_against_the_heartbeat() {
    let lab = Lab::new(3);
    let tf = three(&lab, "extra_args = { heartbeat-interval = 20, election-timeout = 2000 }");
    shell("tc qdisc add dev h3 root tbf rate 4mbit burst 4k limit 4m");
    let (near, far) = (UdpSocket::bind("10.77.0.1:7").unwrap(), lab.beside(3, || UdpSocket::bind((ip(3), 7)).unwrap()));
    (0..40).for_each(|_| drop(near.send_to(&[0; 1400], (ip(3), 7))));
    for socket in [near, far] {
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        std::thread::spawn(move || {
            let mut datagram = [0; 1400];
            while let Ok((_, from)) = socket.recv_from(&mut datagram) {
                socket.send_to(&datagram, from).ok();
            }
        });
    }
    // The queue drains whenever one of those threads gets no CPU, and doctor rightly takes the shortest round trip.
    eventually("the finding", || {
        let (names, text) = findings(&tf);
        names.contains(&"round-trip m1".into()) && text.contains("A round trip to m3")
    });
}

fn a_blocked_peer_port_is_named() {
    let lab = Lab::new(3);
    let tf = three(&lab, "");
    // Without the rule for answers, open connections would deliver Raft's messages until their TCP windows are full.
    let rules = "tcp dport 2380 drop; tcp sport 2380 drop;";
    let drop_port = |chain| format!("chain {chain} {{ type filter hook {chain} priority 0; {rules} }};");
    lab.on(3, &format!("nft 'table inet lab {{ {} {} }}'", drop_port("input"), drop_port("output")));
    let login = tf.credentials();
    eventually("an election", || login.etcdctl(lab.file(""), &login.url(1), "put key value").code == 0);
    Said::of(&mut tf.cli("status"))
        .exits(1)
        .says(&["m3 10.77.0.13 unhealthy", "m1, m2 cannot connect to its peer port"]);
    Said::of(&mut tf.cli("doctor"))
        .exits(1)
        .says(&["m3 [unhealthy]", "m3 [peer-unreachable]: m1 and m2 cannot connect"]);
}

/// All hosts share one kernel, so only the programs that sshd starts can have another time.
fn frequent_elections_and_a_wrong_clock_are_found() {
    let lab = Lab::new(3);
    let tf = three(&lab, "");
    for _ in 0..6 {
        let leader = tf.leader(&THREE);
        tf.etcdctl(leader, &format!("move-leader {}", tf.member_id(leader, &format!("m{}", leader % 3 + 1))));
    }
    let library = shell("ls /usr/lib/*/faketime/libfaketime.so.1");
    lab.configure_sshd(2, &format!("SetEnv LD_PRELOAD={library} FAKETIME=-3\n"));
    let (names, text) = findings(&tf);
    assert!(names.len() == 2 && names[0].starts_with("elections") && names[1] == "clock-skew m2", "{text}");
    assert!(text.contains("s behind"), "{text}");
}

fn what_will_hurt_later_is_found() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    lab.on(2, "mkdir -p /var/lib/etcd; mount -t tmpfs -o size=200m tmpfs /var/lib/etcd");
    let zones = format!("zones = {{ {:?} = \"north\", {:?} = \"north\" }}", ip(1), ip(2));
    let body = format!(
        "image = {:?}\nsize = 2\nhosts = {}\n{zones}\nvalidity_duration = \"10d\"\n",
        image(0),
        addresses(&[1, 2])
    );
    let client = "resource \"flexkube_etcd_certificate\" \"app\" {\ncluster = flexkube_etcd_cluster.main.access\n}\n";
    tf.set(&(cluster(&body) + client)).apply_only();
    lab.on(1, "cd /var/lib/etcd/etcd-0000.etcd; mkdir -p flexkube/1-old/member/snap; cp member/snap/db flexkube/1-old/member/snap/");
    Said::of(&mut tf.cli("doctor"))
        .exits(1)
        .says(&[
            "etcd-0001 [free-disk]",
            "etcd-0000 [certificate]: One of its certificates or its CA expires in 9 days",
            "The certificate of flexkube_etcd_certificate.app expires in 9 days",
            "etcd-0000 [version]",
            "Set version to 3.4.32",
            "[even-size]",
            "The zone north holds a majority",
            "etcd-0000 [leftover-data]: /var/lib/etcd/etcd-0000.etcd/flexkube/1-old/member",
        ])
        .never_says("etcd-0000 [free-disk]")
        .never_says("etcd-0001 [leftover-data]");
}

fn status_tells_a_member_down_from_a_lost_quorum_in_every_cluster() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let other = cluster(&member("o1", 1, "client_port = 2479\npeer_port = 2480")).replace("\"main\"", "\"other\"");
    tf.set(&(cluster(&members(&THREE)) + &other)).apply_only();
    let status = || Said::of(&mut tf.cli("status"));
    status().exits(0).says(&["QUOTA LAG", "main is healthy", "other is healthy"]);
    lab.docker(3, "stop etcd-m3");
    status()
        .exits(1)
        .says(&["main is NOT healthy, but has a quorum", "m3: its container is stopped"])
        .never_says("no quorum");
    lab.docker(2, "kill etcd-m2");
    status().exits(1).says(&["main has no quorum", "m2: its container is stopped", "other is healthy"]);
    let all: Value = serde_json::from_str(&Said::of(&mut tf.cli("status --json")).text).unwrap();
    assert_eq!((&all[0]["has_quorum"], &all[1]["members"][0]["quota_bytes"]), (&false.into(), &(2_i64 << 30).into()));
    lab.on(3, "kill $(cat /run/sshd.pid)");
    assert_eq!(findings(&tf).0, ["quorum -", "unhealthy m1", "unhealthy m2", "unreachable m3"]);
}
