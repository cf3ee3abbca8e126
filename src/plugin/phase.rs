//! Tells the plan that a user reviews from the one that Terraform makes again during the apply.
//!
//! The protocol does not say which one it is, and Terraform prints the warnings of the second after the apply has ended.
//! In doubt a plan counts as the first, so that nothing is kept from the user.

use super::command::TerraformCommand;
use crate::support::pending_create::data_dir;
use crate::support::stamp;
use std::sync::OnceLock;

#[derive(Default)]
pub struct Phase(OnceLock<Option<TerraformCommand>>);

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
