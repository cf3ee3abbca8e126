//! Long runs under faults.

use crate::lab::systemd;
use crate::lab::terraform::{addresses, cluster, members};
use crate::lab::{Daemon, Lab, eventually, read};
use crate::{median, memory, quiet, timed};
use std::time::{Duration, Instant};

pub fn supervisor() {
    let lab = Lab::new(3);
    let tf = quiet(lab.terraform());
    // Sixty members share two cores here, so their heartbeats are slowed.
    let body = format!(
        "count = 20\nname = \"c${{count.index}}\"\nsize = 3\nhosts = {}\npurge_data = true\nextra_args = {{ heartbeat-interval = 400, election-timeout = 2000 }}",
        addresses(&[1, 2, 3])
    );
    tf.set(&cluster(&body)).run("apply -auto-approve -parallelism=3").exits(0);
    let (logins, log) = (lab.logins(&[1, 2, 3]), lab.file("supervisor.log"));
    let supervisor = Daemon::start(&tf.cli("supervise --listen 9379"), &log);
    let (mut random, start, mut recoveries, mut sizes) = (fastrand::Rng::with_seed(1), Instant::now(), vec![], vec![]);
    while start.elapsed() < Duration::from_secs(600) {
        let (cluster, host, wipes) = (recoveries.len() % 20, random.usize(1..=3), random.bool());
        let name = format!("c{cluster}-000{}", host - 1);
        let (before, awaited) =
            (read(&log).len(), if wipes { format!("promote {name}") } else { format!("start {name}") });
        lab.on(
            host,
            &if wipes { format!("rm -r /var/lib/etcd/{name}.etcd") } else { format!("docker rm -f etcd-{name}") },
        );
        let attributes = &tf.state()["resources"][0]["instances"][cluster]["attributes"];
        let (login, url) = (
            crate::lab::load::Credentials::of(attributes),
            attributes["members"][&name]["client_url"].as_str().unwrap().to_owned(),
        );
        recoveries.push(timed(|| {
            eventually(&awaited, || {
                read(&log)[before..].contains(&awaited)
                    && login.etcdctl(lab.file(""), &url, "--command-timeout=1s get a").code == 0
            })
        }));
        if start.elapsed().as_secs() / 60 > sizes.len() as u64 {
            sizes.push(memory(supervisor.0.id(), "VmRSS").unwrap().round());
        }
    }
    println!(
        "{} faults; back in {:.1} s at the median, {:.1} s at most",
        recoveries.len(),
        median(recoveries.clone()),
        recoveries.iter().copied().fold(0.0, f64::max)
    );
    println!("MiB each minute: {sizes:?}; peak {:.0}", memory(supervisor.0.id(), "VmHWM").unwrap());
    println!("SSH connections to 3 hosts: {}", lab.logins(&[1, 2, 3]) - logins);
}

pub fn killed_applies_under_docker() {
    killed_applies(&Lab::new(5), cluster, Lab::containers);
}

pub fn killed_applies_under_systemd() {
    killed_applies(
        &Lab::with_systemd(5),
        |body| systemd::cluster(&(systemd::preinstalled(2) + body)),
        Lab::units_and_containers,
    );
}

/// Kills each of 50 applies at a random moment, changes the configuration again half of the time, and applies once.
fn killed_applies(lab: &Lab, cluster: fn(&str) -> String, containers: fn(&Lab, usize) -> Vec<String>) {
    const ALL: [usize; 5] = [1, 2, 3, 4, 5];

    let (tf, mut random) = (lab.terraform(), fastrand::Rng::with_seed(1));
    let config = |(hosts, count): &(Vec<usize>, u32)| {
        cluster(&format!("{}purge_data = true\nextra_args = {{ snapshot-count = {count} }}", members(hosts)))
    };
    let mut wanted = (vec![1, 2, 3], 10_000);
    tf.set(&config(&wanted)).apply_only();
    let edit = |(hosts, count): &mut (Vec<usize>, u32), random: &mut fastrand::Rng| match ALL
        .into_iter()
        .find(|host| !hosts.contains(host))
    {
        _ if random.u8(..4) == 0 => *count += 1,
        Some(spare) if random.bool() => hosts[random.usize(..3)] = spare,
        Some(spare) if hosts.len() == 3 => hosts.push(spare),
        _ => drop(hosts.remove(random.usize(..hosts.len()))),
    };
    let (load, mut killed) = (tf.load(&ALL), 0);
    while killed < 50 {
        edit(&mut wanted, &mut random);
        let mut running = tf.set(&config(&wanted)).start("apply -auto-approve");
        std::thread::sleep(Duration::from_millis(random.u64(100..2500)));
        if running.has_ended() {
            running.resume().exits(0);
            continue;
        }
        running.kill();
        killed += 1;
        if random.bool() {
            edit(&mut wanted, &mut random);
        }
        tf.set(&config(&wanted)).apply_only();
        tf.has_no_changes();
        let expected: Vec<_> =
            ALL.iter().filter(|host| wanted.0.contains(host)).map(|host| format!("m{host}")).collect();
        assert_eq!(tf.member_names(wanted.0[0]), expected);
        assert!(
            ALL.iter().all(|&host| containers(lab, host).len() == usize::from(wanted.0.contains(&host))),
            "a stray container"
        );
        load.verify(&tf.credentials(), &wanted.0);
    }
    println!(
        "{killed} killed applies all converged on the next, no acknowledged write was lost, and no two voters were down at once"
    );
}
