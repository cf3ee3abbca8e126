//! Names one unit in a script.

use super::unit_file::{DEFINITION_KEY, RETIRED_KEY};
use crate::runtime::shell::quote;

pub(super) const UNIT_DIRECTORY: &str = "/etc/systemd/system";
/// systemd applies drop-ins in the order of their names, and this one must come last.
pub(super) const DROP_IN: &str = "zz-flexkube.conf";
const SUFFIX: &str = ".service";

pub(super) struct Unit {
    /// With its `.service`.
    pub name: String,
    /// None if any unit of that name is meant. The ID of a unit that the provider has written is its name, a colon
    /// and a random number. That of any other is its name.
    pub id: Option<String>,
}

impl Unit {
    /// Reads an ID, or a container's name. None if no unit can have it.
    pub fn parse(text: &str) -> Option<Self> {
        let without_number = text.rsplit_once(':').map(|(name, _)| name).filter(|name| name.ends_with(SUFFIX));
        let unit = match without_number.unwrap_or(text) {
            name if name.ends_with(SUFFIX) => Self { name: name.into(), id: Some(text.into()) },
            name => Self { name: format!("{name}{SUFFIX}"), id: None },
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
        (unit.name.len() < 256 && unit.name.chars().all(is_allowed) && !unit.name.starts_with('-')).then_some(unit)
    }

    /// The name without its `.service`.
    pub fn container_name(&self) -> &str {
        self.name.strip_suffix(SUFFIX).unwrap_or(&self.name)
    }

    /// Starts a script.
    pub fn variables(&self) -> String {
        format!(
            r#"unit={}; file={UNIT_DIRECTORY}/$unit; drop_in=$file.d/{DROP_IN}
is_providers() {{ grep -qs '^{DEFINITION_KEY}' "$file" "$drop_in"; }}
# Sets `fragment` to the unit's own file. systemd remembers one that was deleted until it reloads.
find_fragment() {{
  fragment=$(systemctl show --value -p FragmentPath "$unit")
  [ -z "$fragment" ] || [ -e "$fragment" ] || {{ systemctl daemon-reload; fragment=$(systemctl show --value -p FragmentPath "$unit"); }}
}}
is_retired() {{ grep -qs '^{RETIRED_KEY}' "$drop_in"; }}
"#,
            quote(&self.name)
        )
    }

    /// A command that succeeds unless another unit has taken this one's name.
    pub fn is_current(&self) -> String {
        match &self.id {
            None => "! is_retired".into(),
            Some(id) if *id == self.name => "! is_providers && ! is_retired".into(),
            Some(id) => format!("grep -qsF -- {} \"$file\" \"$drop_in\"", quote(id.rsplit(':').next().unwrap_or(id))),
        }
    }
}
