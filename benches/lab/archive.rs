//! The archive under all the writes that a cluster takes, and the time to replay it.

use crate::lab::backups::restored;
use crate::lab::load::block_on;
use crate::lab::terraform::{Terraform, cluster, members};
use crate::lab::{Lab, eventually};
use crate::{memory, quiet, timed};

const WRITERS: usize = 200;

/// Each put is a revision of its own, with a value of 256 bytes.
fn write(tf: &Terraform, puts: usize) {
    let login = tf.credentials();
    block_on(async {
        let client = login.connect(&login.url(1)).await.unwrap();
        let writer = async |writer: usize| {
            let mut client = client.kv_client();
            for index in 0..puts / WRITERS {
                client.put(format!("bench/{writer}/{}", index % 500), vec![index as u8; 256], None).await.unwrap();
            }
        };
        futures::future::join_all((0..WRITERS).map(writer)).await;
    });
}

pub fn archiving_and_replaying() {
    let lab = Lab::new(1);
    let tf = quiet(lab.terraform());
    tf.set(&cluster(&members(&[1]))).apply_only();
    let (first, supervisor) = (tf.revision(1), tf.start_archiving("archive", ""));
    let (seconds, longest_lag) = std::thread::scope(|scope| {
        let (writing, mut longest_lag) = (scope.spawn(|| timed(|| write(&tf, 1_000_000))), 0);
        while !writing.is_finished() {
            longest_lag = tf.metric("flexkube_archive_lag_seconds").unwrap().max(longest_lag);
            std::thread::sleep(std::time::Duration::from_millis(250));
        }
        (writing.join().unwrap(), longest_lag)
    });
    let end = format!("-{}.changes", tf.revision(1));
    eventually("the last segment", || !tf.archived_files(&end).is_empty());
    println!(
        "Archiving 1,000,000 puts at {:.0} a second: the lag stays under {} s, in {:.0} MiB",
        1e6 / seconds,
        longest_lag + 1,
        memory(supervisor.0.id(), "VmHWM").unwrap()
    );
    drop(supervisor);
    for changes in [0, 100_000, 1_000_000] {
        tf.set(&restored(&[1], "archive", &format!("revision = {}", first + changes)));
        println!("Restoring the snapshot and {changes} changes: {:.1} s", timed(|| tf.apply_only()));
    }
}
