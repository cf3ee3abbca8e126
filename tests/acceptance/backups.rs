//! Snapshots, restores, and the way back from a lost quorum. The configurations are the runbook's.

use crate::lab::load::block_on;
use crate::lab::terraform::{Said, Terraform, addresses, cluster, member, member_resource, members};
use crate::lab::{Daemon, Lab, PROJECT, etcd_tool, eventually, read, run, shell, write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

crate::tests![
    snapshots_on_disk_are_verified_renewed_and_pruned,
    snapshots_in_s3_survive_its_death_and_seed_a_new_cluster,
    a_restore_changes_nothing_until_it_is_staged_and_survives_kills,
    a_lost_quorum_is_rebuilt_from_a_survivor,
    the_survivor_that_is_furthest_ahead_is_named,
    a_killed_restore_is_finished_on_the_hosts_that_are_left,
    lost_members_that_return_join_the_rebuilt_cluster,
    a_member_that_is_not_root_is_restored_in_place,
    a_host_may_get_a_new_address_and_a_new_system,
];

const THREE: [usize; 3] = [1, 2, 3];

/// The HCL under one of the runbook's headings.
fn runbook(heading: &str) -> String {
    let guide = read(format!("{PROJECT}/docs/guides/disasters.md"));
    guide
        .split(&format!("## {heading}\n"))
        .nth(1)
        .and_then(|section| section.split("```").nth(1))
        .expect(heading)
        .trim_start_matches("hcl")
        .into()
}

/// The same, for the lab's hosts.
fn in_lab(config: &str) -> String {
    let access = format!("\"main\" {{\nimage = {:?}\n{}", crate::lab::image(2), crate::lab::terraform::SSH);
    config
        .replace("10.0.0.", "10.77.0.1")
        .replace("cluster\" \"main\" {", &format!("cluster\" {access}"))
        .replace("/var/backups/etcd", "backups")
}

fn snapshot(body: &str) -> String {
    format!(
        "resource \"flexkube_etcd_snapshot\" \"main\" {{\ncluster = flexkube_etcd_cluster.main.access\n{body}\n}}\n"
    )
}

fn url(tf: &Terraform) -> String {
    tf.resource("flexkube_etcd_snapshot.main")["url"].as_str().unwrap().into()
}

fn value(tf: &Terraform, host: usize, key: &str) -> String {
    tf.etcdctl(host, &format!("get {key} --print-value-only"))
}

fn fill(tf: &Terraform, mebibytes: usize) {
    let credentials = tf.credentials();
    block_on(async {
        let mut client = credentials.connect(&credentials.url(1)).await.unwrap();
        for index in 0..mebibytes {
            client.put(format!("bulk/{index}"), vec![index as u8; 1 << 20], None).await.unwrap();
        }
    });
}

fn snapshots_on_disk_are_verified_renewed_and_pruned() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&in_lab(&runbook("Take snapshots"))).apply();
    let (first, taken) = (tf.directory.join(url(&tf)), tf.resource("flexkube_etcd_snapshot.main"));
    assert_eq!(
        (first.metadata().unwrap().permissions().mode() & 0o777, first.metadata().unwrap().len()),
        (0o600, taken["size_bytes"].as_u64().unwrap())
    );
    assert_eq!(shell(&format!("sha256sum <'{}' | cut -c-64", first.display())), taken["sha256"]);
    run(etcd_tool("etcdutl").args(["snapshot", "restore"]).arg(&first).arg("--data-dir").arg(lab.file("restored")));
    let leader = tf.leader(&THREE);
    assert!(!lab.on(leader, "docker logs $(docker ps -q) 2>&1").contains("sending database snapshot"));

    let base =
        in_lab(&runbook("Take snapshots")).split("resource \"flexkube_etcd_snapshot\"").next().unwrap().to_owned();
    let config = |body: &str| base.clone() + &snapshot(&format!("directory = \"backups\"\nkeep = 2\n{body}"));
    let kept = || std::fs::read_dir(tf.directory.join("backups")).unwrap().count();
    write(
        tf.directory.join("backups/etcd-0123456789abcdef-20200101T000000.000Z-r1.db"),
        std::fs::read(&first).unwrap(),
    );
    tf.set(&config("triggers = { run = 1 }")).apply();
    let second = tf.directory.join(url(&tf));
    let mut bytes = std::fs::read(&second).unwrap();
    bytes[5000] ^= 1;
    write(&second, bytes);
    tf.set(&config("triggers = { run = 2 }")).apply();
    assert!(first.exists() && kept() == 4, "a corrupt snapshot must not count");
    std::fs::remove_file(tf.directory.join(url(&tf))).unwrap();
    tf.apply().says(&["1 changed"]);
    tf.set(&config("triggers = { run = 2 }\nmax_age = \"1s\""));
    eventually("the snapshot to age", || tf.run("plan").says(&["1 to change"]).text.contains("taken_at"));
    tf.apply_only();
    assert!(!first.exists() && kept() == 3, "two of ours and the stranger's");

    fill(&tf, 2);
    let small = tf.directory.join("small");
    shell(&format!("mkdir '{0}'; mount -t tmpfs -o size=1m tmpfs '{0}'", small.display()));
    let before = url(&tf);
    tf.set(&(base + &snapshot("directory = \"small\""))).refuses(&["No space left on device", "Nothing was stored"]);
    assert_eq!((url(&tf), std::fs::read_dir(&small).unwrap().count()), (before, 0));
    shell(&format!("umount '{}'", small.display()));

    Said::of(&mut tf.cli("snapshot --to one.db")).exits(0).says(&["SHA-256"]);
    run(etcd_tool("etcdutl").args(["snapshot", "status"]).arg(tf.directory.join("one.db")));
    Said::of(&mut tf.cli("snapshot --to backups --keep 1")).exits(0);
    tf.destroy();
    assert_eq!(kept(), 2);
}

fn seaweed(lab: &Lab) -> Daemon {
    let identities = r#"{"identities": [{"name": "lab", "credentials": [{"accessKey": "lab", "secretKey": "lab-secret"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
    write(lab.file("s3/identities.json"), identities);
    let mut command = Command::new("weed");
    command.current_dir(lab.file("s3")).args("server -ip=127.0.0.1 -dir=. -s3 -s3.config=identities.json -master.volumeSizeLimitMB=256 -volume.max=40 -master.raftHashicorp".split(' '));
    let server = Daemon::start(&command, &lab.file("s3.log"));
    let curl = |path: &str| {
        Said::of(Command::new("curl").args("-sf --noproxy * -m 5 --aws-sigv4 aws:amz:us-east-1:s3 -u lab:lab-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD -X PUT -d x".split(' ')).arg(format!("http://127.0.0.1:8333/{path}")))
    };
    eventually("the S3 server", || {
        curl("backups");
        curl("backups/probe").code == 0
    });
    server
}

fn snapshots_in_s3_survive_its_death_and_seed_a_new_cluster() {
    let lab = Lab::new(3);
    let (tf, server) = (lab.terraform(), seaweed(&lab));
    let s3 = "s3 {\nbucket = \"backups\"\nprefix = \"a b/\"\nendpoint = \"http://127.0.0.1:8333\"\naccess_key = \"lab\"\nsecret_key = \"lab-secret\"\n}\nkeep = 1";
    let config = |run: u32| cluster(&members(&[1])) + &snapshot(&format!("{s3}\ntriggers = {{ run = {run} }}"));
    // The block's endpoint wins.
    tf.set(&config(1)).clone().with_env("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1").apply();
    let first = url(&tf);
    tf.etcdctl(1, "put kept yes");
    fill(&tf, 100);

    let stored = || shell(&format!("du -sm '{}' | cut -f1", lab.file("s3").display())).parse::<u32>().unwrap();
    let (before, running) = (stored(), tf.set(&config(2)).start("apply -auto-approve"));
    eventually("the upload to begin", || stored() > before + 4);
    drop(server);
    running.resume().exits(1).says(&["The snapshot failed", "no older snapshot was deleted"]);
    let _server = seaweed(&lab);
    tf.set(&config(1)).has_no_changes().never_says("could not be checked");
    let old_state = read(tf.directory.join("terraform.tfstate"));
    tf.set(&config(2)).apply();
    let old = lab.workspace("old");
    write(old.directory.join("terraform.tfstate"), old_state);
    old.set(&config(1)).has_changes().says(&[&first]);

    // Credentials and the endpoint come from the environment here.
    let new = lab.workspace("new");
    let restore = runbook("Restore a snapshot")
        .lines()
        .map(|line| if line.contains("from ") { format!("from = {:?}", url(&tf)) } else { line.into() })
        .collect::<Vec<_>>()
        .join("\n");
    new.set(&in_lab(&restore).replace("size  = 3", "size = 2").replace("\"10.77.0.11\", ", "")).apply();
    assert_eq!(value(&new, 3, "kept"), "yes");
    Said::of(&mut new.cli("snapshot --to s3://backups/cli/")).exits(0).says(&["s3://backups/cli/etcd-"]);
}

fn a_restore_changes_nothing_until_it_is_staged_and_survives_kills() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let apart = &member_resource(3);
    let config = |id: &str, file: &str, more: &str| {
        cluster(&format!("{}{more}\nrestore {{\nid = {id:?}\nfrom = {file:?}\n}}", members(&[1, 2]))) + apart
    };
    tf.set(&(cluster(&members(&[1, 2])) + apart)).apply();
    tf.etcdctl(1, "put state old");
    fill(&tf, 3);
    Said::of(&mut tf.cli("snapshot --to good.db")).exits(0);
    tf.etcdctl(1, "put state new");
    let (runs, cluster_id, mut bytes) =
        (lab.runs(&THREE), tf.cluster()["cluster_id"].clone(), std::fs::read(tf.directory.join("good.db")).unwrap());
    write(tf.directory.join("cut.db"), &bytes[..bytes.len() / 2]);
    bytes[9000] ^= 1;
    write(tf.directory.join("corrupt.db"), bytes);
    tf.set(&config("1", "cut.db", "")).refuses(&["will be replaced", "cut.db", "is cut off"]);
    tf.set(&config("1", "corrupt.db", "")).refuses(&["does not match its SHA-256"]);
    tf.set(&config("1", "good.db", "deletion_protection = true")).refuses(&["deletion_protection"]);
    let annex = "/var/lib/etcd/m2.etcd/flexkube";
    lab.on(2, &format!("mkdir -p {annex}; mount -t tmpfs -o size=1m tmpfs {annex}"));
    tf.set(&config("1", "good.db", "")).refuses(&["Cannot stage the snapshot for m2", "no space left"]);
    lab.on(2, &format!("umount -l {annex}"));
    tf.apply_until(&["stage the snapshot"]).interrupt().exits(1).says(&["Interrupted"]);
    let staged = || lab.on(1, "ls -d /var/lib/etcd/m1.etcd/flexkube/*/member || true").lines().count();
    let mut running = tf.apply_until(&["stage the snapshot"]);
    // With one host frozen, the other's copy is whole and the restore cannot go on.
    lab.on(2, "kill -STOP $(cat /run/docker.pid)");
    running.thaw();
    eventually("a staged copy", || staged() > 0);
    running.kill();
    lab.on(2, "kill -CONT $(cat /run/docker.pid)");
    assert_eq!((lab.runs(&THREE), value(&tf, 3, "state")), (runs, "new".into()));

    // As if it had been killed a moment later, and the block had then been removed.
    let path = lab.path(1, "/etc/flexkube/etcd/m1/record.json");
    let (whole, mut record) = (read(&path), serde_json::from_str::<serde_json::Value>(&read(&path)).unwrap());
    (record["serial"], record["restoring"]) = (99.into(), serde_json::json!({ "id": "1", "entries": [] }));
    write(&path, record.to_string());
    tf.set(&(cluster(&members(&[1, 2])) + apart)).has_changes().says(&["will be replaced", "any apply finishes it"]);
    write(&path, whole);

    tf.set(&config("1", "good.db", "")).apply_until(&["stop every member", "DELETE "]).kill();
    tf.apply_until(&["start m", "/start took"]).kill();
    tf.apply();
    assert!(
        tf.roster(3) == ["m1", "m2", "m3"]
            && tf.cluster()["cluster_id"] != cluster_id
            && value(&tf, 3, "state") == "old"
    );
    assert!(
        lab.path(1, "/var/lib/etcd/m1.etcd/member/snap/db").exists()
            && THREE.iter().all(|&host| lab.containers(host).len() == 1)
    );
    assert_eq!(staged(), 1, "the copy of the killed restore is gone");
    let credentials = tf.credentials();
    credentials.etcdctl(lab.file(""), &credentials.url(1), "get state --rev=2").exits(1).says(&["has been compacted"]);
    assert!(tf.etcdctl(1, "put state newer -w fields").contains("\"Revision\" : 10000000"));

    // As if the state had never been saved.
    tf.set(&(cluster(&members(&[1, 2])) + apart)).apply();
    let _supervisor = Daemon::start(&tf.cli("supervise --listen 9379 --interval 1s"), &lab.file("supervisor.log"));
    eventually("the supervisor", || read(lab.file("supervisor.log")).contains("watching"));
    let unknown = config("2", "good.db", "").replace("id = \"2\"", "id = terraform_data.id.output");
    tf.set(&(unknown + "resource \"terraform_data\" \"id\" { input = \"2\" }")).apply().says(&["may be replaced"]);
    tf.etcdctl(1, "put state newest");
    tf.set(&config("1", "good.db", "")).apply().says(&["has run before"]);
    assert_eq!(value(&tf, 2, "state"), "newest");
}

fn a_lost_quorum_is_rebuilt_from_a_survivor() {
    let lab = Lab::new(5);
    let tf = lab.terraform();
    let rebuild = in_lab(&runbook("Rebuild from a survivor"));
    tf.set(&in_lab(runbook("Take snapshots").split("resource \"flexkube_etcd_snapshot\"").next().unwrap())).apply();
    tf.set(&rebuild).refuses(&["The cluster has a quorum"]);
    let (mut load, cluster_id) = (tf.load(&THREE), tf.cluster()["cluster_id"].clone());
    load.end();
    load.verify(&tf.credentials(), &[1]);
    lab.unplug(2);
    lab.unplug(3);
    // Restarted without a quorum, the survivor answers nothing.
    lab.docker(1, "restart -t 1 etcd-etcd-0000");
    tf.run("apply -auto-approve -refresh=false")
        .exits(0)
        .says(&["must stay off", "Writes that etcd-0000 missed are lost"]);
    assert_eq!(tf.roster(4), ["etcd-0000", "etcd-0003", "etcd-0004"]);
    assert_ne!(tf.cluster()["cluster_id"], cluster_id);
    lab.plug(2);
    lab.plug(3);
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 4, 5]);

    // This time the survivor runs on, and is the only one left.
    tf.etcdctl(4, "put last yes");
    lab.power_off(1);
    lab.power_off(5);
    tf.set(&cluster("size = 1\nhosts = [\"10.77.0.14\"]\nrestore {\nid = \"again\"\nfrom_member = \"etcd-0003\"\n}"))
        .run_until("apply -auto-approve -refresh=false", &["stop every member", "DELETE "])
        .kill();
    tf.run("apply -auto-approve -refresh=false").exits(0);
    tf.has_no_changes();
    assert_eq!(value(&tf, 4, "last"), "yes");
}

fn the_survivor_that_is_furthest_ahead_is_named() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |size: u8, more: &str| {
        cluster(&format!("size = {size}\nhosts = [\"10.77.0.11\"]\nanti_affinity = false\n{more}"))
    };
    tf.set(&config(5, "")).apply_only();
    let (login, second) = (tf.credentials(), "https://10.77.0.11:2381");
    lab.docker(1, "kill etcd-etcd-0000");
    // A member notes an entry as committed together with the next one.
    for key in ["late", "later"] {
        eventually("a write", || login.etcdctl(lab.file(""), second, &format!("put {key} yes")).code == 0);
    }
    lab.on(
        1,
        "docker kill etcd-etcd-0001; docker rm -f etcd-etcd-000{2,3,4}; rm -r /var/lib/etcd/etcd-000{2,3,4}.etcd",
    );
    tf.refuses(&["rebuild from etcd-0001, the survivor that is furthest ahead"]);
    tf.set(&config(2, "restore {\nid = \"1\"\nfrom_member = \"etcd-0001\"\n}"))
        .apply_until(&["by itself", "/start took"])
        .kill();
    tf.apply();
    assert_eq!((value(&tf, 1, "late"), lab.containers(1).len()), ("yes".into(), 2));
}

fn a_killed_restore_is_finished_on_the_hosts_that_are_left() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], id: &str| {
        cluster(&format!(
            "size = {}\nhosts = {}\nrestore {{\nid = {id:?}\nfrom = \"s.db\"\n}}",
            hosts.len(),
            addresses(hosts)
        ))
    };
    tf.set(&cluster(&members(&[4]))).apply_only();
    tf.etcdctl(4, "put kept yes");
    Said::of(&mut tf.cli("snapshot --to s.db")).exits(0);
    tf.destroy();
    tf.set(&config(&[1, 4], "1")).kill_at("stop every member");
    tf.apply_until(&["start etcd-", "/start took"]).kill();
    tf.set(&config(&[1], "1")).apply_only();

    // The new members' names are in no state, and the host of one never comes back.
    tf.set(&config(&THREE, "2")).apply_until(&["stop every member", "DELETE "]).kill();
    lab.on(3, "kill $(cat /run/sshd.pid); docker ps -aq | xargs -r docker rm -f");
    tf.set(&config(&[1, 2], "2")).apply();
    assert_eq!((tf.roster(2).join(" "), value(&tf, 2, "kept")), ("etcd-0000 etcd-0001".into(), "yes".into()));

    tf.destroy();
    tf.set(&config(&[1, 2], "3")).apply_only().says(&["Nothing was restored"]);
}

fn lost_members_that_return_join_the_rebuilt_cluster() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&(cluster(&members(&[1])) + &member_resource(2) + &member_resource(3))).apply_only();
    lab.unplug(2);
    lab.unplug(3);
    tf.set(&cluster(&(members(&[1]) + "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}")));
    tf.run("apply -auto-approve -refresh=false").exits(0);
    let (load, cluster_id) = (tf.load(&[1]), tf.cluster()["cluster_id"].clone());

    // They still run, and are the majority of the old cluster and of the wanted one.
    lab.plug(2);
    lab.plug(3);
    tf.set(&cluster(&members(&THREE))).apply().says(&["Old data was left in place"]);
    assert_eq!((tf.roster(3).len(), &tf.cluster()["cluster_id"]), (3, &cluster_id));
    load.verify(&tf.credentials(), &THREE);
}

fn a_member_that_is_not_root_is_restored_in_place() {
    let lab = Lab::new(1);
    let (tf, image) = (lab.terraform(), crate::lab::image(2));
    let (client, peer) = ("http://10.77.0.11:2379", "http://10.77.0.11:2380");
    lab.on(1, &format!(
        "install -d -o 900 -g 901 -m 700 /var/lib/store
         docker run -d --name store --network host --user 900:901 -v /var/lib/store:/store {image} etcd --name=m1 --data-dir=/store \
           --listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"
    ));
    let etcdctl =
        |arguments: &str| Said::of(etcd_tool("etcdctl").args(["--endpoints", client]).args(arguments.split(' ')));
    eventually("a write", || etcdctl("put state old").code == 0);
    etcdctl(&format!("snapshot save {}", tf.directory.join("s.db").display())).exits(0);
    etcdctl("put state new").exits(0);
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{}\n}}", crate::lab::terraform::SSH));
    tf.set(&cluster(&members(&[1]))).run("import flexkube_etcd_cluster.main 10.77.0.11").exits(0);
    tf.set(&cluster(&(members(&[1]) + "auth_enabled = true"))).refuses(&["without --client-cert-auth"]);
    tf.set(&cluster(&(members(&[1]) + "restore {\nid = \"1\"\nfrom = \"s.db\"\n}"))).apply();
    tf.set(&cluster(&members(&[1])));
    etcdctl("get state").exits(0).says(&["old"]);
    assert_eq!(lab.docker(1, "inspect -f {{.Config.User}} store"), "900:901");
    // The configuration never named its data_dir.
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(1).says(&["left data in /var/lib/store"]);
}

fn a_host_may_get_a_new_address_and_a_new_system() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |host, more: &str| cluster(&(member("m1", host, "") + more));
    tf.set(&config(1, "")).apply_only();
    tf.etcdctl(1, "put state old");
    lab.on(1, "ip addr del 10.77.0.11/24 dev eth0; ip addr add 10.77.0.19/24 dev eth0");
    tf.set(&config(9, "restore {\nid = \"1\"\nfrom_member = \"m1\"\n}"));
    tf.run("apply -auto-approve -refresh=false").exits(0).never_says("were left on its host");
    assert_eq!(value(&tf, 9, "state"), "old");

    // Only the data disk is left, and it also holds the data from before the restore.
    tf.etcdctl(9, "put state new");
    lab.on(1, "docker rm -f etcd-m1; rm -r /etc/flexkube");
    tf.apply();
    assert_eq!(value(&tf, 9, "state"), "new");
}
