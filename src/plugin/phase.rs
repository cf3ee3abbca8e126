//! Tells the plan that a user reviews from the one that Terraform makes again during the apply.
//!
//! The protocol does not say which one it is, and Terraform prints the warnings of the second after the apply has ended.
//! In doubt a plan counts as the first, so that nothing is kept from the user.

use crate::support::pending_create::data_dir;
use crate::support::{random_id, stamp};
use std::io::Read;
use std::sync::OnceLock;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

#[derive(Default)]
pub struct Phase(OnceLock<Option<TerraformCommand>>);

struct TerraformCommand {
    /// Its process ID and when it started.
    id: String,
    applies_saved_plan: bool,
    /// It applies without asking, and holds the warnings of its plan back until the end.
    is_auto_approved: bool,
    /// Terraform starts a provider process for each of its two plans.
    provider_process: String,
}

impl Phase {
    /// Whether Terraform shows this plan's warnings before it applies.
    pub fn is_reviewed(&self, subject: &str) -> bool {
        !self.is_second_plan(subject)
            && !self.0.get().is_some_and(|command| command.as_ref().is_some_and(|command| command.is_auto_approved))
    }

    /// `subject` stands for the resource. A note in `.terraform/` says which processes have last planned it.
    pub fn is_second_plan(&self, subject: &str) -> bool {
        let Some(command) = self.0.get_or_init(TerraformCommand::find) else { return false };
        let (path, own) = (
            data_dir().join(format!("flexkube-planned-{}", stamp(subject))),
            format!("{} {}", command.id, command.provider_process),
        );
        let was_planned = |note: String| note != own && note.starts_with(&format!("{} ", command.id));
        if command.applies_saved_plan || std::fs::read_to_string(&path).is_ok_and(was_planned) {
            return true;
        }
        std::fs::create_dir_all(data_dir()).and_then(|()| std::fs::write(&path, own)).ok();
        false
    }
}

impl TerraformCommand {
    fn find() -> Option<Self> {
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
