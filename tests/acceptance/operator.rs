//! The supervisor, the other commands, the status data source, and etcd's users and roles.

use crate::lab::load::{Credentials, block_on};
use crate::lab::terraform::{SSH, Said, Terraform, cluster, member, members};
use crate::lab::{Daemon, Lab, eventually, image, read, shell, write};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::process::Command;

crate::tests![
    the_supervisor_heals_and_yields_to_applies,
    the_supervisor_backs_up_and_defragments,
    status_and_watch_follow_a_changing_cluster,
    everything_works_with_auth_on,
];

const THREE: [usize; 3] = [1, 2, 3];

fn fetch(port: u16, path: &str) -> String {
    Said::of(Command::new("curl").args(["-s", "--noproxy", "*"]).arg(format!("http://127.0.0.1:{port}{path}"))).text
}

/// The sum over the series whose lines have all of `parts`.
fn metric(port: u16, parts: &[&str]) -> f64 {
    let text = fetch(port, "/metrics");
    text.lines()
        .filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

fn supervise(tf: &Terraform, port: u16, more: &str) -> Daemon {
    let daemon = Daemon::start(
        &tf.cli(&format!("supervise --listen {port} --interval 1s {more}")),
        &tf.directory.join("supervisor.log"),
    );
    eventually("the supervisor", || fetch(port, "/readyz") == "ready\n");
    daemon
}

fn the_supervisor_heals_and_yields_to_applies() {
    let lab = Lab::new(4);
    let (tf, stale) = (lab.terraform(), lab.workspace("stale"));
    let doomed =
        cluster(&member("doomed", 4, "client_port = 3379\npeer_port = 3380")).replace("\"main\"", "\"doomed\"");
    let config = |hosts: &[usize], version| cluster(&format!("image = {:?}\n{}", image(version), members(hosts)));
    tf.set(&(config(&THREE, 1) + &doomed)).apply_only();
    write(stale.directory.join("terraform.tfstate"), tf.state().to_string());
    let (load, mut supervisor) = (tf.load(&[1, 2, 3, 4]), supervise(&tf, 9379, ""));
    let mends = |host, damage: &str| {
        let repairs = || metric(9379, &["flexkube_repairs_total", "success"]);
        let before = repairs();
        lab.on(host, damage);
        eventually(damage, || repairs() > before && metric(9379, &["flexkube_cluster_healthy", ".main"]) == 1.0);
    };
    // Its only copy is gone, so nothing can mend it, and nothing may found it anew.
    lab.on(4, "docker rm -f etcd-doomed; rm -r /var/lib/etcd/doomed.etcd");
    mends(2, "docker rm -f etcd-m2");
    mends(3, "rm -r /var/lib/etcd/m3.etcd");
    eventually("a failure", || metric(9379, &["flexkube_cluster_repair_failing", "doomed"]) == 1.0);
    assert_eq!(
        (
            metric(9379, &["flexkube_clusters_failed_total"]),
            metric(9379, &["flexkube_member_healthy"]),
            lab.lasting_containers(4)
        ),
        (1.0, 3.0, vec![])
    );
    assert!(metric(9379, &["flexkube_certificate_expiry_timestamp_seconds", "m1"]) > 1.7e9);
    tf.run("plan -detailed-exitcode -target=flexkube_etcd_cluster.main").exits(0);

    // Damage just as an apply begins, under two supervisors, one of which never sees the new state.
    let _stale = supervise(&stale, 9380, "--cluster main");
    lab.docker(1, "kill etcd-m1");
    tf.set(&config(&[1, 2, 4], 2)).apply();
    eventually("the new state", || {
        metric(9379, &["flexkube_clusters_removed_total"]) == 1.0
            && metric(9379, &["flexkube_member_healthy", "m4"]) == 1.0
    });
    mends(4, "docker rm -f etcd-m4");
    assert_eq!(
        (metric(9380, &["flexkube_cluster_standing_down"]), metric(9379, &["flexkube_clusters_changed_total"]) > 0.0),
        (1.0, true)
    );
    assert!(
        tf.roster(4) == ["m1", "m2", "m4"]
            && lab.lasting_containers(3).is_empty()
            && lab.docker(4, "ps").contains(&image(2))
    );
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 2, 4]);

    tf.destroy();
    eventually("an empty state", || metric(9379, &["flexkube_clusters_watched"]) == 0.0);
    eventually("the stale supervisor to see it", || {
        read(stale.directory.join("supervisor.log")).contains("the cluster was destroyed")
    });
    assert!((1..=4).all(|host| lab.lasting_containers(host).is_empty()));
    // The new state cuts the supervisor's last look short, which must leave nothing behind.
    (1..=4).for_each(|host| eventually("the last helper to go", || lab.containers(host).is_empty()));
    supervisor.signal(Signal::SIGTERM);
    assert!(supervisor.0.wait().unwrap().success());
}

fn the_supervisor_backs_up_and_defragments() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    // The key is in the provider's block, so the state lacks it.
    tf.set(&format!("provider \"flexkube\" {{\n{SSH}\n}}\n{}", cluster(&members(&THREE)).replace(SSH, "ssh {}")))
        .apply_only();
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
    Said::of(&mut tf.cli("status")).exits(1).says(&["nothing to log in with"]);
    Said::of(&mut tf.cli("supervise --cluster typo")).exits(1).says(&["has no cluster \"typo\""]);
    let mut mixed = tf.state();
    let of_go = json!({ "type": "flexkube_etcd_cluster", "name": "go", "instances": [{ "attributes": {} }] });
    mixed["resources"].as_array_mut().unwrap().push(of_go);
    let both = lab.workspace("both");
    write(both.directory.join("terraform.tfstate"), mixed.to_string());
    Said::of(&mut both.cli("status --ssh-key id")).exits(0).says(&["Skipping flexkube_etcd_cluster.go"]);
    let _supervisor = supervise(
        &tf,
        9379,
        "--ssh-key id --defragment --defragment-above 4 --snapshot-to backups --snapshot-interval 2s --snapshot-keep 2",
    );
    eventually("the chores", || {
        metric(9379, &["flexkube_defragmentations_total"]) == 3.0
            && metric(9379, &["flexkube_snapshots_total", "success"]) >= 3.0
    });
    let log = read(tf.directory.join("supervisor.log"));
    assert!(log.lines().rfind(|line| line.contains("defragment m")).unwrap().ends_with(&format!("m{leader}")), "{log}");
    eventually("smaller databases and two snapshots", || {
        metric(9379, &["flexkube_member_db_size_bytes"]) < 6e6
            && std::fs::read_dir(tf.directory.join("backups")).unwrap().count() == 2
    });
    assert!(fetch(9379, "/metrics").contains("flexkube_snapshot_age_seconds{"));
    load.verify(&credentials, &THREE);

    // This apply has no step to take, but a repair by the old state would not do as it says.
    let stale = lab.workspace("stale");
    write(stale.directory.join("terraform.tfstate"), tf.state().to_string());
    let _stale = supervise(&stale, 9380, "--ssh-key id");
    tf.set(&read(tf.directory.join("main.tf")).replace("ssh {}", "ssh {}\npurge_data = true")).apply_only();
    eventually("it to stand down", || metric(9380, &["flexkube_cluster_standing_down"]) == 1.0);

    // Not even once the record of the destroy has made way for a later cluster's.
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(0);
    eventually("it to see that", || read(stale.directory.join("supervisor.log")).contains("has taken its place"));
}

fn status_and_watch_follow_a_changing_cluster() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let status = "data \"flexkube_etcd_status\" \"main\" {\ncluster = flexkube_etcd_cluster.main.access\nwait_timeout = \"2s\"\n}";
    let check = format!(
        "check \"etcd\" {{\n{status}\nassert {{\ncondition = data.flexkube_etcd_status.main.healthy\nerror_message = \"etcd is unwell\"\n}}\n}}\n"
    );
    let config = |version| cluster(&format!("image = {:?}\n{}", image(version), members(&THREE))) + &check;
    tf.set(&config(1)).apply_only().never_says("etcd is unwell");
    let (seen, leader) = (tf.resource("flexkube_etcd_status.main"), format!("m{}", tf.leader(&THREE)));
    assert_eq!(
        (&seen["leader"], &seen["failures_tolerated"], &seen["alarms"], &seen["members"]["m2"]["status"]),
        (&json!(leader), &json!(1), &json!([]), &json!("healthy"))
    );
    Said::of(&mut tf.cli("status")).exits(0).says(&[
        &format!("{leader} 10.77.0.1{} healthy leader", &leader[1..]),
        "364",
        "is healthy",
    ]);

    let watch = Daemon::start(&tf.cli("watch load/"), &lab.file("watch"));
    eventually("the watch", || read(lab.file("watch")).contains("Watching from revision 2"));
    let _quiet = Daemon::start(&tf.cli("watch quiet/"), &lab.file("quiet"));
    let (mut load, credentials) = (tf.load(&THREE), tf.credentials());
    tf.set(&config(2)).apply_only();
    load.end();
    let last = block_on(async {
        let mut client = credentials.connect(&credentials.url(1)).await.unwrap();
        client.put(b"load/\xff".to_vec(), b"\xfe\x00".to_vec(), None).await.unwrap();
        client.delete(b"load/\xff".to_vec(), None).await.unwrap().header().unwrap().revision()
    });
    let events = || {
        read(lab.file("watch")).lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect::<Vec<_>>()
    };
    eventually("the last event", || events().iter().any(|event| event["revision"] == last));
    assert_eq!(
        events().iter().map(|event| event["revision"].as_i64().unwrap()).take(last as usize - 1).collect::<Vec<_>>(),
        (2..=last).collect::<Vec<_>>()
    );
    assert!(
        events().iter().any(|event| event["key_base64"] == "bG9hZC//" && event["value_base64"] == "/gA=")
            && read(lab.file("watch")).contains("Reconnecting")
    );
    tf.etcdctl(1, &format!("compact {last}"));
    Said::of(&mut tf.cli("watch --revision 2 load/")).exits(1).says(&["compaction overtook the watch"]);

    // A watch that has had no event has still kept up, and is not overtaken when it must reconnect.
    drop(watch);
    let answers = || {
        let of = |host| {
            let metrics = format!(
                "curl -s --noproxy '*' --cacert cacert --cert cert --key key {}/metrics",
                credentials.url(host)
            );
            let count = "awk '/^grpc_server_msg_sent_total.*\"etcdserverpb.Watch\"/ { print $2 }'";
            shell(&format!("cd '{}'; {metrics} | {count}", tf.directory.display())).parse::<u32>().unwrap()
        };
        THREE.map(of).iter().sum::<u32>()
    };
    let before = answers();
    eventually("word of progress", || answers() >= before + 2);
    THREE.iter().for_each(|&host| drop(lab.docker(host, &format!("restart -t 0 etcd-m{host}"))));
    eventually("a write", || credentials.etcdctl(lab.file(""), &credentials.url(1), "put quiet/a b").code == 0);
    eventually("its event", || read(lab.file("quiet")).contains("quiet/a"));

    lab.docker(2, "kill etcd-m2");
    let state = format!("cat '{}'", tf.directory.join("terraform.tfstate").display());
    let report: Value = serde_json::from_str(
        &Said::of(tf.tool(crate::lab::provider()).args(["status", "--json", "--state-command", &state])).exits(1).text,
    )
    .unwrap();
    assert_eq!((&report["healthy"], &report["members"][1]["status"]), (&json!(false), &json!("stopped")));
    tf.run("apply -refresh-only -auto-approve").exits(0).says(&["etcd is unwell"]);
}

fn everything_works_with_auth_on() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let accounts = "resource \"flexkube_etcd_role\" \"app\" {\ncluster = flexkube_etcd_cluster.main.access\nname = \"app\"\n\
                    permission {\nprefix = \"app/\"\naccess = \"readwrite\"\n}\npermission {\nkey = \"app/\"\naccess = \"read\"\n}\npermission {\nkey = \"motd\"\naccess = \"read\"\n}\n}\n\
                    resource \"flexkube_etcd_user\" \"app\" {\ncluster = flexkube_etcd_cluster.main.access\nname = \"app\"\npassword = \"pw\"\nroles = [flexkube_etcd_role.app.name]\n}\n";
    let config = |hosts: &[usize], version, more: &str| {
        cluster(&format!("image = {:?}\nclient_cns = [\"app\", \"nobody\"]\n{}{more}", image(version), members(hosts)))
            + accounts
    };
    tf.set(&config(&THREE, 1, "auth_enabled = true")).apply();
    let client = |name: &str| {
        let own = &tf.cluster()["client_certificates"][name];
        Credentials {
            certificate: own["certificate"].as_str().unwrap().into(),
            key: own["key"].as_str().unwrap().into(),
            ..tf.credentials()
        }
    };
    let (app, nobody, load) = (client("app"), client("nobody"), tf.load(&[1, 2, 3, 4]));
    let code = |login: &Credentials, arguments: &str| login.etcdctl(lab.file(""), &login.url(1), arguments).code;
    assert_eq!(
        [code(&app, "put app/a b"), code(&app, "get motd"), code(&app, "put motd x"), code(&nobody, "get app/a")],
        [0, 0, 1, 1]
    );

    for drift in ["role grant-permission app write a z", "role revoke-permission app motd", "user revoke-role app app"]
    {
        tf.etcdctl(1, drift);
    }
    block_on(async {
        tf.credentials().connect(&app.url(1)).await.unwrap().user_change_password("app", "other").await.unwrap()
    });
    lab.on(3, "docker rm -f etcd-m3; rm -r /var/lib/etcd");
    // Left out, auth stays on, as if somebody had turned it on by hand.
    tf.set(&config(&[1, 3, 4], 2, "")).apply().says(&["3 changed"]);
    assert_eq!([code(&app, "get motd"), code(&app, "put b x"), code(&nobody, "--user=app:pw get app/a")], [0, 1, 0]);
    load.verify(&tf.credentials(), &[1, 3, 4]);
    block_on(async {
        let token = nobody
            .connect(&app.url(1))
            .await
            .unwrap()
            .auth_client()
            .authenticate("app".into(), "pw".into())
            .await
            .unwrap()
            .token()
            .to_owned();
        let ask = format!(
            "curl -sf --noproxy '*' --cacert cacert --cert cert --key key -H 'Authorization: {token}' -d '{{\"key\": \"YXBwL2E=\"}}' {}/v3/kv/range",
            app.url(4)
        );
        let pair = "openssl req -x509 -newkey ed25519 -noenc -keyout key -subj /O=gateway -CA cacert -CAkey ca.key -addext basicConstraints=CA:FALSE >cert";
        write(lab.file("ca.key"), own_ca_key(&tf));
        assert!(shell(&format!("cd '{}'; {pair}; {ask}", lab.file("").display())).contains("\"value\":\"Yg==\""));
    });

    Said::of(&mut tf.cli("snapshot --to s.db")).exits(0);
    tf.etcdctl(1, "del app/a");
    let restore = "restore {\nid = \"1\"\nfrom = \"s.db\"\n}";
    tf.set(&config(&[1, 3, 4], 2, restore)).apply();
    assert_eq!(app.etcdctl(lab.file(""), &app.url(3), "get app/a --print-value-only").text.trim(), "b");

    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    let import = || {
        for kind in ["role", "user"] {
            tf.run(&format!("state rm flexkube_etcd_{kind}.app")).exits(0);
            tf.run(&format!("import flexkube_etcd_{kind}.app 10.77.0.11#app")).exits(0);
        }
    };
    import();
    // Two permissions start at one key, and each changes its access.
    let swapped = config(&[1, 3, 4], 2, restore).replace("\"read\"", "\"write\"").replace("\"readwrite\"", "\"read\"");
    tf.set(&swapped).apply();
    assert_eq!([code(&app, "put app/a c"), code(&app, "get app/a"), code(&app, "put app/ c")], [1, 0, 0]);
    tf.etcdctl(1, "user delete app");
    tf.etcdctl(1, "user add app --no-password");
    tf.refuses(&["was made with --no-password"]);
    tf.etcdctl(1, "user delete app");

    tf.set(&config(&[1, 3, 4], 2, "auth_enabled = false")).apply();
    assert_eq!(code(&nobody, "get app/a"), 0);
    import();
    assert_eq!(
        (
            &tf.resource("flexkube_etcd_user.app")["roles"],
            &tf.resource("flexkube_etcd_role.app")["permission"][1]["prefix"]
        ),
        (&json!(["app"]), &json!("app/"))
    );
    tf.apply();
    tf.set(&config(&[1, 3, 4], 2, "auth_enabled = true").replace(accounts, "")).apply();
    assert_eq!(tf.etcdctl(1, "user list") + &tf.etcdctl(1, "role list"), "rootroot");
}

/// etcd's gateway, which is the one way to show a token by hand, wants a certificate with no CN.
fn own_ca_key(tf: &Terraform) -> String {
    use base64::Engine;
    let access = tf.cluster()["access"].as_str().unwrap().trim_start_matches("flexkube1:").to_owned();
    let spec: Value = serde_json::from_slice(&base64::prelude::BASE64_STANDARD.decode(access).unwrap()).unwrap();
    spec["authority"]["signer"]["key"].as_str().unwrap().into()
}
