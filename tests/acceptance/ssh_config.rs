//! `ssh { config_file }`.

use crate::lab::terraform::{SSH, Said, cluster, member};
use crate::lab::{Lab, ip, write};

crate::tests![
    a_host_is_reached_as_an_openssh_configuration_says,
    a_command_can_read_the_same_file_as_the_provider_block
];

/// Gives a configuration whose member has the address `database`, which only `~/.ssh/config` explains.
fn host_behind_a_gate() -> (Lab, String) {
    let lab = Lab::new(2);
    lab.on(1, "useradd --groups docker --password '*' ops");
    // Only the jump host may log in, and only as ops.
    lab.configure_sshd(1, &format!("Port 2222\nAllowUsers ops@{}\n", ip(2)));
    let home = lab.file("home");
    write(
        home.join(".ssh/config"),
        format!("Include hosts/*.conf\nHost *\n  IdentityFile {}\n", lab.file("id").display()),
    );
    write(
        home.join(".ssh/hosts/lab.conf"),
        format!(
            "Host database\n  HostName {}\n  Port 2222\n  User ops\n  ProxyJump gate\nHost gate\n  HostName {}\n  User root\n",
            ip(1),
            ip(2)
        ),
    );
    let config = cluster(&member("m1", 1, "host {\nssh {\naddress = \"database\"\n}\n}"));
    (lab, config)
}

const FROM_FILE: &str = "ssh {\nconfig_file = \"~/.ssh/config\"\n}";

fn a_host_is_reached_as_an_openssh_configuration_says() {
    let (lab, config) = host_behind_a_gate();
    lab.terraform().set(&config.replace(SSH, FROM_FILE)).apply();
    assert_eq!(lab.containers(1), ["etcd-m1"]);
}

fn a_command_can_read_the_same_file_as_the_provider_block() {
    let (lab, config) = host_behind_a_gate();
    let tf = lab.terraform();
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{FROM_FILE}\n}}"));
    tf.set(&config.replace(SSH, "")).apply_only();
    Said::of(&mut tf.cli("status --ssh-config-file ~/.ssh/config")).exits(0);
}
