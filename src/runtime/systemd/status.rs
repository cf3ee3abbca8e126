//! Asks systemd about units, and puts its answers in the words of `Runtime`.

use super::unit::{DROP_IN, UNIT_DIRECTORY, Unit};
use super::unit_file::{self, DEFINITION_KEY, Definition, RETIRED_KEY};
use crate::runtime::shell::quote;
use crate::runtime::{Container, InspectedContainer, ListedContainer, Mount, RunState, RuntimeKind};
use crate::support::Timestamp;
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// Separates the parts of a script's output. No unit file holds it, and no argument.
const SEPARATOR: &str = "\0\0\u{1}";
const PRINT_SEPARATOR: &str = r"printf '\0\0\001'";

const PROPERTIES: &str = "LoadState,ActiveState,SubState,FreezerState,UnitFileState,FragmentPath,MainPID,ExecMainStatus,NRestarts,InvocationID,Job";

/// Starting systemctl costs more than all the rest, so it is not asked about the unit `except`, if that is the only one.
pub(super) fn list_script(except: Option<&Unit>) -> String {
    let own = except.map(|unit| format!("| *{}*", quote(&format!("{{\"id\":\"{}:", unit.name)))).unwrap_or_default();
    format!(
        r#"date +%s; {PRINT_SEPARATOR}
definitions=$(grep -rh --include='*.service' --include={DROP_IN} '^{DEFINITION_KEY}' {UNIT_DIRECTORY}) || [ $? = 1 ]
list() {{ systemctl list-units --type=service --state=running --plain --no-legend --full; }}
case $definitions in *'
'*) list ;; '' {own}) ;; *) list ;; esac
{PRINT_SEPARATOR}; printf '%s\n' "$definitions""#
    )
}

pub(super) fn list_and_inspect_script(unit: &Unit) -> String {
    format!("{}\n{PRINT_SEPARATOR}\n{}", list_script(Some(unit)), inspect_script(unit))
}

/// Splits what that script prints into the parts for `parse_list` and `parse_unit`.
pub(super) fn split_list_from_unit(printed: &str) -> Result<(&str, &str)> {
    let (end_of_list, _) = printed.match_indices(SEPARATOR).nth(2).context("systemctl's answer was cut off")?;
    Ok((&printed[..end_of_list], &printed[end_of_list + SEPARATOR.len()..]))
}

/// Gives the host's time too.
pub(super) fn parse_list(printed: &str) -> Result<(Timestamp, Vec<ListedContainer>)> {
    let [time, running, definitions] = parts(printed)?;
    let running: Vec<_> = running.lines().filter_map(|line| line.split_whitespace().next()).collect();
    let listed = definitions.lines().filter_map(Definition::find).map(|definition| {
        let (id, container) = (definition.id.clone(), definition.into_container());
        ListedContainer {
            running: Unit::parse(&id).is_some_and(|unit| running.contains(&&*unit.name)),
            id,
            runtime: RuntimeKind::Systemd,
            name: container.name,
            command: container.args.join(" "),
            labels: container.labels.into_iter().collect(),
        }
    });
    Ok((time.trim().parse()?, listed.collect()))
}

/// The process may end at any moment, so a failure to read its command is no error.
pub(super) fn inspect_script(unit: &Unit) -> String {
    format!(
        r#"{}properties=$(systemctl show --property={PROPERTIES} "$unit"); printf '%s\n' "$properties"; {PRINT_SEPARATOR}
if [ -f "$drop_in" ]; then cat "$drop_in"; elif [ -f "$file" ]; then cat "$file"; fi; {PRINT_SEPARATOR}
pid=${{properties#*MainPID=}}; pid=${{pid%%[!0-9]*}}
stat -L -c %s "/proc/$pid/exe" 2>/dev/null || true; {PRINT_SEPARATOR}
cat "/proc/$pid/cmdline" 2>/dev/null || true"#,
        unit.variables()
    )
}

pub(super) fn parse_unit(unit: &Unit, printed: &str) -> Result<Option<InspectedContainer>> {
    let [properties, text, program_size, command] = parts(printed)?;
    let properties: BTreeMap<_, _> = properties.lines().filter_map(|line| line.split_once('=')).collect();
    let property = |name: &str| properties.get(name).copied().unwrap_or_default();
    let is_being_started = !matches!(property("Job"), "" | "0");
    let status = match (property("ActiveState"), property("SubState")) {
        _ if property("FreezerState") == "frozen" => RunState::Paused,
        (_, "auto-restart" | "auto-restart-queued") => RunState::Restarting,
        ("inactive" | "failed", _) if !is_being_started => RunState::Stopped,
        _ => RunState::Running,
    };
    // systemd goes on showing a unit whose file was deleted, until it reloads.
    let has_lost_its_file = text.is_empty() && property("FragmentPath") == format!("{UNIT_DIRECTORY}/{}", unit.name);
    let has_no_file = has_lost_its_file || text.is_empty() && property("LoadState") == "not-found";
    if (has_no_file || text.lines().any(|line| line.starts_with(RETIRED_KEY))) && status == RunState::Stopped {
        return Ok(None);
    }
    let (id, restarts, config) = match Definition::find(text) {
        Some(definition) => {
            (definition.id.clone(), definition.restarts && unit_file::is_unedited(text), definition.into_container())
        }
        None => (unit.name.clone(), true, as_it_runs(unit, command)),
    };
    Ok(Some(InspectedContainer {
        id,
        image_id: program_id(&config.image, program_size),
        config,
        status,
        status_text: property("SubState").into(),
        started_at: property("InvocationID").into(),
        restart_count: property("NRestarts").parse().unwrap_or(0),
        exit_code: property("ExecMainStatus").parse().unwrap_or(0),
        restarts_itself: restarts && property("UnitFileState") == "enabled",
        can_be_renamed: false,
        removes_itself: false,
    }))
}

/// A package manager may put another version at the same path, so the path alone does not identify a program.
pub(super) fn program_id(path: &str, size: &str) -> String {
    format!("{path}:{}", size.trim())
}

/// A unit that the provider did not write, going by its process. It has no command while it is stopped.
fn as_it_runs(unit: &Unit, command: &str) -> Container {
    let mut words = command.split_terminator('\0').map(String::from);
    let (program, args): (_, Vec<_>) = (words.next(), words.collect());
    let data_dirs = args.iter().filter_map(|arg| arg.strip_prefix("--data-dir="));
    Container {
        name: unit.container_name().into(),
        runtime: RuntimeKind::Systemd,
        image: program.clone().unwrap_or_default(),
        entrypoint: program.into_iter().collect(),
        mounts: data_dirs.map(|path| Mount::bind(path, path)).collect(),
        network_mode: Some("host".into()),
        args,
        ..Container::default()
    }
}

fn parts<const COUNT: usize>(printed: &str) -> Result<[&str; COUNT]> {
    printed.splitn(COUNT, SEPARATOR).collect::<Vec<_>>().try_into().ok().context("systemctl's answer was cut off")
}
