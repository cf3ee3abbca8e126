//! Hosts that boot systemd. They run neither Docker nor Podman until a test enables one.

use super::terraform::SSH;
use super::{GROUND, InitSystem, Lab, PROJECT, SUITES, VERSIONS, eventually, image, run, shell};
use std::process::Command;

/// Has the paths of etcd's releases on GitHub.
pub fn releases() -> String {
    format!("{PROJECT}/.tools/etcd/releases")
}

/// The release archive of one of `VERSIONS`, on this machine.
pub fn archive(index: usize) -> String {
    shell(&format!("ls '{}/v{}'/*.tar.gz", releases(), VERSIONS[index]))
}

/// Where every host has that version's etcd already.
pub fn program(index: usize) -> String {
    format!("/opt/etcd/{}/etcd", VERSIONS[index])
}

/// The arguments that run a program which the hosts have, and so spare the upload.
pub fn preinstalled(index: usize) -> String {
    format!("runtime = \"systemd\"\nbinary {{\npath = {:?}\n}}\n", program(index))
}

/// The cluster `main`, with no image.
pub fn cluster(body: &str) -> String {
    format!("resource \"flexkube_etcd_cluster\" \"main\" {{\n{SSH}\n{body}\n}}\n")
}

impl Lab {
    pub fn with_systemd(hosts: usize) -> Self {
        let lab = Self::start(hosts, InitSystem::Systemd);
        for host in 1..=hosts {
            run(Command::new("cp")
                .arg("-al")
                .arg(GROUND.get().unwrap().join("programs"))
                .arg(lab.home(host).join("opt/etcd")));
        }
        lab
    }

    pub(super) fn await_systemd(&self, host: usize) {
        eventually("a host's systemd", || {
            let has_booted = || {
                self.command_on(host, "systemctl")
                    .args(["is-active", "--quiet", "multi-user.target"])
                    .status()
                    .unwrap()
                    .success()
            };
            self.path(host, "/run/lab").exists()
                && self.path(host, "/run/systemd/private").exists()
                && self.path(host, "/run/sshd.pid").exists()
                && has_booted()
        });
        self.events.follow_journal(host, self.home(host), self.init(host));
    }

    /// It has the lab's images.
    pub fn enable_docker(&self, host: usize) {
        self.on(host, "systemctl --quiet enable --now docker");
    }

    /// `images` are indexes into `VERSIONS`.
    pub fn enable_podman(&self, host: usize, images: &[usize]) {
        self.on(host, "systemctl --quiet enable --now podman.socket; systemctl --quiet enable podman-restart");
        for &index in images {
            let root = self.home(host).join("root.tar");
            run(Command::new("tar")
                .arg("-cf")
                .arg(&root)
                .arg("-C")
                .arg(format!("{PROJECT}/.tools/etcd/{}/root", SUITES[index]))
                .arg("."));
            self.on(host, &format!("podman import -q -c ENV=PATH=/usr/local/bin -c 'CMD=[\"/usr/local/bin/etcd\"]' /run/lab/root.tar {}", image(index)));
            std::fs::remove_file(root).unwrap();
        }
    }

    /// Every unit for etcd that is in `/etc`, and every container, running or not, as `<runtime>:<name>`.
    pub fn units_and_containers(&self, host: usize) -> Vec<String> {
        let listed = self.on(
            host,
            r"find /etc/systemd/system -maxdepth 1 -type f -name '*.service' -printf 'systemd:%f\n' | sed 's/.service$//'
              [ ! -e /run/docker.pid ] || docker ps -a --format 'docker:{{.Names}}'
              [ ! -e /run/podman/podman.sock ] || podman ps -a --format 'podman:{{.Names}}'",
        );
        listed.lines().map(String::from).collect()
    }

    /// One of `systemctl show`'s.
    #[track_caller]
    pub fn unit_property(&self, host: usize, unit: &str, name: &str) -> String {
        self.on(host, &format!("systemctl show --value -p {name} {unit}"))
    }

    /// The arguments of the unit's process, after its program.
    #[track_caller]
    pub fn unit_arguments(&self, host: usize, unit: &str) -> Vec<String> {
        let command =
            super::read(self.path(host, &format!("/proc/{}/cmdline", self.unit_property(host, unit, "MainPID"))));
        command.split_terminator('\0').skip(1).map(String::from).collect()
    }

    pub fn reboot(&self, host: usize) {
        self.power_off(host);
        self.boot(&[host]);
    }
}
