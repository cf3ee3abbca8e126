//! A client that shares no code with the provider: it writes steadily, and later looks for every acknowledged write.

use super::terraform::{Said, Terraform};
use super::{etcd_tool, eventually, ip, write};
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio_util::sync::CancellationToken;

/// Empty for plain HTTP.
#[derive(Clone, Default)]
pub struct Credentials {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    /// From a cluster's attributes.
    pub fn of(cluster: &Value) -> Self {
        let text = |name| cluster["client_credentials"][name].as_str().unwrap_or_default().to_owned();
        Self { ca: text("ca_certificate"), certificate: text("certificate"), key: text("key") }
    }

    pub fn url(&self, host: usize) -> String {
        format!("http{}://{}:2379", if self.ca.is_empty() { "" } else { "s" }, ip(host))
    }

    pub async fn connect(&self, url: &str) -> Result<Client, etcd_client::Error> {
        let mut options = ConnectOptions::new().with_connect_timeout(Duration::from_secs(1));
        if !self.ca.is_empty() {
            options = options.with_tls(
                TlsOptions::new()
                    .ca_certificate(Certificate::from_pem(&self.ca))
                    .identity(Identity::from_pem(&self.certificate, &self.key)),
            );
        }
        Client::connect([url], Some(options)).await
    }

    /// The arguments are split at spaces.
    pub fn etcdctl(&self, directory: PathBuf, url: &str, arguments: &str) -> Said {
        let mut command = etcd_tool("etcdctl");
        for (flag, text) in [("cacert", &self.ca), ("cert", &self.certificate), ("key", &self.key)]
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
        {
            write(directory.join(flag), text);
            command.arg(format!("--{flag}={}", directory.join(flag).display()));
        }
        Said::of(command.current_dir(directory).args(["--endpoints", url]).args(arguments.split_whitespace()))
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

impl Terraform {
    pub fn credentials(&self) -> Credentials {
        Credentials::of(&self.cluster())
    }

    #[track_caller]
    pub fn etcdctl(&self, host: usize, arguments: &str) -> String {
        let credentials = self.credentials();
        credentials.etcdctl(self.directory.clone(), &credentials.url(host), arguments).exits(0).text.trim().to_owned()
    }

    /// The member list, as `name` for a voter and `name?` for a learner.
    #[track_caller]
    pub fn roster(&self, host: usize) -> Vec<String> {
        let name = |line: &str| {
            format!("{}{}", line.split(", ").nth(2).unwrap(), if line.ends_with("true") { "?" } else { "" })
        };
        let mut names: Vec<_> = self.etcdctl(host, "member list").lines().map(name).collect();
        names.sort();
        names
    }

    pub fn leader(&self, hosts: &[usize]) -> usize {
        *hosts
            .iter()
            .find(|&&host| self.etcdctl(host, "endpoint status").split(", ").nth(4) == Some("true"))
            .expect("a leader")
    }

    pub fn load(&self, hosts: &[usize]) -> Load {
        Load::start(&[self.credentials()], hosts)
    }
}

pub struct Load {
    acknowledged: Arc<Mutex<Vec<(String, Instant)>>>,
    stop: CancellationToken,
    writer: Option<std::thread::JoinHandle<()>>,
}

impl Load {
    /// Light enough for several labs to share two cores.
    pub fn start(logins: &[Credentials], hosts: &[usize]) -> Self {
        Self::every(Duration::from_millis(60) * (logins.len() * hosts.len()) as u32, logins, hosts)
    }

    /// Writes to each host with each of `logins`, and goes on past failures.
    pub fn every(interval: Duration, logins: &[Credentials], hosts: &[usize]) -> Self {
        let (acknowledged, stop) = (Arc::new(Mutex::new(vec![])), CancellationToken::new());
        let targets: Vec<_> =
            logins.iter().flat_map(|login| hosts.iter().map(|&host| (login.clone(), login.url(host)))).collect();
        let (log, stopped, run) = (acknowledged.clone(), stop.clone(), fastrand::u32(..));
        let writer = std::thread::spawn(move || {
            let writers = targets.iter().enumerate().map(async |(writer, (login, url))| {
                let client = login.connect(url).await.unwrap();
                let mut in_flight = tokio::task::JoinSet::new();
                // A write that a handover drops hangs for seconds, so the next does not wait for it.
                for count in 0.. {
                    let (mut client, log, key) = (client.clone(), log.clone(), format!("load/{run}/{writer}/{count}"));
                    while in_flight.try_join_next().is_some() {}
                    in_flight.spawn(async move {
                        if let Ok(Ok(_)) =
                            tokio::time::timeout(Duration::from_secs(1), client.put(&*key, "x", None)).await
                        {
                            log.lock().unwrap().push((key, Instant::now()));
                        }
                    });
                    tokio::time::sleep(interval).await;
                }
            });
            block_on(stopped.run_until_cancelled(futures::future::join_all(writers)));
        });
        let load = Self { acknowledged, stop, writer: Some(writer) };
        load.await_a_write();
        load
    }

    #[track_caller]
    pub fn await_a_write(&self) {
        let before = self.acknowledged.lock().unwrap().len();
        eventually("a write", || self.acknowledged.lock().unwrap().len() > before);
    }

    /// The longest time without an acknowledged write since `start`.
    pub fn longest_pause(&self, start: Instant) -> Duration {
        self.await_a_write();
        let acknowledged = self.acknowledged.lock().unwrap();
        acknowledged
            .windows(2)
            .filter(|pair| pair[1].1 > start)
            .map(|pair| pair[1].1 - pair[0].1)
            .max()
            .unwrap_or_default()
    }

    pub fn end(&mut self) {
        self.stop.cancel();
        self.writer.take().map(|writer| writer.join());
    }

    /// Fails unless each of the hosts' members has every write that was acknowledged so far.
    #[track_caller]
    pub fn verify(&self, login: &Credentials, hosts: &[usize]) {
        let acknowledged: Vec<_> = self.acknowledged.lock().unwrap().iter().map(|(key, _)| key.clone()).collect();
        for &host in hosts {
            let mut stored = BTreeSet::new();
            eventually(&format!("a read from host {host}"), || {
                let read = block_on(async {
                    let mut client =
                        login.connect(&login.url(host)).await?.kv_client().max_decoding_message_size(usize::MAX);
                    client.get("load/", Some(GetOptions::new().with_prefix().with_keys_only())).await
                });
                read.map(|read| stored.extend(read.kvs().iter().map(|pair| pair.key_str().unwrap().to_owned()))).is_ok()
            });
            let lost: Vec<_> = acknowledged.iter().filter(|key| !stored.contains(*key)).collect();
            assert!(
                lost.is_empty(),
                "host {host} lacks {} of {} acknowledged writes, such as {}",
                lost.len(),
                acknowledged.len(),
                lost[0]
            );
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.end();
    }
}
