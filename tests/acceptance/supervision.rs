//! The supervisor: its repairs, its backups and its metrics.

use crate::lab::load::block_on;
use crate::lab::terraform::{STEADY_LEADER, Said, Terraform, cluster, member, members};
use crate::lab::{Daemon, Lab, VERSIONS, eventually, image, read, write};
use nix::sys::signal::Signal;
use std::process::Command;

crate::tests![
    the_supervisor_repairs_a_lost_container_and_lost_data,
    the_supervisor_never_creates_a_cluster_and_goes_on_with_the_others,
    no_supervisor_revives_a_destroyed_cluster,
    a_supervisor_with_an_old_state_repairs_nothing,
    the_supervisor_removes_a_helper_container_that_a_reboot_made_it_leave,
    the_supervisor_backs_up_and_defragments;
    slow:
    supervisors_yield_to_an_apply_and_only_one_with_the_new_state_goes_on,
];

const THREE: [usize; 3] = [1, 2, 3];

fn fetch(port: u16, path: &str) -> String {
    Said::of(Command::new("curl").args(["-s", "--noproxy", "*"]).arg(format!("http://127.0.0.1:{port}{path}"))).text
}

/// The sum over the series whose lines have all of `parts`, or None if there is no such series.
fn metric(port: u16, parts: &[&str]) -> Option<f64> {
    let text = fetch(port, "/metrics");
    text.lines()
        .filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .reduce(|sum, value| sum + value)
}

#[track_caller]
fn await_metric(port: u16, parts: &[&str], holds: impl Fn(f64) -> bool) {
    eventually(&format!("the metric {parts:?}"), || metric(port, parts).is_some_and(&holds));
}

fn supervise(tf: &Terraform, port: u16, more: &str) -> Daemon {
    let daemon = Daemon::start(
        &tf.cli(&format!("supervise --listen {port} --interval 1s {more}")),
        &tf.directory.join("supervisor.log"),
    );
    eventually("the supervisor", || fetch(port, "/readyz") == "ready\n");
    daemon
}

/// A workspace with a copy of the state, which later applies do not reach.
fn stale_copy(lab: &Lab, tf: &Terraform) -> Terraform {
    let stale = lab.workspace("stale");
    write(stale.directory.join("terraform.tfstate"), tf.state().to_string());
    stale
}

/// Waits for the supervisor on port 9379 to repair the damage to the cluster `main`.
#[track_caller]
fn is_repaired(lab: &Lab, host: usize, damage: &str) {
    let repairs = ["flexkube_repairs_total", ".main", "success"];
    let before = metric(9379, &repairs).unwrap();
    lab.on(host, damage);
    await_metric(9379, &repairs, |count| count > before);
    await_metric(9379, &["flexkube_cluster_healthy", ".main"], |healthy| healthy == 1.0);
}

fn the_supervisor_repairs_a_lost_container_and_lost_data() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let (load, runs, id) = (tf.load(&THREE), lab.runs(&[1]), tf.member_id(1, "m3"));
    let _supervisor = supervise(&tf, 9379, "");
    is_repaired(&lab, 2, "docker rm -f etcd-m2");
    is_repaired(&lab, 3, "rm -r /var/lib/etcd/m3.etcd");
    assert_eq!((metric(9379, &["flexkube_member_healthy"]), lab.runs(&[1])), (Some(3.0), runs));
    assert_ne!(tf.member_id(1, "m3"), id);
    assert!(metric(9379, &["flexkube_certificate_expiry_timestamp_seconds", "m1"]).unwrap() > 1.7e9);
    tf.has_no_changes();
    load.verify(&tf.credentials(), &THREE);
}

fn the_supervisor_never_creates_a_cluster_and_goes_on_with_the_others() {
    let lab = Lab::new(2);
    let (tf, main) = (lab.terraform(), cluster(&members(&[1])));
    tf.set(&(cluster(&member("doomed", 2, "")).replace("\"main\"", "\"doomed\"") + &main)).apply_only();
    lab.on(2, "docker rm -f etcd-doomed; rm -r /var/lib/etcd/doomed.etcd");
    let _supervisor = supervise(&tf, 9379, "");
    await_metric(9379, &["flexkube_cluster_repair_failing", "doomed"], |failing| failing == 1.0);
    is_repaired(&lab, 1, "docker rm -f etcd-m1");
    assert_eq!(metric(9379, &["flexkube_clusters_failed_total"]), Some(1.0));
    assert_eq!((metric(9379, &["flexkube_member_healthy"]), lab.lasting_containers(2)), (Some(1.0), vec![]));
    tf.run("plan -detailed-exitcode -target=flexkube_etcd_cluster.main").exits(0);
    tf.set(&main).apply_only();
    await_metric(9379, &["flexkube_clusters_removed_total"], |count| count == 1.0);
}

fn supervisors_yield_to_an_apply_and_only_one_with_the_new_state_goes_on() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], version| cluster(&format!("image = {:?}\n{}", image(version), members(hosts)));
    tf.set(&config(&THREE, 1)).apply_only();
    let load = tf.load(&[1, 2, 3, 4]);
    let _supervisors = [supervise(&tf, 9379, ""), supervise(&stale_copy(&lab, &tf), 9380, "--cluster main")];
    // The damage comes just as the apply begins.
    lab.docker(1, "kill etcd-m1");
    tf.set(&config(&[1, 2, 4], 2)).apply();
    await_metric(9379, &["flexkube_clusters_changed_total"], |count| count > 0.0);
    await_metric(9379, &["flexkube_member_healthy", "m4"], |healthy| healthy == 1.0);
    is_repaired(&lab, 4, "docker rm -f etcd-m4");
    assert_eq!([9379, 9380].map(|port| metric(port, &["flexkube_cluster_standing_down"])), [Some(0.0), Some(1.0)]);
    assert_eq!((tf.member_names(4).join(" "), lab.lasting_containers(3)), ("m1 m2 m4".into(), vec![]));
    assert_eq!(tf.version(4), VERSIONS[2]);
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 2, 4]);
}

fn no_supervisor_revives_a_destroyed_cluster() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1, 2]))).apply_only();
    let stale = stale_copy(&lab, &tf);
    let (supervisors, mark) = ([supervise(&tf, 9379, ""), supervise(&stale, 9380, "")], lab.mark());
    tf.destroy();
    await_metric(9379, &["flexkube_clusters_watched"], |count| count == 0.0);
    eventually("the stale supervisor to see it", || {
        read(stale.directory.join("supervisor.log")).contains("the cluster was destroyed")
    });
    assert!(lab.started_since(mark).is_empty() && (1..=2).all(|host| lab.lasting_containers(host).is_empty()));
    // The new state cuts the supervisor's last look short, which must leave nothing behind.
    (1..=2).for_each(|host| eventually("the last helper to go", || lab.containers(host).is_empty()));
    for mut supervisor in supervisors {
        supervisor.signal(Signal::SIGTERM);
        assert!(supervisor.0.wait().unwrap().success());
    }
}

fn a_supervisor_with_an_old_state_repairs_nothing() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let stale = stale_copy(&lab, &tf);
    let _supervisor = supervise(&stale, 9379, "");
    assert_eq!(metric(9379, &["flexkube_cluster_standing_down"]), Some(0.0));
    // This apply has no step to take, but a repair by the old state would not do as it says.
    tf.set(&cluster(&(members(&[1]) + "purge_data = true"))).apply_only();
    await_metric(9379, &["flexkube_cluster_standing_down"], |standing_down| standing_down == 1.0);

    // It stays down when the record of the destroy has made way for a later cluster's.
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(0);
    eventually("it to see that", || read(stale.directory.join("supervisor.log")).contains("has taken its place"));
}

fn the_supervisor_removes_a_helper_container_that_a_reboot_made_it_leave() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    // A drained member has no container, so each check reads its host through a helper container.
    Said::of(&mut tf.cli("drain 10.77.0.12")).exits(0);
    let supervisor = Daemon::start(&tf.cli("supervise --interval 10ms"), &lab.file("supervisor.log"));
    let mut left = vec![];
    eventually("a helper container that lasts through a reboot", || {
        supervisor.signal(Signal::SIGSTOP);
        if !lab.containers(2).is_empty() {
            lab.reboot(2);
            left = lab.containers(2);
        }
        supervisor.signal(Signal::SIGCONT);
        !left.is_empty()
    });
    eventually("its removal", || lab.containers(2).iter().all(|name| !left.contains(name)));
}

fn the_supervisor_backs_up_and_defragments() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&crate::operator::with_the_key_in_the_provider(&(members(&THREE) + STEADY_LEADER))).apply_only();
    let credentials = tf.credentials();
    block_on(async {
        let mut client = credentials.connect(&credentials.url(1)).await.unwrap();
        for _ in 0..8 {
            client.put("bulk", vec![0; 1 << 20], None).await.unwrap();
        }
        let revision = client.delete("bulk", None).await.unwrap().header().unwrap().revision();
        client.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    });
    let (load, leader) = (tf.load(&THREE), tf.leader(&THREE));
    let _supervisor = supervise(
        &tf,
        9379,
        "--ssh-key id --defragment --defragment-above 4 --snapshot-to backups --snapshot-interval 2s --snapshot-keep 2",
    );
    await_metric(9379, &["flexkube_defragmentations_total"], |count| count == 3.0);
    await_metric(9379, &["flexkube_snapshots_total", "success"], |count| count >= 3.0);
    let log = read(tf.directory.join("supervisor.log"));
    assert!(log.lines().rfind(|line| line.contains("defragment m")).unwrap().ends_with(&format!("m{leader}")), "{log}");
    for host in THREE {
        await_metric(9379, &["flexkube_member_db_size_bytes", &format!("m{host}")], |bytes| bytes < 2e6);
    }
    eventually("two snapshots", || std::fs::read_dir(tf.directory.join("backups")).unwrap().count() == 2);
    assert!(metric(9379, &["flexkube_snapshot_age_seconds{"]).is_some());
    load.verify(&credentials, &THREE);
}
