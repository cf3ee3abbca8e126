//! The same safe steps with the Docker CLI or systemctl on each host: no SSH, and certificates that are already there.

use crate::lab::load::{Credentials, block_on};
use crate::lab::{Lab, image, ip, read, shell, write};
use etcd_client::{Client, MemberAddOptions};
use std::process::Command;
use std::time::Duration;

pub struct Floor<'a> {
    lab: &'a Lab,
    pub login: Credentials,
}

fn peer_url(host: usize) -> String {
    format!("https://{}:2380", ip(host))
}

async fn until<T, E>(mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
    loop {
        if let Ok(value) = attempt().await {
            return value;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

impl<'a> Floor<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let names = (1..=5).map(|host| format!("IP:{}", ip(host))).collect::<Vec<_>>().join(",");
        shell(&format!(
            "cd '{}'; new='openssl req -x509 -newkey rsa:2048 -noenc'; $new -keyout ca.key -subj /CN=ca >ca.crt
             $new -keyout leaf.key -subj /CN=leaf -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName={names} >leaf.crt",
            lab.file("").display()
        ));
        for (host, name) in
            (1..=lab.size()).flat_map(|host| ["ca.crt", "leaf.crt", "leaf.key"].map(|name| (host, name)))
        {
            write(lab.path(host, &format!("/etc/floor/{name}")), read(lab.file(name)));
        }
        Self {
            lab,
            login: Credentials {
                ca: read(lab.file("ca.crt")),
                certificate: read(lab.file("leaf.crt")),
                key: read(lab.file("leaf.key")),
            },
        }
    }

    /// `tls` and `data` are directories.
    fn flags(&self, (host, members): (usize, usize), state: &str, (tls, data): (&str, &str)) -> String {
        let initial = (1..=members).map(|host| format!("m{host}={}", peer_url(host))).collect::<Vec<_>>().join(",");
        let files = |side| {
            format!(
                "--{side}client-cert-auth --{side}trusted-ca-file={tls}/ca.crt --{side}cert-file={tls}/leaf.crt --{side}key-file={tls}/leaf.key "
            )
        };
        let (client, peer) = (self.login.url(host), peer_url(host));
        format!(
            "--name=m{host} --data-dir={data} {} --listen-client-urls={client} --advertise-client-urls={client} \
             --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster={initial} --initial-cluster-state={state}",
            ["", "peer-"].map(files).concat()
        )
    }

    fn run(&self, host: usize, members: usize, state: &str) -> std::process::Child {
        let arguments = format!(
            "-H {} run -d --name floor --network host -v /etc/floor:/tls -v /var/lib/floor:/data {} etcd {}",
            self.lab.docker_host(host),
            image(2),
            self.flags((host, members), state, ("/tls", "/data"))
        );
        Command::new("docker").args(arguments.split_whitespace()).stdout(std::process::Stdio::null()).spawn().unwrap()
    }

    pub fn create_units(&self, program: &str) {
        self.start_three(|host| {
            let flags = self.flags((host, 3), "new", ("/etc/floor", "/var/lib/floor"));
            let unit = format!("[Service]\nExecStart={program} {flags}\n[Install]\nWantedBy=multi-user.target\n");
            write(self.lab.path(host, "/etc/systemd/system/floor.service"), unit);
            self.lab.command_on(host, "systemctl").args(["--quiet", "enable", "--now", "floor"]).spawn().unwrap()
        });
    }

    async fn serving(&self, host: usize) -> Client {
        until(async || {
            let mut client = self.login.connect(&self.login.url(host)).await?;
            client.get("a", None).await.map(|_| client)
        })
        .await
    }

    /// The leader's host, and each host's member ID.
    async fn leader(&self) -> (usize, Vec<u64>) {
        let mut client = self.serving(1).await;
        let mut members = client.member_list().await.unwrap().members().to_vec();
        members.sort_by_key(|member| member.peer_urls()[0].clone());
        let (leader, ids): (_, Vec<_>) =
            (client.status().await.unwrap().leader(), members.iter().map(|member| member.id()).collect());
        (ids.iter().position(|id| *id == leader).unwrap() + 1, ids)
    }

    pub fn create(&self) {
        self.start_three(|host| self.run(host, 3, "new"));
    }

    fn start_three(&self, start: impl FnMut(usize) -> std::process::Child) {
        [1, 2, 3].map(start).iter_mut().for_each(|command| assert!(command.wait().unwrap().success()));
        block_on(futures::future::join_all(
            [1, 2, 3].map(async |host| self.serving(host).await.put("a", "b", None).await.unwrap()),
        ));
    }

    pub fn grow(&self) {
        block_on(async {
            let mut leader = self.serving(self.leader().await.0).await;
            for host in [4, 5] {
                let added = until(async || {
                    leader.member_add([peer_url(host)], Some(MemberAddOptions::new().with_is_learner())).await
                })
                .await;
                self.run(host, host, "existing").wait().unwrap();
                until(async || leader.member_promote(added.member().unwrap().id()).await).await;
                self.serving(host).await;
            }
        });
    }

    pub fn roll(&self) {
        block_on(async {
            let (leader, ids) = self.leader().await;
            for host in (1..=5).filter(|host| *host != leader).chain([leader]) {
                if host == leader {
                    self.serving(leader).await.move_leader(ids[leader % 5]).await.unwrap();
                }
                self.lab.docker(host, "stop -t 30 floor");
                self.lab.docker(host, "rm floor");
                self.run(host, 5, "existing").wait().unwrap();
                self.serving(host).await;
            }
        });
    }

    pub fn remove_the_leader(&self) {
        block_on(async {
            let (leader, ids) = self.leader().await;
            self.serving(leader).await.move_leader(ids[leader % 5]).await.unwrap();
            let mut heir = self.serving(leader % 5 + 1).await;
            until(async || heir.member_remove(ids[leader - 1]).await).await;
        });
    }

    pub fn clear(&self) {
        (1..=5).for_each(|host| drop(self.lab.on(host, "docker rm -f floor; rm -r /var/lib/floor")));
    }
}
