//! The `Runtime` for systemd. A container is a service unit, its image is the path of an etcd on the host, and its
//! labels are stored in the unit's file.
//!
//! A unit that somebody else wrote is never edited. The provider overrides it with a drop-in, so that its user, limits
//! and dependencies stay, and so that no second unit ever has its data directory.

mod discovery;
mod download;
mod install;
mod status;
mod unit;
mod unit_file;

pub use discovery::RunningUnit;
pub use download::{Archive, Downloads};
use tokio::sync::OnceCell;
pub use unit_file::is_read_by_etcd;

use super::clock::HostClock;
use super::shell::{RootShell, ShellFiles, ensure_service_user, print, quote};
use super::{
    ByteStream, Container, FileOwner, Finished, Helper, HostFiles, ImageSource, InspectedContainer, LineReader,
    ListedContainer, LogStart, RunState, Runtime,
};
use crate::ssh::{Host, HostError, Route};
use crate::support::{Timestamp, join};
use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use std::sync::Arc;
use std::time::Duration;
use unit::Unit;
use unit_file::{Definition, RETIRED_DROP_IN};

/// Far more than etcd prints before it says how far its log is committed.
const FIRST_LINES: usize = 2000;

#[derive(Clone)]
pub struct Systemd {
    shell: RootShell,
    clock: Arc<HostClock>,
    downloads: Arc<Downloads>,
    version_checked: Arc<OnceCell<()>>,
}

impl Systemd {
    pub fn new(host: Host, downloads: Arc<Downloads>) -> Self {
        Self { shell: RootShell { host }, clock: Arc::default(), downloads, version_checked: Arc::default() }
    }

    async fn create_unit(&self, container: &Container, restarts: bool) -> Result<String> {
        ensure!(container.runtime.is_systemd(), "the record does not name {} for {}", container.runtime, self.route());
        let definition = Definition::new(container, restarts);
        let unit = Unit::parse(&definition.id).context("the name cannot be a unit's")?;
        let mut script = unit.variables();
        if container.owner() == FileOwner::ServiceUser {
            script += &ensure_service_user();
        }
        for mount in &container.mounts {
            script += &format!("stat -L -- {} >/dev/null\n", quote(&mount.source));
        }
        // Without labels, this is a unit that was imported and is being put back as it was.
        let (overriding, id) = match container.labels.is_empty() {
            true => ("rm \"$drop_in\"".to_owned(), unit.name.as_str()),
            false => {
                (format!("{} | replace \"$drop_in\"", print(definition.drop_in().as_bytes())), definition.id.as_str())
            }
        };
        script += &format!(
            r#"replace() {{ cat >"$1.new"; sync "$1.new"; mv -f "$1.new" "$1"; sync "${{1%/*}}"; }}
find_fragment
if is_retired && [ -n "$fragment" ]; then
{overriding}
echo {}
elif [ -e "$file" ] || [ -n "$fragment" ]; then
echo "the unit name $unit is already in use" >&2; exit 1
else
rm -f "$drop_in"
{} | replace "$file"
echo {}
fi
"#,
            quote(id),
            print(definition.whole_unit().as_bytes()),
            quote(&definition.id)
        );
        // Enabling a unit reloads the unit files too.
        script += if restarts {
            "systemctl --quiet enable \"$unit\" >&2\nsync /etc/systemd/system/*.wants"
        } else {
            "systemctl daemon-reload"
        };
        Ok(self.shell.text(&format!("create {}", unit.name), &script).await?.trim().into())
    }

    /// Does nothing if the unit is gone, or has been made again under another ID.
    async fn if_it_exists(&self, verb: &str, id: &str, commands: &str) -> Result<()> {
        let Some(unit) = Unit::parse(id) else { return Ok(()) };
        let script = format!("{}{} || exit 0\n{commands}", unit.variables(), unit.is_current());
        self.shell.run(&format!("{verb} {}", unit.name), &script).await.map(drop)
    }

    async fn journal(&self, selection: &str, filter: &str) -> Result<String> {
        let script =
            format!("journalctl --sync || true\njournalctl --quiet --no-pager --all --output=cat {selection} {filter}");
        self.shell.text("read the journal", &script).await
    }
}

/// Selects the lines of a unit's current or last run.
fn last_run_of(unit: &InspectedContainer) -> String {
    quote(&format!("_SYSTEMD_INVOCATION_ID={}", unit.started_at))
}

/// systemd's own time limit may be anything in a unit that was imported, so the script keeps the time itself. Units that
/// require this one are left running, since nothing would start them again.
fn stop_commands(grace: Duration) -> String {
    let gently = match grace.as_secs() {
        0 => "{ $stop --no-block \"$unit\"; false; }".into(),
        seconds => format!("timeout {seconds} $stop \"$unit\""),
    };
    format!(
        r#"stop='systemctl stop --job-mode=ignore-dependencies'
state=$(systemctl show --value -p ActiveState "$unit")
case $state in inactive | failed) ;; *)
  [ "$(systemctl show --value -p FreezerState "$unit")" != frozen ] || systemctl thaw "$unit"
  {gently} || {{
    systemctl kill --signal=KILL "$unit" 2>/dev/null || true
    $stop "$unit" || [ "$(systemctl show --value -p MainPID "$unit")" = 0 ]
  }}
esac
"#
    )
}

#[async_trait]
impl Runtime for Systemd {
    fn route(&self) -> &Route {
        &self.shell.host.route
    }

    fn clock(&self) -> Timestamp {
        self.clock.now()
    }

    fn is_connected(&self) -> bool {
        self.shell.host.is_connected()
    }

    fn is_silent(&self) -> bool {
        self.shell.host.is_silent()
    }

    fn unreachable_for(&self) -> Duration {
        self.shell.host.unreachable_for()
    }

    fn disconnect(&self) {
        self.shell.host.disconnect();
    }

    async fn reach(&self) -> Result<()> {
        self.shell.host.reach().await?;
        let script = "[ -d /run/systemd/system ] || { echo 'the host was not booted with systemd' >&2; exit 1; }";
        self.shell.run("use systemd", script).await.map(drop)
    }

    async fn port_is_open(&self, address: &str, port: u16) -> Result<bool> {
        Ok(self.shell.host.port_is_open(address, port).await?)
    }

    fn files(&self, _: Helper, _: Option<&InspectedContainer>) -> Box<dyn HostFiles> {
        Box::new(ShellFiles(self.shell.clone()))
    }

    /// Lists only the units that the provider has made or overridden.
    async fn list(&self) -> Result<Vec<ListedContainer>> {
        let (time, listed) = status::parse_list(&self.shell.text("list units", &status::list_script(None)).await?)?;
        self.clock.note(time);
        Ok(listed)
    }

    async fn inspect(&self, container: &str) -> Result<Option<InspectedContainer>> {
        let Some(unit) = Unit::parse(container) else { return Ok(None) };
        let printed = self.shell.text(&format!("inspect {}", unit.name), &status::inspect_script(&unit)).await?;
        Ok(status::parse_unit(&unit, &printed)?.filter(|found| unit.id.as_ref().is_none_or(|id| *id == found.id)))
    }

    async fn list_and_inspect(&self, name: &str) -> Result<(Vec<ListedContainer>, Option<InspectedContainer>)> {
        let Some(unit) = Unit::parse(name).filter(|unit| unit.id.is_none()) else {
            return tokio::try_join!(self.list(), self.inspect(name));
        };
        let printed = self
            .shell
            .text(&format!("list units and inspect {}", unit.name), &status::list_and_inspect_script(&unit))
            .await?;
        let (of_list, of_unit) = status::split_list_from_unit(&printed)?;
        let ((time, mut listed), named) = (status::parse_list(of_list)?, status::parse_unit(&unit, of_unit)?);
        self.clock.note(time);
        for listed in &mut listed {
            listed.running |= named.as_ref().is_some_and(|named| named.id == listed.id && named.is_running());
        }
        Ok((listed, named))
    }

    async fn create(&self, container: &Container) -> Result<String> {
        self.create_unit(container, true).await
    }

    async fn create_once(&self, container: &Container) -> Result<String> {
        self.create_unit(container, false).await
    }

    async fn start(&self, id: &str) -> Result<()> {
        let unit = Unit::parse(id).context("no such unit")?;
        // A unit of Type=notify, as imported ones often are, counts as started only once etcd has a quorum.
        let script = format!(
            r#"{}{} || {{ echo 'it has been removed' >&2; exit 1; }}
if is_providers; then systemctl start "$unit"; else systemctl start --no-block "$unit"; fi"#,
            unit.variables(),
            unit.is_current()
        );
        self.shell.run(&format!("start {}", unit.name), &script).await.map(drop)
    }

    async fn resume(&self, container: &InspectedContainer) -> Result<()> {
        match container.status {
            RunState::Paused => self.if_it_exists("thaw", &container.id, "systemctl thaw \"$unit\"").await,
            _ => self.start(&container.id).await,
        }
    }

    async fn stop(&self, id: &str, grace: Duration) -> Result<()> {
        self.if_it_exists("stop", id, &stop_commands(grace)).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        let commands = format!(
            r#"{}systemctl reset-failed "$unit" 2>/dev/null || true
find_fragment
if grep -qs '^{}' "$file" || [ -z "$fragment" ]; then
rm -f /etc/systemd/system/*.wants/"$unit" "$file" "$drop_in"
else
mkdir -p "${{drop_in%/*}}"
{} >"$drop_in.new"; sync "$drop_in.new"; mv -f "$drop_in.new" "$drop_in"; sync "${{drop_in%/*}}"
fi
sync /etc/systemd/system
systemctl daemon-reload"#,
            stop_commands(Duration::ZERO),
            unit_file::DEFINITION_KEY,
            print(RETIRED_DROP_IN.as_bytes())
        );
        self.if_it_exists("remove", id, &commands).await
    }

    async fn rename(&self, id: &str, _: &str) -> Result<()> {
        bail!("the unit {id} cannot be renamed")
    }

    async fn logs(&self, id: &str, lines: usize) -> Result<String> {
        let unit = Unit::parse(id).context("no such unit")?;
        // Earlier units had the same name, so the lines are picked by a field that the unit adds to them.
        let selection = match unit.id.filter(|id| *id != unit.name) {
            Some(id) => quote(&format!("{}={id}", unit_file::JOURNAL_FIELD)),
            None => format!("--unit={}", quote(&unit.name)),
        };
        self.journal(&selection, &format!("--lines={lines}")).await
    }

    async fn logs_of_last_run(&self, container: &InspectedContainer, lines: usize) -> Result<String> {
        self.journal(&last_run_of(container), &format!("--lines={lines}")).await
    }

    /// The lines are picked by the unit's name, so they include those of its predecessors and successors.
    async fn stream_logs(&self, container: &InspectedContainer, start: LogStart, follow: bool) -> Result<ByteStream> {
        let unit = quote(&Unit::parse(&container.id).context("no such unit")?.name);
        let start = match start {
            LogStart::LastLines(lines) => format!("--lines={lines}"),
            LogStart::CurrentRun => "--boot --lines=all".into(),
        };
        let follow = if follow { "--follow" } else { "" };
        let command = format!("journalctl --quiet --no-pager --all --output=cat --unit={unit} {start} {follow}");
        Ok(Box::pin(tokio_util::io::ReaderStream::new(self.shell.host.pipe(&command).await?)))
    }

    async fn find_in_log(&self, container: &InspectedContainer, read: LineReader) -> Option<u64> {
        self.journal(&last_run_of(container), &format!("| head -n {FIRST_LINES}")).await.ok()?.lines().find_map(read)
    }

    async fn has_image(&self, image: &ImageSource) -> Result<bool> {
        Ok(self.program_id(&image.name).await?.is_some())
    }

    async fn ensure_image(&self, image: &ImageSource) -> Result<String> {
        self.ensure_installed(image).await
    }

    async fn run(&self, container: &Container) -> Result<Finished> {
        let command = join(unit_file::command_line(container).iter().map(|word| quote(word)), " ");
        let script = format!(
            "umask 077; code=0; env -i PATH=\"$PATH\" /bin/sh -c 'exec \"$@\"' sh {command} 2>&1 || code=$?; printf '\\n%s' $code"
        );
        let printed = self.shell.text("run a tool", &script).await?;
        let (output, code) = printed.rsplit_once('\n').context("the tool gave no exit code")?;
        let code: i32 = code.parse()?;
        ensure!(code <= 128, HostError::Unreachable(format!("a program on {} was stopped early", self.route())));
        Ok(Finished { succeeded: code == 0, output: output.into() })
    }
}
