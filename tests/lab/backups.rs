//! Archives, age keys and restores, as a user handles them.

use super::terraform::{Said, Terraform, cluster, members};
use super::{Daemon, eventually, provider, read};
use serde_json::Value;
use std::path::PathBuf;

/// The cluster `main`, restored from `from`. Every call with other arguments gives the restore a new `id`.
pub fn restored(hosts: &[usize], from: &str, point: &str) -> String {
    cluster(&(members(hosts) + &restore_block(from, point)))
}

pub fn restore_block(from: &str, point: &str) -> String {
    format!("restore {{\nid = {:?}\nfrom = {from:?}\n{point}\n}}\n", format!("{from} {point}").replace('\n', " "))
}

impl Terraform {
    /// Starts a supervisor that archives to `to`, and waits until the archive has the cluster's present revision.
    pub fn start_archiving(&self, to: &str, flags: &str) -> Daemon {
        let command = self.cli(&format!("supervise --interval 1s --archive-to {to} {flags}"));
        let supervisor = Daemon::start(&command, &self.directory.join("supervisor.log"));
        self.await_archive(to, 1);
        supervisor
    }

    pub fn supervisor_log(&self) -> String {
        read(self.directory.join("supervisor.log"))
    }

    /// Runs each of these with etcdctl, on the member of host 1.
    pub fn change(&self, commands: &[&str]) {
        for command in commands {
            self.etcdctl(1, command);
        }
    }

    pub fn revision(&self, host: usize) -> i64 {
        let answer: Value = serde_json::from_str(&self.etcdctl(host, "get none -w json")).unwrap();
        answer["header"]["revision"].as_i64().unwrap()
    }

    /// Waits until the archive has the revision that the host's member has now, and gives that.
    pub fn await_archive(&self, location: &str, host: usize) -> i64 {
        let revision = self.revision(host);
        eventually(&format!("revision {revision} in the archive"), || {
            self.restorable(location).last().is_some_and(|(_, last)| *last >= revision)
        });
        revision
    }

    pub fn verify(&self, arguments: &str) -> Said {
        Said::of(self.tool(provider()).arg("verify").args(arguments.split_whitespace()))
    }

    /// The first and last revision of each stretch that `verify` reports.
    pub fn restorable(&self, arguments: &str) -> Vec<(i64, i64)> {
        let report: Value = serde_json::from_str(&self.verify(&format!("--json {arguments}")).text).unwrap_or_default();
        let ends = |span: &Value| (span["first_revision"].as_i64().unwrap(), span["last_revision"].as_i64().unwrap());
        report["restorable"].as_array().into_iter().flatten().map(ends).collect()
    }

    /// The files of the one cluster in the directory `archive` whose names hold `kind`, the oldest first.
    pub fn archived_files(&self, kind: &str) -> Vec<PathBuf> {
        let directory = std::fs::read_dir(self.directory.join("archive")).unwrap().next().unwrap().unwrap().path();
        let all = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = all.filter(|path| path.file_name().unwrap().to_str().unwrap().contains(kind)).collect();
        files.sort();
        files
    }

    /// Writes an age identity to `file`, and gives its public key.
    pub fn age_key(&self, file: &str) -> String {
        Said::of(self.tool("age-keygen").args(["-o", file])).exits(0);
        Said::of(self.tool("age-keygen").args(["-y", file])).exits(0).text.trim().into()
    }

    /// Runs a script in the workspace.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        Said::of(self.tool("bash").args(["-euo", "pipefail", "-c", script])).exits(0).text.trim().into()
    }

    /// The value of one of the supervisor's metrics, if it has one.
    pub fn metric(&self, name: &str) -> Option<i64> {
        let all = Said::of(self.tool("curl").args(["-s", "http://127.0.0.1:9379/metrics"])).text;
        all.lines().find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse().ok()
    }
}
