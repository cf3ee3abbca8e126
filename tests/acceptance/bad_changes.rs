//! Changes that cannot work are refused before they touch a member, or are undone.

use crate::lab::terraform::{cluster, member, members};
use crate::lab::{Daemon, Lab, VERSIONS, eventually, image, ip, shell};

crate::tests![
    an_image_that_cannot_work_changes_nothing,
    a_setting_that_cannot_work_changes_nothing,
    a_member_without_its_port_or_its_host_is_not_added,
    a_member_that_cannot_join_is_removed_again,
    a_member_that_does_not_come_back_is_put_back_and_ends_the_roll,
    a_list_of_allowed_names_is_refused_for_etcd_3_4,
    versions_are_checked_also_when_no_member_answers,
    a_host_that_is_needed_is_waited_for_until_the_time_limit,
];

const THREE: [usize; 3] = [1, 2, 3];

/// Creates a cluster on `hosts`, and tries each change on it.
#[track_caller]
fn refuses_each(lab: &Lab, hosts: &[usize], changes: &[(&str, [&str; 2])]) {
    let tf = lab.terraform();
    let with = |more: &str| cluster(&(members(hosts) + more));
    tf.set(&with("")).apply_only();
    let (load, runs) = (tf.load(hosts), lab.runs(hosts));
    for (change, phrases) in changes {
        tf.set(&with(change)).refuses(phrases);
        tf.set(&with("")).has_no_changes();
        assert_eq!(lab.runs(hosts), runs, "{change}");
        assert_eq!(tf.member_names(1).len(), hosts.len(), "{change}");
        assert!((hosts.len() + 1..=lab.size()).all(|spare| lab.containers(spare).is_empty()), "{change}");
    }
    load.verify(&tf.credentials(), hosts);
}

fn an_image_that_cannot_work_changes_nothing() {
    let lab = Lab::new(1);
    shell(&format!("tar -c -T /dev/null | docker -H {} import - lab/empty:v3.5.30", lab.docker_host(1)));
    lab.docker(1, &format!("tag {} lab/liar:v3.5.31", image(0)));
    refuses_each(
        &lab,
        &[1],
        &[
            ("image = \"127.0.0.1:5000/missing:v1\"", ["The image cannot be pulled", "connection refused"]),
            ("image = \"lab/empty:v3.5.30\"", ["The image is not etcd", "m1"]),
            ("image = \"lab/liar:v3.5.31\"", ["cannot go back", "to 3.4."]),
        ],
    );
}

fn a_setting_that_cannot_work_changes_nothing() {
    refuses_each(
        &Lab::new(3),
        &THREE,
        &[
            ("extra_args = { no-such-flag = 1 }", ["etcd rejects a flag", "no-such-flag"]),
            ("peer_cert_allowed_cn = \"m1,m2\"", ["would reject m3", "peer_cert_allowed_cn"]),
            ("extra_mount {\nsource = \"/nowhere\"\ntarget = \"/x\"\n}", ["A mount has no source", "/nowhere"]),
        ],
    );
}

fn a_member_without_its_port_or_its_host_is_not_added() {
    let lab = Lab::new(2);
    let options = "-D -f /run/lab/sshd_config -p 2380 -o PidFile=none".split(' ');
    let _listener = Daemon::start(lab.command_on(2, "/usr/sbin/sshd").args(options), &lab.file("listener.log"));
    eventually("a listener", || std::net::TcpStream::connect((ip(2), 2380)).is_ok());
    refuses_each(
        &lab,
        &[1],
        &[
            (&members(&[2]), ["A port is in use", "10.77.0.12:2380"]),
            (&members(&[9]), ["m9 on 10.77.0.19", "does not answer"]),
        ],
    );
}

/// These pass every check, and fail only once etcd runs.
fn a_member_that_cannot_join_is_removed_again() {
    let lab = Lab::new(2);
    lab.on(2, "mkdir /mnt/failing; mount -t tmpfs -o ro tmpfs /mnt/failing");
    refuses_each(
        &lab,
        &[1],
        &[
            (
                &member("m2", 2, "extra_args = { auto-compaction-mode = \"never\" }"),
                ["m2 did not catch up", "unknown auto-compaction-mode"],
            ),
            (&member("m2", 2, "data_dir = \"/mnt/failing\""), ["m2 did not catch up", "read-only file system"]),
        ],
    );
}

fn a_member_that_does_not_come_back_is_put_back_and_ends_the_roll() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let with = |more: &str| cluster(&(members(&THREE) + more));
    tf.set(&with("")).apply_only();
    let (load, runs) = (tf.load(&THREE), lab.runs(&THREE));
    tf.set(&with("extra_args = { auto-compaction-mode = \"never\" }")).refuses(&[
        "did not serve after its restart",
        "put back as it was",
        "unknown auto-compaction-mode",
    ]);
    let after = lab.runs(&THREE);
    assert_eq!(runs.iter().zip(&after).filter(|(before, after)| before != after).count(), 1);
    assert!(runs.iter().zip(&after).all(|(before, after)| before.split('@').next() == after.split('@').next()));
    tf.set(&with("")).has_no_changes();
    load.verify(&tf.credentials(), &THREE);
}

fn a_list_of_allowed_names_is_refused_for_etcd_3_4() {
    let lab = Lab::new(2);
    let body = format!("image = {:?}\n{}peer_cert_allowed_cn = \"m1,m2\"", image(0), members(&[1, 2]));
    lab.terraform().set(&cluster(&body)).refuses(&["takes only one name"]);
    assert!(lab.containers(1).is_empty() && lab.containers(2).is_empty());
}

fn versions_are_checked_also_when_no_member_answers() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |version| cluster(&format!("image = {:?}\n{}", image(version), members(&[1])));
    tf.set(&config(1)).apply_only();
    lab.docker(1, "rm -f etcd-m1");
    tf.set(&config(0)).refuses(&["cannot go back"]);
    assert!(lab.containers(1).is_empty());
    tf.set(&config(2)).apply();
    assert_eq!(tf.version(1), VERSIONS[2]);
}

fn a_host_that_is_needed_is_waited_for_until_the_time_limit() {
    let patient = member("m9", 9, "host {\nssh {\nretry_timeout = \"1h\"\n}\n}") + "timeouts {\nupdate = \"1s\"\n}";
    refuses_each(&Lab::new(1), &[1], &[(&patient, ["The time limit has passed", "1s"])]);
}
