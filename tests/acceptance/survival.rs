//! Bad changes, dead hosts, damage and interruptions.

use crate::lab::terraform::{cluster, member, member_resource, members};
use crate::lab::{Daemon, Lab, eventually, image, ip, shell, write};

crate::tests![
    a_change_that_cannot_work_changes_nothing,
    a_dead_host_is_replaced_without_it,
    damage_is_mended_in_one_apply,
    a_space_alarm_is_cleared_and_strangers_are_left_alone,
    a_killed_apply_is_finished_or_undone,
    a_killed_create_is_finished,
    applies_take_turns,
    members_can_be_resources_of_their_own,
    the_last_member_to_get_its_quota_clears_the_alarm,
    versions_are_checked_also_when_no_member_answers,
    purging_spares_a_successor_on_the_same_machine,
    member_resources_outlive_their_cluster_and_its_host,
];

const THREE: [usize; 3] = [1, 2, 3];

fn a_change_that_cannot_work_changes_nothing() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let with = |more: &str| cluster(&(members(&THREE) + more));
    tf.set(&with("")).apply();
    let (load, runs) = (tf.load(&THREE), lab.runs(&THREE));
    for host in THREE {
        shell(&format!("tar -c -T /dev/null | docker -H {} import - lab/empty:v3.5.30", lab.docker_host(host)));
        lab.docker(host, &format!("tag {} lab/liar:v3.5.31", image(0)));
    }
    let _listener = Daemon::start(
        lab.command_on(4, "/usr/sbin/sshd").args([
            "-D",
            "-f",
            "/run/lab/sshd_config",
            "-p",
            "2380",
            "-o",
            "PidFile=none",
        ]),
        &lab.file("listener.log"),
    );
    eventually("a listener", || std::net::TcpStream::connect((ip(4), 2380)).is_ok());
    for (change, phrases) in [
        ("image = \"127.0.0.1:5000/missing:v1\"".to_owned(), ["The image cannot be pulled", "connection refused"]),
        ("image = \"lab/empty:v3.5.30\"".into(), ["The image is not etcd", "m1"]),
        ("image = \"lab/liar:v3.5.31\"".into(), ["cannot go back", "to 3.4."]),
        ("extra_args = { no-such-flag = 1 }".into(), ["etcd rejects a flag", "no-such-flag"]),
        ("peer_cert_allowed_cn = \"m1,m2\"".into(), ["would reject m3", "peer_cert_allowed_cn"]),
        ("extra_mount {\nsource = \"/nowhere\"\ntarget = \"/x\"\n}".into(), ["A mount has no source", "/nowhere"]),
        (members(&[4]), ["A port is in use", "10.77.0.14:2380"]),
        (members(&[9]), ["m9 on 10.77.0.19", "does not answer"]),
    ] {
        tf.set(&with(&change)).refuses(&phrases);
        tf.set(&with("")).has_no_changes();
        assert_eq!(lab.runs(&THREE), runs, "{change}");
    }

    // These pass every check, and fail only once etcd runs.
    tf.set(&with(&member("m4", 4, "peer_port = 3380\nextra_args = { heartbeat-interval = 5000 }")))
        .refuses(&["m4 did not catch up", "heartbeat"]);
    assert_eq!(
        (tf.roster(1).join(" "), lab.containers(4), lab.runs(&THREE)),
        ("m1 m2 m3".into(), vec![], runs.clone())
    );
    lab.on(4, "mkdir /mnt/failing; mount -t tmpfs -o ro tmpfs /mnt/failing");
    tf.set(&with(&member("m4", 4, "peer_port = 3380\ndata_dir = \"/mnt/failing\"")))
        .refuses(&["m4 did not catch up", "read-only file system"]);
    assert_eq!((tf.roster(1).join(" "), lab.containers(4)), ("m1 m2 m3".into(), vec![]));
    tf.set(&with("extra_args = { heartbeat-interval = 5000 }")).refuses(&[
        "did not serve after its restart",
        "put back as it was",
        "heartbeat",
    ]);
    let after = lab.runs(&THREE);
    assert_eq!(runs.iter().zip(&after).filter(|(before, after)| before != after).count(), 1);
    assert!(runs.iter().zip(&after).all(|(before, after)| before.split('@').next() == after.split('@').next()));
    tf.set(&with("")).has_no_changes();
    load.verify(&tf.credentials(), &THREE);
}

fn a_dead_host_is_replaced_without_it() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], more: &str| cluster(&format!("image = {:?}\n{}{more}", image(1), members(hosts)));
    tf.set(&config(&THREE, "")).apply();
    let (load, runs) = (tf.load(&[1, 2, 3, 4]), lab.runs(&[1, 2]));
    lab.unplug(3);
    load.await_a_write();
    tf.set(&config(&THREE, "extra_args = { snapshot-count = 99 }"))
        .refuses(&["The host 10.77.0.13 cannot be reached", "would cost the quorum"]);
    tf.set(&config(&[1, 2, 4], "")).apply().says(&["1. remove m3", "container and keys were left"]);
    assert_eq!((tf.roster(4).join(" "), lab.runs(&[1, 2])), ("m1 m2 m4".into(), runs));

    // It returns with its old container and data.
    lab.plug(3);
    tf.set(&config(&THREE, "")).apply().says(&["Old data was left in place"]);
    load.verify(&tf.credentials(), &THREE);

    load.allowing_down(2, || [2, 3].map(|host| lab.unplug(host)));
    tf.refuses(&["The cluster has no quorum", "from_member = \"m1\""]);
    tf.run("destroy -auto-approve -refresh=false").exits(1).says(&["Most hosts cannot be reached"]);
    assert_eq!(lab.containers(1), ["etcd-m1"]);
    drop(load);
    lab.plug(2);
    tf.run("destroy -auto-approve -refresh=false").exits(0).says(&["10.77.0.13 cannot be reached", "etcd-m3"]);
    assert!(lab.containers(1).is_empty() && lab.containers(2).is_empty());
}

fn damage_is_mended_in_one_apply() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).apply();
    let (load, cluster_id) = (tf.load(&THREE), tf.cluster()["cluster_id"].clone());
    let mend = |step: &str| {
        tf.apply_only().says(&[step, "1 changed"]);
        tf.has_no_changes();
        assert_eq!((tf.roster(1).join(" "), &tf.cluster()["cluster_id"]), ("m1 m2 m3".into(), &cluster_id));
        assert!(THREE.iter().all(|&host| lab.containers(host) == [format!("etcd-m{host}")]));
    };
    lab.docker(2, "kill etcd-m2");
    mend("1. start m2");
    lab.docker(2, "rm -f etcd-m2");
    mend("start m2 in a new container");
    lab.docker(3, "update --restart=no etcd-m3");
    mend("restart m3");
    lab.docker(3, "rename etcd-m3 other");
    mend("restart m3");

    let runs = lab.runs(&THREE);
    write(lab.path(1, "/etc/flexkube/etcd/m1/server.crt"), "junk");
    lab.on(2, "chmod 644 /etc/flexkube/etcd/m2/peer.key");
    write(lab.path(3, "/etc/flexkube/etcd/m3/ca.crt"), "junk");
    mend("write the certificates of m1");
    assert_eq!((lab.runs(&THREE), lab.on(2, "stat -c %a /etc/flexkube/etcd/m2/peer.key")), (runs, "600".into()));

    lab.on(1, "rm -r /var/lib/etcd/m1.etcd/*; docker kill etcd-m1");
    assert!(lab.on(1, "docker start etcd-m1 2>&1 || true").contains("member/snap"), "a wiped founder must not start");
    mend("remove m1 from the cluster");

    let id = tf.cluster()["members"]["m2"]["id"].as_str().unwrap().to_owned();
    let runs = lab.runs(&THREE);
    tf.etcdctl(1, &format!("member update {id} --peer-urls=https://10.77.0.12:2380,https://10.77.0.12:2390"));
    tf.refuses(&["changed by hand", &format!("etcdctl member update {id} --peer-urls=https://10.77.0.12:2380`")]);
    assert_eq!(lab.runs(&THREE), runs);
    eventually("etcd to remove m2", || {
        tf.credentials().etcdctl(lab.file(""), &tf.credentials().url(3), &format!("member remove {id}")).code == 0
    });
    mend("add m2 at");

    lab.on(
        3,
        "docker kill etcd-m3; head -c 99999 /dev/urandom >/var/lib/etcd/m3.etcd/member/snap/db; docker start etcd-m3",
    );
    eventually("a crash loop", || lab.docker(3, "inspect -f {{.RestartCount}} etcd-m3").parse::<u32>().unwrap() > 3);
    mend("m3");

    load.allowing_down(3, || THREE.iter().for_each(|&host| drop(lab.docker(host, &format!("kill etcd-m{host}")))));
    THREE.iter().for_each(|&host| lab.power_off(host));
    lab.boot(&THREE);
    mend("3. start m3");
    load.verify(&tf.credentials(), &THREE);
}

fn a_space_alarm_is_cleared_and_strangers_are_left_alone() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], quota: u32| {
        cluster(&format!("{}extra_args = {{ quota-backend-bytes = {quota} }}", members(hosts)))
    };
    tf.set(&config(&THREE, 1 << 20)).apply();
    let credentials = tf.credentials();
    eventually("the alarm", || {
        credentials.etcdctl(lab.file(""), &credentials.url(1), &format!("put big {}", "x".repeat(100_000))).code != 0
    });
    // A disk that has failed does not hold up its member's replacement either.
    lab.on(3, "mount --bind -o ro /etc/flexkube /etc/flexkube");
    tf.set(&config(&[1, 2, 4], 1 << 20)).apply().says(&["raised the alarm NOSPACE", "Cannot clean up after m3"]);
    tf.set(&config(&[1, 2, 4], 64 << 20)).apply().says(&["clear the space alarm"]);
    tf.etcdctl(4, "put a b");
    tf.set(&config(&[1, 2, 4], 1 << 16)).refuses(&["would have a quota of 65536 bytes"]);
    tf.set(&config(&[1, 2, 4], 64 << 20));

    eventually("etcd to add a stranger", || {
        credentials
            .etcdctl(lab.file(""), &credentials.url(1), "member add x --learner --peer-urls=https://10.77.0.13:9380")
            .code
            == 0
    });
    tf.has_no_changes().says(&["https://10.77.0.13:9380 is not managed here"]);
    tf.set(&config(&[1, 2, 3], 64 << 20)).refuses(&["which we do not manage, is a learner"]);
    assert_eq!(tf.roster(1), ["?", "m1", "m2", "m4"]);
}

fn a_killed_apply_is_finished_or_undone() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |hosts: &[usize], count: u32| {
        cluster(&format!("{}extra_args = {{ snapshot-count = {count} }}", members(hosts)))
    };
    tf.set(&config(&THREE, 1000)).apply();
    let load = tf.load(&[1, 2, 3, 4]);
    let settles_on = |hosts: &[usize]| {
        tf.apply_only();
        tf.has_no_changes();
        assert_eq!(tf.roster(hosts[0]), hosts.iter().map(|host| format!("m{host}")).collect::<Vec<_>>());
        assert!((1..=4).all(|host| lab.containers(host).len() == usize::from(hosts.contains(&host))));
    };
    // The joiner is in no state and no configuration: only the hosts' record knows of it.
    tf.set(&config(&[1, 2, 4], 1000)).apply_until(&["start m4", "/start took"]).kill();
    tf.set(&config(&THREE, 1000));
    settles_on(&THREE);
    tf.set(&config(&[1, 2, 4], 1000)).apply_until(&["remove the container and keys of m3", "DELETE "]).kill();
    settles_on(&[1, 2, 4]);

    tf.set(&config(&[1, 2, 4], 2000))
        .apply_until(&["restart m", "/stop took"])
        .interrupt()
        .exits(1)
        .says(&["Interrupted"]);
    assert_eq!(tf.cluster()["extra_args"]["snapshot-count"], "1000");
    assert!(tf.cluster()["members"].as_object().unwrap().values().all(|member| member["status"] == "healthy"));
    tf.apply_until(&["restart m", "/rename took"]).kill();
    settles_on(&[1, 2, 4]);
    load.verify(&tf.credentials(), &[1, 2, 4]);
}

fn a_killed_create_is_finished() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&THREE))).kill_at("start m3");
    let running = tf.apply_until(&["start m3", "/start took", "/start took", "/start took"]);
    eventually("a founder's data", || lab.path(1, "/var/lib/etcd/m1.etcd/member/wal").exists());
    running.kill();
    tf.set(&cluster(&members(&[1, 2, 4]))).apply_only();
    assert_eq!((tf.roster(4).join(" "), lab.containers(3)), ("m1 m2 m4".into(), vec![]));

    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    tf.apply();
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    tf.refuses(&["Another cluster runs on these hosts"]);

    let failing = lab.workspace("failing");
    failing
        .set(&cluster(&member("x", 3, "extra_args = { no-such-flag = 1 }")))
        .refuses(&["x does not serve", "no-such-flag"]);
    assert!(lab.containers(3).is_empty() && failing.state()["resources"] == serde_json::json!([]));

    // The name changes, and the ports do not.
    let running = failing.set(&cluster(&member("x", 3, ""))).apply_until(&["start x", "/start took"]);
    eventually("its data", || lab.path(3, "/var/lib/etcd/x.etcd/member/wal").exists());
    running.kill();
    failing.set(&cluster(&member("y", 3, ""))).apply();
    assert_eq!(lab.containers(3), ["etcd-y"]);
}

fn applies_take_turns() {
    let lab = Lab::new(3);
    let (first, second) = (lab.terraform(), lab.workspace("second"));
    let config = |count: u32| cluster(&format!("{}extra_args = {{ snapshot-count = {count} }}", members(&THREE)));
    first.set(&config(1000)).apply();
    std::fs::copy(first.directory.join("terraform.tfstate"), second.directory.join("terraform.tfstate")).unwrap();
    let load = first.load(&THREE);
    let mark = lab.mark();
    // The second has chosen its first step, and goes for its turn while the first is in the middle of a restart.
    let mut waiting = second.set(&config(3000)).apply_until(&["Do(["]);
    let rolling = first.set(&config(2000)).apply_until(&["restart m", "/stop took"]);
    waiting.thaw();
    rolling.resume().exits(0);
    waiting.resume().exits(0);
    second.has_no_changes();
    let mut started = lab.started_since(mark);
    started.chunks_mut(3).for_each(<[_]>::sort);
    assert_eq!(started, ["m1", "m2", "m3", "m1", "m2", "m3"]);
    assert!(
        THREE.iter().all(|&host| lab.docker(host, &format!("inspect etcd-m{host}")).contains("--snapshot-count=3000"))
    );
    load.verify(&first.credentials(), &THREE);
}

fn members_can_be_resources_of_their_own() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |version, apart: &[usize]| {
        let each: String = apart.iter().map(|&host| format!("m{host} = {:?}\n", ip(host))).collect();
        cluster(&format!("image = {:?}\n{}", image(version), members(&[1])))
            + &format!(
                "resource \"flexkube_etcd_member\" \"more\" {{\nfor_each = {{\n{each}}}\ncluster = flexkube_etcd_cluster.main.access\nname = each.key\npeer_address = each.value\n}}"
            )
    };
    tf.set(&config(1, &[2, 3])).apply().never_says("not managed here");
    assert_eq!(tf.roster(3), ["m1", "m2", "m3"]);
    let load = tf.load(&[1, 2, 3, 4]);
    tf.set(&config(2, &[2, 3])).apply();
    assert!(lab.docker(3, "ps").contains(&image(2)));

    lab.on(2, "docker rm -f etcd-m2; rm -r /var/lib/etcd");
    tf.apply().says(&["Steps for the member m2", "1 changed"]).never_says("main will be updated");
    // The cluster's own resource comes first, and cannot have a quorum without these.
    load.allowing_down(2, || [2, 3].map(|host| lab.docker(host, &format!("rm -f etcd-m{host}"))));
    tf.apply_only().says(&["which their own resources start"]);
    // Created before its former self is destroyed.
    let renamed =
        config(2, &[2, 3]).replace("\"more\" {", "\"renamed\" {\nlifecycle {\ncreate_before_destroy = true\n}");
    tf.set(&renamed).apply();
    assert_eq!(tf.roster(1), ["m1", "m2", "m3"]);
    tf.run("state mv flexkube_etcd_member.renamed flexkube_etcd_member.more").exits(0);

    tf.set(&config(2, &[2, 3, 4])).kill_at("promote m4");
    tf.set(&config(2, &[3])).apply();
    assert_eq!((tf.roster(1).join(" "), lab.containers(2), lab.containers(4)), ("m1 m3".into(), vec![], vec![]));

    let runs = lab.runs(&[1, 3]);
    tf.run("state rm flexkube_etcd_member.more").exits(0);
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{}\n}}", crate::lab::terraform::SSH));
    tf.run("import flexkube_etcd_member.more[\"m3\"] 10.77.0.11#m3").exits(0);
    tf.apply();
    assert_eq!(lab.runs(&[1, 3]), runs);
    load.verify(&tf.credentials(), &[1, 3]);
    tf.destroy();
    assert!((1..=4).all(|host| lab.containers(host).is_empty()));
}

fn the_last_member_to_get_its_quota_clears_the_alarm() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |quota: u32| {
        cluster(&format!("{}extra_args = {{ quota-backend-bytes = {quota} }}", members(&[1]))) + &member_resource(2)
    };
    tf.set(&config(1 << 20)).apply_only();
    let (login, put) = (tf.credentials(), format!("put big {}", "x".repeat(100_000)));
    eventually("the alarm", || login.etcdctl(lab.file(""), &login.url(1), &put).text.contains("space exceeded"));
    tf.set(&config(64 << 20)).apply_only();
    let log = tf.log();
    assert!(log.rfind("restart m2").unwrap() < log.find("clear the space alarm").unwrap(), "{log}");
    tf.etcdctl(2, "put a b");
}

fn versions_are_checked_also_when_no_member_answers() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |version, more: &str| cluster(&format!("image = {:?}\n{}{more}", image(version), members(&[1])));
    tf.set(&config(0, &(members(&[2]) + "peer_cert_allowed_cn = \"m1,m2\""))).refuses(&["takes only one name"]);
    tf.set(&config(1, "")).apply_only();
    lab.docker(1, "rm -f etcd-m1");
    tf.set(&config(0, "")).refuses(&["cannot go back"]);
    tf.set(&config(2, "")).apply();

    // A host that is needed is waited for until the time limit.
    let patient = member("m9", 9, "host {\nssh {\nretry_timeout = \"1h\"\n}\n}");
    tf.set(&config(2, &(patient + "timeouts {\nupdate = \"1s\"\n}"))).refuses(&["The time limit has passed"]);
}

fn purging_spares_a_successor_on_the_same_machine() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    lab.on(1, "ip addr add 10.77.0.19/24 dev eth0");
    let config = |name: &str, host| {
        let moving = member(name, host, "data_dir = \"/var/lib/store\"");
        let staying = member("m2", 2, "listen_address = \"0.0.0.0\"");
        cluster(&format!("purge_data = true\nextra_sans = [\"10.77.0.11\"]\n{moving}{staying}"))
    };
    tf.set(&config("old", 1)).apply_only();
    // Nor does a join that fails take along what it found there.
    let kept = lab.path(2, "/var/lib/etcd/m3.etcd/member/snap/db");
    write(&kept, "an earlier cluster's");
    let failing = member("m3", 2, "client_port = 3379\npeer_port = 3380\nextra_args = { heartbeat-interval = 5000 }");
    tf.set(&config("old", 1).replacen("member {", &(failing + "member {"), 1)).refuses(&["m3 did not catch up"]);
    assert!(kept.exists());
    let load = tf.load(&[2]);
    tf.set(&config("new", 9)).apply();
    lab.docker(1, "restart -t 0 etcd-new");
    lab.on(2, "</dev/tcp/127.0.0.1/2379");
    load.await_a_write();
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[2]);
}

fn member_resources_outlive_their_cluster_and_its_host() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |own: &str, apart: &[usize]| {
        cluster(own)
            + &format!(
                "resource \"flexkube_etcd_member\" \"more\" {{\ncount = {}\ncluster = flexkube_etcd_cluster.main.access\n\
                 name = \"m${{{apart:?}[count.index]}}\"\npeer_address = \"10.77.0.1${{{apart:?}[count.index]}}\"\n}}",
                apart.len()
            )
    };
    tf.set(&config(&members(&[1]), &[2, 3])).apply_only();
    tf.etcdctl(1, "put kept yes");
    // The cluster's state is older than the member resources, so it finds them only by sharing a host with one.
    let lose = |host| lab.on(host, "kill $(cat /run/sshd.pid); docker rm -f $(docker ps -aq)");
    let own = member("own", 2, "client_port = 3379\npeer_port = 3380");
    lose(1);
    tf.set(&config(&own, &[2, 3])).apply_only();
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(0).says(&["resumed earlier data"]);
    // Each resource takes on the member of the next.
    tf.set(&config(&own, &[3, 4])).run("apply -auto-approve -parallelism=1").exits(0);
    assert_eq!(tf.roster(3), ["m3", "m4", "own"]);

    // Now the state knows of m3.
    lose(2);
    lab.on(1, "/usr/sbin/sshd -f /run/lab/sshd_config");
    tf.set(&config(&member("new", 1, ""), &[3, 4])).apply();
    assert_eq!(
        (tf.roster(1).join(" "), tf.etcdctl(1, "get kept --print-value-only")),
        ("m3 m4 new".into(), "yes".into())
    );
}
