//! Clusters that are given a size and hosts, and get their members' names, hosts and ports from the provider.

use crate::lab::Lab;
use crate::lab::terraform::{Terraform, addresses, cluster, member};

crate::tests![
    members_stay_on_their_hosts_for_as_long_as_those_are_listed,
    a_shrink_takes_the_member_that_is_down_and_its_name_is_not_used_again,
    a_size_turns_into_member_blocks_and_back_with_no_restart,
    a_size_of_zero_remembers_the_members_and_a_destroy_does_not,
    two_clusters_share_a_host,
    a_member_that_moves_beside_another_cluster_gets_free_ports_and_keeps_them,
];

fn config(size: usize, hosts: &[usize]) -> String {
    cluster(&format!("size = {size}\nhosts = {}", addresses(hosts)))
}

fn other(size: usize, hosts: &[usize]) -> String {
    cluster(&format!("name = \"other\"\nsize = {size}\nhosts = {}", addresses(hosts))).replace("\"main\"", "\"other\"")
}

/// Each member as `<name>@<host>`. The hosts' containers must agree with the state.
#[track_caller]
fn placed(lab: &Lab, tf: &Terraform) -> String {
    let on = |host| lab.containers(host).into_iter().map(move |name| format!("{}@{host}", &name["etcd-".len()..]));
    let mut found: Vec<_> = (1..=lab.size()).flat_map(on).collect();
    found.sort();
    let members = tf.cluster()["members"].as_object().unwrap().clone();
    let stated = members.iter().map(|(name, member)| format!("{name}@{}", &member["host"].as_str().unwrap()[9..]));
    assert_eq!(found, stated.collect::<Vec<_>>());
    found.join(" ")
}

fn members_stay_on_their_hosts_for_as_long_as_those_are_listed() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&config(3, &[3, 1, 2])).apply();
    assert_eq!(placed(&lab, &tf), "etcd-0000@1 etcd-0001@2 etcd-0002@3");
    let (load, runs) = (tf.load(&[1, 2, 3, 4]), lab.runs(&[1, 2, 3]));
    tf.set(&config(3, &[4, 2, 3, 1])).apply();
    tf.set(&config(5, &[4, 2, 3, 1])).refuses(&["5 members need 5 hosts"]);
    assert_eq!(lab.runs(&[1, 2, 3]), runs);
    tf.set(&config(3, &[4, 3, 1])).apply();
    assert_eq!(placed(&lab, &tf), "etcd-0000@1 etcd-0002@3 etcd-0003@4");
    load.verify(&tf.credentials(), &[1, 3, 4]);
}

fn a_shrink_takes_the_member_that_is_down_and_its_name_is_not_used_again() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(3, &[1, 2, 3])).apply_only();
    let load = tf.load(&[1, 2, 3]);
    lab.docker(1, "stop etcd-etcd-0000");
    tf.set(&config(2, &[1, 2, 3])).apply();
    tf.set(&config(3, &[1, 2, 3])).apply();
    assert_eq!(placed(&lab, &tf), "etcd-0001@2 etcd-0002@3 etcd-0003@1");
    load.verify(&tf.credentials(), &[1, 2, 3]);
}

fn a_size_turns_into_member_blocks_and_back_with_no_restart() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&config(2, &[1, 2])).apply_only();
    let runs = lab.runs(&[1, 2]);
    tf.set(&cluster(&(member("etcd-0000", 1, "") + &member("etcd-0001", 2, "")))).apply();
    tf.set(&config(2, &[1, 2])).apply();
    assert_eq!(lab.runs(&[1, 2]), runs);
}

fn a_size_of_zero_remembers_the_members_and_a_destroy_does_not() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    tf.set(&config(2, &[1, 2])).apply_only();
    let load = tf.load(&[1, 2, 3]);
    tf.set(&config(2, &[1, 3])).apply_only();
    load.allowing_down(2, || tf.set(&config(0, &[1, 3])).apply());
    assert_eq!(placed(&lab, &tf), "");
    tf.set(&config(2, &[1, 3])).apply().says(&["resumed earlier data"]);
    assert_eq!(placed(&lab, &tf), "etcd-0000@1 etcd-0002@3");
    load.verify(&tf.credentials(), &[1, 3]);
    // Created anew, its members would have other names.
    tf.destroy();
    tf.set(&config(1, &[3])).refuses(&["does not fit these members", "etcd-0002 at https://10.77.0.13:2380"]);
}

fn two_clusters_share_a_host() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    tf.set(&(config(1, &[1]) + &other(1, &[1]))).apply();
    // Whichever comes first gets the usual ports.
    let endpoint = |name| tf.resource(&format!("flexkube_etcd_cluster.{name}"))["endpoints"][0].clone();
    let endpoints = ["main", "other"].map(endpoint);
    assert!([2379, 2479].iter().all(|port| endpoints.contains(&format!("https://10.77.0.11:{port}").into())));
    let mark = lab.mark();
    tf.set(&(config(1, &[2]) + &other(1, &[1]))).apply();
    assert_eq!([lab.containers(1), lab.stopped_since(mark)], [["etcd-other-0000"], ["etcd-0000"]]);
}

fn a_member_that_moves_beside_another_cluster_gets_free_ports_and_keeps_them() {
    let lab = Lab::new(3);
    let tf = lab.terraform();
    let ports = "client_port = 2479\npeer_port = 2480";
    let third = cluster(&format!("name = \"third\"\nsize = 1\nhosts = {}\n{ports}", addresses(&[3])));
    // These hold the usual ports on host 1, and the next ones on host 3.
    let neighbours = config(1, &[1]) + &third.replace("\"main\"", "\"third\"");
    tf.set(&neighbours).apply_only();
    let endpoint = || tf.resource("flexkube_etcd_cluster.other")["endpoints"][1].clone();
    tf.set(&(neighbours.clone() + &other(2, &[1, 2]))).apply_only();
    assert_eq!(endpoint(), "https://10.77.0.12:2479");
    tf.set(&(neighbours.clone() + &other(2, &[1, 3]))).apply();
    tf.set(&(neighbours.clone() + &other(0, &[1, 3]))).apply_only();
    tf.set(&(neighbours + &other(2, &[1, 3]))).apply_only().says(&["resumed earlier data"]);
    assert_eq!(endpoint(), "https://10.77.0.13:2481");
}
