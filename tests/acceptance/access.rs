//! Every way to log in to a host, and to a registry.

use crate::lab::terraform::{Said, Terraform, members};
use crate::lab::{Daemon, Lab, eventually, image, read, run, shell, write};
use std::process::Command;

crate::tests![
    private_keys_of_every_type_log_in,
    locked_private_keys_log_in,
    user_certificates_log_in,
    the_right_key_may_come_late_in_the_agent,
    a_password_logs_in_by_either_method,
    a_wrong_password_is_sent_once,
    a_host_may_demand_both_key_and_password,
    a_user_outside_the_docker_group_is_told_so,
    forbidden_socket_forwarding_is_named,
    algorithms_that_openssh_accepts_are_accepted,
    a_failed_negotiation_names_the_algorithms,
    strict_checking_refuses_an_unlisted_host,
    a_changed_host_key_is_refused_until_it_is_set,
    known_hosts_lines_are_matched_by_hash_and_port,
    checking_can_be_turned_off,
    keys_of_the_provider_blocks_port_and_bastion_are_kept,
    a_revoked_host_key_is_refused,
    a_host_certificate_from_a_listed_ca_is_accepted,
    a_bad_host_certificate_is_refused,
    a_known_host_key_does_without_its_certificate,
    one_connection_crosses_the_bastion,
    images_are_pulled_with_a_login
];

const KEY: &str = "private_key = file(\"id\")";
const OPS: &str = "user = \"ops\"\npassword = \"s3cret\"";

fn config(hosts: &[usize], ssh: &str) -> String {
    format!(
        "resource \"flexkube_etcd_cluster\" \"main\" {{\nimage = {:?}\nssh {{\nretry_timeout = \"1s\"\n{ssh}\n}}\n{}}}",
        image(2),
        members(hosts)
    )
}

/// The apply and the refresh after it must both have got in.
#[track_caller]
fn logs_in(lab: &Lab, tf: &Terraform, ssh: &str) {
    tf.set(&config(&[1], ssh)).apply_only();
    let logins = lab.logins(&[1]);
    tf.has_no_changes();
    assert_eq!(lab.logins(&[1]), logins + 1, "{ssh}");
}

/// With no refresh, an apply has only these settings to log in with. The host must see no login, good or bad.
#[track_caller]
fn never_authenticates(lab: &Lab, tf: &Terraform, ssh: &str) -> Said {
    let attempts = || lab.logins(&[1]) + in_sshd_log(lab, "authenticating user");
    let before = attempts();
    let said = tf.set(&config(&[1], ssh)).run("apply -auto-approve -refresh=false").exits(1);
    assert_eq!(attempts(), before, "{ssh}");
    said
}

fn in_sshd_log(lab: &Lab, words: &str) -> usize {
    read(lab.home(1).join("sshd.log")).matches(words).count()
}

fn with_key(more: &str) -> String {
    format!("{KEY}\n{more}")
}

fn public_key(lab: &Lab, name: &str) -> String {
    read(lab.file(&format!("{name}.pub"))).trim().into()
}

/// Makes this the only key that host 1 admits.
fn authorize(lab: &Lab, name: &str) {
    write(lab.home(1).join("authorized_keys"), public_key(lab, name));
}

fn add_ops(lab: &Lab) {
    lab.on(1, "useradd -M -G docker ops; echo ops:s3cret | chpasswd");
}

/// Takes effect with the next `configure_sshd`.
fn replace_host_key(lab: &Lab, host: usize) {
    std::fs::remove_file(lab.home(host).join("host_key")).unwrap();
    lab.keygen(&format!("h{host}/host_key"), "-t ed25519");
}

/// An agent that offers these keys in this order, and a workspace that uses it.
pub fn with_agent(lab: &Lab, keys: &[String]) -> (Daemon, Terraform) {
    let socket = lab.file("agent");
    let agent = Daemon::start(Command::new("ssh-agent").args(["-D", "-a"]).arg(&socket), &lab.file("agent.log"));
    eventually("the agent", || socket.exists());
    run(Command::new("ssh-add").args(keys.iter().map(|name| lab.file(name))).env("SSH_AUTH_SOCK", &socket));
    (agent, lab.terraform().with_env("SSH_AUTH_SOCK", socket.display()))
}

/// Has host 1 present a certificate that the key `ca` signed with these options of `ssh-keygen`.
fn certify_host(lab: &Lab, ca: &str, options: &str, settings: &str) {
    shell(&format!("cd '{}'; ssh-keygen -q -s {ca} -I test {options} h1/host_key.pub", lab.file("").display()));
    lab.configure_sshd(1, &format!("HostCertificate /run/lab/host_key-cert.pub\n{settings}"));
}

/// The lines go into `host_key`.
fn pinning(lines: &str) -> String {
    with_key(&format!("host_key = {lines:?}"))
}

/// The lines go into `known_hosts_file`.
fn listing(tf: &Terraform, lines: &str) -> String {
    write(tf.directory.join("known_hosts"), lines);
    with_key("known_hosts_file = \"known_hosts\"")
}

fn private_keys_of_every_type_log_in() {
    let lab = Lab::new(1);
    let (tf, mut runs) = (lab.terraform(), None);
    for (name, options) in [
        ("a", "-t rsa -b 2048"),
        ("b", "-t rsa -b 2048 -m PEM"),
        ("c", "-t ecdsa"),
        ("d", "-t ecdsa -b 384 -m PEM"),
        ("e", "-t ecdsa -m PKCS8"),
        ("f", "-t ed25519"),
    ] {
        lab.keygen(name, options);
        authorize(&lab, name);
        logs_in(&lab, &tf, &format!("private_key = file(\"../{name}\")"));
        runs.get_or_insert_with(|| lab.runs(&[1]));
    }
    assert_eq!(Some(lab.runs(&[1])), runs, "a new login restarts nothing");
}

fn locked_private_keys_log_in() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let openssl = |arguments| format!("openssl {arguments} -in key -passout pass:sesame -out locked; mv locked key");
    for (options, lock) in [
        ("-t ed25519", "ssh-keygen -q -p -a 2 -N sesame -f key".into()),
        ("-t rsa -b 2048", "ssh-keygen -q -p -N sesame -m PEM -f key".into()),
        ("-t ecdsa", "ssh-keygen -q -p -N sesame -m PEM -f key".into()),
        ("-t rsa -b 2048 -m PEM", openssl("pkey -traditional -aes256")),
        ("-t ecdsa -m PEM", openssl("pkey -traditional -des3")),
        ("-t ecdsa -m PEM", openssl("pkcs8 -topk8 -v2 des3 -v2prf hmacWithSHA1")),
    ] {
        shell(&format!("cd '{}'; rm -f key; ssh-keygen -q -N '' {options} -f key; {lock}", lab.file("").display()));
        authorize(&lab, "key");
        logs_in(&lab, &tf, "private_key = file(\"../key\")\nprivate_key_passphrase = \"sesame\"");
    }
    never_authenticates(&lab, &tf, "private_key = file(\"../key\")\nprivate_key_passphrase = \"wrong\"")
        .says(&["private_key_passphrase"]);
}

fn user_certificates_log_in() {
    let lab = Lab::new(1);
    let (tf, ca) = (lab.terraform(), lab.keygen("h1/user_ca", "-t ed25519"));
    lab.configure_sshd(1, "TrustedUserCAKeys /run/lab/user_ca.pub");
    for (name, options) in [("a", "-t rsa -b 2048"), ("b", "-t ecdsa")] {
        let key = lab.keygen(name, options);
        shell(&format!("ssh-keygen -q -s '{}' -I test -n root '{}.pub'", ca.display(), key.display()));
        logs_in(&lab, &tf, &format!("private_key = file(\"../{name}\")\ncertificate = file(\"../{name}-cert.pub\")"));
    }
}

fn the_right_key_may_come_late_in_the_agent() {
    let lab = Lab::new(1);
    let keys: Vec<_> = (1..=8).map(|number| format!("key{number}")).collect();
    keys.iter().for_each(|name| drop(lab.keygen(name, "-t ed25519")));
    let (_agent, tf) = with_agent(&lab, &keys);
    authorize(&lab, "key8");
    logs_in(&lab, &tf, "");

    logs_in(&lab, &tf, "password = \"wrong\"");
    for tries in [6, 2, 1] {
        lab.configure_sshd(1, &format!("MaxAuthTries {tries}"));
        let counts = || (lab.logins(&[1]), in_sshd_log(&lab, "Failed password"));
        let (logins, failures) = counts();
        tf.has_no_changes();
        assert_eq!(counts(), (logins + 1, failures + 1), "MaxAuthTries {tries}");
    }

    authorize(&lab, "id");
    tf.refuses(&["SSH authentication failed for root@10.77.0.11"]);
}

fn a_password_logs_in_by_either_method() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    add_ops(&lab);
    logs_in(&lab, &tf, OPS);
    assert!(in_sshd_log(&lab, "Accepted password") > 0);
    lab.configure_sshd(1, "PasswordAuthentication no\nKbdInteractiveAuthentication yes");
    logs_in(&lab, &tf, OPS);
    assert!(in_sshd_log(&lab, "Accepted keyboard-interactive") > 0);
}

fn a_wrong_password_is_sent_once() {
    let lab = Lab::new(1);
    let patient = config(&[1], "password = \"guess\"").replace("\"1s\"", "\"60s\"");
    lab.terraform().set(&patient).refuses(&["SSH authentication failed for root@10.77.0.11"]).never_says("guess");
    assert_eq!(in_sshd_log(&lab, "Failed password"), 1);
}

fn a_host_may_demand_both_key_and_password() {
    let lab = Lab::new(1);
    add_ops(&lab);
    lab.configure_sshd(1, "AuthenticationMethods publickey,password");
    logs_in(&lab, &lab.terraform(), &with_key(OPS));
    let (_agent, tf) = with_agent(&lab, &["id".into()]);
    logs_in(&lab, &tf, OPS);
}

fn a_user_outside_the_docker_group_is_told_so() {
    let lab = Lab::new(1);
    lab.on(1, "useradd -M ops; echo ops:s3cret | chpasswd");
    lab.terraform().set(&config(&[1], OPS)).refuses(&["docker group"]).never_says("s3cret");
}

fn forbidden_socket_forwarding_is_named() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    logs_in(&lab, &tf, KEY);
    lab.configure_sshd(1, "AllowStreamLocalForwarding no");
    tf.refuses(&["AllowStreamLocalForwarding"]);
}

fn algorithms_that_openssh_accepts_are_accepted() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    logs_in(&lab, &tf, KEY);
    let mut refused = vec![];
    for settings in [
        "KexAlgorithms ecdh-sha2-nistp256",
        "KexAlgorithms ecdh-sha2-nistp384",
        "KexAlgorithms ecdh-sha2-nistp521",
        "KexAlgorithms diffie-hellman-group-exchange-sha256",
        "KexAlgorithms diffie-hellman-group14-sha256",
        "Ciphers aes128-gcm@openssh.com",
        "Ciphers aes128-ctr\nMACs hmac-sha1",
        "Ciphers aes128-ctr\nMACs hmac-sha1-etm@openssh.com",
    ] {
        lab.configure_sshd(1, settings);
        let (logins, plan) = (lab.logins(&[1]), tf.run("plan -detailed-exitcode"));
        refused.extend((plan.code != 0 || lab.logins(&[1]) == logins).then_some(settings));
    }
    assert!(refused.is_empty(), "{refused:?}");
}

fn a_failed_negotiation_names_the_algorithms() {
    let lab = Lab::new(1);
    lab.configure_sshd(1, "Ciphers 3des-cbc");
    never_authenticates(&lab, &lab.terraform(), KEY)
        .says(&["no matching cipher", "3des-cbc", "Ciphers"])
        .never_says("does not answer");
}

fn strict_checking_refuses_an_unlisted_host() {
    let lab = Lab::new(1);
    never_authenticates(&lab, &lab.terraform(), &with_key("host_key_check = \"strict\"")).says(&["known_hosts_file"]);
}

fn a_changed_host_key_is_refused_until_it_is_set() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    logs_in(&lab, &tf, KEY);
    replace_host_key(&lab, 1);
    lab.keygen("h1/rsa_key", "-t rsa -b 2048");
    lab.configure_sshd(1, "HostKey /run/lab/rsa_key");
    let logins = lab.logins(&[1]);
    tf.refuses(&["host_key = \"10.77.0.11 ssh-ed25519 "]);
    assert_eq!(lab.logins(&[1]), logins);
    never_authenticates(&lab, &tf, &pinning(&public_key(&lab, "id")));
    logs_in(&lab, &tf, &pinning(&public_key(&lab, "h1/rsa_key")));
    logs_in(&lab, &tf, KEY);
}

fn known_hosts_lines_are_matched_by_hash_and_port() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.configure_sshd(1, "Port 22\nPort 2222");
    let ssh = listing(&tf, &shell("ssh-keyscan -H -t ed25519 -p 2222 10.77.0.11 2>/dev/null"));
    never_authenticates(&lab, &tf, &ssh);
    logs_in(&lab, &tf, &format!("{ssh}\nport = 2222"));
}

fn checking_can_be_turned_off() {
    let lab = Lab::new(1);
    logs_in(&lab, &lab.terraform(), &(pinning(&public_key(&lab, "id")) + "\nhost_key_check = \"off\""));
}

/// The state does not know the provider's own port and bastion, and must keep their keys all the same.
fn keys_of_the_provider_blocks_port_and_bastion_are_kept() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    lab.configure_sshd(1, "Port 2222");
    let provider = "provider \"flexkube\" {\nssh {\nport = 2222\nbastion {\naddress = \"10.77.0.12\"\n}\n}\n}";
    write(tf.directory.join("provider.tf"), provider);
    logs_in(&lab, &tf, KEY);
    let jumps = lab.logins(&[2]);
    run(&mut tf.cli("status --ssh-port 2222 --ssh-bastion root@10.77.0.12"));
    assert_eq!(lab.logins(&[2]), jumps + 1);
    for (host, port) in [(1, 2222), (2, 22)] {
        replace_host_key(&lab, host);
        lab.configure_sshd(host, &format!("Port {port}"));
        let logins = lab.logins(&[host]);
        tf.refuses(&[&format!("host key of 10.77.0.1{host}:{port} ")]);
        assert_eq!(lab.logins(&[host]), logins);
    }
}

fn a_revoked_host_key_is_refused() {
    let lab = Lab::new(1);
    let (tf, key) = (lab.terraform(), public_key(&lab, "h1/host_key"));
    let revoked = format!("@revoked * {key}");
    never_authenticates(&lab, &tf, &pinning(&revoked)).says(&["revoked"]);

    logs_in(&lab, &tf, KEY);
    never_authenticates(&lab, &tf, &pinning(&revoked));
    never_authenticates(&lab, &tf, &pinning(&format!("{key}\n@revoked {key}")));
    never_authenticates(&lab, &tf, &format!("{}\nhost_key = {revoked:?}", listing(&tf, &format!("* {key}"))));
    never_authenticates(&lab, &tf, &format!("{}\nhost_key = {key:?}", listing(&tf, &revoked)));
    logs_in(&lab, &tf, &pinning(&format!("@revoked * {}", public_key(&lab, "id"))));
}

fn a_host_certificate_from_a_listed_ca_is_accepted() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.keygen("ca", "-t rsa -b 2048");
    let authority = format!("@cert-authority 10.77.0.* {}", public_key(&lab, "ca"));
    certify_host(&lab, "ca", "-h -n h1.lab,10.77.0.11", "");
    logs_in(&lab, &tf, &listing(&tf, &authority));

    // A rebuilt host needs no edit, and the line holds on any port.
    replace_host_key(&lab, 1);
    certify_host(&lab, "ca", "-h -V -5m:+1h", "Port 2222");
    logs_in(&lab, &tf, &(pinning(&authority) + "\nport = 2222"));
}

fn a_bad_host_certificate_is_refused() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.keygen("ca", "-t rsa -b 2048");
    let (ca, key) = (public_key(&lab, "ca"), public_key(&lab, "h1/host_key"));
    let authority = format!("@cert-authority * {ca}");
    never_authenticates(&lab, &tf, &pinning(&authority)).says(&["no certificate"]);
    for (signer, options, fault) in [
        ("id", "-h", "@cert-authority"),
        ("ca", "-n 10.77.0.11", "host certificate"),
        ("ca", "-h -n 10.77.0.12", "principals"),
        ("ca", "-h -V -2d:-1d", "expired"),
        ("ca", "-h -V +1d:+2d", "not valid before"),
        ("ca", "-h -t ssh-rsa", "SHA-1"),
        ("ca", "-h -O critical:unheard-of", "critical options"),
    ] {
        certify_host(&lab, signer, options, "");
        never_authenticates(&lab, &tf, &pinning(&authority)).says(&[fault]);
    }
    certify_host(&lab, "ca", "-h", "");
    for lines in [
        format!("@cert-authority 10.77.0.12 {ca}"),
        format!("* {ca}"),
        format!("{authority}\n@revoked * {key}"),
        format!("{authority}\n* {key}\n@revoked * {ca}"),
    ] {
        never_authenticates(&lab, &tf, &listing(&tf, &lines));
    }
}

fn a_known_host_key_does_without_its_certificate() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.keygen("ca", "-t ed25519");
    certify_host(&lab, "ca", "-h", "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com");
    logs_in(&lab, &tf, KEY);

    // The expired certificate is of another key than the one that is listed.
    lab.keygen("h1/ecdsa_key", "-t ecdsa");
    certify_host(&lab, "ca", "-h -V -2d:-1d", "HostKey /run/lab/ecdsa_key");
    let lines = format!("@cert-authority * {}\n* {}", public_key(&lab, "ca"), public_key(&lab, "h1/ecdsa_key"));
    logs_in(&lab, &tf, &listing(&tf, &lines));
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
