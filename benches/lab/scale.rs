//! Many resources in one state, and a large database.

use crate::lab::load::{Credentials, Load, block_on};
use crate::lab::terraform::{Said, cluster, members};
use crate::lab::{Daemon, Lab, eventually, ip};
use crate::{median, median_of_five, peak_memory, quiet, timed};
use std::process::Command;
use std::time::{Duration, Instant};

pub fn many_resources() {
    let lab = Lab::new(3);
    let tf = quiet(lab.terraform());
    let measure = |what: String| {
        let applied = peak_memory(&tf, "apply -auto-approve");
        let (time, planned) = (median_of_five(|| timed(|| tf.has_no_changes())), peak_memory(&tf, "plan"));
        println!("| {what} | {time:.2} | {planned:.0} | {applied:.0} |");
    };
    println!("| State | Plan (s) | Plan (MiB) | Apply (MiB) |\n|---|---|---|---|");
    for count in [30, 300] {
        tf.set(&format!("resource \"flexkube_pki\" \"n{count}\" {{\netcd {{\nclient_cns = [for n in range({count} - 2) : \"c${{n}}\"]\n}}\n}}"));
        measure(format!("{count} certificates"));
    }
    for count in [3, 30] {
        tf.set(&cluster(&format!(
            "count = {count}\nname = \"c${{count.index}}\"\nsize = 1\nhosts = [\"10.77.0.1${{count.index % 3 + 1}}\"]"
        )));
        measure(format!("{count} clusters of one member"));
    }
}

pub fn a_large_database() {
    let lab = Lab::new(1);
    let tf = quiet(lab.terraform());
    let base = cluster(&members(&[1]));
    tf.set(&base).apply_only();
    let login = tf.credentials();
    block_on(async {
        let mut client = login.connect(&login.url(1)).await.unwrap();
        for index in 0..1024 {
            client
                .put(
                    format!("bulk/{index}"),
                    std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect::<Vec<_>>(),
                    None,
                )
                .await
                .unwrap();
        }
    });
    let mut ssh = Command::new("ssh");
    ssh.args("-F /dev/null -N -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentityAgent=none -L 127.0.0.1:2379:10.77.0.11:2379 -i".split(' '));
    let _tunnel = Daemon::start(ssh.arg(lab.file("id")).arg(format!("root@{}", ip(1))), &lab.file("ssh.log"));
    eventually("the tunnel", || std::net::TcpStream::connect("127.0.0.1:2379").is_ok());
    let by_hand = |login: &Credentials| {
        login.etcdctl(lab.file(""), "https://127.0.0.1:2379", "--command-timeout=10m snapshot save by-hand.db").exits(0)
    };
    let snapshot = |run: u32| {
        format!(
            "{base}resource \"flexkube_etcd_snapshot\" \"main\" {{\ncluster = flexkube_etcd_cluster.main.access\ndirectory = \"backups\"\nkeep = 1\ntriggers = {{ run = {run} }}\n}}"
        )
    };
    let encrypting = format!("recipients = [{:?}]\nkeep", tf.age_key("key.txt"));
    let (mut theirs, mut ours, mut encrypted) = (vec![], vec![], vec![]);
    for run in 0..5 {
        theirs.push(timed(|| by_hand(&login)));
        ours.push(timed(|| tf.set(&snapshot(run)).apply_only()));
        encrypted.push(timed(|| tf.set(&snapshot(run).replace("keep", &encrypting)).apply_only()));
    }
    println!(
        "Saving it encrypted: {:.1} s; all five: {encrypted:.1?}, and plain: {ours:.1?}",
        median(encrypted.clone())
    );
    let (theirs, ours, saving) =
        (median(theirs), median(ours), peak_memory(tf.set(&snapshot(9)), "apply -auto-approve"));
    let taken = tf.resource("flexkube_etcd_snapshot.main");
    println!(
        "Saving {} bytes: {ours:.1} s with {saving:.0} MiB; etcdctl through ssh -L: {theirs:.1} s; speed ratio {:.2}",
        taken["size_bytes"],
        theirs / ours
    );
    tf.set(&cluster(&format!("{}restore {{\nid = \"1\"\nfrom = {}\n}}", members(&[1]), taken["url"])));
    let mut restoring = 0.0;
    let time = timed(|| restoring = peak_memory(&tf, "apply -auto-approve"));
    println!("Restoring it: {time:.1} s with {restoring:.0} MiB");
}

/// What it costs to compare three members: at the largest size that every plan hashes, and at 1 GiB.
pub fn comparing_data() {
    let lab = Lab::new(3);
    let tf = quiet(lab.terraform());
    tf.set(&cluster(&members(&[1, 2, 3]))).apply_only();
    let login = tf.credentials();
    println!(
        "| Database (MiB) | Plan (s) | doctor (s) | Longest pause of writes during doctor (ms) |\n|---|---|---|---|"
    );
    let mut keys = 0;
    for mebibytes in [0, 50, 1000] {
        block_on(async {
            let mut client = login.connect(&login.url(1)).await.unwrap();
            while keys < mebibytes * 256 {
                let puts = (keys..keys + 128)
                    .map(|key| etcd_client::TxnOp::put(format!("bulk/{key:07}"), vec![key as u8; 3900], None));
                client.txn(etcd_client::Txn::new().and_then(puts.collect::<Vec<_>>())).await.unwrap();
                keys += 128;
            }
        });
        let plan = median_of_five(|| timed(|| tf.has_no_changes()));
        let (load, began) =
            (Load::every(Duration::from_millis(40), std::slice::from_ref(&login), &[1, 2, 3]), Instant::now());
        let doctor = median_of_five(|| timed(|| Said::of(&mut tf.cli("doctor"))));
        let size = lab.path(1, "/var/lib/etcd/m1.etcd/member/snap/db").metadata().unwrap().len() >> 20;
        println!("| {size} | {plan:.2} | {doctor:.2} | {} |", load.longest_pause(began).as_millis());
    }
}
