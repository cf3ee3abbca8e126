//! Terraform accepts the result of an apply, even if the hosts have changed since the plan.

use crate::lab::terraform::{cluster, members};
use crate::lab::{Lab, image};

crate::tests![a_saved_plan_applies_after_the_container_was_removed, mounts_may_be_reordered_with_no_restart,];

fn a_saved_plan_applies_after_the_container_was_removed() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    let id = tf.cluster()["id"].clone();
    tf.set(&cluster(&(members(&[1]) + "\npurge_data = true"))).run("plan -out=saved").exits(0);
    lab.docker(1, "rm -f etcd-m1");
    tf.run("apply saved").exits(0);
    assert_eq!(tf.cluster()["id"], id);
    tf.has_no_changes();
}

fn mounts_may_be_reordered_with_no_restart() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |names: [&str; 2]| {
        let (image, docker) = (image(2), lab.docker_host(1));
        let mounts = names.map(|name| format!("mount {{\nsource = \"/var/lib/{name}/\"\ntarget = \"/{name}\"\n}}\n"));
        format!(
            "resource \"flexkube_containers\" \"main\" {{\nhost_configured_container {{\nname = \"a\"\ncontainer {{\n\
             config {{\nname = \"one\"\nimage = {image:?}\nnetwork_mode = \"host\"\n{}}}\n\
             runtime {{\ndocker {{\nhost = {docker:?}\n}}\n}}\n}}\n}}\n}}",
            mounts.concat()
        )
    };
    tf.set(&config(["a", "b"])).apply();
    let runs = lab.runs(&[1]);
    tf.set(&config(["b", "a"])).apply();
    assert_eq!(lab.runs(&[1]), runs);
}
