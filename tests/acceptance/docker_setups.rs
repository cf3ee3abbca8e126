//! Docker daemons and images that differ from the usual ones.

use crate::lab::terraform::{SSH, Said, Terraform, cluster, member, members};
use crate::lab::{Lab, PROJECT, eventually, ip, run, shell};
use std::process::Command;

crate::tests![
    a_daemon_with_remapped_users_runs_a_member,
    an_image_with_its_own_user_data_dir_and_path_runs_a_member,
    the_local_docker_is_that_of_the_current_context,
    rootless_docker_runs_a_member,
];

/// A restore runs etcd's tools, and a new container of the member.
#[track_caller]
fn restores(tf: &Terraform, body: &str) {
    tf.etcdctl(1, "put key before");
    tf.save_snapshot("saved.db");
    tf.etcdctl(1, "put key after");
    tf.set(&cluster(&format!("{body}\nrestore {{\nid = \"1\"\nfrom = \"saved.db\"\n}}"))).apply();
    assert_eq!(tf.value(1, "key"), "before");
}

fn import_image(docker_host: &str) {
    run(Command::new(format!("{PROJECT}/scripts/etcd-image.sh"))
        .args(["forky", "lab/etcd"])
        .env("DOCKER_HOST", docker_host));
}

fn a_daemon_with_remapped_users_runs_a_member() {
    let lab = Lab::new(1);
    lab.on(1, "useradd remapped; echo remapped:200000:65536 | tee /etc/subuid >/etc/subgid");
    lab.restart_docker(1, r#"{"userns-remap": "remapped"}"#);
    import_image(&lab.docker_host(1));
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply();
    restores(&tf, &members(&[1]));
    assert_eq!(lab.on(1, "stat -c %a /etc/flexkube/etcd/m1/peer.key"), "600");
}

fn an_image_with_its_own_user_data_dir_and_path_runs_a_member() {
    let lab = Lab::new(1);
    shell(&format!(
        "tar -C {PROJECT}/.tools/etcd/forky/root --transform s,usr/local/bin,opt/vendor/bin, -c . |
         docker -H {} import -c 'USER 1001' -c 'ENV PATH=/opt/vendor/bin ETCD_DATA_DIR=/vendor/data' - lab/vendor:latest",
        lab.docker_host(1)
    ));
    let (tf, body) = (lab.terraform(), format!("image = \"lab/vendor:latest\"\n{}", members(&[1])));
    tf.set(&cluster(&body)).apply();
    assert!(lab.path(1, "/var/lib/etcd/m1.etcd/member/wal").exists());
    restores(&tf, &body);
}

fn the_local_docker_is_that_of_the_current_context() {
    let lab = Lab::new(2);
    // Were the context ignored, the provider would reach this machine's own Docker.
    let tf = lab.terraform();
    let docker = |arguments: &str| run(tf.tool("docker").args(arguments.split(' ')));
    docker(&format!("context create lab --docker host={}", lab.docker_host(1)));
    docker("context use lab");
    tf.set(&cluster(&member("m1", 1, "host {\ndirect {}\n}")).replace(SSH, ""));
    let hidden = "[ ! -e /run/docker.sock ] || mount --bind /dev/null /run/docker.sock; exec terraform apply -auto-approve -no-color";
    run(tf.tool("unshare").args(["--mount", "sh", "-ec", hidden]));
    assert_eq!(lab.containers(1), ["etcd-m1"]);
    docker(&format!("context create other --docker host={}", lab.docker_host(2)));
    docker("context use other");
    Said::of(tf.tool("unshare").args(["--mount", "sh", "-ec", hidden])).says(&["go back to its context"]);
    assert!(lab.containers(2).is_empty());
}

const ROOTLESS_SOCKET: &str = "/run/user/1500/docker.sock";

/// As Docker's `dockerd-rootless.sh` starts it.
fn start_rootless_docker(lab: &Lab) {
    lab.on(
        1,
        "if [ -e /run/user/1500/docker.pid ]; then
           daemon=$(cat /run/user/1500/docker.pid); kill $daemon; tail --pid=$daemon -s 0.1 -f /dev/null
           flock /run/user/1500/rootlesskit/lock true || true
         fi
         install -d -o ops -m 700 /run/user/1500
         setsid setpriv --reuid ops --regid ops --init-groups env HOME=/home/ops XDG_RUNTIME_DIR=/run/user/1500 \
           rootlesskit --state-dir=/run/user/1500/rootlesskit --net=slirp4netns --disable-host-loopback --port-driver=builtin \
           --copy-up=/etc --copy-up=/run --propagation=rslave \
           sh -c 'rm -f /run/docker /run/containerd /run/xtables.lock; exec dockerd --storage-driver=vfs' \
           >/run/lab/rootless.log 2>&1 </dev/null &",
    );
    let docker_host = format!("unix://{}", lab.path(1, ROOTLESS_SOCKET).display());
    eventually("rootless Docker", || {
        let log = std::fs::read_to_string(lab.home(1).join("rootless.log")).unwrap_or_default();
        assert!(!log.contains("] error: "), "{log}");
        Command::new("docker").args(["-H", &docker_host, "version"]).output().unwrap().status.success()
    });
}

fn rootless_docker_runs_a_member() {
    let lab = Lab::new(2);
    lab.on(
        1,
        "useradd --uid 1500 --create-home --password '*' ops; echo ops:200000:65536 | tee /etc/subuid >/etc/subgid",
    );
    // Only root may open the machine's own device.
    lab.on(1, "mknod -m 666 /mnt/tun c 10 200; mount --bind /mnt/tun /dev/net/tun");
    start_rootless_docker(&lab);
    import_image(&format!("unix://{}", lab.path(1, ROOTLESS_SOCKET).display()));
    let (tf, body) = (lab.terraform(), member("m1", 1, "host {\nssh {\nuser = \"ops\"\n}\n}") + &members(&[2]));
    tf.set(&cluster(&body)).refuses(&["/etc/flexkube/etcd"]);
    lab.on(1, "install -d -o ops /etc/flexkube/etcd /var/lib/etcd");
    tf.refuses(&["restart"]);
    start_rootless_docker(&lab);
    tf.refuses(&["Add 172.17.0.1 to extra_sans"]);
    let body = body + "extra_sans = [\"172.17.0.1\"]";
    tf.set(&cluster(&body)).apply();
    assert!(lab.containers(1).is_empty(), "the root's Docker on {} was used", ip(1));
    assert_eq!(lab.on(1, "stat -c %U /etc/flexkube/etcd/m1/peer.key /var/lib/etcd/m1.etcd/member/wal"), "ops\nops");
    restores(&tf, &body);
}
