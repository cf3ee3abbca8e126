//! The commands for people, and the status data source.

use crate::lab::load::block_on;
use crate::lab::terraform::{SSH, STEADY_LEADER, Said, cluster, members};
use crate::lab::{Daemon, Lab, eventually, image, read, shell, write};
use serde_json::{Value, json};

crate::tests![
    commands_say_what_the_state_lacks,
    the_status_command_and_data_source_report_health,
    a_watch_follows_a_changing_cluster,
];

const THREE: [usize; 3] = [1, 2, 3];

/// A cluster whose state lacks the SSH key.
pub fn with_the_key_in_the_provider(body: &str) -> String {
    format!("provider \"flexkube\" {{\n{SSH}\n}}\n{}", cluster(body).replace(SSH, "ssh {}"))
}

fn commands_say_what_the_state_lacks() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&with_the_key_in_the_provider(&members(&[1]))).apply_only();
    Said::of(&mut tf.cli("status")).exits(1).says(&["No credentials were found"]);
    Said::of(&mut tf.cli("supervise --cluster typo")).exits(1).says(&["has no cluster \"typo\""]);
    let in_colour = ["supervise", "--state-command", "terraform apply no-such-plan"];
    Said::of(tf.tool(crate::lab::provider()).args(in_colour)).exits(1).says(&["no-such-plan"]).never_says("\u{1b}");
    let mut mixed = tf.state();
    let of_go = json!({ "type": "flexkube_etcd_cluster", "name": "go", "instances": [{ "attributes": {} }] });
    mixed["resources"].as_array_mut().unwrap().push(of_go);
    write(tf.directory.join("terraform.tfstate"), mixed.to_string());
    Said::of(&mut tf.cli("status --ssh-key id")).exits(0).says(&["Skipping flexkube_etcd_cluster.go"]);
}

fn the_status_command_and_data_source_report_health() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let status = "data \"flexkube_etcd_status\" \"main\" {\ncluster = flexkube_etcd_cluster.main.access\nwait_timeout = \"2s\"\n}";
    let check = format!(
        "check \"etcd\" {{\n{status}\nassert {{\ncondition = data.flexkube_etcd_status.main.healthy\nerror_message = \"etcd is unwell\"\n}}\n}}\n"
    );
    tf.set(&(cluster(&(members(&THREE) + STEADY_LEADER)) + &check)).apply_only().never_says("etcd is unwell");
    let (seen, leader) = (tf.resource("flexkube_etcd_status.main"), format!("m{}", tf.leader(&THREE)));
    assert_eq!(
        (&seen["leader"], &seen["failures_tolerated"], &seen["alarms"], &seen["members"]["m2"]["status"]),
        (&json!(leader), &json!(1), &json!([]), &json!("healthy"))
    );
    Said::of(&mut tf.cli("status")).exits(0).says(&[
        &format!("{leader} 10.77.0.1{} healthy leader", &leader[1..]),
        "364",
        "is healthy",
    ]);

    lab.docker(2, "kill etcd-m2");
    let state = format!("cat '{}'", tf.directory.join("terraform.tfstate").display());
    let report: Value = serde_json::from_str(
        &Said::of(tf.tool(crate::lab::provider()).args(["status", "--json", "--state-command", &state])).exits(1).text,
    )
    .unwrap();
    assert_eq!((&report["healthy"], &report["members"][1]["status"]), (&json!(false), &json!("stopped")));
    tf.run("apply -refresh-only -auto-approve").exits(0).says(&["etcd is unwell"]);
}

fn a_watch_follows_a_changing_cluster() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let config = |version| cluster(&format!("image = {:?}\n{}", image(version), members(&THREE)));
    tf.set(&config(1)).apply_only();
    let watch = Daemon::start(&tf.cli("watch load/"), &lab.file("watch"));
    eventually("the watch", || read(lab.file("watch")).contains("Watching from revision 2"));
    let _quiet = Daemon::start(&tf.cli("watch quiet/"), &lab.file("quiet"));
    let (mut load, credentials) = (tf.load(&THREE), tf.credentials());
    tf.set(&config(2)).apply_only();
    load.end();
    let last = block_on(async {
        let mut client = credentials.connect(&credentials.url(1)).await.unwrap();
        client.put(b"load/\xff".to_vec(), b"\xfe\x00".to_vec(), None).await.unwrap();
        client.delete(b"load/\xff".to_vec(), None).await.unwrap().header().unwrap().revision()
    });
    let events = || {
        read(lab.file("watch")).lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect::<Vec<_>>()
    };
    eventually("the last event", || events().iter().any(|event| event["revision"] == last));
    assert_eq!(
        events().iter().map(|event| event["revision"].as_i64().unwrap()).take(last as usize - 1).collect::<Vec<_>>(),
        (2..=last).collect::<Vec<_>>()
    );
    assert!(
        events().iter().any(|event| event["key_base64"] == "bG9hZC//" && event["value_base64"] == "/gA=")
            && read(lab.file("watch")).contains("Reconnecting")
    );
    tf.etcdctl(1, &format!("compact {last}"));
    Said::of(&mut tf.cli("watch --revision 2 load/")).exits(1).says(&["the watch fell behind a compaction"]);

    // A watch that has had no event has still kept up, and is not overtaken when it must reconnect.
    drop(watch);
    let answers = || {
        let of = |host| {
            let metrics = format!(
                "curl -s --noproxy '*' --cacert cacert --cert cert --key key {}/metrics",
                credentials.url(host)
            );
            let count = "awk '/^grpc_server_msg_sent_total.*\"etcdserverpb.Watch\"/ { print $2 }'";
            shell(&format!("cd '{}'; {metrics} | {count}", tf.directory.display())).parse::<u32>().unwrap()
        };
        THREE.map(of).iter().sum::<u32>()
    };
    let before = answers();
    eventually("word of progress", || answers() >= before + 2);
    THREE.iter().for_each(|&host| drop(lab.docker(host, &format!("restart -t 0 etcd-m{host}"))));
    eventually("a write", || credentials.etcdctl(lab.file(""), &credentials.url(1), "put quiet/a b").code == 0);
    eventually("its event", || read(lab.file("quiet")).contains("quiet/a"));
}
