//! Damage to a member, which one apply repairs without touching the others.

use crate::lab::load::Load;
use crate::lab::terraform::{Terraform, cluster, members};
use crate::lab::{Lab, eventually, read, write};

crate::tests![
    a_member_that_was_killed_is_started_in_its_container,
    a_member_whose_container_was_removed_goes_on_with_its_data,
    a_container_that_was_changed_by_hand_is_replaced,
    damaged_certificate_files_are_written_again_with_no_restart,
    a_founder_whose_data_was_wiped_joins_as_a_new_member,
    a_peer_url_that_was_changed_by_hand_is_refused_until_the_member_is_removed,
    a_member_with_a_corrupt_database_joins_as_a_new_member,
    members_that_stay_stopped_after_a_reboot_are_started,
];

const THREE: [usize; 3] = [1, 2, 3];

/// Three members under a write load.
struct Cluster {
    load: Load,
    tf: Terraform,
    lab: Lab,
    id: u64,
}

impl Cluster {
    fn new() -> Self {
        let lab = Lab::new(3);
        let tf = lab.terraform();
        tf.set(&cluster(&members(&THREE))).apply_only();
        Self { load: tf.load(&THREE), id: tf.cluster_id(1), tf, lab }
    }

    /// Applies, and demands the same cluster, whole, with no restart on the hosts in `untouched`.
    #[track_caller]
    fn repair(&self, untouched: &[usize]) {
        let Self { load, tf, lab, id } = self;
        let runs = lab.runs(untouched);
        tf.apply_only().says(&["1 changed"]);
        tf.has_no_changes();
        assert_eq!(
            (tf.member_names(1).join(" "), tf.cluster_id(1), lab.runs(untouched)),
            ("m1 m2 m3".into(), *id, runs)
        );
        assert!(THREE.iter().all(|&host| lab.containers(host) == [format!("etcd-m{host}")]));
        load.verify(&tf.credentials(), &THREE);
    }

    fn container_id(&self, host: usize) -> String {
        self.lab.docker(host, "ps --all --quiet --no-trunc")
    }
}

fn a_member_that_was_killed_is_started_in_its_container() {
    let cluster = Cluster::new();
    let container = cluster.container_id(2);
    cluster.lab.docker(2, "kill etcd-m2");
    cluster.tf.has_changes().says(&["1. start m2"]);
    cluster.repair(&[1, 3]);
    assert_eq!(cluster.container_id(2), container);
}

fn a_member_whose_container_was_removed_goes_on_with_its_data() {
    let cluster = Cluster::new();
    let member = cluster.tf.member_id(1, "m2");
    cluster.lab.docker(2, "rm -f etcd-m2");
    cluster.repair(&[1, 3]);
    assert_eq!(cluster.tf.member_id(1, "m2"), member);
}

fn a_container_that_was_changed_by_hand_is_replaced() {
    let cluster = Cluster::new();
    for change in ["update --restart=no etcd-m3", "rename etcd-m3 other"] {
        let container = cluster.container_id(3);
        cluster.lab.docker(3, change);
        cluster.repair(&[1, 2]);
        assert_ne!(cluster.container_id(3), container);
        assert_eq!(cluster.lab.docker(3, "inspect -f {{.HostConfig.RestartPolicy.Name}} etcd-m3"), "unless-stopped");
    }
}

fn damaged_certificate_files_are_written_again_with_no_restart() {
    let cluster = Cluster::new();
    let lab = &cluster.lab;
    let files = [lab.path(1, "/etc/flexkube/etcd/m1/server.crt"), lab.path(3, "/etc/flexkube/etcd/m3/ca.crt")];
    let whole = files.each_ref().map(read);
    files.iter().for_each(|file| write(file, "junk"));
    lab.on(2, "chmod 644 /etc/flexkube/etcd/m2/peer.key");
    cluster.repair(&THREE);
    assert_eq!((files.map(read), lab.on(2, "stat -c %a /etc/flexkube/etcd/m2/peer.key")), (whole, "600".into()));
}

fn a_founder_whose_data_was_wiped_joins_as_a_new_member() {
    let cluster = Cluster::new();
    let (lab, member) = (&cluster.lab, cluster.tf.member_id(2, "m1"));
    lab.on(1, "docker kill etcd-m1; rm -r /var/lib/etcd/m1.etcd/*");
    assert!(lab.on(1, "docker start etcd-m1 2>&1 || true").contains("member/snap"), "a wiped founder must not start");
    cluster.repair(&[2, 3]);
    assert_ne!(cluster.tf.member_id(2, "m1"), member);
}

fn a_peer_url_that_was_changed_by_hand_is_refused_until_the_member_is_removed() {
    let cluster = Cluster::new();
    let Cluster { tf, lab, .. } = &cluster;
    let (id, runs, login) = (tf.member_id(1, "m2"), lab.runs(&THREE), tf.credentials());
    tf.etcdctl(1, &format!("member update {id} --peer-urls=https://10.77.0.12:2380,https://10.77.0.12:2390"));
    tf.refuses(&["changed by hand", &format!("etcdctl member update {id} --peer-urls=https://10.77.0.12:2380`")]);
    assert_eq!(lab.runs(&THREE), runs);
    eventually("etcd to remove m2", || {
        login.etcdctl(lab.file(""), &login.url(3), &format!("member remove {id}"));
        tf.member_names(3) == ["m1", "m3"]
    });
    cluster.repair(&[1, 3]);
    assert_ne!(tf.member_id(1, "m2"), id);
}

fn a_member_with_a_corrupt_database_joins_as_a_new_member() {
    let cluster = Cluster::new();
    let (lab, member) = (&cluster.lab, cluster.tf.member_id(1, "m3"));
    lab.on(
        3,
        "docker kill etcd-m3; head -c 99999 /dev/urandom >/var/lib/etcd/m3.etcd/member/snap/db; docker start etcd-m3",
    );
    eventually("a crash loop", || lab.docker(3, "inspect -f {{.RestartCount}} etcd-m3").parse::<u32>().unwrap() > 3);
    cluster.repair(&[1, 2]);
    assert_ne!(cluster.tf.member_id(1, "m3"), member);
}

fn members_that_stay_stopped_after_a_reboot_are_started() {
    let cluster = Cluster::new();
    let (lab, containers) = (&cluster.lab, THREE.map(|host| cluster.container_id(host)));
    cluster.load.allowing_down(3, || THREE.map(|host| lab.docker(host, &format!("kill etcd-m{host}"))));
    THREE.iter().for_each(|&host| lab.power_off(host));
    lab.boot(&THREE);
    cluster.repair(&[]);
    assert_eq!(THREE.map(|host| cluster.container_id(host)), containers);
}
