//! Finds the units that run etcd on a host, for an import.

use super::Systemd;
use crate::runtime::{InspectedContainer, Runtime};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// However a unit passes settings on, its process has them. A process whose root is not the host's is in a container.
/// The name of a unit that runs etcd only as a child of another program, such as cron, gets a `!`.
const SCRIPT: &str = r#"root=$(stat -L -c %d:%i /)
for comm in $(grep -lsx 'etcd.*' /proc/[0-9]*/comm || true); do
process=${comm%/comm}
unit=$(sed -n 's|.*/\([^/]*\.service\)$|\1|p' "$process/cgroup" 2>/dev/null | head -n 1)
[ -n "$unit" ] && [ "$(stat -L -c %d:%i "$process/root/" 2>/dev/null)" = "$root" ] || continue
main=$(systemctl show --property=MainPID "$unit"); main=/proc/${main#MainPID=}
parent=/proc/$(sed -n 's/^PPid:[^0-9]*//p' "$process/status")
[ "$main" = "$process" ] || { [ "$main" = "$parent" ] && grep -qsxE '(ba|da)?sh' "$main/comm"; } || unit="!$unit"
ids=$(sed -n 's/^[UG]id:[^0-9]*\([0-9]*\).*/\1/p' "$process/status")
printf '%s\0' "$unit" "$ids" "$(readlink "$process/exe")" "$(readlink "$process/cwd")"
printf '\001'; cat "$process/cmdline"; printf '\001'; cat "$process/environ"; printf '\002\0'
done"#;

pub struct RunningUnit {
    pub inspected: InspectedContainer,
    /// The absolute path of its etcd.
    pub program: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub working_directory: String,
    pub user: u64,
    pub group: u64,
}

impl Systemd {
    /// Empty on a host without systemd.
    pub async fn units_running_etcd(&self) -> Result<Vec<RunningUnit>> {
        let script = format!("[ -d /run/systemd/system ] || exit 0\n{SCRIPT}");
        let (mut units, mut indirect) = (vec![], None);
        for printed in self.shell.text("look for etcd", &script).await?.split_terminator("\u{2}\0") {
            let parts: Vec<Vec<_>> = printed.split('\u{1}').map(|part| part.split_terminator('\0').collect()).collect();
            let [facts, command, env] = &parts[..] else { continue };
            let [unit, ids, program, working_directory] = facts[..] else { continue };
            // A package upgrade may have replaced the file since the process started.
            let program = program.trim_end_matches(" (deleted)");
            if program.ends_with("ctl") || program.ends_with("utl") {
                continue;
            }
            if let Some(other) = unit.strip_prefix('!') {
                indirect = Some(other.to_owned());
                continue;
            }
            let Some(inspected) = self.inspect(unit.trim_end_matches(".service")).await? else { continue };
            let (user, group) = ids.split_once('\n').context("a process has no user")?;
            let variables = env.iter().filter_map(|pair| pair.split_once('='));
            // The path that the unit names may be a link, which an upgrade of the package points elsewhere.
            let named = command.first().filter(|path| path.starts_with('/')).unwrap_or(&program);
            units.push(RunningUnit {
                inspected,
                program: named.to_string(),
                args: command.iter().skip(1).map(|arg| arg.to_string()).collect(),
                env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
                working_directory: working_directory.into(),
                user: user.parse()?,
                group: group.parse()?,
            });
        }
        match indirect.filter(|_| units.is_empty()) {
            Some(unit) => anyhow::bail!(
                "etcd runs as part of {unit}, which a restart would stop too. Give it a unit of its own first"
            ),
            None => Ok(units),
        }
    }
}
