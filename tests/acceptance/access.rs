//! Every way to log in to a host, and to a registry.

use crate::lab::terraform::{Terraform, members};
use crate::lab::{Daemon, Lab, eventually, image, read, run, shell, write};
use std::process::Command;

crate::tests![
    every_way_to_log_in_works,
    host_keys_are_checked_before_any_secret_is_sent,
    one_connection_crosses_the_bastion,
    images_are_pulled_with_a_login
];

fn config(hosts: &[usize], ssh: &str) -> String {
    format!(
        "resource \"flexkube_etcd_cluster\" \"main\" {{\nimage = {:?}\nssh {{\nretry_timeout = \"1s\"\n{ssh}\n}}\n{}}}",
        image(2),
        members(hosts)
    )
}

/// The apply and the refresh after it must both have got in.
#[track_caller]
fn logs_in(tf: &Terraform, ssh: &str) {
    tf.set(&config(&[1], ssh)).apply_only();
    tf.has_no_changes().never_says("cannot be reached");
}

fn every_way_to_log_in_works() {
    let lab = Lab::new(1);
    let (tf, mut runs) = (lab.terraform(), None);
    let authorize = |name: &str| write(lab.home(1).join("authorized_keys"), read(lab.file(&format!("{name}.pub"))));
    for (name, options) in [
        ("a", "-t rsa -b 2048"),
        ("b", "-t rsa -b 2048 -m PEM"),
        ("c", "-t ecdsa"),
        ("d", "-t ecdsa -b 384 -m PEM"),
        ("e", "-t ecdsa -m PKCS8"),
        ("f", "-t ed25519"),
    ] {
        lab.keygen(name, options);
        authorize(name);
        logs_in(&tf, &format!("private_key = file(\"../{name}\")"));
        runs.get_or_insert_with(|| lab.runs(&[1]));
    }
    for (name, format) in [("f", ""), ("b", "-m PEM")] {
        shell(&format!("ssh-keygen -q -p -a 2 -N 'open sesame' {format} -f '{}'", lab.file(name).display()));
        authorize(name);
        tf.set(&config(&[1], &format!("private_key = file(\"../{name}\")\nprivate_key_passphrase = \"wrong\"")))
            .refuses(&["does not unlock"]);
        logs_in(&tf, &format!("private_key = file(\"../{name}\")\nprivate_key_passphrase = \"open sesame\""));
    }

    let ca = lab.keygen("h1/user_ca", "-t ed25519");
    lab.configure_sshd(1, "TrustedUserCAKeys /run/lab/user_ca.pub");
    for name in ["a", "c"] {
        shell(&format!("ssh-keygen -q -s '{}' -I test -n root '{}.pub'", ca.display(), lab.file(name).display()));
        logs_in(&tf, &format!("private_key = file(\"../{name}\")\ncertificate = file(\"../{name}-cert.pub\")"));
    }

    let socket = lab.file("agent");
    let _agent = Daemon::start(Command::new("ssh-agent").args(["-D", "-a"]).arg(&socket), &lab.file("agent.log"));
    eventually("the agent", || socket.exists());
    run(Command::new("ssh-add").args(["d", "e"].map(|name| lab.file(name))).env("SSH_AUTH_SOCK", &socket));
    authorize("e");
    logs_in(&tf.clone().with_env("SSH_AUTH_SOCK", socket.display()), "");

    lab.on(1, "useradd -M ops; echo ops:s3cret | chpasswd");
    let ops = "user = \"ops\"\npassword = \"s3cret\"";
    tf.set(&config(&[1], ops))
        .run("apply -auto-approve -refresh=false")
        .exits(1)
        .says(&["is in the docker group"])
        .never_says("s3cret");
    lab.on(1, "usermod -aG docker ops");
    logs_in(&tf, ops);
    let failures = || read(lab.home(1).join("sshd.log")).matches("Failed password").count();
    tf.set(&config(&[1], "user = \"ops\"\npassword = \"guess\"").replace("\"1s\"", "\"60s\""))
        .refuses(&["refused the user ops with the password"]);
    assert_eq!(failures(), 1);
    lab.configure_sshd(1, "PasswordAuthentication no\nKbdInteractiveAuthentication yes");
    logs_in(&tf, ops);
    assert!(read(lab.home(1).join("sshd.log")).contains("Accepted keyboard-interactive"));

    lab.configure_sshd(1, "AllowStreamLocalForwarding no\nKbdInteractiveAuthentication yes");
    tf.refuses(&["No host of the cluster can be reached", "AllowStreamLocalForwarding"]);
    assert_eq!(Some(lab.runs(&[1])), runs);
}

fn host_keys_are_checked_before_any_secret_is_sent() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let with = |more: &str| format!("private_key = file(\"id\")\n{more}");
    tf.set(&config(&[1], &with("host_key_check = \"strict\"")))
        .refuses(&["is not one in host_key or known_hosts_file"]);
    logs_in(&tf, &with(""));

    std::fs::remove_file(lab.home(1).join("host_key")).unwrap();
    lab.keygen("h1/host_key", "-t ed25519");
    lab.keygen("h1/rsa_key", "-t rsa -b 2048");
    lab.configure_sshd(1, "HostKey /run/lab/rsa_key\nPort 22\nPort 2222");
    let logins = lab.logins(&[1]);
    tf.refuses(&["is not one in the state", "was rebuilt", "host_key = \"10.77.0.11 ssh-ed25519 "]);
    tf.set(&config(&[1], &with("host_key = file(\"../id.pub\")"))).refuses(&["is not one in host_key"]);
    assert_eq!(lab.logins(&[1]), logins);
    logs_in(&tf, &with("host_key = file(\"../h1/rsa_key.pub\")"));
    logs_in(&tf, &with(""));

    write(tf.directory.join("known_hosts"), shell("ssh-keyscan -H -t ed25519 -p 2222 10.77.0.11 2>/dev/null"));
    tf.set(&config(&[1], &with("known_hosts_file = \"known_hosts\""))).refuses(&["is not one in known_hosts"]);
    logs_in(&tf, &with("known_hosts_file = \"known_hosts\"\nport = 2222"));
    logs_in(&tf, &with("host_key = file(\"../id.pub\")\nhost_key_check = \"off\""));

    // The state does not know the provider's own port and bastion, and must keep their keys all the same.
    let provider = "provider \"flexkube\" {\nssh {\nport = 2222\nbastion {\naddress = \"10.77.0.12\"\n}\n}\n}";
    write(tf.directory.join("provider.tf"), provider);
    logs_in(&tf, &with(""));
    let jumps = lab.logins(&[2]);
    run(&mut tf.cli("status --ssh-port 2222 --ssh-bastion root@10.77.0.12"));
    assert_eq!(lab.logins(&[2]), jumps + 1);
    for (host, endpoint) in [(1, "10.77.0.11:2222"), (2, "10.77.0.12:22")] {
        std::fs::remove_file(lab.home(host).join("host_key")).unwrap();
        lab.keygen(&format!("h{host}/host_key"), "-t ed25519");
        lab.configure_sshd(host, "Port 22\nPort 2222");
        tf.refuses(&[&format!("the host key of {endpoint} "), "is not one in the state"]);
    }
}

fn one_connection_crosses_the_bastion() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    for host in 1..=3 {
        lab.on(host, "nft add table inet lab; nft add chain inet lab in '{ type filter hook input priority 0; }'; nft add rule inet lab in ip saddr 10.77.0.1 tcp dport 22 drop");
    }
    let config = config(&[1, 2, 3], "private_key = file(\"id\")\nbastion {\naddress = \"10.77.0.14\"\n}");
    tf.set(&config).apply_only();
    assert_eq!((lab.logins(&[4]), lab.logins(&[1, 2, 3])), (1, 3));

    // Every connection drops in the middle of a roll.
    let load = tf.load(&[1, 2, 3]);
    let running = tf.set(&config.replace(&image(2), &image(1))).apply_until(&["restart m", "/stop took"]);
    lab.on(4, "kill $(cat /proc/$(cat /run/sshd.pid)/task/*/children)");
    running.resume().exits(0);
    tf.has_no_changes();
    load.verify(&tf.credentials(), &[1, 2, 3]);
    lab.configure_sshd(4, "AllowTcpForwarding no");
    tf.refuses(&["sshd on 10.77.0.14 refuses to forward", "AllowTcpForwarding"]);
}

fn images_are_pulled_with_a_login() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    write(lab.file("users"), run(Command::new("htpasswd").args(["-nbB", "puller", "pa55word"])));
    let (storage, users) = (lab.file("registry"), lab.file("users"));
    write(
        lab.file("registry.yml"),
        format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {storage:?}}}}}\nhttp: {{addr: '10.77.0.1:5000'}}\nauth: {{htpasswd: {{realm: lab, path: {users:?}}}}}\n"
        ),
    );
    let _registry = Daemon::start(
        Command::new("docker-registry").arg("serve").arg(lab.file("registry.yml")),
        &lab.file("registry.log"),
    );
    eventually("the registry", || std::net::TcpStream::connect("10.77.0.1:5000").is_ok());
    let name = "10.77.0.1:5000/etcd:v1";
    lab.on(
        2,
        &format!(
            "docker login -u puller -p pa55word 10.77.0.1:5000 2>&1; docker tag {} {name}; docker push {name}",
            image(0)
        ),
    );
    lab.on(1, "docker rmi $(docker images -q)");
    let config = |password: &str| {
        let login = format!(
            "registry_auth {{\naddress = \"10.77.0.1:5000\"\nusername = \"puller\"\npassword = {password:?}\n}}"
        );
        crate::lab::terraform::cluster(&format!("image = {name:?}\n{login}\n{}", members(&[1])))
    };
    tf.set(&config("mistyped")).refuses(&["The image cannot be pulled", "unauthorized"]).never_says("mistyped");
    tf.set(&config("pa55word")).apply();

    // With no image left on the host, nothing there can be seen until the apply has pulled one.
    tf.etcdctl(1, "put kept yes");
    lab.on(1, "docker rm -f etcd-m1; docker rmi $(docker images -q)");
    tf.apply();
    assert_eq!(tf.etcdctl(1, "get kept --print-value-only"), "yes");
}
