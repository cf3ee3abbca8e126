//! What release 1.0.0 left in a state and on hosts, under the provider as it is now.

mod templates;

use crate::lab::load::Credentials;
use crate::lab::terraform::{Terraform, member};
use crate::lab::{Lab, eventually, image, ip, run, write};
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, SystemTime};
use templates::Templates;

crate::tests![
    a_cluster_of_the_first_release_has_an_empty_plan_and_no_restart,
    a_cluster_of_the_first_release_rolls_and_grows,
    a_killed_create_of_containers_by_the_first_release_is_finished,
];

const THREE: [usize; 3] = [1, 2, 3];

/// The recorded hashes cover the image's name, so this name stands for whichever etcd 3.5 the lab has.
const RECORDED_IMAGE: &str = "lab/recorded:v3.5.16";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn write_files(lab: &Lab, host: usize, files: &Value) {
    for (path, file) in files.as_object().unwrap() {
        let path = lab.path(host, path);
        write(&path, text(&file["content"]));
        let mode = u32::from_str_radix(text(&file["mode"]), 8).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        if let Some(seconds) = file["modified"].as_u64() {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            std::fs::File::open(&path).unwrap().set_modified(time).unwrap();
        }
    }
}

/// Gives the new container's ID.
fn start_container(lab: &Lab, host: usize, container: &Value) -> String {
    lab.docker(host, &format!("tag {} {RECORDED_IMAGE}", image(1)));
    let list = |field: &str| container[field].as_array().unwrap();
    let mut command = Command::new("docker");
    command.args(["-H", &lab.docker_host(host), "run", "--detach", "--name", text(&container["name"])]);
    command.args(list("options").iter().map(text));
    for mount in list("mounts") {
        let (source, target) = (text(&mount["source"]), text(&mount["target"]));
        lab.on(host, &format!("install -d -m 700 {source}"));
        command.arg(format!("--mount=type=bind,source={source},target={target},readonly={}", mount["readonly"]));
    }
    for (name, value) in container["labels"].as_object().unwrap() {
        command.arg(format!("--label={name}={}", text(value)));
    }
    run(command.arg(text(&container["image"])).args(list("args").iter().map(text)))
}

/// Brings the recorded cluster up on hosts 1 to 3 without the provider, and gives its workspace and configuration.
fn start_recorded_cluster(lab: &Lab) -> (Terraform, String) {
    let (tf, mut templates) = (lab.terraform(), Templates::new(lab, "cluster"));
    let (files, containers) = (templates.json("files.json"), templates.json("containers.json"));
    let root = Credentials {
        ca: templates.value("cert:ca"),
        certificate: templates.value("cert:root"),
        key: templates.value("key:root"),
    };
    let etcdctl = |host: usize, arguments: &str| {
        let mut output = String::new();
        eventually(&format!("etcdctl {arguments}"), || {
            let said = root.etcdctl(lab.file(""), &root.url(host), arguments);
            output = said.text;
            said.code == 0
        });
        output
    };
    for host in THREE {
        let name = format!("m{host}");
        // The first two get their recorded IDs from their flags. The third joined later, and etcd picks its ID.
        if host == 3 {
            let added = etcdctl(1, &format!("member add {name} --peer-urls=https://{}:2380 -w json", ip(host)));
            let added: Value = serde_json::from_str(added.lines().next().unwrap()).unwrap();
            let id = added["member"]["ID"].as_u64().unwrap();
            templates.set("member-id:m3", id);
            templates.set("member-id-hex:m3", format!("{id:x}"));
        }
        write_files(lab, host, &files[&name]);
        templates.set(&format!("container-id:{name}"), start_container(lab, host, &containers[&name]));
    }
    for arguments in [
        "user add root --no-password",
        "role add root",
        "user grant-role root root",
        "user add app --no-password",
        "role add app",
        "role grant-permission app readwrite /app/ --prefix",
        "user grant-role app app",
        "auth enable",
    ] {
        etcdctl(1, arguments);
    }
    THREE.iter().for_each(|&host| drop(etcdctl(host, "endpoint health")));
    write(tf.directory.join("terraform.tfstate"), templates.text("state.json"));
    let config = templates.text("main.tf");
    tf.set(&config);
    (tf, config)
}

fn a_cluster_of_the_first_release_has_an_empty_plan_and_no_restart() {
    let lab = Lab::new(3);
    let (tf, _) = start_recorded_cluster(&lab);
    let list = "find /etc/flexkube -type f -printf '%m %T@ ' -exec sha256sum {} \\; | sort";
    let files = || THREE.map(|host| lab.on(host, list));
    let (runs, files_before, members) = (lab.runs(&THREE), files(), tf.cluster()["members"].clone());

    // The first release lacked some sensitive attributes. Without a refresh, Terraform plans an update only to mark them.
    let plan = tf.shell("terraform plan -refresh=false -out plan >/dev/null; terraform show -json plan");
    let plan: Value = serde_json::from_str(&plan).unwrap();
    for change in plan["resource_changes"].as_array().unwrap() {
        assert_eq!(change["change"]["before"], change["change"]["after"]);
    }
    tf.has_no_changes();
    // This saves the state as the provider writes it now, and plans from that too.
    tf.apply();

    assert_eq!(lab.runs(&THREE), runs);
    assert_eq!(files(), files_before);
    // A plan is also empty when the hosts cannot be reached, so the refresh must have found every member.
    for name in ["m1", "m2"] {
        let found = &tf.cluster()["members"][name];
        assert_eq!((text(&found["status"]), &found["id"]), ("healthy", &members[name]["id"]));
    }
    assert_eq!(tf.resource("flexkube_etcd_member.m3")["status"], "healthy");
}

fn a_cluster_of_the_first_release_rolls_and_grows() {
    let lab = Lab::new(4);
    let (tf, config) = start_recorded_cluster(&lab);
    let (load, members) = (tf.load(&[1, 2, 3, 4]), tf.etcdctl(1, "member list"));

    let config = config.replace(RECORDED_IMAGE, &image(2));
    tf.set(&config).apply();
    for host in THREE {
        assert_eq!(lab.docker(host, &format!("inspect -f {{{{.Config.Image}}}} etcd-m{host}")), image(2));
    }
    // A member that had not been restarted on its own data would have joined anew, with another ID.
    assert_eq!(tf.etcdctl(1, "member list"), members);

    let runs = lab.runs(&THREE);
    tf.set(&config.replacen("member {", &(member("m4", 4, "") + "member {"), 1)).apply();
    assert_eq!(tf.member_names(4), ["m1", "m2", "m3", "m4"]);
    assert_eq!(lab.runs(&THREE), runs);
    load.verify(&tf.credentials(), &[1, 2, 3, 4]);
}

/// There is no state, so only the container's labels and the receipt can show that the container is this resource's.
fn a_killed_create_of_containers_by_the_first_release_is_finished() {
    let lab = Lab::new(1);
    let (tf, mut templates) = (lab.terraform(), Templates::new(&lab, "containers"));
    start_container(&lab, 1, &templates.json("container.json"));
    templates.set("directory", tf.directory.canonicalize().unwrap().display());
    write(tf.directory.join(".terraform/flexkube-created-2063dfcce59bbb51fc37"), templates.text("receipt.json"));
    let runs = lab.runs(&[1]);

    tf.set(&templates.text("main.tf")).apply();
    assert_eq!(lab.runs(&[1]), runs);
}
