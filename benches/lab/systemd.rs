//! Three members under systemd, beside the same steps by systemctl, and beside Docker on the same hosts.

use crate::floor::Floor;
use crate::lab::Lab;
use crate::lab::systemd::{self, archive, program};
use crate::lab::terraform::{cluster, members};
use crate::{median, median_of_five, quiet, timed};

const THREE: [usize; 3] = [1, 2, 3];

pub fn against_systemctl() {
    let lab = Lab::with_systemd(3);
    let (tf, bare, floor) = (quiet(lab.terraform()), quiet(lab.workspace("bare")), Floor::new(&lab));
    std::fs::remove_file(bare.directory.join("versions.tf")).unwrap();
    THREE.iter().for_each(|&host| lab.enable_docker(host));
    let units = systemd::cluster(&format!(
        "runtime = \"systemd\"\nbinary {{\narchive = {:?}\n}}\n{}",
        archive(2),
        members(&THREE)
    ));
    let clear = || {
        tf.destroy();
        THREE.iter().for_each(|&host| drop(lab.on(host, "rm -rf /var/lib/etcd /etc/flexkube")));
    };
    let first = timed(|| tf.set(&units).apply_only());
    clear();
    let mut samples: [Vec<f64>; 5] = Default::default();
    for round in 0..5 {
        let bare_apply =
            timed(|| bare.set(&format!("resource \"terraform_data\" \"a\" {{ input = {round} }}")).apply_only());
        let by_systemctl = timed(|| floor.create_units(&program(2)));
        let remove = "systemctl kill -s KILL floor; systemctl --quiet disable --now floor; rm -r /var/lib/floor";
        THREE.iter().for_each(|&host| drop(lab.on(host, remove)));
        let create = timed(|| tf.set(&units).apply_only());
        let plan = median_of_five(|| timed(|| tf.has_no_changes()));
        clear();
        tf.set(&cluster(&members(&THREE))).apply_only();
        let plan_under_docker = median_of_five(|| timed(|| tf.has_no_changes()));
        clear();
        let measured = [create, by_systemctl, bare_apply, plan, plan_under_docker];
        samples.iter_mut().zip(measured).for_each(|(samples, sample)| samples.push(sample));
    }
    let jobs =
        ["Create 3 units", "The same by systemctl", "Terraform by itself", "Empty plan", "Empty plan under Docker"];
    println!("| Job | Median (s) | All five |\n|---|---|---|\n| First create, with the upload | {first:.2} | |");
    for (job, samples) in jobs.iter().zip(samples) {
        println!("| {job} | {:.3} | {samples:.3?} |", median(samples.clone()));
    }
}
