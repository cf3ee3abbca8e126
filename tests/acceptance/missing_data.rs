//! What could not be seen is neither absent nor damaged, and what is damaged is set aside.

use crate::lab::terraform::{Terraform, cluster, member, members};
use crate::lab::{Lab, PROJECT, eventually, image, shell, write};

crate::tests![
    a_member_whose_certificate_directory_is_deleted_keeps_its_data,
    the_version_is_checked_on_a_docker_with_no_log_driver,
    a_docker_restart_during_the_version_check_does_not_blame_the_image,
    a_version_check_that_docker_stops_does_not_blame_the_image,
    a_member_whose_disk_is_not_mounted_waits_for_it,
    a_member_joins_again_on_an_empty_replacement_disk,
    a_cluster_is_not_created_empty_beside_a_disk_that_is_not_mounted,
    a_restore_is_not_staged_beside_a_disk_that_is_not_mounted,
    a_truncated_database_is_set_aside_on_etcd_3_4,
    a_truncated_database_is_set_aside_on_etcd_3_5,
    an_empty_wal_is_set_aside,
    a_damaged_member_that_leaves_is_not_purged,
    the_error_shows_the_line_with_which_etcd_died,
    no_purge_takes_data_that_a_restore_found_in_its_directory;
    slow:
    a_cluster_whose_certificate_directories_are_all_deleted_is_repaired,
];

const THREE: [usize; 3] = [1, 2, 3];
const M2: &str = "/var/lib/etcd/m2.etcd/member";

fn a_member_whose_certificate_directory_is_deleted_keeps_its_data() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&THREE) + "purge_data = true"))).apply_only();
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m2"));
    lab.on(2, &format!("touch {M2}/witness; rm -r /etc/flexkube/etcd/m2"));
    tf.apply();
    assert!(lab.path(2, &format!("{M2}/witness")).exists());
    assert_eq!(tf.member_id(2, "m2"), id);
    load.verify(&tf.credentials(), &THREE);
}

fn a_cluster_whose_certificate_directories_are_all_deleted_is_repaired() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&THREE) + "purge_data = true"))).apply_only();
    let (load, before) = (tf.load(&THREE), tf.etcdctl(1, "member list"));
    THREE.iter().for_each(|&host| drop(lab.on(host, "rm -r /etc/flexkube")));
    tf.apply();
    assert_eq!(tf.etcdctl(1, "member list"), before);
    load.verify(&tf.credentials(), &THREE);
}

fn the_version_is_checked_on_a_docker_with_no_log_driver() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.restart_docker(1, r#"{"log-driver": "none"}"#);
    tf.set(&cluster(&format!("image = {:?}\n{}", image(1), members(&[1])))).apply_only();
    tf.set(&cluster(&members(&[1]))).apply();
    assert!(image(2).ends_with(&tf.version(1)));
}

fn a_docker_restart_during_the_version_check_does_not_blame_the_image() {
    survives_in_the_version_check(|lab| lab.restart_docker(1, "{}"));
}

/// A Docker that shuts down does this first, while it still answers.
fn a_version_check_that_docker_stops_does_not_blame_the_image() {
    survives_in_the_version_check(|lab| drop(lab.on(1, "docker stop $(docker ps -q -f name=flexkube-helper)")));
}

fn survives_in_the_version_check(disturb: fn(&Lab)) {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    // This etcd takes a few seconds to print its version, and exits with no word if Docker stops it meanwhile.
    let root = lab.file("slow");
    write(
        root.join("etcd"),
        "#!/bin/sh\ncase \"$*\" in *--version) trap 'exit 143' TERM; /bin/sleep 4 & wait;; esac\nexec /usr/local/bin/real \"$@\"\n",
    );
    shell(&format!(
        "cd '{}'; cp -a '{PROJECT}/.tools/etcd/forky/root/.' .; mv usr/local/bin/etcd usr/local/bin/real
         install etcd usr/local/bin; cp --parents -L /bin/sh /bin/sleep .; tar -c . | docker -H {} import - lab/slow:1",
        root.display(),
        lab.docker_host(1)
    ));
    let running = tf.set(&cluster(&(members(&[1]) + "image = \"lab/slow:1\""))).apply_until(&["/start took"]);
    disturb(&lab);
    running.resume().exits(0);
    assert_eq!(lab.docker(1, "inspect -f {{.Config.Image}} etcd-m1"), "lab/slow:1");
}

const MOUNT_DISK: &str = "mkdir -p /var/lib/disk /run/lab/disk; mount --bind /run/lab/disk /var/lib/disk";

/// The member on the last of `hosts` has its data on a disk of its own.
fn on_a_disk(hosts: &[usize], more: &str) -> String {
    let (&last, others) = hosts.split_last().unwrap();
    cluster(&(members(others) + &member(&format!("m{last}"), last, "data_dir = \"/var/lib/disk/etcd\"") + more))
}

fn a_member_whose_disk_is_not_mounted_waits_for_it() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    lab.on(3, MOUNT_DISK);
    tf.set(&on_a_disk(&THREE, "purge_data = true")).apply_only();
    let id = tf.member_id(1, "m3");
    lab.on(3, "docker kill etcd-m3; umount /var/lib/disk");
    tf.run("apply -auto-approve").exits(1);
    assert_eq!(lab.on(3, "ls -A /var/lib/disk"), "");

    lab.on(3, MOUNT_DISK);
    tf.apply();
    assert_eq!(tf.member_id(3, "m3"), id);
}

fn a_member_joins_again_on_an_empty_replacement_disk() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    lab.on(3, MOUNT_DISK);
    tf.set(&on_a_disk(&THREE, "")).apply_only();
    tf.etcdctl(1, "put kept yes");
    lab.on(3, "docker kill etcd-m3; umount /var/lib/disk; mount -t tmpfs tmpfs /var/lib/disk");
    tf.apply().says(&["The data of m3 is missing"]);
    assert_eq!(tf.value(3, "kept"), "yes");
}

fn a_cluster_is_not_created_empty_beside_a_disk_that_is_not_mounted() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.on(1, MOUNT_DISK);
    tf.set(&on_a_disk(&[1], "")).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf.destroy();
    lab.on(1, "umount /var/lib/disk");
    tf.run("apply -auto-approve").exits(1);
    assert_eq!(lab.on(1, "ls -A /var/lib/disk"), "");

    lab.on(1, MOUNT_DISK);
    tf.apply_only();
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn a_restore_is_not_staged_beside_a_disk_that_is_not_mounted() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.on(1, MOUNT_DISK);
    tf.set(&on_a_disk(&[1], "")).apply_only();
    tf.save_snapshot("s.db");
    lab.on(1, "docker kill etcd-m1; umount /var/lib/disk");
    tf.set(&on_a_disk(&[1], "restore {\nid = \"1\"\nfrom = \"s.db\"\n}")).run("apply -auto-approve").exits(1);
    assert_eq!(lab.on(1, "ls -A /var/lib/disk"), "");
}

/// Stops a member, runs `damage` in its data directory, and starts it until it has crashed.
fn damage(lab: &Lab, host: usize, damage: &str) {
    let name = format!("etcd-m{host}");
    lab.on(host, &format!("docker stop {name}; cd /var/lib/etcd/m{host}.etcd/member; {damage}; touch witness"));
    lab.docker(host, &format!("start {name}"));
    eventually("a crash", || lab.docker(host, &format!("inspect -f {{{{.RestartCount}}}} {name}")) != "0");
}

const TRUNCATE_DATABASE: &str = "truncate -s 16384 snap/db";

fn three_with_purge(lab: &Lab, version: usize) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(&format!("image = {:?}\npurge_data = true\n{}", image(version), members(&THREE)))).apply_only();
    tf.fill(1);
    tf.etcdctl(2, "put kept yes");
    tf
}

fn is_repaired_and_set_aside(version: usize, how: &str) {
    let lab = Lab::new(3);
    let tf = three_with_purge(&lab, version);
    damage(&lab, 2, how);
    tf.apply().says(&[M2]);
    assert_eq!(tf.value(2, "kept"), "yes");
    tf.destroy();
    assert_eq!(lab.on(2, "find /var/lib/etcd -name witness -o -name db | sort"), format!("{M2}/snap/db\n{M2}/witness"));
}

fn a_truncated_database_is_set_aside_on_etcd_3_4() {
    is_repaired_and_set_aside(0, TRUNCATE_DATABASE);
}

fn a_truncated_database_is_set_aside_on_etcd_3_5() {
    is_repaired_and_set_aside(2, TRUNCATE_DATABASE);
}

fn an_empty_wal_is_set_aside() {
    is_repaired_and_set_aside(1, "truncate -s 0 wal/*.wal");
}

fn a_damaged_member_that_leaves_is_not_purged() {
    let lab = Lab::new(3);
    let tf = three_with_purge(&lab, 2);
    damage(&lab, 2, "head -c 99999 /dev/urandom >snap/db");
    // Docker waits longer after each crash, so the provider finds the member down.
    eventually("a crash loop", || lab.docker(2, "inspect -f {{.RestartCount}} etcd-m2").parse::<u32>().unwrap() > 6);
    tf.set(&cluster(&(members(&[1]) + "purge_data = true"))).apply_only();
    assert!(lab.path(2, &format!("{M2}/witness")).exists());
    assert_eq!(lab.on(3, "ls -A /var/lib/etcd/m3.etcd"), "", "the sound member is purged");
}

fn the_error_shows_the_line_with_which_etcd_died() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.fill(1);
    damage(&lab, 1, TRUNCATE_DATABASE);
    tf.refuses(&["fatal error: fault"]);
}

fn no_purge_takes_data_that_a_restore_found_in_its_directory() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.save_snapshot("s.db");
    let strangers = lab.path(2, &format!("{M2}/snap/db"));
    write(&strangers, "an earlier cluster's");
    tf.set(&cluster(&(members(&[1, 2]) + "purge_data = true\nrestore {\nid = \"1\"\nfrom = \"s.db\"\n}"))).apply_only();
    tf.destroy();
    assert_eq!(lab.on(2, "find /var/lib/etcd -name db"), format!("{M2}/snap/db"));
    assert_eq!(lab.on(1, "find /var/lib/etcd -name db"), "");
}
