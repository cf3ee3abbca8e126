//! The Go provider's own three-member configuration, beside the floor.

use crate::floor::Floor;
use crate::lab::load::{Credentials, Load, block_on};
use crate::lab::terraform::{SSH, Terraform, member_resource};
use crate::lab::{Lab, PROJECT, image, ip, read};
use crate::{median, median_of_five, quiet, timed};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const FIVE: [usize; 5] = [1, 2, 3, 4, 5];

fn workspace(lab: &Lab) -> Terraform {
    let tf = quiet(lab.terraform()).with_env("TF_VAR_ssh_private_key", read(lab.file("id")));
    std::fs::remove_file(tf.directory.join("versions.tf")).unwrap();
    tf.set(&read(format!("{PROJECT}/tests/fixtures/go/ssh-three/main.tf")));
    tf
}

fn with(tf: &Terraform, hosts: &[usize], version: usize) -> Terraform {
    let members: BTreeMap<_, _> = hosts.iter().map(|&host| (format!("m{host}"), ip(host))).collect();
    tf.clone()
        .with_env("TF_VAR_members", serde_json::to_string(&members).unwrap())
        .with_env("TF_VAR_image", image(version))
}

/// etcd changes its membership only once its members have been connected for five seconds.
fn settle() {
    std::thread::sleep(Duration::from_millis(5500));
}

pub fn against_the_floor() {
    let lab = Lab::new(5);
    let (tf, bare, floor) = (workspace(&lab), quiet(lab.workspace("bare")), Floor::new(&lab));
    std::fs::remove_file(bare.directory.join("versions.tf")).unwrap();
    FIVE.iter().for_each(|&host| drop(lab.docker(host, &format!("tag {} lab/again:v1", image(2)))));
    let mut samples = BTreeMap::<&str, [Vec<f64>; 2]>::new();
    let (create, plan, grow, roll) =
        ("1 Create 3 members (s)", "2 Plan with nothing to do (s)", "3 Grow 3 to 5 (s)", "4 Roll 5 members (s)");
    let pause = "5 Longest pause while the leader is removed (ms)";
    for round in 0..5 {
        let mut note = |job, column: usize, value| samples.entry(job).or_default()[column].push(value);
        let bare_apply =
            timed(|| bare.set(&format!("resource \"terraform_data\" \"a\" {{ input = {round} }}")).apply_only());
        note(create, 1, bare_apply + timed(|| floor.create()));
        note(plan, 1, timed(|| bare.has_no_changes()));
        settle();
        note(grow, 1, bare_apply + timed(|| floor.grow()));
        note(roll, 1, bare_apply + timed(|| floor.roll()));
        let (load, start) =
            (Load::every(Duration::from_millis(40), std::slice::from_ref(&floor.login), &FIVE), Instant::now());
        floor.remove_the_leader();
        note(pause, 1, load.longest_pause(start).as_secs_f64() * 1000.0);
        drop(load);
        floor.clear();

        let (three, logins) = (with(&tf, &FIVE[..3], 2), lab.logins(&FIVE));
        note(create, 0, timed(|| three.apply_only()));
        note("6 SSH connections to create 3", 0, (lab.logins(&FIVE) - logins) as f64);
        note(plan, 0, timed(|| three.has_no_changes()));
        let login = Credentials::of(&tf.resource("flexkube_etcd_cluster.etcd"));
        let (load, start, logins) = (
            Load::every(Duration::from_millis(40), std::slice::from_ref(&login), &FIVE[..3]),
            Instant::now(),
            lab.logins(&FIVE),
        );
        let again = |tf: Terraform| tf.with_env("TF_VAR_image", "lab/again:v1");
        again(three).apply_only();
        note("7 SSH connections to roll 3", 0, (lab.logins(&FIVE) - logins) as f64);
        note("8 Longest pause while 3 roll (ms)", 0, load.longest_pause(start).as_secs_f64() * 1000.0);
        drop(load);
        settle();
        note(grow, 0, timed(|| again(with(&tf, &FIVE, 2)).apply_only()));
        note(roll, 0, timed(|| with(&tf, &FIVE, 2).apply_only()));
        let leads = |host: &usize| {
            login.etcdctl(lab.file(""), &login.url(*host), "endpoint status").text.split(", ").nth(4) == Some("true")
        };
        let others: Vec<_> = FIVE.into_iter().filter(|host| !leads(host)).collect();
        let (load, start) =
            (Load::every(Duration::from_millis(40), std::slice::from_ref(&login), &FIVE), Instant::now());
        with(&tf, &others, 2).apply_only();
        note(pause, 0, load.longest_pause(start).as_secs_f64() * 1000.0);
        with(&tf, &others, 2).destroy();
        FIVE.iter().for_each(|&host| drop(lab.on(host, "rm -rf /var/lib/etcd /etc/flexkube")));
    }
    println!("| Job | Provider | Floor | Provider's five |\n|---|---|---|---|");
    for (job, [ours, floor]) in samples {
        let floor = if floor.is_empty() { String::new() } else { format!("{:.2}", median(floor)) };
        println!("| {} | {:.2} | {floor} | {ours:.2?} |", &job[2..], median(ours.clone()));
    }
}

/// The hosts 3 and 4 die in turn, and each time the other takes the member's place.
pub fn replacing_a_dead_host() {
    let lab = Lab::new(4);
    let tf = workspace(&lab);
    with(&tf, &[1, 2, 3], 2).apply_only();
    let replace = |dead: usize| {
        lab.unplug(dead);
        settle();
        let took = timed(|| with(&tf, &[1, 2, 7 - dead], 2).apply_only());
        lab.plug(dead);
        lab.on(dead, &format!("docker rm -f etcd-m{dead}; rm -r /var/lib/etcd /etc/flexkube"));
        took
    };
    let times = [3, 4, 3, 4, 3].map(replace);
    println!("Replacing a dead host: {:.1} s; all five: {times:.1?}", median(times.into()));
}

/// Passes bytes on after `delay`, without holding up those behind them.
async fn relay(mut from: tokio::net::tcp::OwnedReadHalf, mut to: tokio::net::tcp::OwnedWriteHalf, delay: Duration) {
    let (sender, mut queue) = tokio::sync::mpsc::unbounded_channel();
    let receive = async move {
        let mut buffer = vec![0; 65_536];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            sender.send((tokio::time::Instant::now() + delay, buffer[..count].to_vec())).ok();
        }
    };
    let send = async move {
        while let Some((due, bytes)) = queue.recv().await {
            tokio::time::sleep_until(due).await;
            to.write_all(&bytes).await.ok();
        }
    };
    tokio::join!(receive, send);
}

/// Port 2200 + n here leads to host n's sshd, a round trip away.
async fn distant(host: usize, round_trip: Duration) {
    let listener = TcpListener::bind(("127.0.0.1", 2200 + host as u16)).await.unwrap();
    while let Ok((near, _)) = listener.accept().await {
        tokio::spawn(async move {
            tokio::time::sleep(round_trip).await;
            let Ok(far) = TcpStream::connect((ip(host), 22)).await else { return };
            [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
            let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
            tokio::join!(relay(near_in, far_out, round_trip / 2), relay(far_in, near_out, round_trip / 2));
        });
    }
}

pub fn with_latency() {
    let lab = Lab::new(4);
    let tf = with(&workspace(&lab), &[1, 2, 3], 2);
    tf.apply_only();
    let near = median_of_five(|| timed(|| tf.has_no_changes()));
    std::thread::spawn(|| {
        block_on(futures::future::join_all([1, 2, 3].map(|host| distant(host, Duration::from_millis(50)))))
    });
    let detour = "address = \"127.0.0.1\"\nport = 2200 + tonumber(substr(member.key, 1, 1))";
    tf.set(&read(tf.directory.join("main.tf")).replace(" address = member.value", detour)).apply_only();
    let far = median_of_five(|| timed(|| tf.has_no_changes().never_says("cannot be reached")));
    println!(
        "Plan: {near:.2} s, and {far:.2} s with a round trip of 50 ms, which is {:.0} round trips",
        (far - near) / 0.05
    );
    let with_a_dead_host = || {
        lab.unplug(3);
        let took = timed(|| tf.has_no_changes().says(&["cannot be reached"]));
        lab.plug(3);
        took
    };
    println!("Plan with a dead host: {:.1} s", with_a_dead_host());
    let apart = member_resource(4).replace(".main.", ".etcd.").replace('}', &format!("host {{\n{SSH}\n}}\n}}"));
    tf.set(&(read(tf.directory.join("main.tf")) + &apart)).apply_only();
    println!("And with a member resource: {:.1} s", with_a_dead_host());
}
