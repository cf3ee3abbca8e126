//! Snapshots in the forms in which people have them, and encrypted ones.

use crate::lab::backups::{restore_block, restored};
use crate::lab::terraform::{Said, Terraform, cluster, members};
use crate::lab::{Lab, etcd_tool, image, run, write};

crate::tests![
    packed_and_encrypted_snapshots_are_restored,
    a_copy_of_a_members_database_is_restored_with_a_warning,
    verify_says_why_a_file_cannot_be_used,
    a_snapshot_of_a_newer_minor_version_is_refused,
    a_snapshot_is_encrypted_to_its_recipients,
    a_bad_recipient_is_refused_and_not_repeated,
];

/// A cluster whose key `state` is "saved" in the snapshot `good.db`.
fn with_a_snapshot(lab: &Lab) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf.etcdctl(1, "put state saved");
    tf.save_snapshot("good.db");
    tf
}

fn packed_and_encrypted_snapshots_are_restored() {
    let lab = Lab::new(1);
    let tf = with_a_snapshot(&lab);
    let recipient = tf.age_key("key.txt");
    tf.shell(&format!(
        "gzip -k good.db; zip -q k3s.zip good.db; age -a -r {recipient} -o good.db.gz.age good.db.gz
         mkdir backup; cp good.db backup/daily_etcd; echo '{{}}' >cluster.rkestate; zip -qr rke.zip cluster.rkestate backup
         printf '\\xef\\xbb\\xbf' >windows.txt; sed 's/$/\\r/' key.txt >>windows.txt"
    ));
    for file in ["good.db.gz", "k3s.zip", "rke.zip", "good.db.gz.age"] {
        tf.etcdctl(1, "put state changed");
        tf.set(&restored(&[1], file, "identity_file = \"windows.txt\"")).apply_only();
        assert_eq!(tf.value(1, "state"), "saved", "{file}");
        tf.verify(&format!("{file} --identity-file key.txt"))
            .exits(0)
            .says(&["snapshot of etcd 3.5", "revisions 1 to 2"]);
    }
}

fn a_copy_of_a_members_database_is_restored_with_a_warning() {
    let lab = Lab::new(1);
    let tf = with_a_snapshot(&lab);
    lab.docker(1, "stop etcd-m1");
    std::fs::copy(lab.path(1, "/var/lib/etcd/m1.etcd/member/snap/db"), tf.directory.join("db")).unwrap();
    tf.apply_only();
    tf.etcdctl(1, "put state changed");

    tf.verify("db").exits(0).says(&["database of etcd 3.5", "only in the member's WAL"]);
    tf.set(&restored(&[1], "db", "")).apply().says(&["only in the member's WAL"]);
    assert_eq!(tf.value(1, "state"), "saved");
}

/// The first page of a database that claims to have a terabyte.
fn enormous(mut database: Vec<u8>) -> Vec<u8> {
    database[56..64].copy_from_slice(&(1_u64 << 28).to_le_bytes());
    let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3);
    let checksum = database[16..72].iter().fold(0xCBF2_9CE4_8422_2325, fnv);
    database[72..80].copy_from_slice(&checksum.to_le_bytes());
    database
}

fn verify_says_why_a_file_cannot_be_used() {
    let lab = Lab::new(1);
    let tf = with_a_snapshot(&lab);
    write(tf.directory.join("enormous"), enormous(std::fs::read(tf.directory.join("good.db")).unwrap()));
    let mut torn = std::fs::read(tf.directory.join("good.db")).unwrap();
    torn.truncate(torn.len() - 32);
    let values: Vec<_> = memchr::memmem::find_iter(&torn, b"\x0a\x05state").collect();
    values.into_iter().for_each(|start| torn[start] = 0);
    write(tf.directory.join("torn.db"), torn);
    tf.shell(
        "gzip -k good.db enormous; head -c 300 good.db.gz >cut.gz; head -c 8192 good.db >cut.db; touch empty; echo text >text
         cp good.db second.db; zip -q two.zip good.db second.db; zip -q none.zip text; head -c 300 two.zip >cut.zip
         { head -c 8192 good.db; head -c 65536 /dev/zero; } >zeroed.db; mkdir plain; cp good.db plain",
    );
    for (file, cause) in [
        ("enormous.gz", "the limit is 64.0 GiB"),
        ("cut.gz", "cannot be"),
        ("cut.db", "is cut off"),
        ("cut.zip", "cut off or corrupt"),
        ("zeroed.db", "is corrupt"),
        ("torn.db", "a change cannot be decoded"),
        ("empty", "is empty"),
        ("text", "is not a snapshot"),
        ("two.zip", "several snapshots"),
        ("none.zip", "holds no snapshot"),
        ("plain", "Name one of the files in it"),
        ("missing", "no such file"),
    ] {
        tf.verify(file).exits(1).says(&[file, cause]).never_says("panicked");
    }
}

fn a_snapshot_of_a_newer_minor_version_is_refused() {
    let lab = Lab::new(2);
    let (new, old) = (with_a_snapshot(&lab), lab.workspace("old"));
    let config = |restore: &str| cluster(&format!("image = {:?}\n{}{restore}", image(0), members(&[2])));
    old.set(&config("")).apply_only();
    let (runs, snapshot) = (lab.runs(&[2]), new.directory.join("good.db"));
    old.set(&config(&restore_block(snapshot.to_str().unwrap(), "")))
        .refuses(&["is of etcd 3.5", "Nothing was changed"]);
    assert_eq!(lab.runs(&[2]), runs);
}

fn snapshot_for(recipients: &str) -> String {
    format!(
        "{}resource \"flexkube_etcd_snapshot\" \"main\" {{\ncluster = flexkube_etcd_cluster.main.access\n\
         directory = \"backups\"\nkeep = 1\nrecipients = {recipients}\n}}",
        cluster(&members(&[1]))
    )
}

fn a_snapshot_is_encrypted_to_its_recipients() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&snapshot_for("null")).apply_only();
    tf.etcdctl(1, "put state confidential");
    tf.fill(3);
    let recipient = tf.age_key("key.txt");
    write(tf.directory.join("key.pub"), format!("# ops\r\n{recipient}\r\n"));
    tf.set(&snapshot_for("[file(\"key.pub\")]")).apply();
    let taken = tf.resource("flexkube_etcd_snapshot.main");
    assert_eq!(tf.shell("cat backups/* | sha256sum | cut -c-64"), taken["sha256"]);
    Said::of(&mut tf.cli(&format!("snapshot --to backups --keep 2 --recipient {recipient}"))).exits(0);

    assert_eq!(tf.shell("ls backups | wc -l; grep -rl confidential backups || true"), "2");
    for place in ["head", "tail"] {
        tf.shell(&format!(
            "age -d -i key.txt $(ls backups/*.db.age | {place} -1) >{place}.db; grep -q confidential {place}.db"
        ));
        let restore = ["snapshot", "restore", &format!("{place}.db"), "--data-dir", place];
        run(etcd_tool("etcdutl").current_dir(&tf.directory).args(restore));
    }
}

fn a_bad_recipient_is_refused_and_not_repeated() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    tf.age_key("key.txt");
    let secret_key = tf.shell("grep AGE-SECRET-KEY key.txt");
    for (recipients, cause) in
        [("[file(\"key.txt\")]", "secret key"), ("[\"age1x\"]", "not an age"), ("[\"\"]", "not an age")]
    {
        tf.set(&snapshot_for(recipients)).run("validate").exits(1).says(&["recipients", cause]).never_says(&secret_key);
    }
    Said::of(&mut tf.cli(&format!("snapshot --to a.db --recipient {secret_key}"))).exits(1).never_says(&secret_key);
    Said::of(&mut tf.cli("supervise --recipient age1x")).exits(2).says(&["--archive-to"]);
}
