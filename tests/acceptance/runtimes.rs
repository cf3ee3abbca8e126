//! Podman, and changes of `runtime`.

use crate::divergence::{RIGHT, change_the_value};
use crate::lab::systemd::{cluster, preinstalled};
use crate::lab::terraform::{Said, member, members};
use crate::lab::{Lab, eventually, image};

crate::tests![
    members_under_podman_are_rolled_and_repaired,
    a_member_under_podman_returns_after_a_reboot,
    day_two_works_under_podman,
    day_two_works_under_systemd,
    podman_that_starts_nothing_at_boot_is_refused,
    a_killed_change_of_runtime_is_finished_on_the_same_data,
    a_killed_change_of_runtime_is_reverted,
    a_runtime_that_the_host_lacks_stops_no_member;
    slow:
    a_member_keeps_its_data_and_id_in_every_runtime,
];

const THREE: [usize; 3] = [1, 2, 3];

fn under(runtime: &str) -> String {
    if runtime == "systemd" { preinstalled(2) } else { format!("runtime = {runtime:?}\nimage = {:?}\n", image(2)) }
}

fn config(runtime: &str, hosts: &[usize]) -> String {
    cluster(&(under(runtime) + &members(hosts)))
}

fn members_under_podman_are_rolled_and_repaired() {
    let lab = Lab::with_systemd(3);
    THREE.iter().for_each(|&host| lab.enable_podman(host, &[2]));
    let tf = lab.terraform();
    tf.set(&config("podman", &THREE)).apply();
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m3"));
    lab.on(3, "rm -r /var/lib/etcd/m3.etcd");
    tf.set(&cluster(&(under("podman") + &members(&THREE) + "extra_args = { snapshot-count = 777 }"))).apply();
    assert!(
        THREE
            .iter()
            .all(|&host| lab.on(host, &format!("podman inspect etcd-m{host}")).contains("--snapshot-count=777"))
    );
    assert_ne!(tf.member_id(3, "m3"), id);
    load.verify(&tf.credentials(), &THREE);
}

fn a_member_under_podman_returns_after_a_reboot() {
    let lab = Lab::with_systemd(1);
    lab.enable_podman(1, &[2]);
    let tf = lab.terraform();
    tf.set(&config("podman", &[1])).apply_only();
    tf.etcdctl(1, "put kept yes");
    lab.reboot(1);
    let login = tf.credentials();
    eventually("the key", || login.etcdctl(lab.file(""), &login.url(1), "get kept").text.contains("yes"));
    tf.has_no_changes();
}

fn day_two_works_under_podman() {
    let lab = Lab::with_systemd(3);
    THREE.iter().for_each(|&host| lab.enable_podman(host, &[2]));
    day_two_works(&lab, "podman", "podman");
}

fn day_two_works_under_systemd() {
    day_two_works(&Lab::with_systemd(3), "systemd", "systemctl");
}

/// What `divergence.rs` and `space.rs` check in detail under Docker. `tool` stops and starts a member.
fn day_two_works(lab: &Lab, runtime: &str, tool: &str) {
    let tf = lab.terraform();
    tf.set(&config(runtime, &THREE)).apply_only();
    change_the_value(lab, &tf, 3, tool);
    Said::of(&mut tf.cli("doctor")).exits(1).says(&["m3 [divergence]"]).never_says("Not checked");
    tf.apply_only();
    assert_eq!(tf.value(3, "key"), RIGHT);

    tf.fill(8);
    tf.etcdctl(1, "del --prefix bulk/");
    let size = || lab.path(1, "/var/lib/etcd/m1.etcd/member/snap/db").metadata().unwrap().len();
    eventually("a large database", || size() > 8 << 20);
    Said::of(&mut tf.cli("compact")).exits(0);
    Said::of(&mut tf.cli("defragment")).exits(0);
    assert!(size() < 4 << 20, "{}", size());
}

fn podman_that_starts_nothing_at_boot_is_refused() {
    let lab = Lab::with_systemd(1);
    lab.enable_podman(1, &[]);
    lab.on(1, "systemctl --quiet disable podman-restart");
    lab.terraform().set(&config("podman", &[1])).refuses(&["systemctl enable podman-restart.service"]);
    assert!(lab.units_and_containers(1).is_empty());
}

fn a_killed_change_of_runtime_is_finished_on_the_same_data() {
    let lab = Lab::with_systemd(3);
    THREE.iter().for_each(|&host| lab.enable_docker(host));
    let tf = lab.terraform();
    tf.set(&config("docker", &THREE)).apply_only();
    let (load, before) = (tf.load(&THREE), tf.etcdctl(1, "member list"));
    tf.set(&config("systemd", &THREE)).apply_until(&["restart m", "/rename took"]).kill();
    tf.apply_until(&["restart m", "start etcd-m"]).kill();
    tf.apply_only();
    for host in THREE {
        assert_eq!(lab.units_and_containers(host), [format!("systemd:etcd-m{host}")]);
        lab.on(host, "systemctl --quiet disable --now docker");
    }
    tf.has_no_changes().never_says("cannot be reached");
    assert_eq!(tf.etcdctl(1, "member list"), before);
    load.verify(&tf.credentials(), &THREE);
}

/// Neither the state nor the configuration names systemd then. Only the record does.
fn a_killed_change_of_runtime_is_reverted() {
    let lab = Lab::with_systemd(1);
    lab.enable_docker(1);
    let tf = lab.terraform();
    tf.set(&config("docker", &[1])).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf.set(&config("systemd", &[1])).apply_until(&["start etcd-m1.service took"]).kill();
    tf.set(&config("docker", &[1])).apply();
    assert_eq!((lab.units_and_containers(1), tf.value(1, "kept")), (vec!["docker:etcd-m1".into()], "yes".into()));
}

fn a_runtime_that_the_host_lacks_stops_no_member() {
    let lab = Lab::with_systemd(1);
    let tf = lab.terraform();
    tf.set(&config("systemd", &[1])).apply_only();
    let mark = lab.mark();
    tf.set(&config("podman", &[1])).refuses(&["podman.socket"]);
    assert!(lab.stopped_since(mark).is_empty());
    tf.set(&config("systemd", &[1])).has_no_changes().never_says("cannot be reached");
}

/// The other two stay under systemd, so the cluster has mixed runtimes.
fn a_member_keeps_its_data_and_id_in_every_runtime() {
    let lab = Lab::with_systemd(3);
    lab.enable_docker(3);
    lab.enable_podman(3, &[2]);
    let tf = lab.terraform();
    let config = |runtime| cluster(&(preinstalled(2) + &members(&[1, 2]) + &member("m3", 3, &under(runtime))));
    tf.set(&config("systemd")).apply_only();
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m3"));
    for runtime in ["podman", "docker", "podman", "systemd", "docker", "systemd"] {
        let mark = lab.mark();
        tf.set(&config(runtime)).apply_only();
        tf.has_no_changes();
        assert_eq!(
            (lab.units_and_containers(3), lab.started_since(mark)),
            (vec![format!("{runtime}:etcd-m3")], vec!["m3".into()])
        );
    }
    assert_eq!(tf.member_id(3, "m3"), id);
    load.verify(&tf.credentials(), &THREE);
}
