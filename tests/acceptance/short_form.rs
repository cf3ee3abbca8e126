//! The cluster's settings for disks, addresses, limits and metrics.

use crate::lab::systemd::{self, preinstalled};
use crate::lab::terraform::{SSH, addresses, cluster, members};
use crate::lab::{Lab, eventually, image, ip, shell, write};
use serde_json::json;

crate::tests![
    a_member_whose_wal_is_lost_stays_down_and_joins_anew,
    a_member_waits_for_the_disk_of_its_wal,
    any_flag_for_a_duration_takes_days,
    a_wal_dir_is_restored_imported_and_resumed,
    directories_and_limits_follow_a_member_through_the_runtimes,
    a_cluster_works_behind_nat_with_ssh_on_another_address,
    members_that_share_a_host_get_metrics_ports_of_their_own,
];

const THREE: [usize; 3] = [1, 2, 3];
const DIRECTORIES: &str = "data_dir = \"/var/lib/data\"\nwal_dir = \"/var/lib/fast disk/\"\n";

fn sized(hosts: &[usize]) -> String {
    format!("size = {}\nhosts = {}\n", hosts.len(), addresses(hosts))
}

fn wal_files(lab: &Lab, host: usize) -> String {
    lab.on(host, "find /var/lib -name '*.wal' -printf '%h\\n'")
}

fn a_member_whose_wal_is_lost_stays_down_and_joins_anew() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&(sized(&THREE) + DIRECTORIES))).apply_only();
    assert_eq!(wal_files(&lab, 2), "/var/lib/fast disk/etcd-0001.etcd/member/wal");
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "etcd-0001"));
    lab.on(2, "docker kill etcd-etcd-0001; rm -r '/var/lib/fast disk/etcd-0001.etcd/member'; if docker start etcd-etcd-0001; then exit 1; fi");
    tf.apply();
    assert_ne!(tf.member_id(2, "etcd-0001"), id);
    assert!(lab.path(2, "/var/lib/data/etcd-0001.etcd/member/snap/db").exists());
    load.verify(&tf.credentials(), &THREE);
}

fn a_member_waits_for_the_disk_of_its_wal() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.on(1, "mkdir /var/lib/wal /var/lib/disk; mount --bind /var/lib/disk /var/lib/wal");
    tf.set(&cluster(&(members(&[1]) + "wal_dir = \"/var/lib/wal\""))).apply_only();
    tf.etcdctl(1, "put kept yes");
    lab.on(1, "docker kill etcd-m1; umount /var/lib/wal");
    tf.refuses(&["A data disk is not mounted", "/var/lib/wal"]);
    lab.on(1, "mount --bind /var/lib/disk /var/lib/wal");
    tf.apply_only();
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn any_flag_for_a_duration_takes_days() {
    let lab = Lab::new(1);
    lab.terraform()
        .set(&cluster(&(members(&[1]) + "extra_args = { experimental-corrupt-check-time = \"1d\" }")))
        .apply();
    assert!(lab.docker(1, "inspect etcd-m1").contains("--experimental-corrupt-check-time=86400s"));
}

fn a_wal_dir_is_restored_imported_and_resumed() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |more: &str| cluster(&(members(&[1]) + more));
    tf.set(&config(DIRECTORIES)).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf.save_snapshot("s.db");
    tf.set(&config(&format!("{DIRECTORIES}restore {{\nid = \"1\"\nfrom = \"s.db\"\n}}"))).apply();
    tf.destroy();
    tf.set(&config("data_dir = \"/var/lib/data\"")).refuses(&["A member's WAL is in another directory"]);
    tf.set(&config(DIRECTORIES)).apply_only();
    assert_eq!(tf.value(1, "kept"), "yes");
    // An import does not bring the CA's key back, so its state has no client certificate.
    let (runs, root) = (lab.runs(&[1]), tf.credentials());
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.run("state rm flexkube_etcd_cluster.main").exits(0);
    tf.run(&format!("import flexkube_etcd_cluster.main {}", ip(1))).exits(0);
    tf.apply();
    assert_eq!(lab.runs(&[1]), runs);
    tf.set(&config(&format!("{DIRECTORIES}extra_args = {{ snapshot-count = 777 }}"))).apply();
    root.etcdctl(lab.file(""), &root.url(1), "get kept").says(&["yes"]);
}

fn directories_and_limits_follow_a_member_through_the_runtimes() {
    let lab = Lab::with_systemd(1);
    lab.enable_docker(1);
    lab.enable_podman(1, &[2]);
    let tf = lab.terraform();
    let apply = |program: &str, limits: &str| {
        let more = format!("purge_data = true\nmetrics_port = 2381\nlimits {{\n{limits}\n}}");
        tf.set(&systemd::cluster(&format!("{program}\n{}{DIRECTORIES}{more}", sized(&[1])))).apply_only();
        tf.has_no_changes();
        assert_eq!(wal_files(&lab, 1), "/var/lib/fast disk/etcd-0000.etcd/member/wal");
        shell(&format!("curl -sf --noproxy '*' http://{}:2381/metrics | grep ^process_max_fds", ip(1)))
    };
    let under = |runtime: &str| format!("runtime = {runtime:?}\nimage = {:?}", image(2));
    assert_eq!(apply(&preinstalled(2), "memory = \"512 MB\"\ncpus = 1.5\nopen_files = 4321"), "process_max_fds 4321");
    let property = |name| lab.unit_property(1, "etcd-etcd-0000", name);
    assert_eq!((property("MemoryMax"), property("CPUQuotaPerSecUSec")), ("512000000".into(), "1.500000s".into()));
    // These hosts have no cgroup controllers to give to containers. And Podman, given any ulimit, also raises the one on
    // processes, which they may not.
    assert_ne!(apply(&under("podman"), ""), "process_max_fds 4321");
    assert_eq!(apply(&under("docker"), "open_files = 1234"), "process_max_fds 1234");
    tf.destroy();
    assert_eq!(wal_files(&lab, 1), "");
}

/// Hosts are known by 10.88.0.x, which none of them has, and SSH reaches them at their own addresses.
fn a_cluster_works_behind_nat_with_ssh_on_another_address() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let public = |host: usize| format!("10.88.0.{host}");
    for (host, other) in [(1, 2), (2, 1)] {
        lab.on(host, &format!(
            "ip route add {theirs} via {via}
             nft 'add table nat; add chain nat in {{ type nat hook prerouting priority -100; }}; add chain nat out {{ type nat hook postrouting priority 100; }}'
             nft 'add rule nat in ip daddr {own} dnat to {private}; add rule nat out ip daddr {theirs} snat to {own}'
             ip route add {own} via 10.77.0.1",
            own = public(host), theirs = public(other), via = ip(other), private = ip(host)));
    }
    let hosts = format!(
        "size = 2\nhosts = [{0:?}, {1:?}]\nssh_addresses = {{ {0:?} = {2:?}, {1:?} = \"{3}:22\" }}\n",
        public(1),
        public(2),
        ip(1),
        ip(2)
    );
    shell("ip route add unreachable 10.88.0.0/24; sysctl -qw net.ipv4.ip_forward=1");
    tf.set(&cluster(&hosts)).refuses(&["cannot assign requested address", "Set listen_address"]);
    tf.set(&cluster(&(hosts + "listen_address = \"0.0.0.0\""))).apply();
    assert_eq!(tf.cluster()["endpoints"], json!(["https://10.88.0.1:2379", "https://10.88.0.2:2379"]));
    shell(&format!("ip route add {} via {}", public(2), ip(2)));
    tf.credentials().etcdctl(lab.file(""), "https://10.88.0.2:2379", "put a b").exits(0);
}

fn members_that_share_a_host_get_metrics_ports_of_their_own() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let limits = "limits {\nmemory = \"1G\"\ncpus = 0.9\n}";
    tf.set(&cluster(&format!(
        "size = 3\nhosts = {}\nanti_affinity = false\nmetrics_port = 2381\n{limits}",
        addresses(&[1])
    )))
    .apply();
    let endpoints = [2385, 2386, 2387].map(|port| format!("{}:{port}", ip(1)));
    assert_eq!(tf.cluster()["metrics_endpoints"], json!(endpoints));
    for endpoint in endpoints {
        eventually("its health", || {
            shell(&format!("curl -s --noproxy '*' http://{endpoint}/health")).contains("\"true\"")
        });
    }
    assert_eq!(
        lab.docker(1, "inspect -f {{.HostConfig.Memory}},{{.HostConfig.NanoCpus}} etcd-etcd-0001"),
        "1073741824,900000000"
    );
}
