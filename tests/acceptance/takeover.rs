//! Clusters that somebody else started.

use crate::go_state::{attributes, configure, fixture, start_like_go};
use crate::lab::load::{Credentials, Load};
use crate::lab::terraform::{SSH, Terraform, cluster, member, members};
use crate::lab::{Lab, VERSIONS, image, ip, read, shell, write};

crate::tests![
    the_go_providers_cluster_is_taken_over_in_place,
    our_own_cluster_is_imported_after_its_state_is_lost;
    slow:
    a_libflexkube_cluster_imports_from_a_host_or_from_files,
    a_plain_cluster_from_the_docker_cli_is_imported,
    an_rke_cluster_is_imported_and_supervised_ones_are_refused,
];

const THREE: [usize; 3] = [1, 2, 3];

fn go_client(tf: &Terraform) -> Credentials {
    let file = |name: &str| read(tf.directory.join(name));
    Credentials {
        ca: file("cert-etcd-ca"),
        certificate: file("cert-etcd-clientCertificates-root"),
        key: file("key-etcd-clientCertificates-root"),
    }
}

fn the_go_providers_cluster_is_taken_over_in_place() {
    let lab = Lab::new(4);
    let tf = configure(lab.terraform(), "ssh-three");
    let before = start_like_go(&lab, &tf, "ssh-three", "flexkube_etcd_cluster");
    let (client, runs) = (go_client(&tf), lab.runs(&THREE));
    let load = Load::start(std::slice::from_ref(&client), &[1, 2, 3, 4]);
    tf.run("state replace-provider -auto-approve flexkube/flexkube terraform.local/flexkube/flexkube").exits(0);
    let config =
        fixture("ssh-three", "main.tf").replace("\"flexkube/flexkube\"", "\"terraform.local/flexkube/flexkube\"");
    tf.set(&config).run("plan").exits(0).never_says("Steps for").never_says("flexkube_pki.pki will");
    tf.apply().says(&["0 added", "0 destroyed"]);
    assert_eq!(tf.resource("flexkube_pki.pki")["state_yaml"], attributes(&before, "flexkube_pki")["state_yaml"]);
    let adopted = || {
        tf.resource("flexkube_etcd_cluster.etcd")["members"]
            .as_object()
            .unwrap()
            .values()
            .map(|member| member["adopted"] == true)
            .collect::<Vec<_>>()
    };
    assert_eq!((lab.runs(&THREE), adopted()), (runs.clone(), vec![true; 3]));

    let config = config.replace("m3 = ", "m4 = \"10.77.0.14\"\n    m3 = ");
    let plan = tf.set(&config).has_changes().text;
    // The warning about the lab's own setup does not count.
    let lines = plan.lines().skip_while(|line| !line.contains("Refreshing state")).count();
    assert!(lines < 250, "{lines} lines:\n{plan}");
    eprintln!("adding a member prints {lines} lines");
    tf.apply();
    assert_eq!((lab.runs(&THREE), adopted()), (runs, vec![true, true, true, false]));

    // They sign tokens with their RSA peer keys, and could not start again on these.
    let config =
        config.replace("  etcd {", "  etcd {\ncertificate {\nalgorithm = \"ECDSA\"\n}\nca {\nalgorithm = \"RSA\"\n}");
    let fourth = lab.runs(&[4]);
    tf.set(&config).apply();
    assert_eq!((lab.runs(&[4]), adopted()), (fourth, vec![false; 4]));
    tf.set(&config.replace(&image(1), &image(2))).apply();
    let rolled = lab.docker(1, "inspect etcd-m1");
    assert!(
        rolled.contains(&image(2))
            && rolled.contains("--cert-file=/etc/kubernetes/pki/etcd/server.crt")
            && !rolled.contains("auto-compaction")
            && !rolled.contains("RS512")
    );
    load.verify(&client, &[1, 2, 3, 4]);
    tf.destroy();
    assert_eq!((lab.containers(1), read(lab.path(1, "/etc/kubernetes/etcd/peer.key"))), (vec![], String::new()));
}

/// Imports with a generated configuration, and gives that.
fn import_generated(lab: &Lab, tf: &Terraform, id: &str) -> String {
    let touched = || {
        THREE
            .map(|host| lab.on(host, "find /etc/flexkube /etc/kubernetes -type f -printf '%p %T@' 2>/dev/null || true"))
    };
    let (runs, files) = (lab.runs(&THREE), touched());
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    write(tf.directory.join("import.tf"), format!("import {{\nto = flexkube_etcd_cluster.main\nid = {id:?}\n}}"));
    tf.run("plan -generate-config-out=main.tf").exits(0);
    tf.apply().says(&["1 imported"]);
    std::fs::remove_file(tf.directory.join("import.tf")).unwrap();
    assert_eq!((lab.runs(&THREE), touched()), (runs, files));
    read(tf.directory.join("main.tf"))
}

fn with_more(config: &str, more: &str) -> String {
    format!("{}{more}\n}}\n", config.trim_end().strip_suffix('}').unwrap())
}

const FOURTH: &str = "member {\nname = \"m4\"\npeer_address = \"10.77.0.14\"\nhost {\nssh {}\n}\n}";

fn a_libflexkube_cluster_imports_from_a_host_or_from_files() {
    let lab = Lab::new(4);
    let old = configure(lab.workspace("old"), "ssh-three");
    let state = start_like_go(&lab, &old, "ssh-three", "flexkube_etcd_cluster");
    let load = Load::start(&[go_client(&old)], &THREE);
    let indented = |kind| {
        attributes(&state, kind)["state_yaml"]
            .as_str()
            .unwrap()
            .lines()
            .map(|line| format!("    {line}\r\n"))
            .collect::<String>()
    };
    let yaml = format!(
        "state:\n  etcd:\n{}  pki:\n{}",
        indented("flexkube_etcd_cluster").replacen("    state:\r\n", "", 1),
        indented("flexkube_pki")
    );
    write(lab.file("libflexkube/state.yaml"), yaml);
    let files = lab.workspace("files");
    import_generated(&lab, &files, &format!("file:{}", lab.file("libflexkube").display()));
    assert_eq!(files.member_names(1), ["m1", "m2", "m3"]);

    let tf = lab.terraform();
    let (config, runs) = (import_generated(&lab, &tf, "root@10.77.0.12:22"), lab.runs(&THREE));
    tf.set(&with_more(&config, FOURTH)).refuses(&["m4 has no peer_certificate", "ca_private_key"]);
    let with_key = config.lines().filter(|line| !line.contains("ca_private_key")).collect::<Vec<_>>().join("\n");
    let peer_certificate = read(lab.path(1, "/etc/kubernetes/etcd/peer.crt"));
    tf.set(&with_more(&with_key, &format!("{FOURTH}\nca_private_key = file(\"../old/key-etcd-ca\")"))).apply();
    assert_eq!((lab.runs(&THREE), read(lab.path(1, "/etc/kubernetes/etcd/peer.crt"))), (runs, peer_certificate));
    load.verify(&go_client(&old), &[1, 2, 3, 4]);

    write(tf.directory.join("import.tf"), "import {\nto = flexkube_pki.main\nid = \"../libflexkube/state.yaml\"\n}");
    tf.run("plan -generate-config-out=pki.tf").exits(0);
    tf.apply().says(&["1 imported, 0 added, 0 changed"]);
    assert_eq!(
        tf.resource("flexkube_pki.main")["state"][0]["etcd"][0]["ca"][0]["x509_certificate"],
        go_client(&old).ca
    );
}

fn a_plain_cluster_from_the_docker_cli_is_imported() {
    let lab = Lab::new(4);
    let initial = THREE.map(|host| format!("node{host}=http://{}:2380", ip(host))).join(",");
    let settings = |host: usize| {
        let (own, any) = (|port| format!("http://{}:{port}", ip(host)), |port| format!("http://0.0.0.0:{port}"));
        let urls = [
            ("initial-advertise-peer-urls", own(2380)),
            ("listen-peer-urls", any(2380)),
            ("advertise-client-urls", if host == 2 { any(2379) } else { own(2379) }),
            ("listen-client-urls", any(2379)),
        ];
        [
            ("name", format!("node{host}")),
            ("data-dir", "/etcd-data".into()),
            ("initial-cluster", initial.clone()),
            ("snapshot-count", "777".into()),
        ]
        .into_iter()
        .chain(urls)
    };
    // The first is on a bridge, as in etcd's guide. The lab's Docker sets up no routes by itself.
    lab.on(
        1,
        "docker network create --subnet 172.30.0.0/24 guide; echo 1 >/proc/sys/net/ipv4/ip_forward; nft add table ip lab
         nft add chain ip lab out '{ type nat hook postrouting priority 100; }'; nft add rule ip lab out ip saddr 172.30.0.0/24 masquerade",
    );
    let start = |host, options: String, arguments: String| {
        let network = if host == 1 { "guide -p 2379:2379 -p 2380:2380" } else { "host" };
        lab.docker(
            host,
            &format!("run -d --name store --network {network} {options} {} /usr/local/bin/etcd {arguments}", image(1)),
        )
    };
    start(
        1,
        "--rm -v etcd-data:/etcd-data".into(),
        settings(1).map(|(flag, value)| format!("--{flag} {value} ")).collect(),
    );
    start(
        2,
        settings(2)
            .map(|(flag, value)| format!("-e ETCD_{}={value} ", flag.to_uppercase().replace('-', "_")))
            .collect::<String>()
            + "-v /var/lib/store:/etcd-data",
        String::new(),
    );
    write(
        lab.path(3, "/etc/store.yaml"),
        settings(3).map(|(flag, value)| format!("{flag}: {value}\n")).collect::<String>(),
    );
    start(3, "-v /etc/store.yaml:/conf.yaml:ro -v /var/lib/store:/etcd-data".into(), "--config-file /conf.yaml".into());
    let load = Load::start(&[Credentials::default()], &[1, 2, 3, 4]);

    let tf = lab.terraform();
    let (config, runs) = (import_generated(&lab, &tf, "10.77.0.13/store"), lab.runs(&THREE));
    tf.set(&with_more(&config, FOURTH)).has_changes().says(&["talks plain HTTP"]);
    tf.apply();
    assert_eq!(lab.runs(&THREE), runs);
    assert!(lab.docker(4, "inspect etcd-m4").contains("--snapshot-count=777"), "a joiner gets what all members share");
    tf.set(&with_more(&config, FOURTH).replace(&image(1), &image(2))).apply();
    for (host, kept) in [
        (1, "\"Name\": \"etcd-data\""),
        (1, "--snapshot-count=777"),
        (1, "\"HostPort\": \"2380\""),
        (2, "ETCD_SNAPSHOT_COUNT=777"),
        (3, "--snapshot-count=777"),
        (3, "/conf.yaml"),
    ] {
        let container = lab.docker(host, "container inspect store");
        assert!(container.contains(kept) && container.contains(&image(2)), "{kept} in {container}");
    }
    load.verify(&Credentials::default(), &[1, 2, 3, 4]);
}

fn an_rke_cluster_is_imported_and_supervised_ones_are_refused() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let names = THREE.map(|host| format!("IP:{}", ip(host))).join(",");
    shell(&format!(
        "cd '{}'; new='openssl req -x509 -newkey rsa:2048 -noenc -days 900'; $new -keyout ca-key.pem -subj /CN=kube-ca >kube-ca.pem
         $new -keyout kube-etcd-key.pem -subj /CN=kube-etcd -CA kube-ca.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE -addext subjectAltName={names} >kube-etcd.pem",
        tf.directory.display()
    ));
    let file = |name: &str| read(tf.directory.join(name));
    let tls = ["", "peer-"].map(|side| format!("--{side}client-cert-auth=true --{side}trusted-ca-file=@/kube-ca.pem --{side}cert-file=@/kube-etcd.pem --{side}key-file=@/kube-etcd-key.pem ")).concat();
    let start = |host: usize, options: &str| {
        ["kube-ca.pem", "kube-etcd.pem", "kube-etcd-key.pem"]
            .iter()
            .for_each(|name| write(lab.path(host, &format!("/etc/kubernetes/ssl/{name}")), file(name)));
        let (own, initial) = (ip(host), THREE.map(|host| format!("etcd-h{host}=https://{}:2380", ip(host))).join(","));
        lab.docker(host, &format!(
            "run -d --name etcd --restart always --network host {options} -e ETCDCTL_API=3 -v /var/lib/etcd:/var/lib/rancher/etcd/:z -v /etc/kubernetes:/etc/kubernetes:z {} \
             /usr/local/bin/etcd --name=etcd-h{host} --data-dir=/var/lib/rancher/etcd/ --election-timeout=2000 --initial-cluster={initial} \
             --initial-advertise-peer-urls=https://{own}:2380 --listen-peer-urls=https://0.0.0.0:2380 --listen-client-urls=https://0.0.0.0:2379 \
             --advertise-client-urls=https://{own}:2379,https://{own}:4001 {}",
            image(1),
            tls.replace('@', "/etc/kubernetes/ssl")
        ));
    };
    [(1, ""), (2, ""), (3, "--label io.kubernetes.pod.name=etcd")]
        .iter()
        .for_each(|(host, options)| start(*host, options));
    let client =
        Credentials { ca: file("kube-ca.pem"), certificate: file("kube-etcd.pem"), key: file("kube-etcd-key.pem") };
    let load = Load::start(std::slice::from_ref(&client), &THREE);
    let attempt = lab.workspace("attempt");
    attempt.set(&format!("provider \"flexkube\" {{\n{SSH}\n}}\nresource \"flexkube_etcd_cluster\" \"main\" {{}}"));
    let import = || attempt.run("import flexkube_etcd_cluster.main 10.77.0.11").exits(1);
    load.verify(&client, &THREE);
    import().says(&["a kubelet runs etcd"]);
    lab.docker(3, "rm -f etcd");
    start(3, "");
    load.verify(&client, &THREE);
    write(
        lab.path(2, "/etc/systemd/system/etcd.service"),
        "[Service]\nExecStartPre=-/usr/bin/docker rm -f etcd\nExecStart=/usr/local/bin/etcd\n",
    );
    import().says(&["the systemd unit etcd.service runs etcd"]);
    lab.on(2, "rm /etc/systemd/system/etcd.service");

    let config = import_generated(&lab, &tf, "10.77.0.11");
    let config = config.replacen("peer_cert_allowed_cn", "peer_cert_allowed_cn = \"kube-etcd\" #", 1);
    tf.set(&config.replace(&image(1), &image(2))).apply();
    assert_eq!(lab.on(2, "stat -c %a /etc/kubernetes/ssl/kube-ca.pem"), "644");
    let container = lab.docker(2, "container inspect etcd");
    assert!(
        [
            "--election-timeout=2000",
            "--peer-cert-allowed-cn=kube-etcd",
            ":4001",
            "ETCDCTL_API=3",
            "/etc/kubernetes/ssl/kube-etcd.pem",
            &image(2)
        ]
        .iter()
        .all(|kept| container.contains(kept)),
        "{container}"
    );
    load.verify(&client, &THREE);
}

fn our_own_cluster_is_imported_after_its_state_is_lost() {
    let lab = Lab::new(3);
    let (old, tf) = (lab.workspace("old"), lab.terraform());
    let config = cluster(&(members(&[1, 2]) + &member("m3", 3, "client_port = 3379")));
    old.set(&config).apply_only();
    lab.on(2, "docker rm -f etcd-m2; rm -r /var/lib/etcd/m2.etcd/member/wal");
    old.apply_only().says(&["Old data was left in place"]);
    let (load, runs) = (old.load(&[1, 2]), lab.runs(&THREE));
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.set(&config).run("import flexkube_etcd_cluster.main 10.77.0.11").exits(0);
    tf.apply();
    assert_eq!((lab.runs(&THREE), &tf.cluster()["id"]), (runs, &old.cluster()["id"]));
    tf.set(&config.replace(&image(2), &image(1))).apply();
    assert_eq!(old.version(1), VERSIONS[1]);
    load.verify(&old.credentials(), &[1, 2]);
}
