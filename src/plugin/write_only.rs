//! Write-only attributes: a resource sees their values in its configuration and its plan, and Terraform never gets them back.

use super::diagnostics::{AttributePath, Diagnostics};
use super::dynamic::Dynamic;
use super::schema::{Block, Mode};

fn names(block: &Block) -> impl Iterator<Item = &'static str> {
    block.attributes.iter().filter(|(_, attribute)| attribute.mode == Mode::WriteOnly).map(|(name, _)| *name)
}

fn value_of<'a>(object: &'a Dynamic, name: &str) -> &'a Dynamic {
    match object {
        Dynamic::Map(fields) => fields.get(name).unwrap_or(&Dynamic::Null),
        _ => &Dynamic::Null,
    }
}

/// Gives `object` with the write-only values of `source`.
pub fn copied(mut object: Dynamic, source: &Dynamic, block: &Block) -> Dynamic {
    if let Dynamic::Map(fields) = &mut object {
        fields.extend(names(block).map(|name| (name.to_owned(), value_of(source, name).clone())));
    }
    object
}

pub fn removed(object: Dynamic, block: &Block) -> Dynamic {
    copied(object, &Dynamic::Null, block)
}

/// For a Terraform that does not know write-only attributes, and would save their values in a plan. An unknown value
/// may yet be null, and is checked again once it is known.
pub fn refuse(diags: &mut Diagnostics, config: &Dynamic, block: &Block) {
    for name in names(block).filter(|name| !matches!(value_of(config, name), Dynamic::Null | Dynamic::Unknown)) {
        let detail = format!(
            "{name} is write-only, which takes Terraform 1.11 or OpenTofu 1.11. Upgrade, or use {}, which is stored in the state.",
            name.trim_end_matches("_wo")
        );
        let summary = "Write-only arguments are not supported by this version".to_owned();
        diags.errors.push(AttributePath::default().attribute(name).diagnostic(summary, detail));
    }
}
