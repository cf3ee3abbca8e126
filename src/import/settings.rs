//! A running member's settings as flags, whether it was given flags, `ETCD_*` variables or a file.

use crate::cluster::config::flags;
use crate::runtime::{Container, file_name};
use crate::support::{join, yaml};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use std::collections::BTreeMap;

const CONFIG_FILE: &str = "config-file";
/// An `ETCD_*` variable need not be one of etcd's settings, so new members inherit only these from the environment.
const TUNING: [&str; 10] = [
    "auto-compaction-mode",
    "auto-compaction-retention",
    "cipher-suites",
    "election-timeout",
    "heartbeat-interval",
    "log-level",
    "max-request-bytes",
    "max-txn-ops",
    "pre-vote",
    "snapshot-count",
];

pub struct Settings {
    pub binary: String,
    pub flags: BTreeMap<String, String>,
    /// The variables that stay variables.
    pub env: BTreeMap<String, String>,
}

impl Settings {
    /// `file` is the content of its configuration file, which makes etcd ignore everything else.
    pub fn new(container: &Container, file: Option<&str>) -> Result<Self> {
        let command = [&container.entrypoint[..], &container.args[..]].concat();
        let (binary, args) = command.split_first().context("its container has no command")?;
        ensure!(
            file_name(binary) == Some("etcd"),
            "it runs {binary} and not etcd itself, so its settings cannot be read. Start it with etcd as its command"
        );
        let (mut env, mut flags) = (container.env.clone(), BTreeMap::new());
        // Others are left as they are, since only etcd knows which of them it reads.
        env.retain(|name, value| match flags::of_variable(name) {
            Some(flag)
                if flags::reserved(&flag).is_some() && flag != "version"
                    || [flags::TOKEN, flags::QUOTA].contains(&&*flag) =>
            {
                flags.insert(flag, value.clone());
                false
            }
            Some(_) => file.is_none() || name == "ETCD_UNSUPPORTED_ARCH",
            None => true,
        });
        flags.extend(flags::parse(args));
        if let Some(text) = file {
            flags =
                from_file(&yaml::parse(text).map_err(|cause| anyhow!("its configuration file is not valid: {cause}"))?);
        }
        flags.retain(|flag, value| {
            !flags::BOOTSTRAP.contains(&flag.as_str()) && !flag.starts_with("discovery") && !value.is_empty()
        });
        Ok(Self { binary: binary.clone(), flags, env })
    }

    /// The flags that a new member can inherit: none that the provider manages, and none with a path or a URL.
    pub fn portable(&self) -> BTreeMap<String, String> {
        let variables = self.env.iter().filter_map(|(name, value)| Some((flags::of_variable(name)?, value.clone())));
        let all = variables.filter(|(flag, _)| TUNING.contains(&flag.as_str())).chain(self.flags.clone());
        let own = |flag: &str| {
            flag == flags::TOKEN
                || flag.ends_with("-file")
                || flag.contains("cert-allowed")
                || flag.contains("log-rotation")
        };
        all.filter(|(flag, value)| flags::reserved(flag).is_none() && !own(flag) && !value.contains('/')).collect()
    }

    pub fn name(&self) -> &str {
        self.flags.get("name").map_or("default", String::as_str)
    }

    pub fn is_on(&self, flag: &str) -> bool {
        self.flags.get(flag).is_some_and(|value| !["false", "f", "0"].contains(&&*value.to_lowercase()))
    }

    /// The path of `--config-file`, inside the container.
    pub fn config_file(&self) -> Option<&String> {
        self.flags.get(CONFIG_FILE)
    }

    /// libflexkube has each member sign auth tokens with its own peer key, so a token works on one member only.
    pub fn signs_tokens_like_libflexkube(&self) -> bool {
        let own_key = self.flags.get(flags::PEER_KEY).map(|key| format!("priv-key={key},sign-method=RS512"));
        self.flags.get(flags::TOKEN).zip(own_key).is_some_and(|(token, own_key)| token.contains(&own_key))
    }
}

fn from_file(document: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut flags = BTreeMap::new();
    let fields = |value: &'_ Value| value.as_object().cloned().unwrap_or_default();
    for (key, value) in fields(document) {
        match (key.as_str(), &value) {
            (_, Value::Null) => {}
            ("client-transport-security" | "peer-transport-security", _) => {
                let prefix = if key.starts_with("peer") { "peer-" } else { "" };
                for (key, value) in fields(&value).iter().filter(|(_, value)| !value.is_null()) {
                    let flag = match key.strip_prefix("allowed-") {
                        Some(rest) if prefix.is_empty() => format!("client-cert-allowed-{rest}"),
                        Some(rest) => format!("{prefix}cert-allowed-{rest}"),
                        None => format!("{prefix}{key}"),
                    };
                    flags.insert(
                        flag,
                        value.as_array().map_or_else(|| text(value), |items| join(items.iter().map(text), ",")),
                    );
                }
            }
            // The sample file lists these with their defaults, and later versions have no such flags.
            (key, _) if key == "proxy" || key.starts_with("proxy-") => {}
            // In the file a duration is a count of nanoseconds.
            (_, Value::Number(count)) if flags::is_duration(&key) => drop(flags.insert(key, format!("{count}ns"))),
            (_, Value::Array(items)) => drop(flags.insert(key, join(items.iter().map(text), ","))),
            _ => drop(flags.insert(key, text(&value))),
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(args: &[&str], env: &[(&str, &str)], file: Option<&str>) -> (Vec<String>, Vec<String>) {
        let env = env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let found = Settings::new(
            &Container { args: args.iter().map(|arg| arg.to_string()).collect(), env, ..Container::default() },
            file,
        )
        .unwrap();
        (flags::print(&found.flags), found.env.into_keys().collect())
    }

    #[test]
    fn variables_become_flags_only_where_the_provider_manages_them() {
        let env =
            [("ETCD_NAME", "a"), ("ETCD_VERSION", "3"), ("ETCD_INITIAL_CLUSTER", "a=x"), ("ETCD_LOG_LEVEL", "warn")];
        let (flags, env) = settings(&["etcd", "--data-dir", "/d"], &env, None);
        assert_eq!(
            (flags, env),
            (vec!["--data-dir=/d".into(), "--name=a".into()], vec!["ETCD_LOG_LEVEL".into(), "ETCD_VERSION".into()])
        );
    }

    /// etcd exits if it is to rotate its log and has no log file.
    #[test]
    fn new_members_inherit_neither_a_log_file_nor_its_rotation() {
        let args = ["etcd", "--log-outputs=/var/log/etcd.log", "--enable-log-rotation", "--log-level=warn"]
            .map(String::from)
            .into();
        let found = Settings::new(&Container { args, ..Container::default() }, None).unwrap();
        assert_eq!(flags::print(&found.portable()), ["--log-level=warn"]);
    }

    #[test]
    fn a_files_allowed_client_names_become_the_flag_that_etcd_has() {
        let file = "client-transport-security:\n  allowed-hostname: [a, b]\n";
        let (flags, _) = settings(&["etcd", "--config-file=/c"], &[], Some(file));
        assert!(flags.contains(&"--client-cert-allowed-hostname=a,b".into()), "{flags:?}");
    }

    #[test]
    fn a_file_overrides_all_else() {
        let file = "name: b\nwal-dir:\nlog-outputs: [stderr]\nproxy: 'off'\ngrpc-keepalive-timeout: 5\npeer-transport-security:\n  cert-file: /p\n  allowed-cn: [x, y]\n";
        let (flags, env) =
            settings(&["/bin/etcd", "--config-file=/c", "--name=a"], &[("ETCD_LOG_LEVEL", "warn")], Some(file));
        assert_eq!(
            flags,
            [
                "--grpc-keepalive-timeout=5ns",
                "--log-outputs=stderr",
                "--name=b",
                "--peer-cert-allowed-cn=x,y",
                "--peer-cert-file=/p"
            ]
        );
        assert!(env.is_empty());
    }
}
