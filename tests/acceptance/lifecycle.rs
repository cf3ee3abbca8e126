//! Creating, resizing, moving and upgrading.

use crate::lab::load::Credentials;
use crate::lab::terraform::{STEADY_LEADER, addresses, cluster, member, members};
use crate::lab::{Daemon, Lab, VERSIONS, etcd_tool, eventually, image, ip, read, run};
use std::os::unix::fs::PermissionsExt;

crate::tests![
    a_new_cluster_keeps_its_keys_private_and_admits_no_anonymous_client,
    any_change_of_members_is_one_apply,
    the_core_runs_on_opentofu,
    a_patch_release_and_new_settings_come_in_one_roll,
    a_member_that_restarts_first_gets_the_time_to_close_its_data,
    a_sole_member_moves_to_another_host_and_another_directory,
    a_sole_member_gets_another_client_port_in_one_restart,
    a_sole_member_moves_to_another_address_of_its_host,
    the_local_docker_runs_members_side_by_side,
    addresses_may_be_ipv6_or_names;
    slow:
    etcd_3_4_changes_members_and_is_upgraded_after_a_snapshot_with_the_leader_last,
];

fn a_new_cluster_keeps_its_keys_private_and_admits_no_anonymous_client() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply();
    let key = lab.path(1, "/etc/flexkube/etcd/m1/peer.key").metadata().unwrap();
    assert_eq!(key.permissions().mode() & 0o777, 0o600);
    let anonymous = Credentials { ca: tf.credentials().ca, ..Credentials::default() };
    assert!(tf.credentials().is_admitted(&lab, 1) && !anonymous.is_admitted(&lab, 1));
}

fn any_change_of_members_is_one_apply() {
    let lab = Lab::new(6);
    let tf = lab.terraform();
    let config = |hosts: &[usize]| cluster(&(members(hosts) + STEADY_LEADER));
    tf.set(&config(&[1])).apply_only();
    let (load, first_run) = (tf.load(&[1, 2, 3, 4, 5, 6]), lab.runs(&[1]));
    tf.set(&config(&[1, 2, 3, 4, 5])).apply();
    assert_eq!(lab.logs(1, "etcd-m1").matches("\"promote member\"").count(), 4, "each joins as a learner");
    assert_eq!((tf.member_names(5).join(" "), lab.runs(&[1])), ("m1 m2 m3 m4 m5".into(), first_run));
    load.verify(&tf.credentials(), &[1, 2, 3, 4, 5]);

    let leader = tf.leader(&[1, 2, 3, 4, 5]);
    let mut stay: Vec<_> = (1..=5).filter(|host| *host != leader).take(3).collect();
    let runs = lab.runs(&stay);
    let handover = format!("received MsgTimeoutNow from {}", tf.member_id(1, &format!("m{leader}")));
    tf.set(&config(&stay)).has_changes().says(&["Fewest failures tolerated on the way: 1."]);
    tf.apply();
    assert!(stay.iter().any(|&host| lab.logs(host, &format!("etcd-m{host}")).contains(&handover)));
    assert_eq!((tf.member_names(stay[0]).len(), lab.runs(&stay)), (3, runs.clone()));
    assert!(
        lab.containers(leader).is_empty()
            && !lab.path(leader, &format!("/etc/flexkube/etcd/m{leader}/peer.key")).exists()
    );

    stay[2] = 6;
    tf.set(&config(&stay)).apply();
    assert_eq!(lab.runs(&stay[..2]), runs[..2]);
    assert_eq!(tf.member_names(6), stay.iter().map(|host| format!("m{host}")).collect::<Vec<_>>());
    load.verify(&tf.credentials(), &stay);

    // Two of these return to hosts that hold their old data.
    let others: Vec<_> = (1..=6).filter(|host| !stay.contains(host)).collect();
    tf.set(&config(&others)).apply().says(&["Old data was left in place"]);
    assert_eq!(tf.member_names(others[0]), others.iter().map(|host| format!("m{host}")).collect::<Vec<_>>());
    load.verify(&tf.credentials(), &others);
    tf.destroy();
    assert!((1..=6).all(|host| lab.containers(host).is_empty()));
}

fn the_core_runs_on_opentofu() {
    let lab = Lab::new(4);
    let mut tf = lab.terraform();
    tf.program = "tofu";
    let config = |hosts: &[usize], version| {
        let peers: String = hosts.iter().map(|&host| format!("m{host} = {:?}\n", ip(host))).collect();
        let pki = format!("resource \"flexkube_pki\" \"main\" {{\netcd {{\npeers = {{\n{peers}}}\n}}\n}}\n");
        pki + &cluster(&format!(
            "image = {:?}\npki_yaml = flexkube_pki.main.state_yaml\n{}",
            image(version),
            members(hosts)
        ))
    };
    tf.set(&config(&[1, 2, 3], 1)).apply();
    let load = tf.load(&[1, 2, 3, 4]);
    tf.set(&config(&[2, 3, 4], 2)).has_changes().says(&["Certificates are not known yet"]);
    tf.apply();
    assert_eq!(tf.member_names(4), ["m2", "m3", "m4"]);
    assert_eq!([2, 3, 4].map(|host| tf.version(host)), [VERSIONS[2].as_str(); 3]);
    load.verify(&tf.credentials(), &[2, 3, 4]);
    tf.destroy();
    assert!((1..=4).all(|host| lab.containers(host).is_empty()));
}

fn on_version(version: usize, hosts: &[usize], more: &str) -> String {
    cluster(&format!("image = \"lab/etcd\"\nversion = {:?}\n{}{more}", VERSIONS[version], members(hosts)))
}

fn etcd_3_4_changes_members_and_is_upgraded_after_a_snapshot_with_the_leader_last() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&on_version(0, &[1, 2, 4], STEADY_LEADER)).apply();
    let load = tf.load(&[1, 2, 3]);
    tf.set(&on_version(0, &[1, 2, 3], STEADY_LEADER)).apply();
    assert_eq!(tf.member_names(3), ["m1", "m2", "m3"]);

    let (leader, mark) = (tf.leader(&[1, 2, 3]), lab.mark());
    let said =
        tf.set(&on_version(1, &[1, 2, 3], STEADY_LEADER)).apply().says(&["A snapshot was taken before the upgrade"]);
    assert_eq!(lab.started_since(mark)[2..], [format!("m{leader}")]);
    assert_eq!([1, 2, 3].map(|host| tf.version(host)), [VERSIONS[1].as_str(); 3]);
    let kept = said.text.split_whitespace().find(|word| word.contains("/flexkube/before-3.5")).unwrap();
    let kept = (1..=3).map(|host| lab.path(host, kept)).find(|path| path.exists()).unwrap();
    run(etcd_tool("etcdutl").args(["snapshot", "restore"]).arg(kept).arg("--data-dir").arg(lab.file("restored")));
    load.verify(&tf.credentials(), &[1, 2, 3]);

    let runs = lab.runs(&[1, 2, 3]);
    tf.set(&on_version(0, &[1, 2, 3], "")).refuses(&["cannot go back", "m1"]);
    assert_eq!(lab.runs(&[1, 2, 3]), runs);
}

fn a_patch_release_and_new_settings_come_in_one_roll() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&on_version(1, &[1, 2, 3], "")).apply_only();
    let (load, mark) = (tf.load(&[1, 2, 3]), lab.mark());
    let more = "extra_args = { snapshot-count = 5000, name-with-no-flag = null }\nextra_mount {\nsource = \"/var/lib/a b/\"\ntarget = \"/extra\"\nread_only = true\n}";
    tf.set(&on_version(2, &[1, 2, 3], more)).apply().never_says("A snapshot was taken");
    assert_eq!(lab.started_since(mark).len(), 3);
    for host in 1..=3 {
        assert_eq!(tf.cluster()["members"][format!("m{host}")]["version"], VERSIONS[2]);
        let container = lab.docker(host, &format!("inspect etcd-m{host}"));
        for part in ["--snapshot-count=5000", "/var/lib/a b", "--auto-compaction-retention=8h", "max-size"] {
            assert!(container.contains(part), "{part} is not in {container}");
        }
    }
    load.verify(&tf.credentials(), &[1, 2, 3]);
}

fn a_member_that_restarts_first_gets_the_time_to_close_its_data() {
    const DATA_IS_CLOSED: &str = "stopping serving peer traffic";
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    // The provider must not take this stop's line for that of the next.
    lab.docker(1, "restart etcd-m1");
    let login = tf.credentials();
    eventually("etcd to serve", || login.etcdctl(lab.file(""), &login.url(1), "get key").code == 0);
    // etcd waits for a client that watches, so a kill that came too early would be seen.
    let _watch = Daemon::start(&tf.cli("watch key"), &lab.file("watch"));
    eventually("the watch", || read(lab.file("watch")).contains("Watching from revision"));
    tf.set(&cluster(&(members(&[1]) + "extra_args = { snapshot-count = 2000 }")));
    let apply = tf.apply_until(&["restart m1", "/stop took"]);
    assert_eq!(lab.logs(1, "etcd-m1").matches(DATA_IS_CLOSED).count(), 2);
    apply.resume().exits(0);
}

fn a_sole_member_moves_to_another_host_and_another_directory() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&member("a", 1, ""))).apply_only();
    let load = tf.load(&[1, 2]);
    tf.set(&cluster(&member("a", 2, ""))).apply();
    load.verify(&tf.credentials(), &[2]);
    let mark = lab.mark();
    tf.set(&cluster(&member("a", 2, "data_dir = \"/var/lib/else where/\""))).apply();
    assert_eq!(lab.started_since(mark), ["a-stand-in", "a"]);
    assert_eq!(
        (tf.member_names(2), lab.containers(1), lab.containers(2)),
        (vec!["a".into()], vec![], vec!["etcd-a".into()])
    );
    assert!(lab.path(2, "/var/lib/else where/member/wal").exists());
    load.verify(&tf.credentials(), &[2]);
}

fn a_sole_member_gets_another_client_port_in_one_restart() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&member("a", 1, "data_dir = \"/var/lib/store/\""))).apply_only();
    let mark = lab.mark();
    tf.set(&cluster(&member("a", 1, "data_dir = \"/var/lib/store\"\nclient_port = 3379")))
        .has_changes()
        .says(&["Writes pause during each restart"]);
    tf.apply();
    assert_eq!(lab.started_since(mark), ["a"]);
    assert_eq!(tf.cluster()["endpoints"][0], "https://10.77.0.11:3379");
    tf.credentials().etcdctl(lab.file(""), "https://10.77.0.11:3379", "put a b").exits(0);
}

fn a_sole_member_moves_to_another_address_of_its_host() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&member("a", 1, ""))).apply_only();
    let load = tf.load(&[1]);
    // The host connects from both addresses, and etcd checks each against the certificate.
    lab.on(1, "ip addr add 10.77.0.19/24 dev eth0");
    tf.set(&cluster(&member("a", 9, ""))).refuses(&["A new member could not join", "add that address to extra_sans"]);
    tf.set(&cluster(&format!("{}extra_sans = {}", member("a", 9, ""), addresses(&[1, 9])))).apply();
    assert_eq!(lab.containers(1), ["etcd-a"]);
    load.verify(&tf.credentials(), &[9]);
}

fn the_local_docker_runs_members_side_by_side() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    // Terraform runs on the host itself, where the provider's ssh block must not make members remote.
    tf.set(&format!(
        "provider \"flexkube\" {{\nssh {{\npassword = \"not-for-the-state\"\n}}\n}}\n\
         resource \"flexkube_etcd_cluster\" \"main\" {{\nimage = {:?}\nsize = 3\nhosts = [\"127.0.0.1\"]\nanti_affinity = false\nclient_cns = [\"app\"]\n}}",
        image(2)
    ));
    let tf = tf.with_env("DOCKER_HOST", lab.docker_host(1));
    lab.beside(1, || {
        tf.apply();
        let client = &tf.cluster()["client_certificates"]["app"];
        let app = Credentials {
            certificate: client["certificate"].as_str().unwrap().into(),
            key: client["key"].as_str().unwrap().into(),
            ..tf.credentials()
        };
        app.etcdctl(tf.directory.clone(), "https://localhost:2383", "put a b").exits(0);
    });
    assert_eq!(
        tf.cluster()["endpoints"],
        serde_json::json!(["https://127.0.0.1:2379", "https://127.0.0.1:2381", "https://127.0.0.1:2383"])
    );
    assert_eq!(
        (lab.containers(1).join(" "), lab.logins(&[1])),
        ("etcd-etcd-0000 etcd-etcd-0001 etcd-etcd-0002".into(), 0)
    );
    assert!(!tf.state().to_string().contains("not-for-the-state"));
}

fn addresses_may_be_ipv6_or_names() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    // Only the hosts can resolve these names, and only they may reach etcd's ports.
    for host in 1..=3 {
        lab.on(host, "nft add table inet lab; nft add chain inet lab in '{ type filter hook input priority 0; }'; nft add rule inet lab in ip saddr 10.77.0.1 tcp dport != 22 drop");
    }
    let named = |host| {
        format!(
            "member {{\nname = \"m{host}\"\nserver_address = \"h{host}.lab\"\nhost {{\nssh {{\naddress = {:?}\n}}\n}}\n}}\n",
            ip(host)
        )
    };
    tf.set(&cluster(&[1, 2, 3].map(named).concat())).apply();
    assert_eq!(tf.cluster()["members"]["m2"]["peer_url"], "https://h2.lab:2380");
    tf.destroy();
    let v6 = |host| format!("member {{\nname = \"v{host}\"\npeer_address = \"[FD77::1{host}]\"\n}}\n");
    tf.set(&cluster(&v6(1))).apply();
    tf.set(&cluster(&[1, 2, 3].map(v6).concat())).apply();
    assert_eq!(tf.cluster()["endpoints"][2], "https://[fd77::13]:2379");
    assert_eq!(tf.cluster()["members"]["v3"]["status"], "healthy");
}
