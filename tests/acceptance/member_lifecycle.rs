//! Members that are resources of their own.

use crate::lab::terraform::{SSH, Terraform, cluster, member, members};
use crate::lab::{Lab, VERSIONS, image, ip, write};

crate::tests![
    members_can_be_resources_of_their_own,
    a_member_resource_repairs_its_own_member,
    member_resources_bring_the_quorum_back,
    a_member_resource_may_be_created_before_its_former_self_is_destroyed,
    the_learner_of_a_killed_member_resource_is_removed,
    a_member_resource_is_imported_with_no_restart;
    slow:
    member_resources_outlive_their_cluster_and_its_host,
];

const THREE: [usize; 3] = [1, 2, 3];

/// The cluster has m1, and the hosts in `apart` have a resource each.
fn config(version: usize, apart: &[usize]) -> String {
    let each: String = apart.iter().map(|&host| format!("m{host} = {:?}\n", ip(host))).collect();
    cluster(&format!("image = {:?}\n{}", image(version), members(&[1])))
        + &format!(
            "resource \"flexkube_etcd_member\" \"more\" {{\nfor_each = {{\n{each}}}\ncluster = flexkube_etcd_cluster.main.access\nname = each.key\npeer_address = each.value\n}}"
        )
}

fn create(lab: &Lab, apart: &[usize]) -> Terraform {
    let tf = lab.terraform();
    tf.set(&config(2, apart)).apply_only();
    tf
}

fn members_can_be_resources_of_their_own() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(1, &[2, 3])).apply().never_says("not managed here");
    assert_eq!(tf.member_names(3), ["m1", "m2", "m3"]);
    let load = tf.load(&THREE);
    tf.set(&config(2, &[2, 3])).apply();
    assert_eq!(THREE.map(|host| tf.version(host)), [VERSIONS[2].as_str(); 3]);
    load.verify(&tf.credentials(), &THREE);
    tf.destroy();
    assert!(THREE.iter().all(|&host| lab.containers(host).is_empty()));
}

fn a_member_resource_repairs_its_own_member() {
    let lab = Lab::new(3);
    let tf = create(&lab, &[2, 3]);
    let (load, runs, id) = (tf.load(&THREE), lab.runs(&[1, 3]), tf.member_id(1, "m2"));
    lab.on(2, "docker rm -f etcd-m2; rm -r /var/lib/etcd");
    tf.has_changes().says(&["Steps for the member m2"]).never_says("main will be updated");
    tf.apply().says(&["1 changed"]);
    assert_eq!((tf.member_names(2).join(" "), lab.runs(&[1, 3])), ("m1 m2 m3".into(), runs));
    assert_ne!(tf.member_id(1, "m2"), id);
    load.verify(&tf.credentials(), &THREE);
}

/// The cluster's own resource comes first, and cannot have a quorum without them.
fn member_resources_bring_the_quorum_back() {
    let lab = Lab::new(3);
    let tf = create(&lab, &[2, 3]);
    let load = tf.load(&THREE);
    load.allowing_down(2, || [2, 3].map(|host| lab.docker(host, &format!("rm -f etcd-m{host}"))));
    tf.apply_only().says(&["which their own resources start"]);
    load.verify(&tf.credentials(), &THREE);
}

fn a_member_resource_may_be_created_before_its_former_self_is_destroyed() {
    let lab = Lab::new(3);
    let tf = create(&lab, &[2, 3]);
    let load = tf.load(&THREE);
    let renamed =
        config(2, &[2, 3]).replace("\"more\" {", "\"renamed\" {\nlifecycle {\ncreate_before_destroy = true\n}");
    tf.set(&renamed).apply().says(&["2 added", "2 destroyed"]);
    assert_eq!(tf.member_names(1), ["m1", "m2", "m3"]);
    load.verify(&tf.credentials(), &THREE);
}

fn the_learner_of_a_killed_member_resource_is_removed() {
    let lab = Lab::new(4);
    let tf = create(&lab, &[2, 3]);
    let load = tf.load(&[1, 2, 3, 4]);
    tf.set(&config(2, &[2, 3, 4])).kill_at("promote m4");
    assert_eq!(tf.member_names(1).iter().filter(|name| name.ends_with('?')).count(), 1);
    tf.set(&config(2, &[3])).apply();
    assert_eq!((tf.member_names(1).join(" "), lab.containers(2), lab.containers(4)), ("m1 m3".into(), vec![], vec![]));
    load.verify(&tf.credentials(), &[1, 3]);
}

fn a_member_resource_is_imported_with_no_restart() {
    let lab = Lab::new(2);
    let tf = create(&lab, &[2]);
    let (load, runs) = (tf.load(&[1, 2]), lab.runs(&[1, 2]));
    tf.run("state rm flexkube_etcd_member.more").exits(0);
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}"));
    tf.run("import flexkube_etcd_member.more[\"m2\"] 10.77.0.11#m2").exits(0);
    tf.apply();
    assert_eq!(lab.runs(&[1, 2]), runs);
    load.verify(&tf.credentials(), &[1, 2]);
    tf.destroy();
    assert!(lab.containers(1).is_empty() && lab.containers(2).is_empty());
}

fn member_resources_outlive_their_cluster_and_its_host() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    let config = |own: &str, apart: &[usize]| {
        cluster(own)
            + &format!(
                "resource \"flexkube_etcd_member\" \"more\" {{\ncount = {}\ncluster = flexkube_etcd_cluster.main.access\n\
                 name = \"m${{{apart:?}[count.index]}}\"\npeer_address = \"10.77.0.1${{{apart:?}[count.index]}}\"\n}}",
                apart.len()
            )
    };
    tf.set(&config(&members(&[1]), &[2, 3])).apply_only();
    tf.etcdctl(1, "put kept yes");
    // The cluster's state is older than the member resources, so it finds them only by sharing a host with one.
    let lose = |host| lab.on(host, "kill $(cat /run/sshd.pid); docker rm -f $(docker ps -aq)");
    let own = member("own", 2, "client_port = 3379\npeer_port = 3380");
    lose(1);
    tf.set(&config(&own, &[2, 3])).apply_only();
    tf.run("apply -auto-approve -replace=flexkube_etcd_cluster.main").exits(0).says(&["resumed earlier data"]);
    // Each resource takes on the member of the next.
    tf.set(&config(&own, &[3, 4])).run("apply -auto-approve -parallelism=1").exits(0);
    assert_eq!(tf.member_names(3), ["m3", "m4", "own"]);

    // Now the state knows of m3.
    lose(2);
    lab.on(1, "/usr/sbin/sshd -f /run/lab/sshd_config");
    tf.set(&config(&member("new", 1, ""), &[3, 4])).apply();
    assert_eq!(
        (tf.member_names(1).join(" "), tf.etcdctl(1, "get kept --print-value-only")),
        ("m3 m4 new".into(), "yes".into())
    );
}
