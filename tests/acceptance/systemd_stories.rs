//! The main stories of a cluster, on hosts that have nothing but sshd and systemd.

use crate::lab::systemd::{cluster, preinstalled, program};
use crate::lab::terraform::{Terraform, member_resource, members};
use crate::lab::{Daemon, Lab, VERSIONS, eventually, read, shell};

crate::tests![
    units_join_and_leave_after_a_kill,
    units_are_upgraded_one_at_a_time,
    a_unit_that_does_not_come_back_is_put_back,
    a_unit_returns_after_a_crash_and_a_reboot,
    a_unit_without_its_data_stays_down_and_joins_again,
    a_unit_with_damaged_data_joins_again,
    a_unit_whose_disk_is_not_mounted_is_not_given_up,
    units_get_a_new_ca,
    units_are_restored_from_a_snapshot,
    a_cluster_is_rebuilt_from_a_unit_that_was_restarted,
    the_supervisor_repairs_the_unit_of_a_member_resource,
    a_destroy_removes_units_and_keys_and_a_create_resumes_the_data,
];

const THREE: [usize; 3] = [1, 2, 3];

fn config(hosts: &[usize], more: &str) -> String {
    cluster(&(preinstalled(2) + &members(hosts) + more))
}

fn created(lab_size: usize, hosts: &[usize]) -> (Lab, Terraform) {
    let lab = Lab::with_systemd(lab_size);
    let tf = lab.terraform();
    tf.set(&config(hosts, "")).apply_only();
    (lab, tf)
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort();
    names
}

fn units_join_and_leave_after_a_kill() {
    let (lab, tf) = created(4, &THREE);
    let (load, mark) = (tf.load(&[1, 2, 3, 4]), lab.mark());
    tf.set(&config(&[1, 2, 4], "purge_data = true")).apply_until(&["create etcd-m4.service took"]).kill();
    tf.apply();
    assert_eq!(tf.member_names(4), ["m1", "m2", "m4"]);
    assert_eq!((lab.units_and_containers(3), lab.units_and_containers(4)), (vec![], vec!["systemd:etcd-m4".into()]));
    assert_eq!((lab.started_since(mark), lab.stopped_since(mark)), (vec!["m4".into()], vec!["m3".into()]));
    assert_eq!(lab.on(3, "find /var/lib/etcd /etc/flexkube -name '*.key' -o -name db"), "");
    load.verify(&tf.credentials(), &[1, 2, 4]);
}

fn units_are_upgraded_one_at_a_time() {
    let lab = Lab::with_systemd(3);
    let tf = lab.terraform();
    tf.set(&cluster(&(preinstalled(0) + &members(&THREE)))).apply_only();
    let (load, mark) = (tf.load(&THREE), lab.mark());
    tf.set(&config(&THREE, "")).apply_until(&["restart m", "remove etcd-m"]).kill();
    tf.apply();
    assert_eq!(THREE.map(|host| tf.version(host)), [&*VERSIONS[2]; 3]);
    assert_eq!(sorted(lab.started_since(mark)), ["m1", "m2", "m3"]);
    load.verify(&tf.credentials(), &THREE);
}

fn a_unit_that_does_not_come_back_is_put_back() {
    let lab = Lab::with_systemd(3);
    let (tf, before) = (lab.terraform(), cluster(&(preinstalled(1) + &members(&THREE))));
    tf.set(&before).apply_only();
    let load = tf.load(&THREE);
    let crashing = "extra_args = { listen-metrics-urls = \"http://192.0.2.1:9\" }";
    tf.set(&config(&THREE, crashing)).refuses(&["cannot assign requested address"]);
    for host in THREE {
        let process = lab.unit_property(host, &format!("etcd-m{host}"), "MainPID");
        assert_eq!(lab.on(host, &format!("readlink /proc/{process}/exe")), program(1));
    }
    tf.set(&before).has_no_changes();
    load.verify(&tf.credentials(), &THREE);
}

fn a_unit_returns_after_a_crash_and_a_reboot() {
    let (lab, tf) = created(1, &[1]);
    tf.etcdctl(1, "put kept yes");
    let (login, url) = (tf.credentials(), tf.credentials().url(1));
    let await_the_key = || eventually("the key", || login.etcdctl(lab.file(""), &url, "get kept").text.contains("yes"));
    let process = lab.unit_property(1, "etcd-m1", "MainPID");
    assert_eq!(lab.on(1, &format!("stat -c %U /proc/{process}")), "etcd");
    assert!(lab.on(1, &format!("cat /proc/{process}/status")).contains("NoNewPrivs:\t1"));
    lab.on(1, &format!("kill -KILL {process}"));
    await_the_key();
    lab.reboot(1);
    await_the_key();
    tf.has_no_changes();
}

fn a_unit_without_its_data_stays_down_and_joins_again() {
    let (lab, tf) = created(3, &THREE);
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m3"));
    lab.on(3, "rm -r /var/lib/etcd/m3.etcd/member");
    lab.reboot(3);
    lab.on(3, "! systemctl start etcd-m3 && [ ! -e /var/lib/etcd/m3.etcd/member ]");
    tf.apply();
    assert_ne!(tf.member_id(3, "m3"), id);
    load.verify(&tf.credentials(), &THREE);
}

fn a_unit_with_damaged_data_joins_again() {
    let (lab, tf) = created(3, &THREE);
    let (load, database) = (tf.load(&THREE), "/var/lib/etcd/m3.etcd/member/snap/db");
    lab.on(3, &format!("systemctl stop etcd-m3; yes | head -c 32768 >{database} || true; systemctl start etcd-m3"));
    tf.apply();
    assert!(
        lab.unit_arguments(3, "etcd-m3")
            .iter()
            .any(|arg| arg.starts_with("--data-dir=/var/lib/etcd/m3.etcd/flexkube/"))
    );
    assert!(read(lab.path(3, database)).starts_with("y\ny\n"));
    load.verify(&tf.credentials(), &THREE);
}

fn a_unit_whose_disk_is_not_mounted_is_not_given_up() {
    let lab = Lab::with_systemd(3);
    let (tf, mount) =
        (lab.terraform(), "mkdir -p /run/lab/disk /var/lib/etcd; mount --bind /run/lab/disk /var/lib/etcd");
    lab.on(3, mount);
    tf.set(&config(&THREE, "")).apply_only();
    let id = tf.member_id(1, "m3");
    lab.reboot(3);
    tf.refuses(&["/var/lib/etcd"]);
    assert_eq!(lab.on(3, "ls /var/lib/etcd"), "");
    lab.on(3, mount);
    tf.apply();
    assert_eq!(tf.member_id(3, "m3"), id);
}

fn units_get_a_new_ca() {
    let (lab, tf) = created(3, &THREE);
    let old = tf.credentials();
    shell(&format!(
        "cd '{}'; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout ca.key -subj /CN=new -days 900 >ca.crt",
        tf.directory.display()
    ));
    tf.set(&config(&THREE, "ca_certificate = file(\"ca.crt\")\nca_private_key = file(\"ca.key\")")).apply();
    assert!(THREE.iter().all(|&host| tf.credentials().is_admitted(&lab, host) && !old.is_admitted(&lab, host)));
    assert_eq!(lab.on(1, "stat -c '%U %a' /etc/flexkube/etcd/m1/peer.key"), "etcd 600");
}

fn units_are_restored_from_a_snapshot() {
    let (_lab, tf) = created(3, &THREE);
    tf.etcdctl(1, "put key before");
    tf.save_snapshot("saved.db");
    tf.etcdctl(1, "put key after");
    tf.set(&config(&THREE, "restore {\nid = \"1\"\nfrom = \"saved.db\"\n}")).apply();
    assert_eq!(THREE.map(|host| tf.value(host, "key")), ["before"; 3]);
}

fn a_cluster_is_rebuilt_from_a_unit_that_was_restarted() {
    let (lab, tf) = created(2, &[1, 2]);
    tf.etcdctl(1, "put kept yes");
    lab.on(2, "systemctl stop etcd-m2; rm -r /var/lib/etcd");
    lab.on(1, "systemctl restart etcd-m1");
    tf.set(&config(&[1], "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}")).apply();
    assert_eq!((tf.value(1, "kept"), tf.member_names(1)), ("yes".into(), vec!["m1".into()]));
    assert_eq!((lab.units_and_containers(1), lab.units_and_containers(2)), (vec!["systemd:etcd-m1".into()], vec![]));
}

fn the_supervisor_repairs_the_unit_of_a_member_resource() {
    let lab = Lab::with_systemd(3);
    let tf = lab.terraform();
    tf.set(&(config(&[1, 2], "") + &member_resource(3))).apply();
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m3"));
    lab.on(3, "systemctl disable --quiet --now etcd-m3; rm /etc/systemd/system/etcd-m3.service");
    let supervisor = Daemon::start(&tf.cli("supervise --listen 9379 --interval 1s"), &lab.file("supervisor.log"));
    eventually("the unit", || lab.unit_property(3, "etcd-m3", "ActiveState") == "active");
    load.verify(&tf.credentials(), &THREE);
    drop(supervisor);
    assert_eq!((tf.member_id(3, "m3"), lab.unit_property(3, "etcd-m3", "UnitFileState")), (id, "enabled".into()));
}

fn a_destroy_removes_units_and_keys_and_a_create_resumes_the_data() {
    let (lab, tf) = created(1, &[1]);
    tf.etcdctl(1, "put kept yes");
    tf.destroy();
    assert_eq!(lab.on(1, "find /etc/systemd/system /etc/flexkube -name 'etcd-m1*' -o -name '*.key'"), "");
    assert_eq!(lab.unit_property(1, "etcd-m1", "MainPID"), "0");
    tf.apply();
    assert_eq!(tf.value(1, "kept"), "yes");
}
