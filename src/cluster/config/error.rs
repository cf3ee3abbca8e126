//! Errors and warnings about a configuration as a whole.

/// An error or a warning, with the attribute that Terraform should show it on.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    /// Set if the attribute is in a member's block.
    pub member: Option<String>,
    pub attribute: &'static str,
    pub message: String,
    /// False for a warning.
    pub fatal: bool,
    /// The error depends on the state or on the date, which `terraform validate` does not know.
    pub needs_plan: bool,
}

impl ConfigError {
    pub fn new(attribute: &'static str, message: impl Into<String>) -> Self {
        Self { member: None, attribute, message: message.into(), fatal: true, needs_plan: false }
    }

    /// Shows the error on this member's attribute.
    pub fn of(mut self, member: &str) -> Self {
        self.member = Some(member.into());
        self
    }

    /// Reports the error when planning, and not when validating.
    pub fn at_plan_time(mut self) -> Self {
        self.needs_plan = true;
        self
    }

    pub fn warning(mut self) -> Self {
        self.fatal = false;
        self
    }
}
