//! A client that shares no code with the provider: it writes steadily, and later looks for every acknowledged write.
//! It also samples the member list, and fails the test if too many voters were down at once.

use super::events::{self, Events};
use super::quorum::Quorum;
use super::terraform::{Said, Terraform};
use super::{Lab, etcd_tool, eventually, ip, write};
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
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

    /// Whether a fresh TLS handshake with the host's member works. A member that does not answer fails the test, so
    /// that it cannot pass for one that refuses.
    #[track_caller]
    pub fn is_admitted(&self, lab: &Lab, host: usize) -> bool {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--http1.1", "--max-time", "60", "--noproxy", "*"]).args(self.flags(&lab.file("")));
        let said = Said::of(curl.arg(self.url(host) + "/version"));
        match said.code {
            0 => true,
            // The handshake failed, the member hung up after it, or its certificate is not trusted.
            35 | 52 | 55 | 56 | 60 => false,
            _ => panic!("{}", said.text),
        }
    }

    /// Writes the files to `directory`, and gives the options that name them, which etcdctl and curl share.
    fn flags(&self, directory: &Path) -> Vec<String> {
        let mut flags = vec![];
        for (flag, text) in [("cacert", &self.ca), ("cert", &self.certificate), ("key", &self.key)] {
            if !text.is_empty() {
                write(directory.join(flag), text);
                flags.extend([format!("--{flag}"), directory.join(flag).display().to_string()]);
            }
        }
        flags
    }

    /// The arguments are split at spaces.
    pub fn etcdctl(&self, directory: PathBuf, url: &str, arguments: &str) -> Said {
        let mut command = etcd_tool("etcdctl");
        command.args(self.flags(&directory));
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
    pub fn member_names(&self, host: usize) -> Vec<String> {
        let name = |line: &str| {
            format!("{}{}", line.split(", ").nth(2).unwrap(), if line.ends_with("true") { "?" } else { "" })
        };
        let mut names: Vec<_> = self.etcdctl(host, "member list").lines().map(name).collect();
        names.sort();
        names
    }

    /// In hexadecimal, as etcd lists it.
    #[track_caller]
    pub fn member_id(&self, host: usize, name: &str) -> String {
        let list = self.etcdctl(host, "member list");
        let line = list.lines().find(|line| line.split(", ").nth(2) == Some(name));
        line.unwrap_or_else(|| panic!("{name} is not in:\n{list}")).split(", ").next().unwrap().into()
    }

    #[track_caller]
    fn endpoint_status(&self, host: usize) -> Value {
        let statuses = self.etcdctl(host, "endpoint status -w json");
        serde_json::from_str::<Value>(statuses.lines().next().unwrap()).unwrap()[0]["Status"].take()
    }

    /// What the host's member says, whatever the state does.
    #[track_caller]
    pub fn cluster_id(&self, host: usize) -> u64 {
        self.endpoint_status(host)["header"]["cluster_id"].as_u64().unwrap()
    }

    /// What the host's member says, whatever the state does.
    #[track_caller]
    pub fn version(&self, host: usize) -> String {
        self.endpoint_status(host)["version"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn value(&self, host: usize, key: &str) -> String {
        self.etcdctl(host, &format!("get {key} --print-value-only"))
    }

    /// Makes the database larger, through host 1.
    pub fn fill(&self, mebibytes: usize) {
        let credentials = self.credentials();
        block_on(async {
            let mut client = credentials.connect(&credentials.url(1)).await.unwrap();
            for index in 0..mebibytes {
                client.put(format!("bulk/{index}"), vec![index as u8; 1 << 20], None).await.unwrap();
            }
        });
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

/// The member list is sampled after a write, and at most this often.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Findings {
    acknowledged: Mutex<Vec<(String, Instant)>>,
    quorum: Mutex<Quorum>,
    sampled: Mutex<Option<Instant>>,
}

impl Findings {
    async fn write(&self, mut client: Client, key: String) -> Result<(), etcd_client::Error> {
        let began = SystemTime::now();
        client.put(&*key, "x", None).await?;
        self.acknowledged.lock().unwrap().push((key, Instant::now()));
        if self.sampled.lock().unwrap().is_none_or(|last| last.elapsed() > SAMPLE_INTERVAL) {
            self.sample(&mut client, began).await?;
        }
        Ok(())
    }

    /// A member answers from its own copy of the list. That is no older than `began` if the member has served a write
    /// or a linearizable read that began then.
    async fn sample(&self, client: &mut Client, began: SystemTime) -> Result<(), etcd_client::Error> {
        let list = client.member_list().await?;
        self.quorum.lock().unwrap().sample(&list, began..SystemTime::now());
        *self.sampled.lock().unwrap() = Some(Instant::now());
        Ok(())
    }
}

pub struct Load {
    findings: Arc<Findings>,
    events: Arc<Events>,
    ended: Option<SystemTime>,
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
        let events = events::CURRENT.with_borrow(Clone::clone).expect("a load starts on the thread of its lab");
        let (findings, stop) = (Arc::<Findings>::default(), CancellationToken::new());
        let targets: Vec<_> =
            logins.iter().flat_map(|login| hosts.iter().map(|&host| (login.clone(), login.url(host)))).collect();
        let (shared, stopped, run) = (findings.clone(), stop.clone(), fastrand::u32(..));
        let writer = std::thread::spawn(move || {
            let writers = targets.iter().enumerate().map(async |(writer, (login, url))| {
                let client = login.connect(url).await.unwrap();
                let mut in_flight = tokio::task::JoinSet::new();
                // A write that a handover drops hangs for seconds, so the next does not wait for it.
                for count in 0.. {
                    let (client, findings, key) =
                        (client.clone(), shared.clone(), format!("load/{run}/{writer}/{count}"));
                    while in_flight.try_join_next().is_some() {}
                    in_flight.spawn(async move {
                        tokio::time::timeout(Duration::from_secs(1), findings.write(client, key)).await.ok();
                    });
                    tokio::time::sleep(interval).await;
                }
            });
            block_on(stopped.run_until_cancelled(futures::future::join_all(writers)));
        });
        let load = Self { findings, events, ended: None, stop, writer: Some(writer) };
        eventually("a write and a member list", || load.findings.sampled.lock().unwrap().is_some());
        load
    }

    #[track_caller]
    pub fn await_a_write(&self) {
        let before = self.findings.acknowledged.lock().unwrap().len();
        eventually("a write", || self.findings.acknowledged.lock().unwrap().len() > before);
    }

    /// The longest time without an acknowledged write since `start`.
    pub fn longest_pause(&self, start: Instant) -> Duration {
        self.await_a_write();
        let acknowledged = self.findings.acknowledged.lock().unwrap();
        acknowledged
            .windows(2)
            .filter(|pair| pair[1].1 > start)
            .map(|pair| pair[1].1 - pair[0].1)
            .max()
            .unwrap_or_default()
    }

    /// Lets up to `voters` be down at once during `work`, in place of one. They may stay down afterwards, but no further
    /// voter may then go down.
    pub fn allowing_down<T>(&self, voters: usize, work: impl FnOnce() -> T) -> T {
        let start = self.events.catch_up();
        let allowance = self.findings.quorum.lock().unwrap().allow(voters, start);
        let outcome = work();
        let end = self.events.catch_up();
        self.findings.quorum.lock().unwrap().end_allowance(allowance, end);
        outcome
    }

    #[track_caller]
    fn check_quorum(&self) {
        let (end, events) = (self.ended.unwrap_or_else(SystemTime::now), self.events.all());
        let violation = self.findings.quorum.lock().unwrap().violation(&events, end);
        if let Some(violation) = violation {
            panic!("{violation}");
        }
    }

    /// What happens to the voters after this is not judged.
    pub fn end(&mut self) {
        self.ended.get_or_insert_with(SystemTime::now);
        self.stop.cancel();
        let failed = self.writer.take().is_some_and(|writer| writer.join().is_err());
        assert!(!failed || std::thread::panicking(), "the load stopped writing");
    }

    /// Fails unless each of the hosts' members has every write that was acknowledged so far, and no more voters
    /// have been down at once than allowed.
    #[track_caller]
    pub fn verify(&self, login: &Credentials, hosts: &[usize]) {
        let acknowledged: Vec<_> =
            self.findings.acknowledged.lock().unwrap().iter().map(|(key, _)| key.clone()).collect();
        for &host in hosts {
            let mut stored = BTreeSet::new();
            eventually(&format!("a read from host {host}"), || {
                let read = block_on(async {
                    let (began, mut client) = (SystemTime::now(), login.connect(&login.url(host)).await?);
                    let mut keys = client.kv_client().max_decoding_message_size(usize::MAX);
                    let read = keys.get("load/", Some(GetOptions::new().with_prefix().with_keys_only())).await?;
                    self.findings.sample(&mut client, began).await.map(|()| read)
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
        self.check_quorum();
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.end();
        if !std::thread::panicking() {
            self.check_quorum();
        }
    }
}
