//! What `supervise --archive-to` keeps, through failures.

use crate::lab::backups::{restore_block, restored};
use crate::lab::s3::seaweed;
use crate::lab::terraform::{Terraform, cluster, members};
use crate::lab::{Daemon, Lab, eventually, read};
use nix::sys::signal::Signal;

crate::tests![
    kills_a_new_leader_and_a_new_member_leave_no_gap_and_no_duplicate,
    a_store_that_is_away_shows_as_lag_and_leaves_no_gap,
    a_directory_that_is_away_leaves_no_gap,
    a_compaction_that_overtakes_the_archive_is_reported_as_a_gap,
    the_times_before_a_gap_can_still_be_restored,
    a_cluster_that_was_rolled_back_by_other_means_is_not_archived,
    a_snapshot_that_is_dated_in_the_future_stops_the_pruning,
    the_history_before_and_after_a_restore_is_kept,
    retention_keeps_what_the_kept_snapshots_need,
    verify_finds_a_lost_segment_that_ends_at_a_snapshot,
    a_transaction_larger_than_a_segment_stays_whole,
    an_encrypted_archive_has_no_plain_text_and_opens_with_age,
    a_cluster_with_auth_is_restored_from_an_encrypted_archive_in_s3,
];

/// The first and last revision of each segment, by its name.
fn segments(tf: &Terraform) -> Vec<(i64, i64)> {
    let ends = |path: std::path::PathBuf| {
        let (first, last) = path.file_stem()?.to_str()?.split_once("-r")?.1.split_once('-')?;
        first.parse().ok().zip(last.parse().ok())
    };
    tf.archived_files(".changes").into_iter().map(|path| ends(path).unwrap()).collect()
}

fn kills_a_new_leader_and_a_new_member_leave_no_gap_and_no_duplicate() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1, 2, 3]))).apply_only();
    let (mut supervisor, mut load) = (tf.start_archiving("archive", ""), tf.load(&[1, 2]));
    for _ in 0..2 {
        drop(supervisor);
        load.await_a_write();
        supervisor = tf.start_archiving("archive", "");
    }
    let leader = tf.leader(&[1, 2, 3]);
    load.allowing_down(1, || {
        lab.docker(leader, &format!("restart -t 0 etcd-m{leader}"));
        tf.apply();
    });
    tf.set(&cluster(&members(&[1, 2, 4]))).apply();
    load.end();
    let last = tf.await_archive("archive", 1);
    drop(supervisor);

    let segments = segments(&tf);
    assert!(segments.is_sorted_by(|one, next| one.1 + 1 == next.0), "{segments:?}");
    // A write that the load had in flight at its end may be later still.
    assert!(segments[0].0 == 2 && segments[segments.len() - 1].1 >= last, "{segments:?}");
    tf.etcdctl(1, "del --from-key !");
    tf.set(&restored(&[1], "archive", "")).apply_only();
    load.verify(&tf.credentials(), &[1]);
}

fn a_store_that_is_away_shows_as_lag_and_leaves_no_gap() {
    let lab = Lab::new(1);
    let (tf, server) = (lab.terraform(), seaweed(&lab));
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("s3://backups/archive", "");
    tf.etcdctl(1, "put before yes");
    tf.await_archive("s3://backups/archive", 1);

    let drop_connections = "nft add table ip lab; nft add chain ip lab in '{ type filter hook input priority 0; }'
                            nft add rule ip lab in tcp dport 8333 reject with tcp reset";
    tf.shell(drop_connections);
    tf.etcdctl(1, "put meanwhile yes");
    eventually("the lag", || tf.metric("flexkube_archive_lag_seconds").is_some_and(|lag| lag > 6));
    eventually("the warning", || tf.supervisor_log().contains("archiving is interrupted"));
    tf.shell("nft delete table ip lab");
    eventually("the lag to end", || tf.metric("flexkube_archive_lag_seconds").is_some_and(|lag| lag < 5));
    assert_eq!(tf.restorable("s3://backups/archive"), [(1, 3)]);

    drop(supervisor);
    tf.etcdctl(1, "del meanwhile");
    tf.set(&restored(&[1], "s3://backups/archive", "")).apply_only();
    assert_eq!([tf.value(1, "before"), tf.value(1, "meanwhile")], ["yes", "yes"]);
    drop(server);
}

/// The empty directory stands for the mount point of a volume that is not mounted.
fn a_directory_that_is_away_leaves_no_gap() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let _supervisor = tf.start_archiving("archive", "");
    eventually("the recorder", || tf.supervisor_log().contains("archiving from"));
    tf.shell("mv archive away; mkdir archive");
    tf.etcdctl(1, "put meanwhile yes");
    eventually("the warning", || tf.supervisor_log().contains("Mount it again"));
    tf.shell("rmdir archive; mv away archive");
    tf.etcdctl(1, "put after yes");
    tf.await_archive("archive", 1);
    assert_eq!(tf.restorable("archive"), [(1, 3)]);
}

fn the_times_before_a_gap_can_still_be_restored() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    tf.etcdctl(1, "put key 2");
    eventually("a mark", || !tf.archived_files("-r2.mark").is_empty());
    drop(supervisor);
    let last_mark = tf.archived_files("-r2.mark").pop().unwrap();
    tf.change(&["put key 3", "put key 4", "compact 4"]);

    for revision in [5, 6] {
        let _supervisor = tf.start_archiving("archive", "");
        tf.etcdctl(1, "put key later");
        eventually("a mark", || !tf.archived_files(&format!("-r{revision}.mark")).is_empty());
    }
    assert!(last_mark.exists());
}

/// As when a virtual machine goes back to a snapshot of its disk. The cluster keeps its ID.
fn a_cluster_that_was_rolled_back_by_other_means_is_not_archived() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let while_stopped = |script: &str| {
        lab.docker(1, "stop etcd-m1");
        lab.on(1, script);
        tf.apply_only();
    };
    while_stopped("cp -a /var/lib/etcd/m1.etcd/member /var/lib/etcd/earlier");
    let supervisor = tf.start_archiving("archive", "");
    tf.change(&["put key 2", "put key 3"]);
    tf.await_archive("archive", 1);
    drop(supervisor);
    while_stopped("cd /var/lib/etcd; rm -r m1.etcd/member; mv earlier m1.etcd/member");

    let _supervisor = tf.start_archiving("archive", "--snapshot-interval 1s");
    eventually("the warning", || tf.supervisor_log().contains("has been rolled back"));
    let files = tf.archived_files("-r");
    tf.change(&["put other 2", "put other 3", "put other 4"]);
    let lag = tf.metric("flexkube_archive_lag_seconds").unwrap();
    eventually("the lag to grow", || tf.metric("flexkube_archive_lag_seconds").is_some_and(|later| later > lag + 4));
    assert_eq!(tf.archived_files("-r"), files);
}

fn a_snapshot_that_is_dated_in_the_future_stops_the_pruning() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let _supervisor = tf.start_archiving("archive", "--snapshot-keep 1 --snapshot-interval 3s");
    tf.shell("cd archive/*; cp $(ls *.db | tail -1) .copy; mv .copy 29990101T000000.000Z-0000000000000001-r1.db");
    eventually("the error", || tf.supervisor_log().contains("is dated in the future"));
    assert!(tf.archived_files(".db").len() > 1);
}

fn a_compaction_that_overtakes_the_archive_is_reported_as_a_gap() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    tf.etcdctl(1, "put key 2");
    tf.await_archive("archive", 1);
    drop(supervisor);
    tf.change(&["put key 3", "put key 4", "compact 4"]);

    let _supervisor = tf.start_archiving("archive", "");
    tf.etcdctl(1, "put key 5");
    tf.await_archive("archive", 1);
    assert_eq!((tf.restorable("archive"), tf.metric("flexkube_archive_gaps_total")), (vec![(1, 2), (4, 5)], Some(1)));
    assert!(tf.supervisor_log().contains("gap between the revisions 2 and 4"));
    tf.set(&restored(&[1], "archive", "revision = 3")).refuses(&["the revisions 1 to 2", "the revisions 4 to 5"]);
}

fn the_history_before_and_after_a_restore_is_kept() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let _supervisor = tf.start_archiving("archive", "--snapshot-keep 1");
    tf.change(&["put key first", "put key second"]);
    tf.await_archive("archive", 1);
    tf.set(&restored(&[1], "archive", "revision = 2")).apply_only();
    tf.await_archive("archive", 1);
    tf.etcdctl(1, "put other third");
    let after_restore = tf.await_archive("archive", 1);

    let values_at = |revision: i64| {
        tf.set(&restored(&[1], "archive", &format!("revision = {revision}"))).apply_only();
        [tf.value(1, "key"), tf.value(1, "other")]
    };
    assert_eq!([values_at(3), values_at(after_restore)], [["second", ""], ["first", "third"]]);
    assert_eq!(tf.metric("flexkube_archive_gaps_total"), Some(0));
}

fn retention_keeps_what_the_kept_snapshots_need() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let mut supervisor = tf.start_archiving("archive", "--snapshot-keep 2 --snapshot-interval 3s");
    eventually("the first changes to be pruned", || {
        tf.etcdctl(1, &format!("put key {}", tf.revision(1) + 1));
        segments(&tf).first().is_some_and(|(first, _)| *first > 2) && tf.archived_files(".db").len() == 2
    });
    stop(&mut supervisor);

    tf.verify("archive").exits(0);
    let (first, _) = tf.restorable("archive")[0];
    tf.set(&restored(&[1], "archive", &format!("revision = {}", first + 1))).apply_only();
    assert_eq!(tf.value(1, "key"), (first + 1).to_string());
}

fn verify_finds_a_lost_segment_that_ends_at_a_snapshot() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    drop(tf.start_archiving("archive", ""));
    tf.change(&["put key 2", "put key 3"]);
    let mut supervisor = tf.start_archiving("archive", "--snapshot-interval 1s");
    eventually("a snapshot", || !tf.archived_files("-r3.db").is_empty());
    tf.etcdctl(1, "put key 4");
    tf.await_archive("archive", 1);
    stop(&mut supervisor);
    tf.verify("archive").exits(0);
    tf.shell("rm archive/*/*-r2-[23].changes");
    tf.verify("archive").exits(1).says(&["The revisions 2 to 2 cannot be restored"]);
}

fn stop(supervisor: &mut Daemon) {
    supervisor.signal(Signal::SIGTERM);
    assert!(supervisor.0.wait().unwrap().success());
}

/// etcd sends the deletions in several fragments.
fn a_transaction_larger_than_a_segment_stays_whole() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let login = tf.credentials();
    crate::lab::load::block_on(async {
        let mut client = login.connect(&login.url(1)).await.unwrap();
        for index in 0..100 {
            client.put(format!("long/{index}/{}", "k".repeat(100_000)), "", None).await.unwrap();
        }
    });
    let supervisor = tf.start_archiving("archive", "");
    tf.change(&["del --prefix long/", "put after yes"]);
    tf.await_archive("archive", 1);
    drop(supervisor);

    tf.set(&restored(&[1], "archive", "")).apply_only();
    assert_eq!(tf.etcdctl(1, "get --from-key a --keys-only"), "after");
}

fn an_encrypted_archive_has_no_plain_text_and_opens_with_age() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put early confidential");
    let [recipient, second, _] = ["key.txt", "second.txt", "other.txt"].map(|file| tf.age_key(file));
    let supervisor = tf.start_archiving("archive", &format!("--recipient {recipient} --recipient {second}"));
    tf.etcdctl(1, "put late confidential");
    tf.await_archive("archive", 1);
    drop(supervisor);
    assert_eq!(tf.shell("grep -rl confidential archive || true"), "");
    let opened = "for file in archive/*/*.age; do age -d -i second.txt $file >plain; grep -l confidential plain; done";
    assert_eq!(tf.shell(opened), "plain\nplain");
    tf.verify("archive").exits(1).says(&["2 files were not checked", "--identity-file"]);
    tf.verify("archive --identity-file key.txt").exits(0);

    tf.etcdctl(1, "del late");
    tf.set(&restored(&[1], "archive", "")).refuses(&["it is encrypted", "identity_file"]);
    tf.set(&restored(&[1], "archive", "identity_file = \"other.txt\"")).refuses(&["another age identity"]);
    tf.set(&restored(&[1], "archive", "identity_file = \"key.txt\"")).apply();
    assert_eq!([tf.value(1, "early"), tf.value(1, "late")], ["confidential"; 2]);
    let secret_key = tf.shell("grep AGE-SECRET-KEY key.txt");
    let stored = read(tf.directory.join("terraform.tfstate")) + &tf.log();
    assert!(crate::lab::secrets::found_in(stored.as_bytes(), &[secret_key.into()].into()).is_empty());
}

fn a_cluster_with_auth_is_restored_from_an_encrypted_archive_in_s3() {
    const ARCHIVE: &str = "s3://backups/etcd";
    let lab = Lab::new(1);
    let (tf, _server) = (lab.terraform(), seaweed(&lab));
    let with_auth = |restore: &str| cluster(&format!("auth_enabled = true\n{}{restore}", members(&[1])));
    tf.set(&with_auth("")).apply_only();
    let supervisor = tf.start_archiving(ARCHIVE, &format!("--recipient {}", tf.age_key("key.txt")));
    tf.change(&["put key right", "put key wrong"]);
    tf.await_archive(ARCHIVE, 1);
    drop(supervisor);
    tf.verify(&format!("{ARCHIVE} --identity-file key.txt")).exits(0);
    tf.set(&with_auth(&restore_block(ARCHIVE, "revision = 2\nidentity_file = \"key.txt\""))).apply();
    assert_eq!(tf.value(1, "key"), "right");
}
