//! Combines a member resource's arguments with its cluster's settings, and checks that the two fit together.

use super::model::MemberModel;
use crate::cluster::config::{ConfigError, Member, Spec};
use crate::resources::common::access::read_access;
use crate::resources::common::config_errors;
use crate::resources::common::key_storage::refuse_secrets_of_member;
use crate::resources::common::member_config::read_member;
use crate::resources::model::ConfigReader;
use crate::support::Timestamp;

/// Returns the cluster and the member, or `None` while too many arguments are unknown. `old` is the member as it was
/// last applied.
pub fn resolve(config: &ConfigReader<MemberModel>, old: Option<&Member>, now: Timestamp) -> Option<(Spec, Member)> {
    let certainty = config.value.known()?.certainty();
    let (spec, member_config) = read_access(&config.cluster()).zip(read_member(&config.member()))?;
    if !certainty.knows_members() {
        return None;
    }
    if spec.has_keys_on_hosts() {
        refuse_secrets_of_member(&config.member());
    }
    let mut errors = vec![];
    let member = spec.member(&member_config, old, !certainty.knows_all(), now, &mut errors);
    if spec.members.contains_key(&member.name) {
        let message = format!("The cluster has a member {} of its own. Choose another name.", member.name);
        errors.push(ConfigError::new("name", message));
    }
    errors.extend(spec.members.values().find_map(|other| member.clash_with(other)));
    if certainty.knows_all() {
        let rejection = |other: &Member| member.rejected_by(other, now).or(other.rejected_by(&member, now));
        errors.extend(spec.members.values().find_map(rejection));
    }
    config_errors::report(config, &[], errors);
    Some((spec, member))
}
