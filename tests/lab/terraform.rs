//! A Terraform working directory that uses the provider under test.

use super::{Lab, PROJECT, PROVIDER_NAME, ip, provider, read, write};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const SOURCE: &str = "terraform.local/flexkube/flexkube";

#[derive(Clone)]
pub struct Terraform {
    pub directory: PathBuf,
    pub program: &'static str,
    pub env: Vec<(String, String)>,
}

/// What a command printed.
pub struct Said {
    pub code: i32,
    pub text: String,
}

impl Said {
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            code: output.status.code().unwrap_or(-1),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
        }
    }

    /// Terraform wraps its lines.
    pub fn flowed(&self) -> String {
        self.text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(self.flowed().contains(phrase), "{phrase:?} is not in:\n{}", self.text);
        }
        self
    }

    #[track_caller]
    pub fn never_says(self, phrase: &str) -> Self {
        assert!(!self.flowed().contains(phrase), "{phrase:?} is in:\n{}", self.text);
        self
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}", self.text);
        self.never_says("provider has a bug").never_says("bug in the provider")
    }
}

/// Makes Terraform take the provider from `plugins`.
pub(super) fn cli_configuration(plugins: &Path) -> String {
    let overrides = [SOURCE, "registry.terraform.io/flexkube/flexkube"]
        .map(|source| format!("{source:?} = {plugins:?}\n"))
        .concat();
    let tls = format!("\"hashicorp/tls\" = \"{PROJECT}/.tools/tls\"\n");
    format!("provider_installation {{\ndev_overrides {{\n{overrides}{tls}}}\n}}\n")
}

impl Lab {
    pub fn terraform(&self) -> Terraform {
        self.workspace("main")
    }

    pub fn workspace(&self, name: &str) -> Terraform {
        let (directory, plugins) = (self.file(name), self.file("plugins"));
        std::fs::create_dir_all(&plugins).unwrap();
        std::os::unix::fs::symlink(provider(), plugins.join(PROVIDER_NAME)).ok();
        write(self.file("terraformrc"), cli_configuration(&plugins));
        write(
            directory.join("versions.tf"),
            format!("terraform {{\nrequired_providers {{\nflexkube = {{ source = {SOURCE:?} }}\n}}\n}}\n"),
        );
        write(directory.join("id"), read(self.file("id")));
        let env = [("TF_CLI_CONFIG_FILE", self.file("terraformrc")), ("HOME", self.file("home"))];
        let env = env.iter().map(|(name, path)| (name.to_string(), path.display().to_string())).collect();
        Terraform { directory, program: "terraform", env }
    }
}

/// The `ssh` block that logs in to any lab host.
pub const SSH: &str = "ssh {\nprivate_key = file(\"id\")\nretry_timeout = \"2s\"\n}";

/// For a test that depends on which member leads. With etcd's default, a busy machine can cause an election.
pub const STEADY_LEADER: &str = "extra_args = { election-timeout = 5000 }\n";

/// Members named after their hosts: m1 on host 1.
pub fn members(hosts: &[usize]) -> String {
    hosts.iter().map(|&host| member(&format!("m{host}"), host, "")).collect()
}

pub fn member(name: &str, host: usize, more: &str) -> String {
    format!("member {{\nname = {name:?}\npeer_address = {:?}\n{more}\n}}\n", ip(host))
}

/// A `flexkube_etcd_member` of the cluster `main`, named after its host.
pub fn member_resource(host: usize) -> String {
    format!(
        "resource \"flexkube_etcd_member\" \"m{host}\" {{\ncluster = flexkube_etcd_cluster.main.access\nname = \"m{host}\"\npeer_address = {:?}\n}}\n",
        ip(host)
    )
}

pub fn addresses(hosts: &[usize]) -> String {
    format!("{:?}", hosts.iter().map(|&host| ip(host)).collect::<Vec<_>>())
}

/// The cluster `main`, on the newest etcd unless `body` names an image.
pub fn cluster(body: &str) -> String {
    let image = if body.lines().any(|line| line.starts_with("image")) {
        String::new()
    } else {
        format!("image = {:?}", super::image(2))
    };
    format!("resource \"flexkube_etcd_cluster\" \"main\" {{\n{image}\n{SSH}\n{body}\n}}\n")
}

impl Terraform {
    pub fn with_env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.into(), value.to_string()));
        self
    }

    /// With nothing from our own environment but the search path, and S3 keys that are only the lab's.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name != "PATH") {
            command.env_remove(name);
        }
        command
            .current_dir(&self.directory)
            .env("CHECKPOINT_DISABLE", "1")
            .env("TF_IN_AUTOMATION", "1")
            .envs(super::go_settings());
        command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_ACCESS_KEY_ID", "lab")
            .env("AWS_SECRET_ACCESS_KEY", "lab-secret")
            .env("AWS_ENDPOINT_URL", "http://127.0.0.1:8333");
        command.env("TF_LOG_PROVIDER", "debug").env("TF_LOG_PATH", self.directory.join("log")).envs(self.env.clone());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.tool(self.program);
        command.env("TF_CLI_ARGS", "-no-color").args(arguments.split_whitespace());
        command
    }

    /// One of the provider's own commands, on this state.
    pub fn cli(&self, arguments: &str) -> Command {
        let mut command = self.tool(provider());
        command.args(arguments.split_whitespace()).args(["--state", "terraform.tfstate"]);
        command
    }

    pub fn run(&self, arguments: &str) -> Said {
        std::fs::remove_file(self.directory.join("log")).ok();
        let mut said = Said::of(&mut self.command(arguments));
        if said.code != 0 && std::env::var_os("LAB_LOG").is_some() {
            said.text += &self.log();
        }
        said
    }

    /// What the provider logged during the last command.
    pub fn log(&self) -> String {
        let log = std::fs::read_to_string(self.directory.join("log")).unwrap_or_default();
        log.lines()
            .filter(|line| line.contains("provider.terraform-provider-flexkube: "))
            .map(|line| format!("{line}\n"))
            .collect()
    }

    pub fn set(&self, config: &str) -> &Self {
        write(self.directory.join("main.tf"), config);
        self
    }

    /// Applies, and demands two empty plans: one without a refresh, and one with.
    #[track_caller]
    pub fn apply(&self) -> Said {
        let said = self.apply_only();
        self.run("plan -detailed-exitcode -refresh=false").exits(0);
        self.has_no_changes();
        said
    }

    #[track_caller]
    pub fn apply_only(&self) -> Said {
        self.run("apply -auto-approve").exits(0)
    }

    #[track_caller]
    pub fn has_no_changes(&self) -> Said {
        self.run("plan -detailed-exitcode").exits(0)
    }

    #[track_caller]
    pub fn has_changes(&self) -> Said {
        self.run("plan -detailed-exitcode").exits(2)
    }

    #[track_caller]
    pub fn refuses(&self, phrases: &[&str]) -> Said {
        self.run("apply -auto-approve").exits(1).says(phrases)
    }

    #[track_caller]
    pub fn destroy(&self) -> Said {
        self.run("destroy -auto-approve").exits(0)
    }

    /// Into the working directory.
    #[track_caller]
    pub fn save_snapshot(&self, file: &str) {
        Said::of(&mut self.cli(&format!("snapshot --to {file}"))).exits(0);
    }

    pub fn state(&self) -> Value {
        serde_json::from_str(&read(self.directory.join("terraform.tfstate"))).unwrap()
    }

    /// The attributes of the first instance of `<type>.<name>`.
    #[track_caller]
    pub fn resource(&self, address: &str) -> Value {
        let state = self.state();
        let found = state["resources"].as_array().unwrap().iter().find(|found| {
            format!("{}.{}", found["type"].as_str().unwrap(), found["name"].as_str().unwrap()) == address
        });
        found.unwrap_or_else(|| panic!("{address} is not in the state"))["instances"][0]["attributes"].clone()
    }

    #[track_caller]
    pub fn cluster(&self) -> Value {
        self.resource("flexkube_etcd_cluster.main")
    }
}
