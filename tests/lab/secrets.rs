//! Searches what Terraform stores for secrets, and sets up clusters that keep their keys on their hosts.

use super::load::Credentials;
use super::terraform::{SSH, Said, Terraform, cluster};
use super::{Lab, read};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use std::collections::BTreeSet;
use std::process::Command;

/// The private state holds `access` in base64, which holds keys in PEM. One more layer is for what nobody expects.
const MOST_LAYERS: usize = 4;

/// Bytes that occur only where the secret does.
pub type Secret = Vec<u8>;

/// The cluster `main`, with its SSH key in the provider's block.
pub fn cluster_without_secrets(body: &str) -> String {
    format!("provider \"flexkube\" {{\n{SSH}\n}}\n{}", cluster(body).replace(SSH, "ssh {}"))
}

pub fn cluster_with_keys_on_hosts(body: &str) -> String {
    cluster_without_secrets(&format!("key_storage = \"hosts\"\n{body}"))
}

/// The private number of each P-256 key in SEC1 that the text holds, in PEM or in JSON.
pub fn keys_in(text: &str) -> BTreeSet<Secret> {
    let first_line = |rest: &str| rest.replace("\\n", "\n").split_whitespace().next().unwrap().to_owned();
    let lines = text.split("-----BEGIN EC PRIVATE KEY-----").skip(1).map(first_line);
    lines.map(|line| BASE64_STANDARD.decode(line).unwrap()[7..39].to_vec()).collect()
}

/// Those of `secrets` that the bytes hold, also below layers of base64.
pub fn found_in(bytes: &[u8], secrets: &BTreeSet<Secret>) -> BTreeSet<Secret> {
    let (mut found, mut layer) = (BTreeSet::new(), vec![bytes.to_vec()]);
    for _ in 0..=MOST_LAYERS {
        let is_there = |secret: &&Secret| layer.iter().any(|bytes| memchr::memmem::find(bytes, secret).is_some());
        found.extend(secrets.iter().filter(is_there).cloned());
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
        let runs = layer.iter().flat_map(|bytes| bytes.split(|byte| !is_base64(byte))).filter(|run| run.len() >= 16);
        let aligned = runs.collect::<BTreeSet<_>>().into_iter().flat_map(|run| (0..4).map(move |start| &run[start..]));
        layer = aligned.filter_map(|run| BASE64_STANDARD.decode(&run[..run.len() / 4 * 4]).ok()).collect();
    }
    found
}

impl Lab {
    /// Every private key below the host's `/etc/flexkube`.
    pub fn keys_on(&self, host: usize) -> BTreeSet<Secret> {
        keys_in(&self.on(host, "mkdir -p /etc/flexkube; find /etc/flexkube -type f ! -name '*.crl' -exec cat {} +"))
    }

    /// The keys of the CAs in the key file of the host's member.
    pub fn ca_keys_on(&self, host: usize) -> BTreeSet<Secret> {
        let file = std::fs::read(self.path(host, &format!("/etc/flexkube/etcd/keys@m{host}/keys.json")));
        let file: serde_json::Value = serde_json::from_slice(&file.unwrap_or_default()).unwrap_or_default();
        keys_in(&file["keys"]["cas"].to_string())
    }

    /// The keys on those hosts, the SSH key, and any other private key in PEM.
    pub fn secrets(&self, hosts: &[usize]) -> BTreeSet<Secret> {
        let of_ssh = read(self.file("id")).lines().nth(4).unwrap().into();
        hosts.iter().flat_map(|&host| self.keys_on(host)).chain([of_ssh, b"PRIVATE KEY-----".into()]).collect()
    }
}

impl Terraform {
    /// From the command `credentials`.
    #[track_caller]
    pub fn issued_credentials(&self) -> Credentials {
        Said::of(&mut self.cli("credentials --to issued --ssh-key id")).exits(0);
        let [ca, certificate, key] =
            ["ca.crt", "client.crt", "client.key"].map(|name| read(self.directory.join("issued").join(name)));
        Credentials { ca, certificate, key }
    }

    pub fn secrets_in_state(&self, secrets: &BTreeSet<Secret>) -> BTreeSet<Secret> {
        found_in(read(self.directory.join("terraform.tfstate")).as_bytes(), secrets)
    }

    /// Applies by way of a saved plan. Gives that plan unpacked, the trace logs and output of both commands, and the state.
    #[track_caller]
    pub fn apply_and_collect(&self) -> Vec<u8> {
        let (traced, mut all) = (self.clone().with_env("TF_LOG", "trace").with_env("TF_LOG_PROVIDER", "trace"), vec![]);
        for command in ["plan -out=saved", "apply saved"] {
            all.extend(traced.run(command).exits(0).text.bytes());
            all.extend(std::fs::read(self.directory.join("log")).unwrap());
        }
        let unpacked = Command::new("unzip").arg("-p").arg(self.directory.join("saved")).output().unwrap();
        assert!(unpacked.status.success());
        [all, unpacked.stdout, read(self.directory.join("terraform.tfstate")).into()].concat()
    }
}
