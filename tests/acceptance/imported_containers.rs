//! The import of an etcd that was started with `docker run`, and what is refused for one.

use crate::lab::terraform::{SSH, Said, Terraform, cluster, members};
use crate::lab::{Lab, etcd_tool, eventually, image, shell, write};

crate::tests![
    data_that_was_imported_and_destroyed_is_imported_again,
    a_container_keeps_a_user_that_it_has_by_name,
    a_container_that_is_named_by_its_id_keeps_its_limits,
    a_restarted_container_does_not_start_without_its_separate_wal,
    a_container_under_podman_is_imported,
    an_experimental_variable_stops_the_upgrade_to_3_7,
];

const CLIENT_URL: &str = "http://10.77.0.11:2379";
const PEER_URL: &str = "http://10.77.0.11:2380";

fn etcdctl(arguments: &str) -> Said {
    Said::of(etcd_tool("etcdctl").args(["--endpoints", CLIENT_URL]).args(arguments.split(' ')))
}

/// Starts the member m1 in the container `store`, with its data in `/var/lib/store`.
fn run_command(options: &str, image: &str) -> String {
    format!(
        "run -d --name store --network host -v /var/lib/store:/store {options} {image} /usr/local/bin/etcd \
         --name=m1 --data-dir=/store --listen-client-urls={CLIENT_URL} --advertise-client-urls={CLIENT_URL} \
         --listen-peer-urls={PEER_URL} --initial-advertise-peer-urls={PEER_URL}"
    )
}

fn run_etcd(lab: &Lab, options: &str, image: &str) {
    lab.docker(1, &run_command(options, image));
    eventually("etcd to serve", || etcdctl("endpoint health").code == 0);
}

fn import(tf: &Terraform) -> Said {
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.run("import flexkube_etcd_cluster.main 10.77.0.11")
}

fn data_that_was_imported_and_destroyed_is_imported_again() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    run_etcd(&lab, "", &image(2));
    etcdctl("put kept yes").exits(0);
    import(tf.set(&cluster(&members(&[1])))).exits(0);
    tf.destroy();

    // etcd has the same cluster ID again, and the host still says that this cluster was destroyed.
    run_etcd(&lab, "", &image(2));
    import(&tf).exits(0);
    tf.set(&cluster(&(members(&[1]) + "extra_args = { snapshot-count = 777 }"))).apply();
    assert!(lab.docker(1, "container inspect store").contains("--snapshot-count=777"));
    assert_eq!(etcdctl("get kept --print-value-only").exits(0).text.trim(), "yes");
}

fn a_container_keeps_a_user_that_it_has_by_name() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.on(
        1,
        &format!(
            "install -d -o 900 -g 900 -m 700 /var/lib/store
             mkdir -p /mnt/image/etc; echo etcd:x:900:900::/:/bin/false >/mnt/image/etc/passwd
             docker create --name base {}; docker cp /mnt/image/etc base:/
             docker commit base lab/with-user; docker rm base",
            image(2)
        ),
    );
    tf.set(&cluster(&(members(&[1]) + "image = \"lab/with-user\"")));
    run_etcd(&lab, "--user etcd", "lab/with-user");
    etcdctl("put kept yes").exits(0);
    import(&tf).exits(0);
    tf.apply();
    tf.save_snapshot("saved.db");
    tf.set(&cluster(&(members(&[1]) + "image = \"lab/with-user\"\nrestore {\nid = \"1\"\nfrom = \"saved.db\"\n}")))
        .apply();
    assert_eq!(lab.on(1, "stat -c %u:%g /var/lib/store/flexkube/*/member/wal"), "900:900");
    assert_eq!(etcdctl("get kept --print-value-only").exits(0).text.trim(), "yes");
}

fn a_container_that_is_named_by_its_id_keeps_its_limits() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let options = "--memory 512m --ulimit nofile=4321:4321 --log-driver local --security-opt no-new-privileges --cap-drop NET_RAW";
    run_etcd(&lab, options, &image(2));
    let limits = || {
        let fields = ["Memory", "Ulimits", "LogConfig.Type", "SecurityOpt", "CapDrop"]
            .map(|name| format!("{{{{json .HostConfig.{name}}}}}"));
        lab.on(1, &format!("docker container inspect -f '{}' store", fields.concat()))
    };
    let (before, id) = (limits(), lab.docker(1, "ps -q"));
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.set(&cluster(&members(&[1]))).run(&format!("import flexkube_etcd_cluster.main 10.77.0.11/{id}")).exits(0);
    // No container is left from which to read the limits again.
    lab.docker(1, "rm -f store");
    tf.apply();
    assert_eq!(limits(), before);
}

fn a_restarted_container_does_not_start_without_its_separate_wal() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    lab.docker(1, &(run_command("-v /var/lib/disk:/disk", &image(2)) + " --wal-dir=/disk/wal"));
    eventually("etcd to serve", || etcdctl("put kept yes").code == 0);
    import(tf.set(&cluster(&(members(&[1]) + "extra_args = { snapshot-count = 777 }")))).exits(0);
    tf.apply();
    lab.on(1, "docker kill store; mv /var/lib/disk/wal /var/lib/away; if docker start store; then exit 1; fi");
    lab.on(1, "mv /var/lib/away /var/lib/disk/wal");
    tf.apply();
    assert_eq!(etcdctl("get kept --print-value-only").exits(0).text.trim(), "yes");
}

fn a_container_under_podman_is_imported() {
    let lab = Lab::with_systemd(1);
    lab.enable_podman(1, &[2]);
    lab.on(
        1,
        &format!(
            "mkdir /var/lib/store; podman {}",
            run_command("--ulimit nofile=4321:4321 --ulimit nproc=999:999", &image(2))
        ),
    );
    eventually("etcd to serve", || etcdctl("put kept yes").code == 0);
    let (tf, mark) = (lab.terraform(), lab.mark());
    let config = |more: &str| crate::lab::systemd::cluster(&(members(&[1]) + more));
    import(tf.set(&config(""))).exits(0);
    tf.apply();
    assert!(lab.stopped_since(mark).is_empty());
    tf.set(&config("extra_args = { snapshot-count = 777 }")).apply();
    let process =
        lab.on(1, "pid=$(podman inspect -f '{{.State.Pid}}' store); cat /proc/$pid/limits /proc/$pid/cmdline");
    assert!(process.contains("--snapshot-count=777") && process.contains("4321"), "{process}");
    assert_eq!(etcdctl("get kept --print-value-only").exits(0).text.trim(), "yes");
}

/// Makes an image on host 1 whose etcd only prints `version`, for the versions that the lab lacks.
fn make_image_that_prints(lab: &Lab, version: &str) {
    let root = lab.file(version);
    write(root.join("usr/local/bin/etcd"), format!("#!/bin/sh\necho 'etcd Version: {version}'\n"));
    shell(&format!(
        "cd '{}'; chmod +x usr/local/bin/etcd; cp --parents -L /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') .
         tar -c . | docker -H {} import - lab/etcd:v{version}",
        root.display(),
        lab.docker_host(1)
    ));
}

/// etcd 3.7 rejects an experimental flag, but it would silently ignore the same setting in a variable.
fn an_experimental_variable_stops_the_upgrade_to_3_7() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |version: &str| cluster(&format!("image = \"lab/etcd:v{version}\"\n{}", members(&[1])));
    lab.docker(1, &format!("tag {} lab/etcd:v3.6.11", image(2)));
    run_etcd(&lab, "-e ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=true", "lab/etcd:v3.6.11");
    import(tf.set(&config("3.6.11"))).exits(0);
    // With no member to ask, the provider asks the old image for the version of the data, and is told 3.6.
    lab.docker(1, "rm -f store");
    make_image_that_prints(&lab, "3.6.11");
    make_image_that_prints(&lab, "3.7.0");

    let said = tf.set(&config("3.7.0")).run("apply -auto-approve").exits(1);
    let created = "events --since 1 --until 0s --filter event=create --filter container=store --format {{.From}}";
    assert_eq!(lab.docker(1, created), "lab/etcd:v3.6.11", "only the container of `docker run` may have been made");
    said.says(&["experimental-initial-corrupt-check"]);
}
