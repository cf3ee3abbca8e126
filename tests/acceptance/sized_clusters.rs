//! Clusters that have `size` and `hosts`, where the provider picks the members and their ports.

use crate::lab::terraform::{addresses, cluster};
use crate::lab::{Lab, read, write};

crate::tests![an_interrupted_shrink_removes_no_second_member, two_clusters_that_grow_onto_one_host_get_different_ports];

fn an_interrupted_shrink_removes_no_second_member() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |size: u8| cluster(&format!("size = {size}\nhosts = {}\nanti_affinity = false", addresses(&[1])));
    tf.set(&config(3)).apply_only();
    // A shrink picks the member that is down. Among healthy ones it would pick the last.
    lab.docker(1, "kill etcd-etcd-0000");
    let state = tf.directory.join("terraform.tfstate");
    let state_before = read(&state);
    tf.set(&config(2)).apply_only();
    let runs = lab.runs(&[1]);

    // This is what a kill leaves just before Terraform saves the state.
    write(&state, state_before);
    tf.apply();
    assert_eq!(lab.containers(1), ["etcd-etcd-0001", "etcd-etcd-0002"]);
    assert_eq!(lab.runs(&[1]), runs);
}

fn two_clusters_that_grow_onto_one_host_get_different_ports() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let named = |name: &str, hosts: &[usize]| {
        cluster(&format!("name = {name:?}\nsize = {}\nhosts = {}", hosts.len(), addresses(hosts)))
            .replace("\"main\"", &format!("{name:?}"))
    };
    let endpoints = |name: &str| tf.resource(&format!("flexkube_etcd_cluster.{name}"))["endpoints"].clone();
    // Each is alone on its host, so both get etcd's usual ports, and both find those free on host 3.
    tf.set(&(named("a", &[1]) + &named("b", &[2]))).apply_only();

    tf.set(&(named("a", &[1, 3]) + &named("b", &[2, 3]))).apply();
    assert_eq!(lab.containers(3), ["etcd-a-0001", "etcd-b-0001"]);
    assert_ne!(endpoints("a")[1], endpoints("b")[1]);
}
