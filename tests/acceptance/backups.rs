//! Snapshots, on disk and in S3.

use crate::lab::s3::seaweed;
use crate::lab::terraform::{STEADY_LEADER, Said, Terraform, cluster, members};
use crate::lab::{Lab, etcd_tool, eventually, read, run, shell, write};
use crate::runbook::{in_lab, runbook};
use std::os::unix::fs::PermissionsExt;

crate::tests![
    a_snapshot_comes_from_a_follower_and_is_whole_and_private,
    snapshots_are_renewed_and_only_whole_ones_of_this_cluster_count_as_kept,
    a_snapshot_that_fills_the_disk_leaves_nothing_behind,
    the_snapshot_command_saves_and_prunes_and_a_destroy_keeps_the_files,
    snapshots_in_s3_survive_its_death_and_seed_a_new_cluster,
];

fn snapshot(body: &str) -> String {
    format!(
        "resource \"flexkube_etcd_snapshot\" \"main\" {{\ncluster = flexkube_etcd_cluster.main.access\n{body}\n}}\n"
    )
}

fn url(tf: &Terraform) -> String {
    tf.resource("flexkube_etcd_snapshot.main")["url"].as_str().unwrap().into()
}

/// A cluster of one, with snapshots in the directory `backups`.
fn on_disk(body: &str) -> String {
    cluster(&members(&[1])) + &snapshot(&format!("directory = \"backups\"\n{body}"))
}

fn count_files(tf: &Terraform, directory: &str) -> usize {
    std::fs::read_dir(tf.directory.join(directory)).unwrap().count()
}

fn a_snapshot_comes_from_a_follower_and_is_whole_and_private() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&in_lab(&runbook("Take snapshots")).replacen("size ", &format!("{STEADY_LEADER}size "), 1)).apply();
    let (file, taken) = (tf.directory.join(url(&tf)), tf.resource("flexkube_etcd_snapshot.main"));
    assert_eq!(
        (file.metadata().unwrap().permissions().mode() & 0o777, file.metadata().unwrap().len()),
        (0o600, taken["size_bytes"].as_u64().unwrap())
    );
    assert_eq!(shell(&format!("sha256sum <'{}' | cut -c-64", file.display())), taken["sha256"]);
    run(etcd_tool("etcdutl").args(["snapshot", "restore"]).arg(&file).arg("--data-dir").arg(lab.file("restored")));
    let sent = |&host: &usize| lab.logs(host, &lab.containers(host)[0]).contains("sending database snapshot");
    let senders: Vec<_> = (1..=3).filter(sent).collect();
    assert!(senders.len() == 1 && senders[0] != tf.leader(&[1, 2, 3]), "{senders:?}");
}

fn snapshots_are_renewed_and_only_whole_ones_of_this_cluster_count_as_kept() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |body: &str| on_disk(&format!("keep = 2\n{body}"));
    tf.set(&config("")).apply_only();
    let first = tf.directory.join(url(&tf));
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
    assert!(first.exists() && count_files(&tf, "backups") == 4, "a corrupt snapshot must not count");
    std::fs::remove_file(tf.directory.join(url(&tf))).unwrap();
    tf.apply().says(&["1 changed"]);
    assert!(tf.directory.join(url(&tf)).exists());
    tf.set(&config("triggers = { run = 2 }\nmax_age = \"1s\""));
    eventually("the snapshot to age", || tf.run("plan").says(&["1 to change"]).text.contains("taken_at"));
    tf.apply_only();
    assert!(!first.exists() && count_files(&tf, "backups") == 3, "two of ours and the stranger's");
}

fn a_snapshot_that_fills_the_disk_leaves_nothing_behind() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&on_disk("")).apply_only();
    tf.fill(2);
    let (small, before) = (tf.directory.join("small"), url(&tf));
    shell(&format!("mkdir '{0}'; mount -t tmpfs -o size=1m tmpfs '{0}'", small.display()));
    tf.set(&on_disk("").replace("backups", "small")).refuses(&["No space left on device", "Nothing was stored"]);
    assert_eq!((url(&tf), count_files(&tf, "small")), (before, 0));
    shell(&format!("umount '{}'", small.display()));
}

fn the_snapshot_command_saves_and_prunes_and_a_destroy_keeps_the_files() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&on_disk("")).apply_only();
    let (first, stranger) =
        (tf.directory.join(url(&tf)), tf.directory.join("backups/etcd-0123456789abcdef-20200101T000000.000Z-r1.db"));
    std::fs::copy(&first, &stranger).unwrap();
    Said::of(&mut tf.cli("snapshot --to one.db")).exits(0).says(&["SHA-256"]);
    run(etcd_tool("etcdutl").args(["snapshot", "status"]).arg(tf.directory.join("one.db")));
    Said::of(&mut tf.cli("snapshot --to backups --keep 1")).exits(0);
    tf.destroy();
    assert_eq!((first.exists(), stranger.exists(), count_files(&tf, "backups")), (false, true, 2));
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
    tf.fill(100);

    // Packets are dropped part of the way through, so the upload cannot end before the server dies.
    shell(
        "nft add table ip lab; nft add chain ip lab in '{ type filter hook input priority 0; }'
         nft add rule ip lab in tcp dport 8333 quota over 30 mbytes counter drop",
    );
    let running = tf.set(&config(2)).start("apply -auto-approve");
    eventually("the upload to stall", || !shell("nft list table ip lab").contains("counter packets 0 "));
    drop(server);
    shell("nft delete table ip lab");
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
    assert_eq!(new.value(3, "kept"), "yes");
    Said::of(&mut new.cli("snapshot --to s3://backups/cli/")).exits(0).says(&["s3://backups/cli/etcd-"]);
}
