//! `flexkube_containers` when a Docker daemon is dead or stalls.

use crate::lab::{Lab, eventually, image, ip};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

crate::tests![a_container_is_given_up_when_its_docker_is_dead, an_interrupted_create_removes_its_containers];

/// `runtime` goes into the `container` block, and `host` beside it.
fn container(name: &str, runtime: &str, host: &str) -> String {
    let config = format!("config {{\nname = {name:?}\nimage = {:?}\nnetwork_mode = \"none\"\n}}", image(2));
    format!("host_configured_container {{\nname = {name:?}\ncontainer {{\n{config}\n{runtime}\n}}\n{host}\n}}\n")
}

fn resource(containers: &[String]) -> String {
    format!("resource \"flexkube_containers\" \"main\" {{\n{}}}\n", containers.concat())
}

fn a_container_is_given_up_when_its_docker_is_dead() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let on = |name: &str, host: usize| {
        let ssh = format!("address = {:?}\nprivate_key = file(\"id\")\nretry_timeout = \"2s\"", ip(host));
        container(name, "", &format!("host {{\nssh {{\n{ssh}\n}}\n}}"))
    };
    tf.set(&resource(&[on("moving", 2)])).apply_only();
    // sshd goes on, so the host itself still answers.
    lab.on(2, "kill -KILL $(cat /run/docker.pid)");

    tf.set(&resource(&[on("moving", 1)])).apply();
    assert_eq!(lab.docker(1, "ps --format {{.Names}}"), "moving");
}

/// Passes requests on to a Docker socket. One that contains `words` is never answered, and is reported on the channel.
fn proxy_that_stalls_at(words: &'static str, socket: PathBuf) -> (SocketAddr, Receiver<()>) {
    let (listener, (report, stalled)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut docker, report) = (UnixStream::connect(&socket).unwrap(), report.clone());
            let (mut from_docker, mut to_client) = (docker.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from_docker, &mut to_client));
            std::thread::spawn(move || {
                let mut buffer = [0; 65536];
                while let Ok(length @ 1..) = client.read(&mut buffer) {
                    if String::from_utf8_lossy(&buffer[..length]).contains(words) {
                        report.send(()).ok();
                        std::io::copy(&mut client, &mut std::io::sink()).ok();
                    } else {
                        docker.write_all(&buffer[..length]).ok();
                    }
                }
                docker.shutdown(Shutdown::Both).ok();
            });
        }
    });
    (address, stalled)
}

/// Terraform keeps no state after a create that failed, so nothing would manage a container that stayed.
fn an_interrupted_create_removes_its_containers() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let (proxy, stalled) = proxy_that_stalls_at("/containers/create?name=second", lab.path(1, "/run/docker.sock"));
    let runtime = format!("runtime {{\ndocker {{\nhost = \"tcp://{proxy}\"\n}}\n}}");
    let config = resource(&["first", "second"].map(|name| container(name, &runtime, "")));

    let running = tf.set(&config).start("apply -auto-approve");
    stalled.recv_timeout(Duration::from_secs(120)).expect("the request for the second container");
    // Until etcd has set up its handler, it ignores the signal with which Docker stops it.
    eventually("the first container to serve", || lab.on(1, "docker logs first 2>&1").contains("serving client"));
    killpg(Pid::from_raw(running.child.id() as i32), Signal::SIGINT).unwrap();
    running.resume().exits(1);
    assert_eq!(lab.containers(1), [""; 0]);
}
