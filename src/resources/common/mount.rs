//! Bind mounts: `mount` in a plain container, and `extra_mount` in a cluster or a member.

use crate::plugin::Value;
use crate::resources::model::{ConfigReader, model, optional, parse, required};
use crate::runtime::Mount;
use std::collections::BTreeSet;

model! {
    /// The Go provider declares the paths as optional, so validation has to require them.
    pub struct MountBlock {
        source: Value<String> =
            optional(
                "Required. The path on the host to mount. If it ends in a slash, the provider creates a missing \
                 directory."
            ),
        target: Value<String> = optional("Required. The path in the container at which to mount it."),
        propagation: Value<String> = optional("Docker's bind propagation, such as `rshared`."),
    }
}

model! {
    pub struct ExtraMountBlock {
        source: Value<String> =
            required(
                "The path on the host to mount. If it ends in a slash, the provider creates a missing directory."
            ),
        target: Value<String> = required("The path in the container at which to mount it."),
        propagation: Value<String> = optional("Docker's bind propagation, such as `rshared`."),
        read_only: Value<bool> = optional("Whether the mount is read-only. Default `false`."),
    }
}

pub fn read_mounts(blocks: &ConfigReader<Vec<Value<MountBlock>>>) -> Vec<Mount> {
    let mut targets = BTreeSet::new();
    let read = |block: &ConfigReader<MountBlock>| {
        read_mount(&block.source(), &block.target(), &block.propagation(), &mut targets)
    };
    blocks.items().iter().filter_map(read).collect()
}

pub fn read_extra_mounts(blocks: &ConfigReader<Vec<Value<ExtraMountBlock>>>) -> Vec<Mount> {
    let mut targets = BTreeSet::new();
    let read = |block: &ConfigReader<ExtraMountBlock>| {
        let mount = read_mount(&block.source(), &block.target(), &block.propagation(), &mut targets)?;
        Some(Mount { read_only: block.read_only().get().unwrap_or(false), ..mount })
    };
    blocks.items().iter().filter_map(read).collect()
}

fn read_mount(
    source: &ConfigReader<String>,
    target: &ConfigReader<String>,
    propagation: &ConfigReader<String>,
    earlier_targets: &mut BTreeSet<String>,
) -> Option<Mount> {
    let (source_path, target_path) = (source.required(parse::absolute_path), target.required(parse::absolute_path));
    let propagation = propagation.one_of(&["private", "rprivate", "shared", "rshared", "slave", "rslave"]);
    let mount = Mount { propagation: propagation.map(String::from), ..Mount::bind(&source_path?, &target_path?) };
    if !earlier_targets.insert(mount.normal().target) {
        target.error(format!("Two mounts have the target {}. Keep one.", mount.target));
    }
    Some(mount)
}
