//! Keeps Terraform from folding warnings. It shows only the first of those that have one summary, whatever their details
//! say, and counts the rest as "similar warnings elsewhere".

use super::command::TerraformCommand;
use super::diagnostics::{Diagnostic, Diagnostics};
use crate::support::pending_create::data_dir;
use crate::support::{json, lock, stamp};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Mutex;

/// The warnings of the current Terraform command. A note in `.terraform/` passes them from one provider process to the next.
#[derive(Default)]
pub struct WarningLog(Mutex<Option<Given>>);

#[derive(Default, Serialize, Deserialize)]
struct Given {
    command: String,
    /// The digests of each summary and detail.
    warnings: Vec<(String, String)>,
    /// So many of them come from earlier processes.
    #[serde(skip)]
    earlier: usize,
}

fn note_path() -> PathBuf {
    data_dir().join("flexkube-warnings")
}

impl Given {
    fn by_earlier_processes() -> Self {
        let Some(command) = TerraformCommand::find() else { return Self::default() };
        let stored = std::fs::read(note_path()).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        let warnings = stored.filter(|stored| stored.command == command.id).unwrap_or_default().warnings;
        Self { command: command.id, earlier: warnings.len(), warnings }
    }
}

impl WarningLog {
    /// Drops the warnings that an earlier phase of the command has given, and numbers those whose summary is taken.
    pub fn make_distinct(&self, diags: &mut Diagnostics) {
        if diags.warnings.is_empty() {
            return;
        }
        let mut given = lock(&self.0);
        let given = given.get_or_insert_with(Given::by_earlier_processes);
        diags.warnings.retain(|warning| !given.warnings[..given.earlier].contains(&digests(warning)));
        for warning in &mut diags.warnings {
            let own = digests(warning);
            let count = given.warnings.iter().filter(|(summary, _)| *summary == own.0).count();
            warning.summary.extend((count > 0).then(|| format!(" ({})", count + 1)));
            given.warnings.push(own);
        }
        std::fs::create_dir_all(data_dir()).and_then(|()| std::fs::write(note_path(), json(given))).ok();
    }
}

fn digests(warning: &Diagnostic) -> (String, String) {
    (stamp(&warning.summary), stamp(&warning.detail))
}
