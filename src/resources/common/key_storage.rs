//! Refuses the arguments that would put a secret into the state of a cluster whose keys are on its hosts.

use super::member_model::MemberArguments;
use super::ssh::SshBlock;
use crate::plugin::{AnyValue, Value};
use crate::resources::model::ConfigReader;

/// An unknown value may yet be null, and is checked again once it is known.
pub fn refuse_secret<T: AnyValue>(argument: &ConfigReader<T>, alternative: &str) {
    if argument.is_set() && !argument.is_unknown() {
        argument.error(format!(
            "With key_storage = \"hosts\", no secret may be in the state, and this would put one there. {alternative}"
        ));
    }
}

pub fn refuse_ssh_secrets(blocks: &ConfigReader<Vec<Value<SshBlock>>>) {
    let Some(block) = blocks.first() else { return };
    for login in [block.login()].into_iter().chain(block.bastion().first()) {
        for secret in [login.password(), login.private_key(), login.private_key_passphrase()] {
            refuse_secret(&secret, "Set it in the provider's ssh block, or use an SSH agent or config_file.");
        }
    }
}

pub fn refuse_secrets_of_member(member: &ConfigReader<MemberArguments>) {
    for key in [member.peer_key(), member.server_key()] {
        refuse_secret(
            &key,
            "Let the cluster issue the member's certificates, from its built-in CA or with ca_private_key_wo.",
        );
    }
    member.host().first().inspect(|host| refuse_ssh_secrets(&host.ssh()));
}
