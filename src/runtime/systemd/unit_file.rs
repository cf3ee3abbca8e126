//! Writes a container as a unit file or as a drop-in, and reads it back.

use crate::runtime::Limits;
use crate::runtime::{Container, FileOwner, GRACEFUL_STOP, RuntimeKind};
use crate::support::{join, json, random_id, stamp};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// systemd ignores keys that start with `X-`.
pub(super) const DEFINITION_KEY: &str = "X-Flexkube=";
const DIGEST_KEY: &str = "X-Flexkube-Digest=";
pub(super) const RETIRED_KEY: &str = "X-Flexkube-Retired=";
pub(super) const JOURNAL_FIELD: &str = "FLEXKUBE_UNIT";

/// For a unit that the provider did not write and so does not delete.
pub(super) const RETIRED_DROP_IN: &str = "\
# terraform-provider-flexkube has removed this etcd member, or runs it elsewhere. Its data may be out of date or in use.
[Unit]
X-Flexkube-Retired=yes
ConditionPathExists=!/
";

const SANDBOX: &str = "\
LimitNOFILE=65536
UMask=0077
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
PrivateDevices=yes
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectControlGroups=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
AmbientCapabilities=CAP_NET_BIND_SERVICE
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
";

/// What a unit was made from. Later releases must read it: add fields with defaults, and never change one.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Definition {
    pub id: String,
    container: Container,
    labels: BTreeMap<String, String>,
    unset_env: BTreeSet<String>,
    pub restarts: bool,
    #[serde(skip_serializing_if = "Limits::is_empty")]
    limits: Limits,
}

impl Definition {
    /// Any user can read a unit, and the other variables of an imported container may hold passwords.
    pub fn new(container: &Container, restarts: bool) -> Self {
        Self {
            id: format!("{}.service:{}", container.name, random_id()),
            container: Container {
                env: container.env.clone().into_iter().filter(|(name, _)| is_read_by_etcd(name)).collect(),
                ..container.clone()
            },
            labels: container.labels.clone(),
            unset_env: container.unset_env.clone(),
            restarts,
            limits: container.limits,
        }
    }

    /// From the text of a unit file or a drop-in, or from its one line that holds the definition.
    pub fn find(text: &str) -> Option<Self> {
        serde_json::from_str(text.lines().find_map(|line| line.strip_prefix(DEFINITION_KEY))?).ok()
    }

    pub fn into_container(self) -> Container {
        Container {
            runtime: RuntimeKind::Systemd,
            labels: self.labels,
            unset_env: self.unset_env,
            limits: self.limits,
            ..self.container
        }
    }

    pub fn whole_unit(&self) -> String {
        let container = &self.container;
        let mut service = String::new();
        service.extend(container.user.iter().map(|user| format!("User={}\n", without_specifiers(user))));
        service.extend(container.group.iter().map(|group| format!("Group={}\n", without_specifiers(group))));
        service += SANDBOX;
        service.extend(
            container
                .env
                .iter()
                .map(|(name, value)| format!("Environment={}\n", quote_text(&format!("{name}={value}")))),
        );
        if container.owner() == FileOwner::ROOT {
            // As in the container that the member was imported from, root may read files that are not its own.
            service += "CapabilityBoundingSet=CAP_DAC_OVERRIDE\n";
        }
        for mount in container.mounts.iter().filter(|mount| !mount.read_only) {
            service += &format!("ReadWritePaths={}\n", quote_path(&mount.source));
        }
        let unit = format!(
            "Description=etcd ({})\nWants=network-online.target\nAfter=network-online.target\n",
            container.name
        );
        self.text(&unit, &service)
    }

    /// Replaces the command of the unit that it is added to, and leaves its user and sandbox alone.
    pub fn drop_in(&self) -> String {
        let container = &self.container;
        let mut service = "ExecStart=\n".to_owned();
        let unset = container.unset_env.iter().filter(|name| !container.env.contains_key(*name));
        service.extend(unset.map(|name| format!("UnsetEnvironment={}\n", quote_text(name))));
        if self.runs_as_service_user() {
            service += &format!("User={}\n", FileOwner::SERVICE_USER);
        }
        self.text("", &service)
    }

    fn limit_settings(&self) -> String {
        let Limits { memory_bytes, cpu_percent, open_files } = self.limits;
        let settings = [
            memory_bytes.map(|bytes| format!("MemoryMax={bytes}\n")),
            cpu_percent.map(|percent| format!("CPUQuota={percent}%\n")),
            open_files.map(|count| format!("LimitNOFILE={count}\n")),
        ];
        settings.into_iter().flatten().collect()
    }

    fn runs_as_service_user(&self) -> bool {
        self.container.owner() == FileOwner::ServiceUser
    }

    fn text(&self, unit_settings: &str, service_settings: &str) -> String {
        let container = &self.container;
        let mut text = format!(
            "# terraform-provider-flexkube writes this file, and undoes edits. Put your own settings in a drop-in.\n\
             [Unit]\n{unit_settings}StartLimitIntervalSec=0\n"
        );
        // Like Docker, systemd then starts no member whose data or disk is missing.
        for mount in &container.mounts {
            text += &format!("RequiresMountsFor={}\n", quote_path(&mount.source));
            text += &format!("AssertPathExists={}\n", unquoted_path(&mount.source));
        }
        // From version 254, systemd skips those assertions when it restarts a unit by itself.
        let sources = container.mounts.iter().map(|mount| mount.source.clone());
        let check: Vec<_> =
            ["stat", "-L", "--printf=", "--", "/"].map(String::from).into_iter().chain(sources).collect();
        let limits = self.limit_settings();
        let checks = format!("ExecStartPre=+/usr/bin/env {}\n", exec_start(&check));
        text += &format!(
            "\n[Service]\nType=simple\n{service_settings}{limits}{checks}ExecStart={}\nRestart={}\nRestartSec=1\nTimeoutStopSec={}\n\
             LogExtraFields={JOURNAL_FIELD}={}\n",
            exec_start(&command_line(container)),
            if self.restarts { "on-failure" } else { "no" },
            GRACEFUL_STOP.as_secs(),
            quote_text(&self.id).trim_matches('"'),
        );
        text += &format!("\n[Install]\nWantedBy=multi-user.target\n{DEFINITION_KEY}{}\n", json(self));
        format!("{text}{DIGEST_KEY}{}\n", stamp(&text))
    }
}

/// Whether a variable is one of etcd's, or of Go's runtime. etcd itself takes no password.
pub fn is_read_by_etcd(name: &str) -> bool {
    name.starts_with("ETCD_") && !name.contains("PASSWORD")
        || ["GODEBUG", "GOGC", "GOMAXPROCS", "GOMEMLIMIT", "GOTRACEBACK"].contains(&name)
}

/// Whether the file is as the provider wrote it. It is not compared with what this release would write, so that a
/// new release restarts no member.
pub(super) fn is_unedited(text: &str) -> bool {
    text.rsplit_once(DIGEST_KEY).is_some_and(|(before, digest)| digest.trim() == stamp(before))
}

/// The container's command, with each path inside one of its mounts replaced by the path on the host.
pub(super) fn command_line(container: &Container) -> Vec<String> {
    let on_host = |path: &str| {
        let mapped =
            container.host_path(path).filter(|(_, mount)| path.starts_with('/') && mount.source != mount.target);
        mapped.map_or(path.to_owned(), |(path, _)| path)
    };
    // A value may be a list of options, as in `--auth-token=jwt,priv-key=/path`.
    let option = |text: &str| {
        text.split_once('=').map_or_else(|| on_host(text), |(name, path)| format!("{name}={}", on_host(path)))
    };
    let args = container.args.iter().map(|arg| join(arg.split(',').map(option), ","));
    container.entrypoint.iter().cloned().chain(args).collect()
}

fn exec_start(words: &[String]) -> String {
    // systemd refuses a program whose path has a quote or a backslash, and does not unescape a `$` in it.
    let needs_shell = words.first().is_some_and(|program| program.contains(['\'', '"', '\\', '$']));
    let shell = ["/bin/sh", "-c", "exec \"$@\"", "sh"].into_iter().filter(|_| needs_shell);
    join(shell.chain(words.iter().map(String::as_str)).map(|word| quote_text(&word.replace('$', "$$"))), " \\\n  ")
}

/// For the settings that take C escapes.
fn quote_text(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
        _ => c.into(),
    };
    format!("\"{}\"", without_specifiers(text).chars().map(escape).collect::<String>())
}

/// For the settings that take lists of paths. They have no escape for a line break, so one is replaced, and the unit
/// then fails to start.
fn quote_path(path: &str) -> String {
    quote_text(&path.replace(char::is_control, "?"))
}

/// For the settings that take the rest of the line as one path. systemd drops the spaces at the end of a line, and joins
/// a line that ends in a backslash to the next, so such a directory gets a final slash.
fn unquoted_path(path: &str) -> String {
    without_specifiers(&path.replace(char::is_control, "?")) + if path.ends_with([' ', '\\']) { "/" } else { "" }
}

fn without_specifiers(text: &str) -> String {
    text.replace('%', "%%")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Mount;

    fn container() -> Container {
        Container {
            name: "etcd".into(),
            runtime: RuntimeKind::Systemd,
            entrypoint: vec!["/usr/bin/etcd".into()],
            args: ["--data-dir=/data/a", "--auth-token=jwt,priv-key=/data/key", "--other=/database"]
                .map(String::from)
                .into(),
            mounts: vec![Mount::bind("/var/lib/etcd", "/data")],
            labels: [("a".into(), "b\n".into())].into(),
            ..Container::default()
        }
    }

    #[test]
    fn paths_in_mounts_become_paths_on_the_host() {
        let expected =
            ["--data-dir=/var/lib/etcd/a", "--auth-token=jwt,priv-key=/var/lib/etcd/key", "--other=/database"];
        assert_eq!(command_line(&container())[1..], expected);
    }

    #[test]
    fn a_unit_gives_its_container_back_and_shows_an_edit() {
        let text = Definition::new(&container(), true).whole_unit();
        assert!(Definition::find(&text).unwrap().into_container() == container());
        assert!(is_unedited(&text));
        assert!(!is_unedited(&text.replace("Restart=on-failure", "Restart=no")));
        assert!(!is_unedited(&(text + "[Service]\nUser=root\n")));
    }
}
