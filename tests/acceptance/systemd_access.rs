//! How etcd and its settings get onto a host under systemd.

use crate::lab::systemd::{archive, cluster, preinstalled, releases};
use crate::lab::terraform::{Said, member, members};
use crate::lab::{Lab, VERSIONS, read, write};
use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

crate::tests![
    a_release_is_fetched_once_for_all_hosts_and_runs,
    an_archive_with_another_digest_reaches_no_host,
    a_users_text_stays_text_in_a_unit,
    a_user_with_sudo_and_a_noisy_csh_is_enough,
    a_command_can_use_sudo_like_the_provider_block,
    arguments_that_the_runtime_has_no_use_for_are_invalid,
];

/// Serves the lab's releases on loopback. Gives its URL, and the paths that have been asked for.
pub fn mirror() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, requests) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (url, noted) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            noted.lock().unwrap().push(path.into());
            let (status, body) =
                std::fs::read(releases() + path).map_or(("404 Not Found", vec![]), |body| ("200 OK", body));
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).ok();
        }
    });
    (url, requests)
}

fn a_release_is_fetched_once_for_all_hosts_and_runs() {
    let lab = Lab::with_systemd(3);
    let (url, requests) = mirror();
    let tf = lab.terraform().with_env("FLEXKUBE_ETCD_MIRROR", url);
    let config = |hosts| cluster(&format!("runtime = \"systemd\"\nversion = {:?}\n{}", VERSIONS[2], members(hosts)));
    tf.set(&config(&[1, 2])).apply_only();
    tf.set(&config(&[1, 2, 3])).apply();
    assert_eq!(tf.version(3), VERSIONS[2]);
    assert_eq!(lab.on(3, &format!("ls /opt/flexkube/etcd/v{}", VERSIONS[2])), "etcd\netcdctl\netcdutl");
    let sums = format!("/v{}/SHA256SUMS", VERSIONS[2]);
    assert_eq!(*requests.lock().unwrap(), [sums, archive(2).replace(&releases(), "")]);
}

fn an_archive_with_another_digest_reaches_no_host() {
    let lab = Lab::with_systemd(1);
    let location = archive(2).replace(&releases(), &mirror().0);
    let binary =
        format!("runtime = \"systemd\"\nbinary {{\narchive = {location:?}\nsha256 = {:?}\n}}\n", "AB".repeat(32));
    lab.terraform().set(&cluster(&(binary + &members(&[1])))).refuses(&[&"ab".repeat(32)]);
    assert!(!lab.path(1, "/opt/flexkube").exists() && lab.units_and_containers(1).is_empty());
}

fn a_users_text_stays_text_in_a_unit() {
    let lab = Lab::with_systemd(1);
    let (tf, directory) = (lab.terraform(), r#"/var/lib/it's "$HOME" 100%n \d, `x`=é"#);
    let value = "a b\n\"$PATH\" '%h' \\n ; ${HOME}\\";
    write(tf.directory.join("directory"), directory);
    write(tf.directory.join("value"), value);
    let settings =
        member("m1", 1, "data_dir = file(\"directory\")") + "extra_args = { host-whitelist = file(\"value\") }\n";
    tf.set(&cluster(&(preinstalled(2) + &settings))).apply();
    let arguments = lab.unit_arguments(1, "etcd-m1");
    assert!(arguments.contains(&format!("--host-whitelist={value}")), "{arguments:?}");
    assert!(lab.path(1, &format!("{directory}/member/wal")).exists());
    tf.etcdctl(1, "put kept yes");
    tf.save_snapshot("saved.db");
    tf.set(&cluster(&(preinstalled(2) + &settings + "restore {\nid = \"1\"\nfrom = \"saved.db\"\n}"))).apply_only();
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn a_user_with_sudo_and_a_noisy_csh_is_enough() {
    let lab = Lab::with_systemd(1);
    lab.on(
        1,
        "useradd --create-home --shell /bin/tcsh --password '*' ops; echo 'echo Welcome; echo -n back' >/home/ops/.cshrc
         printf 'Defaults logfile=/run/lab/sudo.log\nops ALL=(ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/ops",
    );
    let config = |ssh: &str| {
        cluster(&(preinstalled(2) + &member("m1", 1, &format!("host {{\nssh {{\nuser = \"ops\"\n{ssh}\n}}\n}}"))))
    };
    let tf = lab.terraform();
    tf.set(&config("")).refuses(&["sudo = true"]);
    tf.set(&config("sudo = true")).apply();
    tf.etcdctl(1, "put key value");
    // Everything else, the keys included, goes to the shell's standard input.
    let log = read(lab.home(1).join("sudo.log"));
    let commands: Vec<_> = log.split("COMMAND=").skip(1).filter_map(|rest| rest.lines().next()).collect();
    assert!(!commands.is_empty() && commands.iter().all(|command| command.ends_with("/sh")), "{log}");
}

fn a_command_can_use_sudo_like_the_provider_block() {
    let lab = Lab::with_systemd(1);
    lab.on(1, "useradd --create-home --password '*' ops; echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops");
    let tf = lab.terraform();
    write(tf.directory.join("provider.tf"), "provider \"flexkube\" {\nssh {\nuser = \"ops\"\nsudo = true\n}\n}");
    tf.set(&cluster(&(preinstalled(2) + &members(&[1])))).apply_only();
    Said::of(&mut tf.cli("status --ssh-user ops")).exits(1).says(&["--ssh-sudo"]);
    Said::of(&mut tf.cli("status --ssh-user ops --ssh-sudo")).exits(0);
}

fn arguments_that_the_runtime_has_no_use_for_are_invalid() {
    let lab = Lab::new(0);
    let (tf, systemd) = (lab.terraform(), "runtime = \"systemd\"\n");
    let registry = "registry_auth {\naddress = \"a\"\nusername = \"u\"\npassword = \"p\"\n}\n";
    let mount = "extra_mount {\nsource = \"/a\"\ntarget = \"/a\"\n}\n";
    for (shared, own, attribute) in [
        (format!("{systemd}image = \"etcd\"\n"), "", "image"),
        (format!("{systemd}{registry}"), "", "registry_auth"),
        (systemd.to_owned(), mount, "member[0].extra_mount"),
        ("runtime = \"podman\"\nbinary {\npath = \"/bin/etcd\"\n}\n".to_owned(), "", "binary"),
        ("runtime = \"containerd\"\n".to_owned(), "", "runtime"),
        (format!("{systemd}binary {{\narchive = \"a\"\nsha256 = \"b\"\n}}\n"), "", "binary[0].sha256"),
    ] {
        tf.set(&cluster(&(shared + &member("m1", 1, own))))
            .run("validate")
            .exits(1)
            .says(&[&format!("Invalid {attribute}")]);
    }
    let mixed = members(&[1]) + &member("m2", 2, "runtime = \"docker\"");
    tf.set(&cluster(&format!("{systemd}image = \"etcd\"\n{registry}{mixed}"))).run("validate").exits(0);
}
