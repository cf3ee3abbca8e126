//! Creating, resizing, upgrading and destroying.

use crate::lab::load::Credentials;
use crate::lab::terraform::{addresses, cluster, member, members};
use crate::lab::{Lab, VERSIONS, image, ip};
use std::os::unix::fs::PermissionsExt;

crate::tests![
    any_change_of_members_is_one_apply,
    the_core_runs_on_opentofu,
    versions_roll_one_minor_at_a_time,
    members_move_and_a_sole_one_does_too,
    destroy_keeps_data_that_only_the_same_members_resume,
    the_local_docker_runs_members_side_by_side,
    addresses_may_be_ipv6_or_names,
    clusters_by_size_are_sticky_and_share_hosts,
];

fn any_change_of_members_is_one_apply() {
    let lab = Lab::new(6);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply();
    let (load, first_run) = (tf.load(&[1, 2, 3, 4, 5, 6]), lab.runs(&[1]));
    let key = lab.path(1, "/etc/flexkube/etcd/m1/peer.key").metadata().unwrap();
    assert_eq!(key.permissions().mode() & 0o777, 0o600);
    let anonymous = Credentials { ca: tf.credentials().ca, ..Credentials::default() };
    anonymous.etcdctl(lab.file(""), &anonymous.url(1), "--command-timeout=1s get a").exits(1);

    tf.set(&cluster(&members(&[1, 2, 3, 4, 5])))
        .apply()
        .says(&["add m2 at https://10.77.0.12:2380 as a learner", "promote m5"]);
    assert_eq!((tf.roster(5).join(" "), lab.runs(&[1])), ("m1 m2 m3 m4 m5".into(), first_run));
    load.verify(&tf.credentials(), &[1, 2, 3, 4, 5]);

    let leader = tf.leader(&[1, 2, 3, 4, 5]);
    let mut stay: Vec<_> = (1..=5).filter(|host| *host != leader).take(3).collect();
    let runs = lab.runs(&stay);
    tf.set(&cluster(&members(&stay)))
        .apply()
        .says(&[&format!("move leadership off m{leader}"), "Fewest failures tolerated on the way: 1."]);
    assert_eq!((tf.roster(stay[0]).len(), lab.runs(&stay)), (3, runs.clone()));
    assert!(
        lab.containers(leader).is_empty()
            && !lab.path(leader, &format!("/etc/flexkube/etcd/m{leader}/peer.key")).exists()
    );

    stay[2] = 6;
    tf.set(&cluster(&members(&stay))).apply();
    assert_eq!(lab.runs(&stay[..2]), runs[..2]);
    load.verify(&tf.credentials(), &stay);

    // Two of these return to hosts that hold their old data.
    let others: Vec<_> = (1..=6).filter(|host| !stay.contains(host)).collect();
    tf.set(&cluster(&members(&others))).apply().says(&["Old data was left in place"]);
    assert_eq!(tf.roster(others[0]), others.iter().map(|host| format!("m{host}")).collect::<Vec<_>>());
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
    tf.set(&config(&[2, 3, 4], 2)).apply().says(&["Certificates are not known yet"]);
    load.verify(&tf.credentials(), &[2, 3, 4]);
    tf.destroy();
    assert!((1..=4).all(|host| lab.containers(host).is_empty()));
}

fn versions_roll_one_minor_at_a_time() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |version: usize, hosts: &[usize], more: &str| {
        cluster(&format!("image = \"lab/etcd\"\nversion = {:?}\n{}{more}", VERSIONS[version], members(hosts)))
    };
    tf.set(&config(0, &[1, 2, 4], "")).apply();
    let load = tf.load(&[1, 2, 3]);
    tf.set(&config(0, &[1, 2, 3], "")).apply();

    let leader = tf.leader(&[1, 2, 3]);
    let said = tf
        .set(&config(1, &[1, 2, 3], ""))
        .apply()
        .says(&["A snapshot was taken before the upgrade", &format!("4. restart m{leader}")]);
    let kept = said.text.split_whitespace().find(|word| word.contains("/flexkube/before-3.5")).unwrap();
    let kept = (1..=3).map(|host| lab.path(host, kept)).find(|path| path.exists()).unwrap();
    crate::lab::run(
        crate::lab::etcd_tool("etcdutl")
            .args(["snapshot", "restore"])
            .arg(kept)
            .arg("--data-dir")
            .arg(lab.file("restored")),
    );

    let more = "extra_args = { snapshot-count = 5000, name-with-no-flag = null }\nextra_mount {\nsource = \"/var/lib/a b/\"\ntarget = \"/extra\"\nread_only = true\n}";
    tf.set(&config(2, &[1, 2, 3], more)).apply().never_says("A snapshot was taken");
    for host in 1..=3 {
        assert_eq!(tf.cluster()["members"][format!("m{host}")]["version"], VERSIONS[2]);
        let container = lab.docker(host, &format!("inspect etcd-m{host}"));
        assert!(
            ["--snapshot-count=5000", "/var/lib/a b", "--auto-compaction-retention=8h", "max-size"]
                .iter()
                .all(|part| container.contains(part))
        );
    }
    load.verify(&tf.credentials(), &[1, 2, 3]);

    let runs = lab.runs(&[1, 2, 3]);
    tf.set(&config(0, &[1, 2, 3], more)).refuses(&["cannot go back", "m1"]);
    tf.set(&config(2, &[3, 1, 2], &format!("{more}\nname = \"other\"\npurge_data = true"))).apply();
    assert_eq!(lab.runs(&[1, 2, 3]), runs);
    tf.destroy();
    assert_eq!(lab.on(1, "ls -A /var/lib/etcd/m1.etcd"), "");
}

fn members_move_and_a_sole_one_does_too() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&member("a", 1, ""))).apply();
    let load = tf.load(&[1, 2]);
    tf.set(&cluster(&member("a", 2, ""))).apply();
    load.verify(&tf.credentials(), &[2]);
    tf.set(&cluster(&member("a", 2, "data_dir = \"/var/lib/else where/\""))).apply().says(&["a-stand-in"]);
    assert_eq!((tf.roster(2), lab.containers(1), lab.containers(2)), (vec!["a".into()], vec![], vec!["etcd-a".into()]));
    assert!(lab.path(2, "/var/lib/else where/member/wal").exists());
    load.verify(&tf.credentials(), &[2]);
    tf.set(&cluster(&member("a", 2, "data_dir = \"/var/lib/else where\"\nclient_port = 3379")))
        .apply()
        .says(&["Writes pause during each restart"]);
    assert_eq!(tf.cluster()["endpoints"][0], "https://10.77.0.12:3379");

    // The same machine, under another address. It connects from both, and etcd checks each against the certificate.
    lab.on(2, "ip addr add 10.77.0.19/24 dev eth0");
    tf.set(&cluster(&member("a", 9, ""))).refuses(&["A new member could not join", "add that address to extra_sans"]);
    tf.set(&cluster(&format!("{}extra_sans = {}", member("a", 9, ""), addresses(&[2, 9])))).apply();
    assert_eq!(lab.containers(2), ["etcd-a"]);
    load.verify(&tf.credentials(), &[9]);
}

fn destroy_keeps_data_that_only_the_same_members_resume() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let three = cluster(&members(&[1, 2, 3]));
    tf.set(&cluster(&(members(&[1, 2, 3]) + "deletion_protection = true"))).apply();
    tf.etcdctl(1, "put kept yes");
    let runs = lab.runs(&[1, 2, 3]);
    tf.run("destroy -auto-approve").exits(1).says(&["deletion_protection"]);
    tf.set(&cluster("deletion_protection = true")).refuses(&["deletion_protection"]);
    tf.set(&three).apply();
    lab.workspace("second").set(&three).refuses(&["Another cluster runs on these hosts", "terraform import"]);
    tf.set(&cluster(&(members(&[1, 2, 3]) + "lifecycle {\ncreate_before_destroy = true\n}")));
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main")
        .exits(1)
        .says(&["Another cluster runs on these hosts"]);
    tf.set(&three).has_no_changes();
    assert_eq!(lab.runs(&[1, 2, 3]), runs);

    tf.destroy();
    assert_eq!(
        (lab.containers(1), lab.on(1, "ls /etc/flexkube/etcd/m1 | grep -v json || true")),
        (vec![], String::new())
    );
    tf.set(&cluster(&members(&[1]))).refuses(&[
        "The hosts hold data of other members",
        "/var/lib/etcd/m1.etcd",
        "data_dir",
    ]);
    tf.set(&three).apply().says(&["resumed earlier data"]);
    assert_eq!(tf.etcdctl(3, "get kept --print-value-only"), "yes");

    tf.set(&cluster("")).apply().says(&["will stop"]);
    assert!(lab.containers(2).is_empty());
    // With no record, as the Go provider leaves its data.
    (1..=3).for_each(|host| drop(lab.on(host, "rm -r /etc/flexkube")));
    tf.set(&cluster(&members(&[1, 2]))).refuses(&["also has the members m3"]);
    tf.set(&three).apply().says(&["resumed earlier data"]);
    assert_eq!(tf.etcdctl(2, "get kept --print-value-only"), "yes");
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

fn clusters_by_size_are_sticky_and_share_hosts() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let other = cluster(&format!("name = \"other\"\nsize = 3\nhosts = {}", addresses(&[1, 2, 3])))
        .replace("\"main\"", "\"other\"");
    let config = |size, hosts: &[usize]| cluster(&format!("size = {size}\nhosts = {}", addresses(hosts))) + &other;
    let placed = || {
        tf.cluster()["members"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, member)| format!("{name}@{}", &member["host"].as_str().unwrap()[9..]))
            .collect::<Vec<_>>()
            .join(" ")
    };
    tf.set(&config(3, &[3, 1, 2])).apply();
    assert_eq!(placed(), "etcd-0000@1 etcd-0001@2 etcd-0002@3");
    assert_eq!(tf.resource("flexkube_etcd_cluster.other")["endpoints"][0], "https://10.77.0.11:2479");
    let (load, runs) = (tf.load(&[1, 2, 3, 4]), lab.runs(&[1, 2, 3]));
    tf.set(&config(3, &[4, 2, 3, 1])).apply();
    assert_eq!(lab.runs(&[1, 2, 3]), runs);
    tf.set(&config(5, &[4, 2, 3, 1])).refuses(&["5 members need 5 hosts"]);
    tf.set(&config(3, &[4, 3, 1])).apply();
    assert_eq!(placed(), "etcd-0000@1 etcd-0002@3 etcd-0003@4");
    lab.docker(1, "stop etcd-etcd-0000");
    tf.set(&config(2, &[4, 3, 1])).apply();
    tf.set(&config(3, &[4, 3, 1])).apply();
    assert_eq!(placed(), "etcd-0002@3 etcd-0003@4 etcd-0004@1");
    load.verify(&tf.credentials(), &[1, 3, 4]);

    let runs = lab.runs(&[1, 3, 4]);
    tf.set(
        &(cluster(&[member("etcd-0002", 3, ""), member("etcd-0003", 4, ""), member("etcd-0004", 1, "")].concat())
            + &other),
    )
    .apply();
    assert_eq!(lab.runs(&[1, 3, 4]), runs);
    assert_eq!(lab.containers(2), ["etcd-other-0001"]);

    load.allowing_down(3, || tf.set(&config(0, &[1, 3, 4])).apply());
    tf.set(&config(3, &[1, 3, 4])).apply().says(&["resumed earlier data"]);
    load.verify(&tf.credentials(), &[1, 3, 4]);
    // Created anew, its members would have other names.
    tf.set(&other).apply_only();
    tf.set(&config(1, &[4])).refuses(&["does not fit these members", "etcd-0003 at https://10.77.0.14:2380"]);

    // Two clusters on different hosts have picked the same ports, and one now needs a host of the other.
    let third = cluster(&format!(
        "name = \"third\"\nsize = 1\nhosts = {}\nclient_port = 2479\npeer_port = 2480",
        addresses(&[4])
    ));
    tf.set(&(third.clone() + &other)).apply_only();
    let moved = other.replace(&ip(3), &ip(4));
    tf.set(&(third.clone() + &moved)).apply();
    tf.set(&(third.clone() + &moved.replace("size = 3", "size = 0"))).apply_only();
    tf.set(&(third + &moved)).apply_only().says(&["resumed earlier data"]);
    assert_eq!(tf.resource("flexkube_etcd_cluster.other")["endpoints"][2], "https://10.77.0.14:2481");
}
