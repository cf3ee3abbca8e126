//! Restores to a revision or a time.

use crate::lab::backups::{restore_block, restored};
use crate::lab::load::block_on;
use crate::lab::terraform::{Terraform, cluster, members};
use crate::lab::{Lab, etcd_tool, eventually, image, run, systemd, write};
use crate::runbook::{in_lab, runbook};
use etcd_client::{Client, DeleteOptions, GetOptions, PutOptions, Txn, TxnOp};
use nix::sys::signal::Signal;

crate::tests![
    random_changes_are_restored_exactly_on_the_newest_etcd,
    random_changes_are_restored_exactly_on_the_oldest_etcd,
    a_snapshot_is_rewound_to_before_a_mistaken_deletion,
    a_revision_is_restored_under_systemd,
    a_time_is_restored_on_new_hosts,
    a_time_at_which_the_archive_was_behind_gives_a_warning,
    a_time_at_which_a_slow_store_held_the_archive_up_gives_a_warning,
    a_time_at_which_the_supervisor_was_frozen_gives_a_warning,
    a_key_on_a_lease_that_the_snapshot_lacks_expires,
    a_lease_of_unknown_length_gives_a_warning,
    each_restore_raises_the_revision_by_a_billion,
    a_restore_with_no_member_to_ask_repeats_no_revision,
    a_point_that_cannot_be_reached_is_refused_before_any_member_stops,
    a_damaged_snapshot_is_passed_over_for_an_earlier_one,
    a_point_that_makes_no_sense_is_refused_at_validation,
];

/// A key with its value, its version, the revisions of its creation and its last change, and its lease.
type Pair = (Vec<u8>, Vec<u8>, [i64; 4]);

fn with_client<T>(tf: &Terraform, work: impl AsyncFnOnce(&mut Client) -> T) -> T {
    let login = tf.credentials();
    block_on(async { work(&mut login.connect(&login.url(1)).await.unwrap()).await })
}

/// 0 is the present revision.
async fn pairs_at(client: &mut Client, revision: i64) -> Vec<Pair> {
    let all = client.get("", Some(GetOptions::new().with_all_keys().with_revision(revision))).await.unwrap();
    let numbers =
        |pair: &etcd_client::KeyValue| [pair.version(), pair.create_revision(), pair.mod_revision(), pair.lease()];
    all.kvs().iter().map(|pair| (pair.key().into(), pair.value().into(), numbers(pair))).collect()
}

/// Puts, deletions, transactions, and the grants and revocations of leases.
async fn make_random_changes(client: &mut Client, random: &mut fastrand::Rng, leases: &mut Vec<i64>) {
    for _ in 0..250 {
        let mut put = |key: Vec<u8>| {
            let value = vec![random.u8(..); [0, 10, 700, 9000][random.usize(..4)]];
            let lease = random.choice(leases.iter()).filter(|_| random.bool());
            TxnOp::put(key, value, lease.map(|id| PutOptions::new().with_lease(*id)))
        };
        let mut puts: Vec<_> = (0..8).map(|folder| put(vec![folder, b'/', 0xff, 0])).collect();
        let (single, folder) = (random.u8(..40), random.u8(8..12));
        let deletion = TxnOp::delete([folder], Some(DeleteOptions::new().with_prefix()));
        let operations = match random.u8(..12) {
            0 => {
                leases.push(client.lease_grant(3600, None).await.unwrap().id());
                continue;
            }
            1 if !leases.is_empty() => {
                client.lease_revoke(leases.swap_remove(random.usize(..leases.len()))).await.unwrap();
                continue;
            }
            2 => vec![deletion],
            3 => vec![TxnOp::delete([random.u8(..8), b'/', 0xff, 0], None)],
            4..=7 => {
                random.shuffle(&mut puts);
                puts.truncate(random.usize(1..8));
                puts.extend(random.bool().then_some(deletion));
                puts
            }
            _ => vec![TxnOp::put([folder, single], [single], None)],
        };
        client.txn(Txn::new().and_then(operations)).await.unwrap();
    }
}

/// etcd's own history says what each revision held.
fn random_changes_are_restored_exactly(etcd: usize, seed: u64) {
    let lab = Lab::new(1);
    let (tf, mut random, mut leases) = (lab.terraform(), fastrand::Rng::with_seed(seed), vec![]);
    let config = |restore: &str| cluster(&format!("image = {:?}\n{}{restore}", image(etcd), members(&[1])));
    tf.set(&config("")).apply_only();
    let mut change = || with_client(&tf, async |client| make_random_changes(client, &mut random, &mut leases).await);
    change();
    let (first, supervisor) = (tf.revision(1), tf.start_archiving("archive", "--snapshot-interval 3s"));
    change();
    let snapshots = tf.archived_files(".db").len();
    eventually("another snapshot", || tf.archived_files(".db").len() > snapshots);
    change();
    // A snapshot may reach the last revision before the segments do.
    let last = tf.revision(1);
    eventually("every change", || tf.restorable("archive") == [(first, last)]);
    drop(supervisor);
    tf.save_snapshot("single.db");

    let mut points = vec![("archive", first), ("archive", last), ("single.db", random.i64(2..first))];
    points.extend((0..3).map(|_| ("archive", random.i64(first..last))));
    let expected: Vec<_> =
        points.iter().map(|(_, revision)| with_client(&tf, async |client| pairs_at(client, *revision).await)).collect();
    for ((from, revision), expected) in points.into_iter().zip(expected) {
        tf.set(&config(&restore_block(from, &format!("revision = {revision}")))).apply_only();
        with_client(&tf, async |client| {
            assert!(pairs_at(client, 0).await == expected, "seed {seed}: {from} at revision {revision}");
            for lease in expected.iter().map(|(.., [.., lease])| *lease).filter(|lease| *lease != 0) {
                assert!(client.lease_time_to_live(lease, None).await.unwrap().ttl() > 0);
            }
        });
        // This has bbolt free and merge the pages that the provider wrote, and then check them all.
        tf.etcdctl(1, "put last yes");
        tf.etcdctl(1, &format!("compact --physical {}", tf.revision(1)));
        tf.save_snapshot("after.db");
        run(etcd_tool("etcdutl").args(["snapshot", "status"]).arg(tf.directory.join("after.db")));
    }
}

fn random_changes_are_restored_exactly_on_the_newest_etcd() {
    random_changes_are_restored_exactly(2, 1);
}

fn random_changes_are_restored_exactly_on_the_oldest_etcd() {
    random_changes_are_restored_exactly(0, 2);
}

fn a_snapshot_is_rewound_to_before_a_mistaken_deletion() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.change(&["put app/a 1", "put app/a 2", "put app/b 3", "compact 3", "del --prefix app/"]);
    tf.save_snapshot("now.db");
    assert_eq!(tf.restorable("now.db"), [(3, 5)]);
    tf.set(&restored(&[1], "now.db", "revision = 2")).refuses(&["does not hold revision 2", "the revisions 3 to 5"]);
    tf.set(&restored(&[1], "now.db", "time = \"2026-03-01T00:00:00Z\"")).refuses(&["only an archive has"]);

    tf.set(&restored(&[1], "now.db", "revision = 4")).has_changes().says(&["now.db, at revision 4"]);
    tf.apply().says(&["Users and roles are as in the snapshot"]);
    assert_eq!(tf.etcdctl(1, "get --prefix app/ --print-value-only"), "2\n3");
    assert!(tf.revision(1) > 5);
}

fn a_revision_is_restored_under_systemd() {
    let lab = Lab::with_systemd(1);
    let tf = lab.terraform();
    let config = |restore: &str| systemd::cluster(&(systemd::preinstalled(2) + &members(&[1]) + restore));
    tf.set(&config("")).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    tf.change(&["put state good", "put state bad"]);
    tf.await_archive("archive", 1);
    drop(supervisor);
    tf.set(&config(&restore_block("archive", "revision = 2"))).apply();
    assert_eq!(tf.value(1, "state"), "good");
}

/// In another zone than UTC, as people write it.
fn present_time(tf: &Terraform) -> String {
    tf.shell("TZ=UTC-2 date +%FT%T.%3N%:z")
}

fn a_time_is_restored_on_new_hosts() {
    let lab = Lab::new(4);
    let old = lab.terraform();
    old.set(&cluster(&members(&[4]))).apply_only();
    let command = old.cli("supervise --archive-to backups");
    let supervisor = crate::lab::Daemon::start(&command, &lab.file("supervisor.log"));
    old.await_archive("backups", 4);
    old.etcdctl(4, "put state good");
    old.await_archive("backups", 4);
    let time = present_time(&old);
    old.etcdctl(4, "put state bad");
    old.await_archive("backups", 4);
    drop(supervisor);
    lab.power_off(4);

    let new = lab.workspace("new");
    std::os::unix::fs::symlink(old.directory.join("backups"), new.directory.join("backups")).unwrap();
    new.set(&in_lab(&runbook("Restore a point in time")).replace("2026-03-01T14:29:00Z", &time));
    new.apply().says(&["backups, at the time", "The keys are as at revision 2", "the archive of another cluster"]);
    assert_eq!((new.value(3, "state"), new.revision(3) > 3), ("good".into(), true));
}

/// Writes the key `unseen` between two runs of the supervisor. Gives a time after the write, and before it was archived.
fn write_while_the_supervisor_is_stopped(tf: &Terraform) -> String {
    drop(tf.start_archiving("archive", ""));
    tf.etcdctl(1, "put unseen yes");
    let time = present_time(tf);
    drop(tf.start_archiving("archive", ""));
    time
}

fn a_time_at_which_the_archive_was_behind_gives_a_warning() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let time = write_while_the_supervisor_is_stopped(&tf);

    tf.set(&restored(&[1], "archive", &format!("time = {time:?}"))).apply().says(&["The archive was behind"]);
    assert_eq!(tf.value(1, "unseen"), "");
}

/// A segment that has waited for a slow store has a later time in its name than any of its changes.
fn a_time_at_which_a_slow_store_held_the_archive_up_gives_a_warning() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    drop(tf.start_archiving("archive", ""));
    tf.etcdctl(1, "put seen yes");
    let time = write_while_the_supervisor_is_stopped(&tf);
    tf.shell(r#"cd archive/*; set -- *.changes; mv "$1" "${2%%-*}-${1#*-}""#);

    tf.set(&restored(&[1], "archive", &format!("time = {time:?}"))).apply().says(&["The archive was behind"]);
    assert_eq!([tf.value(1, "seen"), tf.value(1, "unseen")], ["yes", ""]);
}

fn a_time_at_which_the_supervisor_was_frozen_gives_a_warning() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    tf.etcdctl(1, "put seen yes");
    tf.await_archive("archive", 1);
    supervisor.signal(Signal::SIGSTOP);
    tf.etcdctl(1, "put unseen yes");
    let time = present_time(&tf);
    std::thread::sleep(std::time::Duration::from_secs(6));
    supervisor.signal(Signal::SIGCONT);
    tf.await_archive("archive", 1);
    drop(supervisor);

    tf.set(&restored(&[1], "archive", &format!("time = {time:?}"))).apply().says(&["The archive was behind"]);
}

fn a_lease_of_unknown_length_gives_a_warning() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let lease = tf.etcdctl(1, "lease grant 3600").split(' ').nth(1).unwrap().to_owned();
    tf.change(&[&format!("put --lease {lease} held yes"), &format!("lease revoke {lease}")]);
    tf.save_snapshot("now.db");

    tf.set(&restored(&[1], "now.db", "revision = 2")).apply().says(&["The backup lacks the time to live of 1 of"]);
    assert!(tf.etcdctl(1, &format!("lease timetolive {lease}")).contains("TTL(60s)"));
}

/// A restore with no member left to ask relies on that. The compaction drops the last change, from which etcd counts.
fn each_restore_raises_the_revision_by_a_billion() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    for file in ["first.db", "second.db"] {
        tf.change(&["put key value", "del key", "put other value", "del other"]);
        let before = tf.revision(1);
        tf.etcdctl(1, &format!("compact --physical {before}"));
        tf.save_snapshot(file);
        tf.set(&restored(&[1], file, "")).apply_only();
        assert_eq!(tf.revision(1), before + 1_000_000_000);
    }
}

/// The backup is of a cluster that had been restored itself, so counting this cluster's restores would fall short.
fn a_restore_with_no_member_to_ask_repeats_no_revision() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.save_snapshot("first.db");
    tf.set(&restored(&[1], "first.db", "")).apply_only();
    tf.etcdctl(1, "put key value");
    tf.save_snapshot("one.db");
    tf.shell("cp one.db another.db");
    tf.destroy();

    tf.set(&restored(&[2], "one.db", "")).apply_only();
    tf.etcdctl(2, "put key lost");
    let seen_by_clients = tf.revision(2);
    lab.docker(2, "rm -f etcd-m2");
    tf.set(&restored(&[2], "another.db", "")).apply_only();
    assert!(tf.revision(2) > seen_by_clients, "{} after {seen_by_clients}", tf.revision(2));
}

fn a_key_on_a_lease_that_the_snapshot_lacks_expires() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    let lease = tf.etcdctl(1, "lease grant 15").split(' ').nth(1).unwrap().to_owned();
    tf.etcdctl(1, &format!("put --lease {lease} held yes"));
    tf.await_archive("archive", 1);
    // If etcd was too slow to tell the lease's length for that segment, the next one has it.
    tf.etcdctl(1, "put later yes");
    let revision = tf.await_archive("archive", 1);
    drop(supervisor);

    tf.set(&restored(&[1], "archive", &format!("revision = {revision}"))).apply_only();
    let described = tf.etcdctl(1, &format!("lease timetolive --keys {lease}"));
    assert!(described.contains("TTL(15s)") && described.contains("held"), "{described}");
    eventually("the key to expire", || tf.value(1, "held").is_empty());
}

fn a_point_that_cannot_be_reached_is_refused_before_any_member_stops() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "");
    for revision in 2..=4 {
        tf.etcdctl(1, &format!("put key {revision}"));
        tf.await_archive("archive", 1);
    }
    drop(supervisor);
    let (runs, middle) = (lab.runs(&[1]), &tf.archived_files(".changes")[1]);
    let refuses = |point: &str, phrases: &[&str]| drop(tf.set(&restored(&[1], "archive", point)).refuses(phrases));
    refuses("revision = 5", &["does not hold revision 5", "the revisions 1 to 4"]);
    refuses("time = \"2020-01-01T00:00:00Z\"", &["does not hold the time", "the revisions 1 to 4"]);
    refuses("time = \"2999-01-01T00:00:00Z\"", &["does not hold the time"]);

    let mut bytes = std::fs::read(middle).unwrap();
    bytes[40] ^= 1;
    write(middle, bytes);
    refuses("revision = 4", &["r3-3.changes", "does not match its SHA-256", "the revisions 1 to 2"]);
    tf.verify("archive").exits(1).says(&["r3-3.changes", "the revisions 1 to 2"]);
    std::fs::remove_file(middle).unwrap();
    refuses("", &["a file is missing", "the revisions 1 to 2"]);
    tf.verify("archive").exits(1).says(&["is missing", "the revisions 1 to 2"]);
    assert_eq!((lab.runs(&[1]), tf.value(1, "key")), (runs, "4".into()));

    tf.set(&restored(&[1], "archive", "revision = 2")).apply_only();
    assert_eq!(tf.value(1, "key"), "2");
}

fn a_damaged_snapshot_is_passed_over_for_an_earlier_one() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let supervisor = tf.start_archiving("archive", "--snapshot-interval 2s");
    tf.etcdctl(1, "put key kept");
    eventually("a snapshot and a segment", || {
        ["-r2.db", "-2.changes"].iter().all(|end| !tf.archived_files(end).is_empty())
    });
    drop(supervisor);
    write(tf.archived_files(".db").last().unwrap(), "damaged");
    tf.etcdctl(1, "del key");

    tf.set(&restored(&[1], "archive", "")).apply().says(&["was passed over"]);
    assert_eq!(tf.value(1, "key"), "kept");
}

fn a_point_that_makes_no_sense_is_refused_at_validation() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let rebuild = cluster(&(members(&[1]) + "restore {\nid = \"1\"\nfrom_member = \"m1\"\nrevision = 5\n}"));
    for (config, attribute, cause) in [
        (restored(&[1], "a", "revision = 0"), "revision", "1"),
        (restored(&[1], "a", "time = \"2026-03-01 14:30\""), "time", "with its zone"),
        (restored(&[1], "a", "revision = 5\ntime = \"2026-03-01T14:30:00Z\""), "time", "either revision or time"),
        (restored(&[1], "a", "identity_file = \"AGE-SECRET-KEY-1X\""), "identity_file", "Give the path"),
        (rebuild, "from_member", "go with from"),
    ] {
        tf.set(&config).run("validate").exits(1).says(&[&format!("Invalid restore[0].{attribute}"), cause]);
    }
}
