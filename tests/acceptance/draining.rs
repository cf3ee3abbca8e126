//! `drain` and `resume`, and `logs`, on every runtime.

use crate::lab::systemd::{self, preinstalled};
use crate::lab::terraform::{Said, Terraform, cluster, member, member_resource, members};
use crate::lab::{Daemon, Lab, eventually, image, ip, read};

crate::tests![
    hosts_of_every_runtime_are_patched_beside_a_supervisor,
    only_one_of_two_drains_passes,
    a_drained_member_stays_stopped_through_a_roll_and_gets_its_settings,
    a_host_is_drained_only_if_every_cluster_on_it_agrees,
    logs_are_followed_through_a_restart_under_every_runtime,
];

const THREE: [usize; 3] = [1, 2, 3];

/// m1 runs under systemd, m2 under Docker and m3 under Podman.
fn of_every_runtime(lab: &Lab) -> Terraform {
    lab.enable_docker(2);
    lab.enable_podman(3, &[2]);
    let under = |runtime: &str| format!("runtime = {runtime:?}\nimage = {:?}", image(2));
    let all =
        member("m1", 1, &preinstalled(2)) + &member("m2", 2, &under("docker")) + &member("m3", 3, &under("podman"));
    let tf = lab.terraform();
    tf.set(&systemd::cluster(&all)).apply_only();
    tf
}

fn command(tf: &Terraform, verb: &str, host: usize) -> Said {
    Said::of(&mut tf.cli(&format!("{verb} {}", ip(host))))
}

fn listens(host: usize) -> bool {
    std::net::TcpStream::connect((ip(host), 2379)).is_ok()
}

fn hosts_of_every_runtime_are_patched_beside_a_supervisor() {
    let lab = Lab::with_systemd(3);
    let tf = of_every_runtime(&lab);
    let (load, ids, log) = (tf.load(&THREE), tf.etcdctl(1, "member list"), lab.file("supervisor.log"));
    let _supervisor =
        Daemon::start(&tf.cli("supervise --interval 2s --snapshot-to backups --snapshot-interval 3s"), &log);
    for host in THREE {
        command(&tf, "drain", host).exits(0);
        let mark = lab.mark();
        lab.reboot(host);
        let snapshots = || read(&log).matches("saved").count();
        let before = snapshots();
        eventually("a snapshot", || snapshots() > before);
        // A plan reports a helper container of the supervisor that the reboot has interrupted or slowed down, while it lasts.
        eventually("an empty plan", || {
            let plan = tf.run("plan -detailed-exitcode").says(&[&format!("The member m{host} is drained")]);
            assert!(plan.code == 0 || plan.text.contains("remove what an interrupted run left"), "{}", plan.text);
            plan.code == 0
        });
        assert!(lab.started_since(mark).is_empty() && !listens(host));
        command(&tf, "resume", host).exits(0);
        assert_eq!(tf.etcdctl(host, "member list"), ids);
    }
    load.verify(&tf.credentials(), &THREE);
}

fn only_one_of_two_drains_passes() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1, 2])) + &member_resource(3))).apply_only();
    let load = tf.load(&THREE);
    command(&tf, "drain --check", 2).exits(0);
    Said::of(&mut tf.cli("drain 10.77.0.99")).exits(1).says(&["The hosts are 10.77.0.11, 10.77.0.12, 10.77.0.13"]);
    assert!(THREE.into_iter().all(listens));

    let mut drains = [2, 3].map(|host| Daemon::start(&tf.cli(&format!("drain {}", ip(host))), &lab.file("drains")));
    let passed = drains.each_mut().map(|drain| drain.0.wait().unwrap().success());
    assert!(passed[0] != passed[1], "{}", read(lab.file("drains")));
    assert_eq!([2, 3].map(|host| !listens(host)), passed);
    command(&tf, "drain --check", 1).exits(1).says(&["would cost the quorum", "(drained)"]);
    [2, 3].into_iter().for_each(|host| drop(command(&tf, "resume", host).exits(0)));
    command(&tf, "drain", 3).exits(0);
    tf.apply();
    assert!(!listens(3));
    command(&tf, "resume", 3).exits(0);
    load.verify(&tf.credentials(), &THREE);
}

fn a_drained_member_stays_stopped_through_a_roll_and_gets_its_settings() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let second = |name, host| member(name, host, "client_port = 2479\npeer_port = 2480");
    let five = members(&THREE) + &second("n1", 1) + &second("n2", 2);
    tf.set(&cluster(&five)).apply_only();
    command(&tf, "drain", 3).exits(0);
    let mark = lab.mark();
    tf.set(&cluster(&(five + "extra_args = { snapshot-count = 777 }"))).apply();
    let mut started = lab.started_since(mark);
    started.sort();
    assert_eq!(started, ["m1", "m2", "n1", "n2"]);
    command(&tf, "drain --check", 1).exits(1).says(&["Stopping m1, n1 would cost the quorum"]);
    command(&tf, "resume", 3).exits(0);
    assert!(lab.docker(3, "inspect etcd-m3").contains("--snapshot-count=777"));
    tf.has_no_changes().never_says("drained");
}

fn logs_are_followed_through_a_restart_under_every_runtime() {
    let lab = Lab::with_systemd(3);
    let tf = of_every_runtime(&lab);
    Said::of(&mut tf.cli("logs m9")).exits(1).says(&["It has m1, m2, m3"]);
    for (host, tool) in [(1, "systemctl"), (2, "docker"), (3, "podman")] {
        assert_eq!(Said::of(&mut tf.cli(&format!("logs m{host} --lines 3"))).exits(0).text.lines().count(), 3);
        let file = lab.file(&format!("log{host}"));
        let _follower = Daemon::start(&tf.cli(&format!("logs m{host} --follow --lines 10000")), &file);
        let starts = || read(&file).matches("starting an etcd server").count();
        eventually("the first start", || starts() == 1);
        lab.on(host, &format!("{tool} restart etcd-m{host}"));
        eventually("the second start", || starts() == 2);
    }
}

fn a_host_is_drained_only_if_every_cluster_on_it_agrees() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let other = cluster(&member("o1", 1, "client_port = 2479\npeer_port = 2480")).replace("\"main\"", "\"other\"");
    tf.set(&(cluster(&members(&THREE)) + &other)).apply_only();
    let mark = lab.mark();
    Said::of(&mut tf.cli("drain m1"))
        .exits(1)
        .says(&["flexkube_etcd_cluster.other", "Stopping o1 would cost the quorum"]);
    Said::of(&mut tf.cli("drain m2")).exits(0);
    assert_eq!(lab.stopped_since(mark), ["m2"]);
    Said::of(&mut tf.cli("doctor")).exits(1).says(&["m2 [drained]", "Run `resume 10.77.0.12`"]);
}
