//! Puts the errors that `cluster::config` finds on the attributes that caused them.

use super::member_model::MemberArguments;
use crate::cluster::config::ConfigError;
use crate::plugin::Object;
use crate::resources::model::ConfigReader;
use std::collections::BTreeSet;

/// Reports each error on the member's attribute if its block sets one, and otherwise on the attribute that the member
/// inherits from. If neither is set, the error goes on the member's block or on the whole resource.
pub fn report<M: Object>(
    config: &ConfigReader<M>,
    member_blocks: &[ConfigReader<MemberArguments>],
    errors: impl IntoIterator<Item = ConfigError>,
) {
    let mut reported = BTreeSet::new();
    for error in errors.into_iter().filter(|error| reported.insert(error.message.clone())) {
        let block = member_blocks.iter().find(|block| block.name().as_str().map(str::trim) == error.member.as_deref());
        let is_about_a_certificate = error.attribute.contains("certificate");
        let target = block
            .and_then(|block| block.attribute_if_set(error.attribute))
            .or_else(|| config.attribute_if_set(error.attribute))
            .or_else(|| config.attribute_if_set("pki_yaml").filter(|_| is_about_a_certificate))
            .unwrap_or_else(|| block.map_or_else(|| config.untyped(), ConfigReader::untyped));
        if error.fatal {
            target.error(error.message);
        } else {
            let of_member = error.member.map(|name| format!(" of {name}")).unwrap_or_default();
            target.warn(format!("Check {}{of_member}", error.attribute), error.message);
        }
    }
}
