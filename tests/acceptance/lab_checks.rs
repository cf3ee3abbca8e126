//! The lab's own checks can fail, and its freezes are exact.

use crate::lab::Lab;
use crate::lab::terraform::{cluster, members};
use std::panic::{AssertUnwindSafe, catch_unwind};

crate::tests![the_quorum_check_fails_when_two_voters_are_down, the_provider_freezes_exactly_at_a_log_line];

const THREE: [usize; 3] = [1, 2, 3];

#[track_caller]
fn fails_with(phrase: &str, check: impl FnOnce()) {
    eprintln!("The next panic is expected.");
    let panic = catch_unwind(AssertUnwindSafe(check)).expect_err("the check passed");
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
}

fn the_quorum_check_fails_when_two_voters_are_down() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply_only();
    let login = tf.credentials();
    let stop_two = || {
        lab.docker(1, "kill etcd-m1");
        lab.docker(2, "restart -t 0 etcd-m2");
        lab.docker(1, "start etcd-m1");
    };
    let load = tf.load(&THREE);
    load.allowing_down(2, stop_two);
    load.verify(&login, &THREE);
    let mark = lab.mark();
    stop_two();
    assert_eq!([lab.stopped_since(mark), lab.started_since(mark)], [["m1", "m2"], ["m2", "m1"]]);
    fails_with(r#"["m1", "m2"] were down at once"#, || load.verify(&login, &THREE));
    fails_with(r#"["m1", "m2"] were down at once"#, || drop(load));

    let load = tf.load(&THREE);
    lab.unplug(3);
    lab.docker(2, "pause etcd-m2");
    lab.docker(2, "unpause etcd-m2");
    lab.plug(3);
    fails_with(r#"["m2", "m3"] were down at once"#, move || load.verify(&login, &[1]));
}

fn the_provider_freezes_exactly_at_a_log_line() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |count: u32| cluster(&format!("{}extra_args = {{ snapshot-count = {count} }}", members(&[1])));
    tf.set(&config(1000)).apply_only();
    let mark = lab.mark();
    let running = tf.set(&config(2000)).apply_until(&["restart m1"]);
    assert!(lab.stopped_since(mark).is_empty());
    let running = running.resume_until(&["/stop took"]);
    assert_eq!([lab.stopped_since(mark), lab.lasting_containers(1)], [["m1"], ["etcd-m1"]]);
    assert!(lab.started_since(mark).is_empty());
    running.resume().exits(0);
    assert_eq!(lab.started_since(mark), ["m1"]);
    fails_with(r#"the run ended before ["restart m1"]"#, || tf.kill_at("restart m1"));
}
