//! `ssh { config_file }`.

use crate::lab::terraform::{SSH, cluster, member};
use crate::lab::{Lab, ip, write};

crate::tests![a_host_is_reached_as_an_openssh_configuration_says];

fn a_host_is_reached_as_an_openssh_configuration_says() {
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
    lab.terraform().set(&config.replace(SSH, "ssh {\nconfig_file = \"~/.ssh/config\"\n}")).apply();
    assert_eq!(lab.containers(1), ["etcd-m1"]);
}
