//! A database that has reached its quota: `compact`, `defragment` and the supervisor.

use crate::lab::load::block_on;
use crate::lab::terraform::{Said, Terraform, cluster, members};
use crate::lab::{Daemon, Lab, eventually, provider, read};

crate::tests![
    compact_and_defragment_end_a_space_alarm,
    the_supervisor_defragments_under_a_space_alarm_or_says_why_not,
    a_long_command_shows_progress_on_a_terminal_only,
];

const THREE: [usize; 3] = [1, 2, 3];

/// The history of one key fills the quota, so that defragmenting alone makes no room.
pub fn full_cluster(lab: &Lab) -> Terraform {
    const VALUE_BYTES: usize = 32 << 10;
    /// The provider clears the alarm for a database that is 2 MiB below its quota.
    const MOST_BYTES_THAT_FIT: usize = 10 << 20;
    let tf = lab.terraform();
    tf.set(&cluster(&(members(&THREE) + "extra_args = { quota-backend-bytes = \"12MiB\" }"))).apply_only();
    let login = tf.credentials();
    tf.etcdctl(1, "put kept yes");
    let mut written = 0;
    eventually("the alarm", || {
        block_on(async {
            let mut client = login.connect(&login.url(1)).await.unwrap();
            while client.put("bulk", vec![0; VALUE_BYTES], None).await.is_ok() {
                written += VALUE_BYTES;
            }
        });
        if written > MOST_BYTES_THAT_FIT {
            // A put also fails during an election, so a failed put does not prove the alarm.
            return alarms(&tf).is_some_and(|alarms| alarms.contains("NOSPACE"));
        }
        // Free pages count towards the quota, so the alarm can come early. Giving them back makes room for more puts.
        for command in ["defrag --cluster", "alarm disarm"] {
            login.etcdctl(tf.directory.clone(), &login.url(1), command);
        }
        false
    });
    tf
}

/// None if etcd has dropped the request, as it does while the leader hands over.
fn alarms(tf: &Terraform) -> Option<String> {
    let login = tf.credentials();
    let said = login.etcdctl(tf.directory.clone(), &login.url(1), "alarm list");
    (said.code == 0).then(|| said.text.trim().into())
}

fn compact_and_defragment_end_a_space_alarm() {
    let lab = Lab::new(3);
    let tf = full_cluster(&lab);
    let mark = lab.mark();
    Said::of(&mut tf.cli("doctor")).exits(1).says(&["[alarm]", "m1 [quota]"]).never_says("[fragmentation]");
    Said::of(&mut tf.cli("defragment")).exits(1).says(&["the alarm NOSPACE stays"]);
    // etcd counts freed pages a varying number of commits later, and under the alarm only a compaction commits.
    eventually("etcd's count of free pages", || {
        Said::of(&mut tf.cli("compact")).exits(0);
        Said::of(&mut tf.cli("doctor")).exits(1).text.contains("m2 [fragmentation]")
    });
    Said::of(&mut tf.cli("defragment")).exits(0);
    for host in THREE {
        let size = lab.path(host, &format!("/var/lib/etcd/m{host}.etcd/member/snap/db")).metadata().unwrap().len();
        assert!(size < 4 << 20, "{size}");
    }
    assert_eq!((tf.etcdctl(2, "put new value"), tf.value(3, "kept")), ("OK".into(), "yes".into()));
    assert!(lab.stopped_since(mark).is_empty());
}

fn the_supervisor_defragments_under_a_space_alarm_or_says_why_not() {
    let lab = Lab::new(3);
    let (tf, log) = (full_cluster(&lab), lab.file("supervisor.log"));
    let _supervisor = Daemon::start(&tf.cli("supervise --interval 1s --defragment"), &log);
    eventually("its reason", || read(&log).contains("Defragmenting has made no room"));
    Said::of(&mut tf.cli("compact --keep 2")).exits(0);
    eventually("the end of the alarm", || alarms(&tf).is_some_and(|alarms| alarms.is_empty()));
    assert_eq!(tf.etcdctl(2, "put new value"), "OK");
    assert!(!read(&log).contains('\u{1b}'));
}

fn a_long_command_shows_progress_on_a_terminal_only() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    Said::of(&mut tf.cli("doctor")).exits(0).never_says("Measuring");
    let mut terminal = tf.tool("script");
    terminal.env("TERM", "xterm").args([
        "-qec",
        &format!("stty cols 80 rows 24; '{}' doctor", provider()),
        "/dev/null",
    ]);
    Said::of(&mut terminal).exits(0).says(&["Measuring", "no findings"]);
}
