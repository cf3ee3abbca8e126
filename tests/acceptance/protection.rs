//! An apply destroys nothing that is protected, or that its plan did not show.

use crate::lab::Lab;
use crate::lab::terraform::{Terraform, addresses, cluster, members};

crate::tests![
    a_size_that_turns_out_to_be_zero_is_refused_until_a_plan_shows_it,
    member_blocks_that_turn_out_to_be_none_are_refused,
    a_saved_plan_with_an_unknown_size_empties_nothing_elsewhere,
    a_size_of_zero_is_applied_beside_other_unknown_values,
    one_edit_cannot_lift_the_protection_and_restore,
    the_protection_can_be_lifted_while_the_cluster_is_down,
    an_unknown_value_in_the_provider_block_is_not_read_as_unset,
];

/// `terraform_data.late.output` is unknown in any plan that changes `value`.
fn late(value: &str) -> String {
    format!("resource \"terraform_data\" \"late\" {{\ninput = {value}\n}}\n")
}

fn of_late_size(size: usize) -> String {
    cluster(&format!("purge_data = true\nsize = terraform_data.late.output\nhosts = {}", addresses(&[1])))
        + &late(&size.to_string())
}

fn with_a_key(lab: &Lab, config: &str) -> Terraform {
    let tf = lab.terraform();
    tf.set(config).apply_only();
    tf.etcdctl(1, "put kept yes");
    tf
}

fn a_size_that_turns_out_to_be_zero_is_refused_until_a_plan_shows_it() {
    let lab = Lab::new(1);
    let tf = with_a_key(&lab, &of_late_size(1));
    tf.set(&of_late_size(0)).run("apply -auto-approve").exits(1);
    assert_eq!(tf.value(1, "kept"), "yes");
    tf.has_changes().says(&["all of its data is deleted"]);
    tf.apply();
    assert_eq!((lab.containers(1), lab.on(1, "find /var/lib/etcd -name db")), (vec![], String::new()));
}

fn member_blocks_that_turn_out_to_be_none_are_refused() {
    let lab = Lab::new(1);
    let blocks = "dynamic \"member\" {\nfor_each = terraform_data.late.output\ncontent {\nname = member.value\npeer_address = \"10.77.0.11\"\n}\n}";
    let tf = with_a_key(&lab, &(cluster(blocks) + &late("[\"m1\"]")));
    tf.set(&(cluster(blocks) + &late("[]"))).run("apply -auto-approve").exits(1);
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn a_saved_plan_with_an_unknown_size_empties_nothing_elsewhere() {
    let lab = Lab::new(1);
    let tf = with_a_key(&lab, &of_late_size(1));
    tf.set(&of_late_size(0)).run("plan -out=saved").exits(0);
    std::fs::remove_dir_all(tf.directory.join(".terraform")).unwrap();
    assert_eq!(tf.run("apply saved").code, 1);
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn a_size_of_zero_is_applied_beside_other_unknown_values() {
    let lab = Lab::new(1);
    let config = |size: usize| {
        let unknown = "extra_args = { snapshot-count = terraform_data.late.output }";
        cluster(&format!("size = {size}\nhosts = {}\n{unknown}", addresses(&[1]))) + &late(&format!("100{size}"))
    };
    let tf = with_a_key(&lab, &config(1));
    tf.set(&config(0)).has_changes().says(&["will stop"]);
    tf.apply();
    assert!(lab.containers(1).is_empty());
}

const RESTORE: &str = "restore {\nid = \"1\"\nfrom = \"s.db\"\n}";

fn protected_with_a_snapshot(lab: &Lab) -> Terraform {
    let tf = with_a_key(lab, &cluster(&(members(&[1]) + "deletion_protection = true")));
    tf.save_snapshot("s.db");
    tf.etcdctl(1, "put later yes");
    tf
}

fn one_edit_cannot_lift_the_protection_and_restore() {
    let lab = Lab::new(1);
    let tf = protected_with_a_snapshot(&lab);
    tf.set(&cluster(&(members(&[1]) + RESTORE))).run("apply -auto-approve").exits(1);
    assert_eq!(tf.value(1, "later"), "yes");
}

fn the_protection_can_be_lifted_while_the_cluster_is_down() {
    let lab = Lab::new(1);
    let tf = protected_with_a_snapshot(&lab);
    lab.on(1, "docker rm -f etcd-m1; rm -r /var/lib/etcd");
    tf.set(&cluster(&members(&[1]))).apply_only().says(&["no quorum"]);
    tf.set(&cluster(&(members(&[1]) + RESTORE))).apply();
    assert_eq!(tf.value(1, "kept"), "yes");
}

fn an_unknown_value_in_the_provider_block_is_not_read_as_unset() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |run: u32| {
        let provider =
            "provider \"flexkube\" {\nssh {\nbastion {\naddress = terraform_data.late.output.bastion\n}\n}\n}\n";
        cluster(&members(&[1])) + provider + &late(&format!("{{ bastion = \"10.77.0.12\", run = {run} }}"))
    };
    tf.set(&config(1)).apply_only();
    let logins = lab.logins(&[1]);
    tf.set(&config(2)).has_changes().says(&["1 to change"]);
    assert_eq!(lab.logins(&[1]), logins, "the plan has no bastion to go through");
    tf.apply();
}
