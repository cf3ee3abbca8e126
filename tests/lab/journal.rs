//! Reads when units and Podman's containers started and died, from the files that their host keeps.

use super::events::{Action, Container, Event};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// These are the IDs of systemd's own messages, from `sd-messages.h`.
const STARTED: &str = "39f53479d3a045ac8e11786248231fbf";
const PROCESS_EXITED: &str = "98e322203f7a4ed290d09fe03c09fe15";
const SUCCEEDED: &str = "7ad2d189f7e94e70a38c781354912448";
const FAILED: &str = "d9b373ed55a64feb8242e02dbe79a49c";

#[derive(Clone)]
pub(super) struct Journal {
    /// What the host sees as `/run/lab`.
    pub home: PathBuf,
    pub init: u32,
}

impl Journal {
    pub fn events(&self, host: usize) -> Vec<Event> {
        let on_host = ["-t", &self.init.to_string(), "-m", "-p", "sh", "-c"];
        let ids = [STARTED, FAILED, SUCCEEDED, PROCESS_EXITED].map(|id| format!("MESSAGE_ID={id}")).join(" ");
        let script = format!("journalctl --sync; journalctl --output=json {ids}");
        let printed = Command::new("nsenter").args(on_host).arg(script).output().unwrap().stdout;
        let of_podman = std::fs::read(self.home.join("podman-events.log")).unwrap_or_default();
        let entries = |text: &[u8]| {
            serde_json::Deserializer::from_slice(text).into_iter::<Value>().map_while(Result::ok).collect::<Vec<_>>()
        };
        let mut of_units: Vec<_> = entries(&printed).iter().filter_map(|entry| of_unit(host, entry)).collect();
        // systemd says twice that a unit has failed: when its process exits, and with the result.
        of_units.dedup_by(|later, earlier| later.action == earlier.action && matches!(later.action, Action::Die(_)));
        of_units.into_iter().chain(entries(&of_podman).iter().filter_map(|entry| of_container(host, entry))).collect()
    }
}

fn of_unit(host: usize, entry: &Value) -> Option<Event> {
    let name = entry["UNIT"].as_str()?.strip_suffix(".service").filter(|name| name.starts_with("etcd"))?;
    let unit = Container { id: name.into(), name: name.into(), member: name.strip_prefix("etcd-").map(String::from) };
    let time = UNIX_EPOCH + Duration::from_micros(entry["_SOURCE_REALTIME_TIMESTAMP"].as_str()?.parse().ok()?);
    Some(Event {
        time,
        host,
        action: if entry["MESSAGE_ID"] == STARTED { Action::Start(unit) } else { Action::Die(unit) },
    })
}

fn of_container(host: usize, entry: &Value) -> Option<Event> {
    let name = entry["Name"].as_str().filter(|name| !name.starts_with("flexkube-helper"))?;
    let member = entry["Attributes"]["io.flexkube.member"].as_str().map(String::from);
    let container = Container { id: entry["ID"].as_str()?.into(), name: name.into(), member };
    let action = match entry["Status"].as_str()? {
        "start" => Action::Start(container),
        "died" => Action::Die(container),
        _ => return None,
    };
    Some(Event { time: OffsetDateTime::parse(entry["Time"].as_str()?, &Rfc3339).ok()?.into(), host, action })
}
