//! The Terraform command that has started this process. One command starts the provider several times.

use crate::support::random_id;
use std::io::Read;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

pub(super) struct TerraformCommand {
    /// Its process ID and when it started.
    pub id: String,
    pub applies_saved_plan: bool,
    /// It applies without asking, and holds the warnings of its plan back until the end.
    pub is_auto_approved: bool,
    /// Terraform starts a provider process for each of its two plans.
    pub provider_process: String,
}

impl TerraformCommand {
    pub fn find() -> Option<Self> {
        let (pid, mut system) = (Pid::from_u32(std::os::unix::process::parent_id()), System::new());
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
        let process = system.process(pid)?;
        // A saved plan is a zip file.
        let is_saved_plan = |path| {
            let mut magic = [0; 2];
            let is_file = std::path::Path::new(path).is_file();
            is_file
                && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
                && magic == *b"PK"
        };
        let applies = process.cmd().iter().any(|word| word == "apply");
        let from_variables =
            ["TF_CLI_ARGS", "TF_CLI_ARGS_apply"].map(|name| std::env::var(name).unwrap_or_default()).join(" ");
        let mut words = process.cmd().iter().filter_map(|word| word.to_str()).chain(from_variables.split(' '));
        Some(Self {
            id: format!("{pid}@{}", process.start_time()),
            applies_saved_plan: applies && process.cmd().last().is_some_and(is_saved_plan),
            is_auto_approved: applies && words.any(|word| word.trim_end_matches("=true").ends_with("-auto-approve")),
            provider_process: random_id(),
        })
    }
}
