//! The tasks of the README and the guides, done with the very examples that those pages show.

use crate::access::with_agent;
use crate::lab::terraform::{STEADY_LEADER, Said, Terraform, cluster, members};
use crate::lab::{Daemon, Lab, PROJECT, etcd_tool, eventually, ip, provider, read, write};
use crate::runbook::{example, first_cluster, in_lab, runbook};
use std::path::Path;
use std::process::Command;

crate::tests![
    a_newcomer_writes_a_key_and_recovers_a_lost_state,
    the_readme_shows_a_real_plan_and_a_real_doctor,
    a_client_is_kept_to_its_own_keys,
    a_full_database_takes_writes_again,
    the_hosts_are_patched_under_load,
    a_mistaken_deletion_is_undone,
    some_keys_are_copied_back_and_later_writes_stay,
    a_backup_is_encrypted_and_checked,
];

const THREE: [usize; 3] = [1, 2, 3];

fn follow(tf: &Terraform, heading: &str) -> Said {
    Said::of(&mut in_shell(tf, &example(heading, "shell")))
}

/// A shell example, with the lab's addresses and programs.
fn in_shell(tf: &Terraform, example: &str) -> Command {
    let etcdctl = etcd_tool("etcdctl");
    let etcd_tools = Path::new(etcdctl.get_program()).parent().unwrap().display();
    let script = format!(
        "mkdir -p bin; ln -sf '{}' bin/terraform-provider-flexkube; PATH=$PWD/bin:'{etcd_tools}':$PATH\n{}",
        provider(),
        example.replace("10.0.0.", "10.77.0.1")
    );
    let mut command = tf.tool("bash");
    command.args(["-ec", &script]).env("TF_CLI_ARGS", "-no-color");
    command
}

fn a_newcomer_writes_a_key_and_recovers_a_lost_state() {
    let lab = Lab::with_systemd(3);
    let ((_agent, tf), (mirror, _)) = (with_agent(&lab, &["id".into()]), crate::systemd_access::mirror());
    let tf = tf.with_env("FLEXKUBE_ETCD_MIRROR", mirror);
    std::fs::remove_file(tf.directory.join("versions.tf")).unwrap();
    tf.set(&runbook("Create a cluster").replace("10.0.0.", "10.77.0.1")).apply_only();
    follow(&tf, "Write a key").exits(0).says(&["OK greeting hello", "is healthy"]);
    assert_eq!(lab.unit_property(2, "etcd-etcd-0001", "ActiveState"), "active");

    let mark = lab.mark();
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    follow(&tf, "Recover a lost state").exits(0);
    tf.apply();
    follow(&tf, "Write a key").exits(0);
    assert!(lab.stopped_since(mark).is_empty());
}

/// The README's text block that starts so, as it would be on the lab's hosts.
fn readme_output(start: &str) -> Vec<String> {
    let readme = read(format!("{PROJECT}/README.md"));
    let block = readme.split("```text\n").find(|block| block.starts_with(start)).expect(start);
    let lines = block.split("```").next().unwrap().lines().filter(|line| !line.starts_with('$'));
    lines.map(|line| line.replace("10.0.0.", "10.77.0.1").split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn the_readme_shows_a_real_plan_and_a_real_doctor() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = first_cluster().replace("size ", &format!("{STEADY_LEADER}size "));
    tf.set(&config).apply_only();
    let first = tf.cluster()["members"]["etcd-0000"]["id"].as_str().unwrap().to_owned();
    tf.etcdctl(tf.leader(&THREE), &format!("move-leader {first}"));
    let shows =
        |said: Said, start| drop(said.says(&readme_output(start).iter().map(String::as_str).collect::<Vec<_>>()));
    shows(tf.set(&config.replace(&ip(3), &ip(4))).has_changes(), "$ terraform plan");

    // Open connections stay, so the member goes on serving.
    lab.on(
        3,
        "nft 'table inet lab { chain in { type filter hook input priority 0; tcp dport 2380 tcp flags syn drop; }; }'",
    );
    shows(Said::of(&mut tf.cli("doctor")).exits(1), "$ terraform-provider-flexkube doctor");
}

fn a_client_is_kept_to_its_own_keys() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    follow(&tf, "Connecting clients").exits(0);
    tf.set(&in_lab(&(runbook("Connecting clients") + &runbook("Limit a client to its own keys")))).apply();
    let connect = example("Connect with etcdctl", "shell");
    Said::of(&mut in_shell(&tf, &connect)).exits(0);
    assert_eq!(tf.value(2, "/app/greeting"), "hello");
    Said::of(&mut in_shell(&tf, &connect.replace("/app/", "/other/"))).exits(1).says(&["permission denied"]);
}

fn a_full_database_takes_writes_again() {
    let lab = Lab::new(3);
    let tf = crate::space::full_cluster(&lab);
    follow(&tf, "The cluster is slow").exits(1).says(&["[alarm]"]);
    follow(&tf, "The database is full").exits(0);
    assert_eq!(tf.etcdctl(2, "put new value"), "OK");
}

fn the_hosts_are_patched_under_load() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&first_cluster()).apply_only();
    write(tf.directory.join("patch-and-reboot"), "#!/bin/bash\n! (: </dev/tcp/$1/2379) && echo $1 >>patched");
    tf.shell("chmod +x patch-and-reboot");
    let load = tf.load(&THREE);
    follow(&tf, "Patch the hosts").exits(0);
    assert_eq!(tf.shell("cat patched"), THREE.map(ip).join("\n"));
    load.verify(&tf.credentials(), &THREE);
}

fn a_mistaken_deletion_is_undone() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&first_cluster()).apply_only();
    tf.change(&["put app/a kept", "del --prefix app/"]);
    follow(&tf, "Undo a mistaken deletion").exits(0).says(&["the revisions 1 to 3"]);
    tf.set(&in_lab(&runbook("Undo a mistaken deletion")).replace("81233", "2")).apply();
    assert_eq!(tf.value(3, "app/a"), "kept");
}

fn some_keys_are_copied_back_and_later_writes_stay() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let main = first_cluster().replace("size ", "auth_enabled = true\nsize ");
    tf.set(&main).apply_only();
    tf.change(&["put app/a kept", "put other old", "del --prefix app/", "put other new"]);
    follow(&tf, "Undo a mistaken deletion").exits(0);
    let scratch = runbook("Get back only some keys").replace("\"scratch\" {", "\"main\" {").replace("81233", "3");
    let scratch = in_lab(&scratch).replace("\"main\" {", "\"scratch\" {");
    let mark = lab.mark();
    tf.set(&(main + &scratch)).apply_only();

    let copy = example("Get back only some keys", "shell").replace("etcdctl make", "exec etcdctl make");
    let _mirror = Daemon::start(&in_shell(&tf, &copy), &lab.file("mirror.log"));
    eventually("the copied key", || tf.value(3, "app/a") == "kept");
    assert_eq!(tf.value(3, "other"), "new");
    assert!(lab.stopped_since(mark).is_empty());
}

fn a_backup_is_encrypted_and_checked() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    follow(&tf, "Encrypt backups").exits(0).says(&["snapshot of etcd 3.5"]);
}
